"""Adagrad followed by the proximal step of L1 and L2 regularization."""

from embtool.kernels.rule import Array, Number, Rule, Settings, Slots, shrunk, sqrt


def _apply(
    parameters: Array, slots: Slots, gradient: Array, settings: Settings, step: Array
) -> tuple[Array, Slots]:
    accumulators = slots["accumulators"] + gradient * gradient
    rate = settings["lr"] / sqrt(accumulators)
    moved = shrunk(parameters - rate * gradient, rate * settings["l1"])
    return moved / (1 + rate * settings["l2"]), {"accumulators": accumulators}


RULE = Rule(
    "proximal_adagrad",
    slots={"accumulators": 0.1},
    settings={"lr": Number(0.001), "l1": Number(0.0), "l2": Number(0.0)},
    apply=_apply,
    nonnegative=("accumulators",),
    inferred=False,  # With its defaults it is Adagrad.
)
