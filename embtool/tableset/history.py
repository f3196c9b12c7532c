"""Which versions are kept, and removing the files of those that are not."""

import os
from dataclasses import replace
from pathlib import Path

from embtool.storage import fs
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
        once={**history.once, once: new.version} if once else history.once,
    )


def _row_files(manifest: Manifest) -> dict[str, list[str]]:
    return {table.id: table.stems for table in manifest.tables.values()}


def clean_up(root: Path, head: Manifest) -> None:
    """Remove what no kept version needs, sparing the files of versions still being written."""
    versions.mark_pruned(root, head)
    needed = head.batches.keys() | head.history.retired.keys()
    for folder in FOLDERS:
        for name in os.listdir(root / folder) if (root / folder).is_dir() else ():
            stem = STEM.match(f"{folder}/{name}")
            if stem and int(stem[1]) <= head.version and stem[0] not in needed:
                fs.discard(root / folder / name)
    for name in os.listdir(root / versions.VERSIONS):
        temporary = versions.TEMPORARY.fullmatch(name)
        if temporary and int(temporary[1]) <= head.version:
            fs.discard(root / versions.VERSIONS / name)
