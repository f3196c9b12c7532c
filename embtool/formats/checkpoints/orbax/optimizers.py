"""jax-tpu-embedding's optimizers and slots, to and from embtool's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from embtool.engine.source import SourceTable
from embtool.errors import BadInput, listed, log
from embtool.formats.checkpoints.orbax import textproto
from embtool.formats.checkpoints.orbax.textproto import Message
from embtool.formats.checkpoints.trainers import PLAIN, in_force, unlike
from embtool.rows.readers import ConstantRows, ConvertedRows
from embtool.tables.table import Optimizer, Setting

CUSTOM = "CUSTOM"
_KNOWN_FIELDS = ("type", "learning_rate", "learning_rate_tag", "float_params", "bool_params")


@dataclass(frozen=True)
class Kind:
    """One of the library's optimizers.

    slots: the library's name for each.
    params: for each setting, its key in the spec and the library's default.
    variant: settings that the library has no key for, with the values that it always uses.
    """

    type: str
    slots: Mapping[str, str]
    params: Mapping[str, tuple[str, Setting]] = field(default_factory=dict)
    variant: Mapping[str, Setting] = field(default_factory=dict)


_ACCUMULATOR = {"initial_accumulators": ("initial_accumulator_value", 0.1)}
_DECAY = {"l1": ("l1_regularization_strength", 0.0), "l2": ("l2_regularization_strength", 0.0)}
KINDS = {
    "sgd": Kind("SGD", {}),
    "adagrad": Kind(
        "ADAGRAD",
        {"accumulators": "accumulator"},
        _ACCUMULATOR,
        {"epsilon": 0.0, "update_slots": True},
    ),
    "adagrad_momentum": Kind(
        "ADAGRAD_MOMENTUM",
        {"accumulators": "accumulator", "momenta": "momentum"},
        {
            "momentum": ("momentum", 0.9),
            "beta2": ("beta2", 1.0),
            "epsilon": ("epsilon", 1e-10),
            "exponent": ("exponent", 2.0),
            "use_nesterov": ("use_nesterov", False),
            "initial_momenta": ("initial_momentum_value", 0.0),
            **_ACCUMULATOR,
        },
    ),
    "adam": Kind(
        "ADAM",
        {"momenta": "momentum", "velocities": "velocity"},
        {"beta1": ("beta_1", 0.9), "beta2": ("beta_2", 0.999), "epsilon": ("epsilon", 1e-8)},
        {"sum_inside_sqrt": False, "bias_correction": "moments"},
    ),
    "ftrl": Kind(
        "FTRL",
        {"accumulators": "accumulator", "linears": "linear"},
        {
            "lr_power": ("learning_rate_power", -0.5),
            "beta": ("beta", 0.0),
            "multiply_linear_by_lr": ("multiply_linear_by_learning_rate", False),
            "initial_linears": ("initial_linear_value", 0.0),
            **_DECAY,
            **_ACCUMULATOR,
        },
        {"l2_shrinkage": 0.0},
    ),
    "f2a": Kind(
        "F2A",
        {"accumulators": "accumulator", "local_step": "local_step"},
        {
            "rho": ("rho", 0.5),
            "max_lr_multiplier": ("max_lr_multiplier", 1e6),
            "initial_local_step": ("initial_local_step_value", 0.0),
            **_DECAY,
            **_ACCUMULATOR,
        },
    ),
    "laprop": Kind(
        CUSTOM, {"mu": "mu", "nu": "nu"}, {}, {"beta1": 0.9, "beta2": 0.95, "epsilon": 1e-30}
    ),
}


def read_optimizer(
    message: Message | None, slots: Sequence[str]
) -> tuple[Optimizer | None, list[str]]:
    """The optimizer of a table spec, and embtool's names for the checkpoint's `slots`."""
    recorded = message or {}
    type_ = str(recorded.get("type", [""])[-1])
    name = next((name for name, kind in KINDS.items() if kind.type == type_ != CUSTOM), None)
    if name is None and slots and type_ in ("", CUSTOM):
        fits = (
            n
            for n, kind in KINDS.items()
            if {*kind.slots.values()} == {*slots} and type_ in ("", kind.type)
        )
        name = next(fits, None)
    settings: dict[str, Setting] = {}
    if "learning_rate" in recorded:
        settings["lr"] = textproto.number(recorded, "learning_rate")
    if name is None:
        unknown = Optimizer(type_.lower(), settings | _params(recorded)) if type_ else None
        return unknown, list(slots)
    kind, params = KINDS[name], _params(recorded)
    settings |= {own: params.get(key, default) for own, (key, default) in kind.params.items()}
    own_names = {theirs: own for own, theirs in kind.slots.items()}
    if len(slots) == len(kind.slots):  # Saved as a plain tuple.
        own_names |= {str(index): own for index, own in enumerate(kind.slots)}
    return Optimizer(name, {**settings, **kind.variant}), [own_names.get(s, s) for s in slots]


def _params(message: Message) -> dict[str, Setting]:
    return {
        textproto.string(entry, "key"): read(entry, "value")
        for group, read in (("float_params", textproto.number), ("bool_params", textproto.switch))
        for entry in message.get(group, ())
    }


def optimizer_message(optimizer: Optimizer, old: Message | None) -> Message:
    """What the spec records. Whatever else the `old` record of this type holds stays."""
    type_ = (old or {}).get("type", [CUSTOM])[-1]
    kind = KINDS.get(optimizer.name, Kind(type_ if type_.lower() == optimizer.name else CUSTOM, {}))
    kept = old if old and old.get("type") == [kind.type] else {}
    params = _params(kept)
    settings = in_force(optimizer)
    params |= {key: settings.get(own, usual) for own, (key, usual) in kind.params.items()}
    message: Message = {"type": [kind.type]}
    if "lr" in optimizer.settings:
        message["learning_rate"] = [textproto.spelled(float(optimizer.settings["lr"]))]
    elif "learning_rate_tag" in kept:
        message["learning_rate_tag"] = kept["learning_rate_tag"]
    for key, value in sorted(params.items()):
        entry = {"key": [textproto.spelled(key)], "value": [textproto.spelled(value)]}
        message.setdefault("bool_params" if isinstance(value, bool) else "float_params", []).append(
            entry
        )
    return message | textproto.without(kept, *_KNOWN_FIELDS)


def slot_names(table: SourceTable) -> list[str]:
    """The library's names for a table's slots. A custom optimizer's are numbered."""
    optimizer, slots = table.spec.optimizer, table.spec.slots
    if optimizer is None:
        kind = next((kind for kind in KINDS.values() if {*kind.slots} == {*slots}), KINDS["sgd"])
    elif optimizer.name in KINDS:
        kind = KINDS[optimizer.name]
    else:
        return [str(index) for index in range(len(slots))]
    return [kind.slots.get(slot, slot) for slot in slots]


def for_library(table: SourceTable) -> SourceTable:
    """The table under the library's nearest optimizer. Warns of whatever would train otherwise."""
    optimizer, what = table.spec.optimizer, f"table {table.spec.name!r}"
    if optimizer is None:
        return table
    settings, fixed = in_force(optimizer), PLAIN
    if optimizer.name == "rmsprop" and _has_equivalent(table, settings):
        _warn_of_rmsprop(what, settings)
        table, type_ = _as_adagrad_momentum(table, settings), KINDS["adagrad_momentum"].type
    elif kind := KINDS.get(optimizer.name):
        type_ = kind.type
        if type_ != CUSTOM:  # LaProp takes its settings, although the spec does not record them.
            fixed = {**kind.variant, **PLAIN}
    else:
        variant = unlike(settings, {"epsilon_inside_sqrt": True, "lr_inside_momentum": True})
        log.warning(
            f"{what}: jax-tpu-embedding has no such {optimizer.name}"
            f"{f' ({variant})' if variant else ''}, so it is written as CUSTOM, "
            f"with the slots in this order: {listed(table.spec.slots) or 'none'}"
        )
        type_ = CUSTOM
    if lost := unlike(settings, fixed):
        log.warning(f"{what}: jax-tpu-embedding's {type_} will train without {lost}")
    return table


def _warn_of_rmsprop(what: str, settings: Mapping[str, Setting]) -> None:
    log.warning(
        f"{what}: jax-tpu-embedding has no RMSProp, so it is written as the equivalent "
        "ADAGRAD_MOMENTUM: train it with AdagradMomentumOptimizerSpec, as the spec records"
    )
    if "momentum" not in settings:
        log.warning(
            f"{what}: no momentum is recorded, so it is taken as 0 and mom is written as zeros. "
            "To keep mom, first load the table with --set momentum=X --set lr=X"
        )


def _has_equivalent(table: SourceTable, settings: Mapping[str, Setting]) -> bool:
    # With beta2 = 1 the library sums squares instead of keeping their mean.
    decays = float(settings.get("rho", 0.9)) < 1
    return (
        decays
        and bool(settings.get("epsilon_inside_sqrt", True))
        and {"ms", "mom"} <= {*table.readers}
    )


def _as_adagrad_momentum(table: SourceTable, settings: Mapping[str, Setting]) -> SourceTable:
    spec, mom = table.spec, table.readers["mom"]
    momentum, lr = float(settings.get("momentum", 0)), float(settings.get("lr", 0))
    if not momentum:
        mom = ConstantRows(spec.rows, mom.row_type, 0)
    elif settings.get("lr_inside_momentum", True):  # The library's buffer leaves it out.
        if not lr:
            raise BadInput(
                f"table {spec.name!r}: converting RMSProp's momentum takes the learning rate "
                "that it was trained with. Record it with configure --set lr=X."
            )
        mom = ConvertedRows(mom, mom.row_type, lambda rows, _: rows.astype(np.float64) / lr)
    mapped: dict[str, Setting] = {
        **({"lr": lr} if "lr" in settings else {}),
        "momentum": momentum,
        "beta2": settings.get("rho", 0.9),
        "epsilon": settings.get("epsilon", 1e-10),
        "initial_accumulators": settings.get("initial_ms", 1.0),
    }
    renamed = {"ms": "accumulators", "mom": "momenta"}
    readers = {
        renamed.get(name, name): item for name, item in {**table.readers, "mom": mom}.items()
    }
    return table.with_readers(readers).with_spec(optimizer=Optimizer("adagrad_momentum", mapped))
