"""FBGEMM's partial row-wise Adam: a row's columns share one second moment."""

from embtool.kernels.rule import (
    Array,
    Number,
    Rule,
    Settings,
    Slots,
    average,
    block_means,
    spread,
    sqrt,
)


def _apply(
    parameters: Array, slots: Slots, gradient: Array, settings: Settings, step: Array
) -> tuple[Array, Slots]:
    beta1, beta2 = settings["beta1"], settings["beta2"]
    momenta = average(slots["momenta"], gradient, beta1)
    squares = block_means(gradient * gradient, slots["velocities"])
    velocities = average(slots["velocities"], squares, beta2)
    divisor = sqrt(velocities / (1 - beta2 ** (step + 1))) + settings["epsilon"]
    rate = settings["lr"] / (1 - beta1 ** (step + 1)) / divisor
    new_slots = {"momenta": momenta, "velocities": velocities}
    return parameters - spread(rate, gradient) * momenta, new_slots


RULE = Rule(
    "partial_rowwise_adam",
    slots={"momenta": 0.0, "velocities": 0.0},
    settings={
        "lr": Number(0.01),
        "beta1": Number(0.9, high=1),
        "beta2": Number(0.999, high=1),
        "epsilon": Number(1e-8),
    },
    apply=_apply,
    nonnegative=("velocities",),
    per_row=("velocities",),
)
