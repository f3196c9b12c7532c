"""Per-row slots and zero accumulators on their way to a TPU, and back."""

from pathlib import Path

import jax
import numpy as np
import pytest

import embtool
from embtool.engine.source import SourceTable
from embtool.formats.checkpoints import tpu_slots
from embtool.ops.move.like.slots import slots_for
from embtool.rows.readers import MemoryRows
from embtool.tables.table import Optimizer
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
@pytest.mark.parametrize("blocks", [1, 3])
def test_row_wise_adagrad_becomes_adagrad_without_a_zero(cli, how, blocks):
    expected = torchrec_table(cli, blocks)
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


@pytest.mark.parametrize("how", [f"--format orbax {SLICE}", "--format tf"])
def test_a_trainers_own_zeros_keep_their_bits(cli, monkeypatch, how):
    cli(f"create t.emb t:{ROWS}:{DIM} --optimizer adagrad --set initial_accumulators=0")
    with monkeypatch.context() as patch:  # As a trainer would save them.
        patch.setattr(tpu_slots, "_LEAST", 0)
        cli(f"store t.emb saved/ {how}")
    assert not arrays_of("saved")["accumulators"].any()
    assert "stay as they were saved" in cli("reshard saved new/ --topology v6e-4").err
    cli("load own.emb saved")
    cli(f"store own.emb back/ {how}")
    for output in ("new", "back"):
        cli(f"diff t.emb {output} --source-layout div")
    cli("load own.emb t.emb --replace")
    assert "raised to 1e-16" in cli(f"store own.emb replaced/ {how}").err
    assert arrays_of("replaced")["accumulators"].all()


def test_no_padding_is_zero(cli):
    torchrec_table(cli)
    cli(f"store rows.emb jax --format orbax {SLICE}")
    chunks = [it for it in Path("jax").rglob("*/*") if "accumulator" in str(it) and it.is_file()]
    values = np.concatenate([np.fromfile(it, "f4") for it in chunks if it.name[0].isdigit()])
    assert values.size > ROWS * 16
    assert values.min() > 0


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


def test_blocks_of_columns_are_not_padded_as_if_they_were_columns(cli):
    torchrec_table(cli, 3)
    mesh, target = jax.sharding.Mesh(jax.devices()[:1], "x"), embtool.Target(shards=2)
    with pytest.raises(embtool.BadInput, match="3 blocks of columns"):
        embtool.to_mesh("rows.emb", mesh, target=target)


@pytest.mark.parametrize(
    ("shape", "expected"), [((), 2.5), ((2,), [1.5, 3.5]), ((3,), [1.25, 2.5, 3.75])]
)
def test_a_template_says_how_many_blocks_there_are(shape, expected):
    def table(name, values):
        rows = {"parameters": np.zeros((1, 12), "f4"), "accumulators": np.array([values], "f4")}
        readers = {array: MemoryRows(values) for array, values in rows.items()}
        return SourceTable.of("t", readers, optimizer=Optimizer(name))

    target = table("rowwise_adagrad", np.zeros(shape)).spec
    for source in (
        table("rowwise_adagrad", [1, 2, 3, 4]),
        table("adagrad", np.repeat([1, 2, 3, 4], 3)),
    ):
        slots, outcome = slots_for(source, target)
        assert outcome == "converted"
        np.testing.assert_allclose(slots["accumulators"].slice(0, 1), [expected])
