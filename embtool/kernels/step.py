"""The kernels: pure JAX, the same for every device. They see positions, never ids.

`state` holds each row's parameters and slots side by side, so that a row is fetched from one
place in memory. It and `sums` may have spare columns. All kernels work in the buffers that
they are given.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from embtool.kernels.common import full_step
from embtool.kernels.indices import NOWHERE
from embtool.kernels.rule import Rule, Settings
from embtool.tables.table import PARAMETERS, Setting

# A chunk is so small that splitting it among threads costs a CPU more than it saves.
_jit = functools.partial(
    jax.jit, compiler_options={"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
)


@dataclass(frozen=True)
class Program:
    """What is fixed when a step is compiled, beside shapes.

    variants: the settings that are not traced.
    dtypes: the name and stored dtype of each array in `state`.
    ends: the column at which each of them ends.
    chunk: how many rows are stepped at a time.
    """

    rule: Rule
    variants: tuple[tuple[str, Setting], ...]
    dtypes: tuple[tuple[str, str], ...]
    ends: tuple[int, ...]
    chunk: int

    @property
    def dim(self) -> int:
        return self.ends[0]


@functools.partial(_jit, donate_argnames="state")
def put_rows(state: jax.Array, start: jax.Array, rows: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(state, rows, start, 0)


@functools.partial(_jit, donate_argnames="sums")
def add_gradients(sums: jax.Array, places: jax.Array, gradients: jax.Array) -> jax.Array:
    """Add each gradient row to `sums` at its place. A place past the end is dropped."""
    gradients = _widened(gradients, sums)
    return sums.at[places].add(gradients, mode="drop", wrap_negative_indices=False)


@functools.partial(_jit, donate_argnames=("state", "sums"), static_argnames="program")
def step_rows(
    state: jax.Array,
    sums: jax.Array,
    positions: jax.Array,
    edges: jax.Array,
    steps: jax.Array,
    count: jax.Array,
    numbers: Mapping[str, ArrayLike],
    program: Program,
) -> tuple[jax.Array, jax.Array]:
    """Take the first `count` of `steps`, and clear their `sums`.

    Step k has the `positions` and `sums` from `edges[k]` up to `edges[k + 1]`. Both go on for a
    chunk after the last edge. A chunk at a time, a step needs no large temporary, and its
    arithmetic has the same shape whatever the size of the working set.
    """
    chunk, settings = program.chunk, {**numbers, **dict(program.variants)}

    def take_step(number: jax.Array, state: jax.Array) -> jax.Array:
        first, stop, step = edges[number], edges[number + 1], steps[number]

        def step_chunk(index: jax.Array, state: jax.Array) -> jax.Array:
            start = first + index * chunk
            where = lax.dynamic_slice_in_dim(positions, start, chunk)
            where = jnp.where(start + jnp.arange(chunk, dtype=jnp.int32) < stop, where, NOWHERE)
            gradient = lax.dynamic_slice_in_dim(sums, start, chunk)[:, : program.dim]
            rows = state.at[where].get(mode="clip", wrap_negative_indices=False)
            rows = _widened(_stepped(rows, gradient, settings, step, program), state)
            return state.at[where].set(rows, mode="drop", wrap_negative_indices=False)

        return lax.fori_loop(jnp.int32(0), (stop - first + chunk - 1) // chunk, step_chunk, state)

    def clear_chunk(index: jax.Array, sums: jax.Array) -> jax.Array:
        zeros = jnp.zeros_like(sums, shape=(chunk, sums.shape[1]))
        return lax.dynamic_update_slice_in_dim(sums, zeros, index * chunk, 0)

    # Counting on from the first loop orders the two, or XLA would clear a copy of `sums`.
    done, state = lax.while_loop(
        lambda carried: carried[0] < count,
        lambda carried: (carried[0] + 1, take_step(*carried)),
        (jnp.int32(0), state),
    )
    return state, lax.fori_loop(jnp.int32(0), (edges[done] + chunk - 1) // chunk, clear_chunk, sums)


def _stepped(
    rows: jax.Array, gradient: jax.Array, settings: Settings, step: jax.Array, program: Program
) -> jax.Array:
    dtypes = dict(program.dtypes)
    parts = jnp.split(rows, program.ends, axis=1)[:-1]
    arrays = dict(zip(dtypes, parts, strict=True))
    parameters, slots = full_step(
        program.rule, arrays.pop(PARAMETERS), arrays, gradient, settings, step
    )
    arrays = {PARAMETERS: parameters, **slots}
    return jnp.concatenate([_rounded(arrays[name], dtypes[name]) for name in dtypes], axis=1)


def _widened(rows: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.pad(rows, ((0, 0), (0, like.shape[1] - rows.shape[1])))


def _rounded(values: jax.Array, dtype: str) -> jax.Array:
    """Round to the stored dtype. It goes through integers, since XLA may skip a plain cast."""
    if values.dtype == dtype:
        return values
    narrow = values.astype(dtype)
    bits = lax.bitcast_convert_type(narrow, f"uint{8 * narrow.itemsize}")
    return lax.bitcast_convert_type(lax.optimization_barrier(bits), dtype).astype(values.dtype)
