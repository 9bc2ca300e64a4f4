"""All that a stored model has learnt from, so that it is never scored on any of it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moras.data import Dataset, Labelled
from moras.data.copies import Sketches
from moras.data.extra import open_extra
from moras.data.reading import TableOptions
from moras.errors import InputError
from moras.training.model import StoredModel
from moras.training.splits import read_split


def recorded_as_seen(model: StoredModel) -> set[str]:
    recorded = read_split(model.folder)
    return {*recorded.get("train", ()), *recorded.get("val", ())}


def has_seen(model: StoredModel, images: Labelled, classes: list[str]) -> NDArray[np.bool_]:
    """Which of these images of `classes` it was trained or chosen on, or are near copies of such.

    Its record names those very images. Copies and extra images are found only while the data is
    still in its place, since a model's folder holds no pictures of them.
    """
    known, names = model.card.classes, recorded_as_seen(model)
    seen = np.array([name in names for name in images.hex_hashes()])
    places = np.array([known.index(name) if name in known else len(known) for name in classes])
    sketches = Sketches.of(images)._replace(labels=places[images.labels])
    for learnt in _learnt(model):
        seen |= sketches.among(learnt)
    return seen


def _learnt(model: StoredModel) -> Iterator[Sketches]:
    card, settings = model.card, model.card.settings
    options = {each.name: settings.get(each.name) for each in fields(TableOptions)}
    options |= {"classes": tuple(card.classes), "split_version": settings["split_version"]}
    options |= {"labels": options["labels"] and tuple(settings["labels"]), "inherited": ()}
    options |= {"channels": card.sizing.channels, "bit_depth": card.sizing.bit_depth}
    found, names = card.classes, sorted(recorded_as_seen(model))
    with suppress(InputError):
        if (home := Dataset(settings["dataset"], None, sizing=card.sizing, **options)).own:
            found = home.found_classes
            parts = [home.part(split).named(names) for split in ("train", "val") if home.has(split)]
            if any(map(len, parts)):
                yield Sketches.of(*parts)
    if settings.get("extra_data"):
        with suppress(InputError):
            extra = open_extra(Path(settings["extra_data"]), card.sizing, card.classes, found)
            yield from extra.sketches()
