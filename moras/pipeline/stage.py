"""run: a search, then its finalists and the baselines, each retrained and evaluated."""

from dataclasses import dataclass, replace
from pathlib import Path

from moras.choosing.budget import Share
from moras.choosing.choose import BEST_SPACE
from moras.errors import InputError
from moras.evaluation.result import EvaluationResult
from moras.nas.archive import FINALISTS, Archive
from moras.nas.costs import likely_networks, search_costs
from moras.nas.stage import Search
from moras.output import terminal
from moras.pipeline.leaderboard import ORDINARY, Listed, best_of, recommended_in, write_leaderboard
from moras.pipeline.members import PRETRAINED, Member, Members, has_few_images
from moras.retraining.costs import retraining_costs
from moras.retraining.finishing import Outcome, finish
from moras.settings.declarations import RetrainSettings, RunSettings, SearchSettings, Shared
from moras.settings.scopes import Scope, names_in
from moras.settings.sources import LENGTHS, MACHINES, Request, Sources, Values
from moras.storage.folder import binding
from moras.training.context import Context
from moras.training.costs import Estimate
from moras.training.sizes import typical_of
from search_spaces.catalog import is_genes

# Of a retraining's settings, these are the search's or the command's own.
NOT_STORED = {"arch", "space", "dataset", "data_dir"} | names_in(Shared, Scope.RESUMABLE)
OF_RUNS = ("baselines", "pretrained", "use_all_images", "ordinary")
OF_CELLS = {"cells", "skeleton", "start_from"}  # whoever gives one of these means the 32 genes


@dataclass(frozen=True)
class Run:
    search: Search
    members: Members
    extra_settings: Values  # which the search's folder stores too

    @classmethod
    def plan(cls, sources: Sources, out: Path | None) -> "Run":
        request = sources.request(SearchSettings, "search")
        both = RunSettings.model_fields.keys() - names_in(RunSettings, Scope.SEARCH_ONLY)
        both |= {"learning_rate"} if request.given.get("optimizer") else set()  # they go together
        second = sources.request(RetrainSettings, "retrain", both)
        _check(request.given, second.given)
        own = sources.request(RunSettings, "search", OF_RUNS).given
        names = [*own.get("baselines", ()), *[PRETRAINED] * own.get("pretrained", False)]
        context, whole = Context.of(request), request.given.get("time_budget")
        request = _for_data(replace(request, rivals=tuple(names)), context)
        search = Search.plan(request, out, context, Share.of_search(whole) if whole else None)
        stored = (record := search.folder.record() or {}).get("settings", {})
        asked, is_kept = second.spelled(RetrainSettings), True
        if "retrain" in stored:  # it retrains as it did, except for what a --retrain flag changes
            flags = sources.request(RetrainSettings, "retrain", ()).spelled(RetrainSettings)
            earlier, flags = binding("model", stored["retrain"]), binding("model", flags)
            is_kept = all(earlier.get(name) == value for name, value in flags.items())
            lengths = LENGTHS if flags.keys() & LENGTHS and not is_kept else ()
            free = {
                n: v for n, v in asked.items() if n in NOT_STORED or not binding("model", {n: v})
            }
            asked = {n: v for n, v in earlier.items() if n not in lengths} | flags | free
        names = list(dict.fromkeys([*stored.get("baselines", ()), *names]))
        dataset = search.scorer.context.dataset
        usual = {"use_all_images": has_few_images(dataset, asked), "ordinary": bool(dataset.own)}
        switches = {name: own.get(name, stored.get(name, value)) for name, value in usual.items()}
        folders = record.get("models", {}) if is_kept else {}
        members = Members(search, replace(second, given=asked), folders, names, *switches.values())
        members.check(members.finalist(typical_of(search.settings.space), "a finalist"))
        kept = {name: asked[name] for name in sorted(asked.keys() - NOT_STORED)}
        return cls(search, members, {"retrain": kept, "baselines": names, **switches})

    def _rounds(self, finalists: list[Member]) -> tuple[list[Member], bool]:
        """The first round's models, and whether the best of them is then trained on all images."""
        members = self.members
        rivals, ordinary = [*finalists, *members.baselines()], members.ordinary(finalists[0])
        if not members.ends_on_all_images:
            return rivals + ordinary, False
        if len(rivals) == 1:
            return list(map(members.on_all_images, rivals + ordinary)), False
        return rivals + list(map(members.on_all_images, ordinary)), True

    def costs(self) -> list[Estimate]:
        members, known = self.members, self.search.finished_archive()
        likely = likely_networks(self.search, 1 if members.retrains_one else FINALISTS)
        finalists = [members.finalist(network, "a finalist") for network in likely]
        first, has_second = self._rounds(members.finalists(known) if known else finalists)
        models = members.side_by_side(first, 1 + has_second)
        costs = search_costs(self.search) + retraining_costs(models)
        if has_second:
            costs += retraining_costs(members.side_by_side([members.on_all_images(first[0])], 2))
        return costs

    def retrain(self, archive: Archive) -> list[Outcome]:
        """Retrains and evaluates the finalists and the baselines, and stores their leaderboard."""
        folder, members = self.search.folder.path, self.members
        first, has_second = self._rounds(members.finalists(archive))
        listed: dict[Path, tuple[Listed, Member]] = {}
        outcomes: list[Outcome] = []

        def train(chosen: list[Member]) -> None:
            retrainings = []
            for member, own in zip(
                chosen, members.side_by_side(chosen, 1 + has_second), strict=True
            ):
                if own.folder.path not in listed:  # a baseline that is a finalist stays a finalist
                    eligible = member.role != ORDINARY and members.is_within_limits(own)
                    listed[own.folder.path] = (
                        Listed(own.name, member.role, own.folder.path, eligible),
                        member,
                    )
                    retrainings.append(own)
            write_leaderboard(folder, [entry for entry, _ in listed.values()], {})
            outcomes.extend(finish(retrainings))

        def usable() -> dict[Path, EvaluationResult]:
            return {o.retraining.folder.path: o.result for o in outcomes if not o.problem}

        before = recommended_in(folder)
        train(first)
        if has_second and (best := best_of([entry for entry, _ in listed.values()], usable())):
            train([members.on_all_images(listed[best][1])])
        after = write_leaderboard(folder, [entry for entry, _ in listed.values()], usable())
        if after != before and any(folder.glob("*.onnx")):
            terminal.note(f"The files exported to {folder} are of an earlier recommendation")
        return outcomes


def _check(search: Values, retraining: Values) -> None:
    if search.get("table"):
        raise InputError("run needs images; with --table, use search and then retrain")
    if retraining.get("time_budget"):
        raise InputError("on run, --time-budget covers all stages; set it outside [retrain]")
    if search.get("time_budget") and (fixed := retraining.keys() & {"steps", "epochs"}):
        raise InputError(
            f"--time-budget chooses the length of the retraining; drop its {min(fixed)}"
        )
    for name in names_in(Shared, Scope.DATA | Scope.RESUMABLE):
        if search.get(name) != retraining.get(name):
            raise InputError(f"on run, {name} holds for both stages; set it outside their tables")


def _for_data(request: Request, context: Context) -> Request:
    means_cells = request.given.keys() & OF_CELLS or any(map(is_genes, request.rivals))
    if not context.dataset.own or means_cells or set(request.presets) - {*MACHINES}:
        return request
    return replace(request, defaults={"space": (BEST_SPACE, "it gives the most for its time")})
