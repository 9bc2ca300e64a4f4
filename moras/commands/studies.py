"""tune and compare, which are made of many retrainings. They import Optuna and matplotlib."""

from dataclasses import replace
from pathlib import Path

from moras.commands.plan import Plan
from moras.config import Sources
from moras.costs import estimates
from moras.costs.estimates import Estimate
from moras.evolution.archive import FINALISTS
from moras.names import choose_architecture
from moras.results import ComparisonResult, TuningResult
from moras.settings import TuneSettings
from moras.stages.comparing import Comparison
from moras.stages.planning import Context
from moras.stages.tuning import Tuning


def plan_tune(sources: Sources, out: Path | None, search: Path | None) -> Plan[TuningResult]:
    request = sources.request(TuneSettings, "tune")
    architecture, name, request = choose_architecture(request, search)
    tuning = Tuning.plan(architecture, name, request, out, Context.open(request.given))
    return Plan(
        tuning.context,
        lambda: _tuning_costs(tuning),
        tuning.carry_out,
        lambda result: ["retrain", "--config", result.config],
    )


def _tuning_costs(tuning: Tuning) -> list[Estimate]:
    """As if no trial were pruned."""
    settings, study = tuning.settings, tuning.study()
    like_a_trial, left = tuning.repeats_of(study.default), settings.budget - len(study.trials)
    trials = [(like_a_trial[0], settings.epochs)] * left
    costs = [estimates.of_epochs("tune", settings, trials, tuning.team)]
    if not settings.leaders:
        return costs
    repeats = like_a_trial * min(settings.leaders + 1, settings.budget)
    if not left:
        repeats = [
            new for trial in tuning.leaders(study) for new in tuning.repeats_of(trial.params)
        ]
    return costs + [replace(cost, settings=settings) for cost in estimates.of_retrainings(repeats)]


def plan_compare(sources: Sources, out: Path | None) -> Plan[ComparisonResult]:
    comparison = Comparison.plan(sources, out)
    return Plan(comparison.context, lambda: _comparison_costs(comparison), comparison.carry_out)


def _comparison_costs(comparison: Comparison) -> list[Estimate]:
    costs, retrainings, calibrated = [], [], set()
    for row in comparison.grid.rows:
        search = None if row.search is None else comparison.search_for(row)
        archive = search.finished_archive() if search else None
        planned = [r for plan in comparison.planned(row, archive) for r in plan.retrainings]
        if search and not archive:
            if search.calibration and search.calibration.folder in calibrated:
                search = replace(search, calibration=None)
            calibrated |= {search.calibration.folder} if search.calibration else set()
            costs += estimates.of_search(search)
            single = row.recommended_only or search.settings.objective == "clean"
            count = 1 if single else FINALISTS
            planned = [new for seed in planned for new in estimates.stand_ins(seed, search, count)]
        retrainings += planned
    return costs + estimates.of_retrainings(retrainings, checkpoints=2)
