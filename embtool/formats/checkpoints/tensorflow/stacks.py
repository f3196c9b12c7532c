"""The SparseCore layouts of a v3 checkpoint: which tables lie where in each stacked variable."""

import base64
import math
from collections.abc import Iterator, Mapping, Sequence

from embtool.formats.checkpoints.stacked_rows import unstacked
from embtool.formats.checkpoints.tensorflow import names, protos
from embtool.formats.checkpoints.tensorflow.bundle import Bundle, Variable
from embtool.formats.checkpoints.tensorflow.origin import Origin
from embtool.formats.checkpoints.tensorflow.protos import Proto, TableLayout
from embtool.formats.metadata import Malformed
from embtool.layout.layout import SPARSECORE, Layout, Stack
from embtool.layout.placement import Placement
from embtool.layout.stacking import PaddedStack
from embtool.rows.readers import RowReader
from embtool.tables.bounds import MAX_SHARDS
from embtool.tables.table import Table
from embtool.units import ceil_div

USUAL_CORES_PER_CHIP = 4


def read_layouts(bundle: Bundle) -> Iterator[tuple[str, dict[str, list[TableLayout]]]]:
    """The key of each record of layouts, with its tables by the key of their stack."""
    for key in bundle.variables:
        owner, last = names.split_object_key(key)
        if last == names.LAYOUTS_NAME and (stored := bundle.string(key)):
            stacks: dict[str, list[TableLayout]] = {}
            record = protos.parse("TableLayouts", stored)
            for table in sorted(record.tables, key=lambda item: item.sparse_core_shard_row_offset):
                stack_key = names.object_key(owner, table.stacked_table_name)
                stacks.setdefault(stack_key, []).append(table)
            if len({table.table_name for table in record.tables}) < len(record.tables):
                raise Malformed("its SparseCore layouts list a table twice")
            if stacks:
                yield key, stacks


def check_members(members: Sequence[TableLayout], stack: Variable) -> None:
    rows, width = stack.shape
    cores, end = members[0].num_sparse_cores, 0
    for table in members:
        shape, start = table.unsharded_shape, table.sparse_core_shard_row_offset
        if not (
            1 <= table.num_partitions <= table.num_sparse_cores == cores <= MAX_SHARDS
            and cores % table.num_partitions == 0
            and cores * table.total_rows_per_sparse_core_shard == rows
            and len(shape) == len(table.unsharded_padded_shape) == 2
            and shape[0] > 0
            and 0 < shape[1] <= width
            and end <= start <= rows // cores - ceil_div(shape[0], cores)
        ):
            raise Malformed(f"the layout of table {table.table_name!r} does not fit {stack.key!r}")
        end = start + ceil_div(shape[0], cores)


def rotation_of(member: TableLayout) -> int:
    return member.sparse_core_shard_rotation % member.num_sparse_cores


def member_rows(member: TableLayout, arrays: Mapping[str, RowReader]) -> dict[str, RowReader]:
    rows, dim = member.unsharded_shape
    placement = Placement(
        rows, member.num_sparse_cores, interleaved=True, rotation=rotation_of(member)
    )
    offset = member.sparse_core_shard_row_offset
    return {name: unstacked(array, placement, offset, dim) for name, array in arrays.items()}


def member_text(member: TableLayout) -> str:
    return base64.b64encode(member.SerializeToString()).decode()


def layout_of(member: TableLayout, stacks: Sequence[Stack], file_count: int) -> Layout:
    cores, chips = member.num_sparse_cores, member.num_partitions
    hosts = 1 if chips % file_count else file_count
    return Layout(SPARSECORE, cores, hosts, None, cores // chips, stacks=tuple(stacks))


def cores_per_chip(layout: Layout) -> int:
    return math.gcd(layout.shards, layout.sparsecores_per_device or USUAL_CORES_PER_CHIP)


def _saved_layout(table: Table) -> Proto:
    return protos.parse("TableLayout", base64.b64decode(Origin.of(table).sparsecore or ""))


def padded_as_saved(tables: Sequence[Table]) -> PaddedStack:
    """The stack of these tables, with the padding that its checkpoint had."""
    saved = {table.name: _saved_layout(table) for table in tables}
    first = saved[tables[0].name]
    return PaddedStack(
        first.num_sparse_cores,
        first.total_rows_per_sparse_core_shard,
        first.unsharded_padded_shape[1],
        {name: member.sparse_core_shard_row_offset for name, member in saved.items()},
        {name: member.unsharded_padded_shape[0] for name, member in saved.items()},
    )


def describe(table: Table, name: str, stack: Stack, padded: PaddedStack, chips: int) -> TableLayout:
    """A table's layout. The fields that no layout changes stay as its checkpoint had them."""
    member = _saved_layout(table)
    member.per_sparse_core_batch_size *= member.num_sparse_cores
    member.per_sparse_core_batch_size //= padded.shards
    member.table_name, member.stacked_table_name = name, stack.name
    member.num_sparse_cores, member.num_partitions = padded.shards, chips
    member.total_rows_per_sparse_core_shard = padded.shard_rows
    member.unsharded_shape[:] = table.rows, table.dim
    member.unsharded_padded_shape[:] = padded.padded_rows[table.name], padded.width
    member.sparse_core_shard_row_offset = padded.row_offsets[table.name]
    member.sparse_core_shard_rotation = stack.rotations[stack.tables.index(table.name)]
    return member
