"""What each command does, as a sequence of stages."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from moras import dry_run as dry
from moras import terminal
from moras.config import Request, Sources, Values, checked, preset_values
from moras.errors import InputError, RunError, as_input_error
from moras.evolution.archive import Archive
from moras.names import find_finalist, is_finalist_name
from moras.settings import (
    CHANGEABLE,
    EvaluateSettings,
    RetrainSettings,
    SearchSettings,
    Shared,
    TestImages,
    Testing,
)
from moras.stages.evaluating import Evaluation, check_test_images, evaluate_all
from moras.stages.planning import Context
from moras.stages.retraining import Retraining, retrain_all
from moras.stages.searching import Search
from moras.storage.evaluations import check_destination
from moras.storage.files import short_hash
from moras.storage.folder import locked
from moras.storage.model import StoredModel
from moras.tables import print_evaluation
from search_spaces import Architecture, find_architecture
from search_spaces.blueprint import DEFAULT_SPACE

# On `run`, these reach the retraining too. All others apply to the search alone.
BOTH_STAGES = (
    *Shared.model_fields,
    *TestImages.model_fields,
    *("space", "skeleton", "method", "variant", "update", "p_min", "mu", "flip", "crop"),
)


def search_command(sources: Sources, out: Path | None, *, dry_run: bool) -> None:
    request = sources.request(SearchSettings, "search")
    search = Search.plan(request, out, Context.open(request.given))
    if dry_run:
        dry.report(search.context, lambda: [dry.of_search(search)])
        return
    with search.claimed():
        archive = search.carry_out()
    _suggest("retrain", "--arch", _recommended(archive), "--from", search.folder.path)


def retrain_command(
    sources: Sources, out: Path | None, search_folder: Path | None, *, dry_run: bool
) -> None:
    request = sources.request(RetrainSettings, "retrain")
    architecture, name, request = _choose_architecture(request, search_folder)
    context = Context.open(request.given)
    retraining = Retraining.plan(architecture, name, request, context, out=out)
    if dry_run:
        dry.report(context, lambda: dry.of_retraining(retraining))
        return
    results = _retrain_and_evaluate([retraining])
    _suggest_next_evaluation(retraining.folder.path, results[name], context, sources)


def evaluate_command(folder: Path, sources: Sources, out: Path | None, *, dry_run: bool) -> None:
    request = sources.request(EvaluateSettings, "retrain")
    model = StoredModel.open(folder, request.given.get("checkpoint", "best"))
    trained = model.card.settings
    request = request.over(
        {name: trained[name] for name in ("dataset", "data_dir", "epsilon", "seed")}
    )
    out = out or folder
    check_destination(out, folder)
    context = Context.open(request.given)
    presets = context.presets(request)
    values = preset_values(presets, EvaluateSettings, "retrain") | request.given
    evaluation = Evaluation.plan(model, checked(EvaluateSettings, values), out, context)
    check_test_images(request.given, context.dataset)
    if dry_run:
        dry.report(context, lambda: [dry.of_evaluation(evaluation)])
        return
    with locked(out):
        terminal.note(f"Preset {', '.join(presets)} on {context.site.device}")
        (result,) = evaluate_all([evaluation])
    print_evaluation(result, out)
    _suggest_next_evaluation(folder, result, context, sources, out)


def run_command(sources: Sources, out: Path | None, *, dry_run: bool) -> None:
    request = sources.request(SearchSettings, "search")
    second = sources.request(RetrainSettings, "retrain", BOTH_STAGES)
    if request.given.get("table"):
        raise InputError("run needs images; with --table, use search and then retrain")
    context = Context.open(request.given)
    for name in Shared.model_fields.keys() - {"epsilon", "seed", "transfer_epochs"}:
        if request.given.get(name) != second.given.get(name):
            raise InputError(f"on run, {name} holds for both stages; set it outside their tables")
    search = Search.plan(request, out, context)

    def plan(architecture: Architecture, name: str, given: Values) -> Retraining:
        # The search's stored preset holds here too, so a change of device does not switch it.
        request = Request(search.resolved.presets, given)
        return Retraining.plan(architecture, name, request, context, search=search.folder.path)

    # Planning a stand-in shows bad input before the search. Its resolved settings name the models'
    # folders, so those are the same whether flags or the stored settings.json continue the run.
    stand_in = plan(find_architecture("DARTS"), "a finalist", second.given)
    left_to_preset = Testing.model_fields.keys() - second.given.keys()
    unstored = {*CHANGEABLE, *left_to_preset, "arch", "space", "dataset", "data_dir"}
    settled = stand_in.settings.model_dump(mode="json", exclude=unstored)
    search = replace(search, extra_settings={"retrain": settled})
    if dry_run:
        dry.report(context, lambda: [dry.of_search(search), *dry.of_finalists(stand_in, search)])
        return
    with search.claimed():
        archive = search.carry_out()
        space, given = search.settings.space, second.given | settled
        retrainings = [
            plan(Architecture(f.genes, space=space), f.name, given) for f in archive.finalists
        ]
        results = _retrain_and_evaluate(retrainings)
    name = _recommended(archive)
    folder = next(r.folder.path for r in retrainings if r.name == name)
    terminal.say(f"Recommended, on the search's validation images: {name} in {folder}")
    _suggest_next_evaluation(folder, results[name], context, sources)


def _choose_architecture(
    request: Request, search_folder: Path | None
) -> tuple[Architecture, str, Request]:
    text = request.given.get("arch")
    if not text:
        raise InputError("give --arch: a finalist's name, a published cell, ResNet-18 or genes")
    if not is_finalist_name(text):
        if search_folder:
            raise InputError(f"--from looks up a finalist's name, and {text!r} is not one")
        with as_input_error():
            architecture = find_architecture(text, request.given.get("space", DEFAULT_SPACE))
        return architecture, architecture.name or f"genes-{short_hash(architecture.genes)}", request
    found = find_finalist(text, search_folder)
    finalist = found.finalist
    terminal.note(f"{finalist.name} is taken from {found.where}")
    if not found.finished:
        terminal.note("That search is unfinished, so its names may still move")
    if not finalist.on_front:
        terminal.note(f"It is off that search's front; {found.recommended.name} is recommended")
    inherited = found.inherited(request.given.get("dataset"))
    return found.architecture, finalist.name, request.over(inherited)


def _retrain_and_evaluate(retrainings: Sequence[Retraining]) -> dict[str, dict[str, Any]]:
    """Each model's evaluation by name. One that fails to train does not stop the others."""
    with ExitStack() as claims:
        for retraining in retrainings:
            claims.enter_context(retraining.claimed())
        failures = retrain_all(retrainings)
        problems = "; ".join(f"{name} failed: {reason}" for name, reason in failures.items())
        trained = [retraining for retraining in retrainings if retraining.name not in failures]
        if not trained:
            raise RunError(problems)
        results = evaluate_all([retraining.evaluation() for retraining in trained])
    for retraining, result in zip(trained, results, strict=True):
        print_evaluation(result, retraining.folder.path)
    if problems:
        raise RunError(problems)
    return {retraining.name: result for retraining, result in zip(trained, results, strict=True)}


def _recommended(archive: Archive) -> str:
    return next(finalist.name for finalist in archive.finalists if finalist.recommended)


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
    _suggest("evaluate", model, *(word for pair in pairs for word in pair))


def _suggest(*words: object) -> None:
    terminal.say(f"Next: {terminal.command(*words)}")
