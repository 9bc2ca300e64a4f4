"""What every pool shares: a queue of tasks, retries and the time limit."""

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from numpy.typing import NDArray

from fpbetter import Images, tune_process
from moras.errors import Stopped, one_line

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

    def images(self, name: str) -> Images:
        pixels, labels = (self.arrays[f"{name}/{part}"] for part in ("pixels", "labels"))
        return Images(torch.from_numpy(pixels), torch.from_numpy(labels))


# A task is a picklable, pure function of its fields and the shared arrays.
Task = Callable[[Worker], Any]


@dataclass(frozen=True)
class Failure:
    reason: str
    kind: Literal["error", "memory", "crash", "kill"] = "error"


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


@dataclass
class Entry:
    key: Any
    task: Task
    failures: tuple[str, ...] = ()  # their kinds
    share_done: float = 0.0

    @property
    def alone(self) -> bool:
        """After two failures it runs by itself, in case its neighbours took the memory."""
        return len(self.failures) >= 2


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
        """Ends whatever is still running."""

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

    def under_way(self, weight: Callable[[Any], float] = lambda _key: 1.0) -> float:
        return sum(entry.share_done * weight(entry.key) for entry in self.running.values())

    def submit(self, key: Any, task: Task) -> None:
        self._waiting.append(Entry(key, task))
        self._fill_slots()

    def next_result(self) -> tuple[Any, Any]:
        """The key of the next task to end, with its result or its final `Failure`."""
        while True:
            self._fill_slots()
            ended = self._wait(POLL_SECONDS)
            if ended:
                slot, result = ended
                entry = self.running.pop(slot)
                if not isinstance(result, Failure):
                    return entry.key, result
                failures = (*entry.failures, result.kind)
                if failures.count(result.kind) >= ATTEMPTS[result.kind]:
                    return entry.key, result
                self._waiting.appendleft(Entry(entry.key, entry.task, failures))
            if time.monotonic() > self.deadline:
                raise Stopped("the time limit", exit_code=0)
            self.on_wait()

    def _fill_slots(self) -> None:
        while self._waiting and len(self.running) < self.size:
            if self.running and any(
                entry.alone for entry in (self._waiting[0], *self.running.values())
            ):
                return
            slot = next(slot for slot in range(self.size) if slot not in self.running)
            self.running[slot] = self._waiting.popleft()
            self._start(slot, self.running[slot].task)
