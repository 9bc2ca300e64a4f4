"""Trained networks, in a form that can be sent to a worker."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import cloudpickle
import torch
from safetensors.torch import load
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from fpbetter.blocks import is_built_in
from fpbetter.plugins import find_plugin, is_plugin
from fpbetter.runtime import copy_of, device_of, evaluating, seeded
from moras.evaluation.adapter import Adapter, Quirks
from moras.storage.files import short_hash
from moras.storage.fingerprints import CONTENT, fingerprint, plugin_fingerprint
from search_spaces import Blueprint, build
from search_spaces.catalog import Normalize
from search_spaces.converting import quietly
from search_spaces.external import is_timm, pretrained, timm_architecture, timm_config
from search_spaces.folding import folded


@dataclass(frozen=True)
class StoredNetwork:
    blueprint: Blueprint
    weights: bytes
    quirks: Quirks = field(default_factory=Quirks)  # of a network from the user's code

    def new_model(self, device: str) -> nn.Module:
        model = build(self.blueprint)
        model.load_state_dict(load(self.weights))
        model = folded(model).to(device)
        is_plain = is_built_in(model) or self.blueprint.architecture.config
        return model if is_plain else Adapter(model, self.quirks).eval()

    def fingerprint(self) -> str:
        code = plugin_fingerprint(self.blueprint.architecture.plugin)
        return short_hash([code[:CONTENT], short_hash(self.weights)] if code else self.weights)


@dataclass(frozen=True)
class ForeignNetwork:
    """A model from elsewhere: the name of a function that makes it, or the module itself."""

    source: str | nn.Module | Callable[[], Any]
    quirks: Quirks = field(default_factory=Quirks)

    def for_workers(self, x: Tensor) -> "ForeignNetwork":
        """Pickle refuses scripted, exported and parametrised modules; torch's formats do not."""
        module, content = self.source, io.BytesIO()
        if not isinstance(module, nn.Module):
            return self
        with quietly():
            if isinstance(module, torch.jit.ScriptModule):
                torch.jit.save(module, content)
                return replace(self, source=partial(_scripted, content.getvalue()))
            parts = module.modules()
            if not any(isinstance(p, torch.fx.GraphModule) or is_parametrized(p) for p in parts):
                cloudpickle.dumps(module)  # so that a failure shows now
                return self
            example = x[:1].repeat(self.quirks.batch_size or 2, 1, 1, 1).to(self.quirks.dtype)
            free = ({0: torch.export.Dim.AUTO},)
            torch.export.save(torch.export.export(module, (example,), dynamic_shapes=free), content)
        return replace(self, source=partial(_exported, content.getvalue()))

    def own_module(self) -> nn.Module:
        made: Any = self.source
        if isinstance(made, str):
            made = partial(normalised_timm, made) if is_timm(made) else find_plugin(made)
        with seeded(0, torch.device("cpu")), warnings.catch_warnings(action="ignore"):
            model = copy_of(made) if isinstance(made, nn.Module) else made()
        model = model.module() if isinstance(model, torch.export.ExportedProgram) else model
        if not isinstance(model, nn.Module):
            raise TypeError(f"it returns a {type(model).__name__}, not a torch.nn.Module")
        return model.cpu() if device_of(model).type != "cpu" else model

    def new_model(self, device: str) -> nn.Module:
        return Adapter(self.own_module().to(device), self.quirks).eval()

    def fingerprint(self, module: nn.Module, x: Tensor) -> str:
        """Of its code and its weights. Its answers for `x` stand in for what those do not show."""
        with evaluating(adapted := Adapter(module, self.quirks), seed=0):
            answers = adapted(x).double().softmax(1).round(decimals=2).flatten()[:100].tolist()
            content = fingerprint([module, module.state_dict()])  # in eval mode, whatever it was in
        is_code = isinstance(self.source, str) and not is_timm(self.source)
        code = plugin_fingerprint(str(self.source)) if is_code else None
        return short_hash([code and code[:CONTENT], content[:CONTENT], answers])


def normalised_timm(name: str, classes: int | None = None) -> nn.Module:
    config = timm_config(architecture := timm_architecture(name))
    normalize = Normalize(tuple(config["mean"]), tuple(config["std"]))
    return nn.Sequential(normalize, pretrained(architecture, classes))


def is_foreign(model: object) -> bool:
    is_name = isinstance(model, str) and (is_plugin(model) or is_timm(model) or ".py:" in model)
    return is_name or isinstance(model, nn.Module)


def _scripted(content: bytes) -> Any:
    return torch.jit.load(io.BytesIO(content))


def _exported(content: bytes) -> Any:
    return torch.export.load(io.BytesIO(content))


Network = StoredNetwork | ForeignNetwork
