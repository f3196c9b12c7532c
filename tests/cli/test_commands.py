"""What every command promises: replies, exit codes, dry runs, and never losing a file."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import embtool
from tests.support import (
    EMBTOOL,
    arrays_of,
    assert_same_bits,
    child_environment,
    files_under,
    random_rows,
    run_process,
)

VALUES = random_rows(50, 3)


@pytest.fixture(autouse=True)
def table_set(cli):
    np.save("w.npy", VALUES)
    cli("load t.emb w.npy --table ads --table-id 4 --optimizer rmsprop --shards 4 --hosts 2")


def test_inspect_has_the_keys_that_scripts_rely_on(cli):
    found = cli.json("inspect t.emb --per-shard --stats")
    assert found["version"] == 1
    assert found["layout"].items() >= {"strategy": "div", "shards": 4, "hosts": 2}.items()
    (table,) = found["tables"]
    expected = {"name": "ads", "rows": 50, "dim": 3, "dtype": "float32", "step": 0, "table_id": 4}
    assert table.items() >= {**expected, "slots": ["ms", "mom"]}.items()
    assert (table["optimizer"]["name"], table["optimizer"]["settings"]["rho"]) == ("rmsprop", 0.9)
    assert [(item["host"], item["rows"], item["bytes"]) for item in found["shards"]] == [
        (0, 13, 468),
        (0, 13, 468),
        (1, 12, 432),
        (1, 12, 432),
    ]
    assert table["stats"]["ms"]["mean"] == 1


def test_statistics_pool_over_blocks():
    values = random_rows(40_000, 4) + 1000
    values[7], values[8] = np.nan, 0
    np.save("big.npy", values)
    found = embtool.inspect("big.npy", stats=True, run=embtool.Run(memory=1 << 18)).statistics[
        "big"
    ]["parameters"]
    assert (found.not_finite, found.zeros, found.min, found.max) == (4, 4, 0, np.nanmax(values))
    assert found.mean == pytest.approx(np.nanmean(values, dtype=float))
    assert found.std == pytest.approx(np.nanstd(values, dtype=float))


def test_lookup_answers_in_the_order_asked(cli):
    found = cli.json("lookup t.emb 49 0 49 --table-id 4 --slots --where --memory 1")
    assert (found["table"], found["ids"]) == ("ads", [49, 0, 49])
    assert found["parameters"] == VALUES[[49, 0, 49]].tolist()
    assert found["slots"] == {"ms": [[1] * 3] * 3, "mom": [[0] * 3] * 3}
    assert found["where"][0] == {"host": 1, "shard": 3, "offset": 11}
    assert cli.json("lookup t.emb --shard-id 1")["ids"] == list(range(13, 26))
    row, values = cli("lookup t.emb 7").out.split("\t")
    assert row == "7"
    assert_same_bits(np.array(values.split(), np.float32), VALUES[7])


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ("50", "out of range"),
        ("-1", "negative"),
        ("1.5", "whole number"),
        ("9" * 30, "out of range"),
    ],
)
def test_lookup_refuses_what_is_no_row(cli, ids, cause):
    cli.fails(f"lookup t.emb 3 {ids}", ids, cause)


def test_json_has_no_bare_nan(cli):
    np.save("odd.npy", np.array([[np.nan, np.inf, -np.inf]]))
    assert cli.json("lookup odd.npy 0")["parameters"] == [["NaN", "Infinity", "-Infinity"]]
    assert cli.json("inspect odd.npy --stats")["tables"][0]["stats"]["parameters"]["mean"] == "NaN"


def test_a_seed_gives_the_same_rows_in_any_layout(cli):
    cli("create a.emb t:9000:16 --seed 5")
    cli("create b.emb t:9000:16 --seed 5 --topology v5p-64 --memory 64K")
    cli("create c.emb t:9000:16 --seed 6 --init uniform")
    normal, uniform = arrays_of("a.emb")["parameters"], arrays_of("c.emb")["parameters"]
    assert_same_bits(arrays_of("b.emb")["parameters"], normal)
    assert len(np.unique(normal, axis=0)) == 9000
    assert (normal.std(), np.abs(uniform).max()) == pytest.approx((0.25, 0.25), rel=0.01)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("load t.emb w.npy --table ads", ["t.emb", "'ads'", "--replace"]),
        ("create t.emb ads:5:5", ["already has"]),
        ("create t.emb x:5", ["NAME:ROWS:DIM"]),
        ("create t.emb x:0:5", ["0 x 5"]),
        ("create t.emb x:5:5 --optimizer rmsporp", ["Did you mean 'rmsprop'"]),
        ("create t.emb x:5:5 --optimizer rmsprop --set roh=1", ["'x'", "Did you mean 'rho'"]),
        ("create t.emb x:5:5 --optimizer rmsprop --set rho=2", ["rho", "up to 1"]),
        ("create t.emb x:5:5 --set table_id=4", ["'ads' and 'x'", "table_id 4"]),
        ("load t.emb nothing.npy", ["nothing.npy does not exist"]),
        ("load w.npy t.emb", ["comes first"]),
        ("load . w.npy", ["not a table set"]),
        ("load t.emb@1 w.npy", ["old version"]),
        ("load t.emb hdfs://host/w.npy", ["gs:// and s3://"]),
        ("inspect t.emb --table adz", ["t.emb", "Did you mean 'ads'"]),
        ("inspect t.emb --table-id 5", ["4 (ads)"]),
        ("inspect t.emb@9", ["no version 9"]),
        ("inspect t.emb --memory lots", ["not a size"]),
        ("inspect t.emb --per-shar", ["--per-shard"]),
        ("inspekt t.emb", ["inspect"]),
        ("lookup t.emb --shard-id x", ["--shard-id", "whole number"]),
        ("reshard t.emb", ["--topology"]),
        ("reshard w.npy --shards 2", ["destination"]),
        ("store t.emb w.npy", ["w.npy already exists", "--force"]),
        ("store t.emb out.bin2", ["--format"]),
        ("store w.npy w.npy --force", ["overlaps"]),
        ("store t.emb t.emb/out.h5", ["overlaps"]),
        ("shard t.emb . --force", ["overlaps"]),
        ("reshard t.emb t.emb --shards 2 --force", ["overlaps"]),
    ],
)
def test_bad_usage_is_explained_and_changes_nothing(cli, line, words):
    before = files_under(".")
    cli.fails(line, *words)
    assert files_under(".") == before


@pytest.mark.parametrize(
    "line",
    [
        "create new.emb x:5:5",
        "load t.emb w.npy --shards 3",
        "reshard t.emb --shards 3",
        "reshard t.emb new.emb --shards 3",
        "update t.emb g.npz",
        "shard t.emb shards",
        "store t.emb deep/out.h5",
    ],
)
def test_a_dry_run_plans_and_writes_nothing(cli, tmp_path, line):
    np.savez("g.npz", ids=[1], grads=np.ones((1, 3)))
    before = sorted(tmp_path.rglob("*")), files_under(".")
    assert cli.json(f"{line} --dry-run")["plan"]["bytes"] > 0
    assert (sorted(tmp_path.rglob("*")), files_under(".")) == before


def test_force_replaces_an_output(cli):
    cli("shard t.emb shards")
    cli("shard t.emb shards --shards 2 --force")
    assert len(list(Path("shards").iterdir())) == 2
    assert not list(Path().glob(".*"))


def test_a_table_too_large_for_the_disk_is_refused_before_writing(cli):
    cli.fails("create big.emb x:1000000000000:512", "not enough disk space", code=4)
    assert not Path("big.emb").exists()


def test_a_layout_given_to_load_moves_the_tables_already_there(cli):
    assert (
        cli.json("load t.emb w.npy --topology v6e-8").items()
        >= {"version": 2, "committed": True}.items()
    )
    assert cli.json("inspect t.emb")["layout"]["shards"] == 16
    assert_same_bits(arrays_of("t.emb", "ads")["parameters"], VALUES)
    assert cli.json("inspect t.emb@1")["layout"]["shards"] == 4
    cli.fails("reshard t.emb --shards 3 --if-version 1", "at version 2", code=3)


def test_inspect_loads_no_heavy_library():
    script = (
        "import sys; from embtool.cli.main import run; assert run(['inspect', 't.emb']) == 0;"
        "print(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], env=child_environment(), capture_output=True, check=True
    )
    loaded = set(done.stderr.decode().split())
    assert "numpy" in loaded
    assert not loaded & {"jax", "tensorstore", "pyarrow", "matplotlib", "h5py", "pydantic"}


def test_a_closed_pipe_ends_quietly():
    embtool.create("big.emb", "t:100000:8")
    command = [*EMBTOOL, "lookup", "big.emb", "--shard-id", "0"]
    with subprocess.Popen(
        command, env=child_environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        assert child.stdout.readline().startswith(b"0\t")
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 128 + signal.SIGPIPE)


def test_the_demo_runs_the_whole_job(cli):
    out = run_process("demo", "kept").stdout.decode()
    assert out.startswith("# A recommender has two tables")
    assert "$ embtool reshard model.emb --topology v6e-8" in out
    with np.load("kept/clicks.npz") as clicks:
        clicked = len(np.unique(clicks["ads"]))
    assert cli.json("diff kept/ads.npy kept/ads.h5", code=1)["rows_changed"] == clicked
    assert list(embtool.inspect("kept/ckpt").tables) == ["ads", "user"]
    cli.fails("demo kept", "not an empty directory")


def test_env_names_versions_and_devices():
    found = json.loads(run_process("env", "--json").stdout)
    assert found["versions"]["numpy"] == np.__version__
    assert found["devices"][0]["platform"] == "cpu"


@pytest.mark.parametrize(
    "line",
    [
        "store w.npy models/t.emb --format h5",
        "shard w.npy models",
        "shard w.npy models/t.emb/data",
        "store w.npy models/t.emb/versions/00000001.json --format npy",
    ],
)
def test_force_does_not_put_other_files_in_place_of_a_set(cli, line):
    cli("load models/t.emb t.emb")
    before = files_under("models")
    cli.fails(f"{line} --force", "the table set", "models/t.emb")
    assert files_under("models") == before


def test_replacing_a_table_says_what_is_lost(cli):
    warning = cli("load t.emb w.npy --table ads --replace").err
    assert "slots ms, mom" in warning
    assert "table_id 4" in warning
    cli("rollback t.emb 1")
    assert not cli("load t.emb w.npy --table ads --table-id 4 --optimizer rmsprop --replace").err


@pytest.mark.parametrize(
    "line",
    [
        "store t.emb sets/other.emb --format h5",
        "fdo export t.emb sets/other.emb",
        "report t.emb sets/other.emb/versions/00000001.json",
        "lookup t.emb 1 --output sets/other.emb/data/rows.npy",
        "reshard t.emb sets --shards 2",
    ],
)
def test_no_forced_output_harms_another_set(cli, line):
    np.savez("log.npz", ads=np.arange(32))
    cli("fdo scan t.emb log.npz --topology v5p-8 --batch-size 32 --save")
    cli("create sets/other.emb x:5:5")
    before = files_under("sets")
    cli.fails(f"{line} --force", "table set", "other.emb")
    assert files_under("sets") == before


def test_a_forced_copy_of_a_set_replaces_an_earlier_one(cli):
    cli("reshard t.emb copy.emb --shards 2")
    cli.fails("reshard t.emb copy.emb --shards 3 --force --once key", "no DEST")
    cli("reshard t.emb copy.emb --shards 3 --force")
    assert cli.json("inspect copy.emb")["layout"]["shards"] == 3
