"""Evaluations on disk: finished chunks, every result so far, and the latest as evaluation.json."""

import csv
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fpbetter import Threat
from fpbetter.scoring import attack_version
from moras.data import Labelled
from moras.data.cache import cache_home
from moras.errors import InputError, RunError
from moras.evaluation.chunks import Chunk
from moras.evaluation.result import EvaluationResult
from moras.output.formats import as_csv
from moras.storage.files import Lines, read_versioned, short_hash, write_bytes, write_json
from moras.storage.folder import check_writable


def check_destination(out: Path, model: Path | None) -> None:
    check_writable(out)
    if (out / "run.json").exists() and not (model and out.samefile(model)):
        raise InputError(f"{out} belongs to another model or run; choose another --out")
    if (out / "evaluation.json").exists():
        read_versioned(out / "evaluation.json")


def evaluated_in(weights: str, out: Path) -> set[Path]:
    """Every folder in which this user has evaluated these weights, from now on with `out`."""
    index = cache_home() / "evaluated" / weights
    with suppress(RunError):  # without a cache, only the folders at hand are known
        write_bytes(index / short_hash(out.resolve()), os.fsencode(out.resolve()))
    return {Path(os.fsdecode(path.read_bytes())) for path in index.glob("[!.]*")}


def broken_before(
    folders: Iterable[Path], weights: str, threat: Threat, seed: int | None
) -> set[tuple[str, str]]:
    """The name and the label of each image that some evaluation of these weights has broken.

    A model that answers at random comes with its `seed`, since other draws' bad luck would add up.
    """
    broken = set()
    for path in (path for folder in folders for path in folder.glob("evaluations/*.json")):
        with suppress(InputError, OSError, KeyError):  # a damaged file only tells nothing
            earlier = read_versioned(path)
            same_ball = Threat(earlier.get("norm", "linf"), earlier["epsilon"]) == threat
            if earlier["weights"] == weights and same_ball and seed in (None, earlier["seed"]):
                rows = csv.reader(path.with_suffix(".csv").read_text("utf-8").splitlines()[1:])
                broken |= {(row[0], row[1]) for row in rows if "0" in row[2:]}
    return broken


class Evaluations:
    def __init__(self, folder: Path, target: list[Any], sources: dict[str, Any]) -> None:
        """`sources` has, for some attacks, what else decides their outcomes."""
        self.folder, self._target, self._sources = folder, target, sources
        self._lines = Lines(folder / "evaluations" / "chunks.jsonl")
        self._right = {line["key"]: line["right"] for line in self._lines.values}
        self._clipped = {line["key"] for line in self._lines.values if line.get("clipped")}

    def _key(self, chunk: Chunk) -> str:
        """Outcomes from fp32 gradients serve for either precision."""
        spelled = chunk[:3] if chunk.in_fp32 == Chunk(*chunk[:3]) else chunk[:5]
        changed = [version] if (version := attack_version(chunk.attack)) > 1 else []
        key = short_hash([self._target, spelled, self._sources.get(chunk.attack), *changed])
        return (
            key if chunk.precision == "fp32" or key in self._right else f"{key}-{chunk.precision}"
        )

    def has(self, chunk: Chunk) -> bool:
        return self._key(chunk) in self._right

    def add(self, chunk: Chunk, right: list[bool], clipped: bool) -> None:
        key, digits = self._key(chunk), "".join("01"[outcome] for outcome in right)
        self._lines.append({"key": key, **chunk._asdict(), "right": digits, "clipped": clipped})
        self._clipped |= {key} if clipped else set()
        self._right[key] = digits

    def clipped(self, chunks: list[Chunk]) -> list[str]:
        return sorted({chunk.attack for chunk in chunks if self._key(chunk) in self._clipped})

    def outcomes(self, chunks: list[Chunk]) -> dict[str, list[bool]]:
        joined: dict[str, list[bool]] = {}
        for chunk in chunks:
            digits = self._right[self._key(chunk)]
            joined.setdefault(chunk.name, []).extend(digit == "1" for digit in digits)
        return joined

    def publish(
        self, result: EvaluationResult, outcomes: dict[str, list[bool]], images: Labelled
    ) -> EvaluationResult:
        """Keeps the result under a name made from its content, so none replaces another."""
        name = f"evaluations/{short_hash([result.as_json(), outcomes])}"
        result = replace(result, outcomes=f"{name}.csv")
        stored = result.as_json()
        rows = [
            {"image": digest, "label": int(label)}
            | {attack: int(right[row]) for attack, right in outcomes.items() if row < len(right)}
            for row, (digest, label) in enumerate(
                zip(images.hex_hashes(), images.labels, strict=True)
            )
        ]
        write_bytes(self.folder / f"{name}.csv", as_csv(rows).encode())
        write_bytes(self.folder / f"{name}-classes.csv", as_csv(stored["per_class"]).encode())
        write_json(self.folder / f"{name}.json", stored)
        # Whoever reads evaluation.json can rely on its figures being from test images.
        latest = "evaluation.json" if result.split == "test" else "validation.json"
        write_json(self.folder / latest, stored)
        return result
