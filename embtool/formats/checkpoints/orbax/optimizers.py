"""jax-tpu-embedding's optimizers and slots, to and from embtool's."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

from embtool.engine.source import SourceTable
from embtool.errors import BadInput, listed, log
from embtool.formats.checkpoints.equivalents import equivalence_to, with_full_slots
from embtool.formats.checkpoints.orbax.checkpoint import DICT_KEY, TUPLE_KEY, Key, dotted
from embtool.formats.checkpoints.orbax.origin import Origin
from embtool.formats.checkpoints.orbax.spec import OptimizerSpec
from embtool.formats.checkpoints.orbax.textproto import spelled, string
from embtool.formats.checkpoints.trainers import PLAIN, differing, in_force
from embtool.tables.table import SCHEDULE, Optimizer, Setting, Table

CUSTOM = "CUSTOM"
_TAG = "learning_rate_tag"


@dataclass(frozen=True)
class _Kind:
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
_KINDS = {
    "sgd": _Kind("SGD", {}),
    "adagrad": _Kind(
        "ADAGRAD",
        {"accumulators": "accumulator"},
        _ACCUMULATOR,
        {"epsilon": 0.0, "update_slots": True},
    ),
    "adagrad_momentum": _Kind(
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
    "adam": _Kind(
        "ADAM",
        {"momenta": "momentum", "velocities": "velocity"},
        {"beta1": ("beta_1", 0.9), "beta2": ("beta_2", 0.999), "epsilon": ("epsilon", 1e-8)},
        {"sum_inside_sqrt": False, "bias_correction": "moments"},
    ),
    "ftrl": _Kind(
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
    "f2a": _Kind(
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
    "laprop": _Kind(
        CUSTOM, {"mu": "mu", "nu": "nu"}, {}, {"beta1": 0.9, "beta2": 0.95, "epsilon": 1e-30}
    ),
}


def read_optimizer(
    recorded: OptimizerSpec, slots: Sequence[str]
) -> tuple[Optimizer | None, list[str]]:
    """The optimizer of a table spec, and embtool's names for the checkpoint's `slots`."""
    settings: dict[str, Setting] = {}
    if recorded.learning_rate is not None:
        settings["lr"] = recorded.learning_rate
    elif _TAG in recorded.message:
        settings[SCHEDULE] = string(recorded.message, _TAG)
    name = next((name for name, kind in _KINDS.items() if _fits(kind, recorded.type, slots)), None)
    if name is None:
        unknown = Optimizer(recorded.type.lower(), {**settings, **recorded.params})
        return unknown if recorded.type else None, list(slots)
    kind = _KINDS[name]
    settings |= {own: recorded.params.get(key, usual) for own, (key, usual) in kind.params.items()}
    own_names = {theirs: own for own, theirs in kind.slots.items()}
    if len(slots) == len(kind.slots):  # Saved as a plain tuple.
        own_names |= {str(index): own for index, own in enumerate(kind.slots)}
    return Optimizer(name, {**settings, **kind.variant}), [own_names.get(s, s) for s in slots]


def _fits(kind: _Kind, type_: str, slots: Sequence[str]) -> bool:
    """Where the spec names no optimizer, the slots must tell."""
    if type_ not in ("", CUSTOM):
        return kind.type == type_
    return bool(slots) and {*kind.slots.values()} == {*slots} and type_ in ("", kind.type)


def _saved_names(slot_keys: Mapping[str, tuple[Key, ...]]) -> list[str]:
    return [dotted(keys) for keys in slot_keys.values()]


@dataclass(frozen=True)
class TrainerTable:
    """A table as the library holds it: with its slots' keys below `slot`, and its optimizer."""

    table: SourceTable
    slot_keys: Mapping[str, tuple[Key, ...]]
    optimizer: OptimizerSpec

    @property
    def spec(self) -> Table:
        return self.table.spec

    def note(self) -> dict[str, object]:
        """What reading the checkpoint would not tell."""
        note: dict[str, object] = {"step": self.spec.step}
        as_read, slots = read_optimizer(self.optimizer, _saved_names(self.slot_keys))
        if self.optimizer.type == CUSTOM and self.spec.optimizer and self.spec.optimizer != as_read:
            note["optimizer"] = asdict(self.spec.optimizer)
            note["slots"] = dict(zip(slots, self.slot_keys, strict=True))
        return note


def for_trainer(table: SourceTable) -> TrainerTable:
    spec, origin = table.spec, Origin.of(table.spec)
    recorded, old_keys = OptimizerSpec.of(origin.spec), origin.slots
    as_read = read_optimizer(recorded, _saved_names(old_keys))[0]
    same_slots = origin != Origin() and {*old_keys} == {*spec.slots}
    if same_slots and spec.optimizer == as_read:
        return TrainerTable(table, old_keys, recorded)
    # An optimizer that embtool does not know is the trainer's own, if its checkpoint named it.
    name = spec.optimizer.name if spec.optimizer else None
    if name in _KINDS or as_read is None or name != as_read.name:
        table = _for_library(table)
    spec = table.spec
    keys: Mapping[str, tuple[Key, ...]] = {
        own: ((name, TUPLE_KEY if name.isdigit() else DICT_KEY),)
        for own, name in zip(spec.slots, _slot_names(table), strict=True)
    }
    if len({*keys.values()}) < len(keys):
        raise BadInput(f"table {spec.name!r}: its slots' names would collide: {listed(keys)}.")
    if same_slots and {*keys} == {*old_keys}:
        keys = old_keys
    written = _optimizer_spec(spec.optimizer, recorded)
    if written.type not in ("", CUSTOM):  # The trainer stacks by what the spec records.
        table = table.with_spec(optimizer=read_optimizer(written, _saved_names(keys))[0])
    return TrainerTable(table, keys, written)


def _optimizer_spec(optimizer: Optimizer | None, old: OptimizerSpec) -> OptimizerSpec:
    if optimizer is None:
        return OptimizerSpec()
    unknown_type = old.type if old.type.lower() == optimizer.name else CUSTOM
    kind, settings = _KINDS.get(optimizer.name, _Kind(unknown_type, {})), in_force(optimizer)
    params = {key: settings.get(own, usual) for own, (key, usual) in kind.params.items()}
    new = old.changed(kind.type, float(settings["lr"]) if "lr" in settings else None, params)
    if SCHEDULE in settings and "lr" not in settings:
        return replace(new, message={**new.message, _TAG: [spelled(settings[SCHEDULE])]})
    return new


def _slot_names(table: SourceTable) -> list[str]:
    """The library's names for a table's slots. A custom optimizer's are numbered."""
    optimizer, slots = table.spec.optimizer, table.spec.slots
    if optimizer is None:
        kind = next((kind for kind in _KINDS.values() if {*kind.slots} == {*slots}), _KINDS["sgd"])
    elif optimizer.name in _KINDS:
        kind = _KINDS[optimizer.name]
    else:
        return [str(index) for index in range(len(slots))]
    return [kind.slots.get(slot, slot) for slot in slots]


def _for_library(table: SourceTable) -> SourceTable:
    """The table under the library's nearest optimizer. Warns of whatever would train otherwise."""
    table = with_full_slots(table, "jax-tpu-embedding")
    optimizer, what = table.spec.optimizer, f"table {table.spec.name!r}"
    if optimizer is None:
        return table
    settings, fixed = in_force(optimizer), PLAIN
    way = equivalence_to(table, Optimizer("adagrad_momentum"))
    if optimizer.name == "rmsprop" and way and way.is_exact:
        _warn_of_rmsprop(what, settings)
        table, type_ = way.applied(table), _KINDS["adagrad_momentum"].type
    elif kind := _KINDS.get(optimizer.name):
        type_ = kind.type
        if type_ != CUSTOM:  # LaProp takes its settings, although the spec does not record them.
            fixed = {**kind.variant, **PLAIN}
    else:
        variant = differing(settings, {"epsilon_inside_sqrt": True, "lr_inside_momentum": True})
        log.warning(
            f"{what}: jax-tpu-embedding has no such {optimizer.name}"
            f"{f' ({variant})' if variant else ''}, so it is written as CUSTOM, "
            f"with the slots in this order: {listed(table.spec.slots) or 'none'}"
        )
        type_ = CUSTOM
    if lost := differing(settings, fixed):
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
