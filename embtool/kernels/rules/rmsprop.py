"""TensorFlow's RMSProp: epsilon inside the root, the learning rate inside the momentum."""

from embtool.kernels.rule import (
    Array,
    Number,
    Rule,
    Settings,
    Slots,
    Switch,
    average,
    root_with_epsilon,
)


def descend(
    parameters: Array, mom: Array, gradient: Array, spread: Array, settings: Settings
) -> tuple[Array, Array]:
    """The new parameters and `mom`, with the gradient divided by the root of `spread`."""
    inner, outer = (settings["lr"], 1) if settings["lr_inside_momentum"] else (1, settings["lr"])
    mom = settings["momentum"] * mom + inner * gradient / root_with_epsilon(spread, settings)
    return parameters - outer * mom, mom


def _apply(
    parameters: Array, slots: Slots, gradient: Array, settings: Settings, step: Array
) -> tuple[Array, Slots]:
    ms = average(slots["ms"], gradient * gradient, settings["rho"])
    parameters, mom = descend(parameters, slots["mom"], gradient, ms, settings)
    return parameters, {"ms": ms, "mom": mom}


RULE = Rule(
    "rmsprop",
    slots={"ms": 1.0, "mom": 0.0},
    settings={
        "lr": Number(0.001),
        "rho": Number(0.9, high=1),
        "momentum": Number(0.0, high=1),
        "epsilon": Number(1e-10),
    },
    apply=_apply,
    nonnegative=("ms",),
    extras={
        "epsilon_inside_sqrt": Switch(default=True),
        "lr_inside_momentum": Switch(default=True),
    },
)
