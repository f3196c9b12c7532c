"""Id logs as text: CSV, TSV and JSON Lines. Every row is a sample, however empty."""

import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from embtool.errors import BadInput, unknown
from embtool.fdo.logs.batches import Bags, Samples
from embtool.fdo.logs.cells import Column
from embtool.storage.delimited import Delimited
from embtool.storage.inputs import Input
from embtool.storage.text import column_name, json_lines, text_head

T = TypeVar("T")
_SAMPLE_LINES = 20
_QUOTED = re.compile(r'"[^"]*"')
_NUMBER = re.compile(r"[0-9]{1,9}")
_MOST_ROWS = 1 << 13
_CELLS_AT_ONCE = 1 << 18


class DelimitedLog:
    """The header is the row with the `wanted` names. If all are numbers, there may be none."""

    def __init__(self, stream: Input, wanted: Sequence[str], has_header: bool) -> None:
        self._name = stream.name
        if has_header or not all(map(_NUMBER.fullmatch, wanted)):
            sheet = Delimited(stream, columns=wanted, sparse=True)
            self.names = next(sheet.rows)[1]
        else:
            separator = _first_separator(text_head(stream), max(map(int, wanted)))
            sheet = Delimited(stream, sparse=True, separators=separator)
            self.names = [str(number) for number in range(sheet.width)]
        self._rows = sheet.rows

    def read(self, columns: Sequence[Column]) -> Iterator[Samples]:
        places = [place_of(column.name, self.names, self._name) for column in columns]
        pick = operator.itemgetter(*places, places[0])  # One more, so that it gives a tuple.
        rows = ((number, pick(cells)) for number, cells in self._rows)
        return _in_chunks(rows, columns, Column.from_text, self._name)


def _first_separator(head: str, last_column: int) -> str:
    """Lists in cells use separators too, so take the first that gives the column wanted."""
    unquoted = _QUOTED.sub("", head).splitlines()[:_SAMPLE_LINES]
    for mark in "\t,;|" if last_column else "\t,":
        if any(line.count(mark) >= max(1, last_column) for line in unquoted):
            return mark
    return "\t" if "\t" in head else ","


def place_of(name: str, names: Sequence[str], where: object) -> int:
    """Which column has this name: exactly, or else but for case and spaces."""
    places = [place for place, other in enumerate(names) if other == name] or [
        place for place, other in enumerate(names) if column_name(other) == column_name(name)
    ]
    if not places:
        raise unknown("column", name, [other[:40] for other in names], where)
    if places[1:]:
        raise BadInput(f"{where} has {len(places)} columns named {name!r}.")
    return places[0]


class JsonLog:
    """A key that a line lacks is an empty cell, so `names` are those of the first lines."""

    def __init__(self, stream: Input) -> None:
        self._name, records = stream.name, json_lines(stream)
        start = list(itertools.islice(records, _MOST_ROWS // 8))
        self.names = list({name: None for _, record in start for name in record})
        self._records = itertools.chain(start, records)

    def read(self, columns: Sequence[Column]) -> Iterator[Samples]:
        keys = [column_name(column.name) for column in columns]
        unseen = set(keys).difference(self.names)

        def rows() -> Iterator[tuple[int, list[object]]]:
            for number, record in self._records:
                if unseen:
                    unseen.difference_update(record)
                yield number, [record.get(key) for key in keys]

        yield from _in_chunks(rows(), columns, Column.from_json, self._name)
        for name in sorted(unseen):
            raise unknown("column", name, self.names, self._name)


def _in_chunks(
    rows: Iterable[tuple[int, Sequence[T]]],
    columns: Sequence[Column],
    convert: Callable[[Column, Sequence[T], Callable[[int], str]], Bags],
    name: str,
) -> Iterator[Samples]:
    """Each chunk's size follows from the last one's ids, since a cell may hold thousands."""
    rows, size, numbers = iter(rows), 64, ()

    def where(sample: int) -> str:
        return f"{name}, line {numbers[sample]}"

    while chunk := list(itertools.islice(rows, size)):
        numbers, cells = zip(*chunk, strict=True)
        by_column = zip(columns, zip(*cells, strict=True), strict=False)
        samples = [convert(column, some, where) for column, some in by_column]
        held = sum(len(bags.ids) + len(bags) for bags in samples)
        size = max(1, min(_MOST_ROWS, _CELLS_AT_ONCE * len(chunk) // held))
        yield samples
