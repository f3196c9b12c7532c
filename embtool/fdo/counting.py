"""One pass over batches, counting every stack on every slice."""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from embtool.core.errors import BadInput
from embtool.core.layout import Layout, Stack
from embtool.core.stacking import pad_stack
from embtool.core.tables import Table
from embtool.engine.group import ALONE, Group
from embtool.fdo.batches import Samples
from embtool.fdo.hot import sample_weight
from embtool.fdo.partitions import Lookup, Router
from embtool.fdo.scans import Scan, Setup, Trial
from embtool.fdo.splits import FLAVORS, Flavor
from embtool.fdo.tally import Tally
from embtool.fdo.trials import Outcome, try_limits

_PIECE_IDS = 1 << 17  # Sorted at once: few enough for the cache, enough to hide Python's share.
_MOST_THREADS = 8


class Subject:
    """A stack on a slice. `features` names the table of each feature of the batches."""

    def __init__(
        self, layout: Layout, stack: Stack, tables: Mapping[str, Table], features: Sequence[str]
    ) -> None:
        assert layout.batch_size
        self.stack, self.setup = stack, Setup.of(layout, stack)
        self.padded = pad_stack(stack, tables, layout.shards)
        rotations = dict(zip(stack.tables, self.setup.rotations, strict=True))
        lookups = [
            Lookup(feature, self.padded.row_offsets[table], rotations[table])
            for feature, table in enumerate(features)
            if table in rotations
        ]
        self.router = Router(
            layout.shards,
            self.setup.sparsecores_per_device,
            layout.batch_size // layout.shards,
            self.padded.rows,
            lookups,
        )

    def ids_in(self, batch: Samples) -> int:
        return sum(len(batch[lookup.feature].ids) for lookup in self.router.lookups)

    def pieces(self, batch: Samples, whole_devices: bool) -> list[range]:
        """The senders, in groups that are sorted together."""
        router, unit = self.router, self.router.per_device if whole_devices else 1
        fitting = _PIECE_IDS * router.shards // max(1, self.ids_in(batch))
        step = max(1, min(fitting, router.most_senders) // unit) * unit
        starts = range(0, router.shards, step)
        return [range(start, min(start + step, router.shards)) for start in starts]


@dataclass(frozen=True)
class _Piece:
    partitions: np.ndarray
    outcome: Outcome
    hot: np.ndarray | None


def _count_piece(
    router: Router, batch: Samples, senders: range, trial: Trial, flavor: Flavor, weight: int
) -> _Piece:
    ids = router.sort(batch, senders) if trial else router.count(batch, senders)
    return _Piece(
        np.array([ids.senders, ids.shards, ids.ids, ids.uniques]),
        try_limits(ids, trial, flavor) if trial else Outcome(),
        np.array([ids.columns(ids.column_starts), ids.column_ids * weight]) if weight else None,
    )


def count(
    batches: Iterable[tuple[int, Samples]],
    subjects: Sequence[Subject],
    trials: Sequence[Trial],
    *,
    flavor: str = "jax",
    program_key: str = "scan",
    group: Group = ALONE,
) -> list[Scan]:
    """A scan for each subject, under its trial. Every process must be given all the batches."""
    rule = FLAVORS[flavor]()
    tallies = [Tally(subject.setup.shards) for subject in subjects]
    samples = ids = 0
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        for number, (real, batch) in enumerate(batches):
            weight = sample_weight(number, ids)
            size = sum(len(bags.ids) for bags in batch)
            samples, ids = samples + real, ids + size
            if number % group.size != group.rank:
                continue
            work = [
                [
                    (subject.router, batch, senders, trial, rule, weight)
                    for senders in subject.pieces(batch, bool(trial))
                ]
                for subject, trial in zip(subjects, trials, strict=True)
            ]
            mapping = pool.map if size > _PIECE_IDS else map
            done = mapping(lambda job: _count_piece(*job), [job for jobs in work for job in jobs])
            for subject, tally, jobs in zip(subjects, tallies, work, strict=True):
                _add(tally, number, subject.ids_in(batch), (next(done) for _ in jobs))
                tally.hot.exact &= weight == 1
    if len({tuple(seen) for seen in group.collect((samples, ids))}) > 1:
        raise BadInput("the processes read different logs. Give each the same files, in one order.")
    scans = [
        _scan_of(subject, _gathered(tally, subject, group), trial, flavor, program_key, samples)
        for subject, tally, trial in zip(subjects, tallies, trials, strict=True)
    ]
    return _with_minibatches(scans)


def _add(tally: Tally, number: int, total: int, pieces: Iterable[_Piece]) -> None:
    partitions, outcome = [], Outcome()
    for piece in pieces:
        partitions.append(piece.partitions)
        outcome += piece.outcome
        if piece.hot is not None:
            tally.hot.add(piece.hot)
    tally.add(number, total, np.concatenate(partitions, axis=1), outcome)


def _gathered(tally: Tally, subject: Subject, group: Group) -> Tally:
    if group.size == 1:
        return tally
    return Tally.merged(subject.setup.shards, group.collect(tally.to_json()))


def _scan_of(
    subject: Subject, tally: Tally, trial: Trial, flavor: str, program_key: str, samples: int
) -> Scan:
    hottest = tally.hot.rows(subject.stack, subject.padded)
    return Scan(
        setup=subject.setup,
        program_key=program_key,
        flavor=flavor,
        trial=trial,
        samples=samples,
        hottest=hottest,
        hottest_is_exact=tally.hot.exact,
        **tally.arrays(),
    )


def _with_minibatches(scans: Sequence[Scan]) -> list[Scan]:
    """A trainer cuts all of its stacks alike, wherever any of them asks for it."""
    masks: dict[str, np.ndarray] = {}
    for scan in scans:
        masks[scan.setup.slice_name] = masks.get(scan.setup.slice_name, 0) | scan.splits
    counts = {name: np.bitwise_count(mask).astype(np.int64) + 1 for name, mask in masks.items()}
    return [replace(scan, minibatches=counts[scan.setup.slice_name]) for scan in scans]
