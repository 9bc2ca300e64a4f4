"""How many images a scoring pass takes at once, and the two shapes in which a GPU gets them."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fpbetter.runtime import device_of, random_state, release_memory, set_random_state

T = TypeVar("T")
CPU_BATCH, GPU_BATCH = 128, 1024
CPU_BATCH_SIDE, GPU_BATCH_SIDE = 64, 48  # of the largest images that fill such a batch
NO_MEMORY = "out of memory|allocate memory|ALLOC(ATION)?_FAILED|unable to find an engine"
FREE_SHARE = 0.3  # a backward pass needs room too, and so may other workers
ANY_SHAPE_ON = ("cpu",)  # elsewhere, cuDNN would plan every layer anew for each batch size
SMALL_BATCHES_IN_A_FULL_ONE = 8
CPU_SIZES = 16  # oneDNN compiles every layer anew for each batch size too, though it is quicker

_limits: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


def scoring_batch_size(device: str, image_shape: Sequence[int]) -> int:
    """Before any limit. Large images go in smaller batches, so that memory does not grow."""
    size, side = (CPU_BATCH, CPU_BATCH_SIDE) if device == "cpu" else (GPU_BATCH, GPU_BATCH_SIDE)
    return max(1, min(size, size * side**2 // math.prod(image_shape[-2:])))


def limit_batch_size(model: nn.Module, size: int | None) -> nn.Module:
    if size:
        _limits[model] = size
    return model


def batch_limit(model: nn.Module) -> int | None:
    return _limits.get(model)


def lacks_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(re.search(NO_MEMORY, str(error)))


def within_memory(
    model: nn.Module, x: Tensor, work: Callable[[int], T], most: int | None = None
) -> T:
    """Calls `work` with a batch size. If memory runs out, it starts again with half of that."""
    device = device_of(model)
    if model not in _limits and device.type == "cuda":
        _limits[model] = _affordable(model, x[:1].to(device))
    size = most or scoring_batch_size(device.type, x.shape)
    size, state = min(size, _limits.get(model, size)), random_state(device)
    while True:
        try:
            return work(size)
        except (RuntimeError, MemoryError) as error:
            if size == 1 or not lacks_memory(error):
                raise
        # Outside the handler, whose traceback holds on to the tensors.
        size = _limits[model] = max(1, (size if has_fixed_shapes(x) else min(size, len(x))) // 2)
        release_memory()
        set_random_state(state, device)


def _affordable(model: nn.Module, image: Tensor) -> int:
    """From the activations of a small batch, which is a shape that the model meets anyway."""
    x = image.repeat(_small_size(image), 1, 1, 1).requires_grad_()
    try:
        with torch.enable_grad(), torch.random.fork_rng(devices=[x.device]):
            logits = model(x)
    except RuntimeError as error:
        if not lacks_memory(error):
            raise
        return max(1, len(x) // 2)
    # What stays once the activations are freed, such as cuBLAS's workspace, is not the images'.
    with_activations = torch.cuda.memory_allocated(x.device)
    del logits
    held = torch.cuda.memory_allocated(x.device)
    free = torch.cuda.mem_get_info(x.device)[0] + torch.cuda.memory_reserved(x.device) - held
    return max(1, int(FREE_SHARE * free * len(x) / max(1, with_activations - held)))


def has_fixed_shapes(x: Tensor) -> bool:
    return x.device.type not in ANY_SHAPE_ON


def _small_size(x: Tensor) -> int:
    return max(1, scoring_batch_size(x.device.type, x.shape) // SMALL_BATCHES_IN_A_FULL_ONE)


def _padded(batch: Tensor, size: int) -> Tensor:
    padding = batch[:1].detach().expand(size - len(batch), *batch.shape[1:])
    return torch.cat([batch, padding]) if len(padding) else batch


def batches_of(items: Tensor, size: int, x: Tensor) -> Iterator[tuple[Tensor, int]]:
    """Each batch of `items`, and how many of its rows are not padding. `x` has their images.

    On a GPU, a batch is either full or small. What fills at most half a batch goes in small ones.
    """
    size = min(size, scoring_batch_size(x.device.type, x.shape))
    for batch in items.split(size):
        if has_fixed_shapes(x):
            rows = size if 2 * len(batch) > size else min(size, _small_size(x))
        else:
            rows = min(size, len(batch) + -len(batch) % max(1, size // CPU_SIZES))
        yield from ((_padded(part, rows), len(part)) for part in batch.split(rows))


def in_batches(model: Callable[[Tensor], Tensor], size: int, x: Tensor) -> Tensor:
    """The model's answers, from batches of at most that size."""
    if not len(x):
        return model(x)
    if not has_fixed_shapes(x):
        return torch.cat([model(batch) for batch in x.split(size)])
    return torch.cat([model(batch)[:count] for batch, count in batches_of(x, size, x)])


def logits_of(model: nn.Module, x: Tensor) -> Tensor:
    return within_memory(model, x, lambda size: in_batches(model, size, x))
