"""One table's gradients for a step, kept in scratch as sorted runs and read back by id."""

from collections.abc import Iterator

import numpy as np

from embtool.gradients.steps import Sparse
from embtool.rows.readers import FileRows
from embtool.rows.sorting.sorted_ids import FENCE_ROWS, SortedIds, union
from embtool.storage.scratch import Scratch
from embtool.tables.dtypes import raw_bytes
from embtool.tables.ids import sorted_with_order
from embtool.tables.table import RowType


class Spill:
    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._runs: list[tuple[SortedIds, FileRows]] = []

    def add(self, item: Sparse) -> None:
        # Stable, so that a repeated id's gradients are summed in the order in which they came.
        ids, order = sorted_with_order(item.ids)
        if len(ids):
            sorted_ids = SortedIds(self._stored(ids), ids[::FENCE_ROWS].copy())
            self._runs.append((sorted_ids, self._stored(item.gradients.take(order, axis=0))))

    def _stored(self, values: np.ndarray) -> FileRows:
        offset = self._scratch.append(raw_bytes(values))
        return FileRows(self._scratch, offset, len(values), RowType(values.dtype, values.shape[1:]))

    def distinct_ids(self, most: int) -> Iterator[np.ndarray]:
        """Ascending, in full batches of `most` but for the last."""
        waiting = np.empty(0, np.int64)
        for ids in union([ids for ids, _ in self._runs], most):
            waiting = np.concatenate([waiting, ids])
            if len(waiting) >= most:
                yield waiting[:most]
                waiting = waiting[most:]
        if len(waiting):
            yield waiting

    def gradients_for(self, ids: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The gradients for any of these sorted ids, each with its index among them."""
        for run, gradients in self._runs:
            start, stop = run.position(int(ids[0])), run.position(int(ids[-1]) + 1)
            found = run.reader.slice(start, stop)
            places = np.searchsorted(ids, found)
            wanted = np.flatnonzero(ids[places] == found)
            if len(wanted) < len(found):
                yield places[wanted], gradients.take(start + wanted)
            elif len(wanted):
                yield places, gradients.slice(start, stop)
