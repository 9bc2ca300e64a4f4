"""Short trials decide on mirroring and on zoomed crops."""

import numpy as np
import pytest
from helpers import decided, timed_as

from moras.choosing.augmentation import confuses_classes
from moras.choosing.facts import Facts
from moras.training.probe import Timing


def stored(*classes):
    pixels = np.clip(np.concatenate(classes), 0, 255).astype(np.uint8)
    np.savez("own.npz", x=pixels, y=np.repeat(range(len(classes)), len(classes[0])))
    return "own.npz"


def arrows(count, side, seed):
    rng, (y, x) = np.random.default_rng(seed), np.indices((side, side))
    row, tip = rng.integers(4, side - 8, (2, count, 1, 1))
    shapes = (abs(y - row) <= (x - tip) / 2) & (x < tip + 8)
    return 150 * shapes + rng.normal(50, 8, shapes.shape)


@pytest.mark.parametrize("side", [16, 48])
def test_mirroring_is_off_where_it_changes_the_class(side):
    left, right = arrows(80, side, 0), arrows(80, side, 1)[..., ::-1]
    assert not decided(dataset=stored(left, right), zoom=1).settings["flip"]
    assert decided(dataset="own.npz", zoom=1, flip=True).settings["flip"]
    up, down = left.transpose(0, 2, 1), right.transpose(0, 2, 1)
    assert decided(dataset=stored(up, down), zoom=1).settings["flip"]


def test_mirroring_may_swap_colours_alone():
    pixels = np.random.default_rng(0).normal(100, 10, (80, 8, 8, 3))
    pixels[:, :, :4, 0] += 80
    pixels[:, :, 4:, 1] += 80
    assert not decided(dataset=stored(pixels[:40], pixels[40:, :, ::-1])).settings["flip"]


def test_a_biased_camera_is_no_reason_against_mirroring():
    pixels = np.random.default_rng(0).normal(60, 10, (80, 8, 8, 3))
    pixels[:, :, :3] += 90
    pixels[:40, :, :3, 0] += 60
    assert decided(dataset=stored(pixels[:40], pixels[40:])).settings["flip"]


def test_two_of_many_classes_that_mirror_each_other_are_enough():
    labels, rises = np.arange(800) % 40, np.random.default_rng(0).normal(0.02, 0.15, 800)
    assert not confuses_classes(rises, labels)
    assert confuses_classes(rises + 0.69 * (labels < 2), labels)


def test_parts_that_differ_in_size_are_not_zoomed():
    rng, (y, x) = np.random.default_rng(0), np.indices((32, 32))
    centres = rng.uniform(14, 18, (3, 2, 50, 1, 1))
    discs = [np.hypot(y - c[0], x - c[1]) < r for c, r in zip(centres, (5, 7, 9), strict=True)]
    data = stored(*(150 - 100 * each + rng.normal(0, 5, each.shape) for each in discs))
    decision = decided(dataset=data, flip=True)
    assert (decision.settings["zoom"], decision.settings["turn"]) == (1, 0)
    assert "did worse" in decision.reasons["zoom"][1]


def test_the_trials_come_out_of_the_budget_and_are_skipped_in_a_short_training(monkeypatch):
    def trials(facts, _settings, *augmentations):
        facts.start_clock()
        type(facts.context.hardware).seconds_in_use += 10
        return np.zeros(9, int), [np.zeros(9)] * len(augmentations)

    timed_as(monkeypatch, lambda _width: Timing(0, 1, (0, 0), (0, 0), 0, 0))
    monkeypatch.setattr(Facts, "trials", trials)
    data = stored(arrows(40, 16, 0), arrows(40, 16, 1))
    steps = [
        decided(dataset=data, time_budget=60, **f).settings["steps"] for f in ({}, {"flip": True})
    ]
    assert steps[0] == pytest.approx(steps[1] * 50 / 60, abs=1)
    monkeypatch.delattr(Facts, "trials")
    assert not decided(dataset=data, epochs=2).settings["flip"]
