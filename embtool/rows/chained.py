"""Several arrays as one."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from embtool.rows.readers import OffsetRows, RowReader, slowest


class ChainedRows(RowReader):
    """The rows of several readers, end to end."""

    def __init__(self, parts: Sequence[RowReader]) -> None:
        self._parts = parts
        self._edges = list(itertools.accumulate((part.rows for part in parts), initial=0))
        super().__init__(self._edges[-1], parts[0].row_type)
        self.costs = slowest(parts)

    def _spanned(self, first: int, last: int) -> Iterator[tuple[RowReader, int, int]]:
        """The parts with rows from `first` to `last`, each with where it starts and stops."""
        low, high = (bisect.bisect_right(self._edges, row) for row in (first, last))
        for number in range(low - 1, high):
            if self._parts[number].rows:
                yield self._parts[number], self._edges[number], self._edges[number + 1]

    def read(self, start: int, out: np.ndarray) -> None:
        for part, first, stop in self._spanned(start, start + len(out) - 1) if len(out) else ():
            part.read(max(0, start - first), out[max(0, first - start) : stop - start])

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        for part, first, stop in self._spanned(int(ids[0]), int(ids[-1])) if len(ids) else ():
            low, high = np.searchsorted(ids, [first, stop])
            if low < high:
                part.gather(ids[low:high] - first, out[low:high])


class ExtendedRows(ChainedRows):
    """As many rows as `fresh` has: those of `old` as far as they go, and then those of `fresh`."""

    def __init__(self, old: RowReader, fresh: RowReader) -> None:
        kept = min(old.rows, fresh.rows)
        super().__init__([OffsetRows(old, 0, kept), OffsetRows(fresh, kept, fresh.rows - kept)])
        self.stored_like(old)
        self.unpacks = old.unpacks or fresh.unpacks
