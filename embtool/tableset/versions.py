"""The `versions` directory: finding, reading and publishing manifests."""

import contextlib
import errno
import os
import re
import secrets
from pathlib import Path

import xxhash

from embtool.core.errors import BadInput, Conflict, SystemFailure, damaged
from embtool.storage import fs
from embtool.tableset.manifest import Manifest, decode, encode

VERSIONS = "versions"
TEMPORARY = re.compile(r"([0-9]{8,})-[0-9a-f]{16}\.tmp")
_MANIFEST = re.compile(r"([0-9]{8,})\.json")
_NEWEST = "newest"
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
    with contextlib.suppress(OSError, ValueError):
        note = (root / VERSIONS / _NEWEST).read_bytes()
        if note == _note(version := int(note.partition(b" ")[0])):
            return version
    return None


def _note(version: int) -> bytes:
    return b"%d %s\n" % (version, xxhash.xxh3_64_hexdigest(b"%d" % version).encode())


def read_manifest(root: Path, version: int | None = None) -> Manifest:
    """The given version, or the newest."""
    newest = newest_version(root)
    if not newest:
        raise BadInput(f"{root} is not a table set: it has no version. Make one with load.")
    wanted = newest if version is None else version
    if not 1 <= wanted <= newest:
        raise BadInput(f"{root} has no version {wanted}: its newest is {newest}.")
    path = manifest_path(root, wanted)
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise damaged(path, f"it is missing.{_fallback(root, wanted)}") from None
    if not data and is_pruned(root, wanted):
        if version is None:
            return read_manifest(root)
        raise BadInput(
            f"version {wanted} of {root} was pruned. "
            f"The oldest one kept is {read_manifest(root).history.oldest}."
        )
    manifest = decode(data, path)
    if manifest.version != wanted:
        raise damaged(path, f"it holds version {manifest.version}.{_fallback(root, wanted)}")
    return manifest


def _fallback(root: Path, version: int) -> str:
    return f" The version before it is {root}@{version - 1}." if version > 1 else ""


def is_pruned(root: Path, version: int) -> bool:
    return newest_version(root) > version and read_manifest(root).history.oldest > version


def lost_race(root: Path, version: int) -> Conflict:
    return Conflict(
        f"another writer committed version {version} of {root} first. "
        "Nothing was changed; run the command again."
    )


def publish(root: Path, manifest: Manifest) -> None:
    """Make the manifest the set's next version, unless another writer was first."""
    path = manifest_path(root, manifest.version)
    temporary = _temporary(root, manifest.version)
    try:
        fs.write_file(temporary, encode(manifest))
        fs.sync(temporary)
        try:
            fs.link(temporary, path)
        except FileExistsError:
            # NFS repeats a request whose answer was lost, and then reports our own link.
            if path.read_bytes() != encode(manifest):
                raise lost_race(root, manifest.version) from None
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            raise SystemFailure(
                f"{root} is on a file system without hard links, which commits need "
                f"({error.strerror}). Keep the set on another one."
            ) from None
        fs.sync(path.parent)
    finally:
        fs.discard(temporary)
    with contextlib.suppress(OSError):
        _replace(root, manifest.version, path.with_name(_NEWEST), _note(manifest.version))


def may_be_published(root: Path, manifest: Manifest) -> bool:
    """False only if this manifest is surely not the one at its version."""
    try:
        return manifest_path(root, manifest.version).read_bytes() in (encode(manifest), b"")
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def mark_pruned(root: Path, head: Manifest) -> None:
    """Empty the manifests that are no longer kept. Their names stay, so no number is reused."""
    version = head.history.oldest
    while version > 1 and manifest_path(root, version - 1).stat().st_size:
        version -= 1
    for pruned in range(version, head.history.oldest):
        _replace(root, head.version, manifest_path(root, pruned), b"")


def _temporary(root: Path, version: int) -> Path:
    return root / VERSIONS / f"{version:08d}-{secrets.token_hex(8)}.tmp"


def _replace(root: Path, version: int, path: Path, data: bytes) -> None:
    temporary = _temporary(root, version)
    try:
        fs.write_file(temporary, data)
        fs.rename(temporary, path)
    finally:
        fs.discard(temporary)
