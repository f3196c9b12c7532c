"""Rows with their slots on one device, and feeding steps to them."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

import jax
import numpy as np

from embtool.kernels.indices import chunk_rows, distinct_with_places, padded_indices, padded_size
from embtool.kernels.optimizers import is_traced
from embtool.kernels.rule import Rule
from embtool.kernels.step import Program, add_gradients, step_rows
from embtool.tables.dtypes import per_row
from embtool.tables.table import PARAMETERS, Setting, Table
from embtool.units import ceil_div, round_up

# Gradient rows, each with its place among the rows that take the step.
PlacedGradients = Iterable[tuple[np.ndarray, np.ndarray]]
_ALIGNMENT = 64  # On a CPU, JAX reads an array that is aligned so without copying it.
_CHUNKS_PER_ADD = 4
# With rows of any other width, a TPU copies the whole array into another layout at each step.
_WIDTH_MULTIPLES = {"tpu": 128}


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
        self.chunk = chunk_rows(table.dim)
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
        )

    def precision(self) -> AbstractContextManager[object]:
        """A context in which JAX keeps float64, if it is needed."""
        return jax.enable_x64(self.dtype == np.float64)

    def zeros(self, rows: int, width: int) -> np.ndarray:
        """An aligned array of at least `rows` rows, padded to one of a few shapes."""
        size = padded_size(rows, self.chunk) * width * self.dtype.itemsize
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
    """The rows `ids`, which are sorted, stepped in place. `read` gives an array's rows by name.

    room: how many rows to make room for, and how many for one step, so that working sets of
        different sizes can share their compiled kernels.
    """

    def __init__(
        self,
        kernel: Kernel,
        ids: np.ndarray,
        read: Callable[[str], np.ndarray],
        room: tuple[int, int],
    ) -> None:
        self._kernel = kernel
        self._ids = ids
        state = kernel.zeros(room[0], kernel.state_width)
        with np.errstate(invalid="ignore"):  # A signalling NaN.
            for name, part in kernel.split(state[: len(ids)]).items():
                part[...] = read(name)
        self._staged, self._spare = (
            kernel.zeros(kernel.chunk * _CHUNKS_PER_ADD, kernel.dim) for _ in range(2)
        )
        self._were_finite = self._finite_rows(state)
        # With a single chunk of sums, XLA would move products of the gradient out of the step's
        # loop. They would then miss their fused multiply-add, and round differently.
        sums = kernel.zeros(max(room[1], 2 * kernel.chunk), kernel.sums_width)
        with kernel.precision():
            self._state = jax.device_put(state, kernel.device)
            self._sums = jax.device_put(sums, kernel.device)

    def step(self, ids: np.ndarray, gradients: Sequence[np.ndarray], step: int) -> None:
        """Step some rows. `gradients` has a row for each id, in parts. Repeats are summed."""
        touched, places = distinct_with_places(ids)
        is_whole = self._ids[-1] == len(self._ids) - 1
        positions = touched if is_whole else np.searchsorted(self._ids, touched)
        split = np.split(places, np.cumsum([len(part) for part in gradients[:-1]], dtype=int))
        self._step(positions, zip(split, gradients, strict=True), step)

    def step_all(self, gradients: PlacedGradients, step: int) -> None:
        """Step every row, with a gradient of zero where it has none."""
        self._step(np.arange(len(self._ids)), gradients, step)

    def _step(self, positions: np.ndarray, gradients: PlacedGradients, step: int) -> None:
        kernel = self._kernel
        with kernel.precision():
            self._add(gradients)
            self._state, self._sums = step_rows(
                self._state,
                self._sums,
                padded_indices(positions, len(self._sums)),
                np.int32(ceil_div(len(positions), kernel.chunk)),
                kernel.numbers,
                kernel.dtype.type(step),
                kernel.program,
            )

    def _add(self, gradients: PlacedGradients) -> None:
        """Pass gradients of any number and size to the device through two buffers."""
        size, filled = len(self._staged), 0
        staged_places = np.empty(size, np.int32)
        for places, values in gradients:
            while len(places):
                count = min(size - filled, len(places))
                staged_places[filled : filled + count] = places[:count]
                self._staged[filled : filled + count] = values[:count]
                places, values, filled = places[count:], values[count:], filled + count
                if filled == size:
                    self._add_staged(staged_places.copy())
                    filled = 0
        if filled:
            self._add_staged(padded_indices(staged_places[:filled], size))

    def _add_staged(self, places: np.ndarray) -> None:
        # The host fills one buffer while the device reads the other, which is free only now.
        self._sums = add_gradients(self._sums.block_until_ready(), places, self._staged)
        self._staged, self._spare = self._spare, self._staged

    def wait(self) -> None:
        self._state.block_until_ready()

    def arrays(self) -> dict[str, np.ndarray]:
        """The rows in the kernel's dtype, already rounded to their stored dtypes."""
        return self._kernel.split(np.asarray(self._state)[: len(self._ids)])

    def first_non_finite(self) -> tuple[int, str] | None:
        """The id and array of a row that was finite and no longer is, as after 0/0."""
        state = np.asarray(self._state)
        if not (rows := self._were_finite & ~self._finite_rows(state)).any():
            return None
        row = int(rows.argmax())
        column = int(np.isfinite(state[row]).argmin())
        array = bisect.bisect_right(self._kernel.program.ends, column)
        return int(self._ids[row]), self._kernel.arrays[array]

    def _finite_rows(self, state: np.ndarray) -> np.ndarray:
        rows, finite = state[: len(self._ids)], np.ones(len(self._ids), bool)
        for start in range(0, len(rows), chunk := self._kernel.chunk):
            if not (values := np.isfinite(rows[start : start + chunk])).all():
                finite[start : start + chunk] = ~per_row(~values)
        return finite
