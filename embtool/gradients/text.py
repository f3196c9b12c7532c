"""Gradients as text: JSON Lines, and CSV with `id` and then a column for each dimension."""

import array
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from embtool.errors import BadInput, log
from embtool.gradients.bags import Bags
from embtool.gradients.records import (
    Labelled,
    find_fields,
    in_dimension_order,
    is_row_index,
    pass_over,
)
from embtool.gradients.steps import Addressees, check_width, checked_gradients
from embtool.storage.delimited import Delimited, is_number, parse_integer
from embtool.storage.inputs import Input
from embtool.storage.text import column_name, json_lines
from embtool.tables.ids import check_id
from embtool.tables.table import Table

_NUMBERS = {int, float}
_EXACT = 2**53  # From here on, neighbouring whole numbers are one float.
_ENTRY_BYTES = 24  # An id, its weight and its bag's edge.
_MOST_KEY_SETS = 64


class _Record(NamedTuple):
    line: int
    step: int | None
    table: Table
    ids: Sequence[int]
    weights: Sequence[float] | None
    grad: "array.array[float]"


def json_pieces(stream: Input, to: Addressees) -> Iterator[Labelled]:
    return _pieces(_json_records(stream, to), stream.name, to)


def csv_pieces(stream: Input, to: Addressees) -> Iterator[Labelled]:
    return _pieces(_csv_records(stream, to), stream.name, to)


def _json_records(stream: Input, to: Addressees) -> Iterator[_Record]:
    known: dict[tuple[str, ...], dict[str, int]] = {}
    for line, record in json_lines(stream):
        where, keys, values = f"{stream.name}, line {line}", tuple(record), list(record.values())
        if keys not in known:
            known = known if len(known) < _MOST_KEY_SETS else {}
            known[keys] = find_fields(keys, where)
            pass_over(keys, known[keys], stream.name)
        fields = {field: values[position] for field, position in known[keys].items()}
        if not isinstance(name := fields.get("table"), str | None):
            raise BadInput(f"{where}: table must be a name, not {_shown(name)}.")
        if table := to.resolve(name, where):
            yield _json_record(fields, line, table, f"{where}: table {table.name!r}")


def _json_record(fields: dict[str, Any], line: int, table: Table, where: str) -> _Record:
    for needed in ("id", "grad"):
        if fields.get(needed) is None:
            raise BadInput(f"{where}: the record has no {needed!r}.")
    given, step, weights = fields["id"], fields.get("step"), fields.get("weights")
    ids = [_whole(value, f"{where}: id") for value in _listed(given)]
    if weights is not None and len(weights := _numbers(weights, f"{where}: weights")) != len(ids):
        raise BadInput(f"{where}: there are {len(ids)} ids, but {len(weights)} weights.")
    step = None if step is None else _whole(step, f"{where}: step")
    return _Record(line, step, table, ids, weights, _numbers(fields["grad"], f"{where}: grad"))


def _listed(value: Any) -> list:
    return value if isinstance(value, list) else [value]


def _shown(value: Any) -> str:
    return json.dumps(value)[:40]


def _whole(value: Any, what: str) -> int:
    if type(value) is int:
        return value
    if type(value) is str:  # As exporters write 64-bit integers.
        return parse_integer(value, what)
    if type(value) is float and value.is_integer() and abs(value) < _EXACT:
        return int(value)
    raise BadInput(f"{what} {_shown(value)} is not a whole number in plain digits.")


def _numbers(value: Any, what: str) -> "array.array[float]":
    values = _listed(value)
    if not set(map(type, values)) <= _NUMBERS:
        bad = next(item for item in values if type(item) not in _NUMBERS)
        raise BadInput(f"{what} holds {_shown(bad)}, which is not a number.")
    try:
        return array.array("d", values)
    except OverflowError:
        raise BadInput(f"{what} holds a number that is too large.") from None


def _csv_records(stream: Input, to: Addressees) -> Iterator[_Record]:
    sheet = Delimited(stream, columns=("id", "ids", "step", "table"))
    has_header = sheet.has_header or not any(map(is_number, sheet.first))
    if sheet.width > 2 and sheet.first == [str(number) for number in range(sheet.width)]:
        log.warning(f"{stream.name}: took 0, 1, 2, ... as a gradient of id 0, not as a header")
    names = [column_name(cell) for cell in sheet.first] if has_header else ["?"] * sheet.width
    fields = find_fields(names, stream.name)
    named = [fields[field] for field in ("id", "step", "table") if field in fields]
    if "id" in fields and is_row_index(names[0]):
        named.append(0)
    columns = [position for position in range(sheet.width) if position not in named]
    if "id" not in fields:
        _check_first_is_id(names, columns, stream.name)
        fields["id"] = columns.pop(0)
    columns = in_dimension_order(columns, names)
    for line, cells in itertools.islice(sheet.rows, int(has_header), None):
        where = f"{stream.name}, line {line}"
        name = cells[fields["table"]] if "table" in fields else None
        if table := to.resolve(name if name in to.tables else name and name.strip(), where):
            what = f"{where}: table {table.name!r}"
            row = parse_integer(cells[fields["id"]], f"{what}: id")
            step = (
                parse_integer(cells[fields["step"]], f"{what}: step") if "step" in fields else None
            )
            check_width(len(columns), table, where)
            grad = sheet.numbers([cells[position] for position in columns], line)
            yield _Record(line, step, table, (row,), None, array.array("d", grad.tobytes()))


def _check_first_is_id(names: Sequence[str], columns: Sequence[int], where: str) -> None:
    """Under a header with no `id`, the first column may as well be a gradient or a row number."""
    if not columns or (names[columns[0]] != "?" and "id" not in names[columns[0]].split("_")):
        raise BadInput(
            f"{where} has no column 'id'. It needs id, then a column for each dimension."
        )


def _pieces(records: Iterable[_Record], name: str, to: Addressees) -> Iterator[Labelled]:
    """Records are collected by table, until the step ends or they make up a piece."""
    waiting: dict[str, _Collected] = {}
    step, size = None, 0
    for record in records:
        if record.step != step or size > to.piece_bytes:
            yield from _emptied(waiting, to)
            step, size = record.step, 0
        if record.table.name not in waiting:
            waiting[record.table.name] = _Collected(record, name)
        waiting[record.table.name].add(record)
        size += record.grad.itemsize * len(record.grad) + _ENTRY_BYTES * len(record.ids)
    yield from _emptied(waiting, to)


def _emptied(waiting: dict[str, "_Collected"], to: Addressees) -> Iterator[Labelled]:
    for name in list(waiting):
        yield from waiting.pop(name).pieces(to)


class _Collected:
    """One table's records of one step. A lone id is a bag of one."""

    def __init__(self, first: _Record, name: str) -> None:
        self._first = first
        self._name = name
        self._last_line = first.line
        self._ids, self._edges = array.array("q"), array.array("q", [0])
        self._weights, self._grads = array.array("d"), array.array("d")

    def add(self, record: _Record) -> None:
        table, where = record.table, f"{self._name}, line {record.line}"
        for row in record.ids:
            check_id(row, table, where)
        check_width(len(record.grad), table, where)
        if record.ids and not math.isfinite(sum(record.grad)):  # While its line is known.
            checked_gradients(np.array([record.grad]), np.array(record.ids), table, where)
        self._ids.extend(record.ids)
        self._edges.append(len(self._ids))
        self._weights.extend(record.weights or [1.0] * len(record.ids))
        self._grads.extend(record.grad)
        self._last_line = record.line

    def pieces(self, to: Addressees) -> Iterator[Labelled]:
        first, table = self._first, self._first.table
        start = f"{self._name}, line {first.line}"
        where = start if self._last_line == first.line else f"{start} to {self._last_line}"
        ids, edges, weights = map(np.asarray, (self._ids, self._edges, self._weights))
        bags = Bags.checked(ids, edges, weights, table, where)
        grads = np.asarray(self._grads).reshape(-1, table.dim)
        for piece in bags.spread(grads, table, to.combiner, to.piece_rows(table), where):
            yield Labelled(first.step, piece, start)
