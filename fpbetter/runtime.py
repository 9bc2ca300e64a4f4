"""The state around a computation: device, mode, random numbers and the allocator."""

import copy
import ctypes
import gc
import hashlib
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def tune_process() -> None:
    """Speeds up this whole process. Call it before torch starts its threads, which copy it."""
    torch.set_flush_denormal(True)
    if libc := _glibc():
        # Otherwise every large activation goes back to the kernel, and is faulted in again.
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def release_memory() -> None:
    """Call it between networks, so that the allocators' free space does not add up."""
    if torch.cuda.is_initialized():
        gc.collect()  # CUDA graphs lie in reference cycles
        torch.cuda.empty_cache()
    if libc := _glibc():
        libc.malloc_trim(0)


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def copy_of(model: nn.Module) -> nn.Module:
    """Pruning and weight norm leave computed tensors in a module, which `deepcopy` refuses."""
    held = (value for part in model.modules() for value in vars(part).values())
    computed = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    with torch.no_grad():  # or the copies of a traced module's weights would be computed ones
        return copy.deepcopy(model, computed)


def derive_seed(*parts: object) -> int:
    """A seed that depends on these values alone, in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch's global generators, and puts their state back afterwards."""
    before = random_state(device)
    try:
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        elif device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        yield
    finally:
        set_random_state(before, device)


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Inside, a backward pass neither saves nor computes anything for the weights."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in trainable:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in trainable:
            weight.requires_grad_(True)


@contextmanager
def cudnn_mode(*, fast: bool) -> Iterator[None]:
    """Turns kernel tuning on or off, and respects a caller's wish for determinism."""
    cudnn = torch.backends.cudnn
    before, cudnn.benchmark = cudnn.benchmark, fast and not cudnn.deterministic
    try:
        yield
    finally:
        cudnn.benchmark = before


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextmanager
def without_tf32() -> Iterator[None]:
    """Its rounding blunts an attack. torch has an old and a new switch for it, which must agree."""
    cudnn: Any = torch.backends.cudnn
    products = torch.backends.cuda.matmul
    switches = [(cudnn, cudnn.conv), (cudnn, cudnn.rnn), (products, products)]
    before = [new.fp32_precision for _, new in switches]

    def switch(values: list[str]) -> None:
        for (old, _), value in zip(switches, values, strict=True):
            old.allow_tf32 = value == "tf32"
        for (_, new), value in zip(switches, values, strict=True):
            new.fp32_precision = value

    switch(["ieee"] * len(switches))
    try:
        yield
    finally:
        switch(before)


@contextmanager
def evaluating(model: nn.Module, seed: int) -> Iterator[None]:
    """Seeded, frozen, in full fp32 and in eval mode; afterwards everything is as it was."""
    device = device_of(model)
    with (
        in_eval_mode(model),
        torch.inference_mode(False),
        seeded(seed, device),
        frozen(model),
        torch.autocast(device.type, enabled=False),
        # Batches shrink as images fall, and cuDNN would tune itself anew for each size.
        cudnn_mode(fast=False),
        without_tf32() if device.type == "cuda" else nullcontext(),
    ):
        yield


def random_state(device: torch.device) -> dict[str, Tensor]:
    state = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"].clone())
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type].clone(), device)
