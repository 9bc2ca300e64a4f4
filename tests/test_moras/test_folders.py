"""Which folder a command means, and which settings reach it."""

from pathlib import Path

import pytest
from helpers import QUICK, TINY, coloured_images, read, snapshot, write_class_folders

from moras.choosing.recipes import ROWS
from moras.nas.calibration import Calibration
from moras.pipeline.stage import Run
from moras.settings.sources import Request, Sources
from moras.training.context import Context

RETRAIN = ["--retrain.epochs", 2, "--retrain.cells", 1, "--retrain.attacks", "fgsm", "--no-checks"]
RUN = ["run", *TINY, *QUICK, "--budget", 1, *RETRAIN, "--retrain.train-images", 256]
COMPARE = ["compare", *TINY, "--arch", "DARTS", "--epochs", 2, "--attacks", "fgsm"]


@pytest.fixture
def change_presets(monkeypatch):
    changed = ROWS["demo"] | {"p_min": 0.7, "weight_decay": 0}
    return lambda: monkeypatch.setitem(ROWS, "demo", changed)


def test_a_changed_preset_makes_no_run_train_again(moras, change_presets):
    moras(*RUN)
    before = snapshot("runs")
    change_presets()
    moras(*RUN)
    assert snapshot("runs") == before


def test_a_seed_added_under_a_changed_preset_trains_like_the_others(moras, change_presets):
    moras(*COMPARE, "--train-images", 256, "--seeds", 0)
    change_presets()
    moras(*COMPARE, "--train-images", 256, "--seeds", "0,1")
    recipes = list(map(read, Path("runs").glob("*/models/*/settings.json")))
    assert [(recipe["p_min"], recipe["weight_decay"]) for recipe in recipes] == [(0.5, 5e-4)] * 2


def test_a_folder_is_not_taken_for_one_with_other_settings(moras):
    for words in ([], ["--population", 4], ["--mu", 0.1], ["--config", "cpu"])[::-1]:
        moras("search", *TINY, *QUICK, "--budget", 1, "--train-images", 512, *words)
    assert len(list(Path("runs").iterdir())) == 4


def test_a_methods_own_settings_reach_a_runs_retraining(moras):
    moras(*RUN, "--sampled-share", 0.5, "--weight-decay", 0, "--out", "r")
    (card,) = map(read, Path("r/models").glob("*/model.json"))
    assert (card["training"]["sampled_share"], card["training"]["weight_decay"]) == (0.5, 5e-4)
    moras(*RUN, "--sampled-share", 0.5, "--weight-decay", 0, "--retrain.epochs", 3, "--out", "r")
    assert {read(p)["epochs"] for p in Path("r/models").glob("*/settings.json")} == {2, 3}


@pytest.mark.parametrize("setting", ["dataset", "data-dir"])
def test_each_data_set_of_a_comparison_gets_its_own_model(moras, setting):
    for name, classes in (("two", 2), ("three", 3)):
        write_class_folders(Path(name, "train"), *coloured_images(120, 0, classes, size=8))
        write_class_folders(Path(name, "test"), *coloured_images(10 * classes, 1, classes, size=8))
    words = ["--dataset", "cifar10", "--seeds", 0, "--vary", f"{setting}=two,three", "--out", "c"]
    moras(*COMPARE, *words)
    assert {read(p)["images"] for p in Path("c/models").glob("*/evaluation.json")} == {20, 30}


def test_rows_that_differ_only_in_their_test_images_are_refused(refused):
    for seed, name in enumerate("ab", 1):
        write_class_folders(Path(name, "train"), *coloured_images(60, 0, size=8))
        write_class_folders(Path(name, "test"), *coloured_images(9, seed, size=8))
    assert "only in their test images" in refused(*COMPARE, "--vary", "dataset=a,b")


def test_every_fallback_to_fgsm_rs_takes_that_methods_defaults():
    given = {"dataset": "digits", "device": "cpu", "method": "fp-better+"}
    names = ("DARTS", "VGG-11")
    calibration = Calibration.plan(
        Request((), given | {"references": names}), None, Context.open(given)
    )
    run = Run.plan(Sources.read([], given | {"baselines": names}), None)
    baselines = run.members.side_by_side(run.members.baselines())
    for specs in (calibration.specs.values(), [b.spec for b in baselines]):
        recipes = [(spec.recipe.method, spec.recipe.resolved.optimizer) for spec in specs]
        assert recipes == [("fp-better+", "muon"), ("fgsm-rs", "sgd")]
