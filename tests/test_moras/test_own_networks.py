import csv
import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from helpers import coloured_images, every_augmentation_pays, read, timed_as, write_class_folders
from PIL import Image
from safetensors.torch import load_file, save_file
from timm.models._hub import save_for_hf
from torch import nn
from torchvision.models.resnet import BasicBlock, ResNet

import moras
from fpbetter import Images
from fpbetter.head import fit_head, resize_head
from fpbetter.plugins import FROM_MAIN
from moras.choosing.choose import choose
from moras.choosing.facts import Facts
from moras.comparison.stage import Comparison
from moras.data import Dataset
from moras.settings.declarations import RetrainSettings
from moras.settings.sources import Request, Sources
from moras.training.context import Context
from moras.training.probe import Timing

PIXELS, LABELS = coloured_images(90, 0, size=16)
QUICK = {"device": "cpu", "epochs": 2, "attacks": "fgsm", "checks": False}
NETWORK = """
from torch import nn

class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3, 2), nn.Linear(196, classes)

    def forward(self, x):
        return {"logits": self.head(self.conv(x - 0.5).relu().view(len(x), -1))}

def wrong():
    return Net(7)
"""


@pytest.fixture(autouse=True)
def images(monkeypatch):
    write_class_folders(Path("images"), PIXELS, LABELS)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    FROM_MAIN.clear()


@pytest.fixture
def tiny_timm():
    """A folder as timm and the hub store a model."""
    arguments = {"layers": [1, 1, 1, 1], "channels": [8, 8, 8, 8], "num_classes": 3}
    model = timm.create_model("resnet18", **arguments)
    expected = model.pretrained_cfg | {"mean": [0.1, 0.2, 0.3], "num_classes": 3}
    Path("tiny").mkdir()
    save_file(model.state_dict(), "tiny/model.safetensors")
    del arguments["num_classes"]
    config = {"architecture": "resnet18", "model_args": arguments, "num_classes": 3}
    Path("tiny/config.json").write_text(json.dumps(config | {"pretrained_cfg": expected}))
    return model


def test_a_module_trains_with_fp_better_and_its_onnx_file_gives_the_reported_accuracy():
    module = ResNet(BasicBlock, [1, 1, 1, 1])
    untouched = module.conv1.weight.clone()
    result = moras.retrain(module, "images", method="fp-better", learning_rate=0.01, **QUICK)
    assert torch.equal(module.conv1.weight, untouched) and module.fc.out_features == 1000
    with (result.folder / "split.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "test"]
    x = np.stack([Image.open(Path("images", row["file"])) for row in rows]).transpose(0, 3, 1, 2)
    FROM_MAIN.clear()  # as in another process
    session = onnxruntime.InferenceSession(moras.export(result, out="files").onnx)
    answers = session.run(None, {"images": x.astype(np.float32) / 255})[0].argmax(1)
    right = answers == [int(row["label"]) for row in rows]
    assert right.mean() == pytest.approx(result.evaluation.accuracy["clean"])
    assert [p.label for p in moras.predict(result, x)] == [result.classes[a] for a in answers]
    with pytest.raises(moras.InputError, match="arch=your_module"):
        moras.load(result)
    loaded = moras.load(result, arch=module)
    assert loaded(torch.tensor(x) / 255).argmax(1).tolist() == answers.tolist()


def test_a_function_serves_as_an_architecture_and_then_as_a_teacher():
    Path("own_net.py").write_text(NETWORK)
    first = moras.retrain("own_net:Net", "images", **QUICK | {"epochs": 10})
    assert first.evaluation.accuracy["clean"] == 1
    given = [Image.fromarray(PIXELS[0]), PIXELS[1:3], torch.tensor(PIXELS[3]) / 255]
    assert [p.label[-1] for p in moras.predict(first, given)] == list("0120")
    student = moras.retrain("default-resnet", "images", teacher=first, channels=4, **QUICK)
    assert read(student.folder / "settings.json")["teacher"] == str(first.folder.resolve())
    with pytest.raises(moras.InputError, match=r"logits of shape \(2, 7\), not \(2, 3\)"):
        moras.retrain("own_net:wrong", "images", **QUICK)
    Path("own_net.py").unlink()
    del sys.modules["own_net"]
    with pytest.raises(moras.InputError, match=r"cannot build the network of .*own_net"):
        moras.load(first)


def test_a_pretrained_network_starts_from_its_weights_and_opens_without_them(tiny_timm):
    result = moras.retrain("timm:./tiny", "images", method="linear-probe", **QUICK)
    card = read(result.folder / "model.json")
    assert card["blueprint"]["mean"] == [0.1, 0.2, 0.3]
    stored = load_file(result.folder / "model.safetensors")
    assert torch.allclose(stored["1.network.conv1.weight"], tiny_timm.conv1.weight)
    assert moras.evaluate("timm:./tiny", "images", attacks="fgsm", checks=False).images == 90
    Path("tiny/model.safetensors").rename("tiny/pytorch_model.bin")
    assert len(moras.predict(result, "images")) == 90
    with pytest.raises(moras.InputError, match=r"model\.safetensors"):
        moras.retrain("timm:./tiny", "images", **QUICK)


def test_a_run_on_few_photos_shows_what_robustness_costs_and_ends_on_all_images(
    tiny_timm, monkeypatch, capsys
):
    pixels, labels = coloured_images(60, 1, size=4)
    write_class_folders(Path("photos"), pixels.repeat(18, 1).repeat(18, 2), labels)
    monkeypatch.setattr("moras.pipeline.stage.PRETRAINED", name := f"timm:{Path('tiny').resolve()}")
    monkeypatch.setattr("moras.pipeline.members.PRETRAINED", name)
    second = {"epochs": 4, "channels": 4, "attacks": "fgsm", "checks": False}
    options = {"budget": 1, "channels": 4, "image_size": 16, "zoom": 0.5, "pretrained": True}
    result = moras.run("photos", retrain=second, **QUICK | options)
    entries = read(result.folder / "models.json")
    roles = ["finalist", "baseline", "without defence", "final"]
    assert [entry["role"] for entry in entries] == roles
    assert entries[-1]["recommended"] and "always answering" in capsys.readouterr().out
    own, tuned, _, final = (result.folder / entry["folder"] for entry in entries)
    assert (
        read(own / "settings.json")["zoom"] == 0.5
        and read(own / "settings.json")["space"] == "resnet"
    )
    assert read(tuned / "settings.json")["fit_head"]
    before, after = read(own / "split.json"), read(final / "split.json")
    assert set(after["train"]) == {*before["train"], *before["val"]}
    assert after["test"] == before["test"]


def test_the_larger_copies_are_of_the_same_photos_in_the_same_order():
    pixels, labels = coloured_images(30, 1, size=4)
    write_class_folders(Path("photos"), pixels.repeat(20, 1).repeat(20, 2), labels)
    dataset = Dataset("photos", None)
    train = dataset.split(None, 4).train
    larger = dataset.larger(train)
    assert larger.image_shape == (3, 48, 48)
    assert np.array_equal(larger.labels, train.labels)
    assert np.abs(larger.thumbnails(4) - train.thumbnails(4)).max() < 8


@pytest.mark.parametrize(
    ("file", "call"), [("net.pt", "load_state_dict"), ("net.pt2", "export.load")]
)
def test_a_checkpoint_is_refused_with_the_function_to_write(file, call, refused):
    torch.save(nn.Linear(2, 2), file)
    assert call in refused("evaluate", file, "--dataset", "images")
    assert "def load():" in refused("retrain", "--arch", file, "--dataset", "images")


@pytest.mark.parametrize("data", ["photos", "grey.npz"])
def test_all_rows_of_a_comparison_share_their_test_images(data, tiny_timm):
    pixels, labels = coloured_images(30, 1, size=4)
    write_class_folders(Path("photos"), pixels.repeat(18, 1).repeat(18, 2), labels)
    np.savez("grey.npz", x=PIXELS[..., 0], y=LABELS)
    flags = {"dataset": data, "arch": "default-resnet,timm:./tiny", "seeds": "0", "device": "cpu"}
    rows = Comparison.plan(Sources.read([], flags), None).prepare()
    assert len({plans[0].retrainings[0].scored.fingerprint() for _, plans in rows}) == 1


@pytest.mark.parametrize(
    ("threat", "expected"),
    [({}, (64, 0.06)), ({"epsilon": "2/255"}, (128, 0.016)), ({"norm": "l2"}, (128, 0.016))],
)
def test_fine_tuning_suits_the_epsilon(threat, expected, tiny_timm):
    pixels, labels = coloured_images(60, 1, size=4)
    write_class_folders(Path("photos"), pixels.repeat(18, 1).repeat(18, 2), labels)
    options = QUICK | threat | {"epochs": 1, "val_images": 0}
    settings = read(moras.retrain("timm:./tiny", "photos", **options).folder / "settings.json")
    assert (settings["image_size"], settings["learning_rate"]) == expected


@pytest.mark.parametrize(
    ("side", "given", "names", "expected"),
    [
        (128, {}, ["DARTS"], 128),
        (72, {}, [], 64),
        (128, {"time_budget": 120}, [], 64),
        (128, {"time_budget": 15}, [], 32),
        (128, {}, ["DARTS", "resnet18"], 64),
        (128, {}, ["own_net:Net"], 64),
    ],
)
def test_few_photos_get_more_pixels_where_those_cost_little(
    side, given, names, expected, monkeypatch
):
    pixels, labels = coloured_images(12, 1, size=4)
    write_class_folders(Path("photos"), pixels.repeat(side // 4, 1).repeat(side // 4, 2), labels)
    every_augmentation_pays(monkeypatch)
    Path("own_net.py").write_text(NETWORK)
    timed_as(monkeypatch, lambda _width: Timing(0, 0.01, (0, 0), (0, 0), 0, 0))
    request = Request((), given | {"dataset": "photos", "device": "cpu"}, rivals=tuple(names))
    decision = choose(RetrainSettings, request, Facts(Context.open(request.given)))
    assert decision.settings["image_size"] == expected


@pytest.mark.parametrize("version", [1, 2])
def test_a_teacher_that_has_seen_the_test_images_is_refused_at_any_size(version):
    write_class_folders(Path("whole/train"), PIXELS, LABELS)
    write_class_folders(Path("whole/test"), *coloured_images(9, 1, size=16))
    options = QUICK | {"channels": 4, "epochs": 6}
    teacher = moras.retrain(None, "whole", split_version=version, **options)
    with pytest.raises(moras.InputError, match="has seen 18 of this training's test images"):
        moras.retrain(None, "images", teacher=teacher, image_size=12, **options)


class Awkward(nn.Module):
    """Grey, lazy, squeezing, without gradients, and with a weight that it assigns anew."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 4, 4, 4), nn.LazyLinear(3)

    def forward(self, x):
        self.conv.weight.data = self.conv.weight.data.clamp(-9, 9)
        return self.head(self.conv((255 * x).round() / 255 - 0.5).flatten(1)).squeeze()


def test_an_awkward_network_is_trained_and_judged_like_one_from_elsewhere():
    write_class_folders(
        Path("grey"), PIXELS[..., 0] // 4 + 60 * LABELS.astype("u1")[:, None, None], LABELS
    )
    options = QUICK | {"epochs": 20, "flip": False, "method": "standard", "averaging": 0.9}
    result = moras.retrain(Awkward(), "grey", **options | {"epsilon": 0.3})
    assert read(result.folder / "model.json")["image_shape"] == [1, 16, 16]
    assert not result.evaluation.has_gradients
    assert result.evaluation.worst_case < 0.4 < 0.9 < result.evaluation.accuracy["clean"]
    assert result.load()(torch.rand(1, 1, 16, 16)).shape == (1, 3)


def test_a_network_of_one_size_is_resampled_to_another():
    arguments = {"embed_dim": 16, "depth": 1, "num_heads": 1}
    model = timm.create_model("vit_tiny_patch16_224", **arguments)
    save_for_hf(model, "vit", model_args=arguments, safe_serialization=True)
    result = moras.retrain("timm:./vit", "images", image_size=32, method="linear-probe", **QUICK)
    assert result.load()[1].network.pos_embed.shape == (1, 5, 16)
    assert result.evaluation.accuracy["clean"] == 1


def test_a_convolution_serves_as_a_head():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 9, 1), nn.AvgPool2d(14), nn.Flatten())
    images = Images(torch.from_numpy(PIXELS).permute(0, 3, 1, 2), torch.from_numpy(LABELS))
    resize_head(model, 3)
    fit_head(model, images, (16, 16))
    assert torch.equal(model(images.floats()).argmax(1), images.labels)
