"""Naming an input and reading it front to back: a file, a pipe or stdin, gzipped or not."""

import contextlib
import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO, cast

from embtool.errors import BadInput, BrokenSource, SourceChanged
from embtool.storage.bucket import BUCKETS
from embtool.storage.interface import Key
from embtool.storage.local import LOCAL
from embtool.storage.location import Location
from embtool.storage.scratch import Scratch, ScratchStore
from embtool.units import KIB

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

PathLike = str | os.PathLike[str]
HEAD_BYTES = 64 * KIB
_GZIP_MAGIC = b"\x1f\x8b"
_URL = re.compile(r"(gs|gcs|s3[an]?|https?|hdfs):/+([^/]*)")  # pathlib eats the second slash.
_BUCKET = re.compile(r"[\w.-]+", re.ASCII)
# Whether the last reader of stdin came to its end. By stream, since a program may replace that.
_STDIN_ENDED: dict[BinaryIO, bool] = {}


def locate(name: PathLike | Location) -> Location:
    """The location that a user's path or URL names. It need not exist."""
    if isinstance(name, Location):
        return name
    text = os.fspath(name)
    if not text:
        raise BadInput("a path is empty. Is a shell variable unset?")
    if "\0" in text:
        raise BadInput(f"the path {text!r} holds a NUL character.")
    if url := _URL.match(text):
        return _in_bucket(text, *url.groups())
    return Location(LOCAL, Key(text))


def _in_bucket(url: str, scheme: str, bucket: str) -> Location:
    """A URL that is refused is not repeated, since it may hold a password or a signature."""
    if scheme not in ("gs", "s3"):
        raise BadInput(f"embtool takes gs:// and s3:// URLs, but not {scheme}://.")
    if not _BUCKET.fullmatch(bucket):
        raise BadInput(
            f"a URL must start with a bucket's name, as in {scheme}://bucket/path, without "
            "wildcards or credentials."
        )
    if ".." in (key := Key(url)).parts:
        raise BadInput(f"{url} holds `..`, which means nothing in a bucket.")
    return Location(BUCKETS, key)


def check_exists(location: Location) -> None:
    if not (location.is_standard_stream or location.exists()):
        raise BadInput(f"{location} does not exist.")


def innermost(locations: Sequence[Location]) -> list[Location]:
    """Leave out each folder that holds another of these. A trainer may go on writing to it."""
    folders = {parent for location in locations for parent in location.key.parents}
    return [location for location in locations if location.key not in folders]


def check_unchanged(locations: Sequence[Location]) -> None:
    """Raise `SourceChanged` if a file that was opened through these pinned ones has changed."""
    roots = {location.key for location in innermost(locations)}
    for location in {id(item.pins): item for item in locations}.values():
        pins = dict(location.pins or {})
        keys = [key for key in pins if not roots.isdisjoint((key, *key.parents))]
        for key, info in zip(keys, location.store.stat_files(keys), strict=True):
            if info is None or info.tag != pins[key].tag:
                raise SourceChanged(location.at(key))


class Input(io.RawIOBase):
    """A stream whose first bytes, `head`, can be looked at before it is read.

    file: where these very bytes lie, unless they come from a pipe or through gzip.
    zipped: the gzipped input that these bytes come from.
    """

    def __init__(
        self,
        stream: BinaryIO,
        name: str,
        file: Location | None = None,
        zipped: "Input | None" = None,
    ) -> None:
        self.name = name
        self.has_ended = False
        self._zipped = zipped
        self._position = 0
        self._stream = cast(io.BufferedIOBase, stream)
        self._file = file
        self._unread = memoryview(b"")
        head = bytearray(HEAD_BYTES)
        self.head = bytes(head[: self.readinto(head)])
        self._unread = memoryview(self.head)

    @property
    def bytes_read(self) -> int:
        """How far reading has come in the bytes as they are stored, before gzip is undone."""
        return self._zipped.bytes_read if self._zipped else self._position

    def readable(self) -> bool:
        return True

    def readinto(self, out: "WriteableBuffer") -> int:
        view = memoryview(out).cast("B")
        if count := min(len(view), len(self._unread)):
            view[:count], self._unread = self._unread[:count], self._unread[count:]
            return count
        try:
            count = self._stream.readinto(view)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise BrokenSource(f"{self.name} is cut short or damaged: {error}.") from None
        self._position += count
        self.has_ended = count < len(view)
        return count

    def buffered(self) -> BinaryIO:
        return io.BufferedReader(self, HEAD_BYTES)

    def as_file(self) -> Location:
        """The bytes as a file of the same name. If need be, it is a copy in scratch."""
        if self._file is None:
            copy = Scratch().spool(cast(BinaryIO, self), self.name)
            self._file = ScratchStore().add(Key(self.name), copy)
        return self._file


@contextlib.contextmanager
def _open_stdin() -> Iterator[Input]:
    """A second reader would get what the first has left, unless stdin was rewound or refilled."""
    if sys.stdin is None or sys.stdin.isatty():
        raise BadInput("- means stdin, but nothing is piped in.")
    buffer = sys.stdin.buffer
    is_unread = buffer not in _STDIN_ENDED or (buffer.seekable() and buffer.tell() == 0)
    stream = Input(buffer, "stdin") if is_unread or _STDIN_ENDED[buffer] else None
    if stream is None or not (is_unread or stream.head):
        raise BadInput("stdin can be read only once, but - is named twice.")
    _STDIN_ENDED.clear()
    _STDIN_ENDED[buffer] = False
    yield stream
    _STDIN_ENDED[buffer] = stream.has_ended


@contextlib.contextmanager
def open_input(location: Location, *, gunzip: bool = True) -> Iterator[Input]:
    """The bytes of a file or of `-`, with gzip undone. A file must not change while it is read."""
    location, name = location.pinned(), str(location)
    check_exists(location)
    with contextlib.ExitStack() as stack:
        if location.is_standard_stream:
            stream = stack.enter_context(_open_stdin())
        elif location.is_stream():
            stream = Input(stack.enter_context(open(location.key, "rb")), name)
        elif location.is_folder():
            raise BadInput(f"{location} is a directory, but a file is needed here.")
        else:
            stream = Input(location.open().stream(), name, location)
        if gunzip and stream.head.startswith(_GZIP_MAGIC):
            unzipped = cast(BinaryIO, gzip.GzipFile(fileobj=stream.buffered()))
            stream = Input(unzipped, stream.name, zipped=stream)
        yield stream
