"""Rows with their slots on one device, and feeding steps to them."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

import jax
import numpy as np

from embtool.kernels.indices import NOWHERE, padded_size, staged_rows
from embtool.kernels.optimizers import is_traced
from embtool.kernels.rule import Rule
from embtool.kernels.step import Program, add_gradients, put_rows, step_rows
from embtool.tables.dtypes import per_row
from embtool.tables.ids import starts_of_runs
from embtool.tables.table import PARAMETERS, Setting, Table
from embtool.units import round_up

_ALIGNMENT = 64  # On a CPU, JAX reads an array that is aligned so without copying it.
# A step of few rows costs a whole chunk. Only on a CPU is a small chunk as quick for its size.
_CHUNKS_PER_STAGE, _CHUNKS_PER_STAGE_ON_CPU = 4, 16
_LEAST_STAGES_OF_SUMS = 2
# With rows of any other width, a TPU copies the whole array into another layout at each step.
_WIDTH_MULTIPLES = {"tpu": 128}


class GradientRows(Protocol):
    def read(self, start: int, out: np.ndarray) -> None: ...


# Gradient rows, each with its place among the rows that take a step.
PlacedGradients = Iterable[tuple[np.ndarray, GradientRows]]


class Kernel:
    """A rule with its settings, for one table on one device. `dtype` is what it computes in."""

    def __init__(
        self,
        table: Table,
        rule: Rule,
        settings: Mapping[str, Setting],
        dtype: np.dtype,
        device: jax.Device,
    ) -> None:
        self.dtype = dtype
        self.device = device
        self.dim = table.dim
        self.staged_rows = staged_rows(table.dim)
        # XLA adds up a row's values in another order in a small chunk, which changes the last bit.
        is_small = device.platform == "cpu" and not rule.per_row
        chunks = _CHUNKS_PER_STAGE_ON_CPU if is_small else _CHUNKS_PER_STAGE
        self.arrays = (PARAMETERS, *rule.slots)
        self._shapes = [table.arrays[name].shape for name in self.arrays]
        ends = tuple(itertools.accumulate(map(math.prod, self._shapes)))
        multiple = _WIDTH_MULTIPLES.get(device.platform, 1)
        self.sums_width = round_up(table.dim, multiple)
        self.state_width = round_up(ends[-1], multiple)
        traced = {name for name in settings if is_traced(rule, name)}
        self.numbers = {name: dtype.type(settings[name]) for name in traced}
        self.program = Program(
            rule,
            tuple(sorted(item for item in settings.items() if item[0] not in traced)),
            tuple((name, table.arrays[name].dtype.name) for name in self.arrays),
            ends,
            chunk=max(1, self.staged_rows // chunks),
        )

    def precision(self) -> AbstractContextManager[object]:
        """A context in which JAX keeps float64, if it is needed."""
        return jax.enable_x64(self.dtype == np.float64)

    def zeros(self, rows: int, width: int) -> np.ndarray:
        """An aligned array of at least `rows` rows, padded to one of a few shapes."""
        size = padded_size(rows, self.staged_rows) * width * self.dtype.itemsize
        memory = np.zeros(size + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        return memory[start : start + size].view(self.dtype).reshape(-1, width)

    def split(self, state: np.ndarray) -> dict[str, np.ndarray]:
        """A view of each array's columns, in the array's own shape."""
        parts = np.split(state, self.program.ends, axis=1)[:-1]
        return {
            name: part if shape else part[:, 0]
            for name, shape, part in zip(self.arrays, self._shapes, parts, strict=True)
        }


class WorkingSet:
    """Room on the device for `room` rows, which are loaded, stepped in place and stored.

    It can be loaded again and again, which spares the page faults of new buffers.
    """

    def __init__(self, kernel: Kernel, room: int) -> None:
        self._kernel = kernel
        self._were_finite = np.empty(0, bool)
        self._state = self._zeros(room, kernel.state_width)
        self._staged, self._spare = (kernel.zeros(1, kernel.dim) for _ in range(2))
        self._staged_places = np.full(kernel.staged_rows, NOWHERE, np.int32)
        self._staged_count = 0
        self._make_sums(_LEAST_STAGES_OF_SUMS * kernel.staged_rows)

    def _zeros(self, rows: int, width: int) -> jax.Array:
        with self._kernel.precision():
            return jax.device_put(self._kernel.zeros(rows, width), self._kernel.device)

    def _make_sums(self, rows: int) -> None:
        self._sums = self._zeros(1 << (rows - 1).bit_length(), self._kernel.sums_width)
        self._empty_queue()

    def _empty_queue(self) -> None:
        """The arrays are new each time, since the device may still be reading the last ones."""
        self._positions, self._edges = np.zeros((2, len(self._sums)), np.int32)
        self._steps = np.zeros(len(self._sums), self._kernel.dtype)
        self._queued_steps = 0

    def _stages(self) -> Iterator[slice]:
        rows, most = len(self._were_finite), self._kernel.staged_rows
        return (slice(start, min(start + most, rows)) for start in range(0, rows, most))

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        kernel = self._kernel
        self._were_finite = np.empty(len(arrays[PARAMETERS]), bool)
        staged = kernel.zeros(1, kernel.state_width)
        with kernel.precision(), np.errstate(invalid="ignore"):  # A signalling NaN.
            for some in self._stages():
                rows = staged[: some.stop - some.start]
                for name, part in kernel.split(rows).items():
                    part[...] = arrays[name][some]
                self._were_finite[some] = _finite_rows(rows)
                self._state = put_rows(self._state, np.int32(some.start), staged)
                self._state.block_until_ready()

    def step(self, steps: np.ndarray, positions: np.ndarray, gradients: PlacedGradients) -> None:
        """Have the row at each of `positions` take the step beside it. `steps` never fall.

        Gradients with the same place are summed, and a row without any has a gradient of zero.
        Small steps queue up until `sums` is full, so that one call of a kernel takes many.
        """
        needed = len(positions) + self._kernel.program.chunk
        if self._edges[self._queued_steps] + needed > len(self._sums):
            self._take_queued()
        if needed > len(self._sums):
            # New sums are ready at once, so they would not show when the spare buffer is free.
            self._sums.block_until_ready()
            self._make_sums(needed)
        queued, firsts = self._queued_steps, np.flatnonzero(starts_of_runs(steps))
        start, self._queued_steps = int(self._edges[queued]), queued + len(firsts)
        self._positions[start : start + len(positions)] = positions
        self._steps[queued : self._queued_steps] = steps[firsts]
        self._edges[queued : self._queued_steps] = start + firsts
        self._edges[self._queued_steps] = start + len(positions)
        for places, rows in gradients:
            self._stage(start + places, rows)
        if 2 * len(positions) >= self._kernel.staged_rows:
            self._take_queued()

    def _stage(self, places: np.ndarray, rows: GradientRows) -> None:
        """Pass gradients of any number and size to the device through two buffers."""
        done = 0
        while done < len(places):
            count = min(len(self._staged) - self._staged_count, len(places) - done)
            free = slice(self._staged_count, self._staged_count + count)
            self._staged_places[free] = places[done : done + count]
            rows.read(done, self._staged[free])
            done, self._staged_count = done + count, free.stop
            if self._staged_count == len(self._staged):
                self._add_staged()

    def _add_staged(self) -> None:
        places = self._staged_places
        # The host fills one buffer while the device reads the other, which is free only now.
        with self._kernel.precision():
            self._sums = add_gradients(self._sums.block_until_ready(), places, self._staged)
        self._staged, self._spare = self._spare, self._staged
        self._staged_places, self._staged_count = np.full_like(places, NOWHERE), 0

    def _take_queued(self) -> None:
        if self._staged_count:
            self._add_staged()
        if self._queued_steps:
            with self._kernel.precision():
                self._state, self._sums = step_rows(
                    self._state,
                    self._sums,
                    self._positions,
                    self._edges,
                    self._steps,
                    np.int32(self._queued_steps),
                    self._kernel.numbers,
                    self._kernel.program,
                )
            self._empty_queue()

    def finish(self) -> None:
        """Return once every step has been taken."""
        self._take_queued()
        self._state.block_until_ready()

    def store(self, arrays: Mapping[str, np.ndarray]) -> tuple[int, str] | None:
        """Put the stepped rows into `arrays`.

        If a row was finite and no longer is, as after 0/0, return its position and the array.
        """
        self.finish()
        kernel, state = self._kernel, np.asarray(self._state)
        for some in self._stages():
            rows = state[some]
            if (spoiled := self._were_finite[some] & ~_finite_rows(rows)).any():
                row = int(spoiled.argmax())
                array = bisect.bisect_right(kernel.program.ends, np.isfinite(rows[row]).argmin())
                return some.start + row, kernel.arrays[array]
            for name, part in kernel.split(rows).items():
                arrays[name][some] = part
        return None


def _finite_rows(rows: np.ndarray) -> np.ndarray:
    finite = np.isfinite(rows)
    return np.ones(len(rows), bool) if finite.all() else ~per_row(~finite)
