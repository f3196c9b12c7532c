from typing import Annotated

from embtool.cli.declarations import Declaration, Section, set_argument, usage
from embtool.cli.flags import (
    COMMIT,
    Flags,
    InitOption,
    PickOneTable,
    ScaleOption,
    SeedOption,
    SetArgument,
)
from embtool.cli.output.replies import Reply, commit_reply
from embtool.engine.run import Run
from embtool.ops.change.resize import RowCounts, resize
from embtool.units import counted

_Run = Annotated[Run, Flags("memory", *COMMIT, "force", force="Allow dropping rows.")]

DECLARATION = Declaration(Section.CHANGE, watched_set=set_argument)


def command(
    path: SetArgument,
    rows: Annotated[int, usage("--rows N", "The new row count.")],
    pick: PickOneTable,
    run: _Run,
    init: InitOption = "normal",
    seed: SeedOption = 0,
    init_scale: ScaleOption = None,
) -> Reply:
    """Add rows at a table's end, or drop them.

    embtool resize ads.emb --rows 2000000
    embtool resize ads.emb --table users --rows 50000 --force
    """
    result = resize(path, rows, pick=pick, init=init, seed=seed, init_scale=init_scale, run=run)
    return commit_reply(result, path, run.dry_run, lambda: row_counts(result.details))


def row_counts(counts: RowCounts) -> str:
    return (
        f"{counts['tables'][0]} has {counted(counts['rows'], 'row')}: "
        f"{counts['kept']:,} kept, {counts['new']:,} new, {counts['dropped']:,} dropped"
    )
