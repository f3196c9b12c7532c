"""What the shell is offered after a flag."""

from pathlib import Path

import pytest

import embtool
from embtool.cli.main import run


@pytest.fixture
def offered(monkeypatch, capsys):
    def complete(line):
        """Press Tab at the end of the line, as bash does it."""
        monkeypatch.setenv("_EMBTOOL_COMPLETE", "complete_bash")
        monkeypatch.setenv("COMP_WORDS", f"embtool {line}")
        monkeypatch.setenv("COMP_CWORD", str(len(line.split(" "))))
        with pytest.raises(SystemExit):
            run([])
        printed = capsys.readouterr()
        assert printed.err == ""
        return printed.out.split()

    return complete


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("reshard s --topology v6e-1", ["v6e-1", "v6e-16", "v6e-128"]),
        ("plan s --topology v6e-3", ["v6e-32"]),
        ("fdo scan s log --topology v6e-3", ["v6e-32"]),
        ("store s out --format np", ["npy", "npz"]),
        ("fdo export s out --format ", ["npz", "csv"]),
        ("reshard s --strategy ", ["div", "mod", "sparsecore"]),
        ("plan s --stack a", ["auto"]),
    ],
)
def test_fixed_choices(offered, line, values):
    assert offered(line) == values


def test_tables_come_from_the_set_on_the_line(offered):
    embtool.create("s", ["ads:1:1", "user:1:1", "a; b:1:1"])
    embtool.drop("s", pick="user")
    Path("file.csv").write_text("1,2\n")
    assert offered("inspect s --table ") == ["ads"]
    assert offered("lookup s@1 7 --table ") == ["ads", "user"]
    assert offered("store s@1 out --table ads --table u") == ["user"]
    for other in ("missing", "s@9", "file.csv", "-", "''"):
        assert offered(f"inspect {other} --table ") == []
