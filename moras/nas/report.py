"""A report's parts on a search."""

from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from moras.nas.archive import Archive, archive_of, finalist_rows, with_stored_sizes
from moras.nas.candidates import Candidate, SearchJournal
from moras.nas.figures import accuracy_against_latency, cells, fronts
from moras.nas.names import family
from moras.output import terminal
from moras.output.parts import Content, Opening, Picture, Section
from moras.settings.decision import Decision
from moras.settings.declarations import SearchSettings
from moras.storage.files import read_json
from moras.storage.folder import Kind, RunFolder
from search_spaces import Genes, find_space


def search_content(folder: Path, stored: dict[str, Any], drawn: str | None) -> Content:
    """It shows the cells of the finalist named `drawn`, or else of the recommended one."""
    values = {name: v for name, v in stored.items() if name in SearchSettings.model_fields}
    if values.get("references") and (folder / "archive.json").exists():
        errors = read_json(folder / "archive.json")["errors"]
        values["error_statistics"] = {
            n: (m, errors["deviation"][n]) for n, m in errors["mean"].items()
        }
    settings, candidates = SearchSettings(**values), SearchJournal(folder).in_order()
    archive = archive_of(candidates, settings, family(settings))
    progress = _progress(candidates, settings.budget)
    if not archive.finalists:
        return Content(Opening("No finalist yet", [progress]))
    archive = with_stored_sizes(archive, folder)
    caption = "Each point is a network; upper right is better. The finalists are numbered."
    pictures = [Picture.drawn(folder, "fronts", caption, partial(fronts, archive, candidates))]
    if timed := [finalist for finalist in archive.finalists if finalist.latency]:
        caption = "The finalists' time for one image, at the size that they had in the search."
        draw = partial(accuracy_against_latency, timed)
        pictures.append(Picture.drawn(folder, "latency", caption, draw))
    source = "from the table" if settings.table else "on validation images, after a short training"
    about = f"These are the best networks, with their accuracy {source}."
    search = Section("Search", [progress, about], finalist_rows(archive), pictures)
    if settings.is_skipped:
        search = Section("Search", ["The time budget was too short for a search."])
    best = next((f for f in archive.finalists if f.name == drawn), archive.recommended)
    cells = cell_section(folder, best.name, best.genes, settings.space)
    return Content(
        _opening(archive), [search, *choices_section(folder, "search", "How it searched"), *cells]
    )


def choices_section(folder: Path, kind: Kind, title: str) -> list[Section]:
    record = RunFolder(folder, kind).record() if (folder / "run.json").exists() else None
    rows = Decision.stored_in(record).rows() if record else []
    return [Section(title, ["Each flag replaces the value beside it."], rows)] if rows else []


def _progress(candidates: list[Candidate], budget: int) -> str:
    unfit = Counter(candidate.status for candidate in candidates if not candidate.fit)
    reasons = "; ".join(f"{count:,} x {reason}" for reason, count in unfit.most_common(3))
    done = f"{len(candidates):,} of {budget:,} trainings are done."
    return done + (f" {unfit.total():,} are unfit ({reasons})." if unfit else "")


def _opening(archive: Archive) -> Opening:
    best, is_table = archive.recommended, archive.objectives.settings.table
    source = "by the table" if is_table else "on validation images, after a short training"
    worst = min((name for name in best.accuracy if name != "clean"), key=best.accuracy.__getitem__)
    numbers = [
        (label, terminal.percent(best.accuracy[name]), source)
        for label, name in ((f"Under {worst}, its worst attack", worst), ("Clean", "clean"))
    ]
    reason = "On the front, it has the best sum of clean and worst-attack accuracy."
    return Opening(f"Recommended: {best.name}", [reason], numbers)


def cell_section(folder: Path, name: str, genes: Genes, space: str) -> list[Section]:
    pictures = []
    with suppress(ValueError):  # a user's space that cannot be imported here is just not drawn
        if graphs := find_space(space).graphs(genes):
            draw = partial(cells, graphs=graphs)
            pictures.append(
                Picture.drawn(folder, "cells", f"The cells of {name}.", draw, wide=True)
            )
    text = f"Genes of {name}: {', '.join(map(str, genes))}. With --arch, they rebuild this network."
    return [Section("Architecture", [text], (), pictures)]
