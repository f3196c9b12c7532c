"""`find` against NumPy on planted rows, and the commands that its output feeds."""

import io
import json
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import embtool
from tests.support import arrays_of, assert_same_bits, in_group, random_rows
from tests.support.keys import keys_of, write_keys, write_parquet

ROWS, DIM = 301, 6
UNTRAINED, MOVED = [0, 17, 150, 300], [1, 17, 64, 299]
TINY = embtool.Run(memory=30_000)


def planted(dtype=np.float32):
    parameters = random_rows(ROWS, DIM, dtype=dtype)
    accumulators = random_rows(ROWS, DIM, 1) ** 2 + 1
    accumulators[UNTRAINED] = 0.1
    accumulators[5, 1:] = 0.1  # Trained in one column only.
    parameters[40], parameters[41] = 0, parameters[7] * 2
    return {"parameters": parameters, "accumulators": accumulators}


def load(path, arrays, **layout):
    named = {f"t/{name}": values for name, values in arrays.items()}
    embtool.load(path, named, optimizer="adagrad", target=embtool.Target(**layout))


def answer(source, **question):
    (table,) = embtool.find(source, **question).tables
    return table


def assert_rows(found, ids, scores):
    assert found.ids.tolist() == list(ids)
    np.testing.assert_allclose(found.scores, scores[list(ids)], rtol=1e-12, atol=1e-15)


@pytest.fixture
def pipe(cli, monkeypatch):
    def run(first, second, code=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(cli(first).out.encode())))
        return cli(second, code)

    return run


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("layout", "run"),
    [
        ({}, embtool.Run()),
        ({"shards": 7, "strategy": "div"}, TINY),
        ({"shards": 6, "hosts": 2, "strategy": "mod"}, TINY),
        ({"topology": "v5p-8"}, embtool.Run()),
    ],
    ids=["whole", "div", "mod", "sparsecore"],
)
def test_every_question_equals_numpy(dtype, layout, run):
    arrays = planted(dtype)
    before = arrays["parameters"].copy()
    before[MOVED, 2] += np.array([1, 4, 2, 3], dtype)
    load("t.emb", arrays, **layout)
    load("before.emb", {"parameters": before}, shards=3)
    wide = arrays["parameters"].astype(np.float64)
    norms, distances = (np.linalg.norm(it, axis=1) for it in (wide, wide - before.astype(float)))
    cosines = wide @ wide[7] / np.where(norms, norms, 1) / norms[7]
    nearest = [id for id in np.argsort(-cosines, kind="stable") if id != 7]
    assert nearest[0] == 41

    assert_rows(answer("t.emb", untrained=True, run=run), UNTRAINED, norms)
    assert_rows(answer("t.emb", largest=True, run=run), np.argsort(-norms)[:10], norms)
    assert_rows(answer("t.emb", near=7, run=run), nearest[:10], cosines)
    assert_rows(answer("t.emb", near=7, top=1000, run=run), nearest, cosines)
    assert_rows(answer("t.emb", changed="before.emb", run=run), MOVED, distances)
    furthest = answer("t.emb", changed="before.emb", top=2, run=run)
    assert_rows(furthest, [17, 299], distances)
    assert furthest.count == len(MOVED)
    unmoved = np.flatnonzero(distances == 0)
    assert_rows(answer("t.emb", unchanged="before.emb", run=run), unmoved, distances)
    assert_rows(answer("t.emb", unchanged="before.emb", top=3, run=run), unmoved[:3], distances)

    assert answer("t.emb", unhealthy=True, run=run).count == 0
    arrays["parameters"][[3, 200, 201], 0] = np.nan, -np.inf, ml_dtypes.finfo(dtype).max
    arrays["accumulators"][[3, 90], 5] = -1
    load("bad.emb", arrays, **layout)
    norms[[3, 200]] = np.nan, np.inf
    norms[201] = np.hypot.reduce(arrays["parameters"][201].astype(np.float64))
    assert_rows(answer("bad.emb", unhealthy=True, run=run), [3, 90, 200, 201], norms)
    assert_rows(answer("bad.emb", largest=True, top=3, run=run), [3, 200, 201], norms)
    assert answer("bad.emb", near=7, top=ROWS, run=run).ids[-2:].tolist() == [3, 200]
    assert answer("bad.emb", changed="bad.emb", run=run).count == 0


@pytest.mark.parametrize(
    "store", ["t.h5", "t.npz", "t --format orbax --topology v6e-4", "t --format tf --shards 1"]
)
def test_any_format_answers_as_the_set_does(cli, store):
    load("t.emb", planted(), shards=4)
    cli(f"store t.emb {store}")
    embtool.update("t.emb", {"ids": MOVED, "grads": np.ones((4, DIM))}, lr=1)
    other = store.split()[0]
    assert answer(other, untrained=True).ids.tolist() == UNTRAINED
    assert list(answer(other, near=7)) == list(answer("t.emb@1", near=7))
    assert answer(other, changed="t.emb").ids.tolist() == MOVED


def test_another_dtype_is_compared_by_value_and_within_a_tolerance(cli):
    rows = random_rows(ROWS, DIM)
    rows[:100] = rows[:100].astype(np.float16)
    half = rows.astype(np.float16)
    half[200] += 1
    np.save("full.npy", rows)
    np.save("half.npy", half)
    assert answer("full.npy", unchanged="half.npy").ids.tolist() == list(range(100))
    assert (
        cli("find full.npy --changed half.npy --rtol 1e-3 --atol 1e-7 --print ids").out == "200\n"
    )


def test_rows_are_matched_by_key_where_both_have_keys(cli):
    rows, keys = random_rows(ROWS, DIM), [f"k{id}" for id in range(ROWS)]
    rows[10] = 0  # It must not equal the row that the other source lacks.
    order = np.random.default_rng(0).permutation(np.setdiff1d(range(ROWS), [10, 11]))
    before = rows.copy()
    before[MOVED] += 1
    write_parquet("now.parquet", key=keys, v=rows)
    write_parquet("then.parquet", key=[keys[id] for id in order], v=before[order])
    found = cli.json("find now.parquet --changed then.parquet --memory 8K")
    (table,) = found["tables"]
    assert (table["name"], table["count"]) == ("now", 4)
    assert table["rows"] == [
        {"id": id, "key": f"k{id}", "score": pytest.approx(DIM**0.5)} for id in MOVED
    ]
    assert "lacks 2 rows" in found["warnings"][0]
    same = answer("now.parquet", unchanged="then.parquet", run=TINY)
    assert same.keys == [key for id, key in enumerate(keys) if id not in [*MOVED, 10, 11]]
    np.save("short.npy", before[:20])
    by_id = cli("find now.parquet --changed short.npy --print keys")
    assert by_id.out == "k1\nk17\n"
    assert "matched by id" in by_id.err


def test_many_rows_of_several_tables_come_in_id_order_with_their_keys(cli):
    count = 70_000  # More than a batch of keys.
    cli(f"create t.emb a:3:1 b:{count}:1 c:2:1 --optimizer adagrad")
    write_keys("keys", range(count, 0, -1))
    cli("remap t.emb --table b --old-keys keys")
    trained = {"ids": [2, 66_000], "grads": np.ones((2, 1))}
    embtool.update("t.emb", trained, lr=1, pick=embtool.Pick(tables="b"))
    a, b, c = cli.json("find t.emb --untrained --memory 1M")["tables"]
    assert [[row["id"] for row in table["rows"]] for table in (a, c)] == [[0, 1, 2], [0, 1]]
    expected = [(id, str(count - id)) for id in range(count) if id not in trained["ids"]]
    assert [(row["id"], row["key"]) for row in b["rows"]] == expected
    assert cli("keys t.emb --table b").out == Path("keys").read_text()
    lines = cli("find t.emb --changed t.emb@2").out.splitlines()
    assert [line.split("\t")[:3] for line in lines] == [["b", "2", "69998"], ["b", "66000", "4000"]]


def test_every_process_of_a_group_gets_the_answer_of_one():
    load("t.emb", planted(), shards=4, strategy="mod")
    for question in ({"untrained": True}, {"near": 7}, {"unhealthy": True}):

        def work(group, question=question):
            found = answer("t.emb", **question, run=embtool.Run(group=group))
            return found.count, list(found)

        assert in_group(3, work) == [work(embtool.Group())] * 3


def test_slots_without_a_recorded_optimizer_and_tables_without_slots(cli):
    np.savez("m.npz", **{f"t/{k}": v for k, v in planted().items()}, **{"u/parameters": np.eye(2)})
    found = cli.json("find m.npz --untrained")
    assert [[row["id"] for row in table["rows"]] for table in found["tables"]] == [UNTRAINED]
    assert "accumulators=0.1" in found["warnings"][0]
    assert "'u' has no slots" in found["warnings"][1]
    cli("create t.emb t:3:2 --optimizer adagrad --set initial_accumulators=0.5")
    assert answer("t.emb", untrained=True).count == 3


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("find t.emb", "needs one of"),
        ("find t.emb --largest --near 0", "needs one of"),
        ("find t.emb --largest --top 0", "--top"),
        ("find t.emb --largest --atol 1", "--atol"),
        ("find t.emb --untrained", "--unchanged OTHER"),
        ("find t.emb --near 4", "table 'a': id 4 is out of range"),
        ("find t.emb --near 1", "no direction"),
        ("find t.emb --near-key x", "no keys"),
        ("find t.emb --changed w.npy", "no namesake"),
        ("find t.emb --table a --changed w.npy", "2 values a row, but 3"),
        ("find t.emb --largest --print ids", "exactly one table"),
        ("find w.npy --largest --print keys", "no keys"),
        ("find w.npy --largest --print id", "Did you mean 'ids'"),
        ("find w.npy --largest --print ids --json", "--json"),
        ("keys w.npy", "no keys"),
    ],
)
def test_a_question_without_an_answer_is_refused(cli, line, words):
    cli("create t.emb a:4:2 b:9:2 --init zeros")
    np.save("w.npy", np.eye(3))
    assert words in cli(line, code=2).err


def test_a_bad_night_is_found_and_undone(cli, pipe):
    load("ads.emb", planted(), shards=4)
    embtool.update("ads.emb", {"ids": MOVED, "grads": np.ones((4, DIM))}, lr=1)
    expected = arrays_of("ads.emb")
    bad = {name: values.copy() for name, values in expected.items()}
    for name, values in planted().items():
        expected[name][[17, 250]] = values[[17, 250]]
    bad["parameters"][17, 0], bad["accumulators"][250, 1] = np.nan, np.inf
    named = {f"t/{name}": values for name, values in bad.items()}
    embtool.load("ads.emb", named, optimizer="adagrad", replace=True)

    verified = cli("verify ads.emb", code=1)
    hint = verified.err.partition("rows: embtool ")[2]
    assert cli(hint).out.splitlines()[0] == "17\tnan"
    assert "find" not in verified.out
    hint = cli("diff ads.emb@1 ads.emb@2", code=1).err.partition("furthest: embtool ")[2]
    assert sorted(int(line.split()[0]) for line in cli(hint).out.splitlines()) == MOVED

    find, reset = "find ads.emb --unhealthy --print ids", "reset ads.emb --ids - --from ads.emb@1"
    assert json.loads(pipe(find, "lookup ads.emb --ids - --json").out)["ids"] == [17, 250]
    assert pipe(find, reset).out == "ads.emb@4: reset 2 rows of t to their values in ads.emb@1\n"
    assert_same_bits(arrays_of("ads.emb"), expected)
    assert "nothing to change" in pipe(find, reset).out


def test_stale_keys_are_found_and_evicted(cli, pipe):
    load("ads.emb", planted(), shards=4)
    write_keys("keys", (f"k{id}" for id in range(ROWS)))
    cli("remap ads.emb --old-keys keys")
    cli("store ads.emb last-month.h5")
    write_keys("keys", ["new", *(f"k{id}" for id in reversed(range(ROWS)))])
    cli("remap ads.emb --new-keys keys")
    embtool.update("ads.emb", {"ids": [1, 5], "grads": np.ones((2, DIM))}, lr=1)
    kept = arrays_of("ads.emb")["parameters"][[1, 5]]
    stale = cli("find ads.emb --unchanged last-month.h5 --print keys").out.splitlines()
    assert stale == [f"k{id}" for id in reversed(range(ROWS)) if id not in (300, 296)]
    pipe("find ads.emb --unchanged last-month.h5 --print keys", "remap ads.emb --drop-keys -")
    assert keys_of("ads.emb") == ["new", "k300", "k296"]
    assert_same_bits(arrays_of("ads.emb")["parameters"][1:], kept)


def test_odd_keys_survive_the_way_through_a_key_file(cli, pipe):
    keys = ["\ufeffmarked", "a\tb", "", "\x1b[2J", " é\u2028\x85 ", "007"]
    write_parquet("t.parquet", key=keys, v=random_rows(6, 2))
    cli("load t.emb t.parquet")
    assert list(embtool.keys("t.emb")) == cli.json("keys t.emb")["keys"] == keys
    assert "nothing to change" in pipe("keys t.emb", "remap t.emb --new-keys -").out
    done = pipe("find t.emb --unchanged t.emb --print keys", "reset t.emb --keys - --init zeros")
    assert "reset 6 rows" in done.out
    assert cli("find t.emb --largest").out.split("\n")[1] == "1\ta\\tb\t0"


def test_no_key_is_printed_if_one_cannot_be_a_line(cli):
    write_parquet("t.parquet", key=["a", "two\nlines"], v=random_rows(2, 2))
    for line in ("keys t.parquet", "find t.parquet --largest --print keys"):
        outcome = cli(line, code=2)
        assert (outcome.out, "--json" in outcome.err) == ("", True)
    nearest = cli.json("find t.parquet --near-key a")
    assert nearest["tables"][0]["rows"][0]["key"] == "two\nlines"


def test_statistics_have_row_norms_and_zero_rows(cli):
    rows = random_rows(30_000, 5)
    rows[[3, 29_000]], rows[7, 0], rows[8, 1] = 0, 0, np.nan
    np.save("w.npy", rows)
    norms = np.linalg.norm(np.delete(rows, 8, axis=0).astype(np.float64), axis=1)
    found = cli.json("inspect w.npy --stats")["tables"][0]["stats"]["parameters"]
    assert (found["zero_rows"], found["finite_rows"], found["min_norm"]) == (2, 29_999, 0)
    assert [found["mean_norm"], found["max_norm"]] == pytest.approx([norms.mean(), norms.max()])
    assert f"{norms.max():.6g}" in cli("inspect w.npy --stats").out


def test_lookup_has_keys_in_its_json_and_on_request_in_its_text(cli):
    write_parquet("t.parquet", key=["a", "b\tc", "é"], v=np.float32([[0], [1], [2]]))
    for memory in ("1M", "100"):
        assert cli.json(f"lookup t.parquet 2 0 2 --memory {memory}")["keys"] == ["é", "a", "é"]
    assert cli("lookup t.parquet 1").out == "1\t1.0\n"
    assert cli("lookup t.parquet 1 --show-keys").out == "1\tb\\tc\t1.0\n"
    Path("bags").write_text("2 0\n\n1\n")
    pooled = cli.json("lookup t.parquet --ids bags --combiner sum")
    assert pooled["keys"] == [["é", "a"], [], ["b\tc"]]
    rows = embtool.lookup("t.parquet", [2, 0], show_keys=True, run=embtool.Run(memory=100))
    assert rows.keys == ["é", "a"]
    np.save("w.npy", np.eye(2))
    assert "keys" not in cli.json("lookup w.npy 0")


def test_inspect_opens_one_shard_file_but_no_incomplete_folder(cli):
    arrays = planted()
    load("t.emb", arrays, shards=4, strategy="mod")
    cli("shard t.emb out")
    assert "shard" not in cli.json("inspect out")
    file = "out/shard-00001-of-00004.h5"
    found = cli.json(f"inspect {file} --stats")
    (table,) = found["tables"]
    assert (found["shard"], table["rows"], table["shard_rows"]) == (1, ROWS, 75)
    mean = arrays["parameters"][1::4].mean(dtype=np.float64)
    assert table["stats"]["parameters"]["mean"] == pytest.approx(mean)
    assert "shard 1 of 4, with 75 rows of t" in cli(f"inspect {file}").out
    for shard in (0, 2, 3):
        Path(f"out/shard-0000{shard}-of-00004.h5").unlink()
    cli.fails("inspect out", "missing")
    cli.fails(f"find {file} --largest", "missing")
    cli.fails(f"lookup {file} --shard-id -1", "shard")
