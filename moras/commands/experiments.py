"""The commands that train many networks. tune and compare import Optuna and matplotlib late."""

from pathlib import Path

from moras.commands.models import model_results, next_step
from moras.commands.plan import Plan
from moras.commands.report import reporting, write_report
from moras.nas.archive import Archive
from moras.nas.calibration import STATISTICS_FILE, Calibration
from moras.nas.costs import calibration_cost, search_costs
from moras.nas.names import named_network
from moras.nas.stage import Search
from moras.output import terminal
from moras.pipeline.leaderboard import read_leaderboard
from moras.pipeline.stage import Run
from moras.results import ComparisonResult, RunResult, SearchResult, TuningResult
from moras.settings.declarations import CalibrateSettings, SearchSettings, TuneSettings
from moras.settings.sources import Sources
from moras.training.context import Context
from moras.training.model import model_folder


def search_result(search: Search, archive: Archive) -> SearchResult:
    folder = search.folder.path
    return SearchResult(folder, archive.finalists, archive.recommended, archive.hypervolume)


def run_search(search: Search) -> Archive:
    with search.scorer.claimed(), reporting(search.folder.path):
        return search.run()


def plan_search(sources: Sources, out: Path | None) -> Plan[SearchResult]:
    request = sources.request(SearchSettings, "search")
    search = Search.plan(request, out, Context.of(request))
    return Plan(
        search.scorer.context,
        lambda: search_costs(search),
        lambda: search_result(search, run_search(search)),
        lambda result: ["retrain", "--arch", result.recommended.name, "--from", result.folder],
    )


def plan_calibrate(sources: Sources, out: Path | None) -> Plan[dict[str, tuple[float, float]]]:
    request = sources.request(CalibrateSettings, "search")
    context = Context.of(request)
    calibration = Calibration.plan(request, out, context)
    return Plan(
        calibration.context,
        lambda: [calibration_cost(calibration)],
        calibration.run,
        lambda _: ["search", "--config", calibration.folder.path / STATISTICS_FILE],
    )


def plan_run(sources: Sources, out: Path | None) -> Plan[RunResult]:
    pipeline = Run.plan(sources, out)
    search, folder = pipeline.search, pipeline.search.folder.path

    def run() -> RunResult:
        with search.scorer.claimed(**pipeline.extra_settings), reporting(folder):
            archive = search.run()
            outcomes = pipeline.retrain(archive)
            for outcome in (outcome for outcome in outcomes if not outcome.problem):
                write_report(outcome.retraining.folder.path)
            models, leaderboard = model_results(outcomes), read_leaderboard(folder)
            terminal.print_rows(leaderboard.rows())
            for line in leaderboard.conclusions():
                terminal.say(line)
        recommended = next(model for model in models if model.folder == model_folder(folder))
        return RunResult(folder, search_result(search, archive), models, recommended)

    def after(result: RunResult) -> list[object]:
        model = folder if search.scorer.context.dataset.own else result.recommended.folder
        return next_step(model, result.recommended.evaluation, search.scorer.context, sources)

    return Plan(search.scorer.context, pipeline.costs, run, after)


def plan_tune(sources: Sources, out: Path | None, search: Path | None) -> Plan[TuningResult]:
    from moras.tuning.stage import Tuning

    request = sources.request(TuneSettings, "tune")
    request, name = named_network(request, search)
    tuning = Tuning.plan(request, name, Context.of(request), out)

    def run() -> TuningResult:
        with tuning.claimed(), reporting(tuning.folder.path):
            return tuning.run()

    return Plan(tuning.context, tuning.costs, run, lambda r: ["retrain", "--config", r.config])


def plan_compare(sources: Sources, out: Path | None) -> Plan[ComparisonResult]:
    from moras.comparison.stage import Comparison

    comparison = Comparison.plan(sources, out)
    folder, context, rows = comparison.folder, comparison.context, comparison.prepare()

    def run() -> ComparisonResult:
        with folder.claimed(comparison.origin, context.hardware.describe()), reporting(folder.path):
            folder.mark(finished=False)
            planned = []
            for row, own in rows:
                if isinstance(own, Search):
                    own = comparison.planned(row, comparison.finalists(row, run_search(own)))
                planned += own
            return comparison.run(planned)

    return Plan(context, comparison.costs, run, data=list(comparison.contexts.values()))
