"""A training's whole state as the bytes of one safetensors file."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from moras.errors import InputError

VALUES = "values"


def pack(tensors: dict[str, Tensor], values: dict[str, Any]) -> bytes:
    encoded = torch.frombuffer(bytearray(json.dumps(values).encode()), dtype=torch.uint8)
    return save(tensors | {VALUES: encoded})


def unpack(content: bytes) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors = load(content)
    values = json.loads(tensors.pop(VALUES).numpy().tobytes())
    return tensors, values


def read_checkpoint(path: Path) -> tuple[bytes, dict[str, Any]]:
    content = path.read_bytes()
    try:
        return content, unpack(content)[1]
    except (SafetensorError, KeyError, ValueError):
        raise InputError(f"{path} is damaged; remove it to train from the start") from None
