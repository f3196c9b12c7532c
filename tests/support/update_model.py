"""The optimizers as their frameworks state them, in float64, sharing no code with embtool.

Each takes a row's weights, gradient, settings, the steps taken so far and its slots.
"""

from types import SimpleNamespace

import numpy as np


def sgd(w, g, h, step):
    return (w - h.lr * g,)


def momentum(w, g, h, step, m):
    m = h.momentum * m + g
    return w - h.lr * (g + h.momentum * m if h.use_nesterov else m), m


def adagrad(w, g, h, step, a):
    a = a + g**2
    inside = getattr(h, "epsilon_inside_sqrt", False)
    return w - h.lr * g / ((a + h.epsilon) ** 0.5 if inside else a**0.5 + h.epsilon), a


def adagrad_momentum(w, g, h, step, a, m):
    a = a + g**2 if h.beta2 == 1 else h.beta2 * a + (1 - h.beta2) * g**2
    p = g * (a + h.epsilon) ** (-1 / h.exponent)
    m = h.momentum * m + p
    return w - h.lr * (h.momentum * m + p if h.use_nesterov else m), a, m


def rmsprop(w, g, h, step, ms, mom):
    ms = h.rho * ms + (1 - h.rho) * g**2
    if not getattr(h, "lr_inside_momentum", True):  # PyTorch's, with epsilon outside the root.
        mom = h.momentum * mom + g / (ms**0.5 + h.epsilon)
        return w - h.lr * mom, ms, mom
    mom = h.momentum * mom + h.lr * g / (ms + h.epsilon) ** 0.5
    return w - mom, ms, mom


def centered_rmsprop(w, g, h, step, ms, mom, mg):
    ms, mg = h.rho * ms + (1 - h.rho) * g**2, h.rho * mg + (1 - h.rho) * g
    mom = h.momentum * mom + h.lr * g / (ms - mg**2 + h.epsilon) ** 0.5
    return w - mom, ms, mom, mg


def adam(w, g, h, step, m, v):
    m, v = h.beta1 * m + (1 - h.beta1) * g, h.beta2 * v + (1 - h.beta2) * g**2
    first, second = 1 - h.beta1 ** (step + 1), 1 - h.beta2 ** (step + 1)
    if h.bias_correction == "moments":
        return w - h.lr * (m / first) / ((v / second) ** 0.5 + h.epsilon), m, v
    return w - h.lr * second**0.5 / first * m / (v**0.5 + h.epsilon), m, v


def ftrl(w, g, h, step, a, z):
    q, n = -h.lr_power, a + g**2
    z = z + g - (n**q - a**q) * w / h.lr
    return (np.clip(z, -h.l1, h.l1) - z) / ((n**q + h.beta) / h.lr + 2 * h.l2), n, z


def adadelta(w, g, h, step, a, u):
    a = h.rho * a + (1 - h.rho) * g**2
    d = g * ((u + h.epsilon) / (a + h.epsilon)) ** 0.5
    return w - h.lr * d, a, h.rho * u + (1 - h.rho) * d**2


def proximal_adagrad(w, g, h, step, a):
    a = a + g**2
    e = h.lr / a**0.5
    x = w - e * g
    return np.sign(x) * np.maximum(abs(x) - e * h.l1, 0) / (1 + e * h.l2), a


def laprop(w, g, h, step, mu, nu):
    d = h.beta2 * (1 - h.beta2**step) / (1 - h.beta2 ** (step + 1))
    nu = d * nu + (1 - d) * (g**2 + h.epsilon)
    mu = h.beta1 * mu + (1 - h.beta1**2) ** 0.5 * g / nu**0.5
    return w - h.lr * mu, mu, nu


def f2a(w, g, h, step, a, n):
    a, n = a + g**2, n + 1
    f = np.minimum((max(step, 1) / n) ** h.rho, h.max_lr_multiplier)
    return w - h.lr * (f * g / a**0.5 + h.l1 * np.sign(w) + h.l2 * w), a, n


def _block_means(g, state):
    return np.reshape([block.mean() for block in np.split(g, np.size(state))], np.shape(state))


def _by_column(state, w):
    return np.ravel(state)[np.arange(len(w)) * np.size(state) // len(w)]


def rowwise_adagrad(w, g, h, step, a):
    g = g + getattr(h, "l2", 0) * w
    a = a + _block_means(g**2, a)
    return w - h.lr * g / (_by_column(a, w) ** 0.5 + h.epsilon), a


def partial_rowwise_adam(w, g, h, step, m, v):
    m, v = h.beta1 * m + (1 - h.beta1) * g, h.beta2 * v + (1 - h.beta2) * _block_means(g**2, v)
    first, second = 1 - h.beta1 ** (step + 1), 1 - h.beta2 ** (step + 1)
    return w - h.lr * (m / first) / ((_by_column(v, w) / second) ** 0.5 + h.epsilon), m, v


def stepped(name, settings, arrays, ids, grads):
    """The arrays after the steps `ids` `[steps, n]` with `grads`, rounded after each."""
    h, arrays = SimpleNamespace(**settings), {key: value.copy() for key, value in arrays.items()}
    for step, (some, rows) in enumerate(zip(ids, grads, strict=True)):
        for row in set(some) if settings.get("lazy", True) else range(len(arrays["parameters"])):
            w, *slots = (array[row].astype(np.float64) for array in arrays.values())
            g = _clipped(rows[some == row].sum(0, np.float64), settings, "gradient")
            by_lr = h.lr if settings.get("multiply_weight_decay_by_lr") else 1
            w = w * (1 - settings.get("weight_decay", 0) * by_lr)
            w, *slots = globals()[name](w, g, h, step, *slots)
            values = (_clipped(w, settings, "weight"), *slots)
            for array, value in zip(arrays.values(), values, strict=True):
                array[row] = value
    return arrays


def _clipped(values, settings, what):
    low, high = settings.get(f"clip_{what}_min", -np.inf), settings.get(f"clip_{what}_max", np.inf)
    return np.minimum(np.maximum(values, low), high)


def random_steps(rows, dim, steps, count, seed=0):
    """Ids with many repeats, of which the last few rows get none, and their gradients."""
    rng = np.random.default_rng(seed)
    ids = (rng.random((steps, count)) ** 3 * (rows - 3)).astype(np.int64)
    return ids, rng.standard_normal((steps, count, dim), np.float32)
