"""Arrays that are stored shard by shard, read and written by id."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from embtool.layout.placement import Block, Index, Placement
from embtool.rows.readers import Packing, RowReader, slowest
from embtool.storage.blobs import Costs
from embtool.storage.threads import concurrently
from embtool.tables.dtypes import raw_bytes
from embtool.tables.ids import spans, starts_of_runs
from embtool.tables.table import RowType
from embtool.units import KIB

SMALL_SLAB = 32 * KIB  # Below this, one gather for each part beats one read for each shard.
_CACHED_BYTES = 2048 * KIB  # Reordered and checksummed while it is still in the CPU's cache.


class _Where(Protocol):
    def __call__(self, shard: Index, /) -> tuple[Index, Index]: ...


class ShardedRows(RowReader):
    """Rows in id order from shards that lie in parts: files, chunks or one big array.

    `where` maps shards to the number of the part that holds each and its first row there.
    `part` gives a part's reader. Neither needs a list of all shards.
    """

    placement: Placement

    def __init__(
        self,
        placement: Placement,
        row_type: RowType,
        where: _Where,
        part: Callable[[int], RowReader],
        *,
        unpacks: Packing | None = None,
        costs: Costs = RowReader.costs,
    ) -> None:
        super().__init__(placement.rows, row_type)
        self.placement, self.unpacks, self.costs = placement, unpacks, costs
        self.parts = int(where(placement.shards - 1)[0]) + 1
        self._where = where
        self._part = part

    @classmethod
    def from_shards(cls, placement: Placement, shards: Sequence[RowReader]) -> "ShardedRows":
        """One reader for each shard."""

        def where(shard: Index) -> tuple[Index, Index]:
            return shard, shard - shard  # Each starts at row 0 of its own part.

        packings = {shard.unpacks for shard in shards if shard.unpacks}
        largest = max((item.chunk_bytes for item in packings), default=0)
        unpacks = Packing(sum(item.chunks for item in packings), largest) if packings else None
        row_type, costs = shards[0].row_type, slowest(shards)
        return cls(placement, row_type, where, shards.__getitem__, unpacks=unpacks, costs=costs)

    def read(self, start: int, out: np.ndarray) -> None:
        self.read_every(start, 1, out)

    def read_every(self, start: int, step: int, out: np.ndarray) -> None:
        """Fill `out` with the rows `start`, `start + step` and so on.

        A `step` other than 1 must divide the number of interleaved shards, so that the rows are
        one slab in each shard that has any.
        """
        placement, stop = self.placement, start + len(out) * step
        slab_rows = len(out) * step // placement.shards if placement.interleaved else len(out)
        if min(slab_rows, placement.longest_shard) * self.row_type.nbytes < SMALL_SLAB:
            self.gather(np.arange(start, stop, step), out)
            return
        shards, rows, slices = zip(*placement.slabs(start, stop, step), strict=True)
        numbers, firsts = self._where(np.array(shards))
        part = functools.lru_cache(1)(self._part)  # Neighbouring shards often share one.
        staged_rows = max(self.chunk_rows, self.costs.request_bytes // self.row_type.nbytes)

        def read_slab(item: tuple[int, int, slice]) -> None:
            number, first, which = item
            reader, slab = part(number), out[which]
            if slab.flags.c_contiguous:
                reader.read(first, slab)
                return
            buffer = self.row_type.empty(min(staged_rows, len(slab)))
            for done in range(0, len(slab), len(buffer)):
                staged = buffer[: len(slab) - done]
                reader.read(first + done, staged)
                copy_rows(slab[done : done + len(staged)], staged)

        slabs = zip(numbers.tolist(), (firsts + rows).tolist(), slices, strict=True)
        concurrently(self.costs, read_slab, slabs)

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        shards, rows = self.placement.locate(ids)
        # NumPy radix-sorts 16-bit keys.
        keys = shards.astype(np.uint16) if self.placement.shards <= 1 << 16 else shards
        order = np.argsort(keys, kind="stable")
        shards = shards[order]
        starts = np.flatnonzero(starts_of_runs(shards))
        counts = np.diff(starts, append=len(shards))
        parts, firsts = (np.repeat(item, counts) for item in self._where(shards[starts]))
        rows = rows[order] + firsts

        def read_piece(some: slice) -> None:
            reader = self._part(int(parts[some.start]))
            # A run of compressed rows would have the next chunks decoded before they are needed.
            values = (reader.take if self.unpacks else reader.fetch)(rows[some])
            as_items(out)[order[some]] = as_items(values.astype(out.dtype, copy=False))

        pieces = (
            slice(done, min(done + self.chunk_rows, stop))
            for start, stop in spans(starts_of_runs(parts))
            for done in range(start, stop, self.chunk_rows)
        )
        concurrently(self.costs, read_piece, pieces)


class OneShard(RowReader):
    """One shard's rows, in the shard's order, from a reader in id order."""

    def __init__(self, whole: RowReader, placement: Placement, shard: int) -> None:
        super().__init__(placement.shard_rows(shard), whole.row_type)
        self.unpacks, self.costs = whole.unpacks, whole.costs
        self._whole = whole
        self._placement = placement
        self._shard = shard

    def read(self, start: int, out: np.ndarray) -> None:
        if self._placement.interleaved:
            self.gather(np.arange(start, start + len(out)), out)
        else:
            self._whole.read(int(self._placement.id_at(self._shard, start)), out)

    def gather(self, ids: np.ndarray, out: np.ndarray) -> None:
        self._whole.gather(self._placement.id_at(self._shard, ids), out)


def as_items(rows: np.ndarray) -> np.ndarray:
    """A view with each row as one item, which copies faster than its numbers, and bit for bit."""
    if rows.ndim == 1:
        return rows
    width = math.prod(rows.shape[1:])
    return rows.reshape(len(rows), width).view((np.void, width * rows.itemsize))[:, 0]


def copy_rows(destination: np.ndarray, source: np.ndarray) -> None:
    as_items(destination)[...] = as_items(source)


def write_slabs(
    block: Block, values: np.ndarray, write: Callable[[int, int, memoryview], None], align: int = 1
) -> None:
    """Call `write(shard, first row, bytes)` for a block, in order, at multiples of `align`."""
    items = as_items(values)
    step = max(1, _CACHED_BYTES // (items.itemsize * align)) * align
    buffer = np.empty(min(step, len(block.rows)), items.dtype)
    staged = raw_bytes(buffer)
    for shard, slab in sorted(block.slabs(items), key=lambda item: item[0]):
        for done in range(0, len(slab), step):
            some = slab[done : done + step]
            if some.flags.c_contiguous:
                data = raw_bytes(some)
            else:
                buffer[: len(some)], data = some, staged[: some.nbytes]
            write(shard, block.rows.start + done, data)
