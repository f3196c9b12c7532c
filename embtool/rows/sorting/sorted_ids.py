"""Sorted id lists too long for memory: searching one, and merging several."""

from collections.abc import Iterator, Sequence

import numpy as np

from embtool.rows.readers import RowReader
from embtool.tables.ids import distinct

FENCE_ROWS = 512


class SortedIds:
    """Ascending ids in storage. Memory holds only `fences`, the first id of each page of 512."""

    def __init__(self, reader: RowReader, fences: np.ndarray) -> None:
        self.reader = reader
        self._fences = fences

    def __len__(self) -> int:
        return self.reader.rows

    def position(self, value: int) -> int:
        """How many ids are below `value`."""
        page = int(np.searchsorted(self._fences, value)) - 1
        if page < 0:
            return 0
        start = page * FENCE_ROWS
        ids = self.reader.slice(start, min(start + FENCE_ROWS, len(self)))
        return start + int(np.searchsorted(ids, value))

    def find(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Search for sorted `ids`. Returns the hits' indices in `ids`, and their positions here."""
        pages = np.searchsorted(self._fences, ids, side="right") - 1
        found, positions = [ids[:0]], [ids[:0]]
        wanted = distinct(pages[pages >= 0])
        step = max(1, self.reader.chunk_rows // FENCE_ROWS)
        for start in range(0, len(wanted), step):
            some = wanted[start : start + step]
            rows = (some[:, None] * FENCE_ROWS + np.arange(FENCE_ROWS)).reshape(-1)
            rows = rows[: np.searchsorted(rows, len(self))]
            held = self.reader.fetch(rows)
            low, high = np.searchsorted(pages, [some[0], some[-1] + 1])
            places = np.minimum(np.searchsorted(held, ids[low:high]), len(held) - 1)
            hits = np.flatnonzero(held[places] == ids[low:high])
            found.append(hits + low)
            positions.append(rows[places[hits]])
        return np.concatenate(found), np.concatenate(positions)


def union(lists: Sequence[SortedIds], most: int) -> Iterator[np.ndarray]:
    """All distinct ids of the lists, ascending, at most `most` at a time."""
    step = max(FENCE_ROWS, most // max(1, len(lists)))
    cursors = [0] * len(lists)
    last = -1
    while any(cursor < len(ids) for cursor, ids in zip(cursors, lists, strict=True)):
        heads = [
            ids.reader.slice(cursor, min(cursor + step, len(ids)))
            for cursor, ids in zip(cursors, lists, strict=True)
        ]
        # Beyond the smallest last id of a head, some list may hold ids that were not read yet.
        reach = min(int(head[-1]) for head in heads if len(head))
        heads = [head[: np.searchsorted(head, reach, side="right")] for head in heads]
        cursors = [cursor + len(head) for cursor, head in zip(cursors, heads, strict=True)]
        merged = distinct(np.concatenate(heads))
        merged, last = merged[merged > last], reach
        for start in range(0, len(merged), most):
            yield merged[start : start + most]
