"""One table of files through every command that reads records: they agree, or they all refuse."""

import gzip
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embtool
from embtool.fdo.logs.columns import IdOptions
from embtool.fdo.logs.opening import Logs
from embtool.ops.sources import open_source
from tests.support import arrays_of

IDS = [2, 0, 1]
ROWS = [[0.5, -1.25], [2.5, 0.125], [-3.5, 4.5]]
TABLE = np.array(ROWS)[np.argsort(IDS)]
LISTS = {"id": IDS, "embedding": ROWS}


def text(header, template, end="\n"):
    lines = [template.format(id=id, a=a, b=b) for id, (a, b) in zip(IDS, ROWS, strict=True)]
    return end.join([header, *lines, ""] if header else [*lines, ""])


def parquet(columns):
    pq.write_table(pa.table(columns), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def arrow(columns, new):
    with new(sink := pa.BufferOutputStream(), pa.table(columns).schema) as writer:
        writer.write_table(pa.table(columns), max_chunksize=2)
    return sink.getvalue().to_pybytes()


def write(path, content):
    if isinstance(content, dict):
        Path(path).mkdir()
        for name, part in content.items():
            write(f"{path}/{name}", part)
    else:
        Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


CSV = text("id,v0,v1", "{id},{a},{b}")
TENSORS = pa.FixedShapeTensorArray.from_numpy_ndarray(np.array(ROWS))
READ = {
    "csv": (CSV, {}),
    "columns out of order": (text("V1, ID ,V0", "{b},{id},{a}"), {}),
    "row": (CSV.replace("id", "row"), {"id_name": "row"}),
    "item_id": (CSV.replace("id", "item_id"), {"id_name": "item_id"}),
    "pandas index": (text(",id,0,1", "7,{id},{a},{b}"), {}),
    "pandas index and item_id": (
        text(",item_id,v", "0,{id},[{a} {b}]"),
        {"id_name": "item_id"},
    ),
    "quoted json ids": (text("", '{{"id": "{id}", "v": [{a}, {b}]}}'), {}),
    "decimal ids": (parquet({**LISTS, "id": pa.array(IDS, pa.decimal128(38, 0))}), {}),
    "spreadsheet": (text("Export;;\nid;x;y", "{id};{a};{b}", "\r\n").replace(".", ","), {}),
    "utf-16": (CSV.replace(",", "\t").encode("utf-16"), {}),
    "gzip": (gzip.compress(CSV.encode()), {}),
    "double colons": (CSV.replace(",", "::"), {}),
    "wrapped arrays": (text("id,embedding", '{id},"[ {a}\n {b} ]"'), {}),
    "json lines": (text("", '{{"id": {id}, "v": [{a}, {b}]}}'), {}),
    "parquet": (parquet(LISTS), {}),
    "side columns": (parquet({**LISTS, "about": [{"n": 1}] * 3, "norm": [1.5] * 3}), {}),
    "tensors": (parquet({"id": IDS, "embedding": TENSORS}), {}),
    "wide": (parquet({"e1": TABLE[IDS, 1], "e0": TABLE[IDS, 0], "id": IDS}), {}),
    "arrow file": (arrow(LISTS, pa.ipc.new_file), {}),
    "arrow stream": (arrow(LISTS, pa.ipc.new_stream), {}),
    "parquet parts": (
        {
            "_SUCCESS": "",
            "part-9": parquet({"id": IDS[:1], "v": ROWS[:1]}),
            "part-10": parquet({"v": ROWS[1:], "id": IDS[1:]}),
        },
        {},
    ),
    "csv parts": ({"a": "id,v0,v1\n", "b": CSV[:21], "c": "", "d": CSV[:9] + CSV[21:]}, {}),
    "spaces": (CSV.replace(",", "  "), {"separator": " "}),
    "latin-1": (text("Größen\nid,x,y", "{id},{a},{b}").encode("latin-1"), {"encoding": "latin-1"}),
    "chosen ids": (text("norm,n,e0,e1", "1.5,{id},{a},{b}"), {"id_column": "n", "id_name": "n"}),
    "chosen values": (text("id,y,norm,x", "{id},{b},1.5,{a}"), {"value_columns": ["x", "y"]}),
    "no header": (text("", "{a},{b},{id}"), {"id_column": "2", "id_name": "2", "header": False}),
}
# What no command can read, with what each refusal must say.
UNREADABLE = {
    "lfs pointer": ("version https://git-lfs.github.com/spec/v1\noid sha256:a\nsize 4\n", "LFS"),
    "html": ("<!DOCTYPE html>\n<title>404</title>\n", "HTML"),
    "empty": ("", "empty"),
    "latin-1": (text("Größen\nid,x,y", "{id},{a},{b}").encode("latin-1"), "--encoding"),
    "short row": (CSV.replace(",0.125", ""), "line 3: 2 columns"),
    "stray quote": (CSV.replace("2.5", '"2.5'), "line 3: a quote"),
    "thousands": (CSV.replace("\n1,", "\n1.000,"), "line 4"),
    "cut parquet": (parquet(LISTS)[:-9], "cut short"),
    "open stream": (arrow(LISTS, pa.ipc.new_stream)[:-8], "no end mark"),
    "mixed parts": ({"a": CSV, "b": parquet(LISTS)}, "mixes kinds"),
}
# The ids are clear, but not which columns are a row's three values.
DOUBTFUL_VALUES = {
    "weights": (text("id,g1,g0,weights", "{id},{a},{b},0.5"), "'weights'|width 2"),
    "norm": (text("id,v1,v0,norm", "{id},{a},{b},0.5"), "'norm'.*--value-column"),
    "row number": (text("id,index,x,y", "{id},7,{a},{b}"), "--id-column"),
    "gap": (text("id,g0,g1,g3", "{id},{a},{b},0.5"), "one column g2"),
    "elided": (text("id,v", "{id},[{a} ... {b}]"), "'...' stands for values"),
    "two lists": (parquet({**LISTS, "other": ROWS}), "embedding, other.*--value-column"),
}


def zeros(dim):
    embtool.create("t.emb", f"t:3:{dim}", optimizer="sgd", settings={"lr": 1}, init="zeros")
    return "t.emb"


def by_load(dim=2, id_name="id", **options):
    embtool.load("t.emb", "x", pick=embtool.Pick(**options))
    return arrays_of("t.emb")["parameters"]


def by_update(dim=2, id_name="id", **options):
    embtool.update(zeros(dim), "x", pick=embtool.Pick(**options))
    return -arrays_of("t.emb")["parameters"]


def by_axpy(dim=2, id_name="id", **options):
    embtool.axpy(zeros(dim), [(1, "x")], pick=embtool.Pick(**options))
    return arrays_of("t.emb")["parameters"]


def by_lookup(id_name="id", **options):
    return embtool.lookup(zeros(2), "x", pick=embtool.Pick(**options)).ids


def by_scan(id_name="id", **options):
    """A log's column is named by the user. The whole scan must count what the reader gives."""
    features, pick = [(id_name, "t")], embtool.Pick(**options)
    found = embtool.fdo_scan(
        zeros(2), "x", features=features, topologies=["v6e-1"], batch_size=4, pick=pick
    )
    with Logs("x", features, IdOptions("int", None, None), pick.records).open(
        open_source("t.emb"), 1 << 20
    ) as log:
        ids = np.concatenate([bags.ids for (bags,) in log[1]])
    assert found.scans[0].ids.tolist() == [len(ids)]
    return ids


VALUE_READERS, ID_READERS = [by_load, by_update, by_axpy], [by_lookup, by_scan]


@pytest.mark.parametrize("read", VALUE_READERS + ID_READERS)
@pytest.mark.parametrize("name", READ)
def test_all_read_the_same(name, read):
    content, options = READ[name]
    write("x", content)
    expected = TABLE if read in VALUE_READERS else IDS
    np.testing.assert_array_equal(read(**options), expected)


@pytest.mark.parametrize("read", VALUE_READERS + ID_READERS)
@pytest.mark.parametrize("name", UNREADABLE)
def test_all_refuse_for_the_same_cause(name, read):
    content, cause = UNREADABLE[name]
    write("x", content)
    with pytest.raises(embtool.BadInput, match=cause):
        read()


@pytest.mark.parametrize("read", VALUE_READERS)
@pytest.mark.parametrize("name", DOUBTFUL_VALUES)
def test_none_guesses_at_values(name, read):
    content, cause = DOUBTFUL_VALUES[name]
    write("x", content)
    with pytest.raises(embtool.BadInput, match=cause):
        read(dim=3)
