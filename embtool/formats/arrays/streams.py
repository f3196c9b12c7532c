"""Writing formats that are arrays one after another, each behind a header."""

import contextlib
import functools
import zipfile
from collections.abc import Mapping
from typing import BinaryIO, cast

import numpy as np

from embtool.engine.group import Group
from embtool.engine.plan import Transfer
from embtool.engine.sink import Sink
from embtool.layout.placement import Block, Placement
from embtool.rows.readers import RowReader
from embtool.storage.publishing import Output
from embtool.tables.dtypes import raw_bytes

_HEADER_BYTES = 256  # For each array, roughly.


class StreamSink(Sink):
    """Writes `prologue`, then each array's bytes to the stream that `start_array` returns."""

    sequential = True
    ends_with_rows = True  # So a bucket can complete the file at once, and free its buffer.
    stream: BinaryIO

    def __init__(
        self, output: Output, readers: Mapping[str, RowReader], prologue: bytes = b""
    ) -> None:
        self.readers = readers
        self.outputs = [output]
        self._prologue = prologue
        self._waiting = iter(readers)
        self._current: tuple[str, BinaryIO] | None = None
        path = (lambda _: output.staging) if self.ends_with_rows else None
        self.transfers = [
            Transfer(
                [reader], functools.partial(self._write, key), Placement(reader.rows), path=path
            )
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


class ZipSink(StreamSink):
    """Writes a zip archive. Its `start_array` returns `member`, after any `start_member`."""

    ends_with_rows = False
    member: BinaryIO

    def __init__(self, output: Output, readers: Mapping[str, RowReader]) -> None:
        super().__init__(output, readers)
        self._archive_open = contextlib.ExitStack()
        self._member_open = contextlib.ExitStack()

    def begin(self, group: Group) -> None:
        super().begin(group)
        self._archive = self._archive_open.enter_context(zipfile.ZipFile(self.stream, "w"))
        self._archive_open.push(self._member_open)

    def start_member(self, name: str) -> BinaryIO:
        self._member_open.close()
        member = self._archive.open(zipfile.ZipInfo(name), "w", force_zip64=True)
        self.member = cast(BinaryIO, self._member_open.enter_context(member))
        return self.member

    def finish(self, group: Group) -> None:
        super().finish(group)
        self._archive_open.close()

    def abandon(self) -> None:
        # With the stream closed first, a reader of stdout gets no archive that looks whole.
        with contextlib.suppress(OSError, ValueError, AttributeError), self._archive_open:
            self.stream.close()
