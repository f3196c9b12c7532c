"""TensorFlow checkpoints through the command line. The fixtures were saved by TensorFlow."""

import functools
import json
import os
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import embtool
from embtool.engine.group import ALONE
from embtool.formats.checkpoints.tensorflow.bundle import Bundle
from embtool.storage import fs
from embtool.storage.inputs import locate
from tests.support import (
    FIXTURES,
    arrays_of,
    assert_same_bits,
    files_under,
    in_group,
    peak_memory,
    random_rows,
)

VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
V1_SPEC = {"user": {"layout": "div"}, "item": {"layout": "div"}, "tag": {"layout": "mod"}}


@pytest.fixture(autouse=True)
def checkpoints(in_scratch_directory):
    for folder in (FIXTURES / "tensorflow").iterdir():
        shutil.copytree(folder, folder.name.removeprefix("ckpt_"))
    write_spec(V1_SPEC, "v1.json")


def write_spec(tables, name="spec.json"):
    Path(name).write_text(json.dumps({"tables": tables}))


def expected(flavour, *tables):
    arrays = np.load(f"{flavour}/expected.npz")
    return {key: arrays[key] for key in arrays if not tables or key.rpartition("/")[0] in tables}


def held(cli, source):
    cli(f"store {source} held.npz --force")
    return dict(np.load("held.npz"))


def variables(prefix):
    return Bundle(locate(prefix)).variables


def stored_bytes(prefix):
    """Each variable's shape and slices, with their bytes and checksums."""
    bundle = Bundle(locate(prefix))
    return {
        key: [
            (
                item.dtype,
                item.shape,
                piece.extents,
                piece.checksum,
                blob.slice(0, blob.rows).tobytes(),
            )
            for piece, blob in zip(item.slices, bundle.stored(item), strict=True)
        ]
        for key, item in bundle.variables.items()
    }


def flags(flavour):
    return "--spec v1.json" if flavour == "v1" else ""


def described(cli, source):
    return {table["name"]: table for table in cli.json(f"inspect {source}")["tables"]}


@pytest.mark.parametrize("flavour", ["v1", "v2", "v2_serving", "v3", "maxshard"])
def test_fixtures_load_to_what_tensorflow_held(cli, flavour):
    cli(f"load t.emb {flavour}/ckpt {flags(flavour)} --memory 4KiB")
    assert_same_bits(held(cli, "t.emb"), expected(flavour))


@pytest.mark.parametrize("flavour", ["v1", "v2", "v2_serving", "v3"])
def test_a_set_gives_back_the_variables_that_tensorflow_saved(cli, flavour):
    cli(f"load t.emb {flavour} {flags(flavour)}")
    cli("store t.emb back --format tf")
    assert stored_bytes("back") == stored_bytes(f"{flavour}/ckpt")


@pytest.mark.parametrize("flavour", ["v1", "v2", "v3", "maxshard"])
@pytest.mark.parametrize("layout", ["--shards 1", "--shards 6 --hosts 3", "--topology v6e-16"])
def test_reshard_keeps_keys_and_rows(cli, flavour, layout):
    reply = cli.json(f"reshard {flavour}/ckpt new {flags(flavour)} {layout} --memory 8KiB")
    assert reply["layout"]["strategy"] == ("sparsecore" if flavour == "v3" else "div")
    assert variables("new").keys() == variables(f"{flavour}/ckpt").keys()
    assert_same_bits(held(cli, "new --source-layout div"), expected(flavour))


@pytest.mark.parametrize("flavour", ["v3", "maxshard"])
def test_lookup_gathers_scattered_rows(flavour):
    table, ids = ("geo", [129, 3, 64, 3]) if flavour == "v3" else ("table", [5, 0, 3])
    found = embtool.lookup(flavour, ids, pick=embtool.Pick(tables=[table]))
    assert_same_bits(found.arrays["parameters"], expected(flavour)[f"{table}/parameters"][ids])


def test_a_partitioned_v1_table_needs_its_layout(cli):
    cli.fails("load t.emb v1", "--source-layout", "tag (3 shards)")
    cli.fails("load t.emb v1 --source-layout v5p-8", "--source-layout")
    cli.fails("load t.emb v1 --table tag --source-layout mod:4", "3 shards", "says 4")
    assert_same_bits(held(cli, "v1 --table tag --source-layout mod:3"), expected("v1", "tag"))
    both = "v1 --table user --table item --source-layout div"
    assert_same_bits(held(cli, both), expected("v1", "user", "item"))


def test_mod_order_is_written_with_a_warning(cli):
    np.save("t.npy", rows := random_rows(11, 2))
    assert "does not record" in cli("store t.npy out.ckpt --shards 3 --strategy mod").err
    as_stored = arrays_of("out.ckpt", source_layout="div")["parameters"]
    assert_same_bits(as_stored, np.concatenate([rows[0::3], rows[1::3], rows[2::3]]))
    assert "came in mod order" in cli("reshard v1 new --spec v1.json --shards 2").err
    cli.fails("reshard v2 other --shards 2 --strategy mod", "scramble")


def test_optimizers_come_with_their_frameworks_variants(cli):
    tables = described(cli, "v1 --spec v1.json") | described(cli, "v3 --table wide")
    assert tables["user"]["optimizer"] == {"name": "rmsprop", "settings": {}}
    assert tables["item"]["optimizer"] == {"name": "rmsprop", "settings": {"initial_ms": 0}}
    assert tables["tag"]["optimizer"] is None
    adam = {"bias_correction": "none", "sum_inside_sqrt": True, "epsilon": 1e-7}
    assert tables["wide"]["optimizer"] == {"name": "adam", "settings": adam}


@pytest.mark.parametrize(
    ("optimizer", "keys"),
    [
        ("rmsprop", {"ms": "RMSProp/ms", "mom": "RMSProp/mom"}),
        ("centered_rmsprop", {"ms": "RMSProp", "mg": "RMSProp_1", "mom": "RMSProp_2"}),
        ("adam", {"momenta": "Adam/m", "velocities": "Adam/v"}),
        ("ftrl", {"accumulators": "Ftrl", "linears": "Ftrl_1"}),
        ("proximal_adagrad", {"accumulators": "ProximalAdagrad"}),
        (None, {"v": "ProximalYogi", "m": "ProximalYogi_1"}),
        (None, {"hits": "hits"}),
    ],
)
def test_a_table_from_elsewhere_gets_tpuestimators_names(cli, optimizer, keys):
    arrays = {name: random_rows(9, 3, seed) for seed, name in enumerate(["parameters", *keys])}
    np.savez("ads.npz", **arrays)
    cli("load t.emb ads.npz" + (f" --optimizer {optimizer}" if optimizer else ""))
    cli("store t.emb out --format tf")
    assert set(variables("out")) == {"ads", "global_step", *(f"ads/{key}" for key in keys.values())}
    bundle = Bundle(locate("out"))
    for slot, key in keys.items():
        assert_same_bits(bundle.rows(bundle.variables[f"ads/{key}"]).slice(0, 9), arrays[slot])
    assert_same_bits(arrays_of("out"), arrays)
    found = described(cli, "out")["ads"]["optimizer"]
    assert (found and found["name"]) == (optimizer or ("ProximalYogi" if "v" in keys else None))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float64])
def test_dtypes_and_row_slots_keep_their_bits(cli, dtype):
    from safetensors.numpy import save_file

    arrays = {"parameters": random_rows(10, 3, dtype=dtype), "seen": np.arange(10)}
    save_file({f"t/{name}": array for name, array in arrays.items()}, "t.safetensors")
    cli("store t.safetensors out --format tf --shards 4 --strategy mod")
    assert_same_bits(arrays_of("out", source_layout="mod"), arrays)


def test_an_update_moves_the_step_counter(cli):
    cli("load t.emb v1 --table user --source-layout div")
    before = described(cli, "t.emb")["user"]["step"]
    np.savez("g.npz", ids=[[1], [2]], grads=np.ones((2, 1, 4), np.float32))
    cli("update t.emb g.npz --lr 0.1")
    cli("store t.emb out --format tf")
    assert described(cli, "out --source-layout div")["user"]["step"] == before + 2


def test_keys_follow_a_new_name_or_optimizer(cli):
    cli("store v1 one --format tf --source-layout div --table user --rename user=people")
    assert set(variables("one")) == {"people", "people/RMSProp", "people/RMSProp_1", "global_step"}
    cli("store v2 two --format tf --table user --rename user=a/b")
    assert f"embedding/a.Sb.Saccumulators{VALUE}" in variables("two")
    cli("create t.emb ads:5:2 --optimizer adagrad")
    cli("store t.emb three --format tf")
    cli("load u.emb three --optimizer proximal_adagrad")
    cli("store u.emb four --format tf")
    assert "ads/ProximalAdagrad" in variables("four")
    cli("create w.emb a:5:2 a/Adagrad:5:2 --optimizer adagrad")
    cli.fails("store w.emb five --format tf", "a/Adagrad", "--rename")


def test_dense_matrices_are_not_tables_but_travel(cli):
    cli("create t.emb ads:9:2 top/kernel:4:4 low/kernel:6:4 --optimizer adam")
    cli("configure t.emb --optimizer momentum")
    cli("store t.emb model --format tf --no-slots --shards 2")
    cli("load u.emb model --source-layout div --shards 3")
    assert list(described(cli, "u.emb")) == ["ads"]
    cli("store u.emb back --format tf")
    assert stored_bytes("back")["top/kernel"] == stored_bytes("model")["top/kernel"]
    assert list(described(cli, "back --table low/kernel --source-layout div")) == ["low/kernel"]


def test_a_spec_maps_keys_to_tables(cli):
    slots = {"velocities": "user/RMSProp", "momenta": "user/RMSProp_1"}
    write_spec({"people": {"key": "user", "slots": slots, "layout": "div"}})
    found, user = arrays_of("v1", spec="spec.json"), expected("v1")
    assert_same_bits(found["velocities"], user["user/ms"])
    assert described(cli, "v1 --spec spec.json")["people"]["optimizer"]["name"] == "adam"
    cli("reshard v1/ckpt new --spec spec.json --shards 2")
    assert variables("new").keys() == variables("v1/ckpt").keys()
    assert stored_bytes("new")["tag"] == stored_bytes("v1/ckpt")["tag"]


@pytest.mark.parametrize(
    ("tables", "word"),
    [
        ([], "must look like"),
        ({"usr": {}}, "Did you mean 'user'"),
        ({"user": {"layout": "round"}}, "unknown layout"),
        ({"user": {"slot": {}}}, "unknown field"),
        ({"user": {"slots": {"ms": "tag"}}}, "[11, 2]"),
        ({"user": {}, "again": {"key": "user"}}, "twice"),
        ({"global_step": {}}, "no matrix"),
    ],
)
def test_a_bad_spec_is_refused(cli, tables, word):
    write_spec(tables)
    cli.fails("inspect v1 --spec spec.json --source-layout div", word)


def test_a_table_can_be_picked_by_its_key(cli):
    for key in ("embedding/user", f"embedding/user{VALUE}"):
        assert_same_bits(arrays_of("v2", key)["parameters"], expected("v2")["user/parameters"])


def test_stacks_can_be_regrouped_or_taken_apart(cli):
    cli("reshard v3/ckpt none --stack none")
    assert f"embedding/geo.Saccumulators{VALUE}" in variables("none")
    cli("reshard none auto --stack auto")
    assert variables("auto").keys() == variables("v3/ckpt").keys()
    assert "taken apart" in cli("reshard v3/ckpt older --topology v3-32").err
    assert variables("older")[f"embedding/geo{VALUE}"].row_starts == [0, 33, 66, 98]
    for name in ("none", "auto", "older"):
        assert_same_bits(held(cli, name), expected("v3"))


def save_numbered(cli, *numbers):
    for number in numbers:
        np.save("t.npy", np.full((2, 2), number, np.float32))
        cli(f"store t.npy run/model.ckpt-{number} --format tf")


def test_every_way_to_name_a_checkpoint(cli):
    def value(source):
        return arrays_of(source)["parameters"][0, 0]

    save_numbered(cli, 9, 10, 200)
    os.remove("run/model.ckpt-200.index")
    assert [value(name) for name in ("run", "run@9", "run/model.ckpt", "run/model.ckpt@9")] == [
        10,
        9,
    ] * 2
    assert value("run/model.ckpt-9.index") == value("run/model.ckpt-9.data-00000-of-00001") == 9
    cli.fails("inspect run@200", "Did the save finish")
    cli.fails("inspect run@11", "no checkpoint @11", "model.ckpt-10")
    Path("run/checkpoint").write_text('model_checkpoint_path: "/elsewhere/model.ckpt-9"\n')
    assert value("run") == value("run/checkpoint") == 9
    assert cli.json("inspect run")["version"] == 9
    state = "# Edited.\r\nlater_field { a: 1 } model_checkpoint_path:\r\n'model.' \"ckpt\\0559\""
    Path("run/checkpoint").write_text(state, encoding="utf-16")
    assert value("run") == value("run/checkpoint") == 9
    Path("run/checkpoint").write_text('model_checkpoint_path: ".."\n')
    cli.fails("inspect run", "names no checkpoint")
    os.remove("run/checkpoint")
    cli("store t.npy run/best --format tf")
    cli.fails("inspect run", "several checkpoints", "best")
    cli("store t.npy export/variables/variables --format tf")
    assert value("export") == value("export/variables") == 200


@pytest.mark.parametrize("named", ["ckpts/model-1", "./ckpts/model-1", "/old/run/ckpts/model-1"])
def test_a_state_file_may_name_a_folder_below_it(cli, named):
    cli("reshard v2/ckpt run/ckpts/model-1 --shards 1")
    Path("run/checkpoint").write_text(f'model_checkpoint_path: "{named}"\n')
    assert_same_bits(held(cli, "run"), expected("v2"))


def test_dest_is_a_prefix_unless_a_directory_is_meant(cli):
    cli("reshard v2/ckpt v2/new --shards 4 --hosts 2")
    assert len(list(Path("v2").glob("new.*"))) == 3
    cli("reshard v2/ckpt slash/ --shards 2")
    os.mkdir("folder")
    cli("reshard v3 folder --shards 8")
    for name in ("slash", "folder"):
        assert sorted(os.listdir(name)) == ["checkpoint", "ckpt.data-00000-of-00001", "ckpt.index"]


def test_nothing_is_overwritten_without_force(cli):
    cli("reshard v2/ckpt out/new --shards 4 --hosts 2")
    before = files_under(".")
    cli.fails("reshard v2/ckpt out/new --shards 3", "--force")
    cli.fails("reshard out/new out/new --shards 3 --force", "overlaps")
    cli.fails("reshard out out --shards 3 --force", "overlaps")
    cli("reshard v2/ckpt out/other --shards 3 --dry-run")
    assert files_under(".") == before
    assert "new.data-00001-of-00002" in cli("reshard v2/ckpt out/new --shards 3 --force").err
    assert len(variables("out/new")[f"embedding/user{VALUE}"].slices) == 3


@pytest.mark.parametrize("failing", range(6))
def test_a_failed_replacement_leaves_the_old_checkpoint(cli, monkeypatch, failing):
    cli("reshard v2/ckpt out/new --shards 4 --hosts 2")
    before, calls = files_under("out"), iter(range(99))

    def failing_rename(rename, old, new):
        if next(calls) == failing:
            raise OSError(5, "Input/output error")
        rename(old, new)

    for name in ("rename", "rename_new"):
        monkeypatch.setattr(fs, name, functools.partial(failing_rename, getattr(fs, name)))
    cli("reshard v2/ckpt out/new --shards 2 --hosts 2 --force", code=4)
    assert files_under("out") == before


def test_damage_is_named_and_nothing_is_written(cli):
    piece = variables("v2/ckpt")[f"embedding/user{VALUE}"].slices[1]
    data = Path("v2/ckpt.data-00000-of-00001")
    whole = bytearray(data.read_bytes())
    whole[piece.offset] ^= 1
    data.write_bytes(whole)
    cli.fails("lookup v2 8 --table user", "CRC", "embedding/user", "rows 5 to 8")
    cli("lookup v2 0 --table user")
    cli.fails("reshard v2 new --shards 2", "CRC")
    assert not list(Path().glob("*new*"))
    assert "CRC" in cli.json("verify v2", code=1)["problems"][0]["message"]
    data.write_bytes(whole[:-1])
    cli.fails("inspect v2", "cut short")
    data.unlink()
    cli.fails("inspect v2", data.name, "missing")


@pytest.mark.parametrize("dest", ["new", "new/"])
@pytest.mark.parametrize(
    ("flavour", "layout"),
    [
        ("v1", {"shards": 6, "hosts": 3, "strategy": "mod"}),
        ("v2", {"shards": 4, "hosts": 4}),
        ("v3", {"topology": "v6e-16"}),
    ],
)
def test_several_processes_write_the_same_files(flavour, layout, dest):
    def reshard(folder, group):
        pick = embtool.Pick(spec="v1.json" if flavour == "v1" else None)
        run = embtool.Run(group=group, memory=8192)
        embtool.reshard(
            flavour, f"{folder}/{dest}", pick=pick, target=embtool.Target(**layout), run=run
        )

    reshard("one", ALONE)
    in_group(3, lambda group: reshard("three", group))
    one, three = (
        {path.name: data for path, data in files_under(at).items()} for at in ("one", "three")
    )
    assert three == one
    assert len(one) > 3


@pytest.mark.slow
def test_memory_does_not_grow_with_the_table(cli):
    cli("create t.emb ads:1500000:64 --init zeros")
    cli("store t.emb big --format tf --shards 2")
    layout = ("--shards", 7, "--strategy", "mod", "--memory", "32MiB")
    assert peak_memory("reshard", "big", "new", "--source-layout", "mod", *layout) < 160 << 20


def test_the_values_of_a_hash_table_do_not_pass_for_rows_by_id(cli):
    np.savez("t.npz", **{"user-values": random_rows(3, 2), "user-keys": random_rows(3, 1)})
    cli("store t.npz pair.ckpt --table user-values --table user-keys")
    cli("store t.npz lone.ckpt --table user-values")
    assert "'user-keys'" in cli("store pair.ckpt a.npy --table user-values").err
    assert cli("store lone.ckpt b.npy --table user-values").err == ""


def test_an_index_that_was_never_fetched_is_named(cli):
    Path("v2/ckpt.index").write_text("version https://git-lfs.github.com/spec/v1\n")
    cli.fails("inspect v2", "ckpt.index", "git lfs pull")
