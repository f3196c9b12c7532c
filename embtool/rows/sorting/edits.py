"""A change to a table's list of rows, in about as much space as what changed."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from embtool.rows.readers import RowReader
from embtool.rows.sorting.reorder import NO_ROW, Moves, Spool
from embtool.tables.table import ID

_CHUNK = 1 << 16
_ADDED = -2


@dataclass(frozen=True)
class RowEdit:
    """The rows that are in none of its lists keep their order, and fill the ids that are left.

    dropped_ids, moved_from: ids before the change.
    added_ids, moved_ids: ids after it.
    """

    dropped_ids: RowReader
    added_ids: RowReader
    moved_ids: RowReader
    moved_from: RowReader

    @classmethod
    def of(cls, origins: RowReader, old_rows: int) -> "RowEdit":
        """From the old id of each new row, or `NO_ROW`."""
        added, moved, moved_from = Spool(ID), Spool(ID), Spool(ID)
        taken, highest = Moves(old_rows), NO_ROW
        for ids, old in _with_ids(origins):
            # The next chunk shows which rows have come forward past many others.
            start = int(ids[0])
            ahead = origins.slice(start, min(start + 2 * _CHUNK, origins.rows))
            candidates = np.flatnonzero(ahead > highest)
            staying = candidates[_longest_rise(ahead[candidates])]
            staying = staying[staying < len(old)]
            is_kept, is_moved = old != NO_ROW, old != NO_ROW
            is_moved[staying], highest = False, int(old[staying].max(initial=highest))
            added.append(ids[~is_kept])
            moved.append(ids[is_moved])
            moved_from.append(old[is_moved])
            taken.add(old[is_kept], ids[is_kept])
        return cls(_unfilled(taken), added.reader(), moved.reader(), moved_from.reader())

    def origins(self, old_rows: int, new_rows: int) -> RowReader:
        """The reverse of `of`. Raises `ValueError` if the lists do not fit these row counts."""
        leaving, arriving = Moves(old_rows), Moves(new_rows)
        for reader in (self.dropped_ids, self.moved_from):
            for old in _in_range(reader, old_rows):
                leaving.add(old, old)
        for ids in _in_range(self.added_ids, new_rows):
            arriving.add(ids, np.full(len(ids), _ADDED))
        pairs = _in_range(self.moved_ids, new_rows), self.moved_from.chunks(_CHUNK)
        for ids, old in zip(*pairs, strict=True):
            arriving.add(ids, old)
        staying, placed = _unfilled(leaving), arriving.origins()
        counts = {
            old_rows - self.dropped_ids.rows - self.moved_from.rows,
            new_rows - self.added_ids.rows - self.moved_ids.rows,
            sum(int((chunk == NO_ROW).sum()) for chunk in placed.chunks(_CHUNK)),
        }
        if counts != {staying.rows}:
            raise ValueError
        origins, done = Spool(ID), 0
        for chunk in placed.chunks(_CHUNK):
            free = np.flatnonzero(chunk == NO_ROW)
            chunk[free], done = staying.slice(done, done + len(free)), done + len(free)
            origins.append(np.where(chunk == _ADDED, NO_ROW, chunk))
        return origins.reader()

    def only_appends(self, old_rows: int) -> bool:
        if self.dropped_ids.rows or self.moved_ids.rows:
            return False
        return all(ids.min() >= old_rows for ids in self.added_ids.chunks())


def _longest_rise(values: np.ndarray) -> np.ndarray:
    """The places of a longest increasing subsequence of distinct values."""
    if (np.diff(values) > 0).all():
        return np.arange(len(values))
    lowest_ends: list[int] = []  # Of the rises of each length so far.
    lengths = []
    for value in values.tolist():
        lengths.append(length := bisect.bisect(lowest_ends, value))
        lowest_ends[length : length + 1] = [value]
    places: list[int] = []
    for place in reversed(range(len(values))):
        if lengths[place] == len(lowest_ends) - len(places) - 1:
            places.append(place)
    return np.array(places[::-1])


def _with_ids(reader: RowReader) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for number, chunk in enumerate(reader.chunks(_CHUNK)):
        yield number * _CHUNK + np.arange(len(chunk)), chunk


def _unfilled(moves: Moves) -> RowReader:
    found = Spool(ID)
    for ids, origins in _with_ids(moves.origins()):
        found.append(ids[origins == NO_ROW])
    return found.reader()


def _in_range(reader: RowReader, rows: int) -> Iterator[np.ndarray]:
    for ids in reader.chunks(_CHUNK):
        if ids.min() < 0 or ids.max() >= rows:
            raise ValueError
        yield ids


def places_among(ids: RowReader, rows: int) -> RowReader:
    """For each of `rows` rows, where its id is among the distinct `ids`, or `NO_ROW`."""
    moves = Moves(rows)
    for places, some in _with_ids(ids):
        moves.add(some, places)
    return moves.origins()
