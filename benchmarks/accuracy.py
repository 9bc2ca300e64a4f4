"""Checks that speed costs no accuracy: moras and the yardstick on the same genomes and images.

Each seed draws its own genome. moras trains as its cpu preset does, which shifts no images.
The yardstick never changes, so its slow results are kept in --out.
"""

import argparse
import json
import random
import sys
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from commands import run_textbook
from PIL import Image

from moras.choosing.recipes import starting_values
from moras.data import Labelled
from moras.settings.declarations import SearchSettings
from moras.training.spec import TrainSpec
from moras.training.task import Train
from moras.workers.pool import Failure, Worker, perform
from search_spaces import Architecture, find_space


def yardstick_images(data: Path, train: int, val: int) -> tuple[Labelled, Labelled]:
    folders = sorted(path for path in (data / "train").iterdir() if path.is_dir())
    files = [(file, label) for label, f in enumerate(folders) for file in sorted(f.iterdir())]
    random.Random(0).shuffle(files)

    def read(part: list[tuple[Path, int]]) -> Labelled:
        pixels = np.stack([np.asarray(Image.open(file).convert("RGB")) for file, _ in part])
        return Labelled.ordered(pixels.transpose(0, 3, 1, 2), np.array([c for _, c in part]))

    return read(files[:train]), read(files[train : train + val])


def product(args: argparse.Namespace, genes: tuple[int, ...], seed: int) -> dict:
    """A search's own task, with the cpu preset at the yardstick's sizes."""
    sizes = {"channels": 16, "cells": 5, "stem_stride": 1, "batch_size": 128, "crop": args.crop}
    values = starting_values(["cpu"], SearchSettings, "search") | sizes
    values |= {"skeleton": "residual", "method": "fp-better"}  # the textbook's network and method
    settings = SearchSettings(**values | {"epochs": args.epochs, "seed": seed})
    train, val = yardstick_images(args.data, args.train, args.val)
    spec = TrainSpec.of(Architecture(genes), settings, train, int(train.labels.max()) + 1)
    worker = Worker(train.arrays("train") | val.arrays("val"), args.device)
    (candidate,) = perform(Train(spec, attacks=("pgd",)), worker, torch.get_num_threads())
    if isinstance(candidate, Failure):
        sys.exit(candidate.reason)
    return candidate.accuracy


def textbook(args: argparse.Namespace, genes: tuple[int, ...], seed: int) -> dict:
    sizes = {"epochs": args.epochs, "train": args.train, "val": args.val}
    path = args.out / f"textbook-{args.epochs}x{args.train}+{args.val}-{seed}.json"
    if not path.exists():
        sizes |= {"genes": ",".join(map(str, genes)), "seed": seed, "device": args.device}
        result = run_textbook("candidate", data=args.data, **sizes)
        path.write_text(json.dumps(result))
    return json.loads(path.read_text())["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds train/<class>/*.png")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--crop", action="store_true", help="shift them, as the yardstick does")
    parser.add_argument("--only", choices=["product", "textbook"], help="to run one on each core")
    for name, default in {"seeds": 3, "epochs": 3, "train": 10_000, "val": 2_000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    for side in (product, textbook):
        if args.only not in (None, side.__name__):
            continue
        genomes = [
            find_space("darts").random(np.random.default_rng(seed)) for seed in range(args.seeds)
        ]
        scores = [side(args, genes, seed) for seed, genes in enumerate(genomes)]
        for name in ("clean", "pgd"):
            shares = [score[name] for score in scores]
            each = " ".join(f"{share:.1%}" for share in shares)
            print(f"{side.__name__:9}{name:6}{each}  mean {fmean(shares):.1%}", flush=True)


if __name__ == "__main__":
    main()
