"""The one dialect step: a CSV's separator, titles, margins and header, from its first lines."""

import csv
import functools
import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from embtool.containers.options import RecordOptions
from embtool.containers.spelling import column_name, is_fraction, is_list, is_number, is_whole
from embtool.errors import BadInput
from embtool.tables.bounds import MAX_DIM, MAX_LINE_LENGTH

SAMPLE_ROWS = 50
SPACES = " "  # As a separator, any run of spaces and tabs.
# In order of preference. Beside the others, a comma in values is a decimal mark. In a log there
# are no decimals, and the later ones are more likely to separate the ids within a cell.
_SEPARATORS = ("\t", ";", "|", ",", "::")
_LOG_SEPARATORS = ("\t", ",", "::", ";", "|", SPACES)
_DECLARED = re.compile(r'"?sep=([\t;|,])"?\s*', re.I)  # Excel's first line.
_MOST_COLUMNS = MAX_DIM + 16
_LEAST_COUNTING_HEADER = 4

csv.field_size_limit(4 * MAX_LINE_LENGTH)  # A quote may run over all the lines of a sample.


@dataclass(frozen=True)
class Expected:
    """What a reader expects of records, which settles what their text leaves open.

    names: of columns that a header may hold.
    has_ids: every record has an id, so a first row of numbers is a record and never a header.
    sparse: it is a log. A row of empty cells counts, as does a blank line in a file of one column.
        It has a header unless all `names` are numbers.
    list_separator: what the user says lies between the ids within a log's cell.
    """

    names: Collection[str] = ()
    has_ids: bool = False
    sparse: bool = False
    list_separator: str | None = None


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]

    @functools.cached_property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]

    @property
    def next_line(self) -> int:
        return self.line + 1 + "".join(self.cells).count("\n")


@dataclass(frozen=True)
class Dialect:
    """How to read one file.

    used: the positions of the table's cells in a row. Those around them must be empty.
    first_line: where the records start, below any titles and the header.
    sample: the used cells of the first records.
    warnings: about what was assumed, for when the records are read.
    """

    separator: str
    used: range
    first_line: int
    header: Row | None
    sample: list[list[str]]
    has_rows: bool
    warnings: list[str]


def has_quoting(separator: str) -> bool:
    """Only CSV proper puts cells between quotes. Beside `::` or spaces, a quote is just text."""
    return len(separator) == 1 and separator.isascii() and separator != SPACES


def find_dialect(
    lines: Sequence[str], name: str, options: RecordOptions, expected: Expected
) -> Dialect:
    """Settle the dialect of the file that starts with these lines. Flags overrule all else."""
    separator = options.separator
    warnings: list[str] = []
    if declared := _DECLARED.fullmatch(lines[0] if lines else ""):
        separator, lines = separator or declared[1], ["", *lines[1:]]
    names = {column_name(name) for name in (*expected.names, *options.chosen_columns)}
    has_header = options.header
    if expected.sparse and has_header is None:
        has_header = not all(name.isdecimal() for name in expected.names)
    # In a file without a header, a number that names a column is no evidence of one.
    sought = set() if has_header is False else {n for n in names if has_header or not n.isdecimal()}
    candidates = _LOG_SEPARATORS if expected.sparse else _SEPARATORS
    for mark in [separator] if separator else candidates:
        if any(line.count(mark) >= _MOST_COLUMNS for line in lines):
            raise BadInput(f"{name} has more than {MAX_DIM:,} columns.")
    if separator is not None:
        reading = _read(lines, separator, sought)
    elif expected.sparse and not has_header:
        last = max((int(name) for name in names if name.isdecimal()), default=0)
        reading = _choose_for_bare_log(lines, last, expected.list_separator, name, warnings)
    else:
        reading = _choose(lines, candidates, sought)

    titles = list(itertools.takewhile(lambda row: reading.is_title(row, expected), reading.rows))
    if not (rows := reading.rows[len(titles) :]):
        raise BadInput(f"{name} is empty.")
    warnings += [
        f"{name}, line {row.line}: skipped {row.filled[0][:40]!r} as a title"
        for row in titles
        if row.filled
    ]
    used = range(reading.width) if expected.sparse else _used_columns(rows, reading.width)
    first = Row(rows[0].line, rows[0].cells[used.start : used.stop])
    below = [
        row.cells[used.start : used.stop]
        for row in rows[1:]
        if len(row.cells) >= used.stop and row.filled and row.cells != rows[0].cells
    ]
    if len(first.cells) == len(used) - 1 and not any(map(is_number, first.cells)):
        raise BadInput(
            f"{name}, line {first.line}: {len(first.cells)} names, but the other lines have "
            f"{len(used)} columns. If the first holds row names, as R writes them, name it too."
        )
    if len(first.cells) < len(used) or len(first.filled) < len(rows[0].filled):
        raise wrong_width(f"{name}, line {first.line}", len(rows[0].cells), len(used))
    if has_header is None:
        has_header = _is_header(first, below, sought, expected, name, warnings)
    first_line = first.next_line if has_header else first.line
    if expected.sparse and not has_header and len(used) == 1:  # Its blank lines are samples.
        first_line = 2 if declared else 1
    return Dialect(
        separator=reading.separator,
        used=used,
        header=first if has_header else None,
        first_line=first_line,
        sample=below if has_header else [first.cells, *below],
        has_rows=not has_header or any(row.filled for row in rows[1:]),
        warnings=warnings,
    )


def wrong_width(where: str, cells: int, width: int) -> BadInput:
    return BadInput(
        f"{where}: {cells} columns, but the other lines have {width}. "
        "If the wrong character was taken to separate them, pass --separator."
    )


@dataclass(frozen=True)
class _Reading:
    """The first lines, cut at one separator.

    width: that of the header, or else the most usual one. It is 1 if the separator does not fit.
    agreeing: how many rows have that many cells, if they are several.
    header_line: of the row with most of the sought names, which are `names_found`. Otherwise 0.
    """

    separator: str
    rows: list[Row]
    width: int = 1
    agreeing: int = 0
    header_line: int = 0
    names_found: int = 0

    def is_title(self, row: Row, expected: Expected) -> bool:
        """Whether a row with only titles above it is one too, or is blank."""
        if self.header_line:
            return row.line < self.header_line
        cells = row.cells if expected.sparse else row.filled
        return not cells or (len(cells) == 1 < self.width and not is_number(cells[0]))

    @property
    def filled_rows(self) -> list[Row]:
        return [row for row in self.rows if row.filled]

    @property
    def ends_in_values(self) -> bool:
        """Whether its last cell is a number or a list, and not several cells left together."""
        last = self.filled_rows[-1].filled[-1] if self.width > 1 else ""
        return is_number(last) or is_list(last)


def _read(lines: Sequence[str], separator: str, names: set[str]) -> _Reading:
    rows = cut_rows(lines, separator)
    filled = [row for row in rows if row.filled]
    widths = Counter(len(row.cells) for row in reversed(filled))
    del widths[1]  # Any separator fits a lone cell, so that is no evidence for one.
    header, found = _find_header(filled, names)
    if header and (separator != SPACES or 2 * widths[len(header.cells)] > len(filled)):
        width = len(header.cells)
        return _Reading(separator, rows, width, widths[width], header.line, found)
    if widths:
        ((width, count),) = widths.most_common(1)
        # Titles may outnumber the rows of a short file.
        if 2 * count >= len(filled) or (count > 1 and len(filled[-1].cells) == width):
            return _Reading(separator, rows, width, count)
    return _Reading(separator, rows)


def cut_rows(lines: Sequence[str], separator: str) -> list[Row]:
    """A few lines as rows. They may end within a quoted cell."""
    if not has_quoting(separator):
        at = None if separator == SPACES else separator
        return [Row(n, line.split(at) if line else []) for n, line in enumerate(lines, 1)]
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator)
    rows, line = [], 1
    for cells in reader:
        rows.append(Row(line, cells))
        line = reader.line_num + 1
    return rows


def _find_header(rows: Sequence[Row], names: set[str]) -> tuple[Row | None, int]:
    """The row with most of the names, among those with only titles above, and how many it has."""
    best, most, widest = None, 0, 0
    for row in rows if names else ():
        filled = row.filled
        if len(filled) > widest or len(row.cells) == 1 == widest:
            found = len(names.intersection(map(column_name, filled)))
            if found > most:
                best, most = row, found
        if all(map(is_number, filled)):
            break
        widest = max(widest, len(filled))
    return best, most


def _choose(lines: Sequence[str], separators: Sequence[str], names: set[str]) -> _Reading:
    """The reading with the best header, then with most rows of one width, then the first."""
    readings = [_read(lines, separator, names) for separator in separators]
    best = max(readings, key=lambda item: (item.names_found, item.agreeing, item.ends_in_values))
    return best if best.names_found or best.agreeing else _without_a_fit(lines)


def _without_a_fit(lines: Sequence[str]) -> _Reading:
    """One column, or ragged rows. Either way, a row of another width will be refused."""
    reading = _read(lines, "\t" if any("\t" in line for line in lines) else ",", set())
    several = [row for row in reading.filled_rows if len(row.cells) > 1]
    if reading.width == 1 and 2 * len(several) > len(reading.filled_rows):
        return replace(reading, width=len(several[0].cells))
    return reading


def _choose_for_bare_log(
    lines: Sequence[str], last_column: int, in_lists: str | None, name: str, warnings: list[str]
) -> _Reading:
    """Without a header, only the wanted column tells separators from those within a list of ids."""
    readings = (_read(lines, separator, set()) for separator in _LOG_SEPARATORS)
    fitting = {item.separator: item for item in readings if item.width > max(1, last_column)}
    if last_column and list(fitting)[:2] == [",", ";"]:
        raise BadInput(
            f"{name}: commas or semicolons could each separate its columns. Pass --separator."
        )
    if not last_column and in_lists and in_lists not in ("\t", ","):
        fitting.pop(in_lists, None)
    for reading in fitting.values():
        if last_column or reading.separator in ("\t", ",") or _has_unlike_columns(reading):
            return reading
    for reading in fitting.values():
        if reading.agreeing == len(reading.filled_rows) > 1:
            warnings.append(
                f"{name}: every line has {reading.width} parts between {reading.separator!r}, and "
                "is taken as one cell. If they are columns, pass --separator"
            )
    return _without_a_fit(lines)


def _has_unlike_columns(reading: _Reading) -> bool:
    """Whether the rows are an id and then other things, and so are not lists of ids."""
    rows = reading.filled_rows
    if reading.separator == SPACES or not all(is_whole(row.cells[0]) for row in rows):
        return False
    return reading.separator == "::" or not all(all(map(is_number, row.filled)) for row in rows)


def _used_columns(rows: Sequence[Row], width: int) -> range:
    """All but the empty columns that a spreadsheet leaves around a table."""
    used = {at for row in rows for at, cell in enumerate(row.cells[:width]) if cell.strip()}
    return range(min(used, default=0), max(used, default=width - 1) + 1)


def _is_header(
    first: Row,
    below: Sequence[Sequence[str]],
    names: set[str],
    expected: Expected,
    name: str,
    warnings: list[str],
) -> bool:
    cells, where = first.cells, f"{name}, line {first.line}"
    if any(map(is_fraction, cells)) or any(map(is_list, cells)):
        return False
    if not any(map(is_number, cells[1:] or cells)):
        return True
    labels = {column_name(cell) for cell in cells if not is_number(cell)}
    if expected.has_ids:
        return bool(labels & names) or not is_number(cells[0])

    # Columns may be called 0, 1, 2, ... (pandas) or 1, 2, 3, ..., which could be a row as well.
    numbers = [cell.strip() for cell in cells if is_number(cell)]
    under = (row[at] for at, cell in enumerate(cells) if is_number(cell) for row in below)
    decimals_below = any(is_number(cell) and not is_whole(cell) for cell in under)
    stands_out = decimals_below and all(map(is_whole, numbers))
    start = 1 if stands_out and numbers[:2] == ["1", "2"] else 0
    if numbers != [str(start + number) for number in range(len(numbers))]:
        if stands_out and labels & names:
            warnings.append(f"{where} holds whole numbers, but is taken as the header, not a row")
            return True
        if stands_out and set(numbers) != {"0"}:
            warnings.append(f"{where} has no decimals, but is taken as a row, not a title")
        return False
    if labels & {"", *names}:
        return True
    if stands_out and len(numbers) >= _LEAST_COUNTING_HEADER:
        warnings.append(f"{where}: took {', '.join(numbers[:3])}, ... as the header")
        return True
    raise BadInput(
        f"{where} counts up from {start}, so it may be a header or a row. "
        "Pass --header or --no-header."
    )
