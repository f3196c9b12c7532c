from typing import Annotated

from embtool.cli.commands.resize import row_counts
from embtool.cli.declarations import Declaration, Section, set_argument, usage
from embtool.cli.flags import (
    COMMIT,
    Flags,
    InitOption,
    PickForKeys,
    ScaleOption,
    SeedOption,
    SetArgument,
)
from embtool.cli.output.replies import Reply, commit_reply
from embtool.engine.run import Run
from embtool.ops.change.remap import remap

_FORCE_HELP = (
    "Let --old-keys replace the table's own, and allow dropping "
    "a key that equals a new one but for spaces around it."
)
_Run = Annotated[Run, Flags("memory", *COMMIT, "force", force=_FORCE_HELP)]

DECLARATION = Declaration(Section.CHANGE, watched_set=set_argument)


def command(
    path: SetArgument,
    pick: PickForKeys,
    run: _Run,
    new_keys: Annotated[
        str | None, usage("--new-keys FILE", "The new vocabulary, one key a line.")
    ] = None,
    old_keys: Annotated[
        str | None, usage("--old-keys FILE", "The present rows' keys, if it has none.")
    ] = None,
    add_keys: Annotated[
        str | None, usage("--add-keys FILE", "Append those of these keys that are new.")
    ] = None,
    drop_keys: Annotated[
        str | None, usage("--drop-keys FILE", "Drop these keys' rows, and close the gaps.")
    ] = None,
    init: InitOption = "normal",
    seed: SeedOption = 0,
    init_scale: ScaleOption = None,
) -> Reply:
    """Move rows and their slots to a new list of keys.

    embtool remap ads.emb --new-keys today.txt
    embtool remap ads.emb --add-keys new.txt --drop-keys stale.txt
    embtool remap ads.emb --old-keys vocabulary.txt    # only attach keys
    """
    result = remap(
        path,
        new_keys,
        old_keys=old_keys,
        add_keys=add_keys,
        drop_keys=drop_keys,
        pick=pick,
        init=init,
        seed=seed,
        init_scale=init_scale,
        run=run,
    )
    return commit_reply(result, path, run.dry_run, lambda: row_counts(result.details))
