"""Shard files: for each shard, the operands of the `LoadTPUEmbedding...Parameters` ops.

A source is all of its tables' shards, each exactly once, in any order.
"""

import fnmatch
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING

import numpy as np

from embtool.containers import hdf5
from embtool.containers.detect import Container
from embtool.containers.hdf5_arrays import group_paths, stored_arrays
from embtool.containers.kinds import Kind
from embtool.engine.group import Group
from embtool.engine.plan import Transfer
from embtool.engine.sink import Sink
from embtool.engine.source import ANY_SHARD, Source, SourceTable, by_name
from embtool.errors import BadInput, BrokenSource, listed
from embtool.formats.arrays.details import details_text, with_details
from embtool.formats.arrays.tables import check_slot_shape
from embtool.formats.interface import Destination, Format, Hints, named_together
from embtool.formats.metadata import reading_back
from embtool.layout.layout import SPARSECORE, Layout, Stack, layout_from_json, layout_to_json
from embtool.layout.placement import Block
from embtool.rows.readers import RowReader
from embtool.rows.sharded import ShardedRows, write_slabs
from embtool.storage.blobs import MemoryBlob
from embtool.storage.interface import Key
from embtool.storage.location import Location
from embtool.storage.scratch import ScratchStore
from embtool.tables.ids import spans
from embtool.tables.table import PARAMETERS, RowType, Table

if TYPE_CHECKING:
    import h5py

_PATTERN = "shard-*-of-*.h5"
_DETAILS, _LAYOUT, _IDENTITY = "embtool", "embtool_layout", "embtool_source"
_OVERHEAD_BYTES = 4096  # For each table in each file, roughly.


@dataclass(frozen=True)
class _Header:
    """What every shard of a table must agree on."""

    num_shards: int
    strategy: str
    rotation: int
    rows: int
    step: int
    table_id: int
    config: bytes
    arrays: Mapping[str, RowType]


@dataclass(frozen=True)
class _ShardFile:
    path: Location
    shard: int
    identity: str | None
    layout: str | None
    headers: Mapping[str, _Header]
    details: Mapping[str, str | None]
    readers: Mapping[str, Mapping[str, RowReader]]


def _claims(container: Container) -> bool:
    if container.kind is Kind.FOLDER:
        return bool(fnmatch.filter(container.names, _PATTERN))
    with hdf5.open_hdf5(container.file().open()) as file:
        return _LAYOUT in file.attrs or bool(_table_groups(hdf5.members(file, container.name)))


def _files_in(folder: Location) -> list[Location]:
    return [folder / name for name in fnmatch.filter(folder.names(), _PATTERN)]


def _table_groups(members: hdf5.Members) -> list[str]:
    return [
        key
        for key, item in members.items()
        if f"{key}/{PARAMETERS}" in members and {"num_shards", "shard_id"} <= item.attrs.keys()
    ]


def _read_files(paths: Sequence[Location], hints: Hints) -> Source:
    name = named_together(paths)
    files: dict[int, _ShardFile] = {}
    first, only = None, None if hints.shard == ANY_SHARD else hints.shard
    for path in (one for item in paths for one in _files_in(item) or [item]):
        file = _open(path)
        first = first or file
        _check_belongs(file, first, alone=only is not None)
        if file.shard in files:
            raise BrokenSource(
                f"{path} repeats shard {file.shard}, as in {files[file.shard].path}."
            )
        files[file.shard] = replace(file, headers={}, details={}, layout=None)
    assert first is not None
    layout = _layout(first)
    if hints.shard == ANY_SHARD and list(paths) == [first.path] and layout.shards > 1:
        only = first.shard
    wanted = range(layout.shards) if only is None else [only]
    if missing := [shard for shard in wanted if shard not in files]:
        raise BrokenSource(
            f"{name}: the shard files of {listed(map(repr, first.headers), 3)} are incomplete: "
            f"of {layout.shards} shards, these are missing: {listed(missing)}."
        )
    tables = [_table(table, first, files, layout) for table in first.headers]
    return Source(name, "shards", tuple(paths), by_name(tables), layout, only_shard=only)


def _open(path: Location) -> _ShardFile:
    with hdf5.open_hdf5(path.open()) as file:
        members = hdf5.members(file, path)
        arrays: dict[str, dict[str, RowReader]] = {key: {} for key in _table_groups(members)}
        for key, array in stored_arrays(path, members).items():
            group, _, last = key.rpartition("/")
            if group in arrays and array.shape:
                arrays[group][last] = array.rows(1)
        names = {key: hdf5.text_attribute(members[key], "table_name") or key for key in arrays}
        shards = {int(members[key].attrs["shard_id"]) for key in arrays}
        if len(shards) != 1:
            raise BrokenSource(f"{path} is not a shard file: its tables need one shard_id.")
        return _ShardFile(
            path,
            shards.pop(),
            hdf5.text_attribute(file, _IDENTITY),
            hdf5.text_attribute(file, _LAYOUT),
            {names[key]: _header(members[key], arrays[key], path) for key in arrays},
            {names[key]: hdf5.text_attribute(members[key], _DETAILS) for key in arrays},
            {names[key]: readers for key, readers in arrays.items()},
        )


def _header(group: "h5py.Group", readers: Mapping[str, RowReader], path: Location) -> _Header:
    attributes = group.attrs
    if absent := [name for name in ("strategy", "rows") if name not in attributes]:
        raise BadInput(
            f"{path}: {group.name} has no attribute {listed(absent)}, so its rows' ids are unknown."
        )
    config = attributes.get("config", b"")
    if isinstance(config, np.ndarray | np.void):
        config = config.tobytes()
    return _Header(
        int(attributes["num_shards"]),
        hdf5.text_attribute(group, "strategy") or "",
        int(attributes.get("rotation", 0)),
        int(attributes["rows"]),
        int(attributes.get("step", 0)),
        int(attributes.get("table_id", -1)),
        config.encode(errors="surrogateescape") if isinstance(config, str) else bytes(config),
        {array: reader.row_type for array, reader in readers.items()},
    )


def _check_belongs(file: _ShardFile, first: _ShardFile, alone: bool) -> None:
    """With `alone`, only one shard will be read, so the files may be of different times."""
    foreign = f"{file.path} does not belong with {first.path}"
    if file.headers.keys() != first.headers.keys():
        raise BrokenSource(
            f"{foreign}: it holds {listed(file.headers)}, not {listed(first.headers)}."
        )
    for table, header in file.headers.items():
        if not 0 <= file.shard < header.num_shards:
            raise BrokenSource(
                f"{file.path}: there is no shard {file.shard} of {header.num_shards}."
            )
        for name in (item.name for item in fields(header) if not (alone and item.name == "step")):
            here, there = getattr(header, name), getattr(first.headers[table], name)
            if here != there:
                values = f" ({here}, not {there})" if isinstance(here, int | str) else ""
                raise BrokenSource(f"{foreign}: table {table!r} differs in {name}{values}.")
    if not alone and file.identity and first.identity and file.identity != first.identity:
        raise BrokenSource(f"{foreign}: they were written from different sources or versions.")


def _layout(file: _ShardFile) -> Layout:
    """The attributes say where rows lie. Hosts and stacks are as recorded, if that agrees."""
    kinds = {(header.strategy, header.num_shards) for header in file.headers.values()}
    if len(kinds) > 1:
        raise BadInput(f"{file.path}: its tables differ in strategy or num_shards.")
    layout = Layout(*kinds.pop())
    rotations = {name: header.rotation % layout.shards for name, header in file.headers.items()}
    if layout.strategy != SPARSECORE:
        if any(rotations.values()):
            raise BadInput(f"{file.path}: a {layout.strategy} layout has no rotation.")
        rotations = {}
    stacks = tuple(Stack(name, (name,), (turn,)) for name, turn in rotations.items() if turn)
    try:
        recorded = layout_from_json(json.loads(file.layout or ""))
        agrees = (recorded.strategy, recorded.shards) == (layout.strategy, layout.shards) and all(
            (stack := recorded.stack_of(name)).rotations[stack.tables.index(name)] == turn
            for name, turn in rotations.items()
        )
    except (ValueError, KeyError, TypeError, IndexError):
        agrees = False
    return recorded if agrees else replace(layout, stacks=stacks)


def _table(
    name: str, first: _ShardFile, files: Mapping[int, _ShardFile], layout: Layout
) -> SourceTable:
    header = first.headers[name]
    order = sorted(header.arrays, key=lambda array: array != PARAMETERS)
    table = SourceTable.of(name, {array: first.readers[name][array] for array in order})
    placement = layout.placement(replace(table.spec, rows=header.rows))
    for shard, file in files.items():
        expected = placement.shard_rows(shard)
        for array, reader in file.readers[name].items():
            what = f"{file.path}: table {name!r}: {array!r}"
            if reader.rows not in (expected, max(1, expected)):
                raise BrokenSource(
                    f"{what} has {reader.rows} rows, but this shard holds {expected}."
                )
            check_slot_shape(
                (reader.rows, *reader.row_type.shape), (reader.rows, table.spec.dim), what, array
            )

    def joined(array: str) -> RowReader:
        return ShardedRows(
            placement,
            header.arrays[array],
            lambda shard: (shard, shard * 0),
            lambda shard: files[shard].readers[name][array],
            costs=first.readers[name][array].costs,
        )

    table = table.with_readers({array: joined(array) for array in order})
    table = with_details(table, first.details[name], first.path)
    return table.with_spec(step=header.step, table_id=header.table_id, config=header.config)


class ShardWriter(Sink):
    divisible = resumable = True

    def __init__(self, source: Source, destination: Destination) -> None:
        self._source = source
        self._layout = layout = destination.layout
        self._groups = group_paths(source.specs)
        shards = sorted(set(destination.shards)) or range(layout.shards)
        for shard in shards:
            layout.check_shard(shard)
        names = {shard: f"shard-{shard:05d}-of-{layout.shards:05d}.h5" for shard in shards}
        if destination.shards:  # These join whatever shards the directory has already.
            self.outputs = [destination.file(destination.path / name) for name in names.values()]
            paths = {shard: item.staging for shard, item in zip(names, self.outputs, strict=True)}
        else:
            self.outputs = [destination.folder()]
            paths = {shard: self.outputs[0].staging / name for shard, name in names.items()}
            self.outputs[0].marks = [paths[0]]
        self._files = {shard: hdf5.FlatFile(path) for shard, path in paths.items()}
        runs = spans(np.diff(shards, prepend=-2) != 1)
        self.transfers = [
            Transfer(
                [reader],
                functools.partial(self._write, f"{self._groups[name]}/{array}"),
                layout.placement(table.spec),
                files=layout.shards,
                shards=range(shards[start], shards[stop - 1] + 1),
                path=paths.__getitem__,
            )
            for start, stop in runs
            for name, table in source.tables.items()
            for array, reader in table.readers.items()
        ]
        self.files = len(shards)
        self.nbytes = sum(item.nbytes for item in self.transfers)
        self.nbytes += self.files * len(source.tables) * _OVERHEAD_BYTES
        with reading_back(destination.path):
            self._read_back(shards[-1])

    def _read_back(self, shard: int) -> None:
        """Parse one file without its rows. The others differ only in their `shard_id`."""

        def fill(file: "h5py.File") -> None:
            self._describe(shard, file)
            for name, group in self._groups.items():
                for array, row in self._source.tables[name].spec.arrays.items():
                    hdf5.reserve(file, f"{group}/{array}", (0, *row.shape), row.dtype)

        blob = MemoryBlob(hdf5.build_skeleton(fill).whole(), "a shard file")
        file = _open(ScratchStore().add(Key(blob.name), blob))
        _layout(file)
        for name, table in self._source.tables.items():
            with_details(table, file.details[name], file.path)

    def begin(self, group: Group) -> None:
        mine = group.share(self._layout.shards)
        files = {shard: file for shard, file in self._files.items() if shard in mine}
        for shard, flat in files.items():
            datasets, empty = {}, []
            for name, spec in self._source.specs.items():
                rows = self._layout.placement(spec).shard_rows(shard)
                for array, row_type in spec.arrays.items():
                    key = f"{self._groups[name]}/{array}"
                    datasets[key] = max(1, rows), row_type
                    if not rows:  # The ops refuse an empty shard, so it gets one row of zeros.
                        empty.append(key)
            flat.create(datasets, functools.partial(self._describe, shard))
            for key in empty:
                flat.write(key, 0, bytes(datasets[key][1].nbytes))
        self.written_here = [flat.path for flat in files.values()]

    def _describe(self, shard: int, file: "h5py.File") -> None:
        file.attrs[_LAYOUT] = json.dumps(layout_to_json(self._layout))
        file.attrs[_IDENTITY] = self._source.identity
        for name, spec in self._source.specs.items():
            file.require_group(self._groups[name]).attrs.update(self._attributes(spec, shard))

    def _attributes(self, table: Table, shard: int) -> dict[str, object]:
        return {
            "table_name": table.name,
            "table_id": table.table_id,
            "num_shards": self._layout.shards,
            "shard_id": shard,
            "config": np.frombuffer(table.config, np.uint8),
            "strategy": self._layout.strategy,
            "rotation": self._layout.placement(table).rotation,
            "rows": table.rows,
            "step": table.step,
            _DETAILS: details_text(table),
        }

    def _write(self, key: str, block: Block, values: list[np.ndarray]) -> None:
        write_slabs(
            block, values[0], lambda shard, row, data: self._files[shard].write(key, row, data)
        )


FORMAT = Format(
    "shards",
    {Kind.HDF5, Kind.FOLDER},
    lambda container, hints: _read_files([container.file()], hints),
    ShardWriter,
    claims=_claims,
    family=lambda _: "shards",
    read_family=_read_files,
    has_layout=True,
)
