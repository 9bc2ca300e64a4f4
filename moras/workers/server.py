"""The process that workers are forked from. It has imported torch but never used it, so they start
at once, share its memory, and inherit no threads or CUDA state."""

import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import forkserver
from types import ModuleType

CONTEXT = multiprocessing.get_context("forkserver")


@contextmanager
def starting() -> Iterator[None]:
    """Hides the user's script, which a new process would otherwise run again."""
    CONTEXT.set_forkserver_preload(
        ["moras.workers.preload", "moras.evaluation.tasks", "moras.training.task"]
    )
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def start_early() -> None:
    """So that it imports torch while this process does."""
    with starting():
        forkserver.ensure_running()
