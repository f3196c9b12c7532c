"""Sorting a batch's ids into partitions, as a SparseCore's input is prepared.

An entry is a distinct (feature, sample, id): repeats within a sample merge. A column is an id in
its stack's numbering. One sort of 64-bit keys, `shard | sender | place in the stack | feature and
sample`, brings each partition together, in the order in which the library keeps or drops entries.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from embtool.errors import BadInput
from embtool.fdo.logs.batches import Bags, Samples

_KEY_BITS = 64


@dataclass(frozen=True)
class Lookup:
    """A feature of the batch, with where its table lies in the stack."""

    feature: int
    row_offset: int = 0  # Within a shard.
    rotation: int = 0


class Router:
    """Where the ids of one stack go. `rows` are the stack's, padding included."""

    def __init__(
        self, shards: int, per_device: int, samples: int, rows: int, lookups: Sequence[Lookup]
    ) -> None:
        self.shards, self.per_device, self.rows, self.lookups = shards, per_device, rows, lookups
        self.samples = samples  # Of one sender.
        self.place_shift = (samples * len(lookups) - 1).bit_length()
        self.sender_shift = self.place_shift + (rows - 1).bit_length()
        self.shard_shift = _KEY_BITS - max(1, (shards - 1).bit_length())
        self.most_senders = 1 << max(0, self.shard_shift - self.sender_shift)
        if self.most_senders < max(2, per_device):
            raise BadInput(
                f"a stack of {rows:,} rows with {samples * shards:,} samples a batch is too large "
                "to count. SparseCore's ids have 32 bits."
            )

    def features(self, batch: Samples, senders: range) -> list[Bags]:
        """The samples of these senders, for each of the lookups."""
        start, stop = senders.start * self.samples, senders.stop * self.samples
        return [batch[lookup.feature].cut(start, stop) for lookup in self.lookups]

    def sort(self, batch: Samples, senders: range) -> "Sorted":
        """Sort the ids of these senders, of which there are `most_senders` at most."""
        features = self.features(batch, senders)
        keys = np.empty(sum(len(bags.ids) for bags in features), np.uint64)
        sender_bits = np.arange(len(senders), dtype=np.uint64)[:, None] << self.sender_shift
        sample_bits = (sender_bits + np.arange(self.samples, dtype=np.uint64)).reshape(-1)
        done = 0
        for number, (lookup, bags) in enumerate(zip(self.lookups, features, strict=True)):
            out = keys[done : done + len(bags.ids)]
            shared = self._spread(bags.ids.astype(np.uint64), lookup, out) + number * self.samples
            out += np.repeat(sample_bits + np.uint64(shared), bags.lengths)
            done += len(out)
        keys.sort()
        return Sorted(self, keys, senders.start)

    def _spread(self, ids: np.ndarray, lookup: Lookup, out: np.ndarray) -> int:
        """Write each id's shard and place to `out`, but for a constant, which is returned."""
        offset = lookup.row_offset * self.shards << self.place_shift
        if self.shards == 1 << (_KEY_BITS - self.shard_shift):
            # One product puts the id in its place and, by overflowing, its last bits on top.
            np.multiply(ids, (1 << self.shard_shift) + (1 << self.place_shift), out=out)
            return offset + (lookup.rotation << self.shard_shift)
        shards = (ids + lookup.rotation) % self.shards
        np.add(shards << self.shard_shift, ids << self.place_shift, out=out)
        return offset


class Sorted:
    """The partitions that hold any ids: their `senders`, `shards`, `ids` and `uniques`."""

    def __init__(self, router: Router, keys: np.ndarray, first_sender: int) -> None:
        self.router, self.keys = router, keys
        changes = np.empty_like(keys)
        np.bitwise_xor(keys[1:], keys[:-1], out=changes[1:])
        changes[:1] = np.iinfo(keys.dtype).max
        self.starts_entry = changes != 0
        self.starts_column = changes >= 1 << router.place_shift
        self.starts = np.flatnonzero(changes >= 1 << router.sender_shift)
        first = keys[self.starts]
        self.shards = (first >> router.shard_shift).astype(np.int64)
        senders = (first >> router.sender_shift) & (router.most_senders - 1)
        self.senders = senders.astype(np.int64) + first_sender
        self.ids = _count_between(self.starts_entry, self.starts)
        self.uniques = _count_between(self.starts_column, self.starts)

    @cached_property
    def column_starts(self) -> np.ndarray:
        return np.flatnonzero(self.starts_column)

    @cached_property
    def column_ids(self) -> np.ndarray:
        """The entries of each column of each partition."""
        return _count_between(self.starts_entry, self.column_starts)

    def columns(self, positions: np.ndarray) -> np.ndarray:
        router, keys = self.router, self.keys[positions]
        places = (keys & ((1 << router.sender_shift) - 1)) >> router.place_shift
        shards = keys >> router.shard_shift
        return (places // router.shards * router.shards + shards).astype(np.int64)


def _count_between(flags: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """How many flags are set from each start to the next."""
    if not len(starts):
        return np.zeros(0, np.int64)
    return np.add.reduceat(flags.view(np.uint8), starts, dtype=np.int32).astype(np.int64)
