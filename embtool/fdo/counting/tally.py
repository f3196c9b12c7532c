"""Adding up one stack's batches. Only a few numbers a batch grow with the log."""

import array
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embtool.engine.group import Group
from embtool.fdo.counting.splits import BUCKETS
from embtool.fdo.counting.trials import Outcome, aligned
from embtool.fdo.statistics.scans import Scan, Setup, Trial, grid_step
from embtool.layout.stacking import ALIGNMENT, PaddedStack
from embtool.tables.bounds import MAX_SHARDS
from embtool.tables.ids import sorted_with_order, starts_of_runs
from embtool.units import ceil_div

SHOWN = 3  # For each shard.
_MOST_KEPT = 1 << 16
_MOST_WAITING = 1 << 18
_COUNTED_IN_FULL = 1 << 21  # Ids at the start of the log.
_STRIDE = 31  # A prime, so that the sampled batches fall to every process of a group.
_BATCH_FIGURES = 9


def sample_weight(batch: int, ids_before: int) -> int:
    """Return how many batches this one stands for among the hot ids, or 0 to skip it.

    Finding hot ids costs as much as all the other counting, so a long log is sampled.
    """
    if ids_before < _COUNTED_IN_FULL:
        return 1
    return 0 if batch % _STRIDE else _STRIDE


class HotColumns:
    """Counts by column. When there are too many, each shard's rarest are forgotten."""

    def __init__(self, shards: int) -> None:
        self.exact = True
        self._shards = shards
        self._parts = [np.zeros((2, 0), np.int64)]
        self._waiting = 0

    def add(self, counted: np.ndarray) -> None:
        """`counted` is a row of columns, which may repeat, and a row of counts."""
        self._parts.append(counted)
        self._waiting += counted.shape[1]
        if self._waiting > _MOST_WAITING:
            self.summed()

    def summed(self) -> np.ndarray:
        """Return a row of distinct columns and a row of their counts."""
        columns, counts = np.concatenate(self._parts, axis=1)
        columns, order = sorted_with_order(columns)
        firsts = np.flatnonzero(starts_of_runs(columns))
        summed = np.stack([columns[firsts], np.add.reduceat(counts[order], firsts)])
        if len(firsts) > _MOST_KEPT:
            self.exact = False
            # Most columns have the lowest count. Keeping one in 16 of those shortens the sort.
            kept = summed[1] > summed[1].min()
            kept[::16] = True
            summed = summed[:, kept]
            summed = self._hottest(summed, max(4 * SHOWN, _MOST_KEPT // 4 // self._shards))
        self._parts, self._waiting = [summed], 0
        return summed

    def _hottest(self, summed: np.ndarray, each: int) -> np.ndarray:
        """Keep the `each` hottest columns of every shard, by shard and then hottest first."""
        columns, counts = summed
        shards = columns % self._shards
        _, order = sorted_with_order((shards + 1) * (counts.max(initial=0) + 1) - counts)
        sizes = np.bincount(shards)
        ranks = np.arange(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes)
        return summed[:, order[ranks < each]]

    def rows(self, setup: Setup, padded: PaddedStack) -> np.ndarray:
        """Rows of shard, table number, id and count."""
        columns, counts = self._hottest(self.summed(), SHOWN)
        rows, shards = np.divmod(columns, self._shards)
        offsets = np.array([padded.row_offsets[name] for name in setup.tables])
        tables = np.searchsorted(offsets, rows, side="right") - 1
        unrotated = (shards - np.array(setup.rotations)[tables]) % self._shards
        return np.stack(
            [shards, tables, (rows - offsets[tables]) * self._shards + unrotated, counts], 1
        )


class Part(NamedTuple):
    """What one group of senders adds to a batch's counts.

    partitions: rows of their senders, shards, ids and uniques.
    hot: a row of columns and a row of their counts, if this batch is sampled for hot ids.
    """

    partitions: np.ndarray
    outcome: Outcome
    hot: np.ndarray | None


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
        self.hot = HotColumns(shards)

    def add(self, number: int, total: int, parts: Sequence[Part]) -> None:
        """Add batch `number`, which has `total` ids."""
        for part in parts:
            if part.hot is not None:
                self.hot.add(part.hot)
        senders, shards, ids, uniques = np.concatenate([part.partitions for part in parts], axis=1)
        buffers, split_buffers = (
            np.bincount(senders, places, self._setup.shards).astype(np.int64)
            for places in (aligned(ids), most_places(ids, uniques))
        )
        peaks = (values.max(initial=0) for values in (ids, uniques, buffers, split_buffers))
        outcome = functools.reduce(Outcome.joined, (part.outcome for part in parts))
        self._batches.extend((number, total, *peaks, *outcome))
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
        whole = Tally(self._setup, self._padded)
        for exact, theirs in group.collect((self.hot.exact, lists)):
            batches, by_ids, by_uniques, hot, *rest = (np.array(each, np.int64) for each in theirs)
            whole._batches.extend(batches)
            whole._add_histograms(by_ids, by_uniques)
            whole.hot.add(hot)
            whole.hot.exact &= exact
            for (combine, ours), values in zip(whole._combined_by(), rest, strict=True):
                combine(ours, values, out=ours)
        return whole

    def scan(self, trial: Trial, flavor: str, program_key: str, samples: int) -> Scan:
        """The totals as they are stored, with the batches in the log's order."""
        batches = np.array(self._batches, np.int64).reshape(-1, _BATCH_FIGURES)
        _, ids, max_ids, max_uniques, buffers, split_buffers, dropped, still_dropped, splits = (
            np.ascontiguousarray(batches[np.argsort(batches[:, 0])].T)
        )
        negated_ids, senders = np.divmod(-self._ids_and_senders, MAX_SHARDS)
        hottest = self.hot.rows(self._setup, self._padded)  # This settles `hot.exact`.
        return Scan(
            setup=self._setup,
            program_key=program_key,
            flavor=flavor,
            trial=trial,
            samples=samples,
            hottest=hottest,
            hottest_is_exact=self.hot.exact,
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


def _added(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Add two histograms, in the memory of the longer one."""
    longer, shorter = sorted((one, other), key=len, reverse=True)
    longer[: len(shorter)] += shorter
    return longer
