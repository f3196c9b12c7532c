"""A group of processes deals a log out, and finds exactly what one process finds."""

import gzip
import itertools
import json
import threading
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import embtool
from embtool.cluster import processes
from embtool.fdo.counting import hot
from embtool.fdo.logs import dealing
from embtool.fdo.statistics.scans import to_sheet
from embtool.storage.traffic import TRAFFIC
from tests.support import in_group
from tests.support.tf_examples import example, framed

ROWS, BATCH = 3000, 64
# Files that are empty, far shorter than a batch, exactly a batch, and most of the log.
LENGTHS = [3, 0, 61, 64, 1, 1, 700, 5, 0, 130, 2]


@pytest.fixture(autouse=True)
def tables(cli, monkeypatch):
    """Hot ids are passed over and forgotten from the start, as in a long log."""
    for name, value in {"_COUNTED_IN_FULL": 500, "_MOST_EXACT": 200, "_KEPT": 100}.items():
        monkeypatch.setattr(hot, name, value)
    monkeypatch.setattr(hot, "RARE", 32)
    cli(f"create t.emb ads:{ROWS}:4 user:{ROWS}:4 --topology v6e-1 --batch-size {BATCH}")


def write_text(path, ads, user):
    lines = (f"{' '.join(map(str, ids))},{one}\n" for ids, one in zip(ads, user, strict=True))
    path.write_text("ads,user\n" + "".join(lines))


def write_gzip(path, ads, user):
    write_text(path, ads, user)
    path.write_bytes(gzip.compress(path.read_bytes()))


def write_json(path, ads, user):
    samples = ({"ads": ids, "user": one} for ids, one in zip(ads, user, strict=True))
    path.write_text("".join(json.dumps(sample) + "\n" for sample in samples))


def write_tfrecord(path, ads, user):
    examples = (example(ads=ids, user=[one]) for ids, one in zip(ads, user, strict=True))
    path.write_bytes(b"".join(map(framed, examples)))


def write_parquet(path, ads, user):
    columns = {"ads": pa.array(ads, pa.list_(pa.int32())), "user": pa.array(user, pa.int64())}
    pyarrow.parquet.write_table(pa.table(columns), path, row_group_size=47)


def write_npz(path, ads, user):
    values, offsets = np.fromiter(itertools.chain(*ads), int), np.cumsum([0, *map(len, ads)])
    with path.open("wb") as file:
        np.savez(file, **{"ads/values": values, "ads/offsets": offsets}, user=np.array(user, int))


def write_npy(path, ads, user):
    rows = [([*ids, *[-1] * 9][:9], one) for ids, one in zip(ads, user, strict=True)]
    with path.open("wb") as file:
        np.save(file, np.array(rows, [("ads", int, 9), ("user", int)]))


WRITERS = [write_text, write_gzip, write_json, write_tfrecord, write_parquet, write_npz, write_npy]


def write_parts(writers, lengths=LENGTHS):
    """Returns the files that have samples, and all the samples as one batch."""
    rng, whole = np.random.default_rng(0), {"ads": [], "user": []}
    Path("parts").mkdir()
    for number, (length, write) in enumerate(zip(lengths, itertools.cycle(writers))):
        ads = [(rng.zipf(1.05, size) % ROWS).tolist() for size in rng.integers(0, 10, length)]
        user = rng.integers(0, ROWS, length).tolist()
        write(Path(f"parts/part-{number}"), ads, user)
        whole["ads"] += ads
        whole["user"] += user
    return [f"parts/part-{number}" for number, length in enumerate(lengths) if length], whole


def scan(logs, size=1, **options):
    """Everything that each process finds, which must be the same."""

    def work(group):
        found = embtool.fdo_scan("t.emb", logs, padding=-1, run=embtool.Run(group=group), **options)
        sheets = [to_sheet(item) for item in found.scans]
        columns = [{name: v.tolist() for name, v in sheet.columns.items()} for sheet in sheets]
        values = [(sheet.about, sheet.additions) for sheet in sheets]
        return columns, values, list(map(asdict, found.limits))

    first, *others = in_group(size, work)
    assert all(other == first for other in others)
    return first


@pytest.mark.parametrize("write", WRITERS)
def test_unequal_files_give_the_scan_of_their_samples(write):
    paths, whole = write_parts([write])
    options = {"max_ids": 60, "quantile": 0.5}
    expected = scan(whole, **options)
    assert not expected[1][0][0]["hottest_is_exact"]
    assert expected[2][0]["drop_rate"] > 0
    for logs, size in (("parts", 2), (paths, 3), ("parts/*", 5), ("parts", 17)):
        assert scan(logs, size, **options) == expected


@pytest.mark.parametrize("writers", [WRITERS, [write_npy, write_parquet, write_npz]])
def test_logs_of_different_formats_are_dealt_together(writers):
    paths, whole = write_parts(writers)
    assert scan(paths, 4) == scan(whole)


@pytest.mark.parametrize("write", [write_text, write_parquet, write_npy])
@pytest.mark.parametrize("lengths", [LENGTHS, [1000], [5, 5, 5], [64, 64, 64]], ids=str)
def test_max_batches_and_a_log_named_twice(write, lengths):
    paths, whole = write_parts([write], lengths)
    assert scan(paths, 3, max_batches=4) == scan(whole, max_batches=4)
    assert scan(["parts", "parts"], 3) == scan([whole, whole])


@pytest.mark.parametrize(
    ("write", "lengths"), [(write_tfrecord, [6000] * 8), (write_npy, [50_000])]
)
def test_each_process_reads_about_its_share(monkeypatch, write, lengths):
    write_parts([write], lengths)
    reads = Counter()
    monkeypatch.setattr(
        TRAFFIC, "count", lambda read=0, written=0: reads.update({threading.get_ident(): read})
    )
    scan("parts", 2, batch_size=1024)
    size = sum(path.stat().st_size for path in Path("parts").iterdir())
    # Each also reads the start of the log, for its columns.
    assert [0.45 < read / size < 0.8 for read in reads.values()] == [True, True]


@pytest.mark.parametrize("write", [write_text, write_json, write_parquet, write_npz, write_npy])
def test_a_bad_id_in_any_share_is_refused_by_its_place(write):
    write_parts([write], [200, 200])
    write(Path("parts/part-2"), [[1]] * 200 + [[ROWS]], [1] * 201)
    with pytest.raises(embtool.BadInput, match=r"part-2, (row 201|line 20[12]), column 'ads'"):
        scan("parts", 4)


def test_a_feature_must_come_in_some_share_and_keep_its_kind():
    Path("parts").mkdir()
    for number, features in enumerate([{"b": [1]}, {}, {"late": [2]}, {"b": [b"3"]}]):
        Path(f"parts/{number}.tfrecord").write_bytes(framed(example(a=[1], **features)) * 100)
        line = {"a": 1, **dict.fromkeys(features, 2)}
        Path(f"parts/{number}.jsonl").write_text(f"{json.dumps(line)}\n" * 100)
    for log in ("parts/*.tfrecord", "parts/*.jsonl"):
        assert scan(log, 4, features=["late=ads"]) == scan(log, features=["late=ads"])
        with pytest.raises(embtool.BadInput, match="unknown column 'never'"):
            scan(log, 4, features=["never=ads"])
    with pytest.raises(embtool.BadInput, match="bytes_list, but earlier .* int64_list"):
        scan("parts/*.tfrecord", 4, features=["b=ads"])


def test_later_parts_are_read_by_the_first_ones_columns():
    Path("parts").mkdir()
    Path("parts/0").write_text("ads;user\n" + "1,2;3\n" * 100)
    Path("parts/1").write_text("user;more;ads\n" + "4;x;5,6\n" * 100)
    assert scan("parts", 2) == scan(
        {"ads": [[1, 2]] * 100 + [[5, 6]] * 100, "user": [3] * 100 + [4] * 100}
    )


@pytest.mark.parametrize("write", [write_json, write_parquet])
def test_the_warning_of_missing_ids_covers_all_shares(caplog, write):
    Path("parts").mkdir()
    for number in range(3):
        write(Path(f"parts/{number}"), [[1, None if number else 2]] * 100, [1] * 100)
    scan("parts")
    (alone,) = caplog.messages
    scan("parts", 3)
    assert "left out 200" in alone
    assert set(caplog.messages) == {alone}


@pytest.mark.parametrize("write", [write_text, write_parquet])
def test_a_log_without_samples_is_refused(write):
    write_parts([write], [0, 0])
    with pytest.raises(embtool.BadInput, match="no samples in parts"):
        scan("parts", 2)


def test_a_callers_batches_must_be_the_same_in_all():
    _, whole = write_parts([write_json])
    assert scan(whole, 3) == scan(whole)

    def work(group):
        embtool.fdo_scan("t.emb", [whole] * (1 + group.rank), run=embtool.Run(group=group))

    with pytest.raises(embtool.BadInput, match="different logs"):
        in_group(2, work)


def test_a_process_stops_reading_once_another_has_failed(monkeypatch):
    paths, _ = write_parts([write_text], [1] * 400)
    Path(paths[1]).write_text("ads,user\nx,1\n")
    held = []
    monkeypatch.setattr(processes, "_BUSY_SECONDS", 0.001)
    monkeypatch.setattr(dealing.HeldSamples, "append", lambda *_: held.append(time.sleep(0.05)))
    with pytest.raises(embtool.BadInput, match="part-1, line 2"):
        scan(paths, 2)
    assert len(held) < 100
