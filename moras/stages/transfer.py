"""The images of the transfer attack, made once and kept for a resumed run."""

from pathlib import Path

from safetensors.numpy import load_file, save

from moras.errors import RunError
from moras.storage.files import write_bytes
from moras.terminal import watching
from moras.workers.pool import Arrays, Failure, Task
from moras.workers.site import Site, Team


def transferred(path: Path, task: Task, arrays: Arrays, site: Site, threads: int) -> Arrays:
    if not path.exists():
        pool = site.pool(Team(1, threads), arrays)
        with watching(pool, "Preparing the transfer attack", total=1):
            pool.submit("source", task)
            _, images = pool.next_result()
        if isinstance(images, Failure):
            raise RunError(f"the source of the transfer attack failed: {images.reason}")
        write_bytes(path, save({"transferred": images.copy(order="C")}))
    return load_file(path)
