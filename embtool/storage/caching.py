"""Keeping what was read last of objects that never change, where each request is costly."""

import functools
import threading
from collections.abc import Iterable

from embtool.storage.blobs import Blob, MemoryBlob
from embtool.storage.threads import concurrently
from embtool.units import KIB, MIB, round_up

SMALL_FILE_BYTES = MIB
_PAGE_BYTES = 128 * KIB


class _Page:
    """Threads that want the same page share one request."""

    def __init__(self, blob: Blob, offset: int, size: int) -> None:
        self._read = functools.partial(blob.read, offset, size)
        self._data: bytearray | None = None
        self._lock = threading.Lock()

    def fill(self, data: bytearray) -> None:
        self._data = data

    def data(self) -> memoryview:
        with self._lock:
            if self._data is None:
                self._data = self._read()
            return memoryview(self._data)


# Each holds at most 32 MiB for the whole process.
_page = functools.lru_cache(maxsize=256)(_Page)
_small_file = functools.lru_cache(maxsize=32)(_Page)


def cached(blob: Blob) -> Blob:
    """The same bytes, read in whole pages. A small blob is read whole, at once."""
    if blob.size <= SMALL_FILE_BYTES:
        return MemoryBlob(_small_file(blob, 0, blob.size).data(), blob.name)
    return _PagedBlob(blob)


def cache_start(blob: Blob, size: int) -> None:
    """Fetch the pages that hold the first `size` bytes, if one request can bring them all."""
    size = min(round_up(size, _PAGE_BYTES), blob.size)
    if blob.size > SMALL_FILE_BYTES and size <= blob.costs.request_bytes:
        data = blob.read(0, size)
        for offset in range(0, size, _PAGE_BYTES):
            page = data[offset : offset + _PAGE_BYTES]
            _page(blob, offset, len(page)).fill(page)


class _PagedBlob(Blob):
    def __init__(self, blob: Blob) -> None:
        self.name, self.size, self.costs = blob.name, blob.size, blob.costs
        self._blob = blob

    def read_extents(self, offsets: Iterable[int], sizes: Iterable[int], out: memoryview) -> None:
        copies: dict[int, list[tuple[int, int, int]]] = {}  # By page: from where, to where, a size.
        done = 0
        for offset, size in zip(offsets, sizes, strict=True):
            if offset + size > self.size:
                raise self.cut_short()
            stop = done + size
            while done < stop:
                number, start = divmod(offset, _PAGE_BYTES)
                count = min(stop - done, _PAGE_BYTES - start)
                copies.setdefault(number, []).append((start, done, count))
                offset, done = offset + count, done + count

        def copy(number: int) -> None:
            offset = number * _PAGE_BYTES
            page = _page(self._blob, offset, min(_PAGE_BYTES, self.size - offset)).data()
            for start, to, count in copies[number]:
                out[to : to + count] = page[start : start + count]

        concurrently(self.costs, copy, copies)
