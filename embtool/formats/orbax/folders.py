"""The files of a checkpoint, whether they lie in a directory or in a tar archive."""

import contextlib
import json
import os
import tarfile
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from embtool.core.errors import BadInput, BrokenSource
from embtool.core.limits import MAX_HEADER_BYTES
from embtool.storage.files import CHUNK_BYTES, File, Scratch
from embtool.storage.inputs import open_input

T = TypeVar("T")
_LONGEST_FILE_NAME = 255


@dataclass(frozen=True)
class Extent:
    """Some bytes of a file: a whole file, a member of an archive or a value of a database."""

    file: File
    offset: int
    size: int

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


class _InMemory(File):
    def __init__(self, data: bytes) -> None:
        super().__init__(Path())
        self._data = data

    def read_extents(self, offsets: Iterable[int], sizes: Iterable[int], out: memoryview) -> None:
        parts = zip(offsets, sizes, strict=True)
        out[:] = b"".join(self._data[offset : offset + size] for offset, size in parts)


Files = Mapping[str, Extent]  # By relative path.


def below(files: Files, folder: str) -> dict[str, Extent]:
    prefix = join(folder, "")
    return {path[len(prefix) :]: item for path, item in files.items() if path.startswith(prefix)}


def outside(files: Mapping[str, T], folders: Container[str]) -> dict[str, T]:
    def is_inside(path: str) -> bool:
        return any(path[:index] in folders for index, char in enumerate(path) if char == "/")

    return {path: item for path, item in files.items() if not is_inside(path)}


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def check_path(path: str, where: object) -> None:
    """Refuse a path that is not a plain name below its directory."""
    for part in path.split("/"):
        if part in ("", ".", "..") or "\0" in part or len(os.fsencode(part)) > _LONGEST_FILE_NAME:
            raise BadInput(f"{where}: {path!r} cannot name a file inside a checkpoint.")


@contextlib.contextmanager
def parsing(what: object) -> Iterator[None]:
    """Report metadata of the wrong form as damage to `what`."""
    try:
        yield
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        cause = (
            f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        )
        raise BrokenSource(f"{what} is damaged: {cause[:120]}.") from None


class Folder:
    """A directory on disk."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.resolve().name

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.path))
        except (NotADirectoryError, FileNotFoundError, PermissionError):
            return []

    def child(self, name: str) -> "Folder":
        return Folder(self.path / name)

    def file(self, name: str) -> Extent:
        path = self.path / name
        return Extent(File(path), 0, path.stat().st_size)

    def files(self) -> dict[str, Extent]:
        def fail(error: OSError) -> None:
            raise error

        paths = (
            Path(root, name)
            for root, _, names in os.walk(self.path, onerror=fail, followlinks=True)
            for name in names
        )
        found = sorted(str(path.relative_to(self.path)) for path in paths if path.is_file())
        return {name: self.file(name) for name in found}


class Packed(Folder):
    """A directory of an archive."""

    def __init__(self, path: Path, files: Files) -> None:
        super().__init__(path)
        self._files = files

    @classmethod
    def unpack(cls, path: Path) -> "Packed":
        """The members go back to back into one scratch file, so no name reaches the disk."""
        scratch, files = Scratch(), {}
        for name, size, stream in _members(path):
            files[name] = Extent(scratch, scratch.allocate(size), size)
            for done in range(0, size, CHUNK_BYTES):
                scratch.write(files[name].offset + done, stream.read(CHUNK_BYTES))
        return cls(path, dict(sorted(files.items())))

    def names(self) -> list[str]:
        return sorted({path.partition("/")[0] for path in self._files})

    def child(self, name: str) -> "Packed":
        return Packed(self.path / name, below(self._files, name))

    def file(self, name: str) -> Extent:
        return self._files[name]

    def files(self) -> dict[str, Extent]:
        return dict(self._files)


def _members(path: Path) -> Iterator[tuple[str, int, Any]]:
    with (
        open_input(path) as raw,
        tarfile.open(fileobj=(stream := raw.buffered()), mode="r|") as archive,
    ):
        for member in archive:
            name = member.name.removeprefix("./")
            if member.isdir() or Path(name).name.startswith("._"):  # macOS adds the latter.
                continue
            check_path(name, path)
            if not member.isfile():
                raise BadInput(f"{path}: {name!r} is not a plain file. Unpack the archive first.")
            yield name, member.size, archive.extractfile(member)
        while stream.read(CHUNK_BYTES):  # gzip's checksum comes last.
            pass
