"""How SparseCore trainers lay a table out on a device, and reaching its rows without a copy."""

import functools

import jax
import numpy as np
from jax.experimental.layout import Format, Layout

from embtool.layout.stacking import ALIGNMENT
from embtool.layout.topology import GENERATIONS
from embtool.tables.table import RowType
from embtool.units import round_up

Form = Format | jax.sharding.Sharding
# Rows lie one after another, where a TPU would by default tile or transpose them.
_TRAINERS_LAYOUT = Layout(major_to_minor=(0, 1), tiling=((ALIGNMENT,),))
_KINDS = {
    kind
    for generation in GENERATIONS.values()
    if generation.sparsecores_per_device
    for kind in generation.device_kinds
}
_LANES = 128
_GROUP = _LANES // ALIGNMENT  # So many padded rows always fill whole lines.


def trainers_format(sharding: jax.sharding.NamedSharding, row: RowType) -> Form:
    """In any other layout than this, each training step would copy the whole table."""
    has_sparsecores = sharding.mesh.devices.flat[0].device_kind in _KINDS
    if has_sparsecores and row.shape and row.dtype == np.float32:
        return Format(_TRAINERS_LAYOUT, sharding)
    return sharding


@functools.partial(jax.jit, static_argnums=2)
def rows_of(part: jax.Array, first: jax.Array | int, count: int) -> jax.Array:
    """Some rows of one device's array, as unsigned integers, which keep every bit."""
    unsigned = f"u{part.dtype.itemsize}"
    if not _has_lines(part):
        whole = jax.lax.bitcast_convert_type(part, unsigned)
        return jax.lax.dynamic_slice_in_dim(whole, first, count)
    start, span = _span(part, first, count)
    span = jax.lax.bitcast_convert_type(span, unsigned)
    return jax.lax.dynamic_slice_in_dim(span, first - start, count)


@functools.cache
def putter(form: Form) -> jax.stages.Wrapped:
    """Writes a window, `[shards, rows, width]`, into a device's array from a row of each shard."""
    return jax.jit(_put, donate_argnums=0, out_shardings=form)


def _put(part: jax.Array, window: jax.Array, start: int) -> jax.Array:
    shard_rows = len(part) // len(window)
    for index, slab in enumerate(window):
        part = _with_rows(part, slab, index * shard_rows + start)
    return part


def _with_rows(part: jax.Array, rows: jax.Array, first: jax.Array | int) -> jax.Array:
    if not _has_lines(part):
        return jax.lax.dynamic_update_slice_in_dim(part, rows, first, 0)
    start, span = _span(part, first, len(rows))
    span = jax.lax.dynamic_update_slice_in_dim(span, rows, first - start, 0)
    lines = jax.lax.dynamic_update_slice_in_dim(_lines(part), _lines(span), _line(part, start), 0)
    return lines.reshape(part.shape)


def _has_lines(part: jax.Array) -> bool:
    """Whether it may be in the trainers' layout.

    To slice such an array by rows, the TPU compiler first copies all of it, padded to a width of
    128. Seen as lines of 128 values it is in the default layout already, and is sliced in place.
    """
    return part.ndim == 2 and part.dtype == np.float32 and len(part) % _GROUP == 0


def _span(part: jax.Array, first: jax.Array | int, count: int) -> tuple[jax.Array, jax.Array]:
    """The first row and the values of a run of whole groups that holds these rows."""
    length = min(len(part), round_up(count, _GROUP) + _GROUP)
    start = jax.numpy.minimum(first // _GROUP * _GROUP, len(part) - length)
    size = length * part.shape[1] // _LANES
    lines = jax.lax.dynamic_slice_in_dim(_lines(part), _line(part, start), size)
    return start, lines.reshape(length, part.shape[1])


def _lines(rows: jax.Array) -> jax.Array:
    return rows.reshape(-1, _LANES)


def _line(part: jax.Array, row: jax.Array) -> jax.Array:
    return row // _GROUP * (part.shape[1] // ALIGNMENT)
