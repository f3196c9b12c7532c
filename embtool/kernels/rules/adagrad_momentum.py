"""Adagrad with momentum, as on TPUs. With `beta2` below 1 the accumulators are an average."""

from embtool.kernels.rule import Array, Number, Rule, Settings, Slots, Switch, math_of, power
from embtool.kernels.rules.momentum import with_momentum


def _apply(
    parameters: Array, slots: Slots, gradient: Array, settings: Settings, step: Array
) -> tuple[Array, Slots]:
    beta2 = settings["beta2"]
    share = math_of(gradient).where(beta2 == 1, 1, 1 - beta2)
    accumulators = beta2 * slots["accumulators"] + share * (gradient * gradient)
    scaled = gradient / power(accumulators + settings["epsilon"], 1 / settings["exponent"])
    momenta, direction = with_momentum(slots["momenta"], scaled, settings)
    new_slots = {"accumulators": accumulators, "momenta": momenta}
    return parameters - settings["lr"] * direction, new_slots


RULE = Rule(
    "adagrad_momentum",
    slots={"accumulators": 0.0, "momenta": 0.0},
    settings={
        "lr": Number(0.001),
        "momentum": Number(0.0, high=1),
        "use_nesterov": Switch(default=False),
        "exponent": Number(2.0, low=0.01, fixed=True),
        "beta2": Number(1.0, high=1),
        "epsilon": Number(1e-10),
    },
    apply=_apply,
    nonnegative=("accumulators",),
)
