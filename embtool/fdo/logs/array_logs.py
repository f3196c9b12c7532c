"""Id logs with typed columns: Parquet and `.npz`."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from embtool.errors import BadInput, BrokenSource, listed
from embtool.fdo.logs.batches import Bags, Samples
from embtool.fdo.logs.cells import Column, Tokens, Where
from embtool.fdo.logs.text_logs import place_of
from embtool.rows.readers import RowReader
from embtool.storage.interface import Location

PARQUET_MAGIC = b"PAR1"
_ROWS = 1 << 13
_BUFFER_BYTES = 1 << 16
_VALUES, _OFFSETS = "/values", "/offsets"


def _rows_from(name: str, start: int) -> Where:
    return lambda sample: f"{name}, row {start + sample + 1}"


def _tokens(values: list[str | bytes | None]) -> list[str]:
    """Strings, or bytes, which keep their value as escapes where they are not UTF-8."""
    return [
        value.decode(errors="surrogateescape") if isinstance(value, bytes) else value or ""
        for value in values
    ]


class ParquetLog:
    def __init__(self, path: Location, name: str) -> None:
        import pyarrow.parquet

        self._name = name
        with self._reading():
            # Without a buffer, a row group's whole column would be read at once.
            self._file = pyarrow.parquet.ParquetFile(
                path.open().stream(),
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
        self.names = self._file.schema_arrow.names

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        import pyarrow

        try:
            yield
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            if getattr(error, "errno", None):  # The disk's fault, not the file's.
                raise
            cause = str(error).partition("\n")[0].rstrip(".")
            raise BrokenSource(f"{self._name} is cut short or damaged: {cause}.") from None

    def read(self, columns: Sequence[Column]) -> Iterator[Samples]:
        names = [self.names[place_of(column.name, self.names, self._name)] for column in columns]
        start = 0
        with self._reading(), self._file:
            for batch in self._file.iter_batches(_ROWS, columns=[*{*names}], use_threads=False):
                where = _rows_from(self._name, start)
                pairs = zip(columns, names, strict=True)
                yield [self._bags(column, batch[name], where) for column, name in pairs]
                start += len(batch)

    def _bags(self, column: Column, cells: Any, where: Where) -> Bags:
        import pyarrow

        in_lists = hasattr(cells, "value_lengths")
        if not in_lists:
            values, lengths = cells, np.ones(len(cells), np.int64)
        else:
            values, lengths = cells.flatten(), cells.value_lengths().fill_null(0).to_numpy()
        if pyarrow.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        kind = values.type
        if pyarrow.types.is_integer(kind) or pyarrow.types.is_floating(kind):
            valid = ~values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
            samples = np.repeat(np.arange(len(lengths)), lengths)
            if in_lists:
                column.count_missing(samples[~valid], where)
            lengths = np.bincount(samples[valid], minlength=len(lengths))
            return column.from_tokens(values.filter(valid).to_numpy(), lengths, where)
        if pyarrow.types.is_decimal(kind) and kind.scale == 0:
            values = values.cast(pyarrow.string())
        items = values.to_pylist()
        if not all(isinstance(item, str | bytes | None) for item in items):
            raise BadInput(f"{self._name}: column {column.name!r} holds {cells.type}, not ids.")
        if in_lists:
            return column.from_tokens(_tokens(items), lengths, where)
        return column.from_text(_tokens(items), where)


class ArrayLog:
    """A column is `[samples]` or `[samples, ids]`, or `NAME/values` with `NAME/offsets`."""

    def __init__(self, arrays: Mapping[str, RowReader], name: str) -> None:
        self._arrays, self._name = arrays, name
        self.names = [key.removesuffix(_VALUES) for key in arrays if not key.endswith(_OFFSETS)]

    def read(self, columns: Sequence[Column]) -> Iterator[Samples]:
        names = [self.names[place_of(column.name, self.names, self._name)] for column in columns]
        sizes = {name: self._samples(name) for name in names}
        if len(set(sizes.values())) > 1:
            found = listed(f"{name} has {size:,}" for name, size in sizes.items())
            raise BadInput(f"{self._name}: the columns differ in their samples: {found}.")
        for start in range(0, sizes[names[0]], _ROWS):
            stop, where = min(start + _ROWS, sizes[names[0]]), _rows_from(self._name, start)
            yield [
                column.from_tokens(
                    *self._cut(name, start, stop), where, in_lists=self._has_lists(name)
                )
                for column, name in zip(columns, names, strict=True)
            ]

    def _has_lists(self, name: str) -> bool:
        return name not in self._arrays or bool(self._arrays[name].row_type.shape)

    def _samples(self, name: str) -> int:
        if name in self._arrays:
            return self._arrays[name].rows
        values, offsets = self._arrays[name + _VALUES], self._arrays.get(name + _OFFSETS)
        if (
            offsets is None
            or not offsets.rows
            or offsets.row_type.dtype.kind not in "iu"
            or offsets.row_type.shape + values.row_type.shape
            or offsets.take(np.unique([0, offsets.rows - 1]))[[0, -1]].tolist() != [0, values.rows]
        ):
            raise self._bad_offsets(name)
        return offsets.rows - 1

    def _bad_offsets(self, name: str) -> BadInput:
        return BadInput(
            f"{self._name}: {name}{_OFFSETS} must be integers that rise from 0 to the length of "
            f"{name}{_VALUES}, one more than there are samples."
        )

    def _cut(self, name: str, start: int, stop: int) -> tuple[Tokens, np.ndarray]:
        if name in self._arrays:
            values = self._arrays[name].slice(start, stop)
            lengths = np.full(stop - start, math.prod(values.shape[1:]))
        else:
            reader = self._arrays[name + _VALUES]
            offsets = self._arrays[name + _OFFSETS].slice(start, stop + 1).astype(np.int64)
            lengths = np.diff(offsets)
            if lengths.min() < 0 or offsets[-1] > reader.rows:
                raise self._bad_offsets(name)
            values = reader.slice(int(offsets[0]), int(offsets[-1]))
        values = values.reshape(-1)
        if values.dtype.kind not in "iufSU":
            raise BadInput(f"{self._name}: column {name!r} holds {values.dtype.name}, not ids.")
        return _tokens(values.tolist()) if values.dtype.kind in "SU" else values, lengths
