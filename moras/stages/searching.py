"""A search: from settings to a journal of candidates and their finalists."""

from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from moras import terminal
from moras.config import Request, Values
from moras.errors import RunError
from moras.evolution.archive import Archive, archive_of
from moras.evolution.scheduler import schedule
from moras.evolution.strategies import STRATEGIES, default_lag
from moras.names import family
from moras.settings import SearchSettings
from moras.stages.planning import Context, Resolved, describe_training, resolve
from moras.stages.transfer import transferred
from moras.storage.files import write_json
from moras.storage.folder import RUNS, Origin, RunFolder, default_name
from moras.storage.journal import Candidate, Journal
from moras.tables import print_front
from moras.tasks import Job, MakeTransferImages, TrainCandidate, rough_bytes
from moras.workers.pool import Arrays
from moras.workers.site import Team
from search_spaces import Architecture, Genes, find_architecture

TRANSFER_FILE = "transfer.safetensors"


@dataclass(frozen=True)
class Search:
    context: Context
    resolved: Resolved[SearchSettings]
    folder: RunFolder
    job: Job  # each candidate's is this one with its own genes
    team: Team
    extra_settings: Values  # `run` stores its retraining's here

    @classmethod
    def plan(cls, request: Request, out: Path | None, context: Context) -> "Search":
        name = default_name("search", context.dataset.name, request)
        folder = RunFolder(out or RUNS / name, "search")
        resolved = resolve(SearchSettings, "search", request, folder, context)
        settings, train = resolved.settings, resolved.split.train
        job = Job.of(find_architecture("DARTS"), settings, train, len(context.dataset.classes))

        budget = max(settings.budget, len(Journal(folder.path).asked))
        population = settings.population or min(30, max(8, round(budget / 5)))
        at_once = min(budget, population) if settings.strategy == "nsga2" else budget
        team = context.site.team(at_once, rough_bytes(job.blueprint, train, settings.batch_size))
        kept = {"population": population, "lag": settings.lag or default_lag(team.workers)}
        settings = settings.model_copy(update=kept | {"budget": budget})
        resolved = replace(resolved, settings=settings, base=resolved.base | kept)

        search = cls(context, resolved, folder, job, team, {})
        folder.check(search.origin)
        return search

    @property
    def settings(self) -> SearchSettings:
        return self.resolved.settings

    @property
    def origin(self) -> Origin:
        return self.resolved.origin(self.extra_settings)

    @property
    def transfer_task(self) -> MakeTransferImages:
        return MakeTransferImages.beside(self.job, self.settings.transfer_epochs, "val")

    def task(self, index: int, genes: Genes) -> TrainCandidate:
        job = self.job.for_architecture(Architecture(genes))
        return TrainCandidate(index, job, self.settings.attacks)

    def claimed(self) -> AbstractContextManager[None]:
        return self.folder.claimed(self.origin, self.context.site.describe())

    def carry_out(self) -> Archive:
        """Call it while the folder is `claimed`. If stopped, it leaves the front so far."""
        journal, budget = Journal(self.folder.path), self.settings.budget
        terminal.note(describe_training(self.resolved, self.context))
        terminal.note(
            f"Searching in {self.folder.path} with {self.team}: "
            f"{len(journal.results)} of {budget} candidates are done"
        )
        try:
            if len(journal.results) < budget:
                self.folder.mark(finished=False)
                self._train_candidates(journal)
        finally:
            archive = self._publish(journal.in_order())
        if not archive.finalists:
            reasons = Counter(candidate.status for candidate in journal.results.values())
            listed = "; ".join(f"{count} x {reason}" for reason, count in reasons.most_common(3))
            advice = "; try more --epochs or --train-images" if "one class" in listed else ""
            raise RunError(f"no candidate is fit ({listed}){advice}")
        self.folder.mark(finished=True)
        return archive

    def _train_candidates(self, journal: Journal) -> None:
        site, budget = self.context.site, self.settings.budget
        arrays: Arrays = self.resolved.split.arrays()
        if "transfer" in self.settings.attacks:
            path = self.folder.path / TRANSFER_FILE
            source = transferred(path, self.transfer_task, arrays, site, self.team.threads)
            arrays = {**arrays, **source}
        strategy = STRATEGIES[self.settings.strategy](self.settings)
        with (
            site.pool(self.team, arrays) as pool,
            terminal.Progress("Searching", budget, len(journal.results)) as progress,
        ):
            pool.on_wait = lambda: progress.show(pool.under_way())
            for candidate in schedule(strategy, journal, budget, pool, self.task):
                result = (
                    terminal.accuracies(candidate.accuracy) if candidate.fit else candidate.status
                )
                progress.finish(1, f"{len(journal.results)}/{budget}  {result}", pool.under_way())

    def _publish(self, candidates: list[Candidate]) -> Archive:
        archive = archive_of(candidates, self.settings.attacks, family(self.settings.dataset))
        if archive.finalists:
            summary = {
                "candidates": len(candidates),
                "front": [finalist.index for finalist in archive.finalists if finalist.on_front],
                "hypervolume": archive.hypervolume,
                "reference_point": archive.objectives.worst,
                "errors": asdict(archive.objectives),
            }
            write_json(self.folder.path / "archive.json", summary)
            write_json(self.folder.path / "finalists.json", list(map(asdict, archive.finalists)))
            print_front(archive, len(candidates))
        return archive
