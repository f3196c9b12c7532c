"""`fdo record` and `fdo show`: observations of a minibatch's demand, kept in the set."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import Source
from embtool.errors import BadInput, unknown
from embtool.fdo.statistics import records
from embtool.fdo.statistics.records import FdoRecord
from embtool.fdo.statistics.scans import Scan
from embtool.fdo.statistics.stored import Stored, stored_in
from embtool.ops.fdo.limits import matching
from embtool.ops.sets import set_to_change
from embtool.ops.sources import ALL, open_source
from embtool.storage.inputs import PathLike, locate, open_input
from embtool.storage.interface import Location
from embtool.storage.text import json_lines
from embtool.tables.statistics import Sheet
from embtool.tableset import Commit, Draft

_SHEET_RECORDS = 1 << 15  # A file is read whole, so this bounds the memory of its readers too.


@dataclass(frozen=True)
class FdoStatistics:
    """What is stored, oldest first. `scans` ends with the records, one scan for each setup."""

    records: list[FdoRecord]
    scans: list[Scan]


def fdo_record(
    path: PathLike,
    observations: FdoRecord | Iterable[FdoRecord] | PathLike,
    *,
    run: Run = DEFAULT_RUN,
) -> Commit:
    """Store one record, several, or those of a JSON Lines file. Each names a table or a stack."""

    def edit(draft: Draft) -> Mapping[str, object]:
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
    for where, record in _located(observations, draft.root):
        if record.table_name not in names:
            raise unknown("table", record.table_name, sorted(names), where)
        yield record


def _located(
    observations: FdoRecord | Iterable[FdoRecord] | PathLike, root: Location
) -> Iterable[tuple[object, FdoRecord]]:
    if isinstance(observations, FdoRecord):
        yield root, observations
    elif isinstance(observations, str | os.PathLike):
        with open_input(locate(observations)) as stream:
            for number, values in json_lines(stream):
                where = f"{stream.name}, line {number}"
                try:
                    record = records.record_from_json(values)
                except BadInput as error:
                    raise BadInput(f"{where}: {error}") from None
                yield where, record
    else:
        yield from ((root, record) for record in observations)


def fdo_show(
    source: PathLike,
    *,
    tables: Sequence[str] = (),
    program_key: str | None = None,
    topology: str | None = None,
    batch_size: int | None = None,
) -> FdoStatistics:
    """The stored records and scans: all, or those that match. `tables` may name stacks."""
    opened = open_source(source, ALL, everything=True)
    found = matching(opened, stored_in(opened), tables, program_key, topology, batch_size)
    return FdoStatistics(list(map(records.from_row, record_rows(opened, found))), found.scans)


def record_rows(source: Source, found: Stored) -> Iterator[records.Row]:
    """Yield the source's records that `found` sums up, oldest first, without holding them all."""
    if found.recorded:
        for sheet in source.sheets():
            rows = records.rows_of(sheet)
            yield from (row for row in rows if records.series_of(row) in found.recorded)
