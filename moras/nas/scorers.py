"""Where a search's accuracies come from: trainings on workers, or a table."""

from dataclasses import dataclass
from functools import cached_property

from moras.errors import InputError
from moras.nas.domain import Domain
from moras.nas.limits import Limits
from moras.nas.objectives import scores_in_f2
from moras.nas.table import Table
from moras.settings.declarations import SearchSettings
from moras.storage.files import short_hash
from moras.training.planning import Setup
from moras.training.spec import TrainSpec
from moras.training.task import Train, Trained
from moras.training.transfer import MakeTransferImages, transferred
from moras.workers.hardware import Allocation
from moras.workers.pool import InlinePool, Pool, Task
from search_spaces import Architecture, Blueprint, Genes, find_space

TRANSFER_FILE = "transfer.safetensors"
TABLE_IMAGE_SHAPE = (3, 32, 32)


class Trainings(Setup[SearchSettings]):
    @cached_property
    def spec(self) -> TrainSpec:
        """Each candidate's is this one with its own genes."""
        space = self.settings.space
        return self.new_spec(Architecture(find_space(space).smallest()[0], space=space))

    @cached_property
    def limits(self) -> Limits:
        deadline = self.context.hardware.deadline
        return Limits(self.settings, self.spec.blueprint, self.spec.image_shape, deadline)

    def domain(self) -> Domain:
        return self.limits.domain(find_space(self.settings.space))

    @property
    def transfer_task(self) -> MakeTransferImages:
        return MakeTransferImages.beside(self.spec, self.settings, "val")

    def allocate(self, tasks: int) -> Allocation:
        return self.context.hardware.allocate(tasks, self.spec.bytes_needed)

    def pool(self, allocation: Allocation) -> Pool:
        hardware, arrays = self.context.hardware, self.split.arrays()
        if "transfer" in self.settings.attacks:
            path = self.folder.path / TRANSFER_FILE
            arrays |= transferred(path, self.transfer_task, arrays, hardware, allocation.threads)
        return hardware.pool(allocation, arrays)

    def task(self, genes: Genes, repeat: int) -> Train:
        settings = self.settings
        spec = self.spec.for_architecture(Architecture(genes, space=settings.space), repeat)
        return Train(spec, attacks=settings.attacks, worst=settings.objective == "worst")


@dataclass(frozen=True)
class Lookups(Setup[SearchSettings]):
    table: Table

    def __post_init__(self) -> None:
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

    def task(self, genes: Genes, repeat: int) -> Task:
        accuracy = {name: self.table.rows[genes][name] for name in self.names}
        parameters = self.limits.sizes(genes)["parameters"] or None
        return lambda _worker: Trained("ok", accuracy, parameters, 0.0)
