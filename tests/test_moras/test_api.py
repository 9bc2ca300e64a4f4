import base64
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, coloured_images, read, search_results
from torch.utils.data import Subset, TensorDataset

import moras
from moras.data import Dataset
from moras.data.memory import stored_as_file

TINY = {"device": "cpu", "channels": 4, "cells": 2}
PIXELS, LABELS = coloured_images(90, 0, size=8)

SCRIPT = """
import torch
import moras
from sklearn.datasets import load_digits

print("the script starts")
digits = load_digits()

def plain(step):
    return step.learn(step.logits(step.x))

def idle(model, x, labels, epsilon):
    return x

class Linear(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1))

data = (digits.images / 16, digits.target)
quick = {"attacks": [idle], "checks": False, "device": "cpu"}
model = moras.retrain("DARTS", data, method=plain, channels=4, cells=2, epochs=5, **quick)
assert model.evaluation.worst_case == model.evaluation.accuracy["clean"] > 0.5
assert moras.evaluate(Linear(64, 10), data, **quick).images == len(digits.target)
"""


def test_a_script_needs_no_guard_and_brings_its_own_functions():
    Path("script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("the script starts") == 1


def test_the_api_does_what_the_command_line_does(finished_search):
    sizes = {"epochs": 1, "val_images": 64, "budget": 6, "population": 4}
    result = moras.search("digits", out="s", **TINY, **sizes)
    assert search_results("s") == search_results(finished_search)
    assert [f.name for f in result.finalists] == [f["name"] for f in read("s/finalists.json")]
    assert result.report.exists()


def test_from_arrays_to_a_loaded_model():
    quick = {"attacks": "fgsm", "epochs": 8, **TINY}
    found = moras.search((PIXELS, LABELS), budget=2, **quick)
    floats = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
    dataset = TensorDataset(floats, torch.from_numpy(LABELS))
    assert moras.search(dataset, budget=2, **quick) == found

    model = moras.retrain(found, checks=False, **quick)
    assert read(model.folder / "model.json")["genes"] == list(found.recommended.genes)
    assert (model.load()(floats).argmax(1).numpy() == LABELS).mean() > 0.9
    pixels, labels = coloured_images(12, 1, size=8)
    result = moras.evaluate(model, {"test": (pixels, labels)}, attacks=["pgd-3"], epsilon="4/255")
    assert (result.images, [row.images for row in result.per_class]) == (12, [4, 4, 4])
    assert result.checks.curve[0] == result.accuracy["clean"]


def test_class_names_survive_a_subset_and_pandas():
    dataset = TensorDataset(torch.from_numpy(PIXELS), torch.from_numpy(LABELS))
    dataset.classes = names = ["x", "y", "z"]
    for data in (Subset(dataset, range(30)), (PIXELS, np.array(names, object)[LABELS])):
        assert Dataset(str(stored_as_file(data)), None).classes == names


@pytest.mark.draws
def test_a_tuning_returns_a_config_for_retraining():
    result = moras.tune("DARTS", "digits", budget=1, epochs=3, leaders=0, train_images=256, **TINY)
    assert (result.best, result.gain) == ({"mu": 0.04}, None)
    assert "mu = 0.04" in result.config.read_text()
    assert "No trial was repeated" in result.report.read_text()
    drawn = (result.folder / "figures/trials.svg").read_bytes()
    assert b"validation accuracy under PGD-10" in drawn
    assert base64.b64encode(drawn).decode() in result.report.read_text()


@pytest.mark.parametrize(
    ("data", "settings", "cause"),
    [
        ("digits", {"epoch": 1}, "did you mean 'epochs'"),
        ("digits", {"epsilon": 8}, "8/255"),
        ("digits", {"method": lambda step: step}, "top level"),
        ((PIXELS * 0.9, LABELS), {}, "ranges from"),
        ((PIXELS, LABELS[1:]), {}, "not one label"),
        (PIXELS, {}, "shape"),
        (3, {}, "cannot read the train data"),
        ({"learning": (PIXELS, LABELS)}, {}, "keys are train"),
        ([(np.zeros((n, n)), 0) for n in (4, 5, 6)], {}, "differ in size"),
    ],
)
def test_bad_input_raises_one_line_and_stores_nothing(data, settings, cause):
    with pytest.raises(moras.InputError, match=re.escape(cause)):
        moras.search(data, **settings)
    assert list(Path().iterdir()) == []


def test_the_docs_plug_ins_run():
    (code,) = re.findall(
        r"```python\n(# mine.py.*?)```", (ROOT / "docs/evaluation.md").read_text(), re.S
    )
    Path("documented.py").write_text(code)
    result = moras.evaluate("documented:model", "digits", attacks="documented:noise", checks=False)
    assert result.accuracy["documented:noise"] < result.accuracy["clean"]


def test_run_compare_and_calibrate_return_what_they_store():
    quick = {"attacks": "fgsm", "epochs": 2, "train_images": 512, **TINY}
    retrain = quick | {"checks": False}
    del retrain["device"]
    run = moras.run("digits", budget=1, baselines="DARTS", retrain=retrain, **quick)
    assert [model.name for model in run.models] == [run.search.recommended.name, "DARTS"]
    (chosen,) = (entry for entry in read(run.folder / "models.json") if entry["recommended"])
    assert run.recommended.folder == run.folder / chosen["folder"]
    stored = read(run.recommended.folder / "evaluation.json")
    assert run.recommended.evaluation.accuracy == stored["accuracy"]

    comparison = moras.compare("digits", arch="DARTS", seeds=0, **quick)
    assert [row["checkpoint"] for row in comparison.rows] == ["best", "last"]
    assert comparison.rows[0]["fgsm"] == run.models[1].evaluation.accuracy["fgsm"]

    statistics = moras.calibrate("digits", references=["DARTS", "RACL"], out="c", **quick)
    lines = map(json.loads, Path("c/networks.jsonl").read_text().splitlines())
    errors = [1 - line["accuracy"]["fgsm"] for line in lines]
    assert statistics["fgsm"] == pytest.approx((np.mean(errors), np.std(errors, ddof=1)))


FORGETFUL = """
from dataclasses import replace

def train(step):
    labels = step.labels if step.progress < 2 / 3 else (step.labels + 1) % 10
    return replace(step, labels=labels).learn(step.logits(step.x))
"""


def test_the_best_epoch_is_stored_although_it_is_not_the_last():
    Path("forgetful.py").write_text(FORGETFUL)
    quick = {"attacks": "fgsm", "checks": False, "epsilon": 0.01}
    model = moras.retrain("DARTS", "digits", method="forgetful:train", epochs=6, **quick, **TINY)
    assert read(model.folder / "model.json")["epoch"] <= 4
    last = moras.evaluate(model, checkpoint="last", **quick)
    assert model.evaluation.accuracy["clean"] > 0.4 > 0.2 > last.accuracy["clean"]
