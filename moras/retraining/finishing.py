"""Retrainings from start to end: trained side by side, then evaluated."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from moras.evaluation.result import EvaluationResult
from moras.evaluation.stage import evaluate_all
from moras.retraining.stage import Retraining, retrain_all
from moras.training.model import read_history
from moras.workers.pool import Failure

MODELS_IN_MEMORY = 16


@dataclass
class Outcome:
    retraining: Retraining
    results: dict[str, EvaluationResult]  # by checkpoint
    problem: str | None
    other_problem: str | None = None  # with the checkpoint that was not asked for

    @property
    def result(self) -> EvaluationResult:
        return self.results[self.retraining.settings.checkpoint]

    @property
    def history(self) -> list[dict[str, Any]]:
        return read_history(self.retraining.folder.path)

    @property
    def training_seconds(self) -> float:
        """Without validation, which is the same for every method."""
        return float(sum(epoch["seconds"] for epoch in self.history))


def finish(retrainings: Sequence[Retraining], *, both_checkpoints: bool = False) -> list[Outcome]:
    """One that fails does not stop the others."""
    with ExitStack() as claims:
        for retraining in retrainings:
            claims.enter_context(retraining.claimed())
        failures = retrain_all(retrainings)
        outcomes = [Outcome(r, {}, failures.get(r.folder.path)) for r in retrainings]
        trained = [outcome for outcome in outcomes if not outcome.problem]
        for start in range(0, len(trained), MODELS_IN_MEMORY):
            group = trained[start : start + MODELS_IN_MEMORY]
            # The checkpoint that was asked for goes last, and so stays in evaluation.json.
            for other in (True, False) if both_checkpoints else (False,):
                _evaluate(group, other_checkpoint=other)
    return outcomes


def _evaluate(outcomes: Sequence[Outcome], *, other_checkpoint: bool) -> None:
    asked = [outcome.retraining.settings.checkpoint for outcome in outcomes]
    names = [{"best": "last", "last": "best"}[n] if other_checkpoint else n for n in asked]
    evaluations = [o.retraining.evaluation(n) for o, n in zip(outcomes, names, strict=True)]
    for outcome, name, result in zip(outcomes, names, evaluate_all(evaluations), strict=True):
        if not isinstance(result, Failure):
            outcome.results[name] = result
        elif other_checkpoint:
            outcome.other_problem = f"its {name} checkpoint: {result.reason}"
        else:
            outcome.problem = result.reason
