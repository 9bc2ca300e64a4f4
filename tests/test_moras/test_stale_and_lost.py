"""No result outlives what it came from, and no fault loses work."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import (
    QUICK,
    ROOT,
    TINY,
    TINY_SEARCH,
    candidates,
    coloured_images,
    read,
    search_results,
    write_class_folders,
)

from moras import load
from moras.storage.fingerprints import plugin_fingerprint
from moras.training.model import model_folder
from search_spaces.sizes import count_flops, count_parameters

OWN = """
from torch import nn
from helper import scaled
from search_spaces import Space, wrap_cell

GAIN = 1
OPTIONS = __import__("argparse").Namespace(shift=0.0)

def method(step):
    return step.learn(scaled(step.logits(step.x)) * GAIN + OPTIONS.shift)

def unrelated():
    return 1

class Small(Space):
    choices = (2,)

    def network(self, genes, blueprint):
        cell = wrap_cell(nn.Conv2d(4, 4, 1), blueprint.skeleton, 4, 4)
        return nn.Sequential(nn.Conv2d(1, 4, 3), cell, nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))
"""
RETRAIN = ["retrain", *TINY, *QUICK, "--no-checks", "--learning-rate", 0.02]


@pytest.fixture
def edit(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(old="", new=""):
        for name, text in (("own", OWN), ("helper", "def scaled(x):\n    return x * 1.0\n")):
            Path(f"{name}.py").write_text(text.replace(old, new))
            sys.modules.pop(name, None)

    write()
    yield write
    write()


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("step.x", "step.attacked()", True),
        ("GAIN = 1", "GAIN = 2", True),
        ("shift=0.0", "shift=0.5", True),
        ("* 1.0", "* 2.0", True),
        ("return 1", "return 2", False),
        ("(step):", "(step):  # a remark", False),
    ],
)
def test_a_fingerprint_follows_what_the_code_uses(edit, old, new, matters):
    before = plugin_fingerprint("own:method")
    edit(old, new)
    assert (plugin_fingerprint("own:method") != before) == matters


def test_an_edited_method_trains_anew(edit, moras, refused):
    words = [*RETRAIN, "--arch", "DARTS", "--method", "own:method"]
    moras(*words)
    (folder,) = Path("runs").iterdir()
    edit("GAIN = 1", "GAIN = 3")
    assert "has changed" in refused(*words, "--out", folder)
    assert "0 of 1 epochs" in moras(*words).err


def test_a_model_is_not_run_in_a_space_that_builds_another_network(edit, moras, refused):
    moras(*RETRAIN, "--space", "own:Small", "--arch", 0, "--out", "m")
    edit("choices = (2,)", "choices = (3,)")
    moras("evaluate", "m", "--attacks", "fgsm", "--no-checks")
    edit("nn.ReLU()", "nn.Sigmoid()")
    for command in ("evaluate", "export"):
        assert "another network" in refused(command, "m")


def test_a_finalist_comes_from_the_search_of_its_data_with_its_choices(moras, refused):
    for seed, parent in enumerate("pqr"):
        write_class_folders(Path(parent, "images"), *coloured_images(90, seed, size=8))
    search = ["search", *QUICK, "--epochs", 6, "--budget", 1, "--dataset"]
    moras(*search, "p/images", "--epsilon", "2/255", "--no-flip", "--out", "runs/p")
    moras(*search, "q/images", "--out", "runs/q")
    words = ["retrain", "--arch", "MORNet-images-1", *QUICK, "--dataset"]
    assert "--from runs/q" in refused(*words, "r/images")
    for data in (["p/images"], ["r/images", "--from", "runs/p"]):
        result = moras(*words, *data, "--dry-run", "--verbose")
        assert "taken from runs/p" in result.err
        assert f"  epsilon = {2 / 255}\n" in result.out
        assert "  flip = false\n" in result.out


def test_a_run_delivers_a_model_within_its_limits_even_when_stopped(moras):
    limits = ["--max-parameters", "12k", "--max-flops", "150k", "--baselines", "RACL"]
    second = ["--retrain.epochs", 2, "--retrain.attacks", "fgsm", "--no-checks", "--out", "r"]
    moras("run", *TINY, *QUICK, "--budget", 1, *limits, *second)
    for path in Path("r/models").iterdir():
        assert (
            1000 < count_parameters(load(path)) == read(path / "model.json")["parameters"] <= 12_000
        )
        assert count_flops(load(path), (1, 8, 8)) <= 150_000
    entries = read("r/models.json")
    Path("r/models.json").write_text(json.dumps([e | {"recommended": False} for e in entries]))
    shutil.rmtree(Path("r", entries[0]["folder"]))
    assert model_folder(Path("r")) == Path("r", entries[1]["folder"])


def test_sizes_that_cannot_fit_are_refused_at_once(refused, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=4e9, available=4e9))
    words = ["retrain", "--arch", "DARTS", "--device", "cpu", "--dry-run", "--dataset"]
    assert "GB" in refused(*words, "digits", "--channels", 1024)
    np.savez("own.npz", x=np.zeros((20_000, 4, 4), np.uint8), y=np.arange(20_000) % 2)
    assert "lower --image-size" in refused(*words, "own.npz", "--image-size", 512)


def test_a_candidate_without_memory_and_a_cut_cache_are_made_again(moras, finished_search):
    folder = Path(shutil.copytree(finished_search, "s"))
    lines = candidates(folder)
    lines[2] |= {"status": "failed: out of memory (MemoryError)", "accuracy": {}}
    text = "".join(json.dumps(line | {"seconds": 1}) + "\n" for line in lines)
    (folder / "candidates.jsonl").write_text(text)
    os.truncate(folder / "transfer.safetensors", 1000)
    assert "5 of 6 trainings" in moras("search", *TINY_SEARCH, "--out", folder).err
    assert search_results(folder) == search_results(finished_search)


def test_a_cut_illustration_is_made_again(moras, finished_model):
    folder = Path(shutil.copytree(finished_model, "m"))
    path = folder / read(folder / "evaluation.json")["illustration"]
    whole = path.read_bytes()
    os.truncate(path, 100)
    moras("report", folder)
    moras("evaluate", folder, "--attacks", "fgsm")
    assert path.read_bytes() == whole


def test_a_closed_output_does_not_end_the_work():
    script = "from moras.output import terminal as t; t.say('a'); t.table('a', 'b'); t.note('done')"
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-c", script], stdout=writer, stderr=subprocess.PIPE, cwd=ROOT
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"done\n")
