import collections
from collections.abc import Iterator

from embtool.cli.declarations import Declaration, set_argument
from embtool.cli.flags import SetArgument
from embtool.cli.output import fdo as shared
from embtool.cli.output.replies import Reply, table
from embtool.fdo.statistics.records import FIELDS
from embtool.ops.fdo.records import record_rows
from embtool.ops.fdo.selection import open_statistics

_RECORD = ("program", "table", "ids", "uniques", "samples", "replicas", "width", "cores", "splits")
_SUMMARY = {
    "from": "origin",
    "program": "program_key",
    "topology": "topology",
    "batch": "batch_size",
    "stack": "stack",
    "batches": "batches",
    "median": "median_max_ids",
    "p99": "p99_max_ids",
    "ids": "max_ids",
    "uniques": "max_uniques",
    "buffer": "buffer_size_per_sc",
    "dropped": "dropped_ids",
}
_MOST_RECORDS = 20

DECLARATION = Declaration(watched_set=set_argument)


def command(
    path: SetArgument,
    tables: shared.TablesOption = None,
    program_key: shared.ProgramFilter = None,
    topology: shared.TopologyOption = None,
    batch_size: shared.BatchSizeOption = None,
) -> Reply:
    """Show the stored statistics.

    embtool fdo show ads.emb --table ads --topology v5p-16
    """
    source, found = open_statistics(path, tables or (), program_key, topology, batch_size)
    summaries = [shared.summary_json(scan) for scan in found.scans]
    count = sum(scan.batches for scan in found.recorded.values())

    def lines() -> Iterator[str]:
        rows = ([item[key] for key in _SUMMARY.values()] for item in map(dict, summaries))
        yield from table(list(_SUMMARY), rows) if summaries else ["No statistics."]
        if count:
            yield ""
            yield from table(_RECORD, collections.deque(record_rows(source, found), _MOST_RECORDS))
        if count > _MOST_RECORDS:
            yield f"The last {_MOST_RECORDS} of {count:,} records; --json has them all."

    records = (dict(zip(FIELDS, row, strict=True)) for row in record_rows(source, found))
    return Reply({"records": records, "summaries": summaries}, lines())
