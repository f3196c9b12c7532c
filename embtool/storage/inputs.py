"""Input paths and streams: a file, a pipe or stdin, gzipped or not."""

import contextlib
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from embtool.core.errors import BadInput, BrokenSource
from embtool.core.sizes import KIB
from embtool.storage.outputs import STANDARD_STREAM, check_local

HEAD_BYTES = 64 * KIB
_GZIP_MAGIC = b"\x1f\x8b"


class Input(io.RawIOBase):
    """A stream whose first bytes, `head`, can be looked at before it is read."""

    def __init__(self, stream: Any, name: str) -> None:
        self.name = name
        self._stream = stream
        self.head = b""
        self._unread = memoryview(b"")
        head = bytearray(HEAD_BYTES)
        self.head = bytes(head[: self.readinto(head)])
        self._unread = memoryview(self.head)

    def readable(self) -> bool:
        return True

    def readinto(self, out: Any) -> int:
        if count := min(len(out), len(self._unread)):
            out[:count], self._unread = self._unread[:count], self._unread[count:]
            return count
        try:
            return self._stream.readinto(out)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise BrokenSource(f"{self.name} is cut short or damaged: {error}.") from None

    def buffered(self) -> BinaryIO:
        return io.BufferedReader(self, HEAD_BYTES)


def unzipped(head: bytes) -> bytes:
    """A file's first bytes, with gzip undone as far as they reach."""
    if not head.startswith(_GZIP_MAGIC):
        return head
    try:
        return zlib.decompressobj(wbits=31).decompress(head, HEAD_BYTES)
    except zlib.error:
        return head


def is_stream(path: Path) -> bool:
    """Whether it can be read only once, front to back."""
    return str(path) == STANDARD_STREAM or (path.exists() and not (path.is_file() or path.is_dir()))


def check_exists(path: Path) -> None:
    check_local(path)
    if not path.exists():
        raise BadInput(f"{path} does not exist.")


@contextlib.contextmanager
def open_input(path: Path) -> Iterator[Input]:
    """The bytes of a file or of `-`, with gzip undone."""
    with contextlib.ExitStack() as stack:
        if str(path) == STANDARD_STREAM:
            if sys.stdin is None or sys.stdin.isatty():
                raise BadInput("- means stdin, but nothing is piped in.")
            stream = Input(sys.stdin.buffer, "stdin")
        else:
            check_exists(path)
            if path.is_dir():
                raise BadInput(f"{path} is a directory, but a file is needed here.")
            stream = Input(stack.enter_context(path.open("rb")), str(path))
        if stream.head.startswith(_GZIP_MAGIC):
            stream = Input(gzip.GzipFile(fileobj=stream.buffered()), stream.name)
        yield stream
