"""A trained model on disk: weights in safetensors, and model.json to rebuild the module."""

import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ValidationError, computed_field
from safetensors import SafetensorError
from safetensors.torch import load
from torch import nn

from fpbetter.plugins import FROM_MAIN, MAIN
from fpbetter.runtime import seeded
from fpbetter.state import unpack
from moras.data.decoding import Sizing
from moras.errors import InputError, one_line
from moras.output import terminal
from moras.settings import migrate
from moras.storage.files import FORMAT, read_json, read_versioned
from search_spaces import Architecture, Blueprint, build

# A loaded module names its folder, so that it is never scored on its own training images.
ORIGIN = "moras_folder"
WEIGHTS_SUFFIXES = (".pt", ".pth", ".pt2", ".ckpt", ".bin", ".pkl", ".tar", ".safetensors")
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
    flops: int | None = None
    latency: float | None = None  # in milliseconds, for one image in onnxruntime on one thread
    blueprint: Blueprint
    training: dict[str, Any]
    epoch: int
    validation: dict[str, float]
    settings: dict[str, Any]
    probe: dict[str, list[float]] | None = None  # logits that show if a user's space was edited

    @computed_field  # type: ignore[prop-decorator]
    @property
    def preprocessing(self) -> str:
        return self.sizing.describe()

    @property
    def sizing(self) -> Sizing:
        channels, height, width = self.image_shape
        return Sizing(height, width, self.central_share, channels, self.settings["bit_depth"])


def merit(validation: dict[str, float]) -> float:
    """What a recommendation goes by: clean plus PGD-10 accuracy on validation images."""
    return validation.get("clean", 0) + validation.get("pgd-10", 0)


def read_card(folder: Path) -> ModelCard:
    try:
        card = ModelCard(**read_versioned(folder / "model.json"))
        return card.model_copy(update={"settings": migrate.settings(card.settings)})
    except ValidationError as error:
        raise InputError(f"cannot open the model in {folder}: {one_line(error)}") from None


def read_history(folder: Path) -> list[dict[str, Any]]:
    """Each epoch so far."""
    with suppress(FileNotFoundError):
        return list(read_checkpoint(folder / CHECKPOINT_FILE)[1]["history"])
    is_stored = (folder / "model.json").exists() and (folder / "history.json").exists()
    return list(read_json(folder / "history.json")) if is_stored else []


def how_to_load(file: Path) -> str:
    """Such files hold pickles, which can run any code, or else weights without their network."""
    path = repr(str(file))
    body = f"m = MyNetwork(); m.load_state_dict(torch.load({path})); return m"
    if file.suffix.lower() == ".pt2":
        body = f"return torch.export.load({path})"
    elif file.suffix.lower() == ".safetensors":
        body = body.replace("torch.load", "safetensors.torch.load_file")
    return (
        f"moras never unpickles a file, nor knows the network of {file}. Give my_model:load in "
        f"its place, with your imports and this function in my_model.py:  def load(): {body}"
    )


def model_folder(folder: Path) -> Path:
    """A run's folder stands for its recommended model or, if it was stopped, its best so far."""
    if not (folder / LEADERBOARD_FILE).exists():
        return folder
    entries = read_json(folder / LEADERBOARD_FILE)
    for entry in entries:
        if entry["recommended"]:
            return folder / str(entry["folder"])
    paths = (folder / str(entry["folder"]) for entry in entries if entry.get("eligible", True))
    if not (finished := [path for path in paths if (path / "model.json").exists()]):
        raise InputError(f"the run in {folder} has not finished a model yet")
    best = max(finished, key=lambda path: merit(read_card(path).validation))
    terminal.note(f"That run is unfinished; its best model so far is in {best}")
    return best


@dataclass(frozen=True)
class StoredModel:
    folder: Path
    card: ModelCard
    weights: bytes
    checkpoint: str

    @classmethod
    def open(cls, folder: Path, checkpoint: str = "best") -> "StoredModel":
        if folder.suffix.lower() in WEIGHTS_SUFFIXES and folder.is_file():
            raise InputError(how_to_load(folder))
        if not folder.is_dir():
            fault = "is a file, not a folder of results" if folder.exists() else "does not exist"
            raise InputError(f"the model {folder} {fault}")
        if not ((folder := model_folder(folder)) / "model.json").exists():
            raise InputError(f"{folder} holds no finished model: it has no model.json")
        if checkpoint not in WEIGHT_FILES:
            raise InputError(f"unknown checkpoint {checkpoint!r}; choose best or last")
        try:
            weights = (folder / WEIGHT_FILES[checkpoint]).read_bytes()
            return cls(folder, read_card(folder), weights, checkpoint)
        except OSError as error:
            raise InputError(f"cannot open the model in {folder}: {one_line(error)}") from None

    @property
    def lacks_its_code(self) -> bool:
        """Whether its network came from a script or notebook other than the one that is running."""
        name = self.card.blueprint.architecture.name or ""
        is_here = name in FROM_MAIN or hasattr(sys.modules["__main__"], name.removeprefix(MAIN))
        return name.startswith(MAIN) and not is_here

    def module(self, network: str | None = None) -> nn.Module:
        """`network` names a plug-in that builds it, in the place of the stored one."""
        blueprint = self.card.blueprint
        if network:
            blueprint = replace(blueprint, architecture=Architecture(name=network))
        elif self.lacks_its_code:
            raise InputError(
                f"the network in {self.folder} was passed as a Python object; "
                "open it with moras.load(folder, arch=your_module), or use its model.onnx"
            )
        try:
            with torch.random.fork_rng(devices=[]):
                model = build(blueprint)
        except (RuntimeError, ValueError, KeyError) as error:
            reason = one_line(error).removeprefix("ValueError: ")
            raise InputError(f"cannot build the network of {self.folder}: {reason}") from None
        try:
            model.load_state_dict(load(self.weights))
        except (SafetensorError, RuntimeError, ValueError, KeyError) as error:
            raise InputError(f"the model in {self.folder} is damaged: {one_line(error)}") from None
        stored = (self.card.probe or {}).get(self.checkpoint)
        if stored and not np.allclose(
            probe_logits(model, self.card.image_shape), stored, 0.01, 0.01
        ):
            raise InputError(
                f"{blueprint.architecture.plugin} now builds another network "
                f"than the one that was trained in {self.folder}; undo that edit, or retrain"
            )
        vars(model)[ORIGIN] = str(self.folder.resolve())
        return model.eval()


@torch.no_grad()
def probe_logits(model: nn.Module, image_shape: tuple[int, ...]) -> list[float]:
    with seeded(0, torch.device("cpu")):
        return list(model.eval()(torch.rand(2, *image_shape))[:, :10].flatten().tolist())


def read_checkpoint(path: Path) -> tuple[bytes, dict[str, Any]]:
    content = path.read_bytes()
    try:
        return content, unpack(content)[1]
    except (SafetensorError, KeyError, ValueError):
        raise InputError(f"{path} is damaged; remove it to train from the start") from None
