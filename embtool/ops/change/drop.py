"""`drop`: removing tables from a set. No row is read or moved."""

from typing import TypedDict

from embtool.engine.run import DEFAULT_RUN, Run
from embtool.errors import BadInput, listed
from embtool.ops.carried import note_dropped
from embtool.ops.change.rename import keep_tables
from embtool.ops.shorthands import PickLike, as_pick
from embtool.ops.sources import picked_names, set_to_change
from embtool.storage.inputs import PathLike
from embtool.tableset import Commit, Draft


class Dropped(TypedDict):
    tables: list[str]


def drop(path: PathLike, *, pick: PickLike, run: Run = DEFAULT_RUN) -> Commit[Dropped]:
    """Remove the picked tables with their FDO statistics. Earlier versions still have them."""
    pick = as_pick(pick)
    if not (pick.tables or pick.table_ids):
        raise BadInput("drop needs the tables to remove: pass --table NAME.")

    def edit(draft: Draft) -> Dropped:
        gone = picked_names(draft.specs.values(), pick, draft.root)
        if not (staying := draft.specs.keys() - gone):
            raise BadInput(
                f"dropping {listed(gone)} would leave {draft.root} without tables. "
                "Add another first, or remove the directory."
            )
        note_dropped(draft, [draft.specs[name] for name in gone])
        keep_tables(draft, {name: name for name in draft.specs if name in staying})
        return {"tables": gone}

    return set_to_change(path).commit(run, "drop", edit)
