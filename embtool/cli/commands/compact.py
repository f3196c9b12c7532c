from embtool.cli.declarations import Declaration, Section, Sharing, set_argument
from embtool.cli.flags import Committing, PickTables, SetArgument
from embtool.cli.output.replies import Reply, commit_reply, named_tables
from embtool.ops.history import compact
from embtool.units import counted

DECLARATION = Declaration(Section.HISTORY, lambda: Sharing.TOGETHER, watched_set=set_argument)


def command(path: SetArgument, pick: PickTables, run: Committing) -> Reply:
    """Fold deltas into the host files. No value changes.

    embtool compact ads.emb && embtool prune ads.emb --keep 1
    """
    result = compact(path, pick=pick, run=run)

    def summary() -> str:
        tables, deltas = named_tables(result.details["tables"]), result.details["deltas"]
        return f"rewrote {tables}, folding in {counted(deltas, 'delta')}"

    return commit_reply(result, path, run.dry_run, summary)
