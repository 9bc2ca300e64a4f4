"""An evaluation: a stored model under attack on test images, a chunk at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fpbetter.autoattack import autoattack_version
from fpbetter.scoring import check_attacks
from moras import terminal
from moras.config import Values, checked
from moras.data import Dataset, Labelled, Split
from moras.errors import InputError, as_input_error
from moras.jobs import Job, rough_bytes
from moras.settings import EvaluateSettings, RetrainSettings, Testing
from moras.stages.planning import Context
from moras.stages.transfer import transferred
from moras.storage.evaluations import Chunk, Evaluations
from moras.storage.files import FORMAT, short_hash
from moras.storage.folder import library_versions
from moras.storage.model import StoredModel
from moras.tasks import AttackChunk, AttackStoredSource, MakeTransferImages, attack_cost
from moras.workers.pool import Arrays, Failure

# Fixed, so that neither workers nor a restart change a figure. AutoAttack's are smaller on a CPU,
# where one takes minutes.
CHUNK_IMAGES, CPU_AUTOATTACK_CHUNK_IMAGES = 1024, 128
MOST_TRANSFERRED_VALUES = 500_000_000  # they are held in memory, as floats


def check_testing(settings: Testing, given: Values, scored: Labelled, classes: list[str]) -> None:
    """A preset's counts shrink to the images that there are; the user's own must be there."""
    kind = "test" if settings.split == "test" else "validation"
    if not len(scored):
        raise InputError("--split val needs a model with validation images")
    for name in ("test_images", "autoattack_images"):
        if (given.get(name) or 0) > len(scored):
            flag = name.replace("_", "-")
            raise InputError(
                f"--{flag} is {given[name]}, but there are {len(scored):,} {kind} images"
            )
    most = MOST_TRANSFERRED_VALUES // math.prod(scored.image_shape)
    if "transfer" in settings.attacks and len(scored[: settings.test_images]) > most:
        raise InputError(
            f"the transfer attack takes {most:,} such images at most; see --test-images"
        )
    if settings.transfer_from:
        if "transfer" not in settings.attacks:
            raise InputError("--transfer-from needs transfer among the --attacks")
        _check_model(StoredModel.open(settings.transfer_from), scored, classes)


def _check_model(model: StoredModel, scored: Labelled, classes: list[str]) -> None:
    model.module()  # damaged weights are reported now, not by a worker
    if classes != model.card.classes or scored.image_shape != model.card.image_shape:
        raise InputError(
            f"the model in {model.folder} was trained on other classes or another image size "
            "than those of the images here"
        )


def chunks_of(settings: Testing, available: int, device: str) -> list[Chunk]:
    images = min(settings.test_images or available, available)
    chunks = []
    for attack in ("clean", *settings.attacks):
        count, size = images, CHUNK_IMAGES
        if attack == "autoattack":
            count = min(settings.autoattack_images or images, images)
            size = CPU_AUTOATTACK_CHUNK_IMAGES if device == "cpu" else size
        chunks += [Chunk(attack, i, min(i + size, count)) for i in range(0, count, size)]
    return chunks


def cost(chunk: Chunk) -> float:
    return (chunk.stop - chunk.start) * attack_cost(chunk.attack)


@dataclass(frozen=True)
class Evaluation:
    context: Context
    settings: EvaluateSettings | RetrainSettings
    model: StoredModel
    out: Path
    scored: Labelled
    chunks: list[Chunk]

    @classmethod
    def plan(
        cls,
        model: StoredModel,
        settings: EvaluateSettings | RetrainSettings,
        out: Path,
        context: Context,
    ) -> "Evaluation":
        with as_input_error():
            check_attacks(settings.attacks)
        dataset = context.dataset
        scored = dataset.test if settings.split == "test" else _own_split(model, dataset).val
        _check_model(model, scored, dataset.classes)
        check_testing(settings, {}, scored, dataset.classes)
        chunks = chunks_of(settings, len(scored), context.site.device)
        evaluation = cls(context, settings, model, out, scored, chunks)
        if "transfer" in settings.attacks:
            evaluation.transfer_source()  # refuses now if the training images are absent
        return evaluation

    @cached_property
    def images(self) -> Labelled:
        return self.scored[: max(chunk.stop for chunk in self.chunks)]

    def store(self) -> Evaluations:
        """Chunks are filed under all that decides their outcome, so any evaluation reuses them."""
        settings, data = self.settings, self.scored.fingerprint()
        subject = [short_hash(self.model.weights), data, settings.epsilon, settings.seed]
        return Evaluations(self.out, subject, self._source_name)

    @cached_property
    def _source_name(self) -> str | None:
        settings = self.settings
        if "transfer" not in settings.attacks:
            return None
        if settings.transfer_from:
            source = StoredModel.open(settings.transfer_from)
            return f"{source.card.name} with weights {short_hash(source.weights)}"
        return f"{settings.transfer_source} after {settings.transfer_epochs} standard epoch(s)"

    @property
    def bytes_needed(self) -> float:
        return rough_bytes(self.model.card.blueprint, self.scored.image_shape, 0)

    def task(self, chunk: Chunk, transfer: str) -> AttackChunk:
        settings, model = self.settings, self.model
        return AttackChunk(
            model.card.blueprint, model.weights, settings.epsilon, settings.seed, chunk, transfer
        )

    def transfer_source(self) -> tuple[MakeTransferImages | AttackStoredSource, Arrays]:
        """A stored model, or one that learns from this model's training images, at its size."""
        card, settings, arrays = self.model.card, self.settings, self.images.arrays("test")
        if settings.transfer_from:
            source = StoredModel.open(settings.transfer_from)
            return AttackStoredSource(
                source.card.blueprint, source.weights, settings.epsilon
            ), arrays
        changes = {"epsilon": settings.epsilon, "seed": settings.seed}
        trained = checked(RetrainSettings, card.settings | changes)
        train = _own_split(self.model, self.context.dataset).train
        job = Job.of(card.blueprint.architecture, trained, train, len(card.classes))
        return MakeTransferImages.beside(job, settings, "test"), train.arrays("train") | arrays

    def transfer_images(self, threads: int) -> Arrays:
        """A model's two checkpoints share them."""
        task, arrays = self.transfer_source()
        settings, trained = self.settings, self.model.card.settings
        subject = [self._source_name, settings.epsilon, settings.seed, self.images.fingerprint()]
        path = self.out / "evaluations" / f"transfer-{short_hash([subject, trained])}.safetensors"
        return transferred(path, task, arrays, self.context.site, threads)

    def result(self, outcomes: dict[str, list[bool]]) -> dict[str, Any]:
        settings = self.settings
        seen_by_all = [all(image) for image in zip(*outcomes.values(), strict=False)]
        version = autoattack_version(len(self.model.card.classes))
        return {
            "format": FORMAT,
            "model": self.model.card.name,
            "epsilon": settings.epsilon,
            "checkpoint": settings.checkpoint,
            "split": settings.split,
            "images": len(outcomes["clean"]),
            "accuracy": {name: sum(right) / len(right) for name, right in outcomes.items()},
            "attack_images": {name: len(outcomes[name]) for name in settings.attacks},
            "worst_case": sum(seen_by_all) / len(seen_by_all),
            "worst_case_images": len(seen_by_all),
            "autoattack_version": version if "autoattack" in outcomes else None,
            "transfer_source": self._source_name,
            "seed": settings.seed,
            "weights": short_hash(self.model.weights),
            "dataset": settings.dataset,
            "data": self.images.fingerprint(),
            "hardware": self.context.site.describe(),
            "libraries": library_versions(),
        }


def _own_split(model: StoredModel, dataset: Dataset) -> Split:
    return dataset.split(model.card.settings["train_images"], model.card.settings["val_images"])


def evaluate_all(evaluations: Sequence[Evaluation]) -> list[dict[str, Any] | str]:
    """Evaluates models in locked folders, one to each. Gives each result, or why there is none."""
    by_images: dict[str, list[int]] = {}
    for i, evaluation in enumerate(evaluations):
        by_images.setdefault(evaluation.images.fingerprint(), []).append(i)
    results: dict[int, dict[str, Any] | str] = {}
    for members in by_images.values():
        group = [evaluations[i] for i in members]
        stores = [evaluation.store() for evaluation in group]
        failures = _attack_missing_chunks(group, stores)
        for place, (i, evaluation, store) in enumerate(zip(members, group, stores, strict=True)):
            if place in failures:
                results[i] = failures[place]
                continue
            outcomes = store.outcomes(evaluation.chunks)
            results[i] = store.publish(evaluation.result(outcomes), outcomes, evaluation.images)
    return [results[i] for i in sorted(results)]


def _attack_missing_chunks(
    evaluations: Sequence[Evaluation], stores: list[Evaluations]
) -> dict[int, str]:
    failures: dict[int, str] = {}
    first = evaluations[0]
    work = [(i, chunk) for i, evaluation in enumerate(evaluations) for chunk in evaluation.chunks]
    missing = [(i, chunk) for i, chunk in work if not stores[i].has(chunk)]
    if not missing:
        return failures
    team = first.context.site.team(len(work), max(e.bytes_needed for e in evaluations))
    arrays = first.images.arrays("test")
    for i in sorted({i for i, chunk in missing if chunk.attack == "transfer"}):
        arrays[f"transferred/{i}"] = evaluations[i].transfer_images(team.threads)["transferred"]
    terminal.note(
        f"Evaluating with {team}: {len(work) - len(missing)} of {len(work)} chunks are done"
    )
    total, left = (sum(cost(chunk) for _, chunk in part) for part in (work, missing))
    pool = first.context.site.pool(team, arrays)
    with terminal.watching(
        pool, "Evaluating", total, total - left, lambda k: cost(k[1])
    ) as progress:
        for i, chunk in sorted(missing, key=lambda key: -cost(key[1])):  # the long ones first
            pool.submit((i, chunk), evaluations[i].task(chunk, f"transferred/{i}"))
        while pool.unfinished:
            (i, chunk), right = pool.next_result()
            if isinstance(right, Failure):
                folder = evaluations[i].model.folder
                failures[i] = f"cannot evaluate {folder} under {chunk.attack}: {right.reason}"
            else:
                stores[i].add(chunk, right)
            progress.done += cost(chunk)
    return failures
