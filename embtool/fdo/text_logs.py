"""Id logs as text: CSV, TSV and JSON Lines. Every row is a sample, however empty."""

import csv
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from embtool.core.errors import BadInput, log, unknown
from embtool.fdo.batches import Samples
from embtool.fdo.cells import Column
from embtool.storage.inputs import Input
from embtool.storage.text import column_name, json_lines, lines

T = TypeVar("T")
_SEPARATORS = "\t,;|"
_LINES_TO_FIND_HEADER = 20
_NUMBER = re.compile(r"[0-9]{1,9}")
_MOST_ROWS = 1 << 13
_CELLS_AT_ONCE = 1 << 18


class DelimitedLog:
    """The header is the first row with a `wanted` name. If all are numbers, there may be none.

    The separator comes from that row alone, since cells may hold lists that use the others.
    """

    def __init__(self, stream: Input, wanted: Sequence[str], has_header: bool) -> None:
        self._name, self._lines = stream.name, lines(stream)
        start = list(itertools.islice(self._lines, _LINES_TO_FIND_HEADER))
        if not any(map(str.strip, start)):
            raise BadInput(f"{self._name} is empty.")
        if not has_header and all(_NUMBER.fullmatch(name) for name in wanted):
            first = next(filter(str.strip, start))
            self._separator = _first_separator(first, max(map(int, wanted)))
            self.names = [str(number) for number in range(len(_cells(first, self._separator)))]
            self._skipped = 0
        else:
            index, self._separator = _find_header(start, {column_name(name) for name in wanted})
            self.names, self._skipped = _cells(start[index], self._separator), index + 1
            if any(line.strip(f"{_SEPARATORS} \r\n") for line in start[:index]):
                log.warning(
                    f"{self._name}: skipped what stands above the header in line {index + 1}"
                )
        self._lines = itertools.chain(start[self._skipped :], self._lines)

    def read(self, columns: Sequence[Column]) -> Iterator[Samples]:
        places = [place_of(column.name, self.names, self._name) for column in columns]
        pick = operator.itemgetter(*places, places[0])  # One more, so that it gives a tuple.
        rows = ((number, pick(cells)) for number, cells in self._rows())
        return _in_chunks(rows, columns, Column.from_text, self._name)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(
            self._lines, delimiter=self._separator, strict=True, skipinitialspace=True
        )
        width, header = len(self.names), self.names if self._skipped else None
        try:
            for cells in reader:
                number = self._skipped + reader.line_num
                if len(cells) == width:
                    if cells != header:  # Files that were joined repeat it.
                        yield number, cells
                elif len(cells) > 1 or "".join(cells).strip():
                    raise BadInput(
                        f"{self._name}, line {number}: {len(cells)} columns, but the first row "
                        f"has {width}. Quote a list that holds {self._separator!r}."
                    )
                elif width == 1:
                    yield number, [""]
        except csv.Error as error:
            number = self._skipped + reader.line_num
            raise BadInput(f"{self._name}, line {number}: {error}.") from None


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _first_separator(line: str, last_column: int) -> str:
    """Semicolons and bars may be a lone column's lists, unless a later column is wanted."""
    choices = _SEPARATORS if last_column else _SEPARATORS[:2]
    return next((mark for mark in choices if len(_cells(line, mark)) > max(1, last_column)), "\t")


def _find_header(start: Sequence[str], wanted: set[str]) -> tuple[int, str]:
    for index, line in enumerate(start):
        found = {
            mark: len(wanted.intersection(map(column_name, _cells(line, mark))))
            for mark in _SEPARATORS
        }
        if any(found.values()):
            return index, max(found, key=found.__getitem__)
    index = next(index for index, line in enumerate(start) if line.strip())
    return index, _first_separator(start[index], 1)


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

        def rows() -> Iterator[tuple[int, list[Any]]]:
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
    convert: Callable[[Column, Sequence[T], Callable[[int], str]], Any],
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
