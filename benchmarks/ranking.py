"""Trains 24 genomes in four ways, and prints how well each way's ranking agrees with the others.

Each image's outcomes are kept in --out, so the script continues where it stopped.
"""

import argparse
import time
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr

from fpbetter import outcomes, train
from moras.nas.stage import Search
from moras.settings.sources import Request
from moras.storage.files import Lines
from moras.training.planning import Context
from moras.training.spec import TrainSpec
from moras.training.transfer import transferred
from search_spaces import Architecture, find_space
from search_spaces.folding import folded
from search_spaces.sizes import count_parameters

GENOMES, VAL_IMAGES, RESAMPLES = 24, 3000, 2000
ATTACKS = ("fgsm", "bim", "pgd", "ffgsm", "transfer")
WAYS = {
    "seed 0": {"seed": 0},
    "seed 1": {"seed": 1},
    "long": {"seed": 2, "train_images": 20_000},
    "plain": {"seed": 3, "skeleton": "plain", "method": "fgsm-rs"},
}


@dataclass(frozen=True)
class TrainAndScore:
    spec: TrainSpec
    train_images: int

    def __call__(self, worker) -> dict:
        model, recipe, start = self.spec.new_model("cpu"), self.spec.recipe, time.process_time()
        train(model, worker.images("train")[: self.train_images], recipe)
        trained, moved = time.process_time(), torch.from_numpy(worker.arrays["transferred"])
        images = worker.images("val")
        right = outcomes(folded(model), images, ATTACKS, recipe.epsilon, transferred=moved)
        return {
            "training_seconds": trained - start,
            "scoring_seconds": time.process_time() - trained,
            "right": {name: "".join(map(str, r.int().tolist())) for name, r in right.items()},
        }


def varied_genomes(spec: TrainSpec) -> list[Architecture]:
    """Evenly spaced by parameter count among ten times as many random ones."""
    rng, space = np.random.default_rng(2027), find_space("darts")
    many = [Architecture(space.canonical(space.random(rng))) for _ in range(10 * GENOMES)]
    many.sort(key=lambda genome: count_parameters(spec.for_architecture(genome).new_model("cpu")))
    return [many[row] for row in np.linspace(0, len(many) - 1, GENOMES).round().astype(int)]


def train_missing(data: Path, out: Path, lines: Lines) -> None:
    given = {"data_dir": data, "device": "cpu", "val_images": VAL_IMAGES}
    given |= {"epochs": 2, "train_images": 5000, "skeleton": "residual", "method": "fp-better"}
    context, done = Context.open(given), {(line["genome"], line["way"]) for line in lines.values}
    plans = {
        way: Search.plan(Request(("cpu",), given | changes), out / "unused", context)
        for way, changes in WAYS.items()
    }
    first, hardware = plans["seed 0"], context.hardware
    arrays, task = first.scorer.split.arrays(), first.scorer.transfer_task
    source = transferred(out / "transfer.safetensors", task, arrays, hardware, threads=1)
    with hardware.pool(first.allocation, plans["long"].scorer.split.arrays() | source) as pool:
        for (number, genome), way in product(enumerate(varied_genomes(first.scorer.spec)), WAYS):
            if (number, way) not in done:
                spec, images = plans[way].scorer.spec, plans[way].settings.train_images
                task = TrainAndScore(spec.for_architecture(genome), images)
                pool.submit((number, way, genome.genes), task)
        while pool.unfinished:
            (number, way, genes), result = pool.next_result()
            lines.append({"genome": number, "way": way, "genes": genes, **result})


def accuracies(lines: list[dict], images: int) -> np.ndarray:
    """A row for each genome: clean, then each attack."""
    names = ("clean", *ATTACKS)
    return np.array(
        [[line["right"][n][:images].count("1") / images for n in names] for line in lines]
    )


def objectives(accuracy: np.ndarray) -> np.ndarray:
    attacked = accuracy[:, 1:] / np.maximum(accuracy[:, 1:].std(0, ddof=1), 0.01)
    return np.c_[accuracy[:, 0], attacked.mean(1)]


def correlation(one: np.ndarray, other: np.ndarray) -> str:
    """Spearman's, with a 95% interval from resampling the genomes."""
    draws = np.random.default_rng(0).integers(len(one), size=(RESAMPLES, len(one)))
    low, high = np.nanquantile(
        [spearmanr(one[d], other[d]).statistic for d in draws], (0.025, 0.975)
    )
    return f"{spearmanr(one, other).statistic:.2f} ({low:.2f} to {high:.2f})"


def report(by_way: dict[str, list[dict]]) -> None:
    print("| ranking | against | validation images | f1 | f2 |\n|---|---|---|---|---|")
    for images in (1000, VAL_IMAGES):
        scores = {way: accuracies(lines, images) for way, lines in by_way.items()}
        scores["long"] = accuracies(by_way["long"], VAL_IMAGES)
        scores["both seeds"] = (scores["seed 0"] + scores["seed 1"]) / 2
        pairs = [
            ("seed 0", "seed 1"),
            ("seed 0", "long"),
            ("seed 1", "long"),
            ("both seeds", "long"),
        ]
        pairs += [("plain", "both seeds"), ("plain", "long")] if images == VAL_IMAGES else []
        for one, other in pairs:
            columns = zip(objectives(scores[one]).T, objectives(scores[other]).T, strict=True)
            cells = " | ".join(correlation(*pair) for pair in columns)
            print(f"| {one} | {other} | {images:,} | {cells} |")
    print("\n| way | clean | PGD | training | scoring |\n|---|---|---|---|---|")
    for way, lines in by_way.items():
        percent = 100 * accuracies(lines, VAL_IMAGES)[:, [0, 1 + ATTACKS.index("pgd")]]
        spreads = (f"{column.mean():.1f} ± {column.std(ddof=1):.1f}%" for column in percent.T)
        times = (np.mean([x[f"{part}_seconds"] for x in lines]) for part in ("training", "scoring"))
        print(f"| {way} |", " | ".join([*spreads, *(f"{t:.1f} s" for t in times)]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="CIFAR-10 as class folders")
    parser.add_argument("--out", type=Path, default=Path("runs/ranking"))
    args = parser.parse_args()
    path = args.out / "trainings.jsonl"
    if len(Lines(path).values) < GENOMES * len(WAYS):
        train_missing(args.data, args.out, Lines(path))
    lines = sorted(Lines(path).values, key=lambda line: line["genome"])
    report({way: [line for line in lines if line["way"] == way] for way in WAYS})


if __name__ == "__main__":
    main()
