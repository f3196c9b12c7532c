"""A tables file as a source: the shapes, stacks and features of a model that has no rows yet."""

import re
from dataclasses import replace

from embtool.containers.detect import Container
from embtool.containers.kinds import JSON_TEXT, PLAIN_TEXT
from embtool.containers.text import parse_json, preview, whole_text
from embtool.engine.source import Source, SourceTable, by_name
from embtool.errors import BadInput
from embtool.formats.checkpoints.keras_optimizers import slots_of
from embtool.formats.checkpoints.tables_file import TablesFile
from embtool.layout.layout import Layout, Stack
from embtool.layout.stacking import ACTIVATION_BYTES_LIMIT
from embtool.layout.target import AUTO_STACKED
from embtool.rows.readers import ConstantRows
from embtool.tables.table import PARAMETERS, Table

# In a config of keras-rs, the features come first and may fill the head.
_EVIDENCE = re.compile(r'"tables"\s*:\s*\[\s*\{|"feature_configs"\s*:\s*[\[{]')


def is_tables_file(container: Container) -> bool:
    """One that starts with a comment counts too, so that the JSON parser names the fault."""
    is_text = container.kind in JSON_TEXT | PLAIN_TEXT
    return is_text and _EVIDENCE.search(preview(container.head)) is not None


def read_tables_file(container: Container) -> Source:
    """Its readers only stand in for rows, so no command that reads rows may be given it."""
    where = container.name
    file = TablesFile.of(parse_json(whole_text(container.stream), where), where)
    tables = list(file.tables.values())
    if not tables:
        raise BadInput(f"{where} places no table on SparseCores.")
    if not any(table.features for table in tables):
        tables.sort(key=lambda table: table.name)  # As JAX visits features named after them.
    listed = {table for group in file.listed_stacks.values() for table in group}
    stacks = [
        Stack(name, tuple(group), (0,) * len(group), stride=file.rotation)
        for name, group in file.listed_stacks.items()
    ]
    stacks += [
        Stack(table.name, (table.name,), (0,), None, file.rotation, ACTIVATION_BYTES_LIMIT)
        for table in tables
        if table.name not in listed
    ]
    sizes = [size for table in tables for item in table.features for size in item.input_shape[:1]]
    batch_size = min(sizes, default=1)  # A size that the config leaves open is read as 1.
    layout = Layout(batch_size=batch_size if batch_size > 1 else None, stacks=tuple(stacks))
    described = (_without_rows(table, is_listed=table.name in listed) for table in tables)
    return Source(where, "a tables file", tuple(container.inputs), by_name(described), layout)


def _without_rows(table: Table, *, is_listed: bool) -> SourceTable:
    slots = slots_of(table.optimizer) if table.optimizer else ()
    zeros = ConstantRows(table.rows, table.arrays[PARAMETERS], 0)
    spec = replace(table, origin={} if is_listed else {AUTO_STACKED: True})
    return SourceTable(spec, {}).with_readers(dict.fromkeys((PARAMETERS, *slots), zeros))
