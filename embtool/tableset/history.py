"""Which versions are kept, and removing the files of those that are not."""

from collections.abc import Iterator
from dataclasses import replace

from embtool.errors import BadInput, damaged
from embtool.storage.interface import Location
from embtool.tableset import versions
from embtool.tableset.manifest import FOLDERS, STEM, History, Manifest


def next_history(base: Manifest, new: Manifest, once: str | None) -> History:
    """The history of `new`, which follows `base`."""
    history = new.history
    changed_rows = _row_files(base) != _row_files(new)
    row_versions = (*history.row_versions, new.version) if changed_rows else history.row_versions
    row_versions = tuple(item for item in row_versions if item >= history.oldest)
    oldest = history.oldest
    if len(row_versions) > history.keep:
        row_versions = row_versions[-history.keep :]
        oldest = row_versions[0]
    in_use = new.stems
    retired = {**history.retired, **dict.fromkeys(sorted(base.stems), base.version)}
    return replace(
        history,
        row_versions=row_versions,
        oldest=oldest,
        retired={
            stem: last for stem, last in retired.items() if last >= oldest and stem not in in_use
        },
        lost=tuple(version for version in history.lost if version >= oldest),
        once={**history.once, once: new.version} if once else history.once,
    )


def check_kept(root: Location, head: Manifest, version: int) -> None:
    if not head.history.oldest <= version <= head.version:
        cause = "was pruned" if 1 <= version < head.version else "does not exist"
        raise BadInput(
            f"version {version} of {root} {cause}. "
            f"The versions kept are {head.history.oldest} to {head.version}."
        )


def _row_files(manifest: Manifest) -> dict[str, list[str]]:
    return {table.id: table.stems for table in manifest.tables.values()}


def batch_files(root: Location) -> Iterator[tuple[str, int, str]]:
    """Each file that is named as a batch's is: its stem, the version it is for, and its path."""
    for folder in FOLDERS:
        for name in (root / folder).names():
            if stem := STEM.match(path := f"{folder}/{name}"):
                yield stem[0], int(stem[1]), path


def absent_stems(root: Location, manifest: Manifest) -> set[str]:
    """The manifest's batches of which no file exists."""
    return manifest.batches.keys() - {stem for stem, _, _ in batch_files(root)}


def unused_files(root: Location, head: Manifest) -> Iterator[tuple[int, Location]]:
    """The files that no kept version needs, each with the version that it was written for."""
    needed = head.batches.keys() | head.history.retired.keys()
    for stem, version, path in batch_files(root):
        if stem not in needed:
            yield version, root / path
    for name in (root / versions.VERSIONS).names():
        if temporary := versions.TEMPORARY.fullmatch(name):
            yield int(temporary[1] or 0), root / versions.VERSIONS / name


def clean_up(root: Location, head: Manifest) -> None:
    """Remove what no kept version needs, sparing the files of versions still being written."""
    # A manifest that strayed in from another set would make all of this one's files look unused.
    absent = absent_stems(root, head)
    if absent and not versions.is_pruned(root, head.version):
        raise damaged(root, f"{min(absent)}-* is missing.")
    # Files go first, since a full disk may have no room even for a marker.
    for version, path in unused_files(root, head):
        if version <= head.version:
            path.delete()
    versions.mark_pruned(root, head.history.oldest)


def disk_bytes(root: Location) -> int:
    """The size of all of a set's files."""
    folders = (root / name for name in (*FOLDERS, versions.VERSIONS))
    return sum(info.size for folder in folders for _, info in folder.walk())


def check_manifests_remain(root: Location) -> None:
    """Data of a second version or later, with no manifest, is a damaged set and not a new one."""
    if versions.newest_version(root):
        return
    later = any(version > 1 for _, version, _ in batch_files(root))
    if later and not versions.newest_version(root):  # A writer may have published meanwhile.
        raise damaged(root, f"it has data files, but {versions.VERSIONS}/ has lost its manifests.")
