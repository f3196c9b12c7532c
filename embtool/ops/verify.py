"""`verify`: is everything there, as it was written, and fit to train on?"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from embtool.core.errors import BrokenSource, Damaged, Problem
from embtool.core.placement import Block
from embtool.engine.move import move
from embtool.engine.plan import Transfer
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import Source
from embtool.ops.fingerprint import Fingerprint, combined
from embtool.ops.health import Health
from embtool.ops.sources import ALL, PathLike, Pick, open_source
from embtool.tableset import audit
from embtool.tableset.snapshot import SET_FORMAT, Snapshot


@dataclass(frozen=True)
class Verification:
    """What `verify` found. There are no fingerprints after damage or a quick check."""

    problems: Sequence[Problem]
    version: int | None = None
    fingerprints: Mapping[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def fingerprint(self) -> str | None:
        """Equal for equal tables, in any layout or format."""
        return combined(self.fingerprints) if self.fingerprints else None


def verify(
    source: PathLike, *, pick: Pick = ALL, quick: bool = False, run: Run = DEFAULT_RUN
) -> Verification:
    """Check a source's files, checksums and values. With `quick`, read no rows."""
    try:
        opened = open_source(source, pick, everything=True)
        problems = _check_set(opened, quick, run) if opened.format == SET_FORMAT else []
        if problems or quick:
            return Verification(problems, opened.version)
        return _check_values(opened, run)
    except Damaged as error:
        return Verification([error.problem])
    except BrokenSource as error:
        return Verification([Problem("damaged", str(error), file=str(source))])


def _check_set(source: Source, quick: bool, run: Run) -> list[Problem]:
    snapshot = Snapshot.open(source.paths[0], source.version)
    problems = audit.check_frames(snapshot, run)
    problems += (
        []
        if quick
        else audit.check_rows(snapshot, source.tables.keys() & snapshot.manifest.tables.keys(), run)
    )
    return list(dict.fromkeys(problems))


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
            healths.append(Health(name, array))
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
