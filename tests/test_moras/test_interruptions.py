import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, TINY_RETRAIN, TINY_SEARCH, candidates, read, search_results


def start(*words):
    command = [sys.executable, ROOT / "cli.py", *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return psutil.Popen(command, text=True, start_new_session=True, **pipes)


def wait_for(process, text):
    assert any(text in line for line in process.stderr)


def alive(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    for _ in range(300):
        if not any(map(running, processes)):
            break
        time.sleep(0.1)
    return list(filter(running, processes))


def test_a_search_survives_the_death_of_its_workers_and_its_parent(moras, finished_search):
    words = ["search", *TINY_SEARCH, "--workers", "2", "--out", "s"]
    parent = start(*words)
    wait_for(parent, "1/6")
    workers = [worker for child in parent.children() for worker in child.children()]
    assert len(workers) == 2
    for worker in workers:
        worker.kill()
    wait_for(parent, "3/6")
    family = parent.children(recursive=True)
    parent.kill()
    parent.communicate()
    assert alive(family) == []
    assert 3 <= len(candidates("s")) < 6
    moras(*words)
    assert search_results("s") == search_results(finished_search)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_front_so_far_and_the_command_to_continue(number, refused):
    words = ["search", *TINY_SEARCH, "--attacks", "fgsm", "--workers", "1", "--out", "runs/s"]
    parent = start(*words)
    wait_for(parent, "2/6")
    family = parent.children(recursive=True)
    os.killpg(parent.pid, number)  # as a terminal or a job scheduler does
    out, err = parent.communicate()
    assert parent.returncode == 128 + number
    assert "Traceback" not in err
    assert "MORNet-digits-1" in out
    assert shlex.split(out.splitlines()[-1])[4:] == words
    assert read("runs/s/finalists.json")
    assert alive(family) == []
    assert "no finished search" in refused("retrain", "--arch", "MORNet-digits-1")


def test_a_killed_retraining_ends_with_the_same_weights_and_figures(moras, finished_model):
    words = ["retrain", *TINY_RETRAIN, "--out", "m"]
    parent = start(*words)
    wait_for(parent, "epoch 2/4")
    parent.kill()
    parent.communicate()
    assert "epoch 1/4" not in moras(*words).err
    for name in ("model.safetensors", "last.safetensors", "evaluation.json"):
        assert Path("m", name).read_bytes() == (finished_model / name).read_bytes()


def test_a_killed_evaluation_ends_with_the_same_figures(moras, finished_model):
    attacks = ",".join(f"pgd-{steps}" for steps in range(10, 18))
    words = ["evaluate", str(finished_model), "--attacks", attacks, "--test-images", "100", "--out"]
    parent, chunks = start(*words, "killed"), Path("killed/evaluations/chunks.jsonl")
    while parent.poll() is None and not (chunks.exists() and chunks.read_text()):
        time.sleep(0.01)
    parent.kill()
    parent.communicate()
    assert not Path("killed/evaluation.json").exists()
    assert ": 0 of" not in moras(*words, "killed").err
    moras(*words, "unbroken")
    assert read("killed/evaluation.json") == read("unbroken/evaluation.json")


def test_the_time_limit_stops_cleanly(moras):
    result = moras("search", *TINY_SEARCH, "--epochs", 10_000, "--time-limit", "1s", "--out", "s")
    assert "Stopped by the time limit" in result.out
    assert result.out.splitlines()[-1].startswith("To continue: moras search")
    assert read("s/run.json")["finished"] is None
