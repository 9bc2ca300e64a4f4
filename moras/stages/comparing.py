"""A comparison: the searches that its rows need, then a retraining for each row and seed."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from moras import terminal
from moras.comparison.grid import Grid, Row
from moras.comparison.outputs import draw_results, write_results
from moras.comparison.summary import Entry, lines_of
from moras.config import Request, Sources, Values
from moras.errors import RunError
from moras.evolution.archive import Archive
from moras.names import choose_architecture
from moras.reporting import reporting
from moras.results import ComparisonResult
from moras.settings import CompareSettings, SearchSettings, Shared, Training
from moras.stages.finishing import finish
from moras.stages.planning import Context
from moras.stages.retraining import Retraining
from moras.stages.searching import Search
from moras.storage.folder import RUNS, Origin, RunFolder, default_name, nested_name
from search_spaces import Architecture, find_architecture

DATA_SETTINGS = ("dataset", "data_dir", "image_size")
# So that one set of flags scales a whole preset down.
REACH_SEARCHES = {*Shared.model_fields, *Training.model_fields, "budget", "references"} - {"method"}


@dataclass(frozen=True)
class Planned:
    row: Row
    retrainings: list[Retraining]  # one for each seed


@dataclass(frozen=True)
class Comparison:
    sources: Sources
    grid: Grid
    context: Context
    folder: RunFolder
    presets: tuple[str, ...]
    given: Values
    _contexts: dict[str, Context] = field(default_factory=dict)

    @classmethod
    def plan(cls, sources: Sources, out: Path | None) -> "Comparison":
        request, grid = sources.request(CompareSettings, "compare"), Grid.read(sources)
        context = Context.open(request.given)
        named = replace(
            request, given=request.given | ({"rows": grid.listed} if grid.listed else {})
        )
        name = default_name("comparison", context.dataset.name, named)
        folder = RunFolder(out or RUNS / name, "comparison")
        record = folder.record()
        presets = request.presets or (
            tuple(record["presets"]) if record else context.presets(request)
        )
        given = grid.settings.model_dump(mode="json", include=set(request.given))
        comparison = cls(sources, grid, context, folder, presets, given)
        folder.check(comparison.origin)
        return comparison

    @property
    def origin(self) -> Origin:
        """Each model's own folder has its resolved settings and the fingerprint of its data."""
        listed = {"rows": self.grid.listed, "source": self.grid.source} if self.grid.listed else {}
        searching = self.sources.request(SearchSettings, "search", ()).given
        searching = SearchSettings(**searching).model_dump(mode="json", include=set(searching))
        tables = listed | ({"search": searching} if searching else {})
        return Origin(self.presets, {}, self.given | {"presets": list(self.presets)} | tables, "")

    @property
    def results(self) -> Path:
        """Figures from validation images never take the place of those from test images."""
        return self.folder.path / ("validation" if self.grid.settings.split == "val" else "")

    def _context(self, given: Values) -> Context:
        values = {name: given[name] for name in DATA_SETTINGS if given.get(name)}
        key = repr([values.get(name, Shared.model_fields[name].default) for name in DATA_SETTINGS])
        if key not in self._contexts:
            values["stream"] = self.grid.settings.stream
            self._contexts[key] = Context.open(values, self.context.site)
        return self._contexts[key]

    def search_for(self, row: Row) -> Search:
        given = self.sources.request(SearchSettings, "search", REACH_SEARCHES).given
        given |= {name: row.settings[name] for name in DATA_SETTINGS if name in row.settings}
        request = Request(self.presets, given | (row.search or {}))
        context, searches = self._context(request.given), self.folder.path / "searches"
        # Rows that differ in their budget alone must not extend each other's search.
        own_budget = (
            {"row_budget": row.search["budget"]} if row.search and "budget" in row.search else {}
        )
        named = replace(request, given=request.given | own_budget)
        out = searches / nested_name("search", context.dataset.name, named)
        return Search.plan(request, out, context, shared=searches)

    def _planned(self, row: Row, architecture: Architecture, name: str, given: Values) -> Planned:
        context, within = self._context(given), self.folder.path
        requests = (Request(self.presets, given | {"seed": seed}) for seed in self.grid.seeds)
        return Planned(
            row, [Retraining.plan(architecture, name, r, context, within=within) for r in requests]
        )

    def planned(self, row: Row, archive: Archive | None = None) -> list[Planned]:
        """Before a row's search has an `archive`, the DARTS cell stands in for its finalists."""
        given = self.grid.common | row.settings
        if row.search is None:
            architecture, name, request = choose_architecture(Request(self.presets, given), None)
            return [self._planned(row, architecture, name, request.given)]
        if archive is None:
            return [self._planned(row, find_architecture("DARTS"), "a finalist", given)]
        settings = archive.objectives.settings
        chosen = [archive.recommended] if row.recommended_only else archive.finalists
        chosen = chosen[:1] if settings.objective == "clean" else chosen
        return [
            self._planned(row, Architecture(f.genes, space=settings.space), f.name, given)
            for f in chosen
        ]

    def carry_out(self) -> ComparisonResult:
        # Everything is planned first, so that bad input shows before any long work.
        rows = [(row, self.planned(row)) for row in self.grid.rows]
        searches = [None if row.search is None else self.search_for(row) for row, _ in rows]
        with (
            self.folder.claimed(self.origin, self.context.site.describe()),
            reporting(self.folder.path),
        ):
            self.folder.mark(finished=False)
            planned = []
            for (row, ready), search in zip(rows, searches, strict=True):
                planned += self.planned(row, _carried_out(search)) if search else ready
            entries = self._entries(planned)
            write_results(self.results, entries, self.grid.source)
            outcomes = [outcome for entry in entries for outcome in entry.outcomes]
            if all(outcome.problem for outcome in outcomes):
                raise RunError(f"no training gave a model; the first: {outcomes[0].problem}")
            draw_results(self.results, entries, landscape=self.grid.settings.landscape)
            self.folder.mark(finished=True)
            terminal.say(f"The tables and figures are in {self.results}")
        return ComparisonResult(self.folder.path, [line.numbers() for line in lines_of(entries)])

    def _entries(self, planned: list[Planned]) -> list[Entry]:
        # Two rows can be one training, as when two searches find the same genes.
        distinct = {r.folder.path: r for plan in planned for r in plan.retrainings}
        finished = finish(list(distinct.values()), both_checkpoints=True)
        outcomes = dict(zip(distinct, finished, strict=True))
        settings = [plan.retrainings[0].settings for plan in planned]
        set_by_rows = dict.fromkeys(name for plan in planned for name in plan.row.settings)
        differing = [n for n in set_by_rows if len({getattr(s, n) for s in settings}) > 1]
        searches = [" ".join(f"{n}={v}" for n, v in (p.row.search or {}).items()) for p in planned]
        return [
            Entry(
                {"arch": plan.retrainings[0].name, "method": own.method}
                | {name: getattr(own, name) for name in differing if name != "arch"}
                | ({"search": searches[place]} if len(set(searches) - {""}) > 1 else {}),
                plan.row.published,
                [outcomes[retraining.folder.path] for retraining in plan.retrainings],
            )
            for place, (plan, own) in enumerate(zip(planned, settings, strict=True))
        ]


def _carried_out(search: Search) -> Archive:
    with search.claimed(), reporting(search.folder.path):
        return search.carry_out()
