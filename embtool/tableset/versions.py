"""The `versions` directory: finding, reading and publishing manifests."""

import contextlib
import re
from dataclasses import replace

import xxhash

from embtool.errors import BadInput, Conflict, Damaged, EmbtoolError, SystemFailure, damaged
from embtool.storage.location import Location
from embtool.tableset.manifest import FOLDERS, STEM, Manifest, decode

VERSIONS = "versions"
TEMPORARY = re.compile(r"(?:([0-9]{8,})|newest)-[0-9a-f]{16}\.tmp")  # What a killed `put` leaves.
_MANIFEST = re.compile(r"([0-9]{8,})\.json")
_NEWEST = "newest"  # A line with the last version published, then a spare copy of its manifest.
_NOTE_BYTES = 64
_PUT_ATTEMPTS = 3
FAILURES = (OSError, EmbtoolError)  # What a request to a store can raise.


def manifest_path(root: Location, version: int) -> Location:
    return root / VERSIONS / f"{version:08d}.json"


def is_set(path: Location) -> bool:
    return (path / VERSIONS).is_folder()


def is_something_else(path: Location) -> bool:
    """Whether the place is taken by anything but a set or an empty directory."""
    names = path.names()
    if not names:
        return path.exists() and not path.is_folder()
    if VERSIONS in names:
        return False
    if not set(names) <= set(FOLDERS):
        return True
    # A bucket has no empty folders, so a first commit that is killed leaves only its data files.
    inside = [f"{folder}/{name}" for folder in names for name in (path / folder).names()]
    return not (inside and all(map(STEM.match, inside)))


def has_version(root: Location) -> bool:
    """Whether any version was published. For a sound set it takes one request."""
    return bool(noted_version(root) or _listed_after(root, 0))


def newest_version(root: Location) -> int:
    """The highest version published, or 0."""
    # Read first: the note is written after its manifest, so the listing cannot be behind it.
    noted = noted_version(root) or 0
    return max([noted, *_listed_after(root, noted)])


def _listed_after(root: Location, version: int) -> list[int]:
    """A set has a name for every version that it ever had, so a listing skips those it can."""
    names = (root / VERSIONS).names(after=manifest_path(root, version).name)
    return [int(found[1]) for found in map(_MANIFEST.fullmatch, names) if found]


def noted_version(root: Location) -> int | None:
    """A version known to have been published, so that losing the last manifest is noticed."""
    # A disk's error is damage to a file that a set can do without. A bucket's is an outage.
    with contextlib.suppress(FileNotFoundError if root.store.is_remote else OSError, ValueError):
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


def read_manifest(root: Location, version: int | None = None, newest: int = 0) -> Manifest:
    """The given version, or the newest. A caller that has just found `newest` may pass it."""
    newest = newest or newest_version(root)
    if not newest:
        raise BadInput(f"{root} is not a table set: it has no version. Make one with load.")
    if version is not None and not 1 <= version <= newest:
        raise BadInput(f"{root} has no version {version}: its newest is {newest}.")
    if version and version < newest and version < (oldest := oldest_kept(root, newest)):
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
    return manifest_from(root, version, stored_bytes(root, version))


def manifest_from(root: Location, version: int, data: bytes | None) -> Manifest:
    """Decode the `stored_bytes` of a version."""
    path = manifest_path(root, version)
    if data is None:
        raise damaged(path, "it is missing.")
    manifest = decode(data, path)
    if manifest.version != version:
        raise damaged(path, f"it holds version {manifest.version}.")
    return manifest


def oldest_kept(root: Location, newest: int = 0) -> int:
    """If the newest manifest is damaged, so that nobody knows, every version counts as kept."""
    try:
        return read_manifest(root, newest=newest).history.oldest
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
        if not has_version(root) or read_manifest(root).set_id != manifest.set_id:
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
    if root.store.is_remote:
        _put_until_settled(root, version, data)
        return
    try:
        path.put(data, if_absent=True)
    except (FileExistsError, FileNotFoundError):
        # The winner of a race removes the loser's files. And NFS repeats a request whose answer
        # was lost, and then reports our own write.
        _check_own(root, version, data, path.get())
    try:
        path.parent.sync()
    except OSError as error:
        raise SystemFailure(
            f"version {version} of {root} is committed, but a power loss could undo it: "
            f"{error.strerror}."
        ) from None


def _put_until_settled(root: Location, version: int, data: bytes) -> None:
    """A lost reply looks like a failure or a lost race, so only the stored manifest can tell."""
    for _ in range(_PUT_ATTEMPTS):
        try:
            return manifest_path(root, version).put(data, if_absent=True)
        except FAILURES as error:
            cause = getattr(error, "strerror", None) or str(error)
        try:
            stored = stored_bytes(root, version)
        except FAILURES:
            continue
        if stored is not None:
            return _check_own(root, version, data, stored)
    raise _in_doubt(root, version, cause)


def _check_own(root: Location, version: int, data: bytes, stored: bytes) -> None:
    """Raise unless the manifest that was found after a failed `put` is this writer's."""
    if not stored:
        raise _in_doubt(root, version, "its manifest is empty, as that of a pruned version is")
    if stored != data:
        raise lost_race(root, version) from None


def _in_doubt(root: Location, version: int, cause: str) -> SystemFailure:
    return SystemFailure(
        f"cannot tell whether this command committed version {version} of {root}: "
        f"{cause.rstrip('.')}. Repeating it with the same --once key is safe; without one, "
        f"look first: embtool log {root}"
    )


def write_spare(root: Location, version: int, data: bytes) -> bool:
    """Returns whether it could be written. A set is whole without it."""
    try:
        (root / VERSIONS / _NEWEST).put(_note(version) + data)
    except FAILURES:
        return False
    return True


def remove_spare(root: Location) -> None:
    (root / VERSIONS / _NEWEST).delete_file()


def stored_bytes(root: Location, version: int) -> bytes | None:
    """What the version's manifest file holds, if there is one. Version 0 has none."""
    try:
        return manifest_path(root, version).get() if version else None
    except FileNotFoundError:
        return None


def may_be_published(root: Location, version: int, data: bytes) -> bool:
    """False only if this manifest is not the one at its version, and never will be."""
    try:
        stored = stored_bytes(root, version)
    except FAILURES:
        return True
    if stored is None:
        return root.store.is_remote  # The request may still be on its way.
    return stored in (data, b"")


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
