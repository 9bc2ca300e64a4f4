"""Reads and writes that survive a kill or a full disk."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from moras.errors import InputError, RunError

FORMAT = 3


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write {path}: {error.strerror}. What was stored is kept; "
            "once that is put right, the same command continues"
        ) from None


def write_bytes(path: Path, content: bytes) -> None:
    """The file is either as it was or whole."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    content = (json.dumps(value, indent=2, allow_nan=False) + "\n").encode()
    if not path.is_file() or path.read_bytes() != content:
        write_bytes(path, content)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def read_versioned(path: Path) -> dict[str, Any]:
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise InputError(f"{path} was not written by moras")
    if content["format"] > FORMAT:
        raise InputError(f"{path} has format {content['format']}, which needs a newer moras")
    return content


def short_hash(value: Any) -> str:
    if not isinstance(value, bytes):
        value = json.dumps(value, sort_keys=True, default=str).encode()
    return hashlib.sha256(value).hexdigest()[:10]


class Lines:
    """A JSON value to a line. A last line that a kill tore is ignored, then written over."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.values: list[Any] = []  # as found on opening
        self._size, self._separator = 0, b""
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        for number, line in enumerate(lines, 1):
            try:
                self.values += [json.loads(line)] if line.strip() else []
            except ValueError:
                if number == len(lines):
                    break
                raise InputError(f"line {number} of {path} is damaged") from None
            self._size += len(line)
            self._separator = b"" if line.endswith(b"\n") else b"\n"

    def append(self, value: Any) -> None:
        line = self._separator + json.dumps(value, allow_nan=False).encode() + b"\n"
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                file.truncate(self._size)
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
        self._size, self._separator = self._size + len(line), b""


def read_arrays(path: Path) -> dict[str, Any] | None:
    """Of a file that can be made again: None if it is absent or damaged."""
    from safetensors.numpy import load_file  # --help does not wait for NumPy

    try:
        return load_file(path)
    except (OSError, SafetensorError):
        return None
