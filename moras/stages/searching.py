"""A search: from settings to a journal of candidates and their finalists."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from moras import terminal
from moras.config import Request, Values
from moras.errors import InputError, RunError, as_input_error
from moras.evolution.archive import Archive, archive_of
from moras.evolution.domain import Domain
from moras.evolution.objectives import scores_in_f2
from moras.evolution.scheduler import schedule
from moras.evolution.strategies import FEWEST_FITTED, STRATEGIES
from moras.evolution.table import Table
from moras.names import family
from moras.settings import SearchSettings
from moras.stages.calibrating import Calibration
from moras.stages.planning import Context, Resolved, resolve
from moras.stages.scorers import Lookups, Scorer, Trainings
from moras.stages.starting import START_FILE, starting_genomes
from moras.storage.files import write_json
from moras.storage.folder import RUNS, Origin, RunFolder, default_name
from moras.storage.journal import Candidate, Journal
from moras.tables import print_front
from moras.workers.site import Team
from search_spaces import Genes, find_space

TABLE_SPACE = "nb201"


@dataclass(frozen=True)
class Search:
    context: Context
    resolved: Resolved[SearchSettings]
    folder: RunFolder
    scorer: Scorer
    domain: Domain
    first: list[Genes]
    team: Team
    calibration: Calibration | None
    extra_settings: Values  # `run` stores its retraining's here

    @classmethod
    def plan(
        cls, request: Request, out: Path | None, context: Context, shared: Path | None = None
    ) -> "Search":
        """Searches that are given one `shared` folder train their reference networks once."""
        request, table = _with_table(request)
        name = default_name("search", "table" if table else context.dataset.name, request)
        folder = RunFolder(out or RUNS / name, "search")
        resolved = resolve(SearchSettings, "search", request, folder, context)
        settings = resolved.settings
        if settings.objective == "fgsm" and "fgsm" not in settings.attacks:
            raise InputError("--objective fgsm needs fgsm among the --attacks")
        scorer = Lookups(context, settings, table) if table else Trainings.plan(resolved, context)

        budget = max(settings.budget, len(Journal(folder.path).asked))
        settings = settings.model_copy(update={"budget": budget})
        generation = settings.with_defaults(1).population if settings.strategy == "nsga2" else None
        team = scorer.team(min(budget, generation or budget))
        settings = settings.with_defaults(team.workers)
        kept = settings.model_dump(include={"population", "lag"})
        resolved = replace(resolved, settings=settings, base=resolved.base | kept)
        folder.check(resolved.origin(scorer.fingerprint()))

        domain = scorer.domain()
        first = starting_genomes(settings, folder.path, scorer.limits, domain)
        calibration = None
        if settings.error_statistics:
            if missing := set(scores_in_f2(settings)) - settings.error_statistics.keys():
                raise InputError(f"the error statistics lack {min(missing)}; calibrate with it")
        elif settings.references and not table:
            calibration = Calibration.for_search(resolved, shared or folder.path, context)
        return cls(context, resolved, folder, scorer, domain, first, team, calibration, {})

    @property
    def settings(self) -> SearchSettings:
        return self.resolved.settings

    @property
    def origin(self) -> Origin:
        return self.resolved.origin(self.scorer.fingerprint(), self.extra_settings)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with self.folder.claimed(self.origin, self.context.site.describe()):
            if self.first:
                write_json(self.folder.path / START_FILE, self.first)
            yield

    def carry_out(self) -> Archive:
        """Call it while the folder is `claimed`. If stopped, it leaves the front so far."""
        if self.calibration:
            settings = self.settings.model_copy(
                update={"error_statistics": self.calibration.carry_out()}
            )
            resolved = replace(self.resolved, settings=settings)
            return replace(self, resolved=resolved, calibration=None).carry_out()
        journal, budget = Journal(self.folder.path), self.settings.budget
        terminal.note(self.scorer.describe())
        terminal.note(
            f"Searching in {self.folder.path} with {self.team}: "
            f"{len(journal.results)} of {budget} candidates are done"
        )
        blind = (self.settings.lag or 0) + FEWEST_FITTED - 1
        if self.settings.strategy == "surrogate" and blind > max(16, budget / 2):
            terminal.note(
                f"At a lag of {self.settings.lag}, the first {min(blind, budget)} candidates are "
                "random; the surrogate needs a larger --budget or a smaller --lag"
            )
        try:
            if len(journal.results) < budget:
                self.folder.mark(finished=False)
                self._score_candidates(journal)
        finally:
            archive = self._publish(journal.in_order())
        if not archive.finalists:
            reasons = Counter(candidate.status for candidate in journal.results.values())
            listed = "; ".join(f"{count} x {reason}" for reason, count in reasons.most_common(3))
            advice = "; try more --epochs or --train-images" if "one class" in listed else ""
            raise RunError(f"no candidate is fit ({listed or 'none is within the limits'}){advice}")
        self.folder.mark(finished=True)
        return archive

    def finished_archive(self) -> Archive | None:
        """Of a search with nothing left to do."""
        candidates = Journal(self.folder.path).in_order()
        if len(candidates) < self.settings.budget or self.calibration:
            return None
        archive = archive_of(candidates, self.settings, family(self.settings))
        return archive if archive.finalists else None

    def _score_candidates(self, journal: Journal) -> None:
        budget = self.settings.budget
        strategy = STRATEGIES[self.settings.strategy](self.settings, self.domain.space)
        pool = self.scorer.pool(self.team, self.folder.path)
        with terminal.watching(pool, "Searching", budget, len(journal.results)) as progress:
            for new in schedule(strategy, self.domain, journal, pool, self.scorer.task, self.first):
                result = terminal.accuracies(new.accuracy) if new.fit else new.status
                progress.finish(1, f"{len(journal.results)}/{budget}  {result}")
        if len(journal.results) < budget:
            terminal.note(f"No other network is left to try after {len(journal.results)}")

    def _publish(self, candidates: list[Candidate]) -> Archive:
        archive = archive_of(candidates, self.settings, family(self.settings))
        if archive.finalists:
            objectives = archive.objectives
            summary = {
                "candidates": len(candidates),
                "front": [finalist.index for finalist in archive.finalists if finalist.on_front],
                "hypervolume": archive.hypervolume,
                "reference_point": objectives.worst,
                "errors": {"mean": objectives.mean, "deviation": objectives.deviation},
            }
            write_json(self.folder.path / "archive.json", summary)
            finalists = [finalist.as_json() for finalist in archive.finalists]
            write_json(self.folder.path / "finalists.json", finalists)
            print_front(archive, len(candidates))
        return archive


def _with_table(request: Request) -> tuple[Request, Table | None]:
    """A table brings its own defaults: the space that tables exist for, and its columns."""
    if not request.given.get("table"):
        return request, None
    request = request.over({"space": TABLE_SPACE})
    given = request.given
    wanted = [*given.get("attacks", ())]
    wanted += ["worst"] if wanted and given.get("objective") == "worst" else []
    with as_input_error():
        table = Table.read(given["table"], find_space(given["space"]), wanted)
    attacks = tuple(name for name in table.columns if name != "worst") or table.columns
    return request.over({"attacks": attacks}), table
