"""Per-shard arrays, as the Retrieve ops give them: one plain file for each `{shard}`."""

import functools
import glob
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from embtool.containers.arrays import StoredArray, array_in_file
from embtool.containers.detect import Container, open_container
from embtool.containers.kinds import Kind
from embtool.containers.options import NO_OPTIONS, RecordOptions
from embtool.engine.group import ALONE, Group
from embtool.engine.plan import Plan, Transfer
from embtool.engine.run import Run
from embtool.engine.shard_copies import ShardCopies
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.errors import BadInput, BrokenSource, listed, log
from embtool.formats import records
from embtool.formats.arrays.tables import source_from_arrays
from embtool.formats.catalog import format_to_write, open_arrays
from embtool.formats.interface import Destination, Format, Hints
from embtool.layout.layout import Layout
from embtool.layout.placement import Block, Placement
from embtool.layout.target import SourceLayout
from embtool.rows.readers import RowReader
from embtool.rows.sharded import ShardedRows
from embtool.storage.interface import Key
from embtool.storage.journal import Journal
from embtool.storage.location import Location
from embtool.storage.scratch import Scratch
from embtool.tables.dtypes import raw_bytes
from embtool.tables.table import PARAMETERS

_PLACEHOLDER = re.compile(r"\{shard(?::0?([0-9])d?)?\}")
NAME = "per-shard"


def is_pattern(path: Location) -> bool:
    return _PLACEHOLDER.search(str(path)) is not None


def _find(pattern: Location) -> list[Location]:
    """The files by number, so that `host10` follows `host9`. Zeros in front do not matter."""
    parts = _PLACEHOLDER.split(str(pattern))[::2]
    matcher = re.compile("([0-9]+)".join(map(re.escape, parts)))
    found: dict[int, Location] = {}
    for file in pattern.at(Key("[0-9]*".join(map(glob.escape, parts)))).glob():
        match = matcher.fullmatch(str(file))
        if match and len(numbers := set(map(int, match.groups()))) == 1:
            if (shard := numbers.pop()) in found:
                raise BrokenSource(f"{found[shard]} and {file} are both shard {shard}.")
            found[shard] = file
    if not found:
        raise BadInput(f"no file matches {pattern}.")
    if missing := [shard for shard in range(len(found)) if shard not in found]:
        raise BrokenSource(
            f"{pattern}: the files go up to shard {max(found)}, but shard {missing[0]} is missing."
        )
    return [found[shard] for shard in range(len(found))]


def sharded_arrays(
    pattern: Location, hint: SourceLayout | None, options: RecordOptions = NO_OPTIONS
) -> tuple[dict[str, StoredArray], Layout, list[Location]]:
    """The files' arrays joined in id order, their layout, and the files."""
    paths = _find(pattern)
    if hint is None:
        raise BadInput(
            f"{pattern}: per-shard arrays do not record which ids they hold. "
            "Pass --source-layout div, mod or a topology."
        )
    layout = hint.layout(len(paths), pattern)
    scratch = functools.cache(Scratch)  # One for all, since there may be thousands of files.
    shards = [_shard_arrays(path, options, scratch) for path in paths]
    for path, arrays in zip(paths, shards, strict=True):
        if arrays.keys() != shards[0].keys():
            raise BrokenSource(
                f"{path} holds {listed(arrays)}, but {paths[0]} {listed(shards[0])}."
            )
    joined = {
        key: _joined([arrays[key] for arrays in shards], layout, paths, key)
        for key, array in shards[0].items()
        if array.shape
    }
    return joined, layout, paths


def _shard_arrays(
    path: Location, options: RecordOptions, scratch: Callable[[], Scratch]
) -> Mapping[str, StoredArray]:
    with open_container(path, options) as container:
        if any(container.kind in item.kinds for item in records.FORMATS):
            return _decoded_arrays(container, scratch())
    arrays = open_arrays(path)
    return {PARAMETERS: arrays[path.key.stem]} if list(arrays) == [path.key.stem] else arrays


def _decoded_arrays(container: Container, scratch: Scratch) -> dict[str, StoredArray]:
    """The arrays of a file with a record for each of one shard's rows, as copies in scratch."""
    from embtool.formats.records.reading import read_table

    source = read_table(container, NAME)
    ((name, table),) = source.tables.items()
    # word2vec and GloVe need keys, so they are written with the rows' numbers as such.
    keys = itertools.chain.from_iterable(table.keys() if table.keys else ())
    if any(key != str(number) for number, key in enumerate(keys)):
        raise BadInput(
            f"{container.name} has keys, which per-shard arrays cannot keep. To read the files "
            "as parts of one table, put * in place of {shard}."
        )
    arrays = {}
    for array, reader in table.readers.items():
        start, row = scratch.size, reader.row_type
        for chunk in reader.chunks():
            scratch.append(raw_bytes(chunk))
        key = array if source.unnamed else f"{name}/{array}"
        arrays[key] = array_in_file(scratch, start, (reader.rows, *row.shape), row.dtype)
    return arrays


def _joined(
    parts: Sequence[StoredArray], layout: Layout, paths: Sequence[Location], key: str
) -> StoredArray:
    first = parts[0]
    for path, part in zip(paths, parts, strict=True):
        if not part.shape or (part.shape[1:], part.dtype.name) != (
            first.shape[1:],
            first.dtype.name,
        ):
            raise BrokenSource(f"{path}: {key!r} is {part}, but in {paths[0]} it is {first}.")
    placement = Placement(sum(part.shape[0] for part in parts), layout.shards, layout.interleaved)

    def rows(lead: int) -> RowReader:
        for shard, (path, part) in enumerate(zip(paths, parts, strict=True)):
            if part.shape[0] != placement.shard_rows(shard):
                raise BrokenSource(
                    f"{path}: {key!r} has {part.shape[0]} rows, but of {placement.rows} rows in "
                    f"{layout.shards} shards, shard {shard} holds {placement.shard_rows(shard)}."
                )
        return ShardedRows.from_shards(placement, [part.rows(1) for part in parts])

    return StoredArray((placement.rows, *first.shape[1:]), first.dtype, rows)


def _read(container: Container, hints: Hints) -> Source:
    pattern = container.location
    arrays, layout, paths = sharded_arrays(pattern, hints.layout, container.options)
    stem = _PLACEHOLDER.sub("", pattern.key.stem).strip("-_. ") or "table"
    source = source_from_arrays(str(pattern), NAME, arrays, stem)
    for name, spec in source.specs.items():
        if spec.rows == layout.shards > 1:
            log.warning(
                f"{pattern}: every shard of {name!r} has one row. If the table has fewer rows "
                "than shards, its last ones here are the ops' dummy rows"
            )
    return replace(source, paths=tuple(paths), layout=layout)


class _FinishedEarly(Sink):
    """Finishes a file with its last row. An open upload holds up to a part of it in memory."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.outputs, self.nbytes = sink.outputs, sink.nbytes
        self.transfers = [
            replace(item, write=functools.partial(self._write, item)) for item in sink.transfers
        ]
        self._bytes_left = sum(item.nbytes for item in sink.transfers)
        self._is_finished = False

    def begin(self, group: Group) -> None:
        self._sink.begin(group)

    def _write(self, transfer: Transfer, block: Block, values: list[np.ndarray]) -> None:
        transfer.write(block, values)
        self._bytes_left -= len(block) * transfer.row_bytes
        file = self.outputs[0].staging
        if file.store.is_remote and not self._bytes_left and not transfer.pad:
            self.finish(ALONE)
            file.sync()

    def finish(self, group: Group) -> None:
        if not self._is_finished:
            self._is_finished = True
            self._sink.finish(group)

    def abandon(self) -> None:
        self._sink.abandon()


class PerShardWriter(Sink):
    """Each shard's rows as the tables of one plain file."""

    sequential = True

    def __init__(self, source: Source, destination: Destination, format: str | None = None) -> None:
        layout, pattern = destination.layout, destination.path
        if not is_pattern(pattern):
            raise BadInput(
                f"{pattern} needs {{shard}} in its name, to write a file for each shard."
            )
        write = format_to_write(pattern, format).write
        assert write is not None
        for name, spec in source.specs.items():
            if layout.placement(spec).rotation:
                raise BadInput(
                    f"table {name!r} is rotated in its stack, which per-shard arrays cannot "
                    "record. Pass --stack none, or use the shard command."
                )
        self._copies = ShardCopies(destination.file(_path(pattern, 0)), layout.shards)
        self._sinks = [
            _FinishedEarly(write(part, replace(destination, path=_path(pattern, shard))))
            for shard, part in enumerate(_shards_of(source, layout, self._copies))
        ]
        self.transfers = [transfer for sink in self._sinks for transfer in sink.transfers]
        self.outputs = [output for sink in self._sinks for output in sink.outputs]
        self.files = len(self._sinks)
        self.nbytes = sum(sink.nbytes for sink in self._sinks)
        if _path(pattern, layout.shards).exists():
            raise BadInput(
                f"{_path(pattern, layout.shards)} exists, and would later be read as one of these "
                f"{layout.shards} shards. Remove the old files, or write elsewhere."
            )

    def plan(self, run: Run) -> Plan:
        plan, copies = super().plan(run), self._copies
        if not copies.nbytes:
            return plan
        copying = replace(copies.plan(run), files=0, bytes=0)
        return plan + copying + Plan(temporary_bytes=copies.nbytes)

    def write(self, run: Run, journal: Journal | None) -> Plan:
        if not self._copies.nbytes:
            return super().write(run, journal)
        try:
            self._copies.write(run, None)
            return super().write(run, journal)
        finally:
            if run.group.is_chief:
                self._copies.folder.delete()

    def begin(self, group: Group) -> None:
        for sink in self._sinks:
            sink.begin(group)

    def finish(self, group: Group) -> None:
        for sink in self._sinks:
            sink.finish(group)

    def abandon(self) -> None:
        for sink in self._sinks:
            sink.abandon()


def _path(pattern: Location, shard: int) -> Location:
    name = _PLACEHOLDER.sub(lambda match: str(shard).zfill(int(match[1] or 0)), str(pattern))
    return pattern.at(Key(name))


def _shards_of(source: Source, layout: Layout, copies: ShardCopies) -> Iterator[Source]:
    readers = {
        (name, array): copies.shards_of(reader, layout.placement(table.spec))
        for name, table in source.tables.items()
        for array, reader in table.readers.items()
    }
    for shard in range(layout.shards):
        tables = (
            replace(table, keys=None).with_readers(
                {array: readers[name, array][shard] for array in table.readers}
            )
            for name, table in source.tables.items()
        )
        yield replace(source.with_tables(tables), layout=None, sheets=tuple)


FORMAT = Format(
    NAME,
    set(Kind),
    _read,
    PerShardWriter,
    claims=lambda container: is_pattern(container.location),
    has_layout=True,
)
