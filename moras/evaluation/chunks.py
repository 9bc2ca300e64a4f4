"""An evaluation's work, in pieces that are stored as they finish."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fpbetter.recipe import Precision
from fpbetter.scoring import is_slow, passes, takes_precision, takes_restarts
from moras.settings.declarations import EvaluationOptions, ModelSettings
from moras.workers.hardware import Allocation, Hardware

# Fixed, so that neither workers nor a restart change a figure. The slowest attacks' are smaller on
# a CPU, where one takes minutes.
CHUNK_IMAGES, SLOW_CPU_CHUNK_IMAGES = 1024, 128
GRADIENT_PASS_COST = 2.5  # in forward passes


class Chunk(NamedTuple):
    attack: str  # or "clean"
    start: int
    stop: int
    restarts: int = 1
    scale: float = 1  # of epsilon
    precision: Precision = "fp32"  # of its gradients

    @property
    def in_fp32(self) -> "Chunk":
        return self._replace(precision="fp32")

    @property
    def name(self) -> str:
        return self.attack if self.scale == 1 else f"{self.attack}*{self.scale:g}"

    @property
    def image_cost(self) -> float:
        """In forward passes, for an image that withstands it."""
        forward, gradient = passes(self.attack)
        return self.restarts * (forward + GRADIENT_PASS_COST * gradient)

    @property
    def cost(self) -> float:
        return (self.stop - self.start) * self.image_cost


# Stands for the loss landscape and the examples, at about their cost.
ILLUSTRATION = Chunk("pgd-200", 0, 32, scale=0)


def chunks_for(
    attacks: Iterable[str],
    stop: int,
    device: str,
    restarts: int = 1,
    start: int = 0,
    precision: Precision = "fp32",
) -> list[Chunk]:
    chunks = []
    for attack in attacks:
        size = SLOW_CPU_CHUNK_IMAGES if device == "cpu" and is_slow(attack) else CHUNK_IMAGES
        tries = restarts if takes_restarts(attack) else 1
        own = precision if takes_precision(attack) else "fp32"
        chunks += [
            Chunk(attack, i, min(i + size, stop), tries, precision=own)
            for i in range(start, stop, size)
        ]
    return chunks


def evaluation_workers(hardware: Hardware, chunks: Sequence[Chunk], need: float) -> Allocation:
    """AutoAttack waits for its GPU all the time, and would wait for every neighbour's turn too."""
    return hardware.allocate(len(chunks), need, alone=any(is_slow(c.attack) for c in chunks))


def audit_images(settings: EvaluationOptions) -> int | None:
    """How many images AutoAttack starts on, if it only audits the margin attack."""
    return settings.audit_images if {"margin", "autoattack"} <= set(settings.attacks) else None


def asked_chunks(settings: ModelSettings, available: int, device: str) -> list[Chunk]:
    images, chunks = min(settings.test_images or available, available), []
    fewer = min(audit_images(settings) or settings.autoattack_images or images, images)
    for attack in ("clean", *settings.attacks):
        count = fewer if attack == "autoattack" else images
        chunks += chunks_for(
            [attack], count, device, settings.restarts, precision=settings.precision
        )
    return chunks
