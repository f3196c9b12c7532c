"""`store --since`, and loading what it wrote.

A base is known by a hash of its values, since a copy may have come by way of any format.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import TypedDict, final

import numpy as np
import xxhash

from embtool.engine.group import ALONE
from embtool.engine.move import move
from embtool.engine.plan import Transfer, block_bytes
from embtool.engine.run import Run
from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput, BrokenSource, listed
from embtool.formats.arrays import increment
from embtool.formats.arrays.increment import ChangedRows, Header, Increment
from embtool.formats.interface import Format
from embtool.layout.placement import Block
from embtool.ops.move.dtypes import Conversion, StoreDetails
from embtool.ops.outputs import Written, check_outputs, destination_for, write_output
from embtool.ops.sources import Pick, picked_names
from embtool.rows.readers import FileRows, RowReader
from embtool.storage.inputs import PathLike, locate
from embtool.storage.scratch import Scratch
from embtool.tables.dtypes import FLOATS, bits, per_row, raw_bytes
from embtool.tables.table import ID, PARAMETERS, RowType, Table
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
    if dtype not in (None, *FLOATS):
        raise BadInput(f"--since takes a --dtype of {listed(FLOATS)}, not {dtype!r}.")
    if since > opened.version:
        raise BadInput(f"--since {since} is later than {opened.name}, version {opened.version}.")
    destination = destination_for(dest, run)
    check_outputs([destination.file()], opened.paths, run)  # Before the long comparison.
    run.group.agree("source", opened.identity)
    sides = (_as_it_was(opened, pick, since), opened)
    old, new = (Conversion(_keyless(side), dtype, format).source.tables for side in sides)
    tables = {name: _changed_rows(old[name], new[name], run) for name in new}
    changes = Increment(str(dest), since, opened.version, tables)
    plan = write_output(increment.writer(changes, format, destination), opened.paths, run)
    rows = sum(table.header.changed for table in tables.values())
    details: StoreDetails = {"since": since, "version": opened.version, "rows_changed": rows}
    return Written(
        locate(dest).for_result(), format.name, list(tables), None, plan, not run.dry_run, details
    )


def _keyless(source: Source) -> Source:
    """The copy has the keys already, so no format loses them."""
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
    if (old.spec.rows, old.spec.dim) != (new.spec.rows, new.spec.dim):
        return f"was {old.spec.rows} x {old.spec.dim}"
    if not new.spec.arrays.items() <= old.spec.arrays.items():
        return "had other slots or dtypes"
    keys = (itertools.chain.from_iterable(side.keys() if side.keys else ()) for side in (old, new))
    same_keys = all(one == other for one, other in itertools.zip_longest(*keys))
    return None if same_keys else "had other keys"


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
    scratch = Scratch()
    header = Header(**run.group.from_chief(lambda: asdict(_compare(old, new, scratch, run))))
    ids = FileRows(scratch, 0, header.changed, ID)
    return ChangedRows(
        header, ids, {name: _RowsAt(item, ids) for name, item in new.readers.items()}
    )


def _compare(old: SourceTable, new: SourceTable, ids_out: Scratch, run: Run) -> Header:
    arrays, count = list(new.readers), 0
    base, values, id_hash = _Hashes(arrays), _Hashes(arrays), xxhash.xxh3_128()

    def compare(block: Block, rows: list[np.ndarray]) -> None:
        nonlocal count
        before, after = rows[: len(arrays)], rows[len(arrays) :]
        differs = [per_row(bits(a) != bits(b)) for a, b in zip(before, after, strict=True)]
        changed = np.flatnonzero(np.logical_or.reduce(differs))
        ids = raw_bytes(changed + block.start)
        base.add(before)
        values.add([array[changed] for array in after])
        id_hash.update(ids)
        ids_out.append(ids)
        count += len(changed)

    readers = [side.readers[array] for side in (old, new) for array in arrays]
    move(
        [Transfer.in_id_order(readers, compare)],
        replace(run, group=ALONE),
        "comparing",
        ordered=True,
    )
    spec = new.spec
    return Header(
        spec.rows, spec.step, count, base.results(), id_hash.hexdigest(), values.results()
    )


class _RowsAt(RowReader):
    def __init__(self, whole: RowReader, ids: RowReader) -> None:
        super().__init__(ids.rows, whole.row_type)
        self._whole = whole
        self._ids = ids

    def read(self, start: int, out: np.ndarray) -> None:
        for done in range(0, len(out), self.chunk_rows):
            part = out[done : done + self.chunk_rows]
            self._whole.gather(self._ids.slice(start + done, start + done + len(part)), part)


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
    arrays = [array for array in table.readers if array in changes.values]
    for array in arrays:
        theirs, ours = changes.values[array].row_type, table.spec.arrays[array]
        if (header.rows, theirs) != (table.spec.rows, ours):
            raise BadInput(
                f"{where}: {array!r} is {[header.rows, *theirs.shape]} {theirs.dtype.name}, but in "
                f"{draft.root} it is {[table.spec.rows, *ours.shape]} {ours.dtype.name}."
            )
    _check_whole(changes, where, draft.run)
    found = _hashes({array: table.readers[array] for array in arrays}, draft.run)
    if stale := [array for array in arrays if found[array] != header.base[array]]:
        if header.changed and _holds_already(table, changes):
            raise BadInput(f"{where} is already applied: {draft.root} holds these rows.")
        raise BadInput(
            f"{where} does not follow from {draft.root}, whose {listed(stale)} are not its base. "
            "Was an increment skipped or repeated? Load them in order, or load a whole store."
        )
    draft.put_batches(name, header.changed, _batches(table, changes, draft.run.memory))
    draft.describe(replace(table.spec, step=header.step))


def _hashes(readers: Mapping[str, RowReader], run: Run) -> dict[str, str]:
    hashes = _Hashes(list(readers))
    transfer = Transfer.in_id_order(list(readers.values()), lambda _, rows: hashes.add(rows))
    move([transfer], replace(run, group=ALONE), "checking", ordered=True)
    return hashes.results()


def _check_whole(changes: ChangedRows, where: str, run: Run) -> None:
    expected = {"": changes.header.ids, **changes.header.values}
    if _hashes({"": changes.ids, **changes.values}, run) != expected:
        raise BrokenSource(f"{where} is damaged: its rows do not match their hash.")
    last = -1
    for ids in changes.ids.chunks():
        if (np.diff(ids, prepend=last) <= 0).any() or (last := int(ids[-1])) >= changes.header.rows:
            raise BrokenSource(f"{where} is damaged: its ids are out of order or of range.")


def _holds_already(table: SourceTable, changes: ChangedRows) -> bool:
    held = _RowsAt(table.readers[PARAMETERS], changes.ids)
    pairs = zip(held.chunks(), changes.values[PARAMETERS].chunks(), strict=True)
    return all(np.array_equal(bits(ours), bits(theirs)) for ours, theirs in pairs)


def _batches(
    table: SourceTable, changes: ChangedRows, memory: int
) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """The new rows. A slot that the file does not have keeps its values."""
    readers = {
        array: changes.values.get(array) or _RowsAt(reader, changes.ids)
        for array, reader in table.readers.items()
    }
    step, count = max(1, block_bytes(memory) // table.spec.row_bytes), changes.header.changed
    for start in range(0, count, step):
        stop = min(start + step, count)
        rows = {array: reader.slice(start, stop) for array, reader in readers.items()}
        yield changes.ids.slice(start, stop), rows
