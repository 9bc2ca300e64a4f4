"""Which folder a command means, and the decision that it holds or will hold.

A new folder is named after what was given. A stored one is found by its decision, so that neither
a changed default nor one that is spelled out makes finished work start again.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from moras.choosing.budget import Share
from moras.choosing.choose import choose
from moras.choosing.facts import Facts
from moras.choosing.recipes import complete_presets
from moras.errors import InputError
from moras.settings.decision import Decision
from moras.settings.declarations import TrainingSettings
from moras.settings.parsing import DATASETS
from moras.settings.scopes import Scope, names_in
from moras.settings.sources import Request, Values, checked
from moras.storage.files import short_hash
from moras.storage.folder import (
    RUNS,
    SETTINGS_OF,
    Kind,
    Origin,
    RunFolder,
    binding,
    check_writable,
    differences,
    is_path,
    is_same_code,
)
from moras.training.checks import check_settings, check_with_data, code_fingerprint
from moras.training.context import Context
from moras.training.sizes import sized
from moras.training.spec import TrainSpec
from moras.training.workload import Workload
from search_spaces import find_architecture

S = TypeVar("S", bound=TrainingSettings)


@dataclass(frozen=True)
class Setup(Workload[S]):
    """What every stage that trains has: its settings, its images and its folder."""

    folder: RunFolder
    decision: Decision

    def origin(self, **extra_settings: Any) -> Origin:
        decision = replace(self.decision, settings=self.decision.settings | extra_settings)
        code = code_fingerprint(self.folder.kind, decision.settings)
        return Origin(decision, self.fingerprint(), code)

    def claimed(self, **extra_settings: Any) -> AbstractContextManager[None]:
        return self.folder.claimed(self.origin(**extra_settings), self.context.hardware.describe())

    def network(self) -> TrainSpec:
        """A folder of an earlier format has only the sizes that it was made from."""
        values, sizes = self.decision.settings, self.decision.network
        spec = self.new_spec(find_architecture(values["arch"], values["space"]))
        return spec.resized(**sizes) if sizes else sized(spec, self.settings)

    def with_budget(self, asked: int) -> Self:
        """No smaller than the number of trainings that were `asked` for already."""
        budget = {"budget": max(self.decision.settings["budget"], asked)}
        settings: Any = self.settings.model_copy(update=budget)
        return replace(self, settings=settings, decision=self.decision.changed(budget))

    def describe(self) -> str:
        presets = ", ".join(self.decision.presets)
        return f"Preset {presets} on {self.context.hardware.device}; {super().describe()}"


def set_up(
    folder: RunFolder,
    request: Request,
    facts: Facts,
    share: Share | None = None,
    like: Decision | None = None,
) -> Setup[Any]:
    """A stored decision is loaded. A new one is made, unless it is to be `like` another seed's."""
    kind, record = SETTINGS_OF[folder.kind], folder.record()
    check_writable(folder.path)
    if stored := Decision.stored_in(record) if record else like:
        decision = _continued(stored, request, folder)
        settings: Any = checked(kind, decision.settings)
        if not decision.settings.get("table"):
            network = facts.architecture(decision.settings.get("arch"), settings.space)
            check_settings(settings, network, facts.device)
    else:
        decision = choose(kind, request, facts, share)
        settings = checked(kind, decision.settings)
    if decision.settings.get("table"):
        return Setup(facts.context, settings, folder, decision)
    setup = Setup(facts.work(settings).context, settings, folder, decision)
    check_with_data(settings, setup.split.train, is_own=facts.is_own)
    return setup


def _continued(stored: Decision, request: Request, folder: RunFolder) -> Decision:
    """With the settings that may change as they are asked for now."""
    kind = SETTINGS_OF[folder.kind]
    decision = replace(
        stored, settings={n: stored.settings.get(n, v) for n, v in folder.defaults().items()}
    )
    kept = {name: decision.settings[name] for name in names_in(kind, Scope.KEPT)}
    meant = decision.meant_by(kept | request.effort() | request.spelled(kind))
    folder.check_settings(meant)
    if not set(request.presets) <= set(decision.presets):
        raise InputError(
            f"{folder.path} was made with the preset {', '.join(decision.presets)}. "
            "Choose another --out"
        )
    return decision.changed(meant)


def locate(
    kind: Kind, request: Request, context: Context, out: Path | None, also: Sequence[str] = ()
) -> RunFolder:
    """`also` names settings that usually may change, but here tell folders apart."""
    if out:
        return RunFolder(out, kind)
    given = binding(kind, request.given) | {name: request.given.get(name) for name in also}
    label = "table" if given.get("table") else context.dataset.name
    if given.get("dataset") in DATASETS:
        del given["dataset"]
    # Within another command's folder, data is known by its content, since it may move.
    if context.parent != RUNS and label != "table":
        label = "own" if context.dataset.own else label
        given |= {"dataset": context.dataset.available.fingerprint(), "data_dir": None}
    if code := code_fingerprint(kind, request.given):  # so that edited code gets a new folder
        given["code"] = code
    suffix = f"-{short_hash([request.presets, given])}" if given or request.presets else ""
    path = context.parent / f"{kind}-{label}{suffix}"
    stored = () if path.exists() else _records(kind, context)
    meant = (own for own, record in stored if _is_meant(kind, record, request, context, also))
    return RunFolder(next(meant, path), kind)


def decision_of_any_seed(request: Request, context: Context) -> Decision | None:
    for _, record in _records("model", context):
        own = request.overriding(seed=record["settings"]["seed"])
        if _is_meant("model", record, own, context):
            return Decision.stored_in(record)
    return None


def _is_meant(
    kind: Kind, record: Values, request: Request, context: Context, also: Sequence[str] = ()
) -> bool:
    presets = complete_presets(request.named, context.dataset.name, context.hardware.device)
    is_comparison = kind == "comparison"  # which stores only what was given
    given = request.given if is_comparison else request.spelled(SETTINGS_OF[kind])
    stored = Decision.stored_in(record)
    meant: Values = given | {"presets": presets} if is_comparison else stored.meant_by(given)
    found = differences(kind, record, meant)
    if stored.presets != presets or any(stored.settings[n] != meant[n] for n in also):
        return False
    if not all(is_path(*each) and context.parent != RUNS for each in found.items()):
        return False
    with suppress(InputError):
        if found:  # within another command's folder, the data may have moved
            split = context.as_in(meant).dataset.split(meant["train_images"], meant["val_images"])
            if split.fingerprint() != record["data"]:
                return False
        return is_same_code(record.get("code"), code_fingerprint(kind, request.given))
    return False


def _records(kind: Kind, context: Context) -> list[tuple[Path, Values]]:
    if (key := context.parent / kind) not in context.stored:
        records = context.stored[key] = []
        for path in sorted(context.parent.glob(f"{kind}-*/")):
            with suppress(InputError):  # a damaged folder is no reason to refuse another
                records += [(path, record)] if (record := RunFolder(path, kind).record()) else []
    return context.stored[key]
