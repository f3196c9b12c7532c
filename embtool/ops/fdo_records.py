"""`fdo record` and `fdo show`: observations of a minibatch's demand, kept in the set."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from embtool.core.errors import BadInput, unknown
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.fdo import records
from embtool.fdo.records import FdoRecord
from embtool.fdo.stored import FdoStatistics
from embtool.ops.fdo_stored import matching
from embtool.ops.sets import set_root
from embtool.ops.sources import ALL, PathLike, open_source
from embtool.storage.inputs import open_input
from embtool.storage.text import json_lines
from embtool.tableset import attachments
from embtool.tableset.commit import Commit, commit
from embtool.tableset.draft import Draft

_SMALL_SHEET_BYTES = 256 << 10  # New records join a file below this size, so that files stay few.


def fdo_record(
    path: PathLike,
    observations: FdoRecord | Iterable[FdoRecord] | PathLike,
    *,
    run: Run = DEFAULT_RUN,
) -> Commit:
    """Store one record, several, or those of a JSON Lines file. Each names a table or a stack."""

    def edit(draft: Draft) -> Mapping[str, Any]:
        names = {*draft.specs, *(stack.name for stack in draft.manifest.layout.stacks)}
        new = []
        for where, record in _located(observations, draft.root):
            if record.table_name not in names:
                raise unknown("table", record.table_name, sorted(names), where)
            new.append(record)
        if not new:
            raise BadInput(f"{observations} holds no records.")
        last = [sheet for sheet in draft.manifest.sheets if sheet.kind == records.KIND][-1:]
        joined = [
            sheet for sheet in last if draft.files.batches[sheet.stem].size < _SMALL_SHEET_BYTES
        ]
        earlier = records.from_sheets(
            attachments.read_sheet(draft.files, sheet) for sheet in joined
        )
        draft.add_sheet(records.to_sheet(earlier + new), replacing=joined)
        return {"records": len(new)}

    return commit(set_root(path), run, "fdo record", edit)


def _located(
    observations: FdoRecord | Iterable[FdoRecord] | PathLike, root: Path
) -> Iterable[tuple[object, FdoRecord]]:
    if isinstance(observations, FdoRecord):
        yield root, observations
    elif isinstance(observations, str | os.PathLike):
        with open_input(Path(observations)) as stream:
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
    return matching(opened, tables, program_key, topology, batch_size)
