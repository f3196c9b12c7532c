"""Moving rows into a store that takes each file front to back, such as a bucket."""

import functools
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import replace

from embtool.engine.move import Action, ShardTask, Task, run_tasks
from embtool.engine.ordering import FileOrder, SharedFiles, Wave, block_memory
from embtool.engine.plan import Transfer
from embtool.engine.regrouping import RegroupedRows, first_pass
from embtool.engine.run import Run
from embtool.rows.readers import RowReader
from embtool.storage.interface import Key
from embtool.storage.journal import FinishedFiles
from embtool.storage.location import Location
from embtool.storage.threads import concurrently

_WAVES_COMPLETING = 4


def move_in_order(
    order: FileOrder, run: Run, temporary: Location, finished: FinishedFiles | None
) -> None:
    """Carry out this process's part of the plan, and complete each file once it is full.

    temporary: the folder for the objects of a first pass, which the caller removes.
    finished: files that an earlier attempt completed are kept, and new ones are recorded.
    """
    group, memory = run.group, block_memory(run.memory)
    group.agree("plan of the work (is --memory the same?)", [vars(order.plan()), memory])
    waves = {
        files: [
            wave
            for wave in files.waves[group.rank]
            if not (finished and finished.keep(_paths(files, wave)))
        ]
        for files in order.groups
    }
    if finished:  # The chief publishes, so it must know what every process has kept.
        kept = group.collect([str(path.key) for path in finished.kept])
        for key in itertools.chain(*kept[1:]) if group.is_chief else ():
            temporary.at(Key(key)).keep()
    # How many files each process has left to write in each group.
    left = group.collect([sum(map(len, waves[files])) for files in order.groups])
    totals = dict(zip(order.groups, map(sum, zip(*left, strict=True)), strict=True))
    readers: dict[int, list[RowReader]] = {}
    regrouped = []
    for number, route in enumerate(order.routes):
        reader = route.reader
        if route.first_pass and totals[route.files]:
            regrouped.append(reader := RegroupedRows(route, temporary / str(number)))
        readers.setdefault(id(route.transfer), []).append(reader)
    if regrouped:
        total = sum(reader.rows * reader.row_type.nbytes for reader in regrouped)
        run_tasks(first_pass(regrouped, group), run, "regrouping", total, 2 * memory)
        for item in regrouped:
            item.share_ranges(group)

    # A file that later transfers add to stays open until the last of them.
    last_user = {
        path: files
        for files in order.groups
        for wave in waves[files]
        for path in _paths(files, wave)
    }

    all_waves = list(itertools.chain(*waves.values()))
    final = all_waves[-1] if all_waves and group.size == 1 else None

    def tasks(completer: _Completer) -> Iterator[Task | Action]:
        for files in order.groups:
            transfers = {id(it): replace(it, readers=readers[id(it)]) for it in files.transfers}
            for wave in waves[files]:
                yield from _tasks_of(files, wave, transfers)
                full = [path for path in _paths(files, wave) if last_user[path] is files]
                held, is_last = len(full) * files.held_bytes, wave is final
                yield Action(functools.partial(completer.start, full, held, is_last=is_last))
        yield Action(completer.wait)

    total = sum(files.file_bytes * count for files, count in totals.items())
    with ThreadPoolExecutor(_WAVES_COMPLETING, "embtool") as threads:
        completer = _Completer(threads, finished, 2 * memory)
        run_tasks(tasks(completer), run, "writing", total, memory, ordered=True)


class _Completer:
    """Completes a wave's files, which takes several round trips, while the next waves are written.

    memory: how much the files that are not yet complete may hold beside the next wave's.
    """

    def __init__(self, threads: Executor, finished: FinishedFiles | None, memory: int) -> None:
        self._threads, self._finished, self._memory = threads, finished, memory
        self._running: deque[tuple[Future[None], int]] = deque()

    def start(self, paths: Sequence[Location], held: int, *, is_last: bool) -> None:
        """is_last: no process has another wave to start."""
        if paths:
            # The journal is removed as soon as all waves are complete.
            is_noted = not (is_last and all(future.done() for future, _ in self._running))
            self._running.append((self._threads.submit(self._complete, paths, is_noted), held))
        while self._running and (self._is_full() or self._running[0][0].done()):
            self._running.popleft()[0].result()

    def _is_full(self) -> bool:
        held = sum(size for _, size in self._running)
        return held > self._memory or len(self._running) > _WAVES_COMPLETING

    def wait(self) -> None:
        while self._running:
            self._running.popleft()[0].result()

    def _complete(self, paths: Sequence[Location], is_noted: bool) -> None:
        tags = concurrently(paths[0].store.costs, Location.sync, paths)
        if self._finished and is_noted:
            self._finished.record(dict(zip(paths, tags, strict=True)))


def _paths(files: SharedFiles, wave: Wave) -> list[Location]:
    path = files.transfers[0].path
    return [path(number) for number in wave] if path else []


def _tasks_of(
    files: SharedFiles, wave: Wave, transfers: dict[int, Transfer]
) -> Iterator[Task | Action]:
    for stack in files.stacks:
        for shards in files.columns(stack, wave):
            for transfer in (transfers[id(item)] for item in stack):
                kind = ShardTask if len(shards) == 1 and files.is_read_in_slabs(transfer) else Task
                yield from (kind(transfer, block) for block in files.blocks(transfer, shards))
                if transfer.pad:
                    yield Action(functools.partial(transfer.pad, shards))
