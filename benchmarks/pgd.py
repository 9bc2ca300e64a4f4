"""Times PGD-50 on a stored model, by moras and by foolbox, on the same test images."""

import argparse
import tempfile
import time
from pathlib import Path

import foolbox
import torch

import moras
from moras.data import Dataset
from moras.training.model import read_card

BATCH = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model of CIFAR-10")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--images", type=int, default=1000)
    args = parser.parse_args()
    options = {"data_dir": args.data, "checks": False, "workers": 1, "device": "cpu"}
    with tempfile.TemporaryDirectory() as out:
        moras.evaluate(args.model, out=out, attacks="fgsm", test_images=8, **options)  # imports
        start = time.perf_counter()
        result = moras.evaluate(
            args.model, out=out, attacks="pgd-50", test_images=args.images, **options
        )
        ours = time.perf_counter() - start

    test, epsilon = (
        Dataset("cifar10", args.data).test[: args.images],
        read_card(args.model).training["epsilon"],
    )
    x, labels = torch.from_numpy(test.pixels) / 255, torch.from_numpy(test.labels)
    torch.set_flush_denormal(True)  # this and frozen weights give foolbox its best
    model = foolbox.PyTorchModel(moras.load(args.model).requires_grad_(False), (0, 1), "cpu")
    attack, start = foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=50), time.perf_counter()
    batches = zip(x.split(BATCH), labels.split(BATCH), strict=True)
    fooled = torch.cat([attack(model, *batch, epsilons=epsilon)[2] for batch in batches])
    theirs = time.perf_counter() - start
    print(f"moras: {ours:.1f} s, {result.accuracy['pgd-50']:.1%} robust")
    print(f"foolbox: {theirs:.1f} s, {1 - fooled.float().mean():.1%} robust")
    print(f"ratio {theirs / ours:.2f}")


if __name__ == "__main__":
    main()
