"""Frequency-aware Adagrad as in jax-tpu-embedding: rows that are rarely seen take larger steps."""

from embtool.kernels.rule import Array, Number, Rule, Settings, Slots, math_of, power, sqrt


def _apply(
    parameters: Array, slots: Slots, gradient: Array, settings: Settings, step: Array
) -> tuple[Array, Slots]:
    xp = math_of(gradient)
    local_step = slots["local_step"] + 1
    accumulators = slots["accumulators"] + gradient * gradient
    rarity = power(xp.maximum(step, 1) / local_step, settings["rho"])
    change = xp.minimum(rarity, settings["max_lr_multiplier"]) * gradient / sqrt(accumulators)
    change = change + settings["l1"] * xp.sign(parameters) + settings["l2"] * parameters
    new_slots = {"accumulators": accumulators, "local_step": local_step}
    return parameters - settings["lr"] * change, new_slots


RULE = Rule(
    "f2a",
    slots={"accumulators": 0.1, "local_step": 0.0},
    settings={
        "lr": Number(0.01),
        "rho": Number(0.5, fixed=True),
        "l1": Number(0.0),
        "l2": Number(0.0),
        "max_lr_multiplier": Number(1e6),
    },
    apply=_apply,
    nonnegative=("accumulators", "local_step"),
)
