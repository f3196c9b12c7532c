"""The bytes of one object: reading them at any offset, and writing them once."""

import errno
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO, cast

from embtool.errors import BrokenSource
from embtool.tables.bounds import MAX_HEADER_BYTES
from embtool.units import KIB, MIB, format_size

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

Bytes = bytes | bytearray | memoryview
CHUNK_BYTES = 4 * MIB


@dataclass(frozen=True)
class Costs:
    """What requests to a store cost, by which the planner sizes them.

    gap_bytes: reading through a gap of this size costs as much as one more request.
    request_bytes: a request of this size spends most of its time on its bytes.
    concurrency: how many threads a caller needs to hide the delay of its requests.
    part_bytes: unless it is 0, an object is sent front to back, in parts of at least this size.
    """

    gap_bytes: int = 4 * KIB
    request_bytes: int = MIB
    concurrency: int = 1
    part_bytes: int = 0


class Blob(ABC):
    """Bytes that can be read at any offset, from any thread. `name` is for messages."""

    name: str
    size: int
    costs = Costs()

    @abstractmethod
    def read_extents(self, offsets: Iterable[int], sizes: Iterable[int], out: memoryview) -> None:
        """Fill `out` with these parts of the bytes, back to back."""

    def read_into(self, offset: int, out: memoryview) -> None:
        self.read_extents((offset,), (len(out),), out)

    def read(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into(offset, memoryview(data))
        return data

    def chunks(self, offset: int, size: int) -> Iterator[bytearray]:
        for start in range(0, size, CHUNK_BYTES):
            yield self.read(offset + start, min(CHUNK_BYTES, size - start))

    def whole(self) -> bytes:
        """All of a file of metadata, which is parsed in memory."""
        if self.size > MAX_HEADER_BYTES:
            raise BrokenSource(f"{self.name} is far too large, at {format_size(self.size)}.")
        return bytes(self.read(0, self.size))

    def part(self, offset: int, size: int, name: str | None = None) -> "Blob":
        """A range of the bytes, such as a member of an archive."""
        if not 0 <= offset <= offset + size <= self.size:
            raise self.cut_short()
        return _Part(self, offset, size, name or self.name)

    def stream(self) -> BinaryIO:
        """A seekable stream, for a library that parses the bytes."""
        return io.BufferedReader(
            _BlobStream(_ReadAhead(self) if self.costs.concurrency > 1 else self)
        )

    def cut_short(self) -> BrokenSource:
        return BrokenSource(f"{self.name} is cut short. Was it copied or saved completely?")


class MemoryBlob(Blob):
    def __init__(self, data: Bytes, name: str) -> None:
        self.name, self.size, self._data = name, len(data), data

    def read_extents(self, offsets: Iterable[int], sizes: Iterable[int], out: memoryview) -> None:
        extents = zip(offsets, sizes, strict=True)
        data = b"".join(self._data[offset : offset + size] for offset, size in extents)
        if len(data) < len(out):
            raise self.cut_short()
        out[:] = data


class _Part(Blob):
    def __init__(self, whole: Blob, start: int, size: int, name: str) -> None:
        self.name, self.size, self.costs = name, size, whole.costs
        self._whole, self._start = whole, start

    def read_extents(self, offsets: Iterable[int], sizes: Iterable[int], out: memoryview) -> None:
        offsets, sizes = list(offsets), list(sizes)
        if any(offset + size > self.size for offset, size in zip(offsets, sizes, strict=True)):
            raise self.cut_short()
        self._whole.read_extents((self._start + offset for offset in offsets), sizes, out)


class _ReadAhead(Blob):
    """For one reader that takes little at a time. Requests grow for as long as it reads on.

    Once they have their full size, the next ones are made while the reader works on the last.
    """

    _LEAST_BYTES = 64 * KIB
    _REQUESTS_AHEAD = 2

    def __init__(self, blob: Blob) -> None:
        self.name, self.size, self._blob = blob.name, blob.size, blob
        self._start, self._held = 0, bytearray()
        # The threads start on use, and end with this object.
        self._threads = ThreadPoolExecutor(self._REQUESTS_AHEAD, "embtool")
        self._following: dict[int, Future[bytearray]] = {}

    def read_extents(self, offsets: Iterable[int], sizes: Iterable[int], out: memoryview) -> None:
        for offset, size in zip(offsets, sizes, strict=True):
            self._fill(offset, out[:size])
            out = out[size:]

    def _fill(self, offset: int, out: memoryview) -> None:
        while len(out):
            if not self._start <= offset < self._start + len(self._held):
                self._fetch(offset, len(out))
            held = memoryview(self._held)[offset - self._start :][: len(out)]
            out[: len(held)] = held
            offset, out = offset + len(held), out[len(held) :]

    def _fetch(self, offset: int, needed: int) -> None:
        most = self._blob.costs.request_bytes
        reads_on = bool(self._held) and offset == self._start + len(self._held)
        if reads_on and (following := self._following.pop(offset, None)):
            self._start, self._held = offset, following.result()
        else:
            self._following.clear()
            ahead = min(max(self._LEAST_BYTES, 4 * len(self._held) if reads_on else 0), most)
            size = max(needed, min(ahead, self.size - offset))
            self._start, self._held = offset, self._blob.read(offset, size)
        if reads_on and len(self._held) == most:
            for start in range(offset + most, self.size, most)[: self._REQUESTS_AHEAD]:
                if start not in self._following:
                    size = min(most, self.size - start)
                    self._following[start] = self._threads.submit(self._blob.read, start, size)


class _BlobStream(io.RawIOBase):
    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._blob.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self._blob.name)
        self._position = position
        return position

    def readinto(self, out: "WriteableBuffer") -> int:
        view = memoryview(out).cast("B")[: max(0, self._blob.size - self._position)]
        self._blob.read_into(self._position, view)
        self._position += len(view)
        return len(view)


class Upload(ABC):
    """A new object being written. Each byte is written at most once, from any thread.

    Bytes that are never written are zeros. A bucket has to keep whatever comes after a gap, in
    memory or in scratch, until the gap is written or skipped.
    """

    @abstractmethod
    def write(self, offset: int, data: Bytes) -> None: ...

    def skip(self, offset: int, size: int) -> None:  # noqa: B027
        """Say that these bytes will never be written."""

    def writer(self) -> BinaryIO:
        """A stream that writes the object front to back."""
        return appender(self.write)


def appender(write: Callable[[int, memoryview], object]) -> BinaryIO:
    """A write-only stream that cannot seek, over `write(offset, data)`."""
    return cast(BinaryIO, _Appender(write))


class _Appender(io.RawIOBase):
    def __init__(self, write: Callable[[int, memoryview], object]) -> None:
        self._write = write
        self._size = 0
        self._interrupt: KeyboardInterrupt | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: "ReadableBuffer") -> int:
        if self.closed:
            raise ValueError("write to a closed stream")
        if self._interrupt:  # pyarrow would add its footer, and wait again for a stalled pipe.
            raise self._interrupt
        view = memoryview(data).cast("B")
        try:
            self._write(self._size, view)
        except KeyboardInterrupt as interrupt:
            self._interrupt = interrupt
            raise
        self._size += len(view)
        return len(view)
