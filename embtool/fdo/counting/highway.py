"""HighwayHash64 of 4-byte messages, by which jax-tpu-embedding puts columns into buckets."""

import numpy as np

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
