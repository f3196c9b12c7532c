"""Ids and bags of ids from text and other records."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from embtool.containers.cells import DecimalMark, as_mask
from embtool.containers.columns import ID_NAMES, Columns
from embtool.containers.delimited import Lines
from embtool.containers.detect import Container
from embtool.containers.dialect import Expected
from embtool.containers.kinds import JSON_TEXT, PLAIN_TEXT, RECORDS, Kind
from embtool.containers.records import Batch, Records, by_position
from embtool.containers.text import preview
from embtool.errors import BadInput, log
from embtool.gradients.bags import Bags
from embtool.gradients.records import WEIGHT_NAMES, read_bags
from embtool.tables.table import Table
from embtool.units import counted

_ONLY_IDS = re.compile(r"[0-9\s]*", re.A)
_ONLY_BAGS = re.compile(r"[-+.,0-9\s]*", re.A)


def file_ids(container: Container, table: Table) -> Iterator[np.ndarray]:
    """Checked ids between white space, or in a column: the only one, or the one that says so."""
    if _is_bare(container, _ONLY_IDS):
        yield from (bags.ids for bags in _line_bags(container, table, commas=False))
        return
    for batch, fields in _own_records(container, _open_records(container), table):
        yield batch.cells(fields.ids, "id").ids(table)


def file_bags(container: Container, table: Table) -> Iterator[Bags]:
    """A bag for each line of bare ids, or for each record, as in a file of gradients."""
    if _is_bare(container, _ONLY_BAGS):
        yield from _line_bags(container, table, commas=True)
        return
    records = _open_records(container)
    for batch, fields in _own_records(container, records, table):
        yield read_bags(records, batch, fields.ids, fields.weights, table)


def _is_bare(container: Container, pattern: re.Pattern[str]) -> bool:
    """Whether it is text of nothing but ids, which no flag says has columns."""
    options = container.options
    # A `find` that found nothing pipes in no bytes, but a file without any may be cut short.
    is_blank = container.kind is Kind.EMPTY and (container.head or container.location.is_stream())
    is_text = container.kind in PLAIN_TEXT or is_blank
    if not is_text or options.separator is not None or options.header:
        return False
    return pattern.fullmatch(preview(container.head, options)) is not None


def _line_bags(container: Container, table: Table, commas: bool) -> Iterator[Bags]:
    for block in container.text():
        texts, numbers = Lines.of(block)
        texts = pc.utf8_trim_whitespace(pc.replace_substring(texts, ",", " ") if commas else texts)
        words = pc.utf8_split_whitespace(pc.if_else(pc.equal(texts, ""), None, texts))
        data = by_position([words.fill_null([])], [0])
        ids, sizes = (
            Batch(data, container.name, "line", numbers, DecimalMark()).cells(0, "").lists()
        )
        yield Bags(ids.ids(table), np.append(0, sizes.cumsum()))


def _open_records(container: Container) -> Records:
    if container.content not in RECORDS:
        raise container.refusal("ids: text, arrays, CSV, JSON Lines, Parquet or Arrow")
    records = container.records(Expected(ID_NAMES, has_ids=True))
    if not records.has_header and len(records.names) > 1 and not records.options.id_column:
        raise BadInput(
            f"{records.name} has several columns. Write one id a line, head their column 'id', "
            "or pass --id-column with its number from 0."
        )
    return records


class _Fields(NamedTuple):
    """The positions of the columns that matter in a file of ids."""

    ids: int
    weights: int | None
    table: int | None

    @classmethod
    def of(cls, records: Records) -> "_Fields":
        columns = Columns(records)
        columns.pandas_indexes()
        ids = columns.required_id()
        return cls(
            ids, columns.named(WEIGHT_NAMES, "weights"), columns.named(("table",), "table names")
        )


def _own_records(
    container: Container, records: Records, table: Table
) -> Iterator[tuple[Batch, _Fields]]:
    """The records that name this table or none, as `update` would choose them."""
    fields, own, others = _Fields.of(records), 0, 0
    # JSON has no header, so a field may first appear anywhere in the file.
    has_all_names = container.content not in JSON_TEXT
    wanted = [position for position in fields if position is not None] if has_all_names else None
    for batch in records.batches(wanted):
        fields = fields if has_all_names else _Fields.of(records)
        some = batch if fields.table is None else batch.take(_are_for(table, batch, fields.table))
        own, others = own + len(some), others + len(batch) - len(some)
        if len(some):
            yield some, fields
    if others and not own:
        raise BadInput(f"{records.name} has no ids for table {table.name!r}, only for others.")
    if others:
        log.warning(f"{records.name}: left out {counted(others, 'record')} for other tables")


def _are_for(table: Table, batch: Batch, position: int) -> np.ndarray:
    is_named = as_mask(batch[position].is_valid())
    names = batch.take(is_named).cells(position, "table").strings()
    spellings = {name for name in set(names) if table.name in (name, name.strip())}
    chosen = ~is_named
    chosen[is_named] = np.fromiter(map(spellings.__contains__, names), bool, len(names))
    return chosen
