"""HDF5 datasets from outside as arrays, and table names as HDF5 paths."""

import math
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from embtool.core.dtypes import is_number, raw_bytes
from embtool.core.errors import BadInput, BrokenSource
from embtool.core.sizes import MIB
from embtool.core.tables import RowType, Table
from embtool.formats.arrays import array_in_file, check_fits, lazy_array
from embtool.formats.interface import StoredArray
from embtool.storage import fs, hdf5
from embtool.storage.files import File, Scratch

if TYPE_CHECKING:
    import h5py

_BAND_BYTES = 16 * MIB


def is_hdf5(path: Path, head: bytes) -> bool:
    """The signature may follow a user block, whose size is a power of two."""
    return any(head.startswith(hdf5.MAGIC, offset) for offset in (0, *(512 << n for n in range(7))))


def stored_arrays(
    source: Path | hdf5.Embedded, members: Mapping[str, Any]
) -> dict[str, StoredArray]:
    """The datasets among `hdf5.members`. They can be read after the file is closed."""
    import h5py

    if isinstance(source, Path):
        source = hdf5.Embedded(str(source), File(source), 0, source.stat().st_size)
    scratch = Scratch()
    return {
        key: _array(source, scratch, key, item)
        for key, item in members.items()
        if isinstance(item, h5py.Dataset) and item.shape is not None
    }


def _array(
    source: hdf5.Embedded, scratch: Scratch, key: str, dataset: "h5py.Dataset"
) -> StoredArray:
    import h5py

    shape, dtype, where = dataset.shape, hdf5.dataset_dtype(dataset), f"{source.name}: {key!r}"
    unwritten = math.prod(shape) > 0 and not dataset.id.get_storage_size()
    offset = dataset.id.get_offset()
    as_in_memory = is_number(dtype) and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
    if offset is not None and as_in_memory and not unwritten and dataset.dtype.isnative:
        check_fits(shape, dtype, source.size - offset, where)
        return array_in_file(source.file, source.start + offset, shape, dtype)
    native = dtype if dtype.isnative else dtype.newbyteorder("=")

    def unpack() -> StoredArray:
        if unwritten:
            raise BrokenSource(f"{where} has a shape, but its values were never written.")
        return array_in_file(scratch, _unpack(source, key, native, scratch), shape, native)

    return lazy_array(shape, native, unpack)


def _unpack(source: hdf5.Embedded, key: str, dtype: np.dtype, scratch: Scratch) -> int:
    """Copy a chunked or compressed dataset to scratch, decoding each chunk once."""
    with source.open() as file:
        dataset = file[key]
        shape, stored = dataset.shape, dataset.dtype.newbyteorder("=")
        fs.check_space(scratch.path, math.prod(shape) * dtype.itemsize)
        start = scratch.allocate(math.prod(shape) * dtype.itemsize)
        row_bytes = max(1, math.prod(shape[1:]) * dtype.itemsize)
        chunk_rows = dataset.chunks[0] if dataset.chunks else 1
        if chunk_rows * row_bytes > _BAND_BYTES and dataset.chunks and len(shape) > 1:
            scratch.write(start + shape[0] * row_bytes - 1, b"\0")
            for tile in dataset.iter_chunks():
                _place_tile(scratch, start, shape, tile, np.asarray(dataset[tile], stored))
            return start
        band = max(1, _BAND_BYTES // (chunk_rows * row_bytes)) * chunk_rows
        for row in range(0, shape[0], band):
            values = np.ascontiguousarray(dataset[row : row + band], stored)
            scratch.write(start + row * row_bytes, raw_bytes(values))
    return start


def _place_tile(
    scratch: Scratch,
    start: int,
    shape: tuple[int, ...],
    tile: tuple[slice, ...],
    values: np.ndarray,
) -> None:
    """Write a chunk that is narrower than its rows, a band of rows at a time."""
    if len(shape) > 2:
        plane_bytes = math.prod(shape[1:]) * values.itemsize
        for index, plane in enumerate(values, tile[0].start):
            _place_tile(scratch, start + index * plane_bytes, shape[1:], tile[1:], plane)
        return
    row_type = RowType(values.dtype, shape[1:])
    band = max(1, _BAND_BYTES // row_type.nbytes)
    for done in range(0, len(values), band):
        part, offset = values[done : done + band], start + (tile[0].start + done) * row_type.nbytes
        rows = row_type.empty(len(part))
        scratch.read_into(offset, raw_bytes(rows))
        rows[:, tile[1]] = part
        scratch.write(offset, raw_bytes(rows))


def group_paths(tables: Mapping[str, Table], reserved: tuple[str, ...] = ()) -> dict[str, str]:
    """A group for each table: its name, escaped only where HDF5 would read it otherwise."""
    paths = {
        name: urllib.parse.quote(name, safe="").replace(".", "%2E")
        if {"", ".", ".."} & set(name.split("/"))
        else name
        for name in tables
    }
    owners = dict.fromkeys(reserved, "embtool's own data")
    for name, table in tables.items():
        owners |= {f"{paths[name]}/{array}": f"table {name!r}" for array in (*table.arrays, "keys")}
    groups: dict[str, str] = {}
    for name, path in paths.items():
        steps = path.split("/")
        above = ("/".join(steps[:depth]) for depth in range(1, len(steps) + 1))
        other = groups.get(path) or next((owners[item] for item in above if item in owners), None)
        if other:
            raise BadInput(
                f"table {name!r} would collide with {other} in an HDF5 file. "
                "Give it another name with --rename OLD=NEW."
            )
        groups[path] = f"table {name!r}"
    return paths
