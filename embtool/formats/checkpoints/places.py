"""Where tables and their slots lie in a checkpoint that has one plain array for each.

Keras and PyTorch keep these places among their extras. A table keeps the name of its own place.
"""

from collections.abc import Callable, Collection, Iterable, Mapping

from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput, listed, unknown
from embtool.tables.table import Table

SlotKeys = Mapping[str, Mapping[str, str]]  # The key of each slot, by the key of its table.


def table_origin(format: str, name: str, keys: Iterable[str]) -> dict[str, object]:
    """`keys` are those of the arrays that the writer is sure to replace with the table's own.

    A slot that the user named is not among them, since a set may keep the places of an earlier
    load. There, that array is still carried, and must be noticed when rows move without it.
    """
    return {"format": format, "name": name, "keys": list(keys)}


def saved_keys(table: Table, formats: Collection[str]) -> list[str]:
    return list(table.origin["keys"]) if table.origin.get("format") in formats else []


def by_saved_name(
    source: Source, formats: Collection[str], places: Collection[str], has_none: str
) -> dict[str, SourceTable]:
    """The tables by the names of their places.

    has_none: starts the error for a table that has no place.
    """
    tables: dict[str, SourceTable] = {}
    for name, table in source.tables.items():
        origin = table.spec.origin
        saved = str(origin["name"]) if origin.get("format") in formats else name
        if saved not in places or saved in tables:
            raise BadInput(
                f"{has_none} for table {name!r}. Pick its tables with --table: {listed(places)}."
            )
        tables[saved] = table
    return tables


def without_tables(checkpoint: str, missing: Iterable[str]) -> BadInput:
    return BadInput(
        f"{checkpoint} cannot be written without its tables {listed(missing)}. Take them too, "
        "or put the others into the saved checkpoint with store --like CHECKPOINT."
    )


def with_named_slots(
    matched: SlotKeys,
    named: Mapping[str, str],
    picked: Mapping[str, str],
    arrays: Mapping[str, object],
    fits: Callable[[str, str], bool],
    where: object,
) -> SlotKeys:
    """Give each array that `--slot` names to the one picked table that it fits.

    named, picked: the names of those slots and of those tables, by their keys.
    fits: whether the array at its first key has a row for each of the table at its second.
    """
    slots = {
        table: {slot: key for slot, key in own.items() if key not in named}
        for table, own in matched.items()
    }
    for key, slot in named.items():
        if key not in arrays:
            raise unknown("array", key, arrays, where)
        if key in picked:
            raise BadInput(f"{where}: {key} cannot be both a slot and the table {picked[key]!r}.")
        owners = [table for table in picked if fits(key, table)]
        if len(owners) != 1:
            raise BadInput(
                f"{where}: {key} is {arrays[key]}, which fits "
                f"{listed(picked[table] for table in owners) or 'no table'}. "
                "Pick the one table whose slot it is, with --table."
            )
        (owner,) = owners
        if (other := slots[owner].get(slot)) in named:
            raise BadInput(
                f"{where}: {other} and {key} cannot both be {slot!r} of table {picked[owner]!r}."
            )
        slots[owner][slot] = key
    return slots
