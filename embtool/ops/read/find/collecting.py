"""Gathering the rows that answer a question, as they come from any thread or process."""

import itertools
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from embtool.engine.group import Group
from embtool.rows.readers import MemoryRows, OffsetRows, RowReader
from embtool.rows.sorting.reorder import BUCKETS, Buckets, Spool
from embtool.tables.table import ID, RowType
from embtool.units import ceil_div

SCORE = RowType(np.dtype(np.float64), ())
_HIT = np.dtype([("id", ID.dtype), ("score", SCORE.dtype)])
_WAITING_HITS = 1 << 16


def _hits(ids: np.ndarray, scores: np.ndarray) -> np.ndarray:
    hits = np.empty(len(ids), _HIT)
    hits["id"], hits["score"] = ids, scores
    return hits


def _from_all(group: Group, hits: np.ndarray) -> np.ndarray:
    parcels = group.exchange([hits.view(np.uint8)] * group.size)
    return np.concatenate([parcel.view(_HIT) for parcel in parcels])


class AllHits:
    """Keeps every hit, in scratch. Tables are known by their place in `rows`."""

    def __init__(self, rows: Sequence[int]) -> None:
        # Ids are numbered on through the tables, so that all share the same few files.
        self._firsts = [0, *itertools.accumulate(rows)]
        self._span = ceil_div(self._firsts[-1], BUCKETS)
        self._buckets = Buckets(_HIT)
        self._waiting: list[np.ndarray] = []
        self._waiting_hits = 0
        self._lock = threading.Lock()

    def add(self, table: int, ids: np.ndarray, scores: np.ndarray) -> None:
        with self._lock:
            self._waiting.append(_hits(ids + self._firsts[table], scores))
            self._waiting_hits += len(ids)
            if self._waiting_hits >= _WAITING_HITS:
                self._flush()

    def _flush(self) -> None:
        if self._waiting:
            hits = np.concatenate(self._waiting)
            self._buckets.add(hits, hits["id"] // self._span)
            self._waiting, self._waiting_hits = [], 0

    def results(self, group: Group) -> Iterator[tuple[int, RowReader, RowReader]]:
        """Each table's count of hits from all processes, and their ids and scores in id order."""
        self._flush()
        ids, scores, firsts = Spool(ID), Spool(SCORE), np.array(self._firsts)
        edges = np.zeros(len(firsts), np.int64)
        for bucket in sorted(set().union(*group.collect(self._buckets.with_at_least(1)))):
            hits = _from_all(group, self._buckets.read(bucket))
            hits = hits[np.argsort(hits["id"], kind="stable")]
            counts = np.diff(below := np.searchsorted(hits["id"], firsts))
            ids.append(hits["id"] - np.repeat(firsts[:-1], counts))
            scores.append(hits["score"])
            edges += below
        for start, stop in itertools.pairwise(edges.tolist()):
            count = stop - start
            yield (
                count,
                OffsetRows(ids.reader(), start, count),
                OffsetRows(scores.reader(), start, count),
            )


class TopHits:
    """Keeps each table's `top` highest scores, in memory. Of equal ones, the lower id wins."""

    def __init__(self, top: int, nan_ranks: Sequence[float]) -> None:
        self._top = top
        self._nan_ranks = nan_ranks
        self._counts = [0] * len(nan_ranks)
        self._kept = [[np.empty(0, _HIT)] for _ in nan_ranks]
        self._sizes = [0] * len(nan_ranks)
        self._floors = [-np.inf] * len(nan_ranks)  # No lower score can be among the highest.
        self._lock = threading.Lock()

    def _ranks(self, table: int, scores: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(scores), self._nan_ranks[table], scores)

    def _highest(self, table: int, hits: np.ndarray) -> np.ndarray:
        return hits[np.lexsort((hits["id"], -self._ranks(table, hits["score"])))[: self._top]]

    def add(self, table: int, ids: np.ndarray, scores: np.ndarray) -> None:
        high = self._ranks(table, scores) >= self._floors[table]
        with self._lock:
            self._counts[table] += len(ids)
            if high.any():
                self._kept[table].append(hits := _hits(ids[high], scores[high]))
                self._sizes[table] += len(hits)
            if self._sizes[table] >= 2 * self._top:
                best = self._highest(table, np.concatenate(self._kept[table]))
                self._kept[table], self._sizes[table] = [best], len(best)
                self._floors[table] = self._ranks(table, best["score"])[-1]

    def results(self, group: Group) -> Iterator[tuple[int, RowReader, RowReader]]:
        """Each table's count of hits from all processes, and the highest ones' ids and scores."""
        for table, counts in enumerate(zip(*group.collect(self._counts), strict=True)):
            best = self._highest(table, _from_all(group, np.concatenate(self._kept[table])))
            yield sum(counts), MemoryRows(best["id"]), MemoryRows(best["score"])
