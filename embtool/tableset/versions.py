"""The `versions` directory: finding, reading and publishing manifests."""

import contextlib
import errno
import os
import re
import secrets
from dataclasses import replace
from pathlib import Path

import xxhash

from embtool.core.errors import BadInput, Conflict, Damaged, SystemFailure, damaged
from embtool.storage import fs
from embtool.tableset.manifest import Manifest, decode, encode

VERSIONS = "versions"
TEMPORARY = re.compile(r"([0-9]{8,})-[0-9a-f]{16}\.tmp")
_MANIFEST = re.compile(r"([0-9]{8,})\.json")
_NEWEST = "newest"  # A line with the last version published, then a spare copy of its manifest.
_NOTE_BYTES = 64
_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK)


def manifest_path(root: Path, version: int) -> Path:
    return root / VERSIONS / f"{version:08d}.json"


def is_set(path: Path) -> bool:
    return (path / VERSIONS).is_dir()


def newest_version(root: Path) -> int:
    """The highest version published, or 0."""
    # Read first: the note is written after its manifest, so the listing cannot be behind it.
    noted = noted_version(root) or 0
    try:
        names = os.listdir(root / VERSIONS)
    except (FileNotFoundError, NotADirectoryError):
        return 0
    return max(noted, *(int(found[1]) for found in map(_MANIFEST.fullmatch, names) if found), 0)


def noted_version(root: Path) -> int | None:
    """A version known to have been published, so that losing the last manifest is noticed."""
    with contextlib.suppress(OSError, ValueError), (root / VERSIONS / _NEWEST).open("rb") as file:
        note = file.readline(_NOTE_BYTES)
        if note == _note(version := int(note.partition(b" ")[0])):
            return version
    return None


def spare_manifest(root: Path) -> Manifest | None:
    """The copy of a recent manifest, nearly always the newest. A crash may leave none."""
    path = root / VERSIONS / _NEWEST
    try:
        note, newline, data = path.read_bytes().partition(b"\n")
    except FileNotFoundError:
        return None
    manifest = decode(data, path)
    if note + newline != _note(manifest.version):
        raise damaged(path, "its first line does not name its version.")
    return manifest


def _note(version: int) -> bytes:
    return b"%d %s\n" % (version, xxhash.xxh3_64_hexdigest(b"%d" % version).encode())


def read_manifest(root: Path, version: int | None = None) -> Manifest:
    """The given version, or the newest."""
    newest = newest_version(root)
    if not newest:
        raise BadInput(f"{root} is not a table set: it has no version. Make one with load.")
    if version is not None and not 1 <= version <= newest:
        raise BadInput(f"{root} has no version {version}: its newest is {newest}.")
    if version is not None and version < newest and version < (oldest := oldest_kept(root)):
        raise BadInput(f"version {version} of {root} was pruned. The oldest one kept is {oldest}.")
    wanted = version or newest
    try:
        return manifest_at(root, wanted)
    except Damaged as error:
        if newest_version(root) > newest:  # It may have been pruned just now.
            return read_manifest(root, version)
        advice = f"{error} See what can be restored: embtool log {root}"
        raise Damaged(replace(error.problem, message=advice)) from None


def manifest_at(root: Path, version: int) -> Manifest:
    """What the version's own file holds, whether or not the version is kept."""
    path = manifest_path(root, version)
    try:
        manifest = decode(path.read_bytes(), path)
    except FileNotFoundError:
        raise damaged(path, "it is missing.") from None
    if manifest.version != version:
        raise damaged(path, f"it holds version {manifest.version}.")
    return manifest


def oldest_kept(root: Path) -> int:
    """If the newest manifest is damaged, so that nobody knows, every version counts as kept."""
    try:
        return read_manifest(root).history.oldest
    except Damaged:
        return 1


def is_pruned(root: Path, version: int) -> bool:
    return newest_version(root) > version and oldest_kept(root) > version


def pruned_meanwhile(root: Path, version: int) -> Conflict:
    return Conflict(
        f"version {version} of {root} was pruned while it was being read. Run the command again."
    )


def lost_race(root: Path, version: int) -> Conflict:
    return Conflict(
        f"another writer committed version {version} of {root} first. "
        "Nothing was changed; run the command again."
    )


def publish(root: Path, manifest: Manifest) -> None:
    """Make the manifest the set's next version, unless another writer was first."""
    path, data = manifest_path(root, manifest.version), encode(manifest)
    temporary = _temporary(root, manifest.version)
    try:
        fs.write_file(temporary, data)
        fs.sync(temporary)
        _link(temporary, path)
    except (FileExistsError, FileNotFoundError):
        # The winner of a race removes the loser's files. And NFS repeats a request whose answer
        # was lost, and then reports our own link.
        if path.read_bytes() != data:
            raise lost_race(root, manifest.version) from None
    finally:
        fs.discard(temporary)
    try:
        fs.sync(path.parent)
    except OSError as error:
        raise SystemFailure(
            f"version {manifest.version} of {root} is committed, but a power loss could undo it: "
            f"{error.strerror}."
        ) from None
    with contextlib.suppress(OSError):
        _replace(root, manifest.version, path.with_name(_NEWEST), _note(manifest.version) + data)


def _link(temporary: Path, path: Path) -> None:
    try:
        fs.link(temporary, path)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        raise SystemFailure(
            f"{path.parent.parent} is on a file system without hard links, which commits need "
            f"({error.strerror}). Keep the set on another one."
        ) from None


def may_be_published(root: Path, manifest: Manifest) -> bool:
    """False only if this manifest is surely not the one at its version."""
    try:
        return manifest_path(root, manifest.version).read_bytes() in (encode(manifest), b"")
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def mark_pruned(root: Path, head: Manifest) -> None:
    """Empty the manifests that are no longer kept. Their names stay, so no number is reused."""
    for version in range(first_unmarked(root, head.history.oldest), head.history.oldest):
        _replace(root, head.version, manifest_path(root, version), b"")


def first_unmarked(root: Path, version: int) -> int:
    """Going back from `version`, the last one before an emptied manifest."""
    while version > 1 and not _is_marker(manifest_path(root, version - 1)):
        version -= 1
    return version


def _is_marker(path: Path) -> bool:
    return path.exists() and not path.stat().st_size


def _temporary(root: Path, version: int) -> Path:
    return root / VERSIONS / f"{version:08d}-{secrets.token_hex(8)}.tmp"


def _replace(root: Path, version: int, path: Path, data: bytes) -> None:
    temporary = _temporary(root, version)
    try:
        fs.write_file(temporary, data)
        if data:
            fs.sync(temporary)
        fs.rename(temporary, path)
    finally:
        fs.discard(temporary)
