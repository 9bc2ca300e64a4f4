"""run: a search, then its finalists and the baselines, each retrained and evaluated."""

from dataclasses import dataclass
from pathlib import Path

from moras.errors import InputError
from moras.nas.archive import Archive
from moras.nas.costs import search_costs
from moras.nas.names import choose_architecture
from moras.nas.stage import Search
from moras.output import terminal
from moras.pipeline.leaderboard import Listed, write_leaderboard
from moras.retraining.costs import retraining_costs, stand_ins
from moras.retraining.finishing import Outcome, finish
from moras.retraining.stage import Retraining
from moras.settings.declarations import (
    EvaluationOptions,
    RetrainSettings,
    RunSettings,
    SearchSettings,
    Shared,
)
from moras.settings.scopes import Scope, names_in
from moras.settings.sources import Request, Sources, Values, checked
from moras.storage.folder import binding
from moras.training.costs import Estimate
from moras.training.planning import Context, falling_back
from moras.training.sizes import excess_of, size_limits
from moras.training.spec import method_for
from search_spaces import Architecture, find_architecture

# Of a retraining's settings, these are the search's or the command's own.
NOT_STORED = {"arch", "space", "dataset", "data_dir", "time_budget"}
NOT_STORED |= names_in(Shared, Scope.RESUMABLE)


@dataclass(frozen=True)
class Run:
    search: Search
    given: Values  # to every retraining
    stand_in: Retraining
    baselines: list[Retraining]
    extra_settings: Values  # which the search's folder stores too

    @classmethod
    def plan(cls, sources: Sources, out: Path | None) -> "Run":
        request = sources.request(SearchSettings, "search")
        both = RunSettings.model_fields.keys() - names_in(RunSettings, Scope.SEARCH_ONLY)
        second = sources.request(RetrainSettings, "retrain", both).given
        if request.given.get("table"):
            raise InputError("run needs images; with --table, use search and then retrain")
        if second.get("time_budget"):
            raise InputError("run takes no time budget; use search, and then retrain --time-budget")
        for name in names_in(Shared, Scope.DATA | Scope.RESUMABLE):
            if request.given.get(name) != second.get(name):
                raise InputError(
                    f"on run, {name} holds for both stages; set it outside their tables"
                )
        search = Search.plan(request, out, Context.open(request.given))
        stored = (search.folder.record() or {}).get("settings", {})
        second |= _kept_settings(stored, sources.request(RetrainSettings, "retrain", ()).given)
        # Planning a stand-in shows bad input before the search. Its resolved settings name the
        # models' folders, so those are the same whether flags or settings.json continue the run.
        stand_in = _retraining(search, find_architecture("DARTS"), "a finalist", second)
        left_to_preset = EvaluationOptions.model_fields.keys() - second.keys()
        settled = stand_in.settings.model_dump(mode="json", exclude=NOT_STORED | left_to_preset)
        names = sources.request(RunSettings, "search", ("baselines",)).given.get("baselines", ())
        names = list(dict.fromkeys([*stored.get("baselines", ()), *names]))
        given = second | settled
        baselines = [_baseline(search, name, given) for name in names]
        return cls(search, given, stand_in, baselines, {"retrain": settled, "baselines": names})

    def finalists(self, archive: Archive) -> list[Retraining]:
        space = self.search.settings.space
        return [
            _retraining(self.search, Architecture(f.genes, space=space), f.name, self.given)
            for f in archive.finalists
        ]

    def costs(self) -> list[Estimate]:
        known = self.search.finished_archive()
        models = self.finalists(known) if known else stand_ins(self.stand_in, self.search)
        return search_costs(self.search) + retraining_costs(models + self.baselines)

    def retrain(self, archive: Archive) -> list[Outcome]:
        """Retrains and evaluates the finalists and the baselines, and stores their leaderboard."""
        folder = self.search.folder.path
        roles = {r.folder.path: (r, "finalist") for r in self.finalists(archive)}
        for baseline in self.baselines:  # one that is a finalist too stays a finalist
            roles.setdefault(baseline.folder.path, (baseline, "baseline"))
        limits = size_limits(self.stand_in.settings)
        listed = [
            Listed(r.name, role, path, not (limits and excess_of(r.spec, limits)))
            for path, (r, role) in roles.items()
        ]
        before = write_leaderboard(folder, listed, {})
        outcomes = finish([retraining for retraining, _ in roles.values()])
        usable = {o.retraining.folder.path: o.result for o in outcomes if not o.problem}
        if write_leaderboard(folder, listed, usable) != before and any(folder.glob("*.onnx")):
            terminal.note(f"The files exported to {folder} are of an earlier recommendation")
        return outcomes


def _kept_settings(stored: Values, asked: Values) -> Values:
    """A continued run retrains as it did, unless `asked` changes that. Presets may have changed."""
    if "retrain" not in stored:
        return {}
    earlier = checked(RetrainSettings, stored["retrain"]).model_dump(exclude=NOT_STORED)
    earlier = binding("model", earlier)
    return earlier if all(earlier.get(name, v) == v for name, v in asked.items()) else {}


def _retraining(search: Search, architecture: Architecture, name: str, given: Values) -> Retraining:
    # The search's stored preset holds here too, so a change of device does not switch it.
    request = Request(search.scorer.presets, given)
    context = search.scorer.context.within(search.folder.path / "models")
    return Retraining.plan(architecture, name, request, context, None)


def _baseline(search: Search, text: str, given: Values) -> Retraining:
    asked = Request((), {"arch": text, "space": search.settings.space})
    architecture, name, _ = choose_architecture(asked, None)
    if method_for(architecture, given["method"]) != given["method"]:
        given = given | falling_back(search.scorer.presets, RetrainSettings, given["method"])
    # A reference network has one size. Over a limit it is still shown, but never recommended.
    unlimited = {} if architecture.genes else {"max_parameters": None, "max_flops": None}
    return _retraining(search, architecture, name, given | unlimited)
