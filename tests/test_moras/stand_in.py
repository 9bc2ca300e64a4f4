"""A device that computes on the CPU, but is as strict as a GPU.

It refuses mixed devices, counts waits for the host, and has a limit on a tensor's size. Like a
CUDA graph, its recorder replays the very operations, scalars and tensors that it has seen.
"""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from fpbetter.graphs import RECORDERS

NAME, aten = "standin", torch.ops.aten
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.bincount, aten.masked_select}
TAKE_HOST_TENSORS = {aten.copy_, aten._to_copy, aten.index}
TAKE_HOST_TENSORS |= {aten.index_put, aten.index_put_, aten._index_put_impl_}


class Backend:
    """What torch asks of a device's module, and what tests read and set."""

    waits, refusals, max_bytes = 0, 0, float("inf")
    generator, tape = torch.Generator(), None

    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16])
    manual_seed = manual_seed_all = staticmethod(lambda seed: Backend.generator.manual_seed(seed))
    get_rng_state = staticmethod(lambda _device=None: Backend.generator.get_state())
    set_rng_state = staticmethod(lambda state, _device=None: Backend.generator.set_state(state))


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        shape = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        made = cls._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=DEVICE, **shape)
        made.held = held
        return made

    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return OnDevice(parts["held"])

    def __repr__(self):
        return f"OnDevice({self.held})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, _types, arguments=(), options=None):
        return _run(operation, *arguments, **options or {})


def mapped(function, value):
    """Like torch's `tree_map`, which would take most of the stand-in's time."""
    if isinstance(value, dict):
        return {name: mapped(function, item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(function, item) for item in value)
    return function(value)


def _run(operation, *arguments, **options):
    kind, wrappers = operation.overloadpacket, {}

    def unwrapped(value):
        if isinstance(value, OnDevice):
            wrappers[id(value.held)] = value
            return value.held
        is_copy = (
            kind in TAKE_HOST_TENSORS and (value is not arguments[0] or "copy" in str(kind))
            if arguments
            else False
        )
        if torch.is_tensor(value) and value.ndim and not is_copy:
            raise RuntimeError(f"{operation} expected all tensors to be on the same device")
        return torch.device("cpu") if isinstance(value, torch.device) else value

    to_host = options.get("device") == torch.device("cpu")
    to_host |= kind is aten.copy_ and not isinstance(arguments[0], OnDevice)
    indices = arguments[1] if "index" in str(kind) and isinstance(arguments[1], list) else ()
    has_mask = any(isinstance(each, OnDevice) and each.dtype == torch.bool for each in indices)
    # A GPU's copy from ordinary host memory waits too. So does an index that is on the host.
    given = tree_leaves(arguments[kind is aten.copy_ :]) if kind in TAKE_HOST_TENSORS else ()
    from_host = any(
        type(each) is torch.Tensor and (each.ndim or "copy" in str(kind)) for each in given
    )
    Backend.waits += to_host or from_host or has_mask or kind in WAITING
    plain, plain_options = mapped(unwrapped, (arguments, options))
    result = _compute(operation, plain, plain_options)
    if Backend.tape is not None:
        Backend.tape.append((operation, plain, plain_options, result))

    def wrapped(value):
        if not torch.is_tensor(value) or to_host:
            return value
        if value.nbytes > Backend.max_bytes and "convolution" in str(kind):
            Backend.refusals += 1
            raise torch.OutOfMemoryError("the stand-in device is out of memory")
        is_in_place = id(value) in wrappers and operation._schema.is_mutable
        if is_in_place and wrappers[id(value)].shape != value.shape:
            wrappers[id(value)].data = OnDevice(value)
        return wrappers[id(value)] if is_in_place else OnDevice(value)

    return mapped(wrapped, result)


def _compute(operation, arguments, options):
    """With the device's own random numbers."""
    if torch.Tag.nondeterministic_seeded not in operation.tags:
        return operation(*arguments, **options)
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(Backend.get_rng_state())
        result = operation(*arguments, **options)
        Backend.set_rng_state(torch.get_rng_state())
    return result


@contextmanager
def recording():
    """Gives a list that gets each operation, with its arguments, options and result."""
    Backend.tape = []
    try:
        yield Backend.tape
    finally:
        Backend.tape = None


class Recorder:
    replays = 0

    def __init__(self, _device):
        self.aside = nullcontext

    def capture(self, work):
        waits = Backend.waits
        with recording() as tape:
            work()
        if Backend.waits > waits:
            raise RuntimeError("a capture cannot wait for the device")
        return lambda: self.replay(tape)

    @torch.no_grad()
    def replay(self, tape):
        Recorder.replays += 1
        for operation, arguments, options, result in tape:
            is_view = operation.is_view or torch.Tag.inplace_view in operation.tags
            if is_view or "empty" in operation.name():  # neither launches anything
                continue
            again = _compute(operation, arguments, options)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if torch.is_tensor(old) and old is not new:
                    old.copy_(new)


RECORDERS[NAME] = Recorder
_setup_privateuseone_for_python_backend(NAME, Backend)
DEVICE = torch.device(NAME, 0)
_autocast = torch.library.Library("_", "IMPL")  # which changes no precision here
_autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_library = torch.library.Library("aten", "IMPL")
for _name in ("empty.memory_format", "empty_strided", "arange.start_step", "randperm"):
    _packet, _, _overload = _name.partition(".")
    _operation = getattr(getattr(aten, _packet), _overload or "default")
    _library.impl(_name, lambda *a, _own=_operation, **k: _run(_own, *a, **k), "PrivateUse1")
_library.impl(
    "_copy_from", lambda source, target, *_: _run(aten.copy_.default, target, source), "PrivateUse1"
)
for _name in ("convolution", "convolution_backward"):
    _operation = getattr(aten, _name).default
    _library.impl(_name, lambda *a, _own=_operation, **k: _run(_own, *a, **k), "PrivateUse1")
