"""Cutting a stream of steps into windows that fit the memory budget."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from embtool.gradients.steps import Dense, Sparse, Step, table_dtype
from embtool.kernels.devices import pick_device
from embtool.kernels.optimizers import settings_for_step
from embtool.kernels.step import Kernel
from embtool.stepping.spill import Spill
from embtool.stepping.stepper import Stepper, row_cost
from embtool.storage.files import Scratch
from embtool.tableset.draft import Draft

_PIECE_OVERHEAD = 1024


class Windows:
    """Holds steps back while they fit in memory, so that their rows are read and written once."""

    def __init__(self, draft: Draft, overrides: Mapping[str, object], device: str) -> None:
        self._draft = draft
        self._overrides = overrides
        self._device = pick_device(device)
        self._steppers: dict[str, Stepper] = {}
        self._held: dict[str, list[list[Sparse]]] = defaultdict(list)
        self._held_cost = 0
        self._steps: Counter[str] = Counter()
        self._gradient_rows = 0

    def take(self, step: Step) -> None:
        pieces: dict[str, list[Sparse]] = defaultdict(list)
        spills: dict[str, Spill] = {}
        dense: list[Dense] = []
        cost, scratch, memory = 0, Scratch(), self._draft.run.memory
        for item in step:
            self._prepare(item.table)
            if isinstance(item, Dense):
                dense.append(item)
                continue
            self._gradient_rows += len(item.ids)
            pieces[item.table].append(item)
            cost += self._cost(item)
            if self._held_cost + cost > memory:
                self._run_held()
            if cost > memory:
                for name, waiting in pieces.items():
                    while waiting:
                        spills.setdefault(name, Spill(scratch)).add(waiting.pop(0))
        self._steps.update([*pieces, *(item.table for item in dense)])
        for name, spill in spills.items():
            self._steppers[name].large_step(spill, memory // 2)
        if not spills:
            self._held_cost += cost
            for name, waiting in pieces.items():
                self._held[name].append(waiting)
        if dense:
            self._run_held()
            self._gradient_rows += sum(self._draft.specs[item.table].rows for item in dense)
            self._draft.rewrite([self._steppers[item.table].dense(item) for item in dense])

    def finish(self) -> dict[str, Any]:
        self._run_held()
        return {
            "tables": list(self._steps),
            "steps": max(self._steps.values(), default=0),
            "gradient_rows": self._gradient_rows,
            "device": self._device.platform,
        }

    def _prepare(self, name: str) -> None:
        if name not in self._steppers:
            spec = self._draft.manifest.tables[name].spec
            rule, settings = settings_for_step(spec, self._overrides)
            kernel = Kernel(rule, settings, table_dtype(spec), self._device)
            self._steppers[name] = Stepper(self._draft, name, kernel)

    def _cost(self, piece: Sparse) -> int:
        spec = self._draft.manifest.tables[piece.table].spec
        rows = min(len(piece.ids), spec.rows)
        return _PIECE_OVERHEAD + piece.ids.nbytes + piece.gradients.nbytes + rows * row_cost(spec)

    def _run_held(self) -> None:
        while self._held:
            name = next(iter(self._held))
            self._steppers[name].window(self._held.pop(name))
        self._held_cost = 0
