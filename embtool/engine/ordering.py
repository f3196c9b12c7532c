"""An order of blocks that fills each file from front to back, worked out from shapes alone.

Between S and D interleaved shards, ids that are equal modulo gcd(S, D) lie in few shards of
either side. So files are written in waves that share those residues, and a block takes the next
rows of every file in its wave. Where that would still read the source many times over, the rows
are first regrouped through temporary objects.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from embtool.engine.group import Group
from embtool.engine.plan import (
    MOST_WORKERS,
    Plan,
    Reading,
    Tiling,
    Transfer,
    has_whole_shards_for,
    unpacked_bytes,
)
from embtool.layout.placement import Block, Placement
from embtool.rows.readers import Packing, RowReader
from embtool.rows.sharded import SMALL_SLAB
from embtool.storage.blobs import CHUNK_BYTES, Costs
from embtool.storage.uploads import MOST_PARTS
from embtool.tables.ids import spans
from embtool.units import KIB, MIB, ceil_div

Wave = Sequence[int]  # The numbers of files that are written together, ascending.
_Stack = Sequence[Transfer]  # Transfers whose rows follow one another in each shard.
_LARGEST_BLOCK = 256 * MIB
_TINY_BYTES = 4 * KIB


def block_memory(memory: int) -> int:
    """What a block may take. Requests in flight and unfinished parts take the rest."""
    return min(memory // (4 * MOST_WORKERS), _LARGEST_BLOCK)


class SharedFiles:
    """Consecutive transfers that fill the same files, and how they are cut into blocks."""

    def __init__(self, stacks: Sequence[_Stack], memory: int, costs: Costs, group: Group) -> None:
        self.stacks = stacks
        self.transfers = [transfer for stack in stacks for transfer in stack]
        self._first = self.transfers[0]
        self._count = self._first.files or 1
        self._memory = memory
        self._part_bytes = max(costs.part_bytes, self.file_bytes // MOST_PARTS)
        self.waves = [list(self._waves(group, rank)) for rank in range(group.size)]
        self._widest = max(map(len, itertools.chain(*self.waves)))

    def _per_file(self, transfer: Transfer) -> int:
        return transfer.placement.shards // self._count

    @cached_property
    def files(self) -> range:
        wanted, per_file = self._first.wanted_shards, self._per_file(self._first)
        return range(wanted.start // per_file, ceil_div(wanted.stop, per_file))

    @cached_property
    def file_bytes(self) -> int:
        return ceil_div(sum(transfer.nbytes for transfer in self.transfers), len(self.files))

    @cached_property
    def _period(self) -> int:
        """Files this far apart take their rows from the same shards of the source."""
        largest = max(self.transfers, key=lambda transfer: transfer.nbytes)
        if not largest.placement.interleaved:
            return self._count
        common = math.gcd(largest.placement.shards, *map(Reading.shards_of, largest.readers))
        return math.lcm(common, self._per_file(largest)) // self._per_file(largest)

    @property
    def held_bytes(self) -> int:
        """What an open file holds: the part being filled, and one on its way."""
        return 2 * min(self.file_bytes, self._part_bytes)

    @cached_property
    def _most_files(self) -> int:
        """Each file of a wave is open, and has some rows in every block."""
        least_slab = max(transfer.align * transfer.row_cost for transfer in self.transfers)
        return max(
            1, min(self._memory // 2 // self.held_bytes, block_memory(self._memory) // least_slab)
        )

    def _waves(self, group: Group, rank: int) -> Iterator[Wave]:
        share, period = group.share(self._count, rank), self._period
        own = range(max(share.start, self.files.start), min(share.stop, self.files.stop))
        if not own:
            return
        alike = [own[first::period] for first in range(min(period, len(own)))]
        size = len(alike[0])
        if size > self._most_files:
            step = ceil_div(size, ceil_div(size, self._most_files))
            for files in alike:
                yield from (files[first : first + step] for first in range(0, len(files), step))
            return
        fitting = min(self._most_files, block_memory(self._memory) // self.file_bytes)
        step = max(1, fitting // size)
        for first in range(0, len(alike), step):
            yield sorted(itertools.chain(*alike[first : first + step]))

    def _width(self, transfer: Transfer) -> int:
        """How many files a block fills side by side."""
        return self._widest if transfer.placement.interleaved else 1

    def columns(self, stack: _Stack, wave: Wave) -> Iterator[Sequence[int]]:
        """The shards of each block: the next one of each file, or the next few if they fit."""
        first, per_file = stack[0], self._per_file(stack[0])
        shard_cost = sum(item.placement.longest_shard * item.row_cost for item in stack)
        step = max(1, block_memory(self._memory) // (shard_cost * self._width(first)))
        if first.placement.interleaved:
            for start in range(0, per_file, step):
                within = range(start, min(start + step, per_file))
                yield [file * per_file + shard for file in wave for shard in within]
            return
        for start, stop in spans(np.diff(wave, prepend=-2) != 1):
            shards = range(wave[start] * per_file, (wave[stop - 1] + 1) * per_file)
            yield from (shards[at : at + step] for at in range(0, len(shards), step))

    def all_columns(self, stack: _Stack) -> Iterator[Sequence[int]]:
        """The columns of every process."""
        for wave in itertools.chain(*self.waves):
            yield from self.columns(stack, wave)

    def is_read_in_slabs(self, transfer: Transfer) -> bool:
        """Whether a block of one shard is a few large slabs of the source, and needs no sorting.

        A slab of compressed rows would have the next chunks decoded before they are needed.
        """
        placement = transfer.placement
        rows = min(block_memory(self._memory) // transfer.row_cost, placement.longest_shard)

        def has_large_slabs(reader: RowReader) -> bool:
            slabs = Reading.shards_of(reader) // placement.shards
            least = max(SMALL_SLAB, reader.costs.gap_bytes)
            return rows // slabs * reader.row_type.nbytes >= least

        return self._width(transfer) == 1 and all(
            has_whole_shards_for(reader, placement)
            and not reader.unpacks
            and has_large_slabs(reader)
            for reader in transfer.readers
        )

    def block_rows(self, transfer: Transfer) -> int:
        """How many rows of each of its shards a block has."""
        cost = Transfer.cost_of_row(
            transfer.row_bytes, is_sorted=not self.is_read_in_slabs(transfer)
        )
        rows = block_memory(self._memory) // (cost * self._width(transfer))
        if rows >= transfer.placement.longest_shard:
            return transfer.placement.longest_shard
        count = max(1, rows // transfer.align)
        # A multiple of a power of two seldom cuts through a source's checksum blocks.
        unit = 1 << max(0, count.bit_length() - 5)
        return count // unit * unit * transfer.align

    def blocks(self, transfer: Transfer, shards: Sequence[int]) -> Iterator[Block]:
        placement, step = transfer.placement, self.block_rows(transfer)
        for row in range(0, placement.longest_shard, step):
            block = Block(placement, shards, range(row, min(row + step, placement.longest_shard)))
            if len(block):
                yield block

    def uploading(self) -> Plan:
        parts = ceil_div(self.file_bytes, self._part_bytes)
        each = parts + 2 if parts > 1 else 1  # An upload in parts is begun and completed.
        return Plan(requests=len(self.files) * each, peak_memory=self._widest * self.held_bytes)


@dataclass(frozen=True, eq=False)
class Route:
    """How the rows of one reader reach the blocks of its transfer.

    first_pass: the blocks that are regrouped through temporary objects, if it takes two passes.
    """

    files: SharedFiles
    stack: _Stack
    transfer: Transfer
    reader: RowReader
    reading: Reading
    first_pass: Tiling | None
    plan: Plan


class FileOrder:
    """The plan for transfers into a store whose files are written front to back.

    Transfers come in the order of their files' contents. Unless they are `sequential`, the tiny
    ones are moved first, since HDF5 puts those into any hole before a large one.
    """

    def __init__(
        self,
        transfers: Sequence[Transfer],
        memory: int,
        costs: Costs,
        group: Group,
        sequential: bool,
    ) -> None:
        self._memory = memory
        self._costs = costs
        self._transfers = [transfer for transfer in transfers if transfer.nbytes]
        self.groups = [
            SharedFiles(_stacks(list(sharing), sequential), memory, costs, group)
            for _, sharing in itertools.groupby(self._transfers, _files_of)
        ]
        readers = [reader for transfer in self._transfers for reader in transfer.readers]
        self._packed_users = Counter(reader.unpacks for reader in readers)
        self._unpacks_little = unpacked_bytes(readers) <= memory
        self.routes = [
            route
            for files in self.groups
            for stack in files.stacks
            for route in self._routes(files, stack)
        ]

    def _routes(self, files: SharedFiles, stack: _Stack) -> Iterator[Route]:
        columns = files.all_columns(stack)
        shards, count = next(columns), 1 + sum(1 for _ in columns)
        for transfer in stack:
            rows = files.block_rows(transfer)
            blocks = count * ceil_div(transfer.placement.longest_shard, rows)
            for reader in transfer.readers:
                reading = Reading.of(reader, Block(transfer.placement, shards, range(rows)))
                direct = reading.plan(reader, transfer.nbytes // transfer.row_bytes, blocks)
                tiling = _source_tiling(reader, self._memory)
                regrouped = self._regrouping(reader, tiling, reading, blocks)
                if files.is_read_in_slabs(transfer):
                    is_direct = True
                elif reader.unpacks and not self._unpacks_little:
                    is_direct = self._follows_chunks(reader, reading, stack)
                else:
                    is_direct = blocks <= 2 or self._is_cheap(reader, reading, blocks, regrouped)
                first_pass, plan = (None, direct) if is_direct else (tiling, regrouped)
                moving = Plan(blocks=blocks) if reader is transfer.readers[0] else Plan()
                yield Route(files, stack, transfer, reader, reading, first_pass, plan + moving)

    def _is_cheap(self, reader: RowReader, reading: Reading, blocks: int, regrouped: Plan) -> bool:
        """Whether reading for each block costs no more than two passes, counted in bytes."""
        size = reader.rows * reader.row_type.nbytes
        direct = reading.times * size + reading.requests * blocks * reader.costs.gap_bytes
        return direct < 3 * size + regrouped.requests * self._costs.gap_bytes

    def _follows_chunks(self, reader: RowReader, reading: Reading, stack: _Stack) -> bool:
        """Whether blocks use up a few compressed chunks at a time, so that scratch stays small."""
        shards = Reading.shards_of(reader)
        users = sum(its.unpacks is reader.unpacks for item in stack for its in item.readers)
        is_together = users == self._packed_users[reader.unpacks]
        return is_together and reading.times == 1 and (shards == 1 or reading.shards < shards)

    def _regrouping(self, reader: RowReader, tiling: Tiling, reading: Reading, blocks: int) -> Plan:
        size, objects = reader.rows * reader.row_type.nbytes, tiling.count(tiling.all_shards)
        pieces = max(reader.parts, ceil_div(size, CHUNK_BYTES))
        first = Reading(tiling.shards, 1, ceil_div(pieces, objects))
        # A block reads a range of each object that holds some of its shards of the source.
        spread = ceil_div(reading.shards, tiling.shards)
        ranges = min(objects, max(spread, ceil_div(reading.times * objects, blocks)))
        parts = ceil_div(size, objects * self._costs.part_bytes)
        return first.plan(reader, reader.rows, objects) + Plan(
            blocks=objects,
            requests=objects * (parts + 2 if parts > 1 else 1) + blocks * ranges,
            bytes_read=size,
            temporary_bytes=size,
        )

    def plan(self) -> Plan:
        plan = sum((route.plan for route in self.routes), Plan())
        uploads = sum((files.uploading() for files in self.groups), Plan())
        total = sum(item.nbytes // item.row_bytes * item.row_cost for item in self._transfers)
        buffers = min(total, 2 * MOST_WORKERS * block_memory(self._memory))
        held = Plan(peak_memory=buffers + uploads.peak_memory, scratch_bytes=self._scratch_bytes())
        return plan + uploads + held

    def _scratch_bytes(self) -> int:
        """The chunks that a block uses, and those that are decoded ahead for the next blocks."""
        if self._unpacks_little:
            return unpacked_bytes(route.reader for route in self.routes)
        in_use: defaultdict[SharedFiles, dict[Packing, int]] = defaultdict(dict)
        for route in self.routes:
            if packing := route.reader.unpacks:
                count = min(packing.chunks, 2 * (1 if route.first_pass else route.reading.shards))
                in_use[route.files][packing] = count * packing.chunk_bytes
        ahead = 2 * MOST_WORKERS * block_memory(self._memory)  # Where chunks are small.
        return ahead + max(sum(sizes.values()) for sizes in in_use.values())


def _files_of(transfer: Transfer) -> object:
    first = transfer.wanted_shards.start * transfer.files // transfer.placement.shards
    return transfer.files, transfer.path and transfer.path(first), transfer.shards


def _stacks(transfers: Sequence[Transfer], sequential: bool) -> list[list[Transfer]]:
    stacks: list[list[Transfer]] = []
    for transfer in transfers:
        if not (stacks and transfer.stacked):
            stacks.append([])
        stacks[-1].append(transfer)

    def is_large(stack: _Stack) -> bool:
        return sum(item.nbytes for item in stack) >= _TINY_BYTES * (stack[0].files or 1)

    return stacks if sequential else sorted(stacks, key=is_large)


def _source_tiling(reader: RowReader, memory: int) -> Tiling:
    """Blocks that each lie in one stretch of the source: some rows of a shard, or whole shards."""
    placement = reader.placement or Placement(reader.rows)
    if placement.rows != reader.rows:
        placement = Placement(reader.rows)
    # A run of ids is read in place, and written a little at a time.
    cost = Transfer.cost_of_row(reader.row_type.nbytes, is_copied=placement.shards > 1)
    rows = max(1, 2 * block_memory(memory) // cost)
    shards = max(1, rows // placement.longest_shard)
    if reader.unpacks:
        shards = min(shards, ceil_div(placement.shards, reader.unpacks.chunks))
    return Tiling(placement, shards, min(rows, placement.longest_shard))
