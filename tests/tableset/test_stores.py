"""What is particular to a set in a bucket, or on a file system without hard links."""

import contextlib
import errno
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import embtool
from embtool.storage import client, fs, lease
from embtool.storage.inputs import locate
from embtool.tableset import TableSet, deltas, manifest, versions
from tests.support import FIXTURES, arrays_of, assert_same_bits, random_rows

SECOND = "00000002.json"


def create(cli, name, shape="20:2"):
    cli(f"create {name} ads:{shape} --init zeros --optimizer sgd --shards 2 --hosts 2")
    np.savez("g.npz", ids=[1], grads=-np.ones((1, 2), np.float32))
    return name


def steps_taken(name):
    assert embtool.verify(name).ok
    return arrays_of(name)["parameters"][1, 0]


@pytest.fixture
def without_a_lease(monkeypatch):
    monkeypatch.setattr(lease.Lease, "held", lambda *_: contextlib.nullcontext())


def before_publishing(monkeypatch, action):
    """Stall the next writer after its last check, and call `action` meanwhile."""
    publish = versions.publish

    def stalled(*arguments):
        monkeypatch.setattr(versions, "publish", publish)
        action()
        publish(*arguments)

    monkeypatch.setattr(versions, "publish", stalled)


@pytest.mark.oracle
@pytest.mark.parametrize("how", ["lost", "lost500"])
def test_a_lost_reply_is_not_a_lost_race(cli, bucket, how):
    name = create(cli, f"{bucket}/t.emb")
    bucket.fail(how, kind="PUT", name=SECOND)
    assert cli.json(f"update {name} g.npz --lr 1")["committed"]
    assert [item["fault"] for item in bucket.requests() if item["fault"]] == [how]
    assert steps_taken(name) == 1


@pytest.mark.oracle
def test_a_manifest_that_lands_after_its_writer_gave_up_has_its_files(cli, bucket, monkeypatch):
    name, put, delayed = create(cli, f"{bucket}/t.emb"), client.put, []

    def timing_out(key, *arguments):
        if key.name != SECOND:
            return put(key, *arguments)
        delayed.append((key, *arguments))
        raise OSError(errno.EIO, "no answer")

    with monkeypatch.context() as patch:
        patch.setattr(client, "put", timing_out)
        cli.fails(f"update {name} g.npz --lr 1 --once k", "cannot tell whether", "--once", code=4)
    assert steps_taken(name) == 0
    put(*delayed[0])
    assert cli.json(f"update {name} g.npz --lr 1 --once k")["already_committed_as"] == 2
    assert steps_taken(name) == 1


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("rivals", "code", "steps"),
    [
        (["prune {} --keep 1"], 3, 0),
        (["update {} g.npz --lr 1", "prune {} --keep 1"], 3, 1),
        (["update {} g.npz --lr 1"] * 2 + ["prune {} --keep 1"], 4, 2),
        (["reshard other.emb {} --shards 3 --force"], 3, 0),
    ],
)
def test_a_stalled_writer_whose_files_are_cleared_cannot_publish(
    without_a_lease, cli, bucket, monkeypatch, rivals, code, steps
):
    name = create(cli, f"{bucket}/t.emb")
    create(cli, "other.emb")

    def overtake():
        (own,) = bucket.objects("t.emb/deltas")
        for line in rivals:
            cli(line.format(name))
        assert own not in bucket.objects("t.emb/deltas")

    before_publishing(monkeypatch, overtake)
    cli(f"update {name} g.npz --lr 100", code=code)
    assert steps_taken(name) == steps


@pytest.mark.oracle
def test_a_copy_replaces_a_set_and_its_history_in_one_commit(cli, bucket):
    name = create(cli, f"{bucket}/t.emb")
    cli(f"update {name} g.npz --lr 1 --once k")
    cli("create other.emb users:9:2 --optimizer sgd")
    cli.fails(f"reshard other.emb {name} --shards 3", "already exists")
    reader = TableSet(locate(name)).snapshot().table("ads").readers["parameters"]
    cli(f"reshard other.emb {name} --shards 3 --force")
    cli(f"diff other.emb {name}")
    assert [entry.version for entry in embtool.log(name)] == [3]
    assert len(bucket.objects("t.emb/data") | bucket.objects("t.emb/deltas")) == 1
    assert cli.json(f"update {name} g.npz --lr 1 --once k")["committed"]
    with pytest.raises(embtool.Conflict, match="replaced"):
        reader.slice(0, 1)


@pytest.mark.oracle
def test_a_new_set_takes_the_place_of_a_killed_one_and_of_nothing_else(cli, s3):
    (s3.root / f"t.emb/data/00000001-{'0' * 16}-00000.h5").put(b"left")
    create(cli, f"{s3}/t.emb")
    assert b"left" not in s3.objects("t.emb").values()
    (s3.root / "mine/data/notes.txt").put(b"notes")
    cli.fails(f"create {s3}/mine ads:5:2", "is not a table set")
    cli.fails(f"reshard {s3}/t.emb {s3}/mine --shards 3 --force", "is not a table set")
    for version in (s3.root / "t.emb/versions").names():
        (s3.root / "t.emb/versions" / version).delete()
    (s3.root / f"t.emb/deltas/00000002-{'0' * 16}-00000.h5").put(b"rows")
    cli.fails(f"create {s3}/t.emb ads:5:2", "lost its manifests", code=4)


@pytest.mark.oracle
def test_a_set_moves_between_a_disk_and_a_bucket_as_plain_files(cli, bucket):
    fixture = FIXTURES / "format-1.emb"
    name = bucket.upload(fixture, "t.emb")
    assert embtool.verify(name).fingerprint == embtool.verify(fixture).fingerprint
    assert embtool.inspect(name).disk == embtool.inspect(fixture).disk
    cli(f"reshard {name} --shards 6 --hosts 3")
    bucket.download("t.emb", "copy.emb")
    cli("verify copy.emb")
    cli(f"diff copy.emb {fixture}")
    # Earlier releases refuse a record with a key that they do not know.
    old, new = (
        json.loads(max(Path(root, "versions").glob("*.json")).read_text())
        for root in (fixture, "copy.emb")
    )
    assert new["history"].keys() == old["history"].keys()
    for kind in ("tables", "sheets", "extras"):
        assert new[kind][0].keys() == old[kind][0].keys()


@pytest.mark.oracle
def test_inspect_and_lookup_take_ten_requests_after_a_long_history(cli, s3):
    name = f"{s3}/t.emb"
    cli("create t.emb ads:100000:32 --optimizer adagrad --shards 4 --hosts 2 --strategy mod")
    # This stands in for 100 commits. A listing of their markers would take about 30 kB.
    root = locate("t.emb")
    first = versions.read_manifest(root)
    last = replace(first, version=100, history=manifest.History(oldest=100))
    versions.publish(root, last.version, manifest.encode(last))
    for version in range(1, last.version):
        Path(versions.manifest_path(root, version).key).write_bytes(b"")
    s3.upload("t.emb", "t.emb")
    for seed, count in enumerate([30_000, 300, 300, 5000, 300, 300]):
        ids = np.random.default_rng(seed).integers(0, 100_000, count)
        for place in (name, "t.emb"):
            embtool.update(place, {"ids": ids, "grads": random_rows(count, 32)}, lr=0.1)
    for line in ("inspect {}", "inspect {}@103", "lookup {} 99999", f"lookup {{}} {ids[0]}"):
        s3.requests()
        cli(line.format(name))
        requests = s3.requests()
        assert len(requests) <= 10, requests
        listings = (item for item in requests if item["kind"] == "LIST")
        assert all(item["down"] < 10_000 for item in listings if "versions" in item["name"])
    assert embtool.inspect(name).disk.total_bytes == sum(
        info.size for _, info in locate(name).walk()
    )
    cli(f"diff {name} t.emb")


@pytest.mark.oracle
def test_lookup_takes_ten_requests_however_many_large_updates_came_before(cli, s3, monkeypatch):
    monkeypatch.setattr(deltas, "_CHEAP_BYTES", 0)
    name, expected = f"{s3}/t.emb", np.zeros((400_000, 16), np.float32)
    cli(f"create {name} ads:400000:16 --init zeros --optimizer sgd --shards 4 --hosts 2")
    # On a disk none of these would be merged, since each is small beside the one before.
    for seed, count in enumerate([200_000, 100_000, 50_000, 30_000, 20_000, 9000, 4000]):
        ids = np.random.default_rng(seed).choice(399_999, count, replace=False)
        embtool.update(name, {"ids": ids, "grads": -np.ones((count, 16), np.float32)}, lr=1)
        expected[ids] += 1
        for id in (399_999, int(ids[0]), int(np.flatnonzero(expected[:, 0] == 1)[-1])):
            s3.requests()
            assert float(cli(f"lookup {name} {id}").out.split()[-1]) == expected[id, 0]
            assert len(s3.requests()) <= 10
    assert_same_bits(arrays_of(name)["parameters"], expected)


@pytest.mark.oracle
def test_a_delta_of_many_batches_needs_no_scratch(cli, s3, monkeypatch):
    for name in ("t.emb", f"{s3}/t.emb"):
        cli(f"create {name} ads:6000:8 --optimizer adagrad --seed 1 --shards 2 --strategy mod")
    cli("create other.emb ads:6000:8 --optimizer adagrad --seed 2 --shards 2 --strategy mod")
    cli("shard other.emb shards")
    cli("load t.emb shards --replace --shard-id 1")
    monkeypatch.setattr("embtool.storage.uploads.EARLY_BYTES", 16_000)
    monkeypatch.setattr("embtool.storage.uploads.Scratch", None)
    cli(f"load {s3}/t.emb shards --replace --shard-id 1 --memory 60000")
    assert_same_bits(arrays_of(f"{s3}/t.emb"), arrays_of("t.emb"))
    assert len(s3.objects("t.emb/deltas")) == 1


def test_a_stalled_clean_up_spares_a_set_that_took_the_place_of_its_own(cli, monkeypatch):
    for name in ("t.emb", "other.emb"):
        create(cli, name)
    for line in ["update other.emb g.npz --lr 1"] * 2 + ["prune other.emb --keep 1"]:
        cli(line)

    def swap(*_):
        shutil.rmtree("t.emb")
        os.rename("other.emb", "t.emb")
        return True

    monkeypatch.setattr(versions, "write_spare", swap)
    cli("update t.emb g.npz --lr 100")
    assert steps_taken("t.emb") == 2


@pytest.mark.parametrize("can_rename", [True, False], ids=["SMB", "gcsfuse"])
def test_without_hard_links_a_set_commits_and_a_race_has_one_winner(cli, monkeypatch, can_rename):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr("fcntl.flock", refuse)
    if not can_rename:
        monkeypatch.setattr(fs, "rename_unless_taken", lambda *_: False)
    create(cli, "t.emb")
    before_publishing(monkeypatch, lambda: cli("update t.emb g.npz --lr 1"))
    cli("update t.emb g.npz --lr 100", code=3)
    cli("compact t.emb")
    cli("prune t.emb --keep 1")
    assert steps_taken("t.emb") == 1
