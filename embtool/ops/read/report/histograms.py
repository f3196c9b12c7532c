"""Histograms in one pass and fixed memory, without knowing the range beforehand."""

import math
import threading

import numpy as np

from embtool.tables.bounds import FLOAT32_MAX

_SHIFT = 16  # What is left of a float32 is its sign, exponent and 7 bits: bins under 1% wide.
_SIGN = 1 << (31 - _SHIFT)
_LOGARITHMIC_SPAN = 100
_OUTLYING = 8  # The whole range, against that of all but the lowest and highest 5%.


class Histogram:
    """Counts numbers by their leading bits. `low` and `high` leave out zeros, NaN and infinity."""

    def __init__(self) -> None:
        self.count = self.zeros = self.not_finite = 0
        self.low, self.high = math.inf, -math.inf
        self._bins = np.zeros(2 * _SIGN, np.int64)
        self._lock = threading.Lock()

    def add(self, values: np.ndarray) -> None:
        finite = np.isfinite(values)
        usable = finite & (values != 0)
        some = values if usable.all() else values[usable]
        if some.dtype != np.float32:
            some = np.clip(some.astype(np.float64), -FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)
        counts = np.bincount(some.view(np.uint32) >> _SHIFT)
        used, finite_count = np.flatnonzero(counts), int(np.count_nonzero(finite))
        low, high = float(some.min(initial=math.inf)), float(some.max(initial=-math.inf))
        with self._lock:
            self._bins[used] += counts[used]
            self.count += len(values)
            self.zeros += finite_count - len(some)
            self.not_finite += len(values) - finite_count
            self.low, self.high = min(self.low, low), max(self.high, high)

    @property
    def varies(self) -> bool:
        return self.low < self.high

    @property
    def is_logarithmic(self) -> bool:
        return 0 < self.low * _LOGARITHMIC_SPAN < self.high

    @property
    def has_outliers(self) -> bool:
        if not self.varies:
            return False
        return self.high - self.low > _OUTLYING * (self._quantile(0.95) - self._quantile(0.05))

    def bars(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the heights and the edges of `count` bars from `low` to `high`."""
        spaced = np.geomspace if self.is_logarithmic else np.linspace
        edges = spaced(self.low, self.high, count + 1)
        below = np.rint(np.interp(edges, *self._cumulative())).astype(np.int64)
        below[0], below[-1] = 0, self._bins.sum()
        return np.diff(below), edges

    @property
    def median(self) -> float:
        return self._quantile(0.5)

    def _quantile(self, share: float) -> float:
        values, below = self._cumulative()
        return float(np.interp(below[-1] * share, below, values))

    def _cumulative(self) -> tuple[np.ndarray, np.ndarray]:
        """List the used bins' ends in ascending order, and how many numbers lie below each."""
        keys = np.flatnonzero(self._bins).astype(np.uint32)
        ends = (np.stack([keys, keys + 1], axis=1) << _SHIFT).view(np.float32).astype(np.float64)
        ends = np.sort(ends, axis=1)
        order = np.argsort(ends[:, 0])
        counts = self._bins[keys[order]]
        below = np.stack([counts.cumsum() - counts, counts.cumsum()], axis=1)
        return ends[order].clip(self.low, self.high).reshape(-1), below.reshape(-1)
