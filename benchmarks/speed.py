"""Times a search's candidates and the yardstick in turn, on the same genomes and the same work.

Both sides get the same threads: OMP_NUM_THREADS if it is set, or else every core. Neither side's
time includes starting Python or reading the images.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from yardstick import run_measured, run_textbook

CLI = Path(__file__).parents[1] / "cli.py"


def next_candidate(args: argparse.Namespace, folder: Path, budget: int) -> tuple[dict, int]:
    """Extends a random search by one candidate."""
    flags = {
        "dataset": "cifar10",
        "data-dir": args.data,
        "out": folder,
        "config": "cpu",
        "strategy": "random",
        "budget": budget,
        "seed": args.seed,
        "workers": 1,
        "device": args.device,
        "channels": args.channels,
        "cells": args.cells,
        "stem-stride": 1,
        "batch-size": 128,
        "epochs": args.epochs,
        "train-images": args.train,
        "val-images": args.val,
        "attacks": "fgsm,bim,pgd,ffgsm",
    }
    words = [word for name, value in flags.items() for word in (f"--{name}", value)]
    done, peak = run_measured([sys.executable, CLI, "search", "--crop", *words])
    journal = folder / "candidates.jsonl"
    lines = journal.read_text().splitlines() if journal.exists() else []
    # So short a training may leave a candidate unfit, but then it has still done all the work.
    if len(lines) < budget or not json.loads(lines[-1])["accuracy"]:
        sys.exit(done.stderr)
    return json.loads(lines[-1]), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds train/<class>/*.png")
    parser.add_argument("--device", default="cpu")
    sizes = {"channels": 16, "cells": 5, "epochs": 2, "train": 2048, "val": 64}
    for name, default in (sizes | {"genomes": 4, "seed": 100}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    work = {name: getattr(args, name) for name in [*sizes, "device", "seed"]}

    ours, theirs, our_peak, their_peak = [], [], 0, 0
    with tempfile.TemporaryDirectory() as folder:
        for count in range(1, args.genomes + 1):
            candidate, peak = next_candidate(args, Path(folder), count)
            ours.append(candidate["seconds"])
            our_peak = max(our_peak, peak)
            result, peak = run_textbook(args.data, candidate["genes"], batch=128, **work)
            theirs.append(result["train_seconds"] + result["attack_seconds"])
            their_peak = max(their_peak, peak)
            print(
                f"genome {count}: moras {ours[-1]:.1f} s, yardstick {theirs[-1]:.1f} s", flush=True
            )

    ratios = [slow / fast for slow, fast in zip(theirs, ours, strict=True)]
    print(
        f"ratio {sum(theirs) / sum(ours):.2f} "
        f"(by genome: {min(ratios):.2f} to {max(ratios):.2f}, median {median(ratios):.2f})"
    )
    print(f"peak memory: moras {our_peak / 1e9:.2f} GB, yardstick {their_peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
