"""The worker processes of a command. Each serves one pool after another, and so keeps its CUDA
context and its cuDNN plans.
"""

import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from fpbetter.runtime import release_memory
from moras.workers.pool import POLL_SECONDS, Worker, perform
from moras.workers.server import CONTEXT, starting
from moras.workers.sharing import SharedArrays, received_arrays

EXIT_SECONDS = 5


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _serve_pool(pipe: Connection, device: str) -> None:
    """Until it gets None in place of a task. The pool's arrays are then freed."""
    reported = 0.0

    def report(share: float) -> None:
        nonlocal reported
        if time.monotonic() - reported > POLL_SECONDS:
            reported = time.monotonic()
            pipe.send(("progress", share))

    threads = pipe.recv()
    worker = Worker(received_arrays(pipe), device, report)
    while (task := pipe.recv()) is not None:
        for result in perform(task, worker, threads):
            pipe.send(("result", result))


def _serve(pipe: Connection, device: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches everyone; the parent decides
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            _serve_pool(pipe, device)
            release_memory()


class WorkerProcess(NamedTuple):
    process: BaseProcess
    pipe: Connection
    device: str

    @classmethod
    def start(cls, device: str) -> "WorkerProcess":
        ours, theirs = CONTEXT.Pipe()
        process = CONTEXT.Process(target=_serve, args=(theirs, device), daemon=True)
        with theirs, starting():
            process.start()
        return cls(process, ours, device)

    def join_pool(self, arrays: SharedArrays, threads: int) -> None:
        self.pipe.send(threads)
        arrays.send(self.pipe, self.process.pid)

    def end(self, *, is_busy: bool = False) -> None:
        self.pipe.close()
        # An idle worker then leaves by itself, and frees the semaphores that its libraries made.
        self.process.join(0 if is_busy else EXIT_SECONDS)
        self.process.kill()
        self.process.join()


class Crew:
    """Keeps the workers that are between two pools."""

    def __init__(self) -> None:
        self.idle: list[WorkerProcess] = []
        self.is_closed = False

    def take(self, device: str) -> WorkerProcess:
        for worker in self.idle:
            if worker.device == device and worker.process.is_alive():
                self.idle.remove(worker)
                return worker
        return WorkerProcess.start(device)

    def take_back(self, worker: WorkerProcess) -> None:
        with suppress(ConnectionError):  # it has died, which `take` will see
            worker.pipe.send(None)
        self.idle.append(worker)
        if self.is_closed:
            self.end_idle()

    def end_idle(self) -> None:
        while self.idle:
            self.idle.pop().end()

    def close(self) -> None:
        self.is_closed = True
        self.end_idle()
