from typing import Annotated

from embtool.cli.declarations import Declaration, set_argument, usage
from embtool.cli.flags import Committing, SetArgument
from embtool.cli.output import fdo as shared
from embtool.cli.output.replies import Reply, commit_reply
from embtool.errors import listed
from embtool.layout.target import Target
from embtool.ops.fdo.files import fdo_import
from embtool.units import counted

DECLARATION = Declaration(watched_set=set_argument)


def command(
    path: SetArgument,
    files: Annotated[list[str], usage("PATH...", "One run's files, or their directory.")],
    run: Committing,
    topology: shared.TopologyOption = None,
    batch_size: shared.BatchSizeOption = None,
    stack: shared.StackOption = None,
    program_key: shared.ProgramOption = "import",
) -> Reply:
    """Store the FDO files of a jax-tpu-embedding run.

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
