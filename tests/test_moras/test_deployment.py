import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import read
from PIL import Image

from moras import load
from moras.data import Dataset

WITHOUT_MORAS = """
import csv, json, sys
sys.modules["torch"] = sys.modules["moras"] = None
import numpy as np, onnxruntime
from PIL import Image

model, folder, data = sys.argv[1:]
session = onnxruntime.InferenceSession(model)
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
rows = csv.DictReader(open(f"{folder}/split.csv"))
files = [row["file"] for row in rows if row["split"] == "test"]
size = session.get_inputs()[0].shape[:1:-1]
images = [Image.open(f"{data}/{f}").convert("RGB").resize(size, Image.BILINEAR) for f in files]
x = np.stack(images).transpose(0, 3, 1, 2).astype(np.float32) / 255
answers = session.run(["logits"], {"images": x})[0].argmax(1)
print(np.mean([classes[a] == name.split("/")[1] for a, name in zip(answers, files)]))
"""


def test_the_exported_files_give_the_reported_accuracy(moras, own_run):
    run, images = own_run
    moras("export", run, "--out", "e")
    (folder,) = (run / e["folder"] for e in read(run / "models.json") if e["recommended"])
    command = [sys.executable, "-c", WITHOUT_MORAS, "e/model.onnx", folder, images]
    clean = read(folder / "evaluation.json")["accuracy"]["clean"]
    assert 0.5 < float(subprocess.check_output(command)) == clean < 1
    program = torch.export.load("e/model.pt2").module()
    for count in (1, 33):
        x = torch.rand(count, 3, 10, 10)
        torch.testing.assert_close(program(x), load(run)(x), atol=1e-4, rtol=1e-4)
    assert str(Path(__file__).parents[2]).encode() not in Path("e/model.onnx").read_bytes()


def test_a_file_that_disagrees_with_its_model_is_not_written(moras, own_run, monkeypatch):
    monkeypatch.setattr("onnxruntime.InferenceSession.run", lambda *_: [np.float32([99, 0, 0])])
    assert "logits are off" in moras("export", own_run[0], "--out", "e", code=1).err
    assert not Path("e").exists()


def test_predictions_match_the_evaluation_and_stay_text(moras, own_run):
    run, images = own_run
    (folder,) = (run / e["folder"] for e in read(run / "models.json") if e["recommended"])
    split = csv.DictReader((folder / "split.csv").read_text().splitlines())
    files = [images / row["file"] for row in split if row["split"] == "test"]
    found = json.loads(moras("predict", run, *files, "--format", "json").out)
    right = [each["class"] == Path(each["file"]).parent.name for each in found]
    assert np.mean(right) == read(folder / "evaluation.json")["accuracy"]["clean"]
    assert found[0]["confidence"] == max(found[0]["confidences"].values())
    assert sum(found[0]["confidences"].values()) == pytest.approx(1)

    shutil.copytree(images / "=1+1", "=1+1")
    rows = list(csv.DictReader(moras("predict", run, "=1+1", "--format", "csv").out.splitlines()))
    assert all(row["file"].startswith("'=1+1/") for row in rows)
    assert "'=1+1" in {row["class"] for row in rows}
    assert "<script>" in moras("predict", run, images).out


def test_a_grey_model_takes_files_of_any_colour_and_size(moras, finished_model):
    digit = Dataset("digits", None).test.pixels[0, 0]
    Image.fromarray(digit).convert("RGB").resize((24, 16), Image.NEAREST).save("a.png")
    expected = load(finished_model)(torch.from_numpy(digit)[None, None] / 255).argmax().item()
    (found,) = json.loads(moras("predict", finished_model, "a.png", "--format", "json").out)
    assert found["class"] == str(expected)


def test_mistakes_are_named(refused, finished_model, finished_search):
    Path("broken.png").write_text("x")
    Path("empty").mkdir()
    assert "broken.png" in refused("predict", finished_model, "broken.png")
    assert "absent.png does not exist" in refused("predict", finished_model, "absent.png")
    assert "holds no images" in refused("predict", finished_model, "empty")
    assert "is a file" in refused("predict", "broken.png", "broken.png")
    assert "folder for both" in refused("export", finished_model, "--out", "a.onnx")
    assert "\x1b" not in refused("predict", finished_model, "\x1b[31m.png")
    assert "no finished model" in refused("export", finished_search)
