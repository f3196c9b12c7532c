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
from embtool.tableset.history import clean_up, next_history
from embtool.tableset.lock import writer_lock
from embtool.tableset.manifest import FOLDERS, Manifest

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


def commit(root: Path, run: Run, command: str, edit: Edit, create: bool = False) -> Commit:
    """Let `edit` change a draft of the set, and publish that as the next version.

    What `edit` returns is kept in the manifest, for the log. With `create`, the set may be new.
    """
    writes = run.group.is_chief and not run.dry_run
    _check_place(root, create)
    with _turn(root, run.wait) if writes else contextlib.nullcontext():
        version, set_id = run.group.from_chief(lambda: (versions.newest_version(root), new_token()))
        base = versions.read_manifest(root, version) if version else Manifest(set_id)
        if run.once is not None and run.once in base.history.once:
            return Commit(version, False, {"already_committed_as": base.history.once[run.once]})
        if run.if_version not in (None, version):
            raise Conflict(
                f"{root} is at version {version}, not {run.if_version}. Nothing was changed."
            )
        return _edit_and_publish(Draft(root, base, run), command, edit)


def _check_place(root: Path, create: bool) -> None:
    if versions.newest_version(root):
        return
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
        with writer_lock(root, wait):
            # A writer who failed to make the set may have taken its directory away again.
            if not versions.is_set(root):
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
    manifest = None
    try:
        details = edit(draft)
        changed = run.group.from_chief(lambda: draft.manifest != base or run.once is not None)
        if run.dry_run or not changed:
            draft.files.remove(draft.files.new_stems)
            return Commit(base.version, False, details, draft.plan)
        if run.group.is_chief:
            manifest = _seal(draft, command, details)
            for folder in {stem.partition("/")[0] for stem in manifest.stems - base.stems}:
                fs.sync(root / folder)
            versions.publish(root, manifest)
    except BaseException as error:
        if manifest and versions.may_be_published(root, manifest):
            raise
        if run.group.is_chief:  # The others cannot know that it will not publish after all.
            draft.files.remove(draft.files.new_stems)
        # The winner of a race removes the loser's files, which the loser sees as missing.
        if isinstance(error, FileNotFoundError | Damaged) and _overtaken(root, base.version):
            raise versions.lost_race(root, base.version + 1) from None
        raise
    if manifest:
        try:
            clean_up(root, manifest)
        except OSError as error:
            log.warning(f"committed, but old files of {root} stay until the next commit: {error}")
    run.group.barrier()
    return Commit(base.version + 1, True, details, draft.plan)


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
