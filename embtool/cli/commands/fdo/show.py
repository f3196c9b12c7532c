from embtool.cli import fdo_replies as shared
from embtool.cli.flags import SetArgument
from embtool.cli.replies import Reply, table
from embtool.ops.fdo_records import fdo_show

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


def command(
    path: SetArgument,
    tables: shared.TablesOption = None,
    program_key: shared.ProgramFilter = None,
    topology: shared.TopologyOption = None,
    batch_size: shared.BatchSizeOption = None,
) -> Reply:
    """Show the stored statistics.

    \b
      embtool fdo show ads.emb --table ads --topology v5p-16
    """
    found = fdo_show(
        path, tables=tables or (), program_key=program_key, topology=topology, batch_size=batch_size
    )
    records = [vars(record) for record in found.records]
    summaries = [shared.summary_json(scan) for scan in found.scans]
    lines = table(list(_SUMMARY), ([item[key] for key in _SUMMARY.values()] for item in summaries))
    if records:
        lines += ["", *table(_RECORD, (list(item.values()) for item in records[-_MOST_RECORDS:]))]
    if len(records) > _MOST_RECORDS:
        lines.append(f"The last {_MOST_RECORDS} of {len(records):,} records; --json has them all.")
    data = {"records": records, "summaries": summaries}
    return Reply(data, lines if summaries else ["No statistics."])
