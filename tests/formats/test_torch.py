"""PyTorch's files: those that it made itself, where they are at hand, and damaged ones."""

import json
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import embtool
from embtool.containers import pickles
from embtool.containers.pickles import Call, Global, Persistent
from embtool.formats.checkpoints.torch import saving, tensors
from embtool.ops.carried import carried_arrays
from embtool.ops.sources import open_source
from embtool.storage.blobs import MemoryBlob
from tests.support import ROOT, arrays_of, assert_same_bits, random_rows

DATA = ROOT.parent / "shared" / "data" / "torch"
MODELS = [
    *("rowwise_adagrad", "two_hosts", "sequences", "adagrad", "sgd", "fp16", "zch", "dtensor"),
    *("zstd", "param_groups", "safetensors", "huggingface", "rank_files", "adam"),
    "partial_rowwise_adam",
]


def sample(name):
    if not (DATA / name).exists():
        pytest.skip(f"the sample {name} is not on this machine")
    return DATA / name


def copy_of(model):
    shutil.copytree(sample(f"torchrec/{model}/checkpoint"), "ckpt", copy_function=shutil.copyfile)
    for path in (Path("ckpt"), *Path("ckpt").iterdir()):
        path.chmod(0o755)
    return Path("ckpt")


def values_of(array):
    reader = array.values()
    return reader.slice(0, reader.rows).reshape(array.shape)


def carried(source, *tables):
    arrays = carried_arrays(open_source(source, embtool.Pick(tables=tables)))
    return {key: values_of(array) for key, array in arrays.items()}


def assert_is_model(source, model):
    """Every table, slot and dense array against what TorchRec's ranks held."""
    config = json.loads(sample(f"torchrec/{model}/model.json").read_text())
    expected = dict(np.load(sample(f"torchrec/{model}/expected.npz")))
    specs = embtool.inspect(source).tables
    assert sorted(specs) == sorted(config["tables"])
    first = "momenta" if "adam" in config["optimizer"] else "accumulators"
    slots = {"weight": "parameters", "momentum1": first, "exp_avg_sq": "velocities"}
    for name, table in config["tables"].items():
        wanted = {
            slot: expected[key].T.copy()
            if key.endswith(per_block(expected, name))
            else expected[key]
            for state, slot in (slots | {"sum": "accumulators"}).items()
            if (key := f"{name}/{state}") in expected
        }
        assert_same_bits(arrays_of(source, name), wanted)
        rule = "adagrad" if table["sharding"] == "data_parallel" else config["optimizer"]
        assert (specs[name].optimizer.name if specs[name].optimizer else "sgd") == rule
    rest = carried(source)
    for key in (key for key in expected if key.startswith("dense/")):
        _, *path = key.split("/")
        own = ".".join(["optimizer.state" if path[1:] else "model", *path])
        assert_same_bits(rest[own], expected[key])


def per_block(expected, name):
    """The state that has a run of rows for each block of columns."""
    if f"{name}/column_offsets" not in expected:
        return ()
    return "exp_avg_sq" if f"{name}/exp_avg_sq" in expected else "momentum1"


@pytest.mark.parametrize("model", MODELS)
def test_torchrec_checkpoints_are_read_and_written_back(model):
    source = sample(f"torchrec/{model}/checkpoint")
    assert_is_model(source, model)
    embtool.store(source, "file.pt")
    embtool.store("file.pt", "again", format="dcp")
    assert_is_model("again", model)


@pytest.mark.parametrize("model", ["rowwise_adagrad", "adagrad", "zch"])
def test_all_else_is_carried_through_a_set(cli, model):
    source = sample(f"torchrec/{model}/checkpoint")
    cli(f"load t.emb {source} --shards 3")
    assert cli("store t.emb out --format dcp --memory 1M").err == ""
    assert_is_model("out", model)
    assert Path("out/model/.metadata").exists() == (model == "adagrad")


def test_managed_collision_gives_the_rows_their_raw_ids(cli):
    source, expected = (
        sample("torchrec/zch/checkpoint"),
        np.load(sample("torchrec/zch/expected.npz")),
    )
    rows = np.flatnonzero(expected["ids/raw_ids"] >= 0)
    found = embtool.lookup(source, keys=list(map(str, expected["ids/raw_ids"][rows])))
    assert_same_bits(found.arrays["parameters"], expected["ids/weight"][rows])
    cli(f"load t.emb {source}")
    keys = [
        f"unused#{row}" if raw < 0 else str(raw) for row, raw in enumerate(expected["ids/raw_ids"])
    ]
    Path("keys.txt").write_text("\n".join(reversed(keys)))
    cli("remap t.emb --new-keys keys.txt")
    cli.fails("store t.emb out --format dcp", "raw ids")


@pytest.mark.parametrize("version", ["torch_save", "torch_save_2.1"])
@pytest.mark.parametrize("name", ["zip.pt", "legacy.pt", "objects.pt", "dcp"])
def test_every_view_of_a_storage_is_read(version, name):
    source, expected = sample(f"{version}/{name}"), np.load(sample(f"{version}/expected.npz"))
    pick = embtool.Pick(tables=["views.half"])
    embtool.store(source, "again.pth", pick=pick)
    for path in (source, "again.pth"):
        found = carried(path, "views.half") | {
            "views.half": arrays_of(path, "views.half")["parameters"]
        }
        found["views.bfloat16"] = found["views.bfloat16"].astype(np.float32)
        wanted = {key.replace("/", "."): expected[key] for key in expected}
        assert_same_bits(found, {k: v for k, v in wanted.items() if name != "dcp" or "views" in k})


def test_adam_follows_a_plain_embedding():
    source, expected = sample("torch_save/zip.pt"), np.load(sample("torch_save/expected.npz"))
    name = "model.users.weight"
    keys = {"momenta": "optimizer/state/0/exp_avg", "velocities": "optimizer/state/0/exp_avg_sq"}
    keys["parameters"] = "model/users.weight"
    assert_same_bits(arrays_of(source, name), {slot: expected[key] for slot, key in keys.items()})
    spec = embtool.inspect(source, pick=embtool.Pick(tables=[name])).tables[name]
    settings = {"lr": 0.01, "epsilon": 1e-8, "beta1": 0.9, "beta2": 0.999}
    assert (spec.step, spec.optimizer.name) == (1, "adam")
    assert spec.optimizer.settings == settings | {"bias_correction": "moments", "lazy": False}


@given(st.data())
def test_any_strides_give_numpys_view(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=3)))
    strides = tuple(data.draw(st.sampled_from([0, 1, 2, 7, 40_000])) for _ in shape)
    items = np.arange(700_000, dtype=np.int32)
    expected = np.lib.stride_tricks.as_strided(items[5:], shape, [4 * step for step in strides])
    reader = tensors.view(MemoryBlob(items.data.cast("B"), "it"), "int32", shape, 5, strides).rows()
    start = data.draw(st.integers(0, shape[0] - 1))
    np.testing.assert_array_equal(reader.slice(start, shape[0]), expected[start:])


def save(path, tree, **changes):
    """`torch.save` for float32 arrays. `changes` replace parts of every tensor's record."""
    storages = []

    def spell(array):
        storages.append(array.astype(np.float32).tobytes())
        kind, key = Global("torch", "FloatStorage"), str(len(storages) - 1)
        strides = tuple(step // array.itemsize for step in array.strides)
        parts = {"offset": 0, "shape": array.shape, "strides": strides} | changes
        storage = Persistent(("storage", kind, key, "cuda:0", array.size))
        rebuild = Global("torch._utils", "_rebuild_tensor_v2")
        return Call(rebuild, (storage, *parts.values(), False, {}))

    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a/data.pkl", pickles.dump(tree, spell))
        for number, data in enumerate(storages):
            archive.writestr(f"a/data/{number}", data)


def trained(tables, **group):
    """A model of these tables, and Adagrad's `state_dict()`, which has only their numbers."""
    state = {n: {"step": np.array(4.0), "sum": it * it} for n, it in enumerate(tables.values())}
    groups = [{"lr": 0.5, "eps": 1e-10, "params": list(state), **group}]
    return {"model": tables, "optimizer": {"state": state, "param_groups": groups}}


def test_a_pickle_that_names_a_function_is_read_without_calling_it(cli):
    rows = random_rows(5, 4)
    save("t.pt", {"weight": rows, "other": Call(Global("os", "mkdir"), ("made",))})
    cli("load t.emb t.pt")
    cli("store t.emb again.pt")
    cli("store t.emb again --format dcp")
    assert_same_bits(arrays_of("again"), {"parameters": rows})
    assert not Path("made").exists()


def test_numbered_state_is_not_guessed_between_tables_of_one_shape(cli):
    tables = {"user_emb.weight": random_rows(5, 4), "item_emb.weight": random_rows(5, 4, 1)}
    save("t.pt", trained(tables))
    assert "--slot" in cli("load t.emb t.pt").err
    assert [spec.slots for spec in embtool.inspect("t.emb").tables.values()] == [(), ()]
    cli("resize t.emb --table model.user_emb.weight --rows 9")
    cli.fails("store t.emb out --format dcp", "optimizer.state.0.sum")

    item = tables["item_emb.weight"]
    expected = {"parameters": item, "accumulators": item * item}
    cli("load u.emb t.pt --table model.item_emb.weight --slot accumulators=optimizer.state.1.sum")
    assert_same_bits(arrays_of("u.emb"), expected)
    save("named.pt", trained(tables, param_names=list(tables)))
    assert_same_bits(arrays_of("named.pt", "model.item_emb.weight"), expected)


def test_sparse_state_is_not_left_behind_unnoticed(cli):
    size = Call(Global("torch", "Size"), ((5, 4),))
    parts = np.zeros((1, 2)), random_rows(2, 4), size
    sparse = Call(Global("torch._utils", "_rebuild_sparse_tensor"), (None, parts))
    save("t.pt", {"emb.weight": random_rows(5, 4), "momentum_buffer": sparse})
    cli("load t.emb t.pt")
    cli("resize t.emb --rows 9")
    cli.fails("store t.emb out.pt", "momentum_buffer")


def test_a_file_that_was_zipped_anew_is_read():
    save("t.pt", {"weight": (rows := random_rows(5, 4))})
    with zipfile.ZipFile("t.pt") as old, zipfile.ZipFile("u.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name))
    assert_same_bits(arrays_of("u.pt"), {"parameters": rows})


def test_an_update_reaches_tied_weights_the_state_and_the_counter(cli):
    rows = random_rows(5, 4)
    tree = trained({"embed.weight": rows})
    tree["model"]["head.weight"] = rows
    save("t.pt", tree)
    np.savez("g.npz", ids=[2], grads=np.ones((1, 4), np.float32))
    cli("load t.emb t.pt")
    cli("update t.emb g.npz")
    cli("store t.emb out.pt")
    sums = rows * rows + (np.arange(5) == 2)[:, None]
    rows[2] -= 0.5 / np.sqrt(sums[2])
    for name in ("model.embed.weight", "model.head.weight"):
        found = arrays_of("out.pt", name)
        np.testing.assert_allclose(found["parameters"], rows, 1e-6)
        np.testing.assert_allclose(found["accumulators"], sums, 1e-6)
    assert embtool.inspect("out.pt").tables["model.embed.weight"].step == 5


def test_a_copy_in_a_distributed_checkpoint_follows_its_table(cli):
    rows, zeros = random_rows(5, 4), np.zeros((3, 4), np.float32)
    others = {"other.weight": rows + 1, "embed_bias.weight": zeros, "gate.weight": zeros.copy()}
    save("t.pt", {"embed.weight": rows, "head.weight": rows, **others})
    cli("store t.pt ckpt --format dcp")
    assert cli("load t.emb ckpt").err.count("taken to be tied") == 1
    np.savez("g.npz", ids=[2], grads=np.ones((1, 4), np.float32))
    cli("configure t.emb --optimizer sgd")
    cli("update t.emb g.npz --table embed.weight --lr 1")
    cli("store t.emb out --format dcp")
    rows[2] -= 1
    for key, expected in {"embed.weight": rows, "head.weight": rows, **others}.items():
        assert_same_bits(arrays_of("out", key)["parameters"], expected)


def test_update_asks_for_what_torchrec_does_not_save(cli):
    key, rows = "embedding_bags.t.weight", random_rows(5, 4)
    np.savez("g.npz", ids=[2], grads=np.ones((1, 4), np.float32))
    state = {"t.momentum1": rows * 0}
    save("adagrad.pt", {key: rows, "state": {key: state}})
    cli("load a.emb adagrad.pt")
    cli.fails("update a.emb g.npz --lr 1", "no recorded epsilon")
    cli("update a.emb g.npz --lr 1 --set epsilon=1")
    assert_same_bits(arrays_of("a.emb")["parameters"][2], rows[2] - 0.5)
    save("adam.pt", {key: rows, "state": {key: state | {"t.exp_avg_sq": rows * 0}}})
    cli("load b.emb adam.pt")
    assert "no recorded step" in cli("update b.emb g.npz --lr 1").err


def test_rmsprop_needs_no_momentum_buffer(cli):
    tree = trained({"emb.weight": (rows := random_rows(5, 4))}, alpha=0.75, momentum=0)
    tree["optimizer"]["state"][0] = {"square_avg": rows * rows}
    save("t.pt", tree)
    np.savez("g.npz", ids=range(5), grads=np.ones((5, 4), np.float32))
    cli("load t.emb t.pt")
    cli("update t.emb g.npz")
    assert cli("store t.emb out.pt").err == ""
    expected = rows - 0.5 / np.sqrt(0.75 * rows * rows + 0.25)
    np.testing.assert_allclose(arrays_of("out.pt")["parameters"], expected, 1e-5)


@pytest.mark.oracle
@pytest.mark.parametrize("model", ["adagrad", "rowwise_adagrad"])
def test_a_checkpoint_goes_through_a_bucket(cli, monkeypatch, s3, model):
    monkeypatch.setattr(saving, "CHUNK_BYTES", 500)
    cli(f"store {sample(f'torchrec/{model}/checkpoint')} {s3}/ckpt --format dcp")
    cli(f"store {s3}/ckpt {s3}/model.pt")
    cli(f"store {s3}/model.pt back.pt")
    assert_is_model("back.pt", model)


def test_an_option_that_the_rule_lacks_keeps_update_from_running_unasked(cli):
    save("t.pt", trained({"emb.weight": random_rows(5, 4)}, weight_decay=0.1))
    assert "weight_decay" in cli("load t.emb t.pt").err
    np.savez("g.npz", ids=[2], grads=np.ones((1, 4), np.float32))
    cli.fails("update t.emb g.npz", "--lr")


@pytest.mark.parametrize("output", ["out.pt", "out --format dcp"])
def test_tables_from_elsewhere_keep_their_slots_and_settings(cli, monkeypatch, output):
    monkeypatch.setattr(saving, "CHUNK_BYTES", 1000)
    cli("create t.emb a.b:101:8 c:7:3 --optimizer adam --set beta1=0.5 --shards 3")
    cli(f"store t.emb {output} --memory 1M")
    path = output.split()[0]
    cli(f"diff t.emb {path}")
    assert embtool.inspect(path).tables == embtool.inspect("t.emb").tables
    assert "does not apply" in cli(f"reshard {path} copy --shards 2").err
    assert cli.json("inspect copy")["format"] == cli.json(f"inspect {path}")["format"]


def test_a_bare_tensor_is_named_after_its_file():
    save("words.pt", rows := random_rows(5, 4))
    assert_same_bits(arrays_of("words.pt", "words"), {"parameters": rows})


def test_like_keeps_the_templates_other_values_and_sets_its_counters(cli):
    template = sample("torchrec/adagrad/checkpoint")
    cli("create t.emb rw:30:8 --optimizer adagrad")
    cli(f"store t.emb out --like {template} --step 70")
    before, new = arrays_of(template, "rw"), arrays_of("t.emb")
    assert_same_bits(
        arrays_of("out", "rw"), {key: np.vstack([new[key], before[key][30:]]) for key in new}
    )
    assert_same_bits(arrays_of("out", "cw"), arrays_of(template, "cw"))
    steps = {key: np.array(70, np.float32) for key in carried(template) if key.endswith(".step")}
    assert_same_bits(carried("out"), carried(template) | steps)


def test_like_takes_dense_weights_from_the_source(cli):
    save("old.pt", {"emb.weight": random_rows(5, 4), "out.bias": np.arange(3.0)})
    save("new.pt", {"emb.weight": random_rows(6, 4, 1), "out.bias": np.zeros(3)})
    cli("store old.pt out.pt --like new.pt --dense source")
    assert carried("out.pt")["out.bias"].tolist() == [0, 1, 2]


def test_a_table_that_was_left_out_is_missed(cli):
    cli(f"load t.emb {sample('torchrec/adam/checkpoint')}")
    cli.fails("store t.emb out.pt --table rw", "without its tables cw, tw")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"offset": 1}, "beyond its storage"),
        ({"strides": (5, 1)}, "beyond its storage"),
        ({"strides": (-4, 1)}, "impossible"),
        ({"shape": (2**62, 4), "strides": (0, 1)}, "impossibly large"),
    ],
)
def test_a_view_must_lie_in_its_storage(cli, changes, words):
    save("t.pt", {"weight": random_rows(5, 4)}, **changes)
    cli.fails("inspect t.pt", "damaged", words)


def test_a_pickle_with_countless_paths_is_refused(cli, monkeypatch):
    monkeypatch.setattr("embtool.formats.checkpoints.torch.trees._MOST_NODES", 1000)
    tree = {"weight": random_rows(5, 4)}
    for _ in range(60):
        tree = {"a": tree, "b": tree}
    save("t.pt", tree)
    cli.fails("inspect t.pt", "too many keys")


@pytest.mark.parametrize("output", ["out.pt", "out --format dcp"])
def test_a_changed_bit_fails_the_crc(cli, output):
    cli("create t.emb t:50:8")
    cli(f"store t.emb {output}")
    path = Path(output.split()[0])
    file = path if path.is_file() else path / "__0_0.distcp"
    row = arrays_of("t.emb")["parameters"][20].tobytes()
    file.write_bytes(file.read_bytes().replace(row, bytes([row[0] ^ 1]) + row[1:]))
    cli.fails(f"store {path} copy.pt", "CRC")
    assert not Path("copy.pt").exists()


def edit_metadata(folder, edit):
    path = Path(folder, ".metadata")
    metadata, _ = pickles.load(MemoryBlob(path.read_bytes(), "it"))
    edit(metadata.state)
    path.write_bytes(pickles.dump(metadata))


def chunks(metadata):
    return metadata["state_dict_metadata"]["model.t.weight"].state["chunks"]


def lengthen_a_chunk(metadata):
    chunks(metadata)[0].state["sizes"].arguments = ((11, 8),)


def leave_the_folder(metadata):
    next(iter(metadata["storage_data"].values())).state["relative_path"] = "../t.emb"


def swap_with_a_shorter_chunk(metadata):
    first, *_, last, _ = metadata["storage_data"].values()
    first.state, last.state = last.state, first.state


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda metadata: chunks(metadata).pop(1), "no chunk for [10:20, 0:8]"),
        (lengthen_a_chunk, "overlap"),
        (leave_the_folder, "cannot name a file inside a checkpoint"),
        (swap_with_a_shorter_chunk, "does not hold the chunk"),
    ],
)
def test_chunks_must_tile_their_tensor(cli, monkeypatch, edit, words):
    monkeypatch.setattr(saving, "CHUNK_BYTES", 320)
    cli("create t.emb t:35:8")
    cli("store t.emb ckpt --format dcp")
    edit_metadata("ckpt", edit)
    cli.fails("store ckpt out.npz", words)


@pytest.mark.parametrize(
    ("model", "lost", "words"),
    [
        ("adam", ".metadata", "hidden files"),
        ("adam", "__1_0.distcp", "is missing"),
        ("rank_files", "rank1.pt", "files of every rank"),
        ("huggingface", "shard-00001-model-00001-of-00001.safetensors", "no chunk for"),
    ],
)
def test_a_missing_file_is_noticed(cli, model, lost, words):
    (copy_of(model) / lost).unlink()
    cli.fails("inspect ckpt", words)


@pytest.mark.parametrize("model", ["adam", "zstd", "safetensors", "huggingface", "rank_files"])
def test_one_file_of_several_is_no_table(cli, model):
    for file in sample(f"torchrec/{model}/checkpoint").iterdir():
        cli.fails(f"inspect {file}", "directory")


def test_a_folder_of_saves_is_not_merged(cli):
    Path("run").mkdir()
    save("run/epoch1.pt", {"weight": random_rows(5, 4)})
    assert cli.json("inspect run")["format"] == "torch"
    save("run/epoch2.pt", {"weight": random_rows(5, 4, 1)})
    cli.fails("inspect run", "Name one: epoch1.pt, epoch2.pt")


@pytest.mark.parametrize("name", ["torch_save/legacy.pt", "torch_save/zip.pt"])
def test_a_file_that_is_cut_short_is_refused(cli, name):
    whole = sample(name).read_bytes()
    for size in (100, len(whole) // 2, len(whole) - 1):
        Path("cut.pt").write_bytes(whole[:size])
        cli.fails("inspect cut.pt", "cut short")


def test_storages_are_aligned_for_mapping(cli):
    cli("create t.emb a:5:3 b:7:1 --optimizer adam")
    cli("store t.emb out.pt")
    data = Path("out.pt").read_bytes()
    with zipfile.ZipFile("out.pt") as archive:
        headers = [it.header_offset for it in archive.infolist() if "/data/" in it.filename]
    starts = [at + 30 + sum(struct.unpack_from("<HH", data, at + 26)) for at in headers]
    assert [start % 64 for start in starts] == [0] * 6
