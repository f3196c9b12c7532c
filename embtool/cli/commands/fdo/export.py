from typing import Annotated

from embtool.cli.declarations import Declaration, set_argument, usage
from embtool.cli.flags import SetArgument, Writing
from embtool.cli.output import fdo as shared
from embtool.cli.output.replies import Reply, written_reply
from embtool.ops.fdo.files import fdo_export

DECLARATION = Declaration(watched_set=set_argument)


def command(
    path: SetArgument,
    directory: Annotated[str, usage("DIR", "A new directory.")],
    run: Writing,
    format: Annotated[str, usage("--format F", "npz or csv.")] = "npz",
    tables: shared.TablesOption = None,
    program_key: shared.ProgramFilter = None,
    topology: shared.TopologyOption = None,
    batch_size: shared.BatchSizeOption = None,
) -> Reply:
    """Write the statistics as jax-tpu-embedding's FDO files.

    embtool fdo export ads.emb fdo_dump/ --topology v5p-16
    """
    written = fdo_export(
        path,
        directory,
        format=format,
        tables=tables or (),
        program_key=program_key,
        topology=topology,
        batch_size=batch_size,
        run=run,
    )
    return written_reply(written)
