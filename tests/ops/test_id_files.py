"""Files of ids mean to `lookup` and `reset` what they mean to `update`."""

import io
import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embtool

ROWS = np.arange(1, 13, dtype=np.float32).reshape(6, 2)


@pytest.fixture(autouse=True)
def tables(in_scratch_directory):
    embtool.load("s", {"ads": ROWS, "users": ROWS}, pick=["ads", "users"])


@pytest.fixture(params=["csv", "jsonl", "parquet", "npz"])
def mixed(request):
    """Id 1 is for `users`, and ids 4 and 2 are for `ads`."""
    path = Path(f"ids.{request.param}")
    tables, ids = ["ads", "users", "ads"], [4, 1, 2]
    if request.param == "csv":
        path.write_text("id,table\n4,ads\n1,users\n2, ads\n")
    elif request.param == "jsonl":
        path.write_text('{"id": 4}\n{"id": 1, "table": "users"}\n{"id": 2, "table": "ads"}\n')
    elif request.param == "parquet":
        pq.write_table(pa.table({"table": pa.array(tables).dictionary_encode(), "id": ids}), path)
    else:
        np.savez(path, **{"ads/ids": [4, 2], "users/ids": [1]})
    return path


def test_only_the_picked_tables_ids_are_taken(mixed):
    assert embtool.lookup("s", mixed, pick="ads").ids.tolist() == [4, 2]
    assert embtool.lookup("s", mixed, pick="ads", combiner="sum").ids.tolist() == [4, 2]
    embtool.reset("s", mixed, pick="ads", init="zeros")
    after = embtool.lookup("s", range(6), pick="ads").parameters
    assert np.flatnonzero((after != ROWS).any(axis=1)).tolist() == [2, 4]


@pytest.mark.parametrize("command", ["lookup", "reset"])
def test_ids_for_another_table_alone_are_refused(cli, command):
    np.savez("ids.npz", **{"users/ids": [1]})
    Path("ids.csv").write_text("table,id\nusers,1\n")
    cli.fails(f"{command} s --table ads --ids ids.npz", "'ads/ids'", "users/ids")
    cli.fails(f"{command} s --table ads --ids ids.csv", "no ids for table 'ads'")
    assert embtool.inspect("s").version == 1


def test_fields_that_first_appear_late_in_json_count():
    line = '{"id": 0, "note": "%s"}\n' % ("x" * 4000)
    late = '{"id": 1, "table": "users"}\n{"id": 2, "weights": 3}\n'
    Path("ids.jsonl").write_text(line * 5000 + late)
    rows = embtool.lookup("s", "ids.jsonl", pick="ads", combiner="sum")
    assert rows.ids[-2:].tolist() == [0, 2]
    assert rows.parameters[-1].tolist() == [15, 18]


@pytest.mark.parametrize(
    "line",
    [
        "lookup - --ids -",
        "load new - --set config_file=-",
        "diff - -",
        "reset s --table ads --ids - --from -",
        "axpy s --table ads --add 1:- --add 1:-",
    ],
)
def test_stdin_serves_one_input(cli, monkeypatch, line):
    np.save(data := io.BytesIO(), ROWS % 6)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data.getvalue())))
    cli.fails(line, "- is named twice")
    assert not Path("new").exists()


def test_a_program_may_rewind_stdin(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"4\n2\n")))
    for _ in range(2):
        sys.stdin.seek(0)
        assert embtool.lookup("s", "-", pick="ads").ids.tolist() == [4, 2]
    with pytest.raises(embtool.BadInput, match="named twice"):
        embtool.lookup("s", "-", pick="ads")


def test_a_pipe_on_stdin_may_be_filled_again(monkeypatch):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        for row in (4, 2):
            Path("pipe").write_text(f"{row}\n")
            assert embtool.lookup("s", "-", pick="ads").ids.tolist() == [row]
        with pytest.raises(embtool.BadInput, match="named twice"):
            embtool.lookup("s", "-", pick="ads")
