"""Writing one table a row at a time, each with its key, gzipped if the name says so."""

import contextlib
import gzip
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO, cast

import numpy as np

from embtool.containers import spaced
from embtool.engine.group import Group
from embtool.engine.plan import Transfer
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.errors import BadInput, listed, log
from embtool.formats.interface import Destination
from embtool.layout.placement import Block
from embtool.rows.sorting.key_lists import next_batch
from embtool.tables.dtypes import arithmetic_dtype
from embtool.tables.table import PARAMETERS

_GZIP_LEVEL = 1  # Higher levels take several times as long for a few percent, on digits.
_TEXT_BYTES = 12  # About what one value takes as text.


def is_named(destination: Destination, suffix: str) -> bool:
    """Whether the output's name has this suffix, gzipped or not."""
    return destination.path.name.lower().endswith((suffix, f"{suffix}.gz"))


class RowWriter(Sink, ABC):
    """Calls `write_rows` for each piece of the table. Before `finish`, `nbytes` is a guess."""

    sequential = True
    format: str
    holds_slots = False
    piece_values = 1 << 17

    def __init__(self, source: Source, destination: Destination) -> None:
        if len(source.tables) > 1:
            raise BadInput(
                f"a {self.format} file holds one table, but {source.name} has several: "
                f"{listed(source.tables)}. Pick one with --table."
            )
        (self.table,) = source.tables.values()
        self.spec = spec = self.table.spec
        if spec.slots and not self.holds_slots:
            log.warning(f"{self.format} holds only parameters: left out {listed(spec.slots)}")
        self._arrays = list(spec.arrays) if self.holds_slots else [PARAMETERS]
        self.outputs = [destination.file()]
        self._gzip = destination.path.name.lower().endswith(".gz")
        self._file: BinaryIO | None = None
        self.open_parts = contextlib.ExitStack()
        readers = [self.table.readers[name] for name in self._arrays]
        self.transfers = [Transfer.in_id_order(readers, self._write)]
        self.nbytes = spec.rows * (spec.dim + 1) * _TEXT_BYTES // (2 if self._gzip else 1)

    def write_header(self) -> None:
        """Write whatever comes before the first row to `self.stream`."""

    @abstractmethod
    def write_rows(
        self, ids: range, keys: Sequence[str] | None, arrays: Mapping[str, np.ndarray]
    ) -> None:
        """Write these rows to `self.stream`."""

    def refuse_key(self, key: str, cause: str) -> BadInput:
        return BadInput(
            f"table {self.spec.name!r}: {self.format} cannot hold the key {key[:60]!r}, {cause}. "
            "Write .parquet, which holds any key."
        )

    def check_one_line(self, keys: Sequence[str]) -> None:
        joined = "".join(keys)
        for character in "\n\r\0":
            if character in joined:
                bad = next(key for key in keys if character in key)
                raise self.refuse_key(bad, "which has a line break or a NUL")

    def begin(self, group: Group) -> None:
        self._file = self.stream = self.outputs[0].stream()
        if self._gzip:
            zipped = gzip.GzipFile("", "wb", _GZIP_LEVEL, self._file, mtime=0)
            self.stream = cast(BinaryIO, self.open_parts.enter_context(zipped))
        self._keys = itertools.chain.from_iterable(self.table.keys()) if self.table.keys else None
        self.write_header()

    def _write(self, block: Block, values: list[np.ndarray]) -> None:
        step = max(1, self.piece_values // ((self.spec.dim + 8) * len(values)))
        done = 0
        while done < len(block):
            count, keys = min(step, len(block) - done), None
            if self._keys:
                keys = next_batch(self._keys, count)
                count = len(keys)  # Long keys make a piece shorter.
                assert count, "the table has fewer keys than rows"
            ids = range(block.start + done, block.start + done + count)
            pieces = (array[done : done + count] for array in values)
            self.write_rows(ids, keys, dict(zip(self._arrays, pieces, strict=True)))
            done += count

    def finish(self, group: Group) -> None:
        self.open_parts.close()
        assert self._file is not None
        self.nbytes = self._file.tell()

    def abandon(self) -> None:
        # With the stream closed first, a reader of stdout gets no file that looks whole.
        with contextlib.suppress(OSError, ValueError), self.open_parts:
            if self._file is not None:
                self._file.close()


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
        self.stream.write(text_lines(keys or map(str, ids), arrays[PARAMETERS], " "))

    def _check_spaces(self, key: str) -> None:
        if key.endswith((" ", "\t")):
            raise self.refuse_key(key, "which ends in a space")
        if not spaced.fits(f"{key} 0.5", 1):
            raise self.refuse_key(key, "whose end would pass for a value")
        if spaced.VALUES_IN_KEY.search(key):
            raise self.refuse_key(key, "which would pass for two joined rows")


def text_lines(labels: Iterator[str] | Sequence[str], values: np.ndarray, separator: str) -> bytes:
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
