"""A report's parts on a search, and on the models of a run."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from moras import terminal
from moras.evolution.archive import Archive, archive_of
from moras.figures import search as drawings
from moras.lineup import read_lineup
from moras.names import family
from moras.reporting.models import of_model, training_section
from moras.reporting.parts import Content, Opening, Picture, Section
from moras.settings import SearchSettings
from moras.storage.files import read_json
from moras.storage.journal import Candidate, Journal
from moras.tables import finalist_rows
from search_spaces import Genes, find_space


def of_search(folder: Path, stored: dict[str, Any]) -> Content:
    values = {name: v for name, v in stored.items() if name in SearchSettings.model_fields}
    if values.get("references") and (folder / "archive.json").exists():
        errors = read_json(folder / "archive.json")["errors"]
        values["error_statistics"] = {
            n: (m, errors["deviation"][n]) for n, m in errors["mean"].items()
        }
    settings, candidates = SearchSettings(**values), Journal(folder).in_order()
    archive = archive_of(candidates, settings, family(settings))
    progress = _progress(candidates, settings.budget)
    if not archive.finalists:
        return Content(Opening("No finalist yet", [progress]))
    known: dict[str, Any] = {"archive": archive, "candidates": candidates}
    pictures = [
        Picture.drawn(
            folder,
            "fronts",
            "Every candidate; lower left is better. The finalists are numbered.",
            partial(drawings.fronts, **known),
        ),
        Picture.drawn(
            folder,
            "hypervolume",
            "How the front grew.",
            partial(drawings.hypervolume_over_time, **known),
        ),
    ]
    search = Section("Search", [progress], finalist_rows(archive), pictures)
    lineup, name, genes = read_lineup(folder), archive.recommended.name, archive.recommended.genes
    content = Content(_opening(archive))
    if best := lineup.recommended:
        reason = (
            f"Of the {len(lineup.members)} retrained models, it has the best sum of clean and "
            f"PGD-10 accuracy on validation images. It is in {best.folder.relative_to(folder)}."
        )
        content = of_model(folder, best, [reason, *lineup.verdict()])
        content = replace(
            content, opening=replace(content.opening, title=f"Recommended: {best.name}")
        )
        name, genes = next(
            ((f.name, f.genes) for f in archive.finalists if f.name == best.name), (name, genes)
        )
    models = [Section("Models", rows=lineup.rows())] if lineup.members else []
    later = [*training_section(folder, lineup.members), search]
    cells = cell_section(folder, name, genes, settings.space)
    return Content(content.opening, [*models, *content.sections, *later, *cells])


def _progress(candidates: list[Candidate], budget: int) -> str:
    unfit = Counter(candidate.status for candidate in candidates if not candidate.fit)
    reasons = "; ".join(f"{count:,} x {reason}" for reason, count in unfit.most_common(3))
    done = f"{len(candidates):,} of {budget:,} candidates are done."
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
            draw = partial(drawings.cells, graphs=graphs)
            pictures.append(
                Picture.drawn(folder, "cells", f"The cells of {name}.", draw, wide=True)
            )
    return [
        Section("Architecture", [f"Genes of {name}: {', '.join(map(str, genes))}"], (), pictures)
    ]
