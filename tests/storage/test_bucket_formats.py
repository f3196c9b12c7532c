"""Every format goes out to a bucket and comes back, and every input may be a URL."""

import numpy as np
import pytest

pytestmark = pytest.mark.oracle
ROWS = np.random.default_rng(0).standard_normal((300, 8), np.float32)
FILES = ["t.h5", "t.npz", "t.npy", "t.safetensors", "t.csv.gz", "t.parquet", "t.vec", "t.bin"]


@pytest.fixture
def tableset(cli):
    np.save("embedding.npy", ROWS)
    cli("load t.emb embedding.npy --topology v6e-4 --batch-size 8")


def rows_of(cli, source):
    cli(f"store {source} back.npy --force")
    return np.load("back.npy")


@pytest.mark.parametrize(
    "dest",
    [
        *FILES,
        "orbax --format orbax",
        "tf/ --format tf",
        "tf/ckpt --format tf",
        "p{shard}.npz",
        "shards --format shards",
    ],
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
