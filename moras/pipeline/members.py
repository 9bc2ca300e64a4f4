"""The models that a run trains after its search, and how they share a time budget."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from moras.choosing.budget import Share
from moras.data import Dataset
from moras.nas.archive import Archive
from moras.nas.names import named_network
from moras.nas.scorers import Trainings
from moras.nas.stage import Search
from moras.pipeline.leaderboard import FINAL, ORDINARY
from moras.retraining.stage import Retraining
from moras.settings.declarations import EvaluationOptions, RetrainSettings
from moras.settings.sources import Request, Values, checked
from moras.storage.folder import RunFolder, binding
from moras.training.sizes import NO_LIMITS, excess_of, size_limits
from moras.training.spec import method_for
from search_spaces import Architecture, find_architecture
from search_spaces.latency import measure_latency

PRETRAINED = "timm:resnet18.a1_in1k"
OF_THE_SPLIT = ("split_version", "near_copies", "bit_depth")
MAX_TO_USE_ALL = 2000  # below which the validation images are worth training on in the end


class Member(NamedTuple):
    role: str
    name: str | None
    given: Values


def has_few_images(dataset: Dataset, asked: Values) -> bool:
    """And the user has not chosen how to split them."""
    is_chosen = asked.keys() & {"val_images", "train_images"} or asked.get("split") == "val"
    if not dataset.own or dataset.has("val") or is_chosen:
        return False
    return len(dataset.available) < MAX_TO_USE_ALL


@dataclass(frozen=True)
class Members:
    search: Search
    request: Request  # for every model
    folders: dict[str, str]  # of the models of a run in an earlier format, by role and network
    baseline_names: list[str]
    ends_on_all_images: bool
    has_ordinary: bool

    @property
    def retrains_one(self) -> bool:
        """One network with all of the time ends better than four with a quarter each. And a few
        validation images could not tell four retrained networks apart.
        """
        return bool(self.search.settings.time_budget) or self.ends_on_all_images

    def finalist(self, network: Architecture, name: str, **own: object) -> Member:
        return Member("finalist", name, own | self.request.with_network(network).given)

    def finalists(self, archive: Archive) -> list[Member]:
        settings, members = self.search.settings, []
        for finalist in [archive.recommended] if self.retrains_one else archive.finalists:
            # Under that objective, a wider network would lose its speed.
            own = {"max_channels": finalist.channels} if settings.objective == "latency" else {}
            network = Architecture(finalist.genes, space=settings.space)
            members.append(self.finalist(network, finalist.name, **own))
        return members

    def baselines(self) -> list[Member]:
        return list(map(self._baseline, self.baseline_names))

    def _baseline(self, text: str) -> Member:
        named, name = named_network(
            Request((), {"arch": text, "space": self.search.settings.space}), None
        )
        given = self.request.given | named.given
        network = find_architecture(given["arch"], given["space"])
        if "method" in given and method_for(network, given["method"]) != given["method"]:
            del given["method"]
        # A named network has one size. Over a limit it is still shown, but never recommended.
        return Member("baseline", name, given | ({} if network.genes else NO_LIMITS))

    def ordinary(self, finalist: Member) -> list[Member]:
        """What the user's images allow without robustness, which shows its price."""
        if not self.has_ordinary or self.request.given.get("method") == "standard":
            return []
        like = self._baseline(PRETRAINED) if PRETRAINED in self.baseline_names else finalist
        method = "standard" if like is finalist else "linear-probe"
        left_out = EvaluationOptions.model_fields.keys() - {"test_images", "split"}
        left_out |= set() if like is finalist else {"epochs", "steps"}
        given = {name: value for name, value in like.given.items() if name not in left_out}
        given |= {"method": method, "teacher": None, "attacks": ("pgd-10",), "checks": False}
        return [
            Member(ORDINARY, "ordinary classifier" if like is finalist else "linear probe", given)
        ]

    def on_all_images(self, member: Member) -> Member:
        given = member.given | {"val_images": 0, "train_images": None}
        return member._replace(role=FINAL if member.role != ORDINARY else ORDINARY, given=given)

    def check(self, finalist: Member) -> None:
        """Bad input for any model shows before the search."""
        for member in (finalist, *self.baselines()):
            without_trials = {"flip": False, "zoom": 1.0} | member.given
            self._planned(member._replace(given=without_trials), 1, None)

    def side_by_side(self, members: list[Member], rounds: int = 1) -> list[Retraining]:
        """They get one of `rounds` equal parts of the time that is left after the search."""
        share, scorer = None, self.search.scorer
        if (whole := scorer.settings.time_budget) and isinstance(scorer, Trainings):
            turns = rounds * len(members) / scorer.allocate(len(members)).workers
            share = Share.of_model(whole, turns, searched=not scorer.settings.is_skipped)
        return [self._planned(member, len(members), share) for member in members]

    def _planned(self, member: Member, count: int, share: Share | None) -> Retraining:
        home, search = self.search.folder.path, self.search.scorer
        # With another split, the search would have trained on the models' test images.
        given = member.given | {name: search.decision.settings[name] for name in OF_THE_SPLIT}
        # The search's preset and size hold here too, whatever the device is by now.
        size = {"image_size": (search.settings.image_size, "the search had that size")}
        presets = tuple(search.decision.presets)
        request = replace(self.request, presets=presets, given=given, defaults=size)
        out = (stored := self.folders.get(f"{member.role} {given['arch']}")) and home / stored
        if out and (record := RunFolder(out, "model").record()):
            names = binding("model", RetrainSettings.model_fields).keys() - {"dataset", "data_dir"}
            request = request.overriding(
                **{n: v for n, v in record["settings"].items() if n in names}
            )
        share = None if given.get("method") == "linear-probe" else share
        context = search.context.within(home / "models")
        return Retraining.plan(
            request, member.name, context, out or None, side_by_side=count, share=share
        )

    def is_within_limits(self, retraining: Retraining) -> bool:
        """Genomes were narrowed to fit; a named network has one size."""
        spec, settings = retraining.spec, checked(RetrainSettings, self.request.given)
        if spec.blueprint.architecture.genes:
            return True
        limits, latency = size_limits(settings), settings.max_latency
        if latency and measure_latency(spec.blueprint, spec.image_shape) > latency:
            return False
        return not (limits and excess_of(spec, limits))
