"""The host runs ahead of the device, and must not touch what the device has yet to read."""

import jax
import jax.numpy as jnp
import numpy as np

from embtool.kernels import working_set
from embtool.kernels.optimizers import settings_for_step
from embtool.kernels.step import add_gradients
from embtool.rows.readers import MemoryRows
from embtool.tables.table import PARAMETERS, Optimizer, RowType, Table


@jax.jit
def delayed(sums, ones):
    return jnp.where((ones @ ones @ ones).sum() > 0, sums, 0)


def test_a_slow_device_gets_each_steps_own_gradients_while_the_steps_grow(monkeypatch):
    ones = jnp.ones((600, 600))
    monkeypatch.setattr(
        working_set, "add_gradients", lambda sums, *rest: add_gradients(delayed(sums, ones), *rest)
    )
    count, dtype = 20_000, np.dtype(np.float32)
    table = Table("t", count, {PARAMETERS: RowType(dtype, (4,))}, Optimizer("sgd", {"lr": 1.0}))
    kernel = working_set.Kernel(table, *settings_for_step(table, {}), dtype, jax.devices("cpu")[0])
    for _ in range(3):  # In the first round, compiling gives the device time to catch up.
        arrays, expected = {PARAMETERS: np.zeros((count, 4), dtype)}, np.zeros((count, 4), dtype)
        rows = working_set.WorkingSet(kernel, count)
        rows.load(arrays)
        for step, size in enumerate([10, 9000, count]):
            places, gradients = np.arange(size), np.full((size, 4), 100**step, dtype)
            rows.step(np.full(size, step), places, [(places, MemoryRows(gradients))])
            expected[:size] -= gradients
        rows.store(arrays)
        np.testing.assert_array_equal(arrays[PARAMETERS], expected)
