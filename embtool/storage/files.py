"""Positional reads and writes on any number of files, with few of them open at once."""

import contextlib
import io
import os
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from embtool.core.errors import BrokenSource, EmbtoolError, SystemFailure
from embtool.core.sizes import KIB, MIB
from embtool.storage import fs
from embtool.storage.traffic import TRAFFIC, Traffic

MOST_OPEN_FILES = 96
CHUNK_BYTES = 4 * MIB
_WRITEBACK_BYTES = 256 * KIB
_lock = threading.Lock()
_idle: "OrderedDict[int, weakref.ref[File]]" = OrderedDict()  # Open but unused, oldest first.
_listener = threading.local()


@contextlib.contextmanager
def noting_writes(note: Callable[[Path, int, fs.Bytes], None]) -> Iterator[None]:
    """Call `note(path, offset, data)` for what this thread writes inside, scratch files aside."""
    _listener.note = note
    try:
        yield
    finally:
        del _listener.note


class File:
    """A file that opens when it is used, and closes when idle too long or forgotten."""

    _traffic = TRAFFIC

    def __init__(self, path: Path, writable: bool = False) -> None:
        self.path = path
        self._flags = os.O_RDWR if writable else os.O_RDONLY
        self._descriptor: int | None = None
        self._users = 0
        self._inode: int | None = None

    def __del__(self, close: Any = os.close) -> None:
        if self._descriptor is not None:
            close(self._descriptor)

    def cut_short(self) -> EmbtoolError:
        """The error for a read that goes past the end."""
        return BrokenSource(f"{self.path} is cut short. Was it copied or saved completely?")

    def opened(self, status: os.stat_result) -> None:
        """Look the file over each time that it is opened."""
        if self._inode not in (None, status.st_ino):
            raise BrokenSource(f"{self.path} was replaced while it was being read. Try again.")
        self._inode = status.st_ino

    def missing(self, error: FileNotFoundError) -> Exception:
        """The error for a file that is not there."""
        return error

    def failed(self, error: OSError) -> Exception:
        """The error for a read or write that the system refused."""
        return fs.naming(error, self.path)

    def __enter__(self) -> int:
        with _lock:
            if self._descriptor is None:
                self._descriptor = self._open()
            _idle.pop(id(self), None)
            self._users += 1
            return self._descriptor

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with _lock:
            self._users -= 1
            if not self._users:
                _idle[id(self)] = weakref.ref(self)
            while len(_idle) > MOST_OPEN_FILES:
                oldest = _idle.popitem(last=False)[1]()
                if oldest is not None and oldest._descriptor is not None:
                    descriptor, oldest._descriptor = oldest._descriptor, None
                    os.close(descriptor)
        if isinstance(error, OSError):
            raise self.failed(error) from None

    def _open(self) -> int:
        try:
            descriptor = os.open(self.path, self._flags)
        except FileNotFoundError as error:
            raise self.missing(error) from None
        try:
            self.opened(os.fstat(descriptor))
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def create(self, size: int, pieces: Iterable[tuple[int, bytes]] = ()) -> None:
        """Make the file: zeros, but for `pieces` at their offsets."""
        with fs.closing(fs.create(self.path), self.path) as descriptor:
            fs.truncate(descriptor, size)
            for offset, data in pieces:
                self._note(offset, data)
                fs.write_all(descriptor, data, offset)

    def read_extents(self, offsets: Iterable[int], sizes: Iterable[int], out: memoryview) -> None:
        """Fill `out` with these parts of the file, back to back."""
        preadv, start = os.preadv, 0
        with self as descriptor:
            for offset, size in zip(offsets, sizes, strict=True):
                stop = start + size
                while start < stop:
                    got = preadv(descriptor, (out[start:stop],), offset)
                    if not got:
                        raise self.cut_short()
                    start, offset = start + got, offset + got
        self._traffic.count(read=start)

    def read_into(self, offset: int, out: memoryview) -> None:
        self.read_extents((offset,), (len(out),), out)

    def read(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into(offset, memoryview(data))
        return data

    def chunks(self, offset: int, size: int) -> Iterator[bytearray]:
        for start in range(0, size, CHUNK_BYTES):
            yield self.read(offset + start, min(CHUNK_BYTES, size - start))

    def _note(self, offset: int, data: fs.Bytes) -> None:
        self._traffic.count(written=len(data))
        if note := getattr(_listener, "note", None):
            note(self.path, offset, data)

    def write(self, offset: int, data: fs.Bytes) -> None:
        self._note(offset, data)
        with self as descriptor:
            fs.write_all(descriptor, data, offset)
            if len(data) >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
                # Starts the disk now, so that the final sync has little left to wait for.
                os.posix_fadvise(descriptor, offset, len(data), os.POSIX_FADV_DONTNEED)


class Scratch(File):
    """A nameless temporary file in `TMPDIR`. Even a killed process leaves nothing behind."""

    _traffic = Traffic()

    def __init__(self) -> None:
        super().__init__(Path(tempfile.gettempdir()), writable=True)
        self._users = 1  # Never idle: it could not be opened again.
        self._size = 0

    def _open(self) -> int:
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())

    def allocate(self, size: int) -> int:
        """Reserve `size` bytes and return their offset."""
        with _lock:
            offset, self._size = self._size, self._size + size
        return offset

    def write(self, offset: int, data: fs.Bytes) -> None:
        try:
            with self as descriptor:
                fs.write_all(descriptor, data, offset)
        except OSError as error:
            raise SystemFailure(
                f"cannot write a scratch file in {self.path}: {error.strerror}. "
                "Point TMPDIR at a larger disk."
            ) from None

    def append(self, data: fs.Bytes) -> int:
        offset = self.allocate(len(data))
        self.write(offset, data)
        return offset


class Appender(io.RawIOBase):
    """A write-only stream that cannot seek, over `write(offset, data)`."""

    def __init__(self, write: Callable[[int, memoryview], object]) -> None:
        self._write = write
        self._size = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        if self.closed:
            raise ValueError("write to a closed stream")
        view = memoryview(data).cast("B")
        self._write(self._size, view)
        self._size += len(view)
        return len(view)


@contextlib.contextmanager
def spooled(stream: Any) -> Iterator[Path]:
    """A path with the bytes of a stream, for formats that must seek."""
    with tempfile.TemporaryDirectory(prefix="embtool-") as directory:
        path = Path(directory, "stdin")
        with path.open("wb") as file:
            while chunk := stream.read(CHUNK_BYTES):
                file.write(chunk)
        yield path
