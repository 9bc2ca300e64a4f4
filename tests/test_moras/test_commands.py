import csv
import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    QUICK,
    TINY,
    TINY_RETRAIN,
    TINY_SEARCH,
    candidates,
    coloured_images,
    read,
    search_results,
    snapshot,
    write_class_folders,
)

from moras import load
from moras.choosing.recipes import starting_values
from moras.data import Dataset
from moras.nas.names import find_finalist
from moras.settings.declarations import RetrainSettings, SearchSettings
from moras.settings.sources import Sources, preset_names
from search_spaces.genome import canonical


def test_a_search_stores_the_promised_fields(finished_search):
    lines, finalists = search_results(finished_search)
    assert [line["index"] for line in lines] == list(range(6))
    assert set(lines[0]) == {
        "index",
        "genes",
        "status",
        "accuracy",
        "parameters",
        "seconds",
        "repeat",
        *("rung", "losses", "channels", "latency"),
    }
    assert list(lines[0]["accuracy"]) == ["clean", "fgsm", "bim", "pgd", "ffgsm", "transfer"]
    assert [f["name"] for f in finalists[:4]] == [f"MORNet-digits-{k}" for k in (1, 2, 3, 4)]
    for finalist in finalists:
        assert lines[finalist["index"]]["genes"] == finalist["genes"]
        assert finalist["f1"] == 1 - finalist["accuracy"]["clean"]
    assert finalists[0]["on_front"]
    assert read(finished_search / "archive.json")["hypervolume"] > 0
    assert "torch" in read(finished_search / "run.json")["environments"][0]["libraries"]


def test_two_workers_stored_settings_and_a_larger_budget_give_the_same(moras, finished_search):
    words = ["search", "--config", finished_search / "settings.json", "--workers", 2, "--out", "s"]
    moras(*words, "--budget", 3)
    first = Path("s/candidates.jsonl").read_text()
    moras(*words)
    assert Path("s/candidates.jsonl").read_text().startswith(first)
    assert search_results("s") == search_results(finished_search)


def test_a_rerun_keeps_its_population_and_changes_no_result(moras):
    words = ["search", *TINY, *QUICK]
    moras(*words, "--budget", 2)
    (folder,) = Path("runs").iterdir()
    before = snapshot(folder)
    moras(*words, "--budget", 2)
    moras(*words, "--budget", 1)
    assert snapshot(folder) == before
    assert "  population = 15\n" in moras(*words, "--budget", 100, "--dry-run", "--verbose").out


def test_a_search_with_no_fit_candidate_says_why(moras):
    result = moras(
        "search", *TINY, *QUICK, "--budget", 2, "--learning-rate", 1e30, "--out", "s", code=1
    )
    assert "no candidate is fit (2 x non-finite" in result.err
    assert not Path("s/finalists.json").exists()


def test_a_retraining_that_diverges_stores_no_model(moras):
    result = moras("retrain", *TINY_RETRAIN, "--learning-rate", 1e30, "--out", "m", code=1)
    assert "non-finite" in result.err.splitlines()[-1]
    assert not Path("m/model.json").exists()


def test_test_images_never_steer_a_search(moras, refused, tmp_path):
    write_class_folders(tmp_path / "train", *coloured_images(240, 0, size=8))
    words = ["--data-dir", tmp_path, *QUICK, "--device", "cpu"]
    moras("search", *words, "--budget", 2, "--out", "without")
    assert "no test images" in refused("retrain", *words, "--arch", "DARTS")
    write_class_folders(tmp_path / "test", *coloured_images(9, 1, size=8))
    moras("search", *words, "--budget", 2, "--out", "with")
    assert search_results("with") == search_results("without")
    assert read("with/finalists.json")[0]["name"] == "MORNet-V1-1"

    write_class_folders(tmp_path / "train", *coloured_images(3, 2, size=8))
    assert "other data" in refused("search", *words, "--budget", 2, "--out", "with")


def test_the_last_line_retrains_the_recommended_finalist(moras, finished_search):
    shutil.copytree(finished_search, "my run's [b]folder")
    last = moras("search", *TINY_SEARCH, "--out", "my run's [b]folder").out.splitlines()[-1]
    label, program, *words = shlex.split(last)
    assert (label, program) == ("Next:", "moras")
    moras(*words, *QUICK, "--no-checks", "--out", "m")
    (recommended,) = (f for f in read(finished_search / "finalists.json") if f["recommended"])
    assert read("m/model.json")["genes"] == recommended["genes"]


def test_a_name_means_the_latest_search_and_inherits_from_it(moras, finished_search):
    shutil.copytree(finished_search, "runs/older")
    own = ["--epsilon", "16/255", "--skeleton", "plain", "--method", "fgsm-rs"]
    moras("search", *TINY, *QUICK, *own, "--budget", 1, "--out", "runs/newer")
    result = moras("retrain", "--arch", "mornet-digits-1", *QUICK, "--out", "m")
    assert "MORNet-digits-1 is taken from runs/newer" in result.err
    card = read("m/model.json")
    assert card["genes"] == candidates("runs/newer")[0]["genes"]
    assert (card["training"]["epsilon"], card["blueprint"]["skeleton"]) == (16 / 255, "plain")


def test_a_finalist_off_the_front_says_so(moras, finished_search):
    folder = Path(shutil.copytree(finished_search, "s"))
    finalists = read(folder / "finalists.json")
    finalists[-1]["on_front"] = False
    (folder / "finalists.json").write_text(json.dumps(finalists))
    result = moras("retrain", "--arch", finalists[-1]["name"], "--from", folder, *QUICK)
    assert "off that search's front" in result.err


def test_the_shipped_finalists_serve_a_fresh_clone():
    found = find_finalist("MORNet-V1-4", None)
    assert found.where == "the finalists shipped with moras"
    assert found.finalist.genes == canonical(found.finalist.genes)
    inherited = {"dataset": "cifar10", "epsilon": 8 / 255, "flip": True}
    assert found.inherited(None) == inherited | {
        "norm": "linf",
        "bit_depth": 16,
        "near_copies": False,
        "split_version": 1,
    }
    assert find_finalist("MORNet-cifar10-resnet-1", None).architecture.space == "resnet"


def test_a_loaded_model_has_the_reported_accuracy(finished_model):
    model, test = load(finished_model), Dataset("digits", None).test
    right = model(torch.from_numpy(test.pixels) / 255).argmax(1).numpy() == test.labels
    evaluation, card = read(finished_model / "evaluation.json"), read(finished_model / "model.json")
    assert not model.training
    assert evaluation["accuracy"]["clean"] == right.mean() > 0.8
    assert (evaluation["images"], evaluation["epsilon"], evaluation["checkpoint"]) == (
        360,
        0.1,
        "best",
    )
    assert card["classes"] == list("0123456789")
    assert card["blueprint"]["architecture"]["concatenate"] == "all"
    history = read(finished_model / "history.json")
    assert card["validation"]["pgd-10"] == max(epoch["validation"]["pgd-10"] for epoch in history)
    split = read(finished_model / "split.json")
    assert not set(split["train"]) & {*split["val"], *test.hex_hashes()}


def test_evaluate_keeps_earlier_results_and_redoes_nothing(moras, finished_model):
    folder = Path(shutil.copytree(finished_model, "m"))
    first = read(folder / "evaluation.json")
    moras(
        "evaluate",
        folder,
        "--epsilon",
        0,
        "--attacks",
        "pgd,transfer,autoattack",
        "--test-images",
        50,
    )
    second = read(folder / "evaluation.json")
    assert set(second["accuracy"].values()) == {second["worst_case"]}
    assert second["attack_images"] == {"pgd": 50, "transfer": 50, "autoattack": 50}
    kept = [read(path) for path in (folder / "evaluations").glob("*.json")]
    assert first in kept
    assert second in kept

    chunks = (folder / "evaluations/chunks.jsonl").read_text()
    moras("evaluate", folder, "--attacks", "fgsm,pgd-10,cw")
    assert read(folder / "evaluation.json") == first
    assert (folder / "evaluations/chunks.jsonl").read_text() == chunks


def test_the_worst_case_is_of_all_images_that_nothing_broke(moras, finished_model):
    words = ["--attacks", "fgsm,autoattack", "--epsilon", 0.22, "--autoattack-images", 6]
    printed = moras("evaluate", finished_model, *words, "--no-checks", "--out", "e").out
    result = read("e/evaluation.json")
    rows = list(csv.DictReader(Path("e", result["outcomes"]).read_text().splitlines()))
    assert [row["autoattack"] != "" for row in rows] == [True] * 6 + [False] * 354
    unbroken = ["0" not in (row["fgsm"], row["autoattack"]) for row in rows]
    assert (result["worst_case"], result["worst_case_images"]) == (sum(unbroken) / 360, 360)
    for text in (printed, Path("e/report.html").read_text()):
        for part in (f"{sum(unbroken) / 360:.1%}", "L∞", "8 x 8 grey", "10 classes (0, 1,"):
            assert part in text


def test_run_retrains_and_evaluates_every_finalist(moras):
    second = ["--retrain.epochs", 2, "--retrain.cells", 1, "--retrain.attacks", "pgd-3"]
    moras("run", *TINY, *QUICK, "--budget", 2, "--test-images", 40, *second, "--out", "r")
    models = list(Path("r/models").iterdir())
    genes = [read(model / "model.json")["genes"] for model in models]
    assert sorted(genes) == sorted(finalist["genes"] for finalist in read("r/finalists.json"))
    for model in models:
        settings = read(model / "settings.json")
        assert (settings["epochs"], settings["cells"], settings["channels"]) == (2, 1, 16)
        assert read(model / "evaluation.json")["attack_images"] == {"pgd-3": 40}
    before = snapshot("r")
    moras("run", "--config", "r/settings.json", "--out", "r")
    assert snapshot("r") == before


def test_a_dry_run_prints_the_cost_and_stores_nothing(moras, finished_model):
    out = moras("run", *TINY, "--budget", 3, "--epsilon", "8/255", "--dry-run", "--verbose").out
    assert f"  epsilon = {8 / 255}\n" in out
    assert "In all, 6 training(s)" in out
    assert (
        "In all, 0 training(s)" in moras("evaluate", finished_model, "--out", "e", "--dry-run").out
    )
    assert list(Path().iterdir()) == []


def test_files_then_flags_win_and_a_file_may_be_saved_on_windows():
    text = 'epochs = 5\r\nbatch-size = 32\r\nattacks = "FGSM, pgd"\r\n[search]\r\nepochs = 7\r\n'
    Path("a.toml").write_bytes(text.encode("utf-8-sig"))
    Path("b.toml").write_text("batch_size = 16\ncells = 3\nbudget = 9")
    sources = Sources.read(["a.toml", "cpu", "b.toml"], {"cells": 4})
    shared = {"batch_size": 16, "cells": 4, "attacks": ("fgsm", "pgd")}
    assert sources.presets == ("cpu",)
    assert sources.request(SearchSettings, "search").given == shared | {"epochs": 7, "budget": 9}
    assert sources.request(RetrainSettings, "retrain").given == shared | {"epochs": 5}


@pytest.mark.parametrize("name", sorted(set(preset_names()) - {"table", "fine-tuning"}))
def test_a_retraining_is_longer_than_a_candidates_in_every_preset(name):
    search = SearchSettings(**starting_values([name], SearchSettings, "search"))
    retrain = RetrainSettings(**starting_values([name], RetrainSettings, "retrain"))
    assert retrain.epochs > search.epochs


def test_a_run_redoes_nothing_when_its_data_moves_or_a_search_reopens_it(moras):
    write_class_folders(Path("here/train"), *coloured_images(240, 0, size=8))
    write_class_folders(Path("here/test"), *coloured_images(9, 1, size=8))
    words = [*QUICK, "--device", "cpu", "--budget", 1, "--out", "r"]
    second = ["--retrain.epochs", 2, "--retrain.cells", 1, "--retrain.attacks", "fgsm"]
    moras("run", *words, *second, "--data-dir", "here")
    Path("here").rename("there")
    moras("search", *words, "--data-dir", "there")
    result = moras("run", "--config", "r/settings.json", "--out", "r")
    assert "2 of 2 epochs are done" in result.err
    assert len(list(Path("r/models").iterdir())) == 1


def test_spelling_out_a_default_continues_the_same_search(moras):
    words = ["search", *TINY, *QUICK, "--budget", 1]
    moras(*words)
    assert "1 of 1 trainings are done" in moras(*words, "--seed", 0, "--strategy", "surrogate").err
