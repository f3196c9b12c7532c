"""Masked CRC32C, the checksum of every index block and every tensor."""

import functools
import threading

import google_crc32c
import numpy as np

from embtool.containers.tfrecord import mask
from embtool.storage.blobs import Bytes

_ONES = 0xFFFFFFFF
# Polynomials are held with x^0 in the top bit.
_POLYNOMIAL = 0x82F63B78
_X0, _X8 = 1 << 31, 1 << 23


def extend(crc: int, data: Bytes) -> int:
    # The library takes an array as it is, but neither a bytearray nor a memoryview.
    return google_crc32c.extend(crc, np.frombuffer(data, np.uint8))


def checksum(data: Bytes) -> int:
    return mask(extend(0, data))


class ScatteredChecksum:
    """The checksum of `size` bytes that are zero but for parts written in any order.

    A CRC is linear: each part adds a term, and so does each process that wrote some.
    """

    def __init__(self, size: int) -> None:
        self.terms = 0
        self._size = size
        self._lock = threading.Lock()

    def add(self, offset: int, data: Bytes) -> None:
        term = _times(extend(_ONES, data) ^ _ONES, _shift(self._size - offset - len(data)))
        with self._lock:
            self.terms ^= term

    def result(self, terms: int) -> int:
        """The checksum, given the exclusive or of every process's `terms`."""
        return mask(terms ^ _times(_ONES, _shift(self._size)) ^ _ONES)


def _times(left: int, right: int) -> int:
    product = 0
    while left:
        if left & _X0:
            product ^= right
        left = left << 1 & _ONES
        right = right >> 1 ^ _POLYNOMIAL if right & 1 else right >> 1
    return product


@functools.lru_cache(maxsize=1 << 14)
def _shift(size: int) -> int:
    """x^(8·size): what `size` more zero bytes multiply a CRC by."""
    if size < 2:
        return _X8 if size else _X0
    part = size & -size if size & (size - 1) else size // 2
    return _times(_shift(part), _shift(size - part))
