"""`rename`: new names for a set's tables. No row is read or moved."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypedDict

from embtool.engine.run import DEFAULT_RUN, Run
from embtool.errors import BadInput, unknown
from embtool.fdo.statistics import records, scans
from embtool.ops.sources import set_to_change
from embtool.storage.inputs import PathLike
from embtool.tables.statistics import Sheet
from embtool.tableset import Commit, Draft

Names = Mapping[str, str | None]  # For each old name its new one, or none if it is gone.


class Renamed(TypedDict):
    tables: list[str]
    renamed: dict[str, str]


def rename(path: PathLike, names: Mapping[str, str], *, run: Run = DEFAULT_RUN) -> Commit[Renamed]:
    """Give tables new names, all at once, so two may swap. Stacks and FDO statistics follow."""

    def edit(draft: Draft) -> Renamed:
        if missing := [old for old in names if old not in draft.specs]:
            raise unknown("table", missing[0], draft.specs, draft.root)
        kept = {old: names.get(old, old) for old in draft.specs}
        _check_names_are_free(draft, kept)
        keep_tables(draft, kept)
        return {"tables": list(names.values()), "renamed": dict(names)}

    return set_to_change(path).commit(run, "rename", edit)


def _check_names_are_free(draft: Draft, kept: Mapping[str, str]) -> None:
    stacks = {stack.name: stack for stack in draft.layout.keeping(kept).stacks}
    names = list(kept.values())
    for old, new in kept.items():
        if new == old:
            continue
        if names.count(new) > 1:
            raise BadInput(f"{draft.root}: {old!r} cannot become {new!r}, the name of a table.")
        if new in stacks and new not in stacks[new].tables:
            raise BadInput(f"{draft.root}: {old!r} cannot become {new!r}, the name of a stack.")


def keep_tables(draft: Draft, kept: Mapping[str, str]) -> None:
    """Leave just these tables, each under its new name, and make the FDO statistics agree."""
    layout = draft.layout.keeping(kept)
    of_tables = {name: kept.get(name) for name in draft.specs}
    of_stacks = dict(of_tables)
    for stack in draft.layout.stacks:
        staying = [kept[name] for name in stack.tables if name in kept]
        of_stacks[stack.name] = layout.stack_of(staying[0]).name if staying else None
    draft.keep_tables(kept)
    draft.map_sheets(lambda sheet: _with_new_names(sheet, of_stacks, of_tables))


def _with_new_names(sheet: Sheet, stacks: Names, tables: Names) -> Sheet | None:
    """Return the statistics under the new names, or none if all that they describe is gone."""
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
