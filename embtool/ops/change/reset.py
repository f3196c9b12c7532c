"""`reset`: giving some rows and their slots initial values, or the ones that they had elsewhere."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TypedDict

import numpy as np

from embtool.containers.detect import Container
from embtool.containers.kinds import Kind
from embtool.engine.plan import Transfer, thread_bytes
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import SourceTable
from embtool.errors import BadInput, listed, log, unknown
from embtool.ops.change.key_files import VocabularyFile, quoted_key
from embtool.ops.change.new_rows import Initializer, fresh_rows
from embtool.ops.change.resize import table_to_change
from embtool.ops.move.dtypes import cast_rows
from embtool.ops.read.keys import KeyFinder, required_keys
from embtool.ops.read.lookup.id_lists import id_batches, opened_ids
from embtool.ops.read.matching import Counterparts, counterparts, distinct_keys, named_like
from embtool.ops.shorthands import PickLike, as_pick
from embtool.ops.sources import ALL, Pick, open_source, set_to_change
from embtool.rows.readers import RowReader, take_each
from embtool.rows.sorting.key_lists import KEY_BATCH, KeyList, in_batches
from embtool.rows.sorting.reorder import BUCKETS, NO_ROW, Buckets, MovedRows, Spool
from embtool.storage.inputs import PathLike
from embtool.tables.dtypes import is_float
from embtool.tables.ids import distinct
from embtool.tables.table import ID, PARAMETERS, Table
from embtool.tableset import Commit, Draft
from embtool.units import ceil_div


class ResetDetails(TypedDict):
    """`source` is None for initial values."""

    tables: list[str]
    rows_changed: int
    source: str | None


def reset(
    path: PathLike,
    ids: Iterable[int] | PathLike | None = None,
    *,
    keys: Iterable[str] | PathLike | None = None,
    source: PathLike | None = None,
    pick: PickLike = ALL,
    init: str = "normal",
    seed: int = 0,
    init_scale: float | str | None = None,
    run: Run = DEFAULT_RUN,
) -> Commit[ResetDetails]:
    """Reset some rows of one table, with their slots. `ids` or `keys` may be the path of a file.

    They get what `create` gives for `init`, `seed` and `init_scale`, which may be `"table"` for the
    table's own spread. Or else they get the values that they have in `source`: by key if both
    tables have keys, and otherwise by id. The table's step stays.
    """
    pick = as_pick(pick)
    if (ids is None) == (keys is None):
        raise BadInput("reset needs one of: --ids FILE, --keys FILE.")
    if source is not None and (init, seed, init_scale) != ("normal", 0, None):
        raise BadInput(
            "the rows come from --from, so --init, --init-scale and --seed cannot apply."
        )
    initializer = Initializer(init, seed, init_scale)

    def edit(draft: Draft) -> ResetDetails:
        table = table_to_change(draft, pick)
        spec = table.spec
        if keys is not None:
            batches = _ids_of_keys(draft, table, keys, pick)
        else:
            assert ids is not None
            batches = _given_ids(draft, spec, ids, pick)
        chosen = _sorted_distinct(batches, spec)
        draft.had_empty_list = not chosen.rows
        if source is None:
            readers = initializer.rows(table, spec.rows, needed=chosen.rows > 0)
        else:
            readers = _rows_in(draft, source, table, chosen, pick)
        changes = _changes(chosen, readers, spec, run)
        if run.dry_run:
            for _ in changes:  # A value that the table's dtype cannot hold is refused here too.
                pass
        if run.group.is_chief:
            draft.put_batches(spec.name, chosen.rows, changes)
        name = None if source is None else str(source)
        return ResetDetails(tables=[spec.name], rows_changed=chosen.rows, source=name)

    return set_to_change(path).commit(run, "reset", edit)


def _given_ids(
    draft: Draft, table: Table, ids: Iterable[int] | PathLike, pick: Pick
) -> Iterator[np.ndarray]:
    with opened_ids(ids, table, pick.records) as opened:
        if isinstance(opened, Container):
            draft.depends_on(opened.inputs)
            if opened.kind is Kind.EMPTY:  # As from a `find` that found nothing.
                return
        yield from id_batches(opened, table, KEY_BATCH)


def _ids_of_keys(
    draft: Draft, table: SourceTable, keys: Iterable[str] | PathLike, pick: Pick
) -> Iterator[np.ndarray]:
    where = f"{draft.root}: table {table.spec.name!r}"
    known = distinct_keys(required_keys(table, draft.root), where)
    if isinstance(keys, str | os.PathLike):
        file = VocabularyFile(keys, pick.records, may_be_empty=True)
        draft.depends_on(file.inputs)
        wanted = file.as_choice(known)
    else:
        wanted = KeyList(in_batches(dict.fromkeys(map(str, keys))))
    if not len(wanted):
        return
    start = 0
    for ids in wanted.origins_in(known)[0].chunks(KEY_BATCH):
        if len(absent := np.flatnonzero(ids == NO_ROW)):
            raise BadInput(f"{where} has no key {quoted_key(wanted.key_at(start + absent[0]))}.")
        start += len(ids)
        yield ids


def _sorted_distinct(batches: Iterable[np.ndarray], table: Table) -> RowReader:
    buckets, ordered = Buckets(ID.dtype), Spool(ID)
    for ids in batches:
        buckets.add(ids, ids // ceil_div(table.rows, BUCKETS))
    for bucket in buckets.with_at_least(1):
        ordered.append(distinct(buckets.read(bucket)))
    return ordered.reader()


def _rows_in(
    draft: Draft, source: PathLike, table: SourceTable, chosen: RowReader, pick: Pick
) -> dict[str, RowReader]:
    """Readers of what `source` holds for the table's rows, by the table's ids and in its dtypes."""
    spec, opened = table.spec, open_source(source, pick, everything=True)
    draft.depends_on(opened.paths)
    tables = named_like(opened.with_tables([table]), opened).tables
    if spec.name not in tables:
        raise unknown("table", spec.name, tables, opened.name)
    other, where = tables[spec.name], f"{opened.name}: table {spec.name!r}"
    matched = counterparts(table, other, opened.name)
    _check_has_rows(table, chosen, matched, where)
    readers = {}
    for array in (PARAMETERS, *_shared_slots(spec, other.spec)):
        remedy = "Reset that row without --from."
        reader = cast_rows(other.readers[array], spec.arrays[array].dtype, where, remedy)
        readers[array] = reader if matched.origins is None else MovedRows(reader, matched.origins)
    if missing := [slot for slot in spec.slots if slot not in readers]:
        log.warning(
            f"{where} has no {listed(missing)} that fits, so the rows get initial values there"
        )
    return fresh_rows(spec, readers[PARAMETERS], needed=bool(missing)) | readers


def _shared_slots(table: Table, other: Table) -> list[str]:
    """The slots that mean the same in both. Two optimizers may use one name in different senses."""
    if table.optimizer and other.optimizer and table.optimizer.name != other.optimizer.name:
        return []
    return [
        slot
        for slot in table.slots
        if (theirs := other.arrays.get(slot))
        and theirs.shape == (ours := table.arrays[slot]).shape
        and (theirs == ours or (is_float(theirs.dtype) and is_float(ours.dtype)))
    ]


def _check_has_rows(
    table: SourceTable, chosen: RowReader, matched: Counterparts, where: str
) -> None:
    for ids in chosen.chunks():
        if matched.origins is None:
            absent = ids[ids >= matched.count]
        else:
            absent = ids[matched.origins.take(ids) == NO_ROW]
        if len(absent):
            row = f"id {absent[0]}"
            if matched.origins is not None and table.keys:
                row = f"the key {quoted_key(KeyFinder(table.keys).take(absent[:1])[0])}"
            raise BadInput(
                f"{where} has no row with {row}. Reset the rows that it lacks without --from."
            )


def _changes(
    chosen: RowReader, readers: Mapping[str, RowReader], table: Table, run: Run
) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    done, most = 0, max(1, thread_bytes(run.memory) // Transfer.cost_of_row(table.row_bytes))
    for ids in chosen.chunks(most):
        yield ids, take_each(readers, ids)
        done += len(ids)
        run.report("resetting", done * table.row_bytes, chosen.rows * table.row_bytes)
