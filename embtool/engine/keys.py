"""Finding rows by their keys."""

from collections.abc import Sequence

from embtool.engine.source import SourceTable
from embtool.errors import BadInput


def ids_for_keys(table: SourceTable, keys: Sequence[str], where: object) -> list[int]:
    """The id of each key, from one pass over the table's keys."""
    name = table.spec.name
    if table.keys is None:
        raise BadInput(f"{where}: table {name!r} has no keys. Look its rows up by id.")
    wanted, start = set(keys), 0
    found: dict[str, int] = {}
    batches = table.keys()
    for batch in batches:
        if not wanted.isdisjoint(batch):
            found |= {key: start + row for row, key in enumerate(batch) if key in wanted}
            wanted.difference_update(found)
        if not wanted:
            break
        start += len(batch)
    for key in keys:
        if key not in found:
            raise BadInput(f"{where}: table {name!r} has no key {key!r}.")
    return [found[key] for key in keys]
