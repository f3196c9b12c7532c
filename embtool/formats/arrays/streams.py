"""Writing formats that are arrays one after another, each behind a header."""

import functools
from collections.abc import Mapping
from typing import BinaryIO

import numpy as np

from embtool.engine.group import Group
from embtool.engine.plan import Transfer
from embtool.engine.sink import Sink
from embtool.layout.placement import Block
from embtool.rows.readers import RowReader
from embtool.storage.publishing import Output
from embtool.tables.dtypes import raw_bytes

_HEADER_BYTES = 256  # For each array, roughly.


class StreamSink(Sink):
    """Writes `prologue`, then each array's bytes to the stream that `start_array` returns."""

    sequential = True
    stream: BinaryIO

    def __init__(
        self, output: Output, readers: Mapping[str, RowReader], prologue: bytes = b""
    ) -> None:
        self.readers = readers
        self.outputs = [output]
        self._prologue = prologue
        self._waiting = iter(readers)
        self._current: tuple[str, BinaryIO] | None = None
        self.transfers = [
            Transfer.in_id_order([reader], functools.partial(self._write, key))
            for key, reader in readers.items()
        ]
        self.nbytes = sum(item.nbytes + _HEADER_BYTES for item in self.transfers)

    def start_array(self, key: str) -> BinaryIO:
        return self.stream

    def begin(self, group: Group) -> None:
        self.stream = self.outputs[0].stream()
        self.stream.write(self._prologue)

    def _write(self, key: str, block: Block, values: list[np.ndarray]) -> None:
        while self._current is None or self._current[0] != key:  # Empty arrays have no block.
            following = next(self._waiting)
            self._current = following, self.start_array(following)
        self._current[1].write(raw_bytes(values[0]))

    def finish(self, group: Group) -> None:
        for key in self._waiting:
            self.start_array(key)
