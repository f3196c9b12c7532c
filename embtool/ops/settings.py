"""Giving a table an optimizer, its slots and the settings of `--set`."""

import re
from collections.abc import Iterable, Mapping

from embtool.engine.source import SourceTable
from embtool.errors import BadInput, listed, log, unknown
from embtool.kernels import optimizers
from embtool.kernels.common import check_bounds
from embtool.kernels.rule import Rule
from embtool.rows.readers import ConstantRows
from embtool.storage.inputs import locate, open_input
from embtool.tables.bounds import INT32_MAX, INT64_MAX
from embtool.tables.dtypes import arithmetic_dtype
from embtool.tables.table import PARAMETERS, Optimizer, RowType, Setting, Table
from embtool.units import MIB, format_size

# The attributes of the Load ops, and the step count. All other settings are the optimizer's.
TABLE_SETTINGS = ("table_id", "config", "config_file", "step")
_MAX_CONFIG_BYTES = 16 * MIB  # Every version's manifest holds a copy.


def configured(
    table: SourceTable, optimizer: str | None, settings: Mapping[str, object], *, fill: bool = False
) -> SourceTable:
    """Apply an optimizer, or else the table's own, and settings from `with_config_read`.

    A table with none of the optimizer's slots gets them at their initial values.
    With `fill`, a table that has only some of the slots gets the rest.
    """
    table = with_table_settings(table, settings)
    spec, given = table.spec, {k: v for k, v in settings.items() if k not in TABLE_SETTINGS}
    rule, recorded = _choose_rule(spec, optimizer)
    if rule is None:
        if given:
            _refuse_setting(next(iter(given)), spec)
        return table
    chosen = Optimizer(rule.name, {**recorded, **optimizers.parse_settings(rule, given, spec.name)})
    check_bounds(chosen.settings, spec.name)
    if optimizer is None and spec.optimizer is None:
        _warn_of_inference(spec, rule, chosen)
    if optimizer is not None and not fill:
        _warn_of_foreign_slots(spec, rule)
    return _with_slots(table.with_spec(optimizer=chosen), rule, fill=fill)


def _choose_rule(spec: Table, name: str | None) -> tuple[Rule | None, Mapping[str, Setting]]:
    """Take the named optimizer, else the recorded one, else one that fits the slots."""
    own = spec.optimizer
    if name is not None:
        rule = optimizers.rule_named(name)
        return rule, own.settings if own and own.name == rule.name else optimizers.defaults_of(rule)
    if own is not None:
        return rule_of(spec), own.settings
    if (fitting := optimizers.rule_for_slots(spec)) is None:
        return None, {}
    defaults = optimizers.defaults_of(fitting)
    return fitting, {key: value for key, value in defaults.items() if key != "lr"}


def _warn_of_inference(spec: Table, rule: Rule, chosen: Optimizer) -> None:
    alike = [other.name for other in optimizers.rules_fitting(spec) if other is not rule]
    message = (
        f"table {spec.name!r} records no optimizer, so it gets {rule.name} from its slots, "
        "with defaults for the settings not given"
    )
    if "lr" not in chosen.settings:
        message += ", and no learning rate"
    if alike:
        message += f". The slots fit {listed(alike)} too: choose with --optimizer"
    log.warning(message)


def _warn_of_foreign_slots(spec: Table, rule: Rule) -> None:
    """Slots that another optimizer made would lie unused, or be read in another sense."""
    own = spec.optimizer.name if spec.optimizer else None
    known = {slot for other in optimizers.all_rules().values() for slot in other.slots}
    unused = [slot for slot in spec.slots if slot not in rule.slots]
    fresh = [slot for slot in rule.slots if slot not in spec.slots]
    if own == rule.name or not spec.slots:
        return
    what, whose = f"table {spec.name!r}", f"{own}'s slots" if own else "the slots"
    if unused and (own or fresh or known.intersection(unused)):
        start = f", and {listed(fresh)} start at their initial values" if fresh else ""
        log.warning(f"{what}: {rule.name} does not use {whose} {listed(unused)}{start}")
    elif own:
        log.warning(f"{what}: {rule.name} takes over {whose} {listed(spec.slots)} unconverted")


def _refuse_setting(name: str, spec: Table) -> None:
    known = {key for rule in optimizers.all_rules().values() for key in optimizers.knobs_of(rule)}
    if name not in known:
        raise unknown("setting", name, sorted({*known, *TABLE_SETTINGS}), f"table {spec.name!r}")
    has = f"{spec.optimizer.name!r}, which embtool cannot apply, so " if spec.optimizer else ""
    raise BadInput(f"table {spec.name!r} has {has}no optimizer to take {name!r}. Pass --optimizer.")


def _with_slots(table: SourceTable, rule: Rule, *, fill: bool) -> SourceTable:
    spec = table.spec
    missing = [slot for slot in rule.slots if slot not in spec.arrays]
    if 0 < len(missing) < len(rule.slots) and not fill:
        raise BadInput(
            f"table {spec.name!r} has only some of {rule.name}'s slots: {listed(missing)} missing. "
            "Give all of them, or none to start from their initial values."
        )
    dtype, values = arithmetic_dtype(spec.dtype), initial_slots(spec)
    initial = {
        slot: ConstantRows(spec.rows, RowType(dtype, rule.slot_shape(slot, spec.dim)), values[slot])
        for slot in missing
    }
    readers = {**table.readers, **initial}
    in_order = [PARAMETERS, *rule.slots, *readers]
    return table.with_readers({name: readers[name] for name in in_order})


def rule_of(table: Table) -> Rule | None:
    """Return the rule of the table's optimizer, if it has one that embtool knows."""
    return optimizers.all_rules().get(table.optimizer.name) if table.optimizer else None


def initial_slots(table: Table) -> dict[str, float]:
    """Return the value that each slot of the table's optimizer has before any training."""
    if table.optimizer is None or (rule := rule_of(table)) is None:
        return {}
    return {slot: optimizers.initial_value(rule, table.optimizer, slot) for slot in rule.slots}


def _integer(name: str, value: object, low: int, high: int) -> int:
    if not (re.fullmatch(r"-?[0-9]{1,19}", text := str(value)) and low <= int(text) <= high):
        raise BadInput(f"{name} must be an integer from {low} to {high}, not {value!r}.")
    return int(text)


def with_table_settings(table: SourceTable, settings: Mapping[str, object]) -> SourceTable:
    """Apply those of the settings that belong to the table and not to its optimizer."""
    if (value := settings.get("table_id")) is not None:
        table = table.with_spec(table_id=_integer("table_id", value, -1, INT32_MAX))
    if (value := settings.get("step")) is not None:
        table = table.with_spec(step=_integer("step", value, 0, INT64_MAX))
    if (value := with_config_read(settings).get("config")) is not None:
        config = value if isinstance(value, bytes) else str(value).encode(errors="surrogateescape")
        table = table.with_spec(config=_checked_config(config, "config"))
    return table


def with_config_read(settings: Mapping[str, object]) -> dict[str, object]:
    """Replace `config_file` by `config`. Call it once for all tables, since it may be a pipe."""
    if "config" in settings and "config_file" in settings:
        raise BadInput("give config or config_file, but not both.")
    found = dict(settings)
    if (name := found.pop("config_file", None)) is not None:
        with open_input(locate(str(name)), gunzip=False) as stream:
            config = stream.buffered().read(_MAX_CONFIG_BYTES + 1)  # A pipe has no size to check.
        found["config"] = _checked_config(config, f"config_file {str(name)!r}")
    return found


def _checked_config(config: bytes, name: str) -> bytes:
    if len(config) > _MAX_CONFIG_BYTES:
        raise BadInput(
            f"{name} is larger than {format_size(_MAX_CONFIG_BYTES)}, the limit for a table's "
            "config. Give the serialized TPUEmbeddingConfiguration that the Load ops take."
        )
    return config


def check_table_ids(tables: Iterable[Table], where: object) -> None:
    """Refuse two tables with the same `table_id`. Any number of them may have none, which is -1."""
    owners: dict[int, str] = {}
    for table in tables:
        if table.table_id >= 0 and owners.setdefault(table.table_id, table.name) != table.name:
            raise BadInput(
                f"{where}: tables {owners[table.table_id]!r} and {table.name!r} would both have "
                f"table_id {table.table_id}. Give one another with --set table_id=N."
            )
