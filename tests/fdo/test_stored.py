"""Stored FDO statistics: `record`, `show`, `limits`, `import` and `export`."""

import csv
import json
from pathlib import Path

import h5py
import numpy as np
import pytest

import embtool
from embtool.ops.fdo import records as fdo_records
from tests.support import files_under, peak_memory

RECORD = {
    "program_key": "train",
    "table_name": "ads",
    "max_ids": 96,
    "max_uniques": 64,
    "sample_count": 16,
    "num_replica": 8,
    "feature_width": 8,
    "num_sc_per_chip": 4,
    "mini_batch_splits": "",
}


@pytest.fixture(autouse=True)
def tables(cli):
    cli("create t.emb ads:1000:8 user:50:4 --topology v5p-16 --batch-size 128")
    np.savez("log.npz", ads=np.random.default_rng(0).zipf(1.3, (1024, 9)) % 1000)


def record(**changes):
    flags = (
        f"--{key.removesuffix('_name').replace('_', '-')}='{value}'"
        for key, value in (RECORD | changes).items()
        if value is not None
    )
    return f"fdo record t.emb {' '.join(flags)}"


def from_file(*records):
    Path("r.jsonl").write_text("".join(json.dumps(RECORD | item) + "\n" for item in records))
    return "fdo record t.emb --from r.jsonl"


def test_a_record_comes_back_from_plain_hdf5(cli):
    stored = RECORD | {"program_key": "träin 1", "mini_batch_splits": "11"}
    assert cli.json(record(**stored)).items() >= {"version": 2, "committed": True}.items()
    assert cli.json("fdo show t.emb")["records"] == [stored]
    (path,) = Path("t.emb/fdo").iterdir()
    with h5py.File(path) as file:
        assert file["max_ids"][...].tolist() == [96]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        *(({key: 0}, key) for key in ("sample_count", "num_replica", "feature_width")),
        ({"num_sc_per_chip": 0}, "num_sc_per_chip"),
        ({"sample_count": 18}, "not divisible"),
        ({"max_ids": -1}, "max_ids"),
        ({"max_uniques": 2**31}, "max_uniques"),
        ({"num_replica": 2**40}, "SparseCores"),
        ({"program_key": ""}, "program_key"),
        ({"table_name": "adz"}, "'ads'"),
        ({"max_ids": None}, "ids"),
    ],
)
def test_records_are_checked_as_the_op_checks_them(cli, changes, words):
    before = files_under("t.emb")
    cli.fails(record(**changes), words)
    cli.fails(from_file({}, changes), "line 2", words)
    assert files_under("t.emb") == before


def test_many_records_from_a_file(cli):
    cli(from_file({"program_key": ["eval", "x"], "mini_batch_splits": 11}, {"max_ids": 0}))
    cli(record(max_ids=5))
    assert cli.json("fdo show t.emb")["records"] == [
        RECORD | {"program_key": "eval", "mini_batch_splits": "11"},
        RECORD | {"max_ids": 0},
        RECORD | {"max_ids": 5},
    ]
    cli.fails(from_file({"max_ids": 1.5}), "integer")
    cli.fails(from_file({"max_idz": 1}), "'max_ids'")
    cli.fails(from_file(), "no records")
    cli.fails(f"{from_file({})} --max-ids 3", "leave out")


def test_numbers_are_read_as_spreadsheets_write_them(cli):
    spelled = {"max_ids": 8.0, "max_uniques": "7", "feature_width": " 24.0"}
    cli(from_file(*(spelled | {"mini_batch_splits": item} for item in (11.0, "011", None))))
    read = RECORD | {"max_ids": 8, "max_uniques": 7, "feature_width": 24}
    assert cli.json("fdo show t.emb")["records"] == [
        read | {"mini_batch_splits": item} for item in ("11", "011", "")
    ]
    for unclear in ("8.5", "1,000", "", True, 2.0**53):
        cli.fails(from_file({"feature_width": unclear}), "line 1", "feature_width", "integer")
    cli.fails(from_file({"mini_batch_splits": 2.0**60}), "mini_batch_splits")


def test_show_filters_and_summarises(cli):
    others = [{"table_name": "user"}, {"program_key": "eval"}, {"num_replica": 4}]
    cli(from_file(*({"max_ids": n} for n in range(1, 101)), *others))
    cli("fdo scan t.emb log.npz --topology v6e-8 --batch-size 256 --save")
    for flags, records, summaries in (
        ("", 103, 5),
        ("--table user", 1, 1),
        ("--program-key eval", 1, 1),
        ("--topology v5p-8", 1, 1),
        ("--topology v6e-8", 0, 1),
        ("--batch-size 128 --table ads", 101, 2),
    ):
        shown = cli.json(f"fdo show t.emb {flags}")
        assert (len(shown["records"]), len(shown["summaries"])) == (records, summaries)
    text = cli("fdo show t.emb --program-key train --topology v5p-16 --table ads").out
    assert " ".join(text.splitlines()[1].split()[:9]) == "record train v5p-16 128 ads 100 50 99 100"
    assert "last 20 of 100" in text
    cli.fails("fdo show t.emb --table adz", "'ads'")


def test_statistics_survive_reshards_and_an_h5_round_trip(cli):
    cli(record())
    cli("fdo scan t.emb log.npz --max-ids 3 --save")
    shown, limits = (f"fdo {command} --topology v5p-16" for command in ("show {}", "limits {}"))
    before = [cli.json(line.format("t.emb")) for line in (shown, limits)]
    cli("reshard t.emb --topology v6e-8")
    cli("reshard t.emb copy.emb --shards 3")
    cli("store copy.emb t.h5")
    cli("load back.emb t.h5")
    cli("load back.emb t.h5 --replace")
    for source in ("t.emb", "copy.emb", "t.h5", "back.emb"):
        assert [cli.json(line.format(source)) for line in (shown, limits)] == before


def test_limits_never_mix_slices(cli):
    cli.fails("fdo limits t.emb", "fdo scan --save")
    scanned = cli.json("fdo scan t.emb log.npz --topology v5p-16 --topology v6e-4 --save")["limits"]
    assert cli.json("fdo limits t.emb")["limits"] == scanned
    assert cli.json("fdo limits t.emb --topology v5p:2x2x2")["limits"] == scanned[:1]
    large, small = (item["max_ids_per_partition"] for item in scanned)
    assert large < small
    for flags, expected in (
        ("--topology tpu7x-16", large),  # As many SparseCores, but another slice.
        ("--topology v6e-1", 16 * small),
        ("--topology v5p-16 --batch-size 256", 2 * large),
    ):
        outcome = cli(f"fdo limits t.emb {flags} --json")
        (item,) = outcome.json["limits"]
        assert (item["basis"], item["max_ids_per_partition"]) == ("estimated", expected)
        assert (item["topology"], item["drop_rate"]) == (flags.split()[1], None)
        assert "estimated" in outcome.err


def test_limits_from_records(cli):
    cli(from_file({}, {"max_ids": 100, "max_uniques": 10}, {"max_ids": 999, "num_replica": 4}))
    (item,) = cli.json("fdo limits t.emb --topology v5p-16 --headroom 1.5")["limits"]
    assert (item["max_ids_per_partition"], item["max_unique_ids_per_partition"]) == (150, 96)
    assert (item["batch_size"], item["basis"]) == (128, "measured")
    assert item["suggested_coo_buffer_size_per_device"] == 152 * 4 * 32


def host_file(name, ids, steps=(2,), senders=16, stack="ads"):
    Path(name).parent.mkdir(exist_ok=True)
    shape = (*steps, senders // 4 * 32)
    arrays = {
        "_max_ids": np.full(shape, ids),
        "_max_unique_ids": np.full(shape, ids // 2),
        "_required_buffer_size": np.full((*steps, senders), 320),
        "_id_drop_counters": np.full((*steps, 1) if steps else (), 3),
    }
    np.savez(name, **{stack + suffix: values for suffix, values in arrays.items()})


def summary(cli, path="t.emb"):
    found = cli.json(f"fdo show {path}")["summaries"][-1]
    return [found[key] for key in ("batches", "max_ids", "max_uniques", "dropped_ids")]


def test_import_takes_each_hosts_newest_file(cli):
    host_file("run/fdo_stats_0_9.npz", 500)
    host_file("run/fdo_stats_0_10.npz", 20)
    outcome = cli("fdo import t.emb run --json")
    assert "host 1 is missing" in outcome.err
    assert (outcome.json["missing_hosts"], summary(cli)) == ([1], [2, 20, 10, 6])
    host_file("run/fdo_stats_1_10.npz", 30, steps=())
    assert not cli("fdo import t.emb run").err
    assert summary(cli) == [2, 30, 15, 9]


def test_import_refuses_what_does_not_fit(cli):
    before = files_under("t.emb")
    host_file("run/fdo_stats_0_1.npz", 20)
    cli.fails("fdo import t.emb run --topology v5p-8", "not from v5p-8")
    cli.fails("fdo import t.emb log.npz", "no FDO statistic")
    cli.fails("fdo import t.emb t.emb", "holds no file")
    host_file("run/fdo_stats_2_1.npz", 20)
    cli.fails("fdo import t.emb run", "host 2")
    host_file("one.npz", 20, stack="ads_user")
    cli.fails("fdo import t.emb one.npz", "--stack auto")
    for body, words in (("ads_max_ids,1 2\n", "lacks"), ("ads_max_ids,1 x\n", "line 2")):
        Path("one.csv").write_text(f"key,values\n{body}")
        cli.fails("fdo import t.emb one.csv", words)
    assert files_under("t.emb") == before
    cli("fdo import t.emb one.npz --stack auto")


def test_an_fdo_file_as_a_spreadsheet_saves_it(cli):
    rows = (("9 4", "max_ids"), ("3 2", "max_unique_ids"), ("16 8", "required_buffer_size"))
    body = "".join(f"{values};ads_{name};checked\r\n" for values, name in rows)
    Path("one.csv").write_text(f"Monday's run\r\n Values ;KEY;remark\r\n;;\r\n{body}", "utf-16")
    cli("fdo import t.emb one.csv --topology v6e-1")
    (found,) = cli.json("fdo show t.emb")["summaries"]
    assert (found["max_ids"], found["max_uniques"], found["buffer_size_per_sc"]) == (9, 3, 16)


def test_records_in_another_form_are_named(cli):
    Path("r.json").write_text(json.dumps([RECORD], indent=1))
    cli.fails("fdo record t.emb --from r.json", "one JSON list", "jq")
    cli.fails("fdo record t.emb --from log.npz", "zip archive", "JSON Lines")


@pytest.mark.parametrize("format", ["npz", "csv"])
def test_export_and_import_keep_the_limits(cli, format):
    cli.fails("fdo export t.emb out", "no such FDO statistics")
    scanned = cli.json("fdo scan t.emb log.npz --topology v6e-16 --topology v6e-4 --save")
    cli.fails("fdo export t.emb out", "--topology")
    export = f"fdo export t.emb out --topology v6e-16 --format {format}"
    cli(f"{export} --dry-run")
    assert not Path("out").exists()
    cli(export)
    cli.fails(export, "--force")
    cli(f"{export} --force")
    assert sorted(path.name[:12] for path in Path("out").iterdir()) == [
        f"fdo_stats_{host}_" for host in range(4)
    ]
    cli("create u.emb ads:1000:8 --topology v6e-16 --batch-size 128")
    assert not cli("fdo import u.emb out").err
    (imported,) = cli.json("fdo limits u.emb")["limits"]
    for key in imported.keys() - {"batches", "samples", "suggested_coo_buffer_size_per_device"}:
        assert imported[key] == scanned["limits"][0][key]


@pytest.mark.parametrize(
    ("name", "cell"),
    [(name, "'" + name) for name in ("=SUM(1+1)", "+a", "-a", "@a", " =a", "'=a")]
    + [("'a", "'a"), ("a=b", "a=b")],
)
def test_an_exported_name_is_no_formula_and_comes_back(cli, name, cell):
    embtool.create("f.emb", [f"{name}:40:8"], target=embtool.Target(topology="v6e-1", batch_size=8))
    np.savez("f.npz", ids=np.arange(16))
    embtool.fdo_scan("f.emb", "f.npz", features={"ids": name}, save=True)
    assert ("apostrophe" in cli("fdo export f.emb out --format csv").err) == (cell != name)
    (path,) = Path("out").iterdir()
    keys = [row[0] for row in csv.reader(path.read_text().splitlines())]
    suffixes = "max_ids", "max_unique_ids", "required_buffer_size", "id_drop_counters"
    assert keys == ["key", *(f"{cell}_{suffix}" for suffix in suffixes)]
    assert cli.json("fdo import f.emb out")["stacks"] == [name]


def test_records_keep_their_order_across_files(cli, monkeypatch):
    monkeypatch.setattr(fdo_records, "_SHEET_RECORDS", 7)
    items = [
        RECORD
        | {"max_ids": n, "table_name": "ads" if n % 3 else "user", "mini_batch_splits": f"{n}"}
        for n in range(32)
    ]
    cli(from_file(*items[:2]))
    assert cli.json(from_file(*items[2:]))["records"] == 30
    shown = cli.json("fdo show t.emb")
    assert shown["records"] == [vars(item) for item in embtool.fdo_show("t.emb").records] == items
    assert [(item["batches"], item["max_ids"]) for item in shown["summaries"]] == [
        (11, 30),
        (21, 31),
    ]
    assert cli.json("fdo show t.emb --table user")["records"] == items[::3]
    before = files_under("t.emb")
    cli.fails(from_file(*items, {"max_ids": -1}), "line 33")
    assert files_under("t.emb") == before


@pytest.mark.parametrize(
    ("column", "values"),
    [("max_ids", [1, -1]), ("max_ids", [1.5, 2]), ("num_replica", [8, 0]), ("max_uniques", [1])],
)
def test_bad_records_in_a_file_from_elsewhere_are_refused(cli, column, values):
    cli(from_file({}, {}))
    cli("store t.emb t.h5")
    with h5py.File("t.h5", "r+") as file:
        group = file[file.visit(lambda name: name if name.endswith("/max_ids") else None)].parent
        del group[column]
        group[column] = values
    cli.fails("fdo limits t.h5", column)


@pytest.mark.slow
def test_half_a_million_records_take_little_memory():
    with Path("r.jsonl").open("w") as file:
        for n in range(500_000):
            print(json.dumps(RECORD | {"max_ids": n, "mini_batch_splits": str(n)}), file=file)
    for command in (
        "fdo record t.emb --from r.jsonl --memory 16MiB",
        "fdo show t.emb",
        "fdo show t.emb --json",
        "fdo limits t.emb",
        "fdo export t.emb out --memory 16MiB",
        "report t.emb r.html --memory 16MiB",
        "store t.emb ckpt --format orbax --memory 16MiB",
    ):
        assert peak_memory(*command.split()) < 200 << 20, command
    (limits,) = embtool.fdo_limits("t.emb", quantile=0.5)
    assert (limits.batches, limits.max_ids_per_partition) == (500_000, 249_999)
