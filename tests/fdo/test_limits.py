"""The limits that `reshard` and `store` write into a checkpoint's spec."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.support import files_under, run_process

SCAN = "fdo scan t.emb log.npz --topology v6e-4"
STORE = "store t.emb out --format orbax --topology v6e-4"
KEYS = "max_ids_per_partition", "max_unique_ids_per_partition"


@pytest.fixture(autouse=True)
def tables(cli):
    layout = "--topology v5p-8 --batch-size 256 --stack auto"
    cli(f"create t.emb a:1000:8 b:500:8 --optimizer sgd {layout}")
    ids = np.random.default_rng(0).zipf(1.3, (2, 1024, 9)) % 500
    np.savez("log.npz", a=ids[0], b=ids[1])


def in_spec(folder="out"):
    (path,) = Path(folder).glob("*/embedding_spec/proto.pbtxt")
    found = (re.findall(rf"^  {key}: (\d+)", path.read_text(), re.M) for key in KEYS)
    return [list(map(int, pair)) for pair in zip(*found, strict=True)]


def pairs(reply):
    return [[item[key] for key in KEYS] for item in reply["limits"]]


def limits_file(cli, scan):
    reply = cli.json(scan)
    Path("limits.json").write_text(json.dumps(reply))
    return pairs(reply)


def by_hand(**changes):
    entry = {"topology": "v5p-8", "batch_size": 256, "stack": "a_b", KEYS[0]: 400, KEYS[1]: 300}
    Path("hand.json").write_text(json.dumps({"limits": [entry | changes]}))
    return "--limits hand.json"


def test_a_scan_is_piped_into_a_reshard_of_a_checkpoint(cli):
    cli("store t.emb ckpt --format orbax")
    scanned = cli("fdo scan ckpt log.npz --topology v5p-16 --topology v6e-4 --headroom 1.2 --json")
    reshard = "reshard ckpt out --topology v6e-4 --limits -"
    run_process(*reshard.split(), input=scanned.out.encode())
    assert in_spec() == pairs(scanned.json)[1:]


def test_a_checkpoint_is_checked_against_its_own_limits(cli):
    cli(f"store t.emb ckpt --format orbax {by_hand(max_ids_per_partition=20)}")
    (ours,) = cli.json("fdo scan ckpt log.npz --check", code=1)["results"]
    (given,) = cli.json("fdo scan t.emb log.npz --max-ids 20 --max-uniques 300")["results"]
    assert ours["dropped_ids"] == given["dropped_ids"] > 0


def test_stored_scans_give_the_targets_limits(cli):
    expected = pairs(cli.json(f"{SCAN} --topology v5p-8 --save"))
    cli(f"{SCAN} --batch-size 1024 --save")
    cli(f"{SCAN} --stack none --save")
    assert "limits" not in cli(STORE).err
    assert in_spec() == expected[:1]


def test_scans_of_another_slice_give_estimates(cli):
    ((ids, uniques),) = pairs(cli.json("fdo scan t.emb log.npz --save"))
    assert "estimates" in cli(STORE).err
    assert in_spec() == [[4 * ids, 4 * uniques]]


def test_a_set_keeps_the_limits_of_a_file(cli):
    expected = limits_file(cli, f"{SCAN} --stack none --headroom 2 --save")
    cli("reshard t.emb --topology v6e-4 --stack none --limits limits.json")
    cli("store t.emb out --format orbax")
    assert in_spec() == expected


def test_limits_change_only_with_a_warning(cli):
    cli(f"reshard t.emb --topology v5p-8 {by_hand()}")
    cli("store t.emb out --format orbax --topology v5p-16")
    assert in_spec() == [[400, 300]]
    assert "scaled up to 1600/1200" in cli(f"{STORE} --force").err
    assert in_spec() == [[1600, 1200]]
    assert "old stacks" in cli(f"{STORE} --force --stack none").err
    assert in_spec() == [[1600, 1200]] * 2
    measured = limits_file(cli, f"{SCAN} --save")
    for more in ("", "--limits limits.json"):
        assert "down from 400/300" in cli(f"{STORE} --force {more}").err
        assert in_spec() == measured


def test_restacking_a_set_keeps_its_limits(cli):
    cli(f"reshard t.emb --topology v5p-8 {by_hand()}")
    assert "old stacks" in cli("reshard t.emb --stack none").err
    assert "old stacks" in cli("reshard t.emb copy.emb --stack auto").err
    assert "estimates" in cli("store copy.emb out --format orbax").err
    assert in_spec() == [[800, 600]]


def test_new_stacks_that_are_measured_bring_no_warning(cli):
    cli(f"reshard t.emb --topology v5p-8 {by_hand()}")
    assert not cli("plan t.emb --stack none").err
    assert "1600/1200, are estimates" in cli(f"{SCAN} --stack none --check").err
    assert not cli(f"{SCAN} --stack none").err
    expected = limits_file(cli, f"{SCAN} --stack none --save")
    for more in ("", "--limits limits.json"):
        assert not cli(f"{STORE} --stack none --force {more}").err
        assert in_spec() == expected
    assert not cli("reshard t.emb --topology v6e-4 --stack none --limits limits.json").err


def test_scans_of_the_tables_apart_add_up_for_their_stack(cli):
    ((ids, uniques),) = pairs(cli.json(f"{SCAN} --stack none --feature a=a --save"))
    assert "no FDO limits" in cli(STORE).err
    ((more_ids, more_uniques),) = pairs(cli.json(f"{SCAN} --stack none --feature b=b --save"))
    assert "estimates" in cli(f"{STORE} --force").err
    assert in_spec() == [[ids + more_ids, uniques + more_uniques]]


def test_the_scan_of_a_stack_bounds_each_of_its_tables(cli):
    together = pairs(cli.json(f"{SCAN} --save"))
    assert "estimates" in cli(f"{STORE} --stack none").err
    assert in_spec() == together * 2


@pytest.mark.parametrize(
    ("scan", "words"),
    [
        ("fdo scan t.emb log.npz --topology v5p-8", "topology"),
        (f"{SCAN} --batch-size 512", "batch size 512"),
        (f"{SCAN} --stack none", "stacking"),
        (f"{SCAN} --table a", "stacking"),
    ],
)
def test_figures_for_another_setup_are_refused(cli, scan, words):
    limits_file(cli, scan)
    before = files_under(".")
    for command in (STORE, "reshard t.emb --topology v6e-4", "reshard t.emb out --topology v6e-4"):
        cli.fails(f"{command} --limits limits.json", words)
    assert files_under(".") == before


def test_bad_files_are_refused(cli):
    reshard = "reshard t.emb --topology v5p-8"
    cli.fails(f"{reshard} {by_hand(topology='v6e-8')}", "v6e-8")  # It has 16 SparseCores too.
    cli.fails(f"{reshard} {by_hand(stack='a')}", "stacking")
    cli.fails(f"{reshard} {by_hand(tables=['a', 'b'], rotations=[0, 1])}", "stacking")
    cli.fails(f"{reshard} {by_hand(max_ids_per_partition=0)}", KEYS[0])
    cli.fails(f"{reshard} {by_hand(tables=3)}", "tables")
    Path("failed.json").write_text(cli("fdo scan t.emb nothing.csv --json", code=2).out)
    cli.fails(f"{reshard} --limits failed.json", "nothing.csv does not exist")
    cli.fails(f"{reshard} --limits log.npz", "not the output")
    cli.fails(f"store t.emb t.h5 {by_hand()}", "no place")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"limits": [],}', ("line 1", "trailing comma")),
        ('{"limits": [\n{"stack": "a_b"},]}', ("line 2", "trailing comma")),
        ('{"limits": [\n\n{"stack"', ("line 3, column 9", "not valid JSON")),
        ("# a_b on v5p-8", ("not the output",)),
    ],
)
def test_a_slip_in_the_limits_file_is_named(cli, text, words):
    Path("l.json").write_text(text)
    cli.fails("reshard t.emb --topology v6e-1 --limits l.json", "l.json", *words)
