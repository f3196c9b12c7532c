"""Compressed, chunked and odd files are read in bounded memory, time, disk and open files."""

import gc
import os
import resource
import shutil
import tarfile
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import embtool
from embtool.containers import hdf5_arrays
from embtool.formats.catalog import open_arrays
from embtool.storage import unpacking
from embtool.storage.inputs import locate
from tests.support import arrays_of, assert_same_bits, peak_memory, random_rows

MIB = 1 << 20
METHODS = [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]


def save_h5(path, values, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("parameters", data=values, **options)


def save_npz(path, values, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive, archive.open("parameters.npy", "w") as out:
        np.save(out, values)


def whole(path):
    (array,) = open_arrays(locate(path)).values()
    return array.rows(1).slice(0, array.shape[0])


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize(
    ("shape", "chunks"),
    [
        ((900,), (1,)),
        ((900, 7), (1, 7)),
        ((90, 7), (1, 1)),
        ((3, 5000), (2, 3)),
        ((900, 7), (900, 7)),
        ((900, 7), (650, 2)),
        ((5, 90, 7), (2, 1, 3)),
        ((5, 90, 7), (5, 90, 2)),
    ],
)
def test_every_chunking_gives_the_same_rows(monkeypatch, shape, chunks, compression):
    monkeypatch.setattr(hdf5_arrays, "_BAND_BYTES", 1000)
    monkeypatch.setattr(hdf5_arrays, "_MOST_CHUNKS", 20)
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    save_h5("w.h5", values, chunks=chunks, compression=compression)
    assert_same_bits(whole("w.h5"), values)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "chunks"),
    [((200_000, 8), (1, 8)), ((2, 100_000), (1, 1)), ((1 << 20, 96), (1 << 20, 96))],
)
def test_tiny_chunks_and_huge_plain_ones_take_little_memory(shape, chunks):
    values = np.ones(shape, np.float32)
    with h5py.File("w.h5", "w") as file:
        dataset = file.create_dataset("t/parameters", shape, "f4", chunks=chunks)
        for tile in hdf5_arrays.tiles(dataset, "the test's own"):
            dataset[tile] = values[tile]
        if chunks == (1, 8):
            keys = file.create_dataset("t/keys", shape[:1], "S8", chunks=(1,))
            for start in range(0, shape[0], 1000):
                keys[start : start + 1000] = np.arange(start, start + 1000).astype("S8")
    assert peak_memory("store", "w.h5", "out.h5", "--memory", "16MiB") < 300 * MIB
    with h5py.File("out.h5") as file:
        assert np.array_equal(file["t/parameters"], values)


def test_a_huge_compressed_chunk_is_named_and_refused_without_the_memory(cli, caplog, monkeypatch):
    monkeypatch.setattr(unpacking, "_UNREMARKABLE_MEMORY", MIB)
    values = np.ones((1 << 16, 4), np.float32)
    save_h5("w.h5", values, chunks=values.shape, compression="gzip")
    assert_same_bits(whole("w.h5"), values)
    assert "'parameters' has compressed chunks of 1.0 MiB" in caplog.text
    assert "needs about 2.0 MiB of memory" in caplog.text
    monkeypatch.setattr(resource, "getrlimit", lambda _: (MIB, MIB))
    with pytest.raises(embtool.SystemFailure, match=r"2\.0 MiB of memory, but .* allows 1\.0 MiB"):
        embtool.load("t.emb", "w.h5")
    assert not Path("t.emb").exists()


@pytest.mark.parametrize("method", METHODS)
def test_every_zip_method_is_read_and_checked(cli, method):
    values = random_rows(30_000, 4)
    save_npz("w.npz", values, method)
    assert_same_bits(whole("w.npz"), values)
    data = bytearray(Path("w.npz").read_bytes())
    for place in (len(data) // 2, data.rindex(b"PK\1\2") + 16):  # A value, and the recorded CRC.
        data[place] ^= 1
        Path("w.npz").write_bytes(data)
        cli.fails("load t.emb w.npz", "w.npz", "damaged")
        data[place] ^= 1


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_zip_method_is_streamed(method):
    save_npz("w.npz", np.zeros((1 << 20, 80), np.float32), method)
    assert peak_memory("verify", "w.npz", "--memory", "16MiB") < 300 * MIB


def save_compressed_checkpoint(path):
    import zstandard

    embtool.create("t.emb", "t:1000:8", optimizer="sgd", target=embtool.Target(topology="v6e-1"))
    embtool.store("t.emb", path, format="orbax")
    (metadata,) = Path(path).rglob("*.table/.zarray")
    metadata.write_text(
        metadata.read_text().replace('"compressor": null', '"compressor": {"id": "zstd"}')
    )
    chunk = metadata.with_name("0.0")
    chunk.write_bytes(zstandard.compress(chunk.read_bytes()))


def save_tar(path):
    save_compressed_checkpoint("ck")
    with tarfile.open(path, "w:gz") as archive:
        archive.add("ck")


@pytest.mark.parametrize(
    ("path", "save"),
    [
        ("w.npz", lambda path: save_npz(path, np.zeros((100_000, 8), np.float32))),
        ("w.h5", lambda path: save_h5(path, np.zeros((100_000, 8), np.float32), compression=9)),
        ("ck", save_compressed_checkpoint),
        ("ck.tgz", save_tar),
    ],
)
def test_what_would_not_fit_in_scratch_is_refused_whatever_its_ratio(monkeypatch, path, save):
    save(path)
    assert embtool.verify(path).ok
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10_000))
    with pytest.raises(embtool.SystemFailure, match=f"cannot unpack .*{path}.*TMPDIR"):
        embtool.verify(path)


@pytest.mark.parametrize(
    "files_and_limit", [(150, 128), pytest.param((2048, 256), marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("suffix", ["npz", "h5"])
def test_many_compressed_shards_need_few_open_files(files_and_limit, suffix):
    files, limit = files_and_limit
    values = random_rows(files * 3, 4)
    for shard in range(files):
        if suffix == "npz":
            save_npz(f"h{shard}.npz", values[shard::files])
        else:
            save_h5(f"h{shard}.h5", values[shard::files], compression="gzip")
    peak_memory("load", "t.emb", f"h{{shard}}.{suffix}", "--source-layout", "mod", open_files=limit)
    assert_same_bits(arrays_of("t.emb"), {"parameters": values})


def test_large_arrays_hold_few_scratch_files_and_give_them_back(monkeypatch):
    def open_files():
        gc.collect()
        return len(os.listdir("/dev/fd"))

    monkeypatch.setattr(unpacking, "SMALL_BYTES", 0)
    arrays = {f"a{number}": random_rows(5, 2, number) for number in range(100)}
    np.savez_compressed("w.npz", **arrays)
    before = open_files()
    readers = {key: array.rows(1) for key, array in open_arrays(locate("w.npz")).items()}
    for _ in range(2):
        assert_same_bits({key: reader.slice(0, 5) for key, reader in readers.items()}, arrays)
    assert 1 < open_files() - before < 40
    readers.clear()
    assert open_files() <= before


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("maxshape", [None, (None, 4), (45, None), (None, None)])
def test_unwritten_chunks_are_named_by_their_rows(caplog, libver, maxshape):
    with h5py.File("w.h5", "w", libver=libver) as file:
        dataset = file.create_dataset("t", (45, 4), "f4", chunks=(10, 2), maxshape=maxshape)
        dataset[:10], dataset[10:20, :2], dataset[20:30] = 1, 2, 3
        expected = dataset[...]
    assert embtool.verify("w.h5").ok
    assert "'t': chunks in rows 10 to 19, 30 to 44 were never written" in caplog.text
    assert_same_bits(whole("w.h5"), expected)


@pytest.mark.parametrize("userblock_size", [0, 512])
@pytest.mark.parametrize("chunks", [None, (10, 4)])
def test_a_dataset_without_values_needs_a_fill_value(caplog, chunks, userblock_size):
    for name, fill in (("fresh.h5", 0.5), ("stopped.h5", None)):
        with h5py.File(name, "w", userblock_size=userblock_size) as file:
            file.create_dataset("t/parameters", data=random_rows(40, 4), chunks=chunks)
            file.create_dataset("t/accumulators", (40, 4), "f4", chunks=chunks, fillvalue=fill)
    assert_same_bits(arrays_of("fresh.h5")["accumulators"], np.full((40, 4), 0.5, np.float32))
    assert "rows 0 to 39 were never written. Their values are read as 0.5" in caplog.text
    assert "parameters" not in caplog.text
    (problem,) = embtool.verify("stopped.h5").problems
    assert "never written: rows 0 to 39" in problem.message


@pytest.mark.parametrize("size", [512, 1 << 15, 1 << 16, 1 << 22])
@pytest.mark.parametrize("chunks", [None, (7, 3)])
def test_hdf5_may_follow_a_user_block_of_any_size(size, chunks):
    values = random_rows(50, 4)
    with h5py.File("declared.h5", "w", userblock_size=size) as file:
        file.create_dataset("w", data=values, chunks=chunks)
    save_h5("plain.h5", values, chunks=chunks)
    Path("prefixed.h5").write_bytes(b"x" * size + Path("plain.h5").read_bytes())
    for path in ("declared.h5", "prefixed.h5"):
        assert_same_bits(arrays_of(path), {"parameters": values})


def test_a_filter_that_needs_a_plugin_is_named(cli):
    with h5py.File("w.h5", "w") as file:
        options = {"chunks": (3, 4), "compression": 65000, "allow_unknown_filter": True}
        file.create_dataset("w", (3, 4), "f4", **options).id.write_direct_chunk((0, 0), b"packed")
    cli.fails("load t.emb w.h5", "'w'", "filter 65000", "HDF5_PLUGIN_PATH")


def test_deep_groups_are_read_up_to_a_limit(cli):
    values = random_rows(3, 4)
    for depth in (400, 3000):
        with h5py.File(f"{depth}.h5", "w") as file:
            file["a/" * depth + "parameters"] = values
            file["a/up"] = file["/"]
    assert_same_bits(arrays_of("400.h5"), {"parameters": values})
    cli.fails("load t.emb 3000.h5", "3000.h5", "1,024 deep")


class Tripwire:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("key", ["embeddings", "parameters"])
def test_objects_beside_a_table_are_left_out_and_never_unpickled(caplog, key):
    values = random_rows(3, 4)
    np.savez("w.npz", **{key: values}, vocab=np.array([Tripwire()] * 3))
    assert_same_bits(arrays_of("w.npz"), {"parameters": values})
    assert "left out 'vocab'" in caplog.text
    assert not Path("unpickled").exists()
    np.load("w.npz", allow_pickle=True)["vocab"]
    assert Path("unpickled").exists()


@pytest.mark.parametrize("key", ["ids", "grads", "offsets", "weights"])
def test_objects_among_gradients_are_refused_and_not_left_out(cli, key):
    embtool.create("t.emb", "t:2:4", optimizer="sgd", settings={"lr": 1})
    arrays = {"ids": [0, 1], "grads": np.ones((2, 4)), "offsets": [0, 1], "weights": [2.0, 3.0]}
    np.savez("g.npz", **arrays | {key: np.array(arrays[key], object)})
    cli.fails("update t.emb g.npz", key, "object")


def test_empty_steps_count_unless_there_are_absurdly_many(cli):
    embtool.create("t.emb", "t:2:4", optimizer="sgd", settings={"lr": 1})
    for steps in (3, 2**40):
        np.savez(f"{steps}.npz", ids=np.zeros((steps, 0), int), grads=np.zeros((steps, 0, 4)))
    cli("update t.emb 3.npz")
    cli.fails(f"update t.emb {2**40}.npz", "1,099,511,627,776 steps")
    assert embtool.inspect("t.emb").tables["t"].step == 3


def test_links_in_a_checkpoint_are_followed_but_not_in_circles(cli, caplog):
    embtool.create("t.emb", "t:100:8", optimizer="sgd", target=embtool.Target(topology="v6e-1"))
    embtool.store("t.emb", "ck", format="orbax")
    Path("ck/0/model").rename("elsewhere")
    Path("ck/0/model").symlink_to("../../elsewhere")
    for link, target in {"ck/0/a": "..", "ck/0/b": ".", "elsewhere/c": "../ck/0"}.items():
        Path(link).symlink_to(target)
    assert_same_bits(arrays_of("ck"), arrays_of("t.emb"))
    assert "left out ck/0/model/c, a link to a directory that holds it" in caplog.text
    for level in range(40):  # No circle, but 2^40 paths.
        Path(f"ck/0/d{level}").mkdir()
        for name in "xy":
            Path(f"ck/0/d{level}/{name}").symlink_to(f"../d{level + 1}")
    cli.fails("inspect ck", "too many links")
