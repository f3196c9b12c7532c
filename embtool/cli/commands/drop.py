from embtool.cli.declarations import Declaration, Section, set_argument
from embtool.cli.flags import Committing, PickTables, SetArgument
from embtool.cli.output.replies import Reply, commit_reply, named_tables
from embtool.ops.change.drop import drop

DECLARATION = Declaration(Section.CHANGE, watched_set=set_argument)


def command(path: SetArgument, pick: PickTables, run: Committing) -> Reply:
    """Remove tables from a set. Its earlier versions keep them.

    embtool drop ads.emb --table old_users
    """
    result = drop(path, pick=pick, run=run)
    return commit_reply(
        result, path, run.dry_run, lambda: f"dropped {named_tables(result.details['tables'])}"
    )
