"""Doing the work that `Windows` schedules."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from embtool.gradients.steps import Step
from embtool.kernels.devices import pick_device
from embtool.stepping.spill import Spill
from embtool.stepping.stepper import EditedTables, Stepper
from embtool.stepping.windows import FullPass, LargeStep, Profile, SparseWindow, Windows
from embtool.storage.scratch import Scratch


class Executor:
    """Applies steps to tables on one device. `overrides` replace their recorded settings."""

    def __init__(self, tables: EditedTables, overrides: Mapping[str, object], device: str) -> None:
        self.device = pick_device(device)
        self._tables = tables
        self._overrides = overrides
        self._steppers: dict[str, Stepper] = {}

    def _stepper(self, name: str) -> Stepper:
        # On first use, since a table that gets no gradients needs no optimizer.
        if name not in self._steppers:
            self._steppers[name] = Stepper(self._tables, name, self._overrides, self.device)
        return self._steppers[name]

    def forget(self, name: str) -> None:
        """Call this once a table has grown."""
        self._steppers.pop(name, None)

    def profile(self, name: str) -> Profile:
        return self._stepper(name).profile

    def run(self, steps: Iterable[Step], memory: int) -> Counter[str]:
        """Take all the steps. Returns how many each table took."""
        windows = Windows(memory, self.profile, _new_spills)
        for work in windows.schedule(steps):
            match work:
                case SparseWindow():
                    self._stepper(work.table).window(work.steps)
                case LargeStep():
                    self._stepper(work.table).large_step(work.gradients, work.most_rows)
                case FullPass():
                    self._full_pass(work)
            del work  # Its scratch files go before more gradients are read.
        return windows.step_counts

    def _full_pass(self, work: FullPass) -> None:
        self._tables.pool_deltas()
        self._tables.rewrite(
            [self._stepper(name).full_steps(steps) for name, steps in work.steps.items()]
        )


def _new_spills() -> defaultdict[str, Spill]:
    """The spills of one step share a scratch file, however many tables it has."""
    return defaultdict(functools.partial(Spill, Scratch()))
