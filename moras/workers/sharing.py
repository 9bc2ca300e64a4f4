"""Arrays in memory that workers map. It has no file name, so a kill leaves nothing behind."""

import mmap
import os
import sys
import tempfile
import uuid
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import IO, Any

import numpy as np

from moras.workers.pool import Arrays

ALIGNMENT = 64
Layout = dict[str, tuple[tuple[int, ...], str, int]]  # each array's shape, type and offset


def _nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # unlike /dev/shm, it has no small limit in a container
        return os.fdopen(os.memfd_create("moras"), "r+b")
    return tempfile.TemporaryFile()


def _views(memory: mmap.mmap, layout: Layout) -> dict[str, Any]:
    return {
        name: np.ndarray(shape, dtype, memory, offset)
        for name, (shape, dtype, offset) in layout.items()
    }


class SharedArrays:
    """One copy, which can be handed to workers that are already running."""

    def __init__(self, arrays: Arrays) -> None:
        self.layout: Layout = {}
        self.size, self.tag = ALIGNMENT, uuid.uuid4().hex  # a mapping cannot be empty
        for name, array in arrays.items():
            self.layout[name] = (array.shape, array.dtype.str, self.size)
            self.size += array.nbytes + -array.nbytes % ALIGNMENT
        if sys.platform == "win32":
            self.memory = mmap.mmap(-1, self.size, self.tag)
        else:
            self.file = _nameless_file()
            self.file.truncate(self.size)
            self.memory = mmap.mmap(self.file.fileno(), self.size)
        for name, view in _views(self.memory, self.layout).items():
            view[...] = arrays[name]

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()

    def send(self, pipe: Connection, pid: int | None) -> None:
        pipe.send((self.layout, self.size, self.tag))
        if sys.platform != "win32":
            reduction.send_handle(pipe, self.file.fileno(), pid)


def received_arrays(pipe: Connection) -> Arrays:
    layout, size, tag = pipe.recv()
    if sys.platform == "win32":
        return _views(mmap.mmap(-1, size, tag), layout)
    with os.fdopen(reduction.recv_handle(pipe), "r+b") as file:
        return _views(mmap.mmap(file.fileno(), size), layout)
