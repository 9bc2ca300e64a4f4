"""A search: from settings to a journal of candidates and their finalists."""

import shutil
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from moras.choosing.budget import Share
from moras.choosing.facts import Facts
from moras.choosing.setup import locate, set_up
from moras.errors import InputError, RunError, as_input_error
from moras.nas.archive import Archive, archive_of, print_front, with_stored_sizes
from moras.nas.calibration import Calibration
from moras.nas.candidates import Candidate, SearchJournal
from moras.nas.domain import Domain
from moras.nas.names import family
from moras.nas.objectives import scores_in_f2
from moras.nas.scheduler import schedule
from moras.nas.scorers import WEIGHTS_FOLDER, Lookups, Trainings
from moras.nas.starting import START_FILE, starting_genomes
from moras.nas.strategies import MIN_FITTED, STRATEGIES
from moras.nas.table import Table
from moras.output import terminal
from moras.settings.declarations import CalibrateSettings, SearchSettings
from moras.settings.sources import Request
from moras.storage.files import write_json
from moras.storage.folder import RUNS, RunFolder
from moras.training.context import Context
from moras.training.driver import Assignment
from moras.training.rungs import GROWTH, rung_sizes
from moras.training.sizes import NO_LIMITS, inference_cost, sized
from moras.workers.hardware import Allocation
from moras.workers.progress import watching
from search_spaces import Architecture, Genes, find_space

TABLE_SPACE = "nb201"


@dataclass(frozen=True)
class Search:
    scorer: Trainings | Lookups
    domain: Domain
    first: list[Genes]
    allocation: Allocation
    calibration: Calibration | None

    @classmethod
    def plan(
        cls, request: Request, out: Path | None, context: Context, share: Share | None = None
    ) -> "Search":
        request, table = _with_table(request)
        folder = locate("search", request, context, out)
        setup = set_up(folder, request, Facts(context), share)
        setup = setup.with_budget(len(SearchJournal(folder.path).asked))
        if (settings := setup.settings).objective == "fgsm" and "fgsm" not in settings.attacks:
            raise InputError("--objective fgsm needs fgsm among the --attacks")
        if settings.rungs > 1 and settings.repeat_share:
            raise InputError("halving replaces repeats; with --repeat-share, give --rungs 1")
        scorer = Lookups(**vars(setup), table=table) if table else Trainings(**vars(setup))
        folder.check(scorer.origin())

        domain, calibration = scorer.domain(), None
        first = starting_genomes(settings, folder.path, scorer.limits, domain)
        if settings.error_statistics:
            if missing := set(scores_in_f2(settings)) - settings.error_statistics.keys():
                raise InputError(f"the error statistics lack {min(missing)}; calibrate with it")
        elif settings.references and not table:
            names = CalibrateSettings.model_fields.keys() - NO_LIMITS.keys()
            given = settings.model_dump(include=names)
            # The searches of a comparison share their reference networks.
            home = context.within(folder.path) if context.parent == RUNS else context
            calibration = Calibration.plan(
                Request(tuple(setup.decision.presets), given), None, home
            )
        return cls(scorer, domain, first, scorer.allocate(settings.at_once), calibration)

    @property
    def settings(self) -> SearchSettings:
        return self.scorer.settings

    @property
    def folder(self) -> RunFolder:
        return self.scorer.folder

    def run(self) -> Archive:
        """Call it while the folder is claimed. If stopped, it leaves the front so far."""
        if self.first:
            write_json(self.folder.path / START_FILE, self.first)
        if self.calibration:
            measured = {"error_statistics": self.calibration.run()}
            settings: Any = self.settings.model_copy(update=measured)
            scorer = replace(self.scorer, settings=settings)
            return replace(self, scorer=scorer, calibration=None).run()
        journal, budget = SearchJournal(self.folder.path), self.settings.budget
        journal.forget(lambda candidate: candidate.lacked_memory)
        terminal.note(self.scorer.describe())
        doing = "Trying the network" if self.settings.is_skipped else "Searching"
        terminal.note(
            f"{doing} in {self.folder.path} with {self.allocation}: "
            f"{len(journal.results)} of {budget} trainings are done"
        )
        blind = (self.settings.lag or 0) // 2 + MIN_FITTED - 1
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
        shutil.rmtree(self.folder.path / WEIGHTS_FOLDER, ignore_errors=True)
        return archive

    def finished_archive(self) -> Archive | None:
        """Of a search with nothing left to do."""
        candidates = SearchJournal(self.folder.path).in_order()
        if len(candidates) < self.settings.budget or self.calibration:
            return None
        archive = archive_of(candidates, self.settings, family(self.settings))
        return archive if archive.finalists else None

    def _score_candidates(self, journal: SearchJournal) -> None:
        settings, scorer = self.settings, self.scorer
        strategy = STRATEGIES[settings.strategy](settings, self.domain.space)
        pool, task = scorer.pool(self.allocation), partial(scorer.task, journal)
        total = _work(settings)
        done = sum(GROWTH**candidate.rung for candidate in journal.results.values())
        last = sum(candidate.rung == settings.rungs - 1 for candidate in journal.results.values())
        if last >= rung_sizes(settings)[-1]:  # a finished search is being extended
            added = settings.model_copy(update={"budget": settings.budget - len(journal.results)})
            total = done + _work(added)

        def work(assignment: Assignment) -> int:
            return int(GROWTH ** assignment.key[1]) if settings.rungs > 1 else 1

        with watching(pool, "Searching", total, done, work) as progress:
            results = schedule(strategy, self.domain, journal, pool, task, self.first, scorer.keep)
            for new, trained in results:
                group = f"round {new.rung + 1}" if settings.rungs > 1 else "candidates"
                scorer.context.curves.add(self.folder.path, group, new.index, new.accuracy)
                rung = f" (round {new.rung + 1} of {settings.rungs})" if settings.rungs > 1 else ""
                count = f"{len(journal.results)}/{settings.budget}{rung}"
                progress.finish(GROWTH**new.rung, f"{count}  {trained.describe()}")
        if len(journal.results) < settings.budget:
            terminal.note(f"No other network is left to try after {len(journal.results)}")

    def _measured(self, archive: Archive) -> Archive:
        """With the FLOPs and the latency of each finalist that lacks them."""
        if not isinstance(self.scorer, Trainings):
            return archive
        finalists = []
        for finalist in archive.finalists:
            if not finalist.flops:
                network = Architecture(finalist.genes, space=self.settings.space)
                spec = sized(self.scorer.spec.for_architecture(network), self.settings)
                spec = spec.resized(channels=finalist.channels or spec.blueprint.channels)
                cost: Any = inference_cost(spec.blueprint, spec.image_shape)
                cost |= {"latency": finalist.latency} if finalist.latency else {}
                finalist = replace(finalist, **cost)
            finalists.append(finalist)
        return replace(archive, finalists=finalists)

    def _publish(self, candidates: list[Candidate]) -> Archive:
        archive = archive_of(candidates, self.settings, family(self.settings))
        if archive.finalists:
            archive = self._measured(with_stored_sizes(archive, self.folder.path))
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
            if not self.settings.is_skipped:
                print_front(archive, len(candidates))
        return archive


def _work(settings: SearchSettings) -> int:
    """In trainings of the first rung."""
    return sum(size * GROWTH**rung for rung, size in enumerate(rung_sizes(settings)))


def _with_table(request: Request) -> tuple[Request, Table | None]:
    """A table brings its own defaults: the space that tables exist for, and its columns."""
    if not request.given.get("table"):
        return request, None
    request = replace(request, given={"space": TABLE_SPACE} | request.given)
    given = request.given
    wanted = [*given.get("attacks", ())]
    wanted += ["worst"] if wanted and given.get("objective") == "worst" else []
    with as_input_error():
        table = Table.read(given["table"], find_space(given["space"]), wanted)
    attacks = tuple(name for name in table.columns if name != "worst") or table.columns
    return replace(request, given={"attacks": attacks} | given), table
