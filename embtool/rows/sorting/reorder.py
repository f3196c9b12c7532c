"""Putting rows in another order, when even the list of their ids is too long for memory."""

import numpy as np

from embtool.rows.readers import FileRows, RowReader
from embtool.storage.scratch import Scratch
from embtool.tables.dtypes import raw_bytes
from embtool.tables.table import ID, RowType
from embtool.units import ceil_div

BUCKETS = 256
NO_ROW = -1
_PAIR = np.dtype([("to", np.int64), ("from", np.int64)])


class Spool:
    """An array in scratch that grows at its end."""

    def __init__(self, row_type: RowType) -> None:
        self.row_type = row_type
        self.rows = 0
        self._file = Scratch()

    def append(self, values: np.ndarray) -> None:
        self._file.append(raw_bytes(np.ascontiguousarray(values, self.row_type.dtype)))
        self.rows += len(values)

    def reader(self) -> RowReader:
        return FileRows(self._file, 0, self.rows, self.row_type)


class Buckets:
    """Records in scratch, partitioned into `BUCKETS` buckets that are read back one at a time."""

    def __init__(self, dtype: np.dtype) -> None:
        self._dtype = dtype
        self._file = Scratch()
        self._sizes = np.zeros(BUCKETS, np.int64)
        self._edges: list[np.ndarray] = []  # For each `add`, the offset of each bucket's part.

    def add(self, records: np.ndarray, buckets: np.ndarray) -> None:
        buckets = buckets.astype(np.uint8)
        start = self._file.append(raw_bytes(records[np.argsort(buckets, kind="stable")]))
        sizes = np.bincount(buckets, minlength=BUCKETS)
        self._sizes += sizes
        self._edges.append(start + np.append(0, sizes.cumsum()) * self._dtype.itemsize)

    def with_at_least(self, records: int) -> list[int]:
        return np.flatnonzero(self._sizes >= records).tolist()

    def read(self, bucket: int) -> np.ndarray:
        """The records of one bucket, in the order that they were added."""
        offsets = [int(edges[bucket]) for edges in self._edges]
        sizes = [int(edges[bucket + 1] - edges[bucket]) for edges in self._edges]
        records = np.empty(sum(sizes) // self._dtype.itemsize, self._dtype)
        self._file.read_extents(offsets, sizes, raw_bytes(records))
        return records


class Moves:
    """Collects, in any order, which old row each of `rows` new rows comes from."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._span = max(1, ceil_div(rows, BUCKETS))
        self._pairs = Buckets(_PAIR)

    def add(self, new: np.ndarray, old: np.ndarray) -> None:
        pairs = np.empty(len(new), _PAIR)
        pairs["to"], pairs["from"] = new, old
        self._pairs.add(pairs, new // self._span)

    def origins(self) -> RowReader:
        """The old id of each new row, or `NO_ROW` if it has none."""
        spool = Spool(ID)
        for bucket, start in enumerate(range(0, self._rows, self._span)):
            pairs = self._pairs.read(bucket)
            origins = np.full(min(self._span, self._rows - start), NO_ROW)
            origins[pairs["to"] - start] = pairs["from"]
            spool.append(origins)
        return spool.reader()


class MovedRows(RowReader):
    """Row i is row `origins[i]` of `old`, or where that is `NO_ROW`, row i of `fresh`."""

    def __init__(self, old: RowReader, origins: RowReader, fresh: RowReader | None = None) -> None:
        super().__init__(origins.rows, old.row_type)
        self._old = old
        self.costs = old.costs
        self._origins = origins
        self._fresh = fresh

    def read(self, start: int, out: np.ndarray) -> None:
        self.gather(np.arange(start, start + len(out)), out)

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        origins = self._origins.take(ids)
        order = np.argsort(origins, kind="stable")
        new, kept = np.split(order, [np.count_nonzero(origins == NO_ROW)])
        for start in range(0, len(kept), self.chunk_rows):
            some = kept[start : start + self.chunk_rows]
            out[some] = self._old.take(origins[some])
        for start in range(0, len(new), self.chunk_rows):
            assert self._fresh is not None
            some = new[start : start + self.chunk_rows]
            out[some] = self._fresh.take(ids[some])
