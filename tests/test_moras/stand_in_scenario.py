"""Trains, scores and evaluates on the stand-in device, and writes what it finds to found.json."""

import json
import logging
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from pyautoattack import AutoAttack
from stand_in import DEVICE, NAME, Backend, Recorder, mapped, recording
from torch import nn

import moras
import moras.data
import moras.evaluation.stage
from fpbetter import Attack, Images, Recipe, Threat, Trainer, margin, named_attack, outcomes
from fpbetter.graphs import Graphs
from fpbetter.landscape import loss_landscape
from fpbetter.runtime import evaluating
from fpbetter.victim import Victim
from moras.workers.hardware import Hardware
from moras.workers.pool import Pool, Worker, perform
from search_spaces import Architecture, Blueprint, build
from search_spaces.catalog import Normalize

SIZES = {"channels": 4, "val_images": 128, "train_images": 320, "batch_size": 16, "device": NAME}
ATTACKS = {"attacks": "fgsm,bim,pgd,margin", "test_images": 128, "checks": False}


class InThisProcess(Pool):
    def __init__(self, arrays):
        super().__init__(1)
        self.worker = Worker(arrays, NAME)

    def _start(self, slot, task):
        self.results = perform(task, self.worker, 1)

    def _wait(self, seconds):
        return 0, next(self.results)

    def close(self):
        pass


def new_model():
    """With two blocks that can be skipped."""
    torch.manual_seed(0)
    network = Architecture((0, 0, 1, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0), space="resnet")
    return build(Blueprint(network, 10, 4, mean=(0.5,), std=(0.3,))).to(DEVICE)


def new_trainer(**recipe):
    """Its epoch has twelve steps, whose images do not divide evenly."""
    model, images = new_model(), Images(torch.rand(93, 1, 8, 8), torch.arange(93) % 10)
    return Trainer(model, images, Recipe(**{"batch_size": 8, "epochs": 1} | recipe))


def waits_in(work, *arguments):
    Backend.waits = 0
    work(*arguments)
    return Backend.waits


def waits_in_steps(**recipe):
    """Beyond those that any call has, however many steps it takes."""
    trainer = new_trainer(**recipe)
    if trainer.replayed:  # a graph's check against the eager step does wait
        trainer.run_steps(3)
    one, three = (waits_in(trainer.run_steps, steps) for steps in (1, 3))
    return three - one


def kinds_of_steps(**recipe):
    """For each phase and pattern, how many steps were compared and how many of them differ."""
    trainer, tapes = new_trainer(kernels="graphs", **recipe), {}

    def run(_graphs, pattern, work, _results):
        with recording() as tape:
            work()
        seen = mapped(lambda v: (v.shape, v.dtype) if torch.is_tensor(v) else v, tape)
        tapes.setdefault((trainer.replayed._phase, pattern), []).append(repr(seen))

    with patch.object(Graphs, "run", run):
        trainer.run_epoch()
    # The first of each also makes the optimiser's state.
    return [[len(steps[1:]), len(set(steps[1:]))] for steps in tapes.values() if steps[1:]]


def trained(kernels, **recipe):
    """The weights' change over a training that is restored halfway, and the number of replays."""
    trainer, Recorder.replays = new_trainer(kernels=kernels, epochs=2, **recipe), 0

    def weights():
        return torch.cat([t.cpu().flatten() for t in trainer.result.parameters()]).detach()

    start = weights()
    trainer.run_steps(10)
    trainer.restore(*trainer.state())
    while not trainer.finished:
        trainer.run_epoch()
    return weights() - start, Recorder.replays


def gap(changes, expected):
    return float((changes - expected).norm() / expected.norm())


def replayed_against_eager(**recipe):
    (replayed, replays), (eager, _) = (trained(k, **recipe) for k in ("graphs", "eager"))
    return {"gap": gap(replayed, eager), "replays": replays}


def failed_captures():
    capture, said = Recorder.capture, BufferingHandler(100)
    logging.getLogger("fpbetter").addHandler(said)

    def raises(_recorder, work):
        with patch("fpbetter.sgd.SGD.step", side_effect=RuntimeError("not permitted\nand more")):
            work()

    def differs(recorder, work):
        replay = capture(recorder, work)
        return lambda: (replay(), replay())

    with patch("fpbetter.graphs.MAX_GRAPHS", 0):
        eager, gaps = trained("graphs", p_min=1, steps=5)[0], []
    for broken in (raises, differs):
        with patch.object(Recorder, "capture", broken):
            gaps.append(gap(trained("graphs", p_min=1, steps=5)[0], eager))
    logging.getLogger("fpbetter").removeHandler(said)
    return {"gaps": gaps, "said": [record.getMessage() for record in said.buffer]}


def attacks_on(model):
    test = moras.data.Dataset("digits", None).test
    images = Images(torch.from_numpy(test.pixels), torch.from_numpy(test.labels))
    on_cpu = outcomes(model, images, ["bim"], 0.1)["bim"]
    model, Recorder.replays = model.to(DEVICE), 0
    found = {"standing": int(on_cpu.sum())}
    with patch("fpbetter.scoring.MIN_REPLAYED_STEPS", 7):  # only BIM has no random start
        found["differing"] = int((outcomes(model, images, ["bim"], 0.1)["bim"] != on_cpu).sum())
    found["replays"], batch = Recorder.replays, images[:16].to(DEVICE)
    attack = (batch.floats(), batch.labels, named_attack("pgd-30"), Threat("linf", 0.01))
    with evaluating(model, seed=0):
        victims = (Victim(model, 1024, bf16=bf16) for bf16 in (False, True))
        found["waits in 30 steps"] = [waits_in(victim.attacked, *attack) for victim in victims]
    return found


def short_autoattack(*arguments, **options):
    """All four of its attacks, with two steps each."""
    attack = AutoAttack(*arguments, **options)
    attack.apgd.n_iter = attack.apgd_targeted.n_iter = attack.fab.n_iter = 2
    return attack


# Every attack and check runs, but with few steps, since each operation here is a call to Python.
SHORTENED = {
    "fpbetter.autoattack.AutoAttack": short_autoattack,
    "fpbetter.autoattack.SQUARE_QUERIES": 3,
    "fpbetter.batching.GPU_BATCH": 64,
    "fpbetter.landscape.named_attack": lambda _name: named_attack("pgd-2"),
    "fpbetter.margin.RETRY": replace(margin.RETRY, steps=4),
    "fpbetter.margin.TARGETS": 1,
    "fpbetter.scoring.UNBOUNDED_WALK": Attack(4, 0.25, random_start=False),
    "fpbetter.substitute.STEPS": 2,
    "moras.evaluation.checks.RIVALS": dict.fromkeys(["fgsm", "square-3", "substitute"], "a sign"),
    "moras.evaluation.checks.SCALES": (1,),
    "moras.evaluation.tasks.loss_landscape": partial(loss_landscape, points=3),
}


def main_job(data_dir):
    """Both commands with the preset gpu, and the batch sizes that the evaluation's model meets."""
    shared = {"data_dir": data_dir, "config": "gpu", "device": NAME, "epsilon": 1e-3}
    shared |= {"channels": 4, "cells": 1, "image_size": 8, "train_images": 160, "val_images": 40}
    shared |= {"batch_size": 32, "epochs": 4, "transfer_epochs": 1}
    moras.search("cifar10", budget=2, rungs=1, attacks="fgsm,transfer", out="search", **shared)
    sizes, forward, evaluate = set(), Normalize.forward, moras.evaluation.stage.Group.do

    def noted(layer, x):
        sizes.add(len(x))
        return forward(layer, x)

    def watched(*arguments, **options):
        with patch.object(Normalize, "forward", noted):
            evaluate(*arguments, **options)

    with patch.object(moras.evaluation.stage.Group, "do", watched):
        effort = {"attacks": "pgd-10,margin,autoattack", "test_images": 100, "audit_images": 16}
        model = moras.retrain(
            "MORNet-V1-1", "cifar10", search="search", out="m", **shared, **effort
        )
    return {"accuracy": model.evaluation.accuracy, "batch sizes": sorted(sizes)}


def made_up_cifar():
    """Each class is a bright row."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 200), ("test", 100)):
        for number in range(count):
            pixels = rng.integers(100, size=(8, 8, 3), dtype=np.uint8)
            pixels[number % 10 % 8, :, number % 10 // 8] = 255
            (folder := Path("cifar", split, str(number % 10))).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{number}.png")
    return "cifar"


def figures(name, max_bytes):
    Backend.max_bytes, Backend.refusals = max_bytes, 0
    found = moras.search(
        "digits", space="resnet", budget=1, epochs=1, attacks="pgd", out=f"{name}-s", **SIZES
    )
    model = moras.retrain(None, "digits", epochs=2, out=name, **SIZES, **ATTACKS)
    scores = {"candidate": found.recommended.accuracy, "validation": model.validation}
    return scores | {"accuracy": model.evaluation.accuracy, "refusals": Backend.refusals}


class WithConstant(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.one = model, torch.ones(1).to(DEVICE)

    def forward(self, x):
        return self.model(x * self.one)


def with_constant():
    return WithConstant(moras.load("roomy"))


if __name__ == "__main__":
    Hardware.pool = lambda _self, _allocation, arrays: InThisProcess(arrays)
    found = {"refuses mixed devices": False}
    try:
        torch.ones(2) + torch.ones(2, device=DEVICE)
    except RuntimeError:
        found["refuses mixed devices"] = True
    found["waits for a copy"] = waits_in(torch.ones(2).to, DEVICE)
    methods = ("fp-better", "fp-better+", "pgd-2", "fgsm-pgi", "trades", "awp")
    found["waits"] = {method: waits_in_steps(method=method) for method in methods}
    found["waits"]["crops under l2"] = waits_in_steps(
        norm="l2", epsilon=0.5, zoom=0.5, turn=10, jitter=0.2
    )
    found["waits"]["replayed"] = waits_in_steps(method="fp-better+", kernels="graphs", p_min=1)
    plus = {"method": "fp-better+", "clean_share": 0.25, "ramp": 0.8, "schedule": "triangular"}
    others = {
        "method": "pgd-2",
        "norm": "l2",
        "epsilon": 0.5,
        "ramp": 1,
        "zoom": 0.5,
        "jitter": 0.2,
    }
    recipes = [plus | {"logit_penalty": 1}, others | {"optimizer": "adamw", "learning_rate": 0.01}]
    found["kinds of steps"] = [kinds_of_steps(**recipe) for recipe in recipes]
    found["replayed"] = [replayed_against_eager(**recipe) for recipe in recipes]
    found["failed captures"] = failed_captures()
    found["graphs by default"] = [
        bool(new_trainer(**{"epochs": 9} | recipe).replayed)
        for recipe in ({}, {"epochs": 1}, {"method": "free"}, {"kernels": "eager"})
    ]
    with ExitStack() as patches:
        for name, value in SHORTENED.items():
            patches.enter_context(patch(name, value))
        found["main job"] = main_job(made_up_cifar())
    found["roomy"] = figures("roomy", float("inf"))
    found["attacks"] = attacks_on(moras.load("roomy"))
    found["with a constant"] = moras.evaluate(
        with_constant, "digits", device=NAME, **ATTACKS | {"attacks": "fgsm"}
    ).accuracy["clean"]
    found["tight"] = figures("tight", 40_000)
    Path("found.json").write_text(json.dumps(found))
