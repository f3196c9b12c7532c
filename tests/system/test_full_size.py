"""The main job on a real table, and memory and open files at full size."""

import shutil

import h5py
import numpy as np
import pytest
import safetensors

import embtool
from benchmarks.workloads.scale import ten_terabytes
from tests.support import assert_same_bits, peak_memory

pytestmark = pytest.mark.slow
KEY = "embeddings.word_embeddings.weight"


def test_the_word_table_of_minilm_goes_through_the_whole_job(cli):
    hub = pytest.importorskip("huggingface_hub")
    try:
        model = hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded here: {error}")
    with safetensors.safe_open(model, "numpy") as file:
        words = file.get_tensor(KEY)
    random = np.random.default_rng(0)
    ids, gradients = (
        random.zipf(1.2, (3, 2000)) % len(words),
        random.standard_normal((3, 2000, 384), np.float32),
    )
    np.savez("grads.npz", ids=ids, grads=gradients)

    cli.fails(f"load words.emb {model}", f"{KEY} [30522, 384]")
    cli(
        f"load words.emb {model} --table {KEY} --rename {KEY}=words "
        "--optimizer rmsprop --topology v5p-16"
    )
    cli("update words.emb grads.npz --lr 0.01 --set momentum=0.5")
    cli("reshard words.emb --topology v6e-8")
    cli("reshard words.emb --shards 5 --strategy div")
    cli("store words.emb words.h5")

    w, ms, mom = words.astype(float), np.ones(words.shape), np.zeros(words.shape)
    for step_ids, step_gradients in zip(ids, gradients, strict=True):
        g, rows = np.zeros(words.shape), np.unique(step_ids)
        np.add.at(g, step_ids, step_gradients)
        ms[rows] = 0.9 * ms[rows] + 0.1 * g[rows] ** 2
        mom[rows] = 0.5 * mom[rows] + 0.01 * g[rows] / np.sqrt(ms[rows] + 1e-10)
        w[rows] -= mom[rows]
    idle = np.setdiff1d(np.arange(len(words)), ids)
    with h5py.File("words.h5") as file:
        for name, expected in {"parameters": w, "ms": ms, "mom": mom}.items():
            np.testing.assert_allclose(file["words"][name], expected, rtol=1e-4, atol=1e-5)
            assert_same_bits(file["words"][name][...][idle], expected[idle].astype(np.float32))


def test_three_gigabytes_reshard_within_768_mib(cli, tmp_path):
    try:
        cli("create a.emb t:4194304:64 --init uniform --optimizer rmsprop --topology v5p-16")
        assert peak_memory("reshard", "a.emb", "--topology", "v6e-8") < 768 << 20
        assert embtool.diff("a.emb@1", "a.emb@2").equal
    finally:
        shutil.rmtree(tmp_path / "a.emb", ignore_errors=True)


def test_2048_hosts_work_with_256_open_files(cli, tmp_path):
    cli("create a.emb t:200000:16")
    for line in ("reshard a.emb --topology v5p-16384", "store a.emb a.npy"):
        assert peak_memory(*line.split(), open_files=256) < 768 << 20
    assert len(list(tmp_path.glob("a.emb/data/00000002-*"))) == 2048
    assert embtool.diff("a.emb@1", "a.npy").equal


@pytest.mark.parametrize("line", ["reshard model.h5 new.emb", "store model.h5 new --format orbax"])
def test_ten_terabytes_are_planned_from_shapes_alone(cli, tmp_path, line):
    try:
        ten_terabytes(tmp_path / "model.h5")
    except OSError as error:
        pytest.skip(f"this file system holds no sparse file of 10 TB: {error}")
    plan = cli.json(f"{line} --topology v5p-16384 --dry-run")["plan"]
    (tmp_path / "model.h5").unlink()
    assert 1e13 <= plan["bytes"] < 1.05e13
    assert plan["peak_memory"] <= 512 << 20
    assert plan["files"] >= 2048
    assert not list(tmp_path.iterdir())
