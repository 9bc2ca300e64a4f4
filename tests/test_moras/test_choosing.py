"""Each setting is decided once, keeps the user's value, and has a reason."""

import html
import json
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    TINY,
    coloured_images,
    decided,
    every_augmentation_pays,
    read,
    timed_as,
    write_class_folders,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fpbetter import Recipe, margin, scoring
from moras.choosing.facts import Facts
from moras.choosing.setup import locate, set_up
from moras.data import decoding
from moras.pipeline.stage import Run
from moras.settings.declarations import EvaluateSettings, RetrainSettings
from moras.settings.guide import MAIN
from moras.settings.scopes import Scope, names_in
from moras.settings.sources import Request, Sources, as_json
from moras.storage.fingerprints import fingerprint
from moras.training.context import Context
from moras.training.costs import Estimator
from moras.training.probe import Probe, Timing
from moras.training.sizes import typical_of
from moras.training.spec import recipe_of
from moras.workers.hardware import Allocation
from moras.workers.pool import Worker

QUICK = ["--channels", 4, "--attacks", "fgsm", "--no-checks", "--device", "cpu"]
shares_a_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
FLAGS = st.fixed_dictionaries(
    {},
    optional={
        "method": st.sampled_from(["fp-better+", "fgsm-rs", "yopo"]),
        "optimizer": st.sampled_from(["sgd", "muon", "adamw"]),
        "learning_rate": st.sampled_from([0.003, 0.14]),
        "batch_size": st.sampled_from([8, 128]),
        "channels": st.sampled_from([4, 48]),
        "stem_stride": st.integers(1, 4),
        "image_size": st.sampled_from([16, 72]),
        "epochs": st.sampled_from([1, 60]),
        "val_images": st.sampled_from([0, 9]),
        "validations": st.integers(0, 3),
        "zoom": st.sampled_from([0.7, 1.0]),
        "shift": st.integers(1, 3),
        "noise": st.sampled_from([0.5, 1.0]),
        **dict.fromkeys(("flip", "crop", "balance", "recover"), st.booleans()),
    },
)


@pytest.fixture
def photos(monkeypatch):
    every_augmentation_pays(monkeypatch)
    pixels, labels = coloured_images(60, 1, size=4)
    write_class_folders(Path("photos"), pixels.repeat(32, 1).repeat(32, 2), labels)
    return "photos"


def timing_of(step):
    return lambda width: Timing(0.1, step * (width / 32) ** 1.5, (0, 1e-5), (0, 3e-5), 0, 0)


@shares_a_folder
@given(FLAGS, st.sampled_from([(), ("gpu",), ("fine-tuning",)]))
def test_the_users_values_always_survive(photos, flags, presets):
    decision = decided(*presets, dataset=photos, **flags)
    assert decision.settings.items() >= as_json(RetrainSettings, flags).items()
    assert all(decision.reasons[name][0] == "you" for name in flags)


@shares_a_folder
@given(st.floats(0.002, 0.2), st.integers(30, 3000), st.sampled_from([0, 256]))
def test_the_predicted_cost_fits_the_budget(monkeypatch, step, seconds, val_images):
    timed_as(monkeypatch, timing_of(step))
    decision = decided(dataset="digits", time_budget=seconds, val_images=val_images)
    own, timing = (
        RetrainSettings(**decision.settings),
        timing_of(step)(decision.network["channels"]),
    )
    estimator = Estimator(Context.open({"dataset": "digits", "device": "cpu"}), Allocation(1, 1))
    cost = timing.training(recipe_of(own), own.train_images)
    cost += own.validations * estimator.validation_seconds(timing, recipe_of(own), val_images)
    assert 0.9 * seconds < cost <= seconds


@shares_a_folder
@given(FLAGS)
def test_continuing_on_another_device_changes_nothing(photos, flags):
    def planned(device):
        context = Context.open(request.given | {"device": "cpu"})
        context.hardware.device = device
        return set_up(locate("model", request, context, None), request, Facts(context))

    shutil.rmtree("runs", ignore_errors=True)
    request = Sources.read([], flags | {"dataset": photos}).request(RetrainSettings, "retrain")
    with (begun := planned("cpu")).claimed():
        pass
    continued = planned("cuda")
    assert (continued.folder, continued.settings) == (begun.folder, begun.settings)
    assert continued.network().blueprint == begun.network().blueprint
    shutil.rmtree("runs")
    assert planned("cuda").settings.arch != begun.settings.arch


def test_the_defaults_that_help_shows_are_what_users_get():
    write_class_folders(Path("train"), *coloured_images(30, 0))
    write_class_folders(Path("test"), *coloured_images(3, 1))
    values, declared = decided(data_dir=".").settings, RetrainSettings().model_dump(mode="json")
    names = {*MAIN["retrain"].split(), "skeleton", "schedule", "momentum", "stem_stride"}
    names = names & values.keys() - names_in(RetrainSettings, Scope.CHOSEN) - {"arch", "device"}
    assert {n: values[n] for n in names} == {n: declared[n] for n in names}
    assert (Recipe().method, Recipe().epochs) == ("fp-better", 110)


@pytest.mark.parametrize("flags", [{"flip": False}, {"crop": False}])
def test_the_stride_follows_the_pixels_whatever_the_augmentation(photos, flags):
    usual, own = (decided(dataset=photos, **each).settings for each in ({}, flags))
    assert own["image_size"] == usual["image_size"]
    assert own["stem_stride"] == usual["stem_stride"] >= 4


def test_the_rate_follows_the_optimiser_and_the_batch():
    def rate(**flags):
        return decided(dataset="digits", **flags).settings["learning_rate"]

    assert (rate(), rate(batch_size=8), rate(optimizer="adamw")) == (0.14, 0.07, 0.001)
    flags = {"dataset": "digits", "device": "cpu", "optimizer": "adamw", "learning_rate": 0.003}
    members = Run.plan(Sources.read([], flags | {"baselines": "DARTS"}), None).members
    assert members.side_by_side(members.baselines())[0].settings.learning_rate == 0.003


def test_fine_tuning_is_laid_over_the_machines_preset(photos):
    values = decided("fine-tuning", dataset=photos).settings
    assert (values["fit_head"], values["recover"], values["audit_images"]) == (True, True, 64)


def test_a_timed_training_without_validation_images_watches_for_a_collapse(monkeypatch):
    timed_as(monkeypatch, timing_of(0.05))
    assert decided(dataset="digits", time_budget=100, val_images=0).settings["validations"] > 2


def test_a_shortened_training_drops_what_suits_a_long_one(photos, monkeypatch):
    timed_as(monkeypatch, timing_of(1))
    long = decided(dataset=photos, channels=32).settings
    short = decided(dataset=photos, channels=32, time_budget=21, batch_size=2).settings
    assert long["epochs"] > 50 > 2 >= short["epochs"]
    assert (long["crop"], long["shift"], long["zoom"]) == (True, 16, 0.5)
    assert (short["crop"], short["shift"], short["zoom"]) == (False, None, 1)


def test_a_budget_chooses_the_noise_for_the_length_that_it_allows(monkeypatch):
    timed_as(monkeypatch, timing_of(1))
    write_class_folders(Path("train"), *coloured_images(60, 0))
    write_class_folders(Path("test"), *coloured_images(3, 1))
    for seconds, noise in ((30, 1), (300, None)):
        values = decided(data_dir=".", channels=32, time_budget=seconds).settings
        assert values["noise"] == noise


def test_timed_steps_read_the_images_that_the_training_does(photos, monkeypatch):
    flags = {"dataset": photos, "device": "cpu", "stream": True, "image_size": 16, "zoom": 0.5}
    request = Request((), as_json(RetrainSettings, flags | {"channels": 4}))
    context = Context.open(request.given)
    setup = set_up(locate("model", request, context, None), request, Facts(context))
    sizes, decode, worker = [], decoding.decode, Worker(setup.arrays(), "cpu")
    monkeypatch.setattr(
        decoding, "decode", lambda p, sizing: sizes.append(sizing.height) or decode(p, sizing)
    )
    Probe(setup.network(), steps=2)(worker)
    assert sizes.count(24) >= 3 * setup.settings.batch_size


def test_test_images_replace_only_a_presets_number_for_autoattack():
    Path("own.toml").write_text("autoattack_images = 50")
    assert decided(dataset="digits", test_images=99).settings["autoattack_images"] is None
    assert decided("own.toml", dataset="digits", test_images=99).settings["autoattack_images"] == 50
    request = Sources.read(["own.toml"], {"test_images": 99}).request(EvaluateSettings, "retrain")
    assert request.given["autoattack_images"] == 50


def test_a_comparison_needs_no_architecture(moras):
    assert "In all, 3 training(s)" in moras("compare", *TINY, "--dry-run").out


def test_other_weights_of_a_teacher_give_another_model(moras, refused, finished_model):
    shutil.copytree(finished_model, "teacher")
    words = ["retrain", "--dataset", "digits", *QUICK, "--epochs", 2, "--teacher", "teacher"]
    moras(*words)
    (folder,) = Path("runs").iterdir()
    weights = bytearray(Path("teacher/model.safetensors").read_bytes())
    weights[-4] ^= 1
    Path("teacher/model.safetensors").write_bytes(weights)
    assert "teacher" in refused(*words, "--out", folder)
    assert "In all, 1 training(s)" in moras(*words, "--dry-run").out


def test_a_fingerprint_follows_the_nesting_of_values():
    first, second = [1], [2]
    assert fingerprint([[64, 64], [128]]) != fingerprint([[64], [64, 128]])
    assert fingerprint([first, second, first]) != fingerprint([first, second, second])


def test_the_reasons_and_the_commands_that_a_user_is_shown(moras, monkeypatch):
    write_class_folders(Path("images"), *coloured_images(90, 0, size=8))
    words = ["retrain", "--dataset", "images", *QUICK, "--epochs", 4, "--method", "standard"]
    short, full = (moras(*words, "--dry-run", *more).out for more in ([], ["--verbose"]))
    line = "a stride of 1: the images are small (--stem-stride)"
    assert line in short and line in full
    assert "p_min = 0.5" in full and "p_min" not in short
    following = moras(*words, "--out", "./-m").out.splitlines()[-1]
    assert shlex.split(following)[2:] == ["export", "./-m"]
    page = html.unescape(Path("-m/report.html").read_text())
    assert "the images are small" in page and "the best on clean validation images" in page
    monkeypatch.chdir("-m")
    moras(*shlex.split(re.search(r"moras retrain [^<\n]*", page)[0])[1:])
    assert read("../-m-again/model.json")["blueprint"] == read("model.json")["blueprint"]


def test_common_mistakes_are_reported_without_torch():
    lines = ["retrain --epoch 3", "run --dataset nowhere", "evaluate nowhere", "export nowhere"]
    lines += ["search --epsilon 8", "retrain --epochs 0", "tune --from x", "retrain --teacher x"]
    lines += ["predict nowhere a.png", "report nowhere", "compare --data-dir nowhere"]
    script = (
        "import sys; from moras.cli import execute\n"
        f"assert all(execute(line.split()) == 2 for line in {lines})\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_only_an_attack_that_has_changed_is_run_again(moras, finished_model, monkeypatch):
    log = Path(shutil.copytree(finished_model, "m"), "evaluations/chunks.jsonl")
    before = log.read_text()
    monkeypatch.setitem(scoring.VERSIONS, "cw", 2)
    moras("evaluate", "m", "--attacks", "fgsm,pgd-10,cw")
    assert re.findall(r'"attack": "(\S+)"', log.read_text().removeprefix(before)) == ["cw"]


def test_the_attacks_are_those_that_their_versions_stand_for():
    """If this fails, raise the changed attack's number in `scoring.VERSIONS`."""
    steps = [*scoring.ATTACKS.values(), margin.TOWARDS_A_TARGET, margin.RETRY]
    assert [(a.steps, a.step_size, a.random_start, a.loss.__name__) for a in steps] == [
        (1, 1, False, "log_odds"),
        (7, 0.25, False, "log_odds"),
        (7, 0.25, True, "log_odds"),
        (1, 1.25, True, "log_odds"),
        (20, 0.25, True, "margin"),
        (20, 2, False, "targeted_margin"),
        (30, 1.5, True, "targeted_margin"),
    ]
    assert (margin.GRADIENT_PASSES, version("pyautoattack")) == (97, "0.2.0")


def test_flags_beside_a_settings_file_reopen_only_what_depends_on_them(monkeypatch):
    def again(decision, **flags):
        Path("s.json").write_text(json.dumps(decision.as_config()))
        return decided("s.json", **flags)

    timed_as(monkeypatch, timing_of(0.05))
    paper = decided("paper", dataset="digits", arch="DARTS")
    timed = again(paper, time_budget=60).settings
    changed = {name for name, value in timed.items() if value != paper.settings[name]}
    assert changed <= {"time_budget", "steps", "epochs", "validations"} and timed["steps"]
    repeat = again(decided(dataset="digits", time_budget=60))
    assert again(repeat, optimizer="adamw").settings["learning_rate"] == 0.001
    assert again(repeat, time_budget=6000).settings["channels"] > repeat.settings["channels"]
    assert again(repeat, epochs=3).settings["steps"] is None


def test_a_run_keeps_its_split_and_the_retraining_flags_that_it_was_given(moras, monkeypatch):
    def of_its_model(*configs, out=None, **flags):
        members = Run.plan(Sources.read(configs, flags), out).members
        return members.side_by_side([members.finalist(typical_of("resnet"), "")])[0].settings

    write_class_folders(Path("images"), *coloured_images(90, 0, size=8))
    flags = {"dataset": "images", "device": "cpu", "epsilon": 0.02, "flip": False, "epochs": 1}
    given = {"split_version": 1, "retrain": {"batch_size": 8, "channels": 4}}
    run = Run.plan(Sources.read([], flags | given), Path("r"))
    with run.search.scorer.claimed(**run.extra_settings):
        pass
    own = of_its_model("r/settings.json", out=Path("r"), retrain={"epochs": 3})
    assert (own.batch_size, own.channels, own.epochs, own.split_version) == (8, 4, 3, 1)
    assert "In all" in moras("run", "--config", "r/settings.json", "--dry-run").out
    timed_as(monkeypatch, timing_of(0.05))
    assert of_its_model("r/settings.json", time_budget=900).batch_size == 8
