"""Trying limits that are known only once the log has been read, on a scratch copy of its ids."""

import array
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from embtool.engine.group import Group
from embtool.fdo.counting.batches import Subject, count_batches
from embtool.fdo.limits.advice import FdoLimits
from embtool.fdo.logs.batches import Bags, Samples
from embtool.fdo.statistics.scans import Scan, Trial
from embtool.storage.scratch import Scratch


class Replay:
    """A copy in scratch of the batches that this process counts."""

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

    def with_exact_drops(self, limits: FdoLimits, subject: Subject, scan: Scan) -> FdoLimits:
        """Count again, under the limits, the batches that exceed them."""
        if not limits.batches_over:
            return limits
        trial = Trial.of(limits.limits)
        own = np.flatnonzero(scan.over(trial)[self._group.rank :: self._group.size]).tolist()
        limited = subject.under(trial)
        tried = count_batches(map(self._batch, own), [limited], flavor=scan.flavor)[limited]
        lost = [int(tried.dropped.sum()), int(tried.dropped_with_minibatching.sum())]
        plain, split = np.sum(self._group.collect(lost), axis=0) / scan.ids.sum()
        return replace(
            limits,
            drop_rate=float(plain),
            drop_rate_is_exact=True,
            drop_rate_with_minibatching=float(split),
        )
