"""`verify` and `diff`, against faults that the tests place themselves."""

import json
import signal
import subprocess
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import embtool
from embtool.ops.history import prune
from embtool.ops.read.verify.verify import follow
from embtool.storage.local import LocalFile
from tests.support import EMBTOOL, child_environment, files_under, in_group, random_rows


def problems(cli, line):
    return cli.json(f"verify {line}", code=1)["problems"]


@pytest.fixture
def host_file(cli):
    """The second of two, which holds ids 2000 to 3999 of `ads`."""
    np.save("ads.npy", random_rows(4000, 16))
    cli("load t.emb ads.npy --optimizer adagrad --shards 4 --hosts 2")
    return next(Path("t.emb/data").glob("*-00001.h5"))


def test_a_flipped_bit_is_named_by_file_table_array_and_rows(cli, host_file):
    data = bytearray(host_file.read_bytes())
    data[data.index(random_rows(4000, 16)[3210].tobytes())] ^= 1
    host_file.write_bytes(data)
    (found,) = problems(cli, "t.emb")
    assert (found["file"], found["table"], found["array"]) == (str(host_file), "ads", "parameters")
    assert found["rows"][0] <= 3210 <= found["rows"][1] < found["rows"][0] + 64
    cli("verify t.emb --quick")
    cli("lookup t.emb 3000")
    cli.fails("lookup t.emb 3210", host_file.name, "'ads'", code=4)


@pytest.mark.parametrize("option", ["", "--quick"])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"short")])
def test_a_lost_file_is_named_with_its_rows(cli, host_file, harm, option):
    harm(host_file)
    (found,) = problems(cli, f"t.emb {option}")
    assert (found["file"], found["table"], found["rows"]) == (str(host_file), "ads", [2000, 3999])
    cli.fails("store t.emb out.h5", host_file.name, "ids 2000 to 3999", code=4)


@pytest.mark.parametrize("folder_stays", [False, True])
def test_a_set_without_manifests_is_damaged_and_not_unknown(cli, host_file, folder_stays):
    cli("reshard t.emb --shards 1")
    for path in Path("t.emb/versions").iterdir():
        path.unlink()
    if not folder_stays:
        Path("t.emb/versions").rmdir()
    (found,) = problems(cli, "t.emb")
    assert (found["kind"], found["file"]) == ("damaged", "t.emb")
    for line in ("log t.emb", "lookup t.emb 0"):
        cli.fails(line, "lost its manifests", code=4)


def test_a_sound_set_is_read_once(cli, host_file, monkeypatch):
    read, real = [], LocalFile.read_extents

    def counting(file, offsets, sizes, out):
        read.append(len(out))
        real(file, offsets, sizes, out)

    monkeypatch.setattr(LocalFile, "read_extents", counting)
    cli("verify t.emb")
    assert 0.95 < sum(read) / sum(map(len, files_under("t.emb/data").values())) < 1.1


def test_damaged_history_is_reported_until_it_is_accepted(cli, host_file):
    cli("reshard t.emb --shards 2")
    Path("t.emb/versions/00000001.json").write_text("{}")
    (found,) = problems(cli, "t.emb --quick")
    assert found["file"].endswith("00000001.json")
    cli("verify t.emb@2")
    cli("prune t.emb --keep 5")
    cli("verify t.emb")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, ml_dtypes.bfloat16])
def test_unhealthy_values_are_found_in_any_dtype(cli, dtype):
    parameters, ms = random_rows(50, 3, dtype=dtype), np.ones((50, 3), dtype)
    parameters[[4, 9], 1], parameters[20, 0] = np.nan, -np.inf
    parameters[30, 2], parameters[31, 2] = -ml_dtypes.finfo(dtype).max / 2, 1000
    ms[7, 0], ms[8, 0] = -1e-3, -0.0
    save_file({"t/parameters": parameters, "t/ms": ms, "t/mom": -np.abs(ms)}, "t.safetensors")
    found = problems(cli, "t.safetensors")
    assert [
        (item["array"], item["rows"]) for item in sorted(found, key=lambda item: item["rows"])
    ] == [
        ("parameters", [4, 9]),
        ("ms", [7, 7]),
        ("parameters", [20, 20]),
        ("parameters", [30, 30]),
    ]
    text = " ".join(item["message"] for item in found)
    assert all(word in text for word in ("NaN in 2 rows", "infinity", "negative", "limit"))


def test_shard_files_of_different_steps_are_a_problem(cli, host_file):
    cli("shard t.emb shards")
    with h5py.File("shards/shard-00002-of-00004.h5", "r+") as file:
        file["ads"].attrs["step"] = 7
    (found,) = problems(cli, "shards")
    assert "shard-00002" in found["message"]
    assert "step" in found["message"]


def test_the_fingerprint_follows_the_values_alone(cli, host_file):
    cli("store t.emb t.npz")
    cli("shard t.emb shards --shards 7 --strategy mod")
    lines = ("t.emb", "t.npz --memory 100K", "shards")
    (fingerprint,) = {cli.json(f"verify {line}")["fingerprint"] for line in lines}
    arrays = dict(np.load("t.npz"))
    arrays["ads/parameters"][[0, 3999]] = arrays["ads/parameters"][[3999, 0]]
    np.savez("swapped.npz", **arrays)
    assert cli.json("verify swapped.npz")["fingerprint"] != fingerprint


def test_following_takes_each_version_in_turn_and_passes_over_pruned_ones(host_file, caplog):
    versions = follow("t.emb", interval=0)
    assert next(versions).version == 1
    for shards in (2, 3, 5):
        embtool.reshard("t.emb", target=embtool.Target(shards=shards))
    prune("t.emb", keep=2)
    assert [(found.version, found.ok) for found in (next(versions), next(versions))] == [
        (3, True),
        (4, True),
    ]
    assert "version 2 of t.emb was pruned" in caplog.text


def test_follow_prints_a_line_for_each_version_until_interrupted(cli, host_file):
    command = [*EMBTOOL, "verify", "t.emb", "--follow", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=child_environment()) as process:
        try:
            assert json.loads(process.stdout.readline())["ok"]
            np.save("bad.npy", np.full((2, 2), np.nan))
            cli("load t.emb bad.npy")
            second = json.loads(process.stdout.readline())
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait() == 130
    assert (second["version"], second["ok"]) == (2, False)
    cli.fails("verify ads.npy --follow", "not a table set")


def test_diff_reports_rows_size_and_first_ids_in_any_layout(cli):
    values = random_rows(3000, 4)
    np.save("a.npy", values)
    cli("load t.emb a.npy --shards 6 --hosts 2 --strategy mod")
    assert cli.json("diff t.emb a.npy") == {
        **cli.json("diff a.npy t.emb"),
        "equal": True,
        "rows_changed": 0,
    }
    changed = values.copy()
    changed[100::200, 1] += 0.25
    changed[2999, 0] += 2
    np.save("b.npy", changed)
    (table,) = cli.json("diff t.emb b.npy --memory 20K", code=1)["tables"]
    assert (table["rows_changed"], table["first_ids"]) == (16, list(range(100, 2000, 200)))
    assert table["largest_difference"] == pytest.approx(2)
    assert cli.json("diff t.emb b.npy --atol 0.3", code=1)["rows_changed"] == 1
    cli("diff t.emb b.npy --atol 2.1")
    cli.fails("diff t.emb b.npy --atol -1", "0 or more")


@pytest.mark.parametrize("shards", [2, 3, 8])
def test_diff_of_large_shards_names_the_rows_by_id(cli, shards):
    before = random_rows(20_001, 64)
    after, ids = before[:-6].copy(), [3, 4, 9, 10_001, 19_994]
    after[ids, [0, 63, 5, 5, 1]] = [1, 2, 3, 4, 5]
    np.save("before.npy", before)
    np.save("after.npy", after)
    cli("load a.emb before.npy --shards 4 --strategy mod")
    cli(f"load b.emb after.npy --shards {shards} --strategy mod")
    (found,) = embtool.diff("a.emb", "b.emb", run=embtool.Run(memory="16MiB")).tables
    assert (found.rows_changed, found.first_ids) == (len(ids), ids)
    assert found.largest_difference == np.abs(after.astype(float) - before[:-6]).max()


def test_diff_is_bit_for_bit_without_a_tolerance(cli):
    np.save("a.npy", np.array([[0.0], [np.nan], [np.inf]], np.float32))
    np.save("b.npy", np.array([[-0.0], [np.nan], [np.inf]], np.float32))
    np.save("c.npy", np.array([[0.0], [1], [np.inf]], np.float64))
    assert cli.json("diff a.npy b.npy", code=1)["tables"][0]["first_ids"] == [0]
    cli("diff a.npy b.npy --rtol 1e-9")
    (table,) = cli.json("diff a.npy c.npy", code=1)["tables"]
    assert (table["first_ids"], table["largest_difference"]) == ([1], "Infinity")
    assert "float64" in table["mismatches"][0]


def test_diff_names_differing_shapes_slots_and_tables(cli):
    cli("create a.emb ads:10:4 old:3:2 --optimizer adagrad")
    cli("create b.emb ads:12:4 new:3:2")
    out = cli("diff a.emb b.emb", code=1).out
    for words in ("10 x 4 and 12 x 4", "accumulators and none", "old: only in a", "new: only in b"):
        assert words in out


def test_a_group_counts_each_unhealthy_row_once():
    values = np.ones((50_000, 8), np.float32)
    values[[3, 25_000, 49_999], 0] = np.nan
    np.save("nan.npy", values)

    def work(group):
        return embtool.verify("nan.npy", run=embtool.Run(memory=1 << 20, group=group))

    for found in in_group(3, work):
        (problem,) = found.problems
        assert problem.rows == (3, 49_999)
        assert "NaN in 3 rows" in problem.message
