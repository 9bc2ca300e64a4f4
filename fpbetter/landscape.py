"""The loss around images, which is smooth for a robust model and jagged for a collapsed one."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fpbetter.attacks import named_attack, perturb
from fpbetter.batching import in_batches, logits_of, within_memory
from fpbetter.images import AnyImages
from fpbetter.runtime import device_of, evaluating
from fpbetter.threat import Threat, ThreatOrEpsilon


def loss_landscape(
    model: nn.Module, images: AnyImages, epsilon: ThreatOrEpsilon, points: int = 11
) -> Tensor:
    """The mean cross-entropy on a grid from -1 to 1 times two perturbations of each image.

    Rows go along PGD-100's, and columns along a Rademacher one of size epsilon.
    """
    batch = images.to(device_of(model))
    x, labels, shares = batch.floats(), batch.labels, torch.linspace(-1, 1, points).tolist()

    def attacked(size: int) -> Tensor:
        batched, attack = partial(in_batches, model, size), named_attack("pgd-100")
        batches = zip(x.split(size), labels.split(size), strict=True)
        return torch.cat([perturb(batched, *batch, attack, epsilon) for batch in batches])

    with evaluating(model, seed=0):
        adversarial = within_memory(model, x, attacked) - x
        random = Threat.of(epsilon).sample_edge(x)
        moved = ((x + a * adversarial + r * random).clamp(0, 1) for a in shares for r in shares)
        losses = torch.stack([F.cross_entropy(logits_of(model, point), labels) for point in moved])
    return losses.view(points, points).cpu()
