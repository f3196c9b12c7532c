"""The one detector: what a location holds, from one head or one listing."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from embtool.containers import hdf5
from embtool.containers.arrays import StoredArray
from embtool.containers.dialect import Expected
from embtool.containers.hdf5_arrays import hdf5_arrays
from embtool.containers.kinds import WAYS_OUT, Kind, kind_of_file, kind_of_folder
from embtool.containers.numpy_files import NPY_SUFFIX, npy_arrays, npz_arrays
from embtool.containers.options import NO_OPTIONS, RecordOptions
from embtool.containers.safetensors import open_safetensors
from embtool.containers.text import TextBlock, text_blocks
from embtool.containers.zips import open_zip
from embtool.errors import BadInput, listed
from embtool.storage.inputs import HEAD_BYTES, Input, PathLike, locate, open_input
from embtool.storage.interface import Key
from embtool.storage.location import Location
from embtool.units import natural_key

if TYPE_CHECKING:
    from embtool.containers.records import Records

_WILDCARD = re.compile(r"[*?\[]")
_HIDDEN = ("_", ".")  # Spark's `_SUCCESS` and `.crc` files are no parts.
_ARRAY_READERS: dict[Kind, Callable[[Location], Mapping[str, StoredArray]]] = {
    Kind.NPY: npy_arrays,
    Kind.ZIP: npz_arrays,
    Kind.HDF5: hdf5_arrays,
    Kind.SAFETENSORS: lambda location: open_safetensors(location)[0],
}


class Container:
    """A file, a pipe or a family of files, and what kind of thing it holds.

    name: for messages.
    head: a file's first bytes, with gzip undone.
    names: all that a folder lists.
    parts: the files that a folder or a glob stands for, in natural order.
    share: the files that this process reads rows from, if not all, with the `rows` of each.
    rows: those that this process reads, if not all. Only a file that records its count has them.
    """

    def __init__(
        self,
        location: Location,
        kind: Kind,
        options: RecordOptions,
        *,
        stream: Input | None = None,
        names: Sequence[str] = (),
        parts: Sequence[Location] = (),
    ) -> None:
        self.location = location
        self.kind = kind
        self.options = options
        self.name = stream.name if stream else str(location)
        self.head = stream.head if stream else b""
        self.names = names
        self.parts = parts
        self.share: Mapping[Key, range | None] | None = None
        self.rows: range | None = None
        self._stream = stream
        self._file: Location | None = None
        self._part: Container | None = None
        self._bytes_before_part = 0

    @property
    def stream(self) -> Input:
        """A file's bytes. They can be read once, while the container is open."""
        if self._stream is None:
            raise self.refusal("one file")
        return self._stream

    @property
    def stem(self) -> str:
        """A name for what it holds: the file's without its suffix, or that of the parts' folder."""
        if self._stream:
            return Key(self.name.removesuffix(".gz")).stem
        folder = self.parts[0].parent if self.kind is Kind.GLOB else self.location
        return (folder.resolved() if folder.name in ("", "..") else folder).name

    @property
    def inputs(self) -> Sequence[Location]:
        """The pinned files that it is read from. A pipe has none."""
        return () if self.location.is_stream() else self.parts or [self.location]

    @property
    def bytes_read(self) -> int:
        """How many stored bytes of the file, or of the parts, have been read front to back."""
        if self._stream:
            return self._stream.bytes_read
        return self._bytes_before_part + (self._part.bytes_read if self._part else 0)

    def file(self) -> Location:
        """Where to read at any offset, even after closing. A pipe or a gzip file is copied."""
        if self._file is None:
            self._file = self._stream.as_file() if self._stream else self.location
        return self._file

    def text(self) -> Iterator[TextBlock]:
        """A file's text, whatever it looks like."""
        if self.kind is Kind.LFS_POINTER:
            raise self.refusal("text")
        return text_blocks(self.stream, self.options)

    def records(self, expected: Expected) -> "Records":
        """The records of a file, or of all parts as one."""
        from embtool.containers.readers import open_records

        return open_records(self, expected)

    @property
    def has_arrays(self) -> bool:
        """Whether it is a file of named arrays. A zip archive is one if it has `.npy` members."""
        if self.kind is Kind.ZIP:
            return any(name.endswith(NPY_SUFFIX) for name in self.members)
        return self.kind in _ARRAY_READERS

    def arrays(self) -> Mapping[str, StoredArray]:
        """A file's named arrays. They can be read after closing."""
        if not self.has_arrays:
            raise self.refusal("a file of arrays: .npy, .npz, .h5 or .safetensors")
        return _ARRAY_READERS[self.kind](self.file())

    def opened_parts(self, options: RecordOptions | None = None) -> Iterator["Container"]:
        """Open each part in turn. All are pinned first, so that they are of one version."""
        for location in self.parts:
            if (info := location.stat()) and info.kind == "file":
                location.open()
        return self._counted(_filled(self.parts, options or self.options))

    def keep_to(self, share: Mapping[Key, range | None]) -> None:
        """Leave the other files and rows to other processes. The first still gives the columns."""
        if self.parts:
            self.share = share
        else:
            self.rows = share[self.location.key]

    def own_parts(self, options: RecordOptions | None = None) -> Iterator["Container"]:
        """Like `opened_parts`, but only those of the share, if there is one."""
        if self.share is None:
            yield from self.opened_parts(options)
            return
        locations = map(self.location.at, self.share)
        for part in self._counted(_filled(locations, options or self.options)):
            part.rows = self.share[part.location.key]
            yield part

    def _counted(self, parts: Iterable["Container"]) -> Iterator["Container"]:
        before = 0
        for part in parts:
            self._part, self._bytes_before_part = part, before
            yield part
            before += part.bytes_read

    @functools.cached_property
    def content(self) -> Kind:
        """The kind of the first part of a folder or a glob. For anything else, its own."""
        kind = self.kind
        if kind not in (Kind.FOLDER, Kind.GLOB):
            return kind
        # Not all are pinned here, since a checkpoint's folder may hold a log that still grows.
        for part in _filled(self.parts, self.options):
            kind = part.kind
            if kind is not Kind.TEXT or part.head.count(b"\n") > 1:  # It is more than a header.
                break
        return kind

    @functools.cached_property
    def members(self) -> list[str]:
        """The names in a zip archive."""
        with open_zip(self.file()) as archive:
            return archive.namelist()

    def refusal(self, wanted: str) -> BadInput:
        """The error for a reader that cannot use this. `wanted` is what it can, as `a table`."""
        if self.kind is Kind.NOTHING:
            is_glob = _WILDCARD.search(self.name)
            return BadInput(f"{self.name} {'matches no file' if is_glob else 'does not exist'}.")
        if self.kind is Kind.EMPTY:
            return BadInput(f"{self.name} is empty.")
        advice = WAYS_OUT.get(self.kind) or f"Expected {wanted}. {self._hint()}".rstrip()
        return BadInput(f"{self.name} is {self.kind.value}. {advice}")

    def _hint(self) -> str:
        """What may help with a kind that some readers take."""
        if self.kind is Kind.ZIP:
            return f"It holds {listed(self.members) or 'nothing'}. Unzip it first."
        if self.kind is Kind.TEXT:
            return "If something unusual is between its cells, pass --separator."
        if self.kind is Kind.JSON and self.head.lstrip().startswith(b"["):
            return "For an object a line, convert it: jq -c '.[]'"
        if self.kind is Kind.BINARY and b"\0\0" not in self.head:
            return "If it is text that is not UTF-8, pass --encoding, such as utf-16-le."
        if self.content is Kind.FOLDER and self.parts:
            return f"For parts in subdirectories, give a quoted glob: '{self.name}/*/*'."
        if self.content is not self.kind:
            return f"Its first part is {self.content.value}. {WAYS_OUT.get(self.content, '')}"
        return ""


@contextlib.contextmanager
def open_container(
    name: PathLike | Location, options: RecordOptions = NO_OPTIONS
) -> Iterator[Container]:
    """Tell what is at a location. Nothing is refused yet, not even that nothing is there."""
    location = locate(name).pinned()
    info = location.stat()
    if location.is_standard_stream or (info and info.kind != "folder"):
        with open_input(location) as stream:
            kind = kind_of_file(stream.head, location.name, options)
            if kind in (Kind.BINARY, Kind.TEXT, Kind.HTML) and _has_long_user_block(location):
                kind = Kind.HDF5
            yield Container(location, kind, options, stream=stream)
    elif info:
        names = location.names()
        parts = _in_natural_order(location / name for name in names)
        yield Container(location, kind_of_folder(names), options, names=names, parts=parts)
    else:
        parts = _in_natural_order(_matches(location)) if _WILDCARD.search(str(location)) else []
        yield Container(location, Kind.GLOB if parts else Kind.NOTHING, options, parts=parts)


def _filled(parts: Iterable[Location], options: RecordOptions) -> Iterator[Container]:
    """Open each part that is not empty, and close it before the next."""
    for location in parts:
        with open_container(location, options) as part:
            if part.kind is not Kind.EMPTY:
                yield part


def check_exists(name: PathLike | Location) -> None:
    """Refuse a missing input now, and not after hours of work on the ones before it."""
    location = locate(name)
    if not location.is_standard_stream and not location.exists():
        with open_container(location) as container:
            if container.kind is Kind.NOTHING:
                raise container.refusal("a file")


def _has_long_user_block(location: Location) -> bool:
    """Whether HDF5's signature follows a user block that is longer than the head."""
    if location.is_stream():
        return False
    file, size = location.open(), len(hdf5.MAGIC)
    powers = range(HEAD_BYTES.bit_length() - 1, max(0, file.size - size).bit_length())
    return any(file.read(1 << power, size) == hdf5.MAGIC for power in powers)


def _matches(pattern: Location) -> Iterator[Location]:
    """No wildcard leads into a hidden folder, such as the attempts in Spark's `_temporary`."""
    for found in pattern.glob():
        names = zip(found.key.parts, pattern.key.parts, strict=True)
        if not any(name.startswith(_HIDDEN) and given[0] != name[0] for name, given in names):
            yield found


def _in_natural_order(locations: Iterable[Location]) -> list[Location]:
    """Those that may be parts, with `part-2` before `part-10`."""
    parts = (item for item in locations if not item.name.startswith(_HIDDEN))
    return sorted(parts, key=lambda item: natural_key(str(item)))
