"""What embtool needs of a place that keeps bytes, and how it names an object there.

A `Store` has only operations that a bucket has too, or that a bucket can ignore. Nothing above
this package renames, links or appends.
"""

import errno
import fnmatch
import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, BinaryIO, Literal, cast

from embtool.errors import BrokenSource
from embtool.tables.bounds import MAX_HEADER_BYTES
from embtool.units import KIB, MIB, format_size

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

Key = PurePosixPath
Bytes = bytes | bytearray | memoryview
Pieces = Iterable[tuple[int, bytes]]  # Parts of a file, each with its offset.
CHUNK_BYTES = 4 * MIB
STANDARD_STREAM = "-"
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Info:
    """What a store knows of an object without reading it.

    kind: a stream, such as a pipe, can be read only once.
    modified: in nanoseconds. Every machine that sees the object sees the same time.
    tag: it differs once the object has been changed or replaced.
    """

    kind: Literal["file", "folder", "stream"]
    size: int = 0
    modified: int = 0
    tag: str = ""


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


class Store(ABC):
    """A place that keeps objects by key. A folder is the keys that start with its own.

    Callers use it through `Location`. The methods with a body need one only in some stores.

    is_remote: it is a bucket. Every request takes a while, and nothing can be renamed.
    """

    costs = Costs()
    is_remote = False

    @abstractmethod
    def stat(self, key: Key) -> Info | None: ...

    @abstractmethod
    def names(self, key: Key) -> list[str]:
        """The sorted names directly in a folder. There are none if it is no folder."""

    @abstractmethod
    def walk(self, key: Key) -> Iterator[tuple[Key, Info]]:
        """Every file at or under the key, in a fixed order."""

    @abstractmethod
    def open(self, key: Key, size: int, tag: str | None) -> Blob:
        """With a `tag`, any read raises `SourceChanged` once the object has another."""

    @abstractmethod
    def get(self, key: Key, most: int | None) -> bytes:
        """A small object or its start, in one request, so never a mix of two `put`s."""

    @abstractmethod
    def create(self, key: Key, size: int, pieces: Pieces) -> Upload:
        """Begin an object that does not exist, with some known parts. A `size` of 0 is unknown."""

    @abstractmethod
    def put(self, key: Key, data: bytes, *, if_absent: bool) -> None:
        """Write a small object in one step. With `if_absent`, raise FileExistsError if it exists.

        After any other error, only reading it back can tell whether it was written.
        """

    @abstractmethod
    def delete(self, key: Key) -> None:
        """Remove all that is at or under the key, as far as possible. This never fails."""

    @abstractmethod
    def lock(self, key: Key, wait: float) -> AbstractContextManager[None]:
        """Take turns at a folder, which need not exist. Raises `Conflict` after `wait` seconds."""

    @abstractmethod
    def is_locked(self, key: Key) -> bool: ...

    @abstractmethod
    def staging(self, key: Key, token: str) -> Key:
        """Where the writer with this token writes an output until it is published."""

    @abstractmethod
    def publishing(
        self, keys: Sequence[Key], token: str, force: bool, marks: Sequence[Key]
    ) -> AbstractContextManager[None]:
        """Publish outputs if the body succeeds, the first one last. Otherwise leave no trace.

        With `force` they replace what was there at the start, but nothing that appeared since.
        A store that cannot rename removes the `marks` first, and completes them last, in order.
        """

    def is_unfinished(self, keys: Sequence[Key], marks: Sequence[Key]) -> bool:
        """Whether what lies at these outputs was left by a writer that did not publish it."""
        return False

    def keep(self, key: Key) -> None:  # noqa: B027
        """Count an object that an earlier attempt finished as part of what is being published."""

    def describe(self, key: Key) -> str:
        """The key as a user writes it."""
        return str(key)

    def sync(self, key: Key) -> str | None:
        """Complete an object, or the names in a folder, so that they survive a power loss.

        A bucket returns the object's tag, the first time.
        """
        return None

    def stat_files(self, keys: Sequence[Key]) -> list[Info | None]:
        """`stat` for many keys that are expected to be files."""
        return [self.stat(key) for key in keys]

    def entries(self, key: Key) -> Mapping[str, Info | None]:
        """What `names` lists, each with what `stat` would give."""
        return {name: self.stat(key / name) for name in self.names(key)}

    def walk_after(self, key: Key, after: str) -> Iterator[tuple[Key, Info]]:
        return (found for found in self.walk(key) if found[0].relative_to(key).parts[0] > after)

    def names_after(self, key: Key, after: str) -> list[str]:
        return [name for name in self.names(key) if name > after]

    def copy(self, source: Key, key: Key) -> None:
        """Copy an object without reading it. Raises OSError where that cannot be done."""
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP), self.describe(key))

    def delete_file(self, key: Key) -> None:
        """`delete` for what is known to be no folder, which saves a bucket the listing."""
        self.delete(key)

    def make_folder(self, key: Key) -> None:  # noqa: B027
        """Make a folder exist while it is still empty."""

    def check_space(self, key: Key, needed: int) -> None:  # noqa: B027
        """Raise `SystemFailure` unless there is room for so many bytes."""

    def resolve(self, key: Key) -> Key:
        """The one name of an object that may have several."""
        return key


class Pins(dict[Key, Info]):
    """Each file as it was first opened.

    In a bucket it also keeps all that was looked up or listed, so that nothing is asked twice.
    """

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[Key, Info | None] = {}
        self._listed: dict[Key, Mapping[str, Info | None]] = {}
        self._walked: dict[Key, list[tuple[Key, Info]]] = {}

    def stat(self, store: Store, key: Key) -> Info | None:
        if key not in self._seen:
            listed = self._listed.get(key.parent)
            self._seen[key] = listed.get(key.name) if listed else store.stat(key)
        return self._seen[key]

    def names(self, store: Store, key: Key) -> list[str]:
        if key not in self._listed:
            known = self._listed.get(key.parent, {}).get(key.name) or self._seen.get(key)
            self._listed[key] = {} if known and known.kind == "file" else store.entries(key)
        return list(self._listed[key])

    def walk(self, store: Store, key: Key) -> list[tuple[Key, Info]]:
        if (info := self._seen.get(key)) and info.kind == "file":
            return [(key, info)]
        if key not in self._walked:
            self._walked[key] = list(store.walk(key))
            self._seen = dict(self._walked[key]) | self._seen
        return self._walked[key]


@dataclass(frozen=True)
class Location:
    """An object or a folder in a store, which need not exist. `inputs.locate` parses one.

    pins: for a pinned location, and all that are reached from it, each file as first opened.
    """

    store: Store
    key: Key
    pins: Pins | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return self.store.describe(self.key)

    def __truediv__(self, name: str) -> "Location":
        return self.at(self.key / name)

    def at(self, key: Key) -> "Location":
        return Location(self.store, key, self.pins)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def parent(self) -> "Location":
        return self.at(self.key.parent)

    @property
    def scheme(self) -> str:
        """`gs` or `s3` in a bucket, and otherwise empty."""
        return self.key.parts[0].removesuffix(":") if self.store.is_remote else ""

    def for_result(self) -> Path | str:
        """A path, or a URL as text, since `Path` would drop one of its slashes."""
        return str(self) if self.store.is_remote else Path(self.key)

    @property
    def is_standard_stream(self) -> bool:
        return str(self.key) == STANDARD_STREAM

    def with_name(self, name: str) -> "Location":
        return self.at(self.key.with_name(name))

    def resolved(self) -> "Location":
        return self.at(self.store.resolve(self.key))

    def lineage(self) -> list["Location"]:
        """This location and the folders that hold it, innermost first, each by its one name."""
        real = self.resolved()
        return [real, *map(self.at, real.key.parents)]

    @property
    def _memory(self) -> Pins | None:
        return self.pins if self.store.is_remote else None

    def stat(self) -> Info | None:
        if self._memory is not None:
            return self._memory.stat(self.store, self.key)
        return self.store.stat(self.key)

    def exists(self) -> bool:
        return self.stat() is not None

    def is_file(self) -> bool:
        return (info := self.stat()) is not None and info.kind == "file"

    def is_folder(self) -> bool:
        return (info := self.stat()) is not None and info.kind == "folder"

    def is_stream(self) -> bool:
        """Whether it can be read only once, front to back."""
        info = None if self.store.is_remote else self.stat()
        return self.is_standard_stream or (info is not None and info.kind == "stream")

    def names(self, after: str = "") -> list[str]:
        """The sorted names in a folder. With `after`, a bucket lists only the later ones."""
        if after:
            return self.store.names_after(self.key, after)
        if self._memory is not None:
            return self._memory.names(self.store, self.key)
        return self.store.names(self.key)

    def walk(self, after: str = "") -> Iterator[tuple["Location", Info]]:
        """Every file at or under this location, or only under the names that follow `after`."""
        found: Iterable[tuple[Key, Info]]
        if after:
            found = self.store.walk_after(self.key, after)
        elif self._memory is not None:
            found = self._memory.walk(self.store, self.key)
        else:
            found = self.store.walk(self.key)
        for key, info in found:
            yield self.at(key), info

    def glob(self) -> list["Location"]:
        """What exists and matches this location, read as a shell's pattern. In sorted order."""
        found = [self.at(Key())]
        for part in self.key.parts:
            if not _WILDCARD.search(part):
                found = [folder / part for folder in found]
                continue
            found = [
                folder / name
                for folder in found
                for name in fnmatch.filter(folder.names(), part)
                if part.startswith(".") or not name.startswith(".")
            ]
        return [location for location in found if location.exists()]

    def pinned(self) -> "Location":
        """The same place, to be read as one version: a file that changes can no longer be read."""
        return self if self.pins is not None else replace(self, pins=Pins())

    def open(self) -> Blob:
        info = (self.pins and self.pins.get(self.key)) or self.stat()
        if info is None or info.kind == "folder":
            code = errno.EISDIR if info else errno.ENOENT
            raise OSError(code, os.strerror(code), str(self))
        if self.pins is None:
            return self.store.open(self.key, info.size, None)
        return self.store.open(self.key, info.size, self.pins.setdefault(self.key, info).tag)

    def get(self, most: int | None = None) -> bytes:
        return self.store.get(self.key, most)

    def create(self, size: int = 0, pieces: Pieces = ()) -> Upload:
        return self.store.create(self.key, size, pieces)

    def write(self, data: bytes) -> None:
        """Create a small file that is part of something larger, and is published with it."""
        self.create(len(data), [(0, data)])
        if self.store.is_remote:
            self.sync()

    def put(self, data: bytes, *, if_absent: bool = False) -> None:
        self.store.put(self.key, data, if_absent=if_absent)

    def copy_to(self, other: "Location") -> None:
        self.store.copy(self.key, other.key)

    def delete(self) -> None:
        self.store.delete(self.key)

    def delete_file(self) -> None:
        self.store.delete_file(self.key)

    def sync(self) -> str | None:
        return self.store.sync(self.key)

    def keep(self) -> None:
        self.store.keep(self.key)

    def check_space(self, needed: int) -> None:
        self.store.check_space(self.key, needed)
