"""One pass over batches, counting every stack on every slice."""

import copy
import functools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from embtool.engine.group import ALONE, Group
from embtool.engine.plan import worker_count
from embtool.fdo.counting.entries import Entries
from embtool.fdo.counting.hot import RARE, summary_of
from embtool.fdo.counting.partitions import Lookup, Router
from embtool.fdo.counting.splits import FLAVORS, Flavor
from embtool.fdo.counting.tally import Part, Tally
from embtool.fdo.counting.trials import Outcome, dropped_under, exceeding, try_limits
from embtool.fdo.logs.batches import Batch, Samples
from embtool.fdo.statistics.scans import Scan, Setup, Trial
from embtool.layout.layout import Layout, Limits, Stack
from embtool.layout.slices import Slice
from embtool.layout.stacking import pad_stack
from embtool.tables.table import Table

_PART_IDS = 1 << 18  # Sorted at once: few enough for the cache, enough to hide Python's share.
_MOST_PART_IDS = 1 << 20


class Subject:
    """A stack on a slice, to be counted under the limits of `trial` and its own.

    `features` names the table of each feature of the batches.
    """

    def __init__(
        self,
        layout: Layout,
        stack: Stack,
        tables: Mapping[str, Table],
        features: Sequence[str],
        trial: Trial | None = None,
    ) -> None:
        assert layout.batch_size
        self.setup, self.trial = Setup.of(layout, stack), trial or Trial()
        self.recorded: Limits | None = stack.limits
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

    def under(self, trial: Trial) -> "Subject":
        """Return the same stack and slice, with only these limits to try."""
        other = copy.copy(self)
        other.trial, other.recorded = trial, None
        return other

    def sender_groups(self, batch: Samples) -> list[range]:
        """Split the senders into groups that are sorted together. Trials need whole devices."""
        router = self.router
        unit = router.per_device if self.trial else 1
        # Rare columns can be told only where each shard has enough ids.
        ids = max(_PART_IDS, min(2 * RARE * router.shards, _MOST_PART_IDS))
        fitting = ids * router.shards // max(1, self.ids_in(batch))
        step = max(1, min(fitting, router.most_senders) // unit) * unit
        starts = range(0, router.shards, step)
        return [range(start, min(start + step, router.shards)) for start in starts]


def _count_part(
    subject: Subject, batch: Samples, flavor: Flavor, ids_before: int, senders: range
) -> Part:
    router, trial, recorded = subject.router, subject.trial, Trial.of(subject.recorded)
    entries = Entries(router, batch, senders)
    partitions = entries.partitions()
    is_over_trial = trial.buffer_size or exceeding(partitions[2], partitions[3], trial).any()
    is_over_recorded = exceeding(partitions[2], partitions[3], recorded).any()
    outcome, dropped = Outcome(), 0
    if is_over_trial or is_over_recorded:  # What is dropped depends on the order in a partition.
        ids = router.sort(batch, senders)
        outcome = try_limits(ids, trial, flavor) if is_over_trial else outcome
        dropped = dropped_under(ids, recorded) if is_over_recorded else dropped
    offsets = list(subject.padded.row_offsets.values())
    by_table = entries.by_table(offsets) if len(offsets) > 1 else None
    hot = summary_of(entries.columns, router.shards, ids_before)
    return Part(partitions, outcome, dropped, hot, by_table)


def count_batches(
    batches: Iterable[Batch],
    subjects: Iterable[Subject],
    *,
    flavor: str = "jax",
    program_key: str = "scan",
    group: Group = ALONE,
) -> dict[Subject, Scan]:
    """Count the batches for each subject. Each process of the group brings its own."""
    rule = FLAVORS[flavor]()
    tallies = {subject: Tally(subject.setup, subject.padded) for subject in subjects}
    samples = 0
    begun: deque[tuple[Tally, int, int, Iterator[Part]]] = deque()

    def add_up(left: int) -> None:
        while len(begun) > left:
            tally, number, total, parts = begun.popleft()
            tally.add(number, total, list(parts))

    with group.working() as check_others, ThreadPoolExecutor(worker_count()) as pool:
        for number, real, batch in batches:
            check_others()
            samples += real
            size = sum(len(bags.ids) for bags in batch)
            map_parts = pool.map if size > _PART_IDS else map
            for subject, tally in tallies.items():
                # Of the ids before, every process knows only this estimate.
                count = functools.partial(_count_part, subject, batch, rule, number * size)
                parts = map_parts(count, subject.sender_groups(batch))
                begun.append((tally, number, subject.ids_in(batch), parts))
            add_up(left=len(tallies))  # The pool counts this batch while the next is read.
        add_up(left=0)
    samples = sum(group.collect(samples))
    scans = {
        subject: replace(
            tally.of_group(group).scan(subject.trial, flavor, program_key, samples),
            recorded=subject.recorded,
            features=len(subject.router.lookups),
        )
        for subject, tally in tallies.items()
    }
    return _with_minibatches(scans)


def _with_minibatches(scans: Mapping[Subject, Scan]) -> dict[Subject, Scan]:
    """Count each batch's minibatches. A trainer cuts all its stacks wherever any asks for it."""
    masks: dict[Slice, np.ndarray] = {}
    for scan in scans.values():
        masks[scan.setup.slice] = masks.get(scan.setup.slice, 0) | scan.splits
    counts = {on: np.bitwise_count(mask).astype(np.int64) + 1 for on, mask in masks.items()}
    return {key: replace(scan, minibatches=counts[scan.setup.slice]) for key, scan in scans.items()}
