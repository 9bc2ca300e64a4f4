"""A trained model on disk: weights in safetensors, and model.json to rebuild the module."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load
from torch import nn

from moras.errors import InputError, one_line
from moras.storage.files import FORMAT, read_json, read_versioned
from search_spaces import Blueprint, build

WEIGHT_FILES = {"best": "model.safetensors", "last": "last.safetensors"}


class ModelCard(BaseModel):
    """The content of model.json."""

    format: int = FORMAT
    name: str
    genes: tuple[int, ...] | None
    classes: list[str]
    image_shape: tuple[int, ...]
    parameters: int
    blueprint: Blueprint
    training: dict[str, Any]
    epoch: int
    validation: dict[str, float]
    settings: dict[str, Any]


def read_history(folder: Path) -> list[dict[str, Any]]:
    """Each epoch of a training that has ended, with or without a model."""
    path = folder / "history.json"
    return list(read_json(path)) if path.exists() else []


@dataclass(frozen=True)
class StoredModel:
    folder: Path
    card: ModelCard
    weights: bytes

    @classmethod
    def open(cls, folder: Path, checkpoint: str = "best") -> "StoredModel":
        if not folder.is_dir():
            raise InputError(f"the model folder {folder} does not exist")
        if not (folder / "model.json").exists():
            raise InputError(f"{folder} holds no finished model: it has no model.json")
        if checkpoint not in WEIGHT_FILES:
            raise InputError(f"unknown checkpoint {checkpoint!r}; choose best or last")
        try:
            card = ModelCard(**read_versioned(folder / "model.json"))
            return cls(folder, card, (folder / WEIGHT_FILES[checkpoint]).read_bytes())
        except (ValidationError, OSError) as error:
            raise InputError(f"cannot open the model in {folder}: {one_line(error)}") from None

    def module(self) -> nn.Module:
        try:
            with torch.random.fork_rng(devices=[]):
                model = build(self.card.blueprint)
            model.load_state_dict(load(self.weights))
        except (SafetensorError, RuntimeError, ValueError, KeyError) as error:
            raise InputError(f"the model in {self.folder} is damaged: {one_line(error)}") from None
        return model.eval()
