"""All that a decision may know of the data and the machine. What is measured is stored with it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from moras.errors import as_input_error
from moras.evaluation.refusals import check_evaluation
from moras.evaluation.teachers import Teacher, open_teacher
from moras.output import terminal
from moras.settings.declarations import EvaluationOptions
from moras.settings.sources import Values
from moras.training import trial
from moras.training.checks import check_with_data
from moras.training.context import Context
from moras.training.costs import Estimator
from moras.training.probe import PROBED_STEPS, Probe, Timing
from moras.training.sizes import sized, within_latency
from moras.training.spec import TrainSpec
from moras.training.transfer import MakeTransferImages
from moras.training.workload import Workload
from moras.workers.pool import check_machine
from search_spaces import Architecture, Blueprint, build, find_architecture

FEW_IMAGES = 10_000
Labels = NDArray[np.int64]
Losses = NDArray[np.float32]


@dataclass(frozen=True)
class Photos:
    """A user's images that are too large to be used at their own size."""

    count: int
    side: float


@dataclass(frozen=True)
class Training:
    """The images that are left to train on."""

    count: int
    shape: tuple[int, ...]
    imbalance: float  # the largest class over the smallest
    largest_share: float
    are_few: bool  # they are the user's own, and a network soon learns them by heart


class Facts:
    """Each is found when it is first asked for, since some depend on an earlier choice."""

    def __init__(self, context: Context, side_by_side: int = 1) -> None:
        self.context, self.side_by_side = context, side_by_side
        self.dataset, self.device = context.dataset.name, context.hardware.device
        self.is_own = bool(context.dataset.own)
        self.measured: Values = {}
        self._teacher: Teacher | None = None
        self._started: float | None = None

    def architecture(self, text: str | None, space: str) -> Architecture | None:
        with as_input_error():
            return find_architecture(text, space) if text else None

    def takes_grey(self, architecture: Architecture) -> bool:
        with suppress(Exception), torch.random.fork_rng(devices=[]):  # `check` tells what is wrong
            layers = build(Blueprint(architecture, len(self.context.dataset.classes))).modules()
            return next(each for each in layers if isinstance(each, nn.Conv2d)).in_channels == 1
        return False

    @property
    def photos(self) -> Photos | None:
        dataset = self.context.dataset
        return Photos(dataset.photos, dataset.typical_side) if dataset.is_of_photos else None

    @property
    def bit_depth(self) -> int:
        return self.context.dataset.bit_depth

    @property
    def has_val_split(self) -> bool:
        return self.context.dataset.has("val")

    def work(self, settings: Any) -> Workload[Any]:
        return Workload(self.context.as_in(settings.model_dump()), settings)

    def max_val_images(self, settings: Any) -> int:
        return self.work(settings).context.dataset.max_val_images

    def test_images(self, settings: Any) -> int:
        return len(self.work(settings).scored)

    def training(self, settings: Any) -> Training:
        train = self.work(settings).split.train
        counts = np.bincount(train.labels)
        are_few = self.is_own and len(train) <= FEW_IMAGES
        sizes = float(counts.max() / max(1, counts.min())), float(counts.max() / len(train))
        found = Training(len(train), train.image_shape, *sizes, are_few)
        self.measured.setdefault("training images", asdict(found))
        return found

    def check(self, settings: Any, architecture: Architecture, given: Values) -> None:
        """So that bad input shows before anything is trained or timed."""
        work = self.work(settings)
        check_with_data(settings, work.split.train, is_own=self.is_own)
        work.new_spec(architecture)
        if isinstance(settings, EvaluationOptions):
            check_evaluation(settings, given, work.scored, work.context.dataset.classes)
        self.teacher(settings)

    def trials(self, settings: Any, *augmentations: Values) -> tuple[Labels, list[Losses]]:
        """The validation images' labels, and their losses after a short training with each."""
        dataset, known = self.work(settings).context.dataset, self.context.trials
        split = dataset.split(None, dataset.max_val_images)
        train, val = split.train[: trial.TRAINING_IMAGES], split.val[: trial.VALIDATION_IMAGES]
        keys = [f"{split.fingerprint()} {train.image_shape} {each}" for each in augmentations]
        if missing := {k: a for k, a in zip(keys, augmentations, strict=True) if k not in known}:
            self.start_clock()
            terminal.note(f"Trying {len(missing)} augmentation(s) in short trainings")
            allocation = self.context.hardware.allocate(len(missing), trial.BYTES)
            tasks = [trial.AugmentationTrial(a, len(dataset.classes)) for a in missing.values()]
            arrays = train.arrays("train") | val.arrays("val")
            losses: Any = Estimator(self.context, allocation).measure(tasks, arrays)
            known |= zip(missing, losses, strict=True)
        for key, augmentation in zip(keys, augmentations, strict=True):
            self.measured[f"loss with {augmentation}"] = round(float(known[key].mean()), 3)
        return val.labels, [known[key] for key in keys]

    def teacher(self, settings: Any) -> Teacher | None:
        work, name = self.work(settings), getattr(settings, "teacher", None)
        self._teacher = self._teacher or open_teacher(name, work.context.dataset, work.split.train)
        return self._teacher

    def network(self, settings: Any, architecture: Architecture) -> TrainSpec:
        """As it would be built, within all limits."""
        spec = sized(self.work(settings).new_spec(architecture), settings)
        return within_latency(spec, settings.max_latency) if settings.max_latency else spec

    def estimator(self, settings: Any, spec: TrainSpec, tasks: int = 0) -> Estimator:
        """With the workers that so many trainings would have."""
        tasks, ranks = tasks or self.side_by_side, getattr(settings, "ranks", 1)
        allocation = self.context.hardware.allocate(tasks, spec.bytes_needed, ranks)
        return Estimator(self.work(settings).context, allocation)

    def timings(
        self, settings: Any, specs: Sequence[TrainSpec], steps: int = PROBED_STEPS, tasks: int = 0
    ) -> list[Timing]:
        probes = [Probe(replace(spec, teacher=self.teacher(settings)), steps) for spec in specs]
        estimator = self.estimator(settings, specs[0], tasks)
        timings = estimator.measure(probes, self.work(settings).arrays())
        self.measured.setdefault("seconds a step", []).extend(t.step for t in timings)
        return timings

    def source_seconds(self, settings: Any, spec: TrainSpec, estimator: Estimator) -> float:
        """Of training the network that a search's transfer attack comes from."""
        if "transfer" not in settings.attacks:
            return 0.0
        task = MakeTransferImages.beside(spec, settings, "val")
        return estimator.source_seconds(task, self.work(settings).split.arrays())

    def start_clock(self) -> float:
        """The time at which the first worker was ready. A budget is not for starting Python."""
        if self._started is None:
            allocation = self.context.hardware.allocate(1, trial.BYTES)
            Estimator(self.context, allocation).measure([check_machine], {})
            self._started = self.now()
        return self._started

    def now(self) -> float:
        """In seconds since the command began."""
        return self.context.hardware.seconds_in_use
