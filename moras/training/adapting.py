"""A preset's sizes, adapted to the data. What the user gave is never scaled."""

import math

import numpy as np

from fpbetter.images import batch_count
from moras.data import Dataset, Labelled
from moras.settings.sources import Stage, Values

MIN_STEPS_AN_EPOCH, MIN_BATCH = 16, 16
MIN_SEARCH_STEPS, MIN_STEPS = 128, 640
# Few validation images cannot tell many candidates apart.
IMAGES_A_CANDIDATE, MIN_CANDIDATES = 40, 16
UNEVEN_RATIO, MIN_STRIDED_SIDE, EPOCHS_THAT_OVERFIT = 1.5, 24, 10


def scaled_to_data(base: Values, given: Values, dataset: Dataset, section: Stage) -> Values:
    val: int = min(base["val_images"], dataset.max_val_images)
    rest = dataset.split(None, int(given.get("val_images", val))).train
    batch_size = min(base["batch_size"], max(MIN_BATCH, len(rest) // MIN_STEPS_AN_EPOCH))
    sizes: Values = {
        "val_images": val,
        "train_images": min(base["train_images"] or len(rest), len(rest)),
        "batch_size": batch_size,
    }
    if not dataset.own:
        return sizes
    sizes |= {"near_copies": True, "bit_depth": dataset.bit_depth}
    if base["flip"] and "flip" not in given:
        sizes["flip"] = dataset.may_be_mirrored
    return sizes | _for_own_images(base | sizes, rest, section)


def _for_own_images(base: Values, train: Labelled, section: Stage) -> Values:
    steps, counts = batch_count(len(train), base["batch_size"]), np.bincount(train.labels)
    searches = section == "search"
    epochs = max(base["epochs"], math.ceil((MIN_SEARCH_STEPS if searches else MIN_STEPS) / steps))
    changes = {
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
