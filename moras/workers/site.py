"""The cores, GPUs and memory that a command may use, and how workers divide them."""

import math
import os
import platform
import re
import time
from dataclasses import dataclass

import joblib
import psutil
import torch

from moras.errors import InputError
from moras.settings import Shared
from moras.workers.pool import Arrays, Pool
from moras.workers.processes import ProcessPool

# Small networks leave a GPU waiting for kernel launches, which other processes can fill.
MOST_WORKERS_PER_GPU = 4


@dataclass(frozen=True)
class Team:
    workers: int
    threads: int

    def __str__(self) -> str:
        return f"{self.workers} worker(s) of {self.threads} thread(s)"


class Site:
    """This machine."""

    def __init__(self, settings: Shared) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", settings.device):
            raise InputError(f"unknown device {settings.device!r}; choose cpu, cuda or cuda:N")
        self.wanted_workers = settings.workers
        self.deadline = time.monotonic() + (settings.time_limit or math.inf)
        self.cores, gpu_count = self._count_processors(use_gpus=settings.device != "cpu")
        self.gpus = list(range(gpu_count))
        if settings.device.startswith("cuda"):
            _, _, number = settings.device.partition(":")
            self.gpus = [gpu for gpu in self.gpus if not number or gpu == int(number)]
            if not self.gpus:
                raise InputError(f"device {settings.device} is absent: found {gpu_count} GPU(s)")
        self.device = "cuda" if self.gpus else "cpu"

    def _count_processors(self, *, use_gpus: bool) -> tuple[int, int]:
        # joblib heeds both the affinity mask and a container's quota.
        gpus = torch.cuda.device_count() if use_gpus and torch.cuda.is_available() else 0
        return joblib.cpu_count(), gpus

    def _memory(self) -> float:
        """Bytes for workers: on the smallest GPU, or else in all."""
        if self.gpus:
            return min(torch.cuda.get_device_properties(gpu).total_memory for gpu in self.gpus)
        return float(psutil.virtual_memory().available)

    def _most_threads(self) -> int:
        return self.cores

    def describe(self) -> str:
        gpus = "".join(f", {torch.cuda.get_device_name(gpu)}" for gpu in self.gpus)
        return f"{platform.system()} {platform.machine()}, {self.cores} cores{gpus}"

    def team(self, tasks: int, bytes_each: float) -> Team:
        """For up to `tasks` tasks at a time."""
        setting = os.environ.get("OMP_NUM_THREADS", "")
        threads = int(setting) if setting.isdecimal() else 0
        fitting = max(1, int(0.8 * self._memory() / bytes_each))
        if self.gpus:
            cores_each = max(1, self.cores // len(self.gpus))
            possible = len(self.gpus) * min(fitting, cores_each, MOST_WORKERS_PER_GPU)
        else:
            possible = min(fitting, self.cores // (threads or 1))
        workers = max(1, min(self.wanted_workers or possible, tasks))
        return Team(workers, threads or max(1, min(self.cores // workers, self._most_threads())))

    def pool(self, team: Team, arrays: Arrays) -> Pool:
        devices = [f"cuda:{gpu}" for gpu in self.gpus] or ["cpu"]
        dealt = [devices[slot % len(devices)] for slot in range(team.workers)]
        return ProcessPool(dealt, team.threads, arrays, self.deadline)


def open_site(settings: Shared) -> Site:
    if not settings.ray:
        return Site(settings)
    try:
        from moras.workers.cluster import Cluster
    except ModuleNotFoundError:
        raise InputError("--ray needs the ray extra: in a checkout, pip install '.[ray]'") from None
    return Cluster(settings)
