"""Which images a model may be scored on: never those that it has learnt from."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from moras.data import Dataset, Labelled
from moras.data.folders import subfolders, unwrapped
from moras.data.split_names import SPELLINGS, split_named
from moras.errors import InputError
from moras.training.model import StoredModel
from moras.training.seen import has_seen, recorded_as_seen
from moras.training.splits import read_split

SEEN, COPIES = "that the model has seen", "that are copies of images that it has learnt from"


@dataclass(frozen=True)
class Scored:
    images: Labelled
    source: str  # which images these are, for a sentence
    left_out: dict[str, int] = field(default_factory=dict)  # by the reason

    def keeping(self, rows: NDArray[np.bool_], reason: str) -> "Scored":
        if not rows.any():
            raise InputError(f"nothing is left of {self.source} without the images {reason}")
        if rows.all():
            return self
        return Scored(self.images[rows], self.source, self.left_out | {reason: int((~rows).sum())})


def _has_train_folder(dataset: Dataset) -> bool:
    return (
        bool(dataset.own)
        and any(map(split_named, subfolders(unwrapped(dataset.folder))))
        and dataset.images.table.has_splits
    )


def _split_of(dataset: Dataset, split: str) -> Scored:
    images, source = dataset.part(split), f"the {split} split of {dataset.name}"
    if split == "train" and not _has_train_folder(dataset):
        source = f"all images of {dataset.name}, which has no test split"
    others = dataset.left_out.get(split)
    return Scored(images, source, {"of other classes": others} if others else {})


def for_foreign_model(dataset: Dataset, split: str) -> Scored:
    """Nothing says what it has seen, except that a split named train is for training."""
    if split == "val" and not dataset.has("val"):
        raise InputError(f"--split val needs a val split, which {dataset.name} lacks")
    split = next((name for name in (split, "val") if dataset.has(name)), "train")
    if split == "train" and _has_train_folder(dataset):
        raise InputError(
            f"{dataset.folder} holds only training images; add test/ or val/, or give the folder "
            "that holds the classes"
        )
    scored = _split_of(dataset, split if dataset.own else "test")
    if split == "train" and dataset.own:
        caveat = "moras cannot tell whether the model was trained on them"
        return replace(scored, source=f"{scored.source} ({caveat})")
    if not (dataset.own and dataset.has("train")):
        return scored
    is_copy = dataset.are_copies(scored.images, dataset.part("train"))
    return scored.keeping(~is_copy, "that are copies of training images")


def for_stored_model(model: StoredModel, dataset: Dataset, split: str) -> Scored:
    """Whatever has been added to the data since, the model is never scored on what it has seen."""
    if (
        dataset.own
        and str(dataset.own)
        == model.card.settings.get("extra_data")
        != model.card.settings["dataset"]
    ):
        raise InputError(f"the model in {model.folder} was trained on {dataset.own} as extra data")
    sizing = model.card.sizing
    own = dataset.reading(sizing=sizing, channels=sizing.channels) if dataset.own else dataset
    if split != "test":
        scored = Scored(own_images(model, own, split), "the model's validation images")
    else:
        scored = _unseen(model, own)
    if own is dataset:
        return scored
    # The model knows its images at its own size, so at another they are found by their files.
    parts = (dataset.part(name) for name in SPELLINGS if dataset.has(name))
    found = (part.at(scored.images.origins) for part in parts)
    return replace(scored, images=max(found, key=len))


def _unseen(model: StoredModel, dataset: Dataset) -> Scored:
    recorded, seen = read_split(model.folder), recorded_as_seen(model)
    held_out = recorded.get("test", ())
    if dataset.makes_test and not recorded:
        raise InputError(f"without {model.folder / 'split.json'}, give data with a test split")
    scored = _split_of(dataset, "train" if dataset.makes_test else "test")
    if dataset.makes_test and len(own := scored.images.named(held_out)):
        names = set(scored.images.hex_hashes())
        # A folder of mostly new images is scored on those, whatever strays it holds.
        is_mostly_known = len(names - seen - {*held_out}) <= len(own)
        if not seen.isdisjoint(names) and (is_mostly_known or _is_unchanged(dataset, held_out)):
            reason = "of other classes, or" if scored.left_out else "that are"
            lost = len(held_out) - len(own)
            source = f"the part of {dataset.name} that was held out of training"
            scored = Scored(own, source, {f"{reason} no longer there": lost} if lost else {})
    scored = scored.keeping(np.array([n not in seen for n in scored.images.hex_hashes()]), SEEN)
    is_its_split = set(held_out) >= set(scored.images.hex_hashes())
    if not dataset.own or (is_its_split and model.card.settings.get("near_copies")):
        return scored
    copies = has_seen(model, scored.images, dataset.classes)
    if is_its_split and copies.any():  # a stored split stays as it is
        caveat = f"{copies.sum():,} of them are near copies of training images, so retrain it"
        return replace(scored, source=f"{scored.source} ({caveat})")
    return scored.keeping(~copies, COPIES)


def _is_unchanged(dataset: Dataset, held_out: list[str]) -> bool:
    """A model that was trained on a part of its data has no record of the rest."""
    return dataset.test.hex_hashes() == held_out


def in_class_order(images: Labelled, classes: list[str], order: list[str]) -> Labelled:
    return replace(images, labels=np.array([order.index(name) for name in classes])[images.labels])


def own_images(model: StoredModel, dataset: Dataset, split: str) -> Labelled:
    """The images that the model was trained on, or chosen on."""
    names = read_split(model.folder).get(split, ())
    images = dataset.part(split if dataset.has(split) else "train").named(names)
    if not names or len(images) < len(names):
        lack = f"{dataset.folder} lacks some of them" if names else "it has none on record"
        raise InputError(
            f"this needs the {split} images of the model in {model.folder}, but {lack}"
        )
    return images
