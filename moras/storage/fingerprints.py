"""A hash of a user's code and of all that it refers to, so that no result outlives an edit.

Comments, layout and unrelated code in the same file do not count. Libraries count by name.
"""

import ast
import hashlib
import inspect
import re
import sys
import sysconfig
import textwrap
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from fpbetter.plugins import find_plugin, is_plugin

OWN_PACKAGES = ("moras", "search_spaces", "fpbetter")
CONTENT = 10
STANDARD_LIBRARY = sysconfig.get_path("stdlib")
CONFIG_FILES = (".json", ".toml", ".yaml", ".yml", ".ini")
# Their objects hold settings. Those of other libraries, such as loggers, change from run to run.
LIBRARIES_OF_VALUES = ("argparse", "types", "torch.nn", "torch.distributions", "torchvision")
PLAIN = (str, bytes, int, float, complex, type(None), range, slice, Path, torch.dtype)


def plugin_fingerprint(*names: str) -> str | None:
    """Of those among `names` that are plug-ins."""
    plugins = [find_plugin(name) for name in names if is_plugin(name)]
    packages = [name.partition(":")[0].partition(".")[0] for name in names if is_plugin(name)]
    return fingerprint(plugins, *packages) if plugins else None


def fingerprint(root: object, *packages: str) -> str:
    """`packages` count as the user's, even if they are installed.

    Its first `CONTENT` digits are of the values alone, and the rest of how those are nested.
    """

    def is_users(module: str) -> bool:
        package = module.partition(".")[0]
        if package in OWN_PACKAGES or package in ("__main__", *packages):
            return package not in OWN_PACKAGES
        file = getattr(sys.modules.get(package), "__file__", None) or STANDARD_LIBRARY
        return not file.startswith(STANDARD_LIBRARY) and "-packages" not in file

    content, structure, waiting = hashlib.sha256(), hashlib.sha256(), deque([root])
    seen: dict[int, tuple[int, object]] = {}  # it keeps each alive, so that no id is used again
    while waiting:
        value = waiting.popleft()
        if isinstance(value, PLAIN):
            content.update(repr(value).encode(errors="backslashreplace") + b"\0")
            structure.update(b".")
        elif id(value) in seen:
            structure.update(b"=%d" % seen[id(value)][0])
        else:
            seen[id(value)], parts = (len(seen), value), list(_parts(value, is_users))
            structure.update(b"(%d" % len(parts))
            waiting.extend(parts)
    return content.hexdigest()[:CONTENT] + structure.hexdigest()[:CONTENT]


def _parts(value: Any, is_users: Any) -> Iterator[object]:
    if torch.nn.parameter.is_lazy(value):  # it has neither a shape nor numbers yet
        yield "lazy"
    elif isinstance(value, torch.Tensor | np.ndarray | np.generic):
        yield from (str(value.dtype), str(value.shape))
        with suppress(TypeError, RuntimeError):  # sparse or quantised values, or objects
            numbers = torch.as_tensor(value).detach().cpu().double().contiguous()
            yield hashlib.sha256(numbers.numpy().tobytes()).hexdigest()
    elif isinstance(value, dict):
        yield from (part for pair in value.items() for part in pair)
    elif isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(repr(item) for item in value if isinstance(item, PLAIN))
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, cached_property):
        yield value.func
    elif hasattr(type(value), "__func__"):  # a bound, static or class method
        yield from (value.__func__, getattr(value, "__self__", None))
    elif isinstance(value, ModuleType):
        yield value.__name__
        if is_users(value.__name__):
            yield {name: member for name, member in vars(value).items() if name[:2] != "__"}
    elif isinstance(value, FunctionType) and is_users(value.__module__ or "builtins"):
        yield from _function_parts(value)
    elif isinstance(value, type) and is_users(value.__module__):
        # Pickling leaves notes of its own on a class, under such names.
        members = {n: m for n, m in vars(value).items() if n[:2] != "__" or callable(m)}
        yield from (value.__name__, value.__bases__, members)
    elif hasattr(value, "__qualname__"):
        yield from (str(value.__qualname__), getattr(value, "__wrapped__", None))
    else:
        yield type(value)
        home = type(value).__module__
        if (
            isinstance(value, torch.nn.Module)
            or home.startswith(LIBRARIES_OF_VALUES)
            or is_users(home)
        ):
            yield getattr(value, "__dict__", None)
            yield [getattr(value, name, None) for name in getattr(value, "__slots__", ())]


def _function_parts(function: FunctionType) -> Iterator[object]:
    codes = list(_nested(function.__code__))
    try:  # source, unlike bytecode, stays the same from one Python to the next
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
        yield ast.unparse(tree)
        yield from _read_when_run(tree)
    except (OSError, SyntaxError):
        yield [(code.co_code, code.co_names, code.co_consts) for code in codes]
    names = dict.fromkeys(name for code in codes for name in code.co_names)
    yield [function.__globals__.get(name) for name in names if name in function.__globals__]
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            yield cell.cell_contents


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _nested(constant) if isinstance(constant, CodeType) else ()


def _read_when_run(tree: ast.AST) -> Iterator[object]:
    """The modules under the current folder that a function imports, and its config files."""
    writes = re.search(r"dump|write|save", ast.unparse(tree))  # then such a file may be its log
    for node in ast.walk(tree):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and node.module:
            names = [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
        for name in names:
            with suppress(Exception):  # its worker will report that
                file = Path(getattr(find_spec(name), "origin", None) or "")
                if file.is_relative_to(Path.cwd()) and "-packages" not in str(file):
                    yield import_module(name)
        if isinstance(node, ast.Constant) and str(node.value).endswith(CONFIG_FILES) and not writes:
            with suppress(OSError):
                yield Path(str(node.value)).read_bytes()
