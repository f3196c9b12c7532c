"""The variables that are no tables, as arrays that can be read and replaced."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from embtool.engine.source import CarriedArray, Extras
from embtool.formats.checkpoints.tensorflow.bundle import type_name, value_type, variable_rows
from embtool.formats.checkpoints.tensorflow.names import GRAPH_KEY, VALUE
from embtool.formats.checkpoints.tensorflow.origin import Carried, counters_in, unpack, with_packed
from embtool.rows.readers import ConvertedRows, OffsetRows, RowReader
from embtool.rows.retyped import RetypedRows
from embtool.tables.table import BYTE, RowType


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
    return variable_rows(replace(item.variable, shape=item.variable.shape or (1,)), item.blobs)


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
    blobs = [_bytes_in(values, variable.box(part) or (range(1),)) for part in variable.slices]
    parts = tuple(replace(part, checksum=None) for part in variable.slices)
    return Carried(replace(variable, slices=parts), blobs)


def _bytes_in(values: RowReader, box: tuple[range, ...]) -> RowReader:
    """The bytes of the part of an array that has these indices along each axis."""
    rows, *rest = box
    columns = [slice(axis.start, axis.stop) for axis in rest]
    row_type = RowType(values.row_type.dtype, tuple(map(len, rest)))
    band = OffsetRows(values, rows.start, len(rows))
    return RetypedRows(ConvertedRows(band, row_type, lambda some, _: some[:, *columns]), BYTE)
