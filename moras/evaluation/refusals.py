"""Evaluations that cannot be done as asked, which are refused before any long work."""

import math

from moras.data import Labelled
from moras.errors import InputError
from moras.evaluation.targets import check_shape
from moras.settings.declarations import EvaluationOptions
from moras.settings.sources import Values
from moras.training.model import StoredModel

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
