import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from fpbetter import Recipe
from fpbetter.state import unpack
from moras.data import Dataset
from moras.settings.declarations import Shared
from moras.training.driver import Assignment, drive
from moras.training.spec import TrainSpec
from moras.training.task import Train, Trained
from moras.workers.hardware import Allocation, Hardware
from moras.workers.pool import InlinePool, Worker
from search_spaces import Blueprint, find_architecture

BLUEPRINT = Blueprint(find_architecture("DARTS"), 10, 4, 1, mean=(0.3,), std=(0.4,))
ARRAYS = Dataset("digits", None).split(160, 32).arrays()
SPEC = TrainSpec(BLUEPRINT, Recipe("fp-better+", 0.1, 3, 32), (1, 8, 8), seed=0)


@dataclass(frozen=True)
class Counted(TrainSpec):
    """Logs each network that it builds."""

    log: Path = Path()

    def new_model(self, device):
        with self.log.open("a") as file:
            file.write("x")
        return super().new_model(device)


@dataclass(frozen=True)
class DiesOnce:
    flag: Path

    def __call__(self, history):
        if len(history) == 2 and not self.flag.exists():
            self.flag.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return False


def trained(task, path):
    """The epochs that the driver was told of, and the checkpoint that it stored."""
    epochs = []
    with Hardware(Shared(device="cpu")).pool(Allocation(1, 1), ARRAYS) as pool:
        work = iter([Assignment("key", task, Path(path))])
        ((_, result),) = drive(pool, work, lambda _, epoch: epochs.append(epoch.number))
    assert isinstance(result, Trained)
    return epochs, unpack(Path(path).read_bytes())[0]


def assert_equal(tensors, others):
    assert tensors.keys() == others.keys()
    assert all(torch.equal(tensor, others[name]) for name, tensor in tensors.items())


def test_a_training_keeps_its_network_and_continues_from_any_step(tmp_path):
    epochs, unbroken = trained(Train(Counted(**vars(SPEC), log=tmp_path / "log")), "a")
    assert (epochs, (tmp_path / "log").read_text()) == ([1, 2, 3], "x")
    worker, content, epochs = Worker(ARRAYS, "cpu"), None, []
    for _ in range(15):  # as under a time limit that is shorter than a step
        stored = next(Train(SPEC, content, save_seconds=0)(worker))
        content = stored.content
        epochs.append(stored.epoch and stored.epoch.number)
    assert epochs == [n for number in (1, 2, 3) for n in [None] * 4 + [number]]
    Path("b").write_bytes(content)
    assert_equal(trained(Train(SPEC), "b")[1], unbroken)


def test_a_time_limit_makes_checkpoints_more_frequent():
    class Limited(InlinePool):
        def submit(self, _key, task):
            self.task = task

    pool = Limited(time.monotonic() + 8)
    list(drive(pool, iter([Assignment("key", Train(SPEC), Path("a"))])))
    assert pool.task.save_seconds <= 1 < Train(SPEC).save_seconds


def test_a_killed_worker_is_replaced_from_the_last_checkpoint(tmp_path):
    epochs, resumed = trained(Train(SPEC, stop_when=DiesOnce(tmp_path / "flag")), "a")
    assert epochs == [1, 2, 3]
    assert (tmp_path / "flag").exists()
    assert_equal(resumed, trained(Train(SPEC), "b")[1])
