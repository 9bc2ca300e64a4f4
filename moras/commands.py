"""What each command does, as a sequence of stages."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from moras import terminal
from moras.config import Request, Sources, Values, checked, preset_values
from moras.costs import estimates
from moras.costs.printing import print_costs
from moras.errors import InputError, RunError
from moras.evolution.archive import Archive
from moras.names import choose_architecture
from moras.settings import (
    CHANGEABLE,
    CalibrateSettings,
    EvaluateSettings,
    RetrainSettings,
    SearchSettings,
    Shared,
    TestImages,
    Testing,
)
from moras.stages.calibrating import STATISTICS_FILE, Calibration
from moras.stages.evaluating import Evaluation, check_testing, evaluate_all
from moras.stages.finishing import finish
from moras.stages.planning import Context
from moras.stages.retraining import Retraining
from moras.stages.searching import Search
from moras.storage.evaluations import check_destination
from moras.storage.folder import locked
from moras.storage.model import StoredModel
from moras.tables import print_evaluation
from moras.terminal import suggest
from search_spaces import Architecture, find_architecture

# On `run`, these reach the retraining too. All others apply to the search alone.
BOTH_STAGES = (
    *Shared.model_fields,
    *TestImages.model_fields,
    *("space", "skeleton", "method", "variant", "update", "p_min", "mu", "flip", "crop"),
    *("spatial", "step_size", "replays", "optimizer"),
    *("averaging", "ramp", "noise", "logit_penalty"),
)


def search_command(sources: Sources, out: Path | None, *, dry_run: bool) -> None:
    request = sources.request(SearchSettings, "search")
    search = Search.plan(request, out, Context.open(request.given))
    if dry_run:
        print_costs(search.context, lambda: estimates.of_search(search))
        return
    with search.claimed():
        archive = search.carry_out()
    suggest("retrain", "--arch", archive.recommended.name, "--from", search.folder.path)


def calibrate_command(sources: Sources, out: Path | None, *, dry_run: bool) -> None:
    request = sources.request(CalibrateSettings, "search")
    context = Context.open(request.given)
    calibration = Calibration.plan(request, out, context)
    if dry_run:
        print_costs(context, lambda: [estimates.of_calibration(calibration)])
        return
    calibration.carry_out()
    suggest("search", "--config", calibration.folder.path / STATISTICS_FILE)


def retrain_command(
    sources: Sources, out: Path | None, search_folder: Path | None, *, dry_run: bool
) -> None:
    request = sources.request(RetrainSettings, "retrain")
    architecture, name, request = choose_architecture(request, search_folder)
    context = Context.open(request.given)
    retraining = Retraining.plan(architecture, name, request, context, out=out)
    if dry_run:
        print_costs(context, lambda: estimates.of_retrainings([retraining]))
        return
    results = _retrain_and_evaluate([retraining])
    _suggest_next_evaluation(retraining.folder.path, results[name], context, sources)


def evaluate_command(folder: Path, sources: Sources, out: Path | None, *, dry_run: bool) -> None:
    request = sources.request(EvaluateSettings, "retrain")
    named = preset_values(request.presets, EvaluateSettings, "retrain") | request.given
    model = StoredModel.open(folder, named.get("checkpoint", "best"))
    trained = model.card.settings
    request = request.over(
        {
            name: trained.get(name)
            for name in ("dataset", "data_dir", "image_size", "epsilon", "seed")
        }
    )
    out = out or folder
    check_destination(out, folder)
    context = Context.open(request.given)
    presets = context.presets(request)
    values = preset_values(presets, EvaluateSettings, "retrain") | request.given
    evaluation = Evaluation.plan(model, checked(EvaluateSettings, values), out, context)
    check_testing(evaluation.settings, request.given, evaluation.scored, model.card.classes)
    if dry_run:
        print_costs(context, lambda: [estimates.of_evaluation(evaluation, evaluation.settings)])
        return
    with locked(out):
        terminal.note(f"Preset {', '.join(presets)} on {context.site.device}")
        (result,) = evaluate_all([evaluation])
    if isinstance(result, str):
        raise RunError(result)
    print_evaluation(result, out)
    _suggest_next_evaluation(folder, result, context, sources, out)


def run_command(sources: Sources, out: Path | None, *, dry_run: bool) -> None:
    request = sources.request(SearchSettings, "search")
    second = sources.request(RetrainSettings, "retrain", BOTH_STAGES)
    if request.given.get("table"):
        raise InputError("run needs images; with --table, use search and then retrain")
    context = Context.open(request.given)
    for name in Shared.model_fields.keys() - {
        "epsilon",
        "seed",
        "transfer_epochs",
        "transfer_source",
    }:
        if request.given.get(name) != second.given.get(name):
            raise InputError(f"on run, {name} holds for both stages; set it outside their tables")
    search = Search.plan(request, out, context)

    def plan(architecture: Architecture, name: str, given: Values) -> Retraining:
        # The search's stored preset holds here too, so a change of device does not switch it.
        request = Request(search.resolved.presets, given)
        return Retraining.plan(architecture, name, request, context, within=search.folder.path)

    # Planning a stand-in shows bad input before the search. Its resolved settings name the models'
    # folders, so those are the same whether flags or the stored settings.json continue the run.
    stand_in = plan(find_architecture("DARTS"), "a finalist", second.given)
    left_to_preset = Testing.model_fields.keys() - second.given.keys()
    unstored = {*CHANGEABLE, *left_to_preset, "arch", "space", "dataset", "data_dir"}
    settled = stand_in.settings.model_dump(mode="json", exclude=unstored)
    search = replace(search, extra_settings={"retrain": settled})

    def finalists(archive: Archive) -> list[Retraining]:
        space, given = search.settings.space, second.given | settled
        return [plan(Architecture(f.genes, space=space), f.name, given) for f in archive.finalists]

    if dry_run:
        known = search.finished_archive()
        models = finalists(known) if known else estimates.stand_ins(stand_in, search)
        print_costs(context, lambda: estimates.of_search(search) + estimates.of_retrainings(models))
        return
    with search.claimed():
        archive = search.carry_out()
        retrainings = finalists(archive)
        results = _retrain_and_evaluate(retrainings)
    name = archive.recommended.name
    folder = next(r.folder.path for r in retrainings if r.name == name)
    terminal.say(f"Recommended, on the search's validation images: {name} in {folder}")
    _suggest_next_evaluation(folder, results[name], context, sources)


def _retrain_and_evaluate(retrainings: Sequence[Retraining]) -> dict[str, dict[str, Any]]:
    """Each model's evaluation by name."""
    outcomes = finish(retrainings)
    for outcome in outcomes:
        if not outcome.problem:
            print_evaluation(outcome.result, outcome.retraining.folder.path)
    if problems := [f"{o.retraining.name} failed: {o.problem}" for o in outcomes if o.problem]:
        raise RunError("; ".join(problems))
    return {outcome.retraining.name: outcome.result for outcome in outcomes}


def _suggest_next_evaluation(
    model: Path, result: dict[str, Any], context: Context, sources: Sources, out: Path | None = None
) -> None:
    """A few times more images under AutoAttack or, once it has seen all, a smaller epsilon."""
    given = sources.request(EvaluateSettings, "retrain", ("data_dir", "device", "ray")).given
    flags = {name: given.get(name) for name in ("data_dir", "device", "ray")}
    flags["out"] = None if out == model else out
    flags["checkpoint"] = None if result["checkpoint"] == "best" else result["checkpoint"]
    attacked, everything = result["attack_images"].get("autoattack", 0), len(context.dataset.test)
    flags["epsilon"] = terminal.in_255ths(result["epsilon"] / (2 if attacked == everything else 1))
    if 0 < attacked < everything:
        flags["test_images"] = min(4 * attacked, everything)
    pairs = ((f"--{name.replace('_', '-')}", value) for name, value in flags.items() if value)
    suggest("evaluate", model, *(word for pair in pairs for word in pair))
