"""Sets moras beside the yardstick on several data sets, and prints a row for each and the mean.

Both have one thread, and are scored with the margin attack. The yardstick overfits few images, so
its figure is the best of four trainings, which are made once and kept in --out. With --quick,
only moras trains, for 20 seconds, and it is scored on validation images. Judge defaults by that.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import torch

import moras

YARDSTICK = Path(__file__).with_name("resnet.py")
SCORING = {"attacks": "margin", "checks": False, "device": "cpu", "workers": 1}
QUICK = {"time_budget": 20, "split": "val"}
Outcomes = dict[str, np.ndarray]  # for each image, whether it is right clean and under attack


def outcomes(folder: Path) -> Outcomes:
    (latest,) = (p for n in ("evaluation", "validation") if (p := folder / f"{n}.json").exists())
    with (folder / json.loads(latest.read_text())["outcomes"]).open() as file:
        rows = list(csv.DictReader(file))
    return {r["image"]: 100 * np.array([int(r["clean"]), int(r["worst_case"])]) for r in rows}


def mean(found: Outcomes) -> np.ndarray:
    return np.mean(list(found.values()), 0)


def yardstick(data: Path, out: Path) -> Outcomes:
    found = []
    for seconds, mode in product((20, 80), ("plain", "photos")):
        file, folder = out / f"{seconds}-{mode}.pt2", out / f"{seconds}-{mode}"
        if not file.exists():
            out.mkdir(parents=True, exist_ok=True)
            command = [sys.executable, YARDSTICK, data, str(seconds), file]
            subprocess.run(command + ["--photos"] * (mode == "photos"), check=True)
        if not (folder / "evaluation.json").exists():
            model = torch.export.load(file).module()
            moras.evaluate(model, data, out=folder, image_size=32, **SCORING)
        found.append(outcomes(folder))
    return max(found, key=lambda each: mean(each).sum())


def ours(data: Path, out: Path, settings: dict) -> tuple[Outcomes, float]:
    """The seconds are those of the whole call, with reading, scoring and the report."""
    if not (timed := out / "seconds.json").exists():
        start = time.monotonic()
        moras.retrain(dataset=data, out=out, **SCORING | settings)
        timed.write_text(json.dumps(time.monotonic() - start))
    return outcomes(out), json.loads(timed.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path, nargs="+", help="each holds train/ and test/")
    parser.add_argument("--set", nargs="+", default=[], help="settings, such as time_budget=40s")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/domains"))
    args, rows = parser.parse_args(), {}
    settings = (QUICK if args.quick else {}) | dict(text.split("=") for text in args.set)
    label = ",".join(f"{name}={value}" for name, value in settings.items()) or "default"
    for data in args.sets:
        folders = (args.out / label / f"{data.name}-{seed}" for seed in args.seeds)
        runs = [
            ours(data, f, settings | {"seed": s}) for f, s in zip(folders, args.seeds, strict=True)
        ]
        own = {image: np.mean([found[image] for found, _ in runs], 0) for image in runs[0][0]}
        rows[data.name] = [np.mean([seconds for _, seconds in runs]), *mean(own)]
        if settings.get("split") != "val":
            theirs = yardstick(data, args.out / "yardstick" / data.name)
            leads = np.array(
                [(own[image] - theirs[image]).sum() for image in own.keys() & theirs.keys()]
            )
            interval = 1.96 * leads.std() / np.sqrt(len(leads))
            rows[data.name] += [*mean(theirs), leads.mean(), interval]
    rows["mean"] = list(np.mean(list(rows.values()), 0))[:6]
    print(f"{label}: seconds, clean, worst case; the yardstick's two; the lead in their sum, ±")
    for name, row in rows.items():
        print(f"{name:12}", *(f"{value:6.1f}" for value in row))


if __name__ == "__main__":
    main()
