import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, TINY_SEARCH, search_results

pytest.importorskip("ray")

ISOLATED = ["unshare", "--net", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]


def can_isolate():
    tools = shutil.which("unshare") and shutil.which("ip")
    return tools and subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0


@pytest.mark.skipif(not can_isolate(), reason="no network namespace can be made here")
def test_a_cluster_that_loses_a_node_gives_the_same_results(finished_search):
    scenario = [sys.executable, Path(__file__).with_name("ray_scenario.py"), ROOT / "cli.py"]
    command = [*ISOLATED, *scenario, "search", *TINY_SEARCH, "--out", "s"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 worker(s)" in done.stdout
    assert "killed a node" in done.stdout
    assert search_results("s") == search_results(finished_search)


def test_an_absent_cluster_is_refused(refused):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert "cannot join" in refused("search", *TINY_SEARCH, "--ray", address)
