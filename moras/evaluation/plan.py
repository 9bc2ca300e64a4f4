"""One model under attack: what is to be done, and the result once it is."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fpbetter.autoattack import autoattack_version
from fpbetter.plugins import is_plugin
from fpbetter.scoring import UNBOUNDED, check_attacks
from moras.config import Values, checked
from moras.data import Labelled
from moras.errors import InputError, as_input_error
from moras.evaluation import checks
from moras.evaluation.accuracies import accuracy_figures
from moras.evaluation.chunks import Chunk, asked_chunks, chunks_for
from moras.evaluation.networks import StoredNetwork, code_fingerprint
from moras.evaluation.subjects import Subject, check_shape, own_images
from moras.evaluation.tasks import ILLUSTRATED_IMAGES, AttackChunk, AttackStoredSource, Illustrate
from moras.jobs import Job
from moras.settings import EvaluateSettings, RetrainSettings, Testing
from moras.stages.planning import Context
from moras.storage.evaluations import Evaluations
from moras.storage.files import FORMAT, short_hash
from moras.storage.folder import library_versions
from moras.storage.model import StoredModel
from moras.tasks import MakeTransferImages
from moras.workers.pool import Arrays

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
        source = StoredModel.open(settings.transfer_from)
        source.module()  # damaged weights are reported now, not by a worker
        check_shape(source, scored)
        if source.card.classes != classes:
            raise InputError(f"the model in {source.folder} was trained on other classes")


def planned_chunks(
    settings: EvaluateSettings | RetrainSettings, available: int, device: str
) -> tuple[list[Chunk], list[Chunk]]:
    """Of the attacks that were asked for, and of the checks."""
    asked = asked_chunks(settings, available, device)
    if not (settings.checks and settings.epsilon):
        return asked, []
    return asked, checks.check_chunks(max(chunk.stop for chunk in asked), settings.epsilon, device)


@dataclass(frozen=True)
class Evaluation:
    context: Context
    settings: EvaluateSettings | RetrainSettings
    subject: Subject
    out: Path
    asked: list[Chunk]
    checks: list[Chunk]

    @classmethod
    def plan(
        cls,
        subject: Subject,
        settings: EvaluateSettings | RetrainSettings,
        out: Path,
        context: Context,
    ) -> "Evaluation":
        with as_input_error():
            check_attacks(settings.attacks)
        check_testing(settings, {}, subject.scored, subject.classes)
        chunks = planned_chunks(settings, len(subject.scored), context.site.device)
        evaluation = cls(context, settings, subject, out, *chunks)
        if "transfer" in settings.attacks:
            evaluation.transfer_source()  # refuses now if the training images are absent
        return evaluation

    @cached_property
    def images(self) -> Labelled:
        return self.subject.scored[: max(chunk.stop for chunk in self.asked)]

    @property
    def chunks(self) -> list[Chunk]:
        return list(dict.fromkeys([*self.asked, *self.checks]))

    def store(self) -> Evaluations:
        """Chunks are filed under all that decides their outcome, so any evaluation reuses them."""
        settings, data = self.settings, self.subject.scored.fingerprint()
        subject = [self.subject.fingerprint, data, settings.epsilon, settings.seed]
        plugins = {name: code_fingerprint(name) for name in settings.attacks if is_plugin(name)}
        return Evaluations(self.out, subject, {"transfer": self._source_name, **plugins})

    def added(self, store: Evaluations) -> list[Chunk]:
        """What signs of masked gradients call for, once the other `chunks` are in the `store`."""
        asked = store.outcomes(self.asked)
        if not self.checks or not checks.signs_of_masking(store.outcomes(self.checks), asked):
            return []
        done = {*asked, "square"} if "autoattack" in asked else asked
        attacks = (name for name in checks.FOR_MASKED_GRADIENTS if name not in done)
        return chunks_for(attacks, min(map(len, asked.values())), self.context.site.device)

    def task(self, chunk: Chunk, transfer: str) -> AttackChunk:
        settings = self.settings
        return AttackChunk(self.subject.network, settings.epsilon, settings.seed, chunk, transfer)

    @property
    def illustration(self) -> Path:
        images = self.images[:ILLUSTRATED_IMAGES].fingerprint()
        key = short_hash([self.subject.fingerprint, images, self.settings.epsilon])
        return self.out / "evaluations" / f"illustration-{key}.safetensors"

    @property
    def illustrating(self) -> Illustrate:
        return Illustrate(self.subject.network, self.settings.epsilon)

    @cached_property
    def _source_name(self) -> str | None:
        settings = self.settings
        if "transfer" not in settings.attacks:
            return None
        if settings.transfer_from:
            source = StoredModel.open(settings.transfer_from)
            return f"{source.card.name} with weights {short_hash(source.weights)}"
        return f"{settings.transfer_source} after {settings.transfer_epochs} standard epoch(s)"

    def transfer_source(self) -> tuple[MakeTransferImages | AttackStoredSource, Arrays]:
        """A stored model, or one that learns from this model's training images, at its size."""
        model, settings, arrays = self.subject.stored, self.settings, self.images.arrays("test")
        if settings.transfer_from:
            source = StoredModel.open(settings.transfer_from)
            network = StoredNetwork(source.card.blueprint, source.weights)
            return AttackStoredSource(network, settings.epsilon), arrays
        if model is None:
            raise InputError(
                "a model from elsewhere needs --transfer-from, or the attack substitute"
            )
        changes = {"epsilon": settings.epsilon, "seed": settings.seed}
        trained, card = checked(RetrainSettings, model.card.settings | changes), model.card
        train = own_images(model, self.context.dataset, "train")
        job = Job.of(card.blueprint.architecture, trained, train, len(card.classes))
        return MakeTransferImages.beside(job, settings, "test"), train.arrays("train") | arrays

    @property
    def transfer_file(self) -> Path:
        """A model's two checkpoints share it."""
        settings, model = self.settings, self.subject.stored
        subject = [self._source_name, settings.epsilon, settings.seed, self.images.fingerprint()]
        key = short_hash([subject, model.card.settings if model else None])
        return self.out / "evaluations" / f"transfer-{key}.safetensors"

    def publish(self, store: Evaluations) -> dict[str, Any]:
        settings, subject = self.settings, self.subject
        asked, added = store.outcomes(self.asked), store.outcomes(self.added(store))
        within = [chunk for chunk in self.checks if chunk.scale <= 1 and chunk.attack != UNBOUNDED]
        result = {
            "format": FORMAT,
            "model": subject.name,
            "epsilon": settings.epsilon,
            "checkpoint": settings.checkpoint if subject.stored else None,
            "split": settings.split,
            "restarts": settings.restarts,
            **accuracy_figures(
                asked, added, store.outcomes(within), self.images.labels, subject.classes
            ),
            **self._checked(store),
            "autoattack_version": (
                autoattack_version(len(subject.classes)) if "autoattack" in asked else None
            ),
            "transfer_source": self._source_name,
            "seed": settings.seed,
            "weights": subject.fingerprint,
            "dataset": settings.dataset,
            "image_size": settings.image_size,
            "transfer_from": settings.transfer_from and str(settings.transfer_from),
            "data": self.images.fingerprint(),
            "hardware": self.context.site.describe(),
            "libraries": library_versions(),
        }
        return store.publish(result, asked | added, self.images)

    def _checked(self, store: Evaluations) -> dict[str, Any]:
        if not self.checks:
            return {"checks": None, "illustration": None}
        outcomes = store.outcomes(self.checks), store.outcomes(self.asked)
        return {
            "checks": checks.summary(*outcomes, self.checks, self.settings.epsilon),
            "illustration": self.illustration.relative_to(self.out).as_posix(),
        }
