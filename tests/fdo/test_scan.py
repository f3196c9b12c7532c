"""`fdo scan`: its counts against a plain model, its limits, and groups of processes."""

import itertools
import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import h5py
import numpy as np
import pytest

import embtool
from embtool.fdo.counting import batches as counting
from embtool.fdo.counting import hot, tally
from embtool.fdo.counting.splits import highway_hash
from embtool.fdo.statistics import scans
from embtool.ops.fdo.scan import fdo_scan
from tests.support import files_under, in_group, peak_memory, run_process
from tests.support.fdo_cases import SLICES, model_partitions, random_case


def assert_matches_model(result, batches, shards, per_device):
    """`batches` has `(table, samples)` for each feature."""
    rotations = {name: index * per_device for index, name in enumerate(result["tables"])}
    counted = [
        model_partitions([item for item in batch if item[0] in rotations], shards, rotations)
        for batch in batches
    ]
    ours = result["per_batch"]
    for number, partitions in enumerate(counted):
        buffers = Counter()
        for (sender, _), ids in partitions.items():
            buffers[sender] += -(-ids.total() // 8) * 8
        assert ours["max_ids"][number] == max(map(Counter.total, partitions.values()), default=0)
        assert ours["max_uniques"][number] == max(map(len, partitions.values()), default=0)
        assert ours["buffer_size_per_sc"][number] == max(buffers.values(), default=0)
    received = [[] for _ in range(shards)]
    for partitions in counted:
        for (sender, shard), ids in partitions.items():
            received[shard].append((ids, sender))
    for shard, parts in zip(result["shards"], received, strict=True):
        total = sum((ids for ids, _ in parts), Counter())
        fullest = max(((ids.total(), -sender) for ids, sender in parts), default=(0, 0))
        assert (shard["ids"], -shard["sender"], shard["total_ids"]) == (*fullest, total.total())
        assert [top["count"] for top in shard["top"]] == [n for _, n in total.most_common(3)]
        assert all(total[top["table"], top["id"]] == top["count"] for top in shard["top"])
    hottest = max(received, key=lambda parts: sum(ids.total() for ids, _ in parts))
    by_table = dict.fromkeys(rotations, 0)
    for (table, _), count in sum((ids for ids, _ in hottest), Counter()).items():
        by_table[table] += count
    assert result["hottest_shard"] == {"shard": received.index(hottest), "ids_by_table": by_table}


@pytest.mark.parametrize("seed", range(12))
def test_counts_match_a_plain_model(cli, seed, monkeypatch):
    monkeypatch.setattr(counting, "_PART_IDS", 50 if seed % 2 else 1 << 16)
    case = random_case(seed)
    devices, per_device = SLICES[case.topology]
    tables = [table for _, table in case.features]
    batches = [list(zip(tables, batch, strict=True)) for batch in case.batches]
    for result in cli.json(f"{case.write()} --per-batch")["results"]:
        assert_matches_model(result, batches, devices * per_device, per_device)


@pytest.mark.parametrize("seed", range(8))
def test_samples_of_equal_length_match_the_model(cli, seed, monkeypatch):
    monkeypatch.setattr(counting, "_PART_IDS", 50 if seed % 2 else 1 << 16)
    rng, (topology, shards) = (
        np.random.default_rng(seed),
        [("v5p-8", 16), ("v5p-24", 48)][seed // 4],
    )
    rows = {"a": int(rng.choice([7, 128, 3000])), "b": 200}
    log = {
        name: rng.zipf(1.4, (288, 1 + (seed + n) % 5)) % rows[name] for n, name in enumerate(rows)
    }
    log["a"][::7] = rows["a"] - 1
    np.savez("log.npz", **log, c=np.zeros((288, 0), int))
    cli(f"create t.emb a:{rows['a']}:4 b:200:4 c:9:4 --topology {topology} --batch-size 144")
    batches = [
        [(name, ids[at : at + 144].tolist()) for name, ids in log.items()] for at in (0, 144)
    ]
    for stack in ("auto", "none"):
        for result in cli.json(f"fdo scan t.emb log.npz --stack {stack} --per-batch")["results"]:
            assert_matches_model(result, batches, shards, 4)


@pytest.mark.parametrize("rows", [(1 << 27) - 256, (1 << 30) + 7])
@pytest.mark.parametrize("longest", [1, 3])
def test_hex_ids_of_large_tables_match_the_model(cli, rows, longest):
    """The stack's keys take all of 32 bits, or more."""
    sizes, rng = {"a": rows, "b": 200}, np.random.default_rng(0)
    tables = [{"name": n, "vocabulary_size": size, "embedding_dim": 8} for n, size in sizes.items()]
    Path("tables.json").write_text(json.dumps({"tables": tables}))
    pool = [0, rows - 1, *rng.integers(0, 1 << 32, 40).tolist()]
    log = [[rng.choice(pool, rng.integers(longest + 1)).tolist() for _ in range(256)] for _ in "ab"]
    cells = ([" ".join(f"{id:08x}" for id in ids) for ids in column] for column in log)
    Path("log.csv").write_text("a,b\n" + "".join(f"{a},{b}\n" for a, b in zip(*cells, strict=True)))
    batch = [
        (name, [[id % size for id in ids] for ids in column])
        for (name, size), column in zip(sizes.items(), log, strict=True)
    ]
    flags = "--id-format hex --topology v5p-16 --batch-size 256 --per-batch"
    for result in cli.json(f"fdo scan tables.json log.csv {flags}")["results"]:
        assert_matches_model(result, [batch], 32, 4)


def test_several_slices_in_one_pass_and_a_partial_batch(cli):
    ids = np.random.default_rng(0).integers(0, 5000, (2000, 3))
    np.savez("log.npz", ads=ids)
    cli("create t.emb ads:5000:4")
    slices = "--topology v5p-24 --topology v6e-256 --topology v5p:2x2x3"
    outcome = cli(f"fdo scan t.emb log.npz {slices} --batch-size 1536 --per-batch --json")
    assert "power of two" in outcome.err
    batches = [[("ads", ids[:1536].tolist())], [("ads", ids[1536:].tolist() + [[]] * 1072)]]
    for result, shards in zip(outcome.json["results"], (48, 512), strict=True):
        assert (result["batches"], result["samples"], result["padded_samples"]) == (2, 2000, 1072)
        assert_matches_model(result, batches, shards, 4)


def test_grids_of_a_large_slice_are_bounded_and_add_up(cli):
    np.savez("log.npz", ads=np.random.default_rng(0).integers(0, 5000, (4096, 3)))
    cli("create t.emb ads:5000:4")
    (scan,) = fdo_scan("t.emb", "log.npz", topologies=["v5p-1024"], batch_size=4096).scans
    assert scan.loads.shape == (256, 256)
    assert scan.loads.sum(axis=0).tolist() == scan.shard_totals.reshape(256, 8).sum(axis=1).tolist()
    assert scan.peak_ids.max() == scan.max_ids.max()


def test_highway_hash_gives_the_librarys_buckets():
    hashes = highway_hash(np.arange(5000) % 8)
    assert hashes[0] == 0x286118C966BAFB07
    assert (hashes[-8:] % 64).tolist() == [7, 39, 13, 35, 34, 53, 9, 54]


@pytest.fixture
def rising(cli):
    """Ten batches, in which one sender has 10, 20, ... 100 distinct ids for shard 0."""
    cli("create t.emb ads:1000:4 --topology v6e-1 --batch-size 2")
    lists = (" ".join(str(2 * id) for id in range(10 * batch)) for batch in range(1, 11))
    Path("log.csv").write_text("ads\n" + "".join(f"{ids}\n1\n" for ids in lists))
    return "fdo scan t.emb log.csv"


@pytest.mark.parametrize(
    ("margin", "limit", "lost"),
    [
        ("", 100, 0),
        ("--headroom 1.1", 110, 0),
        ("--quantile 0.7", 70, 60),
        ("--quantile 0.71", 80, 30),
    ],
)
def test_limits_follow_quantile_and_headroom(cli, rising, margin, limit, lost):
    (scanned,) = cli.json(f"{rising} {margin} --save")["limits"]
    (stored,) = cli.json(f"fdo limits t.emb {margin}")["limits"]
    for limits in (scanned, stored):
        assert limits["max_ids_per_partition"] == limits["max_unique_ids_per_partition"] == limit
        assert limits["drop_rate"] == pytest.approx(lost / 560)
        assert (limits["basis"], limits["needs_minibatching"]) == ("measured", lost > 0)
    assert (scanned["drop_rate_is_exact"], stored["drop_rate_is_exact"]) == (True, not lost)
    row = ("ads", limit, limit, scanned["suggested_coo_buffer_size_per_device"])
    for command in (rising, "fdo limits t.emb"):
        text = cli(f"{command} {margin}").out
        assert f"    {row},  # measured" in text
        assert ("enable_minibatching=True" in text) == (lost > 0)


def test_check(cli, rising):
    cli(f"{rising} --max-ids 100 --max-uniques 100 --check")
    assert cli.json(f"{rising} --max-ids 99")["results"][0]["dropped_ids"] == 1
    failed = cli(f"{rising} --max-uniques 85 --check", code=1)
    assert "20 ids dropped" in failed.out
    assert "minibatches" in failed.out
    cli.fails(f"{rising} --check", "needs limits")
    Path("low.json").write_text(cli(f"{rising} --quantile 0.9 --json").out)
    cli("reshard t.emb --topology v6e-1 --limits low.json")
    assert cli.json(f"{rising} --check", code=1)["results"][0]["dropped_ids"] == 10


def test_the_verdict_comes_first_and_covers_the_recorded_limits(cli, rising):
    def verdict(flags=""):
        return cli(f"{rising} {flags}").out.partition("\n\n")[0].splitlines()

    assert verdict()[0] == (
        "v6e-1, 10 batches of 2: no limits are recorded, "
        "and the library's default of 256/256 is enough."
    )
    assert cli.json(rising)["results"][0]["recorded"] is None
    Path("low.json").write_text(cli(f"{rising} --quantile 0.8 --json").out)
    cli("reshard t.emb --topology v6e-1 --limits low.json")
    recorded = "recorded limits drop 30 of 560 ids (5.36%) without minibatching."
    assert verdict()[0].endswith(recorded)
    assert verdict()[-1].split() == ["ads", "100/100", "80/80", "2", "30"]
    given, own = verdict("--max-ids 100 --check")[:2]
    assert given.endswith("the given limits drop no ids.")
    assert own.endswith(recorded)
    assert verdict("--batch-size 4")[1] == "  They were chosen for 2 SparseCores and batches of 2."
    (result,) = cli.json(f"{rising} --save")["results"]
    expected = {"max_ids": 80, "max_uniques": 80, "batches_over": 2, "dropped_ids": 30}
    assert (result["recorded"], result["tried"], result["dropped_ids"]) == (expected, None, 0)
    assert embtool.fdo_show("t.emb").scans[0].recorded.max_ids == 80


def test_the_verdict_names_the_tables_that_no_column_looks_up(cli):
    cli("create t.emb ads:1000:4 user:10:4 --topology v6e-1 --batch-size 2")
    Path("log.csv").write_text("ads,usr\n1,2\n3,4\n")
    line = "fdo scan t.emb log.csv --max-ids 8 --check"
    done = cli(line)
    assert "This leaves out user, which no column looks up." in done.out.partition("\n\n")[0]
    assert "no limits are found or checked for user" in done.err
    assert cli.json(line)["tables_not_counted"] == ["user"]
    picked = cli(f"{line} --table ads")
    assert "user" not in picked.out + picked.err


def test_a_saved_scan_has_only_the_keys_that_earlier_versions_accept(cli, rising):
    Path("low.json").write_text(cli(f"{rising} --quantile 0.8 --json").out)
    cli("reshard t.emb --topology v6e-1 --limits low.json")
    cli(f"{rising} --save")
    (path,) = Path("t.emb/fdo").iterdir()
    with h5py.File(path) as file:
        keys = {*json.loads(file.attrs["about"]), *file}
    accepted = (
        "setup program_key origin flavor trial samples hottest_is_exact max_ids max_uniques "
        "buffer_size split_buffer_size ids dropped dropped_with_minibatching minibatches splits "
        "shard_ids shard_uniques shard_senders shard_totals sender_buffers loads peak_ids "
        "peak_uniques partitions_by_ids partitions_by_uniques hottest"
    )
    assert keys == set(accepted.split())
    cli("store t.emb t.h5")
    (scan,) = embtool.fdo_show("t.h5").scans
    assert (scan.recorded.max_ids, scan.dropped_by_recorded.sum(), scan.features) == (80, 30, 1)


def test_recorded_limits_drop_the_repeats_of_equally_long_samples(cli):
    cli("create t.emb ads:1000:4 --topology v6e-1 --batch-size 2")
    limits = {"max_ids_per_partition": 1, "max_unique_ids_per_partition": 1}
    record = {"stack": "ads", "topology": "v6e-1", "batch_size": 2, **limits}
    Path("low.json").write_text(json.dumps({"limits": [record]}))
    cli("reshard t.emb --topology v6e-1 --limits low.json")
    (scan,) = fdo_scan("t.emb", {"ads": np.array([[0, 2, 2, 2], [1, 1, 1, 1]])}).scans
    assert scan.dropped_by_recorded.tolist() == [3]


def test_max_batches_reads_no_further(cli, rising):
    (result,) = cli.json(f"{rising} --max-batches 3")["results"]
    assert (result["batches"], result["samples"], result["max_ids"]) == (3, 6, 30)
    endless = ({"ads": [[number], []]} for number in itertools.count())
    assert fdo_scan("t.emb", endless, max_batches=5).scans[0].batches == 5
    assert next(endless)["ads"][0] == [5]


@pytest.mark.parametrize("features", [[("x",)], [3], [(0, "a")], {"x": 3}, [("x", "a", "hex")]])
def test_a_feature_that_is_no_pair_of_names_is_refused(cli, features):
    cli("create t.emb a:100:4 --topology v6e-1 --batch-size 2")
    Path("log.csv").write_text("x\n1\n2\n")
    with pytest.raises(embtool.BadInput, match="a pair of two strings"):
        fdo_scan("t.emb", "log.csv", features=features)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_features_from_a_file(cli, encoding):
    cli("create t.emb a:100:4 b:100:4 --topology v6e-1 --batch-size 2")
    Path("log.csv").write_text("x,y,z\n1,ff,3\n1,ff,5\n")
    Path("f.txt").write_text("x = a\r\n\r\n# z=a\r\ny=b:hex\r\n", encoding)
    scan = "fdo scan t.emb log.csv --feature z=b"
    found = cli.json(f"{scan} --features f.txt")
    assert found == cli.json(f"{scan} --feature x=a --feature y=b:hex")
    assert fdo_scan("t.emb", "log.csv", features=["y=b:hex"]).scans[0].hottest[0, 2] == 55
    assert [item["samples"] for item in found["limits"]] == [2, 4]
    assert fdo_scan("t.emb", "log.csv", features="f.txt").scans[1].hottest[0, 2] == 55
    for text, words in (("x=a\ny b\n", "f.txt, line 2"), ("\n", "no features")):
        Path("f.txt").write_text(text, encoding)
        cli.fails(f"{scan} --features f.txt", words)


def test_a_tables_file_is_scanned_as_a_set_of_its_tables(cli):
    shapes = {"a": 100, "b": 5000}
    tables = [
        {"name": n, "vocabulary_size": rows, "embedding_dim": 8} for n, rows in shapes.items()
    ]
    Path("tables.json").write_text(json.dumps({"tables": tables}))
    cli("create t.emb a:100:8 b:5000:8")
    rng = np.random.default_rng(0)
    np.savez("log.npz", **{name: rng.integers(0, rows, (256, 3)) for name, rows in shapes.items()})
    flags = "log.npz --topology v5p-8 --topology v6e-4 --batch-size 64"
    found = cli.json(f"fdo scan tables.json {flags}")
    assert found == cli.json(f"fdo scan t.emb {flags} --stack auto")
    assert [item["stack"] for item in found["limits"]] == ["a_b", "a_b"]


def test_text_has_a_bar_for_each_shard(cli, rising):
    lines = cli(rising).out.splitlines()
    full, light = (line for line in lines if line.split()[:1] in (["0"], ["1"]))
    assert full.split()[:5] == ["0", "100", "100", "ads", "0"]
    assert (len(full.split()[-1]), len(light.split()[-1])) == (24, 1)
    assert "  fullest partition: SparseCore 0 to shard 0" in lines


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--batch-size 3", "such as 4"),
        ("--batch-size 0", "at least 1"),
        ("--topology v3-8", "no SparseCores"),
        ("--quantile 0", "--quantile"),
        ("--quantile nan", "--quantile"),
        ("--headroom inf", "--headroom"),
        ("--max-ids 0", "--max-ids"),
        ("--max-batches 0", "--max-batches"),
        ("--features missing.txt", "does not exist"),
        ("--flavor torch", "jax"),
        ("--id-format float", "hash"),
        ("--feature ads", "COLUMN=TABLE"),
        ("--feature ads=adz", "'ads'"),
        ("--feature adz=ads", "'ads'"),
        ("missing.csv", "does not exist"),
    ],
)
def test_bad_usage_changes_nothing(cli, rising, flags, words):
    before = files_under("t.emb")
    cli.fails(f"{rising} --save {flags}", words)
    assert files_under("t.emb") == before


def test_stdin_holds_the_features_or_a_log_but_not_both(rising):
    done = run_process(*rising.split(), "-", "--features", "-", input=b"ads=ads\n", code=2)
    assert b"only once" in done.stderr


def test_any_source_is_scanned_but_only_a_set_saves(cli, rising):
    cli("store t.emb t.npz")
    cli.fails("fdo scan t.npz log.csv", "--topology")
    cli.fails("fdo scan t.npz log.csv --topology v6e-1", "--batch-size")
    scan = "fdo scan t.npz log.csv --topology v6e-1 --batch-size 2"
    assert cli.json(scan) == cli.json(rising)
    cli.fails(f"{scan} --save", "table set")
    assert not cli.json(f"{rising} --save --dry-run")["committed"]
    assert cli.json("fdo show t.emb")["summaries"] == []


@pytest.mark.parametrize("processes", [1, 3])
@pytest.mark.parametrize("seed", range(3))
def test_hot_ids_of_a_long_log_are_within_their_stated_error(cli, monkeypatch, seed, processes):
    sizes = {"_COUNTED_IN_FULL": 2000, "_MOST_EXACT": 200, "_KEPT": 100, "RARE": 8 << seed}
    for name, value in sizes.items():
        monkeypatch.setattr(hot, name, value)
    rng = np.random.default_rng(seed)
    ids = rng.zipf(1.1, 16 * 2048) % 100_000
    ids[-2048::3] = 77_777  # Hot in the last batch only.
    true = np.bincount(ids)
    cli("create t.emb ads:100000:1 --init zeros --topology v6e-4 --batch-size 2048")
    found, *_ = on_threads(processes, lambda run: fdo_scan("t.emb", {"ads": ids}, run=run))
    (scan,) = found.scans
    shards, _, listed, counts = scan.hottest.T
    assert not scan.hottest_is_exact
    assert ((counts <= true[listed]) & (true[listed] <= counts + scan.hottest_errors)).all()
    assert (counts < true[listed]).any() or seed
    assert scan.hottest_errors.max() <= scan.largest_hot_error < true.max() / 3
    assert {1, 2, 77_777} <= set(listed)
    true[listed] = 0
    for shard in range(8):
        assert true[shard::8].max() <= counts[shards == shard].min() + scan.largest_hot_error


def test_a_hot_id_in_millions_is_counted_exactly(cli):
    ids = np.random.default_rng(0).integers(100, 1 << 20, (16 << 14, 12))
    ids[::2, 0] = 77
    np.savez("log.npz", ads=ids)
    cli(f"create t.emb ads:{1 << 20}:1 --init zeros --topology v6e-4 --batch-size {1 << 14}")
    (result,) = cli.json("fdo scan t.emb log.npz")["results"]
    assert result["shards"][5]["top"][0] == {
        "table": "ads",
        "id": 77,
        "count": 8 << 14,
        "count_error": 0,
    }
    assert 0 < result["top_error"] < 0.01 * result["shards"][5]["total_ids"]


def on_threads(size, work):
    return in_group(size, lambda group: work(embtool.Run(group=group)))


@pytest.mark.parametrize("size", [2, 3, 7])
def test_a_group_shares_the_batches_and_saves_once(cli, size, monkeypatch):
    case = random_case(4, batches=5)
    case.write()
    options = {"features": case.features, "topologies": [case.topology], "batch_size": case.size}
    options |= {"stack": "auto", "max_ids": 4, "max_uniques": 3, "quantile": 0.4}
    alone = fdo_scan("case4.emb", "case4.jsonl", **options)
    counted, add = [], tally.Tally.add
    monkeypatch.setattr(tally.Tally, "add", lambda *args: (counted.append(args[3]), add(*args)))
    results = on_threads(
        size, lambda run: fdo_scan("case4.emb", "case4.jsonl", **options, save=True, run=run)
    )
    replayed = sum(item.batches_over for item in alone.limits)
    assert len(counted) == 5 * len(alone.scans) + replayed > 5  # No batch was counted twice.
    stored = embtool.fdo_show("case4.emb").scans
    for found in (stored, *(result.scans for result in results)):
        for ours, expected in zip(found, alone.scans, strict=True):
            assert scans.to_sheet(ours).same_as(scans.to_sheet(expected))
    for result in results:
        assert list(map(asdict, result.limits)) == list(map(asdict, alone.limits))
        assert result.commit.version == 2


def test_a_group_notices_different_logs(cli, rising):
    Path("short.csv").write_text("ads\n1\n2\n")
    with pytest.raises(embtool.BadInput, match="different logs"):
        on_threads(
            2, lambda run: fdo_scan("t.emb", ["log.csv", "short.csv"][run.group.rank], run=run)
        )


@pytest.mark.slow
def test_memory_is_flat_in_the_logs_length(cli):
    cli("create t.emb ads:1000000:1 --init zeros --topology v5p-16 --batch-size 8192")
    np.savez("log.npz", ads=np.random.default_rng(0).integers(0, 1_000_000, (1 << 18, 16)))
    short, long = (peak_memory("fdo", "scan", "t.emb", *["log.npz"] * n) for n in (1, 16))
    assert long < short + (24 << 20)  # The long log's ids alone are 512 MiB.
