"""The width and the number of steps that fill a time budget, from a few timed steps.

They are chosen once and become settings of the folder, so a continued training stays exact.
"""

import time
from dataclasses import dataclass, replace

from fpbetter.training import epoch_sizes

FITTED = {"channels", "steps", "epochs", "validations", "crop"}
WIDTHS = (8, 16, 32, 48, 64, 96, 128, 192, 256)
# A network repays its width once it can train on this many images, times that width squared.
IMAGES_FOR_A_WIDTH = 70
PROBE_SHARE, MIN_PROBED_STEPS, MAX_PROBED_STEPS = 0.015, 4, 400
VALIDATION_SHARE, ASSUMED_ROBUST_SHARE, MIN_STEPS = 0.03, 0.4, 20


def within_budget(
    setup: Setup[RetrainSettings], arch: Architecture, given: Values
) -> Setup[RetrainSettings]:
    """What the user has `given` is kept."""
    settings, started = setup.settings, time.monotonic()
    budget, is_fixed = settings.time_budget or 0, "channels" in given or not arch.genes
    if is_fixed and "epochs" in given:
        raise InputError("with both the width and --epochs given, --time-budget has nothing to set")
    spec, hardware = setup.new_spec(arch), setup.context.hardware
    allocation = hardware.allocate(setup.context.side_by_side, spec.bytes_needed)
    terminal.note(f"Timing a few steps, for a budget of {terminal.duration(budget)}")
    with hardware.pool(allocation, setup.split.arrays()) as pool:
        stopwatch = _Stopwatch(pool, spec, settings)
        width = settings.channels
        if not is_fixed:
            fixed = settings.epochs * len(setup.split.train) if "epochs" in given else None
            width = stopwatch.best_width(budget, fixed)
        steps = PROBE_SHARE * budget / stopwatch.timed(width).step
        timing = stopwatch.timed(width, min(int(steps), MAX_PROBED_STEPS), scores=True)
    fitted = {"channels": width} | _schedule(setup, timing, budget - (time.monotonic() - started), given)
    base = setup.base | {name: value for name, value in fitted.items() if name not in given}
    kept = settings.model_dump() | fitted | {n: given[n] for n in FITTED & given.keys()}
    return replace(setup, base=base, settings=checked(RetrainSettings, kept))
