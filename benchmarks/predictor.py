"""Cross-validates the surrogate on a sample of the 32-gene space, and times its choices."""

import argparse
import csv
import time
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr
from sklearn.model_selection import KFold

from moras.nas.candidates import Candidate
from moras.nas.predictor import predict, standardised
from moras.nas.strategies import Surrogate
from moras.settings.declarations import SearchSettings
from search_spaces import find_space

SPACE = find_space("darts")


def rank_correlations(features, errors, seed: int) -> list[float]:
    """The mean over five folds; each fold's predictions have their own scale."""
    scores = []
    for known, asked in KFold(5, shuffle=True, random_state=seed).split(features):
        mean, _ = predict(features[known], standardised(errors[known]), features[asked], seed)
        scores.append([spearmanr(mean[:, j], errors[asked, j]).statistic for j in (0, 1)])
    return np.mean(scores, axis=0)


def seconds_to_choose(count: int) -> float:
    """On a freshly opened journal of made-up results, so that nothing is cached."""
    rng = np.random.default_rng(0)
    asked = [SPACE.canonical(SPACE.random(rng)) for _ in range(count + 7)]
    results = [
        Candidate(index, genes, "ok", {"clean": rng.random(), "pgd": rng.random()}, None, 0)
        for index, genes in enumerate(asked[:count])
    ]
    start = time.perf_counter()
    Surrogate(SearchSettings(attacks="pgd", population=15, lag=8), SPACE).proposals(
        asked, results, rng
    )
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="a CSV file of genes, clean and robust accuracy")
    with parser.parse_args().sample.open(newline="") as file:
        _, *rows = csv.reader(file)
    features = np.array([SPACE.features(SPACE.parse(row[0])) for row in rows], float)
    errors = 1 - np.array([row[1:3] for row in rows], float)
    scores = np.array([rank_correlations(features, errors, seed) for seed in range(100, 110)])
    for name, column in zip(("clean", "robust"), scores.T, strict=True):
        print(f"{name}: {column.mean():.3f} ({column.min():.3f} to {column.max():.3f})")
    for count in (100, 1000, 10_000):
        print(f"choosing after {count:,} results: {seconds_to_choose(count):.2f} s")


if __name__ == "__main__":
    main()
