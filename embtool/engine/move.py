"""The streaming loop: read a block, write a block, on a few threads and any number of processes."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from embtool.core.placement import Block
from embtool.core.sizes import round_up
from embtool.engine.group import Group
from embtool.engine.plan import Transfer, block_bytes, tile, worker_count
from embtool.engine.run import Run
from embtool.storage.journal import Journal

Piece = tuple[Transfer, Block]
_BUFFER_ALIGNMENT = 64
_MOST_PIECES = 256
_MEETING_SECONDS = 1.0
_BLOCKS_PER_PROCESS = 4  # So that processes finish at about the same time.


def move(
    transfers: Sequence[Transfer],
    run: Run,
    work: str,
    ordered: bool = False,
    journal: Journal | None = None,
) -> None:
    """Stream every transfer. Each process of the group does its part.

    If `ordered`, blocks are written one at a time, in order, by the calling thread. Blocks that
    the `journal` shows to be written already are skipped.
    """
    group, transfers = run.group, [transfer for transfer in transfers if transfer.nbytes]
    assert not (ordered and group.size > 1)
    total = sum(transfer.nbytes for transfer in transfers)
    group.agree("size of the work", total)
    local = [transfer for transfer in transfers if not _needs_exchange(transfer, group)]
    shared = [transfer for transfer in transfers if _needs_exchange(transfer, group)]
    run.report(work, 0, total)
    done, ledger = 0, _Ledger(transfers, journal)
    with contextlib.closing(
        _move_here(_own_pieces(local, run), run.memory, ordered, ledger)
    ) as tasks:
        for moved in itertools.chain(_everyones(tasks, group), _move_between(shared, run, ledger)):
            done += moved
            run.report(work, min(done, total), total)


def _everyones(moved: Iterator[int], group: Group) -> Iterator[int]:
    """The bytes that all processes move. Meeting now and then also spreads a failure soon."""
    while True:
        mine, deadline = 0, time.monotonic() + _MEETING_SECONDS * (group.size > 1)
        while (size := next(moved, None)) is not None:
            mine += size
            if time.monotonic() >= deadline:
                break
        reports = group.collect([mine, size is None])
        yield sum(theirs for theirs, _ in reports)
        if all(finished for _, finished in reports):
            return


def read_block(
    transfer: Transfer, block: Block, buffer: np.ndarray | None = None
) -> list[np.ndarray]:
    """The block's rows from each reader, in `buffer` if there is one."""
    values = _carve(_new_buffer(transfer, block) if buffer is None else buffer, transfer, block)
    if (run := block.id_range) is not None:
        for reader, out in zip(transfer.readers, values, strict=True):
            reader.read(run.start, out)
    else:
        ids = block.ids()
        for reader, out in zip(transfer.readers, values, strict=True):
            reader.gather(ids, out)
    return values


def _buffer_bytes(transfer: Transfer, block: Block) -> int:
    rows = len(block)
    return sum(
        round_up(rows * item.row_type.nbytes, _BUFFER_ALIGNMENT) for item in transfer.readers
    )


def _new_buffer(transfer: Transfer, block: Block) -> np.ndarray:
    return np.empty(_buffer_bytes(transfer, block), np.uint8)


def _carve(buffer: np.ndarray, transfer: Transfer, block: Block) -> list[np.ndarray]:
    values, start, rows = [], 0, len(block)
    for reader in transfer.readers:
        size = rows * reader.row_type.nbytes
        flat = buffer[start : start + size].view(reader.row_type.dtype)
        values.append(flat.reshape(rows, *reader.row_type.shape))
        start += round_up(size, _BUFFER_ALIGNMENT)
    return values


class _Ledger:
    """Writes blocks, keeping the journal if there is one."""

    def __init__(self, transfers: Sequence[Transfer], journal: Journal | None) -> None:
        self._numbers = {id(transfer): number for number, transfer in enumerate(transfers)}
        self.journal = journal

    def _name(self, transfer: Transfer, block: Block) -> str:
        return f"{self._numbers[id(transfer)]} {block.shards} {block.rows}"

    def is_written(self, transfer: Transfer, block: Block) -> bool:
        return self.journal is not None and self.journal.has_finished(self._name(transfer, block))

    def write(self, transfer: Transfer, block: Block, values: list[np.ndarray]) -> None:
        journal = self.journal
        with journal.doing(self._name(transfer, block)) if journal else contextlib.nullcontext():
            transfer.write(block, values)


class _Task:
    """Blocks that share a buffer and a turn on a thread, as small tables do."""

    def __init__(self, pieces: list[Piece], spare: np.ndarray | None, ledger: _Ledger) -> None:
        self._pieces = pieces
        self._ledger = ledger
        self._values: list[tuple[Piece, list[np.ndarray]]] = []
        self.size = sum(_buffer_bytes(*piece) for piece in pieces)
        self.buffer = (
            np.empty(self.size, np.uint8) if spare is None or len(spare) < self.size else spare
        )

    def read(self) -> None:
        free = self.buffer
        for piece in self._pieces:
            if not self._ledger.is_written(*piece):
                self._values.append((piece, read_block(*piece, free)))
                free = free[_buffer_bytes(*piece) :]

    def write(self) -> None:
        for piece, values in self._values:
            self._ledger.write(*piece, values)

    def read_and_write(self) -> None:
        self.read()
        self.write()


def _bundles(pieces: Iterable[Piece], most_bytes: int) -> Iterator[list[Piece]]:
    bundle: list[Piece] = []
    size = 0
    for piece in pieces:
        piece_size = _buffer_bytes(*piece)
        if bundle and (size + piece_size > most_bytes or len(bundle) == _MOST_PIECES):
            yield bundle
            bundle, size = [], 0
        bundle.append(piece)
        size += piece_size
    if bundle:
        yield bundle


def _move_here(
    pieces: Iterable[Piece], memory: int, ordered: bool, ledger: _Ledger
) -> Generator[int, None, None]:
    """Yields the bytes of each task as it ends. No thread outlives a failure."""
    workers = worker_count()
    running: deque[tuple[_Task, Future[None]]] = deque()

    def finish_oldest() -> _Task:
        task, future = running.popleft()
        future.result()
        if ordered:
            task.write()
        return task

    with ThreadPoolExecutor(workers, "embtool") as pool:
        for bundle in _bundles(pieces, block_bytes(memory)):
            spare = None
            if len(running) == workers:
                finished = finish_oldest()
                spare = finished.buffer
                yield finished.size
            task = _Task(bundle, spare, ledger)
            running.append((task, pool.submit(task.read if ordered else task.read_and_write)))
        while running:
            yield finish_oldest().size


def _owned_shards(transfer: Transfer, group: Group, rank: int) -> range:
    files, per_file = group.share(transfer.files, rank), transfer.placement.shards // transfer.files
    wanted = transfer.wanted_shards
    return range(max(files.start * per_file, wanted.start), min(files.stop * per_file, wanted.stop))


def _own_pieces(transfers: Sequence[Transfer], run: Run) -> Iterator[Piece]:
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
    return tile(transfer, run.memory, least=least).blocks(transfer.wanted_shards)


def _needs_exchange(transfer: Transfer, group: Group) -> bool:
    """Whether owners who read for themselves would each read the others' rows too."""
    placement = transfer.placement
    if group.size == 1 or transfer.files < 2 or not placement.interleaved:
        return False
    if any(reader.unpacks for reader in transfer.readers):  # A run of ids would touch every part.
        return False
    sources = [reader.placement for reader in transfer.readers]
    return not all(
        source and source.interleaved and source.shards % placement.shards == 0
        for source in sources
    )


def _move_between(transfers: Sequence[Transfer], run: Run, ledger: _Ledger) -> Iterator[int]:
    """In each round, every process reads other blocks and sends each owner its shards of them."""
    group = run.group
    pieces = ((item, block) for item in transfers for block in _shared_blocks(item, run))
    fair_share = sum(item.nbytes for item in transfers) // (_BLOCKS_PER_PROCESS * group.size)
    bundles = _bundles(pieces, min(block_bytes(run.memory), fair_share))
    while turn := list(itertools.islice(bundles, group.size)):
        mine = [_parts_for(bundle, group, group.rank) for bundle in turn]
        wanted = [not all(ledger.is_written(*part) for part in parts) for parts in mine]
        everyone = group.collect(wanted)
        ranks = [rank for rank, theirs in enumerate(everyone) if any(theirs[group.rank :][:1])]
        received = group.exchange(_parcels(turn[group.rank] if ranks else [], group, ranks))
        for parts, parcel in itertools.compress(zip(mine, received, strict=False), wanted):
            for part in parts:
                ledger.write(*part, _carve(parcel, *part))
                parcel = parcel[_buffer_bytes(*part) :]
        yield sum(_buffer_bytes(*piece) for bundle in turn for piece in bundle)


def _parts_for(bundle: list[Piece], group: Group, rank: int) -> list[Piece]:
    parts = ((item, block.within(_owned_shards(item, group, rank))) for item, block in bundle)
    return [(item, part) for item, part in parts if part]


def _parcels(bundle: list[Piece], group: Group, ranks: list[int]) -> list[np.ndarray]:
    """Read the blocks, and pack for each of `ranks` its parts of them."""
    sizes = {
        rank: sum(_buffer_bytes(*part) for part in _parts_for(bundle, group, rank))
        for rank in ranks
    }
    parcels = [np.empty(sizes.get(rank, 0), np.uint8) for rank in range(group.size)]
    free = list(parcels)
    for transfer, block in bundle:
        values, ids = read_block(transfer, block), block.ids()
        for rank in ranks:
            for part in _parts_for([(transfer, block)], group, rank):
                chosen = np.searchsorted(ids, part[1].ids())
                for array, out in zip(values, _carve(free[rank], *part), strict=True):
                    np.take(array, chosen, axis=0, out=out, mode="clip")
                free[rank] = free[rank][_buffer_bytes(*part) :]
    return parcels
