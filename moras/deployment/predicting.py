"""A model's classes for image files, prepared as its training images were."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from moras.data.decoding import decode_all, depth_for, survey
from moras.data.folders import image_files
from moras.errors import InputError, RunError
from moras.results import Prediction
from moras.training.model import StoredModel
from search_spaces.folding import folded

VALUES_IN_A_BATCH = 400_000


def predict_files(folder: Path, places: Sequence[Path], checkpoint: str) -> list[Prediction]:
    stored, files = StoredModel.open(folder, checkpoint), _files(places)
    model, card = folded(stored.module()), stored.card
    sizing = card.sizing
    if sizing.bit_depth == 8:  # it has never seen a 16-bit file
        sizing = replace(sizing, bit_depth=depth_for(max(survey(file)[2] for file in files)))
    size = max(1, VALUES_IN_A_BATCH // math.prod(card.image_shape))
    predictions = []
    for batch in (files[start : start + size] for start in range(0, len(files), size)):
        pixels = decode_all(batch, sizing)
        with torch.inference_mode():
            shares = model(torch.from_numpy(pixels) / 255).softmax(1)
        if not shares.isfinite().all():
            raise RunError(f"the model in {stored.folder} gives non-finite logits")
        for file, row in zip(batch, shares.tolist(), strict=True):
            ranked = sorted(zip(card.classes, row, strict=True), key=lambda pair: -pair[1])
            name = os.fsencode(file).decode(errors="backslashreplace")
            predictions.append(Prediction(name, *ranked[0], dict(ranked)))
    return predictions


def _files(places: Sequence[Path]) -> list[str]:
    files = []
    for place in places:
        if not place.exists():
            raise InputError(f"{place} does not exist")
        if not (found := image_files(place) if place.is_dir() else [str(place)]):
            raise InputError(f"{place} holds no images")
        files += found
    return files
