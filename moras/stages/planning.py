"""Turns a request into the settings of a search or a retraining, before any long work."""

from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
import torch

from fpbetter import Recipe, SkippableBlock
from fpbetter.launching import check_kernels
from fpbetter.methods import named_method
from fpbetter.scoring import check_attacks
from moras.config import Request, Section, Values, checked, default_preset, preset_values
from moras.data import Dataset, Labelled, Split
from moras.data.decoding import Sizing
from moras.errors import InputError, as_input_error, one_line
from moras.jobs import Job
from moras.parsing import DATASETS
from moras.settings import RetrainSettings, SearchSettings, Shared, TuneSettings
from moras.stages.scaling import scaled_to_data
from moras.storage.folder import Origin, RunFolder
from moras.workers.site import Site, open_site
from search_spaces import Architecture, find_architecture, find_space
from search_spaces.catalog import SPACES
from search_spaces.references import is_residual

S = TypeVar("S", SearchSettings, RetrainSettings, TuneSettings)


@dataclass(frozen=True)
class Context:
    """The data and the hardware that all stages of a command share."""

    dataset: Dataset
    site: Site

    @classmethod
    def open(
        cls, given: Values, site: Site | None = None, sizing: Sizing | None = None
    ) -> "Context":
        """`sizing` is a model's, to which a user's own images are brought."""
        shared = checked(Shared, {k: v for k, v in given.items() if k in Shared.model_fields})
        if shared.image_size or shared.dataset in DATASETS:
            sizing = Sizing(shared.image_size, shared.image_size) if shared.image_size else None
        dataset = Dataset(shared.dataset, shared.data_dir, sizing, shared.stream)
        return cls(dataset, site or open_site(shared))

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
        base |= _suited_to_the_method(base | request.given, architecture)

    early = checked(kind, base | request.given)
    trains = not request.given.get("table")
    if trains:
        _check_names(early, architecture)
        _check_kernels(early, context.site.device)
    known = None if stored else {"dataset", *request.given}  # a fresh preset is not yet scaled
    folder.check_settings(early.model_dump(mode="json", include=known, exclude_none=True))

    if not trains:
        return Resolved(early, presets, base, context.dataset)
    if not stored:
        base = base | scaled_to_data(base, request.given, context.dataset, section)
    settings = checked(kind, base | request.given)
    split = context.dataset.split(settings.train_images, settings.val_images)
    if named_method(settings.method).holds_out and len(split.train) < 3:
        raise InputError(f"{settings.method} holds a batch out, so it needs more training images")
    if context.dataset.own:
        _check_contrast(split.train, settings.epsilon)
    settings = settings.model_copy(update={"train_images": len(split.train)})
    return Resolved(settings, presets, base, context.dataset)


def lacks_branches(architecture: Architecture | None) -> bool:
    """Whether it is a reference network in which FP-Better has nothing to skip."""
    return bool(architecture and architecture.genes is None and not is_residual(str(architecture)))


def _suited_to_the_method(values: Values, architecture: Architecture | None) -> Values:
    """Changes to a preset, under whatever the user gave."""
    with as_input_error():
        advised = dict(named_method(values["method"]).advised)
    fall_back = lacks_branches(architecture) and Recipe(values["method"]).samples_subnetworks
    return advised | ({"method": "fgsm-rs"} if fall_back else {})


def _check_names(settings: S, architecture: Architecture | None) -> None:
    with as_input_error():
        find_space(settings.space)
        find_architecture(settings.transfer_source)
        named_method(settings.method)
        check_attacks(getattr(settings, "attacks", ()))
    if not Recipe(settings.method).samples_subnetworks:
        return
    skips = f"{settings.method} skips residual branches, and"
    if lacks_branches(architecture):
        raise InputError(f"{skips} {architecture} has none; use --method fgsm-rs")
    if settings.skeleton == "plain" and (architecture is None or architecture.genes):
        raise InputError(
            f"{skips} the plain skeleton has none; add --method fgsm-rs, or use --skeleton residual"
        )


def _check_contrast(images: Labelled, epsilon: float) -> None:
    """As with integers of 0 and 1, or 12-bit scans in 16-bit files."""
    span = int(np.ptp(np.asarray(images[:64].pixels)))
    if span <= 2 * 255 * epsilon and span < 32:
        raise InputError(
            f"the pixels span only {span} of 255 levels, which this epsilon would erase; "
            "rescale the images, or lower --epsilon"
        )


def _check_kernels(settings: S, device: str) -> None:
    if settings.kernels == "compiled" and isinstance(settings, SearchSettings):
        raise InputError(
            "compiling takes minutes for each network, so a search cannot use it; "
            "on run, give --retrain.kernels compiled"
        )
    chosen = settings.model_dump(include={"method", "kernels", "logit_penalty"})
    with as_input_error():
        check_kernels(Recipe(**chosen), device)


def check_network(job: Job, image_shape: tuple[int, ...]) -> None:
    """A mistake in a user's space shows here, and does not use up a search's budget."""
    blueprint = job.blueprint
    if blueprint.architecture.space in SPACES:
        return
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


def describe_training(resolved: Resolved[S], context: Context) -> str:
    settings, copies = resolved.settings, resolved.split.kept_out
    line = (
        f"Preset {', '.join(resolved.presets)} on {context.site.device}; {context.dataset.name}, "
        f"{len(context.dataset.classes)} classes, {settings.train_images:,} training and "
        f"{settings.val_images:,} validation images; "
        f"{settings.epochs} epoch(s) of {settings.method}"
    )
    if settings.kernels == "compiled":
        line += ", after some minutes of compiling"
    return line + (f". {copies:,} copies of validation or test images are kept out" * bool(copies))
