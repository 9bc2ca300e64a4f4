"""The one place that knows pyautoattack."""

import logging
import sys
from typing import Any

import torch
from pyautoattack import AutoAttack
from torch import Tensor
from torch.nn import functional as F

from fpbetter.attacks import Classifier, require_finite, with_gradient
from fpbetter.threat import Threat

SQUARE_QUERIES = 5000
# The targeted DLR loss needs four classes, and the untargeted one three.
FEW_CLASS_ATTACKS = {
    2: ["apgd-ce", "fab-t", "square"],
    3: ["apgd-ce", "apgd-dlr", "fab-t", "square"],
}


def autoattack_version(classes: int) -> str:
    if classes in FEW_CLASS_ATTACKS:
        return f"non-standard ({', '.join(FEW_CLASS_ATTACKS[classes])})"
    return "standard"


def autoattack(
    model: Classifier, x: Tensor, labels: Tensor, threat: Threat, square_queries: int | None = None
) -> Tensor:
    """Adversarial images, for the caller to score. It reseeds the global generators.

    With `square_queries`, it runs only Square, which needs no gradients.
    """
    if threat.epsilon == 0:
        return x

    def checked(images: Tensor) -> Tensor:
        return with_gradient(require_finite(model(images)), images)

    classes = checked(x[:1]).shape[1]
    reduced = ["square"] if square_queries else FEW_CLASS_ATTACKS.get(classes)
    adversary = AutoAttack(
        checked,
        eps=threat.epsilon,
        norm="Linf" if threat.norm == "linf" else "L2",
        seed=int(torch.randint(2**31, ())),
        device=x.device,
        version="custom" if reduced else "standard",
        attacks=reduced,
    )
    adversary.apgd.n_restarts = adversary.fab.n_restarts = 1
    adversary.apgd_targeted.n_target_classes = adversary.fab.n_target_classes = min(9, classes - 1)
    adversary.square.n_queries = square_queries or SQUARE_QUERIES
    if threat.norm == "l2":
        _pad_for_tiles(adversary.square, checked, *x.shape[2:])
    adversary.logger.addFilter(_is_about_the_model)
    tracer = sys.gettrace()
    try:
        adversarial: Tensor
        images = x.clone(memory_format=torch.contiguous_format)
        if square_queries:
            adversary.square.seed = adversary.seed
            adversarial = adversary.square.perturb(images, labels)
        else:
            adversarial, _ = adversary.run_standard_evaluation(images, labels, batch_size=len(x))
    finally:
        sys.settrace(tracer)  # one of its checks clears the debugger's
    return threat.project(adversarial, x)


def _pad_for_tiles(square: Any, model: Classifier, height: int, width: int) -> None:
    """The L2 Square attack starts from five rows of tiles, which at some sizes overrun the image.

    It then gets a few more rows, which the model never sees.
    """
    tile = max(1, height // 5)
    start, perturb = (height - 5 * tile) // 2, square.perturb
    if start >= 0 and all(start <= side % tile for side in (height, width)):
        return
    square.predict = lambda images: model(images[:, :, :height])
    square.perturb = lambda x, y: perturb(F.pad(x, (0, 0, 0, -height % 5), value=0.5), y)[
        :, :, :height
    ]


def _is_about_the_model(record: logging.LogRecord) -> bool:
    """Its reliability warnings reach the user, except those on class counts, handled above."""
    return "classes" not in record.getMessage()
