"""CSV and TSV as people save them: any usual separator, title rows, decimal commas."""

import csv
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from embtool.errors import BadInput, log
from embtool.storage.inputs import Input
from embtool.storage.text import column_name, lines
from embtool.tables.bounds import MAX_LINE_LENGTH

Row = tuple[int, list[str]]
_SEPARATORS = "\t;|,"  # A comma comes last, since it may be a decimal mark beside the others.
_SAMPLE_LINES = 50
_DECLARED = re.compile(r'"?sep=([\t;|,])"?\s*', re.I)  # Excel's first line.
_NUMBER = re.compile(
    r"[+\u2212-]?(?:(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[+\u2212-]?\d+)?|nan|inf|infinity)", re.I | re.A
)
_INTEGER = re.compile(r"([+-]?\d{1,4000})(?:[.,]0{1,2})?", re.A)
_WHOLE = re.compile(r"[+\u2212-]?\d+", re.A)
_THOUSANDS = re.compile(r"[+\u2212-]?[1-9]\d{0,2},\d{3}", re.A)

csv.field_size_limit(MAX_LINE_LENGTH)


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_whole(cell: str) -> bool:
    """Whether it is written as a whole number: `7`, but not `7.0`."""
    return _WHOLE.fullmatch(cell.strip()) is not None


def is_fraction(cell: str) -> bool:
    """Whether it is written with a decimal mark. `nan` and `1e5` could be words."""
    return ("." in cell or "," in cell) and is_number(cell) and not cell.strip().endswith(",")


def parse_integer(cell: str, where: str) -> int:
    """A whole number, never read through a float. `7.0` is 7; `7.000` may be 7,000."""
    match = _INTEGER.fullmatch(cell.strip())
    if not match:
        raise BadInput(f"{where}: {cell[:40]!r} is not a whole number in plain digits.")
    return int(match[1])


class Numbers:
    """Reads one file's numbers. A file keeps to one decimal mark, or `1.234` would be a guess.

    sample: cells from its start, which may show that a comma is a decimal mark.
    """

    def __init__(self, name: str, sample: Iterable[str] = (), commas: bool = False) -> None:
        self._name = name
        self._mark = ""
        self._commas = commas or any(map(_has_decimal_comma, sample))

    def parse(self, cells: Sequence[str], line: int) -> np.ndarray:
        """The cells as float64."""
        joined, plain = "".join(cells), cells
        if "," in joined or not joined.isascii():
            plain = [cell.replace(",", ".").replace("\u2212", "-") for cell in cells]
        try:
            if "_" in joined:
                raise ValueError
            values = np.array(plain, np.float64)
        except ValueError:
            bad = next((cell for cell in cells if not is_number(cell)), joined)
            cause = f"{bad[:40]!r} is not a number" if bad.strip() else "a number is missing"
            raise BadInput(f"{self._name}, line {line}: {cause}.") from None
        if np.isinf(values).any():
            self._refuse_overflow(cells, values, line)
        for mark in ".,":
            if mark != self._mark and mark in joined:
                self._adopt(mark, cells, line)
        return values

    def _refuse_overflow(self, cells: Sequence[str], values: np.ndarray, line: int) -> None:
        for cell in itertools.compress(cells, np.isinf(values)):
            if "inf" not in cell.lower():
                raise BadInput(f"{self._name}, line {line}: {cell[:40]!r} is too large a number.")

    def _adopt(self, mark: str, cells: Sequence[str], line: int) -> None:
        cell = next(cell.strip() for cell in cells if mark in cell)
        if self._mark:
            cause = f"numbers use both points and commas, as in {cell!r}"
        elif mark == "," and not (self._commas or any(map(_has_decimal_comma, cells))):
            cause = f"the comma in {cell!r} may mark decimals or thousands"
        else:
            self._mark = mark
            return
        raise BadInput(
            f"{self._name}, line {line}: {cause}. "
            "Save numbers with a decimal point and no thousands separator."
        )


def _has_decimal_comma(cell: str) -> bool:
    return "," in cell and is_number(cell) and not _THOUSANDS.fullmatch(cell.strip())


class Delimited:
    """The rows of a file as `(line number, cells)`, all of one width.

    `first` is the first row below any titles, which may be a header: the caller decides, and
    `rows` repeats it.

    columns: names that a header would hold. A row near the top with one of them settles the
        separator, becomes `first`, and sets `has_header`. Later copies of it are left out.
    sparse: cells may be empty, so a row of empty cells counts, as does one with only its first
        cell filled. In a file of one column, so does a blank line between rows.
    separators: those that it may use. The last is taken for a file of one column.
    """

    def __init__(
        self,
        stream: Input,
        *,
        columns: Collection[str] = (),
        sparse: bool = False,
        separators: str = _SEPARATORS,
    ) -> None:
        self.name = stream.name
        self._sparse = sparse
        text = lines(stream)
        sample = _first_lines(text)
        if sample and (declared := _DECLARED.fullmatch(sample[0])):
            separators, sample[0] = declared[1], "\n"
        shape = _find_shape(sample, separators, {column_name(name) for name in columns})
        self.separator, self.width, self.has_header = shape.separator, shape.width, shape.header > 0
        rows = self._parse(itertools.chain(sample, text))
        first = next((row for row in rows if not self._precedes_table(row, shape.header)), None)
        if first is None:
            raise BadInput(f"{self.name} is empty.")
        top = [cells for number, cells in _loose_rows(sample, self.separator) if number >= first[0]]
        self._used = slice(0, self.width) if sparse else _used_columns(top, self.width)
        self.width = self._used.stop - self._used.start
        self._numbers = Numbers(self.name, itertools.chain(*top), commas=self.separator == ";")
        self.first = self._fitted(*first)
        self.rows = self._body(first[0], rows)

    def numbers(self, cells: Sequence[str], line: int) -> np.ndarray:
        """The cells as float64."""
        return self._numbers.parse(cells, line)

    def _parse(self, text: Iterator[str]) -> Iterator[Row]:
        reader = csv.reader(text, delimiter=self.separator, strict=True)
        number = 1
        try:
            for cells in reader:
                # A stray quote swallows whole rows, up to the next one.
                if reader.line_num > number and any(map(self._holds_a_row, cells)):
                    raise csv.Error("a quote runs over whole rows")
                yield number, cells
                number = reader.line_num + 1
        except csv.Error as error:
            raise BadInput(
                f"{self.name}, line {number}: a quote is out of place ({error}). "
                "Put a cell with quotes between quotes, and double those inside it."
            ) from None

    def _holds_a_row(self, cell: str) -> bool:
        return "\n" in cell and cell.count(self.separator) >= self.width - 1

    def _precedes_table(self, row: Row, header: int) -> bool:
        number, cells = row
        filled = _filled(cells)
        if header:
            precedes = number < header
        elif self._sparse:
            precedes = not cells or (len(cells) == 1 < self.width and not is_number(cells[0]))
        else:
            precedes = not filled or (len(filled) == 1 < self.width and not is_number(filled[0]))
        if precedes and filled:
            log.warning(f"{self.name}, line {number}: skipped {filled[0][:40]!r} as a title")
        return precedes

    def _body(self, start: int, rows: Iterator[Row]) -> Iterator[Row]:
        yield start, self.first
        header = self.first[1:] if self.has_header and self.width > 1 else None
        least = min(2, self.width) if self._sparse else math.inf  # Empty cells that make a row.
        blanks = range(0)
        for number, cells in rows:
            if len(cells) < least and not any(map(str.strip, cells)):
                blanks = range(blanks.start if blanks else number, number + 1)
                continue
            if blanks and self._sparse and self.width == 1:
                yield from ((blank, [""]) for blank in blanks)
            blanks = range(0)
            if len(cells) != self.width or self._used.start:
                cells = self._fitted(number, cells)
            if cells[1:] == header and cells[0].strip('\ufeff"') == self.first[0]:
                log.warning(f"{self.name}, line {number}: skipped a copy of the header")
            else:
                yield number, cells

    def _fitted(self, number: int, cells: list[str]) -> list[str]:
        """The row without the empty columns that a spreadsheet leaves around a table."""
        used = self._used
        if len(cells) < used.stop or _filled(cells[: used.start] + cells[used.stop :]):
            raise BadInput(
                f"{self.name}, line {number}: {len(cells)} columns, "
                f"but the other lines have {self.width}."
            )
        return cells[used]


class _Shape(NamedTuple):
    """A way to cut the first lines. Of two, the greater fits better."""

    names: int  # How many of the expected names the header holds.
    agreeing: int  # How many rows have `width` cells.
    rank: int
    separator: str
    width: int
    header: int  # Its line, or 0.


def _find_shape(sample: list[str], separators: str, names: set[str]) -> _Shape:
    shapes = []
    for rank, separator in enumerate(separators):
        rows = [row for row in _loose_rows(sample, separator) if _filled(row[1])]
        widths = Counter(len(cells) for _, cells in reversed(rows))
        if header := _find_header(rows, names):
            line, cells = header
            found = len(names.intersection(map(column_name, cells)))
            # A lone name is the header whatever the separator, so it is no evidence for one.
            agreeing = widths[len(cells)] if len(cells) > 1 else 0
            shapes.append(_Shape(found, agreeing, -rank, separator, len(cells), line))
        elif several := [item for item in widths.most_common() if item[0] > 1]:
            width, count = several[0]
            if 2 * count >= len(rows) or (count > 1 and len(rows[-1][1]) == width):
                shapes.append(_Shape(0, count, -rank, separator, width, 0))
    return max(shapes, default=_Shape(0, 0, 0, separators[-1], 1, 0))


def _find_header(rows: list[Row], names: set[str]) -> Row | None:
    """The row with most of the names, among those that have only titles above them."""
    best, most, widest = None, 0, 0
    for number, cells in rows if names else ():
        filled = _filled(cells)
        found = len(names.intersection(map(column_name, cells)))
        if found > most and (len(filled) > widest or len(cells) == 1 == widest):
            best, most = (number, cells), found
        if all(map(is_number, filled)):
            break
        widest = max(widest, len(filled))
    return best


def _first_lines(text: Iterator[str]) -> list[str]:
    sample, size = [], 0
    for line in text:
        sample.append(line)
        size += len(line)
        if len(sample) >= _SAMPLE_LINES or size > MAX_LINE_LENGTH:
            break
    return sample


def _loose_rows(sample: list[str], separator: str) -> Iterator[Row]:
    """Rows as far as they can be told: the sample may end inside a quoted cell."""
    reader, number = csv.reader(sample, delimiter=separator), 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error:
        return


def _used_columns(rows: list[list[str]], width: int) -> slice:
    used = [index for cells in rows for index, cell in enumerate(cells[:width]) if cell.strip()]
    return slice(min(used, default=0), max(used, default=width - 1) + 1)


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]
