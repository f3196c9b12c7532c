"""The files of a checkpoint, whether they lie in a directory or in a tar archive."""

import collections
import contextlib
import os
import tarfile
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import IO, TypeVar

from embtool.core.errors import BadInput, BrokenSource, log
from embtool.storage import unpacking
from embtool.storage.extents import Extent
from embtool.storage.files import CHUNK_BYTES, Scratch
from embtool.storage.inputs import open_input

T = TypeVar("T")
_LONGEST_FILE_NAME = 255
_MOST_LINKS = 16  # To one directory. Links among links multiply the paths without bound.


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
        return Extent.of_file(self.path / name)

    def files(self) -> dict[str, Extent]:
        """Every file below, through links too, except those that lead back up."""
        found, visits = [], collections.Counter[Path]()
        waiting = [(self.path, [self.path.resolve()])]
        while waiting:
            folder, above = waiting.pop()
            for path in folder.iterdir():
                if path.is_file():
                    found.append(str(path.relative_to(self.path)))
                elif path.is_dir():
                    target = path.resolve()
                    visits[target] += 1
                    if any(place.is_relative_to(target) for place in above):
                        log.warning(f"left out {path}, a link to a directory that holds it")
                    elif visits[target] > _MOST_LINKS:
                        raise BadInput(f"{self}: too many links lead to {target}. Remove them.")
                    else:
                        waiting.append((path, [*above, target]))
        return {name: self.file(name) for name in sorted(found)}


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
            files[name] = unpacking.reserve(size, f"{path}: {name}", scratch)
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


def _members(path: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    with (
        open_input(path) as raw,
        tarfile.open(fileobj=(stream := raw.buffered()), mode="r|") as archive,
    ):
        for member in archive:
            name = member.name.removeprefix("./")
            if member.isdir() or Path(name).name.startswith("._"):  # macOS adds the latter.
                continue
            check_path(name, path)
            if not member.isfile() or not (content := archive.extractfile(member)):
                raise BadInput(f"{path}: {name!r} is not a plain file. Unpack the archive first.")
            yield name, member.size, content
        while stream.read(CHUNK_BYTES):  # gzip's checksum comes last.
            pass
