"""Id logs in the forms that people have them."""

import csv
import gzip
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import embtool
from tests.support import public_file, run_process
from tests.support.fdo_cases import model_partitions
from tests.support.fdo_cases import read_log as read

ADS = [[1, 2, 3], [], [7], [], [999, 999], [0]]
USER = [[5], [], [], [6], [7], [8]]
# From TensorFlow's `to_hash_bucket_fast` with 1000 buckets.
BUCKETS = {"a": 939, "a\0b": 280}


@pytest.fixture(autouse=True)
def tables(cli):
    cli("create t.emb ads:1000:2 user:50:2 --topology v6e-1 --batch-size 2")


def written(text, name="log"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


SPACED = "ads,user\n1 2 3,5\n,\n7,\n,6\n999 999,7\n0,8\n"


@pytest.mark.parametrize(
    "text",
    [
        SPACED,
        SPACED.replace("\n", "\r\n").encode("utf-8-sig"),
        SPACED.replace(",", "\t").encode("utf-16"),
        SPACED.replace(" ", "|"),
        SPACED.replace(" ", ";"),
        SPACED.replace(",", ";").replace(" ", ","),
        gzip.compress(SPACED.encode()),
        "Clicks in May\n\n Ads , USER\n" + SPACED[9:] + "\n\n",
        SPACED.replace("7,\n", "7,\nads,user\n"),
        ',user,ads\n0,5.0,"[1, 2, 3]"\n1,,[]\n2,,[7]\n3,6.0,\n4,7.0,[999 999]\n5,8.0,"{0}"',
        '{"ads": [1, 2, 3], "user": 5}\n{}\n{"ads": 7, "user": null}\n{"ads": [], "user": 6.0}\n'
        '{"ads": "999 999", "user": "7"}\n{"ads": [0, null], "user": [8], "other": 1.5}\n',
    ],
    ids=range(11),
)
def test_text_forms(text):
    assert read(written(text)) == [ADS, USER]


def test_no_header_counts_columns_from_zero():
    assert read(written("9\t\t4\n8\t1|2\t\n\t\t\n"), [("2", "user"), ("1", "ads")]) == [
        [[4], [], []],
        [[], [1, 2], []],
    ]
    assert read(written("1|2,3|4\n5|6,7|8\n"), [("1", "ads")]) == [[[3, 4], [7, 8]]]
    assert read(written("1|2\n\n5|6\n"), [("0", "ads")]) == [[[1, 2], [], [5, 6]]]


def test_a_lone_column_keeps_its_lists_and_empty_samples():
    assert read(written('ads\n1|2\n\n""\n5|6\n')) == [[[1, 2], [], [], [5, 6]]]
    assert read(written("ads,user\n,\n,\n1,\n")) == [[[], [], [1]], [[], [], []]]


@pytest.mark.parametrize("kind", [pyarrow.list_, pyarrow.large_list])
def test_parquet(kind):
    ads = pyarrow.array([ADS[0], None, [7, None], *ADS[3:]], kind(pyarrow.int32()))
    user = pyarrow.array([str(ids[0]) if ids else None for ids in USER]).dictionary_encode()
    pyarrow.parquet.write_table(pyarrow.table({"ads": ads, "user": user}), "log", row_group_size=4)
    assert read("log") == [ADS, USER]
    assert read(written(gzip.compress(Path("log").read_bytes()), "log.gz")) == [ADS, USER]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(save):
    user = np.array([5, np.nan, np.nan, 6, 7, 8])
    offsets = np.cumsum([0, *map(len, ADS)])
    save(
        "a.npz",
        **{"ads/values": np.concatenate(ADS).astype(">u2"), "ads/offsets": offsets},
        user=user,
    )
    padded = np.asfortranarray([[*ids, -1, -1, -1][:3] for ids in ADS])
    save("b.npz", ads=padded, user=np.array(["5", "", "", "6", "7", "8"]))
    assert read("a.npz") == read("b.npz", padding="-1") == [ADS, USER]


def test_hex_is_never_a_float():
    texts = ["04e09220", "1E5", "0xff", "12345678", "f" * 40]
    expected = [[[int(text, 16) % 1000] for text in texts]]
    assert read(written("\n".join(["ads", *texts])), id_format="hex") == expected
    lines = "\n".join(json.dumps({"ads": text}) for text in texts)
    assert read(written(lines), id_format="hex") == expected


@pytest.mark.parametrize("digits", [[8], [1, 7, 8], [9, 16], [8, 17]], ids=str)
def test_hex_of_any_width_beside_empty_cells(digits):
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("09afAF"), n)) for n in rng.choice([0, *digits], 200)]
    log = written("ads,user\n" + "".join(f"{text},1\n" for text in texts))
    expected = [[int(text, 16) % 1000] if text else [] for text in texts]
    assert read(log, [("ads", "ads")], "hex") == [expected]
    with pytest.raises(embtool.BadInput, match=r"line 3, .*'1234567g' is not a hexadecimal"):
        read(written("ads\n12345678\n1234567g\n"), id_format="hex")


def test_a_letter_may_separate_ids():
    assert read(written("ads\n1x2\n3\n"), separator="x") == [[[1, 2], [3]]]


def test_hash_takes_the_same_text_from_every_format():
    huge = 2**70 + 1
    (ids,) = read(written(f"ads\n{huge}\n{huge + 1}\n12\na\n"), id_format="hash")
    assert ids[3] == [BUCKETS["a"]]
    assert ids[0] != ids[1]
    lines = f'{{"ads": {huge}}}\n{{"ads": ["{huge + 1}"]}}\n{{"ads": 12}}\n{{"ads": "a"}}'
    assert read(written(lines), id_format="hash") == [ids]
    np.savez("log.npz", ads=np.array([12], np.uint8), user=np.array([b"a\0b"]))
    assert read("log.npz", [("ads", "ads"), ("user", "ads")], "hash") == [
        [ids[2]],
        [[BUCKETS["a\0b"]]],
    ]


def test_lists_of_strings(caplog):
    a, twice = BUCKETS["a"], [BUCKETS["a"]] * 2
    log = written('ads\ta\na|a\t\n["a", "a"]\t\n[\'a\']\t\n[]\t\n')
    assert read(log, id_format="hash") == [[twice, twice, [a], []]]
    assert not caplog.text
    assert read(written("ads\na a\n"), id_format="hash", separator=" ") == [[twice]]
    assert len(read("log", id_format="hash")[0][0]) == 1
    assert "--list-separator" in caplog.text


def test_a_feature_may_have_its_own_format_and_several_tables():
    features = [("x", "ads:hash"), ("x", "user:hex"), ("y", "user")]
    assert read(written("x,y\na,11\n"), features) == [[[BUCKETS["a"]]], [[10]], [[11]]]


@pytest.mark.parametrize("memory", ["1MiB", "100B"])
def test_keys(cli, memory):
    written("3 2\nthe 1 2\n007 3 4\n1e3 5 6\n", "words.txt")
    written("words\n1e3|007\n1e3\n")
    scan = (
        f"fdo scan words.txt log --id-format key --topology v6e-1 --batch-size 2 --memory {memory}"
    )
    (result,) = cli.json(scan)["results"]
    assert [[(top["id"], top["count"]) for top in shard["top"]] for shard in result["shards"]] == [
        [(2, 2)],
        [(1, 1)],
    ]
    written("words\nthe\n7\n")
    cli.fails(scan, "line 3", "no key '7'")
    cli.fails("fdo scan t.emb log --feature words=ads --id-format key", "has no keys")


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("ads\n" + "1\n" * 300 + "2 1000\n5000\n", "", ["line 302", "id 1000 is out of range"]),
        ("ads\n1\n-1\n", "", ["line 3", "negative"]),
        (f"ads\n{2**64 + 1}\n", "", ["line 2", str(2**64 + 1)]),
        ("ads\n04e09220\n", "", ["line 2", "--id-format hex"]),
        ("ads\n1e3\n", "", ["line 2", "'1e3'"]),
        ("ads\n1.5\n", "", ["line 2", "'1.5'"]),
        ("ads\nff\n1_0\n", "--id-format hex", ["line 3", "'1_0'"]),
        ("ads,user\n1,2\n1,2,3\n", "", ["line 3", "3 columns"]),
        ("ads,ads\n1,2\n", "", ["2 columns named"]),
        ("ads\n", "", ["no samples"]),
        ("", "", ["empty"]),
        ("1,2\n3,4\n", "", ["--feature COLUMN=TABLE"]),
        ("1,2\n3,4\n", "--feature 2=ads", ["column '2'"]),
        ('{"ads": 1}\n\n{"ads": [true]}\n', "", ["line 3", "not an id"]),
        ('{"ads": 1.5e22}\n', "--id-format hash", ["line 1", "not an id"]),
        ('{"ads": 1}\n', "--feature user=user", ["column 'user'"]),
        (gzip.compress(SPACED.encode())[:-9], "", ["cut short"]),
        (b"PAR1 and no more", "", ["damaged"]),
    ],
    ids=range(18),
)
def test_bad_logs_are_named(cli, text, flags, words):
    cli.fails(f"fdo scan t.emb {written(text)} {flags}", *words)


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"ads": [1] * 9000 + [1000]}, ["row 9001", "out of range"]),
        ({"ads": [1.5]}, ["row 1", "whole number"]),
        ({"ads": [True]}, ["bool"]),
        ({"ads": [1, 2], "user": [1]}, ["differ"]),
        ({"ads/values": [1, 2]}, ["offsets"]),
        ({"ads/values": [1, 2], "ads/offsets": [0, 1]}, ["offsets"]),
        ({"ads/values": [1, 2], "ads/offsets": [0, 3, 2]}, ["offsets"]),
        ({"ads": np.array([[1], [1, 2]], object)}, ["pickled"]),
    ],
)
def test_bad_arrays_are_named(cli, arrays, words):
    np.savez("log.npz", **arrays)
    cli.fails("fdo scan t.emb log.npz", *words)


def test_logs_too_thin_for_limits_are_warned_of(cli):
    written("ads,user\n1,\n")
    warnings = cli("fdo scan t.emb log --quantile 0.5").err
    assert "every cell for user is empty" in warnings
    assert "do not fill one batch" in warnings


def test_batches_run_across_files_and_stdin(cli):
    whole = cli.json(f"fdo scan t.emb {written(SPACED)} --per-batch")
    written('{"user": 5, "ads": [1, 2, 3]}\n')
    rest = gzip.compress(SPACED.replace("1 2 3,5\n", "").encode())
    done = run_process("fdo", "scan", "t.emb", "log", "-", "--per-batch", "--json", input=rest)
    assert json.loads(done.stdout) == whole


def test_the_open_bandit_log(cli):
    path = public_file("obd_bts_men_first5000.csv")
    with path.open() as file:
        rows = list(csv.DictReader(file))
    features = "--feature item_id=ads --feature user_feature_1=user:hex"
    found = cli.json(f"fdo scan t.emb {path} {features} --topology v5p-8 --batch-size 1024")
    columns = {
        "ads": [[int(row["item_id"])] for row in rows],
        "user": [[int(row["user_feature_1"], 16) % 50] for row in rows],
    }
    for result, (name, samples) in zip(found["results"], columns.items(), strict=True):
        samples += [[]] * 120
        batches = ([(name, samples[start : start + 1024])] for start in range(0, 5000, 1024))
        parts = [ids for item in batches for ids in model_partitions(item, 16, {name: 0}).values()]
        assert result["max_ids"] == max(map(Counter.total, parts))
        assert result["max_uniques"] == max(map(len, parts))
        assert (result["batches"], result["ids"]) == (5, 5000)


def test_printed_arrays_are_lists_under_hash():
    cells = [np.array(["a", "b c", "d,e"]), np.arange(5, 15), np.array(["a"])]
    with open("log", "w", newline="") as file:
        csv.writer(file).writerows([["ads"], *([cell] for cell in cells)])
    clean = written("".join(json.dumps({"ads": cell.tolist()}) + "\n" for cell in cells), "clean")
    (found,) = read("log", id_format="hash")
    assert list(map(len, found)) == [3, 10, 1]
    assert [found] == read(clean, id_format="hash")


def test_an_empty_part_that_the_shell_listed_has_a_way_past_it():
    parts = [written("ads\n1\n", "part-0"), written("", "part-1")]
    with pytest.raises(embtool.BadInput, match=r"part-1 is empty.*quoted glob"):
        read(parts)
    assert read("part-*") == [[[1]]]


def test_lists_of_numpy_scalars_are_lists():
    assert read(written('ads\n"[np.int64(1), np.uint8(20)]"\n3\n')) == [[[1, 20], [3]]]
    words = written("ads\n\"[np.str_('a'), np.str_('a')]\"\na\n")
    assert read(words, id_format="hash") == [[[BUCKETS["a"]] * 2, [BUCKETS["a"]]]]


@pytest.mark.parametrize("padding", [0, "0", -1])
def test_padding_may_be_a_number_or_be_written_as_a_float(padding):
    log = written(f"ads\n1 {padding}\n2.0 {padding}.0\n")
    for logs in (log, {"ads": np.array([[1, int(padding)], [2, int(padding)]])}):
        assert embtool.fdo_scan("t.emb", logs, padding=padding).scans[0].ids.tolist() == [2]


def test_a_lone_column_is_not_split_at_its_list_separator(cli):
    log = written("1::2::3\n4::5::6\n")
    found = cli.json(f"fdo scan t.emb {log} --table ads --feature 0=ads --list-separator ::")
    assert (found["results"][0]["ids"], found.get("warnings")) == (6, None)


def test_a_list_separator_that_is_taken_for_the_columns_is_named(cli):
    log = written("1,2,3\n4,5,6\n")
    command = f"fdo scan t.emb {log} --table ads --feature 0=ads --list-separator ,"
    assert "pass --separator" in cli.json(command)["warnings"][0]
    assert cli.json(f"{command} --separator ';'")["results"][0]["ids"] == 6


def test_the_columns_of_a_data_frame_are_not_taken_for_paths():
    class Frame:
        columns = ("ads",)

        def __iter__(self):
            return iter(self.columns)

    with pytest.raises(embtool.BadInput, match=r"dict\(frame\)"):
        embtool.fdo_scan("t.emb", Frame())
