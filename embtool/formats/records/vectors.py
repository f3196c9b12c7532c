"""word2vec, fastText and GloVe files as records of a key and a list of values."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embtool.containers import spaced
from embtool.containers.cells import DecimalMark, as_mask
from embtool.containers.columns import ID_NAMES, ColumnType
from embtool.containers.delimited import Lines, peek_lines
from embtool.containers.detect import Container
from embtool.containers.dialect import SAMPLE_ROWS
from embtool.containers.kinds import Kind
from embtool.containers.records import Batch, Records, by_position
from embtool.containers.spelling import column_name, has_decimal_comma, is_fraction, is_whole
from embtool.containers.text import ENCODING_ADVICE
from embtool.errors import BadInput, BrokenSource, log
from embtool.formats.records.decoding import check_dim
from embtool.storage.blobs import CHUNK_BYTES
from embtool.tables.bounds import MAX_LINE_LENGTH


class _Vectors(Records):
    """claimed_rows: what a header says, if there is one."""

    claimed_rows: int | None = None

    def __init__(self, container: Container) -> None:
        self.name = container.name
        # These files have no columns to choose from.
        self.options = replace(container.options, id_column=None, key_column=None, value_columns=())
        self.names, self.types = ["key", "values"], [ColumnType.TEXT, ColumnType.LIST]

    def _check_count(self, found: int) -> None:
        if self.claimed_rows is not None and self.claimed_rows != found:
            hint = " Is it cut short?" if found < self.claimed_rows else ""
            raise BrokenSource(
                f"{self.name}: its header says {self.claimed_rows} rows, "
                f"but it holds {found}.{hint}"
            )


class TextVectors(_Vectors):
    """Lines of a key and its values, perhaps below a line `ROWS DIM`. Or of just the values."""

    def __init__(self, container: Container) -> None:
        super().__init__(container)
        lines, self._blocks = peek_lines(container.text())
        filled = [(n, line.rstrip(" \t")) for n, line in enumerate(lines, 1) if line.strip(" \t")]
        self._titles = list(itertools.takewhile(lambda item: spaced.is_title(item[1]), filled))
        if not (rows := filled[len(self._titles) :][:SAMPLE_ROWS]):
            raise BadInput(f"{self.name} holds no rows.")
        self._first_line, sample = rows[0][0], [line for _, line in rows]
        self._mark = DecimalMark(any(has_decimal_comma(spaced.words(row)[-1]) for row in sample))
        self._has_warned = False
        if container.kind is Kind.WORD2VEC and (header := spaced.HEADER.fullmatch(sample[0])):
            self.claimed_rows, self._dim = map(int, header.groups())
            self._first_line += 1
            if self._titles and all(len(line.split()) == 2 for line in sample):  # It may be a row.
                self._check_keys([spaced.words(line)[0] for line in sample], container)
        elif all(is_whole(word) for line in sample for word in line.split()):
            raise BadInput(
                f"{self.name} holds only whole numbers, so its first column may be keys or values. "
                "Put a line ROWS DIM above keys, or pass --separator ' ' and --key-column 0 if "
                "they are keys."
            )
        elif spaced.has_no_keys(sample):
            self.names, self.types, self._dim = (
                ["values"],
                [ColumnType.LIST],
                len(sample[0].split()),
            )
        else:
            self._dim = spaced.common_dim(sample)
            self._check_keys([spaced.words(line)[0] for line in sample], container)
        check_dim(self._dim, self.name)

    def _check_keys(self, keys: Sequence[str], container: Container) -> None:
        """Columns with spaces between them, as NumPy and R write them, look like GloVe."""
        heading = column_name(self._titles[-1][1]).replace('"', "") if self._titles else ""
        is_headed = heading.partition("_")[0] in ID_NAMES or "_id_" in heading
        if (is_headed or container.options.id_column == "0") and all(map(is_whole, keys)):
            raise BadInput(
                f"{self.name}: the numbers in its first column may be ids, but would be read as "
                "GloVe's keys. Pass --separator ' ' to read it as columns."
            )
        if all(len(key) > 2 and key[0] == key[-1] == '"' for key in keys):
            log.warning(f"{self.name}: the quotes are part of each key, as in {keys[0][:40]}")

    def batches(self, positions: Sequence[int] | None = None) -> Iterator[Batch]:
        for number, title in self._titles:
            log.warning(f"{self.name}, line {number}: skipped {title[:40]!r} as a title")
        count = 0
        for block in self._blocks:
            texts, numbers = Lines.of(block)
            texts = pc.ascii_rtrim(texts, " \t\n")
            unwanted = as_mask(pc.equal(texts, "")) | (numbers < self._first_line)
            lines = Lines(texts, numbers).without(unwanted)
            if len(lines.numbers):
                columns = self._keyed(lines) if len(self.names) > 1 else self._bare(lines)
                data = by_position(columns, range(len(columns)))
                yield Batch(data, self.name, "line", lines.numbers, self._mark)
            count += len(lines.numbers)
        self._check_count(count)

    def _bare(self, lines: Lines) -> list[pa.Array]:
        return [pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines.texts))]

    def _keyed(self, lines: Lines) -> list[pa.Array]:
        words = pc.split_pattern(lines.texts, " ")
        is_odd = words.value_lengths().to_numpy() != self._dim + 1
        is_odd |= as_mask(pc.match_substring_regex(lines.texts, "\t|  "))
        if is_odd.any():
            odd = zip(lines.numbers[is_odd], lines.texts.filter(is_odd).to_pylist(), strict=True)
            mended = pa.array([self._key_and_values(number, line) for number, line in odd])
            order = np.where(is_odd, len(words) + is_odd.cumsum() - 1, np.arange(len(words)))
            words = pa.concat_arrays([words, mended]).take(order)
        return [pc.list_element(words, 0), pc.list_slice(words, 1)]

    def _key_and_values(self, number: int, line: str) -> list[str]:
        """Split a line whose key has spaces, or whose gaps are not single spaces."""
        where, dim = f"{self.name}, line {number}", self._dim
        if not spaced.fits(line, dim):
            raise self._misfit(where, line)
        gap = list(spaced.GAP.finditer(line))[-dim]
        key = line[: gap.start()] or gap[0][:-1]  # A key may be nothing but a space.
        if spaced.VALUES_IN_KEY.search(key):
            raise BadInput(
                f"{where}: its key would be {key[:40]!r}, which holds values. "
                "Is a line break missing, or a value mistyped?"
            )
        if not self._has_warned and spaced.value_count(line) > dim:
            self._has_warned = True
            log.warning(f"{where}: took all of {key[:60]!r} as the key")
        return [key, *spaced.words(line)[-dim:]]

    def _misfit(self, where: str, line: str) -> BadInput:
        count, words, dim = spaced.value_count(line), spaced.words(line), self._dim
        if count < dim < len(words) and (not count or any(map(is_fraction, words[1 : -count - 1]))):
            return BadInput(f"{where}: {words[-count - 1][:40]!r} is not a number.")
        basis = "the other lines have" if self.claimed_rows is None else "the header says"
        hint = " If its key ends in a number, use CSV." if count > dim else ""
        return BadInput(f"{where}: {count} values, but {basis} {dim}.{hint}")


class BinaryVectors(_Vectors):
    """A line `ROWS DIM`, then each key, a space and its float32 values."""

    def __init__(self, container: Container) -> None:
        super().__init__(container)
        self._file = container.stream.buffered()
        header = spaced.BINARY_HEADER.match(self._file.readline())
        assert header is not None
        self.claimed_rows, self._dim = map(int, header.groups())
        check_dim(self._dim, self.name)
        self.schema = pa.schema({"key": pa.string(), "values": pa.list_(pa.float32(), self._dim)})

    def batches(self, positions: Sequence[int] | None = None) -> Iterator[Batch]:
        size, rest, count = self._dim * spaced.BINARY_VALUE.itemsize, b"", 0
        while len(rest) <= MAX_LINE_LENGTH + size and (chunk := self._file.read(CHUNK_BYTES)):
            data, start, rows = rest + chunk, 0, []
            keys: list[bytes] = []
            while 0 <= (space := data.find(b" ", start)) < len(data) - size:
                keys.append(data[start:space].removeprefix(b"\n"))
                start = space + 1 + size
                rows.append(data[space + 1 : start])
            if keys:
                values = pa.array(np.frombuffer(b"".join(rows), spaced.BINARY_VALUE))
                lists = pa.FixedSizeListArray.from_arrays(values, self._dim)
                columns = [pa.array(self._decoded(keys, count), pa.string()), lists]
                yield Batch.of_rows(by_position(columns, [0, 1]), self.name, count)
            rest, count = data[start:], count + len(keys)
        if rest.strip(b"\r\n"):
            raise BrokenSource(
                f"{self.name}: its header says {self.claimed_rows} rows of {self._dim} values, but "
                f"it holds {count} such rows and part of another. Is it cut short?"
            )
        self._check_count(count)

    def _decoded(self, keys: list[bytes], rows_before: int) -> list[str]:
        """The keys as text. They hold no spaces, so they are decoded as one."""
        data, advice = b" ".join(keys), ""
        if control := spaced.CONTROL.search(data):  # The bytes of values were taken for a key.
            fault = control.start()
        else:
            try:
                texts = data.decode(self.options.encoding, self.options.encoding_errors).split(" ")
                if len(texts) == len(keys):
                    return texts
                fault = 0  # An encoding such as UTF-16 does not write a space as one byte.
            except UnicodeDecodeError as error:
                fault, advice = error.start, f" If so, the key is at fault. {ENCODING_ADVICE}"
        index = data.count(b" ", 0, fault)
        raise BrokenSource(
            f"{self.name}, row {rows_before + index + 1}: {keys[index][:20]!r} is not a key in "
            f"{self.options.encoding.upper()}. Do the rows have {self._dim} values, as its header "
            f"says, and keys without spaces?{advice}"
        )
