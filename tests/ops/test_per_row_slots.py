"""A slot with one value a row, or one for each block of columns, through the commands."""

from pathlib import Path

import numpy as np
import pytest

import embtool
from embtool.kernels.optimizers import all_rules, defaults_of
from tests.support import arrays_of, assert_same_bits, random_rows
from tests.support.update_model import random_steps, stepped

ROWS, DIM, RULE = 9, 12, "partial_rowwise_adam"


@pytest.fixture(params=[(), (3,)], ids=["row", "blocks"])
def arrays(request, cli):
    velocities = np.random.default_rng(2).random((ROWS, *request.param), np.float32)
    found = {"parameters": random_rows(ROWS, DIM), "momenta": random_rows(ROWS, DIM, 1)}
    np.savez("t.npz", **found, velocities=velocities)
    Path("old.txt").write_text("\n".join("abcdefghi"))
    said = cli("load t.emb t.npz --topology v6e-4").err
    assert f"gets {RULE} from its slots" in said
    return {**found, "velocities": velocities}


def test_sparse_and_dense_steps_follow_the_model(cli, arrays):
    ids, grads = random_steps(ROWS, DIM, steps=2, count=ROWS)
    ids[1] = np.arange(ROWS)
    embtool.update("t.emb", [{"ids": ids[0], "grads": grads[0]}, {"grads": grads[1]}], lr=0.01)
    found = arrays_of("t.emb")
    for name, values in stepped(RULE, defaults_of(all_rules()[RULE]), arrays, ids, grads).items():
        np.testing.assert_allclose(found[name], values, rtol=1e-4, atol=1e-6, strict=True)


def test_they_move_with_their_rows(cli, arrays):
    Path("new.txt").write_text("i\nnew\na\n")
    for command in (
        "remap t.emb --old-keys old.txt --new-keys new.txt",
        "reshard t.emb --shards 2",
        "verify t.emb",
    ):
        cli(command)
    expected = arrays["velocities"][[8, 0, 0]]
    expected[1] = 0
    assert_same_bits(arrays_of("t.emb")["velocities"], expected)
    cli("resize t.emb --rows 2 --force")
    assert_same_bits(arrays_of("t.emb")["velocities"], expected[:2])


@pytest.mark.parametrize("name", ["o.h5", "o.npz", "o.safetensors", "o.parquet"])
def test_they_are_stored_and_read_back(cli, arrays, name):
    cli(f"store t.emb {name}")
    assert_same_bits(arrays_of(name), arrays)


def test_they_are_shown_and_sharded(cli, arrays):
    for command in ("inspect t.emb --stats", "lookup t.emb 1 --slots", "report t.emb r.html"):
        cli(command)
    cli("shard t.emb shards")
    cli("diff t.emb shards")
    assert_same_bits(arrays_of("shards"), arrays)
