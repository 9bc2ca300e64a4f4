"""One model under attack: what is to be done, and the result once it is."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from fpbetter.autoattack import autoattack_version
from fpbetter.plugins import is_plugin
from fpbetter.scoring import UNBOUNDED, check_attacks
from moras.data import Labelled
from moras.errors import InputError, as_input_error
from moras.evaluation import checks
from moras.evaluation.accuracies import accuracy_figures
from moras.evaluation.chunks import Chunk, asked_chunks, chunks_for
from moras.evaluation.networks import StoredNetwork, code_fingerprint
from moras.evaluation.result import EvaluationResult
from moras.evaluation.store import Evaluations
from moras.evaluation.targets import TargetModel, check_shape, own_images
from moras.evaluation.tasks import ILLUSTRATED_IMAGES, AttackChunk, AttackStoredSource, Illustrate
from moras.settings.declarations import EvaluateSettings, EvaluationOptions, RetrainSettings
from moras.settings.sources import Values, checked
from moras.storage.files import short_hash
from moras.storage.folder import library_versions
from moras.training.model import StoredModel
from moras.training.planning import Context
from moras.training.spec import TrainSpec
from moras.training.transfer import MakeTransferImages
from moras.workers.pool import Arrays

ModelSettings = EvaluateSettings | RetrainSettings

MAX_TRANSFERRED_VALUES = 500_000_000  # they are held in memory, as floats


def check_evaluation(
    settings: EvaluationOptions, given: Values, scored: Labelled, classes: list[str]
) -> None:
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
    most = MAX_TRANSFERRED_VALUES // math.prod(scored.image_shape)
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
    settings: ModelSettings, available: int, device: str
) -> tuple[list[Chunk], list[Chunk]]:
    """Of the attacks that were asked for, and of the checks."""
    asked = asked_chunks(settings, available, device)
    if not (settings.checks and settings.epsilon):
        return asked, []
    return asked, checks.check_chunks(max(chunk.stop for chunk in asked), settings.epsilon, device)


@dataclass(frozen=True)
class Evaluation:
    context: Context
    settings: ModelSettings
    target: TargetModel
    out: Path
    asked: list[Chunk]
    checks: list[Chunk]

    @classmethod
    def plan(
        cls, target: TargetModel, settings: ModelSettings, out: Path, context: Context
    ) -> Self:
        with as_input_error():
            check_attacks(settings.attacks)
        check_evaluation(settings, {}, target.scored, target.classes)
        chunks = planned_chunks(settings, len(target.scored), context.hardware.device)
        evaluation = cls(context, settings, target, out, *chunks)
        if "transfer" in settings.attacks:
            evaluation.transfer_source()  # refuses now if the training images are absent
        return evaluation

    @cached_property
    def images(self) -> Labelled:
        return self.target.scored[: max(chunk.stop for chunk in self.asked)]

    @property
    def chunks(self) -> list[Chunk]:
        return list(dict.fromkeys([*self.asked, *self.checks]))

    def store(self) -> Evaluations:
        """Chunks are filed under all that decides their outcome, so any evaluation reuses them."""
        settings, data = self.settings, self.target.scored.fingerprint()
        target = [self.target.fingerprint, data, settings.threat.key, settings.seed]
        plugins = {name: code_fingerprint(name) for name in settings.attacks if is_plugin(name)}
        return Evaluations(self.out, target, {"transfer": self._source_name, **plugins})

    def added(self, store: Evaluations) -> list[Chunk]:
        """What signs of masked gradients call for, once the other `chunks` are in the `store`."""
        asked = store.outcomes(self.asked)
        if not self.checks or not checks.signs_of_masking(store.outcomes(self.checks), asked):
            return []
        done = {*asked, "square"} if "autoattack" in asked else asked
        attacks = (name for name in checks.FOR_MASKED_GRADIENTS if name not in done)
        return chunks_for(attacks, min(map(len, asked.values())), self.context.hardware.device)

    def task(self, chunk: Chunk, transfer: str) -> AttackChunk:
        settings = self.settings
        return AttackChunk(self.target.network, settings.threat, settings.seed, chunk, transfer)

    @property
    def illustration(self) -> Path:
        images = self.images[:ILLUSTRATED_IMAGES].fingerprint()
        key = short_hash([self.target.fingerprint, images, self.settings.threat.key])
        return self.out / "evaluations" / f"illustration-{key}.safetensors"

    @property
    def illustrating(self) -> Illustrate:
        return Illustrate(self.target.network, self.settings.threat)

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
        model, settings, arrays = self.target.stored, self.settings, self.images.arrays("test")
        if settings.transfer_from:
            source = StoredModel.open(settings.transfer_from)
            network = StoredNetwork(source.card.blueprint, source.weights)
            return AttackStoredSource(network, settings.threat), arrays
        if model is None:
            raise InputError(
                "a model from elsewhere needs --transfer-from, or the attack substitute"
            )
        changes = {"epsilon": settings.epsilon, "seed": settings.seed}
        trained, card = checked(RetrainSettings, model.card.settings | changes), model.card
        train = own_images(model, self.context.dataset, "train")
        spec = TrainSpec.of(card.blueprint.architecture, trained, train, len(card.classes))
        return MakeTransferImages.beside(spec, settings, "test"), train.arrays("train") | arrays

    @property
    def transfer_file(self) -> Path:
        """A model's two checkpoints share it."""
        settings, model = self.settings, self.target.stored
        target = [self._source_name, settings.threat.key, settings.seed, self.images.fingerprint()]
        key = short_hash([target, model.card.settings if model else None])
        return self.out / "evaluations" / f"transfer-{key}.safetensors"

    def publish(self, store: Evaluations) -> EvaluationResult:
        settings, target = self.settings, self.target
        asked, added = store.outcomes(self.asked), store.outcomes(self.added(store))
        within = [chunk for chunk in self.checks if chunk.scale <= 1 and chunk.attack != UNBOUNDED]
        labels, checked = self.images.labels, store.outcomes(self.checks)
        version = autoattack_version(len(target.classes)) if "autoattack" in asked else None
        summary = checks.summary(checked, asked, self.checks, settings.epsilon) if checked else None
        repeated = {"epsilon", "split", "restarts", "seed", "dataset", "image_size"}
        result = EvaluationResult(
            self.out,
            **vars(accuracy_figures(asked, added, store.outcomes(within), labels, target.classes)),
            **settings.model_dump(mode="json", include={*repeated, "transfer_from"}),
            model=target.name,
            checkpoint=settings.checkpoint if target.stored else None,
            checks=summary,
            illustration=self.illustration.relative_to(self.out).as_posix() if checked else None,
            autoattack_version=version,
            transfer_source=self._source_name,
            weights=target.fingerprint,
            data=self.images.fingerprint(),
            hardware=self.context.hardware.describe(),
            libraries=library_versions(),
        )
        return store.publish(result, asked | added, self.images)
