"""Sets the margin attack beside standard AutoAttack, on models that it first trains.

With --bf16, it sets the default attacks in bf16 beside the same in fp32 instead.
Each attack runs as `moras evaluate` runs it, on one thread, and is timed in CPU seconds.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import fmean

from commands import run_moras

from fpbetter import Threat
from moras.evaluation.chunks import chunks_for
from moras.evaluation.targets import TargetModel, carried_settings, context_for
from moras.evaluation.tasks import AttackChunk
from moras.settings.declarations import DEFAULT_ATTACKS
from moras.training.model import StoredModel
from moras.workers.pool import Failure, Worker, perform

CELLS = {"arch": "DARTS", "channels": 8, "skeleton": "residual", "method": "fp-better"}
MODELS = {
    "CIFAR-10, ResNet, default recipe": ("cifar", {"channels": 16, "epochs": 2}),
    "CIFAR-10, ResNet, PGD-7": (
        "cifar",
        {"channels": 16, "epochs": 1, "method": "pgd-7", "train_images": 20_000},
    ),
    "CIFAR-10, cells, FP-Better": (
        "cifar",
        CELLS | {"cells": 2, "epochs": 1, "train_images": 20_000},
    ),
    "photos, ResNet, default recipe": ("photos", {"channels": 16, "epochs": 40}),
    "digits, cells, FP-Better": ("digits", CELLS),
    "digits, collapsed FGSM-RS": (
        "digits",
        {"space": "nb201", "arch": "300030", "channels": 16, "cells": 6, "epochs": 30}
        | {"skeleton": "residual", "method": "fgsm-rs", "epsilon": 0.35},
    ),
}
DEFAULT_SIZE = {"CIFAR-10, the default network of a CPU": ("cifar", {"epochs": 1})}


def attacked(
    folder: Path, attack: str, count: int, precision: str = "auto"
) -> tuple[list[bool], float]:
    model = StoredModel.open(folder, "last")
    given = carried_settings(model)
    target = TargetModel.of_stored(model, context_for(model, given).dataset, "test")
    images, threat = target.scored.images[:count], Threat("linf", given["epsilon"])
    worker, right, start = Worker(images.arrays("test"), "cpu"), [], time.process_time()
    for chunk in chunks_for([attack], len(images), "cpu", precision=precision):
        (result,) = perform(AttackChunk(target.network, threat, 0, chunk, ""), worker, 1)
        if isinstance(result, Failure):
            raise SystemExit(result.reason)
        right += result[0]
    return right, time.process_time() - start


def print_precisions(name: str, folder: Path, count: int) -> None:
    """The two take turns, so that other work on the machine slows both alike."""
    found: dict[str, list] = {"fp32": [], "auto": []}
    for attack in ("clean", *(each for each in DEFAULT_ATTACKS if each != "autoattack")):
        for precision, results in found.items():
            results.append(attacked(folder, attack, count, precision))
    for precision, results in found.items():
        right, seconds = zip(*results, strict=True)
        worst = fmean(map(all, zip(*right, strict=True)))
        print(f"{name}; {precision}: worst case {worst:.1%} in {sum(seconds):.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds CIFAR-10")
    parser.add_argument("--photos", type=Path, required=True, help="with train/ and test/")
    parser.add_argument("--images", type=int, default=256)
    parser.add_argument("--only", default="", help="the models whose names hold this text")
    parser.add_argument("--out", type=Path, default=Path("runs/margin"))
    parser.add_argument("--bf16", action="store_true", help="compare precisions instead")
    args = parser.parse_args()
    data = {
        "cifar": {"data_dir": args.data},
        "photos": {"dataset": args.photos},
        "digits": {"dataset": "digits"},
    }
    gaps, seconds = [], {"margin": 0.0, "autoattack": 0.0}
    for number, (name, (kind, options)) in enumerate(
        (MODELS | DEFAULT_SIZE if args.bf16 else MODELS).items()
    ):
        if args.only not in name:
            continue
        folder, scoring = (
            args.out / str(number),
            {"attacks": "fgsm", "checks": False, "test_images": 8},
        )
        if not (folder / "model.json").exists():
            run_moras(
                "retrain", threads=1, device="cpu", out=folder, **data[kind] | options | scoring
            )
        if args.bf16:
            print_precisions(name, folder, args.images)
            continue
        if not (path := folder / "attacks.json").exists():
            path.write_text(json.dumps({a: attacked(folder, a, args.images) for a in seconds}))
        found = json.loads(path.read_text())
        shares = {attack: 100 * sum(right) / len(right) for attack, (right, _) in found.items()}
        seconds = {attack: seconds[attack] + found[attack][1] for attack in seconds}
        gaps.append(shares["margin"] - shares["autoattack"])
        print(
            name,
            *(f"{a} {shares[a]:.1f}% in {found[a][1]:.1f} s" for a in seconds),
            sep="; ",
            flush=True,
        )
    if not gaps:
        return
    print(
        f"margin is {sum(map(abs, gaps)) / len(gaps):.2f} points off on average and at most "
        f"{max(map(abs, gaps)):.2f}, and {seconds['autoattack'] / seconds['margin']:.0f}x as fast"
    )


if __name__ == "__main__":
    main()
