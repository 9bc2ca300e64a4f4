"""How many workers share a GPU. Without NVIDIA's MPS they only take turns, so it is one, unless
`make gpu-check` has measured on this kind of GPU that more are faster.
"""

from contextlib import suppress
from pathlib import Path

from moras.data.cache import cache_home
from moras.storage.files import short_hash, write_bytes

WORTHWHILE_GAIN = 1.15  # more workers also need more memory


def _path(gpu_name: str) -> Path:
    return cache_home() / "workers-per-gpu" / short_hash(gpu_name)


def workers_per_gpu(gpu_name: str) -> int:
    with suppress(OSError, ValueError):
        return max(1, int(_path(gpu_name).read_text()))
    return 1


def record_speeds(gpu_name: str, speeds: dict[int, float]) -> int:
    """Takes the work done in a given time by each number of workers, and returns the best."""
    best = min(speeds)
    for count in sorted(speeds):
        if speeds[count] >= WORTHWHILE_GAIN * speeds[best]:
            best = count
    write_bytes(_path(gpu_name), str(best).encode())
    return best
