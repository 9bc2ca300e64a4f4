"""A tuning: trials on workers, then the leaders again under new seeds."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

from fpbetter import Epoch
from fpbetter.training import DIVERGED
from moras.choosing.facts import Facts
from moras.choosing.setup import Setup, locate, set_up
from moras.errors import InputError, RunError
from moras.nas.names import default_name
from moras.output import terminal
from moras.results import TuningResult
from moras.retraining.costs import epochs_cost, retraining_costs
from moras.retraining.finishing import finish
from moras.retraining.stage import Retraining, add_epoch, describe_epoch
from moras.settings.declarations import RetrainSettings, TuneSettings
from moras.settings.scopes import Scope, names_in
from moras.settings.sources import Request, Values, config_file
from moras.storage.files import write_bytes, write_json
from moras.training.context import Context
from moras.training.costs import Estimate
from moras.training.driver import Assignment, drive
from moras.training.spec import TrainSpec
from moras.training.task import Train, Trained
from moras.tuning.study import (
    STUDY_FILE,
    Params,
    Study,
    Trial,
    TrialJournal,
    epochs_in_which_mu_acts,
    is_hopeless,
)
from moras.tuning.verdict import Leader, Verdict, print_verdict, trial_rows, verdict_on
from moras.workers.hardware import Allocation
from moras.workers.pool import Failure
from moras.workers.progress import watching

BEST_FILE, RANKING_ATTACKS = "best.toml", ("margin", "autoattack")


@dataclass(frozen=True)
class Tuning(Setup[TuneSettings]):
    spec: TrainSpec  # all trials share its seed, so that they differ in the tuned values alone
    name: str
    allocation: Allocation

    @classmethod
    def plan(
        cls, request: Request, name: str | None, context: Context, out: Path | None
    ) -> "Tuning":
        folder = locate("tuning", request, context, out)
        setup = set_up(folder, request, Facts(context))
        setup = setup.with_budget(len(TrialJournal(folder.path).asked))
        spec, val = setup.network(), len(setup.split.val)
        _check_that_mu_acts(spec)
        if (request.own.get("autoattack_images") or 0) > val:
            raise InputError(f"--autoattack-images is over the {val:,} validation images")
        allocation = context.hardware.allocate(setup.settings.budget, spec.bytes_needed)
        folder.check(setup.origin())
        name = name or default_name(spec.blueprint.architecture)
        return cls(**vars(setup), spec=spec, name=name, allocation=allocation)

    def study(self) -> Study:
        return Study(self.folder.path, self.spec.recipe, self.settings.tune)

    def costs(self) -> list[Estimate]:
        """As if no trial were pruned."""
        settings, study = self.settings, self.study()
        like_a_trial, left = self.repeats_of(study.default), settings.budget - len(study.results)
        trials = [(like_a_trial[0], settings.epochs)] * left
        costs = [epochs_cost("tune", self.decision, trials, self.allocation)]
        if not settings.leaders:
            return costs
        repeats = like_a_trial * min(settings.leaders + 1, settings.budget)
        if not left:
            repeats = [
                new for trial in self.leaders(study) for new in self.repeats_of(trial.params)
            ]
        return costs + [replace(cost, decision=self.decision) for cost in retraining_costs(repeats)]

    def run(self) -> TuningResult:
        """Call it while the folder is `claimed`."""
        study, budget, path = self.study(), self.settings.budget, self.folder.path
        if study.forget(lambda trial: trial.state == "failed"):  # memory may be back
            (path / STUDY_FILE).unlink(missing_ok=True)
        terminal.note(self.describe())
        done = f"{len(study.results)} of {budget} trials are done"
        terminal.note(f"Tuning in {path} with {self.allocation}: {done}")
        if len(study.results) < budget:
            self.folder.mark(finished=False)
            self._run_trials(study)
        study.export()
        terminal.say("Trials, on validation images; trial 0 has the default values")
        terminal.print_rows(trial_rows(study.in_order()))
        if not (ranked := self.ranked(study)):
            raise RunError("no trial gave a fit model; try more --epochs or a lower rate")
        verdict = self._repeat(self.leaders(study)) if self.settings.leaders else None
        best = verdict.leaders[0].params if verdict else ranked[0].params
        write_json(path / "tuning.json", {"best": best, **(asdict(verdict) if verdict else {})})
        # The whole recipe, since the best values hold for this schedule and size.
        config = config_file(self.decision.presets, "retrain", self._training_settings() | best)
        write_bytes(path / BEST_FILE, config)
        self.folder.mark(finished=True)
        print_verdict(verdict, best)
        gain, within_noise = (verdict.gain, verdict.within_noise) if verdict else (None, None)
        return TuningResult(path, best, path / BEST_FILE, gain, within_noise)

    @staticmethod
    def ranked(study: Study) -> list[Trial]:
        complete = [t for t in study.results.values() if t.state == "complete" and t.value > 0]
        return sorted(complete, key=lambda trial: (-trial.value, trial.index))

    def leaders(self, study: Study) -> list[Trial]:
        """The default, and the best of the others."""
        others = [trial for trial in self.ranked(study) if trial.index]
        return [study.results[0], *others[: self.settings.leaders]]

    def _checkpoint_path(self, index: int) -> Path:
        return self.folder.path / "checkpoints" / f"{index}.safetensors"

    def _assignments(self, study: Study) -> Iterator[Assignment | None]:
        settings = self.settings
        for index in (index for index in range(settings.budget) if index not in study.results):
            while (earlier := study.first(index - (settings.lag or 1) + 1)) is None:
                yield None
            if index == len(study.asked):
                study.ask_next(earlier)
            recipe = replace(self.spec.recipe, validations=0, **study.asked[index])
            spec = replace(self.spec, recipe=recipe)
            task = Train(spec, stop_when=partial(_is_pruned, settings.epochs, earlier))
            yield Assignment(index, task, self._checkpoint_path(index))

    def _run_trials(self, study: Study) -> None:
        epochs, done = self.settings.epochs, Counter[int]()

        def on_epoch(index: int, epoch: Epoch) -> None:
            progress.finish(
                epoch.number - done[index], describe_epoch(f"trial {index}", epoch, epochs)
            )
            done[index] = epoch.number
            add_epoch(self.context.curves, self.folder.path, epoch, f"trial {index}")

        pool = self.context.hardware.pool(self.allocation, self.arrays())
        total = self.settings.budget * epochs
        with watching(pool, "Tuning", total, len(study.results) * epochs) as progress:
            for index, result in drive(pool, self._assignments(study), on_epoch):
                study.tell(_trial(index, study.asked[index], result, epochs))
                self._checkpoint_path(index).unlink(missing_ok=True)
                progress.done += epochs - done[index]
                if isinstance(result, Failure):
                    terminal.note(f"trial {index} failed: {result.reason}")

    def _training_settings(self) -> Values:
        names = RetrainSettings.model_fields.keys() - {"autoattack_images"}
        names -= names_in(RetrainSettings, Scope.RESUMABLE)
        return self.settings.model_dump(mode="json", include=names)

    def repeats_of(self, params: Params) -> list[Retraining]:
        settings, val = self.settings, len(self.split.val)
        given = self._training_settings() | params
        given |= {"split": "val", "attacks": RANKING_ATTACKS, "checkpoint": "best", "checks": False}
        given |= {
            "audit_images": None,
            "test_images": val,
            "autoattack_images": min(settings.autoattack_images or val, val),
        }
        seeds = range(settings.seed + 1, settings.seed + 1 + settings.repeats)
        requests = (Request(tuple(self.decision.presets), given | {"seed": seed}) for seed in seeds)
        context = self.context.within(self.folder.path / "models")
        return [Retraining.plan(request, self.name, context) for request in requests]

    def _repeat(self, trials: list[Trial]) -> Verdict:
        outcomes = finish([new for trial in trials for new in self.repeats_of(trial.params)])
        leaders, each = [], self.settings.repeats
        for place, trial in enumerate(trials):
            own = outcomes[place * each : (place + 1) * each]
            scores: list[Values] = [{} if o.problem else o.result.accuracy for o in own]
            worst = [0.0 if outcome.problem else outcome.result.worst_case for outcome in own]
            robust = [score.get("autoattack", 0.0) for score in scores]
            clean = fmean(score.get("clean", 0.0) for score in scores)
            seconds = fmean(outcome.training_seconds for outcome in own)
            leaders.append(
                Leader(trial.index, trial.params, robust, clean, round(seconds, 3), worst)
            )
        for outcome in outcomes:
            if outcome.problem:
                terminal.note(f"{outcome.retraining.folder.path} counts as 0%: {outcome.problem}")
        return verdict_on(leaders, len(self.split.val))


def _scores(history: Sequence[Epoch]) -> list[float]:
    return [0.0 if epoch.unfit else epoch.validation["pgd-10"] for epoch in history]


def _is_pruned(epochs: int, earlier: Sequence[Trial], history: Sequence[Epoch]) -> bool:
    return is_hopeless(_scores(history), epochs, earlier)


def _trial(index: int, params: Params, result: Trained | Failure, epochs: int) -> Trial:
    if isinstance(result, Failure):
        return Trial(index, params, "failed", 0.0, [], 0.0)
    scores, seconds = _scores(result.history), sum(epoch.seconds for epoch in result.history)
    state = "pruned" if len(scores) < epochs and result.status != DIVERGED else "complete"
    return Trial(index, params, state, max(scores), scores, round(seconds, 3))


def _check_that_mu_acts(spec: TrainSpec) -> None:
    recipe = spec.recipe
    if not recipe.samples_subnetworks:
        raise InputError(
            f"mu belongs to fp-better and fp-better+, and this would train {recipe.method}"
        )
    if epochs_in_which_mu_acts(recipe) <= 0:
        raise InputError(
            f"mu first acts in the third epoch, but blocks are only skipped for "
            f"{recipe.epochs * recipe.sampled_share:g}; raise --epochs or --sampled-share"
        )
