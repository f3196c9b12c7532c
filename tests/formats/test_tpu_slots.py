"""Per-row slots and zero accumulators on their way to a TPU, and back."""

from pathlib import Path

import jax
import numpy as np
import pytest

import embtool
from embtool.formats.checkpoints.tensorflow.bundle import Bundle
from embtool.formats.checkpoints.tensorflow.prefixes import find_prefix
from embtool.storage.inputs import locate
from tests.support import arrays_of, assert_same_bits, random_rows

ROWS, DIM = 11, 12
SLICE = "--topology v6e-1 --batch-size 8"


def torchrec_table(cli, blocks=1):
    """A set with row-wise Adagrad, whose first rows were never looked up."""
    state = abs(random_rows(ROWS, blocks, 1)) * (np.arange(ROWS) > 2)[:, None]
    np.savez("t.npz", parameters=random_rows(ROWS, DIM), accumulators=state.squeeze())
    cli("load rows.emb t.npz --table t --optimizer rowwise_adagrad")
    return np.maximum(state, np.float32(1e-16)).repeat(DIM // blocks, axis=1)


def template(cli, optimizer):
    cli(f"create fresh.emb t:{ROWS}:{DIM} --optimizer {optimizer} {SLICE}")
    cli("store fresh.emb fresh --format orbax")


@pytest.mark.parametrize("how", [f"--format orbax {SLICE}", "--like fresh", "--format tf"])
def test_row_wise_adagrad_becomes_adagrad_without_a_zero(cli, how):
    expected = torchrec_table(cli)
    template(cli, "adagrad")
    said = cli(f"store rows.emb out/ {how}").err
    assert "will train otherwise" in said
    assert "raised to 1e-16" in said
    assert embtool.inspect("out").tables["t"].optimizer.name == "adagrad"
    assert_same_bits(arrays_of("out")["accumulators"], expected)


def test_an_optimizer_with_an_epsilon_keeps_the_zeros(cli):
    expected = torchrec_table(cli)
    template(cli, "adagrad_momentum")
    assert "raised" not in cli("store rows.emb out/ --like fresh").err
    found = arrays_of("out")
    assert_same_bits(found["accumulators"], expected * (expected > 1e-16))
    assert not found["momenta"].any()


def test_no_padding_is_zero(cli):
    torchrec_table(cli)
    cli(f"store rows.emb jax --format orbax {SLICE}")
    chunks = [it for it in Path("jax").rglob("*/*") if "accumulator" in str(it) and it.is_file()]
    values = np.concatenate([np.fromfile(it, "f4") for it in chunks if it.name[0].isdigit()])
    assert values.size > ROWS * 16
    assert values.min() > 0

    cli(f"store rows.emb tf/ --format tf {SLICE}")
    bundle = Bundle(find_prefix(locate("tf"), None))
    (stack,) = (bundle.rows(it) for key, it in bundle.variables.items() if "accumulators" in key)
    assert stack.rows > ROWS
    assert stack.slice(0, stack.rows).min() > 0


@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "adagrad --set initial_accumulators=0"])
def test_no_zero_reaches_a_mesh(cli, optimizer):
    cli(f"create t.emb t:{ROWS}:{DIM} --optimizer {optimizer} {SLICE}")
    placed = embtool.to_mesh("t.emb", jax.sharding.Mesh(jax.devices()[:1], "x"))
    values = np.asarray(placed.arrays["t"]["accumulators"])
    assert len(values) > ROWS
    assert values.min() > 0


def test_configure_averages_in_float64_and_repeats(cli):
    state = np.array([[2.0**24, 1, 1, 2]], "f4")  # In float32, the ones would be lost.
    np.savez("t.npz", parameters=state, accumulators=state)
    cli("load t.emb t.npz --optimizer adagrad")
    assert "share the mean" in cli("configure t.emb --optimizer rowwise_adagrad").err
    assert arrays_of("t.emb")["accumulators"].tolist() == [2**22 + 1]
    cli("configure t.emb --optimizer adagrad")
    assert arrays_of("t.emb")["accumulators"].tolist() == [[2**22 + 1] * 4]
