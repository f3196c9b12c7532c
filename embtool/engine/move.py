"""The streaming loop: read a block, write a block, on a few threads and any number of processes."""

import contextlib
import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from embtool.engine.group import Group
from embtool.engine.plan import (
    MOST_WORKERS,
    Transfer,
    block_bytes,
    thread_bytes,
    tile,
    worker_count,
)
from embtool.engine.run import Run
from embtool.layout.placement import Block
from embtool.rows.readers import RowReader, slowest
from embtool.rows.sharded import ShardedRows
from embtool.storage.journal import Journal
from embtool.storage.threads import concurrently
from embtool.units import ceil_div, round_up

_BUFFER_ALIGNMENT = 64
_MOST_BUNDLED = 256
_SYNC_SECONDS = 1.0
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
    writer = _Writer(transfers, journal)
    bundles = _bundled(_own_tasks(local, run), Task.memory, thread_bytes(run.memory))
    is_remote = slowest(reader for item in local for reader in item.readers).concurrency > 1
    workers = MOST_WORKERS if is_remote else worker_count()
    with contextlib.closing(_move_here(bundles, writer, ordered, workers)) as moved_here:
        between = _move_between(shared, run, writer)
        _report(itertools.chain(_group_progress(moved_here, group), between), run, work, total)


def run_tasks(
    tasks: Iterable["Task | Action"],
    run: Run,
    work: str,
    total: int,
    memory: int,
    ordered: bool = False,
) -> None:
    """Stream this process's tasks, a thread taking `memory` at a time. All processes call it."""
    bundles = _bundled(tasks, lambda task: task.memory(), memory)
    moving = _move_here(bundles, _Writer((), None), ordered, MOST_WORKERS)
    with contextlib.closing(moving):
        _report(_group_progress(moving, run.group), run, work, total)
    run.report(work, total, total)


def _report(amounts: Iterable[int], run: Run, work: str, total: int) -> None:
    run.report(work, 0, total)
    for done in itertools.accumulate(amounts):
        run.report(work, min(done, total), total)


@dataclass(frozen=True)
class Task:
    """One block of one transfer."""

    transfer: Transfer
    block: Block

    @cached_property
    def rows(self) -> int:
        return len(self.block)

    @property
    def readers(self) -> Sequence[RowReader]:
        return self.transfer.readers

    def buffer_bytes(self) -> int:
        return sum(_room(self.rows, reader) for reader in self.readers)

    def memory(self) -> int:
        return self.rows * self.transfer.row_cost

    def read(self, values: list[np.ndarray]) -> None:
        if (id_range := self.block.id_range) is not None:
            for reader, out in zip(self.transfer.readers, values, strict=True):
                reader.read(id_range.start, out)
        else:
            ids = self.block.ids()
            for reader, out in zip(self.transfer.readers, values, strict=True):
                reader.gather(ids, out)

    def write(self, values: list[np.ndarray]) -> None:
        self.transfer.write(self.block, values)


class ShardTask(Task):
    """A block of one shard, which is made of whole shards of every reader."""

    def read(self, values: list[np.ndarray]) -> None:
        placement, (shard,) = self.block.placement, self.block.shards
        first_id = int(placement.id_at(shard, self.block.rows.start))
        for reader, out in zip(self.transfer.readers, values, strict=True):
            assert isinstance(reader, ShardedRows)
            reader.read_every(first_id, placement.shards, out)


def _tasks(transfer: Transfer, blocks: Iterable[Block]) -> Iterator[Task]:
    kind = ShardTask if transfer.is_by_shard else Task
    return (kind(transfer, block) for block in blocks)


@dataclass(frozen=True)
class Action:
    """Something to do between the writes of ordered tasks. It reads nothing."""

    call: Callable[[], object]
    rows = 0
    readers = ()

    def buffer_bytes(self) -> int:
        return 0

    def memory(self) -> int:
        return 0

    def read(self, values: list[np.ndarray]) -> None:
        pass

    def write(self, values: list[np.ndarray]) -> None:
        self.call()


# Tasks that share a buffer and a turn on a thread, as those of small tables do.
_Bundle = Sequence[Task | Action]
_TaskValues = tuple[Task | Action, list[np.ndarray]]
_T = TypeVar("_T", bound=Task | Action)


def _room(rows: int, reader: RowReader) -> int:
    """The room that a reader's rows take in a buffer."""
    return round_up(rows * reader.row_type.nbytes, _BUFFER_ALIGNMENT)


def _buffer_bytes(bundle: _Bundle) -> int:
    return sum(task.buffer_bytes() for task in bundle)


def _split_buffer(buffer: np.ndarray, bundle: _Bundle) -> Iterator[_TaskValues]:
    """Yield each task with an array for each of its readers. They lie back to back in `buffer`."""
    for task in bundle:
        values, rows = [], task.rows
        for reader in task.readers:
            flat = buffer[: rows * reader.row_type.nbytes].view(reader.row_type.dtype)
            values.append(flat.reshape(rows, *reader.row_type.shape))
            buffer = buffer[_room(rows, reader) :]
        yield task, values


def _bundled(
    tasks: Iterable[_T], size_of: Callable[[_T], int], most_bytes: int
) -> Iterator[list[_T]]:
    bundle: list[_T] = []
    size = 0
    for task in tasks:
        task_size = size_of(task)
        if bundle and (size + task_size > most_bytes or len(bundle) == _MOST_BUNDLED):
            yield bundle
            bundle, size = [], 0
        bundle.append(task)
        size += task_size
    if bundle:
        yield bundle


class _Writer:
    """Writes blocks, and records them in the journal if there is one."""

    def __init__(self, transfers: Sequence[Transfer], journal: Journal | None) -> None:
        self._numbers = {id(transfer): number for number, transfer in enumerate(transfers)}
        self._journal = journal

    def _name(self, task: Task | Action) -> str:
        assert isinstance(task, Task)
        return f"{self._numbers[id(task.transfer)]} {task.block.shards} {task.block.rows}"

    def is_written(self, task: Task | Action) -> bool:
        return self._journal is not None and self._journal.has_finished(self._name(task))

    def write(self, blocks: Iterable[_TaskValues]) -> None:
        journal = self._journal
        for task, values in blocks:
            with journal.doing(self._name(task)) if journal else contextlib.nullcontext():
                task.write(values)


def _move_here(
    bundles: Iterable[_Bundle], writer: _Writer, ordered: bool, workers: int
) -> Generator[int, None, None]:
    """Yield the bytes of each bundle as it ends. No thread outlives a failure."""
    running: dict[Future[list[_TaskValues]], tuple[np.ndarray, int]] = {}  # The oldest first.

    def on_thread(bundle: _Bundle, buffer: np.ndarray) -> list[_TaskValues]:
        """Returns the blocks that are left for the calling thread to write."""
        unwritten = [task for task in bundle if not writer.is_written(task)]
        blocks = list(_split_buffer(buffer, unwritten))
        costs = slowest(reader for task in unwritten for reader in task.readers)
        concurrently(costs, lambda item: item[0].read(item[1]), blocks)
        if ordered:
            return blocks
        writer.write(blocks)
        return []

    def end_one() -> tuple[np.ndarray, int]:
        """Wait for a bundle, and return its buffer and its size."""
        ended = running if ordered else wait(running, return_when=FIRST_COMPLETED).done
        future = next(item for item in running if item in ended)
        if future.exception():  # Of several faults, the one in the earliest rows is reported.
            future = next(item for item in running if item.exception())
        writer.write(future.result())
        return running.pop(future)

    with ThreadPoolExecutor(workers, "embtool") as pool:
        for bundle in bundles:
            size, buffer = _buffer_bytes(bundle), np.empty(0, np.uint8)
            if len(running) == workers:
                buffer, moved = end_one()
                yield moved
            if len(buffer) < size:
                buffer = np.empty(size, np.uint8)
            running[pool.submit(on_thread, bundle, buffer)] = buffer, size
        while running:
            yield end_one()[1]


def _group_progress(moved: Iterator[int], group: Group) -> Iterator[int]:
    """Yield the bytes that all processes move. They sync each second, so a failure spreads soon."""
    interval = _SYNC_SECONDS if group.size > 1 else 0
    while True:
        mine, deadline = 0, time.monotonic() + interval
        while (size := next(moved, None)) is not None:
            mine += size
            if time.monotonic() >= deadline:
                break
        reports = group.collect((mine, size is None))
        yield sum(theirs for theirs, _ in reports)
        if all(finished for _, finished in reports):
            return


def _owned_shards(transfer: Transfer, group: Group, rank: int) -> range:
    files, per_file = group.share(transfer.files, rank), transfer.placement.shards // transfer.files
    wanted = transfer.wanted_shards
    return range(max(files.start * per_file, wanted.start), min(files.stop * per_file, wanted.stop))


def _own_tasks(transfers: Sequence[Transfer], run: Run) -> Iterator[Task]:
    """The blocks of this process's files, and its turns at the blocks that have no owner."""
    group, turns = run.group, itertools.count()
    for transfer in transfers:
        if transfer.files:
            shards = _owned_shards(transfer, group, group.rank)
            yield from _tasks(transfer, tile(transfer, run.memory, shards).blocks(shards))
        else:
            for task in _shared_tasks(transfer, run):
                if next(turns) % group.size == group.rank:
                    yield task


def _shared_tasks(transfer: Transfer, run: Run) -> Iterator[Task]:
    least = _BLOCKS_PER_PROCESS * run.group.size if run.group.size > 1 else 1
    tiling = tile(transfer, _fair_memory(transfer, run), least=least)
    # Take blocks across the shards, so that each round has some for every owner.
    return _tasks(transfer, tiling.blocks(transfer.wanted_shards, across=True))


def _fair_memory(transfer: Transfer, run: Run) -> int:
    """With fewer files than processes, an owner receives the blocks of several readers at once."""
    return run.memory // ceil_div(run.group.size, transfer.files or run.group.size)


def _needs_exchange(transfer: Transfer, group: Group) -> bool:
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


def _move_between(transfers: Sequence[Transfer], run: Run, writer: _Writer) -> Iterator[int]:
    """In each round, every process reads other blocks and sends each owner its shards of them."""
    group = run.group
    tasks = (task for transfer in transfers for task in _shared_tasks(transfer, run))
    fair_share = sum(item.nbytes for item in transfers) // (_BLOCKS_PER_PROCESS * group.size)
    memory = min((_fair_memory(item, run) for item in transfers), default=0)
    bundles = _bundled(tasks, Task.buffer_bytes, min(block_bytes(memory), fair_share))
    while turn := list(itertools.islice(bundles, group.size)):
        mine = [_owned_parts(bundle, group, group.rank) for bundle in turn]
        wanted = [not all(map(writer.is_written, parts)) for parts in mine]
        # The last round may have no bundle for this process to read.
        ranks = [
            rank
            for rank, wants in enumerate(group.collect(wanted))
            if group.rank < len(wants) and wants[group.rank]
        ]
        received = group.exchange(_parcels(turn[group.rank] if ranks else [], group, ranks))
        for parts, parcel in itertools.compress(zip(mine, received, strict=False), wanted):
            writer.write(_split_buffer(parcel, parts))
        yield sum(map(_buffer_bytes, turn))


def _owned_parts(bundle: Sequence[Task], group: Group, rank: int) -> list[Task]:
    """What lies in the files of `rank` of each of these blocks."""
    return [
        Task(task.transfer, part)
        for task in bundle
        if (part := task.block.within(_owned_shards(task.transfer, group, rank)))
    ]


def _parcels(bundle: Sequence[Task], group: Group, ranks: list[int]) -> list[np.ndarray]:
    """Read the blocks, and pack for each of `ranks` its parts of them."""
    sizes = {rank: _buffer_bytes(_owned_parts(bundle, group, rank)) for rank in ranks}
    parcels = [np.empty(sizes.get(rank, 0), np.uint8) for rank in range(group.size)]
    free = list(parcels)
    for task in bundle:
        values = [reader.row_type.empty(task.rows) for reader in task.transfer.readers]
        task.read(values)
        ids = task.block.ids()
        for rank in ranks:
            for part in _owned_parts([task], group, rank):
                ((_, outs),) = _split_buffer(free[rank], [part])
                chosen = np.searchsorted(ids, part.block.ids())
                for array, out in zip(values, outs, strict=True):
                    np.take(array, chosen, axis=0, out=out, mode="clip")
                free[rank] = free[rank][part.buffer_bytes() :]
    return parcels
