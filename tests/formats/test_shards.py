"""Shard files and per-shard arrays, as the Load and Retrieve ops take and give them."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import embtool
from tests.support import arrays_of, assert_same_bits, files_under, random_rows

ARRAYS = {
    name: random_rows(23, 5, seed) ** 2 for seed, name in enumerate(["parameters", "ms", "mom"])
}


@pytest.fixture(autouse=True)
def table_set(cli):
    np.savez("in.npz", **ARRAYS)
    cli("load t.emb in.npz --table ads --optimizer rmsprop --shards 4 --hosts 2 --strategy mod")


def shard_file(shard, shards=4, folder="shards"):
    return Path(f"{folder}/shard-{shard:05d}-of-{shards:05d}.h5")


@pytest.mark.parametrize(
    ("strategy", "rows_of"),
    [
        ("mod", lambda values, shard: values[shard::5]),
        ("div", lambda values, shard: np.array_split(values, 5)[shard]),
    ],
)
def test_a_file_holds_the_operands_of_the_load_op(cli, strategy, rows_of):
    config = np.random.default_rng(0).bytes(100_000)
    Path("config.pb").write_bytes(config)
    cli("load c.emb t.emb --set table_id=3 --set config_file=config.pb")
    cli(f"shard c.emb shards --table-id 3 --shards 5 --strategy {strategy}")
    for shard in range(5):
        with h5py.File(shard_file(shard, 5)) as file:
            group = file["ads"]
            expected = {
                name: np.ascontiguousarray(rows_of(values, shard))
                for name, values in ARRAYS.items()
            }
            assert_same_bits({name: data[...] for name, data in group.items()}, expected)
            attributes = {"table_name": "ads", "table_id": 3, "num_shards": 5, "shard_id": shard}
            attributes |= {"strategy": strategy, "rotation": 0, "rows": 23, "step": 0}
            assert {name: group.attrs[name] for name in attributes} == attributes
            assert bytes(group.attrs["config"]) == config
    assert embtool.inspect("shards").tables == embtool.inspect("c.emb").tables


def test_an_empty_shard_holds_a_dummy_row(cli):
    cli("shard t.emb shards --topology v5p-16")
    with h5py.File(shard_file(31, 32)) as file:
        assert file["ads/ms"][...].tolist() == [[0] * 5]
        assert (file["ads"].attrs["table_id"], bytes(file["ads"].attrs["config"])) == (-1, b"")
    assert_same_bits(arrays_of("shards"), ARRAYS)


def test_rotated_shards_load_in_any_order_with_their_layout(cli):
    cli("create s.emb a:70:8 b:41:8 --topology v6e-4 --stack auto --batch-size 64")
    cli("shard s.emb shards")
    with h5py.File(shard_file(2, 8)) as file:
        assert_same_bits(
            file["b/parameters"][...], arrays_of("s.emb", "b")["parameters"][::8].copy()
        )
    embtool.load("back.emb", sorted(Path("shards").iterdir(), reverse=True))
    assert embtool.diff("s.emb", "back.emb").equal
    assert embtool.inspect("back.emb").layout == embtool.inspect("s.emb").layout


def test_hosts_can_each_write_their_own_shards(cli):
    cli("shard t.emb shards --shard-id 3 --shard-id 0")
    cli.fails("load back.emb shards", "shards", "'ads'", "missing: 1, 2")
    cli("shard t.emb shards --shard-id 1 --shard-id 2")
    cli.fails("shard t.emb shards --shard-id 1", "--force")
    cli.fails("shard t.emb shards --shard-id 4", "no shard 4")
    assert_same_bits(arrays_of("shards"), ARRAYS)


def test_repeated_and_foreign_shards_are_refused(cli):
    cli("shard t.emb shards")
    cli.fails(f"load back.emb shards {shard_file(1)}", "repeats shard 1")
    cli("create other.emb ads:23:5 --optimizer rmsprop --shards 4 --strategy mod")
    cli("shard other.emb shards --shard-id 2 --force")
    cli.fails("load back.emb shards", str(shard_file(2)), "different sources")
    embtool.update("t.emb", {"ids": [0], "grads": np.ones((1, 5))})
    cli("shard t.emb shards --shard-id 2 --force")
    cli.fails("load back.emb shards", str(shard_file(2)), "'ads'", "step (1, not 0)")
    assert not Path("back.emb").exists()


@pytest.mark.parametrize("form", ["shard file", "retrieved arrays"])
def test_one_shard_is_replaced(cli, form):
    new = {name: values[2::4] + 1 for name, values in ARRAYS.items()}
    if form == "shard file":
        cli("shard t.emb shards --shard-id 2")
        with h5py.File(source := shard_file(2), "r+") as file:
            for name, values in new.items():
                file["ads"][name][...] = values
        cli.fails(f"load t.emb {source} --replace --shard-id 1", "missing: 1")
    else:
        np.savez(source := "host2.npz", **new)
        cli.fails(f"load t.emb {source} --replace --shard-id 3", "6 rows", "5 of them")
    cli(f"load t.emb {source} --replace --shard-id 2")
    expected = {name: values.copy() for name, values in ARRAYS.items()}
    for name, values in expected.items():
        values[2::4] = new[name]
    assert_same_bits(arrays_of("t.emb"), expected)


def test_shard_files_reshard_into_shard_files(cli):
    cli("shard t.emb shards")
    cli("reshard shards three --shards 3")
    with h5py.File(shard_file(1, 3, "three")) as file:
        assert_same_bits(file["ads/mom"][...], ARRAYS["mom"][1::3].copy())


def save_hosts(count):
    for shard in range(count):
        np.savez(
            f"host{shard}.npz", **{name: values[shard::count] for name, values in ARRAYS.items()}
        )


def test_per_shard_arrays_are_matched_by_number(cli):
    save_hosts(12)
    cli.fails("load back.emb host{shard}.npz", "--source-layout")
    cli("load back.emb host{shard}.npz --source-layout mod --table ads")
    assert_same_bits(arrays_of("back.emb", "ads"), ARRAYS)
    assert cli.json("inspect back.emb")["layout"]["shards"] == 12


def test_slots_may_have_per_shard_files_of_their_own(cli):
    for name, values in ARRAYS.items():
        for shard, part in enumerate(np.array_split(values, 3)):
            np.save(f"{name}-{shard:03d}.npy", part)
    cli(
        "load back.emb parameters-{shard}.npy --slot ms=ms-{shard}.npy --slot mom=mom-{shard}.npy "
        "--source-layout div:3"
    )
    assert_same_bits(arrays_of("back.emb"), ARRAYS)


def test_gaps_and_wrong_sizes_in_per_shard_arrays_are_refused(cli):
    save_hosts(4)
    line, before = "load t.emb host{shard}.npz --source-layout mod", files_under("t.emb")
    cli.fails(f"{line}:5", "4 shards", "says 5")
    shutil.move("host1.npz", "spare.npz")
    cli.fails(line, "shard 1 is missing")
    shutil.move("host3.npz", "host1.npz")
    cli.fails(line, "host1.npz", "5 rows")
    assert files_under("t.emb") == before


@pytest.mark.parametrize("shards", [3, 30])
def test_per_shard_arrays_are_written(cli, shards):
    cli(f"store t.emb out/host{{shard}}.npz --shards {shards}")
    for shard in range(shards):
        with np.load(f"out/host{shard}.npz") as file:
            assert_same_bits(file["ads/ms"], ARRAYS["ms"][shard::shards].copy())
    assert_same_bits(arrays_of("out/host{shard}.npz", source_layout="mod"), ARRAYS)
    cli.fails("store t.emb out/host{shard}.npz --shards 2 --force", "host2.npz exists")


@pytest.mark.parametrize("strategy", ["div", "mod"])
@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "vec", "bin", "parquet"])
def test_per_shard_records_read_back(cli, suffix, strategy):
    pattern, values = f"part-{{shard}}.{suffix}", {"parameters": ARRAYS["parameters"]}
    if suffix == "parquet":  # The others hold no slots.
        values["ms"] = ARRAYS["ms"]
    np.savez("w.npz", **values)
    cli(f"store w.npz {pattern} --shards 11 --strategy {strategy}")
    cli.fails(f"load back.emb {pattern}", "--source-layout")
    cli.fails(f"load back.emb part-*.{suffix}", "both have the")
    cli(f"load back.emb {pattern} --source-layout {strategy}")
    assert_same_bits(arrays_of("back.emb"), values)


@pytest.mark.parametrize(("label", "cause"), [("id", "need the ids 0 to 1"), ("key", "has keys")])
def test_per_shard_records_that_name_their_own_rows_are_refused(cli, label, cause):
    for shard in range(2):
        Path(f"p{shard}.csv").write_text(f"{label},e0\n{shard},0.5\n{shard + 2},1.5\n")
    cli.fails("load back.emb p{shard}.csv --source-layout div", "p0.csv", cause)


def test_a_rotation_that_arrays_cannot_record_is_refused(cli):
    cli("create s.emb a:70:8 b:41:8 --topology v6e-4 --stack auto")
    cli.fails("store s.emb host{shard}.npz", "'b'", "rotated")
