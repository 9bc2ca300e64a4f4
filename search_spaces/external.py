"""Networks from elsewhere: a user's own, and timm's with their pretrained weights."""

import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fpbetter.head import resize_head
from fpbetter.plugins import find_plugin
from search_spaces.blueprint import Architecture, Blueprint

TIMM = "timm:"
CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
# Their layers are known to take the faster channels-last layout. A user's may call `view`.
LIBRARIES = ("torchvision.", "timm.")


def is_timm(name: str) -> bool:
    return name.lower().startswith(TIMM)


def _timm() -> Any:
    try:
        import timm
    except ModuleNotFoundError:
        raise ValueError("timm's networks need an extra: pip install '.[pretrained]'") from None
    return timm


@cache
def _downloaded(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    repository = name if "/" in name else _timm().get_pretrained_cfg_value(name, "hf_hub_id")
    paths = [hf_hub_download(repository, file) for file in (CONFIG_FILE, WEIGHTS_FILE)]
    return Path(paths[0]).parent


def timm_folder(text: str) -> Path:
    """The folder of that name, or else the hub's files. Only safetensors are ever read."""
    name = text[len(TIMM) :]
    _timm()
    if (folder := Path(name).expanduser()).is_dir() or name.startswith((".", "/", "~")):
        if not all((folder / file).is_file() for file in (CONFIG_FILE, WEIGHTS_FILE)):
            raise ValueError(f"{folder} must hold timm's {CONFIG_FILE} and {WEIGHTS_FILE}")
        return folder
    try:
        return _downloaded(name.removeprefix("hf-hub:"))
    except Exception as error:  # the hub's client has many kinds
        reason = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
        raise ValueError(f"cannot get {text} from the Hugging Face hub ({reason})") from None


def timm_architecture(text: str) -> Architecture:
    folder = timm_folder(text)
    try:
        stored = json.loads((folder / CONFIG_FILE).read_bytes())
        expected = stored["pretrained_cfg"]
        config = {"architecture": stored["architecture"], "arguments": stored.get("model_args", {})}
        channels = config["arguments"].get("in_chans")
        config |= {"mean": expected["mean"][:channels], "std": expected["std"][:channels]}
        config["side"] = expected["input_size"][-1] if expected.get("fixed_input_size") else None
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{folder / CONFIG_FILE} is not the config of a timm model") from None
    name = text[len(TIMM) :]
    name = str(folder.resolve()) if folder == Path(name).expanduser() else name
    return Architecture(name=TIMM + name, config=json.dumps(config, sort_keys=True))


def timm_config(architecture: Architecture) -> dict[str, Any]:
    return dict(json.loads(architecture.config or "{}"))


def at_size(architecture: Architecture, size: Sequence[int]) -> Architecture:
    """timm resamples what ties a network to one size, such as a ViT's position embeddings."""
    config = timm_config(architecture)
    if not config.get("side") or set(size) == {config["side"]}:
        return architecture
    config["arguments"]["img_size"] = list(size)
    return replace(architecture, config=json.dumps(config, sort_keys=True))


def pretrained(architecture: Architecture, classes: int | None = None) -> nn.Module:
    """With another number of `classes` than it learnt, it has a new head."""
    source = f"local-dir:{timm_folder(str(architecture))}"
    size = {n: v for n, v in timm_config(architecture)["arguments"].items() if n == "img_size"}
    model: nn.Module = _timm().create_model(source, pretrained=True, num_classes=classes, **size)
    return model


class External(nn.Module):
    """Gives plain logits, whatever the network wraps them in."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.takes_channels_last = type(network).__module__.startswith(LIBRARIES)

    def forward(self, x: Tensor) -> Tensor:
        return logits_in(self.network(x if self.takes_channels_last else x.contiguous()), x)


def logits_in(out: Any, x: Tensor) -> Tensor:
    """A row for each of the images `x`, from whatever a network gave for them."""
    if isinstance(out, Mapping):
        out = out.get("logits", list(out.values()))
    if isinstance(out := getattr(out, "logits", out), tuple | list):
        tensors = [item for item in out if torch.is_tensor(item)]
        out = next((item for item in tensors if item.ndim == 2), tensors[0])
    scores = out if isinstance(out, Tensor) else torch.as_tensor(out)
    scores = scores if scores.ndim else scores[None]
    if scores.shape[0] != x.shape[0] and x.shape[0] > 1:
        raise RuntimeError(f"it gives {len(scores)} answers for {len(x)} images")
    # Unlike a view, a copy of what inference mode made can be used in a backward pass.
    return scores.to(x.device).reshape(x.shape[0], -1).clone()


def external_network(blueprint: Blueprint) -> External:
    architecture, classes = blueprint.architecture, blueprint.classes
    if config := timm_config(architecture):
        if not _timm().is_model(name := config["architecture"]):
            raise ValueError(f"this version of timm has no architecture {name}")
        return External(
            _timm().create_model(name, **config["arguments"] | {"num_classes": classes})
        )
    make = find_plugin(str(architecture))
    names = inspect.signature(make).parameters.keys() & {"classes", "num_classes"}
    network = make(**dict.fromkeys(names, classes))
    if not isinstance(network, nn.Module):
        raise TypeError(f"it returns a {type(network).__name__}, not a torch.nn.Module")
    if type(network).__module__.startswith(LIBRARIES):
        resize_head(network, classes)
    return External(network)
