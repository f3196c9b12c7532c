"""Each shard's most used ids, in bounded memory."""

import numpy as np

from embtool.fdo.statistics.scans import Setup
from embtool.layout.stacking import PaddedStack
from embtool.tables.ids import sorted_with_order, starts_of_runs

SHOWN = 3  # For each shard.
_MOST_KEPT = 1 << 16
_MOST_WAITING = 1 << 18
_COUNTED_IN_FULL = 1 << 21  # Ids at the start of the log.
_STRIDE = 31  # A prime, so that the sampled batches fall to every process of a group.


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
