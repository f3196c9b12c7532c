from typing import Annotated

from embtool.cli.declarations import Declaration, Section, Sharing, set_argument, together, usage
from embtool.cli.flags import (
    Committing,
    LayoutFlags,
    OptimizerOption,
    PickAndRename,
    SetArgument,
    SettingsOption,
    pairs,
)
from embtool.cli.output.replies import Reply, commit_reply, named_tables, tables_in_layout
from embtool.ops.move.load import load
from embtool.units import counted


def _sharing(sources: list[str], slots: list[str] | None, spec: str | None) -> Sharing:
    files = (name for names in _by_slot(slots).values() for name in names)
    return together([*sources, *files], small_files=[spec])


def _by_slot(items: list[str] | None) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for item in items or ():
        for slot, name in pairs([item], "--slot").items():
            found.setdefault(slot, []).append(name)
    return found


DECLARATION = Declaration(Section.MOVE, _sharing, watched_set=set_argument)


def command(
    path: SetArgument,
    sources: Annotated[list[str], usage("SOURCE...", "Where the tables are.")],
    pick: PickAndRename,
    target: LayoutFlags,
    run: Committing,
    slots: Annotated[
        list[str] | None,
        usage("--slot SLOT=FILE", "A slot's own file, or its key in a checkpoint (repeats)."),
    ] = None,
    optimizer: OptimizerOption = None,
    settings: SettingsOption = None,
    replace: Annotated[bool, usage("--replace", "Overwrite tables of the same name.")] = False,
    shard_id: Annotated[
        int | None, usage("--shard-id I", "With --replace: only this shard's rows.")
    ] = None,
) -> Reply:
    """Bring tables into a set, making it if need be.

    embtool load ads.emb weights.npy --table ads --optimizer rmsprop
    embtool load ads.emb 'host{shard}.npz' --source-layout mod
    """
    result = load(
        path,
        sources,
        pick=pick,
        slots=_by_slot(slots),
        optimizer=optimizer,
        settings=pairs(settings, "--set"),
        replace=replace,
        shard_id=shard_id,
        target=target,
        run=run,
    )

    def summary() -> str:
        details = result.details
        if "layout" in details:
            return f"loaded {tables_in_layout(details)}"
        rows = counted(details["rows_changed"], "row")
        return f"replaced {rows} of {named_tables(details['tables'])}"

    return commit_reply(result, path, run.dry_run, summary)
