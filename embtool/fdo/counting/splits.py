"""Minibatching: each framework's rule for putting columns in 64 buckets, and for cutting those.

Cut c, from 1 to 63, lies before bucket c. Counts are `[partition, bucket]`.
"""

from abc import ABC, abstractmethod

import numpy as np

from embtool.units import ceil_div

_KEY = np.array(
    [0x4451E30F87DB9609, 0xCA7358A1FD2737F8, 0x4B2C991FCEE4FDEA, 0x0B2658E18326F6BA], "<u8"
)
_MUL0 = np.array(
    [0xDBE6D5D5FE4CCE2F, 0xA4093822299F31D0, 0x13198A2E03707344, 0x243F6A8885A308D3], "<u8"
)
_MUL1 = np.array(
    [0x3BD39E10CB0EF593, 0xC0ACF169B5F18A8C, 0xBE5466CF34E90C6C, 0x452821E638D01377], "<u8"
)
_HALF_ZIPPER = np.array([3, 12, 2, 5, 14, 1, 15, 0, 11, 4, 10, 13, 9, 6, 8, 7])
_ZIPPER = np.concatenate([_HALF_ZIPPER, _HALF_ZIPPER + 16])
_LOW = 0xFFFFFFFF
_LENGTH = 4
_FINAL_ROUNDS = 4
_BLOCK = 2048  # Messages whose state stays in the cache.
BUCKETS = 64
_WIDTHS = (1, 2, 4, 8, 16, 32)  # Of the halves of a node, in the binary tree over the buckets.
_REMEMBERED_COLUMNS = 1 << 25


def highway_hash(values: np.ndarray) -> np.ndarray:
    """The hash of each value's low four bytes, little-endian, under the library's key."""
    hashes = np.empty(len(values), np.uint64)
    for start in range(0, len(values), _BLOCK):
        hashes[start : start + _BLOCK] = _hash_block(values[start : start + _BLOCK])
    return hashes


def _hash_block(values: np.ndarray) -> np.ndarray:
    # A message shorter than a packet adds its length to one vector, and rotates the other by it.
    halves = (_MUL1 ^ _swapped(_KEY)).view("<u4")
    rotated = (halves << _LENGTH | halves >> (32 - _LENGTH)).view("<u8")
    lengthened = (_MUL0 ^ _KEY) + (_LENGTH << 32 | _LENGTH)
    v0, v1, mul0, mul1 = (
        np.tile(lanes, (len(values), 1)) for lanes in (lengthened, rotated, _MUL0, _MUL1)
    )
    packet = np.zeros_like(v0)
    packet[:, 0] = values & _LOW
    for _ in range(1 + _FINAL_ROUNDS):
        v1 += mul0 + packet
        mul0 ^= (v1 & _LOW) * (v0 >> 32)
        v0 += mul1
        mul1 ^= (v0 & _LOW) * (v1 >> 32)
        v0 += _zipped(v1)
        v1 += _zipped(v0)
        packet = _swapped(np.roll(v0, 2, axis=1))
    return (v0 + v1 + mul0 + mul1)[:, 0]


def _swapped(lanes: np.ndarray) -> np.ndarray:
    return lanes >> 32 | lanes << 32


def _zipped(lanes: np.ndarray) -> np.ndarray:
    return lanes.view(np.uint8).take(_ZIPPER, axis=1).view("<u8")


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
