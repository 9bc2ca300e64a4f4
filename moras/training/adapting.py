"""A preset's sizes, adapted to the data. What the user gave is never scaled."""

import math
from collections.abc import Sequence

import numpy as np

from fpbetter.images import batch_count
from moras.data import Dataset, Labelled
from moras.data.reading import DEFAULT_SIDE
from moras.errors import as_input_error
from moras.settings.declarations import Shared
from moras.settings.sources import Stage, Values
from search_spaces import Architecture
from search_spaces.catalog import has_one_size
from search_spaces.external import is_timm, timm_architecture, timm_config

MIN_STEPS_AN_EPOCH, MIN_BATCH = 16, 16
MIN_SEARCH_STEPS, MIN_STEPS = 128, 640
# Few validation images cannot tell many candidates apart.
IMAGES_A_CANDIDATE, MIN_CANDIDATES = 40, 16
MIN_BUDGET_FOR_HALVING = 16
UNEVEN_RATIO, MIN_STRIDED_SIDE, EPOCHS_THAT_OVERFIT = 1.5, 24, 10
EPOCHS_A_VALIDATION, EPOCHS_THAT_COLLAPSE = 8, 20
FEW_PHOTOS, PHOTO_SIDE, PRETRAINED_SIDE, SECONDS_FOR_PHOTOS = 10_000, 64, 128, 60
PHOTO_STEPS, MAX_PHOTO_EPOCHS, PHOTO_ZOOM, PHOTO_TURN, PHOTO_JITTER = 1500, 200, 0.5, 17.0, 0.2
SHARP_SIDE, SECONDS_FOR_SHARP = 128, 240
NARROW_UP_TO, PHOTO_CHANNELS = 2000, 24
PHOTO_RECIPE = {"label_smoothing": 0.3, "momentum": 0.9, "clean_share": 0.0, "ramp": 0.3}
MAX_FINE_TUNING_EPSILON = 4 / 255
NEVER_MIRRORED = ("mnist", "svhn")
SHIFTS_FROM_EPOCH = {7: 1 / 32, 20: 1 / 16, 50: 1 / 8}  # as shares of an image's side


def yielding_to(given: Values, base: Values) -> Values:
    """Switches off what a preset does by itself, where the user has asked for something else."""
    changes: Values = {"equal_cost": False} if given.keys() & {"channels", "cells"} else {}
    is_small = given.get("budget", MIN_BUDGET_FOR_HALVING) < MIN_BUDGET_FOR_HALVING
    if "rungs" in base and (is_small or given.get("repeat_share") or given.get("table")):
        changes["rungs"] = 1
    return changes


def scaled_to_data(base: Values, given: Values, dataset: Dataset, section: Stage) -> Values:
    val: int = min(base["val_images"], dataset.max_val_images)
    rest = dataset.split(None, int(given.get("val_images", val))).train
    batch_size = min(base["batch_size"], max(MIN_BATCH, len(rest) // MIN_STEPS_AN_EPOCH))
    sizes: Values = {
        "val_images": val,
        "train_images": min(base["train_images"] or len(rest), len(rest)),
        "batch_size": batch_size,
    }
    method = (base | given)["method"]
    if dataset.own:
        sizes |= {"near_copies": True, "split_version": 2, "bit_depth": dataset.bit_depth}
        if base["flip"] and "flip" not in given:
            sizes["flip"] = dataset.may_be_mirrored
        sizes |= _for_own_images(base | sizes, rest, section)
        # Where mirroring matters, as with text, a crop may change the class too.
        if dataset.is_of_photos and (base | sizes | given)["flip"] and given.get("crop", True):
            sizes |= _for_photos(base | sizes | {"method": method}, rest, section)
    elif dataset.name in NEVER_MIRRORED:
        sizes["flip"] = False
    if (values := base | sizes | given)["method"] == "fp-better+":
        # Muon takes steps of one size, however noisy a small batch makes their direction.
        scale = (batch_size / base["batch_size"]) ** (1 / 3)
        sizes["learning_rate"] = round(base["learning_rate"] * scale, 4)
        steps = batch_count(values["train_images"] or len(rest), values["batch_size"])
        epochs = math.ceil(values["steps"] / steps) if values["steps"] else values["epochs"]
        sizes |= suited_to_length(base | sizes | given, epochs, rest.image_shape)
    return sizes | ({"crop": True} if given.get("shift") else {})


def _for_own_images(base: Values, train: Labelled, section: Stage) -> Values:
    steps, counts = batch_count(len(train), base["batch_size"]), np.bincount(train.labels)
    searches = section == "search"
    fewest = MIN_SEARCH_STEPS if searches and base["rungs"] == 1 else MIN_STEPS
    epochs = max(base["epochs"], math.ceil(fewest / steps))
    changes: Values = {
        "epochs": epochs,
        "transfer_epochs": max(base["transfer_epochs"], math.ceil(MIN_SEARCH_STEPS / steps)),
        "balance": bool(counts.max() > UNEVEN_RATIO * counts.min()),
    }
    if epochs > max(base["epochs"], EPOCHS_THAT_OVERFIT):
        changes["crop"] = True
    if min(train.image_shape[1:]) < MIN_STRIDED_SIDE:
        changes["stem_stride"] = 1
    if searches:
        affordable = max(MIN_CANDIDATES, len(train) // IMAGES_A_CANDIDATE)
        changes["budget"] = min(base["budget"], affordable)
    return changes


def undoes_pretraining(values: Values) -> bool:
    """At so large an epsilon, little of a pretrained network's features is of use."""
    threat = Shared(**{name: values[name] for name in ("norm", "epsilon") if name in values}).threat
    return threat.norm == "linf" and threat.epsilon > MAX_FINE_TUNING_EPSILON


def working_size(
    base: Values, given: Values, dataset: Dataset, arch: Architecture | None
) -> Values:
    """Few photos leave time for more pixels, and pretrained networks need them."""
    if (base | given)["image_size"]:
        return {}
    if arch and arch.config and (side := timm_config(arch)["side"]):
        return {"image_size": side}
    if not dataset.own or dataset.options.sizing or not dataset.is_of_photos:
        return {}
    if arch and arch.config:
        return {"image_size": PHOTO_SIDE if undoes_pretraining(base | given) else PRETRAINED_SIDE}
    seconds = given.get("time_budget") or math.inf
    if seconds < SECONDS_FOR_PHOTOS or dataset.photos > FEW_PHOTOS:
        return {"image_size": DEFAULT_SIDE}
    # A genome's stem takes longer strides over more pixels. Other networks would only get slower.
    is_cheap = (not arch or arch.genes) and dataset.photos <= NARROW_UP_TO
    is_sharp = is_cheap and seconds >= SECONDS_FOR_SHARP and dataset.typical_side >= SHARP_SIDE
    return {"image_size": SHARP_SIDE if is_sharp else PHOTO_SIDE}


def common_size(given: Values, dataset: Dataset, names: Sequence[str]) -> Values:
    """One for all of these networks, since another size would give another split."""
    with as_input_error():
        pretrained = next((timm_architecture(name) for name in names if is_timm(name)), None)
        fixed = next((Architecture(name=name) for name in names if has_one_size(name)), None)
        return working_size({"image_size": None}, given, dataset, pretrained or fixed)


def _for_photos(base: Values, train: Labelled, section: Stage) -> Values:
    # A preset without a stride is for a GPU, which can afford larger maps.
    stride = min(train.image_shape[1:]) // (24 if base["stem_stride"] > 1 else 64)
    changes: Values = {"stem_stride": min(4, max(base["stem_stride"], stride))}
    if len(train) > FEW_PHOTOS:
        return changes
    steps = batch_count(len(train), base["batch_size"])
    fewest = MIN_STEPS if section == "search" else PHOTO_STEPS
    epochs = max(base["epochs"], min(MAX_PHOTO_EPOCHS, math.ceil(fewest / steps)))
    changes |= {"zoom": PHOTO_ZOOM, "turn": PHOTO_TURN, "jitter": PHOTO_JITTER, "epochs": epochs}
    if base["method"] == "fp-better+":
        changes |= PHOTO_RECIPE
    if len(train) <= NARROW_UP_TO:  # a wider network only learns them by heart sooner
        changes["channels"] = min(base["channels"], PHOTO_CHANNELS)
    return changes


def suited_to_length(base: Values, epochs: int, image_shape: tuple[int, ...]) -> Values:
    """Shifts and noise slow a short training down, and keep a long one from overfitting."""
    changes: Values = {}
    if base["validations"]:
        changes["validations"] = max(base["validations"], epochs // EPOCHS_A_VALIDATION)
    if (side := min(image_shape[1:])) < MIN_STRIDED_SIDE:  # a pixel is much of so small an image
        return changes
    if epochs > EPOCHS_THAT_COLLAPSE:
        changes["noise"] = None  # the method's own, which is wider
    shares = [share for start, share in SHIFTS_FROM_EPOCH.items() if epochs > start]
    shift = {"crop": True, "shift": round(max(shares) * side)} if shares else {"crop": False}
    shift |= {"crop": True} if base.get("shift") and not shares else {}
    return changes | shift
