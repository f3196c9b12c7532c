"""The one mapping between a row's id and its place in a shard."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from embtool.units import ceil_div

Index = TypeVar("Index", int, np.ndarray)  # The arithmetic below serves both.


@dataclass(frozen=True)
class Placement:
    """Where one table's rows lie, without padding.

    Interleaved, id i is row `i // shards` of shard `(i + rotation) % shards`. Otherwise each
    shard holds a run of ids. In both, the first `rows % shards` shards before rotation hold
    one row more.
    """

    rows: int
    shards: int = 1
    interleaved: bool = False
    rotation: int = 0

    @property
    def longest_shard(self) -> int:
        return ceil_div(self.rows, self.shards)

    def unrotated(self, shard: Index) -> Index:
        """The shard's number before rotation."""
        return (shard - self.rotation) % self.shards

    def shard_rows(self, shard: Index) -> Index:
        share, longer = divmod(self.rows, self.shards)
        return share + (self.unrotated(shard) < longer)  # The comparison also works on arrays.

    def rows_before(self, shard: Index) -> Index:
        """How many rows the shards below this one hold. `shard` may be `shards`."""
        share, longer = divmod(self.rows, self.shards)
        wrapped = max(0, self.rotation + longer - self.shards)
        unwrapped = np.minimum(np.maximum(shard - self.rotation, 0), longer)
        return shard * share + unwrapped + np.minimum(shard, wrapped)

    def locate(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shard of each id, and its row there."""
        if self.interleaved:
            return (ids + self.rotation) % self.shards, ids // self.shards
        share, longer = divmod(self.rows, self.shards)
        in_longer = ids < longer * (share + 1)
        shards = np.where(in_longer, ids // (share + 1), (ids - longer) // max(share, 1))
        return shards, ids - self.rows_before(shards)

    def id_at(self, shard: int | np.ndarray, row: int | np.ndarray) -> np.ndarray:
        shards = np.asarray(shard)
        if self.interleaved:
            return row * self.shards + self.unrotated(shards)
        return self.rows_before(shards) + row

    def slabs(self, start: int, stop: int, step: int = 1) -> Iterator[tuple[int, int, slice]]:
        """Cut the ids `start:stop:step` by shard: the shard, its first row, and which of the ids.

        A `step` other than 1 must divide the number of interleaved shards.
        """
        if self.interleaved and self.shards > 1:
            for index, first in enumerate(range(start, min(stop, start + self.shards), step)):
                shard = (first + self.rotation) % self.shards
                yield shard, first // self.shards, slice(index, None, self.shards // step)
            return
        position = start
        shard, row = (int(found[0]) for found in self.locate(np.array([start])))
        while position < stop:
            end = min(stop, position + self.shard_rows(shard) - row)
            yield shard, row, slice(position - start, end - start)
            position, shard, row = end, shard + 1, 0


@dataclass(frozen=True)
class Block:
    """The unit of streaming: some rows of each of some shards. Its values are in id order.

    Its shards ascend. Without interleaving they are consecutive, and if there are several, the
    block holds them whole.
    """

    placement: Placement
    shards: Sequence[int]
    rows: range

    @property
    def id_range(self) -> range | None:
        """The ids, if they are consecutive."""
        placement, first, last = self.placement, self.shards[0], self.shards[-1]
        if not placement.interleaved:
            end = min(self.rows.stop, placement.shard_rows(last))
            start = int(placement.id_at(first, self.rows.start))
            return range(start, max(start, int(placement.id_at(last, end))))
        if len(self.shards) < placement.shards:
            return None
        stop = min(self.rows.stop * placement.shards, placement.rows)
        return range(self.rows.start * placement.shards, stop)

    @property
    def start(self) -> int:
        """The first id of a block whose ids are consecutive."""
        ids = self.id_range
        assert ids is not None
        return ids.start

    def __len__(self) -> int:
        if (ids := self.id_range) is not None:
            return len(ids)
        placement = self.placement
        whole_rows = placement.rows // placement.shards
        count = len(self.shards) * (min(self.rows.stop, whole_rows) - self.rows.start)
        if self.rows.stop > whole_rows:
            count += int(np.count_nonzero(self._offsets() < placement.rows % placement.shards))
        return count

    def _offsets(self) -> np.ndarray:
        """The id of each interleaved shard's first row."""
        shards = self.shards
        if isinstance(shards, range):
            return self.placement.unrotated(np.arange(shards.start, shards.stop, shards.step))
        return self.placement.unrotated(np.array(shards))

    def ids(self) -> np.ndarray:
        if (ids := self.id_range) is not None:
            return np.arange(ids.start, ids.stop)
        offsets = np.sort(self._offsets())
        row_starts = np.arange(self.rows.start, self.rows.stop) * self.placement.shards
        return (row_starts[:, None] + offsets).reshape(-1)[: len(self)]

    def slabs(self, values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each shard that has rows here, with a view of them. They start at `rows.start`."""
        if (ids := self.id_range) is not None:
            for shard, _, part in self.placement.slabs(ids.start, ids.stop):
                yield shard, values[part]
            return
        in_id_order = sorted(self.shards, key=self.placement.unrotated)
        for index, shard in enumerate(in_id_order[: len(values)]):
            yield shard, values[index :: len(in_id_order)]

    def within(self, shards: range) -> "Block | None":
        """The part of a block of consecutive shards that lies in `shards`, if it has any rows."""
        common = range(max(shards.start, self.shards[0]), min(shards.stop, self.shards[-1] + 1))
        part = Block(self.placement, common, self.rows)
        return part if common and len(part) else None
