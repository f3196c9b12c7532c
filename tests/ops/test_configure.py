import os
import threading
from pathlib import Path

import numpy as np
import pytest

import embtool
from tests.support import arrays_of, assert_same_bits, files_under, random_rows


@pytest.fixture
def start(cli):
    arrays = {name: random_rows(50, 4, seed) for seed, name in enumerate(("parameters", "mom"))}
    arrays |= {"ms": random_rows(50, 4, 2) ** 2, "seen": np.arange(50)}
    np.savez("ads.npz", **arrays)
    cli("load s ads.npz --optimizer rmsprop --set lr=0.5 --shards 3 --strategy mod")
    cli("create s other:9:2 --optimizer rmsprop")
    return arrays


def spec(name="ads"):
    return embtool.inspect("s").tables[name]


def test_settings_change_without_writing_rows(cli, start):
    data = files_under("s/data")
    said = cli("configure s --table ads --set rho=0.5 --set step=7 --set table_id=3").out
    assert said == "s@3: ads: rho=0.5 table_id=3 step=7\n"
    assert (spec().step, spec().table_id) == (7, 3)
    assert {"rho": 0.5, "lr": 0.5}.items() <= spec().optimizer.settings.items()
    assert spec("other").optimizer.settings["rho"] != 0.5
    assert files_under("s/data") == data
    assert cli.json("configure s --table ads --set rho=0.5")["committed"] is False


def test_config_is_kept_byte_for_byte(cli, start):
    Path("config.bin").write_bytes(bytes(range(256)))
    cli("configure s --table ads --set config_file=config.bin")
    assert spec().config == bytes(range(256))
    cli("configure s --table ads --set config=")
    assert spec().config == b""


def test_another_optimizer_says_which_slots_it_makes_and_drops(cli, start):
    line = "configure s --table ads --optimizer adagrad --set initial_accumulators=0.25"
    files = files_under("s")
    assert "makes accumulators; drops ms, mom; keeps seen" in cli(f"{line} --dry-run").out
    assert files_under("s") == files
    (change,) = cli.json(line)["changes"]
    assert (change["slots_made"], change["slots_dropped"]) == (["accumulators"], ["ms", "mom"])
    expected = {name: start[name] for name in ("parameters", "seen")}
    expected["accumulators"] = np.full((50, 4), 0.25, np.float32)
    assert_same_bits(arrays_of("s", "ads"), expected)
    assert_same_bits(arrays_of("s@2", "ads"), start)


def test_the_same_optimizer_keeps_its_settings(cli, start):
    assert cli.json("configure s --optimizer rmsprop") == {
        "version": 2,
        "committed": False,
        "tables": [],
        "changes": [],
    }


def test_a_slot_that_the_new_optimizer_has_too_keeps_its_values(cli):
    arrays = {"parameters": random_rows(5, 2), "ms": random_rows(5, 2, 1), "x": np.ones(5)}
    np.savez("ads.npz", **arrays)
    cli("load s ads.npz")
    assert "makes mom; keeps ms, x" in cli("configure s --optimizer rmsprop").out
    assert_same_bits(arrays_of("s"), {**arrays, "mom": np.zeros((5, 2), np.float32)})


def test_a_bound_may_not_cross_a_stored_one(cli, start):
    cli("configure s --set clip_weight_min=1")
    cli.fails("configure s --set clip_weight_max=0", "clip_weight_min 1 is above")
    cli("configure s --set clip_weight_max=0 --set clip_weight_min=none")


def test_an_initial_value_is_no_setting_of_a_step(cli, start):
    np.savez("g.npz", ids=[1], grads=np.ones((1, 4)))
    cli.fails("update s g.npz --table ads --set initial_ms=0", "would do nothing")


def test_the_warning_of_an_inferred_optimizer_says_what_happened(cli):
    np.savez("ads.npz", parameters=np.ones((5, 2)), accumulators=np.ones((5, 2)))
    said = cli("load s ads.npz").err
    assert all(words in said for words in ("gets adagrad", "no learning rate", "proximal_adagrad"))
    assert (spec().optimizer.name, spec().optimizer.settings.get("lr")) == ("adagrad", None)
    assert "no learning rate" not in cli("load with_lr ads.npz --set lr=0.1").err
    assert cli("load named ads.npz --optimizer proximal_adagrad").err == ""
    np.savez("ads.npz", parameters=np.ones((5, 2)), momenta=np.ones((5, 2)))
    assert "--optimizer" not in cli("load plain ads.npz").err


def test_keep_prunes_and_then_holds(cli, start):
    cli("create s third:3:2")
    assert cli.json("configure s --keep 2")["versions_pruned"] == 1
    cli.fails("inspect s@1", "pruned")
    cli("inspect s@2")
    cli("create s fourth:3:2")
    cli.fails("inspect s@2", "pruned")


def test_a_stack_left_with_two_optimizers_gets_a_warning(cli):
    cli("create s a:9:2 b:9:2 --optimizer adagrad --topology v5p-8 --stack auto --batch-size 64")
    assert "stack 'a_b'" in cli("configure s --table a --set lr=0.3").err
    assert cli("configure s --table b --set lr=0.3").err == ""


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        ("", "something to change"),
        ("--keep 0", "at least 1"),
        ("--optimizer adagard", "adagrad"),
        ("--set roh=1", "rho"),
        ("--set lr=nan", "finite"),
        ("--set step=-1", "integer"),
        ("--set table_id=1", "both have"),
        ("--set config_file=.", "directory"),
        ("--table ad --keep 3", "'ads'"),
    ],
)
def test_bad_input_changes_nothing(cli, start, flags, word):
    files = files_under("s")
    cli.fails(f"configure s {flags}", word)
    assert files_under("s") == files


def test_a_config_has_a_size_limit(cli, start):
    before = files_under("s")
    Path("large.bin").write_bytes(bytes((16 << 20) + 1))
    for path in ("large.bin", "/dev/zero"):
        cli.fails(f"configure s --table ads --set config_file={path}", path, "larger than 16")
    with pytest.raises(embtool.BadInput, match="config is larger"):
        embtool.configure("s", settings={"config": Path("large.bin").read_bytes()})
    assert files_under("s") == before
    os.truncate("large.bin", 16 << 20)
    cli("configure s --table ads --set config_file=large.bin")
    assert spec().config == bytes(16 << 20)


def test_a_config_can_come_from_a_pipe(cli, start):
    config = np.random.default_rng(0).bytes(300_000)  # More than a pipe holds at once.
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[config], daemon=True).start()
    cli("configure s --table ads --set config_file=pipe")
    assert spec().config == config


@pytest.mark.parametrize("line", ["configure s", "create new ads:4:2 other:4:2", "load new s"])
def test_a_piped_config_reaches_every_table(cli, start, line):
    reading, writing = os.pipe()
    os.write(writing, b"\x08\x01")
    os.close(writing)
    cli(f"{line} --set config_file=/dev/fd/{reading}")
    os.close(reading)
    tables = embtool.inspect(line.split()[1]).tables
    assert {name: table.config for name, table in tables.items()} == {
        "ads": b"\x08\x01",
        "other": b"\x08\x01",
    }
