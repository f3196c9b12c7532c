"""What moving rows asks of a real server: requests, bytes, a rerun and a cluster."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import embtool
from embtool.engine import resuming
from embtool.storage import lease, uploads
from tests.support import EMBTOOL, assert_same_bits, child_environment, random_rows
from tests.system.test_cluster import Job

pytestmark = pytest.mark.oracle
ROWS, DIM = 100_003, 64
SIZE = ROWS * DIM * 4


@pytest.fixture
def values(cli, s3):
    """Its rows are at `t.npy` and in the set `t.emb`, for v5p-16, in the bucket."""
    values = random_rows(ROWS, DIM)
    np.save("t.npy", values)
    cli(f"load {s3}/t.emb t.npy --topology v5p-16")
    s3.upload("t.npy", "t.npy")
    s3.requests()
    return values


def assert_holds(name, values):
    assert_same_bits(embtool.lookup(name, np.arange(len(values))).arrays["parameters"], values)


def total(requests, direction):
    return sum(request[direction] for request in requests)


@pytest.mark.parametrize(
    ("source", "layout", "passes", "most"),
    [
        ("t.emb", "--topology v6e-8", 1, 50),
        ("t.emb", "--topology v5p-32", 1, 60),
        ("t.npy", "--topology v6e-8 --memory 128MiB", 2, 100),
        ("t.emb", "--shards 2048 --hosts 64 --strategy mod --memory 32MiB", 2, 300),
    ],
)
def test_a_reshard_asks_for_about_what_its_plan_says(cli, s3, values, source, layout, passes, most):
    line = f"reshard {s3}/{source} {s3}/new.emb {layout}"
    plan = json.loads(cli(f"{line} --dry-run --json").out)["plan"]
    assert {request["kind"] for request in s3.requests()} <= {"GET", "HEAD", "LIST"}
    assert (plan["bytes_read"], plan["temporary_bytes"]) == (passes * SIZE, (passes - 1) * SIZE)
    cli(line)
    requests = s3.requests()
    for direction in ("down", "up"):
        assert passes * SIZE <= total(requests, direction) < (passes + 0.05) * SIZE
    moving = [item for item in requests if "/data/" in item["name"] or item["name"] == source]
    assert plan["requests"] / 2 <= len(moving) <= min(most, 2 * plan["requests"])
    assert not [name for name in s3.objects("new.emb") if "regrouped" in name]
    assert_holds(f"{s3}/new.emb", values)


@pytest.mark.parametrize(("suffix", "is_local"), [("npz", False), ("npy", True)])
def test_a_file_for_each_shard_does_not_read_the_source_for_each(cli, s3, suffix, is_local):
    arrays = {"parameters": random_rows(5003, DIM), "accumulators": random_rows(5003, DIM) ** 2}
    np.savez("t.npz", **arrays)
    cli(f"load {s3}/t.emb t.npz --optimizer adagrad --shards 2 --strategy mod")
    if suffix == "npy":
        del arrays["accumulators"]
    pattern = f"{'.' if is_local else s3}/out/p{{shard}}.{suffix}"
    s3.requests()
    cli(f"store {s3}/t.emb '{pattern}' --shards 9 --strategy mod" + " --no-slots" * is_local)
    assert total(s3.requests(), "down") < 2.5 * len(arrays) * arrays["parameters"].nbytes
    s3.download("out", "out")
    assert sorted(os.listdir("out")) == [f"p{shard}.{suffix}" for shard in range(9)]
    for shard in range(9):
        found = np.load(f"out/p{shard}.{suffix}")
        for name, rows in arrays.items():
            own = found if is_local else next(found[key] for key in found if key.endswith(name))
            assert_same_bits(own, rows[shard::9])


@pytest.mark.parametrize("suffix", ["npz", "pt"])
def test_a_shards_archive_is_sent_before_the_next_is_filled(cli, s3, monkeypatch, suffix):
    def noting(upload, offset, data):
        if len(data) > 1000:
            sent[upload.key.name] = len(s3.objects("out"))
        write(upload, offset, data)

    sent, write = {}, uploads.BucketUpload.write
    monkeypatch.setattr(uploads.BucketUpload, "write", noting)
    np.save("t.npy", random_rows(100, DIM))
    for folder in (f"{s3}/out", "out"):
        cli(f"store t.npy '{folder}/p{{shard}}.{suffix}' --shards 4 --strategy mod")
    assert sent[f"p3.{suffix}"] == 2  # The first is the mark, and so comes last.
    assert s3.objects("out") == {path.name: path.read_bytes() for path in Path("out").iterdir()}


def test_scattered_rows_are_read_in_few_requests(s3, values):
    ids = np.random.default_rng(0).choice(ROWS, 1000, replace=False)
    assert_same_bits(embtool.lookup(f"{s3}/t.emb", ids).arrays["parameters"], values[ids])
    assert len(s3.requests()) <= 16
    assert_same_bits(embtool.lookup(f"{s3}/t.emb", [7]).arrays["parameters"], values[[7]])
    assert total(s3.requests(), "down") < SIZE / 50


def kill_at(bucket, line, records, **request):
    """Run a command that keeps a journal, and kill it at a request that is never answered."""
    program = (
        "from embtool.engine import resuming; resuming.LONG_BYTES = 0;"
        "from embtool.cli.main import main; main()"
    )

    def is_hanging():
        return any(item["fault"] for item in bucket.requests(clear=False))

    bucket.fail("hang", **request)
    command = [sys.executable, "-c", program, *line.split()]
    with subprocess.Popen(command, env=child_environment()) as process:
        while not (
            is_hanging()
            and sum(".journal/" in str(file) for file, _ in bucket.root.walk()) == records
        ):
            assert process.poll() is None
            time.sleep(0.1)
        process.kill()
    bucket.fail(None)


@pytest.mark.parametrize("format", ["set", "orbax"])
def test_a_rerun_keeps_the_files_that_are_finished_and_intact(cli, s3, values, monkeypatch, format):
    monkeypatch.setattr(resuming, "LONG_BYTES", 0)
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 1.0)
    source = f"{s3}/t.emb"
    if format == "orbax":
        cli(f"store {source} {s3}/ckpt --format orbax")
        source = f"{s3}/ckpt"
    # Four files, one at a time. It dies as it sends the last.
    layout = "--topology v6e-4" if format == "orbax" else "--shards 4 --hosts 4 --strategy mod"
    line = f"reshard {source} {s3}/new {layout} --memory 64MiB"
    kill_at(s3, line, records=3, kind="PUT", name="/3.0" if format == "orbax" else "-00003.h5")
    first = next(file for file, info in (s3.root / "new").walk() if info.size > SIZE / 5)
    first.put(first.get()[::-1])
    s3.requests()
    cli(line)
    assert 0.49 * SIZE < total(s3.requests(), "up") < 0.55 * SIZE
    assert_holds(f"{s3}/new", values)
    cli(f"verify {s3}/new")
    assert not [file for file, _ in s3.root.walk() if ".journal" in str(file)]


def test_the_last_wave_is_kept_if_an_earlier_one_stalls(cli, s3, values, monkeypatch):
    monkeypatch.setattr(resuming, "LONG_BYTES", 0)
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 1.0)
    line = f"reshard {s3}/t.emb {s3}/new --shards 4 --hosts 4 --strategy mod --memory 256MiB"
    kill_at(s3, line, records=1, kind="PUT", name="-00000.h5")  # Two waves of two files.
    s3.requests()
    cli(line)
    assert 0.49 * SIZE < total(s3.requests(), "up") < 0.55 * SIZE
    assert_holds(f"{s3}/new", values)


def test_a_cluster_needs_no_shared_directory(cli, s3, values):
    for rank in range(2):
        Path(f"machine-{rank}").mkdir()
    program = ["sh", "-c", 'cd "machine-$RANK" && TMPDIR=$PWD exec "$@"', "sh", *EMBTOOL]
    line = f"reshard {s3}/t.npy {s3}/new.emb --topology v6e-16 --memory 64MiB"
    job = Job(line, size=2, program=program)
    assert job.wait() == [0, 0], job.outputs
    assert total(s3.requests(), "down") < 2.05 * SIZE  # They shared the first pass.
    assert not list(Path().glob("machine-*/*"))
    assert_holds(f"{s3}/new.emb", values)
    cli(f"verify {s3}/new.emb")
