"""Choosing the reader for a container's records, and joining those of its parts."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from embtool.containers import columnar
from embtool.containers.columns import ColumnType
from embtool.containers.delimited import DelimitedRecords
from embtool.containers.detect import Container
from embtool.containers.dialect import Expected
from embtool.containers.json_lines import JsonRecords
from embtool.containers.kinds import JSON_TEXT, PLAIN_TEXT, RECORDS, WAYS_OUT, Kind
from embtool.containers.options import RecordOptions
from embtool.containers.records import Batch, Records, by_position
from embtool.containers.spelling import column_name
from embtool.errors import BadInput, listed

Reader = Callable[[Container], Records]
_BINARY_READERS: dict[Kind, Reader] = {
    Kind.PARQUET: columnar.ParquetRecords,
    Kind.ARROW_FILE: columnar.ArrowFileRecords,
    Kind.ARROW_STREAM: columnar.ArrowStreamRecords,
}


def open_records(container: Container, expected: Expected) -> Records:
    """The records of a file, or of all the parts of a folder or a glob."""
    kind = container.content
    if kind not in RECORDS:
        raise container.refusal("records: CSV, JSON Lines, Parquet, Arrow or TFRecord")
    files = _files(container) if container.parts else [container]
    share = None if container.share is None else _files(container, only_own=True)
    if kind in JSON_TEXT:
        return JsonRecords(container, files, share)
    if kind is Kind.TFRECORD:
        from embtool.containers.tf_examples import ExampleRecords

        return ExampleRecords(container, files, share)
    if kind in PLAIN_TEXT:
        reader: Reader = functools.partial(DelimitedRecords, expected=expected)
    else:
        reader = _BINARY_READERS[kind]
    return joined(container, reader, expected.sparse)


def joined(container: Container, reader: Reader, sparse: bool = False) -> Records:
    """What `reader` makes of a file, or of each part in turn."""
    if container.parts or container.kind is Kind.ARROW_STREAM:
        return Parts(container, reader, sparse)
    return reader(container)


def _files(
    container: Container, options: RecordOptions | None = None, *, only_own: bool = False
) -> Iterator[Container]:
    """The parts, which must all be of one kind."""
    first = container.content
    alike = next((kinds for kinds in (PLAIN_TEXT, JSON_TEXT) if first in kinds), {first})
    for part in container.own_parts(options) if only_own else container.opened_parts(options):
        if part.kind in WAYS_OUT:
            raise part.refusal("a part")
        if part.kind not in alike:
            raise BadInput(
                f"{container.name} mixes kinds of files: its first part is {first.value}, but "
                f"{part.name} is {part.kind.value}. Name the parts with a quoted glob."
            )
        yield part


class Parts(Records):
    """The records of several files, or of several Arrow streams in one, as those of the first.

    sparse: a later part may have more columns, which are left out. `names` has them once read.
    """

    def __init__(self, container: Container, reader: Reader, sparse: bool) -> None:
        self._container, self._reader, self._sparse = container, reader, sparse
        self._lone = None if container.parts else reader(container)
        first = self._lone or self._first_with_rows()
        self.name, self.options, self._first_name = container.name, first.options, first.name
        self.names, self.types, self.schema = first.names, first.types, first.schema
        self.has_header, self.has_rows = first.has_header, first.has_rows
        self.sample, self.separator = first.sample, first.separator

    def _first_with_rows(self) -> Records:
        for file in _files(self._container):
            if (records := self._reader(file)).has_rows:
                break
        return records

    def each(self) -> Iterator[Records]:
        # A short part says little of its dialect, so the first one's holds.
        header = self.options.header if self.has_header else False
        options = replace(self.options, separator=self.separator, header=header)
        files = _files(self._container, options, only_own=True)
        firsts = [self._lone] if self._lone else map(self._reader, files)
        for first in firsts:
            records: Records | None = first
            while records is not None:
                yield records
                records = records.following()

    def count(self) -> int | None:
        if self._container.content is not Kind.PARQUET:
            return None
        return sum(part.count() or 0 for part in self.each())

    def batches(self, positions: Sequence[int] | None = None) -> Iterator[Batch]:
        wanted, seen = self._wanted(positions), dict.fromkeys(self.names)
        for part in self.each():
            own = self._positions_in(part, wanted)
            seen |= dict.fromkeys(part.names)
            for batch in part.batches(own):
                yield replace(batch, data=by_position([batch[at] for at in own], wanted))
        if self._sparse:
            late = [name for name in seen if name not in self.names]
            self.names += late
            self.types = [*self.types, *[ColumnType.OTHER] * len(late)]

    def _positions_in(self, part: Records, wanted: list[int]) -> list[int]:
        ours, theirs = (list(map(column_name, item.names)) for item in (self, part))
        if ours == theirs or (not part.has_header and len(ours) == len(theirs)):
            return wanted
        if part.has_header and (self._sparse or sorted(ours) == sorted(theirs)):
            return [part.position(self.names[position]) for position in wanted]
        raise BadInput(
            f"{part.name} has the columns {listed(part.names)}, "
            f"but {self._first_name} has {listed(self.names)}."
        )
