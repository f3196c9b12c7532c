"""Checking every file of a version, and going on after the first fault."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from embtool.engine.plan import worker_count
from embtool.engine.run import Run
from embtool.errors import Damaged, Problem
from embtool.storage.threads import concurrently
from embtool.tableset import attachments, rescue, versions
from embtool.tableset.checksums import CheckedRows
from embtool.tableset.deltas import DeltaFile
from embtool.tableset.hostfiles import BaseArray
from embtool.tableset.keys import key_datasets
from embtool.tableset.once import once_datasets
from embtool.tableset.snapshot import Snapshot

_MOST_PER_DATASET = 20
_Opener = Callable[[], CheckedRows]
_Check = Callable[[], Iterable[Damaged]]


class Audit:
    """The checks of one version. Those of rows and keys cover only `tables`."""

    def __init__(self, snapshot: Snapshot, tables: Collection[str], run: Run) -> None:
        self._snapshot = snapshot
        self._tables = [name for name in snapshot.manifest.tables if name in tables]
        self._run = run

    def check_frames(self) -> list[Problem]:
        """Whether each file is there, whole, and the right one. Reads no rows."""

        def check(stem: str, number: int) -> Iterable[Damaged]:
            self._snapshot.files.file(stem, number).check_frame()
            return ()

        checks = [
            functools.partial(check, stem, number)
            for stem, batch in self._snapshot.manifest.batches.items()
            for number in range(len(batch.files))
        ]
        return self._run_checks(checks)

    def check_rows(self) -> list[Problem]:
        """Every checksum of the rows, under their deltas too."""
        return self._check_datasets(_row_datasets(self._snapshot, self._tables))

    def check_attachments(self) -> list[Problem]:
        """Every checksum of the keys and of the extras."""
        return self._check_datasets(_attached_datasets(self._snapshot, self._tables))

    def rows_in_lost_files(self) -> list[Problem]:
        """Which rows lay in the files that are missing or cut. Reads no rows."""

        def check(open_dataset: _Opener) -> Iterable[Damaged]:
            open_dataset()
            return ()

        rows = _row_datasets(self._snapshot, self._tables)
        datasets = (*rows, *_attached_datasets(self._snapshot, self._tables))
        return self._run_checks([functools.partial(check, item) for item in datasets])

    def check_history(self) -> list[Problem]:
        """The manifests of the older versions that are kept, and the spare one."""
        root, head = self._snapshot.root, self._snapshot.manifest
        problems = [
            replace(
                problem,
                message=f"{problem.message} Version {version} is lost, but the newest does not "
                "need it; prune or rollback records that.",
            )
            for version, problem in rescue.damaged_manifests(root, head).items()
        ]
        try:
            versions.spare_manifest(root)
        except Damaged as error:
            message = f"{error} It is a spare copy, which the next commit replaces."
            problems.append(replace(error.problem, message=message))
        return problems

    def _check_datasets(self, datasets: Iterable[_Opener]) -> list[Problem]:
        def check(open_dataset: _Opener) -> Iterable[Damaged]:
            return open_dataset().damage_found()

        return self._run_checks([functools.partial(check, item) for item in datasets])

    def _run_checks(self, checks: Sequence[_Check]) -> list[Problem]:
        group, costs = self._run.group, self._snapshot.root.store.costs
        costs = replace(costs, concurrency=max(worker_count(), costs.concurrency))
        results = concurrently(costs, _problems_of, checks[group.rank :: group.size])
        found = [vars(problem) for problems in results for problem in problems]
        records = (record for theirs in group.collect(found) for record in theirs)
        return list(dict.fromkeys(map(Problem.from_json, records)))


def _row_datasets(snapshot: Snapshot, tables: Iterable[str]) -> Iterator[_Opener]:
    manifest, files = snapshot.manifest, snapshot.files
    for table in (manifest.tables[name] for name in tables):
        for array in table.spec.arrays:
            base = BaseArray(files, manifest.layout, table, array)
            for host in range(manifest.layout.hosts):
                yield functools.partial(base.on_host, host)
        for delta in table.deltas:
            for position in range(manifest.batches[delta.stem].datasets):
                yield functools.partial(DeltaFile(files, table, delta).dataset, position)


def _attached_datasets(snapshot: Snapshot, tables: Iterable[str]) -> Iterator[_Opener]:
    manifest, files = snapshot.manifest, snapshot.files
    for table in (manifest.tables[name] for name in tables):
        for file in table.keys:
            for entry in enumerate(key_datasets(file)):
                yield functools.partial(files.file(file.stem).rows, *entry, table.spec.name)
    for file in manifest.history.once_files:
        for entry in enumerate(once_datasets(file)):
            yield functools.partial(files.file(file.stem).rows, *entry)
    for extras in manifest.extras:
        for entry in enumerate(attachments.blob_datasets(list(extras.blobs.values()))):
            yield functools.partial(files.file(extras.stem).rows, *entry)


def _problems_of(check: _Check) -> list[Problem]:
    problems = []
    try:
        for damage, _ in zip(check(), range(_MOST_PER_DATASET), strict=False):
            problems.append(damage.problem)
    except Damaged as error:
        problems.append(error.problem)
    return problems
