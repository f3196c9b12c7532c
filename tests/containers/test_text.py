"""Text as records: files as people save them give the clean file's rows, or an error."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embtool.containers.cells import Cells, DecimalMark
from embtool.containers.detect import open_container
from embtool.containers.dialect import Expected
from embtool.containers.json_lines import json_objects
from embtool.containers.options import RecordOptions
from embtool.containers.spelling import parse_integer
from embtool.containers.text import text_blocks
from embtool.errors import BadInput
from embtool.storage.inputs import Input


def encoded(data):
    return data.encode() if isinstance(data, str) else data


def stream(data):
    return Input(io.BytesIO(encoded(data)), "file")


def numbered_rows(data, columns=(), sparse=False, **options):
    """The header, if there is one, and each record's line and cells."""
    Path("file").write_bytes(encoded(data))
    with open_container("file", RecordOptions(**options)) as container:
        records = container.records(Expected(columns, sparse=sparse))
        rows = [
            (line, list(row.values()))
            for batch in records.batches()
            for line, row in zip(batch.numbers, batch.data.to_pylist(), strict=True)
        ]
    return records.names if records.has_header else None, rows


def cells(data, **options):
    header, rows = numbered_rows(data, **options)
    return ([header] if header else []) + [row for _, row in rows]


def text_cells(texts, **mark):
    return Cells(pa.array(texts, pa.string()), "id", lambda _: "line 9", DecimalMark(**mark))


@pytest.fixture(params=[3, 1 << 20], ids=["small blocks", "one block"])
def any_blocks(request, monkeypatch):
    monkeypatch.setattr("embtool.containers.text._BLOCK_BYTES", request.param)
    monkeypatch.setattr("embtool.containers.delimited._LENGTH_A_COLUMN", 0)


@pytest.mark.usefixtures("any_blocks")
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
        "id,a\n1,2\n3,4,,\n",
        "id::a\n1::2\n3::4\n",
        '"id","a"\n"1","2"\n"",""\n"3",4\n\n\n',
    ],
)
def test_saved_forms_give_the_same_rows(data):
    assert cells(data, columns=["ID"]) == [["id", "a"], ["1", "2"], ["3", "4"]]


@pytest.mark.usefixtures("any_blocks")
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
    assert cells('a\n1\n\n""\n2\n\n\n\n', sparse=True) == [["a"], ["1"], [""], [""], ["2"]]


def test_lists_in_cells_do_not_pass_for_columns():
    assert cells("a,b\n1|2,3|4\n5|6,7|8\n")[1] == ["1|2", "3|4"]
    assert cells("a\n1;2\n3;4\n", columns=["a"]) == [["a"], ["1;2"], ["3;4"]]


@pytest.mark.parametrize(
    ("text", "column", "first"),
    [
        ("7::100::5\n8::101::4\n", "0", ["7", "100", "5"]),
        ('7::"Cats" (1998)::a|b\n8::Up::c|d\n', "2", ["7", '"Cats" (1998)', "a|b"]),
        ("7  100 5\n 8 101 4\n", "1", ["7", "100", "5"]),
        ("1|Up|1995\n2|Hill, The|1996\n3|Jaws|1975\n", "0", ["1", "Up", "1995"]),
        ("1|2,3|4\n5|6,7|8\n", "1", ["1|2", "3|4"]),
        ("1,2\t3\n4,5\t6\n", "0", ["1,2", "3"]),
    ],
)
def test_the_separator_of_a_log_without_a_header(caplog, text, column, first):
    assert cells(text, columns=[column], sparse=True)[0] == first
    assert not caplog.text


def test_a_separator_that_is_in_doubt_is_asked_for(caplog):
    with pytest.raises(BadInput, match="--separator"):
        cells("1;2,3;4\n5;6,7;8\n", columns=["1"], sparse=True)
    assert cells("1;2,3;4\n", columns=["1"], sparse=True, separator=";") == [["1", "2,3", "4"]]
    assert cells("7 100\n8 101\n", columns=["0"], sparse=True) == [["7 100"], ["8 101"]]
    assert "--separator" in caplog.text


def test_flags_say_whether_the_first_row_is_a_header():
    with pytest.raises(BadInput, match="--header or --no-header"):
        cells("0,1\n0.5,1.5\n")
    assert numbered_rows("0,1\n0.5,1.5\n", header=True) == (["0", "1"], [(2, ["0.5", "1.5"])])
    assert numbered_rows("0,1\n0.5,1.5\n", header=False)[1][0] == (1, ["0", "1"])


@pytest.mark.usefixtures("any_blocks")
def test_a_row_is_numbered_by_the_line_that_it_starts_at():
    _, rows = numbered_rows('key,v\n\na,"[1.5\n 2.5]"\n\n\ufeffb,"[3.5\n\n 4.5]"\n5" c,1\n')
    assert rows == [
        (3, ["a", "[1.5\n 2.5]"]),
        (6, ["\ufeffb", "[3.5\n\n 4.5]"]),
        (9, ['5" c', "1"]),
    ]


@pytest.mark.usefixtures("any_blocks")
@pytest.mark.parametrize("text", ['a\t1\t2\n"\t3\t4\nb\t5\t6\n"\t7\t8\n', 'a,1.5\n"b"c,2.5\n'])
def test_a_stray_quote_swallows_no_rows(text):
    with pytest.raises(BadInput, match="line 2: a quote"):
        cells(text)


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
        ("a,b\né,2\n".encode("latin-1"), "line 2: this is not UTF-8.*--encoding"),
        ("a,b\n".encode("utf-16-le"), "not UTF-8, pass --encoding"),
        pytest.param(b"1,2\r\n" * 300_000 + b"\xff", "line 300001: this is not", id="late"),
        pytest.param(b"1,2\n" * 3000 + bytes(9), "line 3001: this is not", id="zeros"),
        pytest.param(",1.5\n" * 60 + "a,1.5\n", "line 61: 2 columns", id="margin"),
        pytest.param("1" * (17 << 20), "line 1: longer than", id="long"),
        pytest.param("1," * (2 << 20), "more than 1,048,576 columns", id="wide"),
    ],
)
def test_errors_name_the_line(data, message):
    with pytest.raises(BadInput, match=message):
        cells(data)


def test_rows_too_wide_for_arrow_are_read_alike(monkeypatch):
    monkeypatch.setattr("embtool.containers.delimited._MOST_ARROW_COLUMNS", 1)
    assert cells(',key,v\n,"a,b",1.5\n,c,2.5,\n') == [["key", "v"], ["a,b", "1.5"], ["c", "2.5"]]
    with pytest.raises(BadInput, match="line 3: 1 columns"):
        cells("key,v\na,1.5\nb\nc,2.5\n")


def test_an_encoding_is_named_and_never_guessed():
    data = "key,v\né,1.5\n".encode("latin-1")
    assert cells(data, encoding="latin-1")[1] == ["é", "1.5"]
    assert cells(data, encoding_errors="replace")[1] == ["\ufffd", "1.5"]
    assert cells("key,v\né,1.5\n".encode("utf-16-le"), encoding="utf-16-le")[1] == ["é", "1.5"]
    with pytest.raises(BadInput, match="line 1: this is not UTF-8"):
        list(text_blocks(stream("a,b\n".encode("utf-16-le"))))
    with pytest.raises(BadInput, match="line 2: this is not UTF-7"):
        cells("key,v\n+2AA-,1.5\n", encoding="utf-7")
    with pytest.raises(BadInput, match="unknown --encoding 'zip'"):
        RecordOptions(encoding="zip")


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


@given(st.text('a1.,;:"\t\n\r ', max_size=40) | st.binary(max_size=40), st.booleans())
def test_any_input_gives_even_rows_or_an_error(data, sparse):
    try:
        widths = {len(row) for row in cells(data, columns=["a"], sparse=sparse)}
    except BadInput as error:
        assert str(error).startswith("file")  # noqa: PT017
    else:
        assert len(widths) == 1


@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=5), st.sampled_from(".,"))
def test_numbers_are_exact_with_either_mark(values, mark):
    texts = [repr(value).replace(".", mark) for value in values]
    found = text_cells(texts, commas_are_decimal=True).floats()
    assert found.tobytes() == np.array(values).tobytes()


@pytest.mark.parametrize("texts", [["1_0"], ["1,234"], ["1.5", "2,5"], ["1.234,5"], ["1 2"], [""]])
def test_doubtful_numbers_are_refused(texts):
    with pytest.raises(BadInput, match="line 9"):
        text_cells(texts).floats()


@pytest.mark.parametrize(
    "parse", [lambda text: parse_integer(text, ""), lambda text: text_cells([text]).integers()[0]]
)
def test_integers_never_pass_through_a_float(parse):
    assert parse(f" {2**63 - 1} ") == 2**63 - 1
    assert [parse(text) for text in ("7.0", "+7", "-7,00", "007")] == [7, 7, -7, 7]
    for text in ("7.000", "1,234", "7.5", "1e3", "1_0", "0x10", "+-7", ""):
        with pytest.raises(BadInput, match="not a whole number"):
            parse(text)


def test_only_line_breaks_end_lines():
    (block,) = text_blocks(stream("a\u2028b\x85\x0c\r\nc"))
    found = list(enumerate(block.lines(), block.line))
    assert found == [(1, "a\u2028b\x85\x0c"), (2, "c")]


def test_json_lines():
    def objects(text):
        return list(json_objects(text_blocks(stream(text)), "file"))

    text = f"\ufeff{json.dumps({' Max IDs': 1})}\r\n\r\n{{}}"
    assert objects(text) == [(1, {"max_ids": 1}), (3, {})]
    for bad in ('{"a": 1, "a": 2}', '{"a": 1, "A": 2}', "[1]", "{", "[" * 100_000):
        with pytest.raises(BadInput, match="line 2"):
            objects("{}\n" + bad)
