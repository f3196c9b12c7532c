"""Optimizer steps on a working set: the rows that a window of batches touches, on one device.

Ids stay on the host. Kernels see positions in the working set, in shapes padded to a few sizes.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from embtool.core.tables import PARAMETERS, Setting
from embtool.kernels.common import full_step
from embtool.kernels.optimizers import is_traced
from embtool.kernels.rule import Rule

State = dict[str, jax.Array]
_SMALLEST_SIZE = 256


def padded_size(count: int) -> int:
    """The next power of two, or three quarters of it."""
    size = max(_SMALLEST_SIZE, 1 << (count - 1).bit_length())
    return size // 4 * 3 if size > _SMALLEST_SIZE and count <= size // 4 * 3 else size


def _padded(values: np.ndarray, fill: int = 0) -> np.ndarray:
    size = padded_size(len(values))
    if size == len(values):
        return values
    result = np.empty((size, *values.shape[1:]), values.dtype)
    result[: len(values)], result[len(values) :] = values, fill
    return result


@functools.partial(jax.jit, static_argnames="size")
def sum_gradients(segments: jax.Array, gradients: jax.Array, size: int) -> jax.Array:
    return jax.ops.segment_sum(gradients, segments, size, mode="drop")


@functools.partial(jax.jit, donate_argnames="sums")
def add_gradients(sums: jax.Array, segments: jax.Array, gradients: jax.Array) -> jax.Array:
    return sums.at[segments].add(gradients, mode="drop")


@functools.partial(jax.jit, static_argnames=("rule", "variants"))
def new_rows(
    state: State,
    positions: jax.Array | None,
    gradient: jax.Array,
    numbers: Mapping[str, Any],
    step: Any,
    rule: Rule,
    variants: tuple[tuple[str, Setting], ...],
) -> State:
    """Apply the rule to the rows at `positions`, or to all, and round to the stored dtypes."""
    rows = {
        name: (array if positions is None else array.at[positions].get(mode="clip")).astype(
            gradient.dtype
        )
        for name, array in state.items()
    }
    parameters, slots = full_step(
        rule, rows.pop(PARAMETERS), rows, gradient, {**numbers, **dict(variants)}, step
    )
    results = {PARAMETERS: parameters, **slots}
    return {name: results[name].astype(array.dtype) for name, array in state.items()}


# A call of its own: fused with the gather, XLA would copy the whole working set.
@functools.partial(jax.jit, donate_argnames="state")
def put_rows(state: State, positions: jax.Array, rows: State) -> State:
    return {name: array.at[positions].set(rows[name], mode="drop") for name, array in state.items()}


class Kernel:
    """A rule with its settings, on a device. `dtype` is the one that it computes in."""

    def __init__(
        self, rule: Rule, settings: Mapping[str, Setting], dtype: np.dtype, device: jax.Device
    ) -> None:
        self.rule = rule
        self.dtype = dtype
        self.arrays = (PARAMETERS, *rule.slots)
        self._device = device
        traced = {name for name in settings if is_traced(rule, name)}
        self._numbers = {name: dtype.type(settings[name]) for name in traced}
        self._variants = tuple(sorted(item for item in settings.items() if item[0] not in traced))

    def precision(self) -> Any:
        """A context in which JAX keeps float64, if it is needed."""
        return jax.enable_x64(self.dtype == np.float64)

    def put(self, values: np.ndarray, fill: int = 0) -> jax.Array:
        return jax.device_put(_padded(values, fill), self._device)

    def new_rows(
        self, state: State, positions: jax.Array | None, gradient: jax.Array, step: int
    ) -> State:
        count = self.dtype.type(step)
        return new_rows(state, positions, gradient, self._numbers, count, self.rule, self._variants)

    def step_all(
        self, arrays: Mapping[str, np.ndarray], gradient: np.ndarray, step: int
    ) -> dict[str, np.ndarray]:
        """A dense step on a block of rows."""
        with self.precision():
            state = {name: self.put(arrays[name]) for name in self.arrays}
            result = self.new_rows(state, None, self.put(gradient), step)
            return {name: np.asarray(array)[: len(gradient)] for name, array in result.items()}


class WorkingSet:
    """Rows with their slots on the device, stepped in place."""

    def __init__(self, kernel: Kernel, arrays: Mapping[str, np.ndarray]) -> None:
        self._kernel = kernel
        self._rows = len(arrays[PARAMETERS])
        with kernel.precision():
            self._state = {name: kernel.put(arrays[name]) for name in kernel.arrays}

    def step(
        self, positions: np.ndarray, pieces: Iterable[tuple[np.ndarray, np.ndarray]], step: int
    ) -> None:
        """Step the rows at the distinct `positions`.

        Each piece is indices into `positions` with a gradient row for each. Repeats are summed.
        """
        kernel, size, sums = self._kernel, padded_size(len(positions)), None
        with kernel.precision():
            for segments, gradients in pieces:
                # Padding points past the end, where the kernels drop it.
                piece = kernel.put(segments.astype(np.int32), size), kernel.put(gradients)
                sums = sum_gradients(*piece, size) if sums is None else add_gradients(sums, *piece)
                sums.block_until_ready()  # Or queued pieces would pile up in memory.
            assert sums is not None
            places = kernel.put(positions.astype(np.int32), padded_size(self._rows))
            self._state = put_rows(
                self._state, places, kernel.new_rows(self._state, places, sums, step)
            )

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(array)[: self._rows] for name, array in self._state.items()}
