"""The one reader of text: files as people save them give the clean file's rows, or an error."""

import io

import pytest

from embtool.core.errors import BadInput
from embtool.storage.delimited import Delimited
from embtool.storage.inputs import Input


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
