"""The one reader of text: files as people save them give the clean file's rows, or an error."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embtool.errors import BadInput
from embtool.storage.delimited import Delimited, Numbers, parse_integer
from embtool.storage.inputs import Input
from embtool.storage.text import json_lines, lines


def stream(data):
    return Input(io.BytesIO(data.encode() if isinstance(data, str) else data), "file")


def cells(data, **options):
    return [row for _, row in Delimited(stream(data), **options).rows]


@pytest.mark.parametrize(
    "data",
    [
        "id,a\n1,2\n3,4\n",
        "\ufeffid,a\r\n1,2\r\n3,4",
        "id,a\r1,2\r3,4\r",
        "id\ta\n1\t2\n3\t4\n".encode("utf-16"),
        "sep=;\nid;a\n1;2\n3;4\n",
        "Title\nMore\nAnd more\nYet more\n\nid|a\n1|2\n\n3|4\n\n",
        "Title,\n,\nid,a\n1,2\n,\n3,4\n",
        ",id,a,\n,1,2,\n,3,4,\n",
        "id,a\n1,2,\n3,4,\n",
    ],
)
def test_saved_forms_give_the_same_rows(data):
    assert cells(data, columns=["ID"]) == [["id", "a"], ["1", "2"], ["3", "4"]]


def test_sparse_rows_are_all_kept():
    assert cells("x,,\n,,\n\ny,1,2\n,,\n", sparse=True) == [
        ["x", "", ""],
        ["", "", ""],
        ["y", "1", "2"],
        ["", "", ""],
    ]
    assert cells("Title,\na,b\nx,\n,\n", sparse=True, columns=["b"]) == [
        ["a", "b"],
        ["x", ""],
        ["", ""],
    ]
    assert cells('a\n1\n\n""\n2\n\n', sparse=True) == [["a"], ["1"], [""], [""], ["2"]]


def test_lists_in_cells_do_not_pass_for_columns():
    assert cells("a,b\n1|2,3|4\n5|6,7|8\n")[1] == ["1|2", "3|4"]
    assert cells("a\n1;2\n3;4\n", columns=["a"]) == [["a"], ["1;2"], ["3;4"]]


def test_a_stray_quote_swallows_no_rows():
    with pytest.raises(BadInput, match="line 2: a quote"):
        cells('a\t1\t2\n"\t3\t4\nb\t5\t6\n"\t7\t8\n')


def test_joined_files_lose_their_second_header():
    joined = "\ufeffid,a\n1,2\n" * 2
    assert cells(joined, columns=["id"]) == [["id", "a"], ["1", "2"], ["1", "2"]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "is empty"),
        ("a,b\n1,2\n3\n4,5\n", "line 3: 1 columns, but the other lines have 2"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3: 3 columns"),
        ('a,b\n"1,2\n', "line 2: a quote"),
        ("a,b\né,2\n".encode("latin-1"), "line 2: this is not UTF-8"),
        ("a,b\n".encode("utf-16-le"), "line 1: this is not UTF-8"),
        pytest.param(b"1,2\r\n" * 30_000 + b"\xff", "line 30001: this is not", id="late"),
        pytest.param("1" * (17 << 20), "line 1: longer than", id="long"),
    ],
)
def test_errors_name_the_line(data, message):
    with pytest.raises(BadInput, match=message):
        cells(data)


@given(
    rows=st.lists(st.lists(st.text('a1 ",;|\té', max_size=5), min_size=3, max_size=3), max_size=6),
    separator=st.sampled_from(",;|\t"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    title=st.sampled_from(["", "\n", "Day one\n\n"]),
)
def test_whatever_a_csv_writer_saves_reads_back(rows, separator, ending, encoding, title):
    table, text = [["x", " ID", "z"], *rows], io.StringIO(title, newline="")
    text.seek(len(title))
    csv.writer(text, delimiter=separator, lineterminator=ending).writerows(table)
    assert cells(text.getvalue().encode(encoding), columns=["id"], sparse=True) == table


@given(st.text('a1.,;"\t\n\r ', max_size=40) | st.binary(max_size=40), st.booleans())
def test_any_input_gives_even_rows_or_an_error(data, sparse):
    try:
        sheet = Delimited(stream(data), columns=["a"], sparse=sparse)
        widths = {len(row) for _, row in sheet.rows}
    except BadInput as error:
        assert str(error).startswith("file")  # noqa: PT017
    else:
        assert widths == {sheet.width}


@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=5), st.sampled_from(".,"))
def test_numbers_are_exact_with_either_mark(values, mark):
    texts = [repr(value).replace(".", mark) for value in values]
    assert Numbers("file", commas=True).parse(texts, 1).tobytes() == np.array(values).tobytes()


@pytest.mark.parametrize("texts", [["1_0"], ["1,234"], ["1.5", "2,5"], ["1.234,5"], ["1 2"], [""]])
def test_doubtful_numbers_are_refused(texts):
    with pytest.raises(BadInput, match="line 9"):
        Numbers("file").parse(texts, 9)


def test_integers_never_pass_through_a_float():
    assert parse_integer(f" {2**63 - 1} ", "") == 2**63 - 1
    assert parse_integer("7.0", "") == 7
    for text in ("7.000", "1,234", "7.5", "1e3", "1_0", ""):
        with pytest.raises(BadInput, match="not a whole number"):
            parse_integer(text, "")


def test_only_line_breaks_end_lines():
    assert list(lines(stream("a\u2028b\x85\x0c\r\nc"))) == ["a\u2028b\x85\x0c\n", "c"]


def test_json_lines():
    text = f"\ufeff{json.dumps({' Max IDs': 1})}\r\n\r\n{{}}"
    assert list(json_lines(stream(text))) == [(1, {"max_ids": 1}), (3, {})]
    for bad in ('{"a": 1, "a": 2}', '{"a": 1, "A": 2}', "[1]", "{", "[" * 100_000):
        with pytest.raises(BadInput, match="line 2"):
            list(json_lines(stream("{}\n" + bad)))


@pytest.mark.parametrize(
    "text",
    ["3 1\n\n4", "3.0\r\n1\r\n4\r\n", "Hot rows\n ID \n3\n1\n4", "n;id\n0,5;3\n1,5;1\n2;4\n"],
)
def test_ids_from_a_file(cli, text):
    cli("create s t:5:2")
    Path("ids").write_text(text, encoding="utf-16")
    assert cli.json("lookup s --ids ids")["ids"] == [3, 1, 4]


@pytest.mark.parametrize("text", ["1,2\n3,4\n", "1.000\n", "id,ids\n1,2\n", "1\n5\n"])
def test_doubtful_ids_are_refused(cli, text):
    cli("create s t:5:2")
    Path("list.txt").write_text(text)
    cli.fails("lookup s --ids list.txt", "list.txt")
