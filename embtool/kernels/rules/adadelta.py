"""Adadelta: steps sized by the ratio of past updates to past gradients."""

from embtool.kernels.rule import Array, Number, Rule, Settings, Slots, average, sqrt


def _apply(
    parameters: Array, slots: Slots, gradient: Array, settings: Settings, step: Array
) -> tuple[Array, Slots]:
    rho, epsilon = settings["rho"], settings["epsilon"]
    accumulators = average(slots["accumulators"], gradient * gradient, rho)
    change = gradient * sqrt(slots["updates"] + epsilon) / sqrt(accumulators + epsilon)
    updates = average(slots["updates"], change * change, rho)
    return parameters - settings["lr"] * change, {"accumulators": accumulators, "updates": updates}


RULE = Rule(
    "adadelta",
    slots={"accumulators": 0.0, "updates": 0.0},
    settings={"lr": Number(0.001), "rho": Number(0.95, high=1), "epsilon": Number(1e-8)},
    apply=_apply,
    nonnegative=("accumulators", "updates"),
)
