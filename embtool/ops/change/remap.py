"""`remap`: moving a table's rows and their slots to a new list of keys."""

import itertools
from dataclasses import replace

from embtool.engine.run import DEFAULT_RUN, Run
from embtool.errors import BadInput, log
from embtool.ops.carried import note_moved_rows
from embtool.ops.change.key_files import VocabularyFile, quoted_key
from embtool.ops.change.new_rows import Initializer, append_rows
from embtool.ops.change.resize import RowCounts, row_counts, table_to_change
from embtool.ops.shorthands import PickLike, as_pick
from embtool.ops.sources import ALL, Pick, set_to_change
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
    add_keys: PathLike | None = None,
    drop_keys: PathLike | None = None,
    pick: PickLike = ALL,
    init: str = "normal",
    seed: int = 0,
    init_scale: float | str | None = None,
    run: Run = DEFAULT_RUN,
) -> Commit[RowCounts]:
    """Move one table's rows so that row i belongs to line i of the key file `new_keys`.

    In its place, `drop_keys` lists keys to evict, and `add_keys` keys to append if they are new.
    Appending writes only the new rows. `init_scale` is their spread, or `"table"` for its own.

    `old_keys` names the present rows of a table without keys; given alone, it just attaches them.
    Rows whose keys are gone are dropped. New keys get seeded rows and initial slots. If a dropped
    key and a new one differ only in white space around them or a byte-order mark, that needs
    `run.force`.
    """
    pick = as_pick(pick)
    if all(file is None for file in (new_keys, old_keys, add_keys, drop_keys)):
        raise BadInput(
            "remap needs --new-keys FILE, --add-keys FILE or --drop-keys FILE, "
            "or --old-keys FILE to attach keys."
        )
    if new_keys is not None and (add_keys, drop_keys) != (None, None):
        raise BadInput("--new-keys is the whole vocabulary: leave out --add-keys and --drop-keys.")
    initializer = Initializer(init, seed, init_scale)

    def edit(draft: Draft) -> RowCounts:
        table = table_to_change(draft, pick)
        stored = KeyList(table.keys()) if table.keys else None
        old = _present_keys(draft, table.spec, stored, old_keys, pick)
        spec, where = table.spec, f"{draft.root}: table {table.spec.name!r}"
        if new_keys is not None:
            new = _key_file(draft, new_keys, pick).as_new_keys(old)
            added, only_grows = KeyList(), new.digest == old.digest
        else:
            wanted, dropped = (_choice(draft, file, old, pick) for file in (add_keys, drop_keys))
            draft.had_empty_list = old_keys is None and not (len(wanted) or len(dropped))
            added = KeyList(wanted.without(old).batches())
            only_grows = not _count_dropped(old, wanted, dropped, where)
            if not only_grows:
                new = KeyList(itertools.chain(old.without(dropped).batches(), added.batches()))
        if only_grows:
            if run.group.is_chief and (stored is None or stored.digest != old.digest):
                draft.set_keys(spec.name, old.batches)
            if len(added):
                old.extend(added)
                fresh = initializer.rows(table, len(old), salt=old.digest)
                append_rows(draft, spec.name, fresh, added)
            return row_counts(spec, len(old), kept=spec.rows)
        if not len(new):
            raise BadInput(f"{where} would have no rows left. To remove a table, use drop.")
        origins, kept = new.origins_in(old)
        if kept < min(len(old), len(new)) and not run.force:
            _refuse_respaced_keys(old, new, where)
        if not kept and new_keys is not None:
            log.warning(f"table {spec.name!r} has none of the keys of {new_keys}: no row is kept")
        fresh = initializer.rows(table, len(new), needed=kept < len(new), salt=new.digest)
        readers = {key: MovedRows(item, origins, fresh[key]) for key, item in table.readers.items()}
        note_moved_rows(draft, [table.spec])
        draft.write_tables([replace(table.with_readers(readers), keys=new.batches)])
        return row_counts(table.spec, len(new), kept)

    return set_to_change(path).commit(run, "remap", edit)


def _key_file(
    draft: Draft, path: PathLike, pick: Pick, *, may_be_empty: bool = False
) -> VocabularyFile:
    file = VocabularyFile(path, pick.records, may_be_empty=may_be_empty)
    draft.depends_on(file.inputs)
    return file


def _choice(draft: Draft, path: PathLike | None, known: KeyList, pick: Pick) -> KeyList:
    if path is None:
        return KeyList()
    return _key_file(draft, path, pick, may_be_empty=True).as_choice(known)


def _count_dropped(old: KeyList, wanted: KeyList, dropped: KeyList, where: str) -> int:
    """How many of the keys to drop the table has."""
    if dropped.origins_in(wanted)[1]:
        both = dropped.without(KeyList(dropped.without(wanted).batches()))
        raise BadInput(
            f"{quoted_key(both.key_at(0))} is in both --add-keys and --drop-keys. "
            "To give a key a new row, use reset."
        )
    if len(absent := dropped.without(old)):
        log.warning(
            f"{where} lacks {len(absent):,} of the keys to drop, "
            f"such as {quoted_key(absent.key_at(0))}"
        )
    return len(dropped) - len(absent)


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
