"""What an array file can record about a table beside its values, as one JSON text."""

import json
from dataclasses import replace

from embtool.engine.source import SourceTable
from embtool.formats.metadata import parsing
from embtool.tables.table import QuantizedTable, Table, table_from_json, table_to_json


def details_text(table: Table) -> str:
    loaded = table.dequantized() if isinstance(table, QuantizedTable) else table
    return json.dumps(table_to_json(loaded))


def parse_details(text: str, table: str, where: object) -> Table:
    with parsing(f"{where}: the record of the settings of table {table!r}"):
        return table_from_json(json.loads(text))


def with_details(table: SourceTable, text: str | None, where: object) -> SourceTable:
    """Apply recorded details. Shapes are the file's own, which someone may have edited since."""
    if text is None:
        return table
    recorded = parse_details(text, table.spec.name, where)
    order = [name for name in recorded.arrays if name in table.readers]
    readers = {name: table.readers[name] for name in (*order, *table.readers)}
    return replace(table, spec=replace(recorded, name=table.spec.name)).with_readers(readers)
