"""`lookup` of bags, and into files."""

import gzip
import io
import sys
from pathlib import Path

import numpy as np
import pytest

import embtool
from tests.support import arrays_of, assert_same_bits, run_process


@pytest.fixture
def rows(cli):
    cli("create t t:50:3 --optimizer adam --shards 4 --strategy mod")
    return arrays_of("t")["parameters"]


def test_lines_lists_and_matrices_are_bags(cli, rows):
    Path("bags.txt").write_text("1 2\n\n7,7,9\n")
    expected = [rows[[1, 2]].mean(0), np.zeros(3), rows[[7, 7, 9]].mean(0)]
    lines = cli("lookup t --ids bags.txt --combiner mean").out.splitlines()
    assert [line.split("\t")[0] for line in lines] == ["1,2", "", "7,7,9"]
    printed = [line.split("\t")[1].split() for line in lines]
    np.testing.assert_allclose(np.array(printed, float), expected, atol=1e-6)
    small = embtool.Run(memory=400)
    found = embtool.lookup("t", [[1, 2], [], [7, 7, 9]], combiner="mean", run=small)
    np.testing.assert_allclose(found.parameters, expected, atol=1e-6)
    assert found.offsets.tolist() == [0, 2, 2, 5]
    np.save("ids.npy", ids := np.arange(12).reshape(4, 3))
    reply = cli.json("lookup t --ids ids.npy --combiner sum")
    np.testing.assert_allclose(reply["parameters"], rows[ids].sum(1), atol=1e-6)
    assert cli.json("lookup t 4 5 --combiner sum")["ids"] == [[4, 5]]


def test_offsets_make_bags_without_a_combiner(cli, rows):
    for offsets in ([0, 1], [0, 1, 3]):
        np.savez("bags.npz", **{"t/ids": [3, 4, 5], "t/offsets": offsets, "t/weights": [2, 1, -1]})
        reply = cli.json("lookup t --ids bags.npz")
        np.testing.assert_allclose(reply["parameters"], [2 * rows[3], rows[4] - rows[5]], atol=1e-6)


@pytest.mark.parametrize("way", ["file", "gzip", "stdin", "mapping"])
def test_arrays_mean_the_same_however_they_come(rows, monkeypatch, way):
    def found(**arrays):
        np.savez("ids.npz", **arrays)
        data = Path("ids.npz").read_bytes()
        Path("ids.gz").write_bytes(gzip.compress(data))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        given = {"file": "ids.npz", "gzip": "ids.gz", "stdin": "-", "mapping": arrays}[way]
        return embtool.lookup("t", given).parameters

    assert_same_bits(found(ids=[3, 4, 5]), rows[[3, 4, 5]])
    pooled = found(ids=[3, 4, 5], offsets=[0, 1])
    np.testing.assert_allclose(pooled, [rows[3], rows[4] + rows[5]], atol=1e-6)
    with pytest.raises(embtool.BadInput, match="weights, but no offsets"):
        found(ids=[3, 4], weights=[2, 1])


def test_bad_bags(cli, rows):
    with pytest.raises(embtool.BadInput, match="give a combiner"):
        embtool.lookup("t", [[1, 2], [3]])
    with pytest.raises(embtool.BadInput, match="not lists"):
        embtool.lookup("t", [1, [2, 3]], combiner="sum")
    np.savez("slip.npz", ids=[1, 2], offset=[0, 1])
    cli.fails("lookup t --ids slip.npz --combiner sum", "unknown array 'offset'")
    Path("bags.txt").write_text("1 2\n3 50\n")
    cli.fails("lookup t --ids bags.txt --combiner sum", "line 2", "id 50 is out of range")
    cli.fails("lookup t 1 --combiner max", "unknown combiner")
    cli.fails("lookup t 1 --combiner sum --slots", "--slots")
    cli.fails("lookup t 1 --combiner sum --where", "--where")


def test_output_files(cli, rows):
    np.save("ids.npy", ids := np.random.default_rng(0).integers(0, 50, 200))
    assert cli.json("lookup t --ids ids.npy --output rows.npy --memory 4KiB")["rows"] == 200
    assert_same_bits(np.load("rows.npy"), rows[ids])
    cli("lookup t --ids ids.npy --output rows.npz --slots --where --memory 4KiB")
    with np.load("rows.npz") as saved:
        assert_same_bits(saved["ids"], ids)
        assert_same_bits(saved["shard"], ids % 4)
        assert_same_bits(saved["velocities"], np.zeros((200, 3), np.float32))
    np.save("bags.npy", ids.reshape(50, 4))
    cli("lookup t --ids bags.npy --combiner sum --output bags.npz --memory 4KiB")
    with np.load("bags.npz") as saved:
        assert saved["offsets"].tolist() == list(range(0, 201, 4))
        assert saved["parameters"].shape == (50, 3)
    piped = run_process("lookup", "t", 9, 2, "--output", "-").stdout
    assert_same_bits(np.load(io.BytesIO(piped)), rows[[9, 2]])


def test_output_is_never_lost_or_half_written(cli, rows):
    np.save("ids.npy", [1, 2])
    cli("lookup t 1 --output rows.npy")
    cli.fails("lookup t 2 --output rows.npy", "--force")
    cli.fails("lookup t 2 50 --output rows.npy --force", "out of range")
    cli.fails("lookup t 2 --slots --output rows.npy --force", ".npz")
    cli.fails("lookup t --ids ids.npy --output ids.npy --force", "overlaps")
    cli.fails("lookup t@1 1 --output t/rows.npy", "overlaps")
    cli.fails("lookup t 1 --output rows.csv", ".npy or .npz")
    cli.fails("lookup t 1 --output -", "--json")
    assert_same_bits(np.load("rows.npy"), rows[[1]])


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


def test_records_are_bags_as_they_are_for_update(cli, rows):
    Path("g.jsonl").write_text('{"id": [3, 4], "weights": [2, -1]}\n{"id": 5, "grad": [1]}\n')
    found = embtool.lookup("t", "g.jsonl", combiner="sum").parameters
    np.testing.assert_allclose(found, [2 * rows[3] - rows[4], rows[5]], atol=1e-6)


def test_a_row_number_beside_another_id_is_not_taken_for_the_id(cli, rows):
    Path("ids.csv").write_text("index,item_id\n0,7\n1,9\n")
    cli.fails("lookup t --ids ids.csv", "index, item_id", "--id-column")
    assert cli.json("lookup t --ids ids.csv --id-column item_id")["ids"] == [7, 9]
