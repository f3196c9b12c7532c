"""The variables that are no tables, as arrays that can be read and replaced."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from embtool.engine.source import CarriedArray, Extras
from embtool.formats.checkpoints.tensorflow.bundle import VariableRows, type_name, value_type
from embtool.formats.checkpoints.tensorflow.names import GRAPH_KEY, VALUE
from embtool.formats.checkpoints.tensorflow.origin import Carried, counters_in, unpack, with_packed
from embtool.rows.readers import RowReader
from embtool.tables.dtypes import raw_bytes
from embtool.tables.table import BYTE


def carried(extras: Extras) -> dict[str, CarriedArray]:
    found = {}
    for item in unpack(extras):
        variable = item.variable
        if variable.key != GRAPH_KEY:
            has_values = value_type(variable.dtype) is not None
            values = functools.partial(_values, item) if has_values else None
            array = CarriedArray(variable.shape, type_name(variable.dtype), values)
            found[variable.key.removesuffix(VALUE)] = array
    return found


def _values(item: Carried) -> RowReader:
    return VariableRows(replace(item.variable, shape=item.variable.shape or (1,)), item.blobs)


def with_carried(extras: Extras, arrays: Mapping[str, CarriedArray]) -> Extras:
    """Step counters stay as they are, since only the writer sets them."""
    items, counters = [], counters_in(extras)
    for item in unpack(extras):
        key = item.variable.key
        array = arrays.get(key.removesuffix(VALUE))
        if array is None or array.values is None or key in counters:
            items.append(item)
        else:
            items.append(_holding(item, array.values()))
    return with_packed(extras, items)


def _holding(item: Carried, values: RowReader) -> Carried:
    variable = item.variable
    blobs = [_BoxBytes(values, variable.box(part) or (range(1),)) for part in variable.slices]
    parts = tuple(replace(part, checksum=None) for part in variable.slices)
    return Carried(replace(variable, slices=parts), blobs)


class _BoxBytes(RowReader):
    """The bytes of the part of an array that has these indices along each axis."""

    def __init__(self, values: RowReader, box: tuple[range, ...]) -> None:
        rows, *rest = box
        self._row_bytes = values.row_type.dtype.itemsize * math.prod(map(len, rest))
        super().__init__(len(rows) * self._row_bytes, BYTE)
        self._values = values
        self._first = rows.start
        self._cut = (slice(None), *(slice(axis.start, axis.stop) for axis in rest))

    def read(self, start: int, out: np.ndarray) -> None:
        done = 0
        while done < len(out):
            row, skipped = divmod(start + done, self._row_bytes)
            wanted = math.ceil((skipped + len(out) - done) / self._row_bytes)
            first, count = self._first + row, min(wanted, self._values.chunk_rows)
            rows = np.ascontiguousarray(self._values.slice(first, first + count)[self._cut])
            data = raw_bytes(rows)[skipped : skipped + len(out) - done]
            out[done : done + len(data)] = np.frombuffer(data, np.uint8)
            done += len(data)
