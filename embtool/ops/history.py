"""`log`, `rollback`, `compact` and `prune`."""

import collections
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from embtool.core.errors import BadInput, Damaged
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.ops.sets import set_root
from embtool.ops.sources import ALL, PathLike, Pick, picked_names, split_version
from embtool.storage.inputs import check_exists
from embtool.tableset import audit, rescue, versions
from embtool.tableset.commit import Commit, commit
from embtool.tableset.draft import Draft
from embtool.tableset.history import check_manifests_remain, next_history, unused_files
from embtool.tableset.manifest import Manifest
from embtool.tableset.snapshot import Snapshot


@dataclass(frozen=True)
class LogEntry:
    """A kept version, and what made it.

    wrote_rows: it counts towards the versions that the set keeps.
    damage: what is wrong with its manifest. With a `command` too, `rollback` can restore it.
    """

    version: int
    time: str | None = None
    command: str | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    once: str | None = None
    wrote_rows: bool = False
    damage: str | None = None


def log(path: PathLike, *, limit: int | None = None) -> Sequence[LogEntry]:
    """The kept versions of a set, newest first, or of `SET@N` from that one back."""
    root, last = split_version(path)
    check_exists(root)
    if limit is not None and limit < 1:
        raise BadInput(f"--limit must be at least 1, not {limit}.")
    check_manifests_remain(root)
    if not (newest := versions.newest_version(root)):
        raise BadInput(f"{root} is not a table set, so it has no log.")
    head = rescue.last_known(root, newest)
    _check_kept(root, head, last := newest if last is None else last)
    entries = [_entry(root, item) for item in range(last, head.history.oldest - 1, -1)[:limit]]
    oldest = versions.oldest_kept(root)  # A writer may have pruned meanwhile.
    return [entry for entry in entries if entry.version >= oldest]


def _entry(root: Path, version: int) -> LogEntry:
    try:
        manifest, damage = versions.manifest_at(root, version), None
    except Damaged as error:
        damage = str(error)
        try:
            manifest = rescue.recovered(root, version)
        except Damaged:
            return LogEntry(version, damage=damage)
    made_by, history = manifest.made_by, manifest.history
    once = next((key for key, made in history.once.items() if made == version), None)
    what = made_by["time"], made_by["command"], made_by["details"]
    return LogEntry(version, *what, once, version in history.row_versions, damage)


def _check_kept(root: Path, head: Manifest, version: int) -> None:
    if not head.history.oldest <= version <= head.version:
        cause = "was pruned" if 1 <= version < head.version else "does not exist"
        raise BadInput(
            f"version {version} of {root} {cause}. "
            f"The versions kept are {head.history.oldest} to {head.version}."
        )


def rollback(path: PathLike, version: int, *, run: Run = DEFAULT_RUN) -> Commit:
    """Commit a new version that holds what `version` held, even if the newest one is damaged.

    No rows are copied. The `once` keys that were committed after `version` are forgotten.
    """

    def edit(draft: Draft) -> Mapping[str, Any]:
        _check_kept(draft.root, draft.base, version)
        old = rescue.recovered(draft.root, version)
        if problems := audit.check_frames(Snapshot(draft.root, old), run):
            advice = f"{problems[0].message} Version {version} needs it; choose another."
            raise Damaged(replace(problems[0], message=advice))
        forgotten = [key for key in draft.base.history.once if key not in old.history.once]
        draft.restore(old)
        return {"restored": version, "keys_forgotten": len(forgotten), **_record_losses(draft)}

    return commit(set_root(path), run, "rollback", edit, rescue=True)


def _record_losses(draft: Draft) -> dict[str, Any]:
    """Accept that versions with damaged manifests are gone, so that `verify` stops saying so."""
    history = draft.manifest.history
    if not (lost := list(rescue.damaged_manifests(draft.root, draft.manifest))):
        return {}
    draft.change(history=replace(history, lost=tuple(sorted({*history.lost, *lost}))))
    return {"damaged_versions": lost}


def compact(path: PathLike, *, pick: Pick = ALL, run: Run = DEFAULT_RUN) -> Commit:
    """Fold deltas into new host files, and leave behind the rows of dropped or replaced tables.

    No value changes. The old files go when the versions that need them are pruned.
    """

    def edit(draft: Draft) -> Mapping[str, Any]:
        picked = picked_names(draft.specs.values(), pick, draft.root)
        names = _worth_rewriting(draft.manifest, picked)
        deltas = sum(len(draft.manifest.tables[name].deltas) for name in names)
        draft.rewrite([(table.spec, table.copies()) for table in map(draft.table, names)])
        return {"tables": names, "deltas": deltas}

    return commit(set_root(path), run, "compact", edit)


def _worth_rewriting(manifest: Manifest, picked: Sequence[str]) -> list[str]:
    """Files are freed whole, so a table that moves out takes its picked neighbours along."""
    live: collections.Counter[str] = collections.Counter()
    for table in manifest.tables.values():
        live[table.base] += len(table.spec.arrays)
    tables = [manifest.tables[name] for name in picked]
    stale = {
        table.base
        for table in tables
        if table.deltas or live[table.base] < manifest.batches[table.base].datasets
    }
    return [table.spec.name for table in tables if table.base in stale]


def prune(path: PathLike, *, keep: int, run: Run = DEFAULT_RUN) -> Commit:
    """Drop all history before the last `keep` versions that wrote rows, and free its files.

    The set's own `keep` setting and its `once` keys stay. Files of killed writers go too.
    """
    if keep < 1:
        raise BadInput(f"--keep must be at least 1, not {keep}.")

    def edit(draft: Draft) -> Mapping[str, Any]:
        before = draft.base.history
        kept = before.row_versions[-keep:]
        oldest = kept[0] if len(before.row_versions) >= keep else before.oldest
        draft.change(history=replace(before, oldest=oldest, row_versions=kept))
        losses, sizes = _record_losses(draft), _freed_by(draft)
        # Only a commit shows that no running writer owns a file that is meant for this version.
        draft.must_commit = bool(sizes)
        pruned = oldest - before.oldest
        return {"pruned": pruned, "oldest_version": oldest, "bytes_freed": sum(sizes), **losses}

    return commit(set_root(path), run, "prune", edit)


def _freed_by(draft: Draft) -> list[int]:
    after = replace(draft.manifest, history=next_history(draft.base, draft.manifest, None))
    sizes = []
    for version, path in unused_files(draft.root, after):
        with contextlib.suppress(FileNotFoundError):
            sizes += [path.stat().st_size] if version <= after.version + 1 else []
    return sizes
