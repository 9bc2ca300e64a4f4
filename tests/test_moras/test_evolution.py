import heapq
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from moras.evolution.archive import archive_of
from moras.evolution.objectives import DEVIATION_FLOOR, Objectives
from moras.evolution.scheduler import schedule
from moras.evolution.strategies import STRATEGIES, Nsga2, default_lag
from moras.settings import SearchSettings
from moras.storage.journal import Candidate, Journal
from moras.workers.pool import Failure, Pool
from search_spaces import canonical, random_genes

SETTINGS = SearchSettings(population=10, lag=8, attacks="pgd")


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


def candidate(index, clean, pgd, status="ok", genes=None):
    return Candidate(index, genes or (0,) * 32, status, {"clean": clean, "pgd": pgd}, 1, 0)


def toy_task(index, genes):
    """Larger operation numbers are better, and one genome in eight fails."""
    if sum(genes) % 8 == 0:
        return Failure("boom")
    return candidate(index, np.mean(genes[0:16:2]) / 8, np.mean(genes[16::2]) / 8, genes=genes)


class SimulatedPool(Pool):
    """Tasks take from one to three units of simulated time, and are their own results."""

    def __init__(self, size, seed=0):
        super().__init__(size)
        self.rng, self.events = np.random.default_rng(seed), []
        self.now = self.busy = 0.0

    def _start(self, slot, task):
        duration = self.rng.uniform(1, 3)
        self.busy += duration
        heapq.heappush(self.events, (self.now + duration, slot, task))

    def _wait(self, seconds):
        self.now, slot, result = heapq.heappop(self.events)
        return slot, result

    def close(self):
        pass


def search(folder, name, budget, pool, settings=SETTINGS, stop_after=None):
    journal = Journal(folder)
    list(islice(schedule(STRATEGIES[name](settings), journal, budget, pool, toy_task), stop_after))
    return journal.in_order()


@pytest.mark.parametrize("name", STRATEGIES)
def test_workers_restarts_and_extension_change_no_candidate(name, tmp_path):
    unbroken = search(tmp_path / "a", name, 45, SimulatedPool(1))
    assert len({c.genes for c in unbroken}) == 45
    assert all(c.genes == canonical(c.genes) for c in unbroken)
    assert any(c.status == "failed: boom" for c in unbroken)
    search(tmp_path / "b", name, 13, SimulatedPool(3))
    for attempt in range(11):
        resumed = search(tmp_path / "b", name, 45, SimulatedPool(7, attempt), stop_after=3)
    assert resumed == unbroken


def test_a_resumed_search_trains_the_stored_genes_whatever_it_would_ask_now(tmp_path):
    search(tmp_path, "random", 8, SimulatedPool(8), stop_after=1)
    asked, other = Journal(tmp_path).asked, SETTINGS.model_copy(update={"seed": 9})
    assert [c.genes for c in search(tmp_path, "random", 8, SimulatedPool(2), other)] == asked


@pytest.mark.parametrize("workers", [8, 32, 128])
def test_workers_stay_busy_under_the_default_lag(workers, tmp_path):
    pool, settings = (
        SimulatedPool(workers),
        SETTINGS.model_copy(update={"lag": default_lag(workers)}),
    )
    search(tmp_path, "random", 20 * workers, pool, settings)
    assert pool.busy / (pool.now * workers) >= 0.85


def test_nsga2_beats_random_search(tmp_path):
    def best(name):
        results = search(tmp_path / name, name, 200, SimulatedPool(4))
        return max(sum(c.accuracy.values()) for c in results if c.fit)

    assert best("nsga2") > best("random")


def test_offspring_do_not_drift_towards_zero():
    rng = np.random.default_rng(0)
    parents = [candidate(i, 0.5, 0.5, genes=random_genes(rng)) for i in range(30)]
    strategy = Nsga2(SETTINGS.model_copy(update={"population": 30}))
    children = np.array([g for i in range(4) for g in islice(strategy.proposals(i, parents), 150)])
    assert children.mean() == pytest.approx(np.mean([p.genes for p in parents]), abs=0.06)


def test_unfit_candidates_are_the_first_to_go():
    rng = np.random.default_rng(0)
    results = [
        candidate(
            i, *((0.99, 0.99, "collapsed") if i % 2 else (i / 50, 0.1)), genes=random_genes(rng)
        )
        for i in range(20)
    ]
    survivors = {tuple(genes) for genes in Nsga2(SETTINGS).survivors(results).get("X")}
    assert survivors == {c.genes for c in results if c.fit}


def test_statistics_come_from_the_fit_ones_among_the_first_eight():
    first = [candidate(0, 0.9, 0.2), candidate(1, 0.9, 0.9, "collapsed"), candidate(7, 0.9, 0.4)]
    objectives = Objectives.calibrated([*first, candidate(8, 0.9, 0.8)], ["pgd"])
    assert objectives.of({"clean": 0.75, "pgd": 0.5}) == pytest.approx((0.25, -(2**0.5)))
    late = [first[0], replace(first[2], index=11), candidate(12, 0.9, 0.8)]
    assert Objectives.calibrated(late, ["pgd"]) == objectives
    assert Objectives.calibrated(first[:1], ["pgd"]).deviation == {"pgd": DEVIATION_FLOOR}


def test_finalists_are_the_front_by_f2_filled_up_to_four():
    scores = [(0.9, 0.3), (0.5, 0.4), (0.8, 0.2), (0.4, 0.35), (0.3, 0.1)]
    results = [candidate(i, *pair) for i, pair in enumerate(scores)]
    archive = archive_of([*results, candidate(5, 1, 1, "collapsed")], ["pgd"], "MORNet-V1")
    assert [(f.name, f.index, f.on_front, f.recommended) for f in archive.finalists] == [
        ("MORNet-V1-1", 1, True, False),
        ("MORNet-V1-2", 0, True, True),
        ("MORNet-V1-3", 3, False, False),
        ("MORNet-V1-4", 2, False, False),
    ]
    area = 0.9 * 0.3 + 0.5 * 0.1
    assert archive.hypervolume == pytest.approx(area / archive.objectives.deviation["pgd"])


def test_a_long_front_is_kept_whole():
    results = [candidate(i, i / 10, 1 - i / 10) for i in range(7)]
    assert len(archive_of(results, ["pgd"], "MORNet-V1").finalists) == 7
