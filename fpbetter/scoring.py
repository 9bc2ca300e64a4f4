"""Which images a model gets right, clean and under attack."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fpbetter import substitute
from fpbetter.attacks import (
    ATTACKS,
    Attack,
    count_in,
    is_right,
    log_odds,
    logits_and_gradient,
    named_attack,
    pgd_steps,
    require_finite,
)
from fpbetter.autoattack import SQUARE_QUERIES, autoattack
from fpbetter.batching import GPU_BATCH, in_batches, logits_of, scoring_batch_size, within_memory
from fpbetter.blocks import is_built_in
from fpbetter.images import AnyImages, Images, loaded
from fpbetter.margin import GRADIENT_PASSES, TARGETS, margin_attack
from fpbetter.plugins import find_plugin, is_plugin
from fpbetter.precision import attacks_in_bf16
from fpbetter.recipe import Precision
from fpbetter.runtime import derive_seed, device_of, evaluating
from fpbetter.threat import Threat, ThreatOrEpsilon
from fpbetter.victim import Victim

ATTACK_NAMES = (*ATTACKS, "margin", "transfer", "substitute", "square", "autoattack")
# It ignores epsilon, and walks from the image itself until the model is wrong.
UNBOUNDED, UNBOUNDED_WALK, ANY_DISTANCE = "unbounded", Attack(100, 0.02, random_start=False), 0.999
MAX_LOSS = 3
MIN_REPLAYED_STEPS = 20  # fewer do not repay a capture
VALUES_IN_A_GROUP = 8_000_000  # of the images whose survivors are packed into batches together


# Raise an attack's number when a change alters its outcomes, so that stored ones are not reused.
VERSIONS = dict.fromkeys((*ATTACK_NAMES, UNBOUNDED), 1)


class LeftTheBall(UserWarning):
    """A user's attack moved an image further than epsilon, so its images were clipped."""


def square_queries(name: str) -> int | None:
    return SQUARE_QUERIES if name == "square" else count_in(name, "square")


def attack_version(name: str) -> int:
    return VERSIONS.get(name.partition("-")[0], 1)


def is_signed(name: str) -> bool:
    return name in ATTACKS or bool(pgd_steps(name))


def takes_precision(name: str) -> bool:
    """Whether its gradients may be in bf16."""
    return is_signed(name) or name == "margin"


def check_attacks(names: Iterable[str]) -> None:
    for name in names:
        if is_plugin(name):
            find_plugin(name)
        elif name not in ATTACK_NAMES and not pgd_steps(name) and not square_queries(name):
            choices = ", ".join([*ATTACK_NAMES, "pgd-K", "square-K"])
            raise ValueError(f"unknown attack {name!r}; choose from {choices} or module:function")


def takes_restarts(name: str) -> bool:
    return is_plugin(name) or (is_signed(name) and named_attack(name).random_start)


def passes(name: str) -> tuple[int, int]:
    """The forward-only and the gradient passes spent on an image that withstands an attack."""
    if name == "autoattack":  # APGD: 10 x 100 steps; FAB: 9 x 100, two passes each; then Square
        return 900 + SQUARE_QUERIES, 1900
    if name in ("clean", "transfer", "substitute"):
        return (substitute.STEPS if name == "substitute" else 1), 0
    if name == "margin":
        return 1 + TARGETS, GRADIENT_PASSES
    if queries := square_queries(name):
        return queries, 0
    return 1, named_attack(name).steps if is_signed(name) else 20  # a guess for the others


def _image_shape(images: AnyImages) -> Sequence[int]:
    return images[:1].to("cpu").pixels.shape[1:]


def _batch_size(model: nn.Module, images: AnyImages) -> int:
    return scoring_batch_size(device_of(model).type, _image_shape(images))


def _batches(model: nn.Module, images: AnyImages) -> Iterator[Images]:
    rows = torch.arange(len(images)).split(_batch_size(model, images))
    return loaded(images, rows, device_of(model))


def predictions(model: nn.Module, images: AnyImages) -> Tensor:
    with evaluating(model, seed=0):
        logits = (logits_of(model, batch.floats()) for batch in _batches(model, images))
        return torch.cat([require_finite(each).argmax(1) for each in logits]).cpu()


@torch.inference_mode(False)
def outcomes(
    model: nn.Module,
    images: AnyImages,
    attacks: Sequence[str],
    epsilon: ThreatOrEpsilon,
    *,
    seed: int = 0,
    transferred: Tensor | None = None,
    restarts: int = 1,
    precision: Precision = "fp32",
    clean: Tensor | None = None,
) -> dict[str, Tensor]:
    """For `clean` and each attack, whether each image is right, clean and at every iterate.

    The attack `transfer` scores `transferred`, which `transfer_images` makes. With the
    `precision` auto, gradients may be in bf16, but images are still judged in fp32.
    `clean` has the clean outcomes, if an earlier call has given them.
    """
    attacks = [attacks] if isinstance(attacks, str) else attacks
    check_attacks(name for name in attacks if name != UNBOUNDED)
    threat = Threat.of(epsilon)
    images.check_range()
    if "transfer" in attacks and transferred is None:
        raise ValueError("the attack 'transfer' needs the images that transfer_images makes")
    results = {
        "clean": predictions(model, images) == images.labels.cpu() if clean is None else clean
    }
    bf16 = attacks_in_bf16(model, precision, _image_shape(images))
    for name in (name for name in attacks if name not in results):
        right = results[name] = results["clean"].clone()
        targets = images
        if name == "transfer" and transferred is not None:
            targets = Images(transferred, images.labels)
        size = _group_size(model, images, name)
        with evaluating(model, derive_seed(seed, name)):
            for _ in range(restarts if takes_restarts(name) else 1):
                for rows in right.nonzero()[:, 0].split(size) if right.any() else ():
                    right[rows] = _withstands(model, targets[rows], name, threat, bf16)
    return {name: results[name] for name in ("clean", *attacks)}


def _group_size(model: nn.Module, images: AnyImages, name: str) -> int:
    batch = _batch_size(model, images)
    if not takes_precision(name):
        return _one_batch(model, name) or batch
    return batch * max(1, VALUES_IN_A_GROUP // (batch * math.prod(_image_shape(images))))


def _one_batch(model: nn.Module, name: str) -> int | None:
    """AutoAttack waits for a GPU as often for a few images as for many, even for large ones."""
    return GPU_BATCH if is_slow(name) and device_of(model).type != "cpu" else None


def _withstands(
    model: nn.Module, images: AnyImages, name: str, threat: Threat, bf16: bool
) -> Tensor:
    group = images.to(device_of(model))
    attacked = adversarial_images(model, group.floats(), group.labels, name, threat, bf16=bf16)
    return is_right(logits_of(model, attacked), group.labels).cpu()


def adversarial_images(
    model: nn.Module, x: Tensor, labels: Tensor, name: str, threat: Threat, *, bf16: bool = False
) -> Tensor:
    if name == "transfer":  # these were made beforehand
        return x
    if name == "substitute":
        return substitute.substitute_attack(partial(logits_of, model), x, labels, threat)

    def attacked(size: int) -> Tensor:
        in_bf16 = bf16 and takes_precision(name)
        repays = passes(name)[1] * math.ceil(len(x) / size) >= MIN_REPLAYED_STEPS
        victim = Victim(model, size, bf16=in_bf16, replays=is_built_in(model) and repays)
        if name == "margin":
            return margin_attack(victim, x, labels, threat)
        if name == UNBOUNDED:
            return victim.attacked(x, labels, UNBOUNDED_WALK, Threat("linf", ANY_DISTANCE))
        if is_signed(name):
            return victim.attacked(x, labels, named_attack(name), threat)
        attack = (
            partial(_plugged_in, name, model)
            if is_plugin(name)
            else partial(autoattack, victim.logits, square_queries=square_queries(name))
        )
        batches = zip(x.split(size), labels.split(size), strict=True)
        return torch.cat([attack(images, own, threat) for images, own in batches])

    return within_memory(model, x, attacked, _one_batch(model, name))


def _plugged_in(name: str, model: nn.Module, x: Tensor, labels: Tensor, threat: Threat) -> Tensor:
    with torch.enable_grad():
        made = find_plugin(name)(model, x.clone(), labels.clone(), threat.epsilon)
    if not isinstance(made, Tensor) or made.shape != x.shape:
        raise ValueError(f"{name} must return a tensor of the images' shape")
    made = require_finite(made.detach().to(x), f"images from {name}").clamp(0, 1)
    if not torch.allclose(made, clipped := threat.project(made, x), atol=1e-6):
        warnings.warn(f"{name} went beyond epsilon, and was clipped", LeftTheBall, stacklevel=2)
    return clipped


def _after_fgsm(model: nn.Module, batch: Images, threat: Threat) -> tuple[Tensor, Tensor]:
    """The clean logits, and the attacked images."""
    x = batch.floats()

    def in_parts(size: int) -> list[tuple[Tensor, Tensor]]:
        batched = partial(in_batches, model, size)
        parts = zip(x.split(size), batch.labels.split(size), strict=True)
        return [logits_and_gradient(batched, log_odds, *part) for part in parts]

    logits, gradient = map(torch.cat, zip(*within_memory(model, x, in_parts), strict=True))
    return require_finite(logits), threat.project(x + threat.step(gradient), x)


def transfer_images(source: nn.Module, images: AnyImages, epsilon: ThreatOrEpsilon) -> Tensor:
    """FGSM images of `source`, to be scored on other models."""
    images.check_range()
    with evaluating(source, seed=0):
        made = (_after_fgsm(source, b, Threat.of(epsilon))[1] for b in _batches(source, images))
        return torch.cat([batch.cpu() for batch in made])


def is_slow(attack: str) -> bool:
    """Whether it queries each image thousands of times."""
    return passes(attack)[0] >= 1000


def mean_losses(model: nn.Module, images: AnyImages, threat: Threat) -> dict[str, float]:
    """Cross-entropy, clean and under FGSM, which varies less by chance than accuracy does.

    Each class counts alike, and no image for more than a few times a guess's loss.
    """
    losses = []
    with evaluating(model, seed=0):
        for batch in _batches(model, images):
            clean, attacked = _after_fgsm(model, batch, threat)
            logits = (clean, logits_of(model, attacked))
            both = (F.cross_entropy(each, batch.labels, reduction="none") for each in logits)
            losses.append(torch.stack(list(both)).clamp(max=MAX_LOSS * math.log(clean.shape[1])))
    weights = 1 / images.labels.cpu().bincount()[images.labels.cpu()]
    means = require_finite(torch.cat(losses, 1)).cpu() @ weights / weights.sum()
    return dict(zip(("clean", "fgsm"), means.tolist(), strict=True))
