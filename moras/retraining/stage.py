"""A retraining: one architecture trained fully, with a checkpoint after every epoch."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from fpbetter import Epoch
from fpbetter.plugins import is_plugin
from fpbetter.state import Tensors, tensor_group, unpack
from fpbetter.training import DIVERGED, best_epoch
from moras.choosing.budget import Share
from moras.choosing.facts import Facts
from moras.choosing.setup import Setup, locate, set_up
from moras.evaluation.plan import Evaluation
from moras.evaluation.refusals import check_evaluation
from moras.evaluation.targets import TargetModel
from moras.nas.names import default_name
from moras.output import terminal
from moras.output.curves import Curves
from moras.retraining.summary import describe_recovery
from moras.settings.decision import Decision
from moras.settings.declarations import RetrainSettings
from moras.settings.sources import Request
from moras.storage.files import write_bytes, write_json
from moras.training.context import Context
from moras.training.driver import Assignment, drive
from moras.training.model import (
    CHECKPOINT_FILE,
    WEIGHT_FILES,
    ModelCard,
    StoredModel,
    probe_logits,
    read_history,
)
from moras.training.sizes import NO_LIMITS, inference_cost
from moras.training.spec import TrainSpec
from moras.training.splits import write_split
from moras.training.task import Train
from moras.workers.hardware import Allocation
from moras.workers.pool import Failure
from moras.workers.progress import watching
from search_spaces import build
from search_spaces.sizes import count_parameters

TURNS = 16


@dataclass(frozen=True)
class Retraining(Setup[RetrainSettings]):
    spec: TrainSpec
    name: str
    remarks: tuple[str, ...] = ()  # what sets it apart from the others of a comparison

    @classmethod
    def plan(
        cls,
        request: Request,
        name: str | None,
        context: Context,
        out: Path | None = None,
        *,
        side_by_side: int = 1,
        share: Share | None = None,
        like: Decision | None = None,
    ) -> "Retraining":
        folder, facts = locate("model", request, context, out), Facts(context, side_by_side)
        setup = set_up(folder, request, facts, share, like)
        check_evaluation(setup.settings, request.own, setup.scored, setup.context.dataset.classes)
        folder.check(setup.origin())
        context.hardware.allocate(1, 1, setup.settings.ranks)  # refuses more ranks than GPUs
        spec = replace(setup.network(), teacher=facts.teacher(setup.settings))
        built, name = spec.blueprint, name or default_name(spec.blueprint.architecture)
        if built.architecture.genes and any(setup.decision.settings[n] for n in NO_LIMITS):
            terminal.note(
                f"Within the limits, {name} has {built.channels} channels and {built.cells} cells"
            )
        elif built.architecture.genes and setup.settings.time_budget:
            terminal.note(f"For its time, {name} has {built.channels} channels")
        return cls(**vars(setup), spec=spec, name=name)

    @property
    def is_finished(self) -> bool:
        return (self.folder.path / "model.json").exists()

    @property
    def checkpoint_path(self) -> Path:
        return self.folder.path / CHECKPOINT_FILE

    def epochs_left(self) -> int:
        history = read_history(self.folder.path)
        has_ended = self.is_finished or (history and history[-1]["unfit"] == DIVERGED)
        return 0 if has_ended else self.settings.epochs - len(history)

    def store_model(self) -> str | None:
        """Turns the last checkpoint into the model's files; returns why not, if no epoch is fit."""
        tensors, values = unpack(self.checkpoint_path.read_bytes())
        path, history = self.folder.path, [Epoch(**epoch) for epoch in values["history"]]
        write_json(path / "history.json", [_as_json(epoch) for epoch in history])
        best = best_epoch(history, self.spec.recipe.clean_weight)
        if best is None:
            return f"no epoch gave a fit model (the last: {history[-1].unfit})"
        for group, file_name in WEIGHT_FILES.items():
            write_bytes(path / file_name, save(tensor_group(tensors, group)))
        write_split(path, self.context.dataset, self.split)
        write_json(path / "model.json", self._card(best, tensors).model_dump(mode="json"))
        return None

    def evaluation(self, checkpoint: str | None = None) -> Evaluation:
        settings = self.settings.model_copy(update={"checkpoint": checkpoint} if checkpoint else {})
        model = StoredModel.open(self.folder.path, settings.checkpoint)
        model.card.name = self.name  # which may have moved since these genes were trained
        target = TargetModel.of_stored(model, self.context.dataset, settings.split)
        return Evaluation.plan(target, settings, self.folder.path, self.context)

    def _card(self, best: Epoch, tensors: Tensors) -> ModelCard:
        recipe, blueprint = self.spec.recipe, self.spec.blueprint
        with torch.random.fork_rng(devices=[]):
            model = build(blueprint)
        model.load_state_dict(tensor_group(tensors, "best"))  # which gives lazy layers their sizes
        cost: Any = inference_cost(blueprint, self.spec.image_shape)
        probe: dict[str, list[float]] = {}
        for group in WEIGHT_FILES if is_plugin(blueprint.architecture.plugin) else ():
            model.load_state_dict(tensor_group(tensors, group))
            logits = probe_logits(model, self.spec.image_shape)
            probe |= {group: logits} if all(map(math.isfinite, logits)) else {}
        return ModelCard(
            name=self.name,
            genes=blueprint.architecture.genes,
            classes=self.context.dataset.classes,
            image_shape=self.split.train.image_shape,
            central_share=self.context.dataset.central_share,
            parameters=count_parameters(model),
            probe=probe or None,
            **cost,
            blueprint=blueprint,
            training=asdict(recipe.resolved),
            epoch=best.number,
            validation=best.validation,
            settings=self.settings.model_dump(mode="json"),
        )


def _as_json(epoch: Epoch) -> dict[str, object]:
    return asdict(epoch) | {"loss": epoch.loss if math.isfinite(epoch.loss) else None}


def allocation_for(retrainings: Sequence[Retraining]) -> Allocation:
    """Sized for all of them, so that resuming with fewer left changes no thread count."""
    need = max(retraining.spec.bytes_needed for retraining in retrainings)
    return retrainings[0].context.hardware.allocate(
        len(retrainings), need, retrainings[0].settings.ranks
    )


def retrain_all(retrainings: Sequence[Retraining]) -> dict[Path, str]:
    """Trains side by side, in `claimed` folders. Returns why any of them, by folder, failed."""
    for line in dict.fromkeys(r.describe() for r in retrainings):
        terminal.note(line)
    by_data: dict[str, list[Retraining]] = {}
    for retraining in retrainings:
        images = f"{retraining.split.fingerprint()} {retraining.settings.zoom < 1}"
        by_data.setdefault(images, []).append(retraining)
    failures: dict[Path, str] = {}
    for group in by_data.values():
        for retraining, failure in _trained(
            group, allocation_for(retrainings), _labels(retrainings)
        ):
            if not failure and not retraining.is_finished:
                failure = retraining.store_model()
            if failure:
                failures[retraining.folder.path] = failure
                continue
            retraining.folder.mark(finished=True)
            retraining.checkpoint_path.unlink(missing_ok=True)
    return failures


def _trained(
    group: Sequence[Retraining], allocation: Allocation, labels: Mapping[Path, str]
) -> Iterator[tuple[Retraining, str | None]]:
    """Yields each once it has no epoch left, or with the reason that its worker gave up."""
    left = {retraining.folder.path: retraining.epochs_left() for retraining in group}
    for retraining in group:
        path, epochs = retraining.folder.path, retraining.settings.epochs
        done = epochs - left[path]
        terminal.note(f"{labels[path]} in {path}: {done} of {epochs} epochs are done")
        if not left[path]:
            del left[path]
            yield retraining, None
    if not left:
        return
    waiting = deque(retraining for retraining in group if retraining.folder.path in left)

    def work() -> Iterator[Assignment | None]:
        while left:
            while not waiting:
                yield None
            retraining = waiting.popleft()
            task = Train(retraining.spec)
            # The last few take turns, so that no worker is idle at the end.
            if allocation.workers < len(left) < 2 * allocation.workers:
                done = retraining.settings.epochs - left[retraining.folder.path]
                turn = retraining.settings.epochs // TURNS
                task = replace(task, stop_when=partial(_is_longer_than, done + turn))
            yield Assignment(retraining, task, retraining.checkpoint_path)

    recovered: set[Path] = set()

    def on_epoch(retraining: Retraining, epoch: Epoch) -> None:
        epochs = retraining.settings.epochs
        done = epoch.number - (epochs - left[retraining.folder.path])
        left[retraining.folder.path] = 0 if epoch.unfit == DIVERGED else epochs - epoch.number
        if epoch.collapse and retraining.folder.path not in recovered:
            recovered.add(retraining.folder.path)
            terminal.note(f"{labels[retraining.folder.path]}: {describe_recovery(epoch.collapse)}")
        add_epoch(
            retraining.context.curves, retraining.folder.path, epoch, labels[retraining.folder.path]
        )
        progress.finish(done, describe_epoch(labels[retraining.folder.path], epoch, epochs))

    total = sum(retraining.settings.epochs for retraining in group)
    pool = group[0].context.hardware.pool(allocation, group[0].arrays())
    with watching(pool, "Retraining", total, total - sum(left.values())) as progress:
        for retraining, result in drive(pool, work(), on_epoch):
            if left[retraining.folder.path] and not isinstance(result, Failure):
                waiting.append(retraining)
                continue
            del left[retraining.folder.path]
            yield retraining, result.reason if isinstance(result, Failure) else None


def _labels(retrainings: Sequence[Retraining]) -> dict[Path, str]:
    """Among several, each is named with its method, its seed and whatever else sets it apart."""
    if len(retrainings) == 1:
        return {retrainings[0].folder.path: retrainings[0].name}
    return {
        r.folder.path: ", ".join([r.name, r.settings.method, *r.remarks, f"seed {r.settings.seed}"])
        for r in retrainings
    }


def add_epoch(curves: Curves, folder: Path, epoch: Epoch, run: str) -> None:
    curves.add(
        folder, "training", epoch.number, {"loss": epoch.loss, "accuracy": epoch.accuracy}, run
    )
    curves.add(folder, "validation", epoch.number, epoch.validation, run)


def _is_longer_than(epochs: int, history: Sequence[Epoch]) -> bool:
    return len(history) > epochs


def describe_epoch(name: str, epoch: Epoch, epochs: int) -> str:
    scores = f"unfit: {epoch.unfit}" if epoch.unfit else terminal.accuracies(epoch.validation)
    line = f"{name} epoch {epoch.number}/{epochs}  loss {epoch.loss:.3f}"
    return f"{line}; validation {scores}" if scores else line
