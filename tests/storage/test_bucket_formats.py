"""Every format goes out to a bucket and comes back, and every input may be a URL."""

import itertools
from pathlib import Path

import numpy as np
import pytest

import embtool
from embtool.ops.sources import open_source
from embtool.storage.inputs import locate
from tests.support.orbax import MIXED, assert_holds, unpack

pytestmark = pytest.mark.oracle
ROWS = np.random.default_rng(0).standard_normal((300, 8), np.float32)
FILES = ["t.h5", "t.npz", "t.npy", "t.safetensors", "t.csv.gz", "t.parquet", "t.vec", "t.bin"]
DESTS = [
    *FILES,
    "orbax --format orbax",
    "tf/ --format tf",
    "tf/ckpt --format tf",
    "t.pt",
    "dcp --format dcp",
    "p{shard}.npz",
    "shards --format shards",
]


@pytest.fixture
def tableset(cli):
    np.save("embedding.npy", ROWS)
    cli("load t.emb embedding.npy --topology v6e-4 --batch-size 8")


def rows_of(cli, source):
    cli(f"store {source} back.npy --force")
    return np.load("back.npy")


@pytest.mark.parametrize(
    ("dest", "bucket"), list(zip(DESTS, itertools.cycle(["gs", "s3"]))), indirect=["bucket"]
)
def test_a_format_goes_out_and_comes_back(cli, bucket, tableset, dest):
    name = dest.split()[0]
    layout = " --source-layout v6e-4" if "{" in name else ""
    cli(f"store t.emb {bucket}/{dest}")
    cli.fails(f"store t.emb {bucket}/{dest}", f"{bucket}/", "already exists")
    first = bucket.objects()
    cli(f"store t.emb {bucket}/{dest} --force")
    assert bucket.objects().keys() == first.keys()
    assert rows_of(cli, f"{bucket}/{name}{layout}")[: len(ROWS)].tobytes() == ROWS.tobytes()


def test_a_trainers_checkpoint_moves_between_buckets_with_its_spec_apart(cli, gs, s3):
    spec = unpack(MIXED) / "embedding_spec/proto.pbtxt"
    spec_url = s3.upload(spec, "spec.pbtxt")
    source = gs.upload("ckpt", "ckpt")
    cli(f"reshard {source} {s3}/new --topology v6e-4 --spec {spec_url}")
    assert_holds(f"{s3}/new", "mixed")
    cli(f"store {s3}/new {gs}/like --like {source} --step 70")
    assert_holds(f"{gs}/like", "mixed")


def test_every_other_file_of_a_command_may_be_a_url(cli, gs, tableset):
    np.savez("g.npz", ids=[3], grads=np.ones((1, 8), np.float32))
    texts = {"logs/a.csv": b"id\n1\n2\n", "logs/b.csv": b"id\n2\n", "ids.txt": b"3\n5\n"}
    for name, text in texts.items():
        (gs.root / name).put(text)
    gradients, term = gs.upload("g.npz", "g.npz"), gs.upload("embedding.npy", "term.npy")
    cli("configure t.emb --optimizer sgd --set lr=1")
    cli(f"update t.emb {gradients}")
    cli(f"axpy t.emb --add 1:{term}")
    cli(f"lookup t.emb --ids {gs}/ids.txt --output {gs}/rows.npy")
    gs.download("rows.npy", "rows.npy")
    assert np.array_equal(np.load("rows.npy"), [ROWS[3] - 1 + ROWS[3], 2 * ROWS[5]])

    scan = "fdo scan t.emb '{}' --feature id=embedding --json"
    limits = cli(scan.format(f"{gs}/logs/*.csv") + " --save")
    gs.download("logs", "logs")
    assert limits.json["limits"] == cli(scan.format("logs/*.csv") + " --save").json["limits"]
    (gs.root / "limits.json").put(limits.out.encode())
    assert "FDO" not in cli(f"store t.emb {gs}/ckpt --format orbax --limits {gs}/limits.json").err
    assert cli.json(f"fdo export t.emb {gs}/fdo")["path"] == f"{gs}/fdo"
    cli(f"fdo import t.emb {gs}/fdo")
    assert cli.json(f"report t.emb {gs}/t.html")["path"] == f"{gs}/t.html"
    cli.fails(f"demo {gs}/demo", "local")


def test_python_takes_a_url_as_text_or_as_a_path(s3, tableset):
    assert embtool.store("t.emb", Path(f"{s3}/t.npy")).path == f"{s3}/t.npy"
    assert embtool.verify(f"{s3}/t.npy").ok


@pytest.mark.parametrize("name", ["t.npz", "t.h5", "t.safetensors", "t.pt", "t.ckpt"])
def test_a_reader_has_the_costs_of_its_bucket(cli, s3, name):
    cli("create m.emb ads:64:8 --optimizer adagrad --shards 4 --strategy mod")
    cli(f"store m.emb {s3}/{name}")
    pick = embtool.Pick(source_layout="mod" if name == "t.ckpt" else None)
    (table,) = open_source(f"{s3}/{name}", pick).tables.values()
    assert {reader.costs for reader in table.readers.values()} == {locate(f"{s3}/t").store.costs}
