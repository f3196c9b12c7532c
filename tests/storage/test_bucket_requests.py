"""What a bucket's store sends, and what it makes of each failure."""

import random
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pytest

from embtool.errors import BadInput, Conflict, SourceChanged
from embtool.storage import lease, uploads
from embtool.storage.inputs import check_unchanged, locate
from embtool.units import KIB, MIB
from tests.support import bucket_proxy, buckets, child_environment

oracle = pytest.mark.oracle
SECRETS = (buckets.USER, buckets.PASSWORD, bucket_proxy.GCS_TOKEN, "wrong-secret", "Signature=")
DATA = random.Random(0).randbytes(17 * MIB)


def kinds(bucket):
    return Counter(request["kind"] for request in bucket.requests())


@pytest.mark.parametrize("name", ["gs://b/a/x.npy", "gs:/b/a/x.npy", "gs://b/a//x.npy/"])
def test_a_url_keeps_its_name_even_through_pathlib(name):
    location = locate(name)
    assert (str(location), location.for_result()) == ("gs://b/a/x.npy", "gs://b/a/x.npy")
    assert (str(location.parent), location.scheme) == ("gs://b/a", "gs")
    assert location != locate("s3://b/a/x.npy")


@pytest.mark.parametrize(
    "url",
    ["s3://id:hush@b/x", "https://host/x?Signature=hush", "gs://", "gs://b*/x", "gs://b/../x"],
)
def test_a_bad_url_is_refused_without_its_secrets(url):
    with pytest.raises(BadInput) as refused:
        locate(url)
    assert "hush" not in str(refused.value)


def test_a_command_without_a_url_imports_no_client_and_opens_no_socket():
    script = """
import sys
from embtool.cli.main import run
sys.addaudithook(lambda event, _: event.startswith("socket.") and print("USED", event))
for line in ("create t.emb ads:8:4", "store t.emb t.npy", "inspect t.npy"):
    assert run(line.split()) == 0
print(any(name in sys.modules for name in ("obstore", "botocore", "google.auth")))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], env=child_environment())
    assert printed.endswith(b"False\n")
    assert b"USED" not in printed


@oracle
def test_parts_leave_as_they_fill_and_the_object_appears_at_the_end(bucket):
    place, buffer = bucket.root / "x", bytearray(MIB)
    stream = place.create().writer()
    for start in range(0, len(DATA), MIB):
        buffer[:] = DATA[start : start + MIB]  # The caller uses one buffer again and again.
        stream.write(buffer)
    while sum(item["kind"] == "PART" for item in bucket.requests(clear=False)) < 2:
        time.sleep(0.02)
    assert not place.exists()
    assert place.sync() == place.stat().tag
    assert kinds(bucket)["PART"] == 3
    assert place.open().read(0, len(DATA)) == DATA


@oracle
def test_bytes_may_come_in_any_order_and_gaps_are_zeros(s3, monkeypatch):
    monkeypatch.setattr(uploads, "EARLY_BYTES", 10 * KIB)  # The others wait in scratch.
    expected, starts = bytearray(100 * KIB), random.Random(1).sample(range(0, 99 * KIB, KIB), 80)
    upload = (s3.root / "x").create(len(expected))
    upload.skip(starts.pop(), KIB)
    for start in starts:
        expected[start : start + KIB] = DATA[start : start + KIB]
        upload.write(start, DATA[start : start + KIB])
    with pytest.raises(ValueError, match="no room"):
        upload.write(starts[0], b"again")
    assert not s3.requests()
    (s3.root / "x").sync()
    assert s3.objects() == {"x": expected}


@oracle
def test_reads_are_merged_and_a_stream_reads_ahead(s3):
    (s3.root / "x").put(DATA)
    blob, out = (s3.root / "x").open(), bytearray(300)
    offsets = [9 * MIB + 100 * KIB * n for n in range(20)] + [MIB + n for n in range(10)]
    s3.requests()
    blob.read_extents(offsets, [10] * 30, memoryview(out))
    assert out == b"".join(DATA[offset : offset + 10] for offset in offsets)
    assert kinds(s3) == {"GET": 2}
    stream = blob.stream()
    assert b"".join(iter(lambda: stream.read(5000), b"")) == DATA
    assert kinds(s3)["GET"] <= 8
    for offset in random.Random(2).sample(range(len(DATA)), 10):
        stream.seek(offset)
        assert stream.read(70_000) == DATA[offset : offset + 70_000]


@oracle
def test_many_parts_take_one_request_each(cli, s3):
    for number in range(40):
        (s3.root / f"parts/p{number}.csv").put(b"id,a,b\n%d,0.5,1.5\n" % number)
    s3.requests()
    cli(f"store '{s3}/parts/p*.csv' t.npy")
    assert np.load("t.npy").tolist() == [[0.5, 1.5]] * 40
    assert len(s3.requests()) <= 40 + 20


@oracle
def test_an_object_that_stands_for_a_folder_is_no_file(s3):
    for name in ("a/", "a/b/"):
        s3.service.administer(f"/{s3.name}/{name}")
    (s3.root / "a/b/c").put(b"rows")
    assert ((s3.root / "a").names(), s3.objects("a")) == (["b"], {"b/c": b"rows"})


@oracle
def test_odd_names_come_back(bucket):
    names = ["a b+c", "wörd", "50%25", "q?#[1]{x}~^", "a=1&b"]
    for name in names:
        (bucket.root / name / name).put(name.encode())
    assert bucket.objects() == {f"{name}/{name}": name.encode() for name in names}
    assert [(bucket.root / name).names() for name in names] == [[name] for name in names]


@oracle
@pytest.mark.parametrize("how", ["lost", "lost500"])
def test_a_lost_reply_is_no_lost_race(bucket, how):
    bucket.fail(how, kind="PUT")
    (bucket.root / "x").put(b"same", if_absent=True)
    bucket.fail(how, kind="PUT")
    with pytest.raises(FileExistsError):
        (bucket.root / "x").put(b"same", if_absent=True)
    bucket.fail(how, kind="COMPLETE")
    (bucket.root / "large").write(DATA[: 9 * MIB])
    assert (bucket.root / "large").stat().size == 9 * MIB


@oracle
def test_a_full_object_is_completed_in_the_background_and_sync_tells_how_that_went(bucket):
    bucket.fail("403", name="denied")
    for name in ("denied", "fine"):
        (bucket.root / name).create(4).write(0, b"rows")
    while not (bucket.root / "fine").exists():
        time.sleep(0.02)
    with pytest.raises(PermissionError):
        (bucket.root / "denied").sync()


@oracle
def test_the_service_copies_an_object(bucket):
    (bucket.root / "a b").put(b"rows")
    (bucket.root / "a b").copy_to(bucket.root / "c")
    assert bucket.objects() == {"a b": b"rows", "c": b"rows"}


@oracle
def test_a_failed_upload_never_appears(bucket):
    bucket.fail("403", kind="PART", after=1)
    with pytest.raises(PermissionError):
        (bucket.root / "x").write(DATA)
    with pytest.raises(PermissionError):
        (bucket.root / "x").sync()
    assert bucket.objects() == {}


@oracle
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_source_that_is_replaced_cannot_be_read_on(bucket, is_deleted):
    place = bucket.root / "x"
    place.put(DATA[:MIB])
    pinned = place.pinned()
    blob = pinned.open()
    place.delete() if is_deleted else place.put(DATA[MIB : 2 * MIB])
    for read in (lambda: blob.read(200 * KIB, 4), lambda: check_unchanged([pinned])):
        with pytest.raises(SourceChanged, match=f"{place} changed"):
            read()


@oracle
def test_a_lease_lasts_while_it_is_renewed_and_lapses_after_its_holders_death(bucket, monkeypatch):
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 1.0)
    store, key = bucket.root.store, (bucket.root / "set").key
    with store.lock(key, 0), pytest.raises(Conflict, match="busy"), store.lock(key, 1.6):
        pass
    (bucket.root / "set" / lease.SUFFIX).put(b"of a dead writer")
    with pytest.raises(Conflict, match="busy"), store.lock(key, 0):
        pass
    with store.lock(key, 30):
        (bucket.root / "set" / lease.SUFFIX).put(b"of one who took over")
    assert (bucket.root / "set" / lease.SUFFIX).get() == b"of one who took over"


def one_plain_line(cli, line, *words, code):
    outcome = cli(line, code)
    assert outcome.err.count("\n") == 1
    assert all(word in outcome.err for word in words), outcome.err
    assert not any(secret in outcome.err + outcome.out for secret in SECRETS)


def commands(url):
    np.save("w.npy", np.ones((4, 2), np.float32))
    return [f"inspect {url}/x", f"store w.npy {url}/x.npy", f"load {url}/t.emb w.npy"]


@oracle
def test_a_missing_bucket_is_bad_input(cli, bucket):
    for line in commands(f"{bucket}-not"):
        one_plain_line(cli, line, f"the bucket {bucket}-not does not exist", code=2)


@oracle
def test_wrong_credentials_are_denied(cli, bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "wrong-secret")
    for line in commands(bucket):
        one_plain_line(cli, line, str(bucket), "denied", code=4)


@oracle
@pytest.mark.parametrize(("how", "words"), [("503", "503"), ("lost", "no whole answer")])
def test_a_service_that_keeps_failing_is_a_failure_of_the_system(
    cli, bucket, impatient, how, words
):
    bucket.fail(how, times=1000)
    for line in commands(bucket):
        one_plain_line(cli, line, str(bucket), words, code=4)
