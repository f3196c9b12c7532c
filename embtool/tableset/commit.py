"""A change to a set, from taking the lock to publishing: all of it happens, or none."""

import contextlib
import datetime
import errno
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar, cast

from embtool.engine.plan import Plan
from embtool.engine.run import Run
from embtool.errors import BadInput, Conflict, Damaged, log
from embtool.storage.inputs import check_unchanged
from embtool.storage.interface import Location
from embtool.storage.publishing import new_token
from embtool.tableset import versions
from embtool.tableset.draft import Draft
from embtool.tableset.history import (
    absent_stems,
    check_manifests_remain,
    clean_up,
    next_history,
)
from embtool.tableset.manifest import Manifest, encode_checked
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


def commit(
    root: Location,
    run: Run,
    command: str,
    edit: Callable[[Draft], Details],
    *,
    create: bool,
    rescue: bool,
) -> Commit[Details]:
    writes = run.group.is_chief and not run.dry_run
    _check_place(root, create)
    with root.store.lock(root.key, run.wait) if writes else contextlib.nullcontext():
        if writes:
            _check_place(root, create)  # It may have been replaced while this writer waited.
            root.store.make_folder(root.key / versions.VERSIONS)
        version, set_id = run.group.from_chief(lambda: (versions.newest_version(root), new_token()))
        base_bytes = versions.stored_bytes(root, version)
        base = _base(root, version, rescue) if version else Manifest(set_id)
        if run.once is not None and run.once in base.history.once:
            if writes:  # Whoever committed it may have died before making it durable.
                (root / versions.VERSIONS).sync()
            repeated = {"already_committed_as": base.history.once[run.once]}
            return Commit(version, committed=False, details=cast(Details, repeated))
        if run.if_version not in (None, version):
            raise Conflict(
                f"{root} is at version {version}, not {run.if_version}. Nothing was changed."
            )
        return _edit_and_publish(Draft(root, base, run), base_bytes, command, edit)


def _base(root: Location, version: int, rescue: bool) -> Manifest:
    try:
        return last_known(root, version) if rescue else versions.read_manifest(root, version)
    except BadInput:
        if _overtaken(root, version):  # And by so many that this version is pruned.
            raise versions.lost_race(root, version + 1) from None
        raise


def _check_place(root: Location, create: bool) -> None:
    if versions.newest_version(root):
        return
    # A first commit would clear away data files that may be all that is left of a table.
    check_manifests_remain(root)
    if not create:
        cause = "is not a table set" if root.exists() else "does not exist"
        raise BadInput(f"{root} {cause}. Make a set with create or load.")
    if versions.is_something_else(root):
        raise BadInput(f"{root} exists and is not a table set. Name a new or empty directory.")


def _edit_and_publish(
    draft: Draft, base_bytes: bytes | None, command: str, edit: Callable[[Draft], Details]
) -> Commit[Details]:
    root, run, base = draft.root, draft.run, draft.base
    data, offered = b"", False
    try:
        details = edit(draft)
        check_unchanged(draft.inputs)
        offered = True
        changed = run.group.from_chief(lambda: draft.is_changed or run.once is not None)
        if changed and run.group.is_chief:
            manifest = _seal(draft, command, details)
            data = encode_checked(manifest, root)
        if run.dry_run or not changed:
            draft.files.remove(draft.files.new_stems)
            run.group.barrier()
            return Commit(base.version, committed=False, details=details, plan=draft.plan)
        if data:
            _check_same_set(draft, base_bytes, manifest)
            _sync_folders(root, base, manifest)
            _publish(draft, manifest, data)
    except BaseException as error:
        if data and versions.may_be_published(root, base.version + 1, data):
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
        _tidy(root, manifest, data)
    run.group.barrier()
    return Commit(base.version + 1, committed=True, details=details, plan=draft.plan)


def _check_same_set(draft: Draft, base_bytes: bytes | None, manifest: Manifest) -> None:
    """No lock stops `mv` or `cp` from putting another set, or a copy, in this one's place."""
    are_files_lost = absent_stems(draft.root, manifest).intersection(draft.files.new_stems)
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
    return versions.manifest_path(root, version + 1).exists()


def _sync_folders(root: Location, base: Manifest, new: Manifest) -> None:
    known, added = (
        {stem.partition("/")[0] for stem in stems} for stems in (base.stems, new.stems - base.stems)
    )
    for folder in sorted(added):
        (root / folder).sync()
    # A killed writer may have made these directories without syncing their names.
    if added - known or not base.version:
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
    has_spare = versions.write_spare(root, manifest.version, data)
    try:
        clean_up(root, manifest)
    except (OSError, Damaged) as error:
        log.warning(f"committed, but the old files of {root} stay for now: {error}")
    if not has_spare:  # There may be room for it now.
        versions.write_spare(root, manifest.version, data)


def _seal(draft: Draft, command: str, details: Mapping[str, object]) -> Manifest:
    manifest = replace(
        draft.manifest,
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
