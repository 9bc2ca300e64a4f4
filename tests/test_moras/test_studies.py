import csv
import json
import shutil
from pathlib import Path

import numpy as np
import optuna
import pytest
from helpers import TINY, read, snapshot
from safetensors.torch import load_file, save_file

from moras.comparison.grid import Grid
from moras.comparison.stage import Comparison
from moras.errors import Stopped
from moras.output.formats import as_csv, as_markdown
from moras.output.latex import as_latex
from moras.settings.sources import CONFIGS, Sources
from moras.tuning.study import Study, Trial, is_hopeless
from moras.tuning.verdict import Leader, verdict_on

SMALL = ["--space", "nb201", "--train-images", 192, "--val-images", 32, "--batch-size", 32]
TUNE = ["tune", *TINY, *SMALL, "--arch", "000300", "--epochs", 4, "--leaders", 0]
COMPARE = ["compare", *TINY, *SMALL, "--epochs", 2, "--attacks", "fgsm,pgd", "--test-images", 50]
PAPER_PRESETS = sorted(path.stem for path in CONFIGS.glob("papers/*-*-[0-9].toml"))


def table(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def trials(folder):
    lines = map(json.loads, Path(folder, "trials.jsonl").read_text().splitlines())
    return sorted(({**line, "seconds": None} for line in lines), key=lambda line: line["index"])


def test_a_tuning_stopped_halfway_ends_with_the_same_trials(moras, monkeypatch):
    words = [*TUNE, "--budget", 6, "--tune", "p-min,learning-rate", "--lag", 2]
    moras(*words, "--workers", 1, "--out", "a")
    export = Study.export

    def stop_after_three(study):
        if len(study.results) == 3:
            raise Stopped("a test", 1)
        export(study)

    with monkeypatch.context() as patch:
        patch.setattr(Study, "export", stop_after_three)
        moras(*words, "--workers", 2, "--out", "b", code=1)
    assert "3 of 6 trials are done" in moras(*words, "--workers", 2, "--out", "b").err
    assert trials("a") == trials("b")
    assert trials("a")[0]["params"] == {"mu": 0.04, "p_min": 0.5, "learning_rate": 0.111}
    stored = optuna.load_study(study_name=None, storage="sqlite:///b/study.db").trials
    assert [(t.params, t.value) for t in stored] == [(t["params"], t["value"]) for t in trials("a")]
    assert len({trial.params["mu"] for trial in stored}) == 6


def test_the_leaders_are_repeated_on_validation_images_and_the_result_is_a_config(moras):
    words = [*TUNE, "--budget", 2, "--leaders", 1, "--repeats", 2, "--autoattack-images", 2]
    words += ["--epsilon", 0.3, "--out", "t"]  # so that AutoAttack soon has no image left
    assert "2 training(s)" not in moras(*words, "--dry-run").out
    printed = moras(*words).out
    assert "within noise" in printed or "gained nothing" in printed
    assert {read(path)["split"] for path in Path("t").glob("models/*/validation.json")} == {"val"}
    assert not list(Path("t").rglob("evaluation.json"))
    assert len(list(Path("t/models").iterdir())) == 4
    moras("retrain", "--config", "t/best.toml", "--attacks", "fgsm", "--out", "m")
    training = read("m/model.json")["training"]
    assert (training["mu"], training["variant"]) == (read("t/tuning.json")["best"]["mu"], "paper")
    assert read("m/history.json")[-1]["p_min"] > 0.5


def test_only_a_trial_that_is_well_behind_at_half_time_is_pruned():
    earlier = [Trial(i, {}, "complete", 0.6, [0.2, 0.4, 0.5, 0.6], 1) for i in range(2)]
    assert is_hopeless([0.1, 0.3], 4, earlier)
    assert not is_hopeless([0.1, 0.39], 4, earlier)
    assert not is_hopeless([0.0], 4, earlier)
    assert not is_hopeless([0.1, 0.3], 4, earlier[:1])


def test_a_gain_counts_only_beyond_the_noise_of_seeds_and_of_images():
    def verdict(scores, images):
        return verdict_on([Leader(0, {}, [0.4] * 3, 0, 0), Leader(5, {}, scores, 0, 0)], images)

    assert not verdict([0.45, 0.46, 0.455], 5000).within_noise
    assert verdict([0.45, 0.46, 0.455], 100).within_noise
    assert verdict([0.38, 0.53, 0.455], 5000).within_noise


def test_a_grid_is_trained_once_and_summarised_from_each_models_evaluation(moras):
    words = [*COMPARE, "--arch", "000300", "--method", "fgsm-rs,dropout", "--seeds", "0,1"]
    words += ["--vary", "epsilon=0.05,0.1", "--landscape", "--out", "c"]
    assert "In all, 8 training(s)" in moras(*words, "--dry-run").out
    assert "dropout†" in moras(*words).out
    runs, lines = table("c/runs.csv"), table("c/results.csv")
    assert (len(runs), len(lines)) == (16, 8)
    for line in (line for line in lines if line["checkpoint"] == "best"):
        own = [r for r in runs if all(r[k] == line[k] for k in ("method", "epsilon", "checkpoint"))]
        results = [read(f"c/{run['folder']}/evaluation.json") for run in own]
        assert {result["epsilon"] for result in results} == {float(line["epsilon"])}
        shares = [result["accuracy"]["pgd"] for result in results]
        expected = (np.mean(shares), np.std(shares, ddof=1))
        assert (float(line["pgd"]), float(line["pgd sd"])) == pytest.approx(expected)
    assert sum(float(line["robustness"]) for line in lines) == pytest.approx(0, abs=1e-9)
    drawn = {path.stem for path in Path("c/figures").glob("*.pdf")}
    assert drawn == {"curves", "landscapes", "time-fgsm", "time-pgd", "time-worst-case"}
    before = snapshot("c/models")
    moras("compare", "--config", "c/settings.json", "--out", "c", "--no-landscape")
    assert (snapshot("c/models"), table("c/results.csv")) == (before, lines)


def test_a_row_that_fails_is_named_and_the_others_stand(moras, refused):
    words = [*COMPARE, "--arch", "000300", "--seeds", 0, "--vary", "learning-rate=0.2,1e30"]
    assert "Left out: learning_rate 1e+30, seed 0" in moras(*words, "--out", "c").out
    assert [line["seeds"] for line in table("c/results.csv")] == ["1", "1", "0", "0"]
    tested = table("c/results.csv")
    moras(*words, "--split", "val", "--test-images=20", "--out", "c")
    assert table("c/results.csv") == tested != table("c/validation/results.csv")
    assert "epsilon unset, not 0.2" in refused(*words, "--epsilon", 0.2, "--out", "c")
    (last,) = Path("c").glob("models/*/last.safetensors")
    save_file({name: tensor * np.nan for name, tensor in load_file(last).items()}, last)
    assert "its last checkpoint" in moras(*words, "--out", "c").out
    assert [line["seeds"] for line in table("c/results.csv")] == ["1", "0", "0", "0"]
    assert "split" not in read("c/settings.json")


@pytest.mark.draws
def test_a_paper_preset_with_its_searches_runs_when_scaled_down(moras):
    words = ["--config", "moras-table-2", "--budget", 2, "--references", "000300", "--references"]
    words += ["000200", "--transfer-source", "DARTS", "--transfer-epochs", 1, "--seeds", 0]
    moras("compare", *TINY, *SMALL, *words, "--epochs", 3, "--test-images", 20, "--out", "c")
    names = {line["arch"].rpartition("-")[0] for line in table("c/results.csv")}
    assert names == {
        "MORNet-digits-nb201-random",
        "MORNet-digits-nb201-fgsm",
        "SGANet-digits-nb201",
    }
    (calibration,) = Path("c/searches").glob("calibration-*")
    lines = (calibration / "networks.jsonl").read_text().splitlines()
    errors = [1 - json.loads(line)["accuracy"]["fgsm"] for line in lines]
    for search in Path("c/searches").glob("search-*"):
        assert read(search / "archive.json")["errors"]["mean"]["fgsm"] == pytest.approx(
            np.mean(errors)
        )
        assert (search / "figures/cells.svg").exists()


@pytest.mark.parametrize("name", PAPER_PRESETS)
def test_every_paper_preset_can_be_planned(name):
    flags = {"dataset": "digits", "seeds": (0,), "stem_stride": 1}
    comparison = Comparison.plan(Sources.read([name], flags), None)
    rows = comparison.grid.rows
    assert len(rows) >= 2
    for row in rows:
        (model,) = comparison.planned(row)[0].retrainings
        assert model.settings.epochs in (30, 36, 90, 110, 200)
        assert (model.settings.sampled_share, model.settings.crop) == (1, True)


def test_published_figures_stay_with_the_papers_own_rows():
    def rows(**flags):
        return Grid.read(Sources.read(["fp-better-table-2"], flags)).rows

    assert rows(epochs=1)[-1].published["best"]["autoattack"] == 0.4535
    assert [row.published for row in rows(method=("yopo",))] == [{}]
    assert not Grid.read(Sources.read(["fp-better-table-1"], {"method": "yopo"})).rows[0].published


def test_a_flag_overrides_what_a_preset_varies():
    grid = Grid.read(Sources.read(["fp-better-figure-4"], {"epsilon": 0.1}))
    assert (len(grid.rows), grid.common) == (1, {"checks": False, "epsilon": 0.1})


def test_calibration_gives_a_config_whose_statistics_a_search_uses(moras, refused):
    words = ["calibrate", *TINY, "--val-images", 64, "--attacks", "fgsm", "--out", "c"]
    moras(*words, "--references", "DARTS,RACL")
    errors = [
        1 - json.loads(n)["accuracy"]["fgsm"]
        for n in Path("c/networks.jsonl").read_text().splitlines()
    ]
    search = ["search", "--config", "c/statistics.toml", "--budget", 1]
    moras(*search, "--out", "s")
    assert read("s/archive.json")["errors"]["mean"] == {"fgsm": pytest.approx(np.mean(errors))}
    assert "lack pgd" in refused(*search, "--attacks", "pgd")


def test_the_transfer_attack_can_come_from_a_stored_model(moras, finished_model):
    shutil.copytree(finished_model, "source")
    words = ["--attacks", "fgsm,transfer", "--transfer-from", "source", "--out", "e"]
    moras("evaluate", finished_model, *words)
    accuracy = read("e/evaluation.json")["accuracy"]
    assert accuracy["transfer"] == accuracy["fgsm"] < accuracy["clean"]  # it is its own source


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([*TUNE, "--epochs", 2], "first acts in the third epoch"),
        ([*TUNE, "--method", "free"], "belongs to fp-better"),
        ([*TUNE, "--tune", "epochs"], "choose from mu"),
        ([*TUNE, "--autoattack-images", 33], "32 validation images"),
        (COMPARE, "give --arch"),
        ([*COMPARE, "--arch", "DARTS,VGG-11", "--method", "fp-better"], "VGG-11 has none"),
        ([*COMPARE, "--arch", "DARTS", "--method", "free,fre"], "unknown method 'fre'"),
        ([*COMPARE, "--arch", "DARTS", "--vary", "epsilom=0.1"], "did you mean 'epsilon'"),
        ([*COMPARE, "--arch", "DARTS", "--vary", "epsilon=0.1,8"], "8/255"),
        ([*COMPARE, "--arch", "DARTS", "--vary", "mu"], "mu=A,B"),
        ([*COMPARE, "--arch", "DARTS", "--vary", "split=val,test"], "evaluated alike"),
        (["calibrate", *TINY, "--references", "VGG-11"], "at least two"),
        (["retrain", *TINY, "--arch", "DARTS", "--transfer-from", "."], "needs transfer among"),
        (["retrain", *TINY, "--arch", "DARTS", "--val-images", 0, "--split", "val"], "validation"),
        (["retrain", "--arch", "DARTS", "--dataset", "imagenet"], "no train/<class>/"),
    ],
)
def test_bad_input_is_refused_before_any_work(words, cause, refused):
    assert cause in refused(*words)
    assert list(Path().iterdir()) == []


def test_text_stays_text_in_every_format():
    rows = [{"name": "=1+1", "note": r"a|b_c & \input{x} <b>", "score": "1"}]
    assert as_csv([{"name": "=1+1", "score": -1.5}]) == "name,score\n'=1+1,-1.5\n"
    assert r"a\|b\_c \& \\input{x} \<b\>" in as_markdown(rows, [])
    assert r"\& \textbackslash{}input\{x\}" in as_latex(rows, [], "")


@pytest.mark.parametrize("preset", ["demo", "cpu", "gpu", "fp-better"])
def test_a_presets_default_method_is_no_choice_of_the_comparison(preset):
    (row,) = Grid.read(Sources.read([preset], {"arch": "VGG-19-BN"})).rows
    assert row.settings == {"arch": "VGG-19-BN"}
