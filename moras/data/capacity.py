"""How much memory this process may use."""

import os
from pathlib import Path

import psutil

from moras.errors import InputError

CGROUPS, OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cgroup_limits() -> list[int]:
    """The memory limits that a container or a job scheduler has put on this process."""
    own = OWN_CGROUP.read_text().rpartition("::")[2].strip() if OWN_CGROUP.exists() else "/"
    files = (CGROUPS / f".{group}/memory.max" for group in (own, *Path(own).parents))
    values = (file.read_text().strip() for file in files if os.access(file, os.R_OK))
    return [int(value) for value in values if value.isdecimal()]


def total_memory() -> int:
    limits = [psutil.virtual_memory().total, *cgroup_limits()]
    if hasattr(psutil, "RLIMIT_AS") and (limit := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append(limit)
    return int(min(limits))


def check_fits(pixel_bytes: int, what: str) -> None:
    """A command holds about three copies of its images."""
    if 3 * pixel_bytes > total_memory():
        raise InputError(
            f"{what} take {pixel_bytes / 1e9:.1f} GB, over a third of the memory; "
            "lower --image-size, or stream them from image files"
        )
