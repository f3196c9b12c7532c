"""`reset` changes the chosen rows, with their slots, and no others."""

from pathlib import Path

import numpy as np
import pytest

import embtool
from tests.support import arrays_of, assert_same_bits, files_under, in_group, random_rows
from tests.support.keys import keys_of, write_keys, write_parquet

ROWS, DIM = 700, 4
CHOSEN = [699, 3, 255, 3, 0]
KEYS = [f"k{id}" for id in range(ROWS)]


@pytest.fixture
def trained(cli):
    arrays = {"parameters": random_rows(ROWS, DIM), "accumulators": random_rows(ROWS, DIM, 1) ** 2}
    np.savez("t.npz", **{f"t/{name}": values for name, values in arrays.items()})
    settings = "--set initial_accumulators=0.5 --set step=9"
    cli(f"load t.emb t.npz --optimizer adagrad {settings} --shards 6 --strategy mod")
    write_keys("keys", KEYS)
    cli("remap t.emb --old-keys keys")
    write_keys("ids", CHOSEN)
    return arrays


@pytest.mark.parametrize("rows", ["--ids ids", "--ids ids.npy --memory 1K", "--keys chosen"])
def test_rows_get_what_create_gives_in_one_delta(cli, trained, rows):
    np.save("ids.npy", CHOSEN)
    Path("chosen").write_bytes(b"\xef\xbb\xbfk699\r\nk3\r\n\r\nk255\r\nk3\r\nk0")
    cli(f"create new.emb t:{ROWS}:{DIM} --init uniform --seed 5")
    result = cli.json(f"reset t.emb {rows} --init uniform --seed 5")
    assert (result["version"], result["rows_changed"]) == (3, 4)
    trained["parameters"][CHOSEN] = arrays_of("new.emb")["parameters"][CHOSEN]
    trained["accumulators"][CHOSEN] = 0.5
    assert_same_bits(arrays_of("t.emb"), trained)
    found = embtool.inspect("t.emb")
    assert (found.disk.deltas, found.tables["t"].step, keys_of("t.emb")) == (1, 9, KEYS)
    assert embtool.find("t.emb", untrained=True).tables[0].ids.tolist() == [0, 3, 255, 699]


def test_rows_come_by_key_from_another_vocabulary_and_dtype(cli, trained):
    other = random_rows(ROWS, DIM, 2, np.float64)
    write_parquet("other.parquet", key=KEYS[::-1], v=other[::-1])
    outcome = cli("reset t.emb --ids ids --from other.parquet")
    assert "has no accumulators" in outcome.err
    trained["parameters"][CHOSEN], trained["accumulators"][CHOSEN] = other[CHOSEN], 0.5
    assert_same_bits(arrays_of("t.emb"), trained)


def test_slots_come_along_unless_they_are_another_optimizers(cli, trained):
    embtool.reset("t.emb", range(ROWS), init="zeros")
    embtool.reset("t.emb", keys=["k5", "k5", "k2"], source="t.npz")
    cli("load other.emb t.npz --optimizer proximal_adagrad")
    embtool.reset("t.emb", [8], source="other.emb")
    expected = {name: np.zeros_like(values) for name, values in trained.items()}
    expected["accumulators"] += 0.5
    expected["parameters"][[2, 5, 8]] = trained["parameters"][[2, 5, 8]]
    expected["accumulators"][[2, 5]] = trained["accumulators"][[2, 5]]
    assert_same_bits(arrays_of("t.emb"), expected)


def test_a_group_resets_a_set_in_a_bucket_from_a_file_there(trained, s3):
    root, source = s3.upload("t.emb", "t.emb"), s3.upload("t.npz", "t.npz")
    in_group(2, lambda group: embtool.reset(root, CHOSEN, run=embtool.Run(group=group)))
    assert len(s3.objects("t.emb/deltas")) == 1
    (changed,) = embtool.find(root, changed=source).tables
    assert changed.keys == ["k0", "k3", "k255", "k699"]
    embtool.reset(root, keys=changed.keys, source=source)
    assert_same_bits(arrays_of(root), trained)


@pytest.mark.parametrize("rest", ["--ids empty", "--keys empty", "--ids ids --dry-run"])
def test_an_empty_list_or_a_dry_run_changes_nothing(cli, trained, rest):
    Path("empty").touch()
    before = files_under("t.emb")
    assert not cli.json(f"reset t.emb {rest}")["committed"]
    assert files_under("t.emb") == before


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("", "needs one of"),
        ("--ids ids --keys keys", "needs one of"),
        ("--ids far", "id 700 is out of range"),
        ("--keys far", "no key '700'"),
        ("--ids nowhere", "does not exist"),
        ("--ids ids --from t.npz --seed 1", "--seed"),
        ("--ids ids --from short.npy", "no row with id 699"),
        ("--ids ids --from few.parquet", "no row with the key 'k3'"),
        ("--ids ids --from wide.npy", "4 values a row, but 5"),
        ("--ids ids --from huge.npy", "float32 cannot hold"),
        ("--ids ids --from huge.npy --dry-run", "float32 cannot hold"),
    ],
)
def test_bad_input_changes_nothing(cli, trained, rest, words):
    write_keys("far", [ROWS])
    np.save("short.npy", random_rows(ROWS - 1, DIM))
    np.save("wide.npy", random_rows(ROWS, DIM + 1))
    np.save("huge.npy", np.full((ROWS, DIM), 1e300))
    write_parquet("few.parquet", key=["k1", "k0"], v=random_rows(2, DIM))
    before = files_under("t.emb")
    cli.fails(f"reset t.emb {rest}", words)
    assert files_under("t.emb") == before
