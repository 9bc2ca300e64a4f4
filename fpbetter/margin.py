"""A targeted attack on the logit margin, after Gao et al. (2022): nearly AutoAttack, far sooner."""

import torch
from torch import Tensor

from fpbetter.attacks import Attack, Classifier, is_right, perturb, targeted_margin
from fpbetter.threat import Threat

TARGETS = 4
TOWARDS_A_TARGET = Attack(20, 2.0, random_start=False, loss=targeted_margin, decays=True)


def margin_attack(
    model: Classifier, x: Tensor, labels: Tensor, threat: Threat, batch_size: int
) -> Tensor:
    """Aims at each of the likeliest wrong classes in turn, until an image is misclassified."""

    def logits_of(images: Tensor) -> Tensor:
        return torch.cat([model(batch) for batch in images.split(batch_size)])

    rivals = logits_of(x).scatter(1, labels[:, None], -torch.inf)
    adversarial, rows = x.clone(), torch.arange(len(x), device=x.device)
    for targets in rivals.topk(min(TARGETS, rivals.shape[1] - 1)).indices.T:
        adversarial[rows] = perturb(
            model,
            x[rows],
            labels[rows],
            TOWARDS_A_TARGET,
            threat,
            stop_when_fooled=True,
            batch_size=batch_size,
            targets=targets[rows],
        )
        rows = rows[is_right(logits_of(adversarial[rows]), labels[rows])]
        if not len(rows):
            break
    return adversarial
