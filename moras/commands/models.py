"""retrain and evaluate."""

import re
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from fpbetter.plugins import is_plugin
from moras import terminal
from moras.commands.plan import Plan
from moras.config import Request, Sources, checked, preset_values
from moras.costs import estimates
from moras.errors import InputError, RunError
from moras.evaluation.plan import Evaluation, check_testing
from moras.evaluation.subjects import Subject, foreign_name
from moras.names import choose_architecture
from moras.reporting import reporting
from moras.results import EvaluationResult, ModelResult
from moras.settings import EvaluateSettings, RetrainSettings
from moras.stages.evaluating import evaluate_all
from moras.stages.finishing import Outcome, finish
from moras.stages.planning import Context
from moras.stages.retraining import Retraining
from moras.storage.evaluations import check_destination
from moras.storage.folder import RUNS, locked
from moras.storage.model import StoredModel, read_card
from moras.tables import print_evaluation

FROM_THE_MODEL = ("dataset", "data_dir", "image_size", "epsilon", "seed")


def plan_retrain(sources: Sources, out: Path | None, search: Path | None) -> Plan[ModelResult]:
    request = sources.request(RetrainSettings, "retrain")
    architecture, name, request = choose_architecture(request, search)
    context = Context.open(request.given)
    retraining = Retraining.plan(architecture, name, request, context, out=out)

    def carry_out() -> ModelResult:
        with reporting(retraining.folder.path):
            return model_results(finish([retraining]))[0]

    return Plan(
        context,
        lambda: estimates.of_retrainings([retraining]),
        carry_out,
        lambda result: next_step(result.folder, result.evaluation, context, sources),
    )


def model_results(outcomes: Sequence[Outcome]) -> list[ModelResult]:
    """Prints each evaluation, and then fails if any model has none."""
    results = []
    for outcome in (outcome for outcome in outcomes if not outcome.problem):
        folder, name = outcome.retraining.folder.path, outcome.retraining.name
        print_evaluation(outcome.result, folder)
        card, evaluation = read_card(folder), EvaluationResult.of(folder, outcome.result)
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
    context, subject, folder = evaluation.context, evaluation.subject, evaluation.out
    check_testing(evaluation.settings, request.given, subject.scored, subject.classes)

    def carry_out() -> EvaluationResult:
        with locked(folder), reporting(folder):
            terminal.note(f"Preset {', '.join(context.presets(request))} on {context.site.device}")
            (result,) = evaluate_all([evaluation])
            if isinstance(result, str):
                raise RunError(result)
            print_evaluation(result, folder)
        return EvaluationResult.of(folder, result)

    return Plan(
        context,
        lambda: [estimates.of_evaluation(evaluation, evaluation.settings)],
        carry_out,
        lambda result: next_step(home, result, context, sources) if home else (),
    )


def _settings(request: Request, context: Context) -> EvaluateSettings:
    values = preset_values(context.presets(request), EvaluateSettings, "retrain")
    return checked(EvaluateSettings, values | request.given)


def _of_stored(model: StoredModel, request: Request, out: Path | None) -> Evaluation:
    request = request.over({name: model.card.settings.get(name) for name in FROM_THE_MODEL})
    check_destination(out or model.folder, model.folder)
    context = Context.open(request.given, sizing=model.card.sizing)
    settings = _settings(request, context)
    subject = Subject.of_stored(model, context.dataset, settings.split)
    return Evaluation.plan(subject, settings, out or model.folder, context)


def _of_foreign(model: str | nn.Module, request: Request, out: Path | None) -> Evaluation:
    if "dataset" not in request.given:
        raise InputError(f"give the --dataset that {foreign_name(model)} is to be scored on")
    context = Context.open(request.given)
    label = re.sub(r"\W+", "-", foreign_name(model))
    out = out or RUNS / f"evaluation-{context.dataset.name}-{label}"
    check_destination(out, None)
    settings = _settings(request, context)
    subject = Subject.of_foreign(model, context.dataset, settings.split)
    return Evaluation.plan(subject, settings, out, context)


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
