"""CSV and its relatives as records. Every cell is a string, exactly as it was written."""

import codecs
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from embtool.containers.cells import DecimalMark, as_mask, text_bytes
from embtool.containers.columns import type_of_cells
from embtool.containers.detect import Container
from embtool.containers.dialect import (
    SAMPLE_ROWS,
    SPACES,
    Expected,
    cut_rows,
    find_dialect,
    has_quoting,
    wrong_width,
)
from embtool.containers.records import BYTES_AHEAD, Batch, Records, by_position
from embtool.containers.spelling import has_decimal_comma, is_number
from embtool.containers.text import TextBlock
from embtool.engine.plan import worker_count
from embtool.errors import BadInput, log
from embtool.storage.threads import map_ahead
from embtool.tables.bounds import MAX_LINE_LENGTH

_SAMPLE_LENGTH = 1 << 19  # Characters. Of very long lines, a few are enough.
_LEAST_SAMPLE_LINES = 3
_LENGTH_A_COLUMN = 1 << 10
_TABLE_LENGTH_FACTOR = 32  # Threads trade Python's lock many times for each batch.
_MOST_TABLE_LENGTH = 3 << 19
_LOG_LENGTH_FACTOR = 96  # A log's columns are converted one by one, so each costs far more.
_MOST_LOG_LENGTH = 4 << 20
_MOST_ARROW_COLUMNS = 1 << 13  # Arrow's parser takes some kilobytes for each.
_UNIT_SEPARATOR = "\x1f"  # Arrow splits at one character, so this stands in for longer ones.


class Lines(NamedTuple):
    """Lines, or rows that may span several, with the number of the line that each starts at.

    Each keeps its newline, so that their bytes are text that Arrow can parse as it lies.
    """

    texts: pa.Array
    numbers: np.ndarray

    @classmethod
    def of(cls, block: TextBlock) -> "Lines":
        edges = pa.py_buffer(np.append(0, block.line_ends).astype(np.int32))
        texts = pa.StringArray.from_buffers(len(block.line_ends), edges, pa.py_buffer(block.utf8))
        return cls(texts, np.arange(len(texts)) + block.line)

    def first_bytes(self) -> bytes:
        """The first byte of each."""
        sizes = pc.binary_length(self.texts).to_numpy()
        return np.frombuffer(text_bytes(self.texts), np.uint8)[sizes.cumsum() - sizes].tobytes()

    def without(self, unwanted: np.ndarray) -> "Lines":
        if not unwanted.any():
            return self
        return Lines(self.texts.filter(~unwanted), self.numbers[~unwanted])


def peek_lines(blocks: Iterator[TextBlock]) -> tuple[list[str], Iterator[TextBlock]]:
    """The lines of a text's first rows, and all of its blocks again."""
    lines: list[str] = []
    taken, length, quotes, rows = [], 0, 0, 0
    for block in blocks:
        taken.append(block)
        for match in re.finditer("(.*)\n", block.text):
            lines.append(line := match[1])
            length += len(line) + 1
            quotes += line.count('"')
            if line.strip() and quotes % 2 == 0:  # Otherwise a quoted cell may go on.
                rows += 1
            is_long = length > _SAMPLE_LENGTH and len(lines) >= _LEAST_SAMPLE_LINES
            if rows >= SAMPLE_ROWS or is_long:
                return lines, itertools.chain(taken, blocks)
    return lines, iter(taken)


class DelimitedRecords(Records):
    def __init__(self, container: Container, expected: Expected) -> None:
        self.name, self.options = container.name, container.options
        self._sparse = expected.sparse
        lines, self._blocks = peek_lines(container.text())
        self._dialect = dialect = find_dialect(lines, self.name, self.options, expected)
        self.separator, self.sample = dialect.separator, dialect.sample
        header, width = dialect.header, len(dialect.used)
        self.has_header, self.has_rows = header is not None, dialect.has_rows
        self.names = header.cells if header else [str(position) for position in range(width)]
        columns = zip(*self.sample, strict=True) if self.sample else [()] * width
        self.types = [type_of_cells(cells, at == width - 1) for at, cells in enumerate(columns)]
        # Where files were joined the header comes again, perhaps behind a byte-order mark.
        self._header_copies = []
        if header and width > 1 and not all(map(is_number, header.cells)):
            self._header_copies = [f"{mark}{lines[header.line - 1]}\n" for mark in ("", "\ufeff")]

    def batches(self, positions: Sequence[int] | None = None) -> Iterator[Batch]:
        wanted, separator = self._wanted(positions), self._dialect.separator
        for warning in self._dialect.warnings:
            log.warning(warning)
        cells = itertools.chain.from_iterable(self.sample)
        mark = DecimalMark(separator == ";" or any(map(has_decimal_comma, cells)))

        def parse(rows: Lines) -> Batch:
            data = by_position(self._columns(rows, wanted), wanted)
            return Batch(data, self.name, "line", rows.numbers, mark)

        kept = (self._without_header_copies(self._without_blanks(rows)) for rows in self._rows())
        filled = (rows for rows in kept if len(rows.numbers))
        merged = _merged(filled, self._least_length())
        yield from map_ahead(
            parse, merged, worker_count(), lambda rows: rows.texts.nbytes / BYTES_AHEAD
        )

    def _rows(self) -> Iterator[Lines]:
        """The rows below the header. What ends a block may go on in the next, so it waits."""
        rest = ""
        for block in _from_line(self._blocks, self._dialect.first_line):
            if rest:
                block = TextBlock(block.line - rest.count("\n"), rest + block.text)
            text = block.text
            if '"' in text and has_quoting(self._dialect.separator):
                rows, rest = self._quoted_rows(block)
            else:
                rows, rest = Lines.of(block), ""
            if not rest and text[-2:] in ("\n", "\n\n"):  # Blank lines wait for a row.
                filled = text.rstrip("\n")
                rest = text[len(filled) + 1 :] if filled else text
                count = len(rows.numbers) - len(rest)
                rows = Lines(rows.texts[:count], rows.numbers[:count])
            yield rows
            if len(rest) > MAX_LINE_LENGTH and rest.strip():
                break
        if rest.strip():
            raise self._stray_quote(block.line + text.count("\n") - rest.count("\n"))

    def _least_length(self) -> int:
        """Each column of a batch has a fixed cost, which needs enough rows to be spread over."""
        least = _LENGTH_A_COLUMN * min(len(self.names), _MOST_ARROW_COLUMNS)
        if self._sparse:
            return max(least, min(least * _LOG_LENGTH_FACTOR, _MOST_LOG_LENGTH))
        return max(least, min(least * _TABLE_LENGTH_FACTOR, _MOST_TABLE_LENGTH))

    def _quoted_rows(self, block: TextBlock) -> tuple[Lines, str]:
        """The whole rows of a block, and the text from the first quote that is not closed well.

        Arrow accepts any quotes, and then joins or changes cells without a word.
        """
        edge = re.escape(self._dialect.separator) + "\n"
        quoted = f'(?<![^{edge}])"(?:[^"]++|"")*+"(?=[{edge}])'
        row = f'(?:[^"\n]++|{quoted}|(?<=[^{edge}])")*+'
        found = re.findall(f"({row}\n)|((?s:.+))", block.text)
        rest = found.pop()[1] if found[-1][1] else ""
        texts = pa.array([text for text, _ in found], pa.string())
        breaks = pc.count_substring(texts, "\n").to_numpy() - 1
        numbers = block.line + np.arange(len(texts)) + breaks.cumsum() - breaks
        for index in np.flatnonzero(breaks):  # A stray quote swallows rows, up to the next one.
            for cell in re.findall(quoted, found[index][0]):
                if "\n" in cell and cell.count(self._dialect.separator) >= len(self.names) - 1:
                    raise self._stray_quote(numbers[index])
        return Lines(texts, numbers), rest

    def _stray_quote(self, line: int) -> BadInput:
        return BadInput(
            f"{self.name}, line {line}: a quote is out of place. "
            "Put a cell with quotes between quotes, and double those inside it."
        )

    def _without_blanks(self, rows: Lines) -> Lines:
        if not self._dialect.separator[0].isalnum() and rows.first_bytes().isalnum():
            return rows  # This is much quicker to see than that no row matches below.
        separator = "".join(f"\\x{{{ord(char):x}}}" for char in self._dialect.separator)
        if not self._sparse:
            blank = rf'^(?:\s|""|{separator})*$'
        elif len(self.names) > 1:
            blank = "^ *\n$"
        else:
            return rows
        return rows.without(as_mask(pc.match_substring_regex(rows.texts, blank)))

    def _without_header_copies(self, rows: Lines) -> Lines:
        copies = np.zeros(len(rows.numbers), bool)
        for text in self._header_copies:
            copies |= as_mask(pc.equal(rows.texts, text))
        for line in rows.numbers[copies]:
            log.warning(f"{self.name}, line {line}: skipped a copy of the header")
        return rows.without(copies)

    def _columns(self, rows: Lines, wanted: Sequence[int]) -> list[pa.Array]:
        texts, separator, used = rows.texts, self._dialect.separator, self._dialect.used
        if separator == SPACES:
            words = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(texts))
            texts = pc.binary_join_element_wise(pc.binary_join(words, _UNIT_SEPARATOR), "\n", "")
            separator = _UNIT_SEPARATOR
        elif not has_quoting(separator):
            texts = pc.replace_substring(texts, separator, _UNIT_SEPARATOR)
            separator = _UNIT_SEPARATOR
        included = [*range(used.start), *(used[position] for position in wanted)]
        columns, misfits = _parse(texts, separator, used.stop, included)
        if misfits:  # Empty cells to the right of the table are a margin too.
            lines = _without_newlines(texts)
            for index, cells in misfits.items():
                lines[index], *extra = lines[index].rsplit(separator, max(0, cells - used.stop))
                if cells < used.stop or "".join(extra).strip(' "'):
                    raise wrong_width(f"{self.name}, line {rows.numbers[index]}", cells, len(used))
            texts = pa.array([f"{line}\n" for line in lines])
            columns, _ = _parse(texts, separator, used.stop, included)
        for margin in columns[: used.start]:
            if (filled := as_mask(pc.not_equal(pc.utf8_trim_whitespace(margin), ""))).any():
                where = f"{self.name}, line {rows.numbers[filled.argmax()]}"
                raise wrong_width(where, used.stop, len(used))
        return columns[used.start :]


def _from_line(blocks: Iterable[TextBlock], first: int) -> Iterator[TextBlock]:
    for block in blocks:
        if block.line >= first:
            yield block
        elif text := block.text.split("\n", first - block.line)[-1]:
            yield TextBlock(first, text)


def _merged(runs: Iterator[Lines], least: int) -> Iterator[Lines]:
    """Runs of at least so many bytes, but for the last."""
    for first in runs:
        some, size = [first], first.texts.nbytes
        while size < least and (more := next(runs, None)):
            some.append(more)
            size += more.texts.nbytes
        texts, numbers = zip(*some, strict=True)
        yield first if len(some) == 1 else Lines(pa.concat_arrays(texts), np.concatenate(numbers))


def _without_newlines(rows: pa.Array) -> list[str]:
    return [row[:-1] for row in rows.to_pylist()]


def _parse(
    rows: pa.Array, separator: str, width: int, included: Sequence[int]
) -> tuple[list[pa.Array], dict[int, int]]:
    """These columns of the rows. Or none, and how many cells each row has that lacks `width`."""
    if width > _MOST_ARROW_COLUMNS:
        cells = [row.cells for row in cut_rows(_without_newlines(rows), separator)]
        if misfits := {index: len(row) for index, row in enumerate(cells) if len(row) != width}:
            return [], misfits
        by_column = pa.array(itertools.chain.from_iterable(zip(*cells, strict=True)), pa.string())
        return [by_column.slice(at * len(rows), len(rows)) for at in included], {}
    misfits = {}

    def note(row: pyarrow.csv.InvalidRow) -> str:
        misfits[row.number - 1] = row.actual_columns
        return "skip"

    data = text_bytes(rows)
    if bytes(data[:3]) == codecs.BOM_UTF8:  # Arrow drops one byte-order mark, but this is a key's.
        data = memoryview(codecs.BOM_UTF8 + data)
    names = [str(position) for position in included]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(
            column_names=list(map(str, range(width))), block_size=len(data) + 1, use_threads=False
        ),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            quote_char=False if separator == _UNIT_SEPARATOR else '"',
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=note,
        ),
        pyarrow.csv.ConvertOptions(
            include_columns=names,
            column_types=dict.fromkeys(names, pa.string()),
            check_utf8=False,
            null_values=[],  # No string is null, but Arrow would index these for each column.
        ),
    )
    return [] if misfits else table.combine_chunks().to_batches()[0].columns, misfits
