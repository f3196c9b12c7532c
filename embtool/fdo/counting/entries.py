"""Counting a batch's entries by partition, by table and by column, from one sort.

A key is `column | sender`. It mostly fits in 32 bits, which sort twice as fast as 64.
"""

from collections.abc import Sequence

import numpy as np

from embtool.fdo.counting.partitions import Lookup, Router
from embtool.fdo.logs.batches import Bags, Samples
from embtool.tables.ids import remainders, starts_of_runs


class Entries:
    """The entries that some senders have in a batch. `columns` has the column of each, sorted."""

    def __init__(self, router: Router, batch: Samples, senders: range) -> None:
        self._router, self._senders = router, senders
        self._sender_bits = max(1, (len(senders) - 1).bit_length())
        features = router.features(batch, senders)
        widths = [_common_length(bags) for bags in features]
        is_even = all(widths)
        self._keys = self._even_keys(features, widths) if is_even else self._ragged_keys(features)
        self.columns = self._keys >> self._sender_bits

    def _keys_of(self, ids: np.ndarray, bags: Bags, lookup: Lookup) -> np.ndarray:
        """Turn a copy of the bags' ids into their keys."""
        shards = self._router.shards
        if lookup.rotation:
            rotated = remainders(ids + lookup.rotation, shards)
            ids -= remainders(ids, shards)
            ids += rotated
        ids <<= self._sender_bits
        first = lookup.row_offset * shards << self._sender_bits
        by_sender = np.arange(len(self._senders), dtype=ids.dtype) + first
        ids += np.repeat(by_sender, np.diff(bags.offsets[:: self._router.samples]))
        return ids

    def _even_keys(self, features: Sequence[Bags], widths: Sequence[int]) -> np.ndarray:
        """Where samples are equally long, their repeats are quickly found before the sort."""
        dtype = np.uint32 if self._router.rows << self._sender_bits <= 1 << 32 else np.uint64
        parts, repeats = [], 0
        for lookup, bags, width in zip(self._router.lookups, features, widths, strict=True):
            keys = self._keys_of(bags.ids.astype(dtype), bags, lookup)
            if width > 1:
                keys.reshape(-1, width).sort(axis=1)
                is_repeat = keys[1:] == keys[:-1]
                is_repeat[width - 1 :: width] = False
                places = np.flatnonzero(is_repeat)
                keys[places] = np.iinfo(dtype).max  # Sorted last, and cut off.
                repeats += len(places)
            parts.append(keys)
        keys = np.concatenate(parts)
        keys.sort()
        return keys[: len(keys) - repeats]

    def _ragged_keys(self, features: Sequence[Bags]) -> np.ndarray:
        """Sort with each id's feature and sample behind its key, so that only repeats are equal."""
        router, parts = self._router, []
        samples = np.tile(np.arange(router.samples, dtype=np.uint64), len(self._senders))
        for number, (lookup, bags) in enumerate(zip(router.lookups, features, strict=True)):
            keys = self._keys_of(bags.ids.astype(np.uint64), bags, lookup)
            keys <<= router.place_shift
            keys += np.repeat(samples + number * router.samples, bags.lengths)
            parts.append(keys)
        keys = np.concatenate(parts)
        keys.sort()
        return keys[starts_of_runs(keys)] >> router.place_shift

    def partitions(self) -> np.ndarray:
        """Rows of senders, shards, ids and uniques, for the partitions that hold any ids."""
        count = self._router.shards << self._sender_bits
        # The lowest bit marks the first entry of each column in its partition.
        marked = remainders(self._keys, count)
        marked <<= 1
        marked |= starts_of_runs(self._keys)
        values, counts = _histogram(marked, 2 * count)
        lasts = np.flatnonzero(values & 1)
        cells = values[lasts] >> 1
        senders = (cells & ((1 << self._sender_bits) - 1)) + self._senders.start
        ids = np.diff(counts.cumsum()[lasts], prepend=0)
        return np.array([senders, cells >> self._sender_bits, ids, counts[lasts]])

    def by_table(self, row_offsets: Sequence[int]) -> np.ndarray:
        """Rows of shards, table numbers and entries, for tables that start at these rows."""
        shards = self._router.shards
        starts = np.array(row_offsets, self.columns.dtype) * shards
        sizes = np.diff(np.searchsorted(self.columns, starts), append=len(self.columns))
        cells = np.repeat(np.arange(len(starts), dtype=starts.dtype) * shards, sizes)
        cells += remainders(self.columns, shards)
        values, counts = _histogram(cells, len(starts) * shards)
        return np.array([values % shards, values // shards, counts])


def _common_length(bags: Bags) -> int:
    """How many ids each sample has, or 0 if they differ. One will do where none has more."""
    longest = int(bags.lengths.max())
    if longest <= 1:
        return 1
    return longest if longest * len(bags) == len(bags.ids) else 0


def _histogram(values: np.ndarray, bound: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, which are all below `bound`, and how often each occurs."""
    if bound > 2 * len(values):  # On a large slice, most partitions are empty.
        found, counts = np.unique(values, return_counts=True)
        return found.astype(np.int64), counts
    counts = np.bincount(values.astype(np.intp, copy=False))
    found = np.flatnonzero(counts > 0)
    return found, counts[found]
