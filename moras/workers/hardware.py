"""The cores, GPUs and memory that a command may use, and how workers divide them."""

import math
import os
import platform
import re
import time
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import joblib
import psutil
import torch

from fpbetter.precision import cpu_has_bf16
from moras.data.capacity import cgroup_limits, total_memory
from moras.errors import InputError
from moras.output import terminal
from moras.settings.declarations import Shared
from moras.workers.crew import Crew
from moras.workers.crowding import workers_per_gpu
from moras.workers.gpus import Gpu, cuda_gpus, why_no_gpu
from moras.workers.pool import Arrays, Pool
from moras.workers.processes import ProcessPool
from moras.workers.ranks import RankPool
from search_spaces.catalog import has_one_size

GPU_WORKER_HOST_BYTES = 2e9
# With any of these, even a job on digits may be large.
SIZE_SETTINGS = {"channels", "cells", "image_size", "ranks", "teacher", "pretrained", "vary"}
SIZE_SETTINGS |= {"presets", "kernels"}


@dataclass(frozen=True)
class Allocation:
    workers: int
    threads: int
    devices: tuple[str, ...] = ()  # for the workers in turn; by default, the GPUs by free memory
    ranks: int = 1  # the processes that make up each worker

    def __str__(self) -> str:
        return f"{self.workers} worker(s) of {self.threads} thread(s)"


class Hardware:
    """This machine, and the workers that one command starts on it."""

    def __init__(self, settings: Shared) -> None:
        self.wanted_workers = settings.workers
        self.opened = time.monotonic()
        self.deadline = self.opened + (settings.time_limit or math.inf)
        self.cores = self._count_cores()
        self.gpus = sorted(self._usable_gpus(settings.device), key=lambda gpu: -gpu.free)
        self.device = self.gpus[0].device.partition(":")[0] if self.gpus else "cpu"
        self._crew = Crew()
        self.close = weakref.finalize(self, self._crew.close)  # ends the workers

    @property
    def seconds_in_use(self) -> float:
        return time.monotonic() - self.opened

    def _count_cores(self) -> int:
        return int(joblib.cpu_count())  # which heeds both the affinity mask and a container's quota

    def _cuda_gpus(self) -> list[Gpu]:
        return cuda_gpus()

    def _usable_gpus(self, device: str) -> list[Gpu]:
        if device == "cpu":
            return []
        if not re.fullmatch(r"auto|cuda(:\d+)?", device):
            return [_other_accelerator(device)]
        found = self._cuda_gpus()
        named = [gpu for gpu in found if ":" not in device or gpu.device == device]
        usable = [gpu for gpu in named if not gpu.problem]
        problem = next(
            (gpu.problem for gpu in named if gpu.problem), None if found else why_no_gpu()
        )
        if not usable and device != "auto":
            raise InputError(problem or f"device {device} is absent: found {len(found)} GPU(s)")
        if problem:
            terminal.note(f"A GPU is left unused: {problem}")
        return usable

    def _host_bytes(self) -> float:
        return float(min([psutil.virtual_memory().available, *cgroup_limits()]))

    def memory_of_a_worker(self) -> float:
        """The most that one could ever have."""
        return max((gpu.total for gpu in self.gpus), default=total_memory())

    def _max_threads(self) -> int:
        return self.cores

    def describe(self) -> str:
        gpus = "".join(f", {name}" for name in sorted(gpu.name for gpu in self.gpus))
        cores = f"{self.cores} core{'s' * (self.cores > 1)}" + (
            " with bf16" if cpu_has_bf16() else ""
        )
        return f"{platform.system()} {platform.machine()}, {cores}{gpus}"

    def _gpu_slots(self, bytes_each: float, alone: bool) -> list[str]:
        """A device for each worker that fits. Every GPU gets one before any gets a second."""
        room = {
            gpu.device: min(
                int(0.8 * gpu.free / bytes_each),
                1 if alone or gpu.exclusive else workers_per_gpu(gpu.name),
            )
            for gpu in self.gpus
        }
        turns = range(max(room.values(), default=0))
        slots = [device for turn in turns for device, count in room.items() if turn < count]
        return slots or list(room)[:1]

    def allocate(
        self, tasks: int, bytes_each: float, ranks: int = 1, *, alone: bool = False
    ) -> Allocation:
        """For up to `tasks` tasks at a time, or for one at a time on several `ranks`.

        With `alone`, no two workers share a GPU, however many were asked for.
        """
        setting = os.environ.get("OMP_NUM_THREADS", "")
        threads = int(setting) if setting.isdecimal() else 0
        slots = self._gpu_slots(bytes_each, alone)
        if ranks > 1:
            if 0 < len(self.gpus) < ranks:
                raise InputError(
                    f"--ranks {ranks} needs a GPU for each, but found {len(self.gpus)}"
                )
            return Allocation(1, threads or max(1, self.cores // ranks), ranks=ranks)
        if self.gpus:
            hosted = min(self.cores, int(0.8 * self._host_bytes() / GPU_WORKER_HOST_BYTES))
            possible, tasks = min(len(slots), hosted), min(tasks, len(slots)) if alone else tasks
        else:
            possible = min(int(0.8 * self._host_bytes() / bytes_each), self.cores // (threads or 1))
        workers = max(1, min(self.wanted_workers or possible, tasks))
        threads = threads or max(1, min(self.cores // workers, self._max_threads()))
        return Allocation(workers, threads, tuple(slots))

    def pool(self, allocation: Allocation, arrays: Arrays) -> Pool:
        devices = allocation.devices or [gpu.device for gpu in self.gpus] or ["cpu"]
        count = allocation.workers * allocation.ranks
        dealt = [devices[slot % len(devices)] for slot in range(count)]
        if allocation.ranks == 1:
            return ProcessPool(dealt, allocation.threads, arrays, self.deadline, self._crew)
        self._crew.end_idle()  # ranks are processes of their own, and need the GPUs
        return RankPool(dealt, allocation.threads, arrays, self.deadline)


def _other_accelerator(device: str) -> Gpu:
    """Such as a Mac's, which shares the machine's memory."""
    present = torch.accelerator.current_accelerator(check_available=True)
    if present is None or present.type != device:
        if device == "mps":
            raise InputError("device mps is absent: this torch finds no GPU of Apple's")
        raise InputError(f"unknown device {device!r}; choose cpu, cuda, cuda:N or mps")
    terminal.note(f"moras has never been tested on {device}; check its figures with --device cpu")
    return Gpu(device, device, psutil.virtual_memory().available, total_memory(), exclusive=True)


def is_small_job(given: Mapping[str, Any]) -> bool:
    """Whether a CPU ends it about as soon as a GPU has started and has tuned its kernels."""
    named = given.get("arch") or given.get("baselines") or ()
    has_large_network = any(map(has_one_size, [named] if isinstance(named, str) else named))
    is_resized = any(given.get(name) for name in SIZE_SETTINGS)
    return given.get("dataset") == "digits" and not has_large_network and not is_resized


def open_hardware(settings: Shared, given: Mapping[str, Any]) -> Hardware:
    """`given` has all settings that the user gave, which tell how large the job is."""
    if not settings.ray and settings.device == "auto" and is_small_job(given):
        return Hardware(settings.model_copy(update={"device": "cpu"}))
    if not settings.ray:
        return Hardware(settings)
    try:
        from moras.workers.cluster import Cluster
    except ModuleNotFoundError:
        raise InputError("--ray needs the ray extra: in a checkout, pip install '.[ray]'") from None
    return Cluster(settings)
