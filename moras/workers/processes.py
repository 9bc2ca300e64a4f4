"""A pool of processes on this machine."""

import signal
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import cloudpickle

from moras.workers.crew import Crew, WorkerProcess
from moras.workers.pool import Arrays, Failure, Pool, Task
from moras.workers.sharing import SharedArrays

# SIGKILL, which Windows does not name, and SIGTERM. 255 is all that is known of a worker whose
# server was killed too.
KILLED = (-9, -signal.SIGTERM, 255)


class ProcessPool(Pool):
    """Its workers come from the `crew`, and go back there. Without one, they end with the pool."""

    def __init__(
        self,
        devices: Sequence[str],
        threads: int,
        arrays: Arrays,
        deadline: float,
        crew: Crew | None = None,
    ) -> None:
        super().__init__(len(devices), deadline)
        self.devices, self.threads, self.shared = devices, threads, SharedArrays(arrays)
        self.crew = crew
        self.workers: dict[int, WorkerProcess] = {}

    def _start(self, slot: int, task: Task) -> None:
        # A worker or server that dies here is found by _wait, like any other death.
        with suppress(ConnectionError, EOFError):
            if slot not in self.workers:
                new = self.crew.take if self.crew else WorkerProcess.start
                self.workers[slot] = new(self.devices[slot])
                self.workers[slot].join_pool(self.shared, self.threads)
            self.workers[slot].pipe.send_bytes(cloudpickle.dumps(task))

    def _wait(self, seconds: float) -> tuple[int, Any] | None:
        for slot in self.running.keys() - self.workers.keys():
            return slot, Failure("its worker could not be started", "kill")
        ready = wait([self.workers[slot].pipe for slot in self.running], seconds)
        for slot, attempt in self.running.items():
            pipe = self.workers[slot].pipe
            if pipe not in ready:
                continue
            try:
                kind, value = pipe.recv()
            except (EOFError, OSError):
                return slot, self._death(slot)
            if kind == "progress":
                attempt.share_done = value
                continue
            if isinstance(value, Failure):
                self._end(slot)  # its memory or its CUDA context may be spoilt
            return slot, value
        return None

    def _death(self, slot: int) -> Failure:
        process = self.workers[slot].process
        process.join(5)
        code = process.exitcode
        self._end(slot)
        if code in KILLED:
            return Failure("its worker was killed, perhaps for lack of memory", "kill")
        return Failure(f"its worker crashed with exit code {code}", "crash")

    def _end(self, slot: int) -> None:
        self.workers.pop(slot).end(is_busy=slot in self.running)

    def close(self) -> None:
        for slot in list(self.workers):
            self._end(slot)
        if self.crew:
            self.crew.end_idle()

    def release(self) -> None:
        for slot in list(self.workers):
            if self.crew and slot not in self.running:
                self.crew.take_back(self.workers.pop(slot))
            else:
                self._end(slot)
