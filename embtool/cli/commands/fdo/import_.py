from typing import Annotated

import typer

from embtool.cli import fdo_replies as shared
from embtool.cli.declarations import Declaration, set_argument
from embtool.cli.flags import Committing, SetArgument
from embtool.cli.replies import Reply, commit_reply
from embtool.core.errors import listed
from embtool.core.sizes import counted
from embtool.core.target import Target
from embtool.ops.fdo_files import fdo_import

DECLARATION = Declaration(watched_set=set_argument)


def command(
    path: SetArgument,
    files: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="One run's files, or their directory.")
    ],
    run: Committing,
    topology: shared.TopologyOption = None,
    batch_size: shared.BatchSizeOption = None,
    stack: shared.StackOption = None,
    program_key: shared.ProgramOption = "import",
) -> Reply:
    """Store the FDO files of a jax-tpu-embedding run.

    \b
      embtool fdo import ads.emb fdo_dump/
      embtool fdo import ads.emb fdo_dump/ --topology v6e-8 --batch-size 4096
    """
    target = Target(topology=topology, batch_size=batch_size, stack=stack)
    result = fdo_import(path, files, program_key=program_key, target=target, run=run)
    done = result.details
    return commit_reply(
        result,
        path,
        run.dry_run,
        lambda: (
            f"stored {counted(done['batches'], 'step')} of {listed(done['stacks'])} "
            f"on {done['topology'] or 'its slice'}, from {counted(done['files'], 'file')}"
        ),
    )
