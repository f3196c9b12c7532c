"""Each shard's hottest ids, counted in fixed memory with a known error.

This is the Space-Saving summary, whose counts are never too high. Each shard has a floor: the most
entries of any one column that were passed over or forgotten. Each column has a credit: the part of
that floor which it is known not to have lost. So its count is short by `floor - credit` at most.
"""

from typing import NamedTuple

import numpy as np

from embtool.fdo.counting.partitions import Sorted
from embtool.fdo.statistics.scans import Setup
from embtool.layout.stacking import PaddedStack
from embtool.tables.ids import sorted_with_order, starts_of_runs

SHOWN = 3  # For each shard.
_MOST_KEPT = 1 << 16
_MOST_WAITING = 1 << 18
_COUNTED_IN_FULL = 1 << 21  # Ids at the start of the log.
_RARE = 512  # After those, a column is passed over where it has one in this many of a partition.


class Summary(NamedTuple):
    """Rows of columns, which may repeat, of counts and of credits; and each shard's floor."""

    counted: np.ndarray
    floors: np.ndarray


def summary_of(ids: Sorted, ids_before: int) -> Summary:
    """Summarise sorted ids. Passing over the rare columns of a long log saves most of the work."""
    is_early = ids_before < _COUNTED_IN_FULL
    rare = 0 if is_early else int(ids.ids.sum()) // (_RARE * max(1, len(ids.ids)))
    kept = np.flatnonzero(ids.column_ids > rare)
    counted = [ids.columns(ids.column_starts[kept]), ids.column_ids[kept], np.full(len(kept), rare)]
    return Summary(np.array(counted), rare * np.bincount(ids.shards, minlength=ids.router.shards))


class HotColumns:
    """Counts by column. When there are too many, each shard's rarest are forgotten."""

    def __init__(self, shards: int) -> None:
        self._shards = shards
        self._parts = [np.zeros((3, 0), np.int64)]
        self._floors = np.zeros(shards, np.int64)
        self._waiting = 0

    def add(self, summary: Summary) -> None:
        self._parts.append(summary.counted)
        self._floors += summary.floors
        self._waiting += summary.counted.shape[1]
        if self._waiting > _MOST_WAITING:
            self.summed()

    def summed(self) -> Summary:
        """Return the summary of all that was added, with each column once."""
        columns, *figures = np.concatenate(self._parts, axis=1)
        columns, order = sorted_with_order(columns)
        firsts = np.flatnonzero(starts_of_runs(columns))
        sums = (np.add.reduceat(values[order], firsts) for values in figures)
        counted = np.stack([columns[firsts], *sums])
        if len(firsts) > _MOST_KEPT:
            counted = self._without_rarest(counted)
        self._parts, self._waiting = [counted], 0
        return Summary(counted, self._floors)

    def _without_rarest(self, counted: np.ndarray) -> np.ndarray:
        columns, counts, credits = counted
        above_floor = counts - credits  # The most that each column can have, less its floor.
        # Most columns are as rare as the rarest. Ranking one in 16 of those shortens the sort.
        is_ranked = above_floor > max(1, above_floor.min())
        is_ranked[::16] = True
        ranked = np.flatnonzero(is_ranked)
        each = max(16 * SHOWN, _MOST_KEPT // 4 // self._shards)
        kept = ranked[self._highest(columns[ranked], above_floor[ranked].clip(0), each)]
        above_floor[kept] = 0
        rises = np.zeros_like(self._floors)
        np.maximum.at(rises, columns % self._shards, above_floor)
        self._floors += rises
        return np.stack(
            [columns[kept], counts[kept], credits[kept] + rises[columns[kept] % self._shards]]
        )

    def _highest(self, columns: np.ndarray, scores: np.ndarray, each: int) -> np.ndarray:
        """Index the `each` highest scores of every shard, by shard and then highest first."""
        shards = columns % self._shards
        _, order = sorted_with_order((shards + 1) * (scores.max(initial=0) + 1) - scores)
        sizes = np.bincount(shards)
        ranks = np.arange(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes)
        return order[ranks < each]

    def hottest(self, setup: Setup, padded: PaddedStack) -> tuple[np.ndarray, np.ndarray, int]:
        """Rows of shard, table number, id and count; each row's error; and that of any id."""
        counted, floors = self.summed()
        columns, counts, credits = counted[:, self._highest(counted[0], counted[1], SHOWN)]
        rows, shards = np.divmod(columns, self._shards)
        offsets = np.array([padded.row_offsets[name] for name in setup.tables])
        tables = np.searchsorted(offsets, rows, side="right") - 1
        unrotated = (shards - np.array(setup.rotations)[tables]) % self._shards
        ids = (rows - offsets[tables]) * self._shards + unrotated
        return (
            np.stack([shards, tables, ids, counts], 1),
            floors[shards] - credits,
            int(floors.max()),
        )
