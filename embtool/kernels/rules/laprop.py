"""LaProp as in jax-tpu-embedding: momentum is taken after the gradient is scaled."""

from embtool.kernels.rule import Array, Number, Rule, Settings, Slots, average, sqrt


def _apply(
    parameters: Array, slots: Slots, gradient: Array, settings: Settings, step: Array
) -> tuple[Array, Slots]:
    beta1, beta2 = settings["beta1"], settings["beta2"]
    decay = beta2 * (1 - beta2**step) / (1 - beta2 ** (step + 1))
    nu = average(slots["nu"], gradient * gradient + settings["epsilon"], decay)
    mu = beta1 * slots["mu"] + sqrt(1 - beta1 * beta1) * gradient / sqrt(nu)
    return parameters - settings["lr"] * mu, {"mu": mu, "nu": nu}


RULE = Rule(
    "laprop",
    slots={"mu": 0.0, "nu": 0.0},
    settings={
        "lr": Number(0.001),
        "beta1": Number(0.9, high=1),
        "beta2": Number(0.95, high=1),
        "epsilon": Number(1e-30),
    },
    apply=_apply,
    nonnegative=("nu",),
)
