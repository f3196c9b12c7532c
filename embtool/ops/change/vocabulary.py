"""`resize` and `remap`: changing which rows a table has. The rows that stay keep their slots."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypedDict

from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import Keys, SourceTable
from embtool.errors import BadInput, listed, log
from embtool.kernels import optimizers
from embtool.ops.change.key_files import VocabularyFile, quoted_key
from embtool.ops.sets import set_to_change
from embtool.ops.sources import ALL, Pick, picked_names
from embtool.rows.initializers import initial_rows
from embtool.rows.readers import ConstantRows, RowReader
from embtool.rows.sorting.key_lists import KeyList
from embtool.rows.sorting.reorder import ExtendedRows, MovedRows
from embtool.storage.inputs import PathLike
from embtool.tables.table import PARAMETERS, Table
from embtool.tableset import Commit, Draft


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
    pick: Pick = ALL,
    init: str = "normal",
    seed: int = 0,
    run: Run = DEFAULT_RUN,
) -> Commit:
    """Give one table `rows` rows, by adding rows at its end or, with `run.force`, dropping them.

    New rows are those that `create` gives for `init` and `seed`, with initial slots. A table with
    keys loses those of its dropped rows, and grows only through `remap`.
    """

    def edit(draft: Draft) -> RowCounts:
        table = _only_table(draft, pick)
        old, where = table.spec, f"{draft.root}: table {table.spec.name!r}"
        new = replace(old, rows=rows)
        new.check_shape()
        if rows < old.rows and not run.force:
            raise BadInput(
                f"{where} has {old.rows:,} rows, so this drops the last {old.rows - rows:,}. "
                "Pass --force to shrink it."
            )
        if rows > old.rows and table.keys:
            raise BadInput(f"{where} has keys, so its new rows need some. Use remap --new-keys.")
        fresh = _fresh_rows(new, initial_rows(new, init, seed), needed=rows > old.rows)
        if rows != old.rows:
            readers = {key: ExtendedRows(item, fresh[key]) for key, item in table.readers.items()}
            keys = _first_keys(table.keys, rows) if table.keys else None
            draft.write_tables([replace(table.with_readers(readers), keys=keys)])
            if not table.keys:
                log.warning(
                    f"{where}: if its ids are hashes modulo the row count, going from {old.rows:,} "
                    f"to {rows:,} rows moves nearly every hashed id to another row"
                )
        return _counts(old, rows, kept=min(rows, old.rows))

    return set_to_change(path).commit(run, "resize", edit)


def remap(
    path: PathLike,
    new_keys: PathLike | None = None,
    *,
    old_keys: PathLike | None = None,
    pick: Pick = ALL,
    init: str = "normal",
    seed: int = 0,
    run: Run = DEFAULT_RUN,
) -> Commit:
    """Move one table's rows so that row i belongs to line i of the key file `new_keys`.

    `old_keys` names the present rows of a table without keys; given alone, it just attaches them.
    Rows whose keys are gone are dropped. New keys get seeded rows and initial slots. If a dropped
    key and a new one differ only in white space around them or a byte-order mark, that needs
    `run.force`.
    """
    if new_keys is None and old_keys is None:
        raise BadInput("remap needs --new-keys FILE, or --old-keys FILE to attach keys.")
    if str(new_keys) == str(old_keys) == "-":
        raise BadInput("stdin can hold only one of --new-keys and --old-keys.")

    def edit(draft: Draft) -> RowCounts:
        table = _only_table(draft, pick)
        stored = KeyList(table.keys()) if table.keys else None
        old = _present_keys(draft, table.spec, stored, old_keys, pick)
        new = old if new_keys is None else _key_file(draft, new_keys, pick).as_new_keys(old)
        spec = replace(table.spec, rows=len(new))
        # The key list seeds new rows too. By id alone, one could equal a row that has moved away.
        parameters = initial_rows(replace(spec, name=new.digest), init, seed)
        if new.digest == old.digest:
            if run.group.is_chief and (stored is None or stored.digest != new.digest):
                draft.set_keys(spec.name, new.batches)
            return _counts(table.spec, len(new), kept=len(new))
        origins, kept = new.origins_in(old)
        if kept < min(len(old), len(new)) and not run.force:
            _refuse_respaced_keys(old, new, f"{draft.root}: table {spec.name!r}")
        if not kept:
            log.warning(f"table {spec.name!r} has none of the keys of {new_keys}: no row is kept")
        fresh = _fresh_rows(spec, parameters, needed=kept < len(new))
        readers = {key: MovedRows(item, origins, fresh[key]) for key, item in table.readers.items()}
        draft.write_tables([replace(table.with_readers(readers), keys=new.batches)])
        return _counts(table.spec, len(new), kept)

    return set_to_change(path).commit(run, "remap", edit)


def _only_table(draft: Draft, pick: Pick) -> SourceTable:
    names = picked_names(draft.specs.values(), pick, draft.root)
    if len(names) != 1:
        raise BadInput(f"{draft.root}: pick exactly one table with --table: {listed(names)}.")
    return draft.table(names[0])


def _key_file(draft: Draft, path: PathLike, pick: Pick) -> VocabularyFile:
    file = VocabularyFile(path, pick.records)
    draft.depends_on(file.inputs)
    return file


def _present_keys(
    draft: Draft, table: Table, stored: KeyList | None, file: PathLike | None, pick: Pick
) -> KeyList:
    where = f"{draft.root}: table {table.name!r}"
    if file is None:
        if stored is None:
            raise BadInput(f"{where} has no keys. Name its present rows with --old-keys FILE.")
        return stored
    given = _key_file(draft, file, pick).as_old_keys(table.rows, table.name)
    if stored is not None and stored.digest != given.digest and not draft.run.force:
        raise BadInput(
            f"{where} has other keys than {file}. Leave out --old-keys, "
            "or pass --force to give its rows these keys instead."
        )
    return given


def _refuse_respaced_keys(old: KeyList, new: KeyList, where: str) -> None:
    if pair := new.respaced_from(old):
        dropped, added = map(quoted_key, pair)
        raise BadInput(
            f"{where} would lose the row of {dropped} and get an untrained one for {added}, which "
            "differs only in the spaces around it, or in a byte-order mark. Make the key lists "
            "agree, or pass --force if these are different keys."
        )


def _fresh_rows(table: Table, parameters: RowReader, needed: bool) -> dict[str, RowReader]:
    """Readers of every array's values before any training. `needed` is whether any row is new."""
    optimizer, values = table.optimizer, {}
    if optimizer and (rule := optimizers.all_rules().get(optimizer.name)):
        values = {slot: optimizers.initial_value(rule, optimizer, slot) for slot in rule.slots}
    if needed and (others := [slot for slot in table.slots if slot not in values]):
        log.warning(
            f"table {table.name!r}: no known optimizer says how {listed(others)} starts, "
            "so new rows get 0 there"
        )
    slots = {
        slot: ConstantRows(table.rows, table.arrays[slot], values.get(slot, 0))
        for slot in table.slots
    }
    return {PARAMETERS: parameters, **slots}


def _first_keys(keys: Keys, count: int) -> Keys:
    def batches() -> Iterator[list[str]]:
        left = count
        for batch in keys():
            yield batch[:left]
            if (left := left - len(batch)) <= 0:
                return

    return batches


def _counts(old: Table, rows: int, kept: int) -> RowCounts:
    return RowCounts(
        tables=[old.name], rows=rows, kept=kept, new=rows - kept, dropped=old.rows - kept
    )
