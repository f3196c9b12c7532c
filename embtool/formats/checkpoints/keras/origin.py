"""What is kept of a Keras model, so that it can be written back with other rows."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from embtool.engine.source import CarriedArray, Extras
from embtool.formats.byte_rows import json_of, json_reader, under_prefix
from embtool.formats.checkpoints.keras.files import Form, Model
from embtool.formats.checkpoints.places import saved_keys
from embtool.rows.readers import MemoryRows, RowReader
from embtool.rows.retyped import RetypedRows
from embtool.tables.dtypes import dtype_named, is_number
from embtool.tables.table import BYTE, RowType, Table

FORMAT_NAME = "keras"
_ORIGIN, _ARRAY, _FILE = "origin", "array:", "file:"  # The names of the blobs, or their starts.


@dataclass(frozen=True)
class Place:
    """Where a table lay, and what it was like.

    key: that of its array. A SparseCore table has none, and the `group` of its layer instead.
    layer: the name of its own layer, if it has one.
    slots: the key of each slot. On SparseCores only their order counts.
    counter: the key of the variable that counts its steps.
    """

    rows: int
    dim: int
    key: str | None = None
    group: str | None = None
    layer: str | None = None
    slots: Mapping[str, str] = field(default_factory=dict)
    optimizer: str | None = None
    counter: str | None = None


@dataclass(frozen=True)
class Saved:
    """An array as it was saved. `shard` is the number of its file."""

    shape: list[int]
    dtype: str
    shard: int

    @property
    def row_type(self) -> RowType:
        dtype = dtype_named(self.dtype) if self.dtype == "bfloat16" else np.dtype(self.dtype)
        return RowType(dtype, tuple(self.shape[1:]))


@dataclass(frozen=True)
class Origin:
    """All of a model but its values.

    name: that of its file.
    configs: that of each keras-rs layer whose stacks were read, by its group.
    unread: the groups of the keras-rs layers whose stacks are carried as they were.
    counters: the keys of the variables that count steps.
    copies: for an array that Keras saves twice, the key of the one that is read.
    """

    form: Form
    name: str
    arrays: Mapping[str, Saved]
    attributes: Mapping[str, Mapping[str, str]]
    places: Mapping[str, Place]
    configs: Mapping[str, Mapping[str, Any]]
    batch_size: int | None
    unread: list[str]
    counters: list[str]
    copies: Mapping[str, str]

    @classmethod
    def of(cls, extras: Extras) -> "Origin":
        record = json_of(extras.blobs[_ORIGIN])
        record["arrays"] = {key: Saved(**item) for key, item in record["arrays"].items()}
        record["places"] = {name: Place(**item) for name, item in record["places"].items()}
        return cls(**record)


def keys_of(table: Table) -> list[str]:
    return saved_keys(table, [FORMAT_NAME])


def saved_arrays(model: Model) -> dict[str, Saved]:
    return {
        key: Saved(list(array.shape), _name_of(array.dtype), model.shards.get(key, 0))
        for key, array in model.arrays.items()
    }


def _name_of(dtype: np.dtype) -> str:
    return dtype.name if dtype.kind == "b" or is_number(dtype) else dtype.newbyteorder("=").str


def pack(model: Model, origin: Origin, taken: set[str]) -> Extras:
    """The model without the arrays that are `taken` as tables and slots."""
    blobs = {_ORIGIN: json_reader(asdict(origin))}
    for key, array in model.arrays.items():
        if key not in taken and key not in origin.copies:
            blobs[_ARRAY + key] = RetypedRows(array.rows(len(array.shape)), BYTE)
    blobs |= {_FILE + name: reader for name, reader in model.others.items()}
    return Extras(FORMAT_NAME, {"form": origin.form}, blobs)


def array_bytes(extras: Extras) -> dict[str, RowReader]:
    """The bytes of each carried array."""
    return under_prefix(extras.blobs, _ARRAY)


def other_files(extras: Extras) -> dict[str, RowReader]:
    return under_prefix(extras.blobs, _FILE)


def carried(extras: Extras) -> dict[str, CarriedArray]:
    arrays = Origin.of(extras).arrays
    return {key: _carried(arrays[key], blob) for key, blob in array_bytes(extras).items()}


def _carried(saved: Saved, blob: RowReader) -> CarriedArray:
    row_type, shape = saved.row_type, tuple(saved.shape)

    def values() -> RowReader:
        if math.prod(shape):
            return RetypedRows(blob, row_type)
        return MemoryRows(np.empty(shape, row_type.dtype))

    return CarriedArray(shape, saved.dtype, values if is_number(row_type.dtype) else None)


def with_carried(extras: Extras, arrays: Mapping[str, CarriedArray]) -> Extras:
    """The counters stay as they are, since they follow the tables' steps."""
    counters = Origin.of(extras).counters
    changed = {
        _ARRAY + key: RetypedRows(array.values(), BYTE)
        for key, array in arrays.items()
        if array.values and key not in counters
    }
    return replace(extras, blobs={**extras.blobs, **changed})
