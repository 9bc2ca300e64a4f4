"""A tuning: trials on workers, then the leaders again under new seeds."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean

from fpbetter import Epoch
from moras import terminal
from moras.config import Request, Values, config_file
from moras.errors import InputError, RunError
from moras.jobs import Job, rough_bytes
from moras.reporting import reporting
from moras.results import TuningResult
from moras.settings import CHANGEABLE, RetrainSettings, TuneSettings
from moras.stages.finishing import finish
from moras.stages.planning import Context, Resolved, check_network, describe_training, resolve
from moras.stages.retraining import Retraining, describe_epoch
from moras.storage.checkpoint import read_checkpoint
from moras.storage.files import write_bytes, write_json
from moras.storage.folder import RUNS, RunFolder, default_name
from moras.tables import print_trials, print_verdict
from moras.tasks import TrainEpoch
from moras.tuning.study import Params, Study, Trial, epochs_in_which_mu_acts, is_hopeless
from moras.tuning.verdict import Leader, Verdict, verdict_on
from moras.workers.pool import Failure, Pool
from moras.workers.site import Team
from search_spaces import Architecture

BEST_FILE = "best.toml"


@dataclass(frozen=True)
class Tuning:
    context: Context
    resolved: Resolved[TuneSettings]
    folder: RunFolder
    job: Job  # all trials share its seed, so that they differ in the tuned values alone
    name: str
    team: Team

    @classmethod
    def plan(
        cls,
        architecture: Architecture,
        name: str,
        request: Request,
        out: Path | None,
        context: Context,
    ) -> "Tuning":
        chosen = {"arch": str(architecture), "space": architecture.space}
        request = replace(request, given=request.given | chosen)
        dataset = context.dataset
        folder = RunFolder(out or RUNS / default_name("tuning", dataset.name, request), "tuning")
        resolved = resolve(TuneSettings, "tune", request, folder, context, architecture)
        settings, split = resolved.settings, resolved.split
        job = Job.of(architecture, settings, split.train, len(dataset.classes))
        _check_that_mu_acts(job)
        check_network(job, split.train.image_shape)
        if (request.given.get("autoattack_images") or 0) > len(split.val):
            raise InputError(
                f"--autoattack-images is over the {len(split.val):,} validation images"
            )
        budget = max(settings.budget, len(Study(folder.path, job.recipe, settings.tune).asked))
        need = rough_bytes(job.blueprint, split.train.image_shape, settings.batch_size)
        team = context.site.team(budget, need)
        kept = {"lag": settings.lag or team.workers}
        settings = settings.model_copy(update=kept | {"budget": budget})
        resolved = replace(resolved, settings=settings, base=resolved.base | kept)
        folder.check(resolved.origin(split.fingerprint()))
        return cls(context, resolved, folder, job, name, team)

    @property
    def settings(self) -> TuneSettings:
        return self.resolved.settings

    def study(self) -> Study:
        return Study(self.folder.path, self.job.recipe, self.settings.tune)

    def carry_out(self) -> TuningResult:
        origin = self.resolved.origin(self.resolved.split.fingerprint())
        with self.folder.claimed(origin, self.context.site.describe()), reporting(self.folder.path):
            study, budget = self.study(), self.settings.budget
            terminal.note(describe_training(self.resolved, self.context))
            terminal.note(
                f"Tuning in {self.folder.path} with {self.team}: "
                f"{len(study.trials)} of {budget} trials are done"
            )
            if len(study.trials) < budget:
                self.folder.mark(finished=False)
                self._run_trials(study)
            study.export()
            print_trials([study.trials[index] for index in sorted(study.trials)])
            ranked = self.ranked(study)
            if not ranked:
                raise RunError("no trial gave a fit model; try more --epochs or a lower rate")
            verdict = self._repeat(self.leaders(study)) if self.settings.leaders else None
            best = verdict.leaders[0].params if verdict else ranked[0].params
            result = {"best": best, **(asdict(verdict) if verdict else {})}
            write_json(self.folder.path / "tuning.json", result)
            # The whole recipe, since the best values hold for this schedule and size.
            config = config_file(self.resolved.presets, "retrain", self._training_settings() | best)
            write_bytes(self.folder.path / BEST_FILE, config)
            self.folder.mark(finished=True)
            print_verdict(verdict, best)
        gain, within_noise = (verdict.gain, verdict.within_noise) if verdict else (None, None)
        return TuningResult(
            self.folder.path, best, self.folder.path / BEST_FILE, gain, within_noise
        )

    @staticmethod
    def ranked(study: Study) -> list[Trial]:
        complete = [t for t in study.trials.values() if t.state == "complete" and t.value > 0]
        return sorted(complete, key=lambda trial: (-trial.value, trial.index))

    def leaders(self, study: Study) -> list[Trial]:
        """The default, and the best of the others."""
        others = [trial for trial in self.ranked(study) if trial.index]
        return [study.trials[0], *others[: self.settings.leaders]]

    def _checkpoint_path(self, index: int) -> Path:
        return self.folder.path / "checkpoints" / f"{index}.safetensors"

    def _run_trials(self, study: Study) -> None:
        budget, epochs, lag = self.settings.budget, self.settings.epochs, self.settings.lag or 1
        pool = self.context.site.pool(self.team, self.resolved.split.arrays())
        with terminal.watching(
            pool, "Tuning", budget * epochs, len(study.trials) * epochs
        ) as progress:
            for index in range(len(study.asked)):
                if index not in study.trials:
                    progress.done += self._advance(study, index, pool)
            while len(study.trials) < budget:
                while pool.has_room and (index := len(study.asked)) < budget:
                    if (earlier := study.first(index - lag + 1)) is None:
                        break
                    study.ask(earlier)
                    self._advance(study, index, pool)
                index, result = pool.next_result()
                if isinstance(result, Failure):
                    study.tell(Trial(index, study.asked[index], "failed", 0.0, [], 0.0))
                    self._checkpoint_path(index).unlink(missing_ok=True)
                    progress.finish(epochs, f"trial {index} failed: {result.reason}")
                    continue
                checkpoint, epoch = result
                write_bytes(self._checkpoint_path(index), checkpoint)
                work = self._advance(study, index, pool) - epoch.number + 1
                progress.finish(work, describe_epoch(f"trial {index}", epoch, epochs))

    def _advance(self, study: Study, index: int, pool: Pool) -> int:
        """Starts the trial's next epoch, or ends it. Returns how many epochs are behind it."""
        path, params, epochs = (
            self._checkpoint_path(index),
            study.asked[index],
            self.settings.epochs,
        )
        checkpoint, values = read_checkpoint(path) if path.exists() else (None, {"history": []})
        history = [Epoch(**epoch) for epoch in values["history"]]
        scores = [0.0 if epoch.unfit else epoch.validation["pgd-10"] for epoch in history]
        earlier = study.first(index - (self.settings.lag or 1) + 1) or []
        pruned = is_hopeless(scores, epochs, earlier)
        if not pruned and len(history) < epochs and all(math.isfinite(e.loss) for e in history):
            recipe = replace(self.job.recipe, **params)  # type: ignore[arg-type]
            pool.submit(index, TrainEpoch(replace(self.job, recipe=recipe), checkpoint))
            return len(history)
        state, seconds = "pruned" if pruned else "complete", sum(e.seconds for e in history)
        study.tell(Trial(index, params, state, max(scores), scores, round(seconds, 3)))
        path.unlink()
        return epochs

    def _training_settings(self) -> Values:
        names = RetrainSettings.model_fields.keys() - {*CHANGEABLE, "autoattack_images"}
        return self.settings.model_dump(mode="json", include=names)

    def repeats_of(self, params: Params) -> list[Retraining]:
        settings, val = self.settings, len(self.resolved.split.val)
        images = min(settings.autoattack_images or val, val)
        scoring = {
            "split": "val",
            "attacks": ("autoattack",),
            "checkpoint": "best",
            "checks": False,
        }
        given = self._training_settings() | params | scoring
        given |= {"test_images": val, "autoattack_images": images}
        return [
            Retraining.plan(
                self.job.blueprint.architecture,
                self.name,
                Request(self.resolved.presets, given | {"seed": settings.seed + offset}),
                self.context,
                within=self.folder.path,
            )
            for offset in range(1, settings.repeats + 1)
        ]

    def _repeat(self, trials: list[Trial]) -> Verdict:
        outcomes = finish([new for trial in trials for new in self.repeats_of(trial.params)])
        leaders, each = [], self.settings.repeats
        for place, trial in enumerate(trials):
            own = outcomes[place * each : (place + 1) * each]
            scores: list[Values] = [{} if o.problem else o.result["accuracy"] for o in own]
            robust = [score.get("autoattack", 0.0) for score in scores]
            clean = fmean(score.get("clean", 0.0) for score in scores)
            seconds = fmean(outcome.training_seconds for outcome in own)
            leaders.append(Leader(trial.index, trial.params, robust, clean, round(seconds, 3)))
        for outcome in outcomes:
            if outcome.problem:
                terminal.note(f"{outcome.retraining.folder.path} counts as 0%: {outcome.problem}")
        return verdict_on(leaders, outcomes[0].retraining.settings.autoattack_images or 1)


def _check_that_mu_acts(job: Job) -> None:
    recipe = job.recipe
    if not recipe.samples_subnetworks:
        raise InputError(
            f"mu belongs to fp-better and fp-better+, and this would train {recipe.method}"
        )
    if epochs_in_which_mu_acts(recipe) <= 0:
        raise InputError(
            f"mu first acts in the third epoch, but blocks are only skipped for "
            f"{recipe.epochs * recipe.sampled_share:g}; raise --epochs or --sampled-share"
        )
