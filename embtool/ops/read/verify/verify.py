"""`verify`: is everything there, as it was written, and fit to train on?"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from embtool.engine.move import move
from embtool.engine.plan import Transfer
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import Source
from embtool.errors import BadInput, BrokenSource, Conflict, Damaged, Problem, log
from embtool.layout.placement import Block
from embtool.ops.carried import carried_arrays
from embtool.ops.read.verify.carried import check_arrays
from embtool.ops.read.verify.fingerprint import Fingerprint, combined
from embtool.ops.read.verify.health import Health
from embtool.ops.shorthands import PickLike, as_pick
from embtool.ops.sources import ALL, open_source, split_version
from embtool.reprs import brief_repr
from embtool.rows.readers import RowReader
from embtool.storage.inputs import PathLike
from embtool.tableset import SetSource, TableSet


@dataclass(frozen=True)
class Verification:
    """What `verify` found. There are no fingerprints after damage or a quick check.

    carried_fingerprints: by key, of the carried arrays that were checked.
    carried_left_out: how many carried arrays had their values left out.
    """

    problems: Sequence[Problem]
    version: int | None = None
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    carried_fingerprints: Mapping[str, str] = field(default_factory=dict)
    carried_left_out: int = 0

    __repr__ = brief_repr

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def fingerprint(self) -> str | None:
        """A hash that is the same for equal tables, in any layout or format."""
        return combined(self.fingerprints) if self.fingerprints else None

    @property
    def carried_fingerprint(self) -> str | None:
        """A hash that is the same for equal carried arrays, if they were checked."""
        return combined(self.carried_fingerprints) if self.carried_fingerprints else None


def verify(
    source: PathLike,
    *,
    pick: PickLike = ALL,
    quick: bool = False,
    carried: bool = False,
    run: Run = DEFAULT_RUN,
) -> Verification:
    """Check a source's files, checksums and values. With `quick`, read no rows.

    A set that is named without a version has the manifests of its history checked too.
    With `carried`, the values of a checkpoint's other arrays are checked as well.
    """
    pick = as_pick(pick)
    if quick and carried:
        raise BadInput("--quick reads no values, so it cannot go with --carried.")
    run.warn_of_guards("verifying")
    try:
        opened = open_source(source, pick, everything=True)
        run.group.agree("source", opened.identity)
        if isinstance(opened, SetSource):
            found = _check_set(opened, run, quick=quick, history=split_version(source)[1] is None)
        elif quick:
            found = Verification([], opened.version)
        else:
            _read_attachments(opened)
            found = _check_values(opened, run)
        is_whole = found.ok or bool(found.fingerprints)
        return _with_carried(found, opened, run, check=carried) if is_whole else found
    except (Damaged, BrokenSource) as error:
        if not run.group.fail(error):
            raise
        if isinstance(error, Damaged):
            return Verification([error.problem])
        return Verification([Problem("damaged", str(error), file=str(source))])


def follow(
    path: PathLike,
    *,
    pick: PickLike = ALL,
    quick: bool = False,
    carried: bool = False,
    interval: float = 1.0,
    patience: float = math.inf,
    run: Run = DEFAULT_RUN,
) -> Iterator[Verification]:
    """Verify a set's newest version, or that of `SET@N`, and then each later one.

    Looks for a new version every `interval` seconds, and waits for a set that is not there yet.
    A version that is pruned before its turn is passed over with a warning. It ends once
    nobody has written to the set for `patience` seconds.
    """
    pick = as_pick(pick)
    run.warn_of_guards("verifying")
    run = replace(run, once=None, if_version=None)  # Or each version would warn again.
    root, first = split_version(path)
    table_set = TableSet(root)
    for version in table_set.follow(first, interval, patience):
        try:
            found = verify(f"{root}@{version}", pick=pick, quick=quick, carried=carried, run=run)
        except (BadInput, Conflict):
            if not table_set.is_pruned(version):
                raise
            log.warning(f"version {version} of {root} was pruned before it could be verified")
        else:
            yield replace(found, version=version)


def _with_carried(found: Verification, source: Source, run: Run, *, check: bool) -> Verification:
    arrays = carried_arrays(source)
    problems, hashes = check_arrays(arrays, run.group, source.name) if check else ([], {})
    return replace(
        found,
        problems=[*found.problems, *problems],
        carried_fingerprints=hashes,
        carried_left_out=len(arrays) - len(hashes),
    )


def _read_attachments(source: Source) -> None:
    """Read the keys, statistics and rest of a checkpoint, which its format checks on the way."""
    blobs = (blob.chunks() for extras in source.extras for blob in extras.blobs.values())
    keys = (table.keys() for table in source.tables.values() if table.keys)
    for _ in itertools.chain(*blobs, *keys, source.sheets()):
        pass


def _check_set(source: SetSource, run: Run, *, quick: bool, history: bool) -> Verification:
    audit = TableSet.audit(source, run)
    found, damage = Verification([], source.version), audit.check_frames()
    if quick and damage:
        damage += audit.rows_in_lost_files()
    if not quick:
        # Reading every row checks every checksum. Only damage takes a second pass, to list it.
        met: list[Problem] = []
        if not damage:
            found = _check_values(_tolerant(source, met), run)
        if damage or any(run.group.collect(bool(met))):
            damage += audit.check_rows() or met[:1]
        damage += audit.check_attachments()
    if damage:
        found = Verification(_most_exact(damage), source.version)
    older = audit.check_history() if history else []
    return replace(found, problems=[*found.problems, *older])


def _most_exact(problems: list[Problem]) -> list[Problem]:
    """Leave out repeats, and a file's general problem where another names its damaged rows."""
    explained = {problem.file for problem in problems if problem.table}
    return [item for item in dict.fromkeys(problems) if item.table or item.file not in explained]


class _TolerantRows(RowReader):
    """Notes damage and goes on, so that the processes of a group stay in step."""

    def __init__(self, inner: RowReader, met: list[Problem]) -> None:
        super().__init__(inner.rows, inner.row_type)
        self.stored_like(inner)
        self._inner = inner
        self._met = met

    def read(self, start: int, out: np.ndarray) -> None:
        try:
            if not self._met:
                self._inner.read(start, out)
        except Damaged as error:
            self._met.append(error.problem)


def _tolerant(source: Source, met: list[Problem]) -> Source:
    return source.with_tables(
        table.with_readers({key: _TolerantRows(item, met) for key, item in table.readers.items()})
        for table in source.tables.values()
    )


def _check_values(source: Source, run: Run) -> Verification:
    def check(
        fingerprint: Fingerprint, health: Health, array: str, block: Block, values: list[np.ndarray]
    ) -> None:
        fingerprint.add(array, block.start, values[0])
        health.add(block.start, values[0])

    fingerprints = {name: Fingerprint(spec) for name, spec in source.specs.items()}
    healths, transfers = [], []
    for name, table in source.tables.items():
        for array, reader in table.readers.items():
            healths.append(Health(table.spec, array))
            write = functools.partial(check, fingerprints[name], healths[-1], array)
            transfers.append(
                Transfer.in_id_order([reader], write, fingerprints[name].segment_rows(array))
            )
    move(transfers, run, "verifying")
    problems = [
        problem for health in healths for problem in health.problems(run.group, source.name)
    ]
    results = {name: fingerprint.result(run.group) for name, fingerprint in fingerprints.items()}
    return Verification(problems, source.version, results)
