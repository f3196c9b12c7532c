"""Adding up one stack's batches. Only a few numbers a batch grow with the log."""

import array
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from embtool.engine.group import Group
from embtool.fdo.counting.hot import HotColumns, Summary
from embtool.fdo.counting.splits import BUCKETS
from embtool.fdo.counting.trials import Outcome, aligned
from embtool.fdo.statistics.scans import Scan, Setup, Trial, grid_step
from embtool.layout.stacking import ALIGNMENT, PaddedStack
from embtool.tables.bounds import MAX_SHARDS
from embtool.units import ceil_div

_BATCH_FIGURES = 10


class Part(NamedTuple):
    """What one group of senders adds to a batch's counts.

    partitions: rows of their senders, shards, ids and uniques.
    by_table: for a stack of several tables, rows of shards, table numbers and their ids.
    """

    partitions: np.ndarray
    outcome: Outcome
    dropped_by_recorded: int
    hot: Summary
    by_table: np.ndarray | None


def most_places(ids: np.ndarray, uniques: np.ndarray) -> np.ndarray:
    """Return the most buffer that each partition can fill, since each minibatch is aligned."""
    return (ids + (ALIGNMENT - 1) * np.minimum(uniques, BUCKETS)) & -ALIGNMENT


class Tally:
    """The running totals and peaks of one stack. Its arrays are those that `Scan` describes."""

    def __init__(self, setup: Setup, padded: PaddedStack) -> None:
        self._setup, self._padded, shards = setup, padded, setup.shards
        self._step = grid_step(shards)
        self._batches = array.array("q")  # The figures of one batch after another.
        # Each is `ids * MAX_SHARDS - sender`: the largest names its sender, the lowest on a tie.
        self._ids_and_senders = np.zeros(shards, np.int64)
        self.shard_totals, self.shard_uniques, self.sender_buffers = np.zeros((3, shards), np.int64)
        side = ceil_div(shards, self._step)
        self.loads, self.peak_ids, self.peak_uniques = np.zeros((3, side, side), np.int64)
        self.partitions_by_ids, self.partitions_by_uniques = np.zeros((2, 0), np.int64)
        self.by_table = np.zeros((shards, len(setup.tables)), np.int64)
        self.hot = HotColumns(shards)

    def add(self, number: int, total: int, parts: Sequence[Part]) -> None:
        """Add batch `number`, which has `total` ids."""
        self.hot.add(number, 1, [part.hot for part in parts])
        for part in parts:
            if part.by_table is not None:
                np.add.at(self.by_table, (part.by_table[0], part.by_table[1]), part.by_table[2])
        senders, shards, ids, uniques = np.concatenate([part.partitions for part in parts], axis=1)
        buffers, split_buffers = (
            np.bincount(senders, places, self._setup.shards).astype(np.int64)
            for places in (aligned(ids), most_places(ids, uniques))
        )
        peaks = (values.max(initial=0) for values in (ids, uniques, buffers, split_buffers))
        outcome = functools.reduce(Outcome.joined, (part.outcome for part in parts))
        by_recorded = sum(part.dropped_by_recorded for part in parts)
        self._batches.extend((number, total, *peaks, *outcome, by_recorded))
        self._add_histograms(np.bincount(ids), np.bincount(uniques))
        cells = senders // self._step * len(self.loads) + shards // self._step
        np.add.at(self.shard_totals, shards, ids)
        np.add.at(self.loads.reshape(-1), cells, ids)
        np.maximum.at(self._ids_and_senders, shards, ids * MAX_SHARDS - senders)
        np.maximum.at(self.shard_uniques, shards, uniques)
        np.maximum.at(self.peak_ids.reshape(-1), cells, ids)
        np.maximum.at(self.peak_uniques.reshape(-1), cells, uniques)
        np.maximum(self.sender_buffers, buffers, out=self.sender_buffers)

    def _add_histograms(self, by_ids: np.ndarray, by_uniques: np.ndarray) -> None:
        self.partitions_by_ids = _added(self.partitions_by_ids, by_ids)
        self.partitions_by_uniques = _added(self.partitions_by_uniques, by_uniques)

    def _combined_by(self) -> list[tuple[np.ufunc, np.ndarray]]:
        """List the arrays of fixed size, each with the function that joins two tallies' values."""
        peaks = self._ids_and_senders, self.shard_uniques, self.sender_buffers
        return [
            *((np.add, sums) for sums in (self.shard_totals, self.loads, self.by_table)),
            *((np.maximum, each) for each in (*peaks, self.peak_ids, self.peak_uniques)),
        ]

    def of_group(self, group: Group) -> "Tally":
        """Join the tallies of all processes. Each process gets the same result."""
        if group.size == 1:
            return self
        nodes = self.hot.nodes
        arrays: list[ArrayLike] = [
            self._batches,
            self.partitions_by_ids,
            self.partitions_by_uniques,
        ]
        arrays += [values for _, values in self._combined_by()]
        arrays += [list(nodes), *(values for node in nodes.values() for values in node)]
        whole = Tally(self._setup, self._padded)
        for theirs in _collected(group, arrays):
            whole._batches.extend(next(theirs).tolist())
            whole._add_histograms(next(theirs).copy(), next(theirs).copy())
            for combine, ours in whole._combined_by():
                combine(ours, next(theirs).reshape(ours.shape), out=ours)
            for first, batches in next(theirs).reshape(-1, 2).tolist():
                whole.hot.add(first, batches, [Summary(next(theirs).reshape(3, -1), next(theirs))])
        return whole

    def scan(self, trial: Trial, flavor: str, program_key: str, samples: int) -> Scan:
        """The totals as they are stored, with the batches in the log's order."""
        batches = np.array(self._batches, np.int64).reshape(-1, _BATCH_FIGURES)
        figures = np.ascontiguousarray(batches[np.argsort(batches[:, 0])].T)
        ids, max_ids, max_uniques, buffers, split_buffers = figures[1:6]
        dropped, still_dropped, splits, dropped_by_recorded = figures[6:]
        negated_ids, senders = np.divmod(-self._ids_and_senders, MAX_SHARDS)
        hottest, errors, largest_error = self.hot.hottest(self._setup, self._padded)
        by_table = self.by_table if len(self._setup.tables) > 1 else self.shard_totals[:, None]
        return Scan(
            setup=self._setup,
            program_key=program_key,
            flavor=flavor,
            trial=trial,
            samples=samples,
            hottest=hottest,
            hottest_is_exact=not largest_error,
            hottest_errors=errors,
            largest_hot_error=largest_error,
            hottest_shard_by_table=by_table[self.shard_totals.argmax()].copy(),
            dropped_by_recorded=dropped_by_recorded,
            ids=ids,
            max_ids=max_ids,
            max_uniques=max_uniques,
            buffer_size=buffers,
            split_buffer_size=split_buffers,
            dropped=dropped,
            dropped_with_minibatching=still_dropped,
            splits=splits,
            shard_ids=-negated_ids,
            shard_senders=senders,
            shard_uniques=self.shard_uniques,
            shard_totals=self.shard_totals,
            sender_buffers=self.sender_buffers,
            loads=self.loads,
            peak_ids=self.peak_ids,
            peak_uniques=self.peak_uniques,
            partitions_by_ids=self.partitions_by_ids,
            partitions_by_uniques=self.partitions_by_uniques,
        )


def _collected(group: Group, arrays: Sequence[ArrayLike]) -> Iterator[Iterator[np.ndarray]]:
    """Every process's arrays of integers, flattened. They are too large to travel as JSON."""
    flat = [np.asarray(values, np.int64).reshape(-1) for values in arrays]
    ends = group.collect(np.cumsum([len(values) for values in flat]).tolist())
    parcels = group.exchange([np.concatenate(flat).view(np.uint8)] * group.size)
    for parcel, theirs in zip(parcels, ends, strict=True):
        yield iter(np.split(parcel.view(np.int64), theirs[:-1]))


def _added(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Add two histograms, in the memory of the longer one."""
    longer, shorter = sorted((one, other), key=len, reverse=True)
    longer[: len(shorter)] += shorter
    return longer
