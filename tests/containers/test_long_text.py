"""Text of many blocks, which threads parse and convert, reads as if one thread had read it."""

import threading
from pathlib import Path

import numpy as np
import pytest

from embtool.storage.threads import map_ahead
from tests.support import arrays_of, assert_same_bits, random_rows

ROWS = random_rows(400, 3)
LOAD, UPDATE = "load new.emb x.csv", "update t.emb x.csv"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, cli):
    monkeypatch.setattr("embtool.containers.text._BLOCK_BYTES", 200)
    monkeypatch.setattr("embtool.containers.delimited._LENGTH_A_COLUMN", 0)
    cli("create t.emb t:400:3 --optimizer sgd --set lr=1 --init zeros")


def write(changed=None):
    """`changed` has other bytes for some lines, by their numbers."""
    rows = (f"{id},{','.join(map(str, row))}".encode() for id, row in enumerate(ROWS))
    lines = dict(enumerate([b"id,e0,e1,e2", *rows], 1)) | (changed or {})
    Path("x.csv").write_bytes(b"\n".join(lines.values()))


def test_every_row_arrives(cli):
    write()
    cli(LOAD)
    cli(UPDATE)
    assert_same_bits(arrays_of("new.emb"), {"parameters": ROWS})
    assert_same_bits(arrays_of("t.emb"), {"parameters": -ROWS})


@pytest.mark.parametrize("line", [LOAD, UPDATE])
@pytest.mark.parametrize(
    ("faults", "cause"),
    [
        ([b"1,0.5,x,0.5", b"1,0.5", b"\xff"], "'x' is not a number"),
        ([b"1,0.5", b"\xff", b"1,0.5,x,0.5"], "2 columns"),
        ([b'1,0.5,"0,5",0.5', b"1,0.5,,0.5", b"1"], "both points and commas"),
    ],
)
def test_the_first_fault_is_the_one_named(cli, line, faults, cause):
    write(dict(zip((300, 308, 316), faults, strict=True)))
    cli.fails(line, "line 300", cause)


def test_the_first_batch_with_a_decimal_mark_settles_it(cli):
    # `1,234` alone would be refused, but it comes after a comma that can only mark decimals.
    values = ["1"] * 100 + ["0,5"] + ["1,234"] * 299
    Path("x.csv").write_text("id|e0\n" + "".join(f"{n}|{v}\n" for n, v in enumerate(values)))
    cli(LOAD)
    expected = np.array([1] * 100 + [0.5] + [1.234] * 299, np.float32)[:, None]
    assert_same_bits(arrays_of("new.emb"), {"parameters": expected})


@pytest.mark.parametrize(("share", "ahead"), [(0, 4), (0.5, 2), (1, 1)])
def test_threads_work_only_as_far_ahead_as_the_shares_allow(share, ahead):
    taken, before = [], threading.active_count()
    items = (taken.append(number) or number for number in range(100))
    results = map_ahead(str, items, 3, lambda _: share)
    for number in range(10):
        assert (next(results), len(taken)) == (str(number), number + ahead)
    results.close()
    assert threading.active_count() == before
