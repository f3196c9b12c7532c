"""Trying limits that are known only once the log has been read, on a scratch copy of its ids."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from embtool.engine.group import Group
from embtool.fdo.counting.batches import Subject, count_batches
from embtool.fdo.limits.advice import FdoLimits
from embtool.fdo.logs.batches import Batch
from embtool.fdo.logs.held import HeldSamples
from embtool.fdo.statistics.scans import Scan, Trial


class Replay:
    """A copy in scratch of the run of batches that this process counts."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._held = HeldSamples()
        self._numbers = range(0)

    def keeping(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            self._held.append(batch.samples)
            self._numbers = range(batch.number - len(self._numbers), batch.number + 1)
            yield batch

    def with_exact_drops(self, limits: FdoLimits, subject: Subject, scan: Scan) -> FdoLimits:
        """Count again, under the limits, the batches that exceed them."""
        if not limits.batches_over:
            return limits
        trial = Trial.of(limits.limits)
        over = np.flatnonzero(scan.over(trial)[self._numbers.start : self._numbers.stop]).tolist()
        batches = (Batch(number, 0, self._held[index]) for number, index in enumerate(over))
        limited = subject.under(trial)
        with self._group.working():
            tried = count_batches(batches, [limited], flavor=scan.flavor)[limited]
        lost = [int(tried.dropped.sum()), int(tried.dropped_with_minibatching.sum())]
        plain, split = np.sum(self._group.collect(lost), axis=0) / scan.ids.sum()
        return replace(
            limits,
            drop_rate=float(plain),
            drop_rate_is_exact=True,
            drop_rate_with_minibatching=float(split),
        )
