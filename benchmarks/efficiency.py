"""Trains with moras for a time budget, then the yardstick for a multiple of the time that it took.

Each side has one thread. Both are scored with the margin attack on the same test images.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

from commands import CLI, as_flags

YARDSTICK = Path(__file__).with_name("resnet.py")
SCORING = {"attacks": "margin", "checks": False, "device": "cpu"}


def train_moras(words: list[str], threads: int) -> float:
    """Returns the wall time from the first timed step or the first epoch to the evaluation."""
    command, times = [sys.executable, CLI, "retrain", *words], {}
    env = os.environ | {"OMP_NUM_THREADS": str(threads)}
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as process:
        for line in process.stderr:
            times.setdefault(line.split()[0], time.monotonic())
    if process.returncode:
        sys.exit(line)
    return times["Evaluating"] - min(times[w] for w in ("Trying", "Timing", "Preset") if w in times)


def train_yardstick(args: argparse.Namespace, seconds: float, seed: int, folder: Path) -> None:
    import torch

    import moras

    folder.mkdir(parents=True, exist_ok=True)
    file, photos = folder / "model.pt2", ["--photos"] if args.photos else []
    command = [sys.executable, YARDSTICK, args.data, str(seconds), file, f"--seed={seed}", *photos]
    subprocess.run(command, check=True)
    data = {"dataset": args.data, "image_size": 32} if args.photos else {"data_dir": args.data}
    options = {"dataset": "cifar10"} | data | SCORING
    moras.evaluate(torch.export.load(file).module(), out=folder, workers=1, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to moras retrain.")
    parser.add_argument("--data", type=Path, required=True, help="holds train/ and test/ folders")
    parser.add_argument("--photos", action="store_true", help="the data is not CIFAR-10")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--multiple", type=float, default=2, help="0 leaves the yardstick out")
    parser.add_argument("--threads", type=int, default=1, help="of moras")
    parser.add_argument("--out", type=Path, default=Path("runs/efficiency"))
    args, flags = parser.parse_known_args()
    rows: dict[str, list[tuple[float, float, float]]] = {}
    for seed in args.seeds:
        ours, theirs = (args.out / f"{side}-{seed}" for side in ("moras", "yardstick"))
        if not (timed := args.out / f"seconds-{seed}.json").exists():
            options = {
                "dataset" if args.photos else "data_dir": args.data,
                "seed": seed,
                "out": ours,
            }
            seconds = train_moras([*as_flags(options | SCORING), *flags], args.threads)
            timed.write_text(json.dumps(seconds))
        seconds = json.loads(timed.read_text())
        if args.multiple and not (theirs / "evaluation.json").exists():
            train_yardstick(args, args.multiple * seconds, seed, theirs)
        for side, folder, multiple in (("moras", ours, 1), ("yardstick", theirs, args.multiple)):
            if multiple:
                result = json.loads((folder / "evaluation.json").read_text())
                row = (multiple * seconds, result["accuracy"]["clean"], result["worst_case"])
                rows.setdefault(side, []).append(row)
    for side, own in rows.items():
        for label, row in (
            *zip(args.seeds, own, strict=True),
            ("mean", map(fmean, zip(*own, strict=True))),
        ):
            print("{} {}: {:.1f} s, clean {:.2%}, worst case {:.2%}".format(side, label, *row))


if __name__ == "__main__":
    main()
