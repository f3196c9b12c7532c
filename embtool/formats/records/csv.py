"""A table as CSV or TSV: a line for each row, with its id or key and a column for each value."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.errors import BadInput, log
from embtool.formats.interface import Destination, Format, Hints
from embtool.formats.records import columns
from embtool.formats.records.columns import Columns, Kind
from embtool.formats.records.decoding import FLOAT32, Decoded, Record, check_dim
from embtool.formats.records.encoding import RowWriter, is_named, text_lines, with_gzip
from embtool.storage.delimited import (
    Delimited,
    Row,
    is_fraction,
    is_number,
    is_whole,
    parse_integer,
)
from embtool.storage.inputs import open_input
from embtool.storage.interface import Location
from embtool.storage.text import column_name, head_lines
from embtool.tables.bounds import MAX_ROWS
from embtool.tables.dtypes import FLOATS, dtype_named
from embtool.tables.table import PARAMETERS

_SAMPLE_ROWS = 50
_LEAST_COUNTING_HEADER = 4
_STEM = f"{PARAMETERS}_"
_NUMBER_CELL = re.compile(r"""[,;|\t][ "\[]*[-+\u2212]?(?:[0-9.,]*[0-9]|nan|inf)""", re.I)
_TOTAL = re.compile(r"\s*(?:grand )?(?:total|sum)", re.I)
_LIST_GAP = re.compile(r"[,;\s]+")
_WIDE_GAP = re.compile(r",?[;\s][,;\s]*")
# A spreadsheet would run such a cell. Keys that already start with apostrophes get one more.
_FORMULA = re.compile(r"'*(?:\s*[=+@-]|\t)")


def _recognises(path: Location, head: bytes) -> bool:
    if head and path.name.lower().endswith(with_gzip(".csv", ".tsv")):
        return True  # No other format claimed it, and reading it will say what is wrong.
    sample = head_lines(head)
    if not sample or sample[0].lstrip().startswith(("{", "[", "<")):
        return False
    rows = sum(_NUMBER_CELL.search(line) is not None for line in sample)
    return 2 * rows >= len(sample)


def _read(path: Location, hints: Hints) -> Source:
    decoded = Decoded(str(path), "line")
    with open_input(path) as stream:
        sheet = Delimited(stream, columns=columns.ID_NAMES + columns.KEY_NAMES)
        top = list(itertools.islice(sheet.rows, _SAMPLE_ROWS))
        names: list[str] = []
        if _starts_with_header(top, sheet.name):
            names = [column_name(cell) for cell in top.pop(0)[1]]
        if top:
            found = _find_columns(names, [cells for _, cells in top], sheet.name)
            if not names and sheet.separator == ",":
                _warn_of_split_decimals([cells[found.values[0] :] for _, cells in top], sheet.name)
            records = _records(sheet, itertools.chain(top, sheet.rows), found)
            value_names = [names[index] for index in found.values] if names else [""]
            if value_names[0].startswith(_STEM):
                records = map(_unguarded, records)
            elif found.key is not None:
                records = _from_a_spreadsheet(records, sheet.name)
            decoded.add_records(records, _declared_dtype(value_names))
    return decoded.source(path, FORMAT.name)


def _starts_with_header(top: Sequence[Row], name: str) -> bool:
    (line, first), below = top[0], [cells for _, cells in top[1:]]
    if any(map(is_fraction, first)) or Kind.VECTOR in _kinds([first]):
        return False
    if not is_number(first[-1]) and not any(map(is_number, first[1:])):
        return True
    # Columns may be called 0, 1, 2, ... (pandas) or 1, 2, 3, ..., which could be a row as well.
    numbers = [cell.strip() for cell in first if is_number(cell)]
    labels = [column_name(cell) for cell in first if not is_number(cell)]
    stands_out = all(map(is_whole, numbers)) and Kind.FLOAT in _kinds(below)
    start = int(stands_out and numbers[:2] == ["1", "2"])
    if numbers != [str(start + number) for number in range(len(numbers))]:
        named = bool(set(labels) & {*columns.ID_NAMES, *columns.KEY_NAMES})
        if stands_out and not named and set(numbers) != {"0"}:
            log.warning(f"{name}, line {line} has no decimals, but is taken as a row, not a title")
        return named and stands_out
    if set(labels) & {"", *columns.ID_NAMES, *columns.KEY_NAMES}:
        return True
    if len(numbers) >= _LEAST_COUNTING_HEADER and stands_out:
        log.warning(f"{name}, line {line}: took {', '.join(numbers[:3])}, ... as the header")
        return True
    raise BadInput(
        f"{name}, line {line} counts up from {start}, so it may be a header or a row. "
        "Give the file a header with names, such as v0, v1, ..."
    )


def _warn_of_split_decimals(rows: Sequence[Sequence[str]], name: str) -> None:
    """Without a header to give the width, `0,5` is as good a pair of cells as `0.5` is one."""
    pairs = (pair for row in rows for pair in zip(row[::2], row[1::2], strict=True))
    if len(rows[0]) % 2 == 0 and all(is_whole(left) and right.isdigit() for left, right in pairs):
        log.warning(
            f"{name} holds only whole numbers, so every comma is taken to part two values. "
            "If some mark decimals, save it with semicolons"
        )


def _kinds(rows: Sequence[Sequence[str]]) -> list[Kind]:
    return [_kind(cells) for cells in zip(*rows, strict=True)]


def _kind(cells: Sequence[str]) -> Kind:
    """A few cells that are no numbers among fractions are mistakes, and do not make keys."""
    cells = [cell for cell in cells if cell.strip()] or ["nan"]
    if all(map(is_whole, cells)):
        return Kind.WHOLE
    if all(map(is_number, cells)) or 2 * sum(map(is_fraction, cells)) >= len(cells):
        return Kind.FLOAT
    items = _listed(cells[0])
    is_list = cells[0].lstrip().startswith("[") or any(map(is_fraction, items))
    return Kind.VECTOR if is_list and all(map(is_number, items)) else Kind.TEXT


def _listed(cell: str) -> list[str]:
    items = cell.strip().removeprefix("[").removesuffix("]").strip()
    if "." not in items and len(wide := _WIDE_GAP.split(items)) > 1:  # `0,5 1,5` is two values.
        return wide
    return _LIST_GAP.split(items)


def _find_columns(names: Sequence[str], rows: Sequence[Sequence[str]], where: str) -> Columns:
    kinds = _kinds(rows)
    if not names:
        if kinds[0] == Kind.WHOLE and set(kinds) != {Kind.WHOLE}:
            raise BadInput(
                f"{where} has no header, so the whole numbers in its first column may be ids, keys "
                "or values. Add a header such as id,v0,v1 or key,v0,v1."
            )
        keyed = kinds[0] == Kind.TEXT and len(kinds) > 1
        return Columns(None, 0 if keyed else None, list(range(keyed, len(kinds))))
    for index, name in enumerate(names):
        # Ids with one slip among them must fail as ids, and not pass as keys.
        numbers = sum(is_number(row[index]) for row in rows)
        if name in columns.ID_NAMES and 2 * numbers >= len(rows):
            kinds[index] = Kind.WHOLE
    found = columns.find_labels(names, kinds, where)
    if [kinds[index] for index in found.values] == [Kind.VECTOR]:
        return found
    values = columns.in_dimension_order(names, kinds, found.values, where)
    return Columns(found.id, found.key, values)


def _declared_dtype(names: Sequence[str]) -> np.dtype:
    (declared, *others) = {name.partition(":")[2] for name in names}
    return dtype_named(declared) if declared in FLOATS and not others else FLOAT32


def _records(sheet: Delimited, rows: Iterator[Row], found: Columns) -> Iterator[Record]:
    dim = 0
    for line, cells in rows:
        values = [cells[index] for index in found.values]
        if len(values) == 1 and not is_number(values[0]):
            values = _listed(values[0])
        if not dim:
            check_dim(dim := len(values), sheet.name)
        elif len(values) != dim:
            raise BadInput(
                f"{sheet.name}, line {line}: {len(values)} values, but the first row has {dim}."
            )
        key = None if found.key is None else cells[found.key]
        row = None if found.id is None else _id(cells[found.id], f"{sheet.name}, line {line}")
        yield Record(line, sheet.numbers(values, line), key, row)


def _id(cell: str, where: str) -> int:
    if abs(value := parse_integer(cell, where)) > MAX_ROWS:
        raise BadInput(
            f"{where}: id {cell[:40]} is no row number. If it is a name, call its column 'key'."
        )
    return value


def _from_a_spreadsheet(records: Iterator[Record], name: str) -> Iterator[Record]:
    """Any text is a key, so a row of totals or padded cells would otherwise pass unnoticed."""
    total, warned = 0.0, False
    for count, record in enumerate(records):
        key, where, first = record.key or "", f"{name}, line {record.line}", float(record.values[0])
        if count > 1 and first and _TOTAL.match(key) and math.isclose(first, total, rel_tol=1e-4):
            raise BadInput(f"{where}: {key[:40]!r} is the sum of the rows above it. Remove it.")
        if not warned and key != key.strip():
            warned = True
            log.warning(f"{where}: the space around {key[:40]!r} is kept")
        total += first
        yield record


def _unguarded(record: Record) -> Record:
    key = record.key
    return record._replace(key=key[1:]) if key and key[0] == "'" and _FORMULA.match(key) else record


class _Writer(RowWriter):
    format = "csv"
    separator = ","

    def write_header(self) -> None:
        dtype = "" if self.spec.dtype == FLOAT32 else f":{self.spec.dtype.name}"
        names = (f"{_STEM}{number}{dtype}" for number in range(self.spec.dim))
        label = "key" if self.table.keys else "id"
        self.stream.write(f"{self.separator.join([label, *names])}\n".encode())

    def write_rows(
        self, ids: range, keys: Sequence[str] | None, arrays: Mapping[str, np.ndarray]
    ) -> None:
        self.check_one_line(keys or ())
        labels = map(_cell, keys) if keys else map(str, ids)
        self.stream.write(text_lines(labels, arrays[PARAMETERS], self.separator))


def _cell(key: str) -> str:
    guard = "'" if _FORMULA.match(key) else ""
    return '"' + guard + key.replace('"', '""') + '"'


class TabWriter(_Writer):
    format = "tsv"
    separator = "\t"


def _write(source: Source, destination: Destination) -> Sink:
    return (TabWriter if is_named(destination, ".tsv") else _Writer)(source, destination)


FORMAT = Format("csv", _recognises, _read, _write, with_gzip(".csv"), specificity=-4, has_keys=True)
