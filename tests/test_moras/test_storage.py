import errno
import os
import shutil
from pathlib import Path

import pytest
from helpers import TINY_SEARCH, candidates, search_results

from moras.errors import InputError, RunError
from moras.storage.files import Lines, write_json


def full_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_journal_cut_at_any_byte_keeps_its_whole_lines():
    content = b'{"a": 1}\n{"b": 22}\n'
    for cut in range(len(content) + 1):
        Path("j").write_bytes(content[:cut])
        whole = [{"a": 1}] * (cut >= 8) + [{"b": 22}] * (cut >= 18)
        Lines(Path("j")).append({"c": 3})
        assert Lines(Path("j")).values == [*whole, {"c": 3}]


def test_damage_before_the_last_line_is_not_passed_over():
    Path("j").write_text('{"a": 1}\n{"b"\n{"c": 3}\n')
    with pytest.raises(InputError, match="line 2"):
        Lines(Path("j"))


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    write_json(Path("f.json"), 1)
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(RunError, match="No space left"):
        write_json(Path("f.json"), 2)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"f.json": "1\n"}


def test_a_search_survives_a_torn_line_and_then_a_full_disk(moras, finished_search, monkeypatch):
    shutil.copytree(finished_search, "s")
    journal = Path("s/candidates.jsonl")
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(lines[:4]) + lines[4][:40])
    sync = os.fsync

    def fill_up(file):
        return full_disk() if journal.read_text().count("\n") > 4 else sync(file)

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", fill_up)
        result = moras("search", *TINY_SEARCH, "--out", "s", code=1)
    assert "No space left" in result.err.splitlines()[-1]
    assert len(candidates("s")) >= 4
    moras("search", *TINY_SEARCH, "--out", "s")
    assert journal.read_text().startswith("".join(lines[:4]))
    assert search_results("s") == search_results(finished_search)
