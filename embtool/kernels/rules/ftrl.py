"""FTRL-Proximal, with FtrlV2's `l2_shrinkage` and the `beta` of TPUs."""

import math

from embtool.kernels.rule import (
    Array,
    Number,
    Rule,
    Settings,
    Slots,
    Switch,
    math_of,
    power,
    shrunk,
)


def _apply(
    parameters: Array, slots: Slots, gradient: Array, settings: Settings, step: Array
) -> tuple[Array, Slots]:
    lr, exponent = settings["lr"], -settings["lr_power"]
    accumulators = slots["accumulators"] + gradient * gradient
    new_root, old_root = power(accumulators, exponent), power(slots["accumulators"], exponent)
    # Both forms are the same rule, with `linears` times lr or not.
    scale, root_scale = (lr, 1) if settings["multiply_linear_by_lr"] else (1, 1 / lr)
    pull = gradient + 2 * settings["l2_shrinkage"] * parameters
    linears = slots["linears"] + scale * pull - (new_root - old_root) * root_scale * parameters
    quadratic = (new_root + settings["beta"]) * root_scale + 2 * scale * settings["l2"]
    excess = shrunk(linears, scale * settings["l1"])
    parameters = math_of(excess).where(excess == 0, 0, -excess / quadratic)
    return parameters, {"accumulators": accumulators, "linears": linears}


RULE = Rule(
    "ftrl",
    slots={"accumulators": 0.1, "linears": 0.0},
    settings={
        "lr": Number(0.001),
        "lr_power": Number(-0.5, low=-math.inf, high=0, fixed=True),
        "l1": Number(0.0),
        "l2": Number(0.0),
        "l2_shrinkage": Number(0.0),
        "beta": Number(0.0),
        "multiply_linear_by_lr": Switch(default=False),
    },
    apply=_apply,
    nonnegative=("accumulators",),
)
