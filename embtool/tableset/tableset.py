"""A table set as the rest of embtool sees it: versions to read, and a way to commit the next."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from embtool.engine.run import Run
from embtool.errors import BadInput, Damaged, log
from embtool.reprs import brief_repr
from embtool.storage.inputs import check_exists
from embtool.storage.location import Location
from embtool.storage.threads import concurrently
from embtool.tableset import rescue, versions
from embtool.tableset.audit import Audit
from embtool.tableset.commit import Commit, Details, Start, commit
from embtool.tableset.draft import Draft
from embtool.tableset.history import check_kept, check_manifests_remain
from embtool.tableset.manifest import FOLDERS
from embtool.tableset.snapshot import SetSource, Snapshot


@dataclass(frozen=True)
class LogEntry:
    """A kept version, and what made it.

    wrote_rows: it counts towards the versions that the set keeps.
    damage: what is wrong with its manifest. With a `command` too, `rollback` can restore it.
    """

    version: int
    time: str | None = None
    command: str | None = None
    details: Mapping[str, object] = field(default_factory=dict)
    once: str | None = None
    wrote_rows: bool = False
    damage: str | None = None

    __repr__ = brief_repr


@dataclass(frozen=True)
class TableSet:
    """The set at `root`, which need not exist yet."""

    root: Location

    @classmethod
    def endangered_by(cls, output: Location) -> list["TableSet"]:
        """The sets that replacing `output` would remove or change, if they hold anything."""
        place = output.resolved()
        inside = (place, place.parent)
        roots = [item.parent for item in inside if item.name in (versions.VERSIONS, *FOLDERS)]
        if place.is_folder():
            folders = {file.parent for file, _ in place.walk()}
            held = [item.parent for item in folders if item.name in (versions.VERSIONS, *FOLDERS)]
            roots = [place, *roots, *held]
        found = (cls(root) for root in dict.fromkeys(roots) if versions.is_set(root))
        return [item for item in found if versions.has_version(item.root) or item.has_writer()]

    def exists(self) -> bool:
        """Whether it is a set, if only one whose first version is being written.

        Raises `Damaged` for what is left of a set that has lost its manifests.
        """
        return self._has_folders() and (versions.has_version(self.root) or self._is_begun())

    def _has_folders(self) -> bool:
        return not {versions.VERSIONS, *FOLDERS}.isdisjoint(self.root.names())

    def _is_begun(self) -> bool:
        check_manifests_remain(self.root)
        return versions.is_set(self.root)

    def has_writer(self) -> bool:
        return self.root.store.is_locked(self.root.key)

    def writers_turn(self, wait: float) -> AbstractContextManager[None]:
        """Keep writers out, as one of them would, while the whole set is being replaced."""
        return self.root.store.lock(self.root.key, wait)

    def is_pruned(self, version: int) -> bool:
        return versions.is_pruned(self.root, version)

    def snapshot(self, version: int | None = None) -> Snapshot:
        """The given version, or the newest."""
        return self._open(version, versions.newest_version(self.root))

    def find(self, version: int | None = None) -> Snapshot | None:
        """The `snapshot` if the set `exists`, in fewer requests than those two calls."""
        newest = versions.newest_version(self.root)
        if newest or (self._has_folders() and self._is_begun()):
            return self._open(version, newest)
        return None

    def _open(self, version: int | None, newest: int) -> Snapshot:
        return Snapshot(self.root, versions.read_manifest(self.root, version, newest), newest)

    def commit(
        self,
        run: Run,
        command: str,
        edit: Callable[[Draft], Details],
        *,
        create: bool = False,
        rescue: bool = False,
    ) -> Commit[Details]:
        """Let `edit` change a draft of the set, and publish that as the next version.

        What `edit` returns is kept in the manifest, for the log. With `create`, the set may be new.
        With `rescue`, its newest manifest may be damaged, and `edit` must replace the contents.
        """
        start = Start.RESCUE if rescue else Start.NEWEST_OR_EMPTY if create else Start.NEWEST
        return commit(self.root, run, command, edit, start)

    def commit_anew(
        self, run: Run, command: str, edit: Callable[[Draft], Details]
    ) -> Commit[Details]:
        """Make a new set here, which with `run.force` takes the place of an old one.

        A bucket cannot swap two folders, so the new set's first version follows the old one's last.
        """
        return commit(self.root, run, command, edit, Start.EMPTY)

    @staticmethod
    def audit(source: SetSource, run: Run) -> Audit:
        """The checks of the files behind an opened set's picked tables."""
        return Audit(source.snapshot, source.tables, run)

    def log(self, last: int | None, limit: int | None) -> list[LogEntry]:
        """At most `limit` of the kept versions, from `last` or the newest back."""
        if not (self.exists() and (newest := versions.newest_version(self.root))):
            check_exists(self.root)
            raise BadInput(f"{self.root} is not a table set, so it has no log.")
        head = rescue.last_known(self.root, newest)
        check_kept(self.root, head, last := newest if last is None else last)
        kept = range(last, head.history.oldest - 1, -1)[:limit]
        entries = concurrently(self.root.store.costs, self._log_entry, kept)
        oldest = versions.oldest_kept(self.root)  # A writer may have pruned meanwhile.
        return [entry for entry in entries if entry.version >= oldest]

    def _log_entry(self, version: int) -> LogEntry:
        try:
            manifest, damage = versions.manifest_at(self.root, version), None
        except Damaged as error:
            damage = str(error)
            try:
                manifest = rescue.recovered(self.root, version)
            except Damaged:
                return LogEntry(version, damage=damage)
        made_by, history = manifest.made_by, manifest.history
        once = next((key for key, made in history.once.items() if made == version), None)
        what = made_by["time"], made_by["command"], made_by["details"]
        return LogEntry(version, *what, once, version in history.row_versions, damage)

    def follow(self, first: int | None, interval: float, patience: float) -> Iterator[int]:
        """Yield each version as it appears, until nobody has written for `patience` seconds."""
        root = self.root
        if versions.is_something_else(root):
            raise BadInput(f"{root} is not a table set, so it has no versions to follow.")
        if not (newest := versions.newest_version(root)):
            log.warning(f"waiting for the first version of {root}")
        for version in itertools.count(first or newest or 1):
            active = time.monotonic()
            while versions.newest_version(root) < version:
                if time.monotonic() - active > patience:
                    if not self.has_writer() and versions.newest_version(root) < version:
                        return
                    active = time.monotonic()
                time.sleep(interval)
            yield version
