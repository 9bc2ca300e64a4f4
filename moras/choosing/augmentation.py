"""Which augmentations suit the images, as short trainings show, and which suit the length."""

import numpy as np

from fpbetter.images import batch_count
from moras.choosing.budget import EPOCHS_A_VALIDATION
from moras.choosing.draft import Draft
from moras.choosing.facts import Facts, Labels, Losses, Training
from moras.settings.sources import Values
from moras.training import trial

ZOOMED = {"zoom": 0.5, "turn": 17.0, "jitter": 0.2}
NOT_ZOOMED = {"zoom": 1.0, "turn": 0.0, "jitter": 0.0}
STEPS_FOR_TRIALS, SECONDS_FOR_TRIALS = 3 * trial.STEPS, 20  # of a training that repays the trials
# Two classes that mirroring swaps lose 0.69. A biased camera cost up to 0.06 on five data sets.
MAX_LOSS, MAX_LOSS_OF_A_CLASS, MIN_ERRORS = 0.12, 0.4, 3
# As shares of an image's side, after so many epochs.
SHIFTS = {7: 1 / 32, 20: 1 / 16, 50: 1 / 8}
SHIFTS_OF_FEW = {2: 1 / 16, 50: 1 / 8}
EPOCHS_THAT_OVERFIT, EPOCHS_THAT_COLLAPSE = 10, 20


def choose_augmentation(draft: Draft, facts: Facts, train: Training) -> None:
    """Mirroring pays in a long training unless it changes a class. Zooming must pay at once."""
    if facts.dataset in ("mnist", "svhn"):
        draft.decide("data", "mirroring changes a digit", flip=False)
    if not facts.is_own:
        return
    if (
        has_few_steps(draft, train)
        or (draft["time_budget"] or SECONDS_FOR_TRIALS) < SECONDS_FOR_TRIALS
    ):
        draft.decide("time", "so short a training does not repay a trial of it", flip=False)
        return
    settings, flip = draft.settings(), draft["flip"]
    if flip and "flip" not in draft.given:
        labels, (plain, mirrored) = facts.trials(settings, {"flip": False}, {"flip": True})
        flip = not confuses_classes(mirrored - plain, labels)
        found = "did no harm" if flip else "confused the classes"
        draft.decide("data", f"mirroring {found} in a short trial", flip=flip)
    is_free = draft.given.get("crop", True) and not draft.gave({"zoom", "shift"})
    if is_free and train.are_few and min(train.shape[1:]) >= trial.STRIDED_SIDE:
        _, (whole, zoomed) = facts.trials(settings, {"flip": flip}, {"flip": flip} | ZOOMED)
        pays = zoomed.mean() < whole.mean()
        row = (ZOOMED if pays else NOT_ZOOMED) | ({"jitter": 0} if draft["fit_head"] else {})
        found = f"zoomed crops did {'better' if pays else 'worse'} in a short trial"
        draft.start_from(row, "data", found)


def has_few_steps(draft: Draft, train: Training) -> bool:
    an_epoch = batch_count(train.count, draft["batch_size"])
    steps = draft["steps"] or an_epoch * draft.given.get("epochs", STEPS_FOR_TRIALS)
    return bool(steps < STEPS_FOR_TRIALS)


def confuses_classes(rises: Losses, labels: Labels) -> bool:
    """`rises` are those of each image's loss. Only a few of many classes may mirror each other."""
    classes = (rises[labels == label] for label in np.unique(labels))
    return bool(rises.mean() > MAX_LOSS) or any(
        own.mean() > max(MAX_LOSS_OF_A_CLASS, MIN_ERRORS * own.std() / np.sqrt(len(own)))
        for own in classes
        if len(own) > MIN_ERRORS
    )


def suit_to_length(draft: Draft, facts: Facts, train: Training) -> None:
    """Crops and noise slow a short training down, and keep a long one from overfitting."""
    epochs, side, changes = draft["epochs"], min(train.shape[1:]), Values()
    if draft.usual["zoom"] < 1 and (draft["steps"] or trial.STEPS) < trial.STEPS:
        changes |= NOT_ZOOMED
    if facts.is_own and epochs > EPOCHS_THAT_OVERFIT:
        changes["crop"] = True
    if draft["method"] == "fp-better+":
        if draft.usual["validations"] and not draft["time_budget"]:
            changes["validations"] = max(draft.usual["validations"], epochs // EPOCHS_A_VALIDATION)
        if side >= trial.STRIDED_SIDE:  # a pixel is much of a smaller image
            shifts = SHIFTS_OF_FEW if train.are_few else SHIFTS
            share = max((share for start, share in shifts.items() if epochs > start), default=0)
            changes |= (
                {"crop": True, "shift": max(1, int(share * side))} if share else {"crop": False}
            )
            if epochs > EPOCHS_THAT_COLLAPSE and not (train.are_few or draft.usual["fit_head"]):
                changes["noise"] = None  # the method's own, which is wider
    changes |= {"crop": True} if draft.given.get("shift") else {}
    draft.decide("time", f"it suits {epochs:,} epochs", **changes)
