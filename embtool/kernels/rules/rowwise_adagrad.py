"""FBGEMM's row-wise Adagrad, TorchRec's usual optimizer: a row's columns share one accumulator."""

from embtool.kernels.rule import Array, Number, Rule, Settings, Slots, block_means, spread, sqrt


def _apply(
    parameters: Array, slots: Slots, gradient: Array, settings: Settings, step: Array
) -> tuple[Array, Slots]:
    if "l2" in settings:
        gradient = gradient + settings["l2"] * parameters
    accumulators = slots["accumulators"] + block_means(gradient * gradient, slots["accumulators"])
    rate = settings["lr"] / (sqrt(accumulators) + settings["epsilon"])
    return parameters - spread(rate, gradient) * gradient, {"accumulators": accumulators}


RULE = Rule(
    "rowwise_adagrad",
    slots={"accumulators": 0.0},
    settings={"lr": Number(0.01), "epsilon": Number(1e-8)},
    apply=_apply,
    nonnegative=("accumulators",),
    per_row=("accumulators",),
    extras={"l2": Number(None)},
)
