"""Turns a request into the settings of a search or a retraining, before any long work."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, cast

from fpbetter.images import batch_count
from fpbetter.methods import named_method
from fpbetter.training import epoch_sizes
from moras.data import Dataset, Split
from moras.data.decoding import Sizing
from moras.data.extra import ExtraImages, extra_images
from moras.errors import InputError, as_input_error
from moras.output import terminal
from moras.output.curves import Curves
from moras.settings.declarations import (
    RetrainSettings,
    Settings,
    Shared,
    TrainingSettings,
)
from moras.settings.parsing import DATASETS, sides
from moras.settings.scopes import Scope, names_in
from moras.settings.sources import (
    Request,
    Values,
    as_json,
    check_threat,
    checked,
    default_preset,
    preset_values,
    section_of,
    special_values,
    under_norm,
)
from moras.storage.folder import RUNS, Origin, RunFolder
from moras.training.adapting import scaled_to_data, undoes_pretraining, working_size, yielding_to
from moras.training.checks import (
    check_contrast,
    check_kernel_settings,
    check_memory,
    check_method_fits,
    check_names,
    check_network,
    code_fingerprint,
)
from moras.training.spec import LARGER, TrainSpec, method_for, recipe_of
from moras.workers.hardware import Hardware, open_hardware
from moras.workers.pool import Arrays
from search_spaces import Architecture

FINE_TUNING_STEPS = 600
RELEARNING = {"learning_rate": 0.06, "label_smoothing": 0.3}  # at the gentle rate, it collapsed
SHARED_DEFAULTS = Shared().model_dump()
S = TypeVar("S", bound=TrainingSettings)


def _shared(given: Values) -> Shared:
    return checked(Shared, {k: v for k, v in given.items() if k in Shared.model_fields})


def open_dataset(given: Values, **options: Any) -> Dataset:
    shared = _shared(given)
    if shared.image_size or shared.dataset in DATASETS:
        options["sizing"] = Sizing(*sides(shared.image_size)) if shared.image_size else None
    columns = {f"{part}_column" for part in ("image", "label", "split", "group")}
    options |= shared.model_dump(include={"stream", "classes", "labels", *columns})
    options |= {
        "near_copies": given.get("near_copies", True),
        "split_version": given.get("split_version", 2),
        "bit_depth": given.get("bit_depth"),
    }
    return Dataset(shared.dataset, shared.data_dir, **options)


@dataclass(frozen=True)
class Context:
    """The data and the hardware that all stages of a command share."""

    dataset: Dataset
    hardware: Hardware
    curves: Curves
    side_by_side: int = 1  # the trainings that will share the hardware
    search_share: float = 1  # of a time budget; below 1, the rest is for retraining and evaluating
    budget_ends: float = math.inf  # of such a budget, by `time.monotonic`
    defaults: Values = field(default_factory=dict)  # of the command, in place of the presets'
    parent: Path = RUNS  # of the folders that are not named with --out
    stored: dict[Path, list[tuple[Path, Values]]] = field(default_factory=dict)  # read once

    @classmethod
    def open(cls, given: Values, hardware: Hardware | None = None, **options: Any) -> "Context":
        """`options` are for reading the images as some model needs them."""
        shared, dataset = _shared(given), open_dataset(given, **options)
        return cls(dataset, hardware or open_hardware(shared), Curves(shared.tensorboard))

    def as_in(self, settings: Values) -> "Context":
        """With a user's images read and split as a folder with these settings had them."""
        stored = SHARED_DEFAULTS | settings
        dataset = self.at_size(stored["image_size"]).dataset
        if dataset.own:
            dataset = dataset.reading(**{n: stored[n] for n in ("near_copies", "split_version")})
            if dataset.bit_depth != stored["bit_depth"]:
                dataset = dataset.reading(bit_depth=stored["bit_depth"])
        return replace(self, dataset=dataset)

    def at_size(self, size: int | str | None) -> "Context":
        if not size:
            return self
        return replace(self, dataset=self.dataset.reading(sizing=Sizing(*sides(size))))

    def within(self, parent: Path) -> "Context":
        return replace(self, parent=parent)

    def presets(self, request: Request) -> tuple[str, ...]:
        if request.given.get("table"):
            return request.presets or ("table",)
        return request.presets or (default_preset(self.dataset.name, self.hardware.device),)


@dataclass(frozen=True)
class Setup(Generic[S]):
    """What every stage that trains has: its settings, its images and its folder."""

    context: Context
    folder: RunFolder
    presets: tuple[str, ...]
    base: Values  # the defaults and presets as they were, so that a new release changes no run
    settings: S

    @property
    def split(self) -> Split:
        return self.context.dataset.split(self.settings.train_images, self.settings.val_images)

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

    def origin(self, **extra_settings: Any) -> Origin:
        settings = self.settings.model_dump(mode="json") | extra_settings
        code = code_fingerprint(self.folder.kind, settings)
        return Origin(self.presets, self.base, settings, self.fingerprint(), code)

    def claimed(self, **extra_settings: Any) -> AbstractContextManager[None]:
        return self.folder.claimed(self.origin(**extra_settings), self.context.hardware.describe())

    def keeping(self, budget: int, defaults: Values) -> Self:
        """With the defaults that were worked out for it. They count as part of its presets."""
        base = self.base | {n: value for n, value in defaults.items() if self.base[n] is None}
        kept = {name: getattr(self.settings, name) or defaults[name] for name in defaults}
        settings = self.settings.model_copy(update=kept | {"budget": budget})
        return replace(self, settings=cast(S, settings), base=base)

    def fitted(self, values: Values) -> Self:
        """With settings that were measured. They are stored as if a preset had given them."""
        settings = self.settings.model_copy(update=values)
        base = self.base | settings.model_dump(mode="json", include=set(values))
        return replace(self, base=base, settings=cast(S, settings))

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
            f"Preset {', '.join(self.presets)} on {self.context.hardware.device}; {dataset.name}, "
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


def resolve(
    kind: type[S], request: Request, folder: RunFolder, context: Context, arch: Architecture | None
) -> Setup[S]:
    section = section_of(kind)
    record = folder.record()
    stored = record is not None and list(request.presets) in ([], record["presets"])
    if record and stored:
        presets, base = tuple(record["presets"]), record["base"]
        kept = names_in(kind, Scope.KEPT) & record["settings"].keys()
        request = request.over({name: record["settings"][name] for name in kept})
    else:
        presets = context.presets(request)
        base = checked(kind, preset_values(presets, kind, section)).model_dump(mode="json")
        base = under_norm(base, request.given)
        base |= {n: v for n, v in context.defaults.items() if n != "image_size" or not base[n]}
        base |= _suited(presets, kind, base | request.given, arch)
        base |= yielding_to(request.given, base)

    early = checked(kind, base | request.given)
    check_threat(early)
    trains = not request.given.get("table")
    if trains:
        check_names(early, arch)
        check_kernel_settings(early, context.hardware.device)
    known = None if stored else {"dataset", *request.given}  # a fresh preset is not yet scaled
    folder.check_settings(early.model_dump(mode="json", include=known, exclude_none=True))

    if not trains:
        return Setup(context, folder, presets, base, early)
    if not stored:
        base = base | working_size(base, request.given, context.dataset, arch)
        context = context.at_size((base | request.given)["image_size"])
        base = base | scaled_to_data(base, request.given, context.dataset, section)
        if arch and arch.config:
            base = base | fine_tuning(kind, base, request.given)
            if kind is RetrainSettings and context.hardware.device == "cpu":
                base |= {"attacks": ["pgd-10", "margin"], "checks": False}  # the rest takes hours
    settings, context = checked(kind, base | request.given), context.as_in(base | request.given)
    split = context.dataset.split(settings.train_images, settings.val_images)
    if named_method(settings.method).holds_out and len(split.train) < 3:
        raise InputError(f"{settings.method} holds a batch out, so it needs more training images")
    if settings.steps:
        _, epochs = epoch_sizes(recipe_of(settings), len(split.train))
        if request.given.get("epochs", epochs) != epochs:
            raise InputError("give --steps or --epochs, not both")
        base = base | {"epochs": epochs}
    if context.dataset.own:
        check_contrast(split.train, settings.threat)
    check_method_fits(settings, split.train)
    settings = checked(kind, base | request.given | {"train_images": len(split.train)})
    return Setup(context, folder, presets, base, settings)


def _suited(
    presets: Sequence[str], kind: type[S], values: Values, architecture: Architecture | None
) -> Values:
    """What the presets say for this method and network. Whatever the user gave comes on top."""
    with as_input_error():
        advised = dict(named_method(values["method"]).advised)
    method = method_for(architecture, values["method"])
    chosen = {"method": method, "space": values["space"]}
    if values["space"] == "darts" and (architecture is None or architecture.genes):
        chosen["skeleton"] = values["skeleton"]  # only there does it change what a width costs
    own = special_values(presets, kind, **chosen) | advised
    return as_json(kind, own if method == values["method"] else own | {"method": method})


def fine_tuning(kind: type[S], base: Values, given: Values) -> Values:
    """The recipe for a pretrained network, in the place of the one for training from scratch."""
    values = preset_values(["fine-tuning"], kind, section_of(kind))
    current = base | given
    values |= RELEARNING if undoes_pretraining(current) else {}
    steps = batch_count(
        current["train_images"] or base["train_images"], (values | given)["batch_size"]
    )
    values["epochs"] = max(values["epochs"], math.ceil(FINE_TUNING_STEPS / steps))
    return as_json(kind, values | dict(named_method(current["method"]).advised))


def falling_back(presets: Sequence[str], kind: type[Settings], method: str) -> Values:
    """The changes that take a training from `method` to FGSM-RS, with that method's defaults."""
    plain = checked(kind, preset_values(presets, kind, section_of(kind)))
    names = special_values(presets, kind, method=method).keys()
    return plain.model_dump(include=set(names)) | {"method": "fgsm-rs"}
