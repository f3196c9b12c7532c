"""RMSProp that divides by the gradient's variance instead of its mean square."""

from embtool.kernels.rule import Array, Rule, Settings, Slots, average, math_of
from embtool.kernels.rules import rmsprop


def _apply(
    parameters: Array, slots: Slots, gradient: Array, settings: Settings, step: Array
) -> tuple[Array, Slots]:
    ms = average(slots["ms"], gradient * gradient, settings["rho"])
    mg = average(slots["mg"], gradient, settings["rho"])
    # Under a steady gradient, rounding can take the difference just below zero.
    variance = math_of(ms).maximum(ms - mg * mg, 0)
    parameters, mom = rmsprop.descend(parameters, slots["mom"], gradient, variance, settings)
    return parameters, {"ms": ms, "mom": mom, "mg": mg}


RULE = Rule(
    "centered_rmsprop",
    slots={**rmsprop.RULE.slots, "mg": 0.0},
    settings=rmsprop.RULE.settings,
    apply=_apply,
    nonnegative=("ms",),
    extras=rmsprop.RULE.extras,
)
