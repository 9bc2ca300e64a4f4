"""Whether mirroring changes an image's class, as it does for arrows, letters and dials.

Two quick classifiers judge it. If either is clearly worse on mirrored images, it does.
"""

import numpy as np
from numpy.typing import NDArray

from moras.data.labelled import Labelled

Matrix = NDArray[np.float32]

SAMPLED, SIDE, DIRECTIONS, RIDGE = 2000, 32, 12, 0.1
MIN_DEVIATIONS, MIN_SHARE = 3.0, 0.05


def mirroring_matters(images: Labelled) -> bool:
    images = images[:SAMPLED]
    images = images[np.sort(np.unique(images.groups, return_index=True)[1])]
    plain = images.thumbnails(SIDE)
    views = (plain, plain[..., ::-1])
    for classify in (_by_nearest_image, _by_edges):
        right, mirrored = (answers == images.labels for answers in classify(views, images.labels))
        # Over all images, and in each class, since only a few classes may mirror each other.
        for rows, deviations in [
            (np.ones(len(images), bool), MIN_DEVIATIONS),
            *((images.labels == label, MIN_DEVIATIONS + 1) for label in np.unique(images.labels)),
        ]:
            lost, won = (right & ~mirrored)[rows].sum(), (mirrored & ~right)[rows].sum()
            if lost - won > max(deviations * np.sqrt(lost + won), MIN_SHARE * rows.sum()):
                return True
    return False


def _by_nearest_image(
    views: tuple[Matrix, ...], labels: NDArray[np.int64]
) -> list[NDArray[np.int64]]:
    rows = [view.reshape(len(view), -1) for view in views]
    rows = [_unit(row - row.mean(1, keepdims=True)) for row in rows]
    itself = 2 * np.eye(len(labels), dtype=np.float32)
    return [labels[(row @ rows[0].T - itself).argmax(1)] for row in rows]


def _by_edges(views: tuple[Matrix, ...], labels: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """Ridge regression on the directions of edges, which do not depend on where an object is."""
    features = [_edge_directions(view.mean(1)) for view in views]
    mean, spread = features[0].mean(0), features[0].std(0) + 1e-6
    features = [(each - mean) / spread for each in features]
    targets = np.eye(labels.max() + 1, dtype=np.float32)[labels]
    answers = [np.zeros_like(labels) for _ in views]
    for held in np.array_split(np.arange(len(labels)), 5):
        x, y = np.delete(features[0], held, 0), np.delete(targets, held, 0)
        weights = np.linalg.solve(x.T @ x + RIDGE * len(labels) * np.eye(x.shape[1]), x.T @ y)
        for answer, each in zip(answers, features, strict=True):
            answer[held] = (each[held] @ weights).argmax(1)
    return answers


def _edge_directions(images: Matrix) -> Matrix:
    down, across = np.gradient(images, axis=(1, 2))
    turns = np.arctan2(down, across) / (2 * np.pi)
    bins = np.round(turns * DIRECTIONS).astype(int) % DIRECTIONS
    bins += DIRECTIONS * np.arange(len(images))[:, None, None]
    sums = [
        np.bincount(bins.ravel(), np.hypot(down, across).ravel() ** power, DIRECTIONS * len(images))
        for power in (1, 3)  # the second is mostly of strong edges
    ]
    return np.hstack([_unit(each.reshape(-1, DIRECTIONS).astype(np.float32)) for each in sums])


def _unit(rows: Matrix) -> Matrix:
    unit: Matrix = rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-6)
    return unit
