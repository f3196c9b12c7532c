"""Deltas: sorted ids with the new values of their rows, laid over a table's base."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from embtool.rows.readers import RowReader
from embtool.rows.sorting.sorted_ids import FENCE_ROWS, SortedIds, union
from embtool.tables.table import RowType
from embtool.tableset.checksums import CheckedRows, Dataset
from embtool.tableset.files import SetFiles, SingleFile
from embtool.tableset.manifest import DELTAS, Delta, StoredTable
from embtool.units import ceil_div

Changes = Iterable[tuple[np.ndarray, Mapping[str, np.ndarray]]]
_ID = RowType(np.dtype("<i8"), ())
_FIRST_ARRAY = 2  # After `ids` and `fences`.
_MERGE_RATIO = 2


def _datasets(table: StoredTable, rows: int) -> list[Dataset]:
    return [
        Dataset.whole("ids", _ID, rows),
        Dataset.whole("fences", _ID, ceil_div(rows, FENCE_ROWS)),
        *(
            Dataset(f"tables/{table.id}/{array}", row_type, (rows,), table.block_rows)
            for array, row_type in table.spec.arrays.items()
        ),
    ]


class DeltaFile:
    def __init__(self, files: SetFiles, table: StoredTable, delta: Delta) -> None:
        self._files = files
        self._table = table
        self._delta = delta

    @cached_property
    def _datasets(self) -> list[Dataset]:
        return _datasets(self._table, self._delta.rows)

    @cached_property
    def ids(self) -> SortedIds:
        fences = self.dataset(1)
        return SortedIds(self.dataset(0), fences.slice(0, fences.rows))

    def values(self, array: str) -> CheckedRows:
        return self.dataset(_FIRST_ARRAY + list(self._table.spec.arrays).index(array))

    def dataset(self, position: int) -> CheckedRows:
        def ids_between(start: int, stop: int) -> tuple[int, int] | None:
            if position < _FIRST_ARRAY:
                return None
            first, last = (int(self.ids.reader.slice(row, row + 1)[0]) for row in (start, stop - 1))
            return first, last

        file = self._files.file(self._delta.stem)
        return file.rows(position, self._datasets[position], self._table.spec.name, ids_between)


class OverlaidRows(RowReader):
    """An array as it is now: its base, under its deltas from oldest to newest."""

    def __init__(self, base: RowReader, deltas: Sequence[DeltaFile], array: str) -> None:
        super().__init__(base.rows, base.row_type)
        self.placement = base.placement
        self._base = base
        self._deltas = deltas
        self._array = array

    def read(self, start: int, out: np.ndarray) -> None:
        self._base.read(start, out)
        for delta in self._deltas:
            first, stop = delta.ids.position(start), delta.ids.position(start + len(out))
            for low in range(first, stop, self.chunk_rows):
                high = min(low + self.chunk_rows, stop)
                ids = delta.ids.reader.slice(low, high)
                out[ids - start] = delta.values(self._array).slice(low, high)

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        pending = np.arange(len(ids))
        for delta in reversed(self._deltas):
            found, positions = delta.ids.find(ids[pending])
            if len(found):
                out[pending[found]] = delta.values(self._array).take(positions)
                pending = np.delete(pending, found)
            if not len(pending):
                return
        out[pending] = self._base.take(ids[pending])


def write_delta(files: SetFiles, table: StoredTable, rows: int, changes: Changes) -> Delta:
    """Store `rows` rows, which come as batches of ascending ids with all of their arrays."""
    file = SingleFile(files, DELTAS, _datasets(table, rows))
    id_filler, fence_filler, *array_fillers = file.fillers
    written = 0
    for ids, arrays in changes:
        id_filler.append(ids)
        fence_filler.append(ids[-written % FENCE_ROWS :: FENCE_ROWS])
        for filler, array in zip(array_fillers, table.spec.arrays, strict=True):
            filler.append(arrays[array])
        written += len(ids)
    assert written == rows
    return Delta(file.finish(), rows)


def merge_start(deltas: Sequence[Delta]) -> int | None:
    """Where the newest deltas have outgrown the one before them, so that all should be merged.

    Sizes then fall geometrically: a table has few deltas, and a row is rewritten few times.
    """
    newer = sum(delta.rows for delta in deltas)
    for index, delta in enumerate(deltas):
        newer -= delta.rows
        if newer >= _MERGE_RATIO * delta.rows:
            return index
    return None


def changed_ids(
    files: SetFiles, table: StoredTable, deltas: Sequence[Delta], most: int
) -> Iterator[np.ndarray]:
    """The ids that any of these deltas holds, ascending, in batches."""
    return union([DeltaFile(files, table, delta).ids for delta in deltas], most)
