"""Plain array files in both directions, checked with NumPy, h5py and the safetensors library."""

import gzip
import io
import itertools
import tracemalloc
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import embtool
from embtool.ops.sources import open_source
from tests.support import arrays_of, assert_same_bits, random_rows, run_process

ODD_NAMES = ["user/id", "a.b c", "/lead", "trail/", "a//b", ".", "../up", "naïve=1,x", "ms"]


def save_h5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for key, values in arrays.items():
            file.create_dataset(key, data=values, **options)


def load_h5(path):
    with h5py.File(path) as file:
        return {
            f"{table}/{key}": data[...]
            for table, group in file.items()
            for key, data in group.items()
        }


def load_npz(path):
    with np.load(path) as file:
        return dict(file)


SAVE = {
    "npz": lambda path, arrays: np.savez(path, **arrays),
    "h5": save_h5,
    "safetensors": lambda path, arrays: safetensors.numpy.save_file(arrays, path),
}
LOAD = {"npz": load_npz, "h5": load_h5, "safetensors": safetensors.numpy.load_file}


def any_bits(rows, dim, dtype):
    """Random bit patterns: NaNs with payloads, denormals and -0 among them."""
    data = np.random.default_rng(1).bytes(rows * dim * np.dtype(dtype).itemsize)
    values = np.frombuffer(data, dtype).reshape(rows, dim).copy()
    values[0, 0] = -0.0
    return values


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
@pytest.mark.parametrize("suffix", SAVE)
def test_every_bit_survives_a_set(cli, suffix, dtype):
    arrays = {
        "a/parameters": any_bits(3000, 5, dtype),
        "a/custom": any_bits(3000, 5, np.float32),
        "a/last_hit": np.arange(3000),
        "b/parameters": any_bits(3, 11, dtype),
    }
    SAVE[suffix](f"in.{suffix}", arrays)
    cli(f"load t.emb in.{suffix} --topology v5p-16 --memory 100K")
    cli("reshard t.emb --shards 7 --memory 100K")
    cli(f"store t.emb out.{suffix} --memory 100K")
    assert_same_bits(LOAD[suffix](f"out.{suffix}"), arrays)


def test_bfloat16_is_kept_where_it_can_be_and_refused_elsewhere(cli):
    values = any_bits(500, 6, ml_dtypes.bfloat16)
    safetensors.numpy.save_file({"w": values}, "in.safetensors")
    cli("load t.emb in.safetensors --table t --optimizer rmsprop --shards 3")
    for dest in ("out.h5", "out.safetensors"):
        cli(f"store t.emb {dest}")
        assert_same_bits(arrays_of(dest)["parameters"], values)
        assert arrays_of(dest)["ms"].dtype == np.float32
    with h5py.File("out.h5") as file:
        assert file["t/parameters"].attrs["dtype"] == "bfloat16"
        assert_same_bits(file["t/parameters"][...], values.view(np.uint16))
    for dest in ("out.npz", "out.npy"):
        cli.fails(f"store t.emb {dest}", "bfloat16", "--dtype")
        assert not Path(dest).exists()


@pytest.mark.parametrize(
    "save",
    [
        lambda values: np.save("w.npy", np.asfortranarray(values)),
        lambda values: np.save("w.npy", values.astype(">f4")),
        lambda values: np.savez("w.npz", np.asfortranarray(values.astype(">f4"))),
        lambda values: np.savez_compressed("w.npz", w=values),
        lambda values: save_h5("w.h5", {"w": values.astype(">f4")}),
        lambda values: save_h5("w.h5", {"w": values}, chunks=(100, 3), compression="gzip"),
    ],
)
def test_any_order_of_bytes_or_axes_is_ordinary_input(cli, save, tmp_path):
    values = random_rows(1000, 7)
    save(values)
    (file,) = tmp_path.iterdir()
    assert_same_bits(embtool.lookup(file, [999, 3, 500, 3]).parameters, values[[999, 3, 500, 3]])
    cli(f"load t.emb {file.name} --shards 6 --strategy mod --memory 20K")
    assert_same_bits(arrays_of("t.emb", "w"), {"parameters": values})


def test_a_dataset_chunked_by_columns_is_unpacked_in_tiles(monkeypatch):
    monkeypatch.setattr("embtool.containers.hdf5_arrays._BAND_BYTES", 1000)
    save_h5("w.h5", {"w": random_rows(700, 7)}, chunks=(700, 2))
    assert_same_bits(arrays_of("w.h5"), {"parameters": random_rows(700, 7)})


@pytest.mark.parametrize(
    "command",
    ["store t.emb out.h5", "store t.emb out.npz", "store t.emb out.safetensors", "shard t.emb out"],
)
def test_odd_names_come_back(cli, command):
    embtool.create("t.emb", [f"{name}:5:3" for name in ODD_NAMES], optimizer="adagrad")
    cli(command)
    cli(f"load back.emb {command.split()[-1]}")
    assert sorted(embtool.inspect("back.emb").tables) == sorted(ODD_NAMES)
    assert embtool.diff("t.emb", "back.emb").equal


def test_names_that_would_collide_in_hdf5_are_refused(cli):
    cli("create t.emb a:5:3 a/ms:5:3 --optimizer rmsprop")
    cli.fails("store t.emb out.h5", "'a/ms'", "collide", "--rename")
    cli("store t.emb out.h5 --rename a/ms=b")
    assert sorted(embtool.inspect("out.h5").tables) == ["a", "b"]


@pytest.mark.parametrize("suffix", ["h5", "safetensors"])
def test_settings_and_step_load_back(cli, suffix):
    cli("create t.emb t:9:4 --optimizer rmsprop --set rho=0.5 --set table_id=7 --set config=xyz")
    embtool.update("t.emb", {"ids": [1], "grads": np.ones((1, 4))})
    cli(f"store t.emb out.{suffix}")
    cli(f"load back.emb out.{suffix}")
    assert embtool.inspect("back.emb").tables == embtool.inspect("t.emb").tables
    assert embtool.inspect("back.emb").tables["t"].step == 1


@pytest.mark.parametrize("suffix", SAVE)
def test_a_whole_model_lists_its_candidates(cli, suffix):
    arrays = {
        "words.weight": random_rows(30, 4),
        "dense/kernel": random_rows(4, 2),
        "bias": np.zeros(2),
    }
    SAVE[suffix](f"model.{suffix}", arrays)
    message = cli.fails(f"load t.emb model.{suffix}", "words.weight [30, 4]", "dense/kernel [4, 2]")
    assert "bias" not in message
    cli.fails(f"load t.emb model.{suffix} --table word.weight", "Did you mean 'words.weight'")
    cli(f"load t.emb model.{suffix} --table words.weight --rename words.weight=words")
    assert_same_bits(arrays_of("t.emb", "words"), {"parameters": arrays["words.weight"]})


def test_bare_parameters_with_slots_as_keys_or_files(cli):
    arrays = {
        "parameters": random_rows(9, 4),
        "ms": random_rows(9, 4, 1),
        "mom": random_rows(9, 4, 2),
    }
    np.savez("bare.npz", **arrays)
    Path("folder").mkdir()
    for name, values in arrays.items():
        np.save(f"folder/{name}.npy", values)
    cli("load t.emb bare.npz folder")
    cli("load t.emb folder/parameters.npy --table x --slot ms=folder/ms.npy --slot mom=bare.npz")
    for name in ("bare", "folder", "x"):
        assert_same_bits(arrays_of("t.emb", name), arrays)


@pytest.mark.parametrize("suffix", [*SAVE, "npy"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.99])
def test_cut_and_empty_files_are_refused(cli, suffix, kept):
    path = Path(f"w.{suffix}")
    SAVE.get(suffix, lambda path, arrays: np.save(path, arrays["w"]))(
        path, {"w": random_rows(300, 4)}
    )
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    cli.fails(f"load t.emb {path}", str(path), "cut short" if kept else "empty")
    assert not Path("t.emb").exists()


def test_a_flipped_byte_in_an_archive_is_noticed(cli):
    np.savez("w.npz", w=random_rows(30000, 4))
    data = bytearray(Path("w.npz").read_bytes())
    data[400_000] ^= 1
    Path("w.npz").write_bytes(data)
    cli.fails("load t.emb w.npz", "w.npz", "CRC")


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"w": np.zeros(5)}, ["[5]", "[rows, dim]"]),
        ({"w": np.zeros((5, 2), np.int32)}, ["int32", "floats"]),
        ({"w": np.zeros((0, 2))}, ["at least one row"]),
        ({"w": np.array([{}])}, ["pickled"]),
        ({"t/parameters": np.zeros((5, 2)), "t/ms": np.zeros((4, 2))}, ["'t'", "'ms'", "[4, 2]"]),
        ({"t/parameters": np.zeros((5, 2)), "t/ms": np.zeros((5, 2))}, ["'t'", "only some", "mom"]),
    ],
)
def test_arrays_that_make_no_table_are_refused(cli, arrays, words):
    np.savez("w.npz", **arrays)
    cli.fails("load t.emb w.npz --optimizer rmsprop", "w.npz", *words)


def test_hdf5_that_reads_other_files_is_refused(cli):
    save_h5("other.h5", {"w": random_rows(4, 4)})
    with h5py.File("link.h5", "w") as file:
        file["w"] = h5py.ExternalLink("other.h5", "w")
    with h5py.File("storage.h5", "w") as file:
        file.create_dataset("w", (4, 4), "f4", external=[("other.h5", 0, 64)])
    cli.fails("load t.emb link.h5", "external link")
    cli.fails("load t.emb storage.h5", "external")


@pytest.mark.parametrize("format", ["npz", "h5"])
def test_tables_go_through_a_pipe(format):
    embtool.create("t.emb", "t:100:4", optimizer="rmsprop")
    data = run_process("store", "t.emb", "-", "--format", format).stdout
    assert_same_bits(LOAD[format](io.BytesIO(data))["t/ms"], np.ones((100, 4), np.float32))
    run_process("load", "back.emb", "-", input=data)
    assert embtool.diff("t.emb", "back.emb").equal


@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors", "h5"])
def test_a_gzipped_file_is_read_like_the_plain_one(cli, suffix):
    np.save("rows.npy", rows := random_rows(5, 3))
    cli(f"store rows.npy out.{suffix} --rename rows=out")
    Path(f"out.{suffix}.gz").write_bytes(gzip.compress(Path(f"out.{suffix}").read_bytes()))
    assert list(embtool.inspect(f"out.{suffix}.gz").tables) == ["out"]
    assert_same_bits(arrays_of(f"out.{suffix}.gz"), {"parameters": rows})
    cli.fails(f"store out.{suffix}.gz out.{suffix}.gz --format npz --force", "overlaps")


@pytest.mark.parametrize("options", [{}, {"chunks": (300,), "compression": "gzip"}])
def test_long_hdf5_keys_of_variable_length_are_not_all_held_at_once(cli, options):
    keys = [f"{row:04d}" * (1 << 15) for row in range(600)]
    with h5py.File("t.h5", "w") as file:
        file["t/parameters"] = random_rows(len(keys), 1)
        file.create_dataset("t/keys", data=keys, dtype=h5py.string_dtype(), **options)
    read = open_source("t.h5").tables["t"].keys
    tracemalloc.start()
    found = itertools.chain.from_iterable(read())
    assert all(one == other for one, other in zip(found, keys, strict=True))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(map(len, keys)) // 2
