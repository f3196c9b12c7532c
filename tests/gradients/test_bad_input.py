"""Bad gradients exit 2, name the file, the table and the cause, and change nothing."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import files_under
from tests.support.gradient_files import WRITERS, create, write_arrow

ONES = [1.0] * 4


def save(form, row, grad, table="a"):
    records = [{"table": table, "id": row, "grad": grad}]
    path = Path(f"bad.{form}")
    if form == "npz":
        np.savez(path, **{f"{table}/ids": [row], f"{table}/grads": [grad]})
    elif form == "jsonl":
        path.write_text(json.dumps(records[0]))
    elif form == "csv":
        path.write_text(f"table,id{',g' * len(grad)}\n{table},{row},{','.join(map(str, grad))}\n")
    elif form == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        write_arrow(path, records=records)
    return path


@pytest.fixture
def refuses(cli):
    """After a good file, and with so little memory that its steps are written first."""
    create("t", "a", "b")
    np.savez("good.npz", **{"a/ids": [1], "a/grads": [ONES]})
    before = files_under("t")

    def check(arguments, *words):
        cli.fails(f"update t good.npz {arguments} --memory 1KiB", *words)
        assert files_under("t") == before

    return check


@pytest.mark.parametrize("form", ["npz", "jsonl", "csv", "parquet", "arrows"])
def test_bad_values_in_every_form(refuses, form):
    for row, grad, cause in [
        (-1, ONES, "id -1 is negative"),
        (1.5, ONES, "not a whole number"),
        (30, ONES, "id 30 is out of range"),
        (2**40, ONES, f"id {2**40} is out of range"),
        (2, [1.0] * 3, "width 3"),
        (2, [1.0, np.nan, 1.0, 1.0], "id 2 is NaN"),
        (2, [1.0, 1e39, 1.0, 1.0], "id 2 is infinite in float32"),
    ]:
        refuses(save(form, row, grad), f"bad.{form}", "table 'a'", cause)
    refuses(save(form, 1, ONES, table="c"), f"bad.{form}", "unknown table 'c'")


@pytest.mark.parametrize(
    "form", ["npz", "h5", "safetensors", "jsonl", "parquet", "arrows", "arrow"]
)
def test_cut_and_empty_files(refuses, form):
    WRITERS[form](path := Path(f"bad.{form}"))
    whole = path.read_bytes()
    for size in (len(whole) - 3, len(whole) - 8, len(whole) // 2, 20, 0):
        path.write_bytes(whole[:size])
        refuses(path, path.name)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"ids": [1]}, "no grads"),
        ({"ids": [1, 2], "grads": [ONES]}, "needs integers [1]"),
        ({"ids": [True], "grads": [ONES]}, "bool"),
        ({"id": [1], "grads": [ONES]}, "Did you mean 'ids'"),
        ({"grads": [ONES]}, "dense and needs 30 rows"),
        ({"grads": np.full((30, 4), np.inf)}, "id 0 is infinite"),
        ({"ids": np.ones((0, 1), int), "grads": np.ones((0, 1, 4))}, "no gradients"),
        ({"ids": [1], "grads": [ONES], "weights": [2]}, "no offsets"),
        ({"ids": [1, 2], "grads": [ONES], "offsets": [1]}, "offsets start at 1"),
        ({"ids": [1, 2], "grads": [ONES], "offsets": [0, 1]}, "offsets end at 1"),
        ({"ids": [1, 2], "grads": [ONES] * 2, "offsets": [0, 3]}, "offsets end at 3"),
        ({"ids": [1, 2], "grads": [ONES] * 3, "offsets": [0, 2, 1]}, "fall from 2 to 1"),
        ({"ids": [1, 2], "grads": [ONES], "offsets": [0, 1, 2]}, "1 bags need"),
        ({"ids": [1, 2], "grads": [ONES], "offsets": [0], "weights": [1]}, "weights is [1]"),
        ({"ids": [1], "grads": [ONES], "offsets": [0], "weights": [np.nan]}, "weight of id 1"),
    ],
)
def test_bad_arrays(refuses, arrays, cause):
    np.savez("bad.npz", **arrays)
    refuses("bad.npz --table a", "bad.npz", cause)
    refuses("bad.npz --table a --dry-run", "bad.npz", cause)


def test_bad_records(refuses):
    def lines(*changes):
        return "\n".join(json.dumps({"id": 1, "grad": ONES} | change) for change in changes)

    for text, *words in [
        (lines({"step": 2}, {"step": 1}), "line 2", "step 1 comes after step 2"),
        (lines({"step": 2}, {}), "line 2", "some records have a step"),
        (lines({"setp": 2}), "Did you mean 'step'"),
        (lines({"id": None}), "no 'id'"),
        (lines({"id": True}), "id true"),
        (lines({"id": 10**30}), "out of range"),
        (lines({"grad": [1, "2", 3, 4]}), '"2", which is not a number'),
        (lines({"grad": [1, None, 3, 4]}), "null"),
        (lines({"grad": [1, 10**400, 3, 4]}), "too large"),
        (lines({"table": 0}), "must be a name"),
        (lines({"table": ["a"]}), "must be a name"),
        (lines({"id": "\ud800"}), "not a whole number"),
        (lines({"id": [1, 2], "weights": [1]}), "2 ids, but 1 weights"),
        (lines({"table": "b"}), "no gradients for 'a'"),
        (f"[{lines({})}]", "one JSON list"),
        ("id,a,b,c,d\n", "no gradients"),
        ("x,a,b,c,d\n1,1,1,1,1", "no column 'id'"),
        ("1,1,1,1,1\n2,1,1,1,1\n3,1,1", "line 3"),
        ("1,1,1,1,1\n2,1,,1,1\n", "line 2", "missing"),
    ]:
        Path("bad").write_text(text)
        refuses("bad --table a", "bad", *words)


def test_bad_columns(refuses):
    for columns, cause in [
        ({"id": [1, None], "grad": [ONES] * 2}, "id is null"),
        ({"id": [1, 2], "grad": [ONES, None]}, "grad is null"),
        ({"id": [1], "grad": [[1.0, None, 1.0, 1.0]]}, "grad is null"),
        ({"id": [1, 2], "grad": [[1.0] * 3, [1.0] * 5]}, "width 3"),
        ({"id": ["x"], "grad": [ONES]}, "id holds string"),
        ({"id": [1], "grad": [ONES], "step": [0.5]}, "step 0.5"),
        ({"id": [1]}, "no column 'grad'"),
    ]:
        pq.write_table(pa.table(columns), "bad.parquet")
        refuses("bad.parquet --table a", "bad.parquet", cause)


def test_bad_flags(refuses):
    np.savez("bare.npz", ids=[1], grads=[ONES])
    refuses("bare.npz", "bare.npz", "Pick one with --table")
    refuses("absent.npz", "absent.npz does not exist")
    refuses("--set rho=0.5", "table 'a'", "unknown sgd setting 'rho'")
    refuses("--lr -1", "table 'a'", "lr must be")
    refuses("--lr nan", "lr must be")
    refuses("--lr 1 --set lr=2", "once")
    refuses("--set clip_weight_min=1 --set clip_weight_max=0", "is above")
    refuses("--combiner max", "unknown combiner")
    refuses("--device tpu", "no tpu device")
    refuses("--device gpu", "no gpu device")
    refuses("--device cuda0", "unknown device")


def test_a_table_needs_an_optimizer_and_a_rate(cli):
    rows = np.ones((3, 4), np.float32)
    np.savez("g.npz", ids=[1], grads=[ONES])
    np.savez("bare.npz", parameters=rows)
    np.savez("slots.npz", parameters=rows, ms=rows, mom=rows)
    cli("load bare bare.npz")
    cli("load slots slots.npz")
    cli.fails("update bare g.npz", "has no optimizer")
    cli.fails("update slots g.npz", "no recorded learning rate", "--lr")
    assert cli.json("update slots g.npz --lr 0.1")["committed"]
