from typing import Annotated

from embtool.cli.declarations import Declaration, Section, set_argument, usage
from embtool.cli.flags import (
    Committing,
    InitOption,
    PickOneFromSource,
    ScaleOption,
    SeedOption,
    SetArgument,
)
from embtool.cli.output.replies import Reply, commit_reply
from embtool.ops.change.reset import ResetDetails, reset
from embtool.units import counted

DECLARATION = Declaration(Section.CHANGE, watched_set=set_argument)


def command(
    path: SetArgument,
    pick: PickOneFromSource,
    run: Committing,
    ids: Annotated[
        str | None, usage("--ids FILE", "Ids as text, .npy or .npz, or - for stdin.")
    ] = None,
    keys: Annotated[str | None, usage("--keys FILE", "Or keys, one a line.")] = None,
    source: Annotated[
        str | None, usage("--from SOURCE", "Take the rows from this version or source.")
    ] = None,
    init: InitOption = "normal",
    seed: SeedOption = 0,
    init_scale: ScaleOption = None,
) -> Reply:
    """Give some rows initial or earlier values.

    embtool reset ads.emb --keys stale.txt
    embtool reset ads.emb --ids bad.txt --from ads.emb@41

    Their slots are reset with them. An empty list changes nothing.
    """
    result = reset(
        path,
        ids,
        keys=keys,
        source=source,
        pick=pick,
        init=init,
        seed=seed,
        init_scale=init_scale,
        run=run,
    )
    return commit_reply(result, path, run.dry_run, lambda: _summary(result.details))


def _summary(details: ResetDetails) -> str:
    values = f"their values in {details['source']}" if details["source"] else "initial values"
    return f"reset {counted(details['rows_changed'], 'row')} of {details['tables'][0]} to {values}"
