"""What an optimizer is: its slots, its settings and one pure function."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

from embtool.errors import BadInput, listed
from embtool.tables.table import Setting

if TYPE_CHECKING:
    import jax

Array: TypeAlias = "jax.Array"
Slots = Mapping[str, Array]
Settings = Mapping[str, Any]  # Each is a traced number or a fixed value, as its `Knob` says.
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_FLOAT32_MAX = 3.4e38
NO_BOUND = "none"


@dataclass(frozen=True)
class Number:
    """A setting that is traced, so changing it compiles nothing. With no default it is optional.

    An exponent is `fixed` when the kernel is compiled, so that a square root stays one.
    """

    default: float | None
    low: float = 0.0
    high: float = math.inf
    fixed: bool = False

    def parse(self, value: object, what: str) -> Setting:
        try:
            number = math.nan if isinstance(value, bool) else float(str(value))
        except ValueError:
            number = math.nan
        if not (self.low <= number <= self.high and abs(number) < _FLOAT32_MAX):
            low = f" from {self.low:g}" if self.low > -math.inf else ""
            high = f" up to {self.high:g}" if self.high < math.inf else ""
            raise BadInput(f"{what} must be a finite number{low}{high}, not {value!r}.")
        return number


@dataclass(frozen=True)
class Bound(Number):
    """A limit to clip at. `none` lifts one that was recorded."""

    default: float | None = None
    low: float = -math.inf

    def parse(self, value: object, what: str) -> Setting:
        return NO_BOUND if str(value).lower() == NO_BOUND else super().parse(value, what)


@dataclass(frozen=True)
class Switch:
    """A setting that is on or off. It is fixed when the kernel is compiled."""

    default: bool

    def parse(self, value: object, what: str) -> Setting:
        if (text := str(value).lower()) not in _TRUE + _FALSE:
            raise BadInput(f"{what} must be true or false, not {value!r}.")
        return text in _TRUE


@dataclass(frozen=True)
class Choice:
    """A setting that names a variant. It is fixed when the kernel is compiled."""

    default: str
    choices: tuple[str, ...]

    def parse(self, value: object, what: str) -> Setting:
        if value not in self.choices:
            raise BadInput(f"{what} must be one of {listed(self.choices)}, not {value!r}.")
        return str(value)


Knob = Number | Switch | Choice


@dataclass(frozen=True, eq=False)
class Rule:
    """An optimizer. `slots` gives each slot's initial value.

    `apply(parameters, slots, gradient, settings, step)` returns the new parameters and slots of
    some rows. `step` counts the steps taken before this one.

    `nonnegative` names the slots that no step can make negative. A slot in `per_row` has one value
    a row, or one for each of several equal blocks of columns; `apply` gets it as `[rows, blocks]`.
    `extras` are settings that are recorded only when given. Giving a key of `implies` also gives
    its settings, unless they are given too. A rule that is not `inferred` is never chosen from its
    slots alone.
    """

    name: str
    slots: Mapping[str, float]
    settings: Mapping[str, Knob]
    apply: Callable[[Array, Slots, Array, Settings, Array], tuple[Array, Slots]]
    nonnegative: tuple[str, ...] = ()
    extras: Mapping[str, Knob] = field(default_factory=dict)
    implies: Mapping[str, Mapping[str, Setting]] = field(default_factory=dict)
    inferred: bool = True
    per_row: tuple[str, ...] = ()

    def slot_shape(self, slot: str, dim: int) -> tuple[int, ...]:
        """The shape of a row of a new slot."""
        return () if slot in self.per_row else (dim,)

    def takes(self, slot: str, shape: tuple[int, ...], dim: int) -> bool:
        """Whether the rule can step a slot whose rows have this shape."""
        if slot in self.per_row and len(shape) == 1:
            return shape == (1,) or (0 < shape[0] < dim and dim % shape[0] == 0)
        return shape == self.slot_shape(slot, dim)


def math_of(values: Array) -> ModuleType:
    """The array's own library, so that a rule needs no import of JAX."""
    return values.__array_namespace__()


def sqrt(values: Array) -> Array:
    # The maximum keeps XLA from making a division by the root into its approximate rsqrt, whose
    # last bit depends on the processor and on a value's place in a vector.
    xp = math_of(values)
    return xp.maximum(xp.sqrt(values), 0)


def power(values: Array, exponent: float) -> Array:
    return sqrt(values) if exponent == 0.5 else values**exponent


def root_with_epsilon(values: Array, settings: Settings) -> Array:
    """A divisor, with epsilon on the side of the root that `epsilon_inside_sqrt` says."""
    if settings["epsilon_inside_sqrt"]:
        return sqrt(values + settings["epsilon"])
    return sqrt(values) + settings["epsilon"]


def average(old: Array, new: Array, decay: Array) -> Array:
    """An exponential moving average, one step on."""
    return decay * old + (1 - decay) * new


def block_means(values: Array, slot: Array) -> Array:
    """The mean of each block of columns that shares a value of a per-row slot."""
    return values.reshape(*slot.shape, -1).mean(axis=2)


def spread(slot: Array, like: Array) -> Array:
    """Each value of a per-row slot, repeated over its block of columns."""
    return slot.repeat(like.shape[1] // slot.shape[1], axis=1)


def shrunk(values: Array, by: Array) -> Array:
    """Soft thresholding: move each value towards zero by `by`, stopping at zero."""
    return values - math_of(values).clip(values, -by, by)
