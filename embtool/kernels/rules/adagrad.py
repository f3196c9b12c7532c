"""TensorFlow's AdagradV2: epsilon outside the root. With epsilon 0 it is Adagrad as on TPUs."""

from embtool.kernels.rule import Array, Number, Rule, Settings, Slots, Switch, root_with_epsilon


def _apply(
    parameters: Array, slots: Slots, gradient: Array, settings: Settings, step: Array
) -> tuple[Array, Slots]:
    accumulators = slots["accumulators"]
    if settings["update_slots"]:
        accumulators = accumulators + gradient * gradient
    change = settings["lr"] * gradient / root_with_epsilon(accumulators, settings)
    return parameters - change, {"accumulators": accumulators}


RULE = Rule(
    "adagrad",
    slots={"accumulators": 0.1},
    settings={"lr": Number(0.001), "epsilon": Number(0.0), "update_slots": Switch(default=True)},
    apply=_apply,
    nonnegative=("accumulators",),
    extras={"epsilon_inside_sqrt": Switch(default=False)},
)
