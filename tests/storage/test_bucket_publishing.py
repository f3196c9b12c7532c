"""Without rename, a reader still sees an output whole or not at all."""

import base64
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from embtool.errors import BadInput, Conflict
from embtool.storage import lease
from embtool.storage.publishing import Output, is_unfinished, new_token, publishing
from tests.support import EMBTOOL, ROOT, child_environment, peer_python
from tests.support.buckets import free_port, request, running, wait_until_up

pytestmark = pytest.mark.oracle
OLD, NEW = (np.random.default_rng(seed).standard_normal((40, 8), np.float32) for seed in (1, 2))
AS_ORBAX = "--format orbax --topology v6e-1 --batch-size 8"


def output_at(place):
    output = Output(place, new_token(), is_folder=True)
    output.marks = [output.staging / "mark", output.staging / "pointer"]
    return output


def write(place, files, force=False, meanwhile=lambda: None):
    with publishing([output_at(place)], force):
        for name, data in ({"pointer": b"", "mark": b"m"} | files).items():
            (place / name).write(data)
        meanwhile()


def interrupt():
    raise KeyboardInterrupt


def changes(bucket):
    """The objects that were written or deleted, in order. A bulk delete has no name."""
    return [
        (item["kind"], item["name"] if item["kind"] == "PUT" else "")
        for item in bucket.requests()
        if item["kind"] in ("PUT", "DELETE") and lease.SUFFIX not in item["name"]
    ]


def test_marks_go_first_and_come_last_and_force_removes_only_the_old_output(bucket):
    out, seen = bucket.root / "out", []
    for name in ("out2/a", "out.txt"):
        (bucket.root / name).put(b"a neighbour")
    write(out, {"a": b"old", "same": b"same", "stale": b"old"})

    def meanwhile():
        seen.extend(out.names())
        (out / "theirs").put(b"new")

    write(out, {"a": b"new", "same": b"same"}, force=True, meanwhile=meanwhile)
    assert seen == ["a", "same", "stale"]
    written = [name for kind, name in changes(bucket) if kind == "PUT"]
    assert written[-2:] == ["out/mark", "out/pointer"]
    assert out.names() == ["a", "mark", "pointer", "same", "theirs"]
    assert bucket.root.names() == ["out", "out.txt", "out2"]


def test_a_failed_force_keeps_what_it_did_not_replace_and_can_be_run_again(bucket):
    out = bucket.root / "out"
    write(out, {"a": b"old", "b": b"old"})
    with pytest.raises(KeyboardInterrupt):
        write(out, {"a": b"new", "c": b"new"}, force=True, meanwhile=interrupt)
    assert bucket.objects("out") == {"a": b"new", "b": b"old"}
    assert is_unfinished([output_at(out)])
    with pytest.raises(BadInput, match="out/b already exists"):
        write(out, {"a": b"newer"})
    write(out, {"a": b"newest", "b": b"newest"})
    assert set(bucket.objects("out").values()) == {b"newest", b"m", b""}
    assert not is_unfinished([output_at(out)])


def test_an_unmarked_folder_of_someone_elses_needs_force(bucket):
    (bucket.root / "out/a").put(b"a trainer is saving this")
    with pytest.raises(BadInput, match="already exists"):
        write(bucket.root / "out", {"a": b"mine"})
    assert bucket.objects() == {"out/a": b"a trainer is saving this"}


def test_with_force_a_folder_replaces_a_file_of_its_name(s3):
    (s3.root / "out").put(b"a file")
    with pytest.raises(BadInput, match="already exists"):
        write(s3.root / "out", {})
    write(s3.root / "out", {}, force=True)
    assert (s3.root / "out").is_folder()


@pytest.mark.parametrize("force", [False, True])
def test_what_appeared_meanwhile_is_not_replaced(bucket, force):
    def lose_a_race(output):
        with publishing([output], force):
            output.stream().write(b"mine")
            output.location.put(b"theirs")

    with pytest.raises(Conflict, match="something else wrote"):
        lose_a_race(Output(bucket.root / "x", new_token()))
    assert bucket.objects() == {"x": b"theirs"}


def test_a_writer_that_lost_its_lease_sets_no_mark_and_deletes_nothing(bucket):
    out = bucket.root / "out"
    with pytest.raises(Conflict, match="took over"):
        write(out, {"a": b"a"}, meanwhile=lambda: (out / lease.SUFFIX).put(b"another's"))
    assert bucket.objects("out") == {"a": b"a"}


@pytest.mark.parametrize("name", ["new", "new/notes.txt"])
@pytest.mark.parametrize("flags", ["--force", "--force --dry-run"])
def test_a_set_replaces_nothing_but_a_set(cli, s3, name, flags):
    cli("create t.emb t:64:8")
    (s3.root / name).put(b"theirs")
    s3.requests()
    cli.fails(f"reshard t.emb {s3}/new --shards 2 {flags}", "is not a table set")
    assert {request["kind"] for request in s3.requests()} <= {"GET", "HEAD", "LIST"}  # No lease.
    assert s3.objects() == {name: b"theirs"}


def test_a_folder_that_is_no_set_is_refused_without_listing_all_under_it(cli, s3):
    cli("create t.emb t:64:8")
    for name in ("data/notes.txt", *(f"logs/{number}" for number in range(100))):
        (s3.root / "project" / name).put(b"theirs")
    s3.requests()
    cli.fails(f"load {s3}/project t.emb", "is not a table set")
    assert not [item for item in s3.requests() if item["down"] > 10_000]  # A listing of the logs.


def test_force_never_empties_a_whole_bucket(cli, s3):
    np.save("w.npy", NEW)
    (s3.root / "precious").put(b"rows")
    cli.fails(f"store w.npy {s3}/ --format tf --force", "whole bucket")
    assert s3.objects() == {"precious": b"rows"}


@pytest.mark.parametrize(
    ("scheme", "dest"),
    [
        ("s3", f"out {AS_ORBAX}"),
        ("gs", "out/ --format tf"),
        ("gs", "out/ckpt --format tf"),
        ("s3", "out --format shards --shards 2"),
        ("gs", "out.npy"),
    ],
)
def test_whichever_write_fails_a_reader_gets_the_old_rows_the_new_or_an_error(
    cli, request, scheme, dest
):
    """A denied request is not tried again, and all later ones fail too, as if the writer died."""
    bucket = request.getfixturevalue(scheme)
    Path("old").mkdir(), Path("new").mkdir()
    np.save("old/w.npy", OLD), np.save("new/w.npy", NEW)
    cli(f"store old/w.npy {bucket}/first/{dest}")
    old = bucket.objects("first")
    bucket.requests()
    cli(f"store new/w.npy {bucket}/first/{dest} --force")
    requests, outcomes = bucket.requests(), set()
    writes = [at for at, item in enumerate(requests) if item["kind"] in ("PUT", "DELETE")]
    for after in (*writes, len(requests)):
        for inside, data in old.items():
            (bucket.root / str(after) / inside).put(data)
        name = f"{bucket}/{after}/{dest.split()[0]}"
        bucket.fail("403", after=after, times=10_000)
        code = cli.code(f"store new/w.npy {bucket}/{after}/{dest} --force")
        bucket.fail(None)
        if cli.code(f"store {name} back.npy --force"):
            outcome = "refused"
        else:
            outcome = {OLD.tobytes(): "old", NEW.tobytes(): "new"}[np.load("back.npy").tobytes()]
        assert (code, outcome) in ((0, "new"), (4, "old"), (4, "refused"), (4, "new")), after
        outcomes.add(outcome)
    assert outcomes == ({"old", "new"} if dest == "out.npy" else {"old", "refused", "new"})


@pytest.mark.parametrize(("scheme", "how"), [("gs", "503"), ("gs", "lost"), ("s3", "cut")])
def test_one_passing_fault_at_any_request_changes_nothing(cli, request, impatient, scheme, how):
    """Only an object's body is cut. The library does not ask again for a listing or an error."""
    bucket = request.getfixturevalue(scheme)
    np.save("w.npy", NEW)
    source = bucket.upload("w.npy", "w.npy")
    bucket.requests()
    cli(f"store {source} {bucket}/clean/ --format tf")
    places = [
        at
        for at, item in enumerate(bucket.requests())
        if how != "cut" or (item["kind"], item["name"]) == ("GET", "w.npy")
    ]
    assert places
    expected = bucket.objects("clean")
    for after in places:
        bucket.fail(how, after=after)
        cli(f"store {source} {bucket}/{after}/ --format tf")
        bucket.fail(None)
        assert bucket.objects(str(after)) == expected


def kill_at(bucket, line, **where):
    bucket.fail("hang", **where)
    with running([*EMBTOOL, *line.split()], env=child_environment()) as process:
        while not any(item["fault"] for item in bucket.requests()):
            assert process.poll() is None
            time.sleep(0.05)
    bucket.fail(None)


def put_into_emulator(port, name, data):
    """Its plain upload fails on an empty object."""
    path = f"/upload/storage/v1/b/steps/o?uploadType=multipart&name={name}"
    start = b"--x\n\n{}\n--x\nContent-Transfer-Encoding: base64\n\n"
    body = b"\n" + start + base64.b64encode(data) + b"\n--x--\n"
    headers = {"content-type": "multipart/related; boundary=x"}
    assert request(port, "POST", path, body, headers)[0] == 200


def emulated(port):
    return {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
        "TENSORSTORE_GCS_HTTP_URL": f"http://127.0.0.1:{port}",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy",
        "FSSPEC_GCS": '{"token": "anon"}',
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }


def test_orbax_restores_a_finished_step_and_does_not_list_a_killed_one(cli, gs, monkeypatch):
    np.save("w.npy", NEW)
    line = f"store w.npy {gs}/killed {AS_ORBAX}"
    cli(line.replace("killed", "whole"))
    kill_at(gs, line, kind="PUT", name="killed/0/commit_success.txt")
    assert gs.objects("killed").keys() == gs.objects("whole").keys() - {"0/commit_success.txt"}
    cli.fails(f"inspect {gs}/killed")

    port, python = free_port(), Path(peer_python("gcs"))
    command = [python.with_name("gcp-storage-emulator"), "start", "-H", "127.0.0.1", "-M", "-q"]
    with running([*command, "--port", str(port), "--default-bucket", "steps"]) as emulator:
        wait_until_up(port, "/storage/v1/b/steps", emulator)
        for name, data in gs.objects().items():
            put_into_emulator(port, name, data)
        script = ROOT / "tests/oracles/orbax_in_bucket.py"
        arguments = [peer_python("sparsecore"), script, "whole", "killed"]
        printed = subprocess.check_output(arguments, text=True, env=os.environ | emulated(port))
    assert printed.splitlines() == ["whole [0]", "killed []"]
    # On the two SparseCores of one chip, the even ids come first and then the odd ones.
    restored = np.load("whole.npy").reshape(2, -1, 8)
    assert restored[:, :20].tobytes() == np.stack([NEW[::2], NEW[1::2]]).tobytes()

    monkeypatch.setattr(lease, "LAPSE_SECONDS", 1.0)
    cli(line)  # What a killed command left needs no --force.
    cli(f"diff w.npy {gs}/killed")
