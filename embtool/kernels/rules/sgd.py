"""Plain gradient descent."""

from embtool.kernels.rule import Array, Number, Rule, Settings, Slots


def _apply(
    parameters: Array, slots: Slots, gradient: Array, settings: Settings, step: Array
) -> tuple[Array, Slots]:
    return parameters - settings["lr"] * gradient, {}


RULE = Rule("sgd", slots={}, settings={"lr": Number(0.01)}, apply=_apply)
