"""The manual stays true: its examples run, its links lead somewhere, its reference is current."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import embtool
from tests.support import ROOT, child_environment
from tests.support.buckets import free_port, running
from tests.support.command_reference import PAGE, help_texts, reference

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDE = ROOT / "docs" / "guide"
CONCEPTS = GUIDE / "concepts.md"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def examples(page):
    """Fences marked `sh` or `python`. One that cannot run here is marked `shell` or `py`."""
    return [
        (kind, code) for kind, code in FENCE.findall(page.read_text()) if kind in ("sh", "python")
    ]


def anchors(page):
    """The names that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def start(tmp_path_factory):
    """Starts an example, with `embtool` and `python` on its path. None outlives the test."""
    tools = tmp_path_factory.mktemp("bin")
    for name, command in {"embtool": "-m embtool", "python": ""}.items():
        (tools / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {command} "$@"\n')
        (tools / name).chmod(0o755)

    def start_one(kind, code, **variables):
        command = [sys.executable, "-c"] if kind == "python" else ["bash", "-euo", "pipefail", "-c"]
        path = f"{tools}{os.pathsep}{os.environ['PATH']}"
        environment = child_environment(PATH=path, **variables)
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return stack.enter_context(running([*command, code], env=environment, **output))

    with contextlib.ExitStack() as stack:
        yield start_one


def assert_succeeds(process):
    printed, _ = process.communicate()
    assert process.returncode == 0, f"{process.args[-1]}\n{printed}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_the_examples_run(page, start):
    for example in examples(page):
        assert_succeeds(start(*example))


@pytest.mark.oracle
def test_the_examples_of_buckets_and_clusters_run_on_loopback(gs, start):
    assert_succeeds(start(*examples(GUIDE / "new-slice.md")[0]))
    gs.upload("ckpt", "ckpt")
    (gs.root / "clicks/day-1/part-0.csv").put(Path("clicks.csv").read_bytes())
    page = (GUIDE / "buckets-and-clusters.md").read_text().replace("gs://b/", f"{gs}/")
    page = page.replace("host0:8476", f"127.0.0.1:{free_port()}")
    alone, shared = FENCE.findall(page.replace("--num-processes 16", "--num-processes 2"))

    assert_succeeds(start(*alone))
    assert_succeeds(start("sh", f"embtool diff ckpt {gs}/new"))
    (gs.root / "new").delete()
    for process in [start(*shared, I=str(rank)) for rank in range(2)]:
        assert_succeeds(process)
    assert_succeeds(start("sh", f"embtool diff ckpt {gs}/new"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", FENCE.sub("", page.read_text()))
    for path, anchor in links:
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.parametrize("strategy", ["div", "mod"])
def test_the_picture_of_a_plain_layout_is_right(strategy):
    (line,) = re.findall(rf"^{strategy}  +(.*)", CONCEPTS.read_text(), re.M)
    embtool.create("a.emb", "ads:10:2", target=embtool.Target(shards=4, strategy=strategy))
    embtool.shard("a.emb", "shards")
    rows = embtool.lookup("a.emb", range(10)).parameters
    for file, ids in zip(sorted(Path("shards").iterdir()), re.split("  +", line), strict=True):
        with h5py.File(file) as shard:
            assert np.array_equal(shard["ads/parameters"], rows[list(map(int, ids.split()))])


def test_the_picture_of_a_stack_is_right():
    drawn = []
    for first, last, cells in re.findall(
        r"^rows? (\d+)-?(\d*) +(.*)\|", CONCEPTS.read_text(), re.M
    ):
        drawn += [cells.replace("|", " ").split()] * (int(last or first) - int(first) + 1)

    names = [".", *(f"a{i}" for i in range(12)), *(f"u{i}" for i in range(10))]
    rows = np.arange(len(names), dtype=np.float32).repeat(8).reshape(-1, 8)
    tables = {"ads/parameters": rows[1:13], "user/parameters": rows[13:]}
    embtool.load("a.emb", tables, optimizer="adagrad")
    target = embtool.Target(topology="v6e-4", stack="auto", batch_size=64)
    embtool.store("a.emb", "ckpt", format="orbax", target=target)
    (stack,) = Path("ckpt").rglob("*ads_user.table*")
    devices = [np.fromfile(stack / f"{device}.0", np.float32) for device in range(4)]
    shards = np.concatenate(devices).reshape(8, -1, 8)[:, :, 0].astype(int)
    assert np.array(names)[shards.T].tolist() == drawn


def test_the_command_reference_is_current():
    assert Path(PAGE).read_text() == reference(), "Run: python -m tests.support.command_reference"


def test_help_opens_with_an_example_and_fits_80_columns():
    for name, text in help_texts().items():
        assert max(map(len, text.splitlines())) <= 80, name
        if "Commands:" not in text:
            assert f"embtool {name}" in text.split("\n\n")[2], name


def test_every_public_name_is_documented():
    page = (ROOT / "docs" / "reference" / "python.md").read_text()
    assert [name for name in embtool.__all__ if not re.search(rf"`{name}\b", page)] == []
    assert [name for name in embtool.__all__ if not getattr(embtool, name).__doc__] == []
