"""The arrays that travel with a checkpoint's tables, and what moving rows means for them."""

import fnmatch
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from embtool.engine.source import CarriedArray, Extras, LeftBehind, Source, SourceTable
from embtool.errors import BadInput, listed, log, unknown
from embtool.tables.dtypes import FLOATS
from embtool.tables.table import PARAMETERS, Table
from embtool.tableset import Draft

if TYPE_CHECKING:
    from embtool.formats.interface import Format

# The field of a table's origin that holds its key, if it was picked from the carried arrays.
_PICKED = "carried"
_WAYS_OUT = (
    "If one is optimizer state, load the checkpoint again with --slot SLOT=KEY, so that it moves "
    "too. If it is not tied to those rows, store with --carry KEY"
)


def carried_arrays(source: Source) -> dict[str, CarriedArray]:
    """By key, without those that the source has as tables too."""
    tables = {name for name, table in source.tables.items() if not table.implied}
    tables |= {spec.origin.get(_PICKED) for spec in source.specs.values()}
    found: dict[str, CarriedArray] = {}
    for extras in source.extras:
        for key, array in _arrays_of(extras).items():
            if key not in tables:  # A set may hold the rest of two checkpoints, with the same keys.
                found[f"{extras.format}:{key}" if key in found else key] = array
    return found


def _arrays_of(extras: Extras) -> Mapping[str, CarriedArray]:
    from embtool.formats.catalog import all_formats  # Slow to import, and seldom needed.

    format = all_formats().get(extras.format)
    return format.carried(extras) if format and format.carried else {}


def with_picked_matrices(source: Source, names: Collection[str]) -> Source:
    """The source with a table for each carried matrix that has one of these names."""
    tables = dict(source.tables)
    for extras in source.extras if set(names).difference(tables) else ():
        for key, array in _arrays_of(extras).items():
            is_matrix = len(array.shape) == 2 and array.dtype in FLOATS
            if key in names and key not in tables and is_matrix and array.values:
                origin = {_PICKED: key, "of": extras.format}
                tables[key] = SourceTable.of(key, {PARAMETERS: array.values()}, origin=origin)
    return replace(source, tables=tables)


def note_moved_rows(draft: Draft, old: Table) -> None:
    """Record the carried arrays that may have belonged to the rows of `old`, which have moved."""
    for extras in draft.extras():
        before = extras.left_behind or {}
        found = _tied_to(old, extras)
        found = {
            key: item for key, item in found.items() if item["same_shape"] or key not in before
        }
        if found:
            draft.set_left_behind(extras.format, {**before, **found})
        if keys := [key for key, item in found.items() if item["same_shape"]]:
            log.warning(
                f"the rows of table {old.name!r} move without these carried arrays of its shape: "
                f"{listed(keys)}. {_WAYS_OUT}"
            )


def _tied_to(table: Table, extras: Extras) -> dict[str, LeftBehind]:
    """The arrays with the table's shape, or its row count on any axis, as an output layer has."""
    return {
        key: LeftBehind(table=table.name, same_shape=array.shape == (table.rows, table.dim))
        for key, array in _arrays_of(extras).items()
        if table.rows in array.shape and key != table.origin.get(_PICKED)
    }


def ready_to_write(source: Source, format: "Format", carry: Sequence[str] = ()) -> Source:
    """Check the arrays that `format` will carry, and put back those that were picked as tables.

    carry: keys or patterns of arrays that the user says are not tied to any table's rows.
    """
    extras = source.extras_of(format.name)
    if extras is None:
        if carry:
            log.warning(f"no carried array goes to {format.name}, so --carry does not apply")
        return source
    check_left_behind(replace(source, extras=(extras,)), None, carry)
    picked = {
        name: table
        for name, table in source.tables.items()
        if table.spec.origin.get("of") == format.name
    }
    if not picked:
        return source
    others = [table for name, table in source.tables.items() if name not in picked]
    if not others or not format.with_carried:
        raise BadInput(
            f"{source.name} has only the carried {listed(picked)}, but its checkpoint needs its "
            "own tables too. Load them into the same set, or write another format."
        )
    old = _arrays_of(extras)
    extras = format.with_carried(extras, dict(_as_carried(table, old) for table in picked.values()))
    layout = source.layout and source.layout.keeping({t.spec.name: t.spec.name for t in others})
    return replace(source.with_tables(others), layout=layout, extras=(extras,))


def _as_carried(table: SourceTable, old: Mapping[str, CarriedArray]) -> tuple[str, CarriedArray]:
    spec, key = table.spec, table.spec.origin[_PICKED]
    new = CarriedArray((spec.rows, spec.dim), spec.dtype.name, lambda: table.readers[PARAMETERS])
    if key not in old or (old[key].shape, old[key].dtype) != (new.shape, new.dtype):
        raise BadInput(
            f"table {spec.name!r} is {list(new.shape)} of {new.dtype}, but its checkpoint has no "
            f"such array {key!r} to put it back into. Store it in another format, or drop it."
        )
    if spec.slots:
        log.warning(f"table {spec.name!r}: its checkpoint has no place for {listed(spec.slots)}")
    return key, new


def check_left_behind(source: Source, keys: Collection[str] | None, carry: Sequence[str]) -> None:
    """Refuse or warn of carried arrays, all or those with `keys`, that rows have moved without."""
    cleared = _matching(carry, carried_arrays(source), source.name) if carry else set()
    for extras in source.extras:
        recorded = extras.left_behind
        suspects = _possibly_left_behind(source, extras) if recorded is None else recorded
        found = {
            key: item
            for key, item in suspects.items()
            if key not in cleared and (keys is None or key in keys)
        }
        same = {key: item for key, item in found.items() if item["same_shape"]}
        if same and recorded:
            raise BadInput(
                f"{source.name}: the rows of {_tables_of(same)} have moved, but not these carried "
                f"arrays of the same shape: {listed(same, 20)}. {_WAYS_OUT}."
            )
        if found:
            log.warning(
                f"the rows of {_tables_of(found)} {'have' if recorded else 'may have'} moved, but "
                f"not these carried arrays with the same row count: {listed(found, 20)}. "
                f"{_WAYS_OUT}"
            )


def _tables_of(arrays: Mapping[str, LeftBehind]) -> str:
    return listed(dict.fromkeys(repr(item["table"]) for item in arrays.values()))


def _possibly_left_behind(source: Source, extras: Extras) -> dict[str, LeftBehind]:
    """An older set recorded no moves. But `remap` leaves keys, and `--replace` another origin."""
    return {
        key: item
        for table in source.tables.values()
        if table.keys or table.spec.origin.get("format") != extras.format
        for key, item in _tied_to(table.spec, extras).items()
    }


def _matching(patterns: Iterable[str], keys: Collection[str], where: str) -> set[str]:
    from embtool.formats.checkpoints.tensorflow.names import VALUE

    found: set[str] = set()
    for given in patterns:
        pattern = given.removesuffix(VALUE)  # As TensorFlow lists a variable.
        if not (some := [pattern] if pattern in keys else fnmatch.filter(keys, pattern)):
            raise unknown("carried array", pattern, keys, f"--carry in {where}")
        found.update(some)
    return found
