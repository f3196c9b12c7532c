"""One plain HDF5 file: a group for each table, with its settings, keys and statistics."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from embtool.containers import hdf5
from embtool.containers.arrays import StoredArray
from embtool.containers.detect import Container
from embtool.containers.hdf5_arrays import group_paths, stored_arrays, tiles
from embtool.containers.kinds import Kind
from embtool.engine.group import Group
from embtool.engine.plan import Transfer
from embtool.engine.sink import Sink
from embtool.engine.source import Keys, Source, SourceTable
from embtool.errors import BadInput
from embtool.formats.arrays.details import details_text, parse_details, with_details
from embtool.formats.arrays.tables import file_source
from embtool.formats.interface import Destination, Format, Hints
from embtool.formats.metadata import reading_back
from embtool.layout.layout import Layout, layout_from_json, layout_to_json
from embtool.layout.placement import Block
from embtool.rows.readers import RowReader
from embtool.rows.sorting.key_lists import KeyList, in_batches
from embtool.storage.blobs import CHUNK_BYTES
from embtool.storage.location import Location
from embtool.tables.dtypes import raw_bytes
from embtool.tables.statistics import Sheet
from embtool.tables.table import PARAMETERS, RowType

if TYPE_CHECKING:
    import h5py

_STATISTICS = "_fdo"
_KEYS = "keys"
_DETAILS = "embtool"
_STACKS = "embtool_stacks"
_MOST_TEXTS = 512  # In one read, where their lengths are not known before.
_TEXT_POINTER_BYTES = 16


def _read(container: Container, hints: Hints) -> Source:
    path = container.file()
    with hdf5.open_hdf5(path.open()) as file:
        members = hdf5.members(file, path)
        arrays = stored_arrays(path, members)
        keyed = {key for key, array in arrays.items() if _holds_keys(key, array, arrays)}
        values = {
            key: array
            for key, array in arrays.items()
            if key not in keyed and not key.startswith(f"{_STATISTICS}/")
        }
        source = file_source(container, FORMAT.name, values)
        tables = [
            _described(table, path, members, keyed) if f"{name}/{PARAMETERS}" in members else table
            for name, table in source.tables.items()
        ]
        stacks = hdf5.text_attribute(file, _STACKS)
        layout = layout_from_json(json.loads(stacks)) if stacks else None
    return replace(
        source.with_tables(tables), layout=layout, sheets=functools.partial(_sheets, path)
    )


def _holds_keys(key: str, array: StoredArray, arrays: Mapping[str, StoredArray]) -> bool:
    group, _, last = key.rpartition("/")
    parameters = arrays.get(f"{group}/{PARAMETERS}")
    is_text = last == _KEYS and array.dtype.kind in "SO"
    return is_text and parameters is not None and array.shape == parameters.shape[:1]


def _described(
    table: SourceTable, path: Location, members: hdf5.Members, keyed: set[str]
) -> SourceTable:
    group = table.spec.name
    if (key := f"{group}/{_KEYS}") in keyed:
        checked = functools.cache(functools.partial(_checked_keys, path, key))
        table = replace(table, keys=lambda: checked().batches())
    table = table.with_spec(name=hdf5.text_attribute(members[group], "table_name") or group)
    return with_details(table, hdf5.text_attribute(members[group], _DETAILS), path)


def _checked_keys(path: Location, key: str) -> KeyList:
    try:
        keys = KeyList(in_batches(item.decode() for item in _read_keys(path, key)))
    except (UnicodeDecodeError, AttributeError):
        raise BadInput(f"{path}: {key!r} must hold UTF-8 text.") from None
    if repeat := keys.first_repeat():
        raise BadInput(
            f"{path}: {key!r} gives rows {repeat[1]} and {repeat[2]} the same key, "
            f"{repeat[0][:60]!r}. A key names one row."
        )
    return keys


def _read_keys(path: Location, key: str) -> Iterator[bytes]:
    """Keys of variable length are read a few at a time, and fewer after long ones."""
    import h5py

    with hdf5.open_hdf5(path.open()) as file:
        # With a whole chunk in the cache, it is decoded once however many reads it takes.
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        access.set_chunk_cache(1, _TEXT_POINTER_BYTES * (file[key].chunks or (1,))[0], 1)
        dataset, count = h5py.Dataset(h5py.h5d.open(file.id, key.encode(), access)), 1
        for (tile,) in tiles(dataset, f"{path}: {key!r}"):
            start, stop = tile.start, min(tile.stop, len(dataset))
            if not dataset.dtype.hasobject:
                yield from dataset[tile]
                continue
            while start < stop:
                keys = dataset[start : min(start + count, stop)].tolist()
                yield from keys
                start += len(keys)
                fitting = CHUNK_BYTES // max(1, *map(len, keys))
                count = max(1, min(2 * count, fitting, _MOST_TEXTS))


def _sheets(path: Location) -> list[Sheet]:
    with hdf5.open_hdf5(path.open()) as file:
        return [hdf5.read_sheet(group) for group in file.get(_STATISTICS, {}).values()]


class ArraysWriter(Sink):
    """Writes each reader as the dataset at its path. `describe` adds the attributes."""

    def __init__(
        self,
        readers: Mapping[str, RowReader],
        destination: Destination,
        describe: Callable[["h5py.File"], None],
    ) -> None:
        self.outputs = [destination.file()]
        self._file = hdf5.FlatFile(self.outputs[0].staging)
        self._datasets = {key: (reader.rows, reader.row_type) for key, reader in readers.items()}
        self._describe = describe
        self.transfers = [
            Transfer.in_id_order([reader], functools.partial(self._write, key))
            for key, reader in readers.items()
        ]
        self.nbytes = sum(transfer.nbytes for transfer in self.transfers)

    def begin(self, group: Group) -> None:
        self._file.create(self._datasets, self._describe)

    def _write(self, key: str, block: Block, values: list[np.ndarray]) -> None:
        self._file.write(key, block.start, raw_bytes(values[0]))


class _Writer(ArraysWriter):
    def __init__(self, source: Source, destination: Destination) -> None:
        self._source = source
        self._groups = group_paths(source.specs, reserved=(_STATISTICS,))
        readers: dict[str, RowReader] = {}
        for name, table in source.tables.items():
            readers |= {f"{self._groups[name]}/{key}": item for key, item in table.readers.items()}
            if table.keys and _KEYS in table.readers:
                raise BadInput(
                    f"table {name!r} has keys and a slot named {_KEYS!r}, which collide."
                )
        with reading_back(destination.path):
            for name, spec in source.specs.items():
                np.uint64(spec.step)  # An attribute holds no larger number.
                parse_details(details_text(spec), name, "it")
        super().__init__(readers, destination, self._add_details)

    def begin(self, group: Group) -> None:
        for name, table in self._source.tables.items():
            if table.keys:
                row_type = RowType(_key_type(table.keys, name), ())
                self._datasets[f"{self._groups[name]}/{_KEYS}"] = table.spec.rows, row_type
        super().begin(group)

    def _add_details(self, file: "h5py.File") -> None:
        for name, spec in self._source.specs.items():
            attributes = {"table_name": name, "step": spec.step, _DETAILS: details_text(spec)}
            file.require_group(self._groups[name]).attrs.update(attributes)
        for number, sheet in enumerate(self._source.sheets()):
            hdf5.write_sheet(file.create_group(f"{_STATISTICS}/{number:08d}"), sheet)
        if (layout := self._source.layout) and layout.stacks:
            unsharded = Layout(batch_size=layout.batch_size, stacks=layout.stacks)
            file.attrs[_STACKS] = json.dumps(layout_to_json(unsharded))

    def finish(self, group: Group) -> None:
        for name, table in self._source.tables.items():
            if table.keys:
                path = f"{self._groups[name]}/{_KEYS}"
                keys = itertools.chain.from_iterable(table.keys())
                dtype = self._datasets[path][1].dtype
                count = max(1, CHUNK_BYTES // dtype.itemsize)
                for row in range(0, table.spec.rows, count):
                    batch = [key.encode() for key in itertools.islice(keys, count)]
                    self._file.write(path, row, np.array(batch, dtype).tobytes())


def _key_type(keys: Keys, table: str) -> np.dtype:
    """Keys have a fixed width, since only then can they be written in a stream."""
    import h5py

    longest = 1
    for key in itertools.chain.from_iterable(keys()):
        if "\0" in key:
            raise BadInput(f"table {table!r}: HDF5 cannot hold the key {key!r}, which has a NUL.")
        longest = max(longest, len(key.encode()))
    return h5py.string_dtype("utf-8", longest)


FORMAT = Format(
    "h5",
    {Kind.HDF5},
    _read,
    _Writer,
    (".h5", ".hdf5"),
    has_keys=True,
    has_scales=True,
)
