"""What an array file can record about a table beside its values, as one JSON text."""

import json
from dataclasses import replace

from embtool.engine.source import SourceTable
from embtool.errors import BrokenSource
from embtool.tables.table import QuantizedTable, Table, table_from_json, table_to_json


def details_text(table: Table) -> str:
    loaded = table.dequantized() if isinstance(table, QuantizedTable) else table
    return json.dumps(table_to_json(loaded))


def with_details(table: SourceTable, text: str | None, where: object) -> SourceTable:
    """Apply recorded details. Shapes are the file's own, which someone may have edited since."""
    if text is None:
        return table
    try:
        recorded = table_from_json(json.loads(text))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise BrokenSource(
            f"{where}: the settings of table {table.spec.name!r} are damaged."
        ) from None
    order = [name for name in recorded.arrays if name in table.readers]
    readers = {name: table.readers[name] for name in (*order, *table.readers)}
    return replace(table, spec=replace(recorded, name=table.spec.name)).with_readers(readers)
