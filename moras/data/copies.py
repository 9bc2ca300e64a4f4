"""Near copies: one image that was saved again, at another quality or size.

A perceptual hash finds the candidates, and their pixels decide.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from moras.data.cache import MIN_FILES, Cached, remembered
from moras.data.labelled import Labelled
from moras.storage.files import short_hash

HASH_BITS, MAX_DIFFERENT_BITS, ROUNDS, KEY_BITS = 64, 12, 32, 24
# In levels of 255, on thumbnails. The second keeps images apart that differ in a small defect.
THUMBNAIL_SIDE, COLOUR_SIDE, MAX_RMS, MAX_DIFFERENCE = 16, 2, 7.0, 28.0
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# Copies are far closer to each other than to the rest of their class. Images that merely look
# alike, as on a conveyor, are about as close to a tenth of that class, and to ten images or more.
MAX_RELATIVE_RMS, NEIGHBOUR_SHARE, MIN_NEIGHBOURS, SAMPLED_A_CLASS = 0.3, 0.1, 10, 200
# One photo may have so many copies, but then they differ by next to nothing.
ALL_BUT_EQUAL, SHARE_IF_ALL_BUT_EQUAL = 1.5, 0.3
PAIRS_AT_A_TIME = 4096


def with_copies_grouped(parts: Sequence[Labelled], key: object) -> list[Labelled]:
    """Each part with its `groups`, which reach across the parts. `key` names them in the cache."""

    def find() -> Cached:
        return {"groups": _groups(parts)}

    sizes = np.cumsum([len(part) for part in parts])
    signature = short_hash([part.fingerprint() for part in parts])
    found = remembered(["copies", key], signature, find) if sizes[-1] >= MIN_FILES else find()
    return [
        part
        if np.array_equal(groups, part.groups)
        else Labelled.ordered(part.pixels, part.labels, part.origins, part.hashes, groups)
        for part, groups in zip(parts, np.split(found["groups"], sizes[:-1]), strict=True)
    ]


def _groups(parts: Sequence[Labelled]) -> NDArray[np.uint64]:
    """A group is named by the lowest hash in it, so an image without copies keeps its own."""
    labels = np.concatenate([part.labels for part in parts])
    hashes = np.concatenate([part.hashes for part in parts])
    bits = np.concatenate([_perceptual_hashes(part) for part in parts])
    pairs = np.concatenate([_candidates(each, labels) for each in bits.swapaxes(0, 1)])
    copies = [np.empty((0, 2), np.int64)]
    for label in np.unique(labels[pairs[:, 0]]):
        members, own = np.flatnonzero(labels == label), pairs[labels[pairs[:, 0]] == label]
        sample = members[np.argsort(hashes[members])[:SAMPLED_A_CLASS]]
        share = min(1.0, max(NEIGHBOUR_SHARE, MIN_NEIGHBOURS / len(members)))
        others = _thumbnails(parts, sample)
        for batch in np.array_split(own, -(-len(own) // PAIRS_AT_A_TIME)):
            first, second = (_thumbnails(parts, rows) for rows in batch.T)
            rms = np.sqrt(np.square(first - second).mean(1))
            close = (rms <= MAX_RMS) & (np.abs(first - second).max(1) <= MAX_DIFFERENCE)
            shares = [share, max(share, SHARE_IF_ALL_BUT_EQUAL)]
            usual, wider = np.quantile(cdist(first[close], others), shares, axis=1)
            usual = np.where(rms[close] <= ALL_BUT_EQUAL, wider, usual) / first.shape[1] ** 0.5
            copies.append(batch[close][rms[close] <= MAX_RELATIVE_RMS * usual])
    links = np.concatenate(copies)
    graph = coo_array((np.ones(len(links)), tuple(links.T)), shape=(len(labels),) * 2)
    count, component = connected_components(graph, directed=False)
    lowest = np.full(count, np.iinfo(np.uint64).max, np.uint64)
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
    """Colour is compared more coarsely than brightness, since JPEG keeps less of it."""
    fine, coarse = images.thumbnails(THUMBNAIL_SIDE), images.thumbnails(COLOUR_SIDE)
    brightness = np.einsum("nchw,c->nhw", fine, LUMA) if fine.shape[1] == 3 else fine
    return np.hstack([brightness.reshape(len(images), -1), coarse.reshape(len(images), -1)])


def _thumbnails(parts: Sequence[Labelled], rows: NDArray[np.int64]) -> NDArray[np.float32]:
    """`rows` count through all of the parts."""
    distinct, places = np.unique(rows, return_inverse=True)
    found = []
    for part in parts:
        if len(own := distinct[(distinct >= 0) & (distinct < len(part))]):
            found.append(_described(part[own]))
        distinct = distinct - len(part)
    return np.concatenate(found)[places]
