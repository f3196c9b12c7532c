"""What each command declares: its section of the help, and how a cluster shares it."""

import json

import pytest

from embtool.cli.declarations import Sharing
from embtool.cli.main import parse
from tests.support.command_reference import contexts

ALONE, TOGETHER = Sharing.CHIEF_ALONE, Sharing.TOGETHER
WITH_STDIN = Sharing.TOGETHER_WITH_CHIEFS_STDIN
# A command line, how it is shared, and the set that an evaluator watches. Only `s` exists.
CASES = [
    ("create new t:1:1", TOGETHER, "new"),
    ("load new s", TOGETHER, "new"),
    ("load new s -", ALONE, "new"),
    ("load new w.npy --slot ms=-", ALONE, "new"),
    ("load new ckpt --spec -", WITH_STDIN, "new"),
    ("store s@1 out", TOGETHER, "s"),
    ("export s out", TOGETHER, "s"),
    ("store s -", ALONE, "s"),
    ("store - out", ALONE, None),
    ("store s out --since 0", ALONE, "s"),
    ("store s out --limits -", WITH_STDIN, "s"),
    ("store s - --limits -", ALONE, "s"),
    ("shard s out", TOGETHER, "s"),
    ("shard - out", ALONE, None),
    ("reshard s", TOGETHER, "s"),
    ("reshard s new", TOGETHER, "new"),
    ("reshard ckpt new", TOGETHER, None),
    ("reshard s --limits -", WITH_STDIN, "s"),
    ("reshard s --once -", TOGETHER, "s"),
    ("reshard - new", ALONE, None),
    ("inspect s", ALONE, "s"),
    ("lookup s 1", ALONE, "s"),
    ("keys s", ALONE, "s"),
    ("find s --largest", TOGETHER, "s"),
    ("find s --changed -", ALONE, "s"),
    ("report s out.html", ALONE, "s"),
    ("diff s s", TOGETHER, None),
    ("diff s -", ALONE, None),
    ("verify s", TOGETHER, None),
    ("verify s --follow", ALONE, None),
    ("verify -", ALONE, None),
    ("update s g.npz", TOGETHER, "s"),
    ("update s -", TOGETHER, "s"),
    ("axpy s", ALONE, "s"),
    ("configure s", ALONE, "s"),
    ("resize s --rows 1", ALONE, "s"),
    ("remap s", ALONE, "s"),
    ("reset s --ids -", ALONE, "s"),
    ("rename s a=b", ALONE, "s"),
    ("drop s", ALONE, "s"),
    ("log s", ALONE, "s"),
    ("rollback s 1", ALONE, "s"),
    ("compact s", TOGETHER, "s"),
    ("prune s --keep 1", ALONE, "s"),
    ("plan s", ALONE, None),
    ("fdo scan s log.csv", TOGETHER, "s"),
    ("fdo scan s log.csv -", ALONE, "s"),
    ("fdo export s out", ALONE, "s"),
    ("fdo import s in", ALONE, "s"),
    ("fdo limits s", ALONE, "s"),
    ("fdo record s", ALONE, "s"),
    ("fdo show s", ALONE, "s"),
    ("demo", ALONE, None),
    ("env", ALONE, None),
]


@pytest.mark.parametrize(("line", "sharing", "watched"), CASES)
def test_how_a_cluster_shares_a_command(cli, line, sharing, watched):
    cli("create s t:1:1")
    invocation = parse(line.split())
    declaration = invocation.declaration
    assert invocation.sharing is sharing
    assert str(invocation.evaluate(declaration.watched_set)) == str(watched)
    assert declaration.evaluator_runs_it == (invocation.name == "verify")
    assert invocation.evaluate(declaration.uses_accelerator) == (invocation.name == "update")


def test_every_command_has_a_case_and_shows_cluster_flags_if_it_uses_them():
    cases = [(parse(line.split()).name, sharing) for line, sharing, _ in CASES]
    helps = {
        item.command_path.removeprefix("embtool "): item.get_help()
        for item in contexts()
        if not hasattr(item.command, "commands")
    }
    assert set(helps) == {name for name, _ in cases}
    shared = {name for name, sharing in cases if sharing is not ALONE}
    assert {name for name in helps if "--coordinator" in helps[name]} == {*shared, "env"}


def test_the_help_lists_each_command_under_its_section(cli):
    sections = [part.splitlines() for part in cli("--help").out.split("\n\n")[-6:]]
    assert [(title, " ".join(row.split()[0] for row in rows)) for title, *rows in sections] == [
        ("Move tables:", "create load reshard shard store"),
        ("Look at them:", "diff find inspect keys lookup report verify"),
        ("Change them:", "axpy configure drop remap rename reset resize update"),
        ("History:", "compact log prune rollback"),
        ("Plan a slice:", "plan fdo"),
        ("Other:", "demo env"),
    ]


def test_a_worker_leaves_following_to_the_chief(cli):
    cli("create s t:1:1")
    flags = "--coordinator 127.0.0.1:1 --num-processes 2 --process-id 1 --cluster-timeout 1"
    assert cli(f"verify s --follow {flags}").out == ""


def test_an_evaluator_runs_verify_itself(cli, monkeypatch):
    cli("create s t:1:1")
    config = {"cluster": {"chief": ["127.0.0.1:1"]}, "task": {"type": "evaluator", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    assert cli.json("verify s --cluster tf-config") == cli.json("verify s")
