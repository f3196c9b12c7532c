"""`resize`: adding rows at a table's end or dropping them. Rows that stay keep their slots."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypedDict

from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import Keys, SourceTable
from embtool.errors import BadInput, log
from embtool.ops.carried import note_moved_rows
from embtool.ops.change.new_rows import Initializer, append_rows, extended
from embtool.ops.shorthands import PickLike, as_pick
from embtool.ops.sources import ALL, Pick, only_name, picked_names, set_to_change
from embtool.storage.inputs import PathLike
from embtool.tables.table import Table
from embtool.tableset import Commit, Draft
from embtool.units import whole_number


class RowCounts(TypedDict):
    """The `details` of a resize or a remap. `tables` names its one table."""

    tables: list[str]
    rows: int
    kept: int
    new: int
    dropped: int


def resize(
    path: PathLike,
    rows: int,
    *,
    pick: PickLike = ALL,
    init: str = "normal",
    seed: int = 0,
    init_scale: float | str | None = None,
    run: Run = DEFAULT_RUN,
) -> Commit[RowCounts]:
    """Give one table `rows` rows, by adding rows at its end or, with `run.force`, dropping them.

    New rows are those that `create` gives for `init`, `seed` and `init_scale`, with initial slots.
    `init_scale="table"` is the table's own spread. A table with keys loses those of its dropped
    rows, and grows only through `remap`.
    """
    pick, rows = as_pick(pick), whole_number(rows, "--rows")
    initializer = Initializer(init, seed, init_scale)

    def edit(draft: Draft) -> RowCounts:
        table = table_to_change(draft, pick)
        old, where = table.spec, f"{draft.root}: table {table.spec.name!r}"
        replace(old, rows=rows).check_shape()
        if rows < old.rows and not run.force:
            raise BadInput(
                f"{where} has {old.rows:,} rows, so this drops the last {old.rows - rows:,}. "
                "Pass --force to shrink it."
            )
        if rows > old.rows and table.keys:
            raise BadInput(f"{where} has keys, so its new rows need some. Use remap --add-keys.")
        fresh = initializer.rows(table, rows, needed=rows > old.rows)
        # If most rows are new, host files cost little more than a delta, and are faster to read.
        if old.rows < rows < 2 * old.rows:
            append_rows(draft, old.name, fresh)
        elif rows != old.rows:
            keys = _first_keys(table.keys, rows) if table.keys else None
            note_moved_rows(draft, [old])
            draft.write_tables([replace(extended(table, fresh), keys=keys)])
        if rows != old.rows and not table.keys:
            log.warning(
                f"{where}: if its ids are hashes modulo the row count, going from {old.rows:,} "
                f"to {rows:,} rows moves nearly every hashed id to another row"
            )
        return row_counts(old, rows, kept=min(rows, old.rows))

    return set_to_change(path).commit(run, "resize", edit)


def table_to_change(draft: Draft, pick: Pick) -> SourceTable:
    names = picked_names(draft.specs.values(), pick, draft.root)
    return draft.table(only_name(names, draft.root))


def row_counts(old: Table, rows: int, kept: int) -> RowCounts:
    return RowCounts(
        tables=[old.name], rows=rows, kept=kept, new=rows - kept, dropped=old.rows - kept
    )


def _first_keys(keys: Keys, count: int) -> Keys:
    def batches() -> Iterator[list[str]]:
        left = count
        for batch in keys():
            yield batch[:left]
            if (left := left - len(batch)) <= 0:
                return

    return batches
