"""Cutting work into blocks that fit the memory budget, from shapes alone."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from embtool.layout.placement import Block, Placement
from embtool.rows.readers import RowReader, slowest
from embtool.rows.sharded import ShardedRows
from embtool.storage.blobs import CHUNK_BYTES
from embtool.storage.location import Location
from embtool.units import KIB, MIB, ceil_div

_USUAL_BLOCK = 32 * MIB  # Larger blocks gain nothing, unless the source has very many shards.
_LEAST_SOURCE_SLAB = 4 * KIB
_LEAST_SLAB = 64 * KIB
_LEAST_LONE_SHARD = MIB  # Smaller shards are better off sharing a block.
_INDEX_BYTES_PER_ROW = 96  # Its id, and the temporaries of finding it in a sharded source.
_ID_BYTES_PER_ROW = 16  # Where rows are not sorted, a writer may still ask for their ids.
_COPIES = 2  # A block, and the temporaries of its reader or writer.
MOST_WORKERS = 4  # Blocks are sized for so many on any machine, so that all cut work alike.


@dataclass(frozen=True)
class Transfer:
    """Rows to stream from `readers`, side by side, into `write(block, values of each)`.

    placement: how the destination shards the rows. Blocks follow it.
    align: within a shard, blocks start at multiples of this many rows.
    files: how many equal groups of shards there are, each of which one process must write.
        With 0, any process may take any block.
    shards: the only shards wanted, if not all.

    Where files are written front to back, transfers come in the order of the files' contents, and
    a file holds its shards in order. Three more fields say the rest:

    path: a file's location, by its number. The file is completed after its last rows.
    stacked: in each shard, its rows follow those of the transfer before it.
    pad: writes the zeros that follow its rows in these shards. A disk needs none.

    The arrays passed to `write` are reused once it returns.
    """

    readers: Sequence[RowReader]
    write: Callable[[Block, list[np.ndarray]], None]
    placement: Placement
    align: int = 1
    files: int = 0
    shards: range | None = None
    path: Callable[[int], Location] | None = None
    stacked: bool = False
    pad: Callable[[Sequence[int]], None] | None = None

    @classmethod
    def in_id_order(
        cls,
        readers: Sequence[RowReader],
        write: Callable[[Block, list[np.ndarray]], None],
        align: int = 1,
    ) -> "Transfer":
        """A transfer whose blocks are runs of ids, each from `block.start`."""
        return cls(readers, write, Placement(readers[0].rows), align)

    @property
    def row_bytes(self) -> int:
        return sum(reader.row_type.nbytes for reader in self.readers)

    @staticmethod
    def cost_of_row(row_bytes: int, *, is_copied: bool = True, is_sorted: bool = True) -> int:
        """The memory that each row of a block takes while it is moved."""
        copies = _COPIES if is_copied else 1
        return copies * row_bytes + (_INDEX_BYTES_PER_ROW if is_sorted else _ID_BYTES_PER_ROW)

    @property
    def row_cost(self) -> int:
        return self.cost_of_row(self.row_bytes)

    @property
    def is_by_shard(self) -> bool:
        """Whether each block is best made of one shard, which is whole shards of every source.

        Its rows are then never put in order with the other shards' rows, only to be parted again.
        """
        placement = self.placement
        is_large = placement.longest_shard * self.row_bytes >= _LEAST_LONE_SHARD
        return is_large and all(
            reader.costs.concurrency == 1 and has_whole_shards_for(reader, placement)
            for reader in self.readers
        )

    @property
    def wanted_shards(self) -> range:
        return range(self.placement.shards) if self.shards is None else self.shards

    @property
    def nbytes(self) -> int:
        shards, rows_before = self.wanted_shards, self.placement.rows_before
        return int(rows_before(shards.stop) - rows_before(shards.start)) * self.row_bytes


@dataclass(frozen=True)
class Plan:
    """What a piece of work takes: blocks to stream, files and bytes to write, bytes of buffers.

    requests, bytes_read: estimates of what moving the rows asks of buckets.
    scratch_bytes: the local disk for decoded chunks, and for checksums that wait for their turn.
    temporary_bytes: what a first pass writes beside the output, until the work is done.
    """

    blocks: int = 0
    files: int = 0
    bytes: int = 0
    peak_memory: int = 0
    requests: int = 0
    bytes_read: int = 0
    scratch_bytes: int = 0
    temporary_bytes: int = 0

    def __add__(self, other: "Plan") -> "Plan":
        return Plan(
            self.blocks + other.blocks,
            self.files + other.files,
            self.bytes + other.bytes,
            max(self.peak_memory, other.peak_memory),
            self.requests + other.requests,
            self.bytes_read + other.bytes_read,
            max(self.scratch_bytes, other.scratch_bytes),
            self.temporary_bytes + other.temporary_bytes,
        )


@dataclass(frozen=True)
class Reading:
    """What reading one block takes.

    shards: over how many of the source's shards its rows are spread.
    times: how many rows are read for each that is wanted, since the others lie between them.
    """

    shards: int
    times: int
    requests: int

    @staticmethod
    def shards_of(reader: RowReader) -> int:
        """Over how many shards of its source a run of ids is spread."""
        return reader.placement.shards if reader.placement and reader.placement.interleaved else 1

    @classmethod
    def of(cls, reader: RowReader, block: Block) -> "Reading":
        if not reader.gap_bytes:  # It has no storage.
            return cls(1, 1, 0)
        source, placement = cls.shards_of(reader), block.placement
        shards, times = source, 1
        if placement.interleaved:
            common = math.gcd(source, placement.shards)
            residues = len({shard % common for shard in block.shards})
            shards = residues * source // common
            times = ceil_div(residues * placement.shards // common, len(block.shards))
        shards = min(shards, max(1, len(block)))
        each = ceil_div(len(block) * reader.row_type.nbytes * times, shards)
        return cls(shards, times, shards * ceil_div(each, CHUNK_BYTES))

    def plan(self, reader: RowReader, rows: int, blocks: int) -> Plan:
        """What `rows` rows, in `blocks` blocks like this one, ask of a bucket."""
        costs, size = reader.costs, rows * reader.row_type.nbytes
        if costs.concurrency == 1:
            return Plan()
        if reader.unpacks:  # Each chunk is read once, and the rest is from scratch.
            return Plan(requests=ceil_div(size, costs.request_bytes), bytes_read=size)
        return Plan(requests=self.requests * blocks, bytes_read=self.times * size)


@dataclass(frozen=True)
class Tiling:
    """One transfer's blocks: each has this many shards, and this many rows of each."""

    placement: Placement
    shards: int
    rows: int

    @property
    def all_shards(self) -> range:
        return range(self.placement.shards)

    def blocks(self, shards: range, across: bool = False) -> Iterator[Block]:
        """Yield each group of shards whole, or with `across`, the same rows of all groups first."""
        longest = self.placement.longest_shard
        firsts, rows = range(shards.start, shards.stop, self.shards), range(0, longest, self.rows)
        corners = (
            ((first, row) for row in rows for first in firsts)
            if across
            else ((first, row) for first in firsts for row in rows)
        )
        for first, row in corners:
            group = range(first, min(first + self.shards, shards.stop))
            block = Block(self.placement, group, range(row, min(row + self.rows, longest)))
            if len(block):
                yield block

    def count(self, shards: range) -> int:
        """At most this many blocks: those without rows are skipped."""
        groups = ceil_div(min(len(shards), self.placement.rows), self.shards)
        return groups * ceil_div(self.placement.longest_shard, self.rows)


def has_whole_shards_for(reader: RowReader, placement: Placement) -> bool:
    """Whether each of these interleaved shards is made of whole shards of the reader."""
    if not (placement.interleaved and placement.shards > 1 and isinstance(reader, ShardedRows)):
        return False
    return Reading.shards_of(reader) % placement.shards == 0


def worker_count() -> int:
    """How many threads move blocks. Even one core gets two, so that it works while one waits."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max(cores or 1, 2), MOST_WORKERS)


def block_bytes(memory: int) -> int:
    """The size of an ordinary block under this budget."""
    return min(_USUAL_BLOCK, memory // (_COPIES * MOST_WORKERS))


def thread_bytes(memory: int) -> int:
    """What one thread may hold: an ordinary block, and its temporaries."""
    return _COPIES * block_bytes(memory)


def tile(transfer: Transfer, memory: int, shards: range | None = None, least: int = 1) -> Tiling:
    """Choose the shape of the blocks over `shards`, making `least` of them where it can."""
    placement, align, row_bytes = transfer.placement, transfer.align, transfer.row_bytes
    count = max(1, len(transfer.wanted_shards if shards is None else shards))
    source_shards = max(map(Reading.shards_of, transfer.readers))
    wanted = max(_USUAL_BLOCK, source_shards * _LEAST_SOURCE_SLAB) // row_bytes
    allowed = memory // (MOST_WORKERS * transfer.row_cost)
    rows = min(
        wanted, allowed, max(ceil_div(placement.longest_shard * count, least), align * count)
    )

    def aligned(shard_rows: int) -> int:
        if shard_rows >= placement.longest_shard:
            return placement.longest_shard
        return max(align, shard_rows // align * align)

    if not placement.interleaved:
        whole_shards = max(1, min(count, rows // placement.longest_shard))
        return Tiling(placement, whole_shards, aligned(rows))
    if transfer.is_by_shard:  # A power of two seldom cuts through a source's checksum blocks.
        return Tiling(placement, 1, aligned(1 << (max(1, rows).bit_length() - 1)))
    if least > 1 and rows >= align * count:  # Parts of id ranges would be read more than once.
        return Tiling(placement, count, aligned(rows // count))
    is_remote = slowest(transfer.readers).concurrency > 1  # Then reads cost more than writes.
    least_slab = 1 if is_remote else min(rows, _LEAST_SLAB // row_bytes, math.isqrt(rows))
    slab = aligned(max(rows // count, least_slab))
    return Tiling(placement, max(1, min(count, rows // slab)), slab)


def unpacked_bytes(readers: Iterable[RowReader]) -> int:
    """The size of all their compressed chunks once decoded."""
    packings = {reader.unpacks for reader in readers if reader.unpacks}
    return sum(packing.chunks * packing.chunk_bytes for packing in packings)


def plan_transfers(transfers: Sequence[Transfer], memory: int) -> Plan:
    """How many blocks `move` would stream in one process, and the memory that they take."""
    plan = Plan()
    for transfer in (item for item in transfers if item.nbytes):
        tiling = tile(transfer, memory)
        blocks = tiling.count(transfer.wanted_shards)
        peak = tiling.shards * tiling.rows * transfer.row_cost * min(blocks, worker_count())
        plan += Plan(blocks=blocks, peak_memory=peak)
        shards = transfer.wanted_shards[: tiling.shards]
        for reader in transfer.readers:
            reading = Reading.of(reader, Block(transfer.placement, shards, range(tiling.rows)))
            plan += reading.plan(reader, transfer.nbytes // transfer.row_bytes, blocks)
    readers = (reader for transfer in transfers for reader in transfer.readers)
    return plan + Plan(scratch_bytes=unpacked_bytes(readers))
