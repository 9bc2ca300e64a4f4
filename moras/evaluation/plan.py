"""One model under attack: what is to be done, and the result once it is."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fpbetter.autoattack import autoattack_version
from fpbetter.plugins import is_plugin
from fpbetter.scoring import UNBOUNDED, check_attacks
from moras.data import Labelled
from moras.errors import InputError, as_input_error
from moras.evaluation import checks
from moras.evaluation.accuracies import accuracy_figures, attacked_images, standing
from moras.evaluation.chunks import Chunk, asked_chunks, audit_images, chunks_for
from moras.evaluation.networks import StoredNetwork
from moras.evaluation.refusals import check_evaluation
from moras.evaluation.result import EvaluationResult
from moras.evaluation.scored import own_images
from moras.evaluation.store import Evaluations, broken_before, evaluated_in
from moras.evaluation.targets import TargetModel
from moras.evaluation.tasks import ILLUSTRATED_IMAGES, AttackChunk, AttackStoredSource, Illustrate
from moras.settings.declarations import EvaluateSettings, ModelSettings, RetrainSettings
from moras.settings.sources import checked
from moras.storage.files import read_arrays, short_hash
from moras.storage.fingerprints import plugin_fingerprint
from moras.storage.folder import library_versions
from moras.training.context import Context
from moras.training.model import StoredModel
from moras.training.spec import TrainSpec
from moras.training.transfer import MakeTransferImages
from moras.workers.pool import Arrays


def planned_chunks(
    settings: ModelSettings, available: int, device: str
) -> tuple[list[Chunk], list[Chunk]]:
    """Of the attacks that were asked for, and of the checks."""
    asked = asked_chunks(settings, available, device)
    if not (settings.checks and settings.epsilon):
        return asked, []
    checked = checks.check_chunks(max(chunk.stop for chunk in asked), settings.threat, device)
    return [chunk.in_fp32 if chunk.in_fp32 in checked else chunk for chunk in asked], checked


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
        check_evaluation(settings, {}, target.scored.images, target.classes)
        asked, checked = planned_chunks(
            settings, len(target.scored.images), context.hardware.device
        )
        # The checks would take randomness for masked gradients.
        checked = [] if target.network.quirks.is_random else checked
        evaluation = cls(context, settings, target, out, asked, checked)
        if "transfer" in settings.attacks:
            evaluation.transfer_source()  # refuses now if the training images are absent
        return evaluation

    @cached_property
    def images(self) -> Labelled:
        return self.target.scored.images[: max(chunk.stop for chunk in self.asked)]

    @property
    def chunks(self) -> list[Chunk]:
        return list(dict.fromkeys([*self.asked, *self.checks]))

    def store(self) -> Evaluations:
        """Chunks are filed under all that decides their outcome, so any evaluation reuses them."""
        settings, data = self.settings, self.target.scored.images.fingerprint()
        target = [self.target.fingerprint, data, settings.threat.key, settings.seed]
        plugins = {name: plugin_fingerprint(name) for name in settings.attacks if is_plugin(name)}
        return Evaluations(self.out, target, {"transfer": self._source_name, **plugins})

    def _added(self, store: Evaluations) -> list[Chunk]:
        """What masked gradients call for."""
        asked = store.outcomes(self.asked)
        is_masked = self.checks and checks.signs_of_masking(store.outcomes(self.checks), asked)
        if not self.settings.epsilon or (
            self.target.network.quirks.has_gradients and not is_masked
        ):
            return []
        count = attacked_images(asked)
        done = {*asked, "square"} if len(asked.get("autoattack", ())) == count else asked
        attacks = (name for name in checks.FOR_MASKED_GRADIENTS if name not in done)
        return chunks_for(attacks, count, self.context.hardware.device)

    def _audited(self, store: Evaluations, added: list[Chunk]) -> list[Chunk]:
        """AutoAttack's images double for as long as it breaks some that the rest left standing."""
        last = [chunk for chunk in self.asked if chunk.attack == "autoattack"]
        if not audit_images(self.settings):
            return []
        left = self._standing(store, [chunk for chunk in self.asked if chunk not in last], added)
        further: list[Chunk] = []
        while all(map(store.has, last)) and (stop := last[-1].stop) < len(left):
            right = np.array(store.outcomes(last)["autoattack"])
            if not (left[last[0].start : stop] & ~right).any():
                break
            device = self.context.hardware.device
            last = chunks_for(["autoattack"], min(2 * stop, len(left)), device, start=stop)
            further += last
        return further

    def follow_ups(self, store: Evaluations) -> list[Chunk]:
        """What the outcomes in the `store` call for. It must hold the `chunks`."""
        added = self._added(store)
        return added + self._audited(store, added) if all(map(store.has, added)) else added

    def _standing(self, store: Evaluations, *parts: list[Chunk]) -> NDArray[np.bool_]:
        """Which images neither these attacks nor a check within epsilon broke."""
        within = [chunk for chunk in self.checks if chunk.scale <= 1 and chunk.attack != UNBOUNDED]
        each = [standing(store.outcomes(part), len(self.images)) for part in (*parts, within)]
        return np.asarray(np.all(each, 0))

    @property
    def batch_size(self) -> int | None:
        return self.settings.batch_size if isinstance(self.settings, EvaluateSettings) else None

    def task(self, chunk: Chunk, transfer: str) -> AttackChunk:
        settings = self.settings
        return AttackChunk(
            self.target.network, settings.threat, settings.seed, chunk, transfer, self.batch_size
        )

    @property
    def illustration(self) -> Path:
        images = self.images[:ILLUSTRATED_IMAGES].fingerprint()
        key = short_hash([self.target.fingerprint, images, self.settings.threat.key])
        return self.out / "evaluations" / f"illustration-{key}.safetensors"

    @property
    def is_illustrated(self) -> bool:
        return bool(read_arrays(self.illustration))

    @property
    def illustrating(self) -> Illustrate:
        return Illustrate(self.target.network, self.settings.threat, self.batch_size)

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
        changes = settings.model_dump(include={"norm", "epsilon", "seed"})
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
        settings, target, images = self.settings, self.target, self.images
        added = self._added(store)
        attacks = self.asked + self._audited(store, added)
        asked, checked = store.outcomes(attacks), store.outcomes(self.checks)
        now = self._standing(store, attacks, added)[: attacked_images(asked)]
        homes = {self.out, target.stored.folder if target.stored else self.out}
        homes |= evaluated_in(target.fingerprint, self.out)
        seed = settings.seed if target.network.quirks.is_random else None
        broken = broken_before(homes, target.fingerprint, settings.threat, seed)
        names = zip(images.hex_hashes(), map(str, images.labels), strict=True)
        worst = now & np.array([name not in broken for name in names])[: len(now)]
        figures = accuracy_figures(
            asked, store.outcomes(added), worst, images.labels, target.classes
        )
        version = autoattack_version(len(target.classes)) if "autoattack" in asked else None
        summary = checks.summary(checked, asked, self.checks, settings.epsilon) if checked else None
        repeated = {"epsilon", "split", "restarts", "seed", "dataset", "image_size"}
        result = EvaluationResult(
            self.out,
            **vars(figures),
            **settings.model_dump(mode="json", include={*repeated, "transfer_from"}),
            model=target.name,
            norm=settings.threat.norm,
            checkpoint=settings.checkpoint if target.stored else None,
            image_shape=images.image_shape,
            classes=settings.classes,
            scored=target.scored.source,
            left_out=target.scored.left_out,
            broken_earlier=int((now & ~worst).sum()),
            clipped=store.clipped(attacks),
            has_gradients=target.network.quirks.has_gradients,
            is_random=target.network.quirks.is_random,
            checks=summary,
            illustration=self.illustration.relative_to(self.out).as_posix() if checked else None,
            autoattack_version=version,
            transfer_source=self._source_name,
            weights=target.fingerprint,
            data=images.fingerprint(),
            hardware=self.context.hardware.describe(),
            libraries=library_versions(),
        )
        outcomes = asked | store.outcomes(added) | {"worst_case": worst.tolist()}
        return store.publish(result, outcomes, images)
