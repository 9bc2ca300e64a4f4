"""A command's plan, and what --dry-run prints of it."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import psutil

from moras.inspection.summary import short_form
from moras.output import terminal
from moras.settings.decision import Decision
from moras.training.context import Context
from moras.training.costs import Estimate

R = TypeVar("R")
IMPORTED = time.time()


@dataclass(frozen=True)
class Plan(Generic[R]):
    context: Context
    costs: Callable[[], Sequence[Estimate]]
    work: Callable[[], R]
    next_step: Callable[[R], Sequence[object]] = lambda _result: ()  # a command's words
    data: Sequence[Context] = ()  # if it has other data than the context's

    def __post_init__(self) -> None:
        """Only now, so that bad input gets nothing but its one line."""
        own = (each.dataset for each in self.data or [self.context] if each.dataset.own)
        for lines in dict.fromkeys(tuple(short_form(dataset)) for dataset in own):
            for line in lines:
                terminal.note(line)

    def run(self) -> R:
        try:
            return self.work()
        finally:
            self.context.hardware.close()

    def print_costs(self, *, verbose: bool = False) -> None:
        # The workers' server imports torch too. A real run finds the images already decoded.
        start_up = 2 * (IMPORTED - psutil.Process().create_time())
        self.context.hardware.deadline = math.inf  # the time limit is the real run's
        estimates = self.costs()
        # The server that workers are forked from holds about as much again as this process.
        own_bytes = 2 * psutil.Process().memory_info().rss
        terminal.table(
            ["stage", "trainings", "workers", "threads", "time", "memory", "GPU memory a worker"],
            (_row(estimate, own_bytes) for estimate in estimates),
        )
        seconds = start_up + sum(estimate.seconds for estimate in estimates)
        trainings = sum(estimate.trainings for estimate in estimates)
        terminal.say(
            f"In all, {trainings} training(s) and about {terminal.duration(seconds)}. "
            "Nothing was stored; to start, run the same command without --dry-run"
        )
        printed: list[Decision] = []
        for estimate in estimates:
            lines = estimate.decision.lines(verbose=verbose)
            if lines and estimate.decision not in printed:
                printed.append(estimate.decision)
                for line in (f"Settings of {estimate.stage}:", *lines):
                    terminal.say(line)
        if not verbose:
            terminal.say("With --verbose, every setting is listed")


def _row(estimate: Estimate, own_bytes: int) -> list[str]:
    allocation, timings = estimate.allocation, estimate.timings
    host = own_bytes + allocation.workers * max(
        (timing.host_bytes for timing in timings), default=0
    )
    gpu = max((timing.gpu_bytes for timing in timings), default=0)
    counts = map(str, (estimate.trainings, allocation.workers, allocation.threads))
    memory = [f"{host / 1e9:.1f} GB", f"{gpu / 1e9:.1f} GB" if gpu else "-"]
    return [estimate.stage, *counts, terminal.duration(estimate.seconds), *memory]
