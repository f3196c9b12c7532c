"""Which versions are kept, and removing the files of those that are not."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from embtool.errors import BadInput, damaged
from embtool.storage.interface import Info
from embtool.storage.location import Location
from embtool.storage.threads import concurrently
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


class BatchFile(NamedTuple):
    """A file that is named as a batch's is. `version` is the one that it was written for."""

    stem: str
    version: int
    path: Location


def batch_files(root: Location, folders: Iterable[str] | None = None) -> list[BatchFile]:
    """List the files of these folders, or of all."""
    if folders is None:
        folders = [name for name in root.names() if name in FOLDERS]
    paths = (f"{folder}/{name}" for folder in folders for name in (root / folder).names())
    return [
        BatchFile(stem[0], int(stem[1]), root / path)
        for path in paths
        if (stem := STEM.match(path))
    ]


def folders_of(stems: Iterable[str]) -> list[str]:
    return sorted({stem.partition("/")[0] for stem in stems})


def absent_stems(root: Location, stems: Collection[str]) -> set[str]:
    """Those of the batches of which no file exists."""
    return set(stems) - {file.stem for file in batch_files(root, folders_of(stems))}


def _unused(
    root: Location, head: Manifest, files: Sequence[BatchFile], last: int
) -> list[Location]:
    """The files that were written for versions up to `last`, and that no kept version needs."""
    needed = head.batches.keys() | head.history.retired.keys()
    unused = [file.path for file in files if file.stem not in needed and file.version <= last]
    # A bucket has no temporary manifests, and this listing grows with the history.
    for name in () if root.store.is_remote else (root / versions.VERSIONS).names():
        if (temporary := versions.TEMPORARY.fullmatch(name)) and int(temporary[1] or 0) <= last:
            unused.append(root / versions.VERSIONS / name)
    return unused


def unused_sizes(root: Location, head: Manifest, last: int) -> list[int]:
    """The sizes of the files that `clean_up` would remove once version `last` is committed."""
    unused = _unused(root, head, batch_files(root), last)
    sizes = dict.fromkeys((path.key for path in unused), 0)
    for folder in {path.parent for path in unused}:
        for file, info in folder.walk():
            # A journal is a folder, which counts as one file.
            if (key := folder.key / file.key.relative_to(folder.key).parts[0]) in sizes:
                sizes[key] += info.size
    return list(sizes.values())


def clean_up(root: Location, head: Manifest) -> None:
    """Remove what no kept version needs.

    The files of a version that is still being written stay, since its writer may yet publish it.
    Those of earlier ones can go: each of their numbers is taken for good.
    """
    files = batch_files(root)
    # A manifest that strayed in from another set would make all of this one's files look unused.
    if absent := head.batches.keys() - {file.stem for file in files}:
        if versions.is_pruned(root, head.version):
            return  # Whoever pruned it clears up, and this may even be another set by now.
        raise damaged(root, f"{min(absent)}-* is missing.")
    # Files go first, since a full disk may have no room even for a marker.
    delete_all(root, _unused(root, head, files, head.version))
    versions.mark_pruned(root, head.history.oldest)


def delete_all(root: Location, paths: Iterable[Location]) -> None:
    """Remove files of a set, and folders such as a journal. This never fails."""

    def delete(path: Location) -> None:
        if path.name.endswith(".h5"):
            path.delete_file()
        else:
            path.delete()

    concurrently(root.store.costs, delete, paths)


def file_sizes(root: Location, oldest: int) -> dict[Location, int]:
    """The sizes of a set's files, without the empty manifests of the versions before `oldest`."""
    pruned = versions.manifest_path(root, oldest - 1)
    listings = _in_folders(root), pruned.parent.walk(after=pruned.name)
    return {file: info.size for listing in listings for file, info in listing}


def _in_folders(root: Location) -> Iterator[tuple[Location, Info]]:
    if not root.store.is_remote:
        for name in set(root.names()).intersection(FOLDERS):
            yield from (root / name).walk()
        return
    # One listing has them all. It is left at `versions`, which follows them and only grows.
    for file, info in root.walk(after=min(FOLDERS)[:-1]):
        if (name := file.key.relative_to(root.key).parts[0]) >= versions.VERSIONS:
            return
        if name in FOLDERS:
            yield file, info


def check_manifests_remain(root: Location) -> None:
    """Data of a second version or later, with no manifest, is a damaged set and not a new one."""
    later = any(file.version > 1 for file in batch_files(root))
    if later and not versions.has_version(root):  # A writer may have published meanwhile.
        raise damaged(root, f"it has data files, but {versions.VERSIONS}/ has lost its manifests.")
