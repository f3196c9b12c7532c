"""The same bytes as rows of another type."""

import numpy as np

from embtool.rows.readers import RowReader
from embtool.tables.dtypes import raw_bytes
from embtool.tables.table import BYTE, RowType
from embtool.units import ceil_div


class RetypedRows(RowReader):
    """Another reader's bytes, cut into rows anew: an array as bytes, or bytes as an array."""

    def __init__(self, inner: RowReader, row_type: RowType) -> None:
        super().__init__(inner.rows * inner.row_type.nbytes // row_type.nbytes, row_type)
        self.costs = inner.costs
        self._inner = inner

    def read(self, start: int, out: np.ndarray) -> None:
        size = self._inner.row_type.nbytes
        if self._inner.row_type == BYTE:  # Straight into `out`, with no copy.
            self._inner.read(start * self.row_type.nbytes, np.frombuffer(raw_bytes(out), np.uint8))
            return
        first, skipped = divmod(start * self.row_type.nbytes, size)
        rows = self._inner.slice(first, first + ceil_div(skipped + out.nbytes, size))
        raw_bytes(out)[:] = raw_bytes(rows)[skipped : skipped + out.nbytes]
