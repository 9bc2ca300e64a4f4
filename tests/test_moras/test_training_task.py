import os
import signal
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
from search_spaces import Blueprint, find_architecture

BLUEPRINT = Blueprint(find_architecture("DARTS"), 10, 4, 1, mean=(0.3,), std=(0.4,))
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
    arrays, epochs = Dataset("digits", None).split(160, 32).arrays(), []
    with Hardware(Shared(device="cpu")).pool(Allocation(1, 1), arrays) as pool:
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
    parts = [trained(Train(SPEC, until=step), "b") for step in (2, 5, 13, None)]
    assert [epochs for epochs, _ in parts] == [[], [1], [2], [3]]
    assert_equal(parts[-1][1], unbroken)


def test_a_killed_worker_is_replaced_from_the_last_checkpoint(tmp_path):
    epochs, resumed = trained(Train(SPEC, stop_when=DiesOnce(tmp_path / "flag")), "a")
    assert epochs == [1, 2, 3]
    assert (tmp_path / "flag").exists()
    assert_equal(resumed, trained(Train(SPEC), "b")[1])
