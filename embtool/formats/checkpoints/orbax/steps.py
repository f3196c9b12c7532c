"""Finding the step to read and its files: in a manager's directory, an archive, or alone."""

import json
import re
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from embtool.containers.detect import Container
from embtool.containers.kinds import Kind
from embtool.errors import BadInput, BrokenSource, listed, log
from embtool.formats.metadata import check_path, parsing
from embtool.storage.blobs import CHUNK_BYTES, Blob
from embtool.storage.interface import Key
from embtool.storage.location import Location
from embtool.storage.scratch import Scratch, ScratchStore

STEP_METADATA, TREE_METADATA = "_CHECKPOINT_METADATA", "_METADATA"
COMMIT_MARK = "commit_success.txt"  # On object storage, Orbax ignores a step without it.
MANAGER_FOLDER = "metadata"  # Beside the steps. It holds the manager's own `metadata=`.
MANAGER_METADATA = "_manager_metadata"  # What that folder is called among a step's carried files.
_TEMPORARY = ".orbax-checkpoint-tmp"
_STEP_NAME = re.compile(rf"(.+_)?([0-9]{{1,18}})({re.escape(_TEMPORARY)}.*)?")
Files = Mapping[str, Blob]  # By relative path.


@dataclass(frozen=True)
class Step:
    """A saved step. Its manager names steps `prefix` and at least `digits` digits."""

    folder: Location
    number: int | None
    prefix: str = ""
    digits: int = 1

    def manager_files(self) -> dict[str, Location]:
        """The metadata of the manager that numbered this step, under either of its names."""
        folder = self.folder.resolved().parent / MANAGER_FOLDER
        names = names_in(folder) if self.number is not None and folder.is_folder() else ()
        own = (name for name in ("_ROOT_METADATA", "metadata") if name in names)
        return {
            f"{MANAGER_METADATA}/{name}": folder / name for name in own if (folder / name).is_file()
        }


def claims(container: Container) -> bool:
    if container.kind is Kind.TAR:
        return True
    folder, names = container.location, container.names
    return _is_step(folder, names) or bool(steps_in(folder, names))


def find_step(container: Container, wanted: int | None) -> Step:
    path = container.name
    folder = _unpacked(container) if container.kind is Kind.TAR else container.location
    if _is_step(folder, names := names_in(folder)):
        match = _STEP_NAME.fullmatch(folder.resolved().name)
        steps = [_named_step(folder, match) if match else Step(folder, None)]
    elif not (steps := steps_in(folder, names)):
        raise BadInput(f"{path} holds no Orbax checkpoint.")
    chosen = [step for step in steps if wanted in (None, step.number)]
    if not chosen:
        numbers = listed((step.number for step in steps if step.number is not None), 20)
        raise BadInput(f"{path} has no step {wanted}. Its steps: {numbers or 'not numbered'}.")
    complete = next((step for step in chosen if not _unfinished(step, steps)), None)
    if complete is None:
        why = f", as it lacks {COMMIT_MARK}" if chosen[0].folder.scheme else ""
        raise BrokenSource(
            f"{chosen[0].folder} is an unfinished save{why}. Wait for it, or use an earlier step."
        )
    if complete.number != chosen[0].number:
        log.warning(f"{chosen[0].folder} is an unfinished save, so step {complete.number} is read")
    return complete


def _unpacked(archive: Container) -> Location:
    """A tar archive as a folder. It is unpacked into one file, so no name reaches the disk."""
    path, root, scratch, store = archive.name, Key(archive.name), Scratch(), ScratchStore()
    try:
        for name, size, stream in _members(archive.stream.buffered(), path):
            store.add(root / name, scratch.spool(stream, f"{path}: {name}", size))
    except tarfile.TarError as error:
        raise BrokenSource(f"{path} is cut short or damaged: {error}.") from None
    folder = Location(store, root)
    while len(names := folder.names()) == 1:
        if steps_in(folder, names) or _is_step(folder, names):
            break
        folder = folder / names[0]
    return folder


def _members(stream: IO[bytes], path: str) -> Iterator[tuple[str, int, IO[bytes]]]:
    with tarfile.open(fileobj=stream, mode="r|") as archive:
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


def names_in(folder: Location) -> list[str]:
    """A directory that cannot be listed, such as `lost+found`, is no part of a checkpoint."""
    try:
        return folder.names()
    except PermissionError:
        return []


def _is_step(folder: Location, names: Sequence[str]) -> bool:
    if STEP_METADATA in names or TREE_METADATA in names or _TEMPORARY in folder.resolved().name:
        return True
    items = (name for name in names if not (_STEP_NAME.fullmatch(name) or name[0] == "."))
    found = (names_in(folder / name) for name in items)
    # A child with step metadata is a checkpoint of its own, not an item of this one.
    return any(TREE_METADATA in inside and STEP_METADATA not in inside for inside in found)


def steps_in(folder: Location, names: Sequence[str]) -> list[Step]:
    """A manager's steps, newest first."""
    steps = [
        _named_step(child, match)
        for name in names
        if (match := _STEP_NAME.fullmatch(name))
        and _is_step(child := folder / name, names_in(child))
    ]
    return sorted(steps, key=lambda step: -(step.number or 0))


def _named_step(folder: Location, name: re.Match[str]) -> Step:
    return Step(folder, int(name[2]), name[1] or "", len(name[2]) if name[2][0] == "0" else 1)


def _unfinished(step: Step, steps: Sequence[Step]) -> bool:
    """Orbax ends a save by renaming its directory, or else by adding a commit file."""
    folder, names = step.folder, names_in(step.folder)
    if any(_TEMPORARY in name for name in (folder.resolved().name, *names)):
        return True
    metadata = {}
    with parsing(folder / STEP_METADATA):
        if STEP_METADATA in names:
            metadata = json.loads((folder / STEP_METADATA).open().whole())
        if (committed := metadata.get("commit_timestamp_nsecs", 0)) is None:
            return True
    if COMMIT_MARK in names:
        return False
    if folder.scheme == "gs" or folder.store.is_unfinished(
        [folder.key], [folder.key / COMMIT_MARK]
    ):
        return True
    # Elsewhere, only an earlier step's commit file tells that this manager writes them.
    earlier = steps[steps.index(step) + 1 :][:1]
    if not any(COMMIT_MARK in names_in(other.folder) for other in earlier):
        return False
    if committed:
        log.warning(
            f"{folder} was saved whole, but lacks {COMMIT_MARK}, so a trainer that relies on "
            "commit files would restore an earlier step"
        )
    return not committed


def check_step_name(name: str) -> None:
    if not _STEP_NAME.fullmatch(name):
        raise BadInput(f"{name} has too many digits for a step's directory.")
