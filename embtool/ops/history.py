"""`log`, `rollback`, `compact` and `prune`."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

from embtool.engine.run import DEFAULT_RUN, Run
from embtool.errors import BadInput
from embtool.ops.shorthands import PickLike, as_pick
from embtool.ops.sources import ALL, picked_names, set_to_change, split_version
from embtool.storage.inputs import PathLike
from embtool.tableset import Commit, Draft, LogEntry, TableSet
from embtool.units import whole_number


class RolledBack(TypedDict):
    restored: int
    keys_forgotten: int
    damaged_versions: NotRequired[list[int]]


class Compacted(TypedDict):
    tables: list[str]
    deltas: int


class Pruned(TypedDict):
    pruned: int
    oldest_version: int
    bytes_freed: int
    damaged_versions: NotRequired[list[int]]


def log(path: PathLike, *, limit: int | None = None) -> Sequence[LogEntry]:
    """List the kept versions of a set, newest first. For `SET@N`, start at that version."""
    root, last = split_version(path)
    if limit is not None and limit < 1:
        raise BadInput(f"--limit must be at least 1, not {limit}.")
    return TableSet(root).log(last, limit)


def rollback(path: PathLike, version: int, *, run: Run = DEFAULT_RUN) -> Commit[RolledBack]:
    """Commit a new version that holds what `version` held, even if the newest one is damaged.

    No rows are copied. The `once` keys that were committed after `version` are forgotten.
    """
    version = whole_number(version, "the version")

    def edit(draft: Draft) -> RolledBack:
        details: RolledBack = {"restored": version, "keys_forgotten": draft.restore(version)}
        if lost := draft.record_lost_versions():
            details["damaged_versions"] = lost
        return details

    return set_to_change(path).commit(run, "rollback", edit, rescue=True)


def compact(path: PathLike, *, pick: PickLike = ALL, run: Run = DEFAULT_RUN) -> Commit[Compacted]:
    """Fold deltas into new host files, and leave behind the rows of dropped or replaced tables.

    No value changes. The old files go when the versions that need them are pruned.
    """
    pick = as_pick(pick)

    def edit(draft: Draft) -> Compacted:
        deltas = draft.compact(picked_names(draft.specs.values(), pick, draft.root))
        return {"tables": list(deltas), "deltas": sum(deltas.values())}

    return set_to_change(path).commit(run, "compact", edit)


def prune(path: PathLike, *, keep: int, run: Run = DEFAULT_RUN) -> Commit[Pruned]:
    """Drop all history before the last `keep` versions that wrote rows, and free its files.

    The set's own `keep` setting and its `once` keys stay. Files of killed writers go too.
    """
    keep = checked_keep(keep)

    def edit(draft: Draft) -> Pruned:
        before = draft.oldest_version
        draft.prune(keep)
        lost, oldest = draft.record_lost_versions(), draft.oldest_version
        details: Pruned = {
            "pruned": oldest - before,
            "oldest_version": oldest,
            "bytes_freed": draft.free_unused_files(),
        }
        if lost:
            details["damaged_versions"] = lost
        return details

    return set_to_change(path).commit(run, "prune", edit)


def checked_keep(keep: int) -> int:
    """How many versions to keep, for `prune` and for `configure`."""
    if (keep := whole_number(keep, "--keep")) < 1:
        raise BadInput(f"--keep must be at least 1, not {keep}.")
    return keep
