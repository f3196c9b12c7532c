"""Rows that can only be read front to back, decoded once into scratch and put in id order."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from embtool.engine.source import Keys
from embtool.errors import BadInput, log
from embtool.rows.readers import RowReader
from embtool.rows.sorting.key_lists import KEY_BATCH, KeyList
from embtool.rows.sorting.reorder import NO_ROW, MovedRows, Moves, Spool
from embtool.tables.bounds import MAX_DIM
from embtool.tables.table import ID, RowType

if TYPE_CHECKING:
    from embtool.containers.records import Batch


class Decoded:
    """A table's rows in the order of their files, with the line or row that each came from.

    ids_advice: ends a message about ids that are no row numbers.
    """

    def __init__(self, name: str, ids_advice: str) -> None:
        self._name = name
        self._ids_advice = ids_advice
        self._arrays: dict[str, Spool] = {}
        self._numbers, self._ids, self._keys = Spool(ID), Spool(ID), KeyList()
        self._files: list[tuple[int, str]] = []  # Each with the position of its first row.
        self._unit = ""

    def __len__(self) -> int:
        return self._numbers.rows

    def add(
        self,
        batch: "Batch",
        arrays: Mapping[str, np.ndarray],
        keys: Sequence[str] | None,
        ids: np.ndarray | None,
    ) -> None:
        if not self._files or self._files[-1][1] != batch.file:
            self._files.append((len(self), batch.file))
        self._unit = batch.unit
        self._numbers.append(batch.numbers)
        for name, values in arrays.items():
            if name not in self._arrays:
                self._arrays[name] = Spool(RowType(values.dtype, values.shape[1:]))
            self._arrays[name].append(values)
        if keys is not None:
            self._keys.append(keys)
        if ids is not None:
            self._ids.append(ids)

    def finish(self, repeated_keys: str) -> tuple[dict[str, RowReader], Keys | None]:
        """The arrays and the keys, in id order."""
        if not len(self):
            raise BadInput(f"{self._name} holds no rows.")
        keys, origins = self._keys, self._origins()
        if repeat := keys.first_repeat():
            key, first, second = repeat
            problem = f"{self._places(first, second)} both have the key {key[:60]!r}"
            if repeated_keys != "first":
                raise BadInput(
                    f"{problem}. A key names one row: remove or rename one of them, "
                    "or pass --repeated-keys first."
                )
            if self._ids.rows:  # Every id needs its row.
                keys = keys.with_repeats_renamed()
                log.warning(f"{problem}. Each repeat of a key got # and a number added")
            else:
                origins = keys.first_occurrences()
                log.warning(f"{problem}. Left out {len(self) - origins.rows:,} such later rows")
        readers = {name: spool.reader() for name, spool in self._arrays.items()}
        if origins is None:
            return readers, keys.batches if len(keys) else None

        def moved_keys() -> Iterator[list[str]]:
            return keys.take_in_batches(origins)

        moved = {name: MovedRows(reader, origins) for name, reader in readers.items()}
        return dict(moved), moved_keys if len(keys) else None

    def _place(self, position: int) -> tuple[str, int]:
        """The file of a row, and the number of its line or row there."""
        _, file = self._files[bisect.bisect(self._files, position, key=lambda item: item[0]) - 1]
        return file, int(self._numbers.reader().slice(position, position + 1)[0])

    def _places(self, first: int, second: int) -> str:
        (file, number), (other_file, other) = self._place(first), self._place(second)
        if file == other_file:
            return f"{file}: {self._unit}s {number} and {other}"
        return f"{file}, {self._unit} {number} and {other_file}, {self._unit} {other}"

    def _id_batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for number, ids in enumerate(self._ids.reader().chunks(KEY_BATCH)):
            yield ids, number * KEY_BATCH + np.arange(len(ids))

    def _origins(self) -> RowReader | None:
        """The position of each id's row, unless they are in order."""
        if all(np.array_equal(*batch) for batch in self._id_batches()):
            return None
        moves = Moves(len(self))
        for ids, positions in self._id_batches():
            if (outside := (ids < 0) | (ids >= len(self))).any():
                file, number = self._place(positions[outside][0])
                raise BadInput(
                    f"{file}, {self._unit} {number}: id {ids[outside][0]}, but the {len(self):,} "
                    f"rows need the ids 0 to {len(self) - 1} with no gaps. {self._ids_advice} "
                    "If it is one part of a table, name the directory of all parts."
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
            if len(differing := np.flatnonzero(others != positions)):
                index = differing[0]
                raise BadInput(
                    f"{self._places(*sorted((positions[index], others[index])))} both have the id "
                    f"{ids[index]}. Each of the ids 0 to {len(self) - 1} needs one row."
                )


def check_dim(dim: int, where: str) -> None:
    if not 1 <= dim <= MAX_DIM:
        raise BadInput(f"{where}: its rows have {dim:,} values, but need 1 to {MAX_DIM:,}.")
