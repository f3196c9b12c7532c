"""Nameless temporary files in `TMPDIR`. Even a killed process leaves nothing behind."""

import contextlib
import os
import shutil
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from embtool.errors import Conflict, SystemFailure
from embtool.storage import fs
from embtool.storage.blobs import CHUNK_BYTES, Blob, Bytes, MemoryBlob, Upload
from embtool.storage.interface import Info, Key, Pieces, Store
from embtool.storage.local import LocalFile
from embtool.storage.location import Location
from embtool.storage.staging import already_exists
from embtool.storage.traffic import Traffic

_ADVICE = "Point TMPDIR at a larger disk."


def free_scratch_bytes() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free


class Scratch(LocalFile):
    """One temporary file, which any number of users can share through `allocate`."""

    _traffic = Traffic()

    def __init__(self, name: str = "a scratch file") -> None:
        super().__init__(Path(tempfile.gettempdir()), writable=True)
        self.name = name
        self._users = 1  # Never idle: it could not be opened again.
        self._lock = threading.Lock()

    def _open(self) -> int:
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())

    def reserve(self, size: int, what: object) -> int:
        """Like `allocate`, but refuse at once to unpack something that the disk cannot hold."""
        try:
            fs.check_space(self.path, size)
        except SystemFailure as error:
            raise SystemFailure(f"cannot unpack {what}: {error} {_ADVICE}") from None
        return self.allocate(size)

    def allocate(self, size: int) -> int:
        """Reserve `size` bytes and return their offset."""
        with self._lock:
            offset, self.size = self.size, self.size + size
        return offset

    def write(self, offset: int, data: Bytes) -> None:
        try:
            with self as descriptor:
                fs.write_all(descriptor, data, offset)
        except OSError as error:
            raise SystemFailure(
                f"cannot write a scratch file in {self.path}: {error.strerror}. {_ADVICE}"
            ) from None
        with self._lock:
            self.size = max(self.size, offset + len(data))

    def append(self, data: Bytes) -> int:
        offset = self.allocate(len(data))
        self.write(offset, data)
        return offset

    def spool(self, stream: IO[bytes], name: str, size: int | None = None) -> Blob:
        """Copy the rest of a stream here. Without its `size`, nobody else may append meanwhile."""
        start = end = self.size if size is None else self.reserve(size, name)
        while chunk := stream.read(CHUNK_BYTES):
            self.write(end, chunk)
            end += len(chunk)
        return self.part(start, end - start, name)


class ScratchStore(Store):
    """Objects that only this process sees: the copy of a pipe, or the members of an archive."""

    def __init__(self) -> None:
        self._blobs: dict[Key, Blob] = {}
        self._folders: defaultdict[Key, set[str]] = defaultdict(set)
        self._locked: set[Key] = set()

    def add(self, key: Key, blob: Blob) -> Location:
        self._blobs[key] = blob
        for child, folder in zip((key, *key.parents), key.parents, strict=False):
            self._folders[folder].add(child.name)
        return Location(self, key)

    def stat(self, key: Key) -> Info | None:
        if blob := self._blobs.get(key):
            return Info("file", blob.size, tag=str(id(blob)))
        return Info("folder") if self._folders.get(key) else None

    def names(self, key: Key) -> list[str]:
        return sorted(self._folders.get(key, ()))

    def walk(self, key: Key) -> Iterator[tuple[Key, Info]]:
        if (info := self.stat(key)) and info.kind == "file":
            yield key, info
        for name in self.names(key):
            yield from self.walk(key / name)

    def open(self, key: Key, size: int, tag: str | None) -> Blob:
        return self._blobs[key]

    def get(self, key: Key, most: int | None) -> bytes:
        return Location(self, key).open().whole()[:most]

    def create(self, key: Key, size: int, pieces: Pieces) -> Upload:
        scratch = Scratch(str(key))
        if size:
            scratch.write(size - 1, b"\0")
        for offset, data in pieces:
            scratch.write(offset, data)
        self.add(key, scratch)
        return scratch

    def put(self, key: Key, data: bytes, *, if_absent: bool) -> None:
        if if_absent and key in self._blobs:
            raise FileExistsError(key)
        self.add(key, MemoryBlob(data, str(key)))

    def delete(self, key: Key) -> None:
        for found, _ in list(self.walk(key)):
            del self._blobs[found]
            for child, folder in zip((found, *found.parents), found.parents, strict=False):
                if not self.stat(child):
                    self._folders[folder].discard(child.name)

    @contextlib.contextmanager
    def lock(self, key: Key, wait: float) -> Iterator[None]:
        if key in self._locked:
            raise Conflict(f"{key} is busy.")
        self._locked.add(key)
        try:
            yield
        finally:
            self._locked.remove(key)

    def is_locked(self, key: Key) -> bool:
        return key in self._locked

    def staging(self, key: Key, token: str) -> Key:
        return key

    @contextlib.contextmanager
    def publishing(
        self, keys: Sequence[Key], token: str, force: bool, marks: Sequence[Key]
    ) -> Iterator[None]:
        """Nobody else can see an object here, so outputs are written in place."""
        if taken := [key for key in keys if self.stat(key)]:
            raise already_exists(taken[0])
        try:
            yield
        except BaseException:
            for key in keys:
                self.delete(key)
            raise
