"""What every pool shares: a queue of tasks, retries and the time limit."""

import math
import re
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray

from fpbetter import Images, Stream, tune_process
from fpbetter.batching import lacks_memory
from fpbetter.images import AnyImages
from fpbetter.plugins import FROM_MAIN
from fpbetter.runtime import release_memory
from moras.data.decoding import Files
from moras.errors import RunError, Stopped, one_line

Arrays = Mapping[str, NDArray[Any]]

# A kill comes from outside as often as from the task, so it is forgiven the longest.
ATTEMPTS = {"error": 1, "memory": 3, "crash": 3, "kill": 25}
POLL_SECONDS = 0.25
GPU_FAULT = "CUDA|CUDNN_STATUS|CUBLAS_STATUS"


@dataclass(frozen=True)
class Worker:
    """What a task may use. `report` takes the share that is done of the work up to its next
    partial result, or its end.
    """

    arrays: Arrays
    device: str
    report: Callable[[float], None] = lambda _share: None
    distributed: bool = False  # it is a rank of torch's process group
    known: dict[Any, Any] = field(default_factory=dict)  # what the pool's tasks need not redo

    def images(self, name: str) -> AnyImages:
        labels = torch.from_numpy(self.arrays[f"{name}/labels"])
        if f"{name}/pixels" in self.arrays:
            return Images(torch.from_numpy(self.arrays[f"{name}/pixels"]), labels)
        files = Files.from_arrays(self.arrays[f"{name}/paths"], self.arrays[f"{name}/sizing"])

        def read(rows: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(np.ascontiguousarray(files[rows.numpy()]))

        return Stream(read, torch.arange(len(labels)), labels)


# A task is a picklable, pure function of its fields and the shared arrays. One that is a generator
# yields partial results on its way. One with `reuses_memory` is followed by others that need the
# same memory, so the allocators keep it until the pool ends.
Task = Callable[[Worker], Any]


@dataclass(frozen=True)
class Partial:
    """What a task yielded. It goes on running."""

    value: Any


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


def perform(task: Task, worker: Worker, threads: int) -> Iterator[Any]:
    """Yields each `Partial`, and then the task's result or a `Failure`."""
    tune_process()
    torch.set_num_threads(threads)
    try:
        if worker.device.startswith("cuda:"):
            torch.cuda.set_device(worker.device)
        result = task(worker)
        while isinstance(result, Generator):
            try:
                yield Partial(next(result))
            except StopIteration as end:
                result = end.value
    except Exception as error:
        text = str(error)
        if lacks_memory(error):
            result = Failure(f"out of memory ({one_line(error)})", "memory")
        else:
            result = Failure(one_line(error), "crash" if re.search(GPU_FAULT, text) else "error")
    # After a CUDA error, this would raise too and hide the cause. That worker is ended anyway.
    if not isinstance(result, Failure) and not getattr(task, "reuses_memory", False):
        release_memory()
    yield result


def check_machine(worker: Worker) -> None:
    """If this fails too, the fault is the machine's, and must not use up a search's budget."""
    layer = torch.nn.Conv2d(3, 8, 3).to(worker.device)
    layer(torch.ones(64, 3, 32, 32, device=worker.device)).sum().backward()
    torch.optim.SGD(layer.parameters()).step()
    layer.weight.sum().item()


@dataclass
class Attempt:
    key: Any
    task: Task
    failures: tuple[str, ...] = ()  # their kinds
    verdict: Failure | None = None  # the task's last failure, while the machine is being checked
    alone: bool = False  # after two failures, in case its neighbours took the memory
    share_done: float = 0.0

    def after(self, failure: Failure) -> "Attempt":
        """Another try or, after the last, a check that the task was to blame."""
        failures = (*self.failures, failure.kind)
        if failures.count(failure.kind) < ATTEMPTS[failure.kind]:
            return Attempt(self.key, self.task, failures, self.verdict, len(failures) >= 2)
        if self.verdict:
            raise RunError(
                f"workers cannot train even a tiny network ({failure.reason}); "
                "once that is put right, the same command continues"
            )
        return Attempt(self.key, check_machine, verdict=failure)


class Pool(ABC):
    """`size` slots, each running one task at a time."""

    def __init__(self, size: int, deadline: float = math.inf) -> None:
        self.size, self.deadline = size, deadline
        self.running: dict[int, Attempt] = {}
        self.on_wait: Callable[[], None] = lambda: None
        self._waiting: deque[Attempt] = deque()

    @abstractmethod
    def _start(self, slot: int, task: Task) -> None: ...

    @abstractmethod
    def _wait(self, seconds: float) -> tuple[int, Any] | None:
        """A slot, with what `perform` yielded there."""

    @abstractmethod
    def close(self) -> None:
        """Ends the workers and whatever they are running. A later task starts new ones."""

    def release(self) -> None:
        """The pool's work is over. Idle workers may live on, to serve the next pool."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.release()

    @property
    def unfinished(self) -> int:
        return len(self.running) + len(self._waiting)

    @property
    def has_room(self) -> bool:
        return self.unfinished < self.size

    def under_way(self, weight: Callable[[Any], float]) -> float:
        return sum(attempt.share_done * weight(attempt.key) for attempt in self.running.values())

    def submit(self, key: Any, task: Task) -> None:
        self._waiting.append(Attempt(key, task))
        self._fill_slots()

    def retry_with(self, key: Any, task: Task) -> None:
        """If that running task fails from now on, `task` is tried in its place."""
        (slot,) = (slot for slot, attempt in self.running.items() if attempt.key == key)
        self.running[slot] = Attempt(key, task, alone=self.running[slot].alone)

    def next_result(self) -> tuple[Any, Any]:
        """A task's key, with its next `Partial`, its result or its final `Failure`."""
        while True:
            if time.monotonic() > self.deadline:
                raise Stopped("the time limit", exit_code=0)
            self._fill_slots()
            if ended := self._wait(POLL_SECONDS):
                slot, result = ended
                if isinstance(result, Partial):
                    return self.running[slot].key, result
                attempt = self.running.pop(slot)
                if not isinstance(result, Failure):
                    return attempt.key, attempt.verdict or result
                self._waiting.appendleft(attempt.after(result))
            self.on_wait()

    def _fill_slots(self) -> None:
        while self._waiting and len(self.running) < self.size:
            first = self._waiting[0]
            if self.running and any(attempt.alone for attempt in (first, *self.running.values())):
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
        return 0, self.running[0].task(Worker({}, "cpu"))

    def close(self) -> None:
        """There are no workers."""
