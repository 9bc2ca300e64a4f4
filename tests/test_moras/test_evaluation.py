import csv
import shutil
import sys
from pathlib import Path

import foolbox
import pytest
import torch
from helpers import ROOT, TINY_RETRAIN, read
from scipy.stats import binomtest

from fpbetter import outcomes
from moras import load
from moras.choosing.recipes import starting_values
from moras.data import Dataset
from moras.evaluation.chunks import asked_chunks
from moras.evaluation.queries import Queried
from moras.evaluation.result import EvaluationResult, interval
from moras.settings.declarations import EvaluateSettings
from moras.settings.sources import Sources

PLUGINS = """
import torch
import moras

class Wrapped(torch.nn.Module):
    def __init__(self, before):
        super().__init__()
        self.inner, self.before = moras.load({folder!r}), before

    def forward(self, x):
        return self.inner(self.before(x))

def honest():
    return Wrapped(lambda x: x)

def rounding():
    return Wrapped(lambda x: (x * 255).round() / 255)

def misleading():
    return Wrapped(lambda x: x.detach() + (x - x.detach()) * (torch.arange(8) == 3))

def detaching():
    return Wrapped(torch.Tensor.detach)

def three_classes():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3))

def nothing():
    return None

def cheatingFGSM(model, x, labels, epsilon):
    x.requires_grad_()
    loss = torch.nn.functional.cross_entropy(model(x), labels, reduction="sum")
    return x + {reach} * torch.autograd.grad(loss, x)[0].sign()

def like_fgsm_rs(step):
    return step.learn(step.logits(step.attacked()))
"""
FOREIGN = ["--dataset", "digits", "--test-images", 48, "--out", "e"]


@pytest.fixture
def plugins(finished_model, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(reach=5.0):
        Path("mine.py").write_text(PLUGINS.format(folder=str(finished_model), reach=reach))
        sys.modules.pop("mine", None)

    write()
    yield write
    sys.modules.pop("mine", None)


@pytest.mark.parametrize(("right", "count"), [(0, 10), (3, 10), (256, 256), (700, 2000)])
def test_intervals_are_wilsons(right, count):
    expected = binomtest(right, count).proportion_ci(method="wilson")
    assert interval(right, count) == pytest.approx(tuple(expected), abs=1e-6)


def test_the_headline_of_the_first_format_is_not_flattered_by_an_easy_subset():
    stored = read(ROOT / "tests/stored/format-1/model/evaluation.json")
    stored |= {"worst_case": 1.0, "worst_case_images": 2, "unbroken": 0.5}
    result = EvaluationResult.of(Path(), stored)
    assert (result.worst_case, result.headline.share, result.headline.images) == (0.5, 0.5, 40)


def test_a_sound_model_passes_its_checks(finished_model):
    result = read(finished_model / "evaluation.json")
    checks, per_class = result["checks"], result["per_class"]
    assert (checks["signs"], result["added_accuracy"], checks["accuracy"]["unbounded"]) == (
        [],
        {},
        0,
    )
    curve = [point["accuracy"] for point in checks["curve"]]
    assert curve == sorted(curve, reverse=True)
    assert curve[0] > 0.8 > 0.1 > curve[-1]
    for name, overall in (
        ("clean", result["accuracy"]["clean"]),
        ("worst_case", result["worst_case"]),
    ):
        assert sum(row[name] * row["images"] for row in per_class) / 360 == pytest.approx(overall)
        assert result["intervals"][name][0] < overall < result["intervals"][name][1]


def test_foolbox_finds_no_less_than_the_worst_case(finished_model):
    test, model = (
        Dataset("digits", None).test,
        foolbox.PyTorchModel(load(finished_model), (0, 1), "cpu"),
    )
    x, labels = torch.from_numpy(test.pixels) / 255, torch.from_numpy(test.labels)
    _, _, fooled = foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=20)(
        model, x, labels, epsilons=0.1
    )
    assert (
        1 - fooled.float().mean() >= read(finished_model / "evaluation.json")["worst_case"] - 0.01
    )


@pytest.mark.parametrize(
    ("name", "attacks"), [("rounding", "pgd-20"), ("detaching", "pgd,autoattack")]
)
def test_hidden_gradients_buy_no_robustness(moras, plugins, name, attacks):
    words = ["--epsilon", 0.35, "--attacks", attacks, *FOREIGN]
    moras("evaluate", "mine:honest", *words)
    assert read("e/evaluation.json")["worst_case"] < 0.05
    out = moras("evaluate", f"mine:{name}", *words).out
    result = read("e/evaluation.json")
    assert next(share for n, share in result["accuracy"].items() if "pgd" in n) > 0.3
    assert result["worst_case"] < 0.05
    for sign in ("without gradients", "transferred", "unbounded"):
        assert sign in out
    rows = csv.DictReader(Path("e", result["outcomes"]).read_text().splitlines())
    assert "substitute" in rows.fieldnames
    assert "look masked" in Path("e/report.html").read_text()


def test_a_users_attack_is_held_to_the_ball_and_rerun_once_edited(moras, plugins):
    words = [
        "evaluate",
        "mine:honest",
        "--attacks",
        "fgsm,mine:cheatingFGSM",
        "--no-checks",
        *FOREIGN,
    ]
    assert "mine:cheatingFGSM moved pixels further than" in moras(*words).out
    accuracy = read("e/evaluation.json")["accuracy"]
    assert accuracy["mine:cheatingFGSM"] == accuracy["fgsm"] < accuracy["clean"]
    plugins(reach=0)
    assert "clipped" not in moras(*words).out
    assert read("e/evaluation.json")["accuracy"]["mine:cheatingFGSM"] == accuracy["clean"]


def test_a_users_method_trains_like_a_built_in_one(moras, plugins):
    words = ["retrain", *TINY_RETRAIN, "--epochs", 1, "--no-checks", "--method"]
    moras(*words, "mine:like_fgsm_rs", "--out", "a")
    moras(*words, "fgsm-rs", "--out", "b")
    assert Path("a/last.safetensors").read_bytes() == Path("b/last.safetensors").read_bytes()


def test_restarts_only_lower_the_accuracy(moras, finished_model):
    words = ["evaluate", finished_model, "--attacks", "ffgsm,fgsm", "--no-checks", "--out", "e"]
    moras(*words)
    once = read("e/evaluation.json")["accuracy"]
    moras(*words, "--restarts", 8)
    often = read("e/evaluation.json")["accuracy"]
    assert often["ffgsm"] < once["ffgsm"]
    assert often["fgsm"] == once["fgsm"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["mine:honest"], "give the --dataset"),
        (["mine:absent", *FOREIGN], "absent"),
        (["absent:model", *FOREIGN], "No module named"),
        (["mine:nothing", *FOREIGN], "NoneType, not a torch.nn.Module"),
        (["mine:three_classes", *FOREIGN], "has 10 classes"),
        (["mine:honest", *FOREIGN, "--attacks", "transfer"], "--transfer-from"),
        (["mine:honest", *FOREIGN, "--attacks", "mine:absent"], "mine:absent"),
    ],
)
def test_a_mistake_in_a_plug_in_is_named(refused, plugins, words, cause):
    assert cause in refused("evaluate", *words)
    assert not Path("e").exists()


def test_onnxruntime_answers_queries_as_the_model_does_and_leaves_it_the_gradients(
    trained, digits, monkeypatch
):
    monkeypatch.setattr("moras.evaluation.queries.VALUES_BEFORE_CONVERTING", 1)
    queried, attacks = Queried(trained), ["square-100", "bim"]
    ours, plain = (outcomes(model, digits[:64], attacks, 0.15) for model in (queried, trained))
    assert queried.answer != trained.forward
    assert all(torch.equal(ours[name], plain[name]) for name in plain)
    assert ours["square-100"].sum() < ours["clean"].sum()


def test_what_a_check_broke_counts_in_the_headline(moras, finished_model):
    words = ["--attacks", "square-1", "--test-images", 48, "--epsilon", 0.15, "--out", "e"]
    moras("evaluate", finished_model, *words)
    result = read("e/evaluation.json")
    headline = EvaluationResult.read(Path("e")).headline
    assert headline.share == result["worst_case"] <= result["checks"]["accuracy"]["pgd-20"]
    assert result["worst_case"] < result["accuracy"]["square-1"]


def test_a_weaker_evaluation_never_raises_the_headline(moras, finished_model):
    folder = Path(shutil.copytree(finished_model, "m"))
    strong = read(folder / "evaluation.json")["worst_case"]
    for out in ("e", folder):
        printed = moras(
            "evaluate", folder, "--attacks", "square-1", "--no-checks", "--out", out
        ).out
        result = read(Path(out, "evaluation.json"))
        assert result["worst_case"] <= strong < result["accuracy"]["square-1"]
        assert "an earlier evaluation" in printed
    moras("evaluate", folder, "--attacks", "pgd", "--no-checks", "--epsilon", 0.03, "--out", "e")
    moras("evaluate", folder, "--attacks", "square-1", "--no-checks", "--epsilon", 0.03)
    elsewhere = read("e/evaluation.json")["worst_case"]
    assert strong < read(folder / "evaluation.json")["worst_case"] == elsewhere


@pytest.mark.parametrize(("name", "audited"), [("honest", 4), ("misleading", 16)])
def test_autoattack_goes_on_for_as_long_as_it_finds_more(moras, plugins, name, audited):
    words = [
        "--attacks",
        "margin,autoattack",
        "--audit-images",
        4,
        "--epsilon",
        0.25,
        "--no-checks",
    ]
    moras("evaluate", f"mine:{name}", *FOREIGN, *words, "--test-images", 16)
    result = read("e/evaluation.json")
    assert (result["attack_images"]["autoattack"], result["worst_case_images"]) == (audited, 16)
    assert result["worst_case"] == 0


def test_images_that_no_attack_saw_are_not_in_the_headline(moras, finished_model):
    words = ["--attacks", "autoattack", "--autoattack-images", 4, "--epsilon", 0.5, "--no-checks"]
    moras("evaluate", finished_model, *words, "--out", "e")
    result = read("e/evaluation.json")
    assert (result["worst_case"], result["worst_case_images"], result["images"]) == (0, 4, 360)


@pytest.mark.parametrize("preset", ["demo", "cpu", "gpu"])
def test_the_default_evaluation_has_margin_on_all_images_and_an_audit(preset):
    def images(**flags):
        request = Sources.read([], flags).request(EvaluateSettings, "retrain")
        values = starting_values([preset], EvaluateSettings, "retrain")
        values |= request.effort() | request.given
        return {c.attack: c.stop for c in asked_chunks(EvaluateSettings(**values), 10_000, "cpu")}

    assert 64 <= images()["autoattack"] < images()["margin"] == images()["clean"]
    assert images(test_images=10_000)["autoattack"] == images()["autoattack"]
    assert images(test_images=10_000, attacks="autoattack")["autoattack"] == 10_000
    assert images(autoattack_images=7)["autoattack"] == 7
