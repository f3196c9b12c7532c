"""The streaming loop: read a block, write a block, on a few threads and any number of processes."""

import contextlib
import itertools
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from embtool.engine.pieces import Ledger, Piece, buffer_bytes, bundled, read_block
from embtool.engine.plan import Transfer, block_bytes, worker_count
from embtool.engine.run import Run
from embtool.engine.sharing import group_progress, move_between, needs_exchange, own_pieces
from embtool.storage.journal import Journal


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
    local = [transfer for transfer in transfers if not needs_exchange(transfer, group)]
    shared = [transfer for transfer in transfers if needs_exchange(transfer, group)]
    run.report(work, 0, total)
    done, ledger = 0, Ledger(transfers, journal)
    with contextlib.closing(
        _move_here(own_pieces(local, run), run.memory, ordered, ledger)
    ) as tasks:
        for moved in itertools.chain(
            group_progress(tasks, group), move_between(shared, run, ledger)
        ):
            done += moved
            run.report(work, min(done, total), total)


class _Task:
    """Blocks that share a buffer and a turn on a thread, as small tables do."""

    def __init__(self, pieces: list[Piece], spare: np.ndarray | None, ledger: Ledger) -> None:
        self._pieces = pieces
        self._ledger = ledger
        self._values: list[tuple[Piece, list[np.ndarray]]] = []
        self.size = sum(buffer_bytes(*piece) for piece in pieces)
        self.buffer = (
            np.empty(self.size, np.uint8) if spare is None or len(spare) < self.size else spare
        )

    def read(self) -> None:
        free = self.buffer
        for piece in self._pieces:
            if not self._ledger.is_written(*piece):
                self._values.append((piece, read_block(*piece, free)))
                free = free[buffer_bytes(*piece) :]

    def write(self) -> None:
        for piece, values in self._values:
            self._ledger.write(*piece, values)

    def read_and_write(self) -> None:
        self.read()
        self.write()


def _move_here(
    pieces: Iterable[Piece], memory: int, ordered: bool, ledger: Ledger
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
        for bundle in bundled(pieces, block_bytes(memory)):
            spare = None
            if len(running) == workers:
                finished = finish_oldest()
                spare = finished.buffer
                yield finished.size
            task = _Task(bundle, spare, ledger)
            running.append((task, pool.submit(task.read if ordered else task.read_and_write)))
        while running:
            yield finish_oldest().size
