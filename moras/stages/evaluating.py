"""An evaluation: a stored model under attack on test images, a chunk at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fpbetter.autoattack import autoattack_version
from fpbetter.scoring import check_attacks
from moras import terminal
from moras.config import Values, checked
from moras.data import Dataset, Labelled
from moras.errors import InputError, RunError, as_input_error
from moras.settings import EvaluateSettings, RetrainSettings
from moras.stages.planning import Context
from moras.stages.transfer import transferred
from moras.storage.evaluations import Chunk, Evaluations
from moras.storage.files import FORMAT, short_hash
from moras.storage.folder import library_versions
from moras.storage.model import StoredModel
from moras.tasks import AttackChunk, Job, MakeTransferImages, attack_cost, rough_bytes
from moras.workers.pool import Arrays, Failure
from moras.workers.site import Team

# Fixed, so that neither workers nor a restart change a figure. AutoAttack's are smaller on a CPU,
# where one takes minutes.
CHUNK_IMAGES, CPU_AUTOATTACK_CHUNK_IMAGES = 1024, 128


def check_test_images(given: Values, dataset: Dataset) -> None:
    """A preset's counts shrink to the test split; the user's own must be there."""
    available = len(dataset.test)
    for name in ("test_images", "autoattack_images"):
        if (given.get(name) or 0) > available:
            flag = name.replace("_", "-")
            raise InputError(f"--{flag} is {given[name]}, but there are {available:,} test images")


def chunks_of(settings: EvaluateSettings | RetrainSettings, context: Context) -> list[Chunk]:
    images = min(settings.test_images or len(context.dataset.test), len(context.dataset.test))
    chunks = []
    for attack in ("clean", *settings.attacks):
        count, size = images, CHUNK_IMAGES
        if attack == "autoattack":
            count = min(settings.autoattack_images or images, images)
            size = CPU_AUTOATTACK_CHUNK_IMAGES if context.site.device == "cpu" else size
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
        model.module()  # damaged weights are reported now, not by a worker
        dataset, card = context.dataset, model.card
        if dataset.classes != card.classes or dataset.test.pixels.shape[1:] != card.image_shape:
            raise InputError(
                f"the model in {model.folder} was trained on other classes or another image size "
                f"than those of {dataset.name} here"
            )
        evaluation = cls(context, settings, model, out, chunks_of(settings, context))
        if "transfer" in settings.attacks:
            evaluation.transfer_source()  # refuses now if the training images are absent
        return evaluation

    @property
    def images(self) -> Labelled:
        return self.context.dataset.test[: max(chunk.stop for chunk in self.chunks)]

    def store(self) -> Evaluations:
        """Chunks are filed under all that decides their outcome, so any evaluation reuses them."""
        settings, data = self.settings, self.context.dataset.test.fingerprint()
        subject = [short_hash(self.model.weights), data, settings.epsilon, settings.seed]
        return Evaluations(self.out, subject, settings.transfer_epochs)

    def team(self, tasks: int) -> Team:
        return self.context.site.team(tasks, rough_bytes(self.model.card.blueprint, self.images, 0))

    def task(self, chunk: Chunk, transfer: str) -> AttackChunk:
        settings, model = self.settings, self.model
        return AttackChunk(
            model.card.blueprint, model.weights, settings.epsilon, settings.seed, chunk, transfer
        )

    def transfer_source(self) -> tuple[MakeTransferImages, Arrays]:
        """A source that learns from the model's own training images, at the model's size."""
        card, settings = self.model.card, self.settings
        changes = {"epsilon": settings.epsilon, "seed": settings.seed}
        trained = checked(RetrainSettings, card.settings | changes)
        train = self.context.dataset.split(trained.train_images, trained.val_images).train
        job = Job.of(card.blueprint.architecture, trained, train, len(card.classes))
        task = MakeTransferImages.beside(job, settings.transfer_epochs, "test")
        return task, train.arrays("train") | self.images.arrays("test")

    def transfer_images(self, threads: int) -> Arrays:
        task, arrays = self.transfer_source()
        key = short_hash([repr(task), short_hash(self.model.weights), self.images.fingerprint()])
        path = self.out / "evaluations" / f"transfer-{key}.safetensors"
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
            "images": len(outcomes["clean"]),
            "accuracy": {name: sum(right) / len(right) for name, right in outcomes.items()},
            "attack_images": {name: len(outcomes[name]) for name in settings.attacks},
            "worst_case": sum(seen_by_all) / len(seen_by_all),
            "worst_case_images": len(seen_by_all),
            "autoattack_version": version if "autoattack" in outcomes else None,
            "seed": settings.seed,
            "weights": short_hash(self.model.weights),
            "dataset": settings.dataset,
            "data": self.images.fingerprint(),
            "hardware": self.context.site.describe(),
            "libraries": library_versions(),
        }


def evaluate_all(evaluations: Sequence[Evaluation]) -> list[dict[str, Any]]:
    """Evaluates models that share their test images, in locked folders, and stores the results.

    If one cannot be evaluated, the others' results are stored before that is raised.
    """
    stores = [evaluation.store() for evaluation in evaluations]
    failures = _attack_missing_chunks(evaluations, stores)
    results = []
    for i, (evaluation, store) in enumerate(zip(evaluations, stores, strict=True)):
        if i not in failures:
            outcomes = store.outcomes(evaluation.chunks)
            results.append(store.publish(evaluation.result(outcomes), outcomes, evaluation.images))
    if failures:
        raise RunError("; ".join(failures.values()))
    return results


def _attack_missing_chunks(
    evaluations: Sequence[Evaluation], stores: list[Evaluations]
) -> dict[int, str]:
    failures: dict[int, str] = {}
    first = evaluations[0]
    work = [(i, chunk) for i, evaluation in enumerate(evaluations) for chunk in evaluation.chunks]
    missing = [(i, chunk) for i, chunk in work if not stores[i].has(chunk)]
    if not missing:
        return failures
    team, arrays = first.team(len(work)), first.images.arrays("test")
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
