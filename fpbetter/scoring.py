"""Which images a model gets right, clean and under attack."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from fpbetter.attacks import (
    ATTACKS,
    check_epsilon,
    is_right,
    named_attack,
    perturb,
    pgd_steps,
    require_finite,
)
from fpbetter.autoattack import autoattack
from fpbetter.images import AnyImages, Images
from fpbetter.runtime import derive_seed, device_of, evaluating

ATTACK_NAMES = (*ATTACKS, "transfer", "autoattack")


def check_attacks(names: Iterable[str]) -> None:
    for name in names:
        if name not in ATTACK_NAMES and not pgd_steps(name):
            choices = ", ".join(ATTACK_NAMES)
            raise ValueError(f"unknown attack {name!r}; choose from {choices}, pgd-K")


def passes(name: str) -> tuple[int, int]:
    """The forward-only and the gradient passes spent on an image that withstands an attack."""
    if name == "autoattack":  # APGD: 10 x 100 steps; FAB: 9 x 100, two passes each; Square: 5,000
        return 5900, 1900
    return (1, 0) if name in ("clean", "transfer") else (1, named_attack(name).steps)


def scoring_batch_size(model: nn.Module) -> int:
    return 256 if device_of(model).type == "cuda" else 128


def predictions(model: nn.Module, images: AnyImages) -> Tensor:
    size, device = scoring_batch_size(model), device_of(model)
    with evaluating(model, seed=0):
        batches = (images[i : i + size].to(device) for i in range(0, len(images), size))
        return torch.cat([require_finite(model(b.floats())).argmax(1) for b in batches]).cpu()


@torch.inference_mode(False)
def outcomes(
    model: nn.Module,
    images: AnyImages,
    attacks: Sequence[str],
    epsilon: float,
    *,
    seed: int = 0,
    transferred: Tensor | None = None,
) -> dict[str, Tensor]:
    """For `clean` and each attack, whether each image is right, clean and at every iterate.

    The attack `transfer` scores `transferred`, which `transfer_images` makes.
    """
    attacks = [attacks] if isinstance(attacks, str) else attacks
    check_attacks(attacks)
    check_epsilon(epsilon)
    images.check_range()
    if "transfer" in attacks and transferred is None:
        raise ValueError("the attack 'transfer' needs the images that transfer_images makes")
    clean = predictions(model, images) == images.labels.cpu()
    results = {"clean": clean}
    targets, size = clean.nonzero()[:, 0], scoring_batch_size(model)
    for name in attacks:
        if name == "transfer" and transferred is not None:
            moved = Images(transferred, images.labels)
            results[name] = clean & (predictions(model, moved) == images.labels.cpu())
            continue
        results[name] = clean.clone()
        with evaluating(model, derive_seed(seed, name)):
            for start in range(0, len(targets), size):
                rows = targets[start : start + size]
                results[name][rows] = _withstands(model, images[rows], name, epsilon)
    return results


def _withstands(model: nn.Module, images: AnyImages, name: str, epsilon: float) -> Tensor:
    batch = images.to(device_of(model))
    x, labels = batch.floats(), batch.labels
    if name == "autoattack":
        adversarial = autoattack(model, x, labels, epsilon)
    else:
        adversarial = perturb(model, x, labels, named_attack(name), epsilon, stop_when_fooled=True)
    return is_right(model(adversarial), labels).cpu()


def transfer_images(source: nn.Module, images: AnyImages, epsilon: float) -> Tensor:
    """FGSM images of `source`, to be scored on other models."""
    images.check_range()
    size, made = scoring_batch_size(source), []
    with evaluating(source, seed=0):
        for start in range(0, len(images), size):
            batch = images[start : start + size].to(device_of(source))
            x = batch.floats()
            require_finite(source(x))
            made.append(perturb(source, x, batch.labels, ATTACKS["fgsm"], epsilon).cpu())
    return torch.cat(made)
