import re
import shlex
import shutil
from itertools import product
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY, candidates, read, search_results

from moras import load
from moras.nas.names import family
from moras.settings.declarations import SearchSettings
from search_spaces import Architecture, Blueprint, build, find_architecture, find_space
from search_spaces.sizes import count_flops

QUICK = [*TINY, "--epochs", 1, "--val-images", 64, "--attacks", "fgsm,pgd"]
GENOMES = ["".join(digits) for digits in product("03", "013", "23", "014", "03", "13")]
TABLE = "genes,clean,fgsm,pgd\n" + "".join(
    f"{g},{0.5 + g.count('3') / 20},{0.4 + g.count('1') / 20},{0.3 + g.count('1') / 40}\n"
    for g in GENOMES
)
LOOKUP = ["search", "--table", "t.csv", "--budget", 14, "--cells", 3]


@pytest.fixture
def table():
    Path("t.csv").write_text(TABLE)
    return Path("t.csv")


def test_a_table_stands_in_for_training_and_needs_no_images(moras, refused, table):
    moras(*LOOKUP, "--out", "runs/s", "--repeat-share", 0.5, "--budget", 20)
    lines = candidates("runs/s")
    assert len({tuple(line["genes"]) for line in lines}) == 20
    assert all(list(line["accuracy"]) == ["clean", "fgsm", "pgd"] for line in lines)
    for line in lines:
        assert "".join(map(str, line["genes"])) in GENOMES
        assert line["accuracy"]["clean"] == 0.5 + line["genes"].count(3) / 20
    assert not Path("data").exists()
    moras("retrain", *QUICK, "--arch", "MORNet-table-nb201-1", "--out", "m")
    assert read("m/model.json")["genes"] == read("runs/s/finalists.json")[0]["genes"]
    assert load("m")(torch.rand(2, 1, 8, 8)).shape == (2, 10)
    table.write_text(TABLE.replace("0.55", "0.56"))
    assert "other data" in refused("search", "--config", "runs/s/settings.json", "--out", "runs/s")


def test_a_table_saved_by_a_spreadsheet_reads_the_same(moras, table):
    moras(*LOOKUP, "--out", "clean")
    header, *rows = TABLE.splitlines()
    lines = [header.title(), *(row.lstrip("0") + ",," for row in reversed(rows)), ",,,", ""]
    table.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    moras(*LOOKUP, "--out", "saved")
    assert search_results("saved") == search_results("clean")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "needs the columns"),
        (b"genes,clean\n333333,0.5", "at least one attack"),
        (b"PK\x03\x04\x81\x8d\x90", "not text"),
        (b"genes,clean,pgd\n", "no rows"),
        (b"genes,clean,pgd,PGD\n333333,0.5,0.4,0.3", "two columns named pgd"),
        (b"genes,clean,pgd\n333333,79.5,40", "line 2 of .*clean is '79.5', not an accuracy"),
        (b"genes,clean,pgd\n333333,0.5,nan", "pgd is 'nan'"),
        (b"genes,clean,pgd\n333333,0.5", "pgd is ''"),
        (b"genes,clean,pgd\n333333,0,5,0,4", "5 cells for 3 columns"),
        (b"genes,clean,pgd\n3.33E+05,0.5,0.4", "6 genes, not 1"),
        (b"genes,clean,pgd\n333339,0.5,0.4", "gene 6 is 9"),
        (b"genes,clean,pgd\n333333,0.5,0.4\n333333,0.6,0.4", "line 3 .* other accuracies"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(content, cause, refused):
    Path("t.csv").write_bytes(content)
    assert re.search(cause, refused(*LOOKUP))
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([*LOOKUP, "--attacks", "cw"], "no column cw, only genes, clean, fgsm, pgd"),
        ([*LOOKUP, "--objective", "worst"], "no column worst"),
        ([*LOOKUP, "--space", "darts"], "such as nb201"),
        ([*LOOKUP, "--start-from", "444444"], "not in the table"),
        ([*LOOKUP, "--start-from", "DARTS"], "not of the space nb201"),
        (["search", "--table", "absent.csv"], "absent.csv does not exist"),
        ([*LOOKUP, "--start-from", "003113,334131"], "its own flag"),
        (["run", "--table", "t.csv"], "run needs images"),
        (["search", *QUICK, "--space", "nb202"], "unknown space"),
        (["search", *QUICK, "--space", "absent:Space"], "No module named 'absent'"),
        (["search", *QUICK, "--space", "os:getcwd"], "not a subclass"),
        (["search", *QUICK, "--max-parameters", 100], "smallest network has"),
        (["search", *QUICK, "--max-flops", "1k"], "over --max-flops 1,000"),
        (["search", *QUICK, "--max-flops", "lots"], "such as 50000"),
        (["search", *QUICK, "--max-parameters", "8k", "--start-from", "RACL"], "RACL has"),
        (["search", *QUICK, "--start-from", "DARTS,RACL", "--budget", 1], "more than --budget"),
        (["search", *QUICK, "--start-from", "runs/absent"], "not a search with finalists"),
        (["search", *QUICK, "--start-from", "ResNet-18"], "not of the space darts"),
        (["search", *TINY, "--objective", "fgsm", "--attacks", "pgd"], "needs fgsm"),
    ],
)
def test_impossible_searches_are_refused_before_any_work(words, cause, refused, table):
    assert cause in refused(*words)
    assert not Path("runs").exists()


def test_candidates_keep_within_both_limits(moras):
    limits = [
        "--max-parameters",
        "2.5k",
        "--max-flops",
        "70k",
        "--budget",
        3,
        "--skeleton",
        "residual",
    ]
    moras("search", *QUICK, *limits, "--out", "s")
    for line in candidates("s"):
        model = build(Blueprint(Architecture(tuple(line["genes"])), 10, 4, 2, mean=(0,), std=(1,)))
        assert line["parameters"] <= 2500
        assert count_flops(model, (1, 8, 8)) <= 70_000


def test_a_search_starts_from_cells_and_finalists_that_may_then_vanish(moras, finished_search):
    shutil.copytree(finished_search, "old")
    best = [finalist["genes"] for finalist in read("old/finalists.json")]
    darts = find_space("darts").canonical(find_architecture("DARTS").genes)
    words = ["search", *QUICK, "--start-from", "darts,old", "--start-from", str(best[0])]
    moras(*words, "--budget", len(best) + 1, "--out", "s", "--time-limit", 0.001)
    shutil.rmtree("old")
    moras(*words, "--budget", len(best) + 1, "--out", "s")
    assert [line["genes"] for line in candidates("s")] == [list(darts), *best]


def test_the_worst_objective_counts_each_images_worst_attack_under_its_own_name(moras, refused):
    moras("search", *QUICK, "--objective", "worst", "--budget", 2)
    (folder,) = Path("runs").iterdir()
    for scores in (line["accuracy"] for line in candidates(folder)):
        assert 0 < scores["worst"] <= min(scores["fgsm"], scores["pgd"])
    assert read(folder / "finalists.json")[0]["name"] == "MORNet-digits-worst-1"
    assert "no finished search" in refused("retrain", "--arch", "MORNet-digits-1")


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({}, "MORNet-V1"),
        ({"dataset": "cifar100", "objective": "fgsm"}, "MORNet-F2"),
        ({"objective": "clean"}, "SGANet"),
        ({"objective": "random"}, "MORNet-cifar10-random"),
        ({"space": "nb201"}, "MORNet-cifar10-nb201"),
    ],
)
def test_ablations_have_their_own_names(settings, name):
    assert family(SearchSettings(**settings)) == name


def test_a_limit_that_no_row_meets_is_refused(refused):
    Path("t.csv").write_text("genes,clean,pgd\n333333,0.5,0.4\n")
    assert "no network in the table" in refused(*LOOKUP, "--max-parameters", "80k")


def test_columns_that_are_not_asked_for_may_hold_anything(moras):
    Path("t.csv").write_text("genes,clean,pgd,size\n3113.0,0.5,0.4,1.2 MB\n")
    moras(*LOOKUP, "--attacks", "pgd", "--out", "s")
    assert [line["genes"] for line in candidates("s")] == [[0, 0, 3, 1, 1, 3]]


@pytest.mark.parametrize(
    ("module", "method", "cause"),
    [
        ("listed", "canonical = lambda self, genes: sorted(genes)", "tuples of plain ints"),
        ("ragged", "features = lambda self, genes: [1] * genes[0]", "same count of finite"),
        ("broken", "network = lambda self, genes, blueprint: 1 / 0", "fails: ZeroDivisionError"),
    ],
)
def test_a_mistake_in_an_own_space_shows_before_any_training(module, method, cause, refused):
    source = f"from search_spaces.nb201 import Nb201\nclass Mine(Nb201):\n    {method}"
    Path(f"{module}.py").write_text(source)
    assert cause in refused("search", *QUICK, "--space", f"{module}:Mine")


def test_the_example_of_an_own_space_in_the_docs(moras):
    page = (ROOT / "docs/spaces.md").read_text()
    Path("my_space.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    search, retrain = map(shlex.split, re.findall(r"^moras (.*)", page, re.MULTILINE))
    moras(*search)
    moras(*retrain, "--out", "m")
    assert read("m/evaluation.json")["accuracy"]["pgd-10"] > 0.5
    assert len(read("m/model.json")["genes"]) == 3


@pytest.mark.parametrize(
    "text",
    [
        "genes;clean;pgd\n333333;0,5;0,4",
        "genes\tclean\tpgd\n333333\t0.5\t0.4",
        "genes,remarks,clean,pgd\n333333,checked,0.5,0.4",
    ],
)
def test_a_table_may_have_other_separators_and_remarks(text, moras):
    Path("t.csv").write_text(text)
    moras(*LOOKUP, "--out", "s")
    assert read("s/finalists.json")[0]["accuracy"] == {"clean": 0.5, "pgd": 0.4}
