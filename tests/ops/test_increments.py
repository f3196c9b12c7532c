"""`store --since`, and loading its files into a serving copy."""

from pathlib import Path

import numpy as np
import pytest

import embtool
from tests.support import (
    FIXTURES,
    arrays_of,
    assert_same_bits,
    files_under,
    in_group,
    random_rows,
    run_process,
)
from tests.support.keys import keys_of, write_keys


def step(cli, ids, table="ads"):
    np.savez("g.npz", ids=ids, grads=random_rows(len(ids), 4, seed=sum(ids)))
    cli(f"update t.emb g.npz --lr 0.1 --table {table}")


@pytest.fixture
def trained(cli):
    """Version 2 changes rows 3 and 700, and version 3 changes row 5."""
    cli("create t.emb ads:1000:4 --optimizer rmsprop --shards 4 --hosts 2 --strategy mod")
    step(cli, [700, 3])
    step(cli, [5])


@pytest.mark.parametrize(
    ("suffix", "options"),
    [("h5", ""), ("npz", "--no-slots"), ("safetensors", "--no-slots --dtype bfloat16")],
)
def test_a_copy_follows_its_increments_and_refuses_a_skip_or_a_repeat(
    cli, trained, suffix, options
):
    cli(f"store t.emb@1 full.{suffix} {options}")
    cli(f"load s.emb full.{suffix} --shards 3")
    assert cli.json(f"store t.emb@2 a.{suffix} --since 1 {options}")["rows_changed"] == 2
    assert cli.json(f"store t.emb b.{suffix} --since 2 {options} --memory 2K")["rows_changed"] == 1
    before = files_under("s.emb")
    cli.fails(f"load s.emb b.{suffix}", "skipped")
    assert files_under("s.emb") == before
    cli(f"load s.emb a.{suffix}")
    cli.fails(f"load s.emb a.{suffix}", "already applied")
    cli(f"load s.emb b.{suffix} --replace")
    cli(f"store t.emb now.{suffix} {options}")
    assert_same_bits(arrays_of("s.emb"), arrays_of(f"now.{suffix}"))
    assert cli.json("inspect s.emb")["tables"][0]["step"] == 2
    for command in ("inspect", "lookup", "verify", "load new.emb"):
        cli.fails(f"{command} a.{suffix}" + " 0" * (command == "lookup"), "only")
    assert not Path("new.emb").exists()


def test_the_file_holds_the_changed_rows_under_no_name_of_a_table(cli, trained):
    cli("reshard t.emb --shards 5")
    cli("store t.emb d.npz --since 1 --no-slots")
    with np.load("d.npz") as file:
        assert file.files == ["embtool_increment/about", "ads/changed_ids", "ads/new_parameters"]
        assert file["ads/changed_ids"].tolist() == [3, 5, 700]
        assert_same_bits(file["ads/new_parameters"], arrays_of("t.emb")["parameters"][[3, 5, 700]])


@pytest.mark.parametrize("suffix", ["h5", "npz", "safetensors"])
def test_several_tables_and_files_with_slots_on_one_side_only(cli, trained, suffix):
    cli("create t.emb user/id:9:4 --optimizer adagrad")
    cli("store t.emb full.h5")
    cli("store t.emb bare.npz --no-slots")
    cli("load slots.emb full.h5")
    cli("load bare.emb bare.npz")
    step(cli, [8], "user/id")
    step(cli, [1])
    cli(f"store t.emb@5 a.{suffix} --since 4")
    cli(f"store t.emb b.{suffix} --since 5 --no-slots")
    for copy in ("slots.emb", "bare.emb"):
        assert cli.json(f"load {copy} a.{suffix} b.{suffix}")["rows_changed"] == 2
        cli(f"diff t.emb {copy} --no-slots")
    assert_same_bits(arrays_of("slots.emb", "user/id"), arrays_of("t.emb", "user/id"))
    assert_same_bits(arrays_of("slots.emb", "ads")["ms"], arrays_of("t.emb@4", "ads")["ms"])


@pytest.mark.slow
def test_an_increment_goes_through_a_pipe(cli, trained):
    cli("store t.emb@1 serving.npy --no-slots")
    cli("load s.emb serving.npy")
    piped = run_process("store", "t.emb", "-", "--format", "npz", "--since", 1).stdout
    run_process("load", "s.emb", "-", input=piped)
    cli("diff t.emb s.emb --no-slots")


def test_a_damaged_increment_is_refused(cli, trained):
    cli("reshard t.emb@1 s.emb --shards 1")
    cli("store t.emb d.safetensors --since 1")
    data = Path("d.safetensors").read_bytes()
    row = arrays_of("t.emb")["parameters"][5].tobytes()
    Path("d.safetensors").write_bytes(data.replace(row, bytes(len(row))))
    cli.fails("load s.emb d.safetensors", "damaged")


def test_what_rows_alone_cannot_say_is_refused(cli, trained):
    cli("create t.emb late:5:4")
    cli.fails("store t.emb d.npz --since 1", "'late' did not exist")
    cli.fails("store t.emb d.npy --since 4", "npz")
    cli.fails("store t.emb@2 d.npz --since 3", "later")
    np.save("ads.npy", random_rows(7, 4))
    cli.fails("store ads.npy d.npz --since 1", "table set")
    cli("load t.emb ads.npy --replace")
    cli.fails("store t.emb d.npz --since 4", "was 1000 x 4")


def test_an_increment_needs_no_place_for_keys(cli):
    Path("words.vec").write_text("2 2\na 0.5 1.5\nb 2.5 3.5\n")
    cli("load t.emb words.vec")
    cli("load s.emb words.vec")
    cli("axpy t.emb --scale 2")
    assert not cli("store t.emb d.npz --since 1").err
    cli("load s.emb d.npz")
    assert cli.json("lookup s.emb --key b")["parameters"] == [[5, 7]]


@pytest.mark.parametrize(
    ("suffix", "options"), [("h5", ""), ("npz", "--dtype int8"), ("safetensors", "--dtype int8")]
)
def test_an_increment_follows_the_vocabulary(cli, suffix, options):
    keys = [f"k{id}" for id in range(1000)]
    write_keys("old", keys)
    cli("create t.emb ads:1000:4 --optimizer adagrad")
    cli("remap t.emb --old-keys old")
    cli(f"store t.emb whole.h5 {options}")
    cli("load s.emb whole.h5 --shards 3")
    write_keys("new", ["first", *keys[1:5], *keys[6:500], "middle", *keys[500:-1], "k5"])
    cli("remap t.emb --new-keys new")
    step(cli, [700])
    assert cli.json(f"store t.emb d.{suffix} --since 2 {options}")["rows_changed"] == 3
    if suffix == "npz":
        with np.load("d.npz") as file:
            assert file["ads/changed_ids"].tolist() == [0, 499, 700]
            assert file["ads/added_ids"].tolist() == [0, 499]
            assert file["ads/dropped_ids"].tolist() == [0, 999]
            assert (file["ads/moved_from"].tolist(), file["ads/moved_ids"].tolist()) == ([5], [999])
            assert file["ads/new_parameters"].dtype == np.int8
        Path("bad.npz").write_bytes(Path("d.npz").read_bytes().replace(b"middle", b"muddle"))
        cli.fails("load s.emb bad.npz", "damaged")
    cli("load other.emb whole.h5")
    write_keys("others", reversed(keys))
    cli("remap other.emb --old-keys others --force")
    cli.fails(f"load other.emb d.{suffix}", "keys are not its base")
    cli(f"load s.emb d.{suffix} --dry-run")
    cli(f"load s.emb d.{suffix}")
    cli.fails(f"load s.emb d.{suffix}", "already applied")
    cli(f"store t.emb now.h5 {options}")
    assert_same_bits(arrays_of("s.emb"), arrays_of("now.h5"))
    assert keys_of("s.emb") == keys_of("t.emb")


def test_a_copy_without_keys_grows_and_gets_initial_slots(cli, trained):
    cli("reshard t.emb@1 s.emb --shards 2")
    cli("resize t.emb --rows 1010")
    cli("store t.emb d.npz --since 1 --no-slots")
    in_group(2, lambda group: embtool.load("s.emb", "d.npz", run=embtool.Run(group=group)))
    cli("diff t.emb s.emb --no-slots")
    assert (arrays_of("s.emb")["ms"] == 1).all()


def test_an_increment_from_the_first_release_loads(cli):
    cli(f"reshard {FIXTURES}/format-1.emb@3 s.emb --shards 1")
    cli(f"load s.emb {FIXTURES}/increment-1.safetensors")
    assert_same_bits(arrays_of("s.emb", "ads"), arrays_of(FIXTURES / "format-1.emb", "ads"))
