"""A change to a set, from taking the lock to publishing: all of it happens, or none."""

import contextlib
import datetime
import enum
import errno
import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar, cast

from embtool.engine.plan import Plan
from embtool.engine.run import Run
from embtool.errors import BadInput, Conflict, Damaged, log
from embtool.reprs import brief_repr
from embtool.storage.inputs import check_unchanged
from embtool.storage.location import Location
from embtool.storage.publishing import new_token
from embtool.storage.threads import concurrently
from embtool.tableset import versions
from embtool.tableset.draft import Draft
from embtool.tableset.history import (
    absent_stems,
    check_manifests_remain,
    clean_up,
    folders_of,
    next_history,
)
from embtool.tableset.manifest import History, Manifest, encode_checked
from embtool.tableset.rescue import last_known
from embtool.version import __version__

Details = TypeVar("Details", bound=Mapping[str, object], covariant=True)


@dataclass(frozen=True)
class Commit(Generic[Details]):
    """The outcome of a change to a set.

    version: the set's version now.
    committed: false after a dry run, a repeated `once` key, or with nothing to change.
    details: what the operation has to say, as JSON. After a repeated `once` key it has only
        `already_committed_as`.
    plan: what was written, or would be.
    """

    version: int
    committed: bool
    details: Details = field(default_factory=lambda: cast(Details, {}))
    plan: Plan = field(default_factory=Plan)

    __repr__ = brief_repr


class Start(enum.Enum):
    """What a draft starts from."""

    NEWEST = enum.auto()
    NEWEST_OR_EMPTY = enum.auto()  # The set may be new.
    RESCUE = enum.auto()  # The newest manifest may be damaged.
    EMPTY = enum.auto()  # Any set that is there is replaced, with its history.


def commit(
    root: Location, run: Run, command: str, edit: Callable[[Draft], Details], start: Start
) -> Commit[Details]:
    writes = run.group.is_chief and not run.dry_run
    # Before the lock, since in a bucket that is also the sign of another output's unfinished work.
    if start is not Start.EMPTY or root.names():
        _check_place(root, start)
    with root.store.lock(root.key, run.wait) if writes else contextlib.nullcontext():
        version, set_id = run.group.from_chief(lambda: (_newest_version(root, start), new_token()))
        if version and start is Start.EMPTY and not run.force:
            raise BadInput(f"the set {root} already exists. Pass --force to replace it.")
        if writes:
            root.store.make_folder(root.key / versions.VERSIONS)
        base_bytes = versions.stored_bytes(root, version)
        if version and start is not Start.EMPTY:
            base = _base(root, version, base_bytes, start)
        else:
            base = Manifest(set_id, version, history=History(oldest=version + 1))
        draft = Draft(root, base, run)
        if run.once is not None and (earlier := draft.once_keys().get(run.once)):
            if writes:  # Whoever committed it may have died before making it durable.
                (root / versions.VERSIONS).sync()
            repeated = {"already_committed_as": earlier}
            return Commit(version, committed=False, details=cast(Details, repeated))
        if run.if_version not in (None, version):
            raise Conflict(
                f"{root} is at version {version}, not {run.if_version}. Nothing was changed."
            )
        return _edit_and_publish(draft, base_bytes, command, edit)


def _base(root: Location, version: int, data: bytes | None, start: Start) -> Manifest:
    try:
        if start is Start.RESCUE:
            return last_known(root, version)
        with contextlib.suppress(Damaged):
            return versions.manifest_from(root, version, data)
        return versions.read_manifest(root, version)  # It tells damage from pruning.
    except BadInput:
        if _overtaken(root, version):  # And by so many that this version is pruned.
            raise versions.lost_race(root, version + 1) from None
        raise


def _newest_version(root: Location, start: Start) -> int:
    """With none, the place is checked again, since a set may have gone while this writer waited."""
    if start is Start.EMPTY and not root.names():
        return 0
    if not (version := versions.newest_version(root)):
        _check_place(root, start)
    return version


def _check_place(root: Location, start: Start) -> None:
    if versions.has_version(root):
        return
    # A first commit would clear away data files that may be all that is left of a table.
    check_manifests_remain(root)
    if start in (Start.NEWEST, Start.RESCUE):
        cause = "is not a table set" if root.exists() else "does not exist"
        raise BadInput(f"{root} {cause}. Make a set with create or load.")
    if versions.is_something_else(root):
        raise BadInput(f"{root} exists and is not a table set. Name a new or empty directory.")


def _edit_and_publish(
    draft: Draft, base_bytes: bytes | None, command: str, edit: Callable[[Draft], Details]
) -> Commit[Details]:
    root, run, base = draft.root, draft.run, draft.base
    data, offered, sent = b"", False, False
    try:
        details = edit(draft)
        check_unchanged(draft.inputs)
        offered = True
        uses_key = run.once is not None and not draft.had_empty_list
        changed = run.group.from_chief(lambda: draft.is_changed or uses_key)
        if changed and run.group.is_chief:
            draft.file_once_keys()
            manifest = _seal(draft, command, details)
            data = encode_checked(manifest, root)
        if run.dry_run or not changed:
            if data:
                _note_new_format(draft, manifest, "would move")
            draft.files.remove(draft.files.new_stems)
            run.group.barrier()
            return Commit(base.version, committed=False, details=details, plan=draft.plan)
        if data:
            _check_same_set(draft, base_bytes, manifest)
            _sync_folders(root, base, manifest)
            sent = True
            _publish(draft, manifest, data)
    except BaseException as error:
        if sent and versions.may_be_published(root, base.version + 1, data):
            raise
        is_own_file = any(stem in str(error) for stem in draft.files.new_stems)
        # Once a process has offered its files, only the chief knows if they were published.
        if (run.group.fail(error) and not offered) or run.group.is_chief:
            draft.files.remove(draft.files.new_stems)
        # The winner of a race removes the loser's files, which the loser sees as missing.
        if isinstance(error, FileNotFoundError | Damaged):
            _check_not_overtaken(root, base.version, base_bytes)
        if isinstance(error, FileNotFoundError) and is_own_file:
            raise versions.replaced_meanwhile(root) from None
        raise
    if data:
        _note_new_format(draft, manifest, "has moved")
        _tidy(root, manifest, data)
    run.group.barrier()
    return Commit(base.version + 1, committed=True, details=details, plan=draft.plan)


def _note_new_format(draft: Draft, manifest: Manifest, moves: str) -> None:
    if manifest.format > draft.base.format:
        what = "its many --once keys" if manifest.history.once_files else "its added rows"
        log.warning(
            f"{draft.root} {moves} to format {manifest.format}, for {what}. An embtool that reads "
            f"only format {draft.base.format} refuses it, but reads a new set loaded from it"
        )


def _check_same_set(draft: Draft, base_bytes: bytes | None, manifest: Manifest) -> None:
    """No lock stops `mv` or `cp` from putting another set, or a copy, in this one's place."""
    are_files_lost = absent_stems(draft.root, manifest.stems.intersection(draft.files.new_stems))
    _check_not_overtaken(draft.root, draft.base.version, base_bytes)
    if are_files_lost:
        raise versions.replaced_meanwhile(draft.root)


def _check_not_overtaken(root: Location, version: int, base_bytes: bytes | None) -> None:
    is_same = versions.stored_bytes(root, version) == base_bytes
    if _overtaken(root, version):
        raise versions.lost_race(root, version + 1) from None
    if not is_same:
        raise versions.replaced_meanwhile(root) from None


def _overtaken(root: Location, version: int) -> bool:
    return versions.stored_bytes(root, version + 1) is not None


def _sync_folders(root: Location, base: Manifest, new: Manifest) -> None:
    added = folders_of(new.stems - base.stems)
    for folder in added:
        (root / folder).sync()
    # A killed writer may have made these directories without syncing their names.
    if set(added).difference(folders_of(base.stems)) or not base.version:
        root.sync()
    if not base.version:
        with contextlib.suppress(PermissionError):
            root.resolved().parent.sync()


def _publish(draft: Draft, manifest: Manifest, data: bytes) -> None:
    """A full disk has no room even for the manifest that would free it, so a prune makes some.

    First the spare manifest goes, and then, if need be, those of the versions being pruned.
    """
    root = draft.root
    ways_to_make_room = [
        lambda: versions.remove_spare(root),
        lambda: versions.mark_pruned(root, manifest.history.oldest),
    ]
    while True:
        try:
            return versions.publish(root, manifest.version, data)
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            if not (is_full and draft.frees_space and ways_to_make_room):
                raise
            ways_to_make_room.pop(0)()


def _tidy(root: Location, manifest: Manifest, data: bytes) -> None:
    def clean() -> None:
        try:
            clean_up(root, manifest)
        except versions.FAILURES as error:
            log.warning(f"committed, but the old files of {root} stay for now: {error}")

    write_spare = functools.partial(versions.write_spare, root, manifest.version, data)
    calls: list[Callable[[], object]] = [write_spare, clean]
    has_spare, _ = concurrently(root.store.costs, operator.call, calls)
    if not has_spare:  # There may be room for it now.
        write_spare()


def _seal(draft: Draft, command: str, details: Mapping[str, object]) -> Manifest:
    manifest = replace(
        draft.manifest,
        format=max(draft.base.format, draft.manifest.least_format),
        version=draft.base.version + 1,
        made_by={
            "command": command,
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "embtool": __version__,
            "token": new_token(),
            "details": details,
        },
        batches={stem: draft.files.batches[stem] for stem in sorted(draft.manifest.stems)},
    )
    return replace(manifest, history=next_history(draft.base, manifest, draft.run.once))
