"""The one loop that keeps a pool busy with trainings, and stores their checkpoints."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fpbetter import Epoch
from moras.storage.files import write_bytes
from moras.training.model import read_checkpoint
from moras.training.task import Trained
from moras.workers.pool import Failure, Partial, Pool


@dataclass(frozen=True, eq=False)
class Assignment:
    key: Any
    task: Any  # a `Train`, or what stands in for one
    checkpoint_path: Path | None = None  # where it continues from, and stores its progress


def drive(
    pool: Pool,
    work: Iterator[Assignment | None],
    on_epoch: Callable[[Any, Epoch], None] = lambda _key, _epoch: None,
) -> Iterator[tuple[Any, Trained | Failure]]:
    """Yields each key with its result. `work` yields None while it has to wait for a result."""
    while True:
        while pool.has_room and (new := next(work, None)):
            task = new.task
            if new.checkpoint_path:  # so that even a short time limit leaves something stored
                often = min(task.save_seconds, (pool.deadline - time.monotonic()) / 8)
                task = replace(task, save_seconds=often)
            if new.checkpoint_path and new.checkpoint_path.exists():
                task = replace(task, checkpoint=read_checkpoint(new.checkpoint_path)[0])
            pool.submit(new, task)
        if not pool.unfinished:
            return
        assignment, result = pool.next_result()
        if not isinstance(result, Partial):
            yield assignment.key, result
            continue
        checkpoint = result.value
        if assignment.checkpoint_path:
            write_bytes(assignment.checkpoint_path, checkpoint.content)
        pool.retry_with(assignment, replace(assignment.task, checkpoint=checkpoint.content))
        if checkpoint.epoch:
            on_epoch(assignment.key, checkpoint.epoch)
