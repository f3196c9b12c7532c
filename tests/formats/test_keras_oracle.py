"""Real Keras and keras-rs load what embtool writes, and find each row and slot in its place."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT, assert_same_bits, peer_python

pytestmark = pytest.mark.oracle
SUFFIXES = [".keras", ".weights.h5", ".weights.json"]


@pytest.fixture(scope="module")
def process():
    command = [peer_python("sparsecore"), ROOT / "tests" / "oracles" / "keras_trainers.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        yield process


@pytest.fixture
def keras(process):
    """Calls a function of oracles/keras_trainers.py, and returns the model's arrays."""

    def call(function, *arguments, **options):
        print(
            json.dumps([os.getcwd(), function, arguments, options]), file=process.stdin, flush=True
        )
        assert process.stdout.readline() == "done\n"
        return dict(np.load("state.npz"))

    return call


def test_keras_rs_moves_to_another_slice_in_each_form(cli, keras):
    saved = keras("save_stacked", [f"old{suffix}" for suffix in SUFFIXES], "mixed", 2)
    assert len(list(Path().glob("old_*.weights.h5"))) > 1
    for suffix in SUFFIXES:
        spec = "" if suffix == ".keras" else "--spec mixed.json"
        cli(f"reshard old{suffix} new{suffix} --source-layout v6e-4 --topology v5p-8 {spec}")
        assert_same_bits(keras("load_stacked", f"new{suffix}", "mixed", 4), saved)
    cli("reshard new.keras back.keras --topology v6e-4 --stack none")
    assert_same_bits(keras("load_stacked", "back.keras", "mixed", 2), saved)


@pytest.mark.parametrize(
    ("kind", "before", "after"), [("crowded", ["a_b"], []), ("scheduled", ["a_c"], ["a_c"])]
)
def test_keras_rs_finds_the_stacks_that_it_makes_on_the_new_slice(cli, keras, kind, before, after):
    saved = keras("save_stacked", ["old.keras"], kind, 4)
    cli("reshard old.keras new.weights.json --source-layout v5p-8 --topology v6e-4")
    for source, names in {
        "old.keras --source-layout v5p-8": before,
        "new.weights.json": after,
    }.items():
        assert [
            stack["name"] for stack in cli.json(f"inspect {source}")["layout"]["stacks"]
        ] == names
    assert_same_bits(keras("load_stacked", "new.weights.json", kind, 2), saved)


def test_a_keras_rs_table_grows(cli, keras):
    expected = keras("save_stacked", ["old.keras"], "mixed", 2)
    cli("load t.emb old.keras --source-layout v6e-4")
    cli("resize t.emb --table user --rows 200 --init zeros")
    cli("store t.emb new.keras")
    for array, value in {"user/parameters": 0, "user/accumulators": 0.1}.items():
        expected[array] = np.pad(expected[array], ((0, 187), (0, 0)), constant_values=value)
    assert_same_bits(keras("load_stacked", "new.keras", "mixed", 2), expected)


@pytest.mark.parametrize(
    ("suffix", "optimizer", "dtype"),
    [
        (".keras", "rmsprop", "float32"),
        (".weights.h5", "adam", "bfloat16"),
        (".weights.json", "adam", "float32"),
        ("_folder", "scaled", "float32"),
    ],
)
def test_a_keras_model_survives_remap_and_resize(cli, keras, suffix, optimizer, dtype):
    expected = keras("save_plain", [f"old{suffix}"], optimizer, 5, dtype=dtype)
    Path("before").write_text("".join(f"k{row}\n" for row in range(20)))
    Path("after").write_text("".join(f"k{row}\n" for row in reversed(range(20))))
    cli(f"load t.emb old{suffix}")
    cli("resize t.emb --table user --rows 20 --init zeros")
    cli("remap t.emb --table user --old-keys before --new-keys after")
    cli(f"store t.emb new{suffix} --format keras")
    for key in [key for key in expected if key.startswith("user/")]:
        value = 0.1 if key == "user/accumulators" else 0
        expected[key] = np.pad(expected[key], ((0, 7), (0, 0)), constant_values=value)[::-1]
    found = keras("load_plain", f"new{suffix}", optimizer, rows=20, dtype=dtype)
    assert_same_bits(found, expected)


def test_a_keras_model_is_a_template(cli, keras):
    source = keras("save_plain", ["trained.weights.h5"], "adam", 5)
    template = keras("save_plain", ["fresh.keras"], "adam", 0, rows=20)
    cli("store trained.weights.h5 new.keras --like fresh.keras --table user --step 9")
    for key in [key for key in template if key.startswith("user/")]:
        template[key][:13] = source[key]
    template["step"][...] = 9
    assert_same_bits(keras("load_plain", "new.keras", "adam"), template)
    cli("store trained.weights.h5 dense.keras --like fresh.keras --dense source")
    found = keras("load_plain", "dense.keras", "adam")
    assert_same_bits(found["kernel"], source["kernel"])
    assert found["step"] == 0


def test_a_keras_rs_model_is_a_template(cli, keras):
    source = keras("save_stacked", ["trained.keras"], "mixed", 2)
    keras("save_stacked", ["fresh.weights.h5"], "mixed", 4)
    cli(
        "store trained.keras new.weights.h5 --source-layout v6e-4 --step 3 "
        "--like fresh.weights.h5 --like-layout v5p-8 --like-spec mixed.json"
    )
    source["step"][...] = 3
    assert_same_bits(keras("load_stacked", "new.weights.h5", "mixed", 4), source)
