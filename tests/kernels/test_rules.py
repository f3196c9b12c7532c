"""One suite over all rules. A new rule joins it by having a function in `update_model`."""

import numpy as np
import pytest

import embtool
from embtool.kernels.optimizers import all_rules, defaults_of, rule_for_slots
from embtool.tables.table import RowType, Table
from tests.support import ROOT, arrays_of, assert_same_bits, files_under
from tests.support.update_model import random_steps, stepped

ROWS, DIM = 20, 4
IDS, GRADS = random_steps(ROWS, DIM, steps=5, count=16)
# Large enough that a term in the wrong place shows.
TELLING = {"lr": 0.1, "epsilon": 0.05, "momentum": 0.6, "l1": 0.3, "l2": 0.2, "beta": 0.4}
TELLING |= {"beta1": 0.7, "beta2": 0.8, "max_lr_multiplier": 1.3}
COMMON = {"clip_gradient_min": -0.5, "clip_gradient_max": 1.0, "weight_decay": 0.1}
COMMON |= {"clip_weight_min": -0.2, "clip_weight_max": 0.3}
RULES = pytest.mark.parametrize("name", all_rules())


def check_against_model(name, **given):
    defaults = defaults_of(all_rules()[name])
    settings = defaults | {key: TELLING[key] for key in defaults.keys() & TELLING.keys()} | given
    embtool.create("t.emb", [f"t:{ROWS}:{DIM}"], optimizer=name, settings=settings)
    before = arrays_of("t.emb")
    embtool.update("t.emb", {"ids": IDS, "grads": GRADS})
    after = arrays_of("t.emb")
    for array, values in stepped(name, settings, before, IDS, GRADS).items():
        np.testing.assert_allclose(after[array], values, rtol=2e-5, atol=2e-6, err_msg=array)
    return before, after


def test_each_module_gives_the_rule_of_its_name():
    modules = {path.stem for path in ROOT.glob("embtool/kernels/rules/[!_]*.py")}
    assert set(all_rules()) == modules >= {"sgd", "adam"}


@RULES
def test_touched_rows_follow_the_model_and_others_keep_their_bits(name):
    before, after = check_against_model(name)
    idle = np.setdiff1d(np.arange(ROWS), IDS)
    assert len(idle) >= 3
    for array in before:
        assert_same_bits(after[array][idle], before[array][idle])
    for slot, values in after.items():
        assert (values.min() >= 0) == (slot in all_rules()[name].nonnegative)
    assert embtool.inspect("t.emb").tables["t"].step == len(IDS)


@RULES
def test_a_zero_gradient_on_new_rows_leaves_them_finite(name):
    embtool.create("t.emb", [f"t:{ROWS}:{DIM}"], optimizer=name)
    assert embtool.update("t.emb", {"ids": [1], "grads": np.zeros((1, DIM))}).committed
    assert all(np.isfinite(values).all() for values in arrays_of("t.emb").values())


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "adam" else pytest.mark.slow) for name in all_rules()],
)
def test_clipping_and_decay_wrap_every_rule(name):
    check_against_model(name, **COMMON)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("adam", {"bias_correction": "moments"}),
        ("adagrad", {"epsilon_inside_sqrt": True}),
        ("rmsprop", {"epsilon_inside_sqrt": False, "lr_inside_momentum": False}),
        ("rmsprop", {"lazy": False}),
        ("sgd", {"weight_decay": 0.5, "multiply_weight_decay_by_lr": True}),
    ],
)
def test_variants(name, given):
    check_against_model(name, **given)


@pytest.mark.parametrize(
    ("flags", "correction"),
    [
        ("", "step_size"),
        ("--set sum_inside_sqrt=false", "none"),
        ("--set sum_inside_sqrt=true --set bias_correction=moments", "moments"),
    ],
)
def test_the_tpu_setting_of_adam_implies_no_bias_correction(cli, flags, correction):
    cli(f"create t.emb t:4:4 --optimizer adam {flags}")
    (table,) = cli.json("inspect t.emb")["tables"]
    assert table["optimizer"]["settings"]["bias_correction"] == correction


def test_rows_widened_as_for_a_tpu_step_alike(monkeypatch):
    monkeypatch.setattr("embtool.kernels.working_set._WIDTH_MULTIPLES", {"cpu": 128})
    check_against_model("adam")


def test_settings_hold_for_one_run_and_a_bound_can_be_lifted(cli):
    cli("create t.emb t:2:4 --optimizer sgd --init zeros --set lr=1 --set clip_weight_min=-1")
    np.savez("g.npz", ids=[0], grads=np.ones((1, 4)))
    cli("update t.emb g.npz --lr 3 --set clip_weight_min=none")
    assert arrays_of("t.emb")["parameters"][0, 0] == -3
    cli("update t.emb g.npz")
    assert arrays_of("t.emb")["parameters"][0, 0] == -1


def test_slots_that_the_rule_does_not_know_move_unchanged(cli):
    seen = np.arange(6) + 2**60
    np.savez("t.npz", parameters=np.zeros((6, 4), np.float32), seen=seen)
    cli("load t.emb t.npz --optimizer sgd")
    embtool.update("t.emb", [{"ids": [4], "grads": np.ones((1, 4))}, {"grads": np.ones((6, 4))}])
    assert_same_bits(arrays_of("t.emb")["seen"], seen)


def test_slots_name_a_rule_only_where_that_is_no_guess():
    def named(dim=4, **shapes):
        arrays = {"parameters": (dim,), **shapes}
        table = Table("t", 1, {key: RowType(np.dtype("f4"), it) for key, it in arrays.items()})
        return getattr(rule_for_slots(table), "name", None)

    assert named(mom=(4,), ms=(4,)) == "rmsprop"
    assert named(accumulators=(4,)) == named(1, accumulators=(1,)) == "adagrad"
    assert named(accumulators=()) == named(accumulators=(2,)) == "rowwise_adagrad"
    assert named(momenta=(4,), velocities=()) == "partial_rowwise_adam"
    assert named() is named(accumulators=(3,)) is None


def test_a_step_may_not_spoil_a_row_but_may_touch_a_spoiled_one(cli):
    np.save("t.npy", np.array([[0, 0, 0, 0], [np.nan, 0, 0, 0]], np.float32))
    cli("load t.emb t.npy --optimizer adagrad --set initial_accumulators=0")
    before = files_under("t.emb")
    np.savez("zero.npz", ids=[0], grads=np.zeros((1, 4)))
    cli.fails("update t.emb zero.npz", "NaN", "'parameters'", "id 0")
    assert files_under("t.emb") == before
    np.savez("one.npz", ids=[0, 1], grads=np.ones((2, 4)))
    assert cli.json("update t.emb one.npz")["committed"]
