"""Logs as parts, Arrow, TFRecord, `.npy` and a caller's batches, and the flags for text."""

import gzip
import json
import logging
import subprocess
import sysconfig
import weakref
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import embtool
from embtool.engine.source import ids_for_keys
from embtool.fdo.logs import columns
from embtool.fdo.logs.columns import IdOptions
from embtool.fdo.logs.opening import Logs
from embtool.ops.sources import ALL, open_source
from tests.support import FIXTURES, ROOT, peer_python
from tests.support.fdo_cases import read_log as read
from tests.support.tf_examples import example, framed

ADS = [[1, 2, 3], [], [7], [], [999, 999], [0]]
USER = [[5], [], [], [6], [7], [8]]
PADDED = [[*ids, -1, -1, -1][:3] for ids in ADS]
A, A_NUL_B = 939, 280  # From TensorFlow's `to_hash_bucket_fast` with 1000 buckets.
Sparse = namedtuple("Sparse", "indices values dense_shape")


@pytest.fixture(autouse=True)
def tables(cli):
    cli("create t.emb ads:1000:2 user:50:2 --topology v6e-1 --batch-size 2")


def written(text, name="log"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def as_csv(path, ads, user):
    cells = ([" ".join(map(str, ids)) for ids in row] for row in zip(ads, user, strict=True))
    written("".join(f"{a},{b}\n" for a, b in [("ads", "user"), *cells]), path)


def as_json_lines(path, ads, user):
    rows = zip(ads, user, strict=True)
    written("".join(json.dumps({"ads": a, "user": b}) + "\n" for a, b in rows), path)


def as_parquet(path, ads, user):
    pyarrow.parquet.write_table(pyarrow.table({"ads": ads, "user": user}), path)


def as_arrow(path, ads, user, new=pyarrow.ipc.new_file):
    table = pyarrow.table({"ads": ads, "user": user})
    with new(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


def as_arrow_stream(path, ads, user):
    as_arrow(path, ads, user, pyarrow.ipc.new_stream)


def as_tfrecord(path, ads, user):
    rows = zip(ads, user, strict=True)
    records = (example(ads=a, user=b) if b else example(ads=a) for a, b in rows)
    written(b"".join(map(framed, records)), path)


def as_npz(path, ads, user):
    arrays = {}
    for name, lists in (("ads", ads), ("user", user)):
        arrays[f"{name}/values"] = np.array([id for ids in lists for id in ids], int)
        arrays[f"{name}/offsets"] = np.cumsum([0, *map(len, lists)])
    with Path(path).open("wb") as file:
        np.savez(file, **arrays)


WRITERS = [as_csv, as_json_lines, as_parquet, as_arrow, as_arrow_stream, as_tfrecord, as_npz]


@pytest.mark.parametrize("write", WRITERS)
def test_a_file_or_its_parts_as_spark_leaves_them(write):
    write("log", ADS, USER)
    zipped = written(gzip.compress(Path("log").read_bytes()), "log.gz")
    assert read("log") == read(zipped) == [ADS, USER]
    Path("day").mkdir()
    for name, text in (("_SUCCESS", ""), (".part-2.crc", "crc"), ("part-0", "")):
        written(text, f"day/{name}")
    write("day/part-2", ADS[:4], USER[:4])
    write("day/part-10", ADS[4:], USER[4:])
    assert read("day") == read("day/part-*") == [ADS, USER]


@pytest.mark.parametrize("write", WRITERS)
def test_a_bad_id_is_named_with_its_part_and_place(cli, write):
    Path("day").mkdir()
    write("day/a", ADS, USER)
    write("day/b", [[1], [2], [3, 1000]], [[1], [2], [3]])
    places = {as_csv: "line 4", as_json_lines: "line 3", as_tfrecord: "record 3"}
    place = f"day/b, {places.get(write, 'row 3')}, column 'ads'"
    cli.fails("fdo scan t.emb day", place, "id 1000 is out of range")


@pytest.mark.parametrize("write", WRITERS)
def test_long_cells_come_a_few_at_a_time(write):
    write("log", [[7] * 5000] * 400, [[1]] * 400)
    with Logs("log", (), IdOptions(), ALL).open(open_source("t.emb"), 1) as (_, chunks):
        sizes = [len(ads.ids) for ads, _ in chunks]
    assert sum(sizes) == 2_000_000
    assert max(sizes) < 700_000


def test_tfrecord_ids_go_where_tensorflow_hashes_them():
    parsed = json.loads((FIXTURES / "tfrecord" / "parsed.json").read_text())
    features = [("ads", "ads"), ("query", "ads:hash"), ("wide", "ads:hash")]
    expected = [parsed["ads"], parsed["query_buckets"], parsed["wide_buckets"]]
    assert read(FIXTURES / "tfrecord" / "log.tfrecord.gz", features) == expected


def test_npy():
    np.save("log.npy", np.asfortranarray(PADDED))
    assert read("log.npy", [("all", "ads")], padding="-1") == [ADS]
    assert read("log.npy", [("1", "ads")], padding="-1") == [[[2], [], [], [], [999], []]]
    np.save("one.npy", np.array([4, 5], ">u2"))
    assert read("one.npy", [("0", "ads")]) == [[[4], [5]]]
    np.save("fields.npy", np.array([(3, [1, 2]), (4, [5, 6])], [("user", "i2"), ("ads", "i8", 2)]))
    assert read("fields.npy") == [[[1, 2], [5, 6]], [[3], [4]]]
    with pytest.raises(embtool.BadInput, match=r"it has all, 0, 1, 2\. Pass --feature"):
        read("log.npy")


@pytest.mark.parametrize(
    ("text", "features", "options"),
    [
        ("7::1|2::x\n8::3::y\n", [("0", "user"), ("1", "ads")], {}),
        ("user::ads\n7::1 2\n8::3\n", (), {}),
        ("  7   1|2 x\n8 3\ty\n", [("0", "user"), ("1", "ads")], {"cells": " "}),
        ("user  ads\n7  1|2\n8  3\n", (), {}),
        ("7;1,2\n8;3\n", [("0", "user"), ("1", "ads")], {"cells": ";"}),
        ("7~~1 2\n8~~3\n", [("0", "user"), ("1", "ads")], {"cells": "~~"}),
        ("who,what\n7,1 2\n8,3\n", [("0", "user"), ("1", "ads")], {"header": True}),
        ("1,0\n1 2,7\n3,8\n", [("0", "user"), ("1", "ads")], {"header": True}),
        ("user,ads,à\n7,1 2,é\n8,3,é\n".encode("latin-1"), (), {"encoding": "latin-1"}),
        (b"user,ads,x\n7,1 2,\xff\n8,3,y\n", (), {"encoding_errors": "replace"}),
    ],
)
def test_separators_headers_and_encodings(text, features, options):
    assert sorted(read(written(text), features, **options)) == [[[1, 2], [3]], [[7], [8]]]


def test_the_flags_for_text_reach_the_log(cli):
    written("é~a\nè~b\n".encode("latin-1"))
    scan = "fdo scan t.emb log --feature 1=ads:hex --separator ~"
    cli.fails(scan, "line 1", "--encoding")
    for flag, samples in (("--no-header", 2), ("--header", 1)):
        assert cli.json(f"{scan} --encoding latin-1 {flag}")["results"][0]["ids"] == samples


def test_a_log_is_not_read_as_one_column_without_a_word(cli):
    written("7 100 5\n7 101 5\n")
    assert "--separator" in cli("fdo scan t.emb log --feature 0=ads").err
    assert read("log", [("0", "ads")], cells=" ") == [[[7], [7]]]
    assert read(written("  7   100 x\n7 101  y\n"), [("1", "ads")]) == [[[100], [101]]]
    written("7::100::5\n7::101::5\n")
    assert read("log", [("0", "ads:hex")]) == [[[7], [7]]]


@pytest.mark.parametrize(("id_format", "code"), [("int", 2), ("hex", 2), ("hash", 0)])
def test_a_header_that_is_taken_for_a_sample_is_named(cli, id_format, code):
    written("user_id,item_id\n1,2\n3,4\n")
    scan = f"fdo scan t.emb log --feature 0=user --id-format {id_format}"
    assert "pass --header" in cli(scan, code).err
    assert "--header" not in cli(f"{scan} --no-header", code).err
    assert cli.json(f"{scan} --header")["results"][0]["samples"] == 2


def test_a_column_that_comes_late_is_not_left_out_in_silence(cli):
    written('{"ads": 1}\n', "first")
    written('{"ads": 1, "user": 2}\n', "second")
    assert "left out the column user" in cli("fdo scan t.emb first second").err
    written("ads,day\n1,1\n", "part-0")
    written("ads,day,user\n1,1,2\n", "part-1")
    assert "left out the column user" in cli("fdo scan t.emb part-*").err
    records = [example(ads=[1])] * 5000 + [example(ads=[1], user=[2])]
    written(b"".join(map(framed, records)), "examples")
    assert "left out the column user" in cli("fdo scan t.emb examples --batch-size 1024").err


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", ["git lfs pull"]),
        (b"\x89HDF\r\n\x1a\n" + bytes(100), ["HDF5", "TFRecord"]),
        (b"\x28\xb5\x2f\xfd" + bytes(20), ["zstd -dc"]),
    ],
)
def test_what_is_no_log_is_named(cli, content, words):
    cli.fails(f"fdo scan t.emb {written(content)}", *words)


def sparse(lists):
    places = [(row, at) for row, ids in enumerate(lists) for at in range(len(ids))]
    return Sparse(np.array(places), np.concatenate(lists).astype(int), np.array([len(lists), 3]))


def ragged(lists):
    splits = np.cumsum([0, *map(len, lists)])
    return SimpleNamespace(flat_values=np.concatenate(lists), nested_row_splits=(splits,))


def jax_array(lists):
    import jax.numpy as jnp

    return jnp.array(PADDED)


@pytest.mark.parametrize(
    "make",
    [
        list,
        lambda lists: tuple(map(np.array, lists)),
        lambda lists: np.array([np.array(ids, np.int32) for ids in lists], object),
        lambda lists: [ids[0] if len(ids) == 1 else ids or None for ids in lists],
        lambda lists: [[b"%d" % id for id in ids] for ids in lists],
        lambda lists: [[np.int16(id) for id in ids] for ids in lists],
        lambda lists: np.array(PADDED),
        lambda lists: np.ma.masked_equal(np.abs(PADDED) + 5 * np.equal(PADDED, -1), 6),
        jax_array,
        sparse,
        ragged,
    ],
)
def test_batches_in_memory(make):
    batch = {"ads": make(ADS), "User": USER, "label": object()}
    assert read(batch, padding="-1") == [ADS, USER]
    assert read(iter([batch, batch]), padding="-1") == [ADS * 2, USER * 2]


def test_strings_in_memory_are_hashed_whole():
    for values in (np.array([b"a", b"a\0b", b""], object), ["a", "a\0b", None]):
        assert read({"ads": values}, id_format="hash") == [[[A], [A_NUL_B], []]]
    (ids,) = read({"ads": [[2**64 - 1, -1], [str(2**64 - 1), b"-1"]]}, id_format="hash")
    assert ids[0] == ids[1]


def test_a_generator_is_not_held_and_may_reuse_its_array():
    ids = np.random.default_rng(0).integers(0, 1000, (90, 3))
    alive = weakref.WeakSet()

    class Batch(dict):
        __hash__ = object.__hash__
        __eq__ = object.__eq__

    def batches():
        buffer = np.empty((3, 3), np.int64)
        for start in range(0, 90, 3):
            buffer[:] = ids[start : start + 3]
            batch = Batch(ads=buffer, other=np.zeros(3))
            alive.add(batch)
            assert len(alive) < 5
            yield batch

    np.savez("log.npz", ads=ids)
    streamed = embtool.fdo_scan("t.emb", batches(), batch_size=10)
    saved = embtool.fdo_scan("t.emb", "log.npz", batch_size=10)
    assert streamed.limits == saved.limits
    assert streamed.scans[0].hottest.tolist() == saved.scans[0].hottest.tolist()


@pytest.mark.parametrize(
    ("logs", "message"),
    [
        ([], "needs a log"),
        (np.ones((2, 2)), "must be a mapping"),
        (7, "must be a mapping"),
        ([({"ads": [1]}, [0])], "only the features"),
        ([{"ads": 7}], "batched"),
        ([{"ads": "12"}], "batched"),
        ([{"ads": [1]}, {"other": [1]}], "batch 2: unknown column 'ads'"),
        ([{"ads": [1]}, {"ads": [1, [2, 1000]]}], "batch 2, row 2, column 'ads'.* out of range"),
        ([{"ads": [1, 2], "user": [1]}], "differ in their samples"),
        ([{"ads": [[1], [[2]]]}], "row 2.* not an id"),
        ([{"ads": [True]}], "not an id"),
        ([{"ads": np.array([1.5])}], "whole number"),
        ([{"ads": []}], "no samples"),
        (["t.emb", {"ads": [1]}], "mix paths and batches"),
    ],
)
def test_bad_batches_are_named(logs, message):
    with pytest.raises(embtool.BadInput, match=message):
        embtool.fdo_scan("t.emb", logs)


@pytest.mark.oracle
def test_what_tf_data_yields():
    script = ROOT / "tests" / "oracles" / "tensorflow_batches.py"
    log, packages = FIXTURES / "tfrecord" / "log.tfrecord", sysconfig.get_path("platlib")
    command = [peer_python("tensorflow"), script, log, ROOT, packages]
    found = json.loads(subprocess.check_output(command))
    parsed = json.loads((FIXTURES / "tfrecord" / "parsed.json").read_text())
    assert len(found) == 5
    for ads, query in found:
        assert (ads, query) == (parsed["ads"], parsed["query_buckets"])


@pytest.mark.parametrize(("length", "is_held"), [(10, True), (2000, False)])
def test_keys_are_held_by_their_real_size(monkeypatch, length, is_held):
    keys = [str(row).rjust(length, "k") for row in range(100)]
    written("".join(f"{key} 0.5\n" for key in keys), "words.txt")
    passes = []
    monkeypatch.setattr(
        columns, "ids_for_keys", lambda *args: passes.append(1) or ids_for_keys(*args)
    )
    logs = Logs({"words": [keys[70], keys[3]]}, (), IdOptions("key"), ALL)
    with logs.open(open_source("words.txt"), 18_000) as (_, chunks):
        assert [bags.ids.tolist() for (bags,) in chunks] == [[70, 3]]
    assert (not passes) == is_held


def test_a_scan_that_is_not_saved_warns_of_guards(caplog):
    with caplog.at_level(logging.WARNING):
        embtool.fdo_scan("t.emb", {"ads": [1, 2]}, run=embtool.Run(once="day-1"))
    assert "--once" in caplog.text
