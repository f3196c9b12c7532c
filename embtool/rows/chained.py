"""Several arrays as one."""

from collections.abc import Sequence

import numpy as np

from embtool.rows.readers import RowReader, slowest


class ChainedRows(RowReader):
    """The rows of several readers, end to end."""

    def __init__(self, parts: Sequence[RowReader]) -> None:
        self._parts = parts
        self._edges = np.cumsum([0, *(part.rows for part in parts)])
        super().__init__(int(self._edges[-1]), parts[0].row_type)
        self.costs = slowest(parts)

    def read(self, start: int, out: np.ndarray) -> None:
        cuts = np.clip(self._edges - start, 0, len(out))
        for number in np.flatnonzero(np.diff(cuts)):
            low, high = cuts[number : number + 2]
            self._parts[number].read(int(start + low - self._edges[number]), out[low:high])

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        cuts = np.searchsorted(ids, self._edges)
        for number in np.flatnonzero(np.diff(cuts)):
            low, high = cuts[number : number + 2]
            self._parts[number].gather(ids[low:high] - self._edges[number], out[low:high])
