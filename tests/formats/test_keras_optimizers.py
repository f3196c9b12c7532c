"""Matching a Keras optimizer's flat list of variables to the weights that it trains."""

import pytest

from embtool.formats.checkpoints.keras_optimizers import Variable, match_optimizer
from embtool.tables.table import Optimizer

TABLE, KERNEL, BIAS = (10, 4), (4, 1), (1,)


def state_of(*shapes):
    """The counter and the learning rate come first, so the slots' keys start at 2."""
    return [Variable(str(number), shape) for number, shape in enumerate([(), (), *shapes])]


def twins(*places):
    return [Variable(name, TABLE, place=place) for name, place in zip("ab", places, strict=True)]


def test_a_class_and_its_config_give_the_rule_and_its_slots():
    weights = [Variable("k", KERNEL), Variable("t", TABLE)]
    config = {"learning_rate": 0.5, "beta_1": 0.8, "weight_decay": None}
    found = match_optimizer(state_of(TABLE, TABLE, KERNEL, KERNEL), weights, "Adam", config)
    assert found.slots["t"] == {"momenta": "2", "velocities": "3"}
    assert found.optimizer == Optimizer("adam", {"lazy": False, "lr": 0.5, "beta1": 0.8})
    assert found.counter == "0"


def test_adam_interleaves_its_slots_and_rmsprop_does_not():
    state = state_of(*[TABLE] * 4)
    adam = match_optimizer(state, twins(1, 0), "Adam", {})
    assert adam.slots["b"] == {"momenta": "2", "velocities": "3"}
    rmsprop = match_optimizer(state, twins(1, 0), "RMSprop", {"momentum": 0.9})
    assert rmsprop.slots["b"] == {"ms": "2", "mom": "4"}
    assert rmsprop.optimizer.name == "rmsprop"


def test_other_weights_show_the_blocks_of_an_unknown_optimizer():
    state = state_of(TABLE, TABLE, BIAS, TABLE, TABLE, BIAS)
    found = match_optimizer(state, [*twins(0, 1), Variable("bias", BIAS)])
    assert found.slots["b"] == {"slot_0": "3", "slot_1": "6"}
    assert found.optimizer is None


@pytest.mark.parametrize(
    ("slots", "places", "class_name"),
    [
        pytest.param(2, (None, None), "adagrad", id="the order is unknown"),
        pytest.param(1, (0, 1), "adagrad", id="either may be frozen"),
        pytest.param(2, (0, 1), "", id="one slot each, or two slots of either"),
        pytest.param(4, (0, 1), "", id="interleaved or not"),
    ],
)
def test_weights_of_one_shape_are_left_out_when_in_doubt(slots, places, class_name):
    found = match_optimizer(state_of(*[TABLE] * slots), twins(*places), class_name)
    assert (found.slots, found.optimizer) == ({}, None)


def test_knowing_that_no_weight_is_frozen_settles_the_count():
    found = match_optimizer(state_of(TABLE, TABLE), twins(0, 1), all_trained=True)
    assert found.slots == {"a": {"slot_0": "2"}, "b": {"slot_0": "3"}}


def test_paths_hold_over_the_order():
    weights = [Variable(name, TABLE, f"{name}/embeddings") for name in "ab"]
    state = [Variable("0", (), "adagrad/iteration")]
    state += [Variable("1", TABLE, "adagrad/b_embeddings_accumulator")]
    found = match_optimizer(state, weights)
    assert found.slots == {"b": {"accumulators": "1"}}
    assert found.optimizer == Optimizer("adagrad", {"epsilon_inside_sqrt": True})


@pytest.mark.parametrize(
    ("class_name", "config", "slots"),
    [
        ("SGD", {"momentum": 0.9}, ["momentum"]),
        ("SGD", None, ["slot_0"]),
        ("RMSprop", {}, ["ms"]),
        ("Adam", {"amsgrad": True}, ["momenta", "velocities", "velocity_hat"]),
        ("Nadam", {}, ["momentum", "velocity"]),
    ],
)
def test_slots_that_no_rule_steps_are_kept_without_an_optimizer(class_name, config, slots):
    state = state_of(*[TABLE] * len(slots))
    found = match_optimizer(state, [Variable("t", TABLE)], class_name, config)
    assert (list(found.slots["t"]), found.optimizer) == (slots, None)


def test_a_factored_optimizer_gives_up_only_its_matrices():
    found = match_optimizer(state_of((10,), (4,), TABLE), [Variable("t", TABLE)], "Adafactor")
    assert found.slots == {"t": {"slot_0": "4"}}
