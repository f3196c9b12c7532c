"""TensorFlow's Momentum: the learning rate stays outside the slot."""

from embtool.kernels.rule import Array, Number, Rule, Settings, Slots, Switch


def with_momentum(momenta: Array, change: Array, settings: Settings) -> tuple[Array, Array]:
    """The new momenta, and the direction to move in."""
    momenta = settings["momentum"] * momenta + change
    return momenta, change + settings["momentum"] * momenta if settings["use_nesterov"] else momenta


def _apply(
    parameters: Array, slots: Slots, gradient: Array, settings: Settings, step: Array
) -> tuple[Array, Slots]:
    momenta, direction = with_momentum(slots["momenta"], gradient, settings)
    return parameters - settings["lr"] * direction, {"momenta": momenta}


RULE = Rule(
    "momentum",
    slots={"momenta": 0.0},
    settings={
        "lr": Number(0.01),
        "momentum": Number(0.9, high=1),
        "use_nesterov": Switch(default=False),
    },
    apply=_apply,
)
