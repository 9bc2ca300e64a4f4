"""Near copies: one image that was saved again, resized, mirrored or turned by quarters."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from moras.data.cache import MIN_FILES, remembered
from moras.data.labelled import COLOUR_SIDE, SKETCH_SIDE, SKETCH_VALUES, Labelled, sketch

# In levels of 255, on sketches. The second keeps images apart that differ in a small defect.
MAX_RMS, MAX_DIFFERENCE = 7.0, 28.0
# Copies are far closer to each other than to the rest of their class. Images that merely look
# alike, as on a conveyor, are about as close to a tenth of that class, and to ten images or more.
MAX_RELATIVE_RMS, NEIGHBOUR_SHARE, MIN_NEIGHBOURS, SAMPLED_A_CLASS = 0.3, 0.1, 10, 200
# One photo may have so many copies, but then they differ by next to nothing.
ALL_BUT_EQUAL, SHARE_IF_ALL_BUT_EQUAL = 1.5, 0.3
# Different things before one backdrop, and tiles of open sea, do not share their fine detail.
# Each pair is the lowest frequency that counts, and the least correlation.
FINE_DETAIL, SHADING, ROUNDING_VARIANCE = (6, 0.8), (1, 0.97), 0.05
TREES, LEAF_SIZE, AT_A_TIME = 5, 256, 4096
Pairs = NDArray[np.int64]


class Sketches(NamedTuple):
    """All that it takes to recognise images."""

    labels: NDArray[np.int64]
    hashes: NDArray[np.uint64]
    values: NDArray[np.uint8]

    @classmethod
    def of(cls, *parts: Labelled) -> "Sketches":
        def sketched(part: Labelled) -> Any:
            made = (sketch(image) for batch in part.batches() for image in batch)
            return np.array([*made]) if part.sketches is None else part.sketches

        return cls.joined([cls(p.labels, p.hashes, sketched(p)) for p in parts if len(p)])

    @classmethod
    def joined(cls, parts: Sequence["Sketches"]) -> "Sketches":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def among(self, known: "Sketches") -> NDArray[np.bool_]:
        """Which of these images are known ones, or near copies of known ones."""
        pairs = copy_pairs(Sketches.joined([self, known]))
        return np.isin(self.hashes, with_copies(known.hashes, pairs))


def with_copies(hashes: NDArray[np.uint64], pairs: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return np.concatenate([hashes, pairs[:, ::-1][np.isin(pairs, hashes)]])


def remembered_pairs(images: Sketches, key: object) -> NDArray[np.uint64]:
    """`key` names them in the cache."""
    if len(images.labels) < MIN_FILES:
        return copy_pairs(images)
    signature = hashlib.blake2b(b"".join(np.asarray(a).tobytes() for a in images), digest_size=16)
    found = remembered(["pairs", key], signature.hexdigest(), lambda: {"p": copy_pairs(images)})
    return found["p"]


def copy_pairs(images: Sketches) -> NDArray[np.uint64]:
    """The hashes of images that are near copies of each other, within a class."""
    order, found = np.lexsort((images.hashes, images.labels)), [np.empty((0, 2), np.uint64)]
    for rows in np.split(order, np.flatnonzero(np.diff(images.labels[order])) + 1):
        hashes, firsts = np.unique(images.hashes[rows], return_index=True)
        found += [hashes[pairs] for pairs in _pairs_in_class(images.values[rows[firsts]])]
    return np.unique(np.concatenate(found), axis=0)


def _pairs_in_class(sketches: NDArray[np.uint8]) -> Iterator[Pairs]:
    values = sketches.astype(np.float32)
    sample, rng = values[:SAMPLED_A_CLASS], np.random.default_rng(0)
    batches = np.array_split(values, len(values) // AT_A_TIME + 1)
    limits = np.concatenate([rms_limits(_distances(b, sample), len(values)) for b in batches])
    points, found = np.concatenate(list(map(_without_orientation, batches))), []
    for _ in range(TREES if len(values) > LEAF_SIZE else 1):
        for rows in _leaves(points, np.arange(len(points)), rng):
            # The margin is for rounding.
            near = _distances(points[rows], points[rows]) <= limits[rows, None] + 0.1
            found.append(np.sort(rows[np.argwhere(np.triu(near & near.T, 1))]))
    pairs = np.unique(np.concatenate(found), axis=0)
    for batch in np.array_split(pairs, len(pairs) // AT_A_TIME + 1):
        (first, second), limit = values[batch.T], limits[batch].min(1)
        for turn in TURNS:
            close = np.flatnonzero(are_close(first, turned := second[:, turn], limit))
            yield batch[close][_share_detail(first[close], turned[close])]


def _share_detail(first: NDArray[Any], second: NDArray[Any]) -> Any:
    """Of images that are all but equal, such as two of a smooth sky, any shading is detail."""
    is_equal = np.square(first - second).mean(1) <= ALL_BUT_EQUAL**2
    one, other = _cosines(first), _cosines(second)
    frequencies = np.indices((SKETCH_SIDE, SKETCH_SIDE)).sum(0)
    shared, power = 2 * one * other, one**2 + other**2 + ROUNDING_VARIANCE

    def correlate(lowest: int, least: float) -> Any:
        return (shared - least * power)[:, frequencies >= lowest].sum(1) >= 0

    return correlate(*FINE_DETAIL) | (is_equal & correlate(*SHADING))


def _cosines(values: NDArray[Any]) -> Any:
    return dctn(_planes(values)[0], axes=(1, 2), norm="ortho")


def rms_limits(distances: NDArray[Any], members: int) -> NDArray[Any]:
    """How far a copy may be from each image, given its RMS distances to a sample of its class."""
    share = min(1.0, max(NEIGHBOUR_SHARE, MIN_NEIGHBOURS / members))
    shares = [share, max(share, SHARE_IF_ALL_BUT_EQUAL)]
    usual, wider = MAX_RELATIVE_RMS * np.quantile(distances, shares, axis=1)
    return np.clip(usual, np.minimum(wider, ALL_BUT_EQUAL), MAX_RMS)  # type: ignore[no-any-return]


def are_close(first: NDArray[Any], second: NDArray[Any], limits: NDArray[Any]) -> Any:
    gaps = np.abs(first - second)
    return (np.sqrt(np.square(gaps).mean(1)) <= limits) & (gaps.max(1) <= MAX_DIFFERENCE)


def _distances(first: NDArray[Any], second: NDArray[Any]) -> Any:
    first, second = first - second[0], second - second[0]  # small numbers keep float32 precise
    squares = np.square(first).sum(1)[:, None] + np.square(second).sum(1) - 2 * first @ second.T
    return np.sqrt(squares.clip(0) / first.shape[1])


def _without_orientation(values: NDArray[np.float32]) -> Any:
    """Points that are no farther apart than their images are in the best orientation.

    Mirroring only changes the signs of cosine coefficients, and turning swaps them in pairs.
    """
    sizes, coarse = np.abs(_cosines(values)), _planes(values)[1]
    swapped, is_upper = sizes.swapaxes(1, 2), np.tri(SKETCH_SIDE, dtype=bool).T
    sizes = np.where(is_upper, np.maximum(sizes, swapped), np.minimum(sizes, swapped))
    colours = np.sort(coarse.reshape(len(values), -1, 3), 1)
    return np.hstack([each.reshape(len(values), -1) for each in (sizes, colours)])


def _planes(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    fine, coarse = np.split(values, [SKETCH_SIDE**2], 1)
    return fine.reshape(-1, SKETCH_SIDE, SKETCH_SIDE), coarse.reshape(-1, *[COLOUR_SIDE] * 2, 3)


TURNS = [
    np.concatenate([np.rot90(p[0, ::step], k).ravel() for p in _planes(np.c_[:SKETCH_VALUES].T)])
    for step in (1, -1)
    for k in range(4)
]


def _leaves(points: NDArray[Any], rows: Pairs, rng: np.random.Generator) -> Iterator[Pairs]:
    """Of a random projection tree, in which close points mostly share a leaf."""
    if len(rows) <= LEAF_SIZE:
        yield rows
        return
    direction = np.subtract(*points[rng.choice(rows, 2, replace=False)])
    half = LEAF_SIZE * -(-len(rows) // (2 * LEAF_SIZE))
    for own in np.split(rows[np.argpartition(points[rows] @ direction, half)], [half]):
        yield from _leaves(points, own, rng)


def components(count: int, links: Pairs) -> NDArray[np.int64]:
    graph = coo_array((np.ones(len(links)), tuple(links.T)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)
