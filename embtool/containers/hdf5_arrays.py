"""HDF5 datasets from outside as arrays, and table names as HDF5 paths."""

import functools
import itertools
import math
import threading
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from embtool.containers import hdf5
from embtool.containers.arrays import StoredArray, array_in_file, check_fits, lazy_array
from embtool.errors import BadInput, BrokenSource, listed, log
from embtool.storage import unpacking
from embtool.storage.blobs import Blob
from embtool.storage.location import Location
from embtool.storage.scratch import Scratch
from embtool.tables.dtypes import is_number, raw_bytes
from embtool.tables.table import RowType, Table
from embtool.units import KIB, MIB, ceil_div, format_size

if TYPE_CHECKING:
    import h5py

_BAND_BYTES = 16 * MIB
_NARROW_ROW_BYTES = 16 * KIB
_TEXT_BYTES = 256  # What a string of variable length is taken to cost.
_MOST_CHUNKS = 256  # In one read. HDF5 spends 6 kB on each, however small it is.
_unpacking = threading.Lock()  # h5py decodes on one thread anyway. This holds one tile at a time.


def hdf5_arrays(path: Location) -> dict[str, StoredArray]:
    with hdf5.open_hdf5(path.open()) as file:
        return stored_arrays(path, hdf5.members(file, path))


def stored_arrays(
    path: Location, members: hdf5.Members, extent: Blob | None = None
) -> dict[str, StoredArray]:
    """The datasets among `hdf5.members`. They can be read after the file is closed.

    extent: the HDF5 file's bytes, if it is a member of the archive at `path`.
    """
    import h5py

    extent = extent or path.open()
    return {
        key: _array(path, extent, key, item)
        for key, item in members.items()
        if isinstance(item, h5py.Dataset) and item.shape is not None
    }


def _array(path: Location, extent: Blob, key: str, dataset: "h5py.Dataset") -> StoredArray:
    import h5py

    shape, dtype = dataset.shape, hdf5.dataset_dtype(dataset)
    # Behind a user block, HDF5 gives an offset even for a dataset that has no storage.
    offset = (
        dataset.id.get_offset() if not dataset.chunks and dataset.id.get_storage_size() else None
    )
    as_in_memory = is_number(dtype) and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
    if offset is not None and as_in_memory and dataset.dtype.isnative:
        check_fits(shape, dtype, extent.size - offset, f"{path}: {key!r}")
        return array_in_file(extent, offset, shape, dtype)
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    unpack = functools.partial(_unpack, path, extent, key, native)
    return lazy_array(shape, native, unpack, Scratch.costs)


def _unpack(path: Location, extent: Blob, key: str, dtype: np.dtype) -> StoredArray:
    """Copy a chunked or compressed dataset to scratch, decoding each chunk once."""
    with _unpacking, hdf5.open_hdf5(extent, path) as file:
        dataset, where = file[key], f"{path}: {key!r}"
        shape, stored = dataset.shape, dataset.dtype.newbyteorder("=")
        _refuse_if_unwritten(dataset, where)
        size = math.prod(shape) * dtype.itemsize
        copy = unpacking.scratch_for(size)
        start = copy.reserve(size, where)
        _warn_of_unwritten_rows(dataset, where)
        copy.write(start + max(0, size - 1), b"\0"[:size])
        for tile in tiles(dataset, where):
            values = np.ascontiguousarray(_read(dataset, tile, where), stored)
            _place_tile(copy, start, shape, tile, values)
        return array_in_file(copy, start, shape, dtype)


def _read(dataset: "h5py.Dataset", tile: tuple[slice, ...], where: str) -> np.ndarray:
    """Read a tile. HDF5's own error for a filter that it lacks would not name the filter."""
    import h5py

    try:
        return dataset[tile]
    except OSError:
        properties = dataset.id.get_create_plist()
        filters = (properties.get_filter(index)[0] for index in range(properties.get_nfilters()))
        if lacking := [number for number in filters if not h5py.h5z.filter_avail(number)]:
            raise BadInput(
                f"{where} is compressed with HDF5 filter {listed(lacking)}, which needs a plugin. "
                "Set HDF5_PLUGIN_PATH to its directory, or save the file with gzip."
            ) from None
        raise


def _refuse_if_unwritten(dataset: "h5py.Dataset", where: str) -> None:
    """A dataset without any storage is whole only if its writer chose a fill value."""
    import h5py

    has_fill = (
        dataset.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    )
    if dataset.size and not dataset.id.get_storage_size() and not has_fill:
        raise BrokenSource(
            f"{where} has a shape, but its values were never written: "
            f"rows 0 to {(dataset.shape or (1,))[0] - 1} are missing."
        )


def _warn_of_unwritten_rows(dataset: "h5py.Dataset", where: str) -> None:
    """Nothing tells a writer that stopped from one that left rows at the fill value on purpose."""
    if dataset.shape and dataset.size and (runs := _unwritten_rows(dataset)):
        log.warning(
            f"{where}: chunks in rows {listed(f'{run[0]} to {run[-1]}' for run in runs)} were "
            f"never written. Their values are read as {dataset.fillvalue!s}, the fill value. "
            "Did its writer finish?"
        )


def _unwritten_rows(dataset: "h5py.Dataset") -> list[range]:
    """The runs of rows that lack a chunk."""
    rows, chunk = dataset.shape[0], dataset.chunks or dataset.shape
    starts = [range(0, size, step) for size, step in zip(dataset.shape, chunk, strict=True)]
    if not dataset.id.get_storage_size():
        return [range(rows)]
    if not dataset.chunks or dataset.id.get_num_chunks() == math.prod(map(len, starts)):
        return []
    runs: list[range] = []
    for row in starts[0]:
        if not all(_has_chunk(dataset, (row, *rest)) for rest in itertools.product(*starts[1:])):
            first = runs.pop().start if runs and runs[-1].stop == row else row
            runs.append(range(first, min(row + chunk[0], rows)))
    return runs


def _has_chunk(dataset: "h5py.Dataset", corner: tuple[int, ...]) -> bool:
    """Try to read it. HDF5's own list misplaces chunks if only a later axis is unlimited."""
    try:
        dataset.id.read_direct_chunk(corner, out=bytearray(1))
    except ValueError:  # It is there, and larger than the buffer.
        return True
    except (RuntimeError, OSError):
        return False
    return True


def tiles(dataset: "h5py.Dataset", where: str) -> Iterator[tuple[slice, ...]]:
    """Cut a dataset into parts that take little memory to read, and decode no chunk twice."""
    if not dataset.size:
        return
    tile = list(dataset.chunks or dataset.shape)
    itemsize = _TEXT_BYTES if dataset.dtype.hasobject else dataset.dtype.itemsize
    if dataset.id.get_create_plist().get_nfilters():
        size = math.prod(tile) * itemsize
        unpacking.check_memory(  # For the stored chunk, HDF5's decoded copy, and ours.
            min(size, dataset.id.get_storage_size()) + 2 * size,
            f"{where} has compressed chunks of {format_size(size)}, which HDF5 decodes whole",
            "Save it with smaller chunks",
        )
    else:  # HDF5 can read any part of a plain chunk.
        for axis in range(len(tile)):
            fitting = _BAND_BYTES // (math.prod(tile[axis + 1 :]) * itemsize)
            tile[axis] = max(1, min(tile[axis], fitting))
    room = max(1, min(_MOST_CHUNKS, _BAND_BYTES // (math.prod(tile) * itemsize)))
    for axis in reversed(range(len(tile))):
        times = min(room, ceil_div(dataset.shape[axis], tile[axis]))
        tile[axis] *= times
        room //= times
    starts = [range(0, size, step) for size, step in zip(dataset.shape, tile, strict=True)]
    for corner in itertools.product(*starts):
        yield tuple(slice(start, start + step) for start, step in zip(corner, tile, strict=True))


def _place_tile(
    copy: Scratch, origin: int, shape: tuple[int, ...], tile: tuple[slice, ...], values: np.ndarray
) -> None:
    """Write a tile into its place in `copy`, an array of `shape`."""
    row_type, first = RowType(values.dtype, shape[1:]), tile[0].start if tile else 0
    offset, size = first * row_type.nbytes, row_type.nbytes
    if values.shape[1:] == shape[1:]:
        copy.write(origin + offset, raw_bytes(values))
    elif len(shape) > 2 or size > _NARROW_ROW_BYTES:
        for index, row in enumerate(values):
            _place_tile(copy, origin + offset + index * size, shape[1:], tile[1:], row)
    else:  # Rewriting a band of narrow rows is faster than a write for each.
        band = max(1, _BAND_BYTES // size)
        for done in range(0, len(values), band):
            part, start = values[done : done + band], origin + offset + done * size
            rows = row_type.empty(len(part))
            copy.read_into(start, raw_bytes(rows))
            rows[:, tile[1]] = part
            copy.write(start, raw_bytes(rows))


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
