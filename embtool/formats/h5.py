"""One plain HDF5 file: a group for each table, with its settings, keys and statistics."""

import functools
import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from embtool.core.dtypes import raw_bytes
from embtool.core.errors import BadInput
from embtool.core.layout import Layout, layout_from_json, layout_to_json
from embtool.core.placement import Block
from embtool.core.sheets import Sheet
from embtool.core.tables import PARAMETERS
from embtool.engine.group import Group
from embtool.engine.key_lists import KEY_BATCH, KeyList
from embtool.engine.plan import Transfer
from embtool.engine.sink import Sink
from embtool.engine.source import Keys, Source, SourceTable
from embtool.formats.arrays import source_from_arrays
from embtool.formats.details import details_text, with_details
from embtool.formats.hdf5_arrays import group_paths, is_hdf5, stored_arrays, tiles
from embtool.formats.interface import Destination, Format, Hints, StoredArray
from embtool.storage import hdf5
from embtool.storage.files import CHUNK_BYTES, File

if TYPE_CHECKING:
    import h5py

_STATISTICS = "_fdo"
_KEYS = "keys"
_DETAILS = "embtool"
_STACKS = "embtool_stacks"


def _arrays(path: Path) -> dict[str, StoredArray]:
    with hdf5.open_hdf5(path) as file:
        return stored_arrays(path, hdf5.members(file, path))


def _read(path: Path, hints: Hints) -> Source:
    with hdf5.open_hdf5(path) as file:
        members = hdf5.members(file, path)
        arrays = stored_arrays(path, members)
        keyed = {key for key, array in arrays.items() if _holds_keys(key, array, arrays)}
        values = {
            key: array
            for key, array in arrays.items()
            if key not in keyed and not key.startswith(f"{_STATISTICS}/")
        }
        source = source_from_arrays(path, FORMAT.name, values)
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
    table: SourceTable, path: Path, members: hdf5.Members, keyed: set[str]
) -> SourceTable:
    group = table.spec.name
    if (key := f"{group}/{_KEYS}") in keyed:
        checked = functools.cache(functools.partial(_checked_keys, path, key))
        table = replace(table, keys=lambda: checked().batches())
    table = table.with_spec(name=hdf5.text_attribute(members[group], "table_name") or group)
    return with_details(table, hdf5.text_attribute(members[group], _DETAILS), path)


def _checked_keys(path: Path, key: str) -> KeyList:
    try:
        keys = KeyList([item.decode() for item in batch] for batch in _read_keys(path, key))
    except (UnicodeDecodeError, AttributeError):
        raise BadInput(f"{path}: {key!r} must hold UTF-8 text.") from None
    if repeat := keys.first_repeat():
        raise BadInput(
            f"{path}: {key!r} gives rows {repeat[1]} and {repeat[2]} the same key, "
            f"{repeat[0][:60]!r}. A key names one row."
        )
    return keys


def _read_keys(path: Path, key: str) -> Iterator[list[bytes]]:
    with hdf5.open_hdf5(path) as file:
        dataset = file[key]
        for tile in tiles(dataset, f"{path}: {key!r}"):
            keys = dataset[tile]
            for start in range(0, len(keys), KEY_BATCH):
                yield keys[start : start + KEY_BATCH].tolist()


def _sheets(path: Path) -> list[Sheet]:
    with hdf5.open_hdf5(path) as file:
        return [hdf5.read_sheet(group) for group in file.get(_STATISTICS, {}).values()]


class _Writer(Sink):
    def __init__(self, source: Source, destination: Destination) -> None:
        self._source = source
        self._groups = group_paths(source.specs, reserved=(_STATISTICS,))
        self._file = File(destination.output().staging, writable=True)
        self._offsets: dict[tuple[str, str], int] = {}
        self._key_types: dict[str, np.dtype] = {}
        self.transfers = [
            Transfer.in_id_order([reader], functools.partial(self._write, name, array))
            for name, table in source.tables.items()
            for array, reader in table.readers.items()
        ]
        self.nbytes = sum(transfer.nbytes for transfer in self.transfers)
        for name, table in source.tables.items():
            if table.keys and _KEYS in table.readers:
                raise BadInput(
                    f"table {name!r} has keys and a slot named {_KEYS!r}, which collide."
                )

    def begin(self, group: Group) -> None:
        skeleton = hdf5.build_skeleton(self._lay_out)
        self._file.create(skeleton.size, skeleton.pieces)

    def _lay_out(self, file: "h5py.File") -> None:
        for name, table in self._source.tables.items():
            group, spec = file.require_group(self._groups[name]), table.spec
            group.attrs.update(
                {"table_name": name, "step": spec.step, _DETAILS: details_text(spec)}
            )
            for array, row in spec.arrays.items():
                shape = (spec.rows, *row.shape)
                self._offsets[name, array] = hdf5.reserve(group, array, shape, row.dtype)
            if table.keys:
                self._key_types[name] = dtype = _key_type(table.keys, name)
                self._offsets[name, _KEYS] = hdf5.reserve(group, _KEYS, (spec.rows,), dtype)
        for number, sheet in enumerate(self._source.sheets()):
            hdf5.write_sheet(file.create_group(f"{_STATISTICS}/{number:08d}"), sheet)
        if (layout := self._source.layout) and layout.stacks:
            unsharded = Layout(batch_size=layout.batch_size, stacks=layout.stacks)
            file.attrs[_STACKS] = json.dumps(layout_to_json(unsharded))

    def _write(self, name: str, array: str, block: Block, values: list[np.ndarray]) -> None:
        offset = self._offsets[name, array] + block.start * values[0][:1].nbytes
        self._file.write(offset, raw_bytes(values[0]))

    def finish(self, group: Group) -> None:
        for name, table in self._source.tables.items():
            if table.keys:
                dtype, offset = self._key_types[name], self._offsets[name, _KEYS]
                keys = itertools.chain.from_iterable(table.keys())
                while batch := list(itertools.islice(keys, max(1, CHUNK_BYTES // dtype.itemsize))):
                    data = np.array([key.encode() for key in batch], dtype).tobytes()
                    self._file.write(offset, data)
                    offset += len(data)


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
    "h5", is_hdf5, _read, _Writer, (".h5", ".hdf5"), arrays=_arrays, has_keys=True, has_scales=True
)
