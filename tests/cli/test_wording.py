"""What the help and `inspect` say."""

import numpy as np

from tests.support.command_reference import contexts


def test_no_summary_is_cut_short():
    for context in contexts():
        for command in getattr(context.command, "commands", {}).values():
            assert command.help.splitlines()[0] in " ".join(context.get_help().split())


def test_table_is_described_as_the_command_takes_it(cli):
    def described(command):
        return " ".join(cli(f"{command} -h").out.partition("--table NAME")[2].split())

    assert described("load").startswith("Pick a table (repeats), or name a lone array.")
    for command in ("drop", "update", "inspect"):
        assert described(command).startswith("Pick a table (repeats).")
    for command in ("lookup", "keys", "remap", "resize", "reset"):
        assert described(command).startswith("The table, if there are several.")


def test_inspect_sorts_numbered_tables_in_its_text_alone(cli):
    cli("create s t1:1:1 t10:1:1 t2:1:1")
    lines = cli("inspect s --stats").out.splitlines()
    names = [line.split()[0] for line in lines if line[:2] in ("t1", "t2")]
    assert names == ["t1", "t2", "t10"] * 2
    assert [table["name"] for table in cli.json("inspect s")["tables"]] == ["t1", "t10", "t2"]


def test_inspect_says_shared_settings_once(cli):
    cli("create s a:1:1 b:1:1 c:1:1 --optimizer sgd --set lr=0.5")
    cli("configure s --table a --set table_id=3")
    assert "\n\nevery table: lr=0.5\na: table_id=3\non disk" in cli("inspect s").out
    cli("configure s --table b --set lr=0.25")
    assert "\n\na, c: lr=0.5\na: table_id=3\nb: lr=0.25\non disk" in cli("inspect s").out


def test_hosts_are_named_only_where_they_are_known(cli):
    np.save("w.npy", np.ones((4, 2), np.float32))
    assert "host" not in cli("inspect w.npy").out
    assert "4 div shards on 2 hosts" in cli("load a w.npy --shards 4 --hosts 2").out
    assert "on 1 host (v6e-8)" in cli("load b w.npy --topology v6e-8").out
