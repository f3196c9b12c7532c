"""CSV and TSV as people save them: any usual separator, title rows, decimal commas."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from embtool.core.errors import BadInput, log
from embtool.core.limits import MAX_LINE_LENGTH
from embtool.storage.inputs import Input
from embtool.storage.text import lines

_SEPARATORS = "\t;|,"  # A comma comes last, since it may be a decimal mark beside the others.
_SAMPLE_LINES = 50
_NUMBER = re.compile(
    r"[+-]?(?:(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d+)?|nan|inf|infinity)", re.I | re.A
)
_INTEGER = re.compile(r"([+-]?\d{1,4000})(?:[.,]0{1,2})?", re.A)

csv.field_size_limit(MAX_LINE_LENGTH)


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def parse_integer(cell: str, where: str) -> int:
    """A whole number, never read through a float. `7.0` is 7; `7.000` may be 7,000."""
    match = _INTEGER.fullmatch(cell.strip())
    if not match:
        raise BadInput(f"{where}: {cell[:40]!r} is not a whole number in plain digits.")
    return int(match[1])


class Delimited:
    """The rows of a file as `(line number, cells)`, all of one width.

    `first` is the first row, which may be a header: the caller decides, and `rows` repeats it.
    """

    def __init__(self, stream: Input) -> None:
        self.name = stream.name
        text = lines(stream)
        sample = list(itertools.islice(text, _SAMPLE_LINES))
        self.separator, self.width = _find_separator(sample)
        self._decimal_mark = ""
        rows = self._parse(itertools.chain(sample, text))
        first = next((row for row in rows if not self._is_title(*row)), None)
        if first is None:
            raise BadInput(f"{self.name} is empty.")
        self.first = first[1]
        self.rows = self._same_width(itertools.chain([first], rows))

    def _parse(self, text: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(text, delimiter=self.separator, strict=True)
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise BadInput(f"{self.name}, line {reader.line_num}: {error}.") from None

    def _is_title(self, number: int, cells: list[str]) -> bool:
        filled = [cell for cell in cells if cell.strip()]
        if self.width == 1 or filled != cells[:1] or is_number(filled[0]):
            return False
        log.warning(f"{self.name}, line {number}: skipped {filled[0][:40]!r} as a title")
        return True

    def _same_width(self, rows: Iterator[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str]]]:
        for number, cells in rows:
            if len(cells) != self.width:
                raise BadInput(
                    f"{self.name}, line {number}: {len(cells)} columns, "
                    f"but the other lines have {self.width}."
                )
            yield number, cells

    def numbers(self, cells: Sequence[str], line: int) -> np.ndarray:
        """The cells as float64. A file keeps to one decimal mark, or `1.234` would be a guess."""
        joined = "".join(cells)
        for mark in ".,":
            if mark in joined and self._decimal_mark != mark:
                if self._decimal_mark:
                    raise BadInput(
                        f"{self.name}, line {line}: numbers use both points and commas. "
                        "Save them with one decimal mark and no thousands separator."
                    )
                self._decimal_mark = mark
        plain = [cell.replace(",", ".") for cell in cells] if "," in joined else cells
        try:
            if "_" not in joined:
                return np.array(plain, np.float64)
        except ValueError:
            pass
        bad = next((cell for cell in cells if not is_number(cell)), joined)
        raise BadInput(f"{self.name}, line {line}: {bad[:40]!r} is not a number.")


def _find_separator(sample: list[str]) -> tuple[str, int]:
    """The separator that cuts most lines into the same number of cells, and that number."""
    filled = [line for line in sample if line.strip()]
    for separator in _SEPARATORS:
        widths = Counter(len(cells) for cells in csv.reader(reversed(filled), delimiter=separator))
        for width, count in widths.most_common(1):
            if width > 1 and 2 * count >= len(filled):
                return separator, width
    return ",", 1
