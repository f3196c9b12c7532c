"""`lookup`: rows by id, in the order asked."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from embtool.core.errors import BadInput
from embtool.core.layout import Layout
from embtool.core.tables import PARAMETERS, Table
from embtool.engine.rows import RowReader
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.ops.id_lists import Ids, id_batches
from embtool.ops.keys import ids_for_keys
from embtool.ops.sources import ALL, PathLike, Pick, only_table, open_whole, pick_tables

_COPIES = 4  # Gathered, reordered, the reader's temporaries, and the caller's.
_INDEX_BYTES_PER_ROW = 80


@dataclass(frozen=True)
class Rows:
    """Some rows of a table. `arrays` has `parameters`, and the slots if they were asked for."""

    table: Table
    layout: Layout
    ids: np.ndarray
    arrays: Mapping[str, np.ndarray]

    @property
    def parameters(self) -> np.ndarray:
        return self.arrays[PARAMETERS]

    def where(self) -> dict[str, np.ndarray]:
        """Each row's `host`, `shard`, and `offset` among the table's rows in that shard."""
        shards, offsets = self.layout.placement(self.table).locate(self.ids)
        return {"host": shards // self.layout.shards_per_host, "shard": shards, "offset": offsets}


def lookup(
    source: PathLike,
    ids: Ids | None = None,
    *,
    pick: Pick = ALL,
    keys: Sequence[str] = (),
    shard_id: int | None = None,
    slots: bool = False,
    run: Run = DEFAULT_RUN,
) -> Rows:
    """The rows `ids` of one table, or all rows of one shard. `ids` may be the path of a file."""
    batches = list(
        lookup_batches(source, ids, pick=pick, keys=keys, shard_id=shard_id, slots=slots, run=run)
    )
    if len(batches) == 1:
        return batches[0]
    first = batches[0]
    arrays = {
        name: np.concatenate([rows.arrays[name] for rows in batches]) for name in first.arrays
    }
    return Rows(first.table, first.layout, np.concatenate([rows.ids for rows in batches]), arrays)


def lookup_batches(
    source: PathLike,
    ids: Ids | None = None,
    *,
    pick: Pick = ALL,
    keys: Sequence[str] = (),
    shard_id: int | None = None,
    slots: bool = False,
    run: Run = DEFAULT_RUN,
) -> Iterator[Rows]:
    """Like `lookup`, in batches that fit `run.memory`. There is at least one, perhaps empty."""
    if (ids is not None) + bool(keys) + (shard_id is not None) != 1:
        raise BadInput("lookup needs one of: ids, --ids FILE, --key, --shard-id.")
    (opened,) = pick_tables(open_whole([source], pick, shard_id), pick)
    table, layout = only_table(opened), opened.layout or Layout()
    ids = ids_for_keys(table, keys, opened.name) if keys else ids
    readers = {name: item for name, item in table.readers.items() if slots or name == PARAMETERS}
    row_bytes = sum(reader.row_type.nbytes for reader in readers.values())
    most = max(1, run.memory // (_COPIES * row_bytes + _INDEX_BYTES_PER_ROW))
    batches = (
        _shard_ids(layout, table.spec, shard_id or 0, most)
        if ids is None
        else id_batches(ids, table.spec, most)
    )
    batch: np.ndarray | None = next(batches, np.empty(0, np.int64))
    while batch is not None:
        yield Rows(table.spec, layout, batch, rows_in_order(readers, batch))
        batch = next(batches, None)


def rows_in_order(readers: Mapping[str, RowReader], ids: np.ndarray) -> dict[str, np.ndarray]:
    """Rows for ids in any order, repeats included. Each distinct row is read once."""
    wanted, places = np.unique(ids, return_inverse=True)
    return {name: reader.take(wanted).take(places, axis=0) for name, reader in readers.items()}


def _shard_ids(layout: Layout, table: Table, shard: int, most: int) -> Iterator[np.ndarray]:
    layout.check_shard(shard)
    placement = layout.placement(table)
    count = placement.shard_rows(shard)
    for start in range(0, count, most):
        yield placement.id_at(shard, np.arange(start, min(start + most, count)))
