"""The `versions` directory: finding, reading and publishing manifests."""

import contextlib
import re
from dataclasses import replace

import xxhash

from embtool.errors import BadInput, Conflict, Damaged, SystemFailure, damaged
from embtool.storage.interface import Location
from embtool.tableset.manifest import Manifest, decode

VERSIONS = "versions"
TEMPORARY = re.compile(r"(?:([0-9]{8,})|newest)-[0-9a-f]{16}\.tmp")  # What a killed `put` leaves.
_MANIFEST = re.compile(r"([0-9]{8,})\.json")
_NEWEST = "newest"  # A line with the last version published, then a spare copy of its manifest.
_NOTE_BYTES = 64


def manifest_path(root: Location, version: int) -> Location:
    return root / VERSIONS / f"{version:08d}.json"


def is_set(path: Location) -> bool:
    return (path / VERSIONS).is_folder()


def is_something_else(path: Location) -> bool:
    """Whether the place is taken by anything but a set or an empty directory."""
    names = path.names()
    return (VERSIONS not in names) if names else path.exists() and not path.is_folder()


def newest_version(root: Location) -> int:
    """The highest version published, or 0."""
    # Read first: the note is written after its manifest, so the listing cannot be behind it.
    noted = noted_version(root) or 0
    names = (root / VERSIONS).names()
    return max(noted, *(int(found[1]) for found in map(_MANIFEST.fullmatch, names) if found), 0)


def noted_version(root: Location) -> int | None:
    """A version known to have been published, so that losing the last manifest is noticed."""
    with contextlib.suppress(OSError, ValueError):
        note = (root / VERSIONS / _NEWEST).get(_NOTE_BYTES).partition(b"\n")[0] + b"\n"
        if note == _note(version := int(note.partition(b" ")[0])):
            return version
    return None


def spare_manifest(root: Location) -> Manifest | None:
    """The copy of a recent manifest, nearly always the newest. A crash may leave none."""
    path = root / VERSIONS / _NEWEST
    try:
        note, newline, data = path.get().partition(b"\n")
    except FileNotFoundError:
        return None
    manifest = decode(data, path)
    if note + newline != _note(manifest.version):
        raise damaged(path, "its first line does not name its version.")
    return manifest


def _note(version: int) -> bytes:
    return b"%d %s\n" % (version, xxhash.xxh3_64_hexdigest(b"%d" % version).encode())


def read_manifest(root: Location, version: int | None = None) -> Manifest:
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


def manifest_at(root: Location, version: int) -> Manifest:
    """What the version's own file holds, whether or not the version is kept."""
    path = manifest_path(root, version)
    try:
        manifest = decode(path.get(), path)
    except FileNotFoundError:
        raise damaged(path, "it is missing.") from None
    if manifest.version != version:
        raise damaged(path, f"it holds version {manifest.version}.")
    return manifest


def oldest_kept(root: Location) -> int:
    """If the newest manifest is damaged, so that nobody knows, every version counts as kept."""
    try:
        return read_manifest(root).history.oldest
    except Damaged:
        return 1


def is_pruned(root: Location, version: int) -> bool:
    return newest_version(root) > version and oldest_kept(root) > version


def pruned_meanwhile(root: Location, version: int) -> Conflict:
    return Conflict(
        f"version {version} of {root} was pruned while it was being read. Run the command again."
    )


def replaced_meanwhile(root: Location) -> Conflict:
    return Conflict(
        f"{root} was replaced or removed while this command ran. "
        "Nothing was changed; run the command again."
    )


def check_still_kept(root: Location, manifest: Manifest) -> None:
    """Raise `Conflict` if the version's files are gone for a reason that is no damage."""
    with contextlib.suppress(Damaged):
        if not newest_version(root) or read_manifest(root).set_id != manifest.set_id:
            raise replaced_meanwhile(root) from None
    if is_pruned(root, manifest.version):
        raise pruned_meanwhile(root, manifest.version) from None


def lost_race(root: Location, version: int) -> Conflict:
    return Conflict(
        f"another writer committed version {version} of {root} first. "
        "Nothing was changed; run the command again."
    )


def publish(root: Location, version: int, data: bytes) -> None:
    """Make an encoded manifest the set's next version, unless another writer was first."""
    path = manifest_path(root, version)
    try:
        path.put(data, if_absent=True)
    except (FileExistsError, FileNotFoundError):
        # The winner of a race removes the loser's files. And NFS repeats a request whose answer
        # was lost, and then reports our own write.
        if path.get() != data:
            raise lost_race(root, version) from None
    try:
        path.parent.sync()
    except OSError as error:
        raise SystemFailure(
            f"version {version} of {root} is committed, but a power loss could undo it: "
            f"{error.strerror}."
        ) from None


def write_spare(root: Location, version: int, data: bytes) -> bool:
    """Returns whether it could be written. A set is whole without it."""
    try:
        (root / VERSIONS / _NEWEST).put(_note(version) + data)
    except OSError:
        return False
    return True


def remove_spare(root: Location) -> None:
    (root / VERSIONS / _NEWEST).delete()


def stored_bytes(root: Location, version: int) -> bytes | None:
    """What the version's manifest file holds, if there is one."""
    try:
        return manifest_path(root, version).get()
    except FileNotFoundError:
        return None


def may_be_published(root: Location, version: int, data: bytes) -> bool:
    """False only if this manifest is surely not the one at its version."""
    try:
        return stored_bytes(root, version) in (data, b"")
    except OSError:
        return True


def mark_pruned(root: Location, oldest: int) -> None:
    """Empty the manifests before `oldest`. Their names stay, so no number is reused."""
    for version in range(first_unmarked(root, oldest), oldest):
        manifest_path(root, version).put(b"")


def first_unmarked(root: Location, version: int) -> int:
    """The lowest version from which no manifest up to `version` has been emptied."""
    while version > 1 and not _is_marker(manifest_path(root, version - 1)):
        version -= 1
    return version


def _is_marker(path: Location) -> bool:
    return (info := path.stat()) is not None and not info.size
