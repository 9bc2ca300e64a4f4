"""retrain and evaluate."""

import re
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from fpbetter.plugins import is_plugin
from moras.commands.plan import Plan
from moras.commands.report import reporting
from moras.errors import InputError, RunError
from moras.evaluation.costs import evaluation_cost
from moras.evaluation.plan import Evaluation, check_evaluation
from moras.evaluation.stage import evaluate_all
from moras.evaluation.store import check_destination
from moras.evaluation.targets import TargetModel, foreign_name
from moras.nas.names import choose_architecture
from moras.output import terminal
from moras.results import EvaluationResult, ModelResult
from moras.retraining.costs import retraining_costs
from moras.retraining.finishing import Outcome, finish
from moras.retraining.stage import Retraining
from moras.settings.declarations import EvaluateSettings, RetrainSettings
from moras.settings.scopes import Scope, names_in
from moras.settings.sources import Request, Sources, checked, preset_values
from moras.storage.folder import RUNS, locked
from moras.training.model import StoredModel, read_card
from moras.training.planning import Context
from moras.workers.pool import Failure


def plan_retrain(sources: Sources, out: Path | None, search: Path | None) -> Plan[ModelResult]:
    request = sources.request(RetrainSettings, "retrain")
    architecture, name, request = choose_architecture(request, search)
    context = Context.open(request.given)
    retraining = Retraining.plan(architecture, name, request, context, out)

    def run() -> ModelResult:
        with reporting(retraining.folder.path):
            return model_results(finish([retraining]))[0]

    return Plan(
        context,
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
        card, evaluation = read_card(folder), outcome.result
        results += [
            ModelResult(folder, name, card.classes, card.parameters, card.validation, evaluation)
        ]
    if problems := [f"{o.retraining.name} failed: {o.problem}" for o in outcomes if o.problem]:
        raise RunError("; ".join(problems))
    return results


def plan_evaluate(
    model: str | Path | nn.Module, sources: Sources, out: Path | None
) -> Plan[EvaluationResult]:
    request = sources.request(EvaluateSettings, "retrain")
    if isinstance(model, nn.Module) or (isinstance(model, str) and is_plugin(model)):
        evaluation, home = _of_foreign(model, request, out), None
    else:
        named = preset_values(request.presets, EvaluateSettings, "retrain") | request.given
        stored = StoredModel.open(Path(model), named.get("checkpoint", "best"))
        evaluation, home = _of_stored(stored, request, out), stored.folder
    context, target, folder = evaluation.context, evaluation.target, evaluation.out
    check_evaluation(evaluation.settings, request.given, target.scored, target.classes)

    def run() -> EvaluationResult:
        with locked(folder), reporting(folder):
            terminal.note(
                f"Preset {', '.join(context.presets(request))} on {context.hardware.device}"
            )
            (result,) = evaluate_all([evaluation])
            if isinstance(result, Failure):
                raise RunError(result.reason)
            result.print()
        return result

    return Plan(
        context,
        lambda: [evaluation_cost(evaluation, evaluation.settings)],
        run,
        lambda result: next_step(home, result, context, sources) if home else (),
    )


def _settings(request: Request, context: Context) -> EvaluateSettings:
    values = preset_values(context.presets(request), EvaluateSettings, "retrain")
    return checked(EvaluateSettings, values | request.given)


def _of_stored(model: StoredModel, request: Request, out: Path | None) -> Evaluation:
    carried = names_in(EvaluateSettings, Scope.FROM_MODEL)
    request = request.over({n: value for n, value in model.card.settings.items() if n in carried})
    check_destination(out or model.folder, model.folder)
    context = Context.open(request.given, sizing=model.card.sizing)
    settings = _settings(request, context)
    target = TargetModel.of_stored(model, context.dataset, settings.split)
    return Evaluation.plan(target, settings, out or model.folder, context)


def _of_foreign(model: str | nn.Module, request: Request, out: Path | None) -> Evaluation:
    if "dataset" not in request.given:
        raise InputError(f"give the --dataset that {foreign_name(model)} is to be scored on")
    context = Context.open(request.given)
    label = re.sub(r"\W+", "-", foreign_name(model))
    out = out or RUNS / f"evaluation-{context.dataset.name}-{label}"
    check_destination(out, None)
    settings = _settings(request, context)
    target = TargetModel.of_foreign(model, context.dataset, settings.split)
    return Evaluation.plan(target, settings, out, context)


def next_step(
    model: Path, result: EvaluationResult, context: Context, sources: Sources
) -> list[object]:
    """A few times more images under AutoAttack or, once it has seen all, a smaller epsilon."""
    if context.dataset.own:
        return ["export", model]
    given = sources.request(EvaluateSettings, "retrain", ("data_dir", "device", "ray")).given
    flags = {name: given.get(name) for name in ("data_dir", "device", "ray")}
    flags["out"] = None if result.folder == model else result.folder
    flags["checkpoint"] = None if result.checkpoint == "best" else result.checkpoint
    attacked = result.attack_images.get("autoattack", 0)
    everything = len(context.dataset.test) if attacked else None
    flags["epsilon"] = terminal.in_255ths(result.epsilon / (2 if attacked == everything else 1))
    if everything and attacked < everything:
        flags["test_images"] = min(4 * attacked, everything)
    return ["evaluate", model, *terminal.flags(flags)]
