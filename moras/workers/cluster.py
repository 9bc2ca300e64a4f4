"""The same tasks on a Ray cluster. It is only ever joined, never started."""

import logging
import math
import os
import socket
import warnings
from collections.abc import Iterator
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from moras.errors import InputError, RunError, one_line
from moras.settings.declarations import Shared
from moras.workers.hardware import Allocation, Hardware
from moras.workers.pool import Arrays, Failure, Partial, Pool, Task, Worker, perform

# Ray does not tell a GPU's memory, so a small one is assumed.
ASSUMED_GPU_BYTES = 16e9

_failures: list[Failure] = []  # of this worker process


def _perform_remotely(task: Task, arrays: Arrays, device: str, threads: int) -> Iterator[Any]:
    # Ray shares the arrays read-only, and no task writes to them.
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    if _failures:  # its memory or its CUDA context may be spoilt; the pool tries the task again
        os._exit(1)
    for result in perform(task, Worker(arrays, device), threads):
        if isinstance(result, Failure) and result.kind != "error":
            _failures.append(result)
        yield result


class RayPool(Pool):
    def __init__(self, allocation: Allocation, gpus: int, arrays: Arrays, deadline: float) -> None:
        super().__init__(allocation.workers, deadline)
        share = 1 / math.ceil(allocation.workers / gpus) if gpus else 0
        # max_calls=0 keeps GPU workers warm; retries are the pool's own.
        options = {
            "num_cpus": allocation.threads,
            "num_gpus": share,
            "max_calls": 0,
            "max_retries": 0,
        }
        # Ray copies the function that it is given; through a lambda, workers import the real one.
        self.function = ray.remote(**options)(
            lambda *values: (yield from _perform_remotely(*values))
        )
        self.arguments = (ray.put(dict(arrays)), "cuda:0" if gpus else "cpu", allocation.threads)
        self.slots: dict[Any, int] = {}

    def _start(self, slot: int, task: Task) -> None:
        self.slots[self.function.remote(task, *self.arguments)] = slot

    def _wait(self, seconds: float) -> tuple[int, Any] | None:
        ready, _ = ray.wait(list(self.slots), timeout=seconds)
        if not ready:
            return None
        slot = self.slots.pop(ready[0])
        try:
            result = ray.get(next(ready[0]))
        except RayTaskError as error:  # raised outside the task, so no candidate is to blame
            raise RunError(
                f"a Ray node cannot run moras ({one_line(error.cause)}); "
                "install the same version on every node"
            ) from None
        except RayError as error:
            return slot, Failure(f"its Ray worker was lost ({one_line(error)})", "kill")
        if isinstance(result, Partial):
            self.slots[ready[0]] = slot
        return slot, result

    def close(self) -> None:
        for reference in self.slots:
            ray.cancel(reference, force=True)


class Cluster(Hardware):
    def __init__(self, settings: Shared) -> None:
        if ":" in settings.device:
            raise InputError("Ray assigns the GPUs, so with --ray give --device cuda or cpu")
        _join(str(settings.ray))
        self.nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        super().__init__(settings)
        if not self.cores:
            raise InputError(f"the Ray cluster at {settings.ray} offers no CPUs")

    def _total(self, resource: str) -> int:
        return int(sum(node.get(resource, 0) for node in self.nodes))

    def _count_processors(self, *, use_gpus: bool) -> tuple[int, int]:
        return self._total("CPU"), self._total("GPU") if use_gpus else 0

    def _host_bytes(self) -> float:
        return self._total("memory")

    def _gpu_bytes(self) -> float:
        return ASSUMED_GPU_BYTES

    def memory_of_a_worker(self) -> float:
        return math.inf if self.gpus else max(node.get("memory", 0) for node in self.nodes)

    def _max_threads(self) -> int:
        return int(min(node["CPU"] for node in self.nodes if node.get("CPU")))

    def describe(self) -> str:
        return f"Ray, {len(self.nodes)} nodes, {self.cores} cores, {len(self.gpus)} GPUs"

    def pool(self, allocation: Allocation, arrays: Arrays) -> Pool:
        if allocation.threads > max(node.get("CPU", 0) for node in self.nodes):
            raise InputError(
                f"OMP_NUM_THREADS is {allocation.threads}, more than any Ray node's cores"
            )
        return RayPool(allocation, len(self.gpus), arrays, self.deadline)


def _join(address: str) -> None:
    # Any other form of address could make Ray start a cluster of its own.
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"--ray takes the HOST:PORT of a running head node, not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(
            address, ignore_reinit_error=True, logging_level=logging.ERROR, log_to_driver=False
        )
    except (OSError, RuntimeError) as error:
        raise InputError(f"cannot join a Ray cluster at {address}: {one_line(error)}") from None
