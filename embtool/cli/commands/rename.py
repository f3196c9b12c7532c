from typing import Annotated

from embtool.cli.declarations import Declaration, Section, set_argument, usage
from embtool.cli.flags import Committing, SetArgument, pairs
from embtool.cli.output.replies import Reply, commit_reply
from embtool.errors import listed
from embtool.ops.change.rename import rename

DECLARATION = Declaration(Section.CHANGE, watched_set=set_argument)


def command(
    path: SetArgument,
    names: Annotated[list[str], usage("OLD=NEW...", "The new names.")],
    run: Committing,
) -> Reply:
    """Give tables new names.

    embtool rename ads.emb weights=ads
    """
    renamed = pairs(names, "rename")
    summary = "renamed " + listed(f"{old} to {new}" for old, new in renamed.items())
    return commit_reply(rename(path, renamed, run=run), path, run.dry_run, lambda: summary)
