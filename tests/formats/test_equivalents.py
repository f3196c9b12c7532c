"""Equivalent rules, judged by training on under both with embtool's kernels."""

import jax.numpy as jnp
import numpy as np
import pytest

from embtool.engine.source import SourceTable
from embtool.formats.checkpoints.equivalents import EQUIVALENCES
from embtool.kernels.optimizers import all_rules, settings_for_step
from embtool.rows.readers import MemoryRows
from embtool.tables.table import Optimizer
from tests.support import random_rows

RMSPROP = {"lr": 0.3, "rho": 0.8, "momentum": 0.6, "epsilon": 0.1}
VARIANTS = [
    *(
        Optimizer(name, {**RMSPROP, "epsilon_inside_sqrt": root, "lr_inside_momentum": inside})
        for name in ("rmsprop", "centered_rmsprop")
        for root in (True, False)
        for inside in (True, False)
    ),
    Optimizer("adagrad_momentum", {"lr": 0.3, "beta2": 0.8, "momentum": 0.6, "epsilon": 0.1}),
    *(
        Optimizer("ftrl", {"lr": 0.3, "l1": 0.1, "multiply_linear_by_lr": on})
        for on in (True, False)
    ),
    Optimizer("adagrad", {"lr": 0.3}),
    Optimizer("proximal_adagrad", {"lr": 0.3}),
]


def trained(table):
    rule, settings = settings_for_step(table.spec, {})
    slots = {name: jnp.asarray(reader.slice(0, 4)) for name, reader in table.readers.items()}
    parameters = slots.pop("parameters")
    for step in range(3):
        parameters, slots = rule.apply(
            parameters, slots, jnp.asarray(random_rows(4, 3, 10 + step)), settings, step
        )
    return np.asarray(parameters)


@pytest.mark.parametrize(
    "way", EQUIVALENCES, ids=lambda way: f"{way.source.rule}-{way.target.rule}"
)
def test_training_goes_on_alike_just_where_it_is_said_to(way):
    optimizers = [item for item in VARIANTS if way.source.covers(item)]
    assert optimizers
    for optimizer in optimizers:
        names = ("parameters", *all_rules()[optimizer.name].slots)
        readers = {name: MemoryRows(abs(random_rows(4, 3, n))) for n, name in enumerate(names)}
        table = SourceTable.of("t", readers, optimizer=optimizer)
        converted = way.applied(table)
        assert way.target.covers(converted.spec.optimizer)
        assert np.allclose(trained(converted), trained(table), atol=1e-5) == way.is_exact
