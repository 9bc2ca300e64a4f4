"""The images and the network that some settings describe."""

from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from moras.data import Labelled, Split
from moras.data.extra import ExtraImages, extra_images
from moras.output import terminal
from moras.settings.declarations import TrainingSettings
from moras.training.checks import check_memory, check_network
from moras.training.context import Context
from moras.training.spec import LARGER, TrainSpec
from moras.workers.pool import Arrays
from search_spaces import Architecture

S = TypeVar("S", bound=TrainingSettings)


@dataclass(frozen=True)
class Workload(Generic[S]):
    context: Context
    settings: S

    @property
    def split(self) -> Split:
        return self.context.dataset.split(self.settings.train_images, self.settings.val_images)

    @property
    def scored(self) -> Labelled:
        is_val = getattr(self.settings, "split", None) == "val"
        return self.split.val if is_val else self.context.dataset.test

    @property
    def extra(self) -> ExtraImages | None:
        path = getattr(self.settings, "extra_data", None)
        return path and extra_images(path, self.context.dataset, self.settings.val_images)

    def arrays(self) -> Arrays:
        """What its workers share."""
        split, settings = self.split, self.settings
        larger = settings.zoom < 1 and self.context.dataset.larger(split.train)
        return split.arrays() | (larger.arrays(LARGER) if larger else {})

    def fingerprint(self) -> str:
        return self.split.fingerprint() + (self.extra.fingerprint if self.extra else "")

    def new_spec(self, architecture: Architecture) -> TrainSpec:
        classes = len(self.context.dataset.classes)
        spec = TrainSpec.of(architecture, self.settings, self.split.train, classes)
        spec = replace(spec, extra=self.extra)
        if architecture.is_external:  # its memory can only be estimated once it is known to run
            check_network(spec)
        check_memory(spec, self.context.hardware)
        if not architecture.is_external:
            check_network(spec)
        return spec

    def describe(self) -> str:
        settings, dataset, copies = self.settings, self.context.dataset, self.split.kept_out
        length = f"{settings.steps:,} steps" if settings.steps else f"{settings.epochs} epoch(s)"
        line = (
            f"{dataset.name}, "
            f"{terminal.classes(dataset.classes)}, {settings.train_images:,} training and "
            f"{len(self.split.val):,} validation images of "
            f"{terminal.size(self.split.train.image_shape)}; "
            f"{length} of {settings.method}"
        )
        if self.extra:
            count = len(self.extra.labels)
            line += f", with {settings.extra_share:.0%} of each batch from {count:,} extra images"
        if settings.zoom < 1:
            line += ", on zoomed crops"
        if dataset.own and not settings.flip:
            line += ", without mirroring"
        if settings.kernels == "compiled":
            line += ", after some minutes of compiling"
        if copies:
            line += f". {copies:,} copies of validation or test images are kept out"
        if left_out := sum(dataset.left_out.values()):
            line += f". {left_out:,} images of other classes are left out"
        return line
