"""The optimizers by name, and checking their settings."""

import functools
import importlib
import math
import pkgutil
from collections.abc import Mapping

import embtool.kernels.rules
from embtool.errors import BadInput, log, unknown
from embtool.kernels.common import COMMON_SETTINGS, check_bounds
from embtool.kernels.rule import NO_BOUND, Bound, Knob, Number, Rule
from embtool.tables.dtypes import is_float
from embtool.tables.table import Optimizer, Setting, Table

# In a table's origin: what its trainer steps with, but does not save.
UNRECORDED = "unrecorded"


@functools.cache
def all_rules() -> dict[str, Rule]:
    modules = pkgutil.iter_modules(embtool.kernels.rules.__path__)
    rules = (importlib.import_module(f"embtool.kernels.rules.{item.name}").RULE for item in modules)
    return {rule.name: rule for rule in rules}


def rule_named(name: str) -> Rule:
    if name.lower() not in all_rules():
        raise unknown("optimizer", name, all_rules())
    return all_rules()[name.lower()]


def has_slots_of(table: Table, rule: Rule) -> bool:
    """Whether the table has each of the rule's slots, in a shape that the rule can step."""
    return all(
        slot in table.arrays and rule.takes(slot, table.arrays[slot].shape, table.dim)
        for slot in rule.slots
    )


def rules_fitting(table: Table) -> list[Rule]:
    """The optimizers that have exactly the table's slots, in their shapes."""
    rules = (rule for rule in all_rules().values() if rule.slots.keys() == {*table.slots})
    return [rule for rule in rules if has_slots_of(table, rule)]


def rule_for_slots(table: Table) -> Rule | None:
    """The optimizer that the table's slots name, of those that may be inferred."""
    fitting = [rule for rule in rules_fitting(table) if rule.inferred and rule.slots]
    # In a table of one column, a per-row rule is the same as its full one.
    return min(fitting, key=lambda rule: len(rule.per_row), default=None)


def wanted_shape(rule: Rule, slot: str) -> str:
    """The shape that a slot must have, in words."""
    return "with one number a row" if slot in rule.per_row else "of the table's shape"


def knobs_of(rule: Rule) -> dict[str, Knob]:
    """Every setting that a table with this rule accepts, by name."""
    initial = {
        f"initial_{slot}": Number(None, low=0 if slot in rule.nonnegative else -math.inf)
        for slot in rule.slots
    }
    return {**rule.settings, **rule.extras, **COMMON_SETTINGS, **initial}


def defaults_of(rule: Rule) -> dict[str, Setting]:
    """The settings that a new table records."""
    return _defaults(rule.settings)


def _defaults(knobs: Mapping[str, Knob]) -> dict[str, Setting]:
    return {name: knob.default for name, knob in knobs.items() if knob.default is not None}


def parse_settings(rule: Rule, given: Mapping[str, object], table: str) -> dict[str, Setting]:
    """Check and convert the given settings, and add those that they imply."""
    knobs, parsed = knobs_of(rule), {}
    for name, value in given.items():
        if name not in knobs:
            raise unknown(f"{rule.name} setting", name, knobs, f"table {table!r}")
        parsed[name] = knobs[name].parse(value, f"table {table!r}: {name}")
    for name in given:
        for implied, value in rule.implies.get(name, {}).items():
            parsed.setdefault(implied, value)
    return parsed


def initial_value(rule: Rule, optimizer: Optimizer, slot: str) -> float:
    """What the slot of a new row starts at."""
    return float(optimizer.settings.get(f"initial_{slot}", rule.slots[slot]))


def settings_for_step(
    table: Table, overrides: Mapping[str, object]
) -> tuple[Rule, dict[str, Setting]]:
    """The rule that steps a table and its whole settings, or why it cannot be stepped."""
    if table.optimizer is None:
        raise BadInput(
            f"table {table.name!r} has no optimizer. Give it one with configure --optimizer."
        )
    if (rule := all_rules().get(table.optimizer.name)) is None:
        raise BadInput(
            f"table {table.name!r} uses the optimizer {table.optimizer.name!r}, which embtool can "
            "store but not apply. Choose another with configure --optimizer."
        )
    for slot in rule.slots:
        row = table.arrays.get(slot)
        if row is None or not rule.takes(slot, row.shape, table.dim) or not is_float(row.dtype):
            raise BadInput(
                f"table {table.name!r} has no slot {slot!r} of floats "
                f"{wanted_shape(rule, slot)}, which {rule.name} needs."
            )
    for slot in rule.slots:
        if f"initial_{slot}" in overrides:
            raise BadInput(
                f"table {table.name!r} already has its slot {slot!r}, so initial_{slot} would do "
                "nothing. It is for create, load and configure."
            )
    knobs = knobs_of(rule)
    known = {key: value for key, value in table.optimizer.settings.items() if key in knobs}
    chosen = parse_settings(rule, known, table.name) | parse_settings(rule, overrides, table.name)
    check_bounds(chosen, table.name)
    _check_needs(table, rule, chosen)
    return rule, {
        name: value
        for name, value in (_defaults(knobs) | chosen).items()
        if not name.startswith("initial_")
        and not (isinstance(knobs[name], Bound) and value == NO_BOUND)
    }


def _check_needs(table: Table, rule: Rule, chosen: Mapping[str, Setting]) -> None:
    what, unrecorded = f"table {table.name!r}", table.origin.get(UNRECORDED, ())
    if "lr" not in chosen:
        raise BadInput(f"{what} has no recorded learning rate. Pass --lr.")
    if "epsilon" in unrecorded and "epsilon" in knobs_of(rule) and "epsilon" not in chosen:
        raise BadInput(
            f"{what} has no recorded epsilon. Pass --set epsilon=X; TorchRec's default is 1e-8."
        )
    if "step" in unrecorded and not table.step:
        log.warning(
            f"{what} has no recorded step, so Adam corrects its bias as at the first. If it was "
            "trained before, give the step with configure --set step=N"
        )


def is_traced(rule: Rule, name: str) -> bool:
    """Whether a setting can change without compiling anything."""
    knob = knobs_of(rule)[name]
    return isinstance(knob, Number) and not knob.fixed
