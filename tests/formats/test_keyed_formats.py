"""word2vec, GloVe, CSV and Parquet: what others wrote, what they read back, and bad files."""

import csv
import gzip
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import embtool
from embtool.errors import BadInput
from tests.support import (
    arrays_of,
    assert_same_bits,
    peak_memory,
    public_file,
    random_rows,
    run_process,
)
from tests.support.keys import keys_of, write_parquet

FORCE = embtool.Run(force=True)
SUFFIXES = ["vec", "bin", "glove", "csv", "tsv", "parquet"]
VALUES = np.array([[0.5, -1.25], [2, 0.001], [-3.5, 4]], np.float32)
ODD_KEYS = [",", '"', "'s", "=1+1", "'=x", "-", "@a", "nan", "1990", "id", "é", "\xa0", "a;b", "#"]
SPACED_KEYS = ["new york", "route 66", "a\tb", " lead", "", 'say "hi", ok']


def parameters(source):
    return arrays_of(source)["parameters"]


def any_bits(rows, dim, dtype=np.float32):
    size = rows * dim * np.dtype(dtype).itemsize
    values = np.frombuffer(np.random.default_rng(0).bytes(size), dtype).reshape(rows, dim).copy()
    with np.errstate(invalid="ignore"):
        values[np.isnan(values)] = 1
    return values


@pytest.mark.parametrize("zipped", ["", ".gz"])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_keys_and_bits_come_back(cli, suffix, zipped):
    keys = ODD_KEYS + SPACED_KEYS * (suffix != "bin")
    values = any_bits(len(keys), 40)
    values[0, :6] = 0, -0.0, np.inf, 1e-45, 3, np.nan
    values.view(np.uint32)[1, 0] = 0x15AE43FD  # Its shortest digits, through float64, are off.
    write_parquet("in.parquet", key=keys, embedding=values)
    cli(f"store in.parquet out.{suffix}{zipped} --memory 2KiB")
    assert Path(f"out.{suffix}{zipped}").read_bytes().startswith(b"\x1f\x8b") == bool(zipped)
    Path(f"out.{suffix}{zipped}").rename("nameless")
    cli("load s nameless --shards 3 --strategy mod")
    assert_same_bits(parameters("s"), values)
    assert keys_of("s") == keys


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_dtypes_come_back(cli, suffix, dtype):
    cli(f"create s t:200:3 --dtype {np.dtype(dtype).name}")
    cli(f"store s out.{suffix}")
    assert_same_bits(arrays_of(f"out.{suffix}"), arrays_of("s"))
    assert keys_of(f"out.{suffix}") is None


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (1, 3), (2, 20_000)])
def test_zeros_in_small_and_wide_shapes_come_back(cli, suffix, shape):
    np.save("t.npy", np.zeros(shape, np.float32))
    cli(f"store t.npy out.{suffix}")
    assert_same_bits(parameters(f"out.{suffix}"), np.load("t.npy"))


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(max_examples=30)
@given(
    keys=st.lists(
        st.text("a1. \t\"',;|=-\n\ufeff", max_size=4), min_size=1, max_size=4, unique=True
    ),
    dim=st.integers(1, 3),
)
def test_any_keys_come_back_or_are_refused_when_written(suffix, keys, dim):
    values = random_rows(len(keys), dim)
    write_parquet("in.parquet", key=keys, embedding=values)
    try:
        embtool.store("in.parquet", f"out.{suffix}", run=FORCE)
    except BadInput as error:
        assert suffix != "parquet" and "cannot hold the key" in str(error)  # noqa: PT017, PT018
    else:
        assert keys_of(f"out.{suffix}") == keys
        assert_same_bits(parameters(f"out.{suffix}"), values)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(cli, suffix):
    write_parquet("in.parquet", key=["a", "b", "c"], embedding=VALUES)
    cli(f"store in.parquet out.{suffix}")
    data, random, refused = Path(f"out.{suffix}").read_bytes(), np.random.default_rng(0), 0
    for turn, place in enumerate(random.integers(len(data), size=80)):
        byte = random.bytes(1) if turn % 2 else random.choice(list(b' ,"\n\t-')).tobytes()[:1]
        Path("bad").write_bytes(data[:place] + (byte + data[place + 1 :] if turn % 5 else b""))
        try:
            parameters("bad")
        except BadInput:
            refused += 1
    assert refused > 20


def test_what_is_written_is_what_other_readers_expect(cli):
    write_parquet("in.parquet", key=["a", "=cmd()", 'q"'], parameters=VALUES, ms=VALUES**2)
    assert "left out ms" in cli("store in.parquet out.vec").err
    assert Path("out.vec").read_text() == '3 2\na 0.5 -1.25\n=cmd() 2.0 0.001\nq" -3.5 4.0\n'
    cli("store in.parquet out.bin --format word2vec")
    assert (
        Path("out.bin").read_bytes().startswith(b"3 2\na " + struct.pack("<2f", 0.5, -1.25) + b"\n")
    )
    cli("store in.parquet out.csv")
    rows = list(csv.reader(Path("out.csv").read_text().splitlines()))
    assert [row[0] for row in rows] == ["key", "a", "'=cmd()", 'q"']
    cli("store in.parquet out.parquet")
    table = pq.read_table("out.parquet").to_pydict()
    assert (table["id"], table["ms"]) == ([0, 1, 2], (VALUES**2).tolist())


def test_parquet_keeps_a_table_whole(cli):
    cli("create s Ads:9:4 --optimizer rmsprop --set lr=0.5")
    cli("store s out.parquet")
    assert cli.json("inspect out.parquet")["tables"][0]["optimizer"]["settings"]["lr"] == 0.5
    assert cli.json("diff s out.parquet")["equal"]


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("3 2\na 0.5 -1.25 \nb 2 1e-3 \nc -3.5 4 \n", "abc"),
        ("My vectors\n\n3 2\r\na\t0,5\t-1,25\r\nb  2 0,001\r\n\r\nc -3,5 4", "abc"),
        ("a 0.5 -1.25\nb 2 1e-3\nc -3.5 4\n", "abc"),
        ("7 0.5 -1.25\n9 2 1e-3\n8 -3.5 4\n", "798"),
        ("# x y\n 0.5 -1.25\n 2.0  1e-3\n-3.5  4\n", None),
        ("0.5,-1.25\n2,1e-3\n-3.5,4\n", None),
        ("a, 0.5, -1.25\nb, 2, 1e-3\nc, -3.5, 4\n", "abc"),
        ("a\t0.5\t-1.25\nb\t2\t1e-3\nc\t-3.5\t4\n", "abc"),
        ("Export;;\n Word ;X;Y\na;0,5;\u22121,25\n;;\nb;2;0,001\nc;-3,5;4\n", "abc"),
        ('key,x,y\na,"0,5","-1,25"\nb,2,"0,001"\nc,"-3,5",4\n', "abc"),
        (",0,1\n0,0.5,-1.25\n1,2,1e-3\n2,-3.5,4\n", None),
        (",0,1\na,0.5,-1.25\nb,2,1e-3\nc,-3.5,4\n", "abc"),
        ("e2,name,ID,e1\n4,c,2,-3.5\n-1.25,a,0,0.5\n1e-3,b,1,2\n", "abc"),
        ("id,x,y\na,0.5,-1.25\nb,2,1e-3\nc,-3.5,4\n", "abc"),
        ('key,vector\n7,"[0.5, -1.25]"\n9,"[2, 1e-3]"\n8,"[-3.5, 4]"\n', "798"),
        ("a,0.5 -1.25\nb,2.0 1e-3\nc,-3.5 4\n", "abc"),
        (",1,2\na,0.5,-1.25\nb,2,1e-3\nc,-3.5,4\n", "abc"),
        ("key;vector\na;0,5 -1,25\nb;2,0 0,001\nc;-3,5 4\n", "abc"),
        ("key;vector\na;[0,5, -1,25]\nb;[2, 0,001]\nc;[-3,5, 4]\n", "abc"),
    ],
)
def test_text_as_people_save_it(text, keys):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        Path("t").write_bytes(text.encode(encoding))
        assert_same_bits(parameters("t"), VALUES)
        assert keys_of("t") == (keys and list(keys))


@pytest.mark.parametrize("end", [b"", b"\n"])
def test_binary_rows_with_or_without_a_newline(cli, end):
    rows = b"".join(
        key + b" " + row.tobytes() + end
        for key, row in zip([b"a", b"b", b"c"], VALUES, strict=True)
    )
    Path("t").write_bytes(b"3 2\n" + rows)
    assert_same_bits(parameters("t"), VALUES)
    assert keys_of("t") == ["a", "b", "c"]
    for header, words in [
        (b"4 2", ["4 rows", "holds 3"]),
        (b"3 3", ["3 values"]),
        (b"3 1", ["1 values"]),
    ]:
        Path("t").write_bytes(header + b"\n" + rows)
        cli.fails("load s t", *words)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("3 2\na 0.5 1.5\nb 1.5 2.5\n", ["says 3 rows", "holds 2"]),
        ("1 2\na 0.5 1.5\nb 1.5 2.5\n", ["says 1 rows", "holds 2"]),
        ("99999999999999 2\na 0.5 1.5\n", ["99999999999999", "holds 1"]),
        ("1 99999999999\na 0.5 1.5\n", ["99,999,999,999"]),
        ("2 3\na 0.5 1.5\nb 1.5 2.5\n", ["line 2", "2 values", "says 3"]),
        ("2 1\na 0.5 1.5\nb 1.5 2.5\n", ["line 2", "2 values", "says 1"]),
        ("a 0.5 1.5\nb 1.5 2.5\nc 0.5\n", ["line 3", "1 values", "have 2"]),
        ("a 0.5 1.5\nb 1.5 2.5\nc 0.5 0.5 0.5\n", ["line 3", "3 values", "have 2"]),
        ("a 0.5 x\nb 1.5 2.5\nc 0.5 1.5\n", ["line 1", "'x' is not a number"]),
        ("a 0.5 1.5\n\nb 1.5 2.5\na 0.5 1.5\n", ["lines 1 and 4", "'a'"]),
        ("a 0.5 1e39\n", ["line 1", "too large for float32"]),
        ("1 2 3\n4 5 6\n", ["keys or values"]),
        ("id,x\n0,0.5\n2,1.5\n", ["line 3", "id 2", "0 to 1"]),
        ("id,x\n0,0.5\n1,1.5\n0,2.5\n", ["lines 2 and 4", "id 0"]),
        ("id,x\n0,0.5\n1x,1.5\n2,2.5\n", ["line 3", "'1x'"]),
        ("id,x\n99999999999999999999,0.5\n", ["no row number"]),
        ("1,0.5,1.5\n0,2.5,3.5\n", ["no header", "ids"]),
        ("0,1\n0.5,1.5\n", ["header or a row"]),
        ("name,1,2\na,0.5,1.5\n", ["from 1", "header or a row"]),
        ("a 0.5 1.5\nb 0.5 1.5c 2.5 3.5\nd 0.5 1.5\n", ["line 2", "line break"]),
        ("key,x\na,inf\nb,1e400\n", ["line 3", "'1e400' is too large"]),
        ("user,x,y\n17,0.5,1.5\n", ["column 'user'"]),
        ("e0,e1,norm\n0.5,1.5,1.6\n", ["column 'norm'"]),
        ("e0,e2\n0.5,1.5\n", ["column e1"]),
        ("key,x,x\na,0.5,1.5\n", ["two columns named 'x'"]),
        ("key,x,y\na,0.5,\nb,1.5,2.5\n", ["line 2", "missing"]),
        ("key,x,y\na,0.5,1.5\nb,1.5\nc,0.5,1.5\n", ["line 3", "2 columns", "have 3"]),
        ("0.5,1.5\n0.5x,2.5\n1.5,2.5\n", ["line 2", "'0.5x'"]),
        ("id,x,y\n0,0.5,\n1,1.5,\n", ["line 2", "missing"]),
        ("key,x\na,0.5\nb,1.5\nTotal,2.0\n", ["line 4", "sum"]),
        ("key;x;y\na;0,5;1.234\n", ["points and commas"]),
        ('key,x\na,"1,234"\n', ["decimals or thousands"]),
    ],
)
def test_doubtful_text_is_refused(cli, text, words):
    Path("t").write_text(text)
    cli.fails("load s t", *words)
    assert not Path("s").exists()


@pytest.mark.parametrize(
    ("text", "values", "warning"),
    [
        ("1,2,3,4\n0.5,1.5,2.5,3.5\n", [[0.5, 1.5, 2.5, 3.5]], "as the header"),
        ("Export,2025,12\na,0.5,1.5\n", [[2025, 12], [0.5, 1.5]], "taken as a row"),
        ("a,2,5\nb,-1,25\n", [[2, 5], [-1, 25]], "mark decimals"),
        ("pad,0,0\na,0.5,1.5\n", [[0, 0], [0.5, 1.5]], None),
        ("1,2\n3,-4\n", [[1, 2], [3, -4]], None),
    ],
)
def test_whole_numbers_that_could_mean_something_else_get_a_warning(cli, text, values, warning):
    Path("t").write_text(text)
    said = cli("load s t").err
    assert warning in said if warning else not said
    assert parameters("s").tolist() == values


def test_a_key_that_would_read_as_two_joined_rows_is_not_written(cli):
    write_parquet("t", key=["web 2.0 apps", "a 0.5 1.5 b", "c"], embedding=VALUES)
    cli.fails("store t out.vec", "'a 0.5 1.5 b'", "joined rows")


def test_parquet_from_other_writers(cli):
    order = [2, 0, 1]
    write_parquet("a", ID=order, word=["c", "a", "b"], vector=VALUES[order], count=[5, 6, 7])
    write_parquet("b", **{"1": VALUES[:, 1], "0": VALUES[:, 0]})
    assert "left out the columns count" in cli("load s a").err
    assert keys_of("s") == ["a", "b", "c"]
    for source in ("s", "b"):
        assert_same_bits(parameters(source), VALUES)


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"id": [0, 1, 5], "v": VALUES}, ["row 3", "id 5"]),
        ({"id": [0, 1, 1.5], "v": VALUES}, ["row numbers"]),
        ({"key": ["a", None, "c"], "v": VALUES}, ["row 2", "'key' is empty"]),
        ({"v": pa.array([[1.0, 2.0], [1.0], [1.0, 2.0, 3.0]])}, ["row 2", "1 values", "has 2"]),
        ({"v": pa.array([[1.0, 2.0], [1.0, None]])}, ["row 2", "missing"]),
        ({"v": VALUES, "w": VALUES}, ["v, w"]),
        ({"user": [7, 8, 9], "v": VALUES}, ["column 'user'"]),
        ({"id": [0, 1, 2], "grad": VALUES}, ["gradients"]),
    ],
)
def test_doubtful_parquet_is_refused(cli, columns, words):
    write_parquet("t", **columns)
    cli.fails("load s t", *words)


def test_a_cut_gzip_file_is_refused(cli):
    np.savetxt("t.csv", random_rows(5000, 4), delimiter=",")
    Path("t.gz").write_bytes(gzip.compress(Path("t.csv").read_bytes(), 1)[:-9])
    cli.fails("load s t.gz", "cut short")


def test_shuffled_ids_across_many_batches(cli):
    ids = np.random.default_rng(0).permutation(70_000)
    values = random_rows(70_000, 1)
    write_parquet("t", id=ids, key=ids.astype(str), v0=values[ids, 0])
    cli("load s t")
    assert_same_bits(parameters("s"), values)
    assert keys_of("s") == [str(row) for row in range(70_000)]


def test_through_pipes():
    text = b"a b 0.5 -1.25\nc 2.0 0.001\n"
    piped = run_process("store", "-", "-", "--format", "parquet", input=gzip.compress(text)).stdout
    assert run_process("store", "-", "-", "--format", "glove", input=piped).stdout == text


def test_the_public_glove_sample(cli):
    path = public_file("glove.6B.100d.sample.txt.gz")
    rows = [line.split(" ") for line in gzip.decompress(path.read_bytes()).decode().splitlines()]
    cli(f"load s {path}")
    assert keys_of("s") == [row[0] for row in rows]
    assert_same_bits(parameters("s"), np.array([row[1:] for row in rows], float).astype(np.float32))


def test_gradients_that_start_like_the_header_of_a_pandas_frame_get_a_warning(cli):
    Path("g.csv").write_text("0,1,2\n1,0.5,1.5\n")
    cli("create s t:4:2 --init zeros")
    assert "not as a header" in cli("axpy s --add 1:g.csv").err
    assert parameters("s")[:2].tolist() == [[1, 2], [0.5, 1.5]]


@pytest.mark.parametrize(
    ("data", "refusal", "flags", "keys"),
    [
        (b"3 2\na 0.5 -1.25\n  2.0 1e-3\n -3.5 4.0\n", None, "", ["a", " ", ""]),
        (b"a\t0.5,-1.25\nb\t2.0,1e-3\nc\t-3.5,4.0\n", None, "", "abc"),
        (b"a:0.5 -1.25\nb:2.0 1e-3\nc:-3.5 4.0\n", "--separator", "--separator :", "abc"),
        (b"a 0.5 -1.25\n\xe9 2 1e-3\nc -3.5 4\n", "--encoding", "--encoding latin-1", "aéc"),
        (
            b"3 2\n" + b"".join(b"%c %b" % (k, v) for k, v in zip(b"a\xd1c", VALUES, strict=True)),
            "--encoding-errors",
            "--encoding-errors replace",
            "a\ufffdc",
        ),
        (
            b"a 0.5 -1.25\nb 2 1e-3\na 9.5 9\nc -3.5 4\nb 8.5 8\n",
            "--repeated-keys",
            "--repeated-keys first",
            "abc",
        ),
        (
            b"id,key,x,y\n2,a,-3.5,4\n0,b,0.5,-1.25\n1,a,2,1e-3\n",
            "--repeated-keys",
            "--repeated-keys first",
            ["b", "a#2", "a"],
        ),
        (b"id,x,y\n7,0.5,-1.25\n9,2,1e-3\n8,-3.5,4\n", "--key-column", "--key-column id", "798"),
        (b"7,0.5,-1.25\n9,2,1e-3\n8,-3.5,4\n", "--key-column 0", "--key-column 0", "798"),
    ],
    ids=range(9),
)
def test_a_refusal_names_the_flag_that_gets_past_it(cli, data, refusal, flags, keys):
    Path("t").write_bytes(data)
    if refusal:
        cli.fails("load s t", refusal)
    cli(f"load s t {flags}")
    assert_same_bits(parameters("s"), VALUES)
    assert keys_of("s") == list(keys)


def test_a_first_value_never_joins_its_key():
    Path("t").write_text("u7,1 0 2\nu8,0 3 1\n")
    assert (keys_of("t"), parameters("t").tolist()) == (["u7", "u8"], [[1, 0, 2], [0, 3, 1]])


def test_arrays_as_pandas_prints_them(cli):
    def save(values):
        with open("t", "w", newline="") as file:
            rows = [(str(row), f"w{number}") for number, row in enumerate(values)]
            csv.writer(file).writerows([("embedding", "word"), *rows])

    save(values := np.arange(2000).reshape(2, 1000) / 8)
    assert (keys_of("t"), parameters("t").tolist()) == (["w0", "w1"], values.tolist())
    save(np.ones((2, 1200)))
    cli.fails("load s t", "line 2", "'...'", "left out")


def test_parts_name_their_own_rows_in_errors(cli):
    Path("items").mkdir()
    write_parquet("items/part-0", id=[0, 2], v=VALUES[[0, 2]])
    write_parquet("items/part-1", id=[1], v=VALUES[[1]])
    cli.fails("load s items/part-0", "directory of all parts")
    assert list(embtool.inspect("items/part-*").tables) == ["items"]
    assert_same_bits(parameters("items/part-*"), VALUES)
    write_parquet("items/part-2", id=[2], v=VALUES[[1]])
    cli.fails("load s items", "items/part-0, row 2 and items/part-2, row 1", "id 2")
    write_parquet("items/part-2", id=[3], v=VALUES[[1]].astype(np.float64))
    cli.fails("load s items", "part-2 holds float64", "first part holds float32")


@pytest.mark.slow
def test_a_column_for_each_dimension_takes_little_memory():
    values = np.random.default_rng(0).random((768, 100_000), np.float32)
    write_parquet("t", **{f"e{number}": column for number, column in enumerate(values)})
    assert peak_memory("verify", "t", "--memory", "16MiB") < 300 << 20
