"""Moving tables between trainers: what the other side cannot hold is converted or named."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support import FIXTURES, arrays_of, assert_same_bits
from tests.support.orbax import AUTO, spec_text, unpack

TO = {"orbax": "--format orbax --topology v6e-4", "tf": "--format tf"}


def store_new(cli, optimizer, settings, format):
    flags = " ".join(f"--set {item}" for item in settings.split())
    cli(f"create t.emb w:20:4 --optimizer {optimizer} {flags}")
    lines = cli(f"store t.emb out/ {TO[format]}").err.splitlines()
    return "\n".join(line for line in lines if "table 'w'" in line)


@pytest.mark.parametrize("format", TO)
@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        ("sgd", "clip_gradient_min=-1.0 clip_gradient_max=2.0"),
        ("rmsprop", "clip_weight_max=1.0 weight_decay=0.1"),
        ("rmsprop", "epsilon_inside_sqrt=false"),
        ("centered_rmsprop", "lr_inside_momentum=false weight_decay=0.1"),
        ("adagrad", "epsilon=0.001 update_slots=false lazy=false"),
        ("adam", "bias_correction=step_size lazy=false"),
        ("ftrl", "l2_shrinkage=0.1"),
    ],
)
def test_a_setting_that_does_not_arrive_is_named(cli, optimizer, settings, format):
    momentum = " momentum=0.5" * ("rmsprop" in optimizer)
    warned = store_new(cli, optimizer, settings + momentum, format)
    assert [item for item in settings.split() if item not in warned] == []


@pytest.mark.parametrize("format", TO)
def test_settings_that_are_switched_off_are_not_named(cli, format):
    settings = "clip_weight_max=none weight_decay=0 epsilon_inside_sqrt=true"
    assert store_new(cli, "adagrad", settings, format) == ""


def test_an_optimizer_that_tensorflow_lacks_is_named(cli):
    assert "no laprop" in store_new(cli, "laprop", "", "tf")
    cli(f"load v3.emb {FIXTURES}/tensorflow/ckpt_v3 --table wide")
    assert "has no" not in cli("store v3.emb same/ --format tf").err
    cli("configure v3.emb --set clip_weight_max=1")
    assert "train without clip_weight_max" in cli("store v3.emb clipped/ --format tf").err
    cli("configure v3.emb --optimizer rmsprop")
    assert "no rmsprop for v3" in cli("store v3.emb other/ --format tf").err


def test_momentum_without_the_learning_rate_goes_on_alike_in_tensorflow(cli):
    np.savez("g.npz", ids=[3, 7], grads=np.arange(8, dtype=np.float32).reshape(2, 4))
    settings = "--set lr=0.01 --set momentum=0.9"
    cli(f"create t.emb w:20:4 --optimizer rmsprop {settings} --set lr_inside_momentum=false")
    cli("update t.emb g.npz")
    cli("store t.emb out/ --format tf")
    cli(f"load back.emb out {settings}")
    for name in ("t.emb", "back.emb"):
        cli(f"update {name} g.npz")
    stayed, moved = (arrays_of(name, "w")["parameters"] for name in ("t.emb", "back.emb"))
    np.testing.assert_allclose(moved, stayed, atol=1e-6)


def test_unrecorded_settings_step_alike_after_a_move_to_orbax(cli):
    np.savez("g.npz", ids=[[3], [3]], grads=np.ones((2, 1, 4), np.float32))
    cli("create t.emb w:20:4 --optimizer adagrad_momentum")
    cli("store t.emb tf/ --format tf")
    cli(f"store tf orbax {TO['orbax']}")
    for name in ("tf", "orbax"):
        cli(f"load {name}.emb {name}")
        cli(f"update {name}.emb g.npz --lr 0.1")
    assert_same_bits(arrays_of("orbax.emb", "w"), arrays_of("tf.emb", "w"))


def test_dropping_the_momentum_of_a_tensorflow_checkpoint_is_said(cli):
    source = f"{FIXTURES}/tensorflow/ckpt_v1 --table user --source-layout div"
    warned = cli(f"store {source} out {TO['orbax']}").err
    assert "mom is written as zeros" in warned
    assert "only the tables go from tf to orbax" in warned


def test_rows_that_come_back_from_tensorflow_keep_their_features(cli):
    def features(step):
        return sorted(line for line in spec_text(step).splitlines() if "feature_name" in line)

    step = unpack(AUTO)
    assert "dense weights" in cli("store ckpt tf/ --format tf --shards 1").err
    cli("load t.emb ckpt")
    cli("load t.emb tf --replace")
    assert "dense weights" not in cli("store t.emb back --format orbax --stack keep").err
    assert features(next(Path("back").iterdir())) == features(step)
    cli("diff ckpt back")


def test_orbax_output_that_no_trainer_could_use_is_pointed_out(cli):
    shutil.copy(AUTO, "ckpt.tgz")
    cli.fails("reshard ckpt.tgz new.tgz --topology v5p-8 --stack keep", "archive")
    assert not Path("new.tgz").exists()
    line = "reshard ckpt.tgz new --topology v5p-8 --stack keep --force --batch-size"
    assert "batch of 100" in cli(f"{line} 100").err
    assert "batch of" not in cli(f"{line} 128").err
