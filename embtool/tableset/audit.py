"""Checking every file of a version, and going on after the first fault."""

import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from embtool.core.errors import Damaged, Problem
from embtool.engine.plan import worker_count
from embtool.engine.run import Run
from embtool.tableset import attachments
from embtool.tableset.checksums import CheckedRows
from embtool.tableset.deltas import DeltaFile
from embtool.tableset.hostfiles import BaseArray
from embtool.tableset.snapshot import Snapshot

_MOST_PER_DATASET = 20


def check_frames(snapshot: Snapshot, run: Run) -> list[Problem]:
    """Whether each file is there, whole, and the right one. Reads no rows."""

    def check(stem: str, number: int) -> Iterable[Damaged]:
        snapshot.files.file(stem, number).check_frame()
        return ()

    return _run_checks(
        [
            functools.partial(check, stem, number)
            for stem, batch in snapshot.manifest.batches.items()
            for number in range(len(batch.files))
        ],
        run,
    )


def check_rows(snapshot: Snapshot, tables: Iterable[str], run: Run) -> list[Problem]:
    """Every checksum of these tables, under their deltas too, and of the extras."""

    def check(open_dataset: Callable[[], CheckedRows]) -> Iterable[Damaged]:
        return open_dataset().damage_found()

    return _run_checks(
        [functools.partial(check, item) for item in _datasets(snapshot, tables)], run
    )


def _datasets(snapshot: Snapshot, tables: Iterable[str]) -> Iterator[Callable[[], CheckedRows]]:
    manifest, files = snapshot.manifest, snapshot.files
    for table in (manifest.tables[name] for name in tables):
        for array in table.spec.arrays:
            base = BaseArray(files, manifest.layout, table, array)
            for host in range(manifest.layout.hosts):
                yield functools.partial(base.on_host, host)
        for delta in table.deltas:
            for position in range(manifest.batches[delta.stem].datasets):
                yield functools.partial(DeltaFile(files, table, delta).dataset, position)
        if table.keys:
            for entry in enumerate(
                attachments.key_datasets(table.spec.rows, table.keys.text_bytes)
            ):
                yield functools.partial(files.file(table.keys.stem).rows, *entry, table.spec.name)
    for extras in manifest.extras:
        for entry in enumerate(attachments.blob_datasets(list(extras.blobs.values()))):
            yield functools.partial(files.file(extras.stem).rows, *entry)


def _run_checks(checks: list[Callable[[], Iterable[Damaged]]], run: Run) -> list[Problem]:
    def attempt(check: Callable[[], Iterable[Damaged]]) -> list[Problem]:
        problems = []
        try:
            for damage, _ in zip(check(), range(_MOST_PER_DATASET), strict=False):
                problems.append(damage.problem)
        except Damaged as error:
            problems.append(error.problem)
        return problems

    pool = ThreadPoolExecutor(worker_count())
    try:
        mine = checks[run.group.rank :: run.group.size]
        found = [vars(problem) for problems in pool.map(attempt, mine) for problem in problems]
    finally:
        pool.shutdown(cancel_futures=True)
    everyones = (record for theirs in run.group.collect(found) for record in theirs)
    problems = (
        Problem(**{**item, "rows": item["rows"] and tuple(item["rows"])}) for item in everyones
    )
    return list(dict.fromkeys(problems))
