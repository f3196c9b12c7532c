"""Real TorchRec and PyTorch save every input and restore every output."""

import numpy as np
import pytest

from tests.support import arrays_of, assert_same_bits, random_rows
from tests.support.warm_starts import run

pytestmark = pytest.mark.oracle
RULES = ["adagrad", "adamw", "sparse_adam", "momentum", "rmsprop", "adadelta"]
# Rows, width and optimizer; then the sharding on two ranks, and that on three.
TABLES = {
    "user": (37, 8, "adagrad", "row", "column"),
    "item": (21, 16, "rowwise_adagrad", "row", "column"),
    "shop": (11, 16, "rowwise_adagrad", "column", "row"),
    "city": (13, 4, "rowwise_adagrad", "table", "table"),
    "hour": (6, 8, "adagrad", "replica", "row"),
}


def torchrec(path, world, **options):
    tables = {name: [*table[:3], table[world + 1]] for name, table in TABLES.items()}
    return ["run_torchrec", {"path": path, "tables": tables, "world": world, **options}]


def v6e(path, **options):
    tables = {name: [rows, dim, "adagrad"] for name, (rows, dim, *_) in TABLES.items()}
    job = {"tables": tables, "stacks": "auto", "slice_": [8, 2, 64], "spec_inside": True}
    return ["run_sparsecore", {"path": path, "tree": "linen", **job, **options}]


def plain(rule, path, save):
    return ["run_plain", {"rule": rule, "path": path, "save": save}]


def spread(state, rows, dim):
    """TorchRec's state for each column. A row-wise one has a run of rows for each column block."""
    blocks = state if state.ndim == 2 else state.reshape(-1, rows).T
    return np.repeat(blocks, dim // blocks.shape[1], axis=1)


def test_torchrec_goes_to_a_tpu_and_back_and_pytorch_resumes(cli):
    """One test, since importing PyTorch takes longer than all that it does here."""
    np.savez("step.npz", ids=[2, 5], grads=random_rows(2, 4))
    saved = run(
        "torchrec",
        trained=torchrec("trained", 2, save=True, steps=3),
        fresh=torchrec("fresh", 3, save=True),
        **{rule: plain(rule, rule, save=True) for rule in RULES},
    )
    trained = saved["trained"]
    run("sparsecore", tpu=v6e("tpu", save=True))
    reply = cli.json("store trained warm --like tpu --set epsilon=1e-8")
    assert "kept" not in {item["slots"] for item in reply["matched"]}
    warm = run("sparsecore", warm=v6e("warm", save=False, save_again="resumed"))["warm"]
    assert (trained["user/accumulators"] == 0).any()
    for name, (rows, dim, *_) in TABLES.items():
        assert_same_bits(warm[f"{name}/parameters"], trained[f"{name}/parameters"])
        squares = spread(trained[f"{name}/accumulators"], rows, dim)
        np.testing.assert_allclose(warm[f"{name}/accumulators"], squares, 1e-7, 2e-16)
        assert warm[f"{name}/accumulators"].min() > 0

    cli("store resumed back --like fresh")
    cli("store trained copy --format dcp")
    for rule in RULES:
        before = saved[rule]["before"]
        for source in (rule, f"{rule}.pt", f"{rule}.module.pt"):
            assert_same_bits(arrays_of(source)["parameters"], before)
        cli(f"load {rule}.emb {rule}.pt")
        cli(f"update {rule}.emb step.npz")
        cli(f"store {rule}.emb {rule}.out.pt")
        cli(f"store {rule}.emb {rule}.out --format dcp")
        cli(f"store {rule}.out {rule}.again.pt")
    outputs = {f"{rule}.{end}": rule for rule in RULES for end in ("out.pt", "out", "again.pt")}
    restored = run(
        "torchrec",
        back=torchrec("back", 3, save=False),
        copy=torchrec("copy", 2, save=False),
        **{f"{path}.held": plain(rule, path, save=False) for path, rule in outputs.items()},
    )

    assert_same_bits(restored["copy"], trained)
    back = restored["back"]
    assert_same_bits(back["other/top"], saved["fresh"]["other/top"])
    for name, (rows, dim, *_) in TABLES.items():
        assert_same_bits(back[f"{name}/parameters"], trained[f"{name}/parameters"])
        squares = spread(trained[f"{name}/accumulators"], rows, dim)
        if name == "shop":  # Its two column blocks are now one.
            squares = np.repeat(squares.mean(axis=1, keepdims=True, dtype="f8"), dim, axis=1)
        found = spread(back[f"{name}/accumulators"], rows, dim)
        np.testing.assert_allclose(found, squares, 2e-7, 2e-16)
    for path, rule in outputs.items():  # embtool took the first step, and PyTorch the second.
        resumed = restored[f"{path}.held"]
        np.testing.assert_allclose(
            resumed["before"], saved[rule]["after"], 1e-5, 1e-6, err_msg=path
        )
        np.testing.assert_allclose(resumed["after"], saved[rule]["later"], 1e-5, 1e-6, err_msg=path)
