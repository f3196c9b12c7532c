"""What an optimizer is: its slots, its settings and one pure function."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from embtool.core.errors import BadInput, listed
from embtool.core.tables import Setting

Array = Any  # Of JAX, or of any library with the array API.
Slots = Mapping[str, Array]
Settings = Mapping[str, Any]
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_FLOAT32_MAX = 3.4e38


@dataclass(frozen=True)
class Number:
    """A setting that is traced, so changing it compiles nothing. With no default it is optional."""

    default: float | None
    low: float = 0.0
    high: float = math.inf

    def parse(self, value: object, what: str) -> Setting:
        try:
            number = math.nan if isinstance(value, bool) else float(str(value))
        except ValueError:
            number = math.nan
        if not (self.low <= number <= self.high and abs(number) < _FLOAT32_MAX):
            limits = [f" from {self.low:g}"] * (self.low > -math.inf)
            limits += [f" up to {self.high:g}"] * (self.high < math.inf)
            raise BadInput(f"{what} must be a finite number{''.join(limits)}, not {value!r}.")
        return number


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
    """

    name: str
    slots: Mapping[str, float]
    settings: Mapping[str, Knob]
    apply: Callable[[Array, Slots, Array, Settings, Array], tuple[Array, Slots]]


def sqrt(values: Array) -> Array:
    return values.__array_namespace__().sqrt(values)
