"""Runs textbook.py and moras as processes, and measures a process's peak memory."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

TEXTBOOK, CLI = Path(__file__).with_name("textbook.py"), Path(__file__).parents[1] / "cli.py"


def as_flags(options: dict) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def _output(command: list[object], threads: int | None, failure: str | None = None) -> str:
    env = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    done = subprocess.run(
        [sys.executable, *map(str, command)], env=env, capture_output=True, text=True
    )
    if done.returncode and not (failure and failure in done.stderr):
        sys.exit(done.stderr)
    return done.stdout


def run_moras(
    *words: object, threads: int | None = None, failure: str | None = None, **options: object
) -> str:
    """`failure` is part of an error that does not matter."""
    return _output([CLI, *words, *as_flags(options)], threads, failure)


def run_textbook(model: str, threads: int | None = None, **options: object) -> dict:
    return json.loads(_output([TEXTBOOK, model, *as_flags(options)], threads))


@contextmanager
def peak_memory(*, with_self: bool = False) -> Iterator[list[int]]:
    """Its one item becomes the most bytes that new children held, shared pages counted once."""
    peak, ended, me = [0], threading.Event(), psutil.Process()
    older = set() if with_self else set(me.children(recursive=True))

    def watch() -> None:
        while True:
            start = time.perf_counter()
            with suppress(psutil.Error):
                family = [*set(me.children(recursive=True)) - older, *[me] * with_self]
                usages = [member.memory_full_info() for member in family]
                peak[0] = max(peak[0], sum(getattr(usage, "pss", usage.rss) for usage in usages))
            if ended.wait(max(0.2, 30 * (time.perf_counter() - start))):  # reading takes a core
                return

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        ended.set()
        watcher.join()
