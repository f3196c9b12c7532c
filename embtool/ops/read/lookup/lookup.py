"""`lookup`: rows by id, in the order asked."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np

from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import SourceTable, ids_for_keys
from embtool.errors import BadInput
from embtool.gradients.bags import Bags, combiner_for
from embtool.kernels.indices import distinct_with_places
from embtool.layout.layout import Layout
from embtool.ops.read.keys import KeyFinder
from embtool.ops.read.lookup.id_bags import bag_batches, has_offsets, pooled
from embtool.ops.read.lookup.id_lists import OpenedIds, Wanted, id_batches, opened_ids
from embtool.ops.shorthands import PickLike, as_pick
from embtool.ops.sources import ALL, as_list, only_table, open_whole, pick_tables
from embtool.reprs import brief_repr
from embtool.rows.readers import RowReader, take_each
from embtool.storage.inputs import PathLike
from embtool.tables.table import PARAMETERS, Table

_SUM_BYTES = 8  # Bags are summed in float64.
_COPIES = 4  # Of a batch: as read, in the order asked, the reader's temporaries and the caller's.
_INDEX_BYTES_PER_ROW = 80


@dataclass(frozen=True)
class Rows:
    """Some rows of a table. `arrays` has `parameters`, and the slots if they were asked for.

    With `offsets`, row k is pooled from the bag `ids[offsets[k] : offsets[k + 1]]`.
    `keys` has the key of each id, if they were asked for and the table has keys.
    """

    table: Table
    layout: Layout
    ids: np.ndarray
    arrays: Mapping[str, np.ndarray]
    offsets: np.ndarray | None = None
    keys: Sequence[str] | None = None

    __repr__ = brief_repr

    @property
    def parameters(self) -> np.ndarray:
        return self.arrays[PARAMETERS]

    def where(self) -> dict[str, np.ndarray]:
        """Give each row's `host`, `shard`, and `offset` among the table's rows in that shard."""
        if self.offsets is not None:
            raise BadInput("a pooled row lies in no one place: drop --where.")
        shards, offsets = self.layout.placement(self.table).locate(self.ids)
        return {"host": shards // self.layout.shards_per_host, "shard": shards, "offset": offsets}


def lookup(
    source: PathLike,
    ids: Wanted | None = None,
    *,
    pick: PickLike = ALL,
    keys: str | Sequence[str] = (),
    shard_id: int | None = None,
    slots: bool = False,
    combiner: str | None = None,
    show_keys: bool = False,
    run: Run = DEFAULT_RUN,
) -> Rows:
    """Read the rows `ids` of one table, or all rows of one shard. `ids` may be the path of a file.

    Bags of ids are pooled into a row each, by `combiner`: `sum`, `mean` or `sqrtn`. They are a
    mapping or a file with `ids`, `offsets` and perhaps `weights`; or, given a combiner, lists.
    With `show_keys`, the result has the rows' keys too.
    """
    batches = list(
        lookup_batches(
            source,
            ids,
            pick=pick,
            keys=keys,
            shard_id=shard_id,
            slots=slots,
            combiner=combiner,
            show_keys=show_keys,
            run=run,
        )
    )
    if len(batches) == 1:
        return batches[0]
    first = batches[0]
    arrays = {
        name: np.concatenate([rows.arrays[name] for rows in batches]) for name in first.arrays
    }
    sizes = [np.diff(rows.offsets) for rows in batches if rows.offsets is not None]
    offsets = np.concatenate([[0], *sizes]).cumsum() if sizes else None
    all_ids = np.concatenate([rows.ids for rows in batches])
    all_keys = None if first.keys is None else [key for rows in batches for key in rows.keys or ()]
    return replace(first, ids=all_ids, arrays=arrays, offsets=offsets, keys=all_keys)


def lookup_batches(
    source: PathLike,
    ids: Wanted | None = None,
    *,
    pick: PickLike = ALL,
    keys: str | Sequence[str] = (),
    shard_id: int | None = None,
    slots: bool = False,
    combiner: str | None = None,
    show_keys: bool = False,
    run: Run = DEFAULT_RUN,
) -> Iterator[Rows]:
    """Like `lookup`, in batches that fit `run.memory`. There is at least one, perhaps empty."""
    pick, keys = as_pick(pick), [str(key) for key in as_list(keys)]
    if [ids is not None, bool(keys), shard_id is not None].count(True) != 1:
        raise BadInput("lookup needs one of: ids, --ids FILE, --key, --shard-id.")
    run.warn_of_guards("a lookup")
    (opened,) = pick_tables(open_whole([source], pick, shard_id), pick)
    table, layout = only_table(opened), opened.layout or Layout()
    ids = ids_for_keys(table, keys, opened.name) if keys else ids
    with nullcontext() if ids is None else opened_ids(ids, table.spec, pick.records) as wanted:
        if combiner is None and (wanted is None or not has_offsets(wanted)):
            readers = table.readers if slots else {PARAMETERS: table.readers[PARAMETERS]}
            batches = _plain_batches(table.spec, readers, layout, wanted, shard_id, run.memory)
        elif slots or wanted is None:
            raise BadInput("bags are pooled into parameters alone: drop --slots and --shard-id.")
        else:
            batches = _pooled_batches(table, layout, wanted, combiner, run.memory)
        finder = KeyFinder(table.keys) if show_keys and table.keys else None
        for rows in batches:
            yield replace(rows, keys=finder.take(rows.ids)) if finder else rows


def _plain_batches(
    table: Table,
    readers: Mapping[str, RowReader],
    layout: Layout,
    ids: OpenedIds | None,
    shard_id: int | None,
    memory: int,
) -> Iterator[Rows]:
    most = _batch_rows(sum(reader.row_type.nbytes for reader in readers.values()), memory)
    if ids is None:
        batches = _shard_ids(layout, table, shard_id or 0, most)
    else:
        batches = id_batches(ids, table, most)
    no_ids = np.empty(0, np.int64)
    for batch in itertools.chain([next(batches, no_ids)], batches):
        yield Rows(table, layout, batch, _rows_in_order(readers, batch))


def _batch_rows(row_bytes: int, memory: int) -> int:
    return max(1, memory // (_COPIES * row_bytes + _INDEX_BYTES_PER_ROW))


def _pooled_batches(
    table: SourceTable, layout: Layout, ids: OpenedIds, combiner: str | None, memory: int
) -> Iterator[Rows]:
    spec, readers = table.spec, {PARAMETERS: table.readers[PARAMETERS]}
    combiner, most = combiner_for(spec, combiner), _batch_rows(spec.dim * _SUM_BYTES, memory)
    batches = bag_batches(ids, spec, most)
    no_bags = Bags(np.empty(0, np.int64), np.zeros(1, np.int64))
    for bags in itertools.chain([next(batches, no_bags)], batches):
        values = pooled(
            bags, combiner, lambda some: _rows_in_order(readers, some)[PARAMETERS], spec, most
        )
        yield Rows(spec, layout, bags.ids, {PARAMETERS: values}, bags.edges)


def _rows_in_order(readers: Mapping[str, RowReader], ids: np.ndarray) -> dict[str, np.ndarray]:
    """Read rows for ids in any order, repeats included. Each distinct row is read once."""
    wanted, places = distinct_with_places(ids)
    taken = take_each(readers, wanted)
    return {name: taken.pop(name).take(places, axis=0) for name in readers}


def _shard_ids(layout: Layout, table: Table, shard: int, most: int) -> Iterator[np.ndarray]:
    layout.check_shard(shard)
    placement = layout.placement(table)
    count = placement.shard_rows(shard)
    for start in range(0, count, most):
        yield placement.id_at(shard, np.arange(start, min(start + most, count)))
