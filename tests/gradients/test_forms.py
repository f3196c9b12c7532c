"""Every form of gradient file. With SGD at a rate of 1 from zeros, a table is minus their sum."""

import gzip
import io
import sys
from pathlib import Path

import numpy as np
import pytest

import embtool
from tests.support import arrays_of, assert_same_bits, files_under
from tests.support.gradient_files import (
    DIM,
    RECORDS,
    ROWS,
    STEPS,
    WRITERS,
    create,
    write_arrow,
    write_json,
)
from tests.support.update_model import random_steps


def pipe_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.parametrize("form", WRITERS)
def test_every_form_takes_the_same_steps(cli, monkeypatch, form):
    # Momentum, since it shows where one step ends and the next begins.
    for path in ("expected", "file", "piped"):
        create(path, "a", "b", optimizer="momentum")
    for name, (ids, grads) in STEPS.items():
        steps = [{"ids": some, "grads": rows} for some, rows in zip(ids, grads, strict=True)]
        embtool.update("expected", steps, pick=embtool.Pick(tables=[name]))
    WRITERS[form](f"g.{form}")
    reply = cli.json(f"update file g.{form}")
    assert (reply["version"], reply["steps"], reply["gradient_rows"]) == (2, 3, len(RECORDS))
    pipe_in(monkeypatch, gzip.compress(Path(f"g.{form}").read_bytes()))
    cli("update piped - --memory 16KiB")
    for name in STEPS:
        assert_same_bits(arrays_of("file", name), arrays_of("expected", name))
        assert_same_bits(arrays_of("piped", name), arrays_of("expected", name))


@pytest.mark.parametrize(
    "text",
    [
        "7,1,2,3,4.5\n7,1,0,0,0\n",
        "id\t0\t1\t2\t3\r\n7\t2\t2\t3\t4.5\r\n",
        "\ufeffID;a;b;c;d\n7;2;2;3;4,5\n",
        ",id,a,b,c,d\n0,7,2,2,3,4.5\n",
        "table, id, g0, g1, g3, g2\n a, 7, 2, 2, 4.5, 3\n",
        "item_id,a,b,c,d\n7.0,2,2,3,4.5",
        '{"id": "7", "grad": [2, 2, 3, 4.5], "seen": "today"}\n\n',
        '{"ids": [7, 7], "weights": [3, -1], "grad": [1, 1, 1.5, 2.25]}',
    ],
)
def test_text_as_people_write_it(cli, text):
    create("t", "a")
    Path("g").write_text(text, newline="")
    assert cli.json("update t g")["steps"] == 1
    rows = arrays_of("t")["parameters"]
    assert rows[7].tolist() == [-2, -2, -3, -4.5]
    assert np.count_nonzero(rows) == DIM


BAGS = [[3, 4, 3], [], [5], [4, 9, 1, 0, 2, 2, 8], [6, 7]]
WEIGHTS = [[1, 2, 0.5], [], [4], [1, -2, 3, 1, 1, 0, 2], [1, -1]]
BAG_GRADS = random_steps(ROWS, DIM, 1, len(BAGS))[1][0]


def pooling_matrix(combiner, weighted):
    matrix = np.zeros((len(BAGS), ROWS))
    for row, ids, weights in zip(matrix, BAGS, WEIGHTS, strict=True):
        weights = weights if weighted else [1] * len(ids)
        divisor = {"sum": 1, "mean": sum(weights), "sqrtn": np.linalg.norm(weights)}[combiner]
        for at, weight in zip(ids, weights, strict=True):
            row[at] += weight / divisor if divisor else 0
    return matrix


def bag_arrays(weighted, closed=True):
    offsets = np.cumsum([0, *map(len, BAGS)])[: None if closed else -1]
    arrays = {"ids": np.concatenate(BAGS).astype(int), "offsets": offsets}
    return arrays | ({"weights": np.concatenate(WEIGHTS)} if weighted else {})


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_bags_spread_their_gradient_as_lookup_pools_them(cli, combiner, weighted):
    matrix = pooling_matrix(combiner, weighted)
    records = [
        {"id": ids, "grad": grad.tolist(), **({"weights": weights} if weighted else {})}
        for ids, weights, grad in zip(BAGS, WEIGHTS, BAG_GRADS, strict=True)
    ]
    np.savez("closed.npz", **bag_arrays(weighted), grads=BAG_GRADS)
    np.savez("open.npz", **bag_arrays(weighted, closed=False), grads=BAG_GRADS)
    write_json("g.jsonl", records)
    write_arrow("g.arrows", records=records)
    for number, given in enumerate(("closed.npz", "open.npz --memory 1KiB", "g.jsonl", "g.arrows")):
        create(f"t{number}", "a")
        cli(f"update t{number} {given} --combiner {combiner}")
        assert_same_bits(arrays_of(f"t{number}"), arrays_of("t0"))
    rows = arrays_of("t0")["parameters"]
    np.testing.assert_allclose(rows, -matrix.T @ BAG_GRADS, atol=1e-5)
    for given in ("closed.npz", "open.npz --memory 512"):
        reply = cli.json(f"lookup t0 --ids {given} --combiner {combiner}")
        assert reply["ids"] == BAGS
        np.testing.assert_allclose(reply["parameters"], matrix @ rows, atol=1e-5)


def test_steps_of_bags_may_be_padded(cli):
    create("t", "a")
    ids, offsets = [[1, 2, 2], [5, -1, -1]], [[0, 1, 3], [0, 0, 1]]
    np.savez(
        "g.npz", ids=ids, offsets=offsets, grads=np.arange(1, 5).repeat(DIM).reshape(2, 2, DIM)
    )
    assert cli.json("update t g.npz")["steps"] == 2
    assert arrays_of("t")["parameters"][:6, 0].tolist() == [0, -1, -4, 0, 0, -4]


def test_joined_arrow_streams_are_all_read(cli, monkeypatch):
    create("t", "a")
    write_arrow("g", records=[{"id": 2, "grad": [1.0] * DIM}])
    pipe_in(monkeypatch, Path("g").read_bytes() * 3)
    assert cli.json("update t -")["steps"] == 3
    assert arrays_of("t")["parameters"][2, 0] == -3


def test_dense_steps_from_a_pipe_or_a_reused_array(cli, monkeypatch):
    create("t", "a")
    np.save("g.npy", np.ones((2, ROWS, DIM)))
    pipe_in(monkeypatch, Path("g.npy").read_bytes())
    cli("update t - g.npy")
    grads = np.zeros((ROWS, DIM))
    embtool.update("t", ({"grads": np.add(grads, 10, out=grads)} for _ in range(2)))
    assert (arrays_of("t")["parameters"] == -34).all()


@pytest.mark.parametrize("form", ["npz", "jsonl", "parquet"])
def test_a_picked_table_alone_steps_and_a_dry_run_changes_nothing(cli, form):
    create("t", "a", "b")
    WRITERS[form](f"g.{form}")
    before = files_under("t")
    assert cli.json(f"update t g.{form} --dry-run")["plan"]["bytes"] > 0
    assert files_under("t") == before
    assert cli.json(f"update t g.{form} --table b --device cpu")["tables"] == ["b"]
    assert [table["step"] for table in cli.json("inspect t")["tables"]] == [0, 2]
