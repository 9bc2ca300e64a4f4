"""retrain and evaluate."""

import re
from collections.abc import Sequence
from pathlib import Path

from torch import nn
from torch.export import ExportedProgram

from fpbetter.plugins import MAIN
from moras.choosing.recipes import complete_presets, starting_values
from moras.commands.plan import Plan
from moras.commands.report import reporting
from moras.errors import InputError, RunError
from moras.evaluation.costs import evaluation_cost
from moras.evaluation.foreign import foreign_name, open_foreign
from moras.evaluation.networks import is_foreign
from moras.evaluation.plan import Evaluation
from moras.evaluation.refusals import check_evaluation
from moras.evaluation.stage import evaluate_all
from moras.evaluation.store import check_destination
from moras.evaluation.targets import TargetModel, carried_settings, context_for
from moras.nas.names import named_network
from moras.output import terminal
from moras.results import EvaluationResult, ModelResult
from moras.retraining.costs import retraining_costs
from moras.retraining.finishing import Outcome, finish
from moras.retraining.stage import Retraining
from moras.settings.decision import Decision
from moras.settings.declarations import EvaluateSettings, RetrainSettings
from moras.settings.parsing import dataset_label
from moras.settings.sources import (
    Request,
    Sources,
    check_threat,
    checked,
    preset_values,
    under_norm,
)
from moras.storage.folder import RUNS, locked
from moras.training.checks import check_contrast
from moras.training.context import SHARED_DEFAULTS, Context
from moras.training.model import StoredModel, read_card
from moras.workers.pool import Failure


def plan_retrain(sources: Sources, out: Path | None, search: Path | None) -> Plan[ModelResult]:
    request = sources.request(RetrainSettings, "retrain")
    request, name = named_network(request, search)
    retraining = Retraining.plan(request, name, Context.of(request), out)
    context = retraining.context

    def run() -> ModelResult:
        with reporting(retraining.folder.path):
            return model_results(finish([retraining]))[0]

    return Plan(
        retraining.context,
        lambda: retraining_costs([retraining]),
        run,
        lambda result: next_step(result.folder, result.evaluation, context, sources),
    )


def model_results(outcomes: Sequence[Outcome]) -> list[ModelResult]:
    """Prints each evaluation, and then fails if any model has none."""
    results = []
    for outcome in (outcome for outcome in outcomes if not outcome.problem):
        folder, name = outcome.retraining.folder.path, outcome.retraining.name
        outcome.result.print()
        if str(outcome.retraining.spec.blueprint.architecture).startswith(MAIN):
            _export_for_other_processes(folder)
        card, evaluation = read_card(folder), outcome.result
        about = (card.classes, card.parameters, card.validation, evaluation)
        results.append(ModelResult(folder, name, *about, card.flops, card.latency))
    if problems := [f"{o.retraining.name} failed: {o.problem}" for o in outcomes if o.problem]:
        raise RunError("; ".join(problems))
    return results


def _export_for_other_processes(folder: Path) -> None:
    """They lack the code of a network that was passed as a Python object."""
    from moras.deployment.exporting import export_model

    try:
        if not (folder / "model.onnx").exists():
            export_model(folder, None, "best")
    except RunError as error:
        terminal.note(f"{error}; so only moras.load with arch=your_module can open it later")


def plan_evaluate(
    model: str | Path | nn.Module | ExportedProgram, sources: Sources, out: Path | None
) -> Plan[EvaluationResult]:
    request = sources.request(EvaluateSettings, "retrain")
    model = model.module() if isinstance(model, ExportedProgram) else model
    if isinstance(model, nn.Module | str) and is_foreign(model):
        evaluation, home = _of_foreign(model, request, out), None
    else:
        named = preset_values(request.presets, EvaluateSettings, "retrain") | request.given
        stored = StoredModel.open(Path(str(model)), named.get("checkpoint", "best"))
        evaluation, home = _of_stored(stored, request, out), stored.folder
    context, target, folder = evaluation.context, evaluation.target, evaluation.out
    check_evaluation(
        evaluation.settings,
        request.own,
        target.scored.images,
        target.classes,
    )
    if context.dataset.own:
        check_contrast(target.scored.images, evaluation.settings.threat)
    decision = Decision(_presets(request, context), evaluation.settings.model_dump(mode="json"))

    def run() -> EvaluationResult:
        with locked(folder), reporting(folder):
            terminal.note(f"Preset {', '.join(decision.presets)} on {context.hardware.device}")
            (result,) = evaluate_all([evaluation])
            if isinstance(result, Failure):
                raise RunError(result.reason)
            result.print()
        return result

    return Plan(
        context,
        lambda: [evaluation_cost(evaluation, decision)],
        run,
        lambda result: next_step(home, result, context, sources) if home else (),
    )


def _presets(request: Request, context: Context) -> list[str]:
    return complete_presets(request.presets, context.dataset.name, context.hardware.device)


def _settings(request: Request, context: Context) -> EvaluateSettings:
    values = starting_values(_presets(request, context), EvaluateSettings, "retrain")
    values |= request.effort() | {"batch_size": None}  # a preset's batch is for training
    values = under_norm({"epsilon": SHARED_DEFAULTS["epsilon"]} | values, request.given)
    settings = checked(EvaluateSettings, values | request.given)
    check_threat(settings)
    return settings


def _of_stored(model: StoredModel, request: Request, out: Path | None) -> Evaluation:
    request = request.over(carried_settings(model))
    check_destination(out or model.folder, model.folder)
    context = context_for(model, request.given)
    settings = _settings(request, context)
    target = TargetModel.of_stored(model, context.dataset, settings.split)
    return Evaluation.plan(target, settings, out or model.folder, context)


def _of_foreign(model: str | nn.Module, request: Request, out: Path | None) -> Evaluation:
    if "dataset" not in request.given:
        raise InputError(f"give the --dataset that {foreign_name(model)} is to be scored on")
    label = re.sub(r"\W+", "-", foreign_name(model))
    out = out or RUNS / f"evaluation-{dataset_label(request.given['dataset'])}-{label}"
    check_destination(out, None)
    target, context = open_foreign(model, request.given, request.given.get("split", "test"))
    return Evaluation.plan(target, _settings(request, context), out, context)


def next_step(
    model: Path, result: EvaluationResult, context: Context, sources: Sources
) -> list[object]:
    """Exporting it or, on a benchmark, the figure that papers report: AutoAttack on all images."""
    attacked = result.attack_images.get("autoattack", 0)
    if context.dataset.own or result.split == "val" or attacked == len(context.dataset.test):
        return ["export", model]
    given = sources.request(EvaluateSettings, "retrain", ("data_dir", "device", "ray")).given
    flags = {name: given.get(name) for name in ("data_dir", "device", "ray")}
    flags["out"] = None if result.folder == model else result.folder
    flags["checkpoint"] = None if result.checkpoint == "best" else result.checkpoint
    flags |= {"norm": result.norm, "epsilon": terminal.radius(result.norm, result.epsilon)}
    count = len(context.dataset.test)
    if context.hardware.device == "cpu":  # where all of them would take hours
        count = min(count, 4 * max(attacked, 64))
    flags |= {"test_images": max(result.images, count), "autoattack_images": count}
    return ["evaluate", model, *terminal.flags(flags)]
