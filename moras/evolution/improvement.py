"""How much hypervolume an uncertain point is expected to add to a front of two objectives."""

import numpy as np
from scipy.special import ndtr

from moras.evolution.predictor import Matrix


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
