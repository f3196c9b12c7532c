"""`--slot SLOT=KEY` means the same in each checkpoint that has a plain array for each table."""

from dataclasses import dataclass

import numpy as np
import pytest

import embtool
from tests.formats.test_keras import save_layers
from tests.formats.test_torch import save as save_torch
from tests.support import arrays_of, assert_same_bits, random_rows

ROWS, AVERAGE, STATE, OTHER = (random_rows(5, 4, seed) for seed in range(4))
ITEMS = random_rows(7, 4)


@dataclass(frozen=True)
class Saved:
    """A checkpoint with three matrices that look like tables, and two that do not."""

    path: str
    format: str
    user: str
    item: str
    average: str
    average_key: str
    state_key: str
    other_key: str


@pytest.fixture(params=["keras", "torch"])
def saved(request):
    tables = {"user_embedding": ROWS, "mean_embedding": AVERAGE, "item_embedding": ITEMS}
    if request.param == "keras":
        layers = {name: (name, rows) for name, rows in tables.items()}
        save_layers("m.weights.h5", layers | {"state": ("state", STATE, OTHER)})
        names = ("user_embedding", "item_embedding", "mean_embedding")
        keys = ("mean_embedding/vars/0", "state/vars/0", "state/vars/1")
        return Saved("m.weights.h5", "keras", *names, *keys)
    weights = {f"{name}.weight": rows for name, rows in tables.items()}
    save_torch("m.pt", weights | {"state": STATE, "other": OTHER})
    names = ("user_embedding.weight", "item_embedding.weight", "mean_embedding.weight")
    return Saved("m.pt", "torch", *names, "mean_embedding.weight", "state", "other")


def test_a_matrix_that_is_named_as_a_slot_is_no_table_too(cli, saved):
    slot = f"--slot average={saved.average_key}"
    cli(f"load t.emb {saved.path} {slot}")
    assert sorted(embtool.inspect("t.emb").tables) == [saved.item, saved.user]
    cli(f"resize t.emb --table {saved.user} --rows 3 --force")
    carry = f"--carry {saved.state_key} --carry {saved.other_key}"
    cli(f"store t.emb new{saved.path} --format {saved.format} {carry}")
    assert_same_bits(arrays_of(f"new{saved.path}", saved.average), {"parameters": AVERAGE[:3]})
    both = f"--table {saved.user} --table {saved.average}"
    cli.fails(f"load u.emb {saved.path} {both} {slot}", "both a slot and the table")


def test_two_arrays_cannot_be_one_slot_of_a_table(cli, saved):
    slots = f"--slot seen={saved.state_key} --slot seen={saved.other_key}"
    cli.fails(f"load t.emb {saved.path} --table {saved.user} {slots}", "cannot both be 'seen'")


def test_a_slot_that_the_sets_checkpoint_has_no_place_for_is_not_left_behind(cli, saved):
    cli(f"load t.emb {saved.path} --table {saved.item}")
    cli(f"load t.emb {saved.path} --table {saved.user} --slot seen={saved.state_key}")
    cli(f"resize t.emb --table {saved.user} --rows 3 --force")
    carry = f"--carry {saved.average_key} --carry {saved.other_key}"
    store = f"store t.emb new{saved.path} --format {saved.format} {carry}"
    cli.fails(store, "have moved", saved.state_key)


def test_the_array_that_a_named_slot_displaces_is_carried(cli):
    layers = {"layers/embedding": ("a", ROWS), "layers/embedding_1": ("b", AVERAGE)}
    optimizer = ("adagrad", np.int32(7), np.float32(0.5), STATE, OTHER, ITEMS)
    layers |= {"layers/dense": ("head", ITEMS), "optimizer": optimizer}
    save_layers("m.weights.h5", layers)
    cli("load t.emb m.weights.h5 --table a --slot accumulators=optimizer/vars/3")
    cli("load t.emb m.weights.h5 --table b --slot accumulators=optimizer/vars/2")
    cli("resize t.emb --table b --rows 3 --force")
    cli.fails("store t.emb new.weights.h5 --format keras", "have moved", "optimizer/vars/2")
