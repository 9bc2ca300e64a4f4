"""Images that belong together, and so stay in one split."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from moras.data.copies import components
from moras.data.folders import SUBFOLDERS
from moras.data.labelled import Labelled
from moras.data.rows import Rows

RUNS, MIN_SHARE_BESIDE_LARGEST = 5, 0.1
Numbers = NDArray[np.int64]


class Groups:
    """Numbers a data set's images by their groups, and holds whole groups out."""

    def __init__(
        self, parts: Mapping[str, Labelled], rows: Rows, pairs: NDArray[np.uint64], *, asked: bool
    ) -> None:
        """`pairs` are near copies. A column that was `asked` for comes before the subfolders."""
        lacking = len({"val", "test"} - parts.keys())  # to be taken from the training images
        hashes, self._labels, origins = (
            np.concatenate([getattr(part, name) for part in parts.values()])
            for name in ("hashes", "labels", "origins")
        )
        self._hashes, self._images = np.unique(hashes, return_inverse=True)
        self._divided = np.arange(len(parts["train"]) if lacking and "train" in parts else 0)
        self._needed, self._origins = lacking + 1, list(map(os.fsdecode, origins.tolist()))
        self.pairs, self.sources, self.too_coarse = pairs, list[str](), list[str]()
        self._copies = self._groups = self._linked_by_copies()
        self.has_copies = bool(len(pairs) or len(self._hashes) < len(hashes))
        named = [rows[origin].groups for origin in self._origins] if rows else []
        names = {s: [own.get(s, "") for own in named] for s in dict.fromkeys(chain(*named))}
        # The finest first, so that two cameras do not make two groups of a thousand patients.
        for source in sorted(names, key=lambda s: (asked and s in SUBFOLDERS, -len({*names[s]}))):
            joined = self._joined(self._groups, names[source])
            if len({*names[source]}) < 2 or joined.max() == self._groups.max():
                continue
            if self.sources and self._scarce(joined) > self._scarce(self._groups):
                self.too_coarse.append(source)
            else:
                self._groups, self.sources = joined, [*self.sources, source]
        self._whole, self.cut = self._groups, sorted(self._scarce(self._groups))
        if self.cut:
            self._cut_into_runs()
        self._keys = np.zeros(len(self._hashes), np.uint64)
        np.add.at(self._keys, self._groups, self._hashes)  # one image's group has its hash

    def _linked_by_copies(self) -> Numbers:
        return components(len(self._hashes), self._hashes.searchsorted(self.pairs))

    def _joined(self, groups: Numbers, names: Sequence[object]) -> Numbers:
        """With all images of a name in one group."""
        own, first = groups[self._images].tolist(), dict[object, int]()
        links = [(first.setdefault(n, g), g) for n, g in zip(names, own, strict=True) if n]
        return components(groups.max() + 1, np.array(links, np.int64).reshape(-1, 2))[groups]

    def _scarce(self, groups: Numbers) -> set[int]:
        """The classes whose images could fill their splits, while their groups cannot."""
        members = set(
            zip(self._labels[self._divided].tolist(), self._images.tolist(), strict=False)
        )
        sizes: dict[int, Counter[int]] = {label: Counter() for label, _ in members}
        for label, image in members:
            sizes[label][groups[image]] += 1
        return {
            label
            for label, own in sizes.items()
            if len(own) < min(self._needed, own.total())
            or max(own.values()) > max(1, (1 - MIN_SHARE_BESIDE_LARGEST) * own.total())
        }

    def _cut_into_runs(self) -> None:
        """Copies stay together, unless they are chains, like frames, and the cause of the lack."""
        images, chained = self._images, self._scarce(self._copies)
        cut = np.flatnonzero(np.isin(self._labels, self.cut)).tolist()
        frames = self._hashes[images[np.isin(self._labels, [*chained])]]
        self.pairs = self.pairs[~np.isin(self.pairs, frames).any(1)]
        units = self._linked_by_copies()
        names: list[object] = [("group", group) for group in self._groups[images].tolist()]
        members: dict[tuple[int, object], list[int]] = {}
        for row in sorted(cut, key=lambda row: _in_order(self._origins[row])):
            names[row] = None
            members.setdefault((self._labels[row], self._groups[images[row]]), []).append(row)
        for group, rows in members.items():
            firsts = {units[images[row]]: row for row in reversed(rows)}
            own = [row for row in rows if firsts[units[images[row]]] == row]
            for place, row in enumerate(own):
                names[row] = (group, place * RUNS // len(own))
        self._groups = self._joined(units, names)

    def of(self, images: Labelled) -> Numbers:
        """Each image's group, before any was cut."""
        return self._whole[self._hashes.searchsorted(images.hashes)]

    def copy_numbers(self, images: Labelled) -> NDArray[np.uint64]:
        return self._copies[self._hashes.searchsorted(images.hashes)].astype(np.uint64)

    def held_out(self, images: Labelled, count: int, *, spare: int) -> NDArray[np.bool_]:
        """Whole groups, of about as many images of each class as the first `count` have.

        Each class keeps a group for training, and `spare` more for a later split if it can.
        """
        keys = self._keys[self._groups[self._hashes.searchsorted(images.hashes)]]
        members: dict[int, Counter[int]] = {key: Counter() for key in np.unique(keys).tolist()}
        for key, label in zip(keys.tolist(), images.labels.tolist(), strict=True):
            members[key][label] += 1
        wanted, left = Counter(images.labels[:count].tolist()), Counter(chain(*members.values()))
        kept = {label: 1 + spare * (groups > 1 + spare) for label, groups in left.items()}
        lacking, taken = wanted.copy(), []

        def take(key: int) -> None:
            if all(left[label] > kept[label] for label in members[key]):
                taken.append(key)
                left.subtract(members[key].keys())
                lacking.subtract(members.pop(key))

        for key, own in list(members.items()):
            if sum(abs(lacking[c] - n) - abs(lacking[c]) for c, n in own.items()) < 0:
                take(key)
        for key in sorted(members, key=lambda key: members[key].total()):
            if any(lacking[label] == wanted[label] > 0 for label in members[key]):  # it has none
                take(key)
        return np.isin(keys, np.array(taken, np.uint64))


def _in_order(name: str) -> list[object]:
    """frame9 comes before frame10."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", name))]
