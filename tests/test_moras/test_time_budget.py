"""The sizes that fill a time budget, on a made-up machine, and the defaults around them."""

from pathlib import Path

import pytest
from helpers import coloured_images, decided, read, timed_as, write_class_folders

from moras.training.probe import Timing
from moras.workers.hardware import Hardware

DIGITS = ["retrain", "--dataset", "digits", "--device", "cpu", "--attacks", "fgsm", "--no-checks"]


@pytest.fixture
def timed_widths(monkeypatch):
    """A step takes 100 s at 32 channels, so that the real time of a test does not count."""
    widths = []

    def timing(width):
        widths.append(width)
        return Timing(0, 100 * (width / 32) ** 1.5, (0, 0), (0, 0), 0, 0)

    timed_as(monkeypatch, timing)
    return widths


def test_the_steps_fill_the_budget_and_are_chosen_once(moras, timed_widths):
    words = [*DIGITS, "--time-budget", "8m"]
    moras(*words)
    (path,) = Path("runs").glob("*/settings.json")
    assert (read(path)["channels"], read(path)["steps"]) == (8, 38)
    assert len(read(path.with_name("history.json"))) == 2
    timed_widths.clear()
    assert "2 of 2 epochs are done" in moras(*words).err
    assert not timed_widths


def test_more_time_buys_a_wider_network(moras, timed_widths):
    said = [moras(*DIGITS, "--time-budget", time, "--dry-run").err for time in ("50h", "5000h")]
    assert "has 32 channels" in said[0]
    assert "has 96 channels" in said[1]


def test_a_given_width_is_kept(moras, timed_widths):
    moras(*DIGITS, "--time-budget", "2m", "--channels", 4, "--out", "m")
    assert (read("m/settings.json")["channels"], read("m/settings.json")["steps"]) == (4, 27)


def test_given_epochs_are_kept(moras, timed_widths):
    moras(*DIGITS, "--time-budget", "20m", "--epochs", 1, "--out", "m")
    assert (read("m/settings.json")["channels"], read("m/settings.json")["epochs"]) == (16, 1)


def test_a_budget_that_cannot_work_leaves_nothing(moras, refused, timed_widths):
    assert "raise --time-budget" in moras(*DIGITS, "--time-budget", "1m", code=2).err
    assert "nothing to set" in refused(
        *DIGITS, "--time-budget", "1h", "--channels", 8, "--epochs", 1
    )
    assert not list(Path().glob("runs/*"))


def test_real_steps_are_timed(moras):
    assert (
        "Timing a few steps"
        in moras(*DIGITS, "--time-budget", "1m", "--channels", 4, "--dry-run").err
    )


@pytest.mark.parametrize(
    ("epochs", "expected"),
    [
        (3, {"validations": 2, "crop": False}),
        (9, {"validations": 2, "crop": True, "shift": 1}),
        (80, {"validations": 10, "crop": True, "shift": 4, "noise": None}),
    ],
)
def test_a_longer_training_gets_more_against_overfitting(epochs, expected):
    write_class_folders(Path("train"), *coloured_images(30, 0))
    write_class_folders(Path("test"), *coloured_images(3, 1))
    assert decided(data_dir=".", epochs=epochs).settings.items() >= expected.items()


def test_the_papers_method_and_skeleton_keep_their_own_defaults(moras):
    write_class_folders(Path("images"), *coloured_images(30, 0, size=8))
    words = ["--arch", "DARTS", "--skeleton", "residual", "--method", "fp-better", "--epochs", 2]
    moras(
        "retrain",
        "--dataset",
        "images",
        "--device",
        "cpu",
        *words,
        "--attacks",
        "fgsm",
        "--no-checks",
        "--out",
        "m",
    )
    used = read("m/model.json")["settings"] | read("m/model.json")["training"]
    expected = {"channels": 16, "cells": 5, "schedule": "triangular", "learning_rate": 0.1}
    expected |= {"optimizer": "sgd", "momentum": 0.9, "sampled_share": 0.75, "validations": 0}
    assert used.items() >= expected.items()


def test_the_gpu_preset_has_a_deeper_default_network(moras):
    said = moras(*DIGITS, "--config", "gpu", "--channels", 4, "--dry-run", "--verbose").out
    assert "0,1,1,1,1,1,1,1,0,0,2,0,2" in said


def test_a_comparison_with_a_budget_repeats_no_training(moras, timed_widths):
    words = [
        "compare",
        *DIGITS[1:],
        "--arch",
        "default-resnet",
        "--time-budget",
        "8m",
        "--out",
        "c",
    ]
    for seeds in ("0,1", "0,1", "0,1,2"):
        moras(*words, "--seeds", seeds)
    assert len(list(Path("c/models").iterdir())) == 3


def test_a_new_budget_replaces_the_sizes_in_stored_settings(moras, timed_widths):
    moras(*DIGITS, "--time-budget", "8m", "--out", "m")
    moras("retrain", "--config", "m/settings.json", "--time-budget", "16m", "--out", "n")
    assert read("n/settings.json")["steps"] == 77


@pytest.mark.parametrize(
    ("flag", "cause"), [("--epochs", "those epochs take"), ("--steps", "not both")]
)
def test_a_length_that_contradicts_the_budget_is_refused(moras, timed_widths, flag, cause):
    assert cause in moras(*DIGITS, "--time-budget", "8m", flag, 100, code=2).err


@pytest.mark.parametrize(("method", "share"), [("fp-better+", 0), ("fp-better", 0.75)])
def test_the_papers_method_always_skips_blocks(method, share):
    assert decided("cpu", dataset="digits", method=method).settings["sampled_share"] == share


def test_slow_timing_leaves_half_of_the_budget(moras, monkeypatch):
    def timing(_width):
        Hardware.seconds_in_use += 1000
        return Timing(0, 1, (0, 0), (0, 0), 0, 0)

    timed_as(monkeypatch, timing)
    moras(*DIGITS, "--time-budget", "60s", "--channels", 4, "--clean-share", 0, "--out", "m")
    assert read("m/settings.json")["steps"] == 30
