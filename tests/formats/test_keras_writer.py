"""Writing Keras models back. test_keras_oracle.py has Keras itself load them."""

import json
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.formats.test_keras import ITEM, KERNEL, USER, held, save_layers
from tests.support import FIXTURES, arrays_of, assert_same_bits, files_under, random_rows

STATE = [random_rows(*item.shape, seed=9) for item in (USER, ITEM, KERNEL)]
LAYERS = {
    "layers/embedding": ("user", USER),
    "layers/embedding_1": ("item", ITEM),
    "layers/dense": ("head", KERNEL),
    "layers/dropout": ("noise",),
    "layers/mask": ("mask", np.array([True, False]), np.zeros((0, 3), np.int8)),
    "optimizer": ("adagrad", np.int32(7), np.float32(0.5), *STATE),
}
STACK = np.arange(16 * 8, dtype=np.float32).reshape(16, 8)


def datasets(path):
    found = {}

    def note(key, item):
        found[key] = (item[...].tolist() if hasattr(item, "shape") else None), dict(item.attrs)

    with h5py.File(path) as file:
        file.visititems(note)
    return found


def save_shards(stem, *shards):
    """Each shard is a mapping from keys to values."""
    weight_map = {}
    for number, arrays in enumerate(shards):
        with h5py.File(name := f"{stem}_{number:05d}.weights.h5", "w") as file:
            for key, values in arrays.items():
                file[key] = values
        for group in {key.rpartition("/")[0] for key in arrays}:
            weight_map.setdefault(f"/{group}", []).append(Path(name).name)
    Path(f"{stem}.weights.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.fixture
def model():
    save_layers("m.weights.h5", LAYERS)
    layer = {"name": "user", "input_dim": 13, "output_dim": 4}
    with zipfile.ZipFile("m.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("config.json", json.dumps({"layers": [layer]}))
        archive.writestr("assets/lookup/vocabulary.txt", "a\nb\n")
        archive.writestr("assets/empty", "")
        archive.write("m.weights.h5", "model.weights.h5")


@pytest.fixture
def stacked():
    shutil.copytree(FIXTURES / "keras_rs", ".", dirs_exist_ok=True)
    return dict(np.load("listed.npz"))


def test_a_model_comes_back_whole_through_a_set(cli, model):
    cli("load t.emb m.keras --table user --rename user=people")
    assert not cli("store t.emb new.keras").err
    with zipfile.ZipFile("new.keras") as new, zipfile.ZipFile("m.keras") as old:
        assert new.namelist() == old.namelist()
        assert all(new.read(name) == old.read(name) for name in old.namelist()[:-1])
        assert datasets(new.extract("model.weights.h5")) == datasets("m.weights.h5")


def test_the_optimizers_variables_are_slots_and_its_counter_is_the_step(cli, model):
    assert_same_bits(arrays_of("m.weights.h5", "item")["accumulators"], STATE[1])
    cli("load t.emb m.weights.h5")
    np.savez("g.npz", ids=[1], grads=np.ones((1, 4), np.float32))
    cli("update t.emb g.npz --table item --lr 1")
    cli("store t.emb new.weights.h5 --format keras")
    with h5py.File("new.weights.h5") as file:
        assert file["optimizer/vars/0"][()] == 8
        np.testing.assert_array_equal(file["optimizer/vars/3"][1], STATE[1][1] + 1)


def test_tables_loaded_one_by_one_take_their_slots_along(cli, model):
    cli("load t.emb m.weights.h5 --table user")
    cli("load t.emb m.weights.h5 --table item")
    cli("resize t.emb --table item --rows 5 --force")
    assert "build its layer" in cli("store t.emb new.weights.h5 --format keras").err
    assert_same_bits(arrays_of("new.weights.h5", "item")["accumulators"], STATE[1][:5])


def test_state_that_cannot_be_matched_is_refused_once_rows_move_unless_it_is_named(cli):
    layers = {"a_embedding": ("a", USER), "b_embedding": ("b", -USER)}
    optimizer = ("adagrad", np.int32(7), np.float32(0.5), 2 * USER, 3 * USER)
    save_layers("m.weights.h5", {**layers, "optimizer": optimizer})
    assert list(arrays_of("m.weights.h5", "a")) == ["parameters"]
    cli("load t.emb m.weights.h5")
    cli("resize t.emb --table a --rows 5 --force")
    cli.fails("store t.emb new.weights.h5 --format keras", "optimizer/vars/2", "--slot")
    cli.fails("load u.emb m.weights.h5 --slot accumulators=optimizer/vars/3", "--table")
    cli("load u.emb m.weights.h5 --table a --slot accumulators=optimizer/vars/3")
    cli("resize u.emb --rows 5 --force")
    cli("store u.emb new.weights.h5 --format keras --carry optimizer/vars/2 --carry b_embedding/*")
    with h5py.File("new.weights.h5") as file:
        assert_same_bits(file["optimizer/vars/3"][...], 3 * USER[:5])


def test_slots_that_are_told_apart_by_order_alone_get_a_warning(cli, model):
    layers = {"layers/embedding": ("a", USER), "layers/embedding_1": ("b", -USER)}
    optimizer = ("adagrad", np.int32(7), np.float32(0.5), 2 * USER, 3 * USER, KERNEL)
    layers |= {"layers/dense": ("head", KERNEL), "optimizer": optimizer}
    save_layers("same.weights.h5", layers)
    assert "share a shape" in cli("load t.emb same.weights.h5 --table a").err
    assert "share a shape" not in cli("load u.emb m.weights.h5").err
    named = cli("load v.emb same.weights.h5 --table a --slot accumulators=optimizer/vars/3")
    assert "share a shape" not in named.err
    assert_same_bits(arrays_of("v.emb", "a")["accumulators"], 3 * USER)


def test_a_slot_that_was_dropped_starts_afresh(cli, model):
    assert "initial values" in cli("store m.keras new.keras --no-slots").err
    assert_same_bits(arrays_of("new.keras", "user")["accumulators"], np.full_like(USER, 0.1))


def test_what_keras_could_not_load_is_refused(cli, model, stacked):
    np.save("plain.npy", USER)
    cli.fails("store plain.npy new.keras", "--like")
    cli.fails("store m.weights.h5 new.keras", "config", ".weights.h5")
    cli.fails("store m.keras new.h5 --format keras", ".weights.h5")
    cli("load t.emb m.keras")
    cli("load t.emb plain.npy")
    cli.fails("store t.emb new.keras", "no layer for table 'plain'")
    cli.fails("store t.emb new.keras --table user", "without its tables item")
    old = "reshard listed.keras new.keras --source-layout v6e-4"
    cli.fails(f"{old} --shards 4", "--topology")
    cli.fails(f"{old} --topology v5p-8 --table geo", "without its tables")
    cli.fails(f"{old} --topology v5p-8 --table day", "not picked")
    assert not list(Path().glob("*new*"))


def test_only_a_name_of_keras_keeps_the_form(cli, model, stacked):
    cli("store m.keras own.weights.h5")
    assert cli.json("inspect own.weights.h5")["format"] == "h5"
    cli("reshard listed.keras t.emb --source-layout v6e-4 --topology v5p-8")
    assert cli.json("inspect t.emb")["format"] != "keras"


@pytest.mark.parametrize("name", ["new.keras", "new.weights.h5", "new.weights.json"])
def test_a_resharded_model_records_its_slice(cli, stacked, name):
    cli(f"reshard listed.keras {name} --source-layout v6e-4 --topology v5p-16 --memory 16M")
    assert cli.json(f"inspect {name}")["layout"]["topology"] == "v5p-16"
    assert_same_bits(held(cli, name), stacked)


@pytest.mark.parametrize(("topology", "shards"), [("v6e-4", 8), ("v6e-16", 32)])
def test_a_table_of_many_blocks_is_sharded_by_id(cli, topology, shards):
    """From 4 shards, 8 are read in place, and 32 are regrouped in scratch."""
    stack = random_rows(80_128, 16)
    save_layers("m.weights.h5", {"tables": ("e", stack, np.float32(3))})
    table = {"name": "a", "vocabulary_size": 80_101, "embedding_dim": 16}
    Path("spec.json").write_text(json.dumps({"tables": [table]}))
    flags = f"--spec spec.json --source-layout mod:4 --topology {topology} --memory 16M"
    cli(f"reshard m.weights.h5 new.weights.h5 {flags}")
    ids = np.arange(80_101)
    with h5py.File("new.weights.h5") as file:
        found = file["tables/vars/0"][...].reshape(shards, -1, 16)[ids % shards, ids // shards]
    assert_same_bits(found, stack.reshape(4, -1, 16)[ids % 4, ids // 4])


@pytest.mark.oracle
def test_each_form_goes_to_a_bucket_and_back(cli, stacked, gs):
    for name in ("new.keras", "new.weights.h5", "new.weights.json", "folder/"):
        flags = "--format keras --source-layout v6e-4 --topology v5p-16"
        cli(f"store listed.keras {gs}/{name} {flags}")
        assert_same_bits(held(cli, f"{gs}/{name}"), stacked)


def test_the_config_follows_the_stacks_and_the_batch_size(cli, stacked):
    flags = "--source-layout v6e-4 --topology v5p-8 --stack auto --batch-size 64"
    cli(f"reshard listed.keras new.keras {flags}")
    with zipfile.ZipFile("new.keras") as archive:
        layer = json.loads(archive.read("config.json"))["config"]["embedding"]["config"]
    assert layer["table_stacking"] == "auto"
    assert layer["feature_configs"]["a"]["output_shape"] == [64, 8]


def test_accumulated_gradients_of_a_stack_are_not_left_behind(cli):
    optimizer = ("SGD", np.int32(7), np.float32(0.5), STACK, np.float32(0))
    save_layers("m.weights.h5", {"tables": ("e", STACK, np.float32(3)), "optimizer": optimizer})
    table = {"name": "a", "vocabulary_size": 5, "embedding_dim": 2}
    Path("spec.json").write_text(json.dumps({"tables": [table]}))
    flags = "--spec spec.json --source-layout mod:2 --topology v6e-4"
    cli.fails(f"reshard m.weights.h5 new.weights.h5 {flags}", "optimizer/vars/2")


def test_sharded_weights_are_read_by_their_index_or_its_folder(cli):
    Path("model").mkdir()
    save_shards("model/s", {"layers/embedding/vars/0": USER}, {"layers/dense/vars/0": KERNEL})
    for name in ("model/s.weights.json", "model", "model/s_00000.weights.h5"):
        assert_same_bits(arrays_of(name)["parameters"], USER)
    cli("store model copy --format keras")
    assert [path.name for path in sorted(files_under("copy"))] == sorted(
        path.name for path in files_under("model")
    )
    shutil.copy("model/s_00000.weights.h5", "model/s_00001.weights.h5")
    cli.fails("inspect model", "s_00001.weights.h5", "same save")
    Path("model/s_00001.weights.h5").unlink()
    cli.fails("inspect model", "lacks s_00001.weights.h5")
    Path("model/s.weights.json").write_text('{"weight_map": {"/vars": "../m.weights.h5"}}')
    cli.fails("inspect model", "cannot name a file")


def test_a_whole_file_may_be_numbered_like_a_shard(cli):
    optimizer = ("adagrad", np.int32(7), np.float32(0.5), -STACK)
    layers = {"": ("model",), "embedding": ("user", STACK), "optimizer": optimizer}
    save_layers("epoch_00012.weights.h5", layers)
    found = arrays_of("epoch_00012.weights.h5")
    assert_same_bits(found, {"parameters": STACK, "accumulators": -STACK})


@pytest.mark.parametrize("has_index", [True, False])
def test_a_lone_shard_of_sparsecore_weights_is_refused(cli, has_index):
    tail = {"embedding/vars/1": -STACK, "embedding/vars/2": np.float32(3)}
    save_shards("s", {"embedding/vars/0": STACK}, tail)
    if not has_index:
        Path("s.weights.json").unlink()
    table = {"name": "a", "vocabulary_size": 5, "embedding_dim": 2}
    Path("spec.json").write_text(json.dumps({"tables": [table]}))
    for flags in ("", "--table embedding/vars/0", "--spec spec.json --source-layout mod:2"):
        cli.fails(f"lookup s_00000.weights.h5 0 {flags}", ".weights.json")
        cli.fails(f"lookup s_00001.weights.h5 0 {flags}", ".weights.json")


def save_trained(path, optimizer, kernels, seed):
    """A table and square kernels, under an optimizer with two slots."""
    weights = [USER, *(random_rows(4, 4, seed + number) for number in range(kernels))]
    shapes = [weight.shape for weight in weights for _ in range(2)]
    state = [random_rows(*shape, seed + 9 + number) for number, shape in enumerate(shapes)]
    layers = {f"layers/dense_{n}": (f"d{n}", kernel) for n, kernel in enumerate(weights[1:])}
    layers["layers/embedding"] = ("user", USER)
    save_layers(path, layers | {"optimizer": (optimizer, np.int32(7), np.float32(0.5), *state)})
    return datasets(path)


@pytest.mark.parametrize(
    ("optimizer", "kernels", "is_alike"),
    [("adam", 1, True), ("ftrl", 1, False), ("adam", 2, False)],
)
def test_dense_source_takes_numbered_state_only_from_the_same_list(
    cli, optimizer, kernels, is_alike
):
    old = save_trained("old.weights.h5", optimizer, kernels, seed=20)
    fresh = save_trained("fresh.weights.h5", "adam", 1, seed=50)
    said = cli("store old.weights.h5 new.weights.h5 --like fresh.weights.h5 --dense source").err
    assert ("by number" in said) != is_alike
    new = datasets("new.weights.h5")
    assert new["layers/dense_0/vars/0"] == old["layers/dense_0/vars/0"]
    for key in ("optimizer/vars/4", "optimizer/vars/5"):
        assert new[key] == (old if is_alike else fresh)[key]


def test_numbered_slots_go_only_among_equally_many(cli):
    fresh = save_trained("fresh.weights.h5", "mine", 1, seed=50)
    np.savez("user.npz", parameters=USER, slot_0=USER)
    reply = cli.json("store user.npz new.weights.h5 --like fresh.weights.h5")
    assert reply["matched"][0]["slots"] == "kept"
    assert datasets("new.weights.h5") == fresh


def test_state_that_was_not_matched_is_not_reported_as_copied(cli):
    layers = {name: (name, USER) for name in ("user", "item")}
    state = ("adagrad", np.int32(7), np.float32(0.5), USER, USER)
    save_layers("m.weights.h5", layers | {"optimizer": state})
    reply = cli.json("store m.weights.h5 new.weights.h5 --like m.weights.h5 --table user")
    assert reply["matched"][0]["slots"] == "kept"
    assert "optimizer/vars/2" in reply["warnings"][0]


def test_a_table_in_the_place_of_a_dropped_one_counts_as_moved_rows(cli):
    layers = {name: (name, USER) for name in ("user", "item")}
    state = ("adagrad", np.int32(7), np.float32(0.5), USER, USER)
    save_layers("m.weights.h5", layers | {"optimizer": state})
    cli("load t.emb m.weights.h5 --table user --table item")
    cli("drop t.emb --table user")
    store = "store t.emb new.weights.h5 --format keras"
    assert "moved" not in cli.fails(store, "without its tables")
    np.save("user.npy", USER[::-1])
    cli("load t.emb user.npy")
    cli.fails(store, "have moved", "optimizer/vars/2")
    cli(f"{store} --carry 'optimizer/*'")


def test_a_fresh_mean_of_squares_starts_at_zero_as_in_keras(cli):
    optimizer = ("rmsprop", np.int32(7), np.float32(0.5), USER, USER)
    save_layers("m.weights.h5", {"layers/embedding": ("user", USER), "optimizer": optimizer})
    own = {"name": "rmsprop", "learning_rate": 0.5, "momentum": 0.9}
    config = {"compile_config": {"optimizer": {"class_name": "RMSprop", "config": own}}}
    with zipfile.ZipFile("m.keras", "w") as archive:
        archive.writestr("config.json", json.dumps(config))
        archive.write("m.weights.h5", "model.weights.h5")
    cli("store m.keras new.keras --no-slots")
    zeros = np.zeros_like(USER)
    assert_same_bits(arrays_of("new.keras"), {"parameters": USER, "ms": zeros, "mom": zeros})


def test_a_table_that_must_be_picked_goes_back_with_its_slots(cli):
    optimizer = ("adagrad", np.int32(7), np.float32(0.5), 2 * USER, KERNEL)
    layers = {"layers/lookup": ("user", USER), "layers/dense": ("head", KERNEL)}
    save_layers("m.weights.h5", layers | {"optimizer": optimizer})
    cli("store m.weights.h5 new.weights.h5 --format keras --table user")
    assert datasets("new.weights.h5") == datasets("m.weights.h5")


def test_a_step_that_the_counter_cannot_hold_is_refused(cli, model):
    cli.fails(f"store m.keras new.keras --like m.keras --step {2**31}", "does not fit", "int32")
