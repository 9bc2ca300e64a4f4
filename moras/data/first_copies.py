"""Near copies as --split-version 1 finds them, which stored folders need for their splits.

A perceptual hash finds the candidates, and thumbnails from the working size decide.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.spatial.distance import cdist

from moras.data.cache import MIN_FILES, Cached, remembered
from moras.data.copies import AT_A_TIME, SAMPLED_A_CLASS, are_close, components, rms_limits
from moras.data.labelled import COLOUR_SIDE, SKETCH_SIDE, Labelled
from moras.storage.files import short_hash

HASH_BITS, MAX_DIFFERENT_BITS, ROUNDS, KEY_BITS = 64, 12, 32, 24
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def with_copies_grouped(parts: Sequence[Labelled], key: object) -> list[Labelled]:
    """Each part with its `groups`, which reach across the parts. `key` names them in the cache."""

    def find() -> Cached:
        return {"groups": _groups(parts)}

    sizes = np.cumsum([len(part) for part in parts])
    signature = short_hash([part.fingerprint() for part in parts])
    found = remembered(["copies", key], signature, find) if sizes[-1] >= MIN_FILES else find()
    groups = np.split(found["groups"], sizes[:-1])
    return [replace(part, groups=own).in_order() for part, own in zip(parts, groups, strict=True)]


def _groups(parts: Sequence[Labelled]) -> NDArray[np.uint64]:
    """A group is named by the lowest hash in it, so an image without copies keeps its own."""
    labels = np.concatenate([part.labels for part in parts])
    hashes = np.concatenate([part.hashes for part in parts])
    bits = np.concatenate([_perceptual_hashes(part) for part in parts])
    pairs = np.concatenate([_candidates(each, labels) for each in bits.swapaxes(0, 1)])
    described = np.concatenate([_described(part) for part in parts])
    copies = [np.empty((0, 2), np.int64)]
    for label in np.unique(labels[pairs[:, 0]]):
        members, own = np.flatnonzero(labels == label), pairs[labels[pairs[:, 0]] == label]
        sample = described[members[np.argsort(hashes[members])[:SAMPLED_A_CLASS]]]
        for batch in np.array_split(own, len(own) // AT_A_TIME + 1):
            first, second = described[batch.T]
            limits = rms_limits(cdist(first, sample) / first.shape[1] ** 0.5, len(members))
            copies.append(batch[are_close(first, second, limits)])
    component = components(len(labels), np.concatenate(copies))
    lowest = np.full(len(labels), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(lowest, component, hashes)
    groups: NDArray[np.uint64] = lowest[component]
    return groups


def _perceptual_hashes(images: Labelled) -> NDArray[np.bool_]:
    """Two for each image, since pHash is mostly noise on a smooth one."""
    import imagehash  # only needed here, and not once the result is cached

    planes = (image.mean(0).astype(np.uint8) for batch in images.batches() for image in batch)
    kinds = (imagehash.phash, imagehash.average_hash)
    bits = [[kind(image).hash for kind in kinds] for image in map(Image.fromarray, planes)]
    return np.array(bits, bool).reshape(-1, len(kinds), HASH_BITS)


def _candidates(bits: NDArray[np.bool_], labels: NDArray[np.int64]) -> NDArray[np.int64]:
    """Pairs of a class with similar hashes. Sorting by random bits finds them in n log n time."""
    rng, found = np.random.default_rng(0), []
    weights = 1 << np.arange(KEY_BITS)
    for _ in range(ROUNDS):
        keys = bits[:, rng.permutation(HASH_BITS)[: len(weights)]] @ weights
        order = np.lexsort((keys, labels))
        first, second = order[:-1], order[1:]
        near = (bits[first] != bits[second]).sum(1) <= MAX_DIFFERENT_BITS
        found.append(np.c_[first, second][near & (labels[first] == labels[second])])
    return np.unique(np.sort(np.concatenate(found)), axis=0)


def _described(images: Labelled) -> NDArray[np.float32]:
    fine, coarse = images.thumbnails(SKETCH_SIDE), images.thumbnails(COLOUR_SIDE)
    brightness = np.einsum("nchw,c->nhw", fine, LUMA) if fine.shape[1] == 3 else fine
    return np.hstack([brightness.reshape(len(images), -1), coarse.reshape(len(images), -1)])
