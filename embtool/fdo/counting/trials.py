"""What given limits do to sorted ids: the drops, and the cuts that minibatching makes instead."""

from typing import NamedTuple

import numpy as np

from embtool.fdo.counting.partitions import Sorted
from embtool.fdo.counting.splits import BUCKETS, Flavor, to_mask
from embtool.fdo.statistics.scans import Trial
from embtool.layout.stacking import ALIGNMENT
from embtool.tables.ids import starts_of_runs
from embtool.units import ceil_div

_NO_LIMIT = 1 << 40


class Outcome(NamedTuple):
    """What limits do to a batch: the ids dropped without minibatching and with it, and its cuts.

    Minibatching still drops ids where one bucket alone exceeds a limit.
    """

    dropped: int = 0
    dropped_with_minibatching: int = 0
    splits: int = 0

    def joined(self, other: "Outcome") -> "Outcome":
        return Outcome(
            self.dropped + other.dropped,
            self.dropped_with_minibatching + other.dropped_with_minibatching,
            self.splits | other.splits,
        )


def aligned(counts: np.ndarray) -> np.ndarray:
    return (counts + (ALIGNMENT - 1)) & -ALIGNMENT


def _limits(trial: Trial) -> np.ndarray:
    return np.array([trial.max_ids or _NO_LIMIT, trial.max_uniques or _NO_LIMIT])


def exceeding(ids: np.ndarray, uniques: np.ndarray, trial: Trial) -> np.ndarray:
    """Mark the partitions that are over a limit."""
    max_ids, max_uniques = _limits(trial)
    return (ids > max_ids) | (uniques > max_uniques)


def _columns_of(ids: Sorted, marked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns of the marked partitions, and which of those partitions each is in."""
    columns = np.flatnonzero(np.repeat(marked, ids.uniques))
    return columns, np.repeat(np.arange(marked.sum()), ids.uniques[marked])


def dropped_under(ids: Sorted, trial: Trial) -> int:
    """The ids that the two limits drop without minibatching."""
    over = exceeding(ids.ids, ids.uniques, trial)
    return _drop(ids, *_columns_of(ids, over), _limits(trial))[0]


def try_limits(ids: Sorted, trial: Trial, flavor: Flavor) -> Outcome:
    """`ids` must hold whole devices, since TensorFlow's rule looks at a chip at a time."""
    limits, over = _limits(trial), exceeding(ids.ids, ids.uniques, trial)
    kept, outcome = ids.ids.copy(), Outcome()
    if over.any():
        columns, partitions = _columns_of(ids, over)
        dropped, kept[over] = _drop(ids, columns, partitions, limits)
        buckets = flavor.buckets(ids.columns(ids.column_starts[columns]), ids.router.rows)
        cells = partitions * BUCKETS + buckets
        counts = bucket_counts(cells, ids.column_ids[columns], int(over.sum()))
        order = np.lexsort((ids.shards[over], ids.senders[over]))
        devices = ids.senders[over][order] // ids.router.per_device
        cuts = flavor.cuts(counts[:, order], limits[:, None, None], devices)
        overfull = (counts > limits[:, None, None]).any(axis=0).reshape(-1)
        stuck = np.flatnonzero(overfull[cells])
        stuck = stuck[np.argsort(cells[stuck], kind="stable")]
        still_dropped, _ = _drop(ids, columns[stuck], cells[stuck], limits)
        outcome = Outcome(dropped, still_dropped, to_mask(cuts))
    if trial.buffer_size:
        outcome = outcome.joined(Outcome(dropped=_overflow(ids, kept, trial.buffer_size)))
    return outcome


def bucket_counts(cells: np.ndarray, entries: np.ndarray, partitions: int) -> np.ndarray:
    """Count the ids and the distinct ids of each bucket, as `[2, partition, bucket]`."""
    size = partitions * BUCKETS
    counts = [np.bincount(cells, entries, size), np.bincount(cells, minlength=size)]
    return np.stack(counts).astype(np.int64).reshape(2, partitions, BUCKETS)


def _drop(
    ids: Sorted, columns: np.ndarray, groups: np.ndarray, limits: np.ndarray
) -> tuple[int, np.ndarray]:
    """The ids lost, repeats included, and the entries kept, where each group has the limits."""
    if not len(columns):
        return 0, np.zeros(0, np.int64)
    firsts = np.flatnonzero(starts_of_runs(groups))
    first = np.repeat(firsts, np.diff(firsts, append=len(groups)))
    entries = ids.column_ids[columns]
    earlier = entries.cumsum() - entries
    room = np.clip(limits[0] - (earlier - earlier[first]), 0, entries)
    room[np.arange(len(columns)) - first >= limits[1]] = 0
    # A column keeps its first `room` entries, so it loses every key from the next entry on.
    entry_starts = np.append(np.flatnonzero(ids.starts_entry), len(ids.keys))
    column_ends = ids.column_ids.cumsum()[columns]
    lost = entry_starts[column_ends] - entry_starts[column_ends - entries + room]
    return int(lost.sum()), np.add.reduceat(room, firsts)


def _overflow(ids: Sorted, kept: np.ndarray, buffer_size: int) -> int:
    """The entries beyond each sender's share of its device's buffer, filled in shard order."""
    places = ceil_div(buffer_size, ALIGNMENT * ids.router.per_device) * ALIGNMENT
    order = np.lexsort((ids.shards, ids.senders))
    kept, taken = kept[order], aligned(kept[order])
    earlier = taken.cumsum() - taken
    base = np.maximum.accumulate(np.where(starts_of_runs(ids.senders[order]), earlier, 0))
    return int((kept - np.clip(places - (earlier - base), 0, kept)).sum())
