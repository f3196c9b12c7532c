"""Adding up one stack's batches. Only a few numbers a batch grow with the log."""

import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from embtool.core.limits import MAX_SHARDS
from embtool.core.sizes import ceil_div
from embtool.core.stacking import ALIGNMENT
from embtool.fdo.hot import HotColumns
from embtool.fdo.scans import grid_step
from embtool.fdo.splits import BUCKETS
from embtool.fdo.trials import Outcome, aligned

_BY_BATCH = (
    *("ids", "max_ids", "max_uniques", "buffer_size", "split_buffer_size"),
    *("dropped", "dropped_with_minibatching", "splits"),
)


def most_places(ids: np.ndarray, uniques: np.ndarray) -> np.ndarray:
    """The buffer that partitions can take under minibatching, where each piece is aligned."""
    return (ids + (ALIGNMENT - 1) * np.minimum(uniques, BUCKETS)) & -ALIGNMENT


class Tally:
    def __init__(self, shards: int) -> None:
        self.hot = HotColumns(shards)
        self._shards, self._step = shards, grid_step(shards)
        self._side = ceil_div(shards, self._step)
        self._batches = array.array("q")  # Rows of a batch's number and then `_BY_BATCH`.
        cells = self._side**2
        self._sums = _zeros(
            shard_totals=shards, loads=cells, partitions_by_ids=0, partitions_by_uniques=0
        )
        self._peaks = _zeros(
            shard_ids=shards,
            shard_uniques=shards,
            sender_buffers=shards,
            peak_ids=cells,
            peak_uniques=cells,
        )

    def add(self, number: int, total: int, partitions: np.ndarray, outcome: Outcome) -> None:
        """Batch `number` has `total` ids, and these rows of senders, shards, ids and uniques."""
        senders, shards, ids, uniques = partitions
        buffers, split_buffers = (
            np.bincount(senders, places, self._shards).astype(np.int64)
            for places in (aligned(ids), most_places(ids, uniques))
        )
        demand = [int(each.max(initial=0)) for each in (ids, uniques, buffers, split_buffers)]
        self._batches.extend((number, total, *demand, *vars(outcome).values()))
        cells = senders // self._step * self._side + shards // self._step
        sums, peaks = self._sums, self._peaks
        np.add.at(sums["shard_totals"], shards, ids)
        np.add.at(sums["loads"], cells, ids)
        self._add_to("partitions_by_ids", np.bincount(ids))
        self._add_to("partitions_by_uniques", np.bincount(uniques))
        # The low bits carry the sender along, the lowest one winning a tie.
        np.maximum.at(peaks["shard_ids"], shards, ids * MAX_SHARDS - senders)
        np.maximum.at(peaks["shard_uniques"], shards, uniques)
        np.maximum.at(peaks["peak_ids"], cells, ids)
        np.maximum.at(peaks["peak_uniques"], cells, uniques)
        np.maximum(peaks["sender_buffers"], buffers, out=peaks["sender_buffers"])

    def _add_to(self, name: str, values: np.ndarray) -> None:
        longer, shorter = sorted((self._sums[name], values), key=len, reverse=True)
        longer[: len(shorter)] += shorter
        self._sums[name] = longer

    def to_json(self) -> dict[str, Any]:
        arrays = {**self._sums, **self._peaks, "hot": self.hot.summed()}
        lists = {name: values.tolist() for name, values in arrays.items()}
        return {**lists, "batches": self._batches.tolist(), "exact": self.hot.exact}

    @classmethod
    def merged(cls, shards: int, parts: Sequence[Mapping[str, Any]]) -> "Tally":
        """One tally from those of several processes."""
        whole = cls(shards)
        for part in parts:
            whole._batches.extend(part["batches"])
            for name in whole._sums:
                whole._add_to(name, np.array(part[name], np.int64))
            for name, peaks in whole._peaks.items():
                np.maximum(peaks, part[name], out=peaks)
            whole.hot.add(np.array(part["hot"], np.int64))
            whole.hot.exact &= part["exact"]
        return whole

    def arrays(self) -> dict[str, Any]:
        """The fields of a `Scan` that this tally knows."""
        rows = np.array(self._batches, np.int64).reshape(-1, 1 + len(_BY_BATCH))
        by_batch = np.ascontiguousarray(rows[np.argsort(rows[:, 0]), 1:].T)
        found = {**self._sums, **self._peaks, **dict(zip(_BY_BATCH, by_batch, strict=True))}
        for name in ("loads", "peak_ids", "peak_uniques"):
            found[name] = found[name].reshape(self._side, self._side)
        fewer, senders = np.divmod(-found["shard_ids"], MAX_SHARDS)
        return found | {"shard_ids": -fewer, "shard_senders": senders}


def _zeros(**sizes: int) -> dict[str, np.ndarray]:
    return {name: np.zeros(size, np.int64) for name, size in sizes.items()}
