"""Keeping what was read last of objects that never change, where each request is costly."""

import functools
import threading
from collections.abc import Iterable

from embtool.storage.interface import Blob
from embtool.storage.threads import concurrently
from embtool.units import KIB, MIB

SMALL_FILE_BYTES = MIB
_PAGE_BYTES = 128 * KIB


class _Page:
    """Threads that want the same page share one request."""

    def __init__(self, blob: Blob, offset: int, size: int) -> None:
        self._read = functools.cache(lambda: memoryview(blob.read(offset, size)))
        self._lock = threading.Lock()

    def data(self) -> memoryview:
        with self._lock:
            return self._read()


# Each holds at most 32 MiB for the whole process.
_page = functools.lru_cache(maxsize=256)(_Page)
_small_file = functools.lru_cache(maxsize=32)(_Page)


class CachedBlob(Blob):
    """Reads another blob in whole pages. A small one is a single page."""

    def __init__(self, blob: Blob) -> None:
        self.name, self.size, self.costs = blob.name, blob.size, blob.costs
        self._blob = blob
        self._is_small = blob.size <= SMALL_FILE_BYTES

    def _page(self, number: int) -> memoryview:
        if self._is_small:
            return _small_file(self._blob, 0, self.size).data()
        offset = number * _PAGE_BYTES
        return _page(self._blob, offset, min(_PAGE_BYTES, self.size - offset)).data()

    def read_extents(self, offsets: Iterable[int], sizes: Iterable[int], out: memoryview) -> None:
        page_bytes = SMALL_FILE_BYTES if self._is_small else _PAGE_BYTES
        copies: dict[int, list[tuple[int, int, int]]] = {}  # By page: from where, to where, a size.
        done = 0
        for offset, size in zip(offsets, sizes, strict=True):
            if offset + size > self.size:
                raise self.cut_short()
            stop = done + size
            while done < stop:
                number, start = divmod(offset, page_bytes)
                count = min(stop - done, page_bytes - start)
                copies.setdefault(number, []).append((start, done, count))
                offset, done = offset + count, done + count

        def copy(number: int) -> None:
            page = self._page(number)
            for start, to, count in copies[number]:
                out[to : to + count] = page[start : start + count]

        concurrently(self.costs, copy, copies)
