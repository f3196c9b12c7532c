"""Format 2, and when a set moves to it. Never write fixtures/format-2.emb again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import embtool
from embtool.tableset import once
from embtool.tableset.manifest import _first_line
from tests.support import FIXTURES, arrays_of, assert_same_bits, files_under
from tests.support.keys import keys_of, write_keys

SET = FIXTURES / "format-2.emb"


def newest(path):
    return max(Path(path, "versions").glob("*.json"))


def format_of(path):
    return json.loads(newest(path).read_text())["format"]


def pinned_rows():
    parameters, accumulators = np.zeros((25, 2), np.float32), np.full((25, 2), 0.1, np.float32)
    parameters[:20] = np.arange(40).reshape(20, 2)
    parameters[[3, 21, 24]] += [[1, 2], [3, 4], [5, 6]]
    return {"parameters": parameters, "accumulators": accumulators}


def test_the_pinned_set_opens_and_goes_on(cli):
    shutil.copytree(SET, "t.emb")
    keys = [*(f"k{id}" for id in range(20)), "a", "b", "né", "c d", "last"]
    assert cli.json("compact t.emb --once first")["already_committed_as"] == 3
    assert cli.json("compact t.emb --once latest")["already_committed_as"] == 6
    for command in ("verify t.emb", "reshard t.emb --shards 7", "verify t.emb"):
        cli(command)
        assert_same_bits(arrays_of("t.emb"), pinned_rows())
        assert keys_of("t.emb") == keys


def test_a_set_moves_only_when_it_must_and_then_stays(cli):
    shutil.copytree(FIXTURES / "format-1.emb", "t.emb")
    write_keys("keys", ["né", "new"])
    for command in ("remap t.emb --table user/word --new-keys keys --once a", "compact t.emb"):
        assert "format" not in cli(command).err
        assert format_of("t.emb") == 1
    assert "has moved to format 2" in cli("resize t.emb --table ads --rows 601").err
    assert "format" not in cli("resize t.emb --table ads --rows 602").err
    cli("rollback t.emb 8")
    assert format_of("t.emb") == 2
    cli("resize t.emb --table ads --rows 603")
    cli("load copy.emb t.emb")
    assert format_of("copy.emb") == 1
    cli("diff t.emb copy.emb")


def test_once_keys_leave_the_manifest_and_still_count(cli, monkeypatch):
    monkeypatch.setattr(once, "MOST_IN_MANIFEST", 3)
    embtool.create("t.emb", "t:5:2", optimizer="sgd")
    keys = [f"step \udcff{number}" for number in range(2, 40)]

    def commit(key):
        return embtool.compact("t.emb", run=embtool.Run(once=key))

    for key in keys:
        assert commit(key).committed
    history = json.loads(newest("t.emb").read_text())["history"]
    assert len(history["once"]) <= 3
    assert len(history["once_files"]) <= 4
    assert [entry.once for entry in embtool.log("t.emb")][-2::-1] == keys
    assert [commit(key).details["already_committed_as"] for key in keys] == list(range(2, 40))
    assert embtool.rollback("t.emb", 11).details["keys_forgotten"] == 28
    embtool.resize("t.emb", 6)
    embtool.prune("t.emb", keep=1)
    assert [commit(key).committed for key in keys[:12]] == [False] * 10 + [True] * 2
    cli("verify t.emb")


def test_damaged_once_keys_stop_a_guarded_command_but_not_a_rollback(cli):
    shutil.copytree(SET, "t.emb")
    (file,) = (path for path, data in files_under("t.emb/data").items() if b'"first"' in data)
    file.write_bytes(file.read_bytes().replace(b'"first"', b'"worst"'))
    assert file.name in cli("verify t.emb", code=1).out
    cli.fails("compact t.emb --once first", "damaged", code=4)
    assert cli.json("rollback t.emb 5")["keys_forgotten"] == 1
    cli("rollback t.emb 3")
    cli("verify t.emb")


def test_an_added_row_that_no_delta_holds_is_damage():
    shutil.copytree(SET, "t.emb")
    body = json.loads(newest("t.emb").read_text())
    lost = body["tables"][0]["deltas"].pop(0)
    del body["hash"], body["batches"][lost["stem"]]
    rest = json.dumps(body).encode()[1:]
    newest("t.emb").write_bytes(_first_line(rest) + rest)
    with pytest.raises(embtool.Damaged, match="holds id 20"):
        embtool.lookup("t.emb", [0, 20])
    with pytest.raises(embtool.Damaged, match="holds id 20"):
        embtool.store("t.emb", "t.h5")
