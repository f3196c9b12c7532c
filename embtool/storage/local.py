"""The store on this machine's file systems. Few of its files are open at any time."""

import contextlib
import errno
import fcntl
import os
import secrets
import stat
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from embtool.errors import BadInput, Conflict, SourceChanged, log
from embtool.storage import fs
from embtool.storage.blobs import Blob, Bytes, Upload
from embtool.storage.flushing import flushing
from embtool.storage.interface import Info, Key, Pieces, Store
from embtool.storage.staging import Stage, Staged
from embtool.storage.traffic import TRAFFIC
from embtool.storage.turns import waiting
from embtool.units import KIB

MOST_OPEN_FILES = 96
_WRITEBACK_BYTES = 256 * KIB
_POLL_SECONDS = 0.02
_MOST_LINKS = 16  # To one directory. Links among links multiply the paths without bound.
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_pool_lock = threading.Lock()
_idle: "OrderedDict[int, weakref.ref[LocalFile]]" = OrderedDict()  # Open but unused, oldest first.
_listener = threading.local()


@contextlib.contextmanager
def noting_writes(note: Callable[[Path, int, Bytes], None]) -> Iterator[None]:
    """Call `note(path, offset, data)` for what this thread writes inside, scratch files aside."""
    _listener.note = note
    try:
        yield
    finally:
        del _listener.note


class _Descriptor:
    """Closes when dropped. A file's own `__del__` would run while weak references still find it."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.number)


class LocalFile(Blob, Upload):
    """A file that opens when it is used, and closes when idle too long or forgotten."""

    _traffic = TRAFFIC

    def __init__(
        self, path: Path, size: int = 0, tag: str | None = None, *, writable: bool = False
    ) -> None:
        self.path, self.name, self.size = path, str(path), size
        self._tag = tag
        self._flags = os.O_RDWR if writable else os.O_RDONLY
        self._descriptor: _Descriptor | None = None
        self._users = 0

    def __enter__(self) -> int:
        with _pool_lock:
            if self._descriptor is None:
                self._descriptor = _Descriptor(self._open())
            _idle.pop(id(self), None)
            self._users += 1
            return self._descriptor.number

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with _pool_lock:
            self._users -= 1
            if not self._users:
                _idle[id(self)] = weakref.ref(self)
            while len(_idle) > MOST_OPEN_FILES:
                oldest = _idle.popitem(last=False)[1]()
                if oldest is not None:
                    oldest._descriptor = None
        if isinstance(error, OSError):
            raise fs.naming(error, self.path) from None

    def _open(self) -> int:
        try:
            return os.open(self.path, self._flags)
        except FileNotFoundError:
            if self._tag is None:
                raise
            raise SourceChanged(self.name) from None

    def read_extents(self, offsets: Iterable[int], sizes: Iterable[int], out: memoryview) -> None:
        preadv, start = os.preadv, 0
        with self as descriptor:
            for offset, size in zip(offsets, sizes, strict=True):
                stop = start + size
                while start < stop:
                    got = preadv(descriptor, (out[start:stop],), offset)
                    if not got:
                        self._check_tag(descriptor)
                        raise self.cut_short()
                    start, offset = start + got, offset + got
            # A write changes the tag before the bytes, so a look afterwards misses none.
            self._check_tag(descriptor)
        self._traffic.count(read=start)

    def _check_tag(self, descriptor: int) -> None:
        if self._tag is not None and _tag_of(os.fstat(descriptor)) != self._tag:
            raise SourceChanged(self.name)

    def write(self, offset: int, data: Bytes) -> None:
        _note_write(self.path, offset, data)
        with self as descriptor:
            fs.write_all(descriptor, data, offset)
            if len(data) >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
                # Starts the disk now, so that the final sync has little left to wait for.
                os.posix_fadvise(descriptor, offset, len(data), os.POSIX_FADV_DONTNEED)


def _note_write(path: Path, offset: int, data: Bytes) -> None:
    TRAFFIC.count(written=len(data))
    if note := getattr(_listener, "note", None):
        note(path, offset, data)


def _tag_of(status: os.stat_result) -> str:
    """A program can put back a file's time of modification, but not its time of change."""
    return f"{status.st_ino} {status.st_size} {status.st_ctime_ns}"


class LocalStore(Store):
    def stat(self, key: Key) -> Info | None:
        try:
            status = os.stat(key)
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise
        if stat.S_ISREG(status.st_mode):
            return Info("file", status.st_size, status.st_mtime_ns, _tag_of(status))
        return Info("folder" if stat.S_ISDIR(status.st_mode) else "stream")

    def names(self, key: Key) -> list[str]:
        try:
            return sorted(os.listdir(key))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def walk(self, key: Key) -> Iterator[tuple[Key, Info]]:
        """Links are followed, except those that lead back to a folder on the way here."""
        visits: Counter[Key] = Counter()
        waiting: list[tuple[Key, tuple[Key, ...]]] = [(key, ())]
        while waiting:
            key, above = waiting.pop()
            info = self.stat(key)
            if info and info.kind == "file":
                yield key, info
            elif info and info.kind == "folder":
                real = self.resolve(key)
                visits[real] += 1
                if any(folder.is_relative_to(real) for folder in above):
                    log.warning(f"left out {key}, a link to a directory that holds it")
                elif visits[real] > _MOST_LINKS:
                    raise BadInput(f"{key}: too many links lead to {real}. Remove them.")
                else:
                    waiting += [(key / name, (*above, real)) for name in self.names(key)[::-1]]

    def open(self, key: Key, size: int, tag: str | None) -> Blob:
        return LocalFile(Path(key), size, tag)

    def get(self, key: Key, most: int | None) -> bytes:
        with open(key, "rb") as file:
            return file.read(most)

    def create(self, key: Key, size: int, pieces: Pieces) -> Upload:
        path = Path(key)
        fs.make_directories(path.parent)
        with fs.closing(fs.create(path), path) as descriptor:
            fs.truncate(descriptor, size)
            for offset, data in pieces:
                _note_write(path, offset, data)
                fs.write_all(descriptor, data, offset)
        return LocalFile(path, writable=True)

    def put(self, key: Key, data: bytes, *, if_absent: bool) -> None:
        """It goes through `<stem>-<16 hex digits>.tmp`, which a killed process leaves behind."""
        path = Path(key)
        temporary = path.with_name(f"{path.stem}-{secrets.token_hex(8)}.tmp")
        fs.make_directories(path.parent)
        try:
            fs.write_file(temporary, data)
            if data:
                fs.sync(temporary)
            if if_absent:
                _take_name(temporary, path, data)
            else:
                fs.rename(temporary, path)
        finally:
            fs.discard(temporary)

    def delete(self, key: Key) -> None:
        fs.discard(Path(key))

    @contextlib.contextmanager
    def lock(self, key: Key, wait: float) -> Iterator[None]:
        """The lock is on the directory itself, so it leaves no file and dies with its process.

        A directory that was absent or empty is left so, unless a file was put into it.
        """
        path, made = Path(key), []
        while True:
            made += fs.make_directories(path)
            with _flock(path, wait) as is_still_there:
                if is_still_there:
                    was_empty = not self.names(key)
                    try:
                        yield
                    finally:
                        if was_empty and not any(self.walk(key)):
                            inside = [path / name for name in self.names(key)]
                            fs.remove_empty([*inside, *reversed(made)])
                    return

    def is_locked(self, key: Key) -> bool:
        try:
            with _flock(Path(key), wait=0):
                return False
        except Conflict:
            return True
        except OSError:
            return False

    def staging(self, key: Key, token: str) -> Key:
        return Key(Staged(Path(key), token).partial)

    def publishing(
        self, keys: Sequence[Key], token: str, force: bool, marks: Sequence[Key]
    ) -> AbstractContextManager[None]:
        return Stage([Staged(Path(key), token) for key in keys], force).publishing()

    def sync(self, key: Key) -> None:
        fs.sync(Path(key))

    def writing(self, key: Key) -> AbstractContextManager[None]:
        path = Path(key)
        return flushing(path if path.is_dir() else path.parent)

    def make_folder(self, key: Key) -> None:
        fs.make_directories(Path(key))

    def check_space(self, key: Key, needed: int) -> None:
        fs.check_space(Path(key), needed)

    def resolve(self, key: Key) -> Key:
        return Key(os.path.realpath(key))


LOCAL = LocalStore()


def _take_name(temporary: Path, path: Path, data: bytes) -> None:
    """Raises FileExistsError if the name is taken. Looking first would let two writers win."""
    try:
        return fs.link(temporary, path)
    except OSError as error:
        if error.errno not in fs.NO_LINKS:
            raise
    if fs.rename_unless_taken(temporary, path):
        return None
    # What is left is a mounted bucket. It shows a new file only once that is closed, and whole.
    try:
        fs.write_file(path, data)
    except OSError as error:
        if error.errno != errno.ESTALE:  # So gcsfuse tells the loser of a race.
            raise
    if path.read_bytes() != data:
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
    return None


@contextlib.contextmanager
def _flock(folder: Path, wait: float) -> Iterator[bool]:
    """Gives false if the folder was removed or replaced before the lock was had."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:
        yield False
        return
    try:
        _acquire(descriptor, folder, wait)
        yield folder.exists() and os.path.samestat(os.fstat(descriptor), folder.stat())
    finally:
        os.close(descriptor)


def _acquire(descriptor: int, folder: Path, wait: float) -> None:
    for _ in waiting(folder, wait, _POLL_SECONDS):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            continue
        except OSError:
            pass  # This file system has no locks.
        return
