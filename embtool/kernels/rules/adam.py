"""Adam. Frameworks differ in how they correct the bias of its averages.

`step_size` scales the learning rate (TensorFlow on CPUs), `moments` divides each average
(jax-tpu-embedding, optax, PyTorch), and `none` does neither (TensorFlow on TPUs).
"""

from embtool.kernels.rule import Array, Choice, Number, Rule, Settings, Slots, Switch, average, sqrt


def _apply(
    parameters: Array, slots: Slots, gradient: Array, settings: Settings, step: Array
) -> tuple[Array, Slots]:
    beta1, beta2, epsilon = settings["beta1"], settings["beta2"], settings["epsilon"]
    momenta = average(slots["momenta"], gradient, beta1)
    velocities = average(slots["velocities"], gradient * gradient, beta2)
    rate, squares = settings["lr"], velocities
    if settings["bias_correction"] == "step_size":
        rate = rate * sqrt(1 - beta2 ** (step + 1)) / (1 - beta1 ** (step + 1))
    elif settings["bias_correction"] == "moments":
        rate, squares = rate / (1 - beta1 ** (step + 1)), squares / (1 - beta2 ** (step + 1))
    divisor = (
        sqrt(squares + epsilon * epsilon)
        if settings["sum_inside_sqrt"]
        else sqrt(squares) + epsilon
    )
    return parameters - rate * momenta / divisor, {"momenta": momenta, "velocities": velocities}


RULE = Rule(
    "adam",
    slots={"momenta": 0.0, "velocities": 0.0},
    settings={
        "lr": Number(0.001),
        "beta1": Number(0.9, high=1),
        "beta2": Number(0.999, high=1),
        "epsilon": Number(1e-8),
        "sum_inside_sqrt": Switch(default=False),
        "bias_correction": Choice("step_size", ("step_size", "none", "moments")),
    },
    apply=_apply,
    nonnegative=("velocities",),
    # Only TensorFlow's TPU Adam has this setting, and it corrects no bias.
    implies={"sum_inside_sqrt": {"bias_correction": "none"}},
)
