from dataclasses import replace
from typing import Annotated

import typer

from embtool.cli.declarations import Declaration, Section, set_argument
from embtool.cli.flags import Committing, PickTables, SetArgument
from embtool.cli.output.replies import Reply, commit_reply
from embtool.cli.vocabulary import InitOption, SeedOption, row_counts
from embtool.ops.change.vocabulary import resize

DECLARATION = Declaration(Section.CHANGE, watched_set=set_argument)


def command(
    path: SetArgument,
    rows: Annotated[int, typer.Option(metavar="N", help="The new row count.")],
    pick: PickTables,
    run: Committing,
    init: InitOption = "normal",
    seed: SeedOption = 0,
    force: Annotated[bool, typer.Option("--force", help="Allow dropping rows.")] = False,
) -> Reply:
    """Add rows at a table's end, or drop them.

    \b
      embtool resize ads.emb --rows 2000000
      embtool resize ads.emb --table users --rows 50000 --force
    """
    result = resize(path, rows, pick=pick, init=init, seed=seed, run=replace(run, force=force))
    return commit_reply(result, path, run.dry_run, lambda: row_counts(result.details))
