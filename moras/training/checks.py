"""Mistakes in a training's settings, which are refused before any long work."""

import math
from pathlib import Path

import numpy as np
import torch

from fpbetter import Recipe, Threat
from fpbetter.blocks import residual_blocks
from fpbetter.launching import check_kernels
from fpbetter.methods import named_method
from fpbetter.scoring import check_attacks
from moras.data import Labelled
from moras.data.capacity import total_memory
from moras.errors import InputError, as_input_error, one_line
from moras.output import terminal
from moras.settings.declarations import (
    SearchSettings,
    TrainingSettings,
)
from moras.settings.sources import Values, check_threat
from moras.storage.files import short_hash
from moras.storage.fingerprints import plugin_fingerprint
from moras.storage.folder import Kind, binding
from moras.training.model import WEIGHT_FILES, model_folder
from moras.training.spec import TrainSpec, lacks_branches
from moras.workers.hardware import Hardware
from search_spaces import Architecture, build, find_architecture, find_space
from search_spaces.catalog import SPACES
from search_spaces.external import TIMM, is_timm
from search_spaces.memory import module_bytes

MEMORY_SLACK = 2
PGI_BYTES = 20  # for each pixel: two half-precision numbers, and a checkpoint's copies of them


def check_settings(
    settings: TrainingSettings, architecture: Architecture | None, device: str
) -> None:
    check_threat(settings)
    _check_names(settings, architecture)
    check_kernel_settings(settings, device)


def _check_names(settings: TrainingSettings, architecture: Architecture | None) -> None:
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
    has_cells = settings.space != "resnet"
    if settings.skeleton == "plain" and has_cells and (architecture is None or architecture.genes):
        raise InputError(
            f"{skips} the plain skeleton has none; add --method fgsm-rs, or use --skeleton residual"
        )


def check_contrast(images: Labelled, threat: Threat) -> None:
    """As with integers of 0 and 1, or 12-bit scans in 16-bit files."""
    span = int(np.ptp(np.asarray(images[:64].pixels)))
    if threat.norm == "linf" and span <= 2 * 255 * threat.epsilon and span < 32:
        raise InputError(
            f"the pixels span only {span} of 255 levels, which this epsilon would erase; "
            "rescale the images, or lower --epsilon"
        )


def check_with_data(settings: TrainingSettings, train: Labelled, *, is_own: bool) -> None:
    if named_method(settings.method).holds_out and len(train) < 3:
        raise InputError(f"{settings.method} holds a batch out, so it needs more training images")
    if is_own:
        check_contrast(train, settings.threat)
    ranks = getattr(settings, "ranks", 1)
    if min(settings.batch_size, len(train)) < 4 * ranks > 4:
        raise InputError(f"--ranks {ranks} needs batches of at least {4 * ranks} images")
    if ranks > 1 and settings.method in ("free", "awp"):
        raise InputError(
            f"{settings.method} would differ between the ranks, so it takes no --ranks"
        )
    if settings.method != "fgsm-pgi":
        return
    keeps = "fgsm-pgi keeps a perturbation for each training image"
    if ranks > 1 or getattr(settings, "extra_data", None):
        raise InputError(f"{keeps}, so it takes neither --ranks nor --extra-data")
    if PGI_BYTES * len(train) * math.prod(train.image_shape) > total_memory():
        raise InputError(f"{keeps}, and these would not fit in memory; lower --train-images")


def check_kernel_settings(settings: TrainingSettings, device: str) -> None:
    if settings.kernels == "compiled" and isinstance(settings, SearchSettings):
        raise InputError(
            "compiling takes minutes for each network, so a search cannot use it; "
            "on run, give --retrain.kernels compiled"
        )
    chosen = settings.model_dump(include={"method", "kernels", "logit_penalty"})
    is_alone = not getattr(settings, "teacher", None) and getattr(settings, "ranks", 1) == 1
    with as_input_error():
        check_kernels(Recipe(**chosen), device, is_alone=is_alone)


def check_network(spec: TrainSpec) -> None:
    """A mistake in a user's space or network shows here, and does not use up a search's budget."""
    blueprint = spec.blueprint
    architecture = blueprint.architecture
    if architecture.space in SPACES and not architecture.is_external:
        return
    where = f"the space {architecture.space}, for genes {architecture},"
    if architecture.is_external:
        where = f"the network {architecture}, on images of {terminal.size(spec.image_shape)},"
    try:
        model = spec.new_model("cpu").eval()
        with torch.no_grad():
            shape = tuple(model(torch.zeros(2, *spec.image_shape)).shape)
    except Exception as error:  # a user's code can raise anything
        raise InputError(f"{where} fails: {one_line(error)}") from None
    if shape != (2, blueprint.classes):
        raise InputError(f"{where} gives logits of shape {shape}, not {(2, blueprint.classes)}")
    if spec.recipe.method == "fp-better" and not residual_blocks(model):
        raise InputError(f"{where} has no block to skip; use wrap_cell, or --method fp-better+")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError(f"{where} has no weights that can be trained")


def check_memory(spec: TrainSpec, hardware: Hardware) -> None:
    """Estimates are rough, so only what is far over the memory is refused."""
    available = hardware.memory_of_a_worker()
    if spec.bytes_needed < available / 10:  # the closer estimate takes a moment
        return
    try:
        with torch.device("meta"):
            needed = module_bytes(build(spec.blueprint), spec.image_shape, spec.recipe.batch_size)
    except Exception:  # a user's network may need real numbers
        return
    if needed > MEMORY_SLACK * available:
        raise InputError(
            f"this network needs about {needed / 1e9:,.0f} GB, of {available / 1e9:.0f}; "
            "lower --channels, --cells, --batch-size or --image-size"
        )


def code_fingerprint(kind: Kind, settings: Values) -> str | None:
    """Of the user's own code and weights that decides what a folder with these settings holds."""
    if kind == "comparison":  # each of its models has a folder of its own
        return None
    own = binding(kind, settings)
    names = [own.get("space", ""), own.get("method", ""), *own.get("attacks", ())]
    names += [own.get("arch") or "", own.get("teacher") or ""]
    with as_input_error():
        code = plugin_fingerprint(*(name for name in names if not is_timm(name)))
    # A stored teacher's weights, and those of a timm network in a folder of the user's.
    folders = (Path(name.removeprefix(TIMM)) for name in names[-2:] if "/" in name)
    files = (path for folder in folders if (path := _weights_in(folder)).is_file())
    return "".join([code or "", *(short_hash(path.read_bytes()) for path in files)]) or None


def _weights_in(folder: Path) -> Path:
    return model_folder(folder) / WEIGHT_FILES["best"]
