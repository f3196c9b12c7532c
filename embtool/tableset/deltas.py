"""Deltas: sorted ids with the new values of their rows, laid over a table's base."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property

import numpy as np

from embtool.engine.group import Group
from embtool.engine.plan import block_bytes
from embtool.errors import Damaged, damaged
from embtool.rows.readers import RowReader, take_each
from embtool.rows.sorting.sorted_ids import FENCE_ROWS, SortedIds, union
from embtool.tables.table import ID
from embtool.tableset.checksums import CheckedRows, Dataset
from embtool.tableset.files import SetFiles, SingleFile
from embtool.tableset.manifest import DELTAS, Batch, Delta, FileRecord, StoredTable
from embtool.units import MIB, ceil_div

Changes = Iterable[tuple[np.ndarray, Mapping[str, np.ndarray]]]
_FIRST_ARRAY = 2  # After `ids` and `fences`.
_MERGE_RATIO = 2
_MOST_DELTAS_EACH = 8  # For each process of a group.
_MOST_IN_A_BUCKET = 4  # Each costs every reader a request.
_CHEAP_BYTES = 8 * MIB  # In a bucket, rewriting this much takes as long as a few requests.


def _datasets(table: StoredTable, rows: int) -> list[Dataset]:
    return [
        Dataset.whole("ids", ID, rows),
        Dataset.whole("fences", ID, ceil_div(rows, FENCE_ROWS)),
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
        self._opened: dict[int, CheckedRows] = {}

    @cached_property
    def _datasets(self) -> list[Dataset]:
        return _datasets(self._table, self._delta.rows)

    @cached_property
    def ids(self) -> SortedIds:
        self._files.file(self._delta.stem).expect_reads_of(self._datasets[:_FIRST_ARRAY])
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

        if position not in self._opened:
            file, name = self._files.file(self._delta.stem), self._table.spec.name
            dataset, cached = self._datasets[position], position < _FIRST_ARRAY
            self._opened[position] = file.rows(position, dataset, name, ids_between, cached=cached)
        return self._opened[position]


class OverlaidRows(RowReader):
    """An array as it is now: its base, under its deltas from oldest to newest.

    Its rows beyond the base's are in the deltas alone. `where` names the table in a message.
    """

    def __init__(
        self, base: RowReader, deltas: Sequence[DeltaFile], array: str, rows: int, where: str
    ) -> None:
        super().__init__(rows, base.row_type)
        self._where = where
        self.stored_like(base)
        self._base = base
        self._deltas = deltas
        self._array = array

    def read(self, start: int, out: np.ndarray) -> None:
        if in_base := min(len(out), max(0, self._base.rows - start)):
            self._base.read(start, out[:in_base])
        first_added, is_missing = start + in_base, np.ones(len(out) - in_base, bool)
        for delta in self._deltas:
            first, stop = delta.ids.position(start), delta.ids.position(start + len(out))
            for low in range(first, stop, self.chunk_rows):
                high = min(low + self.chunk_rows, stop)
                ids = delta.ids.reader.slice(low, high)
                out[ids - start] = delta.values(self._array).slice(low, high)
                is_missing[ids[np.searchsorted(ids, first_added) :] - first_added] = False
        if is_missing.any():
            raise self._lacking(first_added + int(is_missing.argmax()))

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        pending = np.arange(len(ids))
        for delta in reversed(self._deltas):
            found, positions = delta.ids.find(ids[pending])
            if len(found):
                out[pending[found]] = delta.values(self._array).take(positions)
                pending = np.delete(pending, found)
            if not len(pending):
                return
        if (last := int(ids[pending[-1]])) >= self._base.rows:
            raise self._lacking(last)
        out[pending] = self._base.take(ids[pending])

    def _lacking(self, id: int) -> Damaged:
        return damaged(self._where, f"none of its files holds id {id}.")


class DeltaWriter:
    """Writes and merges the deltas of a draft. Each method returns tables as they then are.

    In a group, a process alone knows of the deltas that it wrote, until all call `pool`.
    """

    def __init__(self, files: SetFiles, group: Group, memory: int) -> None:
        self._files = files
        self._group = group
        self._memory = memory
        self._unpooled: set[str] = set()

    def append(self, table: StoredTable, rows: int, changes: Changes) -> StoredTable:
        """Add a delta of `rows` rows, which come as batches of ascending ids with all arrays."""

        def batches() -> Iterator[list[np.ndarray]]:
            written = 0
            for ids, arrays in changes:
                fences = ids[-written % FENCE_ROWS :: FENCE_ROWS]
                yield [ids, fences, *(arrays[array] for array in table.spec.arrays)]
                written += len(ids)
            assert written == rows

        delta = Delta(SingleFile(self._files, DELTAS, _datasets(table, rows)).fill(batches()), rows)
        self._unpooled.add(delta.stem)
        return replace(table, deltas=(*table.deltas, delta))

    def merge(
        self, table: StoredTable, start: int, readers: Mapping[str, RowReader]
    ) -> StoredTable:
        """Replace the deltas from `start` on by one. `readers` read the table as it is now."""
        id_lists = [DeltaFile(self._files, table, delta).ids for delta in table.deltas[start:]]
        most = max(1, block_bytes(self._memory) // table.spec.row_bytes)
        changes = ((ids, take_each(readers, ids)) for ids in union(id_lists, most))
        rows = sum(map(len, union(id_lists, most)))
        return self.append(replace(table, deltas=table.deltas[:start]), rows, changes)

    def start_of_own_merge(self, table: StoredTable) -> int | None:
        """From which delta on this process should merge, if its new deltas have piled up."""
        # In a group, the older deltas hold the other processes' rows too, and so are left alone.
        first = len(self._pooled(table)) if self._group.size > 1 else 0
        sizes = [delta.rows for delta in table.deltas]
        if not self._files.root.store.is_remote:
            return merge_start(sizes, first)
        start = merge_start(sizes, first, _CHEAP_BYTES // table.spec.row_bytes)
        left = len(sizes) if start is None else start + 1
        if left - first <= _MOST_IN_A_BUCKET:
            return start
        # Merge from the delta that the newer ones have come closest to outgrowing.
        starts = range(first, first + _MOST_IN_A_BUCKET)
        return max(starts, key=lambda index: sum(sizes[index + 1 :]) / sizes[index])

    def start_of_pooled_merge(self, table: StoredTable) -> int | None:
        """From which delta on the chief should merge, if a group has left very many."""
        if self._group.size > 1 and len(table.deltas) > _MOST_DELTAS_EACH * self._group.size:
            return merge_start([delta.rows for delta in table.deltas])
        return None

    def pool(self, tables: Mapping[str, StoredTable]) -> list[StoredTable]:
        """Tell each other of the new deltas. All processes put them in the order of ranks."""
        mine = [
            (name, asdict(delta), asdict(self._files.batches[delta.stem]))
            for name, table in tables.items()
            for delta in table.deltas
            if delta.stem in self._unpooled
        ]
        deltas = {name: self._pooled(table) for name, table in tables.items()}
        for name, delta, batch in itertools.chain(*self._group.collect(mine)):
            deltas[name].append(Delta(**delta))
            files = tuple(FileRecord(**file) for file in batch["files"])
            self._files.batches[delta["stem"]] = Batch(batch["seed"], batch["datasets"], files)
        self._unpooled.clear()
        return [replace(table, deltas=tuple(deltas[name])) for name, table in tables.items()]

    def _pooled(self, table: StoredTable) -> list[Delta]:
        return [delta for delta in table.deltas if delta.stem not in self._unpooled]


def merge_start(sizes: Sequence[int], first: int = 0, cheap_rows: int = 0) -> int | None:
    """The oldest file from `first` on that the newer ones have outgrown, so that all are merged.

    Sizes, in rows, then fall geometrically: files are few, and a row is rewritten few times.
    Files that have at most `cheap_rows` rows together are merged whatever their sizes.
    """
    newer = sum(sizes[first:])
    for index, rows in enumerate(sizes[first:], first):
        newer -= rows
        if newer >= _MERGE_RATIO * rows or 0 < newer <= cheap_rows - rows:
            return index
    return None
