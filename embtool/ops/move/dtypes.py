"""Changing what is written out: without slots, or in another dtype."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypedDict

import numpy as np

from embtool.engine.group import Group
from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput, log, unknown
from embtool.formats.interface import Format
from embtool.ops.move.like.details import LikeDetails
from embtool.rows.readers import ConvertedRows, RowReader
from embtool.tables.dtypes import FLOATS, arithmetic_dtype, dtype_named, is_float, per_row
from embtool.tables.table import PARAMETERS, ROW_SCALES, QuantizedTable, RowType

INT8 = "int8"
_INT8_MAX = 127
_WIDER = "Choose a wider --dtype."


class RoundingError(TypedDict):
    max_abs_error: float
    rms_error: float
    relative_error: float


class TableRounding(RoundingError):
    name: str


class Rounding(RoundingError):
    dtype: str
    tables: list[TableRounding]


class StoreDetails(LikeDetails, total=False):
    """`conversion` comes with a `dtype`, and the three after it with `since`."""

    conversion: Rounding
    since: int
    version: int | None
    rows_changed: int


def without_slots(table: SourceTable) -> SourceTable:
    return table.with_readers({PARAMETERS: table.readers[PARAMETERS]}).with_spec(optimizer=None)


@dataclass
class _Error:
    """How far the values that were written lie from the table's own. Threads add to it."""

    largest: float = 0.0
    squares: float = 0.0
    signal: float = 0.0
    count: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, exact: np.ndarray, written: np.ndarray) -> None:
        difference = written - exact
        np.abs(difference, out=difference)
        largest, squares, signal = difference.max(initial=0), _squares(difference), _squares(exact)
        with self.lock:
            self.largest = max(self.largest, float(largest))
            self.squares += squares
            self.signal += signal
            self.count += exact.size


def _squares(values: np.ndarray) -> float:
    flat = values.reshape(-1).astype(np.float64, copy=False)
    return float(np.einsum("i,i->", flat, flat))


def _largest_in_rows(values: np.ndarray) -> np.ndarray:
    """Each row's largest magnitude, or NaN if it has one."""
    # As integers, magnitudes keep their order with NaN last, and NumPy compares them faster.
    sizes = np.abs(values).reshape(-1).view(f"i{values.itemsize}")
    return np.maximum.reduceat(sizes, np.arange(0, sizes.size, values.shape[1])).view(values.dtype)


class Conversion:
    """Converts a source's parameters to `dtype`, if there is one. `source` is the result."""

    def __init__(self, source: Source, dtype: str | None, format: Format) -> None:
        if dtype not in (None, *FLOATS, INT8):
            raise unknown("dtype", str(dtype), (*FLOATS, INT8))
        if dtype == INT8 and not format.has_scales:
            raise BadInput(
                f"{format.name} has no place for the row scales of int8. "
                "Write .safetensors, .npz or .h5."
            )
        keyed = [table.spec for table in source.tables.values() if table.keys]
        if not format.has_keys and not all(map(format.carries_keys, keyed)):
            log.warning(f"{format.name} has no place for keys, so rows are known by their ids only")
        self._dtype = dtype
        self._errors = {name: _Error() for name in source.tables}
        self.source = source.with_tables(map(self._converted, source.tables.values()))

    def _converted(self, table: SourceTable) -> SourceTable:
        if self._dtype is None:
            return table
        error = self._errors[table.spec.name]
        if self._dtype == INT8:
            return _quantized(table, error)
        return _cast(table, dtype_named(self._dtype), error)

    def report(self, group: Group) -> StoreDetails:
        """Sum up the rounding errors of all processes, once the rows are written."""
        if self._dtype is None:
            return {}
        own = [[e.largest, e.squares, e.signal, e.count] for e in self._errors.values()]
        by_table = np.array(group.collect(own)).reshape(group.size, -1, 4).swapaxes(0, 1)
        tables: list[TableRounding] = [
            {"name": name, **_summary(parts)}
            for name, parts in zip(self._errors, by_table, strict=True)
        ]
        whole = _summary(by_table.reshape(-1, 4))
        return {"conversion": {"dtype": self._dtype, **whole, "tables": tables}}


def _summary(parts: np.ndarray) -> RoundingError:
    squares, signal, count = parts[:, 1:].sum(axis=0).tolist()
    return {
        "max_abs_error": float(parts[:, 0].max(initial=0)),
        "rms_error": math.sqrt(squares / count) if count else 0.0,
        "relative_error": math.sqrt(squares / signal) if signal else 0.0,
    }


def _narrowed(
    reader: RowReader, row_type: RowType, narrow: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> RowReader:
    """`narrow` gets the rows in their arithmetic dtype, and looks for overflow itself."""

    def convert(values: np.ndarray, ids: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return narrow(values.astype(arithmetic_dtype(values.dtype), copy=False), ids)

    return ConvertedRows(reader, row_type, convert)


def _refuse(
    what: str, bad: np.ndarray, values: np.ndarray, ids: np.ndarray, dtype: str, remedy: str
) -> None:
    if bad.any():
        row = int(per_row(bad).argmax())
        value = np.ravel(values[row])[np.ravel(bad[row])][0]
        raise BadInput(
            f"{what}: row {ids[row]} holds {value:.6g}, which {dtype} cannot hold. {remedy}"
        )


def cast_rows(
    reader: RowReader, dtype: np.dtype, what: str, remedy: str, error: _Error | None = None
) -> RowReader:
    """Floats in another dtype. A value that would overflow is refused, with `remedy`."""

    def narrow(values: np.ndarray, ids: np.ndarray) -> np.ndarray:
        narrowed = values.astype(dtype)
        written = narrowed.astype(values.dtype)
        if not (finite := np.isfinite(written)).all():
            _refuse(what, ~finite & np.isfinite(values), values, ids, dtype.name, remedy)
            values, written = values[finite], written[finite]
        if error:
            error.add(values, written)
        return narrowed

    own, row_type = reader.row_type.dtype, RowType(dtype, reader.row_type.shape)
    if own.itemsize < dtype.itemsize:
        return ConvertedRows(reader, row_type, lambda rows, _: rows.astype(dtype))
    return reader if own == dtype else _narrowed(reader, row_type, narrow)


def _cast(table: SourceTable, dtype: np.dtype, error: _Error) -> SourceTable:
    """Parameters take the dtype. A slot takes it only where that loses nothing."""

    def converted(array: str, reader: RowReader) -> RowReader:
        own = reader.row_type.dtype
        if array == PARAMETERS or (is_float(own) and own.itemsize < dtype.itemsize):
            return cast_rows(reader, dtype, f"table {table.spec.name!r}", _WIDER, error)
        return reader

    return table.with_readers(
        {array: converted(array, item) for array, item in table.readers.items()}
    )


def _quantized(table: SourceTable, error: _Error) -> SourceTable:
    """Write each row as whole numbers from -127 to 127, times a float32 scale of its own."""
    spec, parameters = table.spec, table.readers[PARAMETERS]
    if ROW_SCALES in spec.arrays:
        raise BadInput(f"table {spec.name!r} has a slot named {ROW_SCALES!r}. Pass --no-slots.")

    def scales(values: np.ndarray, ids: np.ndarray) -> np.ndarray:
        found = (_largest_in_rows(values) / _INT8_MAX).astype(np.float32)
        if (too_large := ~np.isfinite(found * _INT8_MAX)).any():
            bad = ~np.isfinite(values.astype(np.float32))
            _refuse(f"table {spec.name!r}", bad, values, ids, INT8, _WIDER)
            found[too_large] = np.nextafter(found[too_large], 0)  # It was rounded up.
        return found

    def levels(values: np.ndarray, ids: np.ndarray) -> np.ndarray:
        scale = scales(values, ids)[:, None]
        steps = values / np.where(scale > 0, scale, 1)
        np.rint(steps, out=steps).clip(-_INT8_MAX, _INT8_MAX, out=steps)
        error.add(values, steps.astype(np.float32, copy=False) * scale)
        return steps

    readers = {
        **table.readers,
        PARAMETERS: _narrowed(parameters, RowType(dtype_named(INT8), (spec.dim,)), levels),
        ROW_SCALES: _narrowed(parameters, RowType(dtype_named("float32"), ()), scales),
    }
    fields = vars(spec).copy()
    fields["arrays"] = {name: reader.row_type for name, reader in readers.items()}
    return replace(table, spec=QuantizedTable(**fields), readers=readers)
