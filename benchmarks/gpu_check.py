"""Checks the CUDA paths and times them, in parts that come in the order of their value.

Each part has three minutes, and writes its figures to a file as it gets them. One that runs a
moras command stops in time, and continues when it is run again. Without a GPU, all parts run at
toy sizes on made-up images.
"""

import argparse
import json
import logging
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
import torch
from agreement import CHECKS, TOLERANCES
from commands import run_moras
from made_up import write_images
from PIL import Image
from speed import our_candidates, textbook_seconds

from fpbetter import Images, Recipe, Trainer, outcomes
from moras.data import Dataset
from moras.workers.crowding import record_speeds
from search_spaces import Architecture, Blueprint, build
from search_spaces.folding import folded
from search_spaces.resnet import DEEP

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
NO_GPU = "THIS IS NO GPU RESULT: every part ran on a CPU, at toy sizes, on made-up images"
PART_SECONDS, COMMAND_SECONDS = 180, 160
UNFINISHED = {"unfinished": "run this part again"}
WORK = {"channels": 24, "cells": 11, "epochs": 1, "train": 5000, "val": 500, "seed": 200}
TOY_WORK = {"channels": 4, "cells": 3, "epochs": 1, "train": 128, "val": 16, "seed": 200}
TOY = {"epochs": 2, "batch_size": 16, "image_size": 8, "learning_rate": 0.01}
TOY_ATTACKED = {"epsilon": 0.5, "test_images": 4}
Figures = Iterator[dict]


def timed(work: Callable[[], object]) -> tuple[float, object]:
    """All of the timed work ends by reading a result, so the GPU has then finished."""
    start, result = time.perf_counter(), work()
    return time.perf_counter() - start, result


def quick(_args: argparse.Namespace) -> Figures:
    """The default network learns made-up images, and is then attacked."""
    channels, side, count, batch, steps = (64, 32, 2048, 256, 80) if ON_GPU else (4, 8, 32, 8, 16)
    torch.manual_seed(0)
    labels = torch.arange(count) % 10
    pixels = torch.rand(10, 3, side, side)[labels].lerp(torch.rand(count, 3, side, side), 0.8)
    images = Images(pixels, labels).to(DEVICE)
    logging.getLogger("fpbetter").addHandler(fallbacks := BufferingHandler(100))
    for kernels in ("eager", "graphs") if ON_GPU else ("eager",):
        model = build(Blueprint(Architecture(DEEP, space="resnet"), 10, channels)).to(DEVICE)
        recipe = Recipe(
            "fp-better+",
            batch_size=batch,
            steps=steps,
            sampled_share=0,
            kernels=kernels,
            crop=False,
            flip=False,
        )
        trainer = Trainer(model, images, recipe)
        while not trainer.finished:
            epoch = trainer.run_epoch()
        yield {f"ms a training step, {kernels}": 1000 * epoch.seconds / trainer.steps_per_epoch}
    model, attacked = folded(trainer.result), images[:1024]
    for precision in ("fp32", "auto"):
        attack = partial(outcomes, model, attacked, ["pgd-50"], 8 / 255, precision=precision)
        attack()  # cuDNN makes its plans
        seconds, right = timed(attack)
        figures = {"seconds": seconds, "standing": int(right["pgd-50"].sum())}
        yield {f"pgd-50 on {len(attacked)} images, precision {precision}": figures}
    said = [record.getMessage() for record in fallbacks.buffer]
    yield {"graphs": {"passed": not said, "said": said} if ON_GPU else {"skipped": "needs a GPU"}}
    # So small an epsilon leaves images for all four of its attacks. A toy has no time for that.
    attacked, epsilon = (images[:128], 1 / 255) if ON_GPU else (images[:4], 0.5)
    seconds, right = timed(partial(outcomes, model, attacked, ["autoattack"], epsilon))
    figures = {"seconds": seconds, "standing": int(right["autoattack"].sum())}
    yield {f"AutoAttack on {len(attacked)} images": figures}


def agree(_args: argparse.Namespace) -> Figures:
    for name, check in CHECKS.items():
        if name.startswith("compiled"):
            continue
        try:
            if name.startswith("graphs") and not ON_GPU:
                yield {name: {"skipped": "needs a GPU"}}
            else:
                yield {name: {"gap": (gap := check(DEVICE)), "passed": gap < TOLERANCES[name]}}
        except Exception as error:  # the other checks still tell something
            yield {name: {"error": repr(error), "passed": False}}


def class_folders(args: argparse.Namespace) -> Path:
    """The yardstick reads only such."""
    folder = args.out / "images"
    if ON_GPU and not (folder / "done").exists():
        images = Dataset("cifar10", args.data).available[: WORK["train"] + WORK["val"]]
        for number, (pixels, label) in enumerate(
            zip(np.asarray(images.pixels), images.labels, strict=True)
        ):
            (folder / "train" / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.transpose(1, 2, 0)).save(folder / f"train/{label}/{number}.png")
        (folder / "done").touch()
    return folder


def command(args: argparse.Namespace, *words: object, toy: dict, **options: object) -> float:
    """Runs moras until it ends or its time is up, and returns its seconds."""
    options |= {"device": DEVICE, "time_limit": COMMAND_SECONDS}
    if not ON_GPU:
        options |= toy | {"dataset": class_folders(args)}
    elif args.data:
        options["data_dir"] = args.data
    return timed(partial(run_moras, *words, **options))[0]


def retrain(name: str, options: dict, args: argparse.Namespace) -> Figures:
    # So short a training may predict one class, which a validation would refuse.
    toy = TOY | {"val_images": 0} | ({} if "arch" in options else {"channels": 4})
    folder = args.out / name
    command(args, "retrain", toy=toy, **options, attacks="fgsm", checks=False, out=folder)
    if not (folder / "evaluation.json").exists():
        yield UNFINISHED
        return
    history = json.loads((folder / "history.json").read_text())
    yield {"epochs": len(history), "seconds of steps": sum(epoch["seconds"] for epoch in history)}


def evaluate(name: str, args: argparse.Namespace) -> Figures:
    """The default evaluation of the model that the part of that name trained."""
    folder, out = args.out / name, args.out / f"{name}-evaluation"
    if not (folder / "model.json").exists():
        yield {"unfinished": f"finish the part {name} first"}
        return
    is_new, toy = not out.exists(), TOY_ATTACKED | {"checks": False}
    seconds = command(args, "evaluate", folder, toy=toy, config="gpu", out=out)
    if not (out / "evaluation.json").exists():
        yield UNFINISHED
        return
    yield json.loads((out / "evaluation.json").read_text())["accuracy"]
    if is_new:  # otherwise this command did only a part of the work
        yield {"seconds": seconds}


def search(args: argparse.Namespace) -> Figures:
    folder, toy = args.out / "search", TOY | {"channels": 4, "cells": 1, "budget": 2, "rungs": 1}
    command(args, "search", toy=toy, config="gpu", budget=12, out=folder, failure="is fit")
    journal = folder / "candidates.jsonl"
    lines = journal.read_text().splitlines() if journal.exists() else []
    yield {"seconds of each training": [json.loads(line)["seconds"] for line in lines]}
    if len(lines) < (12 if ON_GPU else 2):
        yield UNFINISHED


def workers(args: argparse.Namespace) -> Figures:
    """The same four candidates on more and more workers. moras keeps the best number."""
    speeds, sizes = {}, WORK | {"channels": 48, "cells": 4, "epochs": 10} if ON_GPU else TOY_WORK
    for count in (1, 2, 4) if ON_GPU else (1, 2):
        options = {"device": "cuda:0" if ON_GPU else "cpu", "workers": count}
        options |= {"skeleton": "dense", "method": "fp-better+", "batch_size": 256}
        lines = our_candidates(class_folders(args), sizes, 4, **options)
        speeds[count] = count * 3600 * len(lines) / sum(line["seconds"] for line in lines)
        yield {f"candidates an hour on {count}": speeds[count]}
        if ON_GPU:
            yield {"workers for each GPU": record_speeds(torch.cuda.get_device_name(), speeds)}


def textbook(args: argparse.Namespace) -> Figures:
    sizes, folder = WORK if ON_GPU else TOY_WORK, class_folders(args)
    (line,) = our_candidates(folder, sizes, 1, device="cuda:0" if ON_GPU else "cpu")
    yield {"work": sizes, "seconds": line["seconds"]}
    theirs = textbook_seconds(folder, sizes, line["genes"], DEVICE)
    yield {"the textbook's seconds": theirs, "ratio": theirs / line["seconds"]}


RESNET = {"config": "fp-better", "arch": "ResNet-18"}
PENALTY = {"config": "gpu", "logit_penalty": 10, "label_smoothing": 0.4}
PARTS = {
    "quick": quick,
    "train": partial(retrain, "train", {"config": "gpu"}),
    "evaluate": partial(evaluate, "train"),
    "search": search,
    "agree": agree,
    "workers": workers,
    "penalty": partial(retrain, "penalty", PENALTY),
    "evaluate-penalty": partial(evaluate, "penalty"),
    "fp-better": partial(retrain, "fp-better", RESNET),
    "evaluate-fp-better": partial(evaluate, "fp-better"),
    "fgsm-rs": partial(retrain, "fgsm-rs", RESNET | {"method": "fgsm-rs"}),
    "evaluate-fgsm-rs": partial(evaluate, "fgsm-rs"),
    "textbook": textbook,
}


def figures_of(name: str, args: argparse.Namespace) -> Figures:
    """A part that has used up its time begins no further measurement."""
    deadline = time.monotonic() + PART_SECONDS
    try:
        for figures in PARTS[name](args):
            yield figures
            if time.monotonic() > deadline:
                yield {"stopped": f"after {PART_SECONDS} seconds"}
                return
    except (SystemExit, Exception) as failure:
        yield {"passed": False, "error": str(failure)[-2000:]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="CIFAR-10; by default it is downloaded to ./data")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--out", type=Path, default=Path("runs", f"gpu-check-{DEVICE}"))
    args = parser.parse_args()
    path = args.out / "figures.json"
    args.out.mkdir(parents=True, exist_ok=True)
    if not ON_GPU:
        write_images(args.out / "images/train", 150, side=32)
    figures = json.loads(path.read_text()) if path.exists() else {}
    figures |= {
        "device": torch.cuda.get_device_name() if ON_GPU else NO_GPU,
        "torch": torch.__version__,
    }
    print(figures["device"], flush=True)
    for name in args.parts:
        figures[name] = {}
        for new in figures_of(name, args):
            figures[name] |= new
            path.write_text(json.dumps(figures, indent=2))
            print(f"{name}: {json.dumps(new)}", flush=True)
    print(f"{figures['device']}. The figures are in {path}")
    sys.exit('"passed": false' in json.dumps([figures[name] for name in args.parts]))


if __name__ == "__main__":
    main()
