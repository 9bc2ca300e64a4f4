"""The tables and figures that a comparison leaves."""

from functools import partial
from pathlib import Path
from typing import Any

from moras import figures, terminal
from moras.comparison.summary import Entry, each_run, footnotes, labels_of, lines_of
from moras.errors import RunError
from moras.evolution.archive import Archive
from moras.figures import search, training
from moras.formats import as_csv, as_latex, as_markdown, cells_of
from moras.stages.finishing import Outcome
from moras.storage.files import read_json, short_hash, write_bytes, write_json
from moras.storage.journal import Journal
from moras.tasks import MapLandscape
from moras.workers.pool import Failure
from search_spaces import find_space

LANDSCAPE_IMAGES = 32


def write_results(folder: Path, entries: list[Entry], source: str | None) -> None:
    lines, notes = lines_of(entries), footnotes(entries, source)
    texts = [line.texts() for line in lines]
    files = {
        "results.csv": as_csv([line.numbers() for line in lines]),
        "runs.csv": as_csv(each_run(entries)),
        "results.md": as_markdown(texts, notes),
        "results.tex": as_latex(texts, notes),
    }
    for name, text in files.items():
        write_bytes(folder / name, text.encode())
    header, *rows = cells_of(texts)
    terminal.table(header, rows)
    for note in notes:
        terminal.say(note)


def draw_results(folder: Path, entries: list[Entry], *, landscape: bool) -> None:
    labelled = dict(zip(labels_of(entries), entries, strict=True))
    histories = {label: [o.history for o in entry.outcomes] for label, entry in labelled.items()}
    figures.save(folder, "curves", partial(training.training_curves, histories=histories))
    scores = {label: entry.accuracies("best") for label, entry in labelled.items()}
    for attack in {name for each in scores.values() for name in each} - {"clean"}:
        points = {n: (labelled[n].minutes, s[attack]) for n, s in scores.items() if attack in s}
        draw = partial(training.accuracy_against_time, points=points, attack=attack)
        figures.save(folder, f"time-{attack.replace(' ', '-')}", draw)
    if landscape:
        first = {
            n: next((o for o in e.outcomes if "last" in o.results), None)
            for n, e in labelled.items()
        }
        losses = {label: _landscape(outcome) for label, outcome in first.items() if outcome}
        if losses:
            figures.save(folder, "landscapes", partial(training.loss_landscapes, losses=losses))


def _landscape(outcome: Outcome) -> list[list[float]]:
    """Of the last checkpoint, in which a collapse would show."""
    evaluation = outcome.retraining.evaluation("last")
    model, site, images = evaluation.model, evaluation.context.site, evaluation.images
    images, epsilon = images[:LANDSCAPE_IMAGES], evaluation.settings.epsilon
    key = short_hash([short_hash(model.weights), images.fingerprint(), epsilon])
    path = model.folder / "evaluations" / f"landscape-{key}.json"
    if not path.exists():
        pool = site.pool(site.team(1, evaluation.bytes_needed), images.arrays("test"))
        with terminal.watching(pool, "Mapping a loss landscape", total=1):
            pool.submit("landscape", MapLandscape(model.card.blueprint, model.weights, epsilon))
            _, losses = pool.next_result()
        if isinstance(losses, Failure):
            raise RunError(f"cannot map the loss of {model.folder}: {losses.reason}")
        write_json(path, losses)
    return list(read_json(path))


def draw_search(folder: Path, archive: Archive) -> None:
    known: dict[str, Any] = {"archive": archive, "candidates": Journal(folder).in_order()}
    figures.save(folder, "hypervolume", partial(search.hypervolume_over_time, **known))
    figures.save(folder, "fronts", partial(search.fronts, **known))
    if graphs := find_space(archive.objectives.settings.space).graphs(archive.recommended.genes):
        figures.save(folder, "cells", partial(search.cells, graphs=graphs))
