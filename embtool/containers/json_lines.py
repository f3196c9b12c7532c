"""JSON Lines as records. A key that a line lacks is a null.

Python's parser reads the lines. Arrow's refuses NaN, integers beyond 64 bits, and a field that is
a number in one line and a list in the next, all of which real files have.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from embtool.containers.cells import DecimalMark, mixed_column
from embtool.containers.columns import ColumnType
from embtool.containers.detect import Container
from embtool.containers.named_fields import Chunk, NamedFields
from embtool.containers.records import Batch, by_position
from embtool.containers.spelling import column_name, is_number, is_whole
from embtool.containers.text import Json, TextBlock, parse_json
from embtool.errors import BadInput

JsonObject = dict[str, Json]
_SAMPLE_ITEMS = 8
_TYPES = {
    frozenset(): [pa.null()],
    frozenset({int}): [pa.int64(), pa.uint64()],
    frozenset({float}): [pa.float64()],
    frozenset({int, float}): [pa.float64()],
    frozenset({str}): [pa.string()],
}


def json_objects(blocks: Iterable[TextBlock], name: str) -> Iterator[tuple[int, JsonObject]]:
    """Each line's number and object, with its keys as `column_name` gives them."""
    for block in blocks:
        if block.line == 1 and block.text.lstrip().startswith("["):
            raise BadInput(
                f"{name} is one JSON list, not an object a line. Convert it: jq -c '.[]'"
            )
        for number, line in enumerate(block.lines(), block.line):
            if not line or line.isspace():
                continue
            record = parse_json(line.removeprefix("\ufeff"), name, number)  # Files may be joined.
            if not isinstance(record, dict):
                raise BadInput(f"{name}, line {number}: expected one JSON object a line.")
            named = dict(zip(map(column_name, record), record.values(), strict=True))
            if len(named) < len(record):
                raise BadInput(f"{name}, line {number}: two keys differ only in case or spaces.")
            yield number, named


class JsonRecords(NamedFields[Json]):
    """`names` are the keys of the first lines, and grow as later lines bring new ones."""

    def position(self, name: str) -> int:
        return super().position(column_name(name))

    def _chunks(self, file: Container) -> Iterator[Chunk[Json]]:
        for block in file.text():
            if numbered := list(json_objects([block], file.name)):
                numbers, records = zip(*numbered, strict=True)
                yield Chunk(file.name, np.array(numbers), records)

    def _batch(self, chunk: Chunk[Json], positions: Sequence[int] | None) -> Batch:
        self._learn_names(chunk.records)
        wanted = self._wanted(positions)
        keys = [self.names[position] for position in wanted]
        columns = [_column([record.get(key) for record in chunk.records]) for key in keys]
        return Batch(by_position(columns, wanted), chunk.file, "line", chunk.numbers, DecimalMark())

    def _learn_names(self, records: Sequence[Mapping[str, Json]]) -> None:
        for key in dict.fromkeys(itertools.chain.from_iterable(records)):
            if key not in self._seen and key not in self.names:
                self.names.append(key)
                self.types.append(_column_type([record.get(key) for record in records]))
            self._seen.add(key)


def _types_of(values: Iterable[Json]) -> frozenset[type]:
    return frozenset(map(type, values)) - {type(None)}


def _items(lists: Iterable[Json]) -> Iterator[Json]:
    return itertools.chain.from_iterable(item for item in lists if isinstance(item, list))


def _column_type(values: Sequence[Json]) -> ColumnType:
    types = _types_of(values)
    if list in types:
        items = itertools.islice(_items(values), _SAMPLE_ITEMS)
        return ColumnType.LIST if any(is_number(str(item)) for item in items) else ColumnType.OTHER
    if not types or not types <= {int, float, str}:
        return ColumnType.OTHER
    if str in types:  # BigQuery and other exporters write 64-bit integers as strings.
        are_whole = all(is_whole(str(value)) for value in values)
        return ColumnType.WHOLE if are_whole else ColumnType.TEXT
    return ColumnType.FLOAT if float in types else ColumnType.WHOLE


def _column(values: list[Json]) -> pa.Array:
    """A typed column where one type holds every cell exactly, and otherwise a `MIXED` one."""
    are_lists = _types_of(values) == {list}
    for kind in _TYPES.get(_types_of(_items(values) if are_lists else values), ()):
        with contextlib.suppress(OverflowError, UnicodeError, pa.ArrowInvalid):
            return pa.array(values, pa.list_(kind) if are_lists else kind)
    return mixed_column(values)
