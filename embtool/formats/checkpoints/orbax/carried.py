"""The arrays among a step's extras: reading them, and giving them other values."""

import functools
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np

from embtool.engine.source import CarriedArray, Extras, Source
from embtool.errors import BadInput
from embtool.formats.checkpoints.orbax import zarr
from embtool.formats.checkpoints.orbax.checkpoint import (
    Leaf,
    is_counter,
    items_of,
    join,
    outside,
    stores_array,
)
from embtool.formats.checkpoints.orbax.origin import FORMAT_NAME, Origin, pack, unpack
from embtool.formats.checkpoints.orbax.steps import TREE_METADATA, Files
from embtool.rows.readers import MemoryRows, RowReader
from embtool.storage.interface import Blob, MemoryBlob
from embtool.tables.dtypes import raw_bytes
from embtool.tables.table import Table
from embtool.units import ceil_div


def carried(extras: Extras) -> dict[str, CarriedArray]:
    return {
        key: CarriedArray(
            array.shape,
            array.dtype.name if array.dtype else array.stored_dtype,
            functools.partial(zarr.along_first_axis, array) if array.readable_dtype else None,
        )
        for key, (_, array) in _arrays(extras).items()
    }


def with_carried(extras: Extras, arrays: Mapping[str, CarriedArray]) -> Extras:
    """The step counter stays, as it must agree with the name of the step's directory."""
    changes = [
        (array, values())
        for key, (leaf, array) in _arrays(extras).items()
        if key in arrays and (values := arrays[key].values) and not _counts_steps(leaf, array)
    ]
    return _with_values(extras, changes)


def keys_of(table: Table) -> list[str]:
    return [key for leaf in Origin.of(table).leaves for key in (leaf.name, leaf.path)]


def at_step(source: Source, step: int) -> Source:
    """The source with this step in its tables, its directory's name and its trainer's counters."""
    source = source.with_tables(table.with_spec(step=step) for table in source.tables.values())
    if (extras := source.extras_of(FORMAT_NAME)) is None:
        return source
    changes = []
    for leaf, array in _arrays(extras).values():
        if array.dtype and _counts_steps(leaf, array):
            if array.dtype.kind in "iu" and step > np.iinfo(array.dtype).max:
                raise BadInput(
                    f"step {step:,} does not fit the counter {leaf.name!r}, which is {array.dtype}."
                )
            changes.append((array, MemoryRows(np.array([step], array.dtype))))
    origin = replace(unpack(extras)[0], number=step, steps=step)
    return replace(source, extras=(replace(_with_values(extras, changes), about=asdict(origin)),))


def _counts_steps(leaf: Leaf, array: zarr.Array) -> bool:
    """Keras's optimizer and each SparseCore layer of keras-rs have a counter of their own."""
    return is_counter(leaf, array) or (leaf.names[-1:] == ("iteration",) and not array.shape)


def _arrays(extras: Extras) -> dict[str, tuple[Leaf, zarr.Array]]:
    """A key is the leaf's name, or its path where several items have that name."""
    taken, files = set(extras.about["taken"]), _files(extras)
    stored: dict[Leaf, bool] = {}  # Whether its item says that it stored every chunk.
    for item in items_of(files):
        tree = json.loads(files[join(item, TREE_METADATA)].whole())
        complete = bool(tree.get("store_array_data_equal_to_fill_value"))
        for entry in filter(stores_array, tree["tree_metadata"].values()):
            stored[Leaf.from_entry(item, entry)] = complete
    names = Counter(leaf.name for leaf in stored)
    return {
        leaf.name if leaf.name and names[leaf.name] == 1 else leaf.path: (
            leaf,
            zarr.Array.open(files, leaf.path, f"carried array {leaf.path!r}", complete),
        )
        for leaf, complete in stored.items()
        if leaf.path not in taken
    }


def _files(extras: Extras) -> Files:
    return {path: _Bytes(reader, path) for path, reader in unpack(extras)[1].items()}


def _with_values(extras: Extras, changes: Sequence[tuple[zarr.Array, RowReader]]) -> Extras:
    """Each of these arrays becomes one uncompressed chunk."""
    files = outside(_files(extras), {array.grid.key for array, _ in changes})
    for array, values in changes:
        grid = replace(array.grid, file_shape=array.shape, separator="/" if array.grid.v3 else ".")
        text = zarr.metadata_text(grid, values.row_type.dtype)
        files[grid.metadata_path] = MemoryBlob(text, grid.metadata_path)
        files[grid.path((0,) * len(grid.shape))] = _Bytes(values, grid.key)
    return replace(extras, blobs={**extras.blobs, **pack(unpack(extras)[0], files).blobs})


class _Bytes(Blob):
    """A reader's rows, back to back."""

    def __init__(self, rows: RowReader, name: str) -> None:
        self.name, self.size, self._rows = name, rows.rows * rows.row_type.nbytes, rows
        self.costs = rows.costs

    def read_extents(self, offsets: Iterable[int], sizes: Iterable[int], out: memoryview) -> None:
        row_bytes = self._rows.row_type.nbytes
        for offset, size in zip(offsets, sizes, strict=True):
            if offset + size > self.size:
                raise self.cut_short()
            first, skipped = divmod(offset, row_bytes)
            rows = self._rows.slice(first, ceil_div(offset + size, row_bytes))
            out[:size] = raw_bytes(rows)[skipped : skipped + size]
            out = out[size:]
