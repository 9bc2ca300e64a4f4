import math
import multiprocessing
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from helpers import TINY

from moras.errors import RunError
from moras.settings.declarations import Shared
from moras.workers.crew import WorkerProcess
from moras.workers.gpus import Gpu
from moras.workers.hardware import Allocation, Hardware
from moras.workers.pool import Failure
from moras.workers.processes import ProcessPool
from moras.workers.progress import Progress


@dataclass
class Flaky:
    """Fails in one way until it has been tried more than `failures` times."""

    way: str
    failures: int
    log: Path

    def __call__(self, worker):
        with self.log.open("a") as file:
            file.write("x")
        if len(self.log.read_text()) > self.failures:
            return "done"
        if self.way == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.way == "crash":
            os._exit(7)
        raise MemoryError if self.way == "memory" else ValueError("bad\nand more")


def mark(worker):
    worker.arrays["flag"][0] += 1
    return os.getpid(), int(worker.arrays["flag"][0])


def pool_of(workers, **arrays):
    return Hardware(Shared(device="cpu")).pool(Allocation(workers, 1), arrays)


@pytest.mark.parametrize("way", ["kill", "crash", "memory"])
def test_a_passing_failure_is_retried(way, tmp_path):
    with pool_of(1) as pool:
        pool.submit("task", Flaky(way, 2, tmp_path / "log"))
        assert pool.next_result() == ("task", "done")


@pytest.mark.parametrize(
    ("way", "tries", "reason"),
    [
        ("error", 1, "ValueError: bad"),
        ("memory", 3, "out of memory (MemoryError)"),
        ("crash", 3, "its worker crashed with exit code 7"),
        ("kill", 25, "its worker was killed, perhaps for lack of memory"),
    ],
)
def test_a_task_that_always_fails_ends_with_its_reason(way, tries, reason, tmp_path):
    with pool_of(2) as pool:
        pool.submit("bad", Flaky(way, 100, tmp_path / "bad"))
        pool.submit("good", Flaky(way, 0, tmp_path / "good"))
        results = dict(pool.next_result() for _ in range(2))
    assert results == {"bad": Failure(reason, way), "good": "done"}
    assert len((tmp_path / "bad").read_text()) == tries


def test_workers_share_one_copy_of_the_arrays(tmp_path):
    with pool_of(2, flag=np.zeros(1, np.int64)) as pool:
        pool.submit("first", mark)
        first = pool.next_result()[1]
        pool.submit("occupies the first worker", Flaky("error", 0, tmp_path / "log"))
        pool.submit("second", mark)
        second = dict(pool.next_result() for _ in range(2))["second"]
    assert first[0] != second[0]
    assert (first[1], second[1]) == (1, 2)


@pytest.mark.parametrize(
    ("given", "threads", "gpus", "tasks", "gigabytes", "expected"),
    [
        (None, None, 0, 99, 1, Allocation(16, 1)),
        (None, None, 0, 3, 1, Allocation(3, 5)),
        (None, "4", 0, 99, 1, Allocation(4, 4)),
        (2, None, 0, 99, 1, Allocation(2, 8)),
        (2, "1", 0, 99, 1, Allocation(2, 1)),
        (None, None, 0, 99, 20, Allocation(4, 4)),
        (None, None, 2, 99, 1, Allocation(2, 8)),
        (8, None, 2, 99, 1, Allocation(8, 2)),
        (None, None, 2, 99, 500, Allocation(1, 16)),
    ],
)
def test_workers_divide_16_cores(given, threads, gpus, tasks, gigabytes, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", threads or "")
    monkeypatch.setattr(Hardware, "_count_cores", lambda _: 16)
    monkeypatch.setattr(Hardware, "_host_bytes", lambda _: 100e9)
    monkeypatch.setattr(
        Hardware, "_cuda_gpus", lambda _: [Gpu(f"cuda:{n}", "", 1e11, 1e11) for n in range(gpus)]
    )
    allocation = Hardware(Shared(workers=given)).allocate(tasks, gigabytes * 1e9)
    assert Allocation(allocation.workers, allocation.threads) == expected


def test_a_memory_limit_on_a_job_counts(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/memory.max").write_text("1000\n")
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "own").write_text("0::/job/step\n")
    monkeypatch.setattr("moras.data.capacity.CGROUPS", tmp_path)
    monkeypatch.setattr("moras.data.capacity.OWN_CGROUP", tmp_path / "own")
    monkeypatch.setattr(Hardware, "_count_cores", lambda _: 16)
    assert Hardware(Shared(device="cpu")).allocate(99, 250).workers == 3


def test_a_third_try_has_the_memory_to_itself(tmp_path):
    with pool_of(2, flag=np.zeros(1, np.int64)) as pool:
        pool.submit("hungry", Flaky("memory", 2, tmp_path / "log"))
        pool.submit("neighbour", mark)
        results = dict(pool.next_result() for _ in range(2))
        assert results["hungry"] == "done"
        assert not psutil.pid_exists(results["neighbour"][0])


def pid_threads_and_arrays(worker):
    arrays = {name: array.tolist() for name, array in worker.arrays.items()}
    return os.getpid(), torch.get_num_threads(), arrays


def answer_of(hardware, threads=1, **arrays):
    with hardware.pool(Allocation(1, threads), arrays) as pool:
        pool.submit("task", pid_threads_and_arrays)
        return pool.next_result()[1]


def test_a_worker_serves_one_pool_after_another_until_the_command_ends():
    hardware = Hardware(Shared(device="cpu"))
    pid, *first = answer_of(hardware, 1, a=np.arange(3, dtype=np.uint8), b=np.ones((1, 1)))
    assert first == [1, {"a": [0, 1, 2], "b": [[1.0]]}]
    assert answer_of(hardware, 2, c=np.zeros(0)) == (pid, 2, {"c": []})
    hardware.close()
    assert not psutil.pid_exists(pid)


def test_a_worker_that_is_busy_or_dead_serves_no_further_pool():
    hardware = Hardware(Shared(device="cpu"))
    busy = answer_of(hardware)[0]
    with hardware.pool(Allocation(1, 1), {}) as pool:
        pool.submit("abandoned", lambda _worker: time.sleep(60))
    assert not psutil.pid_exists(busy)
    os.kill(killed := answer_of(hardware)[0], signal.SIGKILL)
    assert answer_of(hardware)[0] != killed


def test_a_run_starts_each_worker_once_and_leaves_none(moras, monkeypatch):
    started, start = [], WorkerProcess.start
    monkeypatch.setattr(WorkerProcess, "start", lambda d: started.append(start(d)) or started[-1])
    sizes = ["--budget", 2, "--epochs", 2, "--retrain.epochs", 2, "--test-images", 8]
    sizes += ["--retrain.channels", 4, "--retrain.cells", 2, "--retrain.attacks", "fgsm"]
    moras("run", *TINY, *sizes, "--no-checks", "--workers", 2)
    assert [worker.process.is_alive() for worker in started] == [False, False]


def test_a_broken_machine_is_not_blamed_on_the_task():
    with ProcessPool(["cuda:99"], 1, {}, math.inf) as pool:
        pool.submit("task", mark)
        with pytest.raises(RunError, match="cannot train even a tiny network"):
            pool.next_result()


def keep_a_semaphore(worker):
    """As tqdm does, which the ONNX exporter uses."""
    sys.kept_lock = multiprocessing.Lock()
    return sys.kept_lock._semlock.name


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="looks into Linux's /dev/shm")
def test_an_idle_worker_leaves_no_semaphore_behind():
    with pool_of(1) as pool:
        pool.submit("task", keep_a_semaphore)
        path = Path("/dev/shm", f"sem.{pool.next_result()[1].lstrip('/')}")
        assert path.exists()
    assert not path.exists()


def test_the_time_left_is_estimated_anew_after_a_training_goes_back(monkeypatch):
    now = [0]
    monkeypatch.setattr("moras.workers.progress.time", SimpleNamespace(monotonic=lambda: now[0]))
    progress = Progress("Retraining", 30, 0, lambda: 0)
    for now[0], epochs in ((100, 10), (140, -9), (143, 1)):
        progress.finish(epochs, "")
    assert progress.left() == " (about 84 s left)"
