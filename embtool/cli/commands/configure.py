from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated

from embtool.cli.declarations import Declaration, Section, set_argument, usage
from embtool.cli.flags import (
    Committing,
    OptimizerOption,
    PickTables,
    SetArgument,
    SettingsOption,
    pairs,
)
from embtool.cli.output.replies import Reply, commit_reply, named_tables
from embtool.ops.change.configure import Configured, TableChange, configure
from embtool.tables.table import settings_text
from embtool.units import counted

DECLARATION = Declaration(Section.CHANGE, watched_set=set_argument)


def command(
    path: SetArgument,
    pick: PickTables,
    run: Committing,
    optimizer: OptimizerOption = None,
    settings: SettingsOption = None,
    keep: Annotated[
        int | None, usage("--keep N", "Keep the last N versions that changed rows.")
    ] = None,
) -> Reply:
    """Change settings, the optimizer, or how much history is kept.

    embtool configure ads.emb --set lr=0.003 --set rho=0.95
    embtool configure ads.emb --table ads --optimizer adagrad --dry-run
    embtool configure ads.emb --table ads --set table_id=3
    embtool configure ads.emb --keep 30

    --set takes the optimizer's settings, and also step, table_id, and config
    (text) or config_file (a file's bytes) for the Load ops.

    Another optimizer starts from its default settings, lr included. It keeps
    the slots that it shares with the old one, makes those it lacks and drops
    the old one's others, which stay in the versions before. A lower --keep
    prunes at once.
    """
    result = configure(
        path, pick=pick, optimizer=optimizer, settings=pairs(settings, "--set"), keep=keep, run=run
    )
    return commit_reply(
        result, path, run.dry_run, lambda: "\n  ".join(_lines(result.details)) or "no change"
    )


def _lines(details: Configured) -> Iterator[str]:
    alike = defaultdict(list)
    for change in details["changes"]:
        alike["; ".join(_clauses(change))].append(change["table"])
    for what, names in alike.items():
        yield f"{named_tables(names)}: {what}"
    if "keep" in details:
        kept, pruned = counted(details["keep"], "version"), details["versions_pruned"]
        effect = f", which prunes {counted(pruned, 'version')}" if pruned else ""
        yield f"keeps {kept} of the rows{effect}"


def _clauses(change: TableChange) -> Iterator[str]:
    old = change["previous_optimizer"]
    new = change["optimizer"]["name"] if change["optimizer"] else None
    if new and new != old:
        yield f"{new} in place of {old}" if old else new
    if old != new or change["slots_made"]:
        made, dropped, kept = change["slots_made"], change["slots_dropped"], change["slots_kept"]
        for verb, slots in (("makes", made), ("drops", dropped), ("keeps", kept)):
            if slots:
                yield f"{verb} {', '.join(slots)}"
    if change["settings"]:
        yield settings_text(change["settings"])
