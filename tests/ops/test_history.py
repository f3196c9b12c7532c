"""`log`, `rollback`, `compact`, `prune`, retention and `--once`."""

import shutil
import sys
from pathlib import Path
from subprocess import check_output

import numpy as np
import pytest

import embtool
from embtool.ops.history import compact, prune, rollback
from tests.support import (
    arrays_of,
    assert_same_bits,
    child_environment,
    files_under,
    in_group,
    random_rows,
)

RECORD = (
    "fdo record t.emb --program-key p --table ads --max-ids 9 --max-uniques 5 --sample-count 8 "
    "--num-replica 2 --feature-width 4 --num-sc-per-chip 4"
)


def step(cli, row, options=""):
    np.savez("g.npz", ids=[row], grads=random_rows(1, 4, seed=row))
    return cli.json(f"update t.emb g.npz --lr 0.1 --table ads {options}")


def kept(cli):
    return [entry["version"] for entry in cli.json("log t.emb")["versions"]]


def size_of(folder):
    return sum(map(len, files_under(folder).values()))


def manifest(version):
    return Path(f"t.emb/versions/{version:08d}.json")


@pytest.fixture
def states(cli):
    """The arrays of versions 1 to 4, of which the last three have the keys k2 to k4."""
    cli("create t.emb ads:5000:4 --optimizer adagrad --shards 4 --hosts 2")
    found = {1: arrays_of("t.emb")}
    for version in (2, 3, 4):
        step(cli, version, f"--once k{version}")
        found[version] = arrays_of("t.emb")
    return found


def test_log_says_what_made_each_version(cli, states):
    cli(RECORD)
    entries = cli.json("log t.emb")["versions"]
    assert [(item["version"], item["once"], item["wrote_rows"]) for item in entries] == [
        (5, None, False),
        (4, "k4", True),
        (3, "k3", True),
        (2, "k2", True),
        (1, None, True),
    ]
    lines = [line.split() for line in cli("log t.emb@2").out.splitlines()]
    assert [(line[0], line[2]) for line in lines[1:]] == [("2", "update"), ("1", "create")]
    assert len(cli.json("log t.emb -n 2")["versions"]) == 2
    cli.fails("log g.npz", "not a table set")
    cli.fails("log t.emb@9", "1 to 5")


def test_a_rollback_is_a_new_version_and_forgets_the_keys_it_undoes(cli, states):
    assert not cli.json("rollback t.emb 2 --dry-run")["committed"]
    assert cli.json("rollback t.emb 2")["version"] == 5
    assert_same_bits(arrays_of("t.emb"), states[2])
    assert_same_bits(arrays_of("t.emb@4"), states[4])
    assert cli.json("inspect t.emb")["tables"][0]["step"] == 1
    assert not step(cli, 2, "--once k2")["committed"]
    assert step(cli, 3, "--once k3")["committed"]
    assert_same_bits(arrays_of("t.emb"), states[3])
    cli("rollback t.emb 4 --once undo")
    assert not step(cli, 4, "--once k4")["committed"]
    assert not cli.json("rollback t.emb 4 --once undo")["committed"]
    cli("prune t.emb --keep 1")
    assert_same_bits(arrays_of("t.emb"), states[4])
    cli.fails("rollback t.emb 2", "pruned")
    cli.fails("rollback t.emb 99", "does not exist")


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_the_spare_copy_restores_a_damaged_newest_manifest(cli, states, harm):
    cli("prune t.emb --keep 1")
    harm(manifest(5))
    cli.fails("inspect t.emb", "00000005.json", "embtool log", code=4)
    assert "rollback can restore it" in cli("log t.emb").out
    cli("rollback t.emb 5")
    cli("verify t.emb")
    assert_same_bits(arrays_of("t.emb"), states[4])
    assert not step(cli, 4, "--once k4")["committed"]


def test_a_rollback_past_unreadable_manifests_deletes_none_of_their_files(cli, states):
    for path in (manifest(3), manifest(4), Path("t.emb/versions/newest")):
        path.write_text("{")
    deltas = files_under("t.emb/deltas")
    assert [bool(item["damage"]) for item in cli.json("log t.emb")["versions"]] == [1, 1, 0, 0]
    cli.fails("rollback t.emb 3", "00000003.json", code=4)
    assert cli.json("rollback t.emb 2")["damaged_versions"] == [3, 4]
    assert files_under("t.emb/deltas") == deltas
    cli("verify t.emb")
    assert_same_bits(arrays_of("t.emb"), states[2])


def test_a_rollback_leaves_damaged_files_behind_but_will_not_go_back_to_them(cli, states):
    (newest,) = Path("t.emb/deltas").glob("00000004-*")
    newest.unlink()
    cli("rollback t.emb 3")
    cli("verify t.emb")
    cli.fails("rollback t.emb 4", newest.name, "choose another", code=4)


def test_a_set_that_lost_every_manifest_is_not_cleared_by_a_load(cli, states):
    shutil.rmtree("t.emb/versions")
    Path("t.emb/versions").mkdir()
    before = files_under("t.emb")
    cli.fails("create t.emb ads:5:4", "lost its manifests", code=4)
    assert files_under("t.emb") == before


def test_ten_versions_that_wrote_rows_are_kept_and_keys_outlive_them(cli, states):
    for _ in range(3):
        cli(RECORD)
    for row in range(6):
        step(cli, row)
    assert kept(cli)[-1] == 1
    step(cli, 9)
    step(cli, 10)
    assert kept(cli) == list(range(15, 2, -1))
    cli.fails("inspect t.emb@2", "pruned", "oldest one kept is 3")
    assert_same_bits(arrays_of("t.emb@3"), states[3])
    assert step(cli, 2, "--once k2")["already_committed_as"] == 2


def test_compact_and_prune_give_the_disk_back(cli, states):
    fresh = size_of("t.emb/data")
    assert cli.json("compact t.emb")["deltas"] > 0
    assert not cli.json("compact t.emb")["committed"]
    disk, before = cli.json("inspect t.emb")["disk"], files_under("t.emb")
    assert (disk["total_bytes"], disk["deltas"]) == (size_of("t.emb"), 0)
    assert disk["version_bytes"] == fresh + manifest(5).stat().st_size
    promised = cli.json("prune t.emb --keep 1 --dry-run")["bytes_freed"]
    assert "would prune 4 versions" in cli("prune t.emb --keep 1 --dry-run").out
    assert files_under("t.emb") == before
    held = size_of("t.emb/data") + size_of("t.emb/deltas")
    assert cli.json("prune t.emb --keep 1")["bytes_freed"] == promised == held - fresh
    assert (size_of("t.emb/data"), size_of("t.emb/deltas"), kept(cli)) == (fresh, 0, [6, 5])
    assert not cli.json("prune t.emb --keep 1")["committed"]
    assert_same_bits(arrays_of("t.emb"), states[4])
    assert cli.json("inspect t.emb")["disk"]["keep"] == 10
    cli.fails("prune t.emb --keep 0", "at least 1")


def test_compact_reclaims_a_replaced_table_and_leaves_other_files_alone(cli):
    cli("create t.emb ads:50000:4 small:10:4")
    cli("create t.emb apart:10:4")
    np.save("ads.npy", random_rows(3, 4))
    cli("load t.emb ads.npy --replace")
    fingerprint = cli.json("verify t.emb")["fingerprint"]
    assert cli.json("compact t.emb")["tables"] == ["small"]
    cli("prune t.emb --keep 1")
    assert size_of("t.emb") < 100_000
    assert cli.json("verify t.emb")["fingerprint"] == fingerprint


def test_a_group_compacts_rolls_back_prunes_and_verifies(cli, states):
    def work(group):
        run = embtool.Run(group=group)
        commits = compact("t.emb", run=run), rollback("t.emb", 3, run=run)
        commits += compact("t.emb", run=run), prune("t.emb", keep=1, run=run)
        return [item.version for item in commits], embtool.verify("t.emb", run=run).fingerprint

    expected = [5, 6, 7, 8], embtool.verify("t.emb@3").fingerprint
    assert in_group(3, work) == [expected] * 3
    assert_same_bits(arrays_of("t.emb"), states[3])
    path = next(Path("t.emb/data").iterdir())
    data = path.read_bytes()
    path.write_bytes(data[:20_000] + b"bad" + data[20_003:])
    found = in_group(3, lambda group: embtool.verify("t.emb", run=embtool.Run(group=group)))
    assert [[problem.file for problem in item.problems] for item in found] == [[str(path)]] * 3


def test_prune_removes_what_a_killed_writer_left(cli, states):
    orphan = Path(f"t.emb/data/00000005-{'0' * 16}-00000.h5")
    orphan.write_bytes(b"half")
    assert cli.json("prune t.emb --keep 9")["bytes_freed"] == 4
    assert not orphan.exists()
    assert kept(cli) == [5, 4, 3, 2, 1]


def test_inspect_and_log_of_a_set_import_nothing_heavy(states):
    script = (
        "import sys; from embtool.cli.main import run;"
        "assert not run(['inspect', 't.emb', '--per-shard']) and not run(['log', 't.emb']);"
        "print({'jax', 'h5py', 'pyarrow', 'tensorstore'} & sys.modules.keys())"
    )
    out = check_output([sys.executable, "-c", script], env=child_environment(), text=True)
    assert out.splitlines()[-1] == "set()"
    assert "on disk:" in out
