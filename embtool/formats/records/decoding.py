"""Rows that can only be read front to back, decoded once into scratch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from embtool.engine.source import Keys, Source, SourceTable, by_name
from embtool.errors import BadInput
from embtool.formats.arrays.tables import file_stem
from embtool.rows.readers import RowReader
from embtool.rows.sorting.key_lists import KEY_BATCH, KeyList
from embtool.rows.sorting.reorder import ID, NO_ROW, MovedRows, Moves, Spool
from embtool.storage.interface import CHUNK_BYTES, Location
from embtool.tables.bounds import MAX_DIM
from embtool.tables.table import PARAMETERS, RowType

FLOAT32 = np.dtype(np.float32)
_RECORD_BYTES = 256  # What Python spends on a record beside its values.
_USE_AS_KEYS = "If they are names and not row numbers, call that column 'key'."


class Record(NamedTuple):
    line: int
    values: np.ndarray
    key: str | None = None
    id: int | None = None


class Decoded:
    """A table's rows in the order of their file. Messages count in `unit`: lines or rows."""

    def __init__(self, name: str, unit: str) -> None:
        self._name = name
        self._unit = unit
        self._arrays: dict[str, Spool] = {}
        self._places, self._ids, self._keys = Spool(ID), Spool(ID), KeyList()

    def __len__(self) -> int:
        return self._places.rows

    def add(
        self,
        places: np.ndarray,
        arrays: Mapping[str, np.ndarray],
        keys: Sequence[str] | None = None,
        ids: np.ndarray | None = None,
    ) -> None:
        self._places.append(places)
        for name, values in arrays.items():
            if name not in self._arrays:
                self._arrays[name] = Spool(RowType(values.dtype, values.shape[1:]))
            self._arrays[name].append(values)
        if keys is not None:
            self._keys.append(keys)
        if ids is not None:
            self._ids.append(ids)

    def add_records(self, records: Iterable[Record], dtype: np.dtype = FLOAT32) -> None:
        for batch in _batches(records):
            lines, rows, keys, ids = zip(*batch, strict=True)
            exact = np.stack(rows)
            with np.errstate(over="ignore", invalid="ignore"):
                values = exact.astype(dtype)
                overflows = np.isinf(values) & ~np.isinf(exact)
            if overflows.any():
                raise BadInput(
                    f"{self._name}, {self._unit} {lines[overflows.any(axis=1).argmax()]}: "
                    f"{exact[overflows][0]:g} is too large for {dtype.name}."
                )
            self.add(
                np.array(lines),
                {PARAMETERS: values},
                None if keys[0] is None else keys,
                None if ids[0] is None else np.array(ids, np.int64),
            )

    def finish(self) -> tuple[dict[str, RowReader], Keys | None]:
        """The arrays and the keys, in id order."""
        if not len(self):
            raise BadInput(f"{self._name} holds no rows.")
        if repeat := self._keys.first_repeat():
            key, first, second = repeat
            raise BadInput(
                f"{self._name}: {self._unit}s {self._place(first)} and {self._place(second)} both "
                f"have the key {key[:60]!r}. A key names one row: remove or rename one of them."
            )
        readers = {name: spool.reader() for name, spool in self._arrays.items()}
        keys = self._keys.batches if len(self._keys) else None
        if (origins := self._origins()) is None:
            return readers, keys
        moved: dict[str, RowReader] = {
            key: MovedRows(item, origins) for key, item in readers.items()
        }
        return moved, keys and (lambda: map(self._keys.take, origins.chunks(KEY_BATCH)))

    def source(self, path: Location, format: str) -> Source:
        readers, keys = self.finish()
        table = replace(SourceTable.of(file_stem(path), readers), keys=keys)
        return Source(str(path), format, (path,), by_name([table]), unnamed=True)

    def _place(self, position: int) -> int:
        return int(self._places.reader().slice(position, position + 1)[0])

    def _id_batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for number, ids in enumerate(self._ids.reader().chunks(KEY_BATCH)):
            yield ids, number * KEY_BATCH + np.arange(len(ids))

    def _origins(self) -> RowReader | None:
        """Where in the file each id's row lies, unless they are in order."""
        if all(np.array_equal(*batch) for batch in self._id_batches()):
            return None
        moves = Moves(len(self))
        for ids, positions in self._id_batches():
            if (outside := (ids < 0) | (ids >= len(self))).any():
                raise BadInput(
                    f"{self._name}, {self._unit} {self._place(positions[outside][0])}: id "
                    f"{ids[outside][0]}, but its {len(self):,} rows need the ids 0 to "
                    f"{len(self) - 1} with no gaps. {_USE_AS_KEYS}"
                )
            moves.add(ids, positions)
        origins = moves.origins()
        if any((chunk == NO_ROW).any() for chunk in origins.chunks()):
            self._refuse_repeated_id(origins)
        return origins

    def _refuse_repeated_id(self, origins: RowReader) -> None:
        """Of two rows with one id, `origins` points at only one."""
        for ids, positions in self._id_batches():
            wanted, inverse = np.unique(ids, return_inverse=True)
            others = origins.take(wanted)[inverse]
            for index in np.flatnonzero(others != positions)[:1]:
                first, second = sorted(map(self._place, (positions[index], others[index])))
                raise BadInput(
                    f"{self._name}: {self._unit}s {first} and {second} both have the id "
                    f"{ids[index]}. Each of the ids 0 to {len(self) - 1} needs one row."
                )


def check_dim(dim: int, where: str) -> None:
    if not 1 <= dim <= MAX_DIM:
        raise BadInput(f"{where}: its rows have {dim:,} values, but need 1 to {MAX_DIM:,}.")


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += record.values.nbytes + len(record.key or "") + _RECORD_BYTES
        if size > 2 * CHUNK_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
