"""Telling which weight each variable of a Keras 3 optimizer belongs to.

An optimizer keeps one flat list: a few scalars, the first of which counts the steps, and then
blocks. A block goes once through the trainable weights, with one or more slots for each.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from embtool.tables.table import Optimizer, Setting

_Blocks = tuple[tuple[str, ...], ...]
_Slots = dict[str, dict[str, str]]


@dataclass(frozen=True)
class Variable:
    """A weight, or a variable of an optimizer. `key` is whatever the checkpoint calls it.

    path: its `path` in Keras, such as `user/embeddings`, if that was saved.
    place: a number that sorts the weights of one shape as the optimizer got them, if that is known.
    """

    key: str
    shape: tuple[int, ...]
    path: str = ""
    place: int | None = None


@dataclass(frozen=True)
class Match:
    """`slots` has the key of each slot, by weight and slot. A weight in doubt is left out.

    optimizer: None unless embtool has a rule that means the same by those slots.
    counter: the key of the variable that counts the steps.
    """

    slots: Mapping[str, Mapping[str, str]]
    optimizer: Optimizer | None
    counter: str | None


@dataclass(frozen=True)
class _Class:
    """An optimizer of Keras. Each of the `optional` slots is a block that an option switches on.

    rule, slots, options: embtool's names for it, for its slots and for its options.
    fixed: the settings with which the rule steps as Keras does.
    """

    block: tuple[str, ...]
    optional: Mapping[str, str] = field(default_factory=dict)
    rule: str | None = None
    slots: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, str] = field(default_factory=dict)
    fixed: Mapping[str, Setting] = field(default_factory=dict)


_ADAM = _Class(
    ("momentum", "velocity"),
    {"amsgrad": "velocity_hat"},
    "adam",
    {"momentum": "momenta", "velocity": "velocities"},
    {"beta_1": "beta1", "beta_2": "beta2", "epsilon": "epsilon"},
    {"lazy": False},
)
_INITIAL = {"initial_accumulator_value": "initial_accumulators"}
_CLASSES = {
    # Its momentum has the learning rate in it and the other sign, unlike that of embtool's rule.
    "sgd": _Class((), {"momentum": "momentum"}, "sgd"),
    "adam": _ADAM,
    "adamw": _ADAM,
    "adagrad": _Class(
        ("accumulator",),
        rule="adagrad",
        slots={"accumulator": "accumulators"},
        options={**_INITIAL, "epsilon": "epsilon"},
        fixed={"epsilon_inside_sqrt": True},
    ),
    "rmsprop": _Class(
        ("velocity",),
        {"momentum": "momentum", "centered": "average_gradient"},
        "rmsprop",
        {"velocity": "ms", "momentum": "mom", "average_gradient": "mg"},
        {"rho": "rho", "momentum": "momentum", "epsilon": "epsilon"},
        {"initial_ms": 0.0, "lazy": False},
    ),
    "ftrl": _Class(
        ("accumulator", "linear"),
        rule="ftrl",
        slots={"accumulator": "accumulators", "linear": "linears"},
        options={
            **_INITIAL,
            "learning_rate_power": "lr_power",
            "l1_regularization_strength": "l1",
            "l2_regularization_strength": "l2",
            "l2_shrinkage_regularization_strength": "l2_shrinkage",
            "beta": "beta",
        },
    ),
    "adadelta": _Class(
        ("accumulated_grad", "accumulated_delta_var"),
        rule="adadelta",
        slots={"accumulated_grad": "accumulators", "accumulated_delta_var": "updates"},
        options={"rho": "rho", "epsilon": "epsilon"},
        fixed={"lazy": False},
    ),
    "adamax": _Class(("momentum", "norm")),
    "nadam": _Class(("momentum", "velocity")),
    "lamb": _Class(("momentum", "velocity")),
    "lion": _Class(("momentum",)),
}
# Any optimizer may have these blocks, before its own.
_SHARED = {"use_ema": "average", "gradient_accumulation_steps": "gradient_accumulator"}
_SLOT_NAMES = {
    name
    for item in _CLASSES.values()
    for name in (*item.block, *item.optional.values(), *_SHARED.values())
}
_MOST_BLOCKS = 4
_WIDEST_BLOCK = 3


def match_optimizer(
    state: Sequence[Variable],
    weights: Sequence[Variable],
    class_name: str = "",
    config: Mapping[str, object] | None = None,
    all_trained: bool = False,
) -> Match:
    """Match an optimizer's variables, in the order saved, to weights.

    weights: every weight that it may train, not only the tables.
    class_name: its class or its name, such as `Adam` or `adam_1`. `config` is its `get_config()`.
    all_trained: it is known to train every one of the `weights`.

    Slots that cannot be named are numbered: `slot_0`, `slot_1`.
    """
    counter = state[0] if state and not state[0].shape else None
    class_name = class_name or (counter.path.rpartition("/")[0] if counter else "")
    known = _CLASSES.get(re.sub(r"_[0-9]+$|_", "", class_name.rpartition("/")[2].lower()))
    state = [item for item in state if item.shape]
    weights = [item for item in weights if item.shape]
    slots = _by_path(state, weights)
    if slots is None and known:
        slots = _by_order(state, weights, _blocks_of(known, config), all_trained)
    if slots is None:
        slots = _by_order(state, weights, _any_blocks(), all_trained)
    if slots is None:
        slots = _by_shape(state, weights)
    optimizer = None
    if known:
        slots = {
            weight: {known.slots.get(name, name): key for name, key in own.items()}
            for weight, own in slots.items()
        }
        if slots or not state:
            optimizer = _optimizer(known, {name for own in slots.values() for name in own}, config)
    return Match(slots, optimizer, counter.key if counter else None)


def _by_path(state: Sequence[Variable], weights: Sequence[Variable]) -> _Slots | None:
    """Keras names a slot after its weight. None unless the names account for every variable."""
    owners: dict[tuple[str, tuple[int, ...]], list[tuple[str, str]]] = {}
    for weight, slot in itertools.product(weights, _SLOT_NAMES):
        name = f"{weight.path.replace('/', '_')}_{slot}"
        owners.setdefault((name, weight.shape), []).append((weight.key, slot))
    found = [owners.get((item.path.rpartition("/")[2], item.shape), []) for item in state]
    if any(len(some) != 1 for some in found) or len({some[0] for some in found}) < len(found):
        return None
    slots: _Slots = {}
    for item, ((owner, slot),) in zip(state, found, strict=True):
        slots.setdefault(owner, {})[slot] = item.key
    return slots


def _blocks_of(known: _Class, config: Mapping[str, object] | None) -> Iterator[_Blocks]:
    """The blocks that the config asks for. Without one, those of every choice of options."""

    def choices(optional: Mapping[str, str]) -> Iterator[list[_Blocks]]:
        for option, slot in optional.items():
            switches = [False, True] if config is None else [bool(config.get(option))]
            yield [((slot,),) if is_on else () for is_on in switches]

    own: list[_Blocks] = [(known.block,) if known.block else ()]
    for parts in itertools.product(*choices(_SHARED), own, *choices(known.optional)):
        yield tuple(itertools.chain.from_iterable(parts))


def _any_blocks() -> Iterator[_Blocks]:
    for count in range(1, _MOST_BLOCKS + 1):
        for widths in itertools.product(range(1, _WIDEST_BLOCK + 1), repeat=count):
            numbers = itertools.count()
            yield tuple(tuple(f"slot_{next(numbers)}" for _ in range(width)) for width in widths)


def _by_order(
    state: Sequence[Variable],
    weights: Sequence[Variable],
    candidates: Iterator[_Blocks],
    all_trained: bool,
) -> _Slots | None:
    """What all the candidates that fit agree on. None if none fits."""
    fitting = (_slots_under(state, weights, blocks, all_trained) for blocks in candidates)
    readings = [reading for reading in fitting if reading is not None]
    if not readings:
        return None
    slots: _Slots = {}
    for weight, first in readings[0].items():
        others = [reading.get(weight, {}) for reading in readings]
        if all(other == first for other in others):
            slots[weight] = first
        elif all(list(other.values()) == list(first.values()) for other in others):
            slots[weight] = _numbered(list(first.values()))
    return slots


def _slots_under(
    state: Sequence[Variable], weights: Sequence[Variable], blocks: _Blocks, all_trained: bool
) -> _Slots | None:
    """The slots of the weights, if the optimizer has these blocks. None if it cannot have."""
    width = sum(map(len, blocks))
    if not width or len(state) % width:
        return None
    trained: list[dict[str, Variable]] = [{} for _ in range(len(state) // width)]
    remaining = iter(state)
    for block in blocks:
        for own in trained:
            own.update((slot, next(remaining)) for slot in block)
    by_shape: dict[tuple[int, ...], list[dict[str, str]]] = {}
    for own in trained:
        shape, *others = {item.shape for item in own.values()}
        if others:
            return None
        by_shape.setdefault(shape, []).append({slot: item.key for slot, item in own.items()})
    counts = Counter({shape: len(some) for shape, some in by_shape.items()})
    available = Counter(weight.shape for weight in weights)
    if not (counts == available if all_trained else counts <= available):
        return None
    slots: _Slots = {}
    for shape, some in by_shape.items():
        owners = [weight for weight in weights if weight.shape == shape]
        places = {weight.place for weight in owners} - {None}
        if len(owners) == len(some) and len(owners) in (1, len(places)):
            owners.sort(key=lambda weight: weight.place or 0)
            slots.update(zip((weight.key for weight in owners), some, strict=True))
    return slots


def _by_shape(state: Sequence[Variable], weights: Sequence[Variable]) -> _Slots:
    """Whatever the optimizer is, a matrix belongs to the one weight that has its shape."""
    counts = Counter(weight.shape for weight in weights)
    slots: _Slots = {}
    for weight in weights:
        keys = [item.key for item in state if item.shape == weight.shape]
        if keys and counts[weight.shape] == 1 and len(weight.shape) > 1:
            slots[weight.key] = _numbered(keys)
    return slots


def _numbered(keys: Sequence[str]) -> dict[str, str]:
    return {f"slot_{number}": key for number, key in enumerate(keys)}


def _optimizer(
    known: _Class, slots: set[str], config: Mapping[str, object] | None
) -> Optimizer | None:
    own = slots - set(_SHARED.values())
    rule, needed = known.rule, set(known.slots.values())
    if rule == "rmsprop" and "mg" in own:
        rule = "centered_rmsprop"
    elif rule == "rmsprop":
        needed.remove("mg")
    if rule is None or own != needed:
        return None
    settings = _numbers(config or {}, {"weight_decay": "weight_decay", **known.options})
    if "weight_decay" in settings:
        settings["multiply_weight_decay_by_lr"] = True
    return Optimizer(rule, {**known.fixed, **settings})


def _numbers(config: Mapping[str, object], options: Mapping[str, str]) -> dict[str, Setting]:
    return {
        ours: float(value)
        for theirs, ours in {"learning_rate": "lr", **options}.items()
        # A schedule is an object, and leaves the table without a learning rate.
        if isinstance(value := config.get(theirs), int | float) and math.isfinite(value)
    }


def settings_in(config: Mapping[str, object], name: str) -> dict[str, Setting]:
    """The learning rate and the class's own options, from the config of the optimizer `name`."""
    return _numbers(config, _CLASSES[name].options)


def slots_of(optimizer: Optimizer) -> tuple[str, ...]:
    """The slots that Keras's optimizer of this name always has, in the order saved."""
    known = _CLASSES[optimizer.name]
    return tuple(known.slots[slot] for slot in known.block)
