"""How a time budget is divided, and the sizes that fill each part of it."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace

import numpy as np

from fpbetter.training import epoch_sizes
from moras.choosing.draft import Draft
from moras.choosing.facts import Facts, Training
from moras.errors import InputError
from moras.evaluation.costs import planned_seconds
from moras.output import terminal
from moras.settings.sources import Values
from moras.training.probe import PROBED_STEPS, Timing
from moras.training.rungs import MIN_RUNG_STEPS, rung_steps
from moras.training.sizes import NO_LIMITS, sized
from moras.training.spec import TrainSpec, recipe_of
from search_spaces import Architecture, find_space

SEARCH_SHARE = 0.25  # of a run's time
EVALUATION_SHARE, VALIDATION_SHARE, TIMED_SHARE = 0.2, 0.03, 0.012  # of a model's
START_SECONDS, REPORT_SECONDS = 5, 5
WIDTHS, FIRST_WIDTH = (8, 16, 32, 48, 64, 96, 128, 192, 256), 32
# 32 channels repay their cost from this many training images on, counting repeats.
IMAGES_FOR_32_CHANNELS, OF_FEW_FOR_32_CHANNELS, IMAGES_EXPONENT = 90_000, 20_000, 2.5
TIME_EXPONENT = 1.6  # how a step grows with the width, until that width has been timed
THREADS_EXPONENT = 0.65  # two threads are about 1.6 times as fast as one
MIN_TIMED_STEPS, MAX_TIMED_STEPS = 10, 300
MIN_STEPS, TOLERANCE = 20, 0.15
MAX_EPOCHS, MIN_CAPPED_STEPS, EPOCHS_A_VALIDATION = 150, 2000, 8
PROBED_GENOMES, MIN_BUDGET, MIN_BUDGET_FOR_HALVING, MAX_BUDGET = 6, 2, 16, 400
# In this order, what an evaluation gives up when the time is short. The margin attack stays.
CUTS: tuple[Values, ...] = (
    {"attacks": ("pgd-10", "margin", "autoattack")},
    {"audit_images": 16},
    {"attacks": ("pgd-10", "margin")},
    {"checks": False},
    {"test_images": 1000},
    {"test_images": 300},
)


@dataclass(frozen=True)
class Share:
    """A stage's part of a run's time. A model's covers its evaluation too."""

    seconds: float
    whole: float

    @classmethod
    def of_search(cls, whole: float) -> "Share":
        return cls(SEARCH_SHARE * whole, whole)

    @classmethod
    def of_model(cls, whole: float, turns: float, *, searched: bool) -> "Share":
        """`turns` is the number of models that a worker trains, one after the other."""
        return cls(whole * (1 - SEARCH_SHARE * searched) / turns, whole)


def fit_retraining(
    draft: Draft, facts: Facts, train: Training, network: Architecture, share: Share | None
) -> TrainSpec:
    """Decides the width, the evaluation's effort, the validations and the steps."""
    seconds, has_width = draft["time_budget"], "channels" in draft.given or not network.genes
    if draft["steps"]:
        raise InputError("give --steps or --time-budget, not both")
    if has_width and "epochs" in draft.given:
        raise InputError("with both the width and --epochs fixed, --time-budget has nothing to set")
    ends = facts.start_clock() + seconds
    terminal.note(f"Timing a few steps, for a budget of {terminal.duration(seconds)}")
    if has_width:
        spec = facts.network(draft.settings(), network)
        (timing,) = facts.timings(draft.settings(), [spec])
    else:
        spec, timing = _widest(draft, facts, train, network)
    if (steps := int(TIMED_SHARE * seconds / timing.step)) > PROBED_STEPS / 2:
        steps = min(max(steps, MIN_TIMED_STEPS), MAX_TIMED_STEPS)
        (timing,) = facts.timings(draft.settings(), [spec], steps)
    # What timing took comes off the training, and so does a search's overrun, up to half of it.
    ends = min(ends, share.whole - START_SECONDS) if share else ends
    left = max(ends - facts.now(), seconds / 2)
    left -= _evaluation(draft, facts, spec, timing) if share else 0
    _length(draft, facts, train, spec, timing, left, may_overrun=bool(share))
    return spec


def _widest(
    draft: Draft, facts: Facts, train: Training, network: Architecture
) -> tuple[TrainSpec, Timing]:
    """That can train on enough images in the time, or for the epochs that were asked for."""
    asked = draft.given.get("epochs", 0) * train.count
    enough = OF_FEW_FOR_32_CHANNELS if train.are_few else IMAGES_FOR_32_CHANNELS
    widths = [width for width in WIDTHS if width <= FIRST_WIDTH or not train.are_few]
    timed: dict[int, tuple[TrainSpec, Timing]] = {}

    def is_affordable(width: int) -> bool:
        near = min(timed, key=lambda known: abs(math.log(known / width)))
        step = timed[near][1].step * (width / near) ** TIME_EXPONENT
        wanted = asked or enough * (width / 32) ** IMAGES_EXPONENT
        return bool(draft["time_budget"] / step * draft["batch_size"] >= wanted)

    width = FIRST_WIDTH
    while width not in timed:
        spec = facts.network(draft.settings(channels=width), network)
        if same := [known for known, (other, _) in timed.items() if other == spec]:
            width = same[0]  # it is at a limit
            break
        timed[width] = spec, facts.timings(draft.settings(), [spec])[0]
        width = max(filter(is_affordable, widths), default=WIDTHS[0])
    # In a network of many small layers, a narrower one saves too little to be worth it.
    saves_little = timed[width][1].step > timed[FIRST_WIDTH][1].step / 2
    width = FIRST_WIDTH if width < FIRST_WIDTH and saves_little and not asked else width
    is_capped = train.are_few and width == FIRST_WIDTH
    reason = "learn so few images by heart" if is_capped else "see too few images in the time"
    draft.decide("time", f"a wider network would {reason}", channels=width)
    return timed[width]


def _evaluation(draft: Draft, facts: Facts, spec: TrainSpec, timing: Timing) -> float:
    """The most thorough evaluation that leaves most of the time to training, and its seconds."""
    images, training = facts.test_images(draft.settings()), facts.estimator(draft.settings(), spec)
    for cut in range(len(CUTS) + 1):
        effort = {n: v for each in CUTS[:cut] for n, v in each.items() if n not in draft.given}
        if effort.get("test_images", 0) > min(draft["test_images"] or images, images):
            del effort["test_images"]
        planned = [(draft.settings(**effort), images, timing)] * facts.side_by_side
        seconds, allocation = planned_seconds(planned, training, spec.bytes_needed)
        seconds *= (training.allocation.threads / allocation.threads) ** THREADS_EXPONENT
        if seconds + REPORT_SECONDS <= EVALUATION_SHARE * draft["time_budget"]:
            break
    draft.decide("time", "a fuller evaluation would take too much of the time", **effort)
    return float(seconds + REPORT_SECONDS)


def _length(
    draft: Draft,
    facts: Facts,
    train: Training,
    spec: TrainSpec,
    timing: Timing,
    seconds: float,
    *,
    may_overrun: bool,
) -> None:
    recipe, estimator = recipe_of(draft.settings()), facts.estimator(draft.settings(), spec)
    an_epoch, _ = epoch_sizes(recipe, train.count)
    step = timing.training(replace(recipe, steps=1), train.count) - timing.setup
    validation = estimator.validation_seconds(timing, recipe, draft["val_images"])
    epochs = draft.given.get("epochs") or math.ceil(seconds / step / an_epoch)
    wanted = max(draft.usual["validations"], epochs // EPOCHS_A_VALIDATION)
    affordable = max(1, int(VALIDATION_SHARE * seconds / validation)) if validation else epochs
    count = min(affordable, wanted) if draft.usual["validations"] else min(affordable, epochs)
    draft.decide("time", f"they take up to {VALIDATION_SHARE:.0%} of the time", validations=count)
    seconds -= timing.setup + validation * min(draft["validations"] or epochs, epochs)
    steps, reason = int(seconds / step), "those fill the time"
    if "epochs" in draft.given:
        if epochs * an_epoch > (1 + TOLERANCE) * steps:
            needed = terminal.duration(epochs * an_epoch * step)
            raise InputError(
                f"those epochs take {needed} here; raise --time-budget, or drop --epochs"
            )
        steps = epochs * an_epoch
    elif steps < MIN_STEPS:
        if not may_overrun:  # in a run, the search is done by now
            raise InputError(
                f"that time allows under {MIN_STEPS} steps of {step:.2g} s here; "
                "raise --time-budget"
            )
        terminal.note(f"{draft['arch']} is too slow for its share of the time, and will overrun it")
        steps, reason = MIN_STEPS, "fewer would teach it nothing"
    elif facts.is_own and steps > (most := max(MAX_EPOCHS * an_epoch, MIN_CAPPED_STEPS)):
        terminal.note("So few images need less than that time; a longer training would overfit")
        steps, reason = most, "a longer training would overfit"
    draft.decide("time", reason, steps=steps)


def fit_search(
    draft: Draft, facts: Facts, train: Training, spec: TrainSpec, share: Share | None
) -> None:
    """First the number of trainings gives way, and then their length."""
    settings, has_length = draft.settings(), draft.gave({"steps", "epochs"})
    if settings.references:
        raise InputError("--time-budget does not cover --references; run calibrate first")
    if "budget" in draft.given and has_length:
        raise InputError("with --budget and the length fixed, --time-budget has nothing to set")
    allowed = share.seconds if share else settings.time_budget
    terminal.note(f"Timing a few steps, for a search of {terminal.duration(allowed)}")
    estimator = facts.estimator(settings, spec, MAX_BUDGET)
    space, rng = find_space(settings.space), np.random.default_rng(settings.seed)
    genomes = (space.random(rng) for _ in range(max(PROBED_GENOMES, estimator.allocation.workers)))
    specs = [spec.for_architecture(Architecture(g, space=settings.space)) for g in genomes]
    specs = [sized(each, draft.settings(**NO_LIMITS)) for each in specs]
    timings = facts.timings(settings, specs, tasks=MAX_BUDGET)
    left = allowed - facts.source_seconds(settings, spec, estimator) - facts.now()
    waves = settings.defaults(estimator.allocation.workers)
    waves = {name: getattr(settings, name) or value for name, value in waves.items()}

    def sizes(budget: int, steps: int) -> Values:
        is_small = budget < MIN_BUDGET_FOR_HALVING and "rungs" not in draft.given
        values = {"budget": budget} | ({"rungs": 1} if is_small and settings.rungs > 1 else {})
        return values if has_length else values | {"steps": steps}

    def seconds(budget: int, steps: int) -> float:
        trial = settings.model_copy(update=waves | sizes(budget, steps))
        return estimator.search_seconds(timings, trial)

    (usual,) = rung_steps(recipe_of(settings), train.count, 1)
    shortest, budget = usual if has_length else min(usual, MIN_RUNG_STEPS), settings.budget
    # A shorter search ranks so poorly that it may replace the default network by a worse one.
    is_free = not (has_length or draft.gave({"budget", "start_from", "objective"}))
    can_skip = share and settings.with_default and space.default and is_free
    if can_skip and seconds(MIN_BUDGET_FOR_HALVING, max(shortest, usual // 2)) > left:
        reason = "That is too short for a search that pays, so the default network gets the time"
        terminal.note(reason)
        draft.decide("time", reason.lower(), attacks=("fgsm", "pgd"), **sizes(1, shortest))
        return
    if "budget" not in draft.given:
        budgets = range(MIN_BUDGET_FOR_HALVING, MAX_BUDGET + 1)
        budget = budgets.start - 1 + bisect_right(budgets, left, key=lambda b: seconds(b, usual))
        fewer = (b for b in range(budgets.start, 0, -1) if seconds(b, shortest) <= left)
        budget = budget if budget in budgets else next(fewer, MIN_BUDGET)
    if (needed := seconds(max(budget, MIN_BUDGET), shortest)) > left:
        least = terminal.duration((allowed - left + needed) * settings.time_budget / allowed)
        raise InputError(
            f"the shortest search needs a --time-budget of about {least} here; "
            "moras retrain takes a shorter one, and trains the default network without a search"
        )
    lengths = range(shortest, 100 * usual)
    steps = shortest - 1 + bisect_right(lengths, left, key=lambda steps: seconds(budget, steps))
    draft.decide("time", "those fill the time", **sizes(budget, steps))
