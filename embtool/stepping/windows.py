"""Cutting a stream of steps into windows that fit the memory budget."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from embtool.gradients.steps import Dense, Sparse, Step
from embtool.kernels.devices import pick_device
from embtool.stepping.spill import Spill
from embtool.stepping.stepper import FullStep, Stepper
from embtool.storage.scratch import Scratch
from embtool.tables.ids import distinct
from embtool.tableset import Draft

_PIECE_OVERHEAD = 1024
_SORTING_BYTES = 40  # For each gradient row, while its window's ids are sorted.
_USABLE = 0.75  # Of the budget. The rest is for reading pieces and merging deltas.
_WORTH_WAITING = 0.9  # Of the usable budget. A window that is fuller is not counted again.
_MOST_FULL_STEPS = 32  # Each may hold a file open.


class _Held:
    """One table's sparse steps that wait, and the pieces of the one being read."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self.steps: list[list[Sparse]] = []
        self.open: list[Sparse] = []
        self.bytes = 0
        self._counted = np.empty(0, np.int64)
        self._uncounted: list[np.ndarray] = []
        self._rows = 0  # At most so many are distinct.

    @property
    def working_bytes(self) -> int:
        return min(self._rows, self.stepper.spec.rows) * self.stepper.row_cost

    def add(self, piece: Sparse) -> None:
        self.open.append(piece)
        self._uncounted.append(piece.ids)
        self._rows += len(piece.ids)
        self.bytes += _PIECE_OVERHEAD + piece.gradients.nbytes + len(piece.ids) * _SORTING_BYTES

    def end_step(self) -> None:
        self.steps.append(self.open)
        self.open = []

    def count_rows(self) -> None:
        if self._uncounted:
            self._counted = distinct(np.concatenate([self._counted, *self._uncounted]))
            self._rows, self._uncounted = len(self._counted), []


class Windows:
    """Holds steps back while they fit in memory, so that their rows are read and written once.

    Steps on all rows (dense ones, and all of an optimizer that is not lazy) wait too, on disk.
    A table has steps of only one kind waiting.
    """

    def __init__(self, draft: Draft, overrides: Mapping[str, object], device: str) -> None:
        self._draft = draft
        self._overrides = dict(overrides)
        self._device = pick_device(device)
        self._memory = int(draft.run.memory * _USABLE)
        self._steppers: dict[str, Stepper] = {}
        self._held: dict[str, _Held] = {}
        self._held_bytes = 0
        self._working_bytes = 0  # Of the largest table's window: they run one at a time.
        self._full: dict[str, list[FullStep]] = defaultdict(list)
        self._steps: Counter[str] = Counter()

    def take(self, step: Step) -> None:
        """Read a step to its end. It is taken now or later, but in order."""
        scratch, tables = Scratch(), {}
        spills: dict[str, Spill] = {}
        fleeting = False
        for item in step:
            stepper = tables[item.table] = self._stepper(item.table)
            if isinstance(item, Dense):
                self._hold_full(item.table, stepper.dense(item))
                fleeting |= item.fleeting
                continue
            if item.table in spills or not stepper.is_lazy:
                spills.setdefault(item.table, Spill(scratch)).add(item)
            elif not self._hold(item):
                spills |= self._spill_open(scratch)
        self._steps.update(list(tables))
        for name in tables.keys() & self._held.keys():
            self._held[name].end_step()
        self._take_spilled(spills)
        if fleeting or any(len(self._full.get(name, ())) >= _MOST_FULL_STEPS for name in tables):
            self._run_full()

    def finish(self) -> dict[str, Any]:
        self._run_held()
        self._run_full()
        self._draft.pool_deltas(last=True)
        return {
            "tables": list(self._steps),
            "steps": max(self._steps.values(), default=0),
            "device": self._device.platform,
        }

    def is_lazy(self, name: str) -> bool:
        return self._stepper(name).is_lazy

    def _stepper(self, name: str) -> Stepper:
        if name not in self._steppers:
            self._steppers[name] = Stepper(self._draft, name, self._overrides, self._device)
        return self._steppers[name]

    def _hold(self, piece: Sparse) -> bool:
        """Whether the step being read still fits, if need be once those before it have run."""
        if piece.table in self._full:
            self._run_full()
        self._add(piece)
        if self._fits(1) or self._fits_when_counted():
            return True
        self._run_held()
        return self._fits(1) or self._fits_when_counted()

    def _add(self, piece: Sparse) -> None:
        if piece.table not in self._held:
            self._held[piece.table] = _Held(self._steppers[piece.table])
        held = self._held[piece.table]
        self._held_bytes -= held.bytes
        held.add(piece)
        self._held_bytes += held.bytes
        self._working_bytes = max(self._working_bytes, held.working_bytes)

    def _fits(self, share: float) -> bool:
        return self._held_bytes + self._working_bytes <= share * self._memory

    def _fits_when_counted(self) -> bool:
        for held in self._held.values():
            held.count_rows()
        self._working_bytes = max(held.working_bytes for held in self._held.values())
        return self._fits(_WORTH_WAITING)

    def _release(self) -> dict[str, _Held]:
        released, self._held, self._held_bytes, self._working_bytes = self._held, {}, 0, 0
        return released

    def _run_held(self) -> None:
        """Run the sparse steps that have been read to their end."""
        for held in self._release().values():
            if held.steps:
                held.stepper.window(held.steps)
            for piece in held.open:
                self._add(piece)

    def _spill_open(self, scratch: Scratch) -> dict[str, Spill]:
        spills = {}
        for name, held in self._release().items():
            spills[name] = Spill(scratch)
            while held.open:
                spills[name].add(held.open.pop(0))
        return spills

    def _take_spilled(self, spills: Mapping[str, Spill]) -> None:
        for name, spill in spills.items():
            if self._steppers[name].is_lazy:
                self._run_held()
                self._steppers[name].large_step(spill, self._memory)
            else:
                self._hold_full(name, spill.pieces_for)

    def _hold_full(self, name: str, step: FullStep) -> None:
        if name in self._held:
            self._run_held()
        self._full[name].append(step)

    def _run_full(self) -> None:
        if self._full:
            self._run_held()  # To free their memory.
            self._draft.pool_deltas()
            waiting, self._full = self._full, defaultdict(list)
            self._draft.rewrite(
                [self._steppers[name].full_steps(steps) for name, steps in waiting.items()]
            )
