"""A network that is passed as a Python object, under a name that settings can hold."""

from functools import partial

from torch import nn

from fpbetter.plugins import FROM_MAIN, MAIN
from fpbetter.runtime import copy_of
from moras.errors import InputError, one_line
from moras.storage.fingerprints import CONTENT, fingerprint


def registered(module: nn.Module) -> str:
    """The name holds a hash of its code and weights, and each training gets a copy of it."""
    try:
        kept = copy_of(module).cpu()
    except Exception as error:  # a user's module may hold anything
        raise InputError(f"cannot copy the network: {one_line(error)}") from None
    name = f"{MAIN}{type(module).__name__}_{fingerprint([kept, kept.state_dict()])[:CONTENT]}"
    FROM_MAIN[name] = partial(_copy_of, kept)
    return name


def _copy_of(module: nn.Module, /) -> nn.Module:
    return copy_of(module)
