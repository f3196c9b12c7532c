"""Trying limits that are known only once the log has been read, on a scratch copy of its ids."""

import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from embtool.engine.group import Group
from embtool.fdo.advice import FdoLimits
from embtool.fdo.batches import Bags, Samples
from embtool.fdo.counting import Subject, count
from embtool.fdo.scans import Scan, Trial
from embtool.storage.files import Scratch


class Replay:
    """Each process keeps the batches that it counts."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._scratch = Scratch()
        self._edges = array.array("q", [0])  # Of each batch's ids and offsets, feature by feature.
        self._arrays = 0  # In a batch.

    def keeping(self, batches: Iterable[tuple[int, Samples]]) -> Iterator[tuple[int, Samples]]:
        for number, (real, batch) in enumerate(batches):
            if number % self._group.size == self._group.rank:
                self._arrays = 2 * len(batch)
                for values in (values for bags in batch for values in (bags.ids, bags.offsets)):
                    data = values.tobytes()
                    self._edges.append(self._scratch.append(data) + len(data))
            yield real, batch

    def _batch(self, index: int) -> tuple[int, Samples]:
        edges = np.array(self._edges[index * self._arrays : (index + 1) * self._arrays + 1])
        data = self._scratch.read(int(edges[0]), int(edges[-1] - edges[0]))
        arrays = np.split(np.frombuffer(data, np.int64), (edges[1:-1] - edges[0]) // 8)
        batch = list(map(Bags, arrays[::2], arrays[1::2]))
        return len(batch[0]), batch

    def with_exact_drops(
        self, limits: Sequence[FdoLimits], subjects: Sequence[Subject], scans: Sequence[Scan]
    ) -> list[FdoLimits]:
        return [
            self._tried(item, subject, scan) if item.batches_over else item
            for item, subject, scan in zip(limits, subjects, scans, strict=True)
        ]

    def _tried(self, limits: FdoLimits, subject: Subject, scan: Scan) -> FdoLimits:
        most = limits.limits
        over = (scan.max_ids > most.max_ids) | (scan.max_uniques > most.max_uniques)
        own = np.flatnonzero(over[self._group.rank :: self._group.size]).tolist()
        trial = Trial(most.max_ids, most.max_uniques)
        (tried,) = count(map(self._batch, own), [subject], [trial], flavor=scan.flavor)
        lost = [int(tried.dropped.sum()), int(tried.dropped_with_minibatching.sum())]
        plain, split = np.sum(self._group.collect(lost), axis=0) / scan.ids.sum()
        return replace(
            limits,
            drop_rate=float(plain),
            drop_rate_is_exact=True,
            drop_rate_with_minibatching=float(split),
        )
