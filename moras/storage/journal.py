"""The record of truth: each training when it is asked for, and its result when it ends."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, cast

from pydantic import TypeAdapter

from moras.errors import InputError, one_line
from moras.storage.files import Lines, write_bytes

R = TypeVar("R")


class Journal(Generic[R]):
    FILE: ClassVar[str]
    RESULT: ClassVar[Any]  # a dataclass
    KEY: ClassVar[str] = "index"  # the field that names a result
    REQUEST: ClassVar[str] = ""  # the field that says what was trained, if a strategy chose that

    def __init__(self, folder: Path) -> None:
        # In this order, since a report reads them while a command adds to both.
        self._finished, self._asked = Lines(folder / self.FILE), Lines(folder / "asked.jsonl")
        try:
            results = map(TypeAdapter(self.RESULT).validate_python, self._finished.values)
            self.results: dict[Any, R] = {getattr(result, self.KEY): result for result in results}
            requests = (line[self.REQUEST] for line in self._asked.values)
            self.asked: list[Any] = [tuple(r) if isinstance(r, list) else r for r in requests]
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"the journal in {folder} is damaged ({one_line(error)})") from None
        for i, result in self.results.items():
            if self.REQUEST and self.asked[i : i + 1] != [getattr(result, self.REQUEST)]:
                raise InputError(f"asked.jsonl in {folder} lacks the {self.REQUEST} of number {i}")
        self._prefix: list[R] = []

    def ask(self, request: Any) -> None:
        self._asked.append({"index": len(self.asked), self.REQUEST: request})
        self.asked.append(request)

    def tell(self, result: Any) -> None:
        self._finished.append(asdict(result))
        self.results[getattr(result, self.KEY)] = result

    def forget(self, condition: Callable[[R], bool]) -> bool:
        """Takes such results out, so that their trainings run again. Says if there were any."""
        kept = {key: result for key, result in self.results.items() if not condition(result)}
        if len(kept) == len(self.results):
            return False
        lines = (json.dumps(asdict(cast(Any, result))) + "\n" for result in kept.values())
        write_bytes(self._finished.path, "".join(lines).encode())
        self._finished, self.results, self._prefix = Lines(self._finished.path), kept, []
        return True

    def first(self, count: int) -> list[R] | None:
        """The first `count` results, once they are all there. Every choice is made from such."""
        while len(self._prefix) in self.results:
            self._prefix.append(self.results[len(self._prefix)])
        return self._prefix[: max(0, count)] if count <= len(self._prefix) else None

    def in_order(self) -> list[R]:
        return [self.results[key] for key in sorted(self.results)]
