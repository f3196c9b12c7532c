"""From what the user names (a prefix, one of its files, a directory) to a checkpoint's prefix."""

import contextlib
import io
import itertools
import os
import re

from embtool.containers.detect import Container, open_container
from embtool.containers.kinds import Kind
from embtool.containers.text import preview, whole_text
from embtool.errors import BadInput, BrokenSource, listed
from embtool.storage.inputs import HEAD_BYTES, Input
from embtool.storage.location import Location
from embtool.tables.bounds import MAX_HEADER_BYTES

STATE_FILE = "checkpoint"
_STATE_FIELD = "model_checkpoint_path"
_SAVED_MODEL_PREFIX = "variables/variables"
_LONGEST_PREFIX = 200
_MOST_PARTS = 8
_OWN_FILE = re.compile(r"(.+)\.(?:index|data-[0-9]{5,}-of-[0-9]{5,})", re.DOTALL)
_NUMBERED = re.compile(r"(.*)-([0-9]{1,18})", re.DOTALL)


def index_path(prefix: Location) -> Location:
    return prefix.with_name(f"{prefix.name}.index")


def data_path(prefix: Location, number: int, count: int) -> Location:
    return prefix.with_name(f"{prefix.name}.data-{number:05d}-of-{count:05d}")


def split_number(name: str) -> tuple[str, int | None]:
    """`model.ckpt-100` is number 100 of `model.ckpt`."""
    match = _NUMBERED.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, None)


def files_by_prefix(folder: Location) -> dict[str, list[Location]]:
    """The index and data files of each checkpoint in a folder, finished or not."""
    found: dict[str, list[Location]] = {}
    with contextlib.suppress(PermissionError):
        for match in filter(None, map(_OWN_FILE.fullmatch, folder.names())):
            found.setdefault(match[1], []).append(folder / match[0])
    return found


def is_saved_model(folder: Location) -> bool:
    return index_path(folder / _SAVED_MODEL_PREFIX).is_file()


def claims(container: Container) -> bool:
    path = container.location
    if container.kind in (Kind.NOTHING, Kind.GLOB):
        return bool(_of_stem(path))
    if container.kind is Kind.FOLDER:
        own = [name for name in container.names if name == STATE_FILE or _OWN_FILE.fullmatch(name)]
        return any(_is_ours(path / name) for name in own) or is_saved_model(path)
    if path.name == STATE_FILE:
        return _STATE_FIELD in preview(container.head)
    if path.key.suffix != ".index":
        return _OWN_FILE.fullmatch(path.name) is not None
    # Other programs name their files `.index` too. Ours starts with the empty key.
    has_data = len(files_by_prefix(path.parent).get(path.key.stem, ())) > 1
    return has_data or container.head.startswith(b"\0\0")


def _is_ours(file: Location) -> bool:
    if not file.is_file():
        return False
    if file.key.suffix.startswith(".data-"):  # Its bytes tell nothing.
        return True
    if file.name == STATE_FILE:
        return _STATE_FIELD in preview(file.get(HEAD_BYTES))
    with open_container(file) as container:
        return claims(container)


def _of_stem(path: Location) -> list[str]:
    """The prefixes that are this path, with or without a number after it."""
    names = files_by_prefix(path.parent)
    return [name for name in names if path.name in (name, split_number(name)[0])]


def find_prefix(path: Location, number: int | None) -> Location:
    if path.is_file() and path.name != STATE_FILE:
        prefix = _choose(path.parent, [path.name.rpartition(".")[0]], number, path)
    elif path.exists():
        prefix = _in_folder(path.parent if path.is_file() else path, number)
    elif number is None and path.name in _of_stem(path):
        prefix = path
    else:
        prefix = _choose(path.parent, _of_stem(path), number, path)
    if not index_path(prefix).is_file():
        raise BrokenSource(f"{index_path(prefix)} is missing. Did the save finish?")
    with open_container(index_path(prefix)) as index:
        if index.kind is Kind.LFS_POINTER:
            raise index.refusal("a checkpoint's index")
    return prefix


def _in_folder(folder: Location, number: int | None) -> Location:
    if number is None and _is_ours(folder / STATE_FILE):
        state = folder / STATE_FILE  # Read in one request, since each save replaces it.
        stream = Input(io.BytesIO(state.get(MAX_HEADER_BYTES + 1)), str(state))
        prefixes = [folder / path for path in newest_in_state(whole_text(stream), state)]
        return next((prefix for prefix in prefixes if index_path(prefix).is_file()), prefixes[0])
    if is_saved_model(folder) and not files_by_prefix(folder):
        folder = (folder / _SAVED_MODEL_PREFIX).parent
    return _choose(folder, list(files_by_prefix(folder)), number, folder)


def _choose(folder: Location, names: list[str], number: int | None, asked: Location) -> Location:
    """The prefix with this number, or else the newest finished one."""
    fitting = [name for name in names if number in (None, split_number(name)[1])]
    if not fitting:
        raise BadInput(f"{asked} has no checkpoint @{number}. It has: {listed(names) or 'none'}.")
    finished = [name for name in fitting if index_path(folder / name).is_file()] or fitting
    parts = [split_number(name) for name in finished]
    if len(parts) > 1 and any(stem != parts[0][0] or at is None for stem, at in parts):
        raise BadInput(f"{asked} holds several checkpoints. Name one: {listed(finished)}.")
    return folder / max(finished, key=lambda name: split_number(name)[1] or 0)


def newest_in_state(text: str, where: object) -> list[str]:
    """Where the newest checkpoint may lie below the state file's folder, the likeliest first.

    The file may hold a path on the trainer's machine, of which only the end still holds.
    """
    from embtool.formats.checkpoints.tensorflow import protos

    path = os.fsdecode(protos.parse_state(text).model_checkpoint_path)
    parts = re.split(r"[/\\]", path.removeprefix("./"))
    last = list(itertools.takewhile(_is_name, reversed(parts[-_MOST_PARTS:])))
    if not last:
        raise BrokenSource(f"{where} names no checkpoint. Name the checkpoint's prefix instead.")
    ends = ["/".join(reversed(last[: count + 1])) for count in range(len(last))]
    is_relative = len(last) == len(parts)
    return ends[::-1] if is_relative else ends


def _is_name(part: str) -> bool:
    is_odd = part in ("", ".", "..") or "\0" in part
    return not is_odd and len(os.fsencode(part)) <= _LONGEST_PREFIX
