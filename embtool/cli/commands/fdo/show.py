from typing import Annotated

import typer

from embtool.cli.flags import SetArgument
from embtool.cli.replies import Reply, table
from embtool.ops.fdo_records import fdo_show

_HEADER = ("program", "table", "ids", "uniques", "samples", "replicas", "width", "cores", "splits")


def command(
    path: SetArgument,
    tables: Annotated[
        list[str] | None,
        typer.Option("--table", metavar="NAME", help="A table or a stack (repeats)."),
    ] = None,
    program_key: Annotated[str | None, typer.Option(metavar="K", help="Only this program.")] = None,
) -> Reply:
    """Show the stored statistics.

    \b
      embtool fdo show ads.emb --table ads
    """
    records = [
        vars(record) for record in fdo_show(path, tables=tables or (), program_key=program_key)
    ]
    lines = table(_HEADER, (list(record.values()) for record in records))
    return Reply({"records": records}, lines if records else ["No records."])
