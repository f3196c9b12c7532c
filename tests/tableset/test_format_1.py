"""A set written in format 1 opens for ever. Never write fixtures/format-1.emb again."""

import shutil

import ml_dtypes
import numpy as np

from embtool.storage.inputs import locate
from embtool.tableset import TableSet
from tests.support import FIXTURES, arrays_of, assert_same_bits

SET = FIXTURES / "format-1.emb"


def ads_after(*steps):
    parameters = np.arange(2400, dtype=np.float32).reshape(600, 4) / 8
    accumulators = np.arange(600, dtype=np.float32)[:, None].repeat(4, 1)
    for value, ids in enumerate(steps, 1):
        parameters[ids], accumulators[ids] = -value, value
    return {"parameters": parameters, "accumulators": accumulators}


def test_rows_of_each_kept_version():
    assert_same_bits(arrays_of(f"{SET}@3", "ads"), ads_after([0, 5, 599]))
    assert_same_bits(arrays_of(SET, "ads"), ads_after([0, 5, 599], [5, 300]))
    words = np.array([[1, -0.0], [2, 0.5], [3, -4]], ml_dtypes.bfloat16)
    assert_same_bits(
        arrays_of(SET, "user/word"), {"parameters": words, "count": np.array([7, 8, 9])}
    )


def test_what_lies_beside_the_rows(cli):
    source = TableSet(locate(SET)).snapshot().source()
    ads, (extras,) = source.specs["ads"], source.extras
    assert (ads.step, ads.table_id, ads.config) == (2, 3, b"\0\xff")
    assert (ads.optimizer.name, ads.optimizer.settings) == ("adagrad", {"lr": 0.5})
    assert source.layout.stack_of("ads").rotations == (0, 1)
    assert list(source.tables["user/word"].keys()) == [["the", 'a "b" c', "né"]]
    assert extras.about == {"step": 12}
    assert next(extras.blobs["dense"].chunks()).tobytes() == b"dense weights"
    (record,) = cli.json(f"fdo show {SET}")["records"]
    assert (record["program_key"], record["max_ids"], record["max_uniques"]) == ("p", 9, 5)
    assert cli.json(f"verify {SET}")["fingerprint"] == "b70fd6b5071828cf32d50b91ba91262d"


def test_its_history_goes_on(cli):
    shutil.copytree(SET, "t.emb")
    assert [entry["version"] for entry in cli.json("log t.emb")["versions"]] == [6, 5, 4, 3]
    assert cli.json("compact t.emb --once day-1")["already_committed_as"] == 3
    cli("rollback t.emb 3")
    cli("compact t.emb")
    assert_same_bits(arrays_of("t.emb", "ads"), ads_after([0, 5, 599]))
