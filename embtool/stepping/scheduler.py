"""Scheduling a stream of steps as few passes over their tables. No table's row is touched here."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass

from embtool.gradients.steps import Dense, Sparse, Step
from embtool.stepping.runs import SortedRun
from embtool.storage.scratch import Scratch, free_scratch_bytes

_BYTES_PER_SPARSE = 1024  # Its Python objects.
_SORTING_BYTES = 32  # For each gradient row: its id before and after, its order and its step.
_RUNS_PER_BUDGET = 64
_MOST_FULL_STEPS = 32  # Each may hold a file open.
# Every range visits every run and every step, which must cost less than reading its rows does.
_ROWS_PER_RUN, _ROWS_PER_STEP = 128, 32
_LEAST_VISITS = 32 * _ROWS_PER_RUN


@dataclass(frozen=True)
class Profile:
    """What scheduling needs to know of a table.

    row_cost: the memory that a pass takes for each row of a range.
    is_lazy: whether a sparse step touches only the rows that have gradients.
    """

    table_bytes: int
    row_cost: int
    is_lazy: bool


@dataclass(frozen=True)
class SparsePass:
    """Steps on one table. Each range of `range_rows` touched rows takes all of them in its turn.

    batches: in the order of their steps, which count from 0. No step is in two of them.
    """

    table: str
    steps: int
    batches: list[list[SortedRun]]
    range_rows: int


FullStep = Dense | list[SortedRun]


@dataclass(frozen=True)
class FullPass:
    """For each of some tables, steps on all of its rows. One rewrite takes them all."""

    steps: Mapping[str, list[FullStep]]


Work = SparsePass | FullPass


class Scheduler:
    """Holds steps back for as long as that saves work, and keeps each table's in order.

    Sparse steps wait in an eighth of the memory, and beyond that in scratch. Steps on all rows
    (dense ones, and all of an optimizer that is not lazy) wait on disk. A table has steps of only
    one kind waiting.
    """

    def __init__(self, memory: int, profile: Callable[[str], Profile]) -> None:
        self.step_counts: Counter[str] = Counter()
        self._memory = memory
        self._profile = profile
        self._thread = ThreadPoolExecutor(1, "embtool")
        self._sparse = _SparseSteps(memory, self._thread)
        self._full: defaultdict[str, list[FullStep]] = defaultdict(list)

    def schedule(self, steps: Iterable[Step]) -> Generator[Work, None, None]:
        """Yield the work for these steps. Each must be done before the next is asked for."""
        with self._thread:
            for step in steps:
                yield from self._read(step)
            yield from self._sparse_passes()
            yield from self._full_pass()

    def _read(self, step: Step) -> Iterator[Work]:
        profiles: dict[str, Profile] = {}
        eager: defaultdict[str, list[SortedRun]] = defaultdict(list)
        scratch, must_apply_now = Scratch(), False
        for item in step:
            profile = profiles[item.table] = self._profile(item.table)
            if isinstance(item, Dense):
                if item.table in self._sparse.backlogs:
                    yield self._sparse.release(item.table)
                self._full[item.table].append(item)
                must_apply_now |= item.must_apply_now
            elif profile.is_lazy:
                if item.table in self._full:
                    yield from self._full_pass()
                self._sparse.add(item, profile)
            else:
                eager[item.table].append(run := SortedRun([(0, item)]))
                run.move_to(scratch)
        self.step_counts.update(list(profiles))
        for name, runs in eager.items():
            self._full[name].append(runs)
        self._sparse.end_step(profiles)
        if self._sparse.is_due(profiles):
            yield from self._sparse_passes()
        waiting = max((len(self._full.get(name, ())) for name in profiles), default=0)
        if must_apply_now or waiting >= _MOST_FULL_STEPS:
            yield from self._full_pass()

    def _sparse_passes(self) -> Iterator[Work]:
        passes = deque(map(self._sparse.release, list(self._sparse.backlogs)))
        self._sparse = _SparseSteps(self._memory, self._thread)
        while passes:
            yield passes.popleft()

    def _full_pass(self) -> Iterator[Work]:
        if self._full:
            self._sparse.spill()  # A rewrite needs the whole budget.
            self._sparse.wait()
            waiting, self._full = self._full, defaultdict(list)
            yield FullPass(waiting)


class _SparseSteps:
    """The sparse steps that wait. All tables share one allowance of memory and one scratch file."""

    def __init__(self, memory: int, thread: Executor) -> None:
        self.backlogs: dict[str, _Backlog] = {}
        self._memory = memory
        self._allowance = memory // 8
        self._thread = thread
        self._scratch = Scratch()
        self._spilling: Future[None] | None = None
        self._table_bytes = 0
        self._bytes = 0
        self._bytes_in_memory = 0

    def add(self, item: Sparse, profile: Profile) -> None:
        if item.table not in self.backlogs:
            self.backlogs[item.table] = _Backlog(profile, self._memory)
            self._table_bytes += profile.table_bytes
        size = _BYTES_PER_SPARSE + item.gradients.nbytes + len(item.ids) * _SORTING_BYTES
        self.backlogs[item.table].add(item, size)
        self._bytes += size
        self._bytes_in_memory += size
        if self._bytes_in_memory > self._allowance:
            self.spill()

    def end_step(self, names: Iterable[str]) -> None:
        for name in self.backlogs.keys() & names:
            self.backlogs[name].end_step()

    def is_due(self, names: Iterable[str]) -> bool:
        """Whether waiting for more steps would cost more than a pass, or would fill the disk."""
        if self._bytes <= self._allowance // 2:
            return False
        is_long = any(self.backlogs[name].is_long for name in self.backlogs.keys() & names)
        return is_long or self._bytes > min(self._table_bytes, free_scratch_bytes())

    def spill(self) -> None:
        """Move all that is in memory to scratch, on a thread, while more gradients are read."""
        runs = [run for backlog in self.backlogs.values() for run in backlog.take_new_runs()]
        self._bytes_in_memory = 0
        self.wait()
        self._spilling = self._thread.submit(self._move, runs)

    def _move(self, runs: list[SortedRun]) -> None:
        for run in runs:
            run.move_to(self._scratch)

    def wait(self) -> None:
        if self._spilling:
            self._spilling.result()

    def release(self, name: str) -> SparsePass:
        """The pass for a table that is not in the middle of a step."""
        self.wait()
        backlog = self.backlogs.pop(name)
        self._table_bytes -= backlog.profile.table_bytes
        backlog.end_batch()
        return SparsePass(name, backlog.steps, backlog.batches, backlog.range_rows)


class _Backlog:
    """One table's sparse steps. Small ones share a run, and a large one has several."""

    def __init__(self, profile: Profile, memory: int) -> None:
        self.profile = profile
        self.steps = 0
        self.batches: list[list[SortedRun]] = []
        # Ranges get the memory that reading leaves. A power of two needs no padding.
        self.range_rows = 1 << max(1, memory * 3 // 4 // profile.row_cost).bit_length() - 1
        self._run_bytes = memory // _RUNS_PER_BUDGET
        self._pieces: list[tuple[int, Sparse]] = []
        self._piece_bytes = 0
        self._batch: list[SortedRun] = []
        self._new_runs: list[SortedRun] = []
        self._run_count = 0

    @property
    def is_long(self) -> bool:
        visits = self._run_count * _ROWS_PER_RUN + self.steps * _ROWS_PER_STEP
        return visits >= max(self.range_rows, _LEAST_VISITS)

    def add(self, item: Sparse, size: int) -> None:
        self._pieces.append((self.steps, item))
        self._piece_bytes += size
        if self._piece_bytes >= self._run_bytes:
            self._end_run()

    def end_step(self) -> None:
        self.steps += 1
        if self._batch:
            self.end_batch()

    def end_batch(self) -> None:
        self._end_run()
        if self._batch:
            self.batches.append(self._batch)
            self._batch = []

    def take_new_runs(self) -> list[SortedRun]:
        """All gradients that have come since the last call."""
        self._end_run()
        runs, self._new_runs = self._new_runs, []
        return runs

    def _end_run(self) -> None:
        if self._pieces:
            run = SortedRun(self._pieces)
            self._batch.append(run)
            self._new_runs.append(run)
            self._run_count += 1
            self._pieces, self._piece_bytes = [], 0
