"""Filling device arrays a window at a time, so that the host never holds a device's share."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from embtool.engine.plan import block_bytes
from embtool.engine.run import Run
from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput
from embtool.formats.checkpoints.tpu_slots import (
    padding_for,
    stack_arrays,
    without_zero_accumulators,
)
from embtool.layout.layout import Layout, Stack
from embtool.layout.placement import Block
from embtool.layout.stacking import PaddedStack, pad_stack
from embtool.ops.move.mesh.device_rows import Form, putter, trainers_format
from embtool.ops.settings import initial_slots
from embtool.tables.bounds import INT32_MAX
from embtool.tables.ids import spans
from embtool.tables.table import RowType
from embtool.units import ceil_div

_INDEX_BYTES_PER_ROW = 48


def place_stack(
    stack: Stack, source: Source, layout: Layout, mesh: Mesh, run: Run
) -> dict[str, jax.Array]:
    padded = pad_stack(stack, source.specs, layout.shards)
    tables = [without_zero_accumulators(source.tables[name]) for name in stack.tables]
    if padded.rows // mesh.size > INT32_MAX:
        raise BadInput(f"stack {stack.name!r} has more rows a device than JAX can index.")
    placed = {}
    for array, row in stack_arrays(stack, source.specs, padded).items():
        if jax.dtypes.canonicalize_dtype(row.dtype) != row.dtype:
            raise BadInput(
                f"stack {stack.name!r}: JAX would cut {array!r} from {row.dtype.name} to 32 bits. "
                "Switch on jax_enable_x64."
            )
        axes = mesh.axis_names if len(mesh.axis_names) > 1 else mesh.axis_names[0]
        sharding = NamedSharding(mesh, PartitionSpec(axes, *[None] * len(row.shape)))
        shape = (padded.rows, *row.shape)
        if run.dry_run:
            stand_in = jax.ShapeDtypeStruct(
                shape, row.dtype, sharding=trainers_format(sharding, row)
            )
            placed[array] = cast(jax.Array, stand_in)
        else:
            parts = _fill(_StackArray(tables, array, row, padded, layout), sharding, run)
            placed[array] = jax.make_array_from_single_device_arrays(
                shape, sharding, parts, dtype=row.dtype
            )
    return placed


@dataclass(frozen=True)
class _StackArray:
    tables: Sequence[SourceTable]
    array: str
    row: RowType
    padded: PaddedStack
    layout: Layout

    def window(self, shards: range, rows: range) -> np.ndarray:
        """Read these rows of each of these shards, padded, as `[shards, rows, width]`."""
        out = np.empty((len(shards), len(rows), *self.row.shape), self.row.dtype)
        for table in self.tables:
            spec, offset = table.spec, self.padded.row_offsets[table.spec.name]
            end = offset + self.padded.padded_rows[spec.name] // self.layout.shards
            start, stop = max(rows.start, offset), min(rows.stop, end)
            if start < stop:
                part = out[:, start - rows.start : stop - rows.start]
                # Padding is stepped with the rest of a row, and a zero accumulator would give 0/0.
                part[...] = initial_slots(spec).get(self.array) or padding_for(self.array)
                self._read(table, shards, range(start - offset, stop - offset), part)
        return out

    def _read(self, table: SourceTable, shards: range, rows: range, out: np.ndarray) -> None:
        placement, reader = self.layout.placement(table.spec), table.readers[self.array]
        if rows.start >= placement.longest_shard:
            return
        block = Block(placement, shards, rows[: placement.longest_shard - rows.start])
        ids = block.id_range
        values = reader.take(block.ids()) if ids is None else reader.slice(ids.start, ids.stop)
        for shard, slab in block.slabs(values):
            out[shard - shards.start][tuple(map(slice, slab.shape))] = slab


def _fill(array: _StackArray, sharding: NamedSharding, run: Run) -> list[jax.Array]:
    devices, parts = list(sharding.mesh.devices.flat), []
    local = np.flatnonzero([device in sharding.addressable_devices for device in devices])
    for start, stop in spans(np.diff(local, prepend=-2) > 1):
        first = int(local[start])
        parts += _fill_neighbours(array, devices[first : first + stop - start], first, run)
    return parts


def _fill_neighbours(
    array: _StackArray, devices: Sequence[jax.Device], first: int, run: Run
) -> list[jax.Array]:
    """Fill devices with consecutive shards together: their rows lie together in most sources."""
    row, shard_rows = array.row, array.padded.shard_rows
    per_device = array.layout.sparsecores_per_device or 1
    shards = range(first * per_device, (first + len(devices)) * per_device)
    most = max(1, block_bytes(run.memory) // (len(shards) * (row.nbytes + _INDEX_BYTES_PER_ROW)))
    shape = (per_device * shard_rows, *row.shape)
    forms = [trainers_format(_on(device), row) for device in devices]
    if shard_rows <= most:
        whole = array.window(shards, range(shard_rows)).reshape(len(devices), *shape)
        return [jax.device_put(part, form) for part, form in zip(whole, forms, strict=True)]
    # XLA may copy 16-bit floats by way of float32, which loses NaN payloads.
    carrier = np.dtype(np.uint16) if row.dtype.itemsize == 2 else row.dtype
    parts = [_zeros(form)(shape, carrier) for form in forms]
    for rows in _equal_windows(shard_rows, most):
        windows = np.split(array.window(shards, rows).view(carrier), len(devices))
        jax.block_until_ready(parts)  # Or windows could pile up on the host, waiting their turn.
        parts = [
            putter(form)(part, new, rows.start)
            for form, part, new in zip(forms, parts, windows, strict=True)
        ]
        run.report("placing", rows.stop * len(shards) * row.nbytes, len(parts) * parts[0].nbytes)
    return parts if carrier == row.dtype else [_viewed_as(part, row.dtype) for part in parts]


def _equal_windows(rows: int, most: int) -> Iterator[range]:
    """Yield windows of one length, so that one kernel serves all. The last two may overlap."""
    length = ceil_div(rows, ceil_div(rows, most))
    for start in range(0, rows, length):
        yield range(min(start, rows - length), min(start + length, rows))


def _on(device: jax.Device) -> NamedSharding:
    return NamedSharding(Mesh(np.array([device]), ("device",)), PartitionSpec())


@functools.cache
def _zeros(form: Form) -> Callable[..., jax.Array]:
    return jax.jit(jnp.zeros, static_argnums=(0, 1), out_shardings=form)


@functools.partial(jax.jit, donate_argnums=0, static_argnums=1)
def _viewed_as(part: jax.Array, dtype: np.dtype) -> jax.Array:
    return jax.lax.bitcast_convert_type(part, dtype)
