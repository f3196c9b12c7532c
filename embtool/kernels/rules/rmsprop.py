"""TensorFlow's RMSProp: epsilon inside the root, the learning rate inside the momentum."""

from embtool.kernels.rule import Array, Number, Rule, Settings, Slots, sqrt


def _apply(
    parameters: Array, slots: Slots, gradient: Array, settings: Settings, step: Array
) -> tuple[Array, Slots]:
    rho = settings["rho"]
    ms = rho * slots["ms"] + (1 - rho) * gradient * gradient
    change = settings["lr"] * gradient / sqrt(ms + settings["epsilon"])
    mom = settings["momentum"] * slots["mom"] + change
    return parameters - mom, {"ms": ms, "mom": mom}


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
)
