"""Sharing blocks out among processes, and sending rows to those who own their files."""

import itertools
import time
from collections.abc import Iterator, Sequence

import numpy as np

from embtool.engine.group import Group
from embtool.engine.pieces import Ledger, Piece, buffer_bytes, bundled, carve, read_block
from embtool.engine.plan import Transfer, block_bytes, tile
from embtool.engine.run import Run
from embtool.layout.placement import Block
from embtool.units import ceil_div

_SYNC_SECONDS = 1.0
_BLOCKS_PER_PROCESS = 4  # So that processes finish at about the same time.


def group_progress(moved: Iterator[int], group: Group) -> Iterator[int]:
    """Yield the bytes that all processes move. They sync each second, so a failure spreads soon."""
    interval = _SYNC_SECONDS if group.size > 1 else 0
    while True:
        mine, deadline = 0, time.monotonic() + interval
        while (size := next(moved, None)) is not None:
            mine += size
            if time.monotonic() >= deadline:
                break
        reports = group.collect([mine, size is None])
        yield sum(theirs for theirs, _ in reports)
        if all(finished for _, finished in reports):
            return


def _owned_shards(transfer: Transfer, group: Group, rank: int) -> range:
    files, per_file = group.share(transfer.files, rank), transfer.placement.shards // transfer.files
    wanted = transfer.wanted_shards
    return range(max(files.start * per_file, wanted.start), min(files.stop * per_file, wanted.stop))


def own_pieces(transfers: Sequence[Transfer], run: Run) -> Iterator[Piece]:
    group, turns = run.group, itertools.count()
    for transfer in transfers:
        if transfer.files:
            shards = _owned_shards(transfer, group, group.rank)
            blocks = tile(transfer, run.memory, shards).blocks(shards)
            yield from ((transfer, block) for block in blocks)
        else:
            for block in _shared_blocks(transfer, run):
                if next(turns) % group.size == group.rank:
                    yield transfer, block


def _shared_blocks(transfer: Transfer, run: Run) -> Iterator[Block]:
    least = _BLOCKS_PER_PROCESS * run.group.size if run.group.size > 1 else 1
    # Take blocks across the shards, so that each round has some for every owner.
    return tile(transfer, _fair_memory(transfer, run), least=least).blocks(
        transfer.wanted_shards, across=True
    )


def _fair_memory(transfer: Transfer, run: Run) -> int:
    """With fewer files than processes, an owner receives the blocks of several readers at once."""
    return run.memory // ceil_div(run.group.size, transfer.files or run.group.size)


def needs_exchange(transfer: Transfer, group: Group) -> bool:
    """Whether owners who read for themselves would each read the others' rows too."""
    placement = transfer.placement
    if group.size == 1 or transfer.files < 2 or not placement.interleaved:
        return False
    if any(reader.unpacks for reader in transfer.readers):  # A range of ids decodes every chunk.
        return False
    sources = [reader.placement for reader in transfer.readers]
    return not all(
        source and source.interleaved and source.shards % placement.shards == 0
        for source in sources
    )


def move_between(transfers: Sequence[Transfer], run: Run, ledger: Ledger) -> Iterator[int]:
    """In each round, every process reads other blocks and sends each owner its shards of them."""
    group = run.group
    pieces = ((item, block) for item in transfers for block in _shared_blocks(item, run))
    fair_share = sum(item.nbytes for item in transfers) // (_BLOCKS_PER_PROCESS * group.size)
    memory = min((_fair_memory(item, run) for item in transfers), default=0)
    bundles = bundled(pieces, min(block_bytes(memory), fair_share))
    while turn := list(itertools.islice(bundles, group.size)):
        mine = [_parts_for(bundle, group, group.rank) for bundle in turn]
        wanted = [not all(ledger.is_written(*part) for part in parts) for parts in mine]
        # The last round may have no bundle for this process to read.
        ranks = [
            rank
            for rank, wants in enumerate(group.collect(wanted))
            if group.rank < len(wants) and wants[group.rank]
        ]
        received = group.exchange(_parcels(turn[group.rank] if ranks else [], group, ranks))
        for parts, parcel in itertools.compress(zip(mine, received, strict=False), wanted):
            for part in parts:
                ledger.write(*part, carve(parcel, *part))
                parcel = parcel[buffer_bytes(*part) :]
        yield sum(buffer_bytes(*piece) for bundle in turn for piece in bundle)


def _parts_for(bundle: list[Piece], group: Group, rank: int) -> list[Piece]:
    parts = ((item, block.within(_owned_shards(item, group, rank))) for item, block in bundle)
    return [(item, part) for item, part in parts if part]


def _parcels(bundle: list[Piece], group: Group, ranks: list[int]) -> list[np.ndarray]:
    """Read the blocks, and pack for each of `ranks` its parts of them."""
    sizes = {
        rank: sum(buffer_bytes(*part) for part in _parts_for(bundle, group, rank)) for rank in ranks
    }
    parcels = [np.empty(sizes.get(rank, 0), np.uint8) for rank in range(group.size)]
    free = list(parcels)
    for transfer, block in bundle:
        values, ids = read_block(transfer, block), block.ids()
        for rank in ranks:
            for part in _parts_for([(transfer, block)], group, rank):
                chosen = np.searchsorted(ids, part[1].ids())
                for array, out in zip(values, carve(free[rank], *part), strict=True):
                    np.take(array, chosen, axis=0, out=out, mode="clip")
                free[rank] = free[rank][buffer_bytes(*part) :]
    return parcels
