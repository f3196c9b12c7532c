from typing import Annotated

from embtool.cli.declarations import Declaration, Section, set_argument, usage
from embtool.cli.flags import Committing, SetArgument
from embtool.cli.output.replies import Reply, commit_reply
from embtool.ops.history import rollback
from embtool.units import counted

DECLARATION = Declaration(Section.HISTORY, watched_set=set_argument)


def command(
    path: SetArgument,
    version: Annotated[int, usage("VERSION", "One that log lists.")],
    run: Committing,
) -> Reply:
    """Go back to a kept version, as a new version.

    embtool rollback ads.emb 7
    """
    result = rollback(path, version, run=run)

    def summary() -> str:
        keys = result.details["keys_forgotten"]
        forgotten = f"; forgot {counted(keys, '--once key')}" if keys else ""
        return f"restored version {version}{forgotten}"

    return commit_reply(result, path, run.dry_run, summary)
