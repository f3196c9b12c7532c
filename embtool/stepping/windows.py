"""Scheduling a stream of steps as work that fits the memory budget. No row is touched here."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from embtool.gradients.steps import Dense, Sparse, Step
from embtool.stepping.spill import Spill
from embtool.tables.ids import distinct

_BYTES_PER_SPARSE = 1024  # Its Python objects.
_SORTING_BYTES = 40  # For each gradient row, while its window's ids are sorted.
_USABLE = 0.75  # Of the budget. The rest is for reading gradients and merging deltas.
_WORTH_WAITING = 0.9  # Of the usable budget. A window that is fuller is not counted again.
_MOST_FULL_STEPS = 32  # Each may hold a file open.


@dataclass(frozen=True)
class Profile:
    """What scheduling needs to know of a table.

    row_cost: the memory that each distinct row of a window takes.
    is_lazy: whether a sparse step touches only the rows that have gradients.
    """

    rows: int
    row_cost: int
    is_lazy: bool


@dataclass(frozen=True)
class SparseWindow:
    """Steps on one table that fit in memory together, so their rows are read and written once."""

    table: str
    steps: list[list[Sparse]]


@dataclass(frozen=True)
class LargeStep:
    """One sparse step that does not fit in memory. It is taken `most_rows` rows at a time."""

    table: str
    gradients: Spill
    most_rows: int


@dataclass(frozen=True)
class FullPass:
    """For each of some tables, steps on all of its rows. One rewrite takes them all."""

    steps: Mapping[str, list[Dense | Spill]]


Work = SparseWindow | LargeStep | FullPass


class Windows:
    """Holds steps back for as long as they fit, and keeps each table's in order.

    Sparse steps wait in memory. Steps on all rows (dense ones, and all of an optimizer that is
    not lazy) wait on disk. A table has steps of only one kind waiting.

    new_spills: gives the place for one step's gradients that do not stay in memory, by table.
    """

    def __init__(
        self,
        memory: int,
        profile: Callable[[str], Profile],
        new_spills: Callable[[], defaultdict[str, Spill]],
    ) -> None:
        self.step_counts: Counter[str] = Counter()
        self._memory = int(memory * _USABLE)
        self._profile = profile
        self._new_spills = new_spills
        self._held = _Held(profile)
        self._full: defaultdict[str, list[Dense | Spill]] = defaultdict(list)

    def schedule(self, steps: Iterable[Step]) -> Iterator[Work]:
        """Yield the work for these steps. Each must be done before the next is asked for."""
        for step in steps:
            yield from self._read(step)
        yield from self._sparse_windows()
        yield from self._full_pass()

    def _read(self, step: Step) -> Iterator[Work]:
        spills, must_apply_now = self._new_spills(), False
        profiles: dict[str, Profile] = {}
        for item in step:
            profile = profiles[item.table] = self._profile(item.table)
            if isinstance(item, Dense):
                yield from self._hold_full(item.table, item)
                must_apply_now |= item.must_apply_now
            elif item.table in spills or not profile.is_lazy:
                spills[item.table].add(item)
            else:
                yield from self._hold_sparse(item, spills)
        self.step_counts.update(list(profiles))
        self._held.end_step(profiles)
        for name, spill in spills.items():
            if profiles[name].is_lazy:
                yield from self._sparse_windows()  # To free their memory.
                yield LargeStep(name, spill, max(1, self._memory // profiles[name].row_cost))
            else:
                yield from self._hold_full(name, spill)
        waiting = max((len(self._full.get(name, ())) for name in profiles), default=0)
        if must_apply_now or waiting >= _MOST_FULL_STEPS:
            yield from self._full_pass()

    def _hold_sparse(self, item: Sparse, spills: defaultdict[str, Spill]) -> Iterator[Work]:
        if item.table in self._full:
            yield from self._full_pass()
        self._held.add(item)
        if self._held.fits(self._memory):
            return
        yield from self._sparse_windows()
        if not self._held.fits(self._memory):  # The step being read is too large on its own.
            for name, table in self._release():
                while table.unfinished:
                    spills[name].add(table.unfinished.pop(0))

    def _hold_full(self, name: str, gradients: Dense | Spill) -> Iterator[Work]:
        if name in self._held.tables:
            yield from self._sparse_windows()
        self._full[name].append(gradients)

    def _sparse_windows(self) -> Iterator[Work]:
        """Yield the sparse steps that have been read to their end, and keep the rest."""
        for name, table in self._release():
            if table.steps:
                yield SparseWindow(name, table.steps)
            for item in table.unfinished:
                self._held.add(item)

    def _release(self) -> Iterable[tuple[str, "_HeldTable"]]:
        released, self._held = self._held, _Held(self._profile)
        return released.tables.items()

    def _full_pass(self) -> Iterator[Work]:
        if self._full:
            yield from self._sparse_windows()  # To free their memory.
            waiting, self._full = self._full, defaultdict(list)
            yield FullPass(waiting)


@dataclass
class _HeldTable:
    """One table's sparse steps that wait, and what has come of the step being read.

    ids: all that they touch. Until `count_distinct`, an id may be among them several times.
    """

    profile: Profile
    steps: list[list[Sparse]] = field(default_factory=list)
    unfinished: list[Sparse] = field(default_factory=list)
    ids: list[np.ndarray] = field(default_factory=list)
    id_count: int = 0
    is_counted: bool = False

    @property
    def working_bytes(self) -> int:
        return min(self.id_count, self.profile.rows) * self.profile.row_cost

    def add(self, item: Sparse) -> None:
        self.unfinished.append(item)
        self.ids.append(item.ids)
        self.id_count += len(item.ids)
        self.is_counted = False

    def count_distinct(self) -> None:
        if not self.is_counted:
            ids = distinct(np.concatenate(self.ids))
            self.ids, self.id_count, self.is_counted = [ids], len(ids), True


class _Held:
    """The sparse gradients in memory, and how much memory it would take to apply them."""

    def __init__(self, profile: Callable[[str], Profile]) -> None:
        self.tables: dict[str, _HeldTable] = {}
        self._profile = profile
        self._gradient_bytes = 0
        self._working_bytes = 0  # Of the largest table's window: they run one at a time.

    def add(self, item: Sparse) -> None:
        if item.table not in self.tables:
            self.tables[item.table] = _HeldTable(self._profile(item.table))
        table = self.tables[item.table]
        table.add(item)
        sorting_bytes = len(item.ids) * _SORTING_BYTES
        self._gradient_bytes += _BYTES_PER_SPARSE + item.gradients.nbytes + sorting_bytes
        self._working_bytes = max(self._working_bytes, table.working_bytes)

    def end_step(self, names: Iterable[str]) -> None:
        for name in names:
            if table := self.tables.get(name):
                table.steps.append(table.unfinished)
                table.unfinished = []

    def fits(self, memory: int) -> bool:
        """Distinct ids are counted, which takes a sort, only if counting every id is too much."""
        if self._gradient_bytes + self._working_bytes <= memory:
            return True
        for table in self.tables.values():
            table.count_distinct()
        self._working_bytes = max(table.working_bytes for table in self.tables.values())
        return self._gradient_bytes + self._working_bytes <= _WORTH_WAITING * memory
