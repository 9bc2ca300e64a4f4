import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import ROOT, candidates, read

from moras import load
from moras.config import preset_names
from moras.data import Dataset
from moras.storage.files import FORMAT

STORED = [ROOT / "tests/stored" / f"format-{version}" for version in range(1, FORMAT + 1)]


@pytest.mark.parametrize("stored", STORED)
def test_a_stored_search_opens_and_extends(stored, moras):
    shutil.copytree(stored / "search", "s")
    words = ["search", "--config", "s/settings.json", "--out", "s"]
    moras(*words)
    assert read("s/finalists.json") == read(stored / "search/finalists.json")
    moras(*words, "--budget", 3)
    assert candidates("s")[:2] == candidates(stored / "search")
    assert len(candidates("s")) == 3


@pytest.mark.parametrize("stored", STORED)
def test_a_stored_model_gives_its_stored_figures(stored, moras):
    expected, test = read(stored / "model/evaluation.json"), Dataset("digits", None).test[:40]
    predicted = load(stored / "model")(torch.from_numpy(test.pixels) / 255).argmax(1).numpy()
    assert (predicted == test.labels).mean() == expected["accuracy"]["clean"] > 0.5
    moras("evaluate", stored / "model", "--attacks", "fgsm", "--test-images", 40, "--out", "e")
    assert read("e/evaluation.json")["accuracy"] == pytest.approx(expected["accuracy"], abs=0.03)
    shutil.copytree(stored / "model", "m")
    assert "2 of 2 epochs" in moras("retrain", "--config", "m/settings.json", "--out", "m").err


@pytest.mark.parametrize("stored", STORED)
def test_a_stored_checkpoint_continues(stored, moras):
    shutil.copytree(stored / "unfinished-model", "m")
    assert "1 of 2 epochs" in moras("retrain", "--config", "m/settings.json", "--out", "m").err
    losses = ([e["loss"] for e in read(m / "history.json")] for m in (Path("m"), stored / "model"))
    assert next(losses) == pytest.approx(next(losses), rel=0.1)


def test_the_wheel_carries_the_presets_and_the_finalists(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    script = "from moras.config import *; print(CONFIGS, preset_names())"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd="site", text=True)
    assert printed == f"{tmp_path}/site/moras/presets {preset_names()}\n"
    assert Path("site/moras/presets/finalists/cifar10/finalists.json").exists()
    assert not Path("site/cli.py").exists()
