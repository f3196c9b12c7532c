"""One table's gradients for a step too large for memory, kept in scratch as sorted runs."""

from collections.abc import Iterator

import numpy as np

from embtool.core.dtypes import raw_bytes
from embtool.core.tables import RowType
from embtool.engine.rows import FileRows
from embtool.engine.sorted_ids import FENCE_ROWS, SortedIds, union
from embtool.gradients.steps import Sparse
from embtool.storage.files import Scratch


class Spill:
    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._runs: list[tuple[SortedIds, FileRows]] = []

    def add(self, piece: Sparse) -> None:
        # Stable, so that a repeated id's gradients are summed in the order in which they came.
        order = np.argsort(piece.ids, kind="stable")
        ids = piece.ids[order]
        sorted_ids = SortedIds(self._stored(ids), ids[::FENCE_ROWS].copy())
        self._runs.append((sorted_ids, self._stored(piece.gradients[order])))

    def _stored(self, values: np.ndarray) -> FileRows:
        offset = self._scratch.append(raw_bytes(values))
        return FileRows(self._scratch, offset, len(values), RowType(values.dtype, values.shape[1:]))

    def distinct_ids(self, most: int) -> Iterator[np.ndarray]:
        return union([ids for ids, _ in self._runs], most)

    def pieces_for(self, ids: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For one batch of `distinct_ids`: indices into it, with their gradients."""
        for run, gradients in self._runs:
            start, stop = run.position(int(ids[0])), run.position(int(ids[-1]) + 1)
            if start < stop:
                yield (
                    np.searchsorted(ids, run.reader.slice(start, stop)),
                    gradients.slice(start, stop),
                )
