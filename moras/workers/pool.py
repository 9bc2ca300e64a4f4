"""What every pool shares: a queue of tasks, retries and the time limit."""

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray

from fpbetter import Images, Stream, tune_process
from fpbetter.images import AnyImages
from fpbetter.plugins import FROM_MAIN
from fpbetter.runtime import release_memory
from moras.data.decoding import Files
from moras.errors import RunError, Stopped, one_line

Arrays = Mapping[str, NDArray[Any]]

# A kill comes from outside as often as from the task, so it is forgiven the longest.
ATTEMPTS = {"error": 1, "memory": 3, "crash": 3, "kill": 25}
POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Worker:
    """What a task may use. `report` takes the share of the task that is done."""

    arrays: Arrays
    device: str
    report: Callable[[float], None] = lambda _share: None

    def images(self, name: str) -> AnyImages:
        labels = torch.from_numpy(self.arrays[f"{name}/labels"])
        if f"{name}/pixels" in self.arrays:
            return Images(torch.from_numpy(self.arrays[f"{name}/pixels"]), labels)
        files = Files.from_arrays(self.arrays[f"{name}/paths"], self.arrays[f"{name}/sizing"])

        def read(rows: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(np.ascontiguousarray(files[rows.numpy()]))

        return Stream(read, torch.arange(len(labels)), labels)


# A task is a picklable, pure function of its fields and the shared arrays.
Task = Callable[[Worker], Any]


@dataclass(frozen=True)
class Failure:
    reason: str
    kind: Literal["error", "memory", "crash", "kill"] = "error"


@dataclass(frozen=True)
class WithPlugins:
    """A task, with the plug-ins of a script or notebook, which its worker cannot import."""

    task: Task
    plugins: dict[str, Any]

    def __call__(self, worker: Worker) -> Any:
        FROM_MAIN.update(self.plugins)
        return self.task(worker)


def perform(task: Task, worker: Worker, threads: int) -> Any:
    """The task's result, or a `Failure`."""
    tune_process()
    torch.set_num_threads(threads)
    try:
        if worker.device.startswith("cuda:"):
            torch.cuda.set_device(worker.device)
        return task(worker)
    except Exception as error:
        text = str(error)
        if isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text:
            return Failure(f"out of memory ({one_line(error)})", "memory")
        return Failure(one_line(error), "crash" if "CUDA" in text else "error")
    finally:
        release_memory()


def check_machine(worker: Worker) -> None:
    """If this fails too, the fault is the machine's, and must not use up a search's budget."""
    layer = torch.nn.Conv2d(3, 8, 3).to(worker.device)
    layer(torch.ones(64, 3, 32, 32, device=worker.device)).sum().backward()
    torch.optim.SGD(layer.parameters()).step()
    layer.weight.sum().item()


@dataclass
class Entry:
    key: Any
    task: Task
    failures: tuple[str, ...] = ()  # their kinds
    verdict: Failure | None = None  # the task's last failure, while the machine is being checked
    share_done: float = 0.0

    @property
    def alone(self) -> bool:
        """After two failures it runs by itself, in case its neighbours took the memory."""
        return len(self.failures) >= 2

    def after(self, failure: Failure) -> "Entry":
        """Another try or, after the last, a check that the task was to blame."""
        failures = (*self.failures, failure.kind)
        if failures.count(failure.kind) < ATTEMPTS[failure.kind]:
            return Entry(self.key, self.task, failures, self.verdict)
        if self.verdict:
            raise RunError(
                f"workers cannot train even a tiny network ({failure.reason}); "
                "once that is put right, the same command continues"
            )
        return Entry(self.key, check_machine, verdict=failure)


class Pool(ABC):
    """`size` slots, each running one task at a time."""

    def __init__(self, size: int, deadline: float = math.inf) -> None:
        self.size, self.deadline = size, deadline
        self.running: dict[int, Entry] = {}
        self.on_wait: Callable[[], None] = lambda: None
        self._waiting: deque[Entry] = deque()

    @abstractmethod
    def _start(self, slot: int, task: Task) -> None: ...

    @abstractmethod
    def _wait(self, seconds: float) -> tuple[int, Any] | None:
        """A slot whose task has ended, with its result or `Failure`."""

    @abstractmethod
    def close(self) -> None:
        """Ends the workers and whatever they are running. A later task starts new ones."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @property
    def unfinished(self) -> int:
        return len(self.running) + len(self._waiting)

    @property
    def has_room(self) -> bool:
        return self.unfinished < self.size

    def under_way(self, weight: Callable[[Any], float]) -> float:
        return sum(entry.share_done * weight(entry.key) for entry in self.running.values())

    def submit(self, key: Any, task: Task) -> None:
        self._waiting.append(Entry(key, task))
        self._fill_slots()

    def next_result(self) -> tuple[Any, Any]:
        """The key of the next task to end, with its result or its final `Failure`."""
        while True:
            self._fill_slots()
            if ended := self._wait(POLL_SECONDS):
                entry, result = self.running.pop(ended[0]), ended[1]
                if not isinstance(result, Failure):
                    return entry.key, entry.verdict or result
                self._waiting.appendleft(entry.after(result))
            if time.monotonic() > self.deadline:
                raise Stopped("the time limit", exit_code=0)
            self.on_wait()

    def _fill_slots(self) -> None:
        while self._waiting and len(self.running) < self.size:
            first = self._waiting[0]
            if self.running and any(entry.alone for entry in (first, *self.running.values())):
                return
            if first.alone:
                self.close()  # idle workers still hold their memory
            slot = next(slot for slot in range(self.size) if slot not in self.running)
            self.running[slot] = self._waiting.popleft()
            self._start(slot, WithPlugins(first.task, FROM_MAIN) if FROM_MAIN else first.task)


class InlinePool(Pool):
    """Runs tasks that take no time, in this process."""

    def __init__(self, deadline: float = math.inf) -> None:
        super().__init__(1, deadline)

    def _start(self, slot: int, task: Task) -> None:
        """The work is done on waiting."""

    def _wait(self, seconds: float) -> tuple[int, Any] | None:
        if time.monotonic() > self.deadline:
            return None
        return 0, self.running[0].task(Worker({}, "cpu"))

    def close(self) -> None:
        """There are no workers."""
