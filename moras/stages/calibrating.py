"""Reference networks trained like candidates, for the means and deviations in f2."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean, stdev

from moras import terminal
from moras.config import Request, config_file
from moras.errors import InputError, RunError, as_input_error
from moras.jobs import Job, rough_bytes
from moras.settings import CHANGEABLE, CalibrateSettings, SearchSettings
from moras.stages.planning import Context, Resolved, lacks_branches, resolve
from moras.stages.scorers import Trainings
from moras.storage.files import Lines, write_bytes
from moras.storage.folder import RUNS, RunFolder, default_name
from moras.tables import print_references
from moras.tasks import TrainCandidate
from moras.workers.pool import Failure
from moras.workers.site import Team
from search_spaces import find_architecture
from search_spaces.references import CALIBRATION_NETWORKS

STATISTICS_FILE = "statistics.toml"


@dataclass(frozen=True)
class Calibration:
    trainings: Trainings
    folder: RunFolder
    jobs: dict[str, Job]

    @classmethod
    def plan(
        cls, request: Request, out: Path | None, context: Context, parent: Path = RUNS
    ) -> "Calibration":
        named = replace(request, given=request.given | {"data_dir": None})
        name = default_name("calibration", context.dataset.name, named)
        folder = RunFolder(out or parent / name, "calibration")
        resolved = resolve(SearchSettings, "search", request, folder, context)
        trainings, names = Trainings.plan(resolved, context), resolved.settings.references
        folder.check(resolved.origin(trainings.fingerprint()))
        names = CALIBRATION_NETWORKS if names in ((), ("all",)) else names
        with as_input_error():
            networks = [find_architecture(name, resolved.settings.space) for name in names]
        jobs = {}
        for network in networks:
            job = trainings.job.for_architecture(network)
            if job.recipe.samples_subnetworks and lacks_branches(network):
                recipe = replace(job.recipe, method="fgsm-rs", label_smoothing=job.recipe.smoothing)
                job = replace(job, recipe=recipe)
            jobs[str(network)] = job
        if len(jobs) < 2:
            raise InputError("a deviation needs at least two --references")
        return cls(trainings, folder, jobs)

    @classmethod
    def for_search(
        cls, search: Resolved[SearchSettings], parent: Path, context: Context
    ) -> "Calibration":
        given = search.settings.model_dump(include=set(CalibrateSettings.model_fields))
        return cls.plan(Request(search.presets, given), None, context, parent)

    @property
    def journal(self) -> Lines:
        return Lines(self.folder.path / "networks.jsonl")

    @property
    def missing(self) -> dict[str, Job]:
        done = {line["name"] for line in self.journal.values}
        return {name: job for name, job in self.jobs.items() if name not in done}

    @property
    def team(self) -> Team:
        shape = self.trainings.resolved.split.train.image_shape
        need = max(rough_bytes(j.blueprint, shape, j.recipe.batch_size) for j in self.jobs.values())
        return self.trainings.context.site.team(len(self.jobs), need)

    def carry_out(self) -> dict[str, tuple[float, float]]:
        """Each attack's mean error and deviation, over the networks that are fit."""
        trainings, settings = self.trainings, self.trainings.resolved.settings
        origin = trainings.resolved.origin(trainings.fingerprint())
        with self.folder.claimed(origin, trainings.context.site.describe()):
            terminal.note(trainings.describe())
            if missing := self.missing:
                self._train(missing)
            by_name = {line["name"]: line for line in self.journal.values}
            networks = [by_name[name] for name in self.jobs]
            fit = [network["accuracy"] for network in networks if network["status"] == "ok"]
            if len(fit) < 2:
                reason = next(n["status"] for n in networks if n["status"] != "ok")
                raise RunError(
                    f"under two reference networks are fit ({reason}); try more --epochs"
                )
            errors = {name: [1 - row[name] for row in fit] for name in (*settings.attacks, "worst")}
            statistics = {name: (fmean(each), stdev(each)) for name, each in errors.items()}
            write_bytes(self.folder.path / STATISTICS_FILE, self._config(statistics))
            self.folder.mark(finished=True)
        print_references(networks, statistics)
        return statistics

    def _config(self, statistics: dict[str, tuple[float, float]]) -> bytes:
        """With the settings that they hold for, so that a search trains its candidates alike."""
        resolved = self.trainings.resolved
        names = CalibrateSettings.model_fields.keys() - {*CHANGEABLE, "references", "seed"}
        values = resolved.settings.model_dump(mode="json", include=names)
        return config_file(resolved.presets, "search", values | {"error_statistics": statistics})

    def _train(self, missing: dict[str, Job]) -> None:
        attacks, journal = self.trainings.resolved.settings.attacks, self.journal
        pool, total = self.trainings.pool(self.team, self.folder.path), len(self.jobs)
        failures = []
        with terminal.watching(pool, "Calibrating", total, total - len(missing)) as progress:
            for name, job in missing.items():
                pool.submit(name, TrainCandidate(0, job, attacks, worst=True))
            while pool.unfinished:
                name, result = pool.next_result()
                line = {"name": name, "method": missing[name].recipe.method}
                if isinstance(result, Failure):
                    failures.append(f"{name} failed: {result.reason}")
                    progress.finish(1, failures[-1])
                    continue
                kept = ("status", "accuracy", "parameters", "seconds")
                journal.append(line | {key: asdict(result)[key] for key in kept})
                scores = terminal.accuracies(result.accuracy) if result.fit else result.status
                progress.finish(1, f"{name}  {scores}")
        if failures:  # statistics without them would quietly differ from those asked for
            raise RunError(f"{'; '.join(failures)}. Run it again, or name the other --references")
