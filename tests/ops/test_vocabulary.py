"""`resize`, `remap`, `rename` and `drop`, against dictionaries of NumPy rows."""

from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embtool.rows.sorting.key_lists import KeyList
from embtool.storage.inputs import locate
from embtool.tableset import TableSet
from tests.support import arrays_of, assert_same_bits, files_under, peak_memory, random_rows
from tests.support.keys import keys_of, write_keys

KEYS = [f"key {number}" for number in range(300)]
LAYOUTS = ["--shards 1", "--shards 7 --strategy mod", "--shards 4 --hosts 2", "--topology v5p-16"]
RECORD = (
    "--program-key p --max-ids 8 --max-uniques 4 --sample-count 8 --num-replica 1 "
    "--feature-width 1 --num-sc-per-chip 4"
)


def trained(cli, layout=""):
    """A set with awkward bits in its slots, and a delta on top."""
    ms = np.abs(random_rows(300, 5, 1))
    ms.view(np.uint32)[3, :2] = 0x7FC12345, 0x80000000
    counts = np.arange(1, 301)
    np.savez("t.npz", parameters=random_rows(300, 5), ms=ms, mom=random_rows(300, 5, 2), n=counts)
    cli(f"load s t.npz --optimizer rmsprop --set initial_mom=0.25 {layout}")
    np.savez("other.npz", **{name: rows[::-1] for name, rows in np.load("t.npz").items()})
    cli("load s other.npz --replace --shard-id 0")
    return arrays_of("s")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_growing_keeps_rows_and_adds_those_of_create(cli, layout):
    before = trained(cli, layout)
    outcome = cli("resize s --rows 1000 --seed 5 --memory 16KiB")
    assert "300 kept, 700 new, 0 dropped" in outcome.out
    assert "hashed id" in outcome.err
    assert "how n starts" in outcome.err
    after = arrays_of("s")
    assert_same_bits({name: rows[:300] for name, rows in after.items()}, before)
    cli("create fresh t:1000:5 --seed 5")
    assert_same_bits(after["parameters"][300:], arrays_of("fresh")["parameters"][300:])
    assert [set(after[slot][300:].flat) for slot in ("ms", "mom", "n")] == [{1}, {0.25}, {0}]


def test_shrinking_needs_force_and_cuts_the_keys(cli):
    before = trained(cli, "--shards 3 --strategy mod")
    write_keys("keys.txt", KEYS)
    cli("remap s --old-keys keys.txt")
    cli.fails("resize s --rows 100", "last 200", "--force")
    cli.fails("resize s --rows 301", "has keys", "remap")
    cli.fails("resize s --rows 0 --force", "needs 1 to")
    assert not cli.json("resize s --rows 300")["committed"]
    assert cli.json("resize s --rows 100 --force")["dropped"] == 200
    assert_same_bits(arrays_of("s"), {name: rows[:100] for name, rows in before.items()})
    assert keys_of("s") == KEYS[:100]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_remap_moves_rows_with_their_slots(cli, layout):
    before = trained(cli, layout)
    new = [*KEYS[:200], *(f'"né" {number}' for number in range(150))]
    np.random.default_rng(0).shuffle(new)
    write_keys("old.txt", KEYS)
    write_keys("new.txt", new)
    reply = cli.json("remap s --old-keys old.txt --new-keys new.txt --memory 16KiB")
    assert [reply[key] for key in ("rows", "kept", "new", "dropped")] == [350, 200, 150, 100]
    after, kept = arrays_of("s"), np.isin(new, KEYS)
    origins = [KEYS.index(key) for key in new if key in KEYS]
    for name, rows in before.items():
        assert_same_bits(after[name][kept], rows[origins])
    assert set(after["ms"][~kept].flat) == {1}
    assert keys_of("s") == new
    assert cli.json("lookup s --key 'key 7'")["ids"] == [new.index("key 7")]
    cli.fails("lookup s --key 'key 299'", "no key 'key 299'")


def test_new_rows_depend_on_the_seed_but_not_on_the_layout(cli):
    write_keys("old.txt", "abc")
    write_keys("new.txt", "xyabc")
    for name, options, seed in [("p", "", 0), ("q", "--shards 2 --strategy mod", 0), ("r", "", 1)]:
        cli(f"create {name} t:3:8 --dtype bfloat16 {options}")
        cli(f"remap {name} --old-keys old.txt --new-keys new.txt --seed {seed}")
    p, q, r = (arrays_of(name)["parameters"] for name in "pqr")
    assert p.dtype == ml_dtypes.bfloat16
    assert_same_bits(p, q)
    assert (p[:2] != r[:2]).any(axis=1).all()
    assert len(np.unique(p.astype(np.float32), axis=0)) == 5  # No new row repeats a moved one.


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a\nb\na\n", ["lines 1 and 3", "'a'"]),
        ("a\n\nb\n", ["line 2 is blank"]),
        pytest.param("a\n" + "\n" * 70_000 + "b", ["line 2 is blank"], id="many blanks"),
        ("\n\n", ["no keys"]),
        ("a\n\udcff\n", ["line 2", "UTF-8"]),
    ],
)
def test_a_doubtful_key_file_changes_nothing(cli, text, words):
    cli("create s t:3:2")
    write_keys("old.txt", "abc")
    Path("new.txt").write_text(text, errors="surrogateescape")
    before = files_under("s")
    cli.fails("remap s --old-keys old.txt --new-keys new.txt", *words)
    assert files_under("s") == before


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("b", "b "),
        ("b ", "b"),
        (" b", "b\t"),
        ("b", "\u00a0b"),
        ("b\u3000", "b"),
        ("b", "b\u2028"),
    ],
)
def test_dropping_a_key_for_the_same_one_with_other_spaces_needs_force(cli, old, new):
    cli("create s t:3:2")
    write_keys("old.txt", ["a", old, "c"])
    write_keys("new.txt", ["z", "c", new, "a"])
    cli("remap s --old-keys old.txt")
    before = files_under("s")
    for flags in ("", "--dry-run"):
        cli.fails(f"remap s --new-keys new.txt {flags}", f"of {old!r}", f"for {new!r}", "--force")
    assert files_under("s") == before
    reply = cli.json("remap s --new-keys new.txt --force")
    assert [reply[key] for key in ("kept", "new", "dropped")] == [2, 2, 1]
    assert keys_of("s") == ["z", "c", new, "a"]


def test_the_spaces_after_a_long_key_show_in_the_error(cli):
    cli("create s t:1:2")
    write_keys("old.txt", ["x" * 500 + "end"])
    write_keys("new.txt", ["x" * 500 + "end "])
    assert len(cli.fails("remap s --old-keys old.txt --new-keys new.txt", "end'", "end '")) < 400


def test_keys_that_differ_in_spaces_may_be_kept_dropped_and_added_side_by_side(cli):
    cli("create s t:5:2")
    write_keys("old.txt", ["the", " the", "a", "gone", " gone"])
    write_keys("new.txt", ["the", "a", " a", "new", " new"])
    assert cli.json("remap s --old-keys old.txt --new-keys new.txt")["kept"] == 2


@settings(max_examples=60)
@given(*[st.lists(st.text("ab \u2003", max_size=3), min_size=1, max_size=8, unique=True)] * 2)
def test_respaced_keys_are_those_that_comparing_every_pair_finds(old, new):
    pairs = [
        (dropped, added)
        for dropped in set(old) - set(new)
        for added in set(new) - set(old)
        if dropped.strip(" \u2003") == added.strip(" \u2003")
    ]
    assert KeyList([new]).respaced_from(KeyList([old])) in (pairs or [None])


def test_attaching_keys(cli):
    cli("create s t:3:2")
    write_keys("four.txt", "abcd")
    cli.fails("remap s --new-keys four.txt", "--old-keys")
    cli.fails("remap s --old-keys four.txt", "4 keys", "3 rows")
    Path("saved.txt").write_text("a\r\n\r\n b\r\nc\r\n\r\n", encoding="utf-16")
    assert cli.json("remap s --old-keys saved.txt --dry-run")["kept"] == 3
    assert keys_of("s") is None
    cli("remap s --old-keys saved.txt")
    assert keys_of("s") == ["a", " b", "c"]
    assert not cli.json("remap s --old-keys saved.txt")["committed"]
    write_keys("masked.txt", ["", "[UNK]", "a"])
    cli.fails("remap s --old-keys masked.txt", "other keys", "--force")
    cli("remap s --old-keys masked.txt --force")
    write_keys("next.txt", ["", "[UNK]", "z", "a"])
    assert cli.json("remap s --new-keys next.txt")["kept"] == 3


def test_keys_in_hdf5(cli):
    cli("create s t:3:2")
    write_keys("keys.txt", ["a", "naïve", "c d"])
    cli("remap s --old-keys keys.txt")
    cli("store s t.h5")
    cli("load back t.h5")
    assert keys_of("back") == ["a", "naïve", "c d"]
    assert "no place for keys" in cli("store s t.npz").err
    with h5py.File("t.h5", "r+") as file:
        assert file["t/keys"].asstr()[1] == "naïve"
        file["t/keys"][2] = b"a"
    cli.fails("lookup t.h5 --key a", "rows 0 and 2")


@settings(max_examples=40)
@given(*[st.lists(st.text("abé\0", max_size=3), min_size=1, max_size=30)] * 2)
def test_key_lists_agree_with_a_dictionary(old, new):
    listed = KeyList([old[:7], old[7:]])
    assert [key for batch in listed.batches() for key in batch] == old
    assert listed.take(np.arange(len(old))[::-1]) == old[::-1]
    repeats = ((key, old.index(key), row) for row, key in enumerate(old) if old.index(key) < row)
    assert listed.first_repeat() == next(repeats, None)
    old, new = list(dict.fromkeys(old)), list(dict.fromkeys(new))
    origins, kept = KeyList([new]).origins_in(KeyList([old]))
    assert origins.slice(0, len(new)).tolist() == [old.index(k) if k in old else -1 for k in new]
    assert kept == len(set(old) & set(new))


@pytest.mark.slow
def test_remap_holds_no_key_list_in_memory(cli):
    peaks = []
    for count in (200_000, 2_000_000):
        cli(f"create s{count} t:{count}:2")
        write_keys("old.txt", (f"user/{number}" for number in range(count)))
        write_keys("new.txt", (f"user/{number}" for number in range(count + 9, 9, -1)))
        files = ("--old-keys", "old.txt", "--new-keys", "new.txt")
        peaks.append(peak_memory("remap", f"s{count}", *files, "--memory", "16MiB"))
    assert peaks[1] - peaks[0] < 40 << 20  # As strings, one of the lists takes 130 MiB.
    found = cli.json("lookup s2000000 --key user/10")
    assert found["ids"] == [1_999_999]
    assert found["parameters"] == cli.json("lookup s2000000@1 10")["parameters"]


def stacked(cli):
    cli("create s a:50:8 b:70:8 c:20:16 --topology v5p-16 --stack auto --batch-size 64")
    for name in ("a", "a_b", "c"):
        cli(f"fdo record s --table {name} {RECORD}")
    return {name: arrays_of("s", name) for name in "abc"}


def recorded_names(cli):
    return [record["table_name"] for record in cli.json("fdo show s")["records"]]


def test_stacks_and_records_follow_a_rename(cli):
    before = stacked(cli)
    cli("rename s a=c c=a b=users")
    for old, new in [("a", "c"), ("c", "a"), ("b", "users")]:
        assert_same_bits(arrays_of("s", new), before[old])
    assert TableSet(locate("s")).snapshot().layout.stack_of("users").tables == ("c", "users")
    assert recorded_names(cli) == ["c", "a_b", "a"]
    cli("verify s")


def test_renames_that_would_collide_are_refused(cli):
    stacked(cli)
    before = files_under("s")
    cli.fails("rename s a=b", "name of a table")
    cli.fails("rename s c=a_b", "name of a stack")
    cli.fails("rename s d=e", "unknown table 'd'")
    cli.fails("rename s a=", "cannot name a table")
    cli("rename s a=x --dry-run")
    assert files_under("s") == before


def test_drop_leaves_the_other_rows_in_place(cli):
    before = stacked(cli)
    cli.fails("drop s", "--table")
    cli.fails("drop s --table a --table b --table c", "without tables")
    version = cli.json("drop s --table a --table c")["version"]
    assert_same_bits(arrays_of("s"), before["b"])
    assert recorded_names(cli) == ["a_b"]
    assert_same_bits(arrays_of(f"s@{version - 1}", "a"), before["a"])
    cli("verify s")


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("a\n\ufeffb\n", "line 2: the byte-order mark"),
        ("My words\na\nb\n", "line 1: 'My words' is taken as a new key"),
        ("b\na\nc\n", None),
    ],
)
def test_a_line_that_may_not_be_the_key_that_was_meant_gets_a_warning(cli, text, warning):
    Path("old.txt").write_text("a\nb\n")
    Path("new.txt").write_text(text)
    cli("create w.emb words:2:2")
    remap = "remap w.emb --old-keys old.txt --new-keys new.txt"
    if "\ufeff" in text:  # It would cost b its trained row.
        cli.fails(remap, "lose the row of 'b'", "--force")
        remap += " --force"
    said = cli(remap).err
    assert warning in said if warning else not said


def test_a_vocabulary_that_is_short_or_repeats_a_token_has_a_way_through(cli):
    cli("create t.emb t:5:2")
    rows = arrays_of("t.emb")["parameters"]
    Path("keys").write_bytes(b"<unk>\ncaf\xe9\n<unk>\nb\n")
    cli.fails("remap t.emb --old-keys keys", "line 2", "--encoding")
    remap = "remap t.emb --old-keys keys --encoding latin-1"
    cli.fails(remap, "resize --rows 4 --force")
    cli("resize t.emb --rows 4 --force")
    cli.fails(remap, "lines 1 and 3", "--repeated-keys first")
    cli(f"{remap} --repeated-keys first")
    assert keys_of("t.emb") == ["<unk>", "café", "<unk>#2", "b"]
    assert_same_bits(arrays_of("t.emb")["parameters"], rows[:4])
    Path("keys").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:a\nsize 9\n")
    cli.fails("remap t.emb --new-keys keys", "Git LFS")
