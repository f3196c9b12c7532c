import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow.parquet
import pytest
from safetensors.numpy import save_file

import embtool
from embtool.ops.change.axpy.axpy import axpy
from tests.support import (
    arrays_of,
    assert_same_bits,
    files_under,
    peak_memory,
    random_rows,
    run_process,
)

ROWS, DIM = 1500, 6
F = np.float32


@pytest.fixture
def y(cli):
    np.save("ads.npy", values := random_rows(ROWS, DIM))
    cli("load s ads.npy --optimizer rmsprop --shards 6 --hosts 2 --strategy mod")
    return values


def sparse(seed, count=2000):
    ids = np.random.default_rng(seed).zipf(1.2, count) % ROWS
    return {"ids": ids, "values": random_rows(count, DIM, seed)}


def plus_sparse(y, alpha, ids, values):
    sums = {}
    for row, value in zip(ids.tolist(), values, strict=True):
        sums[row] = sums.get(row, 0) + value
    y = y.copy()
    for row, value in sums.items():
        y[row] += y.dtype.type(alpha) * value
    return y


def parameters(source="s", table=None):
    return arrays_of(source, table)["parameters"]


@pytest.mark.parametrize("memory", ["8KiB", "512MiB"])
def test_terms_of_every_kind_apply_in_order_in_one_commit(cli, y, memory):
    a, b, rows = random_rows(ROWS, DIM, 1), random_rows(ROWS, DIM, 2), sparse(3)
    np.save("a.npy", a)
    np.save("b.npy", b)
    np.savez("rows.npz", **rows)
    cli("load other b.npy --topology v5p-8")
    before = arrays_of("s")
    terms = "--add -0.3:a.npy --add 2:rows.npz --add 1/3:other --add 0.1:s"
    assert cli.json(f"axpy s --scale 0.7 {terms} --memory {memory}")["version"] == 2
    expected = plus_sparse(F(0.7) * y + F(-0.3) * a, 2, **rows) + F(1 / 3) * b + F(0.1) * y
    assert_same_bits(arrays_of("s"), {**before, "parameters": expected})
    assert embtool.inspect("s").tables["ads"].step == 0


@pytest.mark.parametrize("memory", ["8KiB", "512MiB"])
def test_sparse_terms_write_only_their_rows(cli, y, memory):
    first, second = sparse(1), sparse(2)
    np.savez("first.npz", ids=first["ids"], grads=first["values"])
    save_file({"ads/ids": second["ids"], "ads/parameters": second["values"]}, "second.safetensors")
    base = files_under("s/data")
    said = cli.json(f"axpy s --add -0.1:first.npz --add 3:second.safetensors --memory {memory}")
    assert said["rows_changed"] == len({*first["ids"], *second["ids"]})
    assert_same_bits(parameters(), plus_sparse(plus_sparse(y, -0.1, **first), 3, **second))
    assert files_under("s/data") == base


def test_an_old_version_averages_with_the_newest(cli, y):
    axpy("s", [(1, np.ones((ROWS, DIM)))])
    cli("axpy s --scale 0.5 --add 0.5:s@1")
    np.testing.assert_allclose(parameters(), y + 0.5, atol=1e-6)


def test_a_slot_takes_its_namesake_or_a_lone_array(cli, y):
    cli("axpy s --array ms --scale 2 --add 3:s --add 1:ads.npy")
    axpy("s", [(1, {"ids": [4], "parameters": [[9] * DIM], "mom": [[2] * DIM]})], array="mom")
    mom = np.zeros_like(y)
    mom[4] = 2
    assert_same_bits(arrays_of("s"), {"parameters": y, "ms": 5 + y, "mom": mom})


def test_a_slot_of_one_number_a_row(cli):
    np.savez("t.npz", parameters=np.zeros((4, 2), F), seen=np.ones(4, F), count=np.arange(4))
    cli("load s t.npz")
    axpy("s", [(2, {"ids": [3, 3], "values": [1, 2]}), (1, np.arange(4))], array="seen")
    assert arrays_of("s")["seen"].tolist() == [1, 2, 3, 10]
    cli.fails("axpy s --array count --scale 2", "int64")


@pytest.mark.parametrize(("dtype", "wide"), [(ml_dtypes.bfloat16, F), (np.float64, np.float64)])
def test_the_result_is_rounded_once(cli, dtype, wide):
    y, x = random_rows(40, 4, 0, dtype), random_rows(40, 4, 1, np.float64)
    save_file({"parameters": y}, "t.safetensors")
    cli("load s t.safetensors")
    axpy("s", [(0.001, x)] * 3, scale=0.9)
    term = wide(0.001) * x.astype(wide)
    assert_same_bits(parameters(), (y.astype(wide) * wide(0.9) + term + term + term).astype(dtype))


def test_tables_pair_by_name(cli):
    cli("create s a:5:2 b:5:2 c:5:2 --init zeros")
    cli("create x b:5:2 a:5:2 z:5:2")
    cli.fails("axpy s --add 1:x", "'z'", "--table")
    cli.fails("axpy s --add 1:x --table c", "nothing for 'c'")
    cli.fails("axpy s --add 1:x --rename z=a", "same name")
    cli.fails("axpy s --add 1:x --table a --rename q=c", "'q'")
    cli.fails("axpy s --scale 0.5 --add 1:x --table a --table c", "'c' too")
    cli("axpy s --add 1:x --rename z=c")
    for ours, theirs in ("aa", "bb", "cz"):
        assert_same_bits(parameters("s", ours), parameters("x", theirs))


def test_a_lone_table_is_not_added_to_its_namesakes_neighbour(cli):
    cli("create s a:5:2 b:5:2")
    cli("create x b:5:2")
    cli.fails("axpy s --table a --add 1:x", "nothing for 'a'")
    np.save("lone.npy", np.ones((5, 2), F))
    cli.fails("axpy s --add 1:lone.npy", "--table")
    assert cli.json("axpy s --table b --add 1:lone.npy")["tables"] == ["b"]


def test_scale_zero_replaces_nan_and_other_scales_carry_it(cli):
    np.save("t.npy", np.array([[np.nan, 1], [2, 3]], F))
    cli("load s t.npy")
    axpy("s", scale=2)
    np.testing.assert_array_equal(parameters(), [[np.nan, 2], [4, 6]])
    axpy("s", [(1, np.eye(2))], scale=0)
    np.testing.assert_array_equal(parameters(), np.eye(2))


def test_nothing_to_add_commits_nothing(cli, y):
    np.savez("none.npz", ids=np.zeros(0, int), values=np.zeros((0, DIM)))
    files = files_under("s")
    for flags in ("--add 1:none.npz", "--add 0:ads.npy", "--add 1:ads.npy --dry-run"):
        assert cli.json(f"axpy s {flags}")["committed"] is False
    assert files_under("s") == files


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "bare.csv", "rows.parquet"])
def test_rows_come_as_records(cli, y, name):
    rows = sparse(1, 40)
    pairs = zip(rows["ids"].tolist(), rows["values"].tolist(), strict=True)
    records = [{"id": row, "grad": grad} for row, grad in pairs]
    lines = [",".join(map(str, (item["id"], *item["grad"]))) for item in records]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    Path("rows.csv").write_text("\n".join(["id,g0,g1,g2,g3,g4,g5", *lines]))
    Path("bare.csv").write_text("\n".join(lines))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "rows.parquet")
    cli(f"axpy s --add 2:{name} --memory 2KiB")
    assert_same_bits(parameters(), plus_sparse(y, 2, **rows))


def test_columns_that_are_neither_table_nor_rows_get_both_reasons(cli, y):
    Path("x.csv").write_text("id,g0,g1\n0,1,2\n")
    cli.fails("axpy s --add 1:x.csv", "[1, 2]", "width 2")


def test_another_vocabulary_is_refused(cli):
    Path("ours.txt").write_text("a 1 2\nb 3 4\n")
    Path("theirs.txt").write_text("b 1 2\na 3 4\n")
    cli("load s ours.txt")
    cli.fails("axpy s --add 1:theirs.txt", "id 0 has the key 'b'")
    cli("axpy s --add 1:ours.txt")
    assert parameters().tolist() == [[2, 4], [6, 8]]


def test_rows_come_on_stdin(y):
    np.savez("rows.npz", **(rows := sparse(1)))
    run_process("axpy", "s", "--add", "-1:-", input=Path("rows.npz").read_bytes())
    assert_same_bits(parameters(), plus_sparse(y, -1, **rows))


ONE = np.ones((1, DIM))


@pytest.mark.parametrize(
    ("flags", "arrays", "words"),
    [
        ("", None, ["--add"]),
        ("--add ads.npy", None, ["ALPHA:X"]),
        ("--add x:ads.npy", None, ["not a number"]),
        ("--add nan:ads.npy", None, ["finite"]),
        ("--scale 1/0", None, ["not a number"]),
        ("--add 1:absent.npy", None, ["absent.npy"]),
        ("--add 1:s@5", None, ["no version 5"]),
        ("--scale 2 --array m", None, ["unknown array"]),
        ("--add 3e38:ads.npy", None, ["overflow float32"]),
        ("", {"parameters": ONE}, ["[1, 6]", "[1500, 6]"]),
        ("", {"ids": [ROWS], "values": ONE}, ["id 1500", "x.npz"]),
        ("", {"ids": [0.5], "values": ONE}, ["whole number"]),
        ("", {"ids": [1, 2], "values": ONE}, ["[n, 6]"]),
        ("", {"ids": [7], "values": ONE * np.nan}, ["x.npz", "id 7", "NaN"]),
        ("", {"parameters": np.full((ROWS, DIM), np.inf)}, ["x.npz", "id 0", "infinite"]),
        ("", {"ids": [7]}, ["values, grads"]),
        ("", {"ids": [7], "values": ONE, "grads": ONE}, ["one of"]),
        ("", {"ids": [7], "grads": ONE, "offsets": [0, 1]}, ["bags"]),
        ("--array ms", {"ids": [7], "parameters": ONE}, ["one of ms"]),
    ],
)
def test_bad_input_changes_nothing(cli, y, flags, arrays, words):
    if arrays:
        np.savez("x.npz", **arrays)
        flags += " --add 1:ads.npy --add 1:x.npz"
    files = files_under("s")
    cli.fails(f"axpy s {flags}", *words)
    assert files_under("s") == files


@pytest.mark.slow
def test_memory_does_not_grow_with_the_terms(cli):
    rows = 1 << 19
    cli(f"create s t:{rows}:64 --init zeros --shards 8 --strategy mod")
    ids = np.random.default_rng(0).integers(0, rows, rows)
    np.savez("rows.npz", ids=ids, values=np.ones((rows, 64), F))
    idle = peak_memory("inspect", "s")
    for flags in (["--add", "1:rows.npz"], ["--add", "1:s", "--add", "1:rows.npz"]):
        assert peak_memory("axpy", "s", *flags, "--memory", "32MiB") < idle + (64 << 20)
    found = embtool.lookup("s", np.arange(1000)).arrays["parameters"]
    np.testing.assert_array_equal(found[:, 0], 3 * np.bincount(ids)[:1000])


def test_records_that_name_no_table_go_by_the_name_of_their_file(cli):
    cli("create s a:3:2 b:3:2 --init zeros")
    Path("b.csv").write_text("id,v0,v1\n2,0.5,1.5\n")
    cli("axpy s --add 1:b.csv")
    cli("axpy s --add 2:b.csv --rename b=a")
    assert [parameters("s", name)[2].tolist() for name in "ab"] == [[1, 3], [0.5, 1.5]]
