import json
import subprocess
import sys
import weakref
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY_RETRAIN, read
from torch import nn

from fpbetter import Recipe, SkippableBlock
from fpbetter.batching import _affordable
from fpbetter.runtime import seeded
from fpbetter.state import unpack
from moras import InputError
from moras.evaluation.chunks import chunks_for, evaluation_workers
from moras.evaluation.store import Evaluations
from moras.settings.declarations import Shared
from moras.training.context import Context
from moras.training.driver import Assignment, drive
from moras.training.spec import TrainSpec
from moras.training.task import Train
from moras.workers.crowding import record_speeds
from moras.workers.gpus import Gpu, unsupported
from moras.workers.hardware import Hardware
from search_spaces import Architecture, Blueprint

GB = 1e9


def machine(monkeypatch, *gpus, device="auto"):
    monkeypatch.setattr("moras.workers.hardware.cuda_gpus", lambda: list(gpus))
    monkeypatch.setattr(Hardware, "_count_cores", lambda _: 32)
    monkeypatch.setattr(Hardware, "_host_bytes", lambda _: 500 * GB)
    return Hardware(Shared(device=device))


def test_a_busy_gpu_costs_the_others_no_worker_and_gets_no_retraining(monkeypatch):
    busy, free = Gpu("cuda:0", "A", 1 * GB, 80 * GB), Gpu("cuda:1", "A", 80 * GB, 80 * GB)
    record_speeds("A", {1: 10, 4: 20})
    hardware = machine(monkeypatch, busy, free, Gpu("cuda:2", "B", 40 * GB, 40 * GB, True))
    devices = hardware.pool(hardware.allocate(100, 2 * GB), {}).devices
    assert devices == ["cuda:1", "cuda:2", "cuda:1", "cuda:1", "cuda:1"]
    assert hardware.pool(hardware.allocate(1, 2 * GB), {}).devices == ["cuda:1"]
    with pytest.raises(InputError, match="--ranks 4 needs a GPU for each"):
        hardware.allocate(1, GB, ranks=4)


def test_workers_share_a_gpu_only_where_that_measured_faster_and_never_with_autoattack(monkeypatch):
    hardware = machine(monkeypatch, Gpu("cuda:0", "A", 80 * GB, 80 * GB))
    assert hardware.allocate(100, GB).workers == 1
    assert record_speeds("A", {1: 10, 2: 15, 4: 16}) == hardware.allocate(100, GB).workers == 2
    hardware.wanted_workers = 3
    for attack, workers in (("margin", 3), ("autoattack", 1)):
        chunks = chunks_for([attack], 10_000, "cuda")
        assert evaluation_workers(hardware, chunks, GB).workers == workers


@pytest.mark.parametrize(
    ("given", "device"),
    [
        ({"dataset": "digits"}, "cpu"),
        ({"dataset": "digits", "arch": "MORNet-digits-1"}, "cpu"),
        ({"dataset": "digits", "device": "cuda"}, "cuda"),
        ({"dataset": "digits", "arch": "ResNet-18"}, "cuda"),
        ({"dataset": "digits", "channels": 128}, "cuda"),
        ({"dataset": "cifar10"}, "cuda"),
    ],
)
def test_a_small_job_stays_on_the_cpu(given, device, monkeypatch):
    machine(monkeypatch, Gpu("cuda:0", "A", 80 * GB, 80 * GB))
    assert Context.open(given).hardware.device == device


def test_a_workspace_is_not_taken_for_the_images_memory(monkeypatch):
    alive = weakref.WeakSet()

    def model(x):
        alive.add(logits := x.flatten(1))
        return logits

    def allocated(_device):
        return 32e6 * network.called + 1e6 * sum(map(len, alive))

    network = Mock(side_effect=model)
    monkeypatch.setattr("torch.cuda.memory_allocated", allocated)
    monkeypatch.setattr("torch.cuda.memory_reserved", allocated)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda _device: (10 * GB, 10 * GB))
    monkeypatch.setattr("torch.random.fork_rng", lambda **_: nullcontext())
    assert _affordable(network, torch.zeros(1, 3, 32, 32)) == 3000


def test_a_gpu_that_this_torch_cannot_use_is_named(monkeypatch, capsys):
    built = ["sm_75", "sm_80", "sm_90", "sm_100", "compute_100"]
    assert [unsupported("X", *version, built) for version in ((8, 9), (12, 0))] == [None, None]
    old = Gpu("cuda:0", "V100", GB, GB, problem=unsupported("V100", 7, 0, built))
    assert machine(monkeypatch, old).device == "cpu"
    assert "no code for the V100" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"V100.*install a build of torch for CUDA 12\.6"):
        machine(monkeypatch, old, device="cuda")


def test_an_old_driver_is_named(monkeypatch):
    for name, value in {
        "Init": None,
        "DeviceGetCount": 1,
        "SystemGetCudaDriverVersion": 11080,
    }.items():
        monkeypatch.setattr(f"pynvml.nvml{name}", lambda value=value: value)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    with pytest.raises(InputError, match=r"driver supports CUDA 11, but this torch needs 13\.0"):
        machine(monkeypatch, device="cuda")


@pytest.mark.parametrize(
    "allow",
    ["torch.set_float32_matmul_precision('high')", "torch.backends.fp32_precision = 'tf32'"],
)
def test_a_callers_tf32_is_turned_off_and_on_again(allow):
    script = f"""
import torch
from fpbetter.runtime import without_tf32
{allow}
switches = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)
with without_tf32():
    assert [each.fp32_precision for each in switches] == ["ieee", "ieee"]
    assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
assert [each.fp32_precision for each in switches] == ["tf32", "tf32"]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def spec_without_batch_norm(method):
    class Plain(TrainSpec):
        def new_model(self, device):
            with seeded(0, torch.device("cpu")):
                branches = (
                    nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Tanh()) for _ in range(3)
                )
                layers = [nn.Conv2d(1, 4, 3), *map(SkippableBlock, branches), nn.Flatten()]
                return nn.Sequential(*layers, nn.Linear(144, 10))

    recipe = Recipe(method, 0.1, 3, 31, 0.02, flip=False, precision="fp32")
    return Plain(Blueprint(Architecture()), recipe, (1, 8, 8), 0)


def trained_on(ranks, spec, digits, path, on_epoch=lambda _pool, _epoch: None):
    arrays = {
        "train/pixels": digits.pixels[:155].numpy(),
        "train/labels": digits.labels[:155].numpy(),
    }
    arrays |= {name.replace("train", "val"): array[:20] for name, array in arrays.items()}
    hardware = Hardware(Shared(device="cpu"))
    with hardware.pool(hardware.allocate(1, 1, ranks), arrays) as pool:
        work = iter([Assignment(0, Train(spec), path)])
        ((_, result),) = drive(pool, work, lambda _, epoch: on_epoch(pool, epoch))
    assert len(result.history) == spec.recipe.epochs
    return unpack(path.read_bytes())[0], result.history


@pytest.mark.parametrize("method", ["fp-better", "fp-better+"])
def test_two_ranks_give_the_weights_of_one_process(method, digits):
    spec = spec_without_batch_norm(method)
    (one, alone), (two, shared) = (trained_on(n, spec, digits, Path(f"{n}")) for n in (1, 2))
    first = spec.new_model("cpu").state_dict()
    for name, start in first.items():
        moved = (one[f"last/{name}"] - start).norm()
        assert (one[f"last/{name}"] - two[f"last/{name}"]).norm() < 0.01 * moved
    assert [e.loss for e in shared] == pytest.approx([e.loss for e in alone], rel=1e-3)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_loses_at_most_an_epoch(victim, digits):
    spec, epochs = spec_without_batch_norm("fp-better"), []
    spec = replace(spec, recipe=replace(spec.recipe, epochs=8))

    def kill_once(pool, epoch):
        epochs.append(epoch.number)
        if epochs == [1]:
            pool.ranks.workers[victim][0].kill()

    killed, unbroken = (
        trained_on(2, spec, digits, Path("a"), kill_once),
        trained_on(2, spec, digits, Path("b")),
    )
    assert epochs == list(range(1, 9))
    assert all(torch.equal(killed[0][name], weight) for name, weight in unbroken[0].items())


def test_retrain_takes_ranks(moras, refused):
    moras("retrain", *TINY_RETRAIN, "--epochs", 2, "--ranks", 2, "--no-checks", "--out", "m")
    assert read("m/evaluation.json")["accuracy"]["clean"] > 0.5
    assert "batches of at least 8" in refused(
        "retrain", *TINY_RETRAIN, "--ranks", 2, "--batch-size", 4
    )


LIKE_WINDOWS = """
import multiprocessing, signal, sys
multiprocessing.get_all_start_methods = lambda: ["spawn"]
sys.modules["multiprocessing.forkserver"] = None
from moras.cli import execute
from moras.workers import server
import moras.commands.experiments
assert server.CONTEXT.get_start_method() == "spawn"
sys.exit(execute(sys.argv[1:]))
"""


def test_without_a_fork_server_a_training_gives_the_same_weights(finished_model):
    subprocess.run(
        [sys.executable, "-c", LIKE_WINDOWS, "retrain", *TINY_RETRAIN, "--no-checks", "--out", "m"],
        check=True,
    )
    assert (
        Path("m/model.safetensors").read_bytes()
        == (finished_model / "model.safetensors").read_bytes()
    )
    assert not any("signal.SIGKILL" in path.read_text() for path in ROOT.glob("moras/**/*.py"))


def test_the_batch_size_changes_no_figure(finished_model, moras):
    words = [
        "evaluate",
        finished_model,
        "--attacks",
        "pgd-10,margin",
        "--test-images",
        60,
        "--no-checks",
    ]
    moras(*words, "--out", "a")
    moras(*words, "--out", "b", "--batch-size", 7)
    assert read("a/evaluation.json") == read("b/evaluation.json")


def test_fp32_outcomes_serve_for_bf16_but_not_the_reverse(tmp_path):
    store = Evaluations(tmp_path, [], {})
    margin, pgd, autoattack = chunks_for(
        ["margin", "pgd", "autoattack"], 1, "cpu", precision="auto"
    )
    store.add(margin, [True], False)
    store.add(pgd.in_fp32, [False], False)
    assert (store.has(margin), store.has(margin.in_fp32)) == (True, False)
    assert store.outcomes([pgd]) == {"pgd": [False]}
    assert autoattack.precision == "fp32"


@pytest.fixture(scope="module")
def on_the_stand_in(tmp_path_factory):
    """The device can only be registered for a whole process."""
    folder, script = (
        tmp_path_factory.mktemp("stand-in"),
        Path(__file__).with_name("stand_in_scenario.py"),
    )
    subprocess.run([sys.executable, script], cwd=folder, check=True)
    return json.loads((folder / "found.json").read_text())


def test_on_a_device_no_training_step_waits_for_the_host(on_the_stand_in):
    assert on_the_stand_in["refuses mixed devices"]
    assert on_the_stand_in["waits"] == dict.fromkeys(on_the_stand_in["waits"], 0)
    assert len(on_the_stand_in["waits"]) >= 5


def test_the_stand_in_counts_a_copy_to_the_device_as_a_wait(on_the_stand_in):
    assert on_the_stand_in["waits for a copy"] == 1


def test_the_steps_of_a_phase_and_a_pattern_are_identical(on_the_stand_in):
    plus, pgd = on_the_stand_in["kinds of steps"]
    assert len(plus) >= 3
    assert sum(steps for steps, _ in plus) >= 6
    assert {kinds for _, kinds in plus} == {1}
    assert pgd == [[11, 1]]


def test_replayed_steps_give_the_eager_weights(on_the_stand_in):
    assert on_the_stand_in["graphs by default"] == [True, False, False, False]
    for found in on_the_stand_in["replayed"]:
        assert found["replays"] >= 10
        assert found["gap"] < 0.01  # rounding can flip the sign of a few gradients


def test_a_capture_that_fails_gives_the_eager_weights_and_one_line(on_the_stand_in):
    reasons = ("not permitted", "a replay differed from the eager result")
    said = [f"Training goes on without CUDA graphs: {reason}" for reason in reasons]
    assert on_the_stand_in["failed captures"] == {"gaps": [0, 0], "said": said}


def test_an_attack_is_replayed_and_waits_once_in_ten_steps(on_the_stand_in):
    found = on_the_stand_in["attacks"]
    assert found["waits in 30 steps"] == [3, 3]
    assert found["differing"] == 0
    assert 20 < found["standing"] < 300
    assert found["replays"] >= 5


def test_the_main_job_ends_with_autoattack_and_meets_two_batch_sizes(on_the_stand_in):
    found = on_the_stand_in["main job"]
    assert found["accuracy"]["autoattack"] > 0  # so each of its four attacks had images
    assert found["batch sizes"] == [8, 64]  # an eighth of a full batch, and a full one


def test_with_little_memory_commands_give_the_same_figures(on_the_stand_in):
    roomy, tight = on_the_stand_in["roomy"], on_the_stand_in["tight"]
    assert roomy.pop("refusals") == 0 < tight.pop("refusals")
    assert roomy["accuracy"]["clean"] > 0.5
    assert tight == roomy
    assert np.isclose(on_the_stand_in["with a constant"], roomy["accuracy"]["clean"])
