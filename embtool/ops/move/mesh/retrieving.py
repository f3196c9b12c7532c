"""Reading a table's rows by id from the devices that this process can address."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from embtool.engine.group import Group
from embtool.errors import BadInput, listed
from embtool.layout.layout import Layout
from embtool.layout.placement import Index
from embtool.layout.stacking import PaddedStack
from embtool.ops.move.mesh.device_rows import rows_of
from embtool.rows.readers import RowReader
from embtool.rows.sharded import ShardedRows
from embtool.tables.dtypes import bits
from embtool.tables.table import RowType, Table

_LEAST_FETCH = 256


def stack_readers(
    stack: str,
    given: Mapping[str, jax.Array],
    wanted: Mapping[str, RowType],
    padded: PaddedStack,
    layout: Layout,
    tables: Mapping[str, Table],
) -> dict[str, dict[str, RowReader]]:
    """Make a reader of each array of each table in a stack."""
    if not isinstance(given, Mapping) or given.keys() != wanted.keys():
        raise BadInput(
            f"stack {stack!r} needs a mapping with exactly the arrays {listed(wanted)}, "
            "since rows and their slots change together."
        )
    readers: dict[str, dict[str, RowReader]] = {name: {} for name in padded.row_offsets}
    for array, row in wanted.items():
        parts = _local_parts(given[array], row, padded, f"stack {stack!r}: {array!r}")
        for name, of_table in readers.items():
            of_table[array] = _table_rows(parts, tables[name], array, padded, layout)
    return readers


def _local_parts(
    array: object, row: RowType, padded: PaddedStack, what: str
) -> dict[int, jax.Array]:
    """Return the parts of the array that lie on this process's devices, by their position."""
    shape = (padded.rows, *row.shape)
    if not isinstance(array, jax.Array):
        raise BadInput(f"{what} is a {type(array).__name__}, not a jax.Array.")
    if array.is_deleted():
        raise BadInput(f"{what} was donated or deleted. Pass the arrays of the last step.")
    if (array.shape, array.dtype) != (shape, row.dtype):
        raise BadInput(
            f"{what} is {list(array.shape)} {array.dtype.name}, but was {list(shape)} "
            f"{row.dtype.name} on the mesh."
        )
    rows, *width = array.sharding.shard_shape(shape)
    if tuple(width) != row.shape or rows % padded.shard_rows:
        raise BadInput(f"{what} must be sharded by rows alone, with whole shards on a device.")
    return {(item.index[0].start or 0) // rows: item.data for item in array.addressable_shards}


def _table_rows(
    parts: Mapping[int, jax.Array], table: Table, array: str, padded: PaddedStack, layout: Layout
) -> RowReader:
    per_part = len(next(iter(parts.values()))) // padded.shard_rows
    row, offset = table.arrays[array], padded.row_offsets[table.name]

    def where(shard: Index) -> tuple[Index, Index]:
        return shard // per_part, shard % per_part * padded.shard_rows + offset

    return ShardedRows(layout.placement(table), row, where, lambda n: _DeviceRows(parts[n], row))


class _DeviceRows(RowReader):
    """One device's rows without their padded columns, fetched a few at a time."""

    def __init__(self, part: jax.Array, row_type: RowType) -> None:
        super().__init__(len(part), row_type)
        self._part = part

    def read(self, start: int, out: np.ndarray) -> None:
        most = 1 << (self.chunk_rows.bit_length() - 1)
        for done in range(0, len(out), most):
            piece = out[done : done + most]
            # Powers of two, so that few kernels are compiled.
            length = min(self.rows, max(_LEAST_FETCH, 1 << (len(piece) - 1).bit_length()))
            first = min(start + done, self.rows - length)
            fetched = np.asarray(rows_of(self._part, first, length))[start + done - first :]
            bits(piece)[...] = fetched[tuple(map(slice, piece.shape))]


@contextlib.contextmanager
def group_holding(arrays: Sequence[jax.Array], layout: Layout, group: Group) -> Iterator[Group]:
    """Join the processes that hold these arrays, ranked so that each owns the hosts it holds."""
    if all(array.is_fully_addressable for array in arrays):
        yield group
        return
    from embtool.cluster.processes import Processes
    from embtool.cluster.transport import Transport

    joined = Processes(Transport(), 0) if group.size == 1 else None
    everyone = joined or group
    try:
        yield _Reranked(everyone, _ranks(arrays, layout, everyone))
    except BaseException as error:
        if joined:
            joined.fail(error)
        raise


def _ranks(arrays: Sequence[jax.Array], layout: Layout, group: Group) -> list[int]:
    """With the rows cut into one equal part for each process, find which part each holds."""
    runs = {_run_held(array, group.size) for array in arrays}
    ranks = group.collect(runs.pop() if len(runs) == 1 else -1)
    if sorted(ranks) != list(range(group.size)) or layout.hosts % group.size:
        raise BadInput(
            "each process must hold one run of consecutive shards, the same in all arrays. "
            "Make the mesh from jax.devices(), in order."
        )
    return ranks


def _run_held(array: jax.Array, runs: int) -> int:
    held = {item.index[0].indices(len(array))[:2] for item in array.addressable_shards}
    start, stop, share = min(held)[0], max(held)[1], len(array) // runs
    whole = sum(high - low for low, high in held) == stop - start == share
    return start // share if whole and start % share == 0 else -1


class _Reranked(Group):
    def __init__(self, inner: Group, ranks: Sequence[int]) -> None:
        self.rank, self.size = ranks[inner.rank], inner.size
        self._inner = inner
        self._ranks = ranks

    def exchange(self, parcels: Sequence[np.ndarray]) -> list[np.ndarray]:
        received = self._inner.exchange([parcels[rank] for rank in self._ranks])
        return [received[self._ranks.index(rank)] for rank in range(self.size)]
