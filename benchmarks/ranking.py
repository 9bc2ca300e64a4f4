"""Trains 24 random bodies of equal cost briefly and eight times as long, and compares the rankings.

Results are kept in --out, so the script continues where it stopped.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr

from fpbetter import Images, Recipe, Trainer, outcomes, tune_process
from fpbetter.scoring import mean_losses
from moras.data import Dataset
from moras.nas.objectives import best_first
from moras.nas.tasks import FIRST_RATE
from moras.storage.files import Lines
from moras.training.rungs import IMAGES_FOR_LOSSES
from search_spaces import Architecture, Blueprint, build, find_space
from search_spaces.cost import at_cost, step_cost
from search_spaces.folding import folded

BODIES, SHORT_STEPS, SHAPE, SPACE = 24, 128, (3, 32, 32), find_space("resnet")
# The cpu preset's.
RECIPE = Recipe(
    "fp-better+",
    **{"learning_rate": 0.14, "momentum": 0.8, "schedule": "trapezoid", "crop": False},
    **{"noise": 1, "project": False, "clean_share": 0.2, "ramp": 0.4, "sampled_share": 0},
)
WAYS = {
    "long": replace(RECIPE, steps=8 * SHORT_STEPS),
    "short": replace(RECIPE, steps=SHORT_STEPS, learning_rate=FIRST_RATE * RECIPE.learning_rate),
}


def scores(blueprint: Blueprint, way: str, train: Images, val: Images) -> dict:
    torch.manual_seed(0)
    trainer = Trainer(build(blueprint), train, WAYS[way])
    while not trainer.finished:
        trainer.run_epoch()
    model, images = folded(trainer.result), val if way == "long" else val[:IMAGES_FOR_LOSSES]
    right = outcomes(model, images, ["pgd"], RECIPE.threat)
    found = {name: float(each.float().mean()) for name, each in right.items()}
    return found | ({"losses": mean_losses(model, images, RECIPE.threat)} if way == "short" else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/ranking.jsonl"))
    args = parser.parse_args()
    tune_process()
    split, lines = Dataset("cifar10", args.data).split(None, 3000), Lines(args.out)
    parts = (split.train, split.val)
    train, val = (Images(torch.tensor(part.pixels), torch.tensor(part.labels)) for part in parts)
    results = {(line["body"], line["way"]): line for line in lines.values}

    def blueprint(genes) -> Blueprint:
        network = Architecture(genes, space="resnet")
        return Blueprint(network, 10, 32, 3, "dense", 2, *split.train.channel_statistics())

    cost, bodies = step_cost(blueprint(SPACE.default), SHAPE), range(1, BODIES + 1)
    for body in bodies:
        genes = SPACE.canonical(SPACE.random(np.random.default_rng([7, body])))
        for way in (way for way in WAYS if (body, way) not in results):
            found = scores(at_cost(blueprint(genes), SHAPE, cost), way, train, val)
            results[body, way] = {"body": body, "way": way, **found}
            lines.append(results[body, way])

    long, short = ([results[body, way] for body in bodies] for way in WAYS)
    truth = np.array([line["clean"] + line["pgd"] for line in long])
    order = best_first(np.array([list(line["losses"].values()) for line in short]))
    rankings = {
        "the losses' Pareto rank": -np.argsort(order),
        "the sum of the accuracies": np.array([line["clean"] + line["pgd"] for line in short]),
    }
    samples = np.random.default_rng(0).integers(BODIES, size=(1000, BODIES))
    for name, score in rankings.items():
        low, high = np.quantile([spearmanr(score[s], truth[s])[0] for s in samples], (0.025, 0.975))
        print(f"{name}: {spearmanr(score, truth)[0]:.2f} ({low:.2f} to {high:.2f})")
    for kept in (1, 4, 6):
        lost = 100 * (truth.max() - truth[order[:kept]].max())
        print(f"the best of the first {kept} is {lost:.1f} points behind the best of all")


if __name__ == "__main__":
    main()
