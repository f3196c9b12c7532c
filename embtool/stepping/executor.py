"""Doing the work that the `Scheduler` gives."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from embtool.engine.run import Run
from embtool.gradients.steps import Step
from embtool.kernels.devices import pick_device
from embtool.stepping.scheduler import FullPass, Profile, Scheduler
from embtool.stepping.stepper import THREADS, EditedTables, Stepper


class Executor:
    """Applies steps to tables on one device. `overrides` replace their recorded settings."""

    def __init__(self, tables: EditedTables, overrides: Mapping[str, object], device: str) -> None:
        self.device = pick_device(device)
        self._tables = tables
        self._overrides = overrides
        self._steppers: dict[str, Stepper] = {}
        # malloc keeps what a thread has freed, so with new threads for each pass memory would grow.
        self._pool = ThreadPoolExecutor(THREADS, "embtool")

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

    def run(self, steps: Iterable[Step], run: Run) -> Counter[str]:
        """Take all the steps. Returns how many each table took."""
        scheduler = Scheduler(run.memory, self.profile)
        with contextlib.closing(scheduler.schedule(steps)) as scheduled:
            for work in scheduled:
                if isinstance(work, FullPass):
                    self._full_pass(work)
                else:
                    with run.group.working():  # A process that owns few rows waits all this time.
                        self._stepper(work.table).sparse_pass(work, run, self._pool)
                del work  # Its scratch goes before more gradients are read.
        return scheduler.step_counts

    def _full_pass(self, work: FullPass) -> None:
        self._tables.pool_deltas()
        self._tables.rewrite(
            [self._stepper(name).full_steps(steps) for name, steps in work.steps.items()]
        )
