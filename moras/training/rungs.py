"""The number and the length of the trainings in each rung of successive halving."""

import math

from fpbetter import Recipe
from fpbetter.training import epoch_sizes
from moras.settings.declarations import SearchSettings

GROWTH, KEPT_SHARE = 3, 1 / 4  # of the steps and of the candidates, from a rung to the next
MIN_PROMOTED, MIN_RUNG_STEPS = 4, 64
# Before the last rung, losses decide, and the attacks only have to show a collapse.
IMAGES_FOR_LOSSES, IMAGES_FOR_EARLY_ATTACKS = 1000, 256


def rung_sizes(settings: SearchSettings) -> list[int]:
    """The trainings of each rung. Later rungs fill whole waves of the workers that `lag` suits."""
    wave = max(MIN_PROMOTED, (settings.lag or 0) // 2)
    wave = wave if 2 * wave * settings.rungs <= settings.budget else MIN_PROMOTED
    shares = [KEPT_SHARE**rung for rung in range(settings.rungs)]
    wanted = (settings.budget * share / sum(shares) for share in shares[1:])
    most = settings.budget // settings.rungs
    later = [min(most, wave * max(1, round(count / wave))) for count in wanted]
    return [settings.budget - sum(later), *later]


def rung_steps(recipe: Recipe, images: int, rungs: int) -> list[int]:
    """The recipe gives the length of the last rung."""
    last = recipe.steps or math.prod(epoch_sizes(recipe, images))
    return [
        max(last // GROWTH**later, min(last, MIN_RUNG_STEPS)) for later in reversed(range(rungs))
    ]
