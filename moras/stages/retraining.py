"""A retraining: one architecture trained fully, with a checkpoint after every epoch."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from safetensors.torch import save

from fpbetter import Epoch
from fpbetter.training import best_epoch, tensor_group
from moras import terminal
from moras.config import Request
from moras.data import Labelled
from moras.evaluation.plan import Evaluation, check_testing
from moras.evaluation.subjects import Subject
from moras.jobs import Job, rough_bytes
from moras.settings import RetrainSettings
from moras.stages.planning import Context, Resolved, check_network, describe_training, resolve
from moras.storage.checkpoint import read_checkpoint, unpack
from moras.storage.files import write_bytes, write_json
from moras.storage.folder import RUNS, RunFolder, default_name, nested_name
from moras.storage.model import CHECKPOINT_FILE, WEIGHT_FILES, ModelCard, StoredModel
from moras.storage.splits import write_split
from moras.tasks import TrainEpoch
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
        within: Path | None = None,
    ) -> "Retraining":
        """Without `out`, the folder is keyed by genes, since names move."""
        dataset = context.dataset
        chosen = {"arch": str(architecture), "space": architecture.space}
        request = replace(request, given=request.given | chosen)
        if within:
            out = within / "models" / nested_name("model", dataset.name, request)
        folder = RunFolder(out or RUNS / default_name("model", dataset.name, request), "model")
        resolved = resolve(RetrainSettings, "retrain", request, folder, context, architecture)
        split = resolved.split
        folder.check(resolved.origin(split.fingerprint()))
        job = Job.of(architecture, resolved.settings, split.train, len(dataset.classes))
        check_network(job, split.train.image_shape)
        retraining = cls(context, resolved, folder, job, name)
        check_testing(resolved.settings, request.given, retraining.scored, dataset.classes)
        return retraining

    @property
    def settings(self) -> RetrainSettings:
        return self.resolved.settings

    @property
    def scored(self) -> Labelled:
        return (
            self.resolved.split.val if self.settings.split == "val" else self.context.dataset.test
        )

    @property
    def is_finished(self) -> bool:
        return (self.folder.path / "model.json").exists()

    @property
    def checkpoint_path(self) -> Path:
        return self.folder.path / CHECKPOINT_FILE

    def claimed(self) -> AbstractContextManager[None]:
        origin = self.resolved.origin(self.resolved.split.fingerprint())
        return self.folder.claimed(origin, self.context.site.describe())

    @property
    def bytes_needed(self) -> float:
        shape = self.resolved.split.train.image_shape
        return rough_bytes(self.job.blueprint, shape, self.settings.batch_size)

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
        write_split(path, self.context.dataset, self.resolved.split)
        write_json(path / "model.json", self._card(best).model_dump(mode="json"))
        return None

    def evaluation(self, checkpoint: str | None = None) -> Evaluation:
        settings = self.settings.model_copy(update={"checkpoint": checkpoint} if checkpoint else {})
        model = StoredModel.open(self.folder.path, settings.checkpoint)
        model.card.name = self.name  # which may have moved since these genes were trained
        subject = Subject.of_stored(model, self.context.dataset, settings.split)
        return Evaluation.plan(subject, settings, self.folder.path, self.context)

    def _card(self, best: Epoch) -> ModelCard:
        recipe, blueprint = self.job.recipe, self.job.blueprint
        return ModelCard(
            name=self.name,
            genes=blueprint.architecture.genes,
            classes=self.context.dataset.classes,
            image_shape=self.resolved.split.train.image_shape,
            central_share=self.context.dataset.central_share,
            parameters=count_parameters(self.job.new_model("cpu")),
            blueprint=blueprint,
            training=asdict(recipe) | {"label_smoothing": recipe.smoothing},
            epoch=best.number,
            validation=best.validation,
            settings=self.settings.model_dump(mode="json"),
        )


def _as_json(epoch: Epoch) -> dict[str, object]:
    return asdict(epoch) | {"loss": epoch.loss if math.isfinite(epoch.loss) else None}


def team_for(retrainings: Sequence[Retraining]) -> Team:
    """Sized for all of them, so that resuming with fewer left changes no thread count."""
    need = max(retraining.bytes_needed for retraining in retrainings)
    return retrainings[0].context.site.team(len(retrainings), need)


def retrain_all(retrainings: Sequence[Retraining]) -> dict[Path, str]:
    """Trains side by side, in `claimed` folders. Returns why any of them, by folder, failed."""
    for line in dict.fromkeys(describe_training(r.resolved, r.context) for r in retrainings):
        terminal.note(line)
    by_data: dict[str, list[Retraining]] = {}
    for retraining in retrainings:
        by_data.setdefault(retraining.resolved.split.fingerprint(), []).append(retraining)
    failures: dict[Path, str] = {}
    for group in by_data.values():
        for retraining, failure in _trained(group, team_for(retrainings)):
            if not failure and not retraining.is_finished:
                failure = retraining.store_model()
            if failure:
                failures[retraining.folder.path] = failure
                continue
            retraining.folder.mark(finished=True)
            retraining.checkpoint_path.unlink(missing_ok=True)
    return failures


def _trained(group: Sequence[Retraining], team: Team) -> Iterator[tuple[Retraining, str | None]]:
    """Yields each once it has no epoch left, or with the reason that its worker gave up."""
    waiting: deque[Retraining] = deque()
    total = done = 0
    for retraining in group:
        epochs, left = retraining.settings.epochs, retraining.stored_progress()[1]
        path, total, done = retraining.folder.path, total + epochs, done + epochs - left
        terminal.note(f"{retraining.name} in {path}: {epochs - left} of {epochs} epochs are done")
        if left:
            waiting.append(retraining)
        else:
            yield retraining, None
    if not waiting:
        return
    pool = group[0].context.site.pool(team, group[0].resolved.split.arrays())
    with terminal.watching(pool, "Retraining", total, done) as progress:
        while waiting or pool.unfinished:
            # Taking turns evens out the end; the limit bounds the checkpoints held in memory.
            while waiting and pool.unfinished < 2 * team.workers:
                retraining = waiting.popleft()
                pool.submit(retraining, TrainEpoch(retraining.job, retraining.stored_progress()[0]))
            retraining, result = pool.next_result()
            if isinstance(result, Failure):
                yield retraining, result.reason
                continue
            checkpoint, epoch = result
            write_bytes(retraining.checkpoint_path, checkpoint)
            progress.finish(1, describe_epoch(retraining.name, epoch, retraining.settings.epochs))
            if retraining.epochs_left(epoch):
                pool.submit(retraining, TrainEpoch(retraining.job, checkpoint))
            else:
                yield retraining, None


def describe_epoch(name: str, epoch: Epoch, epochs: int) -> str:
    scores = f"unfit: {epoch.unfit}" if epoch.unfit else terminal.accuracies(epoch.validation)
    line = f"{name} epoch {epoch.number}/{epochs}  loss {epoch.loss:.3f}"
    return f"{line}; validation {scores}" if scores else line
