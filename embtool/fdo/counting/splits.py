"""Minibatching: each framework's rule for putting columns in 64 buckets, and for cutting those.

Cut c, from 1 to 63, lies before bucket c. Counts are `[partition, bucket]`.
"""

from abc import ABC, abstractmethod

import numpy as np

from embtool.fdo.counting.highway import highway_hash
from embtool.units import ceil_div

BUCKETS = 64
_WIDTHS = (1, 2, 4, 8, 16, 32)  # Of the halves of a node, in the binary tree over the buckets.
_REMEMBERED_COLUMNS = 1 << 25


class Flavor(ABC):
    @abstractmethod
    def buckets(self, columns: np.ndarray, rows: int) -> np.ndarray:
        """The bucket of each column of a stack with this many rows."""

    @abstractmethod
    def cuts(self, counts: np.ndarray, limits: np.ndarray, devices: np.ndarray) -> np.ndarray:
        """Which of the positions 0 to 63 are cuts.

        `counts` holds the ids and then the uniques of partitions in (sender, shard) order, and
        `limits` is `[2, 1, 1]`. `devices` says whose each partition is.
        """


class Jax(Flavor):
    def __init__(self) -> None:
        # Logs repeat their ids, and a look-up costs a hundredth of a hash. 0 is not yet known.
        self._known = np.zeros(_REMEMBERED_COLUMNS + 1, np.uint8)

    def buckets(self, columns: np.ndarray, rows: int) -> np.ndarray:
        found = self._known.take(columns, mode="clip")
        new = np.flatnonzero(found == 0)
        found[new] = highway_hash(columns[new]) % BUCKETS + 1
        kept = new[columns[new] < _REMEMBERED_COLUMNS]
        self._known[columns[kept]] = found[kept]
        return found - 1

    def cuts(self, counts: np.ndarray, limits: np.ndarray, devices: np.ndarray) -> np.ndarray:
        cuts = np.zeros(BUCKETS, bool)
        for width in _WIDTHS:
            left, right = counts[..., 0::2], counts[..., 1::2]
            over = left + right > limits
            cuts[width :: 2 * width] = over.any(axis=(0, 1))
            counts = np.where(over, np.maximum(left, right), left + right)
        return cuts


class TensorFlow(Flavor):
    def buckets(self, columns: np.ndarray, rows: int) -> np.ndarray:
        return np.minimum(columns // ceil_div(rows, BUCKETS), BUCKETS - 1)

    def cuts(self, counts: np.ndarray, limits: np.ndarray, devices: np.ndarray) -> np.ndarray:
        ends = self._candidates(counts, limits, devices)
        before = np.pad(counts.cumsum(axis=2), ((0, 0), (0, 0), (1, 0)))
        cuts = np.zeros(BUCKETS, bool)
        partitions = np.arange(counts.shape[1])
        run, segment = np.zeros_like(partitions), np.zeros_like(partitions)
        for end in np.flatnonzero(ends.any(axis=0)):
            held = before[:, :, end] - before[:, partitions, run]
            over = ends[:, end] & (held > limits[:, 0]).any(axis=0)
            cuts[segment[over]] = True
            run[over] = segment[over]
            segment[ends[:, end]] = end
        cuts[0] = False
        return cuts

    @staticmethod
    def _candidates(counts: np.ndarray, limits: np.ndarray, devices: np.ndarray) -> np.ndarray:
        """Where each partition's segments end: at its own midpoints and its chip's earlier ones."""
        ends = np.ones((counts.shape[1], BUCKETS + 1), bool)
        ends[:, 0] = False
        for width in _WIDTHS:
            counts = counts[..., 0::2] + counts[..., 1::2]
            ends[:, width : BUCKETS : 2 * width] = (counts > limits).any(axis=0)
        last_marked_by = np.maximum.accumulate(np.where(ends, devices[:, None], -1), axis=0)
        return last_marked_by == devices[:, None]


FLAVORS: dict[str, type[Flavor]] = {"jax": Jax, "tf": TensorFlow}


def to_mask(cuts: np.ndarray) -> int:
    """TensorFlow's `splits`, whose bits number the tree's nodes from the root, level by level."""
    mask = 0
    for cut in np.flatnonzero(cuts).tolist():
        width = cut & -cut
        mask |= 1 << (BUCKETS // (2 * width) - 1 + cut // (2 * width))
    return mask
