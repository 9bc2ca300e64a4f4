"""Where a search's accuracies come from: trainings on workers, or a table."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from moras.choosing.setup import Setup
from moras.errors import InputError
from moras.nas.candidates import Candidate, SearchJournal
from moras.nas.domain import Domain
from moras.nas.limits import Limits
from moras.nas.objectives import scores_in_f2
from moras.nas.table import Table
from moras.nas.tasks import TrainCandidate
from moras.settings.declarations import SearchSettings
from moras.storage.files import read_arrays, short_hash, write_bytes
from moras.training.sizes import MIN_CHANNELS, sized, smallest_of, within_latency
from moras.training.spec import TrainSpec
from moras.training.task import Trained
from moras.training.transfer import MakeTransferImages, transferred
from moras.workers.hardware import Allocation
from moras.workers.pool import InlinePool, Pool, Task
from search_spaces import Architecture, Blueprint, Genes, find_space

TRANSFER_FILE, WEIGHTS_FOLDER = "transfer.safetensors", "rungs"
TABLE_IMAGE_SHAPE = (3, 32, 32)


class Trainings(Setup[SearchSettings]):
    @cached_property
    def spec(self) -> TrainSpec:
        """Each candidate's is this one with its own genes."""
        return self.new_spec(smallest_of(self.settings.space))

    @cached_property
    def limits(self) -> Limits:
        deadline = self.context.hardware.deadline
        return Limits(self.settings, self.spec.blueprint, self.spec.image_shape, deadline)

    def domain(self) -> Domain:
        space = find_space(self.settings.space)
        if limit := self.settings.max_latency:  # refuses a limit that not even the smallest meets
            within_latency(self.spec.resized(channels=MIN_CHANNELS), limit)
        if not self.settings.equal_cost:
            return self.limits.domain(space)
        sized(self.spec, self.settings)  # likewise; every other candidate is narrowed to fit
        return Domain(space)

    @property
    def transfer_task(self) -> MakeTransferImages:
        return MakeTransferImages.beside(self.spec, self.settings, "val")

    def allocate(self, tasks: int) -> Allocation:
        return self.context.hardware.allocate(tasks, self.spec.bytes_needed)

    def pool(self, allocation: Allocation) -> Pool:
        hardware, arrays = self.context.hardware, dict(self.arrays())
        if "transfer" in self.settings.attacks:
            path = self.folder.path / TRANSFER_FILE
            arrays |= transferred(path, self.transfer_task, arrays, hardware, allocation.threads)
        return hardware.pool(allocation, arrays)

    def task(self, journal: SearchJournal, genes: Genes, earlier: int) -> TrainCandidate:
        settings, architecture = self.settings, Architecture(genes, space=self.settings.space)
        repeat, rung = (0, earlier) if settings.rungs > 1 else (earlier, 0)
        task = TrainCandidate(self.spec.for_architecture(architecture, repeat), settings, rung)
        if before := earlier and journal.results.get(journal.asked.index(genes)):
            task = replace(task, channels=before.channels, latency=before.latency)
        path = self._weights_path(genes, rung - 1)
        return replace(task, weights=path.read_bytes()) if rung and read_arrays(path) else task

    def _weights_path(self, genes: Genes, rung: int) -> Path:
        return self.folder.path / WEIGHTS_FOLDER / f"{short_hash(genes)}-{rung}.safetensors"

    def keep(self, candidate: Candidate, weights: bytes) -> None:
        write_bytes(self._weights_path(candidate.genes, candidate.rung), weights)


@dataclass(frozen=True)
class Lookups(Setup[SearchSettings]):
    table: Table

    def __post_init__(self) -> None:
        settings = self.settings
        if settings.max_latency or settings.objective == "latency" or settings.time_budget:
            raise InputError("a --table has no latencies or training times to go by")
        if settings.rungs > 1:
            raise InputError("a --table has one training for each network, so --rungs must be 1")
        for name in (*self.settings.attacks, *scores_in_f2(self.settings)):
            if name not in self.table.columns:
                columns = ", ".join(self.table.columns)
                raise InputError(f"{self.settings.table} has no column {name}, only {columns}")

    @property
    def names(self) -> tuple[str, ...]:
        return "clean", *self.settings.attacks, *scores_in_f2(self.settings)

    def domain(self) -> Domain:
        return self.limits.domain(self.table.space, self.table.rows)

    @cached_property
    def limits(self) -> Limits:
        sizes = self.settings.model_dump(include={"channels", "cells", "skeleton", "stem_stride"})
        classes = 100 if self.settings.dataset == "cifar100" else 10
        blueprint = Blueprint(Architecture(), classes, **sizes)
        return Limits(self.settings, blueprint, TABLE_IMAGE_SHAPE, self.context.hardware.deadline)

    def fingerprint(self) -> str:
        rows = self.table.rows
        return short_hash([(genes, [rows[genes][n] for n in self.names]) for genes in sorted(rows)])

    def describe(self) -> str:
        space = self.settings.space
        return f"Looking up {len(self.table.rows):,} networks of {space} in {self.settings.table}"

    def allocate(self, tasks: int) -> Allocation:
        return Allocation(1, 1)

    def pool(self, allocation: Allocation) -> Pool:
        return InlinePool(self.context.hardware.deadline)

    def keep(self, candidate: Candidate, weights: bytes) -> None:
        """A table has no weights."""

    def task(self, journal: SearchJournal, genes: Genes, earlier: int) -> Task:
        accuracy = {name: self.table.rows[genes][name] for name in self.names}
        parameters = self.limits.sizes(genes)["parameters"] or None
        return lambda _worker: Trained("ok", accuracy, parameters, 0.0)
