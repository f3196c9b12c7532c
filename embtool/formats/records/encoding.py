"""Writing one table a row at a time, each with its key, gzipped if the name says so."""

import contextlib
import gzip
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import BinaryIO, cast

import numpy as np

from embtool.engine.group import Group
from embtool.engine.plan import Transfer
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.errors import BadInput, listed, log
from embtool.formats.interface import Destination
from embtool.layout.placement import Block
from embtool.rows.sorting.key_lists import next_batch
from embtool.tables.table import PARAMETERS

ID, KEY = "id", "key"  # The columns that embtool writes.
VALUE_PREFIX = f"{PARAMETERS}_"  # Of a column for each dimension.
DETAILS = b"embtool"  # The key of a table's settings in Parquet's metadata.
_GZIP_LEVEL = 1  # Higher levels take several times as long for a few percent, on digits.
_TEXT_BYTES = 12  # About what one value takes as text.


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
