"""The manual stays true: its examples run, its links lead somewhere, its reference is current."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import embtool
from tests.support import ROOT, child_environment
from tests.support.command_reference import PAGE, help_texts, reference

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def examples(page):
    """Fences marked `sh` or `python`. One that cannot run here is marked `shell`."""
    return [
        (kind, code) for kind, code in FENCE.findall(page.read_text()) if kind in ("sh", "python")
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path_factory):
    tools = tmp_path_factory.mktemp("bin")
    for name, command in {"embtool": "-m embtool", "python": ""}.items():
        (tools / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {command} "$@"\n')
        (tools / name).chmod(0o755)
    environment = child_environment(PATH=f"{tools}{os.pathsep}{os.environ['PATH']}")
    for kind, code in examples(page):
        command = ["bash", "-euo", "pipefail", "-c"] if kind == "sh" else [sys.executable, "-c"]
        done = subprocess.run([*command, code], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", FENCE.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_command_reference_is_current():
    assert Path(PAGE).read_text() == reference(), "Run: python -m tests.support.command_reference"


def test_help_opens_with_an_example_and_fits_80_columns():
    for name, text in help_texts().items():
        assert max(map(len, text.splitlines())) <= 80, name
        if "Commands:" not in text:
            assert f"embtool {name}" in text.split("\n\n")[2], name


def test_every_public_name_is_documented():
    page = (ROOT / "docs" / "python.md").read_text()
    assert [name for name in embtool.__all__ if not re.search(rf"`{name}\b", page)] == []
    assert [name for name in embtool.__all__ if not getattr(embtool, name).__doc__] == []
