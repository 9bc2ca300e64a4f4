import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import ROOT, candidates, read

from moras import load
from moras.choosing.recipes import starting_values
from moras.comparison.grid import Grid
from moras.data import Dataset
from moras.settings import migrate
from moras.settings.declarations import COMMANDS
from moras.settings.sources import Sources, preset_names
from moras.storage.files import FORMAT

STORED = [ROOT / "tests/stored" / f"format-{version}" for version in range(1, FORMAT + 1)]
PINNED = read(ROOT / "tests/stored/paper-presets.json")


@pytest.mark.parametrize("stored", STORED)
def test_a_stored_search_opens_and_extends(stored, moras):
    shutil.copytree(stored / "search", "s")
    words = ["search", "--config", "s/settings.json", "--out", "s"]
    moras(*words)
    before = read(stored / "search/finalists.json")
    for finalist, earlier in zip(read("s/finalists.json"), before, strict=True):
        assert finalist.items() >= earlier.items()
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


@pytest.fixture(scope="module", params=[1, 2])
def release(request, tmp_path_factory):
    """A stopped and a finished folder of each long command, with the commands that made them."""
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(STORED[request.param - 1] / "commands.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def finished_work(folder):
    files = ("*.jsonl", "model.safetensors", "history.json")
    return {path: path.read_bytes() for name in files for path in Path(folder).rglob(name)}


@pytest.mark.parametrize("state", ["stopped", "finished"])
@pytest.mark.parametrize(
    "case",
    [f"digits/{name}" for name in COMMANDS] + ["folder/run", "folder/compare"],
)
def test_a_command_of_an_earlier_release_repeats_no_work(case, state, release, moras, monkeypatch):
    monkeypatch.chdir(release / case / state)
    words, (folder,) = read(release / "commands.json")[case], Path("runs").iterdir()
    if case.startswith("folder"):  # its images have moved since
        words = [*words, "--dataset", release / "images", "--out", folder]
    before, folders = finished_work(folder), set(Path().rglob("run.json"))
    said = moras(*words).err
    after = finished_work(folder)
    assert set(Path().rglob("run.json")) == folders or (case, state) == ("digits/tune", "stopped")
    assert all(after[path].startswith(content) for path, content in before.items())
    if case != "digits/tune":  # whose leaders now also meet the margin attack
        assert (after == before) == (state == "finished")
    assert not re.search(r"(MORNet-\w+-1|trial 0|trial 1) epoch 1/", said)


@pytest.mark.parametrize("name", sorted(PINNED.keys() - {"search", "retrain"}))
def test_the_papers_presets_stay_the_papers(name):
    for stage in ("search", "retrain"):
        kind, pinned = COMMANDS[stage], PINNED[stage] | PINNED[name][stage]
        resolved = kind(**starting_values([name], kind, stage)).model_dump(mode="json")
        unpinned = {
            n: v
            for n, v in (migrate.EARLIER | migrate.EARLIER_IN_A_SEARCH).items()
            if n in resolved
        }
        assert resolved == kind().model_dump(mode="json") | unpinned | pinned
    if "rows" in PINNED[name]:
        rows = Grid.read(Sources.read([name], {})).rows
        own = [row.settings | ({"search": row.search} if row.search else {}) for row in rows]
        assert own == PINNED[name]["rows"]


def test_the_wheel_carries_the_presets_and_the_finalists(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    script = "from moras.settings.sources import *; print(CONFIGS, preset_names())"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd="site", text=True)
    assert printed == f"{tmp_path}/site/moras/presets {preset_names()}\n"
    assert Path("site/moras/presets/finalists/cifar10/finalists.json").exists()
    assert not Path("site/cli.py").exists()
