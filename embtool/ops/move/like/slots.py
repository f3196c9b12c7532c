"""Which of a source's slots mean something to a template's optimizer."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput, listed, log, unknown
from embtool.formats.checkpoints.equivalents import equivalence_to
from embtool.formats.checkpoints.trainers import with_momentum_buffer
from embtool.kernels import optimizers
from embtool.kernels.rule import Rule
from embtool.ops.carried import readable_carried_arrays
from embtool.ops.move.dtypes import cast_rows
from embtool.ops.settings import rule_of
from embtool.rows.readers import RowReader
from embtool.tables.dtypes import arithmetic_dtype, is_float
from embtool.tables.table import Optimizer, RowType, Setting, Table, settings_text

_STEP_DEPENDENT = ("adam", "partial_rowwise_adam", "laprop", "f2a")
_BORROWED = ("lr", "momentum", "multiply_linear_by_lr")  # All that conversions read.


def described(source: Source, optimizer: str | None, settings: Mapping[str, object]) -> Source:
    """Add what the user says of the tables' optimizers to what they record themselves."""
    _warn_of_unmatched_state(source)
    tables = [_with_optimizer(table, optimizer) for table in source.tables.values()]
    rules = filter(None, (rule_of(table.spec) or _rule_by_slots(table.spec) for table in tables))
    known = {name for rule in rules for name in optimizers.knobs_of(rule)}
    for name in settings:
        if not known:
            raise BadInput(f"{source.name} has no optimizer to take {name!r}. Pass --optimizer.")
        if name not in known:
            raise unknown("setting", name, sorted(known), source.name)
    return source.with_tables(_with_settings(table, settings) for table in tables)


def _warn_of_unmatched_state(source: Source) -> None:
    bare = [spec for spec in source.specs.values() if not spec.slots]
    arrays = readable_carried_arrays(source) if bare else {}
    for spec in bare:
        alike = (key for key, array in arrays.items() if array.shape == (spec.rows, spec.dim))
        if state := [key for key in alike if "opt" in key.lower()]:
            log.warning(
                f"table {spec.name!r} has no slots, but its state may be among {listed(state)}. "
                "To copy it, first load the checkpoint with --slot SLOT=KEY"
            )


def _rule_by_slots(table: Table) -> Rule | None:
    return None if table.optimizer else optimizers.rule_for_slots(table)


def _with_optimizer(table: SourceTable, name: str | None) -> SourceTable:
    if name is None:
        return table
    spec, rule = table.spec, optimizers.rule_named(name)
    if spec.optimizer is None:
        if spec.slots and not rule.slots.keys() <= {*spec.slots}:
            raise BadInput(
                f"table {spec.name!r} has the slots {listed(spec.slots)}, but {rule.name} has "
                f"{listed(rule.slots) or 'none'}."
            )
        return table.with_spec(optimizer=Optimizer(rule.name))
    if spec.optimizer.name != rule.name:
        log.warning(
            f"table {spec.name!r} records {spec.optimizer.name}, which holds over --optimizer"
        )
    return table


def _with_settings(table: SourceTable, settings: Mapping[str, object]) -> SourceTable:
    spec = table.spec
    if not settings or (rule := rule_of(spec) or _rule_by_slots(spec)) is None:
        return table
    knobs, own = optimizers.knobs_of(rule), spec.optimizer.settings if spec.optimizer else {}
    fitting = {name: value for name, value in settings.items() if name in knobs}
    given = optimizers.parse_settings(rule, fitting, spec.name)
    if other := _differing(own, {name: given[name] for name in fitting}):
        recorded = settings_text({name: own[name] for name in other})
        log.warning(f"table {spec.name!r} records {recorded}, which holds over --set")
    return table.with_spec(optimizer=Optimizer(rule.name, {**given, **own}))


def slots_for(table: SourceTable, target: Table) -> tuple[dict[str, RowReader], str]:
    """Rows for those of `target`'s slots that the table can fill, and the word for that."""
    spec, what = table.spec, f"table {target.name!r}"
    own, wanted = _optimizer_of(spec, target), _optimizer_of(target, spec)
    outcome = "copied"
    goal = replace(target, optimizer=wanted)
    if converted := _converted(table.with_spec(optimizer=own), goal):
        table, outcome = converted, "converted"
    elif not (own or wanted or spec.slots or target.slots):
        return {}, "kept"  # Any state that the two have is among their carried arrays.
    elif _name(own) != _name(wanted) or _are_unlike_by_number(spec, target):
        if target.slots and not (own or spec.slots):
            log.warning(f"{what}: the source has no slots, so the template's stay")
        elif spec.slots or target.slots:
            log.warning(
                f"{what}: the source's {_described(spec, own)} is not equivalent to the template's "
                f"{_described(target, wanted)}, so only the parameters are copied"
            )
        return {}, "kept"
    slots = {
        slot: table.readers[slot]
        for slot in table.spec.slots
        if slot in target.slots and _fits(table.spec.arrays[slot], target.arrays[slot])
    }
    if slots and _name(wanted) not in optimizers.all_rules():
        log.warning(
            f"{what}: {listed(slots)} are copied by their names alone, as neither side says which "
            "optimizer they are for. If the two differ, pass --no-slots"
        )
    if kept := [slot for slot in target.slots if slot not in slots]:
        log.warning(f"{what}: the source has nothing for {listed(kept)}, so the template's stay")
    if lost := [slot for slot in table.spec.slots if slot not in slots]:
        log.warning(f"{what}: the template has no place for the source's {listed(lost)}")
    return slots, outcome if slots or not (kept or lost) else "kept"


def _are_unlike_by_number(table: Table, other: Table) -> bool:
    """A slot that has only a number means the same only among equally many."""
    return "slot_0" in table.slots and {*table.slots} != {*other.slots}


def _optimizer_of(table: Table, other: Table) -> Optimizer | None:
    """A table that records none has the other's if their slots are alike, or its slots' own."""
    if table.optimizer:
        return table.optimizer
    if other.optimizer and _slot_shapes(table) == _slot_shapes(other):
        return Optimizer(other.optimizer.name)
    rule = _rule_by_slots(table)
    return Optimizer(rule.name) if rule else None


def _slot_shapes(table: Table) -> dict[str, tuple[int, ...]]:
    return {slot: table.arrays[slot].shape for slot in table.slots}


def _name(optimizer: Optimizer | None) -> str | None:
    return optimizer.name if optimizer else None


def _described(table: Table, optimizer: Optimizer | None) -> str:
    name = optimizer.name if optimizer else "optimizer"
    return f"{name} ({listed(table.slots) or 'no slots'})"


def _fits(given: RowType, own: RowType) -> bool:
    alike = given.dtype == own.dtype or (is_float(given.dtype) and is_float(own.dtype))
    return alike and given.shape == own.shape


def _converted(table: SourceTable, target: Table) -> SourceTable | None:
    """The table under a form of `target`'s optimizer, if its slots need converting and can be."""
    own, wanted, what = table.spec.optimizer, target.optimizer, f"table {table.spec.name!r}"
    if own is None or wanted is None:
        return None
    # A TensorFlow checkpoint records no settings, and its successor's are the best evidence.
    borrowed = {
        name: value
        for name, value in wanted.settings.items()
        if name not in own.settings and name in _BORROWED
    }
    table = table.with_readers(with_momentum_buffer(table.readers))
    table = table.with_spec(optimizer=Optimizer(own.name, {**own.settings, **borrowed}))
    if (way := equivalence_to(table, wanted, target.arrays)) is None:
        return None
    if borrowed and not {"mom", "linears"}.isdisjoint({*table.readers, *target.slots}):
        log.warning(
            f"{what}: its slots are converted as if it had been trained with the template's "
            f"{settings_text(borrowed)}. Say otherwise with --set"
        )
    if "mom" in {*table.readers, *optimizers.rule_named(wanted.name).slots} and (
        "momentum" not in {*own.settings, *borrowed}
    ):
        log.warning(
            f"{what}: no momentum is recorded, so it is taken as 0 and its buffer starts at zero. "
            "To keep the buffer, pass --set momentum=X --set lr=X"
        )
    if not way.is_exact:
        log.warning(f"{what}: {wanted.name} will train otherwise, as {way.difference}")
    widened = table.with_readers({name: _widened(table, name) for name in table.readers})
    return way.applied(widened, target.arrays)


def _widened(table: SourceTable, array: str) -> RowReader:
    """A slot of half floats is converted in single ones, so that it is rounded only once."""
    reader = table.readers[array]
    if array in table.spec.slots and is_float(reader.row_type.dtype):
        return cast_rows(reader, arithmetic_dtype(reader.row_type.dtype), array, "")
    return reader


def _differing(own: Mapping[str, Setting], other: Mapping[str, Setting]) -> list[str]:
    def same(one: Setting, two: Setting) -> bool:
        if isinstance(one, str) or isinstance(two, str):
            return one == two
        return math.isclose(one, two, rel_tol=1e-6)  # Trainers record float32.

    return [name for name in own if name in other and not same(own[name], other[name])]


def warn_of_steps(names: Iterable[str], source: Source, template: Source) -> None:
    """Warn if the copied slots of these tables will be read at a step that is not theirs."""
    affected = []
    for name in names:
        spec, target = source.tables[name].spec, template.tables[name].spec
        if _name(_optimizer_of(target, spec)) in _STEP_DEPENDENT:
            affected.append(f"{name} (step {spec.step:,})")
    if affected:
        log.warning(
            f"the optimizer of {listed(affected)} depends on the step, which stays the template's. "
            "Pass --step N to go on from the source's"
        )
