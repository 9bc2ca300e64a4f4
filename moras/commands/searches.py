"""search and calibrate."""

from pathlib import Path

from moras.commands.plan import Plan
from moras.config import Sources
from moras.costs import estimates
from moras.evolution.archive import Archive
from moras.reporting import reporting
from moras.results import SearchResult
from moras.settings import CalibrateSettings, SearchSettings
from moras.stages.calibrating import STATISTICS_FILE, Calibration
from moras.stages.planning import Context
from moras.stages.searching import Search


def search_result(search: Search, archive: Archive) -> SearchResult:
    folder = search.folder.path
    return SearchResult(folder, archive.finalists, archive.recommended, archive.hypervolume)


def plan_search(sources: Sources, out: Path | None) -> Plan[SearchResult]:
    request = sources.request(SearchSettings, "search")
    search = Search.plan(request, out, Context.open(request.given))

    def carry_out() -> SearchResult:
        with search.claimed(), reporting(search.folder.path):
            return search_result(search, search.carry_out())

    return Plan(
        search.context,
        lambda: estimates.of_search(search),
        carry_out,
        lambda result: ["retrain", "--arch", result.recommended.name, "--from", result.folder],
    )


def plan_calibrate(sources: Sources, out: Path | None) -> Plan[dict[str, tuple[float, float]]]:
    request = sources.request(CalibrateSettings, "search")
    context = Context.open(request.given)
    calibration = Calibration.plan(request, out, context)
    return Plan(
        context,
        lambda: [estimates.of_calibration(calibration)],
        calibration.carry_out,
        lambda _: ["search", "--config", calibration.folder.path / STATISTICS_FILE],
    )
