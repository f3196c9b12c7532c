"""Keras files. fixtures/keras_rs was saved by keras-rs: see oracles/keras_rs_models.py."""

import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.support import FIXTURES, ROOT, arrays_of, assert_same_bits, peer_python, random_rows

USER, ITEM, KERNEL = random_rows(13, 4), random_rows(11, 4, 1), random_rows(4, 2, 2)
BOTH = {"user/parameters": USER, "item/parameters": ITEM}


def held(cli, source):
    cli(f"store {source} held.npz --force")
    return dict(np.load("held.npz"))


def save_layers(path, layers, **options):
    """Keras 3's layout: each group with its layer's name and variables."""
    with h5py.File(path, "w") as file:
        for group, (name, *variables) in layers.items():
            file.create_group(f"{group}/vars").attrs["name"] = name
            for number, values in enumerate(variables):
                file.create_dataset(f"{group}/vars/{number}", data=values, **options)


@pytest.fixture
def weights():
    layers = {
        "layers/embedding": ("user", USER),
        "layers/embedding_1": ("item", ITEM),
        "layers/dense": ("head", KERNEL, KERNEL[0]),
    }
    save_layers("model.weights.h5", layers)
    save_layers("packed.h5", layers, compression="gzip")


@pytest.fixture
def sparsecore():
    shutil.copytree(FIXTURES / "keras_rs", ".", dirs_exist_ok=True)
    with zipfile.ZipFile("listed.keras") as archive:
        archive.extractall()


@pytest.mark.oracle
def test_what_real_keras_saved_is_read(cli):
    script = ROOT / "tests" / "oracles" / "keras_models.py"
    done = subprocess.run([peer_python("tensorflow"), script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    suffixes = {"subclassed": [".keras", ".weights.h5"]}
    suffixes["functional"] = [*suffixes["subclassed"], ".h5", "_folder"]
    for model, some in suffixes.items():
        for suffix in some:
            assert_same_bits(
                held(cli, f"{model}{suffix} --no-slots"), dict(np.load(f"{model}.npz"))
            )


def test_embedding_layers_go_by_their_names(cli, weights):
    assert cli.json("inspect model.weights.h5")["format"] == "keras"
    assert not cli("load t.emb model.weights.h5").err
    assert_same_bits(held(cli, "t.emb"), BOTH)


@pytest.mark.parametrize(
    ("key", "values"), [("layers/embedding/vars/0", USER), ("layers/dense/vars/0", KERNEL)]
)
def test_any_matrix_can_be_picked_by_its_key(cli, weights, key, values):
    cli(f"store model.weights.h5 plain.h5 --table {key}")
    assert list(held(cli, "plain.h5")) == [f"{key}/parameters"]
    assert_same_bits(arrays_of("model.weights.h5", key)["parameters"], values)


@pytest.mark.parametrize("member", ["model.weights.h5", "packed.h5"])
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_weights_are_read_inside_an_archive(cli, weights, member, compression):
    with zipfile.ZipFile("m.keras", "w", compression) as archive:
        archive.write(member, "model.weights.h5")
    assert_same_bits(held(cli, "m.keras"), BOTH)


def test_a_damaged_archive_is_refused(cli, weights):
    with zipfile.ZipFile("m.keras", "w") as archive:
        archive.write("model.weights.h5")
    whole = Path("m.keras").read_bytes()
    Path("m.keras").write_bytes(whole.replace(USER.tobytes(), (-USER).tobytes()))
    cli.fails("load t.emb m.keras", "CRC")
    Path("m.keras").write_bytes(whole[:-30])
    cli.fails("load t.emb m.keras", "cut short")


def test_keras_2_names_its_weights(cli):
    with h5py.File("old.h5", "w") as file:
        file.attrs["keras_version"] = "2.15.0"
        file["model_weights/user/user_1/embeddings:0"] = USER
        file["model_weights/tower/item/embeddings:0"] = ITEM
        file["model_weights/head/head/kernel:0"] = KERNEL
        file["optimizer_weights/Adam/m/user/embeddings:0"] = USER * 2
    assert_same_bits(held(cli, "old.h5"), BOTH)


def test_unclear_layers_are_left_to_the_user(cli):
    layers = {"a": ("user", USER), "b": ("user", ITEM), "c": ("item", ITEM)}
    save_layers("m.h5", layers | {"embedding": ("small", USER.astype(np.int8), USER[:, 0])})
    cli.fails("load t.emb m.h5", "--table", "a/vars/0 [13, 4]", "item [11, 4]")
    assert "quantized" in cli("load t.emb m.h5 --table item").err


@pytest.mark.parametrize("stacking", ["auto", "listed"])
def test_sparsecore_weights_are_unstacked(cli, sparsecore, stacking):
    cli(f"load t.emb {stacking}.keras --source-layout v6e-4")
    assert_same_bits(held(cli, "t.emb"), dict(np.load(f"{stacking}.npz")))
    tables = {table["name"]: table for table in cli.json("inspect t.emb")["tables"]}
    settings = tables["brand"]["optimizer"]["settings"]
    assert (settings["lr"], settings["beta1"], settings["bias_correction"]) == (
        0.5,
        0.75,
        "moments",
    )
    assert tables["geo"]["step"] == 12


def short_spec(**fields):
    shapes = [("geo", 70, 5, "adagrad"), ("user", 13, 8, "adagrad"), ("item", 20, 6, "adagrad")]
    shapes += [("brand", 9, 12, "adam"), ("zone", 11, 2, "ftrl")]
    keys = ("name", "vocabulary_size", "embedding_dim", "optimizer")
    tables = [dict(zip(keys, shape, strict=True)) for shape in shapes]
    Path("spec.json").write_text(json.dumps({"tables": tables, **fields}))
    return "model.weights.h5 --spec spec.json --source-layout v6e-4"


def test_bare_weights_take_their_tables_from_a_spec(cli, sparsecore):
    expected = dict(np.load("listed.npz"))
    assert_same_bits(held(cli, short_spec(table_stacking=["item", "geo"])), expected)
    with_config = "model.weights.h5 --spec config.json --source-layout v6e-4"
    assert_same_bits(held(cli, with_config), expected)
    assert_same_bits(arrays_of("model.weights.h5", "day")["parameters"], expected["day/parameters"])


def test_slots_are_counted_where_the_shapes_allow(cli):
    stack = np.arange(16 * 8, dtype=np.float32).reshape(16, 8)
    save_layers("m.h5", {"layers/distributed_embedding": ("e", stack, -stack, np.float32(3))})
    table = {"name": "a", "vocabulary_size": 5, "embedding_dim": 2}
    Path("spec.json").write_text(json.dumps({"tables": [table]}))
    rows = stack[[0, 8, 1, 9, 2], :2]
    found = arrays_of("m.h5", spec="spec.json", source_layout="mod:2")
    assert_same_bits(found, {"parameters": rows, "slot_0": -rows})

    save_layers("m.h5", {"layers/distributed_embedding": ("e", *[stack] * 4, np.float32(3))})
    spec = {"tables": [table, table | {"name": "b"}], "table_stacking": None}
    Path("spec.json").write_text(json.dumps(spec))
    cli.fails("inspect m.h5 --spec spec.json --source-layout mod:2", "optimizer")


def test_sparsecore_weights_are_never_guessed_at(cli, sparsecore):
    cli.fails("inspect listed.keras", "--source-layout")
    cli.fails("inspect listed.keras --table embedding/vars/0", "--source-layout")
    cli.fails("inspect listed.keras --source-layout mod:8", "topology", "item, geo")
    cli.fails("inspect listed.keras --source-layout v5p-16", "32 SparseCores", "[64, 16]")
    cli.fails("inspect model.weights.h5 --source-layout v6e-4", "--spec")
    cli.fails(f"inspect {short_spec()}", "table_stacking")
    cli.fails(f"inspect {short_spec(table_stacking=None)}", "Check --source-layout and --spec")
    cli.fails(f"inspect {short_spec(table_stacking=['itm'])}", "Did you mean 'item'")
    cli.fails(f"inspect {short_spec(table_stacking=7)}", "config")
    cli.fails(f"inspect {short_spec(table_stacking=['item', 'geo'], rotation=1)}", "rotation")
    cli.fails(f"inspect {short_spec(tables=[{'name': 'a'}])}", "vocabulary_size")
