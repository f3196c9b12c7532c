"""`configure`: changing what a set stores about its tables and its history."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NotRequired, TypedDict

from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import SourceTable
from embtool.errors import BadInput, listed, log
from embtool.formats.checkpoints.equivalents import equivalence_to
from embtool.kernels import optimizers
from embtool.kernels.rule import Rule
from embtool.ops.history import checked_keep
from embtool.ops.settings import check_table_ids, configured, rule_of, with_config_read
from embtool.ops.shorthands import PickLike, as_pick
from embtool.ops.sources import ALL, picked_names, set_to_change
from embtool.storage.inputs import PathLike
from embtool.tables.table import Optimizer, Setting, Table
from embtool.tableset import Commit, Draft


class OptimizerJson(TypedDict):
    name: str
    settings: dict[str, Setting]


class TableChange(TypedDict):
    table: str
    optimizer: OptimizerJson | None
    previous_optimizer: str | None
    settings: dict[str, Setting]
    slots_made: list[str]
    slots_dropped: list[str]
    slots_kept: list[str]


class Configured(TypedDict):
    tables: list[str]
    changes: list[TableChange]
    keep: NotRequired[int]
    versions_pruned: NotRequired[int]


def configure(
    path: PathLike,
    *,
    pick: PickLike = ALL,
    optimizer: str | None = None,
    settings: Mapping[str, object] | None = None,
    keep: int | None = None,
    run: Run = DEFAULT_RUN,
) -> Commit[Configured]:
    """Change the picked tables' optimizer or settings, or how many versions the set keeps.

    Another `optimizer` starts from its default settings. Of the old one's slots, it keeps those
    that it has too and drops the rest; `details["changes"]` names them, and those it makes.
    """
    pick = as_pick(pick)
    if optimizer is None and not settings and keep is None:
        raise BadInput("configure needs something to change: --optimizer, --set or --keep.")
    keep = None if keep is None else checked_keep(keep)

    def edit(draft: Draft) -> Configured:
        names, changes = picked_names(draft.specs.values(), pick, draft.root), []
        if optimizer is not None or settings:
            changes = _configure_tables(draft, names, optimizer, with_config_read(settings or {}))
        details: Configured = {"tables": [item["table"] for item in changes], "changes": changes}
        if keep is not None:
            oldest = draft.oldest_version
            draft.set_keep(keep)
            details["keep"], details["versions_pruned"] = keep, draft.oldest_version - oldest
        return details

    return set_to_change(path).commit(run, "configure", edit)


def _configure_tables(
    draft: Draft, names: Sequence[str], optimizer: str | None, settings: Mapping[str, object]
) -> list[TableChange]:
    before = draft.specs
    tables = [_changed(draft.table(name), optimizer, settings) for name in names]
    tables = [table for table in tables if table.spec != before[table.spec.name]]
    after = {**before, **{table.spec.name: table.spec for table in tables}}
    check_table_ids(after.values(), draft.root)
    _warn_of_mixed_stacks(draft, after, {table.spec.name for table in tables})
    rewritten = []
    for table in tables:
        if table.spec.arrays == (arrays := before[table.spec.name].arrays):
            draft.describe(replace(table.spec, arrays=arrays))  # In the order of its files.
        else:
            rewritten.append((table.spec, table.copies()))
    draft.rewrite(rewritten)
    return [_change(before[table.spec.name], table.spec) for table in tables]


def _changed(
    table: SourceTable, optimizer: str | None, settings: Mapping[str, object]
) -> SourceTable:
    spec = table.spec
    if optimizer is None:
        return configured(table, None, settings)
    old, rule = rule_of(spec), optimizers.rule_named(optimizer)
    if old is not rule:
        table = _with_shapes_of(rule, table)
    # Only a known optimizer's own slots go: any other array may be all that its owner has.
    dropped = set(old.slots if old else ()).difference(rule.slots)
    readers = {name: reader for name, reader in table.readers.items() if name not in dropped}
    return configured(table.with_readers(readers), optimizer, settings, fill=True)


def _with_shapes_of(rule: Rule, table: SourceTable) -> SourceTable:
    """Repeat or average a slot that is per row to only one of two equivalent rules."""
    spec, readers = table.spec, dict(table.readers)
    for slot in rule.slots:
        if slot not in readers or rule.takes(slot, spec.arrays[slot].shape, spec.dim):
            continue
        way = equivalence_to(table, Optimizer(rule.name))
        if way is None or slot not in way.new_shapes(spec, {}):
            has = "of the table's shape" if slot in rule.per_row else "with one number a row"
            raise BadInput(
                f"table {spec.name!r} has a slot {slot!r} {has}, "
                f"but {rule.name} needs one {optimizers.wanted_shape(rule, slot)}."
            )
        log.warning(f"table {spec.name!r}: its {slot} are converted, so {way.difference}")
        readers[slot] = way.applied(table).readers[slot]
    return table.with_readers(readers)


def _change(old: Table, new: Table) -> TableChange:
    previous, optimizer = old.optimizer.name if old.optimizer else None, new.optimizer
    if optimizer and optimizer.name != previous:  # Then all of its settings count as changed.
        old = replace(old, optimizer=None)
    was = _settings(old)
    changed = {key: value for key, value in _settings(new).items() if was.get(key) != value}
    if old.config != new.config:
        changed["config_bytes"] = len(new.config)
    return {
        "table": new.name,
        "optimizer": _optimizer_json(optimizer) if optimizer else None,
        "previous_optimizer": previous,
        "settings": changed,
        "slots_made": [slot for slot in new.slots if slot not in old.slots],
        "slots_dropped": [slot for slot in old.slots if slot not in new.slots],
        "slots_kept": [slot for slot in new.slots if slot in old.slots],
    }


def _optimizer_json(optimizer: Optimizer) -> OptimizerJson:
    return {"name": optimizer.name, "settings": dict(optimizer.settings)}


def _settings(table: Table) -> dict[str, Setting]:
    own = table.optimizer.settings if table.optimizer else {}
    return {**own, "table_id": table.table_id, "step": table.step}


def _warn_of_mixed_stacks(draft: Draft, specs: Mapping[str, Table], changed: set[str]) -> None:
    for stack in draft.layout.stacks:
        first, *others = (specs[name].optimizer for name in stack.tables)
        if changed.intersection(stack.tables) and any(item != first for item in others):
            log.warning(
                f"stack {stack.name!r} has one optimizer on a TPU, but its tables now differ. "
                f"Configure all of {listed(stack.tables)}, or reshard with --stack auto."
            )
