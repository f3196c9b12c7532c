"""Equivalent rules, judged by training on under both with embtool's kernels."""

import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import embtool
from embtool.engine.source import SourceTable
from embtool.formats.checkpoints.equivalents import EQUIVALENCES
from embtool.formats.checkpoints.tensorflow.bundle import Bundle
from embtool.formats.checkpoints.tensorflow.prefixes import find_prefix
from embtool.kernels.optimizers import all_rules, settings_for_step
from embtool.rows.readers import MemoryRows
from embtool.storage.inputs import locate
from embtool.tables.table import Optimizer
from tests.support import FIXTURES, arrays_of, assert_same_bits, random_rows
from tests.support.orbax import AUTO, spec_values, unpack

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
    Optimizer("adagrad", {"lr": 0.3, "epsilon": 0.1, "epsilon_inside_sqrt": True}),
    Optimizer("adagrad", {"lr": 0.3, "epsilon": 0.1}),
    Optimizer("adagrad_momentum", {"lr": 0.3, "epsilon": 0.1}),
    *(Optimizer(name, {"lr": 0.3}) for name in ("rowwise_adagrad", "adam", "partial_rowwise_adam")),
]


def trained(table):
    rule, settings = settings_for_step(table.spec, {})
    slots = {name: jnp.asarray(it.slice(0, 4)).reshape(4, -1) for name, it in table.readers.items()}
    parameters = slots.pop("parameters")
    for step in range(3):
        parameters, slots = rule.apply(
            parameters,
            slots,
            jnp.asarray(random_rows(4, 6, 10 + step)),
            settings,
            jnp.float32(step),
        )
    return np.asarray(parameters)


@pytest.mark.parametrize(
    "way", EQUIVALENCES, ids=lambda way: f"{way.source.rule}-{way.target.rule}"
)
def test_training_goes_on_alike_just_where_it_is_said_to(way):
    optimizers = [item for item in VARIANTS if way.source.covers(item)]
    assert optimizers
    for optimizer in optimizers:
        rule = all_rules()[optimizer.name]
        readers = {
            name: MemoryRows(abs(random_rows(4, 2 if name in rule.per_row else 6, seed)))
            for seed, name in enumerate(("parameters", *rule.slots))
        }
        table = SourceTable.of("t", readers, optimizer=optimizer)
        converted = way.applied(table)
        assert way.target.covers(converted.spec.optimizer)
        assert np.allclose(trained(converted), trained(table), atol=1e-5) == way.is_exact


def test_another_optimizers_slots_are_not_loaded_in_silence(cli):
    np.savez("t.npz", **{name: np.ones((3, 2), "f4") for name in ("parameters", "ms", "mom")})
    said = cli("load adam.emb t.npz --optimizer adam").err
    assert "adam does not use the slots ms, mom, and momenta, velocities start" in said
    assert cli("load rmsprop.emb t.npz --optimizer rmsprop").err == ""
    cli("create adagrad.emb t:3:2 --optimizer adagrad")
    said = cli("load proximal.emb adagrad.emb --optimizer proximal_adagrad").err
    assert "takes over adagrad's slots accumulators" in said


def test_tables_with_different_schedules_are_not_stacked(cli):
    step = unpack(AUTO)
    spec = step / "embedding_spec" / "proto.pbtxt"
    tags = iter(["fast", "slow", "fast"])
    text = re.sub(
        r"learning_rate: \S+", lambda _: f'learning_rate_tag: "{next(tags)}"', spec.read_text()
    )
    spec.write_text(text)
    cli("load tagged.emb ckpt")
    for source in ("ckpt", "tagged.emb"):
        layout = "--topology v6e-8 --batch-size 64 --stack auto"
        cli(f"store {source} out --format orbax --force {layout}")
        (written,) = Path("out").iterdir()
        assert sorted(spec_values(written, "stack_name")) == ["a_c", "b"]
        assert spec_values(written, "learning_rate_tag") == ["fast", "fast", "slow"]


def test_a_table_that_replaces_another_keeps_to_its_checkpoints_rule(cli):
    """The long way round: into a stack of the library's, and back under TensorFlow's keys."""
    both = "--set lr=0.25 --set momentum=0.5"
    library = f"--optimizer adagrad_momentum --set beta2=0.9 --set initial_accumulators=1 {both}"
    cli(f"create new.emb user:9:4 geo:9:4 {library} --topology v6e-1 --stack auto --batch-size 8")
    cli("store new.emb fresh --format orbax")
    cli("load warm.emb fresh")
    old = f"{FIXTURES}/tensorflow/ckpt_v1 --table user --source-layout div"
    cli(f"load warm.emb {old} --replace {both}")
    for flags in ("", "--stack auto"):
        cli(f"store warm.emb warm --format orbax --force {flags}")
        assert [item.tables for item in embtool.inspect("warm").layout.stacks] == [("user", "geo")]
    cli(f"load back.emb {old}")
    cli("load back.emb warm --table user --replace")
    cli("store back.emb back/ --format tf")
    assert {"user/RMSProp", "user/RMSProp_1"} <= Bundle(
        find_prefix(locate("back"), None)
    ).variables.keys()
    expected = np.load(FIXTURES / "tensorflow" / "ckpt_v1" / "expected.npz")
    for array, values in arrays_of("back", "user", source_layout="div").items():
        assert_same_bits(values, expected[f"user/{array}"])
