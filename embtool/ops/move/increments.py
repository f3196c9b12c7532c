"""`store --since`, and loading what it wrote.

A base is known by a hash of its values, since a copy may have come by way of any format.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, TypedDict, final

import numpy as np
import xxhash

from embtool.engine.group import ALONE
from embtool.engine.move import move
from embtool.engine.plan import Transfer, block_bytes
from embtool.engine.run import Run
from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput, BrokenSource, listed
from embtool.formats.arrays import increment
from embtool.formats.arrays.increment import ChangedRows, Header, Increment, Vocabulary
from embtool.formats.arrays.tables import ScaledRows
from embtool.formats.interface import Format
from embtool.layout.placement import Block
from embtool.ops.carried import note_moved_rows
from embtool.ops.change.new_rows import append_rows, fresh_rows
from embtool.ops.move.dtypes import Conversion, StoreDetails
from embtool.ops.outputs import Written, check_outputs, destination_for, write_output
from embtool.ops.read.matching import hash_of_keys
from embtool.ops.sources import Pick, picked_names
from embtool.rows.readers import ConstantRows, ConvertedRows, FileRows, RowReader
from embtool.rows.sorting.edits import RowEdit, places_among
from embtool.rows.sorting.key_lists import KeyList, KeyText
from embtool.rows.sorting.reorder import NO_ROW, MovedRows, Spool
from embtool.storage.inputs import PathLike, locate
from embtool.storage.scratch import Scratch
from embtool.tables.dtypes import bits, per_row, raw_bytes
from embtool.tables.ids import distinct
from embtool.tables.table import ID, PARAMETERS, ROW_SCALES, RowType, Table
from embtool.tableset import Draft, SetSource, TableSet


@final
class AppliedIncrements(TypedDict):
    tables: list[str]
    rows_changed: int
    source_version: int


def store_since(
    opened: Source,
    pick: Pick,
    since: int,
    dest: PathLike,
    format: Format,
    dtype: str | None,
    run: Run,
) -> Written[StoreDetails]:
    """Write the rows of `opened` that differ, in the arrays and dtype written, from `since`."""
    if not isinstance(opened, SetSource) or opened.version is None:
        raise BadInput(f"--since needs a table set, but {opened.name} is {opened.format}.")
    if format.name not in increment.FORMATS:
        raise BadInput(f"--since writes {listed(increment.FORMATS)}, not {format.name}.")
    if since > opened.version:
        raise BadInput(f"--since {since} is later than {opened.name}, version {opened.version}.")
    destination = destination_for(dest, run)
    check_outputs([destination.file()], opened.paths, run)  # Before the long comparison.
    run.group.agree("source", opened.identity)
    earlier = _as_it_was(opened, pick, since)
    old, new = (
        Conversion(_keyless(side), dtype, format).source.tables for side in (earlier, opened)
    )
    tables = {
        name: _changed_rows(
            replace(old[name], keys=earlier.tables[name].keys),
            replace(new[name], keys=table.keys),
            run,
        )
        for name, table in opened.tables.items()
    }
    changes = Increment(str(dest), since, opened.version, tables)
    plan = write_output(increment.writer(changes, format, destination), opened.paths, run)
    rows = sum(table.header.changed for table in tables.values())
    details: StoreDetails = {"since": since, "version": opened.version, "rows_changed": rows}
    return Written(
        locate(dest).for_result(), format.name, list(tables), None, plan, not run.dry_run, details
    )


def _keyless(source: Source) -> Source:
    """An increment has its own place for keys, so no format loses them."""
    return source.with_tables(replace(table, keys=None) for table in source.tables.values())


def _as_it_was(opened: Source, pick: Pick, since: int) -> Source:
    """The same arrays of the same tables, at the earlier version."""
    snapshot, tables = TableSet(opened.paths[0]).snapshot(since), []
    present = snapshot.specs
    stored_names = {new: old for old, new in pick.rename.items()}
    for name, table in opened.tables.items():
        stored = stored_names.get(name, name)
        old = snapshot.table(stored) if stored in present else None
        if old is None or (cause := _unlike(old, table)):
            raise BadInput(
                f"{opened.name}: table {stored!r} {cause if old else 'did not exist'} at version "
                f"{since}, so rows alone cannot bring a copy up to date. Store it whole."
            )
        readers = {array: old.readers[array] for array in table.readers}
        tables.append(old.with_readers(readers).with_spec(name=name))
    return opened.with_tables(tables)


def _unlike(old: SourceTable, new: SourceTable) -> str | None:
    if old.spec.dim != new.spec.dim or (old.spec.rows > new.spec.rows and not new.keys):
        return f"was {old.spec.rows} x {old.spec.dim}"
    if not new.spec.arrays.items() <= old.spec.arrays.items():
        return "had other slots or dtypes"
    return None if bool(old.keys) == bool(new.keys) else "had other keys"


class _Hashes(dict[str, xxhash.xxh3_128]):
    """A running hash for each name."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__({name: xxhash.xxh3_128() for name in names})

    def add(self, values: Sequence[np.ndarray]) -> None:
        for digest, rows in zip(self.values(), values, strict=True):
            digest.update(raw_bytes(rows))

    def results(self) -> dict[str, str]:
        return {name: digest.hexdigest() for name, digest in self.items()}


def _changed_rows(old: SourceTable, new: SourceTable, run: Run) -> ChangedRows:
    """Only the chief compares. The others write nothing, and so need only the header."""
    found: list[ChangedRows] = []

    def compare() -> dict[str, Any]:
        found.append(_compare(old, new, run))
        return asdict(replace(found[0].header, keys=None, vocabulary=None))

    header = Header(**run.group.from_chief(compare))
    ids = FileRows(Scratch(), 0, header.changed, ID)
    return found[0] if found else ChangedRows(header, ids, _rows_at(new, ids))


def _rows_at(table: SourceTable, ids: RowReader) -> dict[str, RowReader]:
    return {array: MovedRows(reader, ids) for array, reader in table.readers.items()}


def _origins(old: SourceTable, new: SourceTable) -> tuple[RowReader, KeyText | None]:
    """Each row's id in `old`, or `NO_ROW`, and the keys of those that are new."""
    if old.keys and new.keys:
        before, after = KeyList(old.keys()), KeyList(new.keys())
        return after.origins_in(before)[0], after.without(before)
    blank = ConstantRows(new.spec.rows, ID, 0)
    return ConvertedRows(blank, ID, lambda _, ids: np.where(ids < old.spec.rows, ids, NO_ROW)), None


def _as_loaded(readers: Mapping[str, RowReader]) -> dict[str, RowReader]:
    """The arrays that a copy holds once it has loaded these."""
    loaded = dict(readers)
    if loaded[PARAMETERS].row_type.dtype == np.int8:
        loaded[PARAMETERS] = ScaledRows(loaded[PARAMETERS], loaded.pop(ROW_SCALES))
    return loaded


def _compare(old: SourceTable, new: SourceTable, run: Run) -> ChangedRows:
    arrays, spec, changed_ids = list(new.readers), new.spec, Spool(ID)
    base, values, id_hash = _Hashes(arrays), _Hashes(arrays), xxhash.xxh3_128()
    keys, new_keys = (hash_of_keys(side.keys) if side.keys else None for side in (old, new))
    readers = [side.readers[array] for side in (old, new) for array in arrays]
    edit = added_keys = vocabulary = None
    if (old.spec.rows, keys) != (spec.rows, new_keys):
        origins, added_keys = _origins(old, new)
        edit = RowEdit.of(origins, old.spec.rows)
        hashes = _hash_each(increment.vocabulary_arrays(edit, added_keys), run)
        vocabulary = Vocabulary(old.spec.rows, hashes)
        moved = (
            MovedRows(reader, origins, ConstantRows(spec.rows, reader.row_type, 0))
            for reader in readers[: len(arrays)]
        )
        readers = [*moved, *readers[len(arrays) :], origins]
    # Otherwise the base is not what this pass reads, and takes a pass of its own.
    reads_base = edit is None and spec.dtype != np.int8

    def compare(block: Block, rows: list[np.ndarray]) -> None:
        before, after = rows[: len(arrays)], rows[len(arrays) : 2 * len(arrays)]
        differs = [per_row(bits(a) != bits(b)) for a, b in zip(before, after, strict=True)]
        if edit:
            differs.append(rows[-1] == NO_ROW)
        changed = np.flatnonzero(np.logical_or.reduce(differs))
        if reads_base:
            base.add(before)
        values.add([array[changed] for array in after])
        id_hash.update(raw_bytes(changed + block.start))
        changed_ids.append(changed + block.start)

    move(
        [Transfer.in_id_order(readers, compare)],
        replace(run, group=ALONE),
        "comparing",
        ordered=True,
    )
    ids = changed_ids.reader()
    header = Header(
        rows=spec.rows,
        step=spec.step,
        changed=ids.rows,
        base=base.results() if reads_base else _hashes(_as_loaded(old.readers), run),
        ids=id_hash.hexdigest(),
        values=values.results(),
        keys=keys,
        vocabulary=vocabulary,
    )
    return ChangedRows(header, ids, _rows_at(new, ids), edit, added_keys)


def apply_increments(draft: Draft, files: Sequence[Increment], pick: Pick) -> AppliedIncrements:
    """Apply files from `store --since` in order, each only to the very rows it was made from."""
    if draft.is_new:
        raise BadInput(
            f"{files[0].name} holds only changed rows, so it cannot start a set. "
            f"Load a whole store into {draft.root} first."
        )
    if draft.run.dry_run and len(files) > 1:
        raise BadInput("a dry run can check one increment, since the next depends on its rows.")
    rows: Counter[str] = Counter()
    for file in files:
        for name, changes in _by_table_of_set(draft, file, pick).items():
            where = f"{file.name} (versions {file.since} to {file.version}): table {name!r}"
            if draft.run.group.is_chief:
                with draft.alone():
                    _apply(draft, name, changes, where)
            rows[name] += changes.header.changed
    return {"tables": list(rows), "rows_changed": rows.total(), "source_version": file.version}


def _by_table_of_set(draft: Draft, file: Increment, pick: Pick) -> dict[str, ChangedRows]:
    """The file's picked tables, by their names in the set.

    If the file and the set each have one table, they match whatever their names.
    """
    specs = draft.specs
    if len(file.tables) == len(specs) == 1 and set(pick.tables) <= {*file.tables, *specs}:
        return dict(zip(specs, file.tables.values(), strict=True))
    shape = {PARAMETERS: RowType(np.dtype(np.float32), (1,))}  # Only the names matter.
    picked = picked_names((Table(name, 0, shape) for name in file.tables), pick, file.name)
    tables = {pick.rename.get(name, name): file.tables[name] for name in picked}
    picked_names(specs.values(), Pick(tables=list(tables)), draft.root)
    return tables


def _apply(draft: Draft, name: str, changes: ChangedRows, where: str) -> None:
    table, header = draft.table(name), changes.header
    _check_whole(changes, where, draft.run)
    changes = replace(changes, values=_as_loaded(changes.values))
    _check_base(draft, table, changes, where)
    if changes.edit:
        _apply_with_edit(draft, table, changes, changes.edit, where)
    else:
        _put_changed(draft, table, changes, header.changed)
    draft.describe(replace(draft.spec(name), step=header.step))


def _check_base(draft: Draft, table: SourceTable, changes: ChangedRows, where: str) -> None:
    header, spec = changes.header, table.spec
    rows = header.vocabulary.base_rows if header.vocabulary else header.rows
    arrays = [array for array in table.readers if array in changes.values]
    for array in arrays:
        theirs, ours = changes.values[array].row_type, spec.arrays[array]
        if theirs != ours:
            raise BadInput(
                f"{where}: {array!r} is {[rows, *theirs.shape]} {theirs.dtype.name}, but in "
                f"{draft.root} it is {[spec.rows, *ours.shape]} {ours.dtype.name}."
            )
    if rows != spec.rows:
        stale = [f"{spec.rows:,} rows"]
    else:
        found = _hashes({array: table.readers[array] for array in arrays}, draft.run)
        stale = [array for array in arrays if found[array] != header.base[array]]
        if table.keys and header.keys and hash_of_keys(table.keys) != header.keys:
            stale.append("keys")
    if not stale:
        return
    if header.changed and header.rows == spec.rows and _holds_already(table, changes):
        raise BadInput(f"{where} is already applied: {draft.root} holds these rows.")
    raise BadInput(
        f"{where} does not follow from {draft.root}, whose {listed(stale)} are not its base. "
        "Was an increment skipped or repeated? Load them in order, or load a whole store."
    )


def _apply_with_edit(
    draft: Draft, table: SourceTable, changes: ChangedRows, edit: RowEdit, where: str
) -> None:
    """A copy that only grows is written in part. A copy without keys stays without."""
    spec, rows = table.spec, changes.header.rows
    added_keys = changes.added_keys if table.keys else None
    if table.keys and added_keys is None:
        raise BadInput(f"{where} adds rows without keys, but in {draft.root} the table has keys.")
    places = places_among(changes.ids, rows)
    try:
        origins = edit.origins(spec.rows, rows)
    except ValueError:
        raise BrokenSource(f"{where} is damaged: its lists of rows do not add up.") from None
    if any((places.take(distinct(ids)) == NO_ROW).any() for ids in edit.added_ids.chunks()):
        raise BrokenSource(f"{where} is damaged: it has no values for a row that it adds.")
    longer = replace(spec, rows=rows)
    is_needed = edit.added_ids.rows > 0 and not changes.values.keys() >= spec.arrays.keys()
    fresh = fresh_rows(longer, ConstantRows(rows, spec.arrays[PARAMETERS], 0), needed=is_needed)
    readers: dict[str, RowReader] = {}
    for array, reader in table.readers.items():
        readers[array] = MovedRows(reader, origins, fresh[array])
        if array in changes.values:
            readers[array] = MovedRows(changes.values[array], places, readers[array])
    if edit.only_appends(spec.rows):
        append_rows(draft, spec.name, readers, added_keys)
        # After the new rows, since merging deltas may remove a file that `readers` reads.
        _put_changed(draft, draft.table(spec.name), changes, changes.ids.rows - edit.added_ids.rows)
        return
    keys = None
    if table.keys and added_keys is not None:
        keys = _edited_keys(KeyText(table.keys()), added_keys, origins).batches
    note_moved_rows(draft, [spec])
    draft.write_tables([replace(table.with_readers(readers), keys=keys)])


def _edited_keys(old: KeyText, added: KeyText, origins: RowReader) -> KeyText:
    ids, next_added = Spool(ID), len(old)
    for chunk in origins.chunks():
        new = np.flatnonzero(chunk == NO_ROW)
        chunk[new] = next_added + np.arange(len(new))
        next_added += len(new)
        ids.append(chunk)
    old.extend(added)
    return KeyText(old.take_in_batches(ids.reader()))


def _hash_each(readers: Mapping[str, RowReader], run: Run) -> dict[str, str]:
    """For arrays of different lengths."""
    return {name: _hashes({name: reader}, run)[name] for name, reader in readers.items()}


def _hashes(readers: Mapping[str, RowReader], run: Run) -> dict[str, str]:
    hashes = _Hashes(list(readers))
    transfer = Transfer.in_id_order(list(readers.values()), lambda _, rows: hashes.add(rows))
    move([transfer], replace(run, group=ALONE), "checking", ordered=True)
    return hashes.results()


def _check_whole(changes: ChangedRows, where: str, run: Run) -> None:
    expected = {"": changes.header.ids, **changes.header.values}
    if _hashes({"": changes.ids, **changes.values}, run) != expected:
        raise BrokenSource(f"{where} is damaged: its rows do not match their hash.")
    if vocabulary := changes.header.vocabulary:
        arrays = increment.vocabulary_arrays(changes.edit, changes.added_keys)
        if _hash_each(arrays, run) != vocabulary.hashes:
            raise BrokenSource(f"{where} is damaged: its vocabulary does not match its hash.")
    last = -1
    for ids in changes.ids.chunks():
        if (np.diff(ids, prepend=last) <= 0).any() or ids[-1] >= changes.header.rows:
            raise BrokenSource(f"{where} is damaged: its ids are out of order or of range.")
        last = int(ids[-1])


def _holds_already(table: SourceTable, changes: ChangedRows) -> bool:
    held = MovedRows(table.readers[PARAMETERS], changes.ids)
    pairs = zip(held.chunks(), changes.values[PARAMETERS].chunks(), strict=True)
    return all(np.array_equal(bits(ours), bits(theirs)) for ours, theirs in pairs)


def _put_changed(draft: Draft, table: SourceTable, changes: ChangedRows, count: int) -> None:
    """Write the first `count` changed rows. A slot that the file does not have keeps its values."""
    readers = {
        array: changes.values.get(array) or MovedRows(reader, changes.ids)
        for array, reader in table.readers.items()
    }
    step = max(1, block_bytes(draft.run.memory) // table.spec.row_bytes)

    def batches() -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        for start in range(0, count, step):
            stop = min(start + step, count)
            rows = {array: reader.slice(start, stop) for array, reader in readers.items()}
            yield changes.ids.slice(start, stop), rows

    draft.put_batches(table.spec.name, count, batches())
