"""Where a search's accuracies come from: trainings on workers, or a table."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from moras.errors import InputError
from moras.evolution.domain import Domain
from moras.evolution.objectives import scores_in_f2
from moras.evolution.table import Table
from moras.jobs import Job, rough_bytes
from moras.settings import SearchSettings
from moras.stages.limits import Limits
from moras.stages.planning import Context, Resolved, check_network, describe_training
from moras.stages.transfer import transferred
from moras.storage.files import short_hash
from moras.storage.journal import Candidate
from moras.tasks import MakeTransferImages, TrainCandidate
from moras.workers.pool import Arrays, InlinePool, Pool, Task
from moras.workers.site import Team
from search_spaces import Architecture, Blueprint, Genes, find_space

TRANSFER_FILE = "transfer.safetensors"
TABLE_IMAGE_SHAPE = (3, 32, 32)


class Scorer(Protocol):
    def domain(self) -> Domain: ...

    @property
    def limits(self) -> Limits: ...

    def fingerprint(self) -> str: ...

    def describe(self) -> str: ...

    def team(self, tasks: int) -> Team: ...

    def pool(self, team: Team, folder: Path) -> Pool: ...

    def task(self, index: int, genes: Genes, repeat: int) -> Task: ...


@dataclass(frozen=True)
class Trainings:
    context: Context
    resolved: Resolved[SearchSettings]
    job: Job  # each candidate's is this one with its own genes

    @classmethod
    def plan(cls, resolved: Resolved[SearchSettings], context: Context) -> "Trainings":
        settings, train = resolved.settings, resolved.split.train
        smallest = Architecture(find_space(settings.space).smallest()[0], space=settings.space)
        job = Job.of(smallest, settings, train, len(context.dataset.classes))
        check_network(job, train.image_shape)
        return cls(context, resolved, job)

    @cached_property
    def limits(self) -> Limits:
        shape = self.resolved.split.train.image_shape
        return Limits(self.resolved.settings, self.job.blueprint, shape, self.context.site.deadline)

    def domain(self) -> Domain:
        return self.limits.domain(find_space(self.resolved.settings.space))

    @property
    def transfer_task(self) -> MakeTransferImages:
        return MakeTransferImages.beside(self.job, self.resolved.settings, "val")

    def fingerprint(self) -> str:
        return self.resolved.split.fingerprint()

    def describe(self) -> str:
        return describe_training(self.resolved, self.context)

    def team(self, tasks: int) -> Team:
        need = rough_bytes(
            self.job.blueprint, self.resolved.split.train.image_shape, self.job.recipe.batch_size
        )
        return self.context.site.team(tasks, need)

    def pool(self, team: Team, folder: Path) -> Pool:
        site = self.context.site
        arrays: Arrays = self.resolved.split.arrays()
        if "transfer" in self.resolved.settings.attacks:
            path = folder / TRANSFER_FILE
            arrays = {**arrays, **transferred(path, self.transfer_task, arrays, site, team.threads)}
        return site.pool(team, arrays)

    def task(self, index: int, genes: Genes, repeat: int) -> TrainCandidate:
        settings = self.resolved.settings
        job = self.job.for_architecture(Architecture(genes, space=settings.space), repeat)
        return TrainCandidate(index, job, settings.attacks, settings.objective == "worst")


@dataclass(frozen=True)
class Lookups:
    context: Context
    settings: SearchSettings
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
        return Limits(self.settings, blueprint, TABLE_IMAGE_SHAPE, self.context.site.deadline)

    def fingerprint(self) -> str:
        rows = self.table.rows
        return short_hash([(genes, [rows[genes][n] for n in self.names]) for genes in sorted(rows)])

    def describe(self) -> str:
        space = self.settings.space
        return f"Looking up {len(self.table.rows):,} networks of {space} in {self.settings.table}"

    def team(self, tasks: int) -> Team:
        return Team(1, 1)

    def pool(self, team: Team, folder: Path) -> Pool:
        return InlinePool(self.context.site.deadline)

    def task(self, index: int, genes: Genes, repeat: int) -> Task:
        accuracy = {name: self.table.rows[genes][name] for name in self.names}
        parameters = self.limits.sizes(genes)["parameters"] or None
        return lambda _worker: Candidate(index, genes, "ok", accuracy, parameters, 0.0)
