"""Adding up one stack's batches. Only a few numbers a batch grow with the log."""

import array
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from embtool.engine.group import Group
from embtool.fdo.counting.hot import HotColumns
from embtool.fdo.counting.splits import BUCKETS
from embtool.fdo.counting.trials import Outcome, aligned
from embtool.fdo.statistics.scans import grid_step
from embtool.layout.stacking import ALIGNMENT
from embtool.tables.bounds import MAX_SHARDS
from embtool.units import ceil_div

T = TypeVar("T")


class BatchCounts(NamedTuple, Generic[T]):
    """The figures of one batch, or as arrays those of all. `Scan` describes them."""

    number: T
    ids: T
    max_ids: T
    max_uniques: T
    buffer_size: T
    split_buffer_size: T
    dropped: T
    dropped_with_minibatching: T
    splits: T


def most_places(ids: np.ndarray, uniques: np.ndarray) -> np.ndarray:
    """Return the most buffer that each partition can fill, since each minibatch is aligned."""
    return (ids + (ALIGNMENT - 1) * np.minimum(uniques, BUCKETS)) & -ALIGNMENT


class Tally:
    """The running totals and peaks of one stack. Its arrays are those that `Scan` describes."""

    def __init__(self, shards: int) -> None:
        self._shards, self._step = shards, grid_step(shards)
        self._batches = array.array("q")  # One `BatchCounts` after another.
        # Each is `ids * MAX_SHARDS - sender`: the largest names its sender, the lowest on a tie.
        self._ids_and_senders = np.zeros(shards, np.int64)
        self.shard_totals, self.shard_uniques, self.sender_buffers = np.zeros((3, shards), np.int64)
        side = ceil_div(shards, self._step)
        self.loads, self.peak_ids, self.peak_uniques = np.zeros((3, side, side), np.int64)
        self.partitions_by_ids, self.partitions_by_uniques = np.zeros((2, 0), np.int64)
        self.hot = HotColumns(shards)

    def add(self, number: int, total: int, partitions: np.ndarray, outcome: Outcome) -> None:
        """Batch `number` has `total` ids, and these rows of senders, shards, ids and uniques."""
        senders, shards, ids, uniques = partitions
        buffers, split_buffers = (
            np.bincount(senders, places, self._shards).astype(np.int64)
            for places in (aligned(ids), most_places(ids, uniques))
        )
        counts = BatchCounts(
            number=number,
            ids=total,
            max_ids=ids.max(initial=0),
            max_uniques=uniques.max(initial=0),
            buffer_size=buffers.max(),
            split_buffer_size=split_buffers.max(),
            dropped=outcome.dropped,
            dropped_with_minibatching=outcome.dropped_with_minibatching,
            splits=outcome.splits,
        )
        self._batches.extend(counts)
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
            *((np.add, sums) for sums in (self.shard_totals, self.loads)),
            *((np.maximum, each) for each in (*peaks, self.peak_ids, self.peak_uniques)),
        ]

    def of_group(self, group: Group) -> "Tally":
        """Join the tallies of all processes. Each process gets the same result."""
        if group.size == 1:
            return self
        arrays = [self.partitions_by_ids, self.partitions_by_uniques, self.hot.summed()]
        arrays += [values for _, values in self._combined_by()]
        lists = [self._batches.tolist(), *(values.tolist() for values in arrays)]
        whole = Tally(self._shards)
        for exact, theirs in group.collect((self.hot.exact, lists)):
            batches, by_ids, by_uniques, hot, *rest = (np.array(each, np.int64) for each in theirs)
            whole._batches.extend(batches)
            whole._add_histograms(by_ids, by_uniques)
            whole.hot.add(hot)
            whole.hot.exact &= exact
            for (combine, ours), values in zip(whole._combined_by(), rest, strict=True):
                combine(ours, values, out=ours)
        return whole

    def by_batch(self) -> BatchCounts[np.ndarray]:
        """Return the figures of all batches, in the log's order."""
        rows = np.array(self._batches, np.int64).reshape(-1, len(BatchCounts._fields))
        order = np.argsort(BatchCounts(*rows.T).number)
        return BatchCounts(*np.ascontiguousarray(rows[order].T))

    def largest_partitions(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids in each shard's largest partition, and its sender."""
        negated_ids, senders = np.divmod(-self._ids_and_senders, MAX_SHARDS)
        return -negated_ids, senders


def _added(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Add two histograms, in the memory of the longer one."""
    longer, shorter = sorted((one, other), key=len, reverse=True)
    longer[: len(shorter)] += shorter
    return longer
