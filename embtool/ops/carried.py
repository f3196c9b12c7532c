"""The arrays that travel with a checkpoint's tables, and what moving rows means for them."""

import fnmatch
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from embtool.engine.source import CarriedArray, Extras, LeftBehind, Source
from embtool.errors import BadInput, BrokenSource, Damaged, listed, log, unknown
from embtool.tables.table import Table
from embtool.tableset import Draft

if TYPE_CHECKING:
    from embtool.formats.interface import Format

_WAYS_OUT = (
    "If one is optimizer state, load the checkpoint again with --slot SLOT=KEY, so that it moves "
    "too. If it is not tied to those rows, store with --carry KEY"
)


class _OfDropped(LeftBehind):
    """It counts only once another table has the name of the dropped one."""

    dropped: bool


def carried_arrays(source: Source) -> dict[str, CarriedArray]:
    """By key, without those that the source has as tables or slots."""
    found: dict[str, CarriedArray] = {}
    for extras in source.extras:
        for key, array in _arrays_of(extras, source.specs.values()).items():
            # A set may hold the rest of two checkpoints, with the same keys.
            found[f"{extras.format}:{key}" if key in found else key] = array
    return found


def readable_carried_arrays(source: Source) -> dict[str, CarriedArray]:
    """For a command that only lists or counts them, and whose tables may still be whole."""
    try:
        return carried_arrays(source)
    except (Damaged, BrokenSource) as error:
        log.warning(f"the carried arrays of {source.name} cannot be listed: {error}")
        return {}


def _arrays_of(extras: Extras, tables: Iterable[Table]) -> dict[str, CarriedArray]:
    """The extras still hold a table that was picked later, but that table is what gets written."""
    from embtool.formats.catalog import all_formats  # Slow to import, and seldom needed.

    format = all_formats().get(extras.format)
    if not (format and format.carried):
        return {}
    taken = {key for table in tables for key in format.keys_of(table)}
    return {key: array for key, array in format.carried(extras).items() if key not in taken}


def note_moved_rows(draft: Draft, moved: Sequence[Table], renewed: Collection[str] = ()) -> None:
    """Record the carried arrays that may have belonged to these tables, as they were before.

    renewed: the formats whose extras are being replaced along with the rows.
    """
    if not moved:
        return
    for extras in draft.extras():
        if extras.format in renewed:
            continue
        found = _tied_to(moved, _arrays_of(extras, [*moved, *draft.specs.values()]))
        same = {key: item for key, item in found.items() if item["same_shape"]}
        if found:
            add_left_behind(draft, extras, found)
        if same:
            log.warning(
                f"the rows of {_tables_of(same)} move, but not these carried arrays of the same "
                f"shape: {listed(same, 20)}. {_WAYS_OUT}"
            )


def note_dropped(draft: Draft, dropped: Sequence[Table]) -> None:
    """Record what may have belonged to these tables, as others may yet take their places."""
    for extras in draft.extras():
        found = _tied_to(dropped, _arrays_of(extras, draft.specs.values()))
        if marked := {key: _OfDropped(**item, dropped=True) for key, item in found.items()}:
            draft.set_left_behind(extras.format, {**marked, **(extras.left_behind or {})})


def add_left_behind(draft: Draft, extras: Extras, arrays: Mapping[str, LeftBehind]) -> None:
    """An array that has once had a moved table's shape stays recorded as such."""
    before = extras.left_behind or {}
    same = {key: it for key, it in before.items() if it["same_shape"] and "dropped" not in it}
    draft.set_left_behind(extras.format, {**before, **arrays, **same})


def _tied_to(tables: Iterable[Table], arrays: Mapping[str, CarriedArray]) -> dict[str, LeftBehind]:
    """The arrays with a table's shape, or with its row count on any axis, like an output layer."""
    by_shape: dict[tuple[int, ...], Table] = {(table.rows, table.dim): table for table in tables}
    by_rows = {table.rows: table for table in by_shape.values()}
    found = {}
    for key, array in arrays.items():
        if array.shape in by_shape:
            found[key] = LeftBehind(table=by_shape[array.shape].name, same_shape=True)
        elif alike := [by_rows[size] for size in array.shape if size in by_rows]:
            found[key] = LeftBehind(table=alike[0].name, same_shape=False)
    return found


def check_carried(source: Source, format: "Format", carry: Sequence[str] = ()) -> None:
    """Check the arrays that would be carried into `format`."""
    if extras := format.extras_in(source):
        check_left_behind(replace(source, extras=(extras,)), None, carry)
    elif carry:
        log.warning(f"no carried array goes to {format.name}, so --carry does not apply")


def check_left_behind(source: Source, keys: Collection[str] | None, carry: Sequence[str]) -> None:
    """Refuse or warn of carried arrays, all or those with `keys`, that rows have moved without.

    carry: keys or patterns of the arrays that the user says are not tied to any table's rows.
    """
    cleared = _matching(carry, carried_arrays(source), source.name) if carry else set()
    for extras in source.extras:
        recorded = extras.left_behind
        if recorded == {}:
            continue
        arrays = _arrays_of(extras, source.specs.values())
        suspects = recorded or _tied_to(_possibly_moved(source, extras.format), arrays)
        found = {
            key: item
            for key, item in suspects.items()
            if key in arrays and key not in cleared and (keys is None or key in keys)
            if "dropped" not in item or item["table"] in source.tables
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


def _possibly_moved(source: Source, format: str) -> list[Table]:
    """An older set recorded no moves. But `remap` leaves keys, and `--replace` another origin."""
    tables = source.tables.values()
    return [it.spec for it in tables if it.keys or it.spec.origin.get("format") != format]


def _matching(patterns: Iterable[str], keys: Collection[str], where: str) -> set[str]:
    from embtool.formats.checkpoints.tensorflow.names import VALUE

    found: set[str] = set()
    for given in patterns:
        pattern = given.removesuffix(VALUE)  # As TensorFlow lists a variable.
        if not (some := [pattern] if pattern in keys else fnmatch.filter(keys, pattern)):
            raise unknown("carried array", pattern, keys, f"--carry in {where}")
        found.update(some)
    return found
