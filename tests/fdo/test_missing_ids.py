"""A null in a log's list of ids is left out with a warning. An empty cell is an empty sample."""

import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

NAN = float("nan")


@pytest.fixture(autouse=True)
def tables(cli):
    cli("create t.emb ads:1000:2 --topology v6e-1 --batch-size 2")


def text(*lines):
    Path("log").write_text("\n".join(lines) + "\n")


def jsonl(*cells):
    text(*(json.dumps({"ads": cell}) for cell in cells))


def parquet(*cells):
    pyarrow.parquet.write_table(pyarrow.table({"ads": list(cells)}), "log")


def npz(values, offsets=None):
    arrays = {"ads": values} if offsets is None else {"ads/values": values, "ads/offsets": offsets}
    with Path("log").open("wb") as file:
        np.savez(file, **arrays)


def scan(cli, flags=""):
    outcome = cli(f"fdo scan t.emb log {flags} --json")
    (result,) = outcome.json["results"]
    return result["samples"], result["ids"], outcome.err


@pytest.mark.parametrize(
    ("write", "cells", "id_format", "place"),
    [
        (jsonl, ([1, 2], [3, None], [NAN, 4]), "int", "line 2"),
        (jsonl, (["a", "b", "c", "d"], [None], [""]), "hash", "line 2"),
        (parquet, ([1, 2], [3, None], [None, 4]), "int", "row 2"),
        (parquet, ([1.0, 2.0], [3.0, NAN], [None, 4.0]), "int", "row 2"),
        (parquet, (["a", "b"], ["c", None], [None, "d"]), "hash", "row 2"),
        (npz, ([[1, 2], [3, NAN], [NAN, 4]],), "int", "row 2"),
        (npz, ([1, 2, 3, NAN, NAN, 4], [0, 2, 4, 6]), "int", "row 2"),
        (npz, ([["a", "b"], ["c", ""], ["", "d"]],), "hash", "row 2"),
        (text, ("ads", "a|b", '"[""c"", null]"', '"[NaN, ""d""]"'), "hash", "line 3"),
        (text, ("ads", "a|b", "\"['None', None]\"", "\"[nan, 'nan']\""), "hash", "line 3"),
        (text, ("ads", "a|b", "c||d", "[null]"), "hash", "line 3"),
    ],
)
def test_nulls_in_lists_are_counted(cli, write, cells, id_format, place):
    write(*cells)
    samples, ids, err = scan(cli, f"--id-format {id_format}")
    assert (samples, ids) == (3, 4)
    assert "column 'ads': left out 2 null, NaN or empty ids" in err
    assert f"log, {place}" in err
    assert scan(cli, f"--id-format {id_format} --padding=''") == (3, 4, "")


@pytest.mark.parametrize("null", ["null", "NaN", "nan", "None"])
def test_a_null_among_integers_in_text_is_refused(cli, null):
    text("ads", "1", f'"[3, {null}]"')
    cli.fails("fdo scan t.emb log", "line 3", null)


@pytest.mark.parametrize(
    ("write", "cells", "flags"),
    [
        (jsonl, ([1], None, NAN, [], ""), ""),
        (jsonl, (["a"], None, "[]", [], ""), "--id-format hash"),
        (parquet, ([1], None, [], None, []), ""),
        (parquet, (1.0, None, NAN, None, None), ""),
        (parquet, ("a", None, "", None, None), "--id-format hash --list-separator ''"),
        (npz, ([1, NAN, NAN, NAN, NAN],), ""),
        (npz, ([[1, -1], *[[-1, -1]] * 4],), "--padding=-1"),
        (text, ("ads,other", "1,x", ",x", " ,x", "[],x", ",x"), "--list-separator :"),
    ],
)
def test_empty_cells_and_padding_get_no_warning(cli, write, cells, flags):
    write(*cells)
    assert scan(cli, flags) == (5, 1, "")
