"""Runs a moras command on a two-node Ray cluster, and kills one node after the first result.

A Ray head node contacts cloud metadata addresses, so this only runs where there is no network.
"""

import os
import subprocess
import sys

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    addresses = subprocess.check_output(["ip", "-brief", "address", "show", "up"], text=True)
    assert not addresses, "this is not a fresh network namespace"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  (or a busy machine starves them)
    sizes = {"num_cpus": 1, "object_store_memory": 100_000_000}
    cluster = Cluster(initialize_head=True, head_node_args=sizes | {"include_dashboard": False})
    second = cluster.add_node(**sizes)
    try:
        command = [sys.executable, *sys.argv[1:], "--ray", cluster.address]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            for line in process.stderr:
                print(line, end="", flush=True)
                if line.startswith("1/"):
                    cluster.remove_node(second, allow_graceful=False)
                    print("killed a node", flush=True)
        sys.exit(process.returncode)
    finally:
        cluster.shutdown()
