"""`remap`: moving a table's rows and their slots to a new list of keys."""

from dataclasses import replace

from embtool.engine.run import DEFAULT_RUN, Run
from embtool.errors import BadInput, log
from embtool.ops.carried import note_moved_rows
from embtool.ops.change.key_files import VocabularyFile, quoted_key
from embtool.ops.change.resize import RowCounts, fresh_rows, row_counts, table_to_change
from embtool.ops.sources import ALL, Pick, set_to_change
from embtool.rows.initializers import initial_rows
from embtool.rows.sorting.key_lists import KeyList
from embtool.rows.sorting.reorder import MovedRows
from embtool.storage.inputs import PathLike
from embtool.tables.table import Table
from embtool.tableset import Commit, Draft


def remap(
    path: PathLike,
    new_keys: PathLike | None = None,
    *,
    old_keys: PathLike | None = None,
    pick: Pick = ALL,
    init: str = "normal",
    seed: int = 0,
    run: Run = DEFAULT_RUN,
) -> Commit[RowCounts]:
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
        table = table_to_change(draft, pick)
        stored = KeyList(table.keys()) if table.keys else None
        old = _present_keys(draft, table.spec, stored, old_keys, pick)
        new = old if new_keys is None else _key_file(draft, new_keys, pick).as_new_keys(old)
        spec = replace(table.spec, rows=len(new))
        # The key list seeds new rows too. By id alone, one could equal a row that has moved away.
        parameters = initial_rows(replace(spec, name=new.digest), init, seed)
        if new.digest == old.digest:
            if run.group.is_chief and (stored is None or stored.digest != new.digest):
                draft.set_keys(spec.name, new.batches)
            return row_counts(table.spec, len(new), kept=len(new))
        origins, kept = new.origins_in(old)
        if kept < min(len(old), len(new)) and not run.force:
            _refuse_respaced_keys(old, new, f"{draft.root}: table {spec.name!r}")
        if not kept:
            log.warning(f"table {spec.name!r} has none of the keys of {new_keys}: no row is kept")
        fresh = fresh_rows(spec, parameters, needed=kept < len(new))
        readers = {key: MovedRows(item, origins, fresh[key]) for key, item in table.readers.items()}
        note_moved_rows(draft, [table.spec])
        draft.write_tables([replace(table.with_readers(readers), keys=new.batches)])
        return row_counts(table.spec, len(new), kept)

    return set_to_change(path).commit(run, "remap", edit)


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
