"""run: a search, then its finalists and the baselines, each retrained and evaluated."""

from dataclasses import dataclass, replace
from pathlib import Path

from fpbetter import Recipe
from moras import terminal
from moras.commands.models import model_results, next_step
from moras.commands.plan import Plan
from moras.commands.searches import search_result
from moras.config import Request, Sources, Values
from moras.costs import estimates
from moras.costs.estimates import Estimate
from moras.errors import InputError
from moras.evolution.archive import Archive
from moras.lineup import read_lineup, write_lineup
from moras.names import choose_architecture
from moras.reporting import reporting, write_report
from moras.results import RunResult
from moras.settings import (
    CHANGEABLE,
    RetrainSettings,
    RunSettings,
    SearchSettings,
    Shared,
    Testing,
    Thoroughness,
)
from moras.stages.finishing import finish
from moras.stages.planning import Context, lacks_branches
from moras.stages.retraining import Retraining
from moras.stages.searching import Search
from moras.tables import print_rows
from search_spaces import Architecture, find_architecture

# These reach the retraining too. All others apply to the search alone.
BOTH_STAGES = (
    *Shared.model_fields,
    *Thoroughness.model_fields,
    *("space", "skeleton", "method", "variant", "update", "p_min", "mu", "flip", "crop", "balance"),
    *("spatial", "step_size", "replays", "optimizer", "precision", "kernels"),
    *("averaging", "ramp", "noise", "logit_penalty"),
)
MAY_DIFFER = {"epsilon", "seed", "transfer_epochs", "transfer_source"}


@dataclass(frozen=True)
class Run:
    search: Search
    given: Values  # to every retraining
    stand_in: Retraining
    baselines: list[Retraining]

    @classmethod
    def plan(cls, sources: Sources, out: Path | None) -> "Run":
        request = sources.request(SearchSettings, "search")
        second = sources.request(RetrainSettings, "retrain", BOTH_STAGES).given
        if request.given.get("table"):
            raise InputError("run needs images; with --table, use search and then retrain")
        for name in Shared.model_fields.keys() - MAY_DIFFER:
            if request.given.get(name) != second.get(name):
                raise InputError(
                    f"on run, {name} holds for both stages; set it outside their tables"
                )
        search = Search.plan(request, out, Context.open(request.given))
        # Planning a stand-in shows bad input before the search. Its resolved settings name the
        # models' folders, so those are the same whether flags or settings.json continue the run.
        stand_in = _retraining(search, find_architecture("DARTS"), "a finalist", second)
        left_to_preset = Testing.model_fields.keys() - second.keys()
        unstored = {*CHANGEABLE, *left_to_preset, "arch", "space", "dataset", "data_dir"}
        settled = stand_in.settings.model_dump(mode="json", exclude=unstored)
        names = sources.request(RunSettings, "search", ("baselines",)).given.get("baselines", ())
        earlier = (search.folder.record() or {}).get("settings", {}).get("baselines", ())
        names = list(dict.fromkeys([*earlier, *names]))
        search = replace(search, extra_settings={"retrain": settled, "baselines": names})
        given = second | settled
        return cls(search, given, stand_in, [_baseline(search, name, given) for name in names])

    def finalists(self, archive: Archive) -> list[Retraining]:
        space = self.search.settings.space
        return [
            _retraining(self.search, Architecture(f.genes, space=space), f.name, self.given)
            for f in archive.finalists
        ]

    def costs(self) -> list[Estimate]:
        known = self.search.finished_archive()
        models = self.finalists(known) if known else estimates.stand_ins(self.stand_in, self.search)
        return estimates.of_search(self.search) + estimates.of_retrainings(models + self.baselines)

    def carry_out(self) -> RunResult:
        folder = self.search.folder.path
        with self.search.claimed(), reporting(folder):
            archive = self.search.carry_out()
            roles = {r.folder.path: (r, "baseline") for r in self.baselines}
            finalists = {r.folder.path: (r, "finalist") for r in self.finalists(archive)}
            roles = finalists | roles | finalists  # a baseline may be one of them
            listed = [(r.name, role, path) for path, (r, role) in roles.items()]
            before = read_lineup(folder).recommended
            write_lineup(folder, listed, {})
            outcomes = finish([retraining for retraining, _ in roles.values()])
            usable = {o.retraining.folder.path: o.result for o in outcomes if not o.problem}
            chosen = write_lineup(folder, listed, usable)
            if before and before.folder != chosen and any(folder.glob("*.onnx")):
                terminal.note(f"The files exported to {folder} are of an earlier recommendation")
            for path in usable:
                write_report(path)
            models = model_results(outcomes)
            lineup = read_lineup(folder)
            print_rows(lineup.rows())
            for line in lineup.conclusions():
                terminal.say(line)
        recommended = next(model for model in models if model.folder == chosen)
        return RunResult(folder, search_result(self.search, archive), models, recommended)


def _retraining(search: Search, architecture: Architecture, name: str, given: Values) -> Retraining:
    # The search's stored preset holds here too, so a change of device does not switch it.
    request = Request(search.resolved.presets, given)
    return Retraining.plan(architecture, name, request, search.context, within=search.folder.path)


def _baseline(search: Search, text: str, given: Values) -> Retraining:
    asked = Request((), {"arch": text, "space": search.settings.space})
    architecture, name, _ = choose_architecture(asked, None)
    if lacks_branches(architecture) and Recipe(given["method"]).samples_subnetworks:
        given = given | {"method": "fgsm-rs"}
    return _retraining(search, architecture, name, given)


def plan_run(sources: Sources, out: Path | None) -> Plan[RunResult]:
    run = Run.plan(sources, out)
    context = run.search.context

    def after(result: RunResult) -> list[object]:
        model = result.recommended
        is_own = context.dataset.own
        return next_step(
            result.folder if is_own else model.folder, model.evaluation, context, sources
        )

    return Plan(context, run.costs, run.carry_out, after)
