"""A trained model on disk: weights in safetensors, and model.json to rebuild the module."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError, computed_field
from safetensors import SafetensorError
from safetensors.torch import load
from torch import nn

from fpbetter.state import unpack
from moras.data.decoding import Sizing
from moras.errors import InputError, one_line
from moras.storage.files import FORMAT, read_json, read_versioned
from search_spaces import Blueprint, build

WEIGHT_FILES = {"best": "model.safetensors", "last": "last.safetensors"}
CHECKPOINT_FILE, LEADERBOARD_FILE = "checkpoint.safetensors", "models.json"


class ModelCard(BaseModel):
    """The content of model.json."""

    format: int = FORMAT
    name: str
    genes: tuple[int, ...] | None
    classes: list[str]
    image_shape: tuple[int, ...]
    central_share: float | None = None  # see `Sizing`
    parameters: int
    blueprint: Blueprint
    training: dict[str, Any]
    epoch: int
    validation: dict[str, float]
    settings: dict[str, Any]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def preprocessing(self) -> str:
        colours = "grey" if self.image_shape[0] == 1 else "RGB"
        return f"Read the image as {colours}. {self.sizing.describe()}"

    @property
    def sizing(self) -> Sizing:
        return Sizing(self.image_shape[1], self.image_shape[2], self.central_share)


def merit(validation: dict[str, float]) -> float:
    """What a recommendation goes by: clean plus PGD-10 accuracy on validation images."""
    return validation.get("clean", 0) + validation.get("pgd-10", 0)


def read_card(folder: Path) -> ModelCard:
    try:
        return ModelCard(**read_versioned(folder / "model.json"))
    except ValidationError as error:
        raise InputError(f"cannot open the model in {folder}: {one_line(error)}") from None


def read_history(folder: Path) -> list[dict[str, Any]]:
    """Each epoch so far."""
    with suppress(FileNotFoundError):
        return list(read_checkpoint(folder / CHECKPOINT_FILE)[1]["history"])
    is_stored = (folder / "model.json").exists() and (folder / "history.json").exists()
    return list(read_json(folder / "history.json")) if is_stored else []


def model_folder(folder: Path) -> Path:
    """A run's folder stands for its recommended model."""
    if not (folder / LEADERBOARD_FILE).exists():
        return folder
    chosen = [
        entry["folder"] for entry in read_json(folder / LEADERBOARD_FILE) if entry["recommended"]
    ]
    if not chosen:
        raise InputError(f"the run in {folder} has not finished a model yet")
    return folder / str(chosen[0])


@dataclass(frozen=True)
class StoredModel:
    folder: Path
    card: ModelCard
    weights: bytes

    @classmethod
    def open(cls, folder: Path, checkpoint: str = "best") -> "StoredModel":
        if not folder.is_dir():
            fault = "is a file, not a folder of results" if folder.exists() else "does not exist"
            raise InputError(f"the model {folder} {fault}")
        if not ((folder := model_folder(folder)) / "model.json").exists():
            raise InputError(f"{folder} holds no finished model: it has no model.json")
        if checkpoint not in WEIGHT_FILES:
            raise InputError(f"unknown checkpoint {checkpoint!r}; choose best or last")
        try:
            return cls(folder, read_card(folder), (folder / WEIGHT_FILES[checkpoint]).read_bytes())
        except OSError as error:
            raise InputError(f"cannot open the model in {folder}: {one_line(error)}") from None

    def module(self) -> nn.Module:
        try:
            with torch.random.fork_rng(devices=[]):
                model = build(self.card.blueprint)
            model.load_state_dict(load(self.weights))
        except (SafetensorError, RuntimeError, ValueError, KeyError) as error:
            raise InputError(f"the model in {self.folder} is damaged: {one_line(error)}") from None
        return model.eval()


def read_checkpoint(path: Path) -> tuple[bytes, dict[str, Any]]:
    content = path.read_bytes()
    try:
        return content, unpack(content)[1]
    except (SafetensorError, KeyError, ValueError):
        raise InputError(f"{path} is damaged; remove it to train from the start") from None
