"""Optimizer rules that take the same steps, and how one's slots become the other's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from embtool.engine.source import SourceTable
from embtool.errors import BadInput
from embtool.kernels.optimizers import all_rules, knobs_of
from embtool.rows.readers import ConstantRows, ConvertedRows, RowReader
from embtool.tables.table import PARAMETERS, SCHEDULE, Optimizer, Setting

Settings = Mapping[str, Setting]
Slots = dict[str, RowReader]

# These are no trainer's options but part of its rule, so a format records where they are false.
_UNLESS_RECORDED: Settings = {"lr_inside_momentum": True, "epsilon_inside_sqrt": True}


@dataclass(frozen=True)
class Variant:
    """A rule under those of its settings for which `holds` is true."""

    rule: str
    holds: Callable[[Settings], bool]

    def covers(self, optimizer: Optimizer) -> bool:
        return optimizer.name == self.rule and self.holds(_with_defaults(optimizer))


@dataclass(frozen=True)
class Equivalence:
    """One direction between two variants.

    settings: the target's, given those that the source records.
    slots: the target's, given the source's table.
    difference: how training then differs. Empty if the steps are the same at a constant
        learning rate.
    """

    source: Variant
    target: Variant
    settings: Callable[[Settings], Settings]
    slots: Callable[[SourceTable], Slots]
    difference: str = ""

    @property
    def is_exact(self) -> bool:
        return not self.difference

    def applied(self, table: SourceTable) -> SourceTable:
        """The table under the target's rule."""
        optimizer = Optimizer(self.target.rule, self.settings(_recorded(table)))
        readers = {PARAMETERS: table.readers[PARAMETERS], **self.slots(table)}
        return table.with_readers(readers).with_spec(optimizer=optimizer)


def equivalence_to(table: SourceTable, target: Optimizer) -> Equivalence | None:
    """The way to `target`. None if there is no way, or if the slots mean the same to it already.

    A setting that `target` does not record is taken to be the table's.
    """
    optimizer = table.spec.optimizer
    for item in EQUIVALENCES:
        has_slots = all_rules()[item.source.rule].slots.keys() <= table.readers.keys()
        if optimizer and has_slots and item.source.covers(optimizer):
            own = optimizer.settings
            implied = own if optimizer.name == target.name else item.settings(own)
            settings = {**implied, **_UNLESS_RECORDED, **target.settings}
            if item.target.covers(Optimizer(target.name, settings)):
                return item
    return None


def _recorded(table: SourceTable) -> Settings:
    return table.spec.optimizer.settings if table.spec.optimizer else {}


def _with_defaults(optimizer: Optimizer) -> Settings:
    knobs = knobs_of(all_rules()[optimizer.name])
    defaults = {name: knob.default for name, knob in knobs.items() if knob.default is not None}
    return {**defaults, **optimizer.settings}


def _only(settings: Settings, *names: str) -> Settings:
    return {name: settings[name] for name in names if name in settings}


def _slots(table: SourceTable, **renamed: str) -> Slots:
    return {renamed.get(slot, slot): table.readers[slot] for slot in table.spec.slots}


def _with_lr(table: SourceTable, slot: str, operation: np.ufunc) -> RowReader:
    """Multiply or divide a slot by the learning rate that it was trained with."""
    reader, lr = table.readers[slot], float(_recorded(table).get("lr", 0))
    if not lr:
        raise BadInput(
            f"table {table.spec.name!r}: converting its slot {slot!r} takes the learning rate that "
            "it was trained with. Give it with --set lr=X, to configure or beside --like."
        )
    return ConvertedRows(reader, reader.row_type, lambda rows, _: operation(rows, lr, dtype="f8"))


def _momentum_buffer(table: SourceTable, slot: str, operation: np.ufunc) -> RowReader:
    """Without momentum no step reads the buffer, so it needs no learning rate."""
    if _recorded(table).get("momentum"):
        return _with_lr(table, slot, operation)
    return ConstantRows(table.spec.rows, table.readers[slot].row_type, 0)


def _rmsprop_settings_to_library(settings: Settings) -> Settings:
    return {
        **_only(settings, "lr", SCHEDULE),
        "momentum": settings.get("momentum", 0.0),
        "beta2": settings.get("rho", 0.9),
        "epsilon": settings.get("epsilon", 1e-10),
        "initial_accumulators": settings.get("initial_ms", 1.0),
    }


def _rmsprop_slots_to_library(table: SourceTable) -> Slots:
    slots, settings = _slots(table, ms="accumulators", mom="momenta"), _recorded(table)
    if settings.get("lr_inside_momentum", True) or not settings.get("momentum"):
        slots["momenta"] = _momentum_buffer(table, "mom", np.divide)
    return slots


def _library_settings_to_rmsprop(settings: Settings) -> Settings:
    return {
        **_only(settings, "lr", SCHEDULE, "momentum", "epsilon"),
        "rho": settings["beta2"],
        "initial_ms": settings.get("initial_accumulators", 0.0),
    }


def _library_slots_to_rmsprop(table: SourceTable) -> Slots:
    slots = _slots(table, accumulators="ms", momenta="mom")
    return {**slots, "mom": _momentum_buffer(table, "momenta", np.multiply)}


def _adagrad_settings(settings: Settings) -> Settings:
    return _only(settings, "lr", SCHEDULE, "initial_accumulators")


def _rmsprop(**switches: bool) -> Variant:
    return Variant("rmsprop", lambda own: float(own["rho"]) < 1 and switches.items() <= own.items())


def _is_library_rmsprop(settings: Settings) -> bool:
    # With beta2 = 1 the library sums squares instead of keeping their mean.
    decays = float(settings["beta2"]) < 1
    return decays and settings["exponent"] == 2 and not settings["use_nesterov"]


def _momentum_switched(rule: str, *, inside: bool) -> Equivalence:
    """Move the learning rate into RMSProp's momentum buffer, or out of it."""

    def slots(table: SourceTable) -> Slots:
        operation = np.multiply if inside else np.divide
        return {**_slots(table), "mom": _momentum_buffer(table, "mom", operation)}

    source = Variant(rule, lambda own: own["lr_inside_momentum"] != inside)
    target = Variant(rule, lambda own: own["lr_inside_momentum"] == inside)
    return Equivalence(source, target, lambda own: {**own, "lr_inside_momentum": inside}, slots)


def _linears_switched(*, multiplied: bool) -> Equivalence:
    """FTRL has two forms, whose `linears` differ by a factor of the learning rate."""

    def slots(table: SourceTable) -> Slots:
        operation = np.multiply if multiplied else np.divide
        return {**_slots(table), "linears": _with_lr(table, "linears", operation)}

    source = Variant("ftrl", lambda own: own["multiply_linear_by_lr"] != multiplied)
    target = Variant("ftrl", lambda own: own["multiply_linear_by_lr"] == multiplied)
    return Equivalence(
        source, target, lambda own: {**own, "multiply_linear_by_lr": multiplied}, slots
    )


_LIBRARY_RMSPROP = Variant("adagrad_momentum", _is_library_rmsprop)
_ADAGRAD = Variant("adagrad", lambda own: not own["epsilon"] and bool(own["update_slots"]))
_UNREGULARIZED = Variant("proximal_adagrad", lambda own: not own["l1"] and not own["l2"])
_EPSILON_MOVES = "epsilon moves to the other side of the square root"

EQUIVALENCES = (
    Equivalence(
        _rmsprop(epsilon_inside_sqrt=True),
        _LIBRARY_RMSPROP,
        _rmsprop_settings_to_library,
        _rmsprop_slots_to_library,
    ),
    Equivalence(
        _LIBRARY_RMSPROP,
        _rmsprop(epsilon_inside_sqrt=True, lr_inside_momentum=True),
        _library_settings_to_rmsprop,
        _library_slots_to_rmsprop,
    ),
    Equivalence(
        _rmsprop(epsilon_inside_sqrt=False),
        _LIBRARY_RMSPROP,
        _rmsprop_settings_to_library,
        _rmsprop_slots_to_library,
        _EPSILON_MOVES,
    ),
    Equivalence(
        _LIBRARY_RMSPROP,
        _rmsprop(epsilon_inside_sqrt=False, lr_inside_momentum=False),
        lambda own: {**_library_settings_to_rmsprop(own), **dict.fromkeys(_UNLESS_RECORDED, False)},
        lambda table: _slots(table, accumulators="ms", momenta="mom"),
        _EPSILON_MOVES,
    ),
    _momentum_switched("rmsprop", inside=True),
    _momentum_switched("rmsprop", inside=False),
    _momentum_switched("centered_rmsprop", inside=True),
    _momentum_switched("centered_rmsprop", inside=False),
    _linears_switched(multiplied=True),
    _linears_switched(multiplied=False),
    Equivalence(_ADAGRAD, _UNREGULARIZED, _adagrad_settings, _slots),
    Equivalence(_UNREGULARIZED, _ADAGRAD, _adagrad_settings, _slots),
)
