"""What a stack takes of a device's memory in training, and what the TPU compiler allows."""

from collections.abc import Mapping
from dataclasses import dataclass

from embtool.errors import log
from embtool.layout.layout import SPARSECORE, Layout, Stack
from embtool.layout.slices import Slice
from embtool.layout.stacking import ALIGNMENT, PaddedStack, pad_stack
from embtool.tables.bounds import INT32_MAX
from embtool.tables.table import Table
from embtool.units import GIB, MIB, ceil_div, round_up

MOST_ARRAY_BYTES = 16 * GIB  # Of one array on one device, in every generation with SparseCores.
DEFAULT_LIMIT = 256  # jax-tpu-embedding's, for both ids and unique ids.
_FEWEST_SPARSECORES_PER_DEVICE = 2
_MOST_MINIBATCHES = 64
_SMALL_TEMPORARIES = 4 * MIB
_WORD = 4  # Ids, weights, activations and gradients all have 32 bits.


@dataclass(frozen=True, kw_only=True)
class StackDemand:
    """What a training step asks of one stack.

    basis: where the limits come from: `measured`, `estimated`, `recorded` or `default`.
    samples: of all its features in the global batch. 0 if no batch size is known.
    buffer_size: the ids that a device is sent.
    """

    stack: str
    max_ids_per_partition: int
    max_unique_ids_per_partition: int
    basis: str
    samples: int
    buffer_size: int


@dataclass(frozen=True)
class Estimates:
    """The bytes that a device needs during a step, besides the tables.

    widening: what narrower arrays grow by, since the trainer holds whole rows of float32.
    """

    id_buffers: int = 0
    activations: int = 0
    temporaries: int = 0
    widening: int = 0

    @property
    def total(self) -> int:
        return self.id_buffers + self.activations + self.temporaries + self.widening

    def __add__(self, other: "Estimates") -> "Estimates":
        return Estimates(
            self.id_buffers + other.id_buffers,
            self.activations + other.activations,
            self.temporaries + other.temporaries,
            self.widening + other.widening,
        )


def padded_bytes(stack: PaddedStack, tables: Mapping[str, Table]) -> int:
    """Return what a stack and its slots take on all devices together."""
    return sum(
        rows * row.dtype.itemsize * (stack.width if row.shape else 1)
        for name, rows in stack.padded_rows.items()
        for row in tables[name].arrays.values()
    )


def largest_buffer(max_ids: int, layout: Layout | Slice, *, minibatching: bool) -> int:
    """The library's default for the ids of a device, which is also the most that it accepts."""
    size = round_up(max_ids, ALIGNMENT) * _cores(layout) * layout.shards
    return size * _MOST_MINIBATCHES if minibatching else size


def estimate_step(
    demand: StackDemand, stack: Stack, tables: Mapping[str, Table], layout: Layout
) -> Estimates:
    """The factors are fitted to what the compiler reports, and err on the high side."""
    padded, cores = pad_stack(stack, tables, layout.shards), _cores(layout)
    arrays, row = max(len(tables[name].arrays) for name in stack.tables), padded.width * _WORD
    stored = padded_bytes(padded, tables) * cores // layout.shards
    id_buffers = 3 * _WORD * demand.buffer_size  # An id, its sample and its weight.
    uniques = min(demand.max_unique_ids_per_partition, demand.max_ids_per_partition)
    # Each SparseCore has room for the most unique rows that every sender may ask of it.
    working_rows = max(3, 2 * arrays) * cores * layout.shards * round_up(uniques, ALIGNMENT)
    return Estimates(
        id_buffers=id_buffers,
        activations=2 * demand.samples * cores // layout.shards * row,  # With their gradients.
        temporaries=working_rows * row + id_buffers + _SMALL_TEMPORARIES,
        widening=max(0, arrays * _largest_array(stack, tables, layout) - stored),
    )


def oversized(stack: Stack, tables: Mapping[str, Table], layout: Layout) -> str | None:
    """Why this stack would be refused for its size, if it would."""
    start = pad_stack(stack, tables, layout.shards).row_offsets[stack.tables[-1]] * layout.shards
    if start > INT32_MAX:
        return (
            f"table {stack.tables[-1]!r} starts at row {start:,} of stack {stack.name!r}, but "
            "jax-tpu-embedding's ids have 32 bits. Unstack its tables with --stack none."
        )
    size = _largest_array(stack, tables, layout)
    if size <= MOST_ARRAY_BYTES:
        return None
    alone = (Stack(name, (name,), (0,)) for name in stack.tables)
    if all(_largest_array(item, tables, layout) <= MOST_ARRAY_BYTES for item in alone):
        way_out = "Unstack its tables with --stack none, or take a larger slice."
    else:
        way_out = "Take a larger slice, or split the table."
    return (
        f"an array of stack {stack.name!r} takes {gib_above(size)} on a device, but the TPU "
        f"compiler allows {MOST_ARRAY_BYTES // GIB} GiB. {way_out}"
    )


def warn_of_oversized(layout: Layout, tables: Mapping[str, Table]) -> None:
    if layout.strategy != SPARSECORE:
        return
    for stack in layout.stacks_of(tables):
        if reason := oversized(stack, tables, layout):
            where = layout.topology or f"{layout.shards} SparseCores"
            log.warning(f"a training step will not compile for {where}: {reason}")


def gib_above(size: int) -> str:
    """Rounded up, so that a size just over a bound does not read as the bound."""
    return f"{ceil_div(size * 100, GIB) / 100:,.2f} GiB"


def _largest_array(stack: Stack, tables: Mapping[str, Table], layout: Layout) -> int:
    """The trainer holds float32, whatever the tables are stored as."""
    padded = pad_stack(stack, tables, layout.shards)
    return padded.shard_rows * _cores(layout) * padded.width * _WORD


def _cores(layout: Layout | Slice) -> int:
    """A checkpoint may not record them. The fewest then give a size that is never too high."""
    return layout.sparsecores_per_device or _FEWEST_SPARSECORES_PER_DEVICE
