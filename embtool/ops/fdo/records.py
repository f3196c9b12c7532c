"""`fdo record` and `fdo show`: observations of a minibatch's demand, kept in the set."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypedDict

from embtool.containers.detect import open_container
from embtool.containers.kinds import JSON_TEXT, Kind
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import Source
from embtool.errors import BadInput, unknown
from embtool.fdo.statistics import records
from embtool.fdo.statistics.records import FdoRecord
from embtool.fdo.statistics.scans import Scan
from embtool.fdo.statistics.stored import Stored
from embtool.ops.fdo.selection import open_statistics
from embtool.ops.sources import set_to_change
from embtool.reprs import brief_repr
from embtool.storage.inputs import PathLike
from embtool.tables.statistics import Sheet
from embtool.tableset import Commit, Draft

_SHEET_RECORDS = 1 << 15  # A file is read whole, so this bounds the memory of its readers too.


class Recorded(TypedDict):
    records: int


@dataclass(frozen=True)
class FdoStatistics:
    """What is stored, oldest first. `scans` ends with the records, one scan for each setup."""

    records: list[FdoRecord]
    scans: list[Scan]

    __repr__ = brief_repr


def fdo_record(
    path: PathLike,
    observations: FdoRecord | Iterable[FdoRecord] | PathLike,
    *,
    run: Run = DEFAULT_RUN,
) -> Commit[Recorded]:
    """Store one record, several, or those of a JSON Lines file. Each names a table or a stack."""

    def edit(draft: Draft) -> Recorded:
        incoming, count = _checked(observations, draft), 0
        while new := list(itertools.islice(incoming, _SHEET_RECORDS)):
            draft.add_sheet(records.to_sheet(new), join=_joined)
            count += len(new)
        if not count:
            raise BadInput(f"{observations} holds no records.")
        return {"records": count}

    return set_to_change(path).commit(run, "fdo record", edit)


def _joined(earlier: Sheet, later: Sheet) -> Sheet:
    return records.to_sheet(records.from_sheets([earlier, later]))


def _checked(
    observations: FdoRecord | Iterable[FdoRecord] | PathLike, draft: Draft
) -> Iterator[FdoRecord]:
    names = {*draft.specs, *(stack.name for stack in draft.layout.stacks)}
    located: Iterable[tuple[object, FdoRecord]]
    if isinstance(observations, str | os.PathLike):
        located = _read(observations)
    else:
        given = [observations] if isinstance(observations, FdoRecord) else observations
        located = ((draft.root, record) for record in given)
    for where, record in located:
        if record.table_name not in names:
            raise unknown("table", record.table_name, sorted(names), where)
        yield record


def _read(path: PathLike) -> Iterator[tuple[str, FdoRecord]]:
    from embtool.containers.json_lines import json_objects

    with open_container(path) as file:
        if file.kind not in JSON_TEXT | {Kind.TEXT, Kind.EMPTY}:
            raise file.refusal("JSON Lines, with an object for each record")
        for number, values in json_objects(file.text(), file.name):
            where = f"{file.name}, line {number}"
            try:
                record = records.record_from_json(values)
            except BadInput as error:
                raise BadInput(f"{where}: {error}") from None
            yield where, record


def fdo_show(
    source: PathLike,
    *,
    tables: Sequence[str] = (),
    program_key: str | None = None,
    topology: str | None = None,
    batch_size: int | None = None,
) -> FdoStatistics:
    """The stored records and scans: all, or those that match. `tables` may name stacks."""
    opened, found = open_statistics(source, tables, program_key, topology, batch_size)
    return FdoStatistics(list(map(records.from_row, record_rows(opened, found))), found.scans)


def record_rows(source: Source, found: Stored) -> Iterator[records.Row]:
    """Yield the source's records that `found` sums up, oldest first, without holding them all."""
    if found.recorded:
        for sheet in source.sheets():
            rows = records.rows_of(sheet)
            yield from (row for row in rows if records.series_of(row) in found.recorded)
