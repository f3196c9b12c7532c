"""`load`: bringing tables, or one shard's rows, into a set."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace as changed
from typing import Any

import numpy as np

from embtool.engine.plan import block_bytes
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput, listed
from embtool.formats.arrays.increment import NotATable
from embtool.layout.target import KEEP_LAYOUT, Target
from embtool.ops.move.add_tables import add_tables
from embtool.ops.move.increments import apply_increments
from embtool.ops.sets import set_to_change
from embtool.ops.settings import configured
from embtool.ops.sources import (
    ALL,
    Pick,
    as_list,
    hints_of,
    only_table,
    open_whole,
    pick_tables,
    picked_names,
)
from embtool.rows.readers import RowReader
from embtool.rows.sharded import OneShard
from embtool.storage.inputs import PathLike, locate
from embtool.storage.interface import Location
from embtool.tables.dtypes import is_number
from embtool.tables.table import PARAMETERS, Table
from embtool.tableset import Commit, Draft


def load(
    path: PathLike,
    sources: PathLike | Iterable[PathLike],
    *,
    pick: Pick = ALL,
    slots: Mapping[str, PathLike] | None = None,
    optimizer: str | None = None,
    settings: Mapping[str, object] | None = None,
    replace: bool = False,
    shard_id: int | None = None,
    target: Target = KEEP_LAYOUT,
    run: Run = DEFAULT_RUN,
) -> Commit:
    """Copy tables from `sources` into the set at `path`, making it if need be.

    `slots` names a file for each slot of a single table. With `replace` and `shard_id`, only
    that shard's rows are taken, and the set's settings and layout stay. Files from
    `store(since=...)` are applied in order, and refused unless the set holds their base.
    """
    table_set, names = set_to_change(path), as_list(sources)
    if not names:
        raise BadInput("load needs a source.")
    if shard_id is not None and (not replace or optimizer or settings or target):
        raise BadInput("--shard-id needs --replace, and takes no optimizer, settings or layout.")

    slot_files = {slot: locate(file).pinned() for slot, file in (slots or {}).items()}

    def edit(draft: Draft) -> Mapping[str, Any]:
        draft.depends_on(slot_files.values())
        try:
            whole = open_whole(names, pick, shard_id)
        except NotATable as found:
            if slots or optimizer or settings or target or shard_id is not None:
                raise BadInput(
                    f"{found.path} holds only changed rows, so it takes no slot, optimizer, "
                    "settings, layout or shard."
                ) from None
            # A stream has been read by now, and `found` knows where its copy is.
            paths = [found.path] if len(names) == 1 else [locate(name).pinned() for name in names]
            return apply_increments(draft, paths, pick)
        if shard_id is not None:
            return _replace_shard(draft, whole, pick, slot_files, shard_id)
        present = draft.specs
        opened = [
            source.with_tables(
                _configured(_with_old_features(item, present), optimizer, settings or {}, source)
                for item in source.tables.values()
            )
            for source in _with_slot_files(pick_tables(whole, pick), slot_files, pick)
        ]
        return add_tables(draft, opened, target, replacing=replace)

    return table_set.commit(run, "load", edit, create=shard_id is None)


def _with_old_features(table: SourceTable, present: Mapping[str, Table]) -> SourceTable:
    """New rows from a format that records no features still serve the same model inputs."""
    new, old = table.spec, present.get(table.spec.name)
    if old is None or new.features or old.dim != new.dim:
        return table
    return table.with_spec(features=old.features, combiner=new.combiner or old.combiner)


def _configured(
    table: SourceTable, optimizer: str | None, settings: Mapping[str, object], source: Source
) -> SourceTable:
    try:
        return configured(table, optimizer, settings)
    except BadInput as error:
        raise BadInput(f"{source.name}: {error}") from None


def _with_slot_files(
    sources: list[Source], slots: Mapping[str, Location], pick: Pick
) -> list[Source]:
    if not slots:
        return sources
    if len(sources) > 1:
        raise BadInput("--slot adds to one table, so it takes one source.")
    table = only_table(sources[0])
    if PARAMETERS in slots:
        raise BadInput(f"{PARAMETERS!r} is not a slot: give it as the source.")
    readers = {slot: _slot_reader(file, slot, table.spec, pick) for slot, file in slots.items()}
    return [sources[0].with_tables([table.with_readers({**table.readers, **readers})])]


def _slot_reader(path: Location, slot: str, table: Table, pick: Pick) -> RowReader:
    from embtool.formats.arrays.tables import check_slot_shape
    from embtool.formats.catalog import open_arrays
    from embtool.formats.shards import per_shard

    sharded = per_shard.is_pattern(path)
    arrays = (
        per_shard.sharded_arrays(path, hints_of(pick).layout)[0] if sharded else open_arrays(path)
    )
    keys = [key for key in arrays if len(arrays) == 1 or key in (slot, f"{table.name}/{slot}")]
    if len(keys) != 1 or not is_number(arrays[keys[0]].dtype):
        raise BadInput(
            f"{path} needs one array of numbers, or one named {slot!r}: {listed(arrays)}."
        )
    what = f"{path}: table {table.name!r}: slot {slot!r}"
    check_slot_shape(arrays[keys[0]].shape, (table.rows, table.dim), what)
    return arrays[keys[0]].rows(1)


def _replace_shard(
    draft: Draft, whole: Sequence[Source], pick: Pick, slots: Mapping[str, Location], shard: int
) -> dict[str, Any]:
    if len(whole) == 1 and whole[0].unnamed:  # The arrays of a Retrieve op, for a table of the set.
        pick = changed(
            pick, tables=picked_names(draft.specs.values(), pick, draft.root), table_ids=()
        )
        if len(pick.tables) > 1:
            raise BadInput(f"{whole[0].name}: pick its table with --table: {listed(pick.tables)}.")
    rows = {}
    for source in _with_slot_files(pick_tables(whole, pick), slots, pick):
        picked_names(draft.specs.values(), Pick(tables=list(source.tables)), draft.root)
        for name, table in source.tables.items():
            rows[name] = _put_shard(draft, source, table, shard)
        draft.depends_on(source.paths)
    return {"tables": list(rows), "shard_id": shard, "rows_changed": sum(rows.values())}


def _put_shard(draft: Draft, source: Source, table: SourceTable, shard: int) -> int:
    spec, layout = draft.specs[table.spec.name], draft.layout
    layout.check_shard(shard)
    placement, where = layout.placement(spec), f"{source.name}: table {spec.name!r}"
    count = placement.shard_rows(shard)
    if dict(table.spec.arrays) != dict(spec.arrays):
        raise BadInput(f"{where} has {_shapes(table.spec)}, but the set has {_shapes(spec)}.")
    if table.spec.rows == spec.rows:
        if (
            source.layout
            and source.layout.shards > 1
            and source.layout.placement(spec) != placement
        ):
            raise BadInput(
                f"{where} lies in {source.layout}, unlike the set, so its shard {shard} is another."
            )
        readers: Mapping[str, RowReader] = {
            array: OneShard(reader, placement, shard) for array, reader in table.readers.items()
        }
    elif table.spec.rows == max(1, count) and not source.layout:
        readers = table.readers
    else:
        raise BadInput(
            f"{where} has {table.spec.rows} rows, but the set's has {spec.rows}, "
            f"{count} of them in shard {shard}."
        )
    step = max(1, block_bytes(draft.run.memory) // spec.row_bytes)
    ranges = ((start, min(start + step, count)) for start in range(0, count, step))
    changes = (
        (
            placement.id_at(shard, np.arange(start, stop)),
            {array: reader.slice(start, stop) for array, reader in readers.items()},
        )
        for start, stop in ranges
    )
    if draft.run.group.is_chief:
        draft.put_batches(spec.name, count, changes)
    return count


def _shapes(table: Table) -> str:
    return listed(
        f"{name} {list(row.shape)} {row.dtype.name}" for name, row in table.arrays.items()
    )
