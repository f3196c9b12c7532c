"""Carried arrays: listed, checked, compared, and never written stale beside rows that moved."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import embtool
from embtool.tableset import Draft
from tests.support import assert_same_bits, in_group, random_rows
from tests.support.orbax import save_plain, stored_arrays

ARRAYS = {
    "words": random_rows(5, 3),
    "state": random_rows(5, 3, seed=1),
    "bias": random_rows(1, 5, seed=2)[0],
    "conv": random_rows(7, 12, seed=3).reshape(7, 3, 2, 2),
    "mask": np.array([True, False]),
    "step": np.array(40, np.int32),
}
LOAD = "load m.emb ckpt --table words"


def save(folder, **changes):
    arrays = {key: values for key, values in (ARRAYS | changes).items() if values is not None}
    save_plain(f"{folder}/40/model", arrays, [2, 2, 1, 2])


@pytest.fixture(autouse=True)
def checkpoint():
    save("ckpt")
    Path("old").write_text("a\nb\nc\nd\ne\n")
    Path("new").write_text("e\nd\nc\nb\na\n")
    np.save("other.npy", random_rows(5, 3, seed=9))


def test_inspect_lists_them_in_a_checkpoint_and_in_a_set(cli):
    cli(LOAD)
    listed = {item["key"]: item for item in cli.json("inspect m.emb")["carried"]}
    assert list(listed) == ["state", "bias", "conv", "mask", "step"]
    assert listed["conv"] == {"key": "conv", "shape": [7, 3, 2, 2], "dtype": "float32"}
    assert listed["mask"]["dtype"] == "bool"
    assert "[7, 3, 2, 2]" in cli("inspect m.emb").out
    # With nothing picked, every matrix is shown as a table, and so not again.
    keys = [item["key"] for item in cli.json("inspect ckpt")["carried"]]
    assert keys == ["bias", "conv", "mask", "step"]


def test_verify_counts_them_or_checks_them(cli):
    conv = ARRAYS["conv"].copy()
    conv[6, 2, 1] = np.nan, np.inf
    save("bad", conv=conv)
    plain = cli("verify bad")
    assert "left out 4 carried arrays" in plain.err
    assert len(plain.out.splitlines()) == 1
    assert cli.json("verify bad")["carried_left_out"] == 4
    found = cli.json("verify bad --carried", code=1)
    assert [problem["message"] for problem in found["problems"]] == [
        "carried array 'conv': NaN or infinity in 2 values."
    ]
    cli(LOAD)
    good, in_set = (cli.json(f"verify {it} --table words --carried") for it in ("ckpt", "m.emb"))
    assert good["carried_left_out"] == 0
    assert good["carried_fingerprint"] == in_set["carried_fingerprint"] is not None
    cli.fails("verify ckpt --carried --quick", "--quick")


def test_diff_counts_them_or_compares_them(cli):
    conv = ARRAYS["conv"].copy()
    conv[5, 2, 1, 1] += 2
    save("later", conv=conv, bias=None, mask=np.array([True, True]), step=np.array([40], "i4"))
    plain = cli("diff ckpt later")
    assert plain.out == "equal\n"
    assert plain.err == "embtool: left out 4 carried arrays, which --carried checks too\n"
    found = {it["name"]: it for it in cli.json("diff ckpt later --carried", code=1)["carried"]}
    assert found["conv"]["first_ids"] == [5]
    assert found["conv"]["largest_difference"] == pytest.approx(2)
    assert found["mask"]["first_ids"] == [1]
    assert found["bias"]["mismatches"] == ["only in ckpt"]
    assert found["step"]["mismatches"] == ["shapes differ: [] and [1]"]
    save("close", conv=conv)
    cli("diff ckpt close --carried --atol 2.1")


def test_a_group_shares_the_checks():
    save("bad", bias=np.full(5, np.nan, "f4"))

    def check(group):
        run = embtool.Run(group=group)
        found = embtool.verify("bad", carried=True, run=run)
        compared = embtool.diff("ckpt", "bad", carried=True, run=run)
        return found, [item.name for item in compared.carried if item.rows_changed]

    alone = embtool.verify("bad", carried=True)
    assert in_group(3, check) == [(alone, ["bias"])] * 3


@pytest.mark.parametrize(
    "move",
    [
        "remap m.emb --old-keys old --new-keys new",
        "resize m.emb --rows 8",
        "load m.emb other.npy --table words --replace",
    ],
)
def test_an_array_of_the_tables_shape_is_refused_once_rows_have_moved(cli, move):
    cli(LOAD)
    assert "state" in cli(move).err
    cli("reshard m.emb copy.emb --shards 2")
    cli("rename copy.emb words=terms")
    for source in ("m.emb", "copy.emb"):
        message = cli.fails(f"store {source} out --format orbax", "state", "--slot", "--carry")
        assert "bias" not in message
    assert not Path("out").exists()
    cli("store m.emb plain.npy")
    cli("store m.emb@1 before --format orbax")
    cli.fails("store m.emb out --format orbax --carry stat", "carried array", "state")


def test_carry_says_that_an_array_is_not_tied_to_rows(cli):
    cli(LOAD)
    cli("resize m.emb --rows 8")
    assert "bias" in cli("store m.emb out --format orbax --carry state").err
    assert not cli("store m.emb quiet --format orbax --carry 'st*e' --carry bias").err
    assert_same_bits({"": stored_arrays("out/40/model")["state"]}, {"": ARRAYS["state"]})


def test_a_slot_named_by_its_key_moves_with_the_rows(cli):
    cli(f"{LOAD} --slot accumulators=state --slot biases=bias")
    cli("remap m.emb --old-keys old --new-keys new")
    cli("store m.emb out --format orbax")
    moved = {key: ARRAYS[key][::-1] for key in ("words", "state", "bias")}
    assert_same_bits(
        dict(sorted(stored_arrays("out/40/model").items())), dict(sorted((ARRAYS | moved).items()))
    )


def test_a_key_needs_a_checkpoint_that_has_it(cli):
    cli.fails(f"{LOAD} --slot accumulators=stat", "stat")
    cli.fails("load m.emb other.npy --slot accumulators=state", "state does not exist")
    cli.fails(f"{LOAD} --slot ms=state --slot mom=state", "two slots")
    cli.fails("load m.emb other.npy --slot ms=other.npy --slot ms=other.npy", "twice")


def test_what_moves_no_row_is_not_refused(cli):
    cli(LOAD)
    cli("remap m.emb --old-keys old")
    cli("reshard m.emb --shards 2")
    cli("reshard m.emb --shards 1")
    assert "carried" not in cli("store m.emb out --format orbax").err


def test_loading_the_checkpoint_again_clears_the_record(cli):
    cli(LOAD)
    cli("resize m.emb --rows 8")
    assert not cli(f"{LOAD} --replace").err
    assert not cli("store m.emb out --format orbax").err


def test_a_table_that_was_picked_later_is_not_left_behind(cli):
    cli(LOAD)
    cli("load m.emb ckpt --table state")
    cli("remap m.emb --table state --old-keys old --new-keys new")
    cli("store m.emb out --format orbax")
    assert (stored_arrays("out/40/model")["state"] == ARRAYS["state"][::-1]).all()


def test_the_record_follows_a_table_into_a_set_that_keeps_its_own_extras(cli):
    save("wide", users=random_rows(9, 3))
    cli("load a.emb wide --table users")
    cli("load b.emb wide --table words")
    cli("resize b.emb --rows 8")
    cli("load a.emb b.emb")
    cli.fails("store a.emb out --format orbax", "'words'", "state")


def test_a_set_that_recorded_no_moves_warns_of_a_table_with_keys(cli, monkeypatch):
    with monkeypatch.context() as released:
        released.setattr("embtool.ops.change.remap.note_moved_rows", lambda *_: None)
        set_extras = Draft.set_extras
        released.setattr(
            Draft, "set_extras", lambda draft, it: set_extras(draft, replace(it, left_behind=None))
        )
        cli(LOAD)
        cli("remap m.emb --old-keys old --new-keys new")
    assert not cli("store m.emb@1 before --format orbax").err
    warning = cli("store m.emb out --format orbax").err
    assert "may have moved" in warning
    assert "state" in warning


def test_a_template_takes_the_sources_dense_arrays_and_a_step(cli):
    save("fresh", conv=ARRAYS["conv"] * 0, bias=ARRAYS["bias"] * 0, step=np.array(3, np.int32))
    cli("store ckpt out --like fresh --table words --dense source --step 77")
    stored = stored_arrays("out/77/model")
    assert all((stored[key] == ARRAYS[key]).all() for key in ("words", "conv", "bias"))
    assert stored["step"] == 77
    cli("store ckpt kept --like fresh --table words --dense source")
    assert stored_arrays(next(Path("kept").iterdir()) / "model")["step"] == 3
    cli.fails(f"store ckpt big --like fresh --table words --step {2**31}", "does not fit", "int32")
