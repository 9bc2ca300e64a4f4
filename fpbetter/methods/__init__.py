"""Training methods. Each updates the weights from a batch, and returns the logits it trained on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from fpbetter.attacks import Attack, pgd_steps
from fpbetter.methods import multi_step, prior_guided, replaying, single_step, subnetworks, thinning
from fpbetter.methods.step import Step
from fpbetter.plugins import find_plugin, is_plugin


@dataclass(frozen=True)
class Method:
    train: Callable[[Step], Tensor]
    approximate: bool = False  # one of its settings could not be confirmed from its source
    holds_out: bool = False  # it keeps a batch of the training images to watch
    final_from: float = 0  # the share of the training before which no epoch may be chosen
    replayable: bool = False  # its steps all launch the same operations, as CUDA graphs need
    can_collapse: bool = True  # its attack is weak enough for a network to learn to evade it
    advised: Mapping[str, float] = field(default_factory=dict)  # fields of a `Recipe`


RECOVERY_STEPS = 7  # of the PGD training that takes over after a collapse
METHODS = {
    "fp-better": Method(subnetworks.fp_better, replayable=True),
    "fp-better+": Method(subnetworks.fp_better_plus, replayable=True),
    "standard": Method(single_step.standard, replayable=True),
    "linear-probe": Method(single_step.linear_probe, advised={"epochs": 1}),
    "fgsm-rs": Method(single_step.fgsm_rs, replayable=True),
    "n-fgsm": Method(single_step.n_fgsm, replayable=True),
    "fgsm-ga": Method(single_step.fgsm_ga),
    "fgsm-ckpt": Method(single_step.fgsm_ckpt),
    "fgsm-pgi": Method(prior_guided.fgsm_pgi),
    "trades": Method(multi_step.trades, can_collapse=False),
    "awp": Method(multi_step.awp, can_collapse=False),
    "fastadv+": Method(single_step.fastadv_plus, approximate=True, holds_out=True),
    "fastadvw": Method(single_step.fastadv_w, approximate=True, holds_out=True),
    "free": Method(replaying.free),
    "yopo": Method(replaying.yopo, advised={"learning_rate": 0.04}),
    "stochastic": Method(thinning.stochastic, approximate=True),
    "dropout": Method(thinning.dropout, approximate=True),
    "ticket": Method(thinning.ticket, approximate=True, final_from=thinning.DENSE_SHARE),
}


def named_method(name: str) -> Method:
    if steps := pgd_steps(name):
        attack = Attack(steps, 0.5 if steps == 2 else 0.25, random_start=True)
        return Method(
            partial(single_step.adversarial_training, attack),
            replayable=True,
            can_collapse=steps < RECOVERY_STEPS,
        )
    if is_plugin(name):
        return Method(find_plugin(name))
    if name not in METHODS:
        choices = ", ".join([*METHODS, "pgd-K"])
        raise ValueError(f"unknown method {name!r}; choose from {choices} or module:function")
    return METHODS[name]
