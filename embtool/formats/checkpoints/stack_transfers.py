"""The transfer of one table into the padded array of its SparseCore stack."""

from collections.abc import Callable, Sequence

from embtool.engine.group import Group
from embtool.engine.plan import Transfer
from embtool.formats.checkpoints.stacked_rows import into_slices
from embtool.layout.placement import Placement
from embtool.layout.stacking import PaddedStack
from embtool.rows.readers import ConstantRows, RowReader
from embtool.storage.location import Location
from embtool.tables.dtypes import raw_bytes


def stack_transfer(
    reader: RowReader,
    placement: Placement,
    padded: PaddedStack,
    name: str,
    write: Callable[[int, int, memoryview], None],
    slices: int,
    files: int,
    path: Callable[[int], Location],
    fill: float = 0,
) -> Transfer:
    """For an array that is saved in equal `slices`, by `write(slice, offset, bytes)`.

    A stack's transfers must be listed together, in the order of their rows. The table's
    padded rows hold `fill`.
    """
    start, per_slice = padded.row_offsets[name], placement.shards // slices
    later = (offset for offset in padded.row_offsets.values() if offset > start)
    stop, row_bytes = min(later, default=padded.shard_rows), reader.row_type.nbytes
    padding = ConstantRows(stop, reader.row_type, fill)

    def pad(shards: Sequence[int]) -> None:
        for shard in shards:
            number, within = divmod(shard, per_slice)
            for row in range(start + placement.shard_rows(shard), stop, reader.chunk_rows):
                values = padding.slice(row, min(row + reader.chunk_rows, stop))
                write(number, (within * padded.shard_rows + row) * row_bytes, raw_bytes(values))

    rows = into_slices(write, per_slice, padded.shard_rows, start)
    is_stacked = start > min(padded.row_offsets.values())
    return Transfer([reader], rows, placement, files=files, path=path, stacked=is_stacked, pad=pad)


def pad_on_disk(transfer: Transfer, group: Group) -> None:
    """Write the padded rows of this process's files, which a disk would leave at zero."""
    assert transfer.pad
    assert transfer.path
    if not transfer.path(0).store.costs.part_bytes:  # Elsewhere, they are written in their turn.
        mine, per_file = group.share(transfer.files), transfer.placement.shards // transfer.files
        transfer.pad(range(mine.start * per_file, mine.stop * per_file))
