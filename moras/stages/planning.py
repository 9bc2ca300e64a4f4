"""Turns a request into the settings of a search or a retraining, before any long work."""

from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import torch

from fpbetter import SkippableBlock
from fpbetter.methods import named_method
from fpbetter.scoring import check_attacks
from moras.config import Request, Section, Values, checked, default_preset, preset_values
from moras.data import Dataset, Split
from moras.errors import InputError, as_input_error, one_line
from moras.settings import RetrainSettings, SearchSettings, Shared
from moras.storage.folder import Origin, RunFolder
from moras.tasks import Job
from moras.workers.site import Site, open_site
from search_spaces import Architecture, find_space

S = TypeVar("S", SearchSettings, RetrainSettings)

FEWEST_STEPS_AN_EPOCH = 16


@dataclass(frozen=True)
class Context:
    """The data and the hardware that all stages of a command share."""

    dataset: Dataset
    site: Site

    @classmethod
    def open(cls, given: Values) -> "Context":
        shared = checked(Shared, {k: v for k, v in given.items() if k in Shared.model_fields})
        return cls(Dataset(shared.dataset, shared.data_dir), open_site(shared))

    def presets(self, request: Request) -> tuple[str, ...]:
        if request.given.get("table"):
            return request.presets or ("table",)
        return request.presets or (default_preset(self.dataset.name, self.site.device),)


@dataclass(frozen=True)
class Resolved(Generic[S]):
    settings: S
    presets: tuple[str, ...]
    base: Values
    dataset: Dataset

    @cached_property
    def split(self) -> Split:
        return self.dataset.split(self.settings.train_images, self.settings.val_images)

    def origin(self, data: str, extra_settings: Values | None = None) -> Origin:
        settings = self.settings.model_dump(mode="json") | (extra_settings or {})
        return Origin(self.presets, self.base, settings, data)


def resolve(
    kind: type[S],
    section: Section,
    request: Request,
    folder: RunFolder,
    context: Context,
    architecture: Architecture | None = None,
) -> Resolved[S]:
    record = folder.record()
    stored = record is not None and list(request.presets) in ([], record["presets"])
    if record and stored:
        presets, base = tuple(record["presets"]), record["base"]
    else:
        presets = context.presets(request)
        base = checked(kind, preset_values(presets, kind, section)).model_dump(mode="json")

    early = checked(kind, base | request.given)
    trains = not request.given.get("table")
    if trains:
        _check_names(early, has_cells=architecture is None or architecture.genes is not None)
    known = None if stored else {"dataset", *request.given}  # a fresh preset is not yet scaled
    folder.check_settings(early.model_dump(mode="json", include=known, exclude_none=True))

    if not trains:
        return Resolved(early, presets, base, context.dataset)
    if not stored:
        base = base | _scaled_to_data(base, request.given, context.dataset)
    settings = checked(kind, base | request.given)
    split = context.dataset.split(settings.train_images, settings.val_images)
    settings = settings.model_copy(update={"train_images": len(split.train)})
    return Resolved(settings, presets, base, context.dataset)


def _check_names(settings: SearchSettings | RetrainSettings, *, has_cells: bool) -> None:
    with as_input_error():
        find_space(settings.space)
        named_method(settings.method)
        check_attacks(settings.attacks)
    if has_cells and settings.skeleton == "plain" and settings.method == "fp-better":
        raise InputError(
            "fp-better skips residual branches, and the plain skeleton has none; "
            "add --method fgsm-rs, or use --skeleton residual"
        )


def check_network(job: Job, image_shape: tuple[int, ...]) -> None:
    """A mistake in a user's space shows here, and does not use up a search's budget."""
    blueprint = job.blueprint
    where = f"the space {blueprint.architecture.space}, for genes {blueprint.architecture},"
    try:
        model = job.new_model("cpu").eval()
        with torch.no_grad():
            shape = tuple(model(torch.zeros(2, *image_shape)).shape)
    except Exception as error:  # a user's code can raise anything
        raise InputError(f"{where} fails: {one_line(error)}") from None
    if shape != (2, blueprint.classes):
        raise InputError(f"{where} gives logits of shape {shape}, not {(2, blueprint.classes)}")
    can_skip = any(isinstance(module, SkippableBlock) for module in model.modules())
    if job.recipe.samples_subnetworks and not can_skip:
        raise InputError(f"{where} has no block to skip; use wrap_cell, or --method fgsm-rs")


def _scaled_to_data(base: Values, given: Values, dataset: Dataset) -> Values:
    """Shrinks a preset's sizes to a small data set. What the user gave is never scaled."""
    val = min(base["val_images"], max(2, len(dataset.available) // 5))
    rest = len(dataset.split(None, given.get("val_images") or val).train)
    return {
        "val_images": val,
        "train_images": min(base["train_images"] or rest, rest),
        "batch_size": min(base["batch_size"], max(16, rest // FEWEST_STEPS_AN_EPOCH)),
    }


def describe_training(resolved: Resolved[S], context: Context) -> str:
    settings = resolved.settings
    return (
        f"Preset {', '.join(resolved.presets)} on {context.site.device}; {settings.dataset}, "
        f"{len(context.dataset.classes)} classes, {settings.train_images:,} training and "
        f"{settings.val_images:,} validation images; "
        f"{settings.epochs} epoch(s) of {settings.method}"
    )
