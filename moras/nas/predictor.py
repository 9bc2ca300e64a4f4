"""Predicts the objectives of untrained networks from those of trained ones, and their worth."""

import numpy as np
import sklearn
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from scipy.special import ndtr
from sklearn.tree import ExtraTreeRegressor

Matrix = NDArray[np.float64]

ALL = slice(None)
FENCE = 4.5  # three deviations, if the errors were normal
TREES, FEATURES_A_SPLIT, TREE_SHARE = 24, 0.3, 1 / 3
LENGTH_SCALE = 2  # in mean distances between the known networks
NOISE_LEVELS = np.geomspace(0.001, 3, 8)  # as shares of the signal's variance


def standardised(values: Matrix, fit: NDArray[np.bool_] | slice = ALL) -> Matrix:
    """Errors far above the median are clipped, so that a few failures do not dominate the fit."""
    good, median = np.quantile(values[fit], (0.25, 0.5), axis=0)
    clipped = np.minimum(values, median + FENCE * (median - good))
    scaled: Matrix = (clipped - clipped.mean(0)) / (clipped.std(0) + 1e-9)
    return scaled


def predict(known: Matrix, values: Matrix, asked: Matrix, seed: int) -> tuple[Matrix, Matrix]:
    """The mean and the deviation of each column of `values`, at each row of features in `asked`.

    Those must be `standardised`. Trees find thresholds, and a Gaussian process smooth trends;
    each alone does worse.
    """
    trees, process = _trees(known, values, asked, seed), _gaussian_process(known, values, asked)
    mean, deviation = np.average([trees, process], axis=0, weights=(TREE_SHARE, 1 - TREE_SHARE))
    return mean, deviation


def _trees(known: Matrix, values: Matrix, asked: Matrix, seed: int) -> tuple[Matrix, Matrix]:
    # Single trees, without input checks: on so few rows, those cost more than the fitting.
    rows, queries = (np.ascontiguousarray(part, np.float32) for part in (known, asked))
    tree = ExtraTreeRegressor(
        max_features=FEATURES_A_SPLIT, random_state=np.random.RandomState(seed)
    )
    with sklearn.config_context(skip_parameter_validation=True):
        votes = np.array(
            [
                tree.fit(rows, values, check_input=False).predict(queries, check_input=False)
                for _ in range(TREES)
            ]
        )
    return votes.mean(0), votes.std(0)


def _gaussian_process(known: Matrix, values: Matrix, asked: Matrix) -> tuple[Matrix, Matrix]:
    """With a Matérn 3/2 kernel. One eigendecomposition serves every noise level and objective."""
    spread = np.where(np.ptp(known, axis=0) > 0, known.std(0), 1)
    correlations = (known / spread).T @ values / len(known)
    # Features that go with the objectives count more; the second term is chance's level.
    weights = np.sqrt((correlations**2).mean(1) + 1 / len(known)) / spread
    distances = [cdist(part * weights, known * weights) for part in (known, asked)]
    length = LENGTH_SCALE * distances[0].mean() or 1
    between, across = ((1 + d / length) * np.exp(-d / length) for d in distances)
    eigenvalues, basis = np.linalg.eigh(between)
    across = across @ basis
    variances = eigenvalues + NOISE_LEVELS[:, None]
    means, deviations = [], []
    for target in values.T @ basis:
        signal = (target**2 / variances).mean(1) + 1e-12
        likeliest = (np.log(signal) + np.log(variances).mean(1)).argmin()
        precision = 1 / variances[likeliest]
        means.append(across @ (target * precision))
        # With the noise, which is all that sets a network apart from those just like it.
        unexplained = (1 - across**2 @ precision).clip(0) + NOISE_LEVELS[likeliest]
        deviations.append(np.sqrt(signal[likeliest] * unexplained))
    return np.stack(means, 1), np.stack(deviations, 1)


def expected_improvement(mean: Matrix, deviation: Matrix, known: Matrix, corner: Matrix) -> Matrix:
    """Exact for independent normal objectives, both minimised and bounded by `corner`."""
    known = known[(known < corner).all(1)]
    known = known[np.lexsort(known.T[::-1])]
    # What no known point dominates is a staircase: step i ends at `right[i]`, under `top[i]`.
    top = np.minimum.accumulate(np.r_[corner[1], known[:, 1]])
    on_front = known[:, 1] < top[:-1]
    right, top = np.r_[known[on_front, 0], corner[0]], top[np.r_[True, on_front]]

    def expected_room(column: int, limits: Matrix) -> Matrix:
        spread = deviation[:, column, None] + 1e-9
        z = (limits - mean[:, column, None]) / spread
        room: Matrix = spread * (z * ndtr(z) + np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi))
        return room

    widths = np.diff(expected_room(0, right), axis=1, prepend=0)
    areas: Matrix = (widths * expected_room(1, top)).sum(1)
    return areas
