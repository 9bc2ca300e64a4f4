"""Reference networks trained like candidates, for the means and deviations in f2."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev

from moras.choosing.facts import Facts
from moras.choosing.recipes import starting_values
from moras.choosing.setup import locate, set_up
from moras.errors import InputError, RunError, as_input_error
from moras.nas.scorers import Trainings
from moras.output import terminal
from moras.settings.declarations import CalibrateSettings, SearchSettings
from moras.settings.scopes import Scope, names_in
from moras.settings.sources import Request, config_file
from moras.storage.files import write_bytes
from moras.storage.journal import Journal
from moras.training.context import Context
from moras.training.driver import Assignment, drive
from moras.training.spec import TrainSpec, method_for, recipe_of
from moras.training.task import Train
from moras.workers.hardware import Allocation
from moras.workers.pool import Failure
from moras.workers.progress import watching
from search_spaces import find_architecture
from search_spaces.references import CALIBRATION_NETWORKS

STATISTICS_FILE = "statistics.toml"


@dataclass(frozen=True)
class Reference:
    name: str
    method: str
    status: str
    accuracy: dict[str, float]
    parameters: int | None
    seconds: float


class CalibrationJournal(Journal[Reference]):
    FILE, RESULT, KEY = "networks.jsonl", Reference, "name"


class Calibration(Trainings):
    @classmethod
    def plan(cls, request: Request, out: Path | None, context: Context) -> "Calibration":
        folder = locate("calibration", request, context, out)
        calibration = cls(**vars(set_up(folder, request, Facts(context))))
        folder.check(calibration.origin())
        if len(calibration.specs) < 2:
            raise InputError("a deviation needs at least two --references")
        return calibration

    @cached_property
    def specs(self) -> dict[str, TrainSpec]:
        names, method, specs = self.settings.references, self.settings.method, {}
        for name in CALIBRATION_NETWORKS if names in ((), ("all",)) else names:
            with as_input_error():
                network = find_architecture(name, self.settings.space)
            spec = self.spec.for_architecture(network)
            if method_for(network, method) != method:
                own, plain = (
                    starting_values(self.decision.presets, SearchSettings, "search", each)
                    for each in (method, "fgsm-rs")
                )
                changes = {n: v for n, v in plain.items() if v != own[n]} | {"method": "fgsm-rs"}
                recipe = recipe_of(self.settings.model_copy(update=changes))
                spec = replace(spec, recipe=replace(recipe, seed=spec.recipe.seed))
            specs[str(network)] = spec
        return specs

    @property
    def missing(self) -> dict[str, TrainSpec]:
        done = CalibrationJournal(self.folder.path).results
        return {name: spec for name, spec in self.specs.items() if name not in done}

    @property
    def allocation(self) -> Allocation:
        need = max(spec.bytes_needed for spec in self.specs.values())
        return self.context.hardware.allocate(len(self.specs), need)

    def run(self) -> dict[str, tuple[float, float]]:
        """Each attack's mean error and deviation, over the networks that are fit."""
        with self.claimed():
            terminal.note(self.describe())
            if missing := self.missing:
                self._train(missing)
            by_name = CalibrationJournal(self.folder.path).results
            networks = [by_name[name] for name in self.specs]
            fit = [network.accuracy for network in networks if network.status == "ok"]
            if len(fit) < 2:
                reason = next(n.status for n in networks if n.status != "ok")
                raise RunError(
                    f"under two reference networks are fit ({reason}); try more --epochs"
                )
            errors = {n: [1 - row[n] for row in fit] for n in (*self.settings.attacks, "worst")}
            statistics = {name: (fmean(each), stdev(each)) for name, each in errors.items()}
            write_bytes(self.folder.path / STATISTICS_FILE, self._config(statistics))
            self.folder.mark(finished=True)
        print_references(networks, statistics)
        return statistics

    def _config(self, statistics: dict[str, tuple[float, float]]) -> bytes:
        """With the settings that they hold for, so that a search trains its candidates alike."""
        names = CalibrateSettings.model_fields.keys() - {"references", "seed"}
        names -= names_in(CalibrateSettings, Scope.RESUMABLE)
        values = self.settings.model_dump(mode="json", include=names)
        return config_file(
            self.decision.presets, "search", values | {"error_statistics": statistics}
        )

    def _train(self, missing: dict[str, TrainSpec]) -> None:
        attacks, total = self.settings.attacks, len(self.specs)
        pool = self.pool(self.allocation)
        work = (Assignment(n, Train(s, attacks=attacks, worst=True)) for n, s in missing.items())
        journal, failures = CalibrationJournal(self.folder.path), []
        with watching(pool, "Calibrating", total, total - len(missing)) as progress:
            for name, result in drive(pool, work):
                if isinstance(result, Failure):
                    failures.append(f"{name} failed: {result.reason}")
                    progress.finish(1, failures[-1])
                    continue
                journal.tell(Reference(name, missing[name].recipe.method, *result[:4]))
                self.context.curves.add(
                    self.folder.path, "references", len(journal.results), result.accuracy
                )
                progress.finish(1, f"{name}  {result.describe()}")
        if failures:  # statistics without them would quietly differ from those asked for
            raise RunError(f"{'; '.join(failures)}. Run it again, or name the other --references")


def print_references(networks: list[Reference], statistics: dict[str, tuple[float, float]]) -> None:
    terminal.say("Reference networks, on validation images")
    names = ["clean", *statistics]
    rows = [
        [n.name, n.method, *(terminal.percent(n.accuracy[name]) for name in names)]
        if n.status == "ok"
        else [n.name, n.method, f"left out: {n.status}"]
        for n in networks
    ]
    for place, label in enumerate(("mean error", "deviation")):
        rows.append([label, "", "", *(terminal.percent(s[place]) for s in statistics.values())])
    terminal.table(["network", "method", *names], rows)
