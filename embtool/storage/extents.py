"""A range of a file, which is read at any offset or as a stream."""

import io
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from embtool.core.limits import MAX_HEADER_BYTES
from embtool.storage.files import File

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


@dataclass(frozen=True)
class Extent:
    """Some bytes of a file: a whole file, a member of an archive or a value of a database."""

    file: File
    offset: int
    size: int

    @classmethod
    def of_file(cls, path: Path) -> "Extent":
        return cls(File(path), 0, path.stat().st_size)

    @classmethod
    def holding(cls, data: bytes) -> "Extent":
        return cls(_InMemory(data), 0, len(data))

    def part(self, offset: int, size: int) -> "Extent":
        if not 0 <= offset <= offset + size <= self.size:
            raise ValueError("it is cut short")
        return Extent(self.file, self.offset + offset, size)

    def whole(self) -> bytes:
        if self.size > MAX_HEADER_BYTES:
            raise ValueError("it is far too large")
        return bytes(self.file.read(self.offset, self.size))

    def json(self) -> Any:
        return json.loads(self.whole())

    def stream(self) -> io.BufferedReader:
        return io.BufferedReader(_Stream(self))


class _InMemory(File):
    def __init__(self, data: bytes) -> None:
        super().__init__(Path())
        self._data = data

    def read_extents(self, offsets: Iterable[int], sizes: Iterable[int], out: memoryview) -> None:
        parts = zip(offsets, sizes, strict=True)
        out[:] = b"".join(self._data[offset : offset + size] for offset, size in parts)


class _Stream(io.RawIOBase):
    def __init__(self, extent: Extent) -> None:
        self._extent = extent
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._extent.size)[whence]
        return self._position

    def readinto(self, out: "WriteableBuffer") -> int:
        view = memoryview(out).cast("B")[: max(0, self._extent.size - self._position)]
        self._extent.file.read_into(self._extent.offset + self._position, view)
        self._position += len(view)
        return len(view)
