"""Files as pandas, Spark, BigQuery and R export them: each row in its place, or a refusal."""

import json
import zlib
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import embtool
from embtool.containers.detect import open_container
from embtool.containers.dialect import Expected
from tests.support import arrays_of
from tests.support.keys import keys_of, write_keys, write_parquet

IDS = [2, 0, 1]
ROWS = [[0.5, -1.25], [2.5, 0.125], [-3.5, 4.5]]
TABLE = [ROWS[1], ROWS[2], ROWS[0]]


def write(path, header, template, some=range(3)):
    lines = [template.format(n=n, id=IDS[n], a=ROWS[n][0], b=ROWS[n][1]) for n in some]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join([header, *lines, ""]))


def rows_of(source, **pick):
    return arrays_of(source, **pick)["parameters"].tolist()


def write_with_range_index(path, rows, start, stop, step):
    index = {"kind": "range", "name": None, "start": start, "stop": stop, "step": step}
    metadata = {"pandas": json.dumps({"index_columns": [index], "columns": []})}
    pq.write_table(pa.table({"v": rows}, metadata=metadata), path)


def test_two_pandas_indexes_need_a_choice(cli):
    write("x.csv", ",Unnamed: 0,e0,e1", "{n},{id},{a},{b}")
    cli.fails("load s x.csv", "Unnamed: 0", "--id-column")
    assert rows_of("x.csv", id_column="Unnamed: 0") == TABLE


def test_a_range_index_in_another_order_is_refused(cli):
    write_with_range_index("reversed.parquet", ROWS, 2, -1, -1)
    cli.fails("load s reversed.parquet", "pandas index", "--value-column")
    assert rows_of("reversed.parquet", value_columns="v") == ROWS
    write_with_range_index("b.parquet", ROWS[:2], 0, 2, 1)
    write_with_range_index("a.parquet", ROWS[2:], 2, 3, 1)
    cli.fails("load s '?.parquet'", "pandas index")
    Path("a.parquet").rename("c.parquet")
    assert rows_of("?.parquet") == ROWS


def test_ids_as_strings_in_a_typed_file_are_never_silently_row_order(cli):
    write_parquet("x.parquet", id=list(map(str, IDS)), v=ROWS)
    assert "--id-column" in cli("load keyed x.parquet").err
    assert keys_of("keyed") == ["2", "0", "1"]
    assert rows_of("x.parquet", id_column="id") == TABLE
    cli("create s x:3:2 --init zeros")
    cli.fails("axpy s --add 1:x.parquet", "id 0 has the key '2'", "look like ids")


@pytest.mark.parametrize("keys", [["0", "1", "2"], ["2", "0", "7"], ["2", "0", "a"]])
def test_other_keys_of_a_term_pair_by_row(cli, keys):
    write_parquet("x.parquet", key=keys, v=ROWS)
    cli("create s x:3:2 --init zeros")
    cli("axpy s --add 1:x.parquet")
    assert rows_of("s") == ROWS


def test_tensors_are_flattened_unless_their_axes_are_permuted(cli):
    values = np.arange(12.0).reshape(2, 6)
    storage = pa.array(values.tolist(), pa.list_(pa.float64(), 6))
    for name, shape, order in (("a", [2, 3], [0, 1]), ("b", [6, 1], [1, 0]), ("c", [2, 3], [1, 0])):
        kind = pa.fixed_shape_tensor(pa.float64(), shape, permutation=order)
        write_parquet(name, v=pa.ExtensionArray.from_storage(kind, storage))
    assert rows_of("a") == rows_of("b") == values.tolist()
    cli.fails("load s c", "'v'", "permuted")


def test_categorical_keys_of_polars():
    keys = pa.DictionaryArray.from_arrays(IDS, pa.array(["a", "b", "c"], pa.string_view()))
    pyarrow.feather.write_feather(pa.table({"key": keys, "v": ROWS}), "x.arrow")
    assert keys_of("x.arrow") == ["c", "a", "b"]


def test_decimal_ids_must_be_whole(cli):
    write_parquet("x.parquet", id=[Decimal("2"), Decimal("0"), Decimal("1.5")], v=ROWS)
    cli.fails("load s x.parquet", "row 3", "not a whole number")


def test_spark_vectors_are_named(cli):
    write_parquet("x.parquet", id=IDS, features=[{"type": 1, "values": row} for row in ROWS])
    cli.fails("load s x.parquet", "features", "vector_to_array")


def test_row_names_from_1_beside_keys_can_be_left_out(cli):
    write("x.csv", '"","word","V1","V2"', '"1{n}","k{id}",{a},{b}')
    cli.fails("load s x.csv", "--key-column 'word'")
    cli("load s x.csv --key-column word")
    assert (keys_of("s"), rows_of("s")) == (["k2", "k0", "k1"], ROWS)


@pytest.mark.parametrize(
    ("header", "flags"), [("id e0 e1", ""), ("# item_id e0 e1", ""), ("", "--id-column 0")]
)
def test_ids_before_spaces_do_not_pass_for_glove_keys(cli, header, flags):
    write("x.txt", header, "{id} {a} {b}")
    cli.fails(f"load s x.txt {flags}", "--separator ' '")
    write("x.txt", header.removeprefix("# "), "{id} {a} {b}")
    cli(f"load s x.txt {flags} --separator ' '")
    assert rows_of("s") == TABLE


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_a_first_row_of_two_whole_numbers_is_no_word2vec_header(cli, order):
    """`2 1` above two more rows would even pass the check of a header's counts."""
    values = ["0", "2.5", "1"]
    text = "id\te0\n" + "".join(f"{row}\t{values[row]}\n" for row in order)
    Path("x.tsv").write_text(text)
    cli("load s x.tsv")
    assert rows_of("s") == [[0], [2.5], [1]]
    Path("x.txt").write_text(text.replace("\t", " "))
    cli.fails("load t x.txt", "--separator ' '")
    cli("load t x.txt --separator ' '")
    assert rows_of("t") == [[0], [2.5], [1]]


def test_damaged_settings_in_parquet_are_refused(cli):
    pq.write_table(pa.table({"e0": [0.5]}, metadata={"embtool": "{}"}), "x.parquet")
    cli.fails("load s x.parquet", "the settings of table 'x' is damaged")


def test_quotes_around_every_glove_key_get_a_warning(cli):
    write("x.txt", "", '"k{id}" {a} {b}')
    assert "quotes are part of each key" in cli("load s x.txt").err


def write_parts(name, numbers):
    for n in numbers:
        write(name.format(n), "key,e0,e1", "k{n},{a},{b}", [n])


def test_a_missing_counted_part_is_refused(cli):
    write_parts("t/data-{:05}-of-00003.csv", [0, 1])
    cli.fails("load s t", "2 of its 3 parts")
    write_parts("t/data-{:05}-of-00003.csv", [2])
    assert rows_of("t") == ROWS


def test_a_gap_in_spark_parts_gets_a_warning(cli):
    write_parts("t/part-{:05}-5e1f-c000.csv", [0, 2])
    assert "has no part 1" in cli("load a t").err
    write_parts("t/part-{:05}-5e1f-c000.csv", [1])
    assert cli("load b t").err == ""


@pytest.mark.parametrize(
    ("name", "glob"),
    [("t/part-{:05}-5e1f.csv", "t/part-*"), ("t/a-{:05}-of-00003.csv", "t/a-*-of-00003.csv")],
)
def test_parts_listed_one_by_one_are_not_loaded_as_tables(cli, name, glob):
    write_parts(name, range(3))
    listed = " ".join(map(name.format, range(3)))
    cli.fails(f"load s {listed}", f"'{glob}'")
    assert rows_of(glob) == ROWS
    cli(f"load s {listed} --table a --table b --table c")
    assert list(embtool.inspect("s").tables) == ["a", "b", "c"]


def test_gradient_parts_listed_one_by_one_get_a_warning(cli):
    cli("create s t:3:2 --optimizer sgd")
    for n in range(2):
        write(f"g/part-0000{n}.csv", "id,g0,g1", "{id},{a},{b}", [n])
    assert "quote the glob" in cli("update s g/part-00000.csv g/part-00001.csv").err
    assert "quote the glob" not in cli("update s 'g/part-*'").err


@pytest.mark.parametrize("column", ["step", "table"])
def test_gradients_do_not_lose_the_column_that_they_are_partitioned_by(cli, column):
    cli("create s t:3:2 --optimizer sgd --set lr=1 --init zeros")
    for n in range(3):
        write(f"g/{column}={n}/part-0.csv", "id,g0,g1", "{id},{a},{b}", [n])
    cli.fails("update s 'g/*/*'", f"{column}=1", f"which {column}")
    cli(f"update s g/{column}=0 g/{column}=1 g/{column}=2")
    assert rows_of("s") == (-np.array(TABLE)).tolist()


def test_a_key_file_is_not_taken_from_columns_or_json(cli):
    cli("create s t:3:2")
    write_keys("keys.txt", ['{"a":', "b", "c"])
    cli("remap s --old-keys keys.txt")
    Path("vocab.json").write_text(json.dumps({"b": 0, "c": 1}))
    write_parquet("vocab.parquet", key=["b", "c"])
    cli.fails("remap s --new-keys vocab.json", "JSON", "one key a line")
    cli.fails("remap s --new-keys vocab.parquet", "Parquet", "one key a line")
    write("vocab.csv", "word,count", "b{n},{id}")
    with pytest.raises(embtool.BadInput, match="no columns"):
        embtool.remap("s", "vocab.csv", pick=embtool.Pick(key_column="word"))


@pytest.mark.parametrize("template", ["k{n},{a},{b}", '{{"key": "k{n}", "v": [{a}, {b}]}}'])
def test_parts_are_never_read_half_old_and_half_new(template):
    for n in range(3):
        write(f"t/part-{n}", "", template, [n])
    with open_container("t") as container:
        batches = container.records(Expected()).batches()
        next(batches)
        write("t/part-2", "", template, [0, 1])
        with pytest.raises(embtool.BadInput, match="part-2 changed while it was being read"):
            list(batches)


def test_a_table_id_must_fit_int32(cli):
    write("x.csv", "id,e0,e1", "{id},{a},{b}")
    cli.fails(f"load s x.csv --table-id {2**31}", "--table-id", "2147483647")
    cli(f"load s x.csv --table-id {2**31 - 1}")
    assert embtool.inspect("s").tables["x"].table_id == 2**31 - 1


def test_a_copy_of_a_set_under_a_file_name_is_sent_to_store(cli):
    cli("create s t:3:2")
    cli.fails("reshard s w.npy --shards 2", "use store")


def test_a_wildcard_passes_over_the_attempts_of_spark():
    write_parts("_t/day=1/part-{}.csv", range(3))
    write_parts("_t/_temporary/part-{}.csv", [0])
    assert rows_of("_t/*/*") == ROWS
    assert rows_of("_t/_temp*/*") == ROWS[:1]


def test_a_header_without_a_name_for_row_names_is_explained(cli):
    write("x.tsv", '"V1"\t"V2"', '"k{n}"\t{a}\t{b}')
    cli.fails("load s x.tsv", "line 1: 2 names", "row names")


def test_blank_lines_at_the_start_of_a_log_of_one_column_are_records():
    Path("log.txt").write_text("\n\n1\n2\n")
    with open_container("log.txt") as container:
        (batch,) = container.records(Expected(["0"], sparse=True)).batches()
    assert batch[0].to_pylist() == ["", "", "1", "2"]


def test_zlib_is_named(cli):
    Path("x").write_bytes(zlib.compress(np.arange(100).tobytes()))
    cli.fails("load s x", "compressed with zlib", "GZIP")
