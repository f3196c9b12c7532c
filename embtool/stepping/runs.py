"""Gradient rows sorted by id, in memory or in scratch, so that a range of ids can read its own."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from embtool.gradients.bags import runs_of_bags
from embtool.gradients.steps import Sparse
from embtool.kernels.indices import distinct_with_places
from embtool.rows.readers import ConstantRows, FileRows, MemoryRows, OffsetRows, RowReader
from embtool.rows.sorting.sorted_ids import FENCE_ROWS, SortedIds, union
from embtool.storage.scratch import Scratch
from embtool.tables.dtypes import raw_bytes
from embtool.tables.ids import distinct, sorted_with_order, starts_of_runs
from embtool.tables.table import ID, RowType

_MERGED_BATCHES = 8  # An id is much smaller than its row, so more are merged at a time.
_MOST_SPAN_PER_ID = 16

_Placed = Iterable[tuple[np.ndarray, RowReader]]  # Gradient rows, each with its key's index.
_Keyed = tuple[np.ndarray, _Placed]  # Sorted and distinct keys, and their gradients.


class IdIndex:
    """Finds the places of ids among `ids`, which are sorted and distinct."""

    def __init__(self, ids: np.ndarray) -> None:
        self.ids = ids
        self.first, self.stop = int(ids[0]), int(ids[-1]) + 1
        self._places: np.ndarray | None = None
        # Where the ids are close together, a table of their places beats searching.
        if len(ids) < (span := self.stop - self.first) <= _MOST_SPAN_PER_ID * len(ids):
            self._places = np.full(span, -1, np.int32)
            self._places[ids - self.first] = np.arange(len(ids))

    def places_of(self, ids: np.ndarray) -> np.ndarray:
        """For ids from `first` up to `stop`. The place of one that is absent is -1."""
        if self.stop - self.first == len(self.ids):
            return ids - self.first
        if self._places is not None:
            return self._places.take(ids - self.first)
        places = np.searchsorted(self.ids, ids)
        return np.where(self.ids[places] == ids, places, -1)


class SortedRun:
    """Pieces of gradients, each with the number of its step. There is at least one piece.

    The sort is stable, so a repeated id's gradients are summed in the order in which they came.
    """

    def __init__(self, pieces: Sequence[tuple[int, Sparse]]) -> None:
        ids, order = sorted_with_order(_joined([item.ids for _, item in pieces]))
        self._fences = ids[::FENCE_ROWS].copy()
        self.ids = SortedIds(MemoryRows(ids), self._fences)
        gradients = _joined([item.gradients for _, item in pieces])
        self._gradients: RowReader = _ReorderedRows(gradients, order)
        self._steps: RowReader = ConstantRows(len(ids), ID, pieces[0][0])
        if pieces[0][0] != pieces[-1][0]:
            steps = np.repeat([step for step, _ in pieces], [len(item.ids) for _, item in pieces])
            self._steps = MemoryRows(steps[order])

    def move_to(self, scratch: Scratch) -> None:
        self.ids = SortedIds(_stored(self.ids.reader, scratch), self._fences)
        self._gradients = _stored(self._gradients, scratch)
        if not isinstance(self._steps, ConstantRows):
            self._steps = _stored(self._steps, scratch)

    def find(self, wanted_ids: IdIndex) -> tuple[np.ndarray, np.ndarray, RowReader]:
        """For each gradient of these ids: its step, its id's place among them, and its row."""
        start, stop = self.ids.position(wanted_ids.first), self.ids.position(wanted_ids.stop)
        found, steps = self.ids.reader.slice(start, stop), self._steps.slice(start, stop)
        gradients = OffsetRows(self._gradients, start, stop - start)
        places = wanted_ids.places_of(found)
        if places.min(initial=0) >= 0:
            return steps, places, gradients
        wanted = np.flatnonzero(places >= 0)
        return steps[wanted], places[wanted], MemoryRows(gradients.take(wanted))


class _ReorderedRows(RowReader):
    """Row i is `values[order[i]]`. Rows are copied only when they are read."""

    def __init__(self, values: np.ndarray, order: np.ndarray) -> None:
        super().__init__(len(order), RowType(values.dtype, values.shape[1:]))
        self._values = values
        self._order = order

    def read(self, start: int, out: np.ndarray) -> None:
        np.take(self._values, self._order[start : start + len(out)], axis=0, out=out, mode="clip")


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.ascontiguousarray(parts[0]) if len(parts) == 1 else np.concatenate(parts)


def _stored(rows: RowReader, scratch: Scratch) -> FileRows:
    start = offset = scratch.allocate(rows.rows * rows.row_type.nbytes)
    for chunk in rows.chunks():
        scratch.write(offset, raw_bytes(chunk))
        offset += chunk.nbytes
    return FileRows(scratch, start, rows.rows, rows.row_type)


def distinct_ids(runs: Iterable[SortedRun], most: int) -> Iterator[np.ndarray]:
    """The ids of the runs, ascending, in full batches of `most` but for the last."""
    waiting = ID.empty(0)
    for ids in union([run.ids for run in runs], most * _MERGED_BATCHES):
        waiting = np.concatenate([waiting, ids])
        while len(waiting) >= most:
            yield waiting[:most]
            waiting = waiting[most:]
    if len(waiting):
        yield waiting


def steps_of_rows(
    runs: Sequence[SortedRun], index: IdIndex, part_rows: int
) -> Iterator[tuple[np.ndarray, np.ndarray, _Placed]]:
    """Which of the ids take which of the steps that these runs hold, in the order of the steps.

    Each part has steps, the place of the id that takes each, and the gradients for those.
    """
    shift = len(index.ids).bit_length()  # A step and a place are one key, with the step on top.

    def keyed(run: SortedRun) -> tuple[np.ndarray, RowReader]:
        steps, places, gradients = run.find(index)
        return steps << shift | places, gradients

    parts = _of_one_run(*keyed(runs[0]), part_rows) if len(runs) == 1 else _of_runs(runs, keyed)
    for keys, gradients in parts:
        yield keys >> shift, keys & (1 << shift) - 1, gradients


def _of_one_run(keys: np.ndarray, gradients: RowReader, part_rows: int) -> Iterator[_Keyed]:
    if (keys[1:] < keys[:-1]).any():
        distinct_keys, places = distinct_with_places(keys)
        yield distinct_keys, [(places, gradients)]
        return
    # One step is in order already. In parts, the device steps one while the host reads the next.
    edges = np.append(np.flatnonzero(starts_of_runs(keys)), len(keys))
    for start, stop in runs_of_bags(edges, part_rows):
        some = edges[start : stop + 1]
        places = np.repeat(np.arange(stop - start), np.diff(some))
        yield keys[some[:-1]], [(places, OffsetRows(gradients, int(some[0]), len(places)))]


def _of_runs(
    runs: Sequence[SortedRun], keyed: Callable[[SortedRun], tuple[np.ndarray, RowReader]]
) -> Iterator[_Keyed]:
    """One step can have any number of runs, so they are read twice rather than held."""
    all_keys = ID.empty(0)
    for keys, _ in map(keyed, runs):
        all_keys = distinct(np.concatenate([all_keys, keys]))
    yield all_keys, ((np.searchsorted(all_keys, keys), rows) for keys, rows in map(keyed, runs))
