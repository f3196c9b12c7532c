from typing import Annotated

from embtool.cli.declarations import Declaration, Section, set_argument, usage
from embtool.cli.flags import Committing, SetArgument
from embtool.cli.output.replies import Reply, commit_reply
from embtool.ops.history import prune
from embtool.units import counted, format_size

DECLARATION = Declaration(Section.HISTORY, watched_set=set_argument)


def command(
    path: SetArgument,
    keep: Annotated[int, usage("--keep N", "Keep the last N versions that wrote rows.")],
    run: Committing,
) -> Reply:
    """Drop old versions and free their files.

    embtool prune ads.emb --keep 3
    """
    result = prune(path, keep=keep, run=run)

    def summary() -> str:
        details, verb = result.details, "would prune" if run.dry_run else "pruned"
        return (
            f"{verb} {counted(details['pruned'], 'version')}, freeing "
            f"{format_size(details['bytes_freed'])}; the oldest kept is {details['oldest_version']}"
        )

    return commit_reply(result, path, run.dry_run, summary)
