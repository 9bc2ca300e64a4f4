"""A targeted attack on the logit margin, after Gao et al. (2022): nearly AutoAttack, far sooner."""

import torch
from torch import Tensor

from fpbetter.attacks import Attack, is_right, leads_of_rivals, targeted_margin
from fpbetter.threat import Threat
from fpbetter.victim import Victim

TARGETS, TARGETS_OF_A_RETRY = 4, 9
TOWARDS_A_TARGET = Attack(20, 2.0, random_start=False, loss=targeted_margin, decays=True)
RETRY = Attack(30, 1.5, random_start=True, loss=targeted_margin, decays=True)
FIRST_RETRIED_SHARE, MIN_RETRIED, WORTHWHILE_SHARE = 1 / 16, 8, 1 / 16
GRADIENT_PASSES = TARGETS * TOWARDS_A_TARGET.steps + round(
    FIRST_RETRIED_SHARE * TARGETS_OF_A_RETRY * RETRY.steps
)


def margin_attack(victim: Victim, x: Tensor, labels: Tensor, threat: Threat) -> Tensor:
    """Aims at each of the likeliest wrong classes in turn, until an image is misclassified.

    The images that came closest are then tried harder, in fp32. If that pays, as it does on a
    collapsed model, twice as many are, and so on.
    """

    def aim(rows: Tensor, targets: Tensor, attack: Attack) -> None:
        """`targets` has a row for each image. All of them are attacked in one go."""
        each, goals = rows.repeat_interleave(targets.shape[1]), targets.flatten()
        tried = victim.attacked(
            x[each], labels[each], attack, threat, goals, in_fp32=attack is RETRY
        )
        logits = victim.logits(tried)
        leads = -leads_of_rivals(logits, labels[each]).amax(1)
        leads.masked_fill_(~is_right(logits, labels[each]), -torch.inf)
        least, best = leads.view(targets.shape).min(1)
        places = torch.arange(len(rows), device=x.device)
        adversarial[rows] = tried.unflatten(0, targets.shape)[places, best]
        closest[rows] = torch.minimum(closest[rows], least)

    def standing() -> Tensor:
        return closest.argsort(stable=True)[int(closest.isneginf().sum()) :]

    logits = victim.logits(x).scatter(1, labels[:, None], -torch.inf)
    rivals = logits.topk(min(TARGETS_OF_A_RETRY, logits.shape[1] - 1)).indices
    # The smallest lead of each image's own class so far, which is -inf once it is misclassified.
    adversarial, closest = x.clone(), torch.full((len(x),), torch.inf, device=x.device)
    for targets in rivals[:, :TARGETS].split(1, dim=1):
        if len(rows := standing()):
            aim(rows, targets[rows], TOWARDS_A_TARGET)
    count = max(MIN_RETRIED, int(FIRST_RETRIED_SHARE * len(standing())))
    while len(rows := standing()[:count]):
        aim(rows, rivals[rows], RETRY)
        if closest[rows].isneginf().float().mean() < WORTHWHILE_SHARE:
            break
        count *= 2
    return adversarial
