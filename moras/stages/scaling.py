"""A preset's sizes, adapted to the data. What the user gave is never scaled."""

import math

import numpy as np

from fpbetter.images import batch_count
from moras.config import Section, Values
from moras.data import Dataset, Labelled

FEWEST_STEPS_AN_EPOCH, SMALLEST_BATCH = 16, 16
FEWEST_SEARCH_STEPS, FEWEST_STEPS = 128, 640
# Few validation images cannot tell many candidates apart.
IMAGES_A_CANDIDATE, FEWEST_CANDIDATES = 40, 16
UNEVEN_RATIO, SMALLEST_STRIDED_SIDE, EPOCHS_THAT_OVERFIT = 1.5, 24, 10


def scaled_to_data(base: Values, given: Values, dataset: Dataset, section: Section) -> Values:
    val: int = min(base["val_images"], dataset.most_val_images)
    rest = dataset.split(None, int(given.get("val_images", val))).train
    batch_size = min(base["batch_size"], max(SMALLEST_BATCH, len(rest) // FEWEST_STEPS_AN_EPOCH))
    sizes = {
        "val_images": val,
        "train_images": min(base["train_images"] or len(rest), len(rest)),
        "batch_size": batch_size,
    }
    return sizes | (_for_own_images(base | sizes, rest, section) if dataset.own else {})


def _for_own_images(base: Values, train: Labelled, section: Section) -> Values:
    steps, counts = batch_count(len(train), base["batch_size"]), np.bincount(train.labels)
    searches = section == "search"
    epochs = max(
        base["epochs"], math.ceil((FEWEST_SEARCH_STEPS if searches else FEWEST_STEPS) / steps)
    )
    changes = {
        "epochs": epochs,
        "transfer_epochs": max(base["transfer_epochs"], math.ceil(FEWEST_SEARCH_STEPS / steps)),
        "balance": bool(counts.max() > UNEVEN_RATIO * counts.min()),
    }
    if epochs > max(base["epochs"], EPOCHS_THAT_OVERFIT):
        changes["crop"] = True
    if min(train.image_shape[1:]) < SMALLEST_STRIDED_SIDE:
        changes["stem_stride"] = 1
    if searches:
        affordable = max(FEWEST_CANDIDATES, len(train) // IMAGES_A_CANDIDATE)
        changes["budget"] = min(base["budget"], affordable)
    return changes
