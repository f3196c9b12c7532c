"""One table's rows, out of and into the padded array of its SparseCore stack."""

from collections.abc import Callable, Sequence

import numpy as np

from embtool.layout.placement import Block, Placement
from embtool.rows.readers import ConvertedRows, RowReader
from embtool.rows.sharded import ShardedRows, write_slabs
from embtool.tables.table import RowType


def unstacked(stack: RowReader, placement: Placement, row_offset: int, dim: int) -> RowReader:
    """The table that starts at `row_offset` in each shard, and is `dim` wide."""
    shard_rows, row_type = stack.rows // placement.shards, stack.row_type
    if row_type.shape not in ((), (dim,)):
        stack = ConvertedRows(stack, RowType(row_type.dtype, (dim,)), lambda rows, _: rows[:, :dim])
    return ShardedRows(
        placement,
        stack.row_type,
        lambda shard: (shard * 0, shard * shard_rows + row_offset),
        lambda _: stack,
        unpacks=stack.unpacks,
        costs=stack.costs,
    )


def table_rows_below(tables: Sequence[tuple[Placement, int]], stack_rows: int, row: int) -> int:
    """How many of a stack's first rows belong to these tables, each given with its row offset."""
    count = 0
    for placement, offset in tables:
        shard, inside = divmod(row, stack_rows // placement.shards)
        count += int(placement.rows_before(shard))
        count += min(max(0, inside - offset), placement.shard_rows(shard))
    return count


def widened(table: RowReader, wide: RowType, fill: float) -> RowReader:
    """A table's rows, padded with columns of `fill` to the width of its stack."""

    def pad(rows: np.ndarray, ids: np.ndarray) -> np.ndarray:
        out, dim = wide.empty(len(rows)), rows.shape[1]
        out[:, :dim], out[:, dim:] = rows, fill
        return out

    return table if table.row_type == wide else ConvertedRows(table, wide, pad)


def into_slices(
    write: Callable[[int, int, memoryview], None],
    shards_per_slice: int = 1,
    shard_rows: int = 0,
    row_offset: int = 0,
) -> Callable[[Block, list[np.ndarray]], None]:
    """A writer of blocks, for an array that is saved in slices: `write(slice, offset, bytes)`.

    The table starts at `row_offset` in each shard, and a shard has `shard_rows` rows.
    """

    def write_block(block: Block, values: list[np.ndarray]) -> None:
        row_bytes = values[0][:1].nbytes

        def write_slab(shard: int, row: int, data: memoryview) -> None:
            number, within = divmod(shard, shards_per_slice)
            write(number, int(within * shard_rows + row_offset + row) * row_bytes, data)

        write_slabs(block, values[0], write_slab)

    return write_block
