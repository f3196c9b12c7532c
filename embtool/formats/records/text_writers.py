"""Writing a table as CSV, TSV, GloVe or word2vec: a line for each row, with its key or id first."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from embtool.containers import spaced
from embtool.containers.dialect import SAMPLE_ROWS
from embtool.containers.kinds import Kind, kind_of_file
from embtool.containers.options import NO_OPTIONS
from embtool.containers.spelling import guard
from embtool.engine.source import Source
from embtool.errors import BadInput
from embtool.formats.interface import Destination
from embtool.formats.records.encoding import ID, KEY, VALUE_PREFIX, RowWriter
from embtool.tables.dtypes import arithmetic_dtype
from embtool.tables.table import PARAMETERS


class CsvWriter(RowWriter):
    format = "csv"
    separator = ","

    def write_header(self) -> None:
        dtype = "" if self.spec.dtype == np.float32 else f":{self.spec.dtype.name}"
        names = (f"{VALUE_PREFIX}{number}{dtype}" for number in range(self.spec.dim))
        label = KEY if self.table.keys else ID
        self.stream.write(f"{self.separator.join([label, *names])}\n".encode())

    def write_rows(
        self, ids: range, keys: Sequence[str] | None, arrays: Mapping[str, np.ndarray]
    ) -> None:
        self.check_one_line(keys or ())
        labels = map(_cell, keys) if keys else map(str, ids)
        self.stream.write(_text_lines(labels, arrays[PARAMETERS], self.separator))


def _cell(key: str) -> str:
    return '"' + guard(key).replace('"', '""') + '"'


class TsvWriter(CsvWriter):
    format = "tsv"
    separator = "\t"


class SpacedWriter(RowWriter):
    """A table without keys gets its ids in their place."""

    def __init__(self, source: Source, destination: Destination) -> None:
        super().__init__(source, destination)
        if self.spec.dtype == np.float64:
            raise BadInput(
                f"table {self.spec.name!r} is float64, but {self.format} holds float32. "
                "Pass --dtype float32, or write .csv or .parquet."
            )

    def write_rows(
        self, ids: range, keys: Sequence[str] | None, arrays: Mapping[str, np.ndarray]
    ) -> None:
        self.check_one_line(keys or ())
        for key in keys or ():
            if " " in key or "\t" in key:
                self._check_spaces(key)
        self.stream.write(_text_lines(keys or map(str, ids), arrays[PARAMETERS], " "))

    def _check_spaces(self, key: str) -> None:
        if key.endswith((" ", "\t")):
            raise self.refuse_key(key, "which ends in a space")
        if not spaced.fits(f"{key} 0.5", 1):
            raise self.refuse_key(key, "whose end would pass for a value")
        if spaced.VALUES_IN_KEY.search(key):
            raise self.refuse_key(key, "which would pass for two joined rows")


class GloveWriter(SpacedWriter):
    format = "glove"

    def write_rows(
        self, ids: range, keys: Sequence[str] | None, arrays: Mapping[str, np.ndarray]
    ) -> None:
        if keys and ids.start == 0 and not _reads_back(keys, min(self.spec.dim, 2)):
            raise self.refuse_key(keys[0], "at its start, where it would be read as something else")
        super().write_rows(ids, keys, arrays)


def _reads_back(keys: Sequence[str], dim: int) -> bool:
    """With no header, only the first lines tell a reader where the keys end."""
    sample = [key + " 0.5" * dim for key in keys[:SAMPLE_ROWS]]
    kind = kind_of_file("\n".join(sample).encode(), "", NO_OPTIONS)
    if keys[0].startswith("\ufeff") or kind is not Kind.SPACED:
        return False
    return not spaced.has_no_keys(sample) and spaced.common_dim(sample) == dim


class Word2vecWriter(SpacedWriter):
    format = "word2vec"

    def write_header(self) -> None:
        self.stream.write(b"%d %d\n" % (self.spec.rows, self.spec.dim))


class BinaryWord2vecWriter(Word2vecWriter):
    format = "word2vec-binary"

    def __init__(self, source: Source, destination: Destination) -> None:
        super().__init__(source, destination)
        self.nbytes = self.spec.rows * (self.spec.dim + 2) * spaced.BINARY_VALUE.itemsize

    def write_rows(
        self, ids: range, keys: Sequence[str] | None, arrays: Mapping[str, np.ndarray]
    ) -> None:
        for key in keys or ():
            if " " in key or spaced.CONTROL.search(key.encode()):
                raise self.refuse_key(key, "which has a space or a control character")
        labels = (f"{label} ".encode() for label in keys or ids)
        rows = map(np.ndarray.tobytes, arrays[PARAMETERS].astype(spaced.BINARY_VALUE))
        parts = zip(labels, rows, itertools.repeat(b"\n"))
        self.stream.write(b"".join(itertools.chain.from_iterable(parts)))


def _text_lines(labels: Iterator[str] | Sequence[str], values: np.ndarray, separator: str) -> bytes:
    """A line for each label and its row, in the fewest digits that read back to the same bits."""
    import pyarrow as pa
    import pyarrow.compute as pc

    with np.errstate(invalid="ignore"):
        flat = values.astype(arithmetic_dtype(values.dtype)).reshape(-1)
        texts = pa.array(flat).cast(pa.string())
        # Readers round to float64 first, which now and then lands on a neighbour. And a value
        # written like a whole number could pass for an id, or for the end of a key.
        needs_repr = texts.cast(pa.float64()).to_numpy().astype(flat.dtype) != flat
        needs_repr |= flat == np.trunc(flat)
        if needs_repr.any():
            exact = pa.array(map(repr, flat[needs_repr].tolist()), pa.string())
            texts = pc.replace_with_mask(texts, needs_repr, exact)
    edges = np.arange(0, len(flat) + 1, values.shape[1], dtype=np.int32)
    rows = pc.binary_join(pa.ListArray.from_arrays(edges, texts), separator).to_pylist()
    lines = (f"{label}{separator}{row}\n" for label, row in zip(labels, rows, strict=True))
    return "".join(lines).encode()
