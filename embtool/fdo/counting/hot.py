"""Each shard's hottest ids, counted in fixed memory with a known error.

This is the Space-Saving summary, whose counts are never too high. Each shard has a floor: the most
entries of any one column that were passed over or forgotten. Each column has a credit: the part of
that floor which it is known not to have lost. So its count is short by `floor - credit` at most.

What is forgotten depends on the order in which summaries are joined. So they are joined along one
binary tree over the batches' numbers, whichever process counted which batches.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embtool.fdo.statistics.scans import Setup
from embtool.layout.stacking import PaddedStack
from embtool.tables.ids import sorted_with_order, starts_of_runs

SHOWN = 3  # For each shard.
RARE = 512  # A column is passed over where it has one in this many of its shard's entries.
_COUNTED_IN_FULL = 1 << 21  # But not in about this many ids at the start of the log.
_MOST_EXACT = 1 << 16  # Columns that are held before any is forgotten.
_KEPT = 1 << 13  # Columns that remain when the others are forgotten, on a small slice.


class Summary(NamedTuple):
    """Rows of columns, which may repeat, of counts and of credits; and each shard's floor."""

    counted: np.ndarray
    floors: np.ndarray


def summary_of(columns: np.ndarray, shards: int, ids_before: int) -> Summary:
    """Summarise sorted columns. Passing over the rare ones of a long log saves most of the work."""
    rare = 0 if ids_before < _COUNTED_IN_FULL else len(columns) // (RARE * shards)
    is_long = columns[rare:] == columns[: len(columns) - rare]  # The run goes on for `rare` more.
    is_edge = np.append(starts_of_runs(columns), True)
    starts = np.flatnonzero(is_long & is_edge[: len(is_long)])
    counts = np.flatnonzero(is_long & is_edge[rare + 1 :]) + (rare + 1) - starts
    counted = [columns[starts].astype(np.int64), counts, np.full(len(starts), rare)]
    return Summary(np.array(counted), np.full(shards, rare))


class HotColumns:
    """Counts by column. When there are too many, each shard's rarest are forgotten.

    nodes: the summary of each whole subtree, by its first batch and its number of batches.
    """

    def __init__(self, shards: int) -> None:
        self._shards = shards
        self._each = max(16 * SHOWN, _KEPT // shards)
        self.nodes: dict[tuple[int, int], Summary] = {}

    def add(self, first: int, batches: int, parts: Sequence[Summary]) -> None:
        """Add a subtree, which is a single batch unless it comes from another process."""
        summary = self._joined(parts)
        while (sibling := self.nodes.pop((first ^ batches, batches), None)) is not None:
            summary = self._joined([sibling, summary])
            first, batches = first & ~batches, 2 * batches
        self.nodes[first, batches] = summary

    def _joined(self, parts: Sequence[Summary]) -> Summary:
        counted = np.concatenate([part.counted for part in parts], axis=1)
        floors = np.sum([part.floors for part in parts], axis=0)
        most = max(2 * self._each * self._shards, 0 if floors.any() else _MOST_EXACT)
        if counted.shape[1] > most:
            counted = _summed(counted)
        if counted.shape[1] > most:
            return self._without_rarest(counted, floors)
        return Summary(counted, floors)

    def _without_rarest(self, counted: np.ndarray, floors: np.ndarray) -> Summary:
        columns, counts, credits = counted
        above_floor = counts - credits  # The most that each column can have, less its floor.
        # Most columns are as rare as the rarest. Ranking one in 16 of those shortens the sort.
        is_ranked = above_floor > max(1, above_floor.min())
        is_ranked[::16] = True
        ranked = np.flatnonzero(is_ranked)
        kept = ranked[self._highest(columns[ranked], above_floor[ranked].clip(0), self._each)]
        above_floor[kept] = 0
        rises = np.zeros_like(floors)
        np.maximum.at(rises, columns % self._shards, above_floor)
        raised = credits[kept] + rises[columns[kept] % self._shards]
        return Summary(np.stack([columns[kept], counts[kept], raised]), floors + rises)

    def _highest(self, columns: np.ndarray, scores: np.ndarray, each: int) -> np.ndarray:
        """Index the `each` highest scores of every shard, by shard and then highest first."""
        shards = columns % self._shards
        _, order = sorted_with_order((shards + 1) * (scores.max(initial=0) + 1) - scores)
        sizes = np.bincount(shards)
        ranks = np.arange(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes)
        return order[ranks < each]

    def hottest(self, setup: Setup, padded: PaddedStack) -> tuple[np.ndarray, np.ndarray, int]:
        """Rows of shard, table number, id and count; each row's error; and that of any id."""
        nothing = Summary(np.zeros((3, 0), np.int64), np.zeros(self._shards, np.int64))
        counted, floors = self._joined([nothing, *self.nodes.values()])
        counted = _summed(counted)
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


def _summed(counted: np.ndarray) -> np.ndarray:
    """The same counts and credits, with each column once."""
    columns, order = sorted_with_order(counted[0])
    firsts = np.flatnonzero(starts_of_runs(columns))
    sums = (np.add.reduceat(values[order], firsts) for values in counted[1:])
    return np.stack([columns[firsts], *sums])
