"""From scans to the limits to train with."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from embtool.errors import BadInput
from embtool.fdo.statistics.scans import Scan, Setup
from embtool.layout.layout import Layout, Limits
from embtool.layout.memory import largest_buffer
from embtool.layout.slices import Slice, estimate
from embtool.layout.stacking import ALIGNMENT, rotated_stack
from embtool.units import round_up

MEASURED, ESTIMATED = "measured", "estimated"
_MOST_HEADROOM = 1000


@dataclass(frozen=True)
class Margin:
    """Limits cover the `quantile` of the batches, and are then multiplied by `headroom`."""

    quantile: float = 1.0
    headroom: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.quantile <= 1:
            raise BadInput(f"--quantile must be above 0 and at most 1, not {self.quantile}.")
        if not 0 < self.headroom <= _MOST_HEADROOM:
            raise BadInput(
                f"--headroom is a factor above 0, such as 1.2 to add 20%, not {self.headroom}."
            )

    @property
    def covers_all(self) -> bool:
        return self.quantile == 1 and self.headroom >= 1

    def limit(self, demands: np.ndarray) -> int:
        rank = math.ceil(_as_written(self.quantile) * len(demands))
        return max(1, math.ceil(int(np.sort(demands)[rank - 1]) * _as_written(self.headroom)))

    def buffer(self, demands: np.ndarray) -> int:
        """A buffer covers every batch, since what overflows it is lost even with minibatching."""
        places = math.ceil(int(demands.max()) * _as_written(max(1, self.headroom)))
        return round_up(max(1, places), ALIGNMENT)


def _as_written(value: float) -> Fraction:
    """Take the decimal that was typed. In floats, 1.1 times 100 would round up to 111."""
    return Fraction(str(value))


@dataclass(frozen=True, kw_only=True)
class FdoLimits:
    """A stack's limits on one slice, under the names that jax-tpu-embedding gives them.

    suggested_coo_buffer_size_per_device: holds however these limits split the batches.
    coo_buffer_size_without_minibatching: enough, and accepted, when minibatching is off.
    needs_minibatching: some batch exceeds the limits, in this stack or another.
    batches_over, drop_rate: what the limits would have cost without minibatching, if known.
    drop_rate_is_exact: otherwise the rate is a lower bound.
    drop_rate_with_minibatching: what no split could have saved, if known.
    samples: the batch size times the log's columns that look the stack up, if known.
    """

    topology: str | None
    batch_size: int | None
    stack: str
    max_ids_per_partition: int
    max_unique_ids_per_partition: int
    suggested_coo_buffer_size_per_device: int
    basis: str
    coo_buffer_size_without_minibatching: int
    needs_minibatching: bool
    batches: int
    batches_over: int | None
    drop_rate: float | None
    drop_rate_is_exact: bool
    drop_rate_with_minibatching: float | None
    shards: int
    sparsecores_per_device: int
    tables: tuple[str, ...]
    rotations: tuple[int, ...]
    samples: int | None = None

    @property
    def slice(self) -> Slice:
        return Slice(self.topology, self.shards, self.sparsecores_per_device, self.batch_size)

    @property
    def limits(self) -> Limits:
        return Limits(
            self.max_ids_per_partition,
            self.max_unique_ids_per_partition,
            self.shards,
            self.batch_size,
            estimated=self.basis == ESTIMATED,
        )


def recommend(scans: Iterable[Scan], margin: Margin) -> dict[Setup, FdoLimits]:
    """Work out the limits of each setup, from the batches of all of its scans."""
    groups: dict[Setup, list[Scan]] = {}
    for scan in scans:
        groups.setdefault(scan.setup, []).append(scan)
    limits = {setup: _measured(setup, some, margin, split=False) for setup, some in groups.items()}
    # One stack over its limits splits the batch for all the stacks of its slice.
    split = {setup.slice for setup, item in limits.items() if item.batches_over}
    for setup, some in groups.items():
        if setup.slice in split:
            limits[setup] = _measured(setup, some, margin, split=True)
    return limits


def _measured(setup: Setup, scans: Sequence[Scan], margin: Margin, *, split: bool) -> FdoLimits:
    ids = np.concatenate([scan.max_ids for scan in scans])
    uniques = np.concatenate([scan.max_uniques for scan in scans])
    plain_peaks = np.array([scan.buffer_size.max(initial=0) for scan in scans])
    split_peaks = np.array([scan.split_buffer_size.max(initial=0) for scan in scans])
    max_ids, max_uniques = margin.limit(ids), margin.limit(uniques)
    over = int(((ids > max_ids) | (uniques > max_uniques)).sum())

    def buffer(demands: np.ndarray, *, minibatching: bool) -> int:
        wanted = margin.buffer(demands) * setup.sparsecores_per_device
        return min(wanted, largest_buffer(max_ids, setup.slice, minibatching=minibatching))

    return FdoLimits(
        **setup.without_hosts(),
        max_ids_per_partition=max_ids,
        max_unique_ids_per_partition=max_uniques,
        suggested_coo_buffer_size_per_device=buffer(split_peaks, minibatching=split),
        basis=MEASURED,
        coo_buffer_size_without_minibatching=buffer(plain_peaks, minibatching=False),
        needs_minibatching=split,
        batches=len(ids),
        batches_over=over,
        drop_rate=_least_drop_rate(scans, max_ids, max_uniques) if over else 0.0,
        drop_rate_is_exact=not over,
        drop_rate_with_minibatching=None if over else 0.0,
        samples=max(scan.features or 0 for scan in scans) * (setup.batch_size or 0) or None,
    )


def _least_drop_rate(scans: Sequence[Scan], max_ids: int, max_uniques: int) -> float | None:
    """A partition loses at least its ids beyond the one limit, and its uniques beyond the other."""
    if not all(scan.ids.size for scan in scans):
        return None

    def excess(histogram: np.ndarray, limit: int) -> int:
        return int(histogram[limit:] @ np.arange(len(histogram[limit:])))

    lost = sum(
        max(
            excess(item.partitions_by_ids, max_ids), excess(item.partitions_by_uniques, max_uniques)
        )
        for item in scans
    )
    return lost / sum(int(scan.ids.sum()) for scan in scans)


def estimated_on(layout: Layout, limits: FdoLimits) -> FdoLimits:
    """Scale a stack's limits to another slice or batch size, with the library's default buffer."""
    layout = replace(layout, batch_size=layout.batch_size or limits.batch_size)
    stride = layout.sparsecores_per_device or 0
    setup = Setup.of(layout, rotated_stack(limits.stack, limits.tables, layout.shards, stride))
    new = estimate([limits.limits], layout)
    return replace(
        limits,
        **setup.without_hosts(),
        max_ids_per_partition=new.max_ids,
        max_unique_ids_per_partition=new.max_uniques,
        suggested_coo_buffer_size_per_device=largest_buffer(
            new.max_ids, setup.slice, minibatching=limits.needs_minibatching
        ),
        basis=ESTIMATED,
        coo_buffer_size_without_minibatching=largest_buffer(
            new.max_ids, setup.slice, minibatching=False
        ),
        batches_over=None,
        drop_rate=None,
        drop_rate_is_exact=False,
        drop_rate_with_minibatching=None,
        samples=None,
    )
