"""Trained networks, in a form that can be sent to a worker."""

import copy
import inspect
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from safetensors.torch import load
from torch import nn

from fpbetter.plugins import MAIN, find_plugin
from fpbetter.runtime import seeded
from moras.storage.files import short_hash
from search_spaces import Blueprint, build
from search_spaces.folding import folded


@dataclass(frozen=True)
class StoredNetwork:
    blueprint: Blueprint
    weights: bytes

    def new_model(self, device: str) -> nn.Module:
        model = build(self.blueprint)
        model.load_state_dict(load(self.weights))
        return folded(model).to(device)

    def fingerprint(self) -> str:
        return short_hash(self.weights)


@dataclass(frozen=True)
class ForeignNetwork:
    """A model from elsewhere: the name of a function that makes it, or the module itself."""

    source: str | nn.Module

    def new_model(self, device: str) -> nn.Module:
        made: Any = find_plugin(self.source) if isinstance(self.source, str) else self.source
        with seeded(0, torch.device("cpu")):
            model = copy.deepcopy(made) if isinstance(made, nn.Module) else made()
        if not isinstance(model, nn.Module):
            raise TypeError(f"it returns a {type(model).__name__}, not a torch.nn.Module")
        return model.to(device).eval()

    def fingerprint(self) -> str:
        if not isinstance(self.source, str) or self.source.startswith(MAIN):
            return short_hash(cloudpickle.dumps(self.new_model("cpu")))
        state = [t for t in self.new_model("cpu").state_dict().values() if torch.is_tensor(t)]
        weights = [short_hash(t.flatten().double().numpy().tobytes()) for t in state]
        return short_hash([code_fingerprint(self.source), weights])


Network = StoredNetwork | ForeignNetwork


def code_fingerprint(plugin: str) -> str:
    """Of the Python files beside a plug-in's, so that no stored outcome outlives an edit."""
    found = find_plugin(plugin)
    if not plugin.startswith(MAIN):
        with suppress(TypeError, OSError):
            folder = Path(inspect.getfile(sys.modules[plugin.partition(":")[0]])).parent
            return short_hash(
                [plugin, [short_hash(f.read_bytes()) for f in sorted(folder.glob("*.py"))]]
            )
    return short_hash(cloudpickle.dumps(found))
