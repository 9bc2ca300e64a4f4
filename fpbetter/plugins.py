"""A user's own code, named as `module:name`."""

import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

MAIN = "__main__:"
# Another process cannot import a script or a notebook, so it is handed their plug-ins here.
FROM_MAIN: dict[str, Any] = {}


def is_plugin(name: str) -> bool:
    return bool(re.fullmatch(r"[\w.]+:\w+", name))


def find_plugin(name: str) -> Any:
    """From an installed module, or from one in the current folder."""
    if name in FROM_MAIN and not hasattr(sys.modules["__main__"], name.removeprefix(MAIN)):
        return FROM_MAIN[name]
    if ".py:" in name:
        raise ValueError(f"cannot use {name}: name the module, as {name.replace('.py:', ':')}")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:  # a user's module can raise anything
        raise ValueError(f"cannot use {name}: {type(error).__name__}: {error}") from None
    if not callable(found):
        raise ValueError(f"cannot use {name}: it is not a function or a class")
    if name.startswith(MAIN):
        FROM_MAIN[name] = found
    return found
