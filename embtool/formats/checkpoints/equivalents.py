"""Optimizer rules that take the same steps, and how one's slots become the other's."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from embtool.engine.source import SourceTable
from embtool.errors import BadInput, log
from embtool.kernels.common import COMMON_SETTINGS
from embtool.kernels.optimizers import all_rules, has_slots_of, knobs_of
from embtool.kernels.rule import Rule
from embtool.rows.readers import ConstantRows, ConvertedRows, RowReader
from embtool.tables.table import PARAMETERS, SCHEDULE, Optimizer, RowType, Setting, Table

Settings = Mapping[str, Setting]
Slots = dict[str, RowReader]
Arrays = Mapping[str, RowType]

# These are no trainer's options but part of its rule, so a format records any but the default.
_PARTS_OF_RULE = ("lr_inside_momentum", "epsilon_inside_sqrt")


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

    def applied(self, table: SourceTable, like: Arrays | None = None) -> SourceTable:
        """The table under the target's rule. Per-row slots get as many blocks as in `like`."""
        optimizer = Optimizer(self.target.rule, self.settings(_recorded(table)))
        readers = {PARAMETERS: table.readers[PARAMETERS], **self.slots(table)}
        for slot, shape in self.new_shapes(table.spec, like or {}).items():
            readers[slot] = _regrouped(readers[slot], shape)
        return table.with_readers(readers).with_spec(optimizer=optimizer)

    def new_shapes(self, table: Table, like: Arrays) -> dict[str, tuple[int, ...]]:
        """The slots whose values will be shared by other columns than now."""
        source, target = all_rules()[self.source.rule], all_rules()[self.target.rule]
        shapes = {
            slot: _shape_like(target, slot, table.dim, like)
            for slot in (*source.per_row, *target.per_row)
        }
        return {slot: shape for slot, shape in shapes.items() if shape != table.arrays[slot].shape}


def equivalence_to(
    table: SourceTable, target: Optimizer, like: Arrays | None = None
) -> Equivalence | None:
    """The way to `target`. None if there is no way, or if the slots mean the same to it already.

    A setting that `target` does not record is taken to be the table's. `like` has the arrays of
    the table that will take its place.
    """
    optimizer = table.spec.optimizer
    for item in EQUIVALENCES:
        if not (optimizer and item.target.rule == target.name and item.source.covers(optimizer)):
            continue
        if not has_slots_of(table.spec, all_rules()[optimizer.name]):
            continue
        if item.source is item.target and not item.new_shapes(table.spec, like or {}):
            continue
        own = optimizer.settings
        implied = own if optimizer.name == target.name else item.settings(own)
        usual = _only(_with_defaults(Optimizer(target.name)), *_PARTS_OF_RULE)
        if item.target.covers(Optimizer(target.name, {**implied, **usual, **target.settings})):
            return item
    return None


def with_full_slots(table: SourceTable, trainer: str) -> SourceTable:
    """The table under the rule that has a value for each column where its own has one a row."""
    name = table.spec.optimizer.name if table.spec.optimizer else ""
    if name not in _FULL_RULES or not (way := equivalence_to(table, Optimizer(_FULL_RULES[name]))):
        return table
    log.warning(
        f"table {table.spec.name!r}: {trainer} has no {name}, so it is written as "
        f"{way.target.rule}, which will train otherwise, as {way.difference}"
    )
    return way.applied(table)


def _shape_like(rule: Rule, slot: str, dim: int, like: Arrays) -> tuple[int, ...]:
    if slot in like and rule.takes(slot, like[slot].shape, dim):
        return like[slot].shape
    return rule.slot_shape(slot, dim)


def _regrouped(slot: RowReader, shape: tuple[int, ...]) -> RowReader:
    """Give each new block of columns the mean of its columns' values, which undoes a repeat."""
    old, new = math.prod(slot.row_type.shape), math.prod(shape)
    pieces = math.lcm(old, new)

    def regroup(rows: np.ndarray, ids: np.ndarray) -> np.ndarray:
        values = rows.reshape(-1, old).repeat(pieces // old, axis=1)
        if pieces > new:
            values = values.reshape(len(rows), new, -1).mean(axis=2, dtype=np.float64)
        return values.reshape(-1, *shape)

    return ConvertedRows(slot, RowType(slot.row_type.dtype, shape), regroup)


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


def _sum_settings(settings: Settings) -> Settings:
    """From a rule whose sums of squares start at zero, unlike Adagrad's."""
    shared = _only(settings, "epsilon", *COMMON_SETTINGS)
    return {"initial_accumulators": 0.0, **_adagrad_settings(settings), **shared}


def _sum_settings_to_library(settings: Settings) -> Settings:
    epsilon = float(settings.get("epsilon", 0)) or _USUAL_EPSILON
    inside = epsilon if settings.get("epsilon_inside_sqrt") else epsilon**2
    return {**_sum_settings(settings), "momentum": 0.0, "beta2": 1.0, "epsilon": inside}


def _adagrad_settings_to_library(settings: Settings) -> Settings:
    return _sum_settings_to_library({"initial_accumulators": 0.1, **settings})


def _library_settings_to_sum(settings: Settings) -> Settings:
    return {**_sum_settings(settings), "epsilon": float(settings.get("epsilon", 1e-10)) ** 0.5}


def _with_zero_momenta(table: SourceTable) -> Slots:
    row_type = RowType(table.spec.arrays["accumulators"].dtype, (table.spec.dim,))
    return {**_slots(table), "momenta": ConstantRows(table.spec.rows, row_type, 0)}


def _without_momenta(table: SourceTable) -> Slots:
    return {slot: reader for slot, reader in _slots(table).items() if slot != "momenta"}


def _adam_settings(settings: Settings) -> Settings:
    shared = _only(settings, "lr", SCHEDULE, "beta1", "beta2", "epsilon")
    return {**shared, **_only(settings, *COMMON_SETTINGS)}


def _is_library_adagrad(settings: Settings) -> bool:
    return settings["beta2"] == 1 and settings["exponent"] == 2 and not settings["momentum"]


def _adagrad(holds: Callable[[Settings], object]) -> Variant:
    return Variant("adagrad", lambda own: bool(own["update_slots"] and holds(own)))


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
_LIBRARY_ADAGRAD = Variant("adagrad_momentum", _is_library_adagrad)
_ADAGRAD = _adagrad(lambda own: not own["epsilon"])
_ANY_ADAGRAD = _adagrad(lambda own: True)
_EPSILON_INSIDE = _adagrad(lambda own: own["epsilon_inside_sqrt"])
_EPSILON_OUTSIDE = _adagrad(lambda own: own["epsilon"] and not own["epsilon_inside_sqrt"])
_ROWWISE_ADAGRAD = Variant("rowwise_adagrad", lambda own: True)
_ADAM = Variant("adam", lambda own: True)
_ROWWISE_ADAM = Variant("partial_rowwise_adam", lambda own: True)
_FULL_RULES = {"rowwise_adagrad": "adagrad", "partial_rowwise_adam": "adam"}
_USUAL_EPSILON = 1e-8  # FBGEMM's, which a checkpoint does not record.
_UNREGULARIZED = Variant("proximal_adagrad", lambda own: not own["l1"] and not own["l2"])
_EPSILON_MOVES = "epsilon moves to the other side of the square root"
_SPREAD = "each column gets its own copy of a value that the row shared"
_AVERAGED = "columns will share the mean of the values that each had"
_REGROUPED = "other columns will share a value"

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
        lambda own: {**_library_settings_to_rmsprop(own), **dict.fromkeys(_PARTS_OF_RULE, False)},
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
    Equivalence(
        _adagrad(lambda own: own["epsilon"]),
        _ADAGRAD,
        _adagrad_settings,
        _slots,
        "it adds no epsilon to its divisor",
    ),
    Equivalence(_ADAGRAD, _LIBRARY_ADAGRAD, _adagrad_settings_to_library, _with_zero_momenta),
    Equivalence(
        _EPSILON_INSIDE, _LIBRARY_ADAGRAD, _adagrad_settings_to_library, _with_zero_momenta
    ),
    Equivalence(
        _EPSILON_OUTSIDE,
        _LIBRARY_ADAGRAD,
        _adagrad_settings_to_library,
        _with_zero_momenta,
        _EPSILON_MOVES,
    ),
    Equivalence(
        _LIBRARY_ADAGRAD,
        _EPSILON_INSIDE,
        lambda own: {"epsilon": 1e-10, **_sum_settings(own), "epsilon_inside_sqrt": True},
        _without_momenta,
    ),
    Equivalence(
        _LIBRARY_ADAGRAD,
        _ANY_ADAGRAD,
        _library_settings_to_sum,
        _without_momenta,
        _EPSILON_MOVES,
    ),
    Equivalence(_ROWWISE_ADAGRAD, _ANY_ADAGRAD, _sum_settings, _slots, _SPREAD),
    Equivalence(_ANY_ADAGRAD, _ROWWISE_ADAGRAD, _adagrad_settings, _slots, _AVERAGED),
    Equivalence(
        _ROWWISE_ADAGRAD, _LIBRARY_ADAGRAD, _sum_settings_to_library, _with_zero_momenta, _SPREAD
    ),
    Equivalence(
        _LIBRARY_ADAGRAD, _ROWWISE_ADAGRAD, _library_settings_to_sum, _without_momenta, _AVERAGED
    ),
    Equivalence(_ROWWISE_ADAGRAD, _ROWWISE_ADAGRAD, dict, _slots, _REGROUPED),
    Equivalence(
        _ROWWISE_ADAM,
        _ADAM,
        lambda own: {**_adam_settings(own), "bias_correction": "moments"},
        _slots,
        _SPREAD,
    ),
    Equivalence(_ADAM, _ROWWISE_ADAM, _adam_settings, _slots, _AVERAGED),
    Equivalence(_ROWWISE_ADAM, _ROWWISE_ADAM, dict, _slots, _REGROUPED),
)
