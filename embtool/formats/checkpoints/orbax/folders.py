"""The files of a checkpoint, whether they lie in a directory or in a tar archive."""

import contextlib
import os
import tarfile
from collections.abc import Container, Iterator, Mapping
from typing import IO, TypeVar

from embtool.errors import BadInput, BrokenSource
from embtool.storage.inputs import open_input
from embtool.storage.interface import CHUNK_BYTES, Blob, Key, Location
from embtool.storage.scratch import Scratch, ScratchStore

T = TypeVar("T")
_LONGEST_FILE_NAME = 255


Files = Mapping[str, Blob]  # By relative path.


def below(files: Files, folder: str) -> dict[str, Blob]:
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


def names_in(folder: Location) -> list[str]:
    """A directory that cannot be listed, such as `lost+found`, is no part of a checkpoint."""
    try:
        return folder.names()
    except PermissionError:
        return []


def files_in(folder: Location) -> dict[str, Blob]:
    found = {str(file.key.relative_to(folder.key)): file for file, _ in folder.walk()}
    return {name: found[name].open() for name in sorted(found)}


def unpack_archive(path: Location) -> Location:
    """A tar archive as a folder. It is unpacked into one file, so no name reaches the disk."""
    scratch, store = Scratch(), ScratchStore()
    for name, size, stream in _members(path):
        store.add(path.key / name, scratch.spool(stream, f"{path}: {name}", size))
    return Location(store, path.key)


def _members(path: Location) -> Iterator[tuple[str, int, IO[bytes]]]:
    with (
        open_input(path) as raw,
        tarfile.open(fileobj=(stream := raw.buffered()), mode="r|") as archive,
    ):
        for member in archive:
            name = member.name.removeprefix("./")
            if member.isdir() or Key(name).name.startswith("._"):  # macOS adds the latter.
                continue
            check_path(name, path)
            if not member.isfile() or not (content := archive.extractfile(member)):
                raise BadInput(f"{path}: {name!r} is not a plain file. Unpack the archive first.")
            yield name, member.size, content
        while stream.read(CHUNK_BYTES):  # gzip's checksum comes last.
            pass
