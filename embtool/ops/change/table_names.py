"""`rename` and `drop`: changes to which tables a set has. No row is read or moved."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from embtool.engine.run import DEFAULT_RUN, Run
from embtool.errors import BadInput, listed, unknown
from embtool.fdo.statistics import records, scans
from embtool.ops.sets import set_to_change
from embtool.ops.sources import Pick, picked_names
from embtool.storage.inputs import PathLike
from embtool.tables.statistics import Sheet
from embtool.tableset import Commit, Draft

Names = Mapping[str, str | None]  # For each old name its new one, or none if it is gone.


def rename(path: PathLike, names: Mapping[str, str], *, run: Run = DEFAULT_RUN) -> Commit:
    """Give tables new names, all at once, so two may swap. Stacks and FDO statistics follow."""

    def edit(draft: Draft) -> Mapping[str, Any]:
        for old in names:
            if old not in draft.specs:
                raise unknown("table", old, draft.specs, draft.root)
        _keep(draft, {old: names.get(old, old) for old in draft.specs})
        return {"tables": list(names.values()), "renamed": dict(names)}

    return set_to_change(path).commit(run, "rename", edit)


def drop(path: PathLike, *, pick: Pick, run: Run = DEFAULT_RUN) -> Commit:
    """Remove the picked tables with their FDO statistics. Earlier versions still have them."""
    if not (pick.tables or pick.table_ids):
        raise BadInput("drop needs the tables to remove: pass --table NAME.")

    def edit(draft: Draft) -> Mapping[str, Any]:
        gone = dict.fromkeys(picked_names(draft.specs.values(), pick, draft.root))
        if len(gone) == len(draft.specs):
            raise BadInput(
                f"dropping {listed(gone)} would leave {draft.root} without tables. "
                "Add another first, or remove the directory."
            )
        _keep(draft, {name: name for name in draft.specs if name not in gone})
        return {"tables": list(gone)}

    return set_to_change(path).commit(run, "drop", edit)


def _keep(draft: Draft, kept: Mapping[str, str]) -> None:
    """Leave just these tables, each under its new name."""
    before, layout = draft.layout, draft.layout.keeping(kept)
    stacks = {stack.name: stack for stack in layout.stacks}
    names = list(kept.values())
    for old, new in kept.items():
        if new != old and (
            names.count(new) > 1 or (new in stacks and new not in stacks[new].tables)
        ):
            kind = "table" if names.count(new) > 1 else "stack"
            raise BadInput(f"{draft.root}: {old!r} cannot become {new!r}, the name of a {kind}.")
    of_tables = {name: kept.get(name) for name in draft.specs}
    of_stacks = dict(of_tables)
    for stack in before.stacks:
        staying = [kept[name] for name in stack.tables if name in kept]
        of_stacks[stack.name] = layout.stack_of(staying[0]).name if staying else None
    draft.keep_tables(kept)
    draft.map_sheets(lambda sheet: _followed(sheet, of_stacks, of_tables))


def _followed(sheet: Sheet, stacks: Names, tables: Names) -> Sheet | None:
    if sheet.kind == records.KIND:
        kept = [
            replace(record, table_name=name)
            for record in records.from_sheets([sheet])
            if (name := stacks.get(record.table_name, record.table_name))
        ]
        return records.to_sheet(kept) if kept else None
    if sheet.kind != scans.KIND:
        return sheet
    setup = sheet.about["setup"]
    members = [tables.get(name, name) for name in setup["tables"]]
    if None in members:  # It counted ids that no longer arrive.
        return None
    stack = members[0] if setup["tables"] == [setup["stack"]] else setup["stack"]
    return replace(
        sheet, about={**sheet.about, "setup": setup | {"stack": stack, "tables": members}}
    )
