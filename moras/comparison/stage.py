"""A comparison: the searches that its rows need, then a retraining for each row and seed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from moras.choosing.recipes import complete_presets
from moras.choosing.setup import decision_of_any_seed, locate
from moras.comparison.grid import Grid, Row
from moras.comparison.outputs import draw_results, write_results
from moras.comparison.summary import RowResult, lines_of
from moras.errors import InputError, RunError
from moras.nas.archive import FINALISTS, Archive
from moras.nas.costs import likely_networks, search_costs
from moras.nas.names import named_network
from moras.nas.stage import Search
from moras.output import terminal
from moras.results import ComparisonResult
from moras.retraining.costs import retraining_costs
from moras.retraining.finishing import finish
from moras.retraining.stage import Retraining
from moras.settings.decision import Decision
from moras.settings.declarations import CompareSettings, SearchSettings, Shared, Training
from moras.settings.scopes import Scope, names_in
from moras.settings.sources import Request, Sources, Values, as_json
from moras.storage.folder import Origin, RunFolder
from moras.training.context import Context
from moras.training.costs import Estimate
from search_spaces import Architecture

DATA_SETTINGS = sorted(names_in(Shared, Scope.DATA))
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
    origin: Origin
    contexts: dict[str, Context] = field(default_factory=dict)

    @classmethod
    def plan(cls, sources: Sources, out: Path | None) -> "Comparison":
        request, grid = sources.request(CompareSettings, "compare"), Grid.read(sources)
        context, presets = Context.of(request), request.presets
        given = as_json(CompareSettings, request.given)
        given |= {"rows": grid.listed, "source": grid.source} if grid.listed else {}
        if searching := sources.request(SearchSettings, "search", ()).given:
            given["search"] = as_json(SearchSettings, searching)
        folder = locate("comparison", Request(presets, given), context, out)
        record = folder.record()
        names = complete_presets(
            presets or (record["presets"] if record else ()),
            context.dataset.name,
            context.hardware.device,
        )
        # Each model's own folder has its resolved settings and the fingerprint of its data.
        origin = Origin(Decision(names, given | {"presets": names}), "")
        folder.check(origin)
        return cls(sources, grid, context, folder, origin)

    @property
    def results(self) -> Path:
        """Figures from validation images never take the place of those from test images."""
        return self.folder.path / ("validation" if self.grid.settings.split == "val" else "")

    @property
    def presets(self) -> tuple[str, ...]:
        return tuple(self.origin.decision.presets)

    @property
    def rivals(self) -> tuple[str, ...]:
        return tuple(str(row.settings.get("arch")) for row in self.grid.rows)

    def _context(self, given: Values) -> Context:
        values = {name: given[name] for name in DATA_SETTINGS if given.get(name)}
        key = repr([values.get(name, Shared.model_fields[name].default) for name in DATA_SETTINGS])
        if key not in self.contexts:
            values |= self.grid.settings.model_dump(include={"stream", "tensorboard"})
            self.contexts[key] = Context.open(values, self.context.hardware)
        return self.contexts[key]

    def search_for(self, row: Row) -> Search:
        given = self.sources.request(SearchSettings, "search", REACH_SEARCHES).given
        given |= {name: row.settings[name] for name in DATA_SETTINGS if name in row.settings}
        request = Request(self.presets, given | (row.search or {}), rivals=self.rivals)
        context = self._context(request.given).within(self.folder.path / "searches")
        # Rows that differ in their budget alone must not extend each other's search.
        also = ["budget"] if any("budget" in (r.search or ()) for r in self.grid.rows) else []
        return Search.plan(request, locate("search", request, context, None, also).path, context)

    def _planned(self, row: Row, request: Request, name: str | None) -> Planned:
        if request.given.get("method", "fp-better+") != "fp-better+":  # rivals train as published
            request = replace(request, given={"recover": False} | request.given)
        context = self._context(request.given).within(self.folder.path / "models")
        seeded = [request.overriding(seed=seed) for seed in self.grid.seeds]
        # All seeds share one decision, also one that is added after the defaults have changed.
        like = decision_of_any_seed(request, context)
        count, retrainings = len(self.grid.rows) * len(seeded), []
        for own in seeded:
            retrainings.append(Retraining.plan(own, name, context, side_by_side=count, like=like))
            like = retrainings[0].decision
        varied = self.grid.varied.intersection(row.settings) - {"arch", "method"}
        remarks = tuple(f"{n} {_short(row.settings[n])}" for n in sorted(varied))
        return Planned(row, [replace(retraining, remarks=remarks) for retraining in retrainings])

    def planned(
        self, row: Row, finalists: Sequence[tuple[Architecture, str]] = ()
    ) -> list[Planned]:
        """Before a row's search has `finalists`, the DARTS cell stands in for them."""
        given = self.grid.common | row.settings | ({} if row.search is None else {"arch": "DARTS"})
        request = Request(self.presets, given, rivals=self.rivals)
        if not finalists:
            return [self._planned(row, *named_network(request, None))]
        return [self._planned(row, request.with_network(arch), name) for arch, name in finalists]

    def finalists(self, row: Row, archive: Archive) -> list[tuple[Architecture, str]]:
        settings = archive.objectives.settings
        chosen = [archive.recommended] if row.recommended_only else archive.finalists
        chosen = chosen[:1] if settings.objective == "clean" else chosen
        return [(Architecture(f.genes, space=settings.space), f.name) for f in chosen]

    def costs(self) -> list[Estimate]:
        costs, retrainings, calibrated = [], [], set()
        for row in self.grid.rows:
            search = None if row.search is None else self.search_for(row)
            archive = search.finished_archive() if search else None
            finalists = self.finalists(row, archive) if archive else []
            if search and not archive:
                if search.calibration and search.calibration.folder in calibrated:
                    search = replace(search, calibration=None)
                calibrated |= {search.calibration.folder} if search.calibration else set()
                costs += search_costs(search)
                single = row.recommended_only or search.settings.objective == "clean"
                likely = likely_networks(search, 1 if single else FINALISTS)
                finalists = [(network, "a finalist") for network in likely]
            retrainings += [r for plan in self.planned(row, finalists) for r in plan.retrainings]
        return costs + retraining_costs(retrainings, checkpoints=2)

    def prepare(self) -> list[tuple[Row, list[Planned] | Search]]:
        """Each row's retrainings, or its search. Bad input shows here, before any long work."""
        rows = [(row, self.planned(row)) for row in self.grid.rows]
        scored: dict[Path, str] = {}
        for retraining in (plan.retrainings[0] for _, planned in rows for plan in planned):
            images = retraining.scored.fingerprint()
            if scored.setdefault(retraining.folder.path, images) != images:
                raise InputError(
                    "two rows differ only in their test images; train once, then use evaluate"
                )
        return [(row, own if row.search is None else self.search_for(row)) for row, own in rows]

    def run(self, planned: list[Planned]) -> ComparisonResult:
        """Call it while the folder is claimed."""
        entries = self._entries(planned)
        write_results(self.results, entries, self.grid.source)
        outcomes = [outcome for entry in entries for outcome in entry.outcomes]
        if all(outcome.problem for outcome in outcomes):
            raise RunError(f"no training gave a model; the first: {outcomes[0].problem}")
        draw_results(self.results, entries, landscape=self.grid.settings.landscape)
        self.folder.mark(finished=True)
        terminal.say(f"The tables and figures are in {self.results}")
        return ComparisonResult(self.folder.path, [line.numbers() for line in lines_of(entries)])

    def _entries(self, planned: list[Planned]) -> list[RowResult]:
        # Two rows can be one training, as when two searches find the same genes.
        distinct = {r.folder.path: r for plan in planned for r in plan.retrainings}
        finished = finish(list(distinct.values()), both_checkpoints=True)
        outcomes = dict(zip(distinct, finished, strict=True))
        settings = [plan.retrainings[0].settings for plan in planned]
        set_by_rows = dict.fromkeys(name for plan in planned for name in plan.row.settings)
        differing = [n for n in set_by_rows if len({getattr(s, n) for s in settings}) > 1]
        searches = [" ".join(f"{n}={v}" for n, v in (p.row.search or {}).items()) for p in planned]
        return [
            RowResult(
                {"arch": plan.retrainings[0].name, "method": own.method}
                | {name: getattr(own, name) for name in differing if name != "arch"}
                | ({"search": searches[place]} if len(set(searches) - {""}) > 1 else {}),
                plan.row.published,
                [outcomes[retraining.folder.path] for retraining in plan.retrainings],
            )
            for place, (plan, own) in enumerate(zip(planned, settings, strict=True))
        ]


def _short(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
