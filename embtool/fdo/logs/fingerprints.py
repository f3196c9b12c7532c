"""FarmHash's Fingerprint64, by which TensorFlow hashes strings into buckets.

Its bindings need a C++ compiler on several platforms. Here NumPy hashes words of like length
together, in unsigned 64-bit arithmetic that wraps.
"""

from collections.abc import Callable, Sequence

import numpy as np

_K0 = np.uint64(0xC3A5C85C97CB3127)
_K1 = np.uint64(0xB492B66FBE98F273)
_K2 = np.uint64(0x9AE16A3B2F90404F)
_SEED = 81
_BLOCK = 64
# The longest word that each formula takes. Longer words go by their number of blocks.
_LONGEST = np.array([0, 3, 7, 16, 32, _BLOCK])

# Gives, for each word, the little-endian number at an offset. A negative one counts from the end.
_Fetch = Callable[[int], np.ndarray]


def fingerprints(words: Sequence[bytes]) -> np.ndarray:
    lengths = np.fromiter(map(len, words), np.int64, len(words))
    starts = np.cumsum(lengths) - lengths
    data = b"".join((*words, bytes(8)))
    numbers = np.ndarray(len(data) - 7, "<u8", data, strides=1)  # One starts at every byte.
    out = np.empty(len(words), np.uint64)
    short = _LONGEST[np.searchsorted(_LONGEST[:-1], lengths)]
    bounds = np.where(lengths > _BLOCK, lengths + -lengths % _BLOCK, short)
    for bound in np.unique(bounds).tolist():
        some = np.flatnonzero(bounds == bound)
        with np.errstate(over="ignore"):
            out[some] = _up_to(bound, numbers, starts[some], lengths[some])
    return out


def _up_to(bound: int, numbers: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    ends, length = starts + lengths, lengths.astype(np.uint64)

    def at(offset: int) -> np.ndarray:
        return numbers[(ends if offset < 0 else starts) + offset]

    factor = _K2 + 2 * length
    if bound == 0:
        return factor
    if bound < 4:
        first, middle, last = at(0) & 0xFF, numbers[starts + lengths // 2] & 0xFF, at(-1) & 0xFF
        return _mix((first + (middle << 8)) * _K2 ^ (length + (last << 2)) * _K0) * _K2
    if bound < 8:
        return _merge(length + ((at(0) & 0xFFFFFFFF) << 3), at(-4) & 0xFFFFFFFF, factor)
    if bound <= 16:
        a, b = at(0) + _K2, at(-8)
        return _merge(_rotate(b, 37) * factor + a, (_rotate(a, 25) + b) * factor, factor)
    if bound > _BLOCK:
        return _of_blocks(at, length, bound)
    a, b = at(0) * (_K1 if bound <= 32 else _K2), at(8)
    c, d = at(-8) * factor, at(-16) * _K2
    y = _rotate(a + b, 43) + _rotate(c, 30) + d
    z = _merge(y, a + _rotate(b + _K2, 18) + c, factor)
    if bound <= 32:
        return z
    e, f = at(16) * factor, at(24)
    g, h = (y + at(-32)) * factor, (z + at(-24)) * factor
    return _merge(_rotate(e + f, 43) + _rotate(g, 30) + h, e + _rotate(f + a, 18) + g, factor)


def _of_blocks(at: _Fetch, length: np.ndarray, bound: int) -> np.ndarray:
    """The last block is the word's last 64 bytes, so it may overlap the one before."""
    x = at(0) + np.uint64(_SEED) * _K2
    y = np.full_like(x, np.uint64(_SEED) * _K1 + np.uint64(113))
    z = _mix(y * _K2 + 113) * _K2
    v0 = v1 = w0 = w1 = np.zeros_like(x)
    factor: np.ndarray | np.uint64 = _K1
    weight = 1
    for start in (*range(0, bound - _BLOCK, _BLOCK), -_BLOCK):
        if start < 0:
            factor, weight = _K1 + ((z & 0xFF) << 1), 9
            w0 = w0 + (length - 1) % _BLOCK
            v0 = v0 + w0
            w0 = w0 + v0
        x = _rotate(x + y + v0 + at(start + 8), 37) * factor ^ w1 * weight
        y = _rotate(y + v1 + at(start + 48), 42) * factor + v0 * weight + at(start + 40)
        z = _rotate(z + w0, 33) * factor
        v0, v1 = _half_block(at, start, v1 * factor, x + w0)
        w0, w1 = _half_block(at, start + 32, z + w1, y + at(start + 16))
        x, z = z, x
    return _merge(_merge(v0, w0, factor) + _mix(y) * _K0 + z, _merge(v1, w1, factor) + x, factor)


def _half_block(
    at: _Fetch, start: int, a: np.ndarray, b: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    a, last = a + at(start), at(start + 24)
    total = a + at(start + 8) + at(start + 16)
    return total + last, _rotate(b + a + last, 21) + _rotate(total, 44) + a


def _merge(low: np.ndarray, high: np.ndarray, factor: np.ndarray | np.uint64) -> np.ndarray:
    return _mix((high ^ _mix((low ^ high) * factor)) * factor) * factor


def _mix(values: np.ndarray) -> np.ndarray:
    return values ^ values >> 47


def _rotate(values: np.ndarray, bits: int) -> np.ndarray:
    return values >> bits | values << 64 - bits
