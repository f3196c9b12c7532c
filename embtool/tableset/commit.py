"""A change to a set, from taking the lock to publishing: all of it happens, or none."""

import contextlib
import datetime
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from embtool.core.errors import BadInput, Conflict, Damaged, log
from embtool.core.version import __version__
from embtool.engine.plan import Plan
from embtool.engine.run import Run
from embtool.storage import fs
from embtool.tableset import versions
from embtool.tableset.draft import Draft
from embtool.tableset.files import new_token
from embtool.tableset.history import check_manifests_remain, clean_up, next_history
from embtool.tableset.lock import writer_lock
from embtool.tableset.manifest import FOLDERS, Manifest
from embtool.tableset.rescue import last_known

Edit = Callable[[Draft], Mapping[str, Any]]


@dataclass(frozen=True)
class Commit:
    """The outcome of a change to a set.

    version: the set's version now.
    committed: false after a dry run, a repeated `once` key, or with nothing to change.
    details: what the operation has to say, as JSON.
    plan: what was written, or would be.
    """

    version: int
    committed: bool
    details: Mapping[str, Any] = field(default_factory=dict)
    plan: Plan = field(default_factory=Plan)


def commit(
    root: Path, run: Run, command: str, edit: Edit, create: bool = False, rescue: bool = False
) -> Commit:
    """Let `edit` change a draft of the set, and publish that as the next version.

    What `edit` returns is kept in the manifest, for the log. With `create`, the set may be new.
    With `rescue`, its newest manifest may be damaged, and `edit` must replace the contents.
    """
    writes = run.group.is_chief and not run.dry_run
    _check_place(root, create)
    with _turn(root, run.wait) if writes else contextlib.nullcontext():
        version, set_id = run.group.from_chief(lambda: (versions.newest_version(root), new_token()))
        base = _base(root, version, rescue) if version else Manifest(set_id)
        if run.once is not None and run.once in base.history.once:
            if writes:  # Whoever committed it may have died before making it durable.
                fs.sync(root / versions.VERSIONS)
            return Commit(version, False, {"already_committed_as": base.history.once[run.once]})
        if run.if_version not in (None, version):
            raise Conflict(
                f"{root} is at version {version}, not {run.if_version}. Nothing was changed."
            )
        return _edit_and_publish(Draft(root, base, run), command, edit)


def _base(root: Path, version: int, rescue: bool) -> Manifest:
    try:
        return last_known(root, version) if rescue else versions.read_manifest(root, version)
    except BadInput:
        if _overtaken(root, version):  # And by so many that this version is pruned.
            raise versions.lost_race(root, version + 1) from None
        raise


def _check_place(root: Path, create: bool) -> None:
    if versions.newest_version(root):
        return
    # A first commit would clear away data files that may be all that is left of a table.
    check_manifests_remain(root)
    if not create:
        cause = "is not a table set" if root.exists() else "does not exist"
        raise BadInput(f"{root} {cause}. Make a set with create or load.")
    if root.exists() and not versions.is_set(root) and (root.is_file() or any(root.iterdir())):
        raise BadInput(f"{root} exists and is not a table set. Name a new or empty directory.")


@contextlib.contextmanager
def _turn(root: Path, wait: float) -> Iterator[None]:
    made: list[Path] = []
    while True:
        try:
            made += fs.make_directories(root / versions.VERSIONS)
        except (FileExistsError, NotADirectoryError):
            raise BadInput(f"cannot make {root}: a part of its path is a file.") from None
        with writer_lock(root, wait) as held:
            # A writer who failed to make the set may have taken its directory away again.
            if not (held and versions.is_set(root)):
                continue
            try:
                yield
            finally:
                if made and not versions.newest_version(root):
                    for folder in (*(root / name for name in FOLDERS), *reversed(made)):
                        with contextlib.suppress(OSError):
                            fs.rmdir(folder)
            return


def _edit_and_publish(draft: Draft, command: str, edit: Edit) -> Commit:
    root, run, base = draft.root, draft.run, draft.base
    manifest, offered = None, False
    try:
        details = edit(draft)
        offered = True
        changed = run.group.from_chief(lambda: draft.is_changed or run.once is not None)
        if run.dry_run or not changed:
            draft.files.remove(draft.files.new_stems)
            return Commit(base.version, False, details, draft.plan)
        if run.group.is_chief:
            manifest = _seal(draft, command, details)
            _sync_folders(root, base, manifest)
            versions.publish(root, manifest)
    except BaseException as error:
        if manifest and versions.may_be_published(root, manifest):
            raise
        # Once a process has offered its files, only the chief knows if they were published.
        if (run.group.fail(error) and not offered) or run.group.is_chief:
            draft.files.remove(draft.files.new_stems)
        # The winner of a race removes the loser's files, which the loser sees as missing.
        if isinstance(error, FileNotFoundError | Damaged) and _overtaken(root, base.version):
            raise versions.lost_race(root, base.version + 1) from None
        raise
    if manifest:
        try:
            clean_up(root, manifest)
        except (OSError, Damaged) as error:
            log.warning(f"committed, but the old files of {root} stay for now: {error}")
    run.group.barrier()
    return Commit(base.version + 1, True, details, draft.plan)


def _sync_folders(root: Path, base: Manifest, new: Manifest) -> None:
    known, added = (
        {stem.partition("/")[0] for stem in stems} for stems in (base.stems, new.stems - base.stems)
    )
    for folder in sorted(added):
        fs.sync(root / folder)
    # A killed writer may have made these directories without syncing their names.
    if added - known or not base.version:
        fs.sync(root)
    if not base.version:
        with contextlib.suppress(PermissionError):
            fs.sync(root.absolute().parent)


def _overtaken(root: Path, version: int) -> bool:
    return versions.manifest_path(root, version + 1).exists()


def _seal(draft: Draft, command: str, details: Mapping[str, Any]) -> Manifest:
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
