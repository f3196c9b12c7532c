"""`TF_CONFIG` and the cluster flags, where no second process is needed."""

import json
from pathlib import Path

import numpy as np
import pytest

import embtool
from embtool.cluster.roles import Cluster
from tests.support import in_group

A, B, C, D = (f"127.0.0.1:{port}" for port in (7001, 7002, 7003, 7004))


def tf_config(task_type, index, **jobs):
    return json.dumps({"cluster": jobs, "task": {"type": task_type, "index": index}})


@pytest.mark.parametrize(
    ("text", "role", "rank", "size", "coordinator"),
    [
        (tf_config("chief", 0, worker=[B], chief=[A]), "chief", 0, 2, A),
        (tf_config("master", 0, master=[A], worker=[B], ps=[C]), "chief", 0, 3, A),
        (tf_config("worker", 0, worker=[B, C], chief=[A]), "worker", 1, 3, A),
        (tf_config("worker", 0, ps=[A], worker=[B, C]), "chief", 0, 3, B),
        (tf_config("worker", "1", worker=[B, C]), "worker", 1, 2, B),
        (tf_config("worker", 1, worker={"1": C, "0": B}), "worker", 1, 2, B),
        (tf_config("ps", 1, ps=[C, D], chief=[A], worker=[B]), "ps", 3, 4, A),
        (tf_config("evaluator", 0, chief=[A], worker=[B]), "evaluator", None, 2, A),
        (tf_config("chief", 0, chief=[A], evaluator=[B]), "chief", 0, 1, A),
        (tf_config("worker", 0), "chief", 0, 1, None),
        ("{}", "chief", 0, 1, None),
    ],
)
def test_roles(text, role, rank, size, coordinator):
    cluster = Cluster.from_tf_config(text)
    assert (cluster.role, cluster.rank, cluster.size, cluster.coordinator) == (
        role,
        rank,
        size,
        coordinator,
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not set"),
        ("{'cluster': 1}", "not valid JSON"),
        ("[]", "must be an object"),
        (json.dumps({"cluster": {"worker": [A]}}), '"type"'),
        (tf_config("chief", 0, chief=[A, B]), "2 chiefs"),
        (tf_config("chief", 0, chief=[A], master=[B]), "2 chiefs"),
        (tf_config("master", 0, master=[A], evaluator=[B]), "no evaluator"),
        (tf_config("worker", 2, worker=[A, B]), "out of range"),
        (tf_config("worker", -1, worker=[A, B]), "out of range"),
        (tf_config("worker", 1), "out of range"),
        (tf_config("ps", 0, worker=[A]), "has 0 ps"),
        (tf_config("ps", 0, ps=[A]), "never the chief"),
        (tf_config("workers", 0, worker=[A]), "Did you mean 'worker'"),
        (tf_config("worker", 0, worker=["nowhere"]), "HOST:PORT"),
        (tf_config("worker", 0, worker=A), "list"),
        (tf_config("worker", 0, worker={"0": A, "2": B}), "all of its tasks"),
    ],
)
def test_a_malformed_tf_config_fails_at_once(cli, monkeypatch, text, words):
    monkeypatch.setenv("TF_CONFIG", text)
    cli.fails("create t.emb t:5:5 --cluster tf-config", "TF_CONFIG", words)
    assert not Path("t.emb").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"--coordinator {A} --num-processes 2", "--process-id"),
        (f"--coordinator {A} --num-processes 2 --process-id 2", "out of range"),
        ("--coordinator 127.0.0.1 --num-processes 2 --process-id 0", "HOST:PORT"),
        (f"--coordinator {A} --num-processes {10**20} --process-id 0", "1 to 65536"),
        ("--cluster tfconfig", "'tf-config'"),
        ("--cluster tf-config --process-id 0", "leave"),
    ],
)
def test_bad_flags_fail_at_once(cli, flags, words):
    cli.fails(f"create t.emb t:5:5 {flags}", words)


def test_without_a_flag_tf_config_is_only_shown(cli, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", tf_config("ps", 0, chief=[A], ps=[B]))
    assert cli.json("create t.emb t:5:5")["committed"]
    for flags in ("", "--cluster tf-config"):
        assert (
            cli.json(f"env {flags}")["cluster"].items() >= {"role": "ps", "process_id": 1}.items()
        )


def test_a_command_that_cannot_be_split_runs_on_the_chief_alone(cli):
    cli("create t.emb t:5:5 --optimizer sgd")
    line = f"configure t.emb --set lr=2 --coordinator {A} --num-processes 2 --process-id"
    assert cli(f"{line} 1").out == ""
    assert cli.json("inspect t.emb")["version"] == 1
    assert cli.json(f"{line} 0")["version"] == 2


def test_the_chief_reports_the_gradients_that_all_workers_read():
    embtool.create("t.emb", "t:100:8", optimizer="sgd", target=embtool.Target(shards=3))
    gradients = {"ids": np.arange(90), "grads": np.ones((90, 8), np.float32)}

    def work(group):
        last = {}
        run = embtool.Run(group=group, progress=lambda work, done, _: last.update({work: done}))
        embtool.update("t.emb", gradients, run=run)
        return last["updating"]

    assert in_group(3, work)[0] == gradients["grads"].nbytes
