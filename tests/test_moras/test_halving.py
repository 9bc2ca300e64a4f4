from collections import Counter
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pytest
from helpers import candidates, read, timed_as
from simulation import SimulatedPool

from fpbetter import Recipe
from moras.nas.archive import archive_of
from moras.nas.candidates import Candidate, SearchJournal
from moras.nas.domain import Domain
from moras.nas.scheduler import schedule
from moras.nas.stage import Search
from moras.nas.strategies import STRATEGIES, Surrogate
from moras.pipeline.stage import Run
from moras.settings.declarations import SearchSettings
from moras.settings.sources import Sources
from moras.training.context import Context
from moras.training.probe import Timing
from moras.training.rungs import rung_sizes
from moras.training.sizes import typical_of, within_latency
from moras.training.spec import TrainSpec
from moras.training.task import Trained
from search_spaces import Architecture, Blueprint, find_space

SPACE = find_space("darts")
SETTINGS = SearchSettings(population=10, lag=8, attacks="pgd", rungs=3, budget=48)
SMALL = ["--dataset", "digits", "--device", "cpu", "--space", "resnet", "--val-images", 64]
SMALL += ["--attacks", "fgsm", "--channels", 4, "--equal-cost", "--epochs", 1]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    monkeypatch.setattr("moras.nas.strategies.OFFSPRING", 40)


def quality(genes):
    return np.mean(genes[::2]) / 8


def toy_task(genes, rung):
    """Accuracy says nothing before the last rung, and some genomes collapse in the second."""
    if rung == 1 and sum(genes) % 4 == 0:
        return Trained("collapsed", {"clean": 1, "pgd": 0}, 1, 0)
    share = quality(genes) if rung == 2 else 0.99
    losses = None if rung == 2 else dict.fromkeys(("clean", "fgsm"), 1 - quality(genes))
    return Trained("ok", {"clean": share, "pgd": share}, 1, 0, losses=losses)


def search(folder, name, pool, stop_after=None, first=(), **changes):
    journal, strategy = (
        SearchJournal(folder),
        STRATEGIES[name](SETTINGS.model_copy(update=changes), SPACE),
    )
    list(islice(schedule(strategy, Domain(SPACE), journal, pool, toy_task, first), stop_after))
    return journal.in_order()


def test_the_lowest_losses_are_promoted_and_only_the_last_rung_is_named(tmp_path):
    results = search(tmp_path, "random", SimulatedPool(2))
    rungs = [[c for c in results if c.rung == rung] for rung in range(3)]
    assert list(map(len, rungs)) == rung_sizes(SETTINGS) == [36, 8, 4]
    for before, after in pairwise(rungs):
        best = sorted((quality(c.genes) for c in before if c.fit), reverse=True)
        assert [quality(c.genes) for c in after] == best[: len(after)]
    assert any(not c.fit for c in rungs[1])
    finalists = archive_of(results, SETTINGS, "M").finalists
    assert {f.genes for f in finalists} == {c.genes for c in rungs[2]}


@pytest.mark.parametrize("name", STRATEGIES)
def test_workers_and_restarts_change_no_training(name, tmp_path):
    unbroken = search(tmp_path / "a", name, SimulatedPool(1), budget=32)
    for attempt in range(20):
        resumed = search(tmp_path / "b", name, SimulatedPool(5, attempt), 2, budget=32)
    assert resumed == unbroken
    extended = search(tmp_path / "b", name, SimulatedPool(3), budget=64)
    assert extended[:32] == unbroken
    assert Counter(c.rung for c in extended) == {0: 40, 1: 16, 2: 8}


def test_the_default_network_reaches_the_last_rung_however_it_starts(tmp_path):
    results = search(tmp_path, "random", SimulatedPool(2), first=[SPACE.default], with_default=True)
    assert quality(SPACE.default) < np.median([quality(c.genes) for c in results])
    assert [c.rung for c in results if c.genes == SPACE.default] == [0, 1, 2]


@pytest.mark.parametrize("workers", [2, 4, 16])
def test_workers_stay_busy(workers, tmp_path):
    class EqualCost(SimulatedPool):
        def duration(self, task):
            return self.rng.uniform(0.9, 1.1) * (1 if task.losses else 9)

    pool = EqualCost(workers)
    search(tmp_path, "random", pool, budget=24 * workers, **SETTINGS.defaults(workers))
    assert pool.busy / (pool.now * workers) >= 0.8


def test_with_many_workers_only_the_first_wave_is_blind():
    strategy = Surrogate(SETTINGS.model_copy(update=SETTINGS.defaults(32)), SPACE)
    assert [strategy.results_needed(index) for index in (31, 35, 60, 100)] == [0, 4, 12, 37]


def test_a_promoted_candidate_gives_the_same_with_or_without_its_stored_weights(moras, monkeypatch):
    words = ["search", *SMALL, "--rungs", 2, "--budget", 4, "--train-images", 512, "--epochs", 4]
    moras(*words, "--out", "a")
    monkeypatch.setattr("moras.nas.scorers.Trainings.keep", lambda *_: None)
    moras(*words, "--out", "b", "--workers", 1)
    assert candidates("a") == candidates("b")
    lines = candidates("a")
    assert [line["rung"] for line in lines] == [0, 0, 1, 1]
    assert lines[0]["genes"] == list(find_space("resnet").default)
    assert all(finalist["flops"] and finalist["latency"] for finalist in read("a/finalists.json"))


@pytest.fixture
def latency_by_width(monkeypatch):
    monkeypatch.setattr("moras.training.sizes.measure_latency", lambda b, _: b.channels / 10)


def test_a_latency_limit_is_measured_once_and_holds_for_the_model(
    moras, monkeypatch, latency_by_width
):
    words = [
        "retrain",
        *SMALL,
        "--channels",
        12,
        "--max-latency",
        "0.65ms",
        "--no-checks",
        "--out",
        "m",
    ]
    assert "6 channels" in moras(*words).err
    assert (read("m/model.json")["latency"], read("m/settings.json")["max_channels"]) == (0.6, 6)
    monkeypatch.setattr("moras.training.sizes.measure_latency", lambda *_: 99)
    moras(*words)


def test_limits_that_nothing_meets_are_refused_at_once(refused, latency_by_width):
    assert "--max-latency 0.1" in refused("search", *SMALL, "--max-latency", "100us")
    assert "--max-parameters 10" in refused("search", *SMALL, "--max-parameters", 10)
    assert "--rungs 1" in refused("search", *SMALL, "--rungs", 2, "--repeat-share", 0.2)


def test_the_latency_objective_names_the_quickest_first_and_keeps_its_width(moras):
    moras("search", *SMALL, "--objective", "latency", "--budget", 3, "--out", "s")
    front = [finalist for finalist in read("s/finalists.json") if finalist["on_front"]]
    assert [f["latency"] for f in front] == sorted(f["latency"] for f in front)
    assert [f["f1"] for f in front] == sorted((f["f1"] for f in front), reverse=True)
    words = ["--from", "s", "--arch", front[0]["name"], "--epochs", 1, "--attacks", "fgsm"]
    moras("retrain", *words, "--no-checks", "--out", "m")
    assert read("m/model.json")["blueprint"]["channels"] == front[0]["channels"]


def test_a_timed_run_keeps_its_folders_on_other_workers_and_from_its_settings(moras, monkeypatch):
    timing = Timing(0, 0.5, (0, 1e-4), (0, 1e-4), 0, 0)  # so that the budget allows few steps
    timed_as(monkeypatch, lambda _width: timing)
    words = ["run", *SMALL[:10], "--time-budget", "40s", "--baselines", "deep-resnet"]
    words += ["--channels", 4, "--retrain.channels", 4, "--retrain.attacks", "fgsm", "--no-checks"]
    moras(
        *words,
        "--epochs",
        1,
        "--train-images",
        128,
        "--transfer-epochs",
        1,
        "--rungs",
        1,
        "--workers",
        2,
        "--out",
        "r",
    )
    assert 10 < len(candidates("r")) == read("r/settings.json")["budget"] < 40
    models = read("r/models.json")
    assert [model["role"] for model in models] == ["finalist", "baseline"]
    moras("run", "--config", "r/settings.json", "--workers", 1, "--out", "r")
    assert read("r/models.json") == models
    assert len(list(Path("r/models").iterdir())) == 2


def test_the_widest_network_within_a_latency_is_found_past_slower_narrow_ones(monkeypatch):
    monkeypatch.setattr(
        "moras.training.sizes.measure_latency",
        lambda b, _: b.channels / (1 if b.channels % 16 else 4),
    )
    spec = TrainSpec(Blueprint(Architecture(SPACE.default), channels=32), Recipe(), (3, 8, 8), 0)
    assert within_latency(spec, 7).blueprint.channels == 16


def test_a_run_too_short_for_a_search_gives_the_default_network_all_of_its_time(monkeypatch):
    timing = Timing(0, 0.5, (0, 1e-4), (0, 1e-4), 0, 0)
    timed_as(monkeypatch, lambda _width: timing)
    flags = {"dataset": "digits", "device": "cpu", "space": "resnet", "time_budget": 100}
    run = Run.plan(Sources.read([], flags), None)
    assert (run.search.settings.budget, run.search.first) == (1, [find_space("resnet").default])
    member = run.members.finalist(typical_of("resnet"), "a finalist")
    assert run.members.side_by_side([member])[0].settings.time_budget == 100


def test_a_skipped_search_names_its_network_even_if_its_few_steps_taught_it_nothing():
    tried = Candidate(
        0, find_space("resnet").default, "predicts one class", {"clean": 0.5, "pgd": 0.5}, 1, 1
    )
    settings = SearchSettings(space="resnet", attacks="pgd", budget=1)
    assert not archive_of([tried], settings, "M").finalists
    timed = settings.model_copy(update={"time_budget": 20})
    assert archive_of([tried], timed, "M").recommended.genes == tried.genes


def test_a_time_budget_is_only_taken_as_met_from_a_stored_search(moras, monkeypatch):
    timing = Timing(0, 0.5, (0, 1e-4), (0, 1e-4), 0, 0)
    timed_as(monkeypatch, lambda _width: timing)
    words = ["search", *SMALL[:10], "--channels", 4, "--workers", 1, "--budget", 2, "--lag", 4]
    assert "needs a --time-budget" in moras(*words, "--time-budget", "1s", code=2).err
    moras(*words, "--epochs", 1, "--out", "s")
    request = Sources.read(["s/settings.json"], {"time_budget": 3600}).request(
        SearchSettings, "search"
    )
    settings = Search.plan(request, None, Context.open(request.given)).settings
    assert settings.budget > 10 and settings.channels == 4
