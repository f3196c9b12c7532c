"""Adding and evicting keys, gradients by key, and the spread of new rows."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import embtool
from embtool.tableset import once
from tests.support import arrays_of, assert_same_bits, files_under, in_group, random_rows
from tests.support.keys import keys_of, write_keys, write_parquet

ROWS = 3000
KEYS = [f"k{id}" for id in range(ROWS)]


@pytest.fixture
def keyed(cli):
    cli(f"create t.emb t:{ROWS}:2 --optimizer adagrad --set lr=0.5 --shards 6 --hosts 2")
    write_keys("keys", KEYS)
    cli("remap t.emb --old-keys keys")
    shutil.copytree("t.emb", "other.emb")
    return arrays_of("t.emb")


def assert_same_tables(one, other):
    assert_same_bits(arrays_of(one), arrays_of(other))
    assert keys_of(one) == keys_of(other)


def test_added_keys_get_the_rows_of_a_whole_remap_and_cost_little(cli, keyed):
    write_keys("add", ["b", "k7", "é", "b"])
    before = files_under("t.emb")
    assert "would move to format 2" in cli("remap t.emb --add-keys add --dry-run").err
    assert files_under("t.emb") == before
    assert "3,000 kept, 2 new, 0 dropped" in cli("remap t.emb --add-keys add").out
    new = [data for path, data in files_under("t.emb").items() if path not in before]
    assert sum(map(len, new)) < 20_000 < sum(map(len, before.values())) / 4
    write_keys("all", [*KEYS, "b", "é"])
    cli("remap other.emb --new-keys all")
    assert_same_tables("t.emb", "other.emb")
    assert cli.json("lookup t.emb 3001 2999")["keys"] == ["é", "k2999"]
    cli("verify t.emb")


def test_dropping_closes_the_gaps(cli, keyed):
    write_keys("drop", ["k2999", "gone", "k0", "k5"])
    write_keys("add", ["new"])
    assert "lacks 1 of the keys" in cli("remap t.emb --drop-keys drop --add-keys add").err
    kept = [id for id in range(ROWS) if id not in (0, 5, 2999)]
    assert keys_of("t.emb") == [*(KEYS[id] for id in kept), "new"]
    assert_same_bits(arrays_of("t.emb")["parameters"][:-1], keyed["parameters"][kept])


def test_lists_that_change_nothing_or_are_refused(cli, keyed, monkeypatch):
    before = files_under("t.emb")
    Path("empty").touch()
    write_keys("spaced", ["k1 "])
    write_keys("one", ["k1"])
    for flags in ("--add-keys empty", "--drop-keys empty", "--add-keys keys"):
        assert "nothing to change" in cli(f"remap t.emb {flags}").out
    cli.fails("remap t.emb --drop-keys keys", "no rows left")
    cli.fails("remap t.emb --drop-keys one --add-keys keys", "'k1' is in both")
    cli.fails("remap t.emb --drop-keys one --add-keys spaced", "spaces around")
    cli.fails("remap t.emb --new-keys keys --add-keys one", "whole vocabulary")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"new\n")))
    cli.fails("remap t.emb --add-keys - --drop-keys -", "stdin")
    for scale in ("-1", "nan", "wide", "1e38", "1 --init zeros"):
        cli.fails(f"remap t.emb --add-keys spaced --init-scale {scale}", "--init-scale")
    assert files_under("t.emb") == before


@pytest.mark.parametrize("init", ["normal", "uniform"])
def test_new_rows_take_the_spread_of_the_table(cli, init):
    values = 7 * random_rows(900, 16)
    values[:3], values[3:200] = np.array([np.nan, 1e30, np.inf])[:, None], 0
    np.save("t.npy", values)
    cli("load t.emb t.npy")
    cli(f"resize t.emb --rows 1500 --init {init} --init-scale table")
    assert arrays_of("t.emb")["parameters"][900:].std() == pytest.approx(7, rel=0.05)
    embtool.reset("t.emb", range(500), init_scale=0.01)
    assert arrays_of("t.emb")["parameters"][:500].std() == pytest.approx(0.01, rel=0.05)
    cli("create u.emb u:500:16 --init-scale 3")
    assert arrays_of("u.emb")["parameters"].std() == pytest.approx(3, rel=0.05)


def write_records(path, keys, grads):
    if path.endswith(".parquet"):
        write_parquet(path, key=keys, grad=np.array(grads))
    elif path.endswith(".csv"):
        lines = [f'"{key}",{a},{b}' for key, (a, b) in zip(keys, grads, strict=True)]
        Path(path).write_text("\n".join(["key,g0,g1", *lines]))
    elif path.endswith(".jsonl"):
        lines = [json.dumps({"key": key, "grad": g}) for key, g in zip(keys, grads, strict=True)]
        Path(path).write_text("\n".join(lines))
    else:
        table = pa.table({"key": pa.array(keys).dictionary_encode(), "grad": grads})
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=2)


@pytest.mark.parametrize("file", ["g.csv", "g.jsonl", "g.parquet", "g.arrows"])
def test_gradients_by_key_equal_those_by_id(cli, keyed, file):
    grads = [[1.5, 2.5], [-1.5, 0.5], [3.5, 1.5], [0.5, 0.5], [2.5, -2.5]]
    write_records(file, ["k9", "007", "k9", "1 2", "007"], grads)
    before = files_under("t.emb")
    cli.fails(f"update t.emb {file}", file, "no key '007'", "--unknown-keys add")
    assert cli.json(f"update t.emb {file} --unknown-keys add --dry-run")["keys_added"] == 2
    assert files_under("t.emb") == before
    assert "2 new keys" in cli(f"update t.emb {file} --unknown-keys add --seed 4").out
    write_keys("add", ["007", "1 2"])
    cli("remap other.emb --add-keys add --seed 4")
    embtool.update("other.emb", {"ids": [9, 3000, 9, 3001, 3000], "grads": grads})
    assert_same_tables("t.emb", "other.emb")


@pytest.mark.parametrize("lazy", [True, False])
def test_a_group_adds_keys_between_files_as_one_process_does(keyed, lazy):
    Path("a.jsonl").write_text('{"key": ["x", "k1"], "weights": [2, 3], "grad": [1, 2]}')
    write_records("b.csv", ["y", "x", "k1499", "k1500"], [[1.5, 2.5]] * 4)
    by_id = {"ids": [3000, 1500], "grads": np.ones((2, 2))}
    options = {"unknown_keys": "add", "init_scale": "table", "settings": {"lazy": lazy}}
    inputs = ["a.jsonl", by_id, "b.csv"]
    in_group(
        2, lambda group: embtool.update("t.emb", inputs, run=embtool.Run(group=group), **options)
    )
    for item in inputs:
        embtool.update("other.emb", item, **options)
    assert_same_tables("t.emb", "other.emb")
    assert keys_of("t.emb")[ROWS:] == ["x", "y"]


def test_gradients_whose_keys_cannot_be_used(cli, keyed):
    write_records("blank.csv", ["k1", ""], [[1.5, 2.5]] * 2)
    cli.fails("update t.emb blank.csv --unknown-keys add", "line 3", "empty key")
    write_records("nan.csv", ["new"], [["nan", 2.5]])
    before = files_under("t.emb")
    cli.fails("update t.emb nan.csv --unknown-keys add", "line 2", "NaN")
    assert files_under("t.emb") == before
    Path("both.csv").write_text("index,key,g0,g1\n0,k9,1.5,2.5\n")
    cli.fails("update t.emb both.csv", "--key-column key")
    cli("update t.emb both.csv --key-column key")
    changed = arrays_of("t.emb")["parameters"] != keyed["parameters"]
    assert np.flatnonzero(changed.any(axis=1)).tolist() == [9]
    cli("create bare.emb t:5:2 --optimizer sgd")
    cli.fails("update bare.emb blank.csv --lr 1", "has no keys")


@pytest.mark.parametrize("rival", ["request_id", "row", "index"])
def test_a_column_that_may_not_be_ids_never_overrules_the_keys(cli, keyed, rival):
    write_parquet("g.parquet", **{rival: [0]}, token=["k9"], grad=np.ones((1, 2)))
    for line in ("update t.emb g.parquet", "axpy t.emb --add 1:g.parquet"):
        cli.fails(line, f"--id-column {rival} or --key-column token")
    write_records("g.jsonl", ["k9"], [[1.5, 1.5]])
    cli.fails("axpy t.emb --add 1:g.jsonl", "only update")
    cli("update t.emb g.parquet --key-column token")
    assert cli("find t.emb --changed other.emb --print ids").out == "9\n"
    cli(f"axpy other.emb --add 1:g.parquet --id-column {rival}")
    assert cli("find other.emb --changed other.emb@2 --print ids").out == "0\n"


def test_replacing_a_table_warns_that_its_keys_go(cli, keyed):
    assert "loses" not in cli("load t.emb other.emb --replace").err
    cli("store t.emb t.npz")
    assert "loses its keys" in cli("load t.emb t.npz --replace").err


def test_a_shard_is_not_replaced_from_another_vocabulary(cli, keyed):
    write_keys("drop", ["k1"])
    write_keys("add", ["new"])
    cli("remap t.emb --drop-keys drop --add-keys add")
    cli.fails("load t.emb other.emb --replace --shard-id 0", "id 1 has the key 'k1', but 'k2'")
    cli("load other.emb t.emb@2 --replace --shard-id 0")


@pytest.mark.parametrize("line", ["reset t.emb --keys", "remap t.emb --drop-keys"])
def test_an_empty_list_leaves_the_once_key_for_the_retry(cli, keyed, line):
    write_keys("list", [])
    assert not cli.json(f"{line} list --once night")["committed"]
    write_keys("list", ["k1"])
    assert cli.json(f"{line} list --once night")["committed"]
    assert cli.json(f"{line} list --once night")["already_committed_as"] == 3


def test_safetensors_keeps_keys_and_refuses_damaged_ones(cli, keyed):
    assert not cli("store t.emb t.safetensors").err
    assert_same_tables("t.safetensors", "t.emb")
    data = Path("t.safetensors").read_bytes()
    for damage, cause in ((b"k2998k2998", "the same one"), (b"k2998k299\xff", "UTF-8")):
        Path("bad.safetensors").write_bytes(data.replace(b"k2998k2999", damage))
        cli.fails("load new.emb bad.safetensors", cause)


@pytest.mark.oracle
def test_growth_increments_and_once_keys_in_a_bucket(cli, keyed, bucket, monkeypatch):
    monkeypatch.setattr(once, "MOST_IN_MANIFEST", 1)
    live, serving = f"{bucket}/live.emb", f"{bucket}/serving.emb"
    cli(f"load {live} t.emb")
    cli(f"load {serving} t.emb")
    write_keys("add", ["a", "b"])
    write_records("g.csv", ["c", "a", "k3"], [[1.5, 2.5]] * 3)
    for path in (live, "other.emb"):
        cli(f"remap {path} --add-keys add --once first")
        cli(f"update {path} g.csv --unknown-keys add --memory 20K --once second")
    assert cli.json(f"compact {live} --once first")["already_committed_as"] == 2
    cli(f"store {live} {bucket}/d.safetensors --since 1")
    cli(f"load {serving} {bucket}/d.safetensors")
    for path in (live, serving):
        assert_same_tables(path, "other.emb")
        cli(f"verify {path}")
