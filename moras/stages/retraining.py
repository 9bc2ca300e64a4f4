"""A retraining: one architecture trained fully, with a checkpoint after every epoch."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from safetensors.torch import save

from fpbetter import Epoch
from fpbetter.training import best_epoch, tensor_group
from moras import terminal
from moras.config import Request
from moras.settings import RetrainSettings
from moras.stages.evaluating import Evaluation, check_test_images
from moras.stages.planning import Context, Resolved, check_network, describe_training, resolve
from moras.storage.checkpoint import read_checkpoint, unpack
from moras.storage.files import write_bytes, write_json
from moras.storage.folder import RUNS, RunFolder, default_name
from moras.storage.model import WEIGHT_FILES, ModelCard, StoredModel
from moras.tasks import Job, TrainEpoch, rough_bytes
from moras.workers.pool import Failure
from moras.workers.site import Team
from search_spaces import Architecture
from search_spaces.sizes import count_parameters


@dataclass(frozen=True)
class Retraining:
    context: Context
    resolved: Resolved[RetrainSettings]
    folder: RunFolder
    job: Job
    name: str

    @classmethod
    def plan(
        cls,
        architecture: Architecture,
        name: str,
        request: Request,
        context: Context,
        *,
        out: Path | None = None,
        search: Path | None = None,
    ) -> "Retraining":
        """Without `out`, the folder is keyed by genes, since names move."""
        dataset = context.dataset
        chosen = {"arch": str(architecture), "space": architecture.space}
        request = replace(request, given=request.given | chosen)
        parent, named = RUNS, request
        if search:  # whose folder already fixes the data, wherever that has moved
            parent, named = (
                search / "models",
                replace(request, given=request.given | {"data_dir": None}),
            )
        folder = RunFolder(out or parent / default_name("model", dataset.name, named), "model")
        resolved = resolve(RetrainSettings, "retrain", request, folder, context, architecture)
        check_test_images(request.given, dataset)
        folder.check(resolved.origin(resolved.split.fingerprint()))
        job = Job.of(architecture, resolved.settings, resolved.split.train, len(dataset.classes))
        check_network(job, resolved.split.train.pixels.shape[1:])
        return cls(context, resolved, folder, job, name)

    @property
    def settings(self) -> RetrainSettings:
        return self.resolved.settings

    @property
    def is_finished(self) -> bool:
        return (self.folder.path / "model.json").exists()

    @property
    def checkpoint_path(self) -> Path:
        return self.folder.path / "checkpoint.safetensors"

    def claimed(self) -> AbstractContextManager[None]:
        origin = self.resolved.origin(self.resolved.split.fingerprint())
        return self.folder.claimed(origin, self.context.site.describe())

    def team(self, side_by_side: int) -> Team:
        need = rough_bytes(self.job.blueprint, self.resolved.split.train, self.settings.batch_size)
        return self.context.site.team(side_by_side, need)

    def stored_progress(self) -> tuple[bytes | None, int]:
        """The checkpoint, if there is one, and the number of epochs left."""
        if self.is_finished:
            return None, 0
        if not self.checkpoint_path.exists():
            return None, self.settings.epochs
        checkpoint, values = read_checkpoint(self.checkpoint_path)
        return checkpoint, self.epochs_left(Epoch(**values["history"][-1]))

    def epochs_left(self, last: Epoch) -> int:
        return self.settings.epochs - last.number if math.isfinite(last.loss) else 0

    def store_model(self) -> str | None:
        """Turns the last checkpoint into the model's files; returns why not, if no epoch is fit."""
        tensors, values = unpack(self.checkpoint_path.read_bytes())
        path, history = self.folder.path, [Epoch(**epoch) for epoch in values["history"]]
        write_json(path / "history.json", [_as_json(epoch) for epoch in history])
        best = best_epoch(history)
        if best is None:
            return f"no epoch gave a fit model (the last: {history[-1].unfit})"
        for group, file_name in WEIGHT_FILES.items():
            write_bytes(path / file_name, save(tensor_group(tensors, group)))
        write_json(path / "split.json", self.resolved.split.image_hashes())
        write_json(path / "model.json", self._card(best).model_dump(mode="json"))
        return None

    def evaluation(self) -> Evaluation:
        model = StoredModel.open(self.folder.path, self.settings.checkpoint)
        model.card.name = self.name  # which may have moved since these genes were trained
        return Evaluation.plan(model, self.settings, self.folder.path, self.context)

    def _card(self, best: Epoch) -> ModelCard:
        recipe, blueprint = self.job.recipe, self.job.blueprint
        return ModelCard(
            name=self.name,
            genes=blueprint.architecture.genes,
            classes=self.context.dataset.classes,
            image_shape=self.resolved.split.train.pixels.shape[1:],
            parameters=count_parameters(self.job.new_model("cpu")),
            blueprint=blueprint,
            training=asdict(recipe) | {"label_smoothing": recipe.smoothing},
            epoch=best.number,
            validation=best.validation,
            settings=self.settings.model_dump(mode="json"),
        )


def _as_json(epoch: Epoch) -> dict[str, object]:
    return asdict(epoch) | {"loss": epoch.loss if math.isfinite(epoch.loss) else None}


def retrain_all(retrainings: Sequence[Retraining]) -> dict[str, str]:
    """Trains side by side, in `claimed` folders. Returns why any of them, by name, failed."""
    terminal.note(describe_training(retrainings[0].resolved, retrainings[0].context))
    failures = _train_epochs(retrainings)
    for retraining in retrainings:
        if retraining.name in failures:
            continue
        if not retraining.is_finished and (reason := retraining.store_model()):
            failures[retraining.name] = reason
            continue
        retraining.folder.mark(finished=True)
        retraining.checkpoint_path.unlink(missing_ok=True)
    return failures


def _train_epochs(retrainings: Sequence[Retraining]) -> dict[str, str]:
    first, epochs = retrainings[0], retrainings[0].settings.epochs
    tasks, left = [], 0
    for retraining in retrainings:
        checkpoint, own_left = retraining.stored_progress()
        terminal.note(
            f"{retraining.name} in {retraining.folder.path}: "
            f"{epochs - own_left} of {epochs} epochs are done"
        )
        left += own_left
        tasks += [(retraining, TrainEpoch(retraining.job, checkpoint))] if own_left else []
    failures: dict[str, str] = {}
    if not tasks:
        return failures
    # Sized for all of them, so that resuming with fewer left changes no thread count.
    team, total = first.team(len(retrainings)), epochs * len(retrainings)
    pool = first.context.site.pool(team, first.resolved.split.arrays())
    with terminal.watching(pool, "Retraining", total, total - left) as progress:
        for retraining, task in tasks:
            pool.submit(retraining, task)
        while pool.unfinished:
            retraining, result = pool.next_result()
            if isinstance(result, Failure):
                failures[retraining.name] = result.reason
                continue
            checkpoint, epoch = result
            write_bytes(retraining.checkpoint_path, checkpoint)
            if retraining.epochs_left(epoch):
                pool.submit(retraining, TrainEpoch(retraining.job, checkpoint))
            scores = (
                f"unfit: {epoch.unfit}" if epoch.unfit else terminal.accuracies(epoch.validation)
            )
            line = f"{retraining.name} epoch {epoch.number}/{epochs}  loss {epoch.loss:.3f}"
            progress.finish(1, f"{line}; validation {scores}")
    return failures
