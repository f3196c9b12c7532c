import base64
import math
import re
from dataclasses import replace
from html.parser import HTMLParser
from importlib import import_module
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import embtool
from embtool.fdo.statistics import scans
from embtool.ops.read.report.histograms import Histogram
from embtool.ops.read.report.page import render
from embtool.ops.sources import open_source
from embtool.storage.inputs import locate
from embtool.tableset import TableSet
from tests.support import files_under, peak_memory, random_rows, run_process


class Page(HTMLParser):
    def __init__(self, path="r.html"):
        super().__init__()
        self.tags, self.text, self.pictures = set(), [], {}
        self.links, self.ids, self.findings = [], set(), {}
        self.feed(Path(path).read_text("utf-8"))
        assert set(self.links) <= {f"#{id}" for id in self.ids}

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        attributes = dict(attrs)
        assert not any(key.startswith("on") for key in attributes)
        self.ids.add(attributes.get("id"))
        if "href" in attributes:
            self.links.append(attributes["href"])
        if "src" in attributes:
            kind, _, data = attributes["src"].partition(",")
            assert kind == "data:image/svg+xml;base64"
            svg = ElementTree.fromstring(base64.b64decode(data))
            self.pictures[attributes["alt"]] = [text.strip() for text in svg.itertext()]

    def handle_data(self, data):
        self.text.append(data)
        if len(self.findings) < len(self.links):
            self.findings[data] = self.links[-1]


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.standard_normal(200_000),
        lambda rng: np.exp(4 * rng.standard_normal(200_000)),
        lambda rng: -1 - rng.random(200_000),
    ],
)
def test_streamed_bars_are_those_of_numpy(draw):
    values, counts = draw(np.random.default_rng(0)).astype(np.float32), Histogram()
    for piece in np.array_split(np.append(values, [0, -0.0, math.nan, math.inf]), 7):
        counts.add(piece)
    heights, edges = counts.bars(40)
    assert (counts.zeros, counts.not_finite, heights.sum()) == (2, 2, len(values))
    assert (edges[0], edges[-1]) == (values.min(), values.max())
    np.testing.assert_allclose(heights, np.histogram(values, edges)[0], rtol=0.02, atol=10)
    assert counts.median == pytest.approx(np.median(values), rel=0.01, abs=1e-4)


def test_the_page_describes_the_values(cli):
    parameters = np.zeros((100, 2), np.float32)
    parameters[:97] = np.arange(1, 98)[:, None] * [3, 4]
    parameters[97, 0] = math.nan
    extreme = np.append([1e300, -1e300, 1e-300], np.ones(97))
    arrays = {"mom": random_rows(100, 2), "ms": np.ones_like(parameters), "seen": np.arange(100)}
    np.savez("t.npz", parameters=parameters, extreme=extreme, **arrays)
    cli("load s t.npz --optimizer rmsprop --topology v5p-8")
    assert cli.json("report s r.html --memory 4KiB")["bytes"] == Path("r.html").stat().st_size
    page = Page()
    assert set(page.pictures) == {"Bytes per shard", "t: extreme"}
    assert re.search(r"\|row norms\|5\|24[56]\|485\|2\|1\|", "|".join(page.text))
    assert "|ms|1|1|1|0|0|" in "|".join(page.text)
    assert "padding" in page.pictures["Bytes per shard"]


def test_only_pictures_that_show_something_are_drawn(cli):
    cli("create s a:6400:8 b:6400:8 --optimizer adagrad --topology v5p-8")
    cli("report s r.html")
    assert Page().pictures == {}
    assert "All rows are healthy." in Page().findings
    values = random_rows(6400, 8)
    values[17] *= 50
    np.save("t.npy", values)
    cli("report t.npy t.html")
    assert list(Page("t.html").pictures) == ["t: row norms"]


def test_the_page_opens_with_its_findings(cli, monkeypatch):
    monkeypatch.setattr(import_module("embtool.ops.read.report.report"), "_MOST_TABLES_PICTURED", 1)
    big, small, slot = random_rows(900, 8), random_rows(50, 8), np.ones((50, 8), np.float32)
    big[100:700:3, 2], small[41, 0], slot[[7, 41], 1] = math.inf, math.nan, -1
    np.savez("big.npz", parameters=big)
    np.savez("small.npz", parameters=small, accumulators=slot)
    cli("load s big.npz small.npz --optimizer adagrad --topology v6e-1 --batch-size 2")
    Path("log.csv").write_text("big\n0 2 4 6 8\n1\n0\n1\n")
    Path("low.json").write_text(cli("fdo scan s log.csv --quantile 0.5 --json").out)
    cli("reshard s --topology v6e-1 --limits low.json")
    cli("fdo scan s log.csv --save")
    cli("report s r.html --memory 4KiB")
    assert list(Page().findings.items())[:4] == [
        (
            "big on v6e-1 needs 5/5, and exceeds the stored limits of 1/1 in 1 of 2 batches. "
            "They drop 4 ids without minibatching.",
            "#demand-0",
        ),
        (
            f"big has unhealthy rows: {', '.join(map(str, range(100, 160, 3)))} and more.",
            "#health-0",
        ),
        ("small has unhealthy rows: 7, 41.", "#health-1"),
        ("The tables fit on their own slice, v6e-1.", "#fit"),
    ]
    problems = cli.json("verify s", code=1)["problems"]
    assert {item["message"] for item in problems} <= set(Page().text)


def test_drops_under_limits_for_another_batch_size_are_a_finding(cli):
    cli("create s big:900:8 --topology v6e-1 --batch-size 2")
    Path("log.csv").write_text("big\n0 2 4 6 8\n1\n0\n1\n")
    Path("low.json").write_text(cli("fdo scan s log.csv --quantile 0.5 --json").out)
    cli("reshard s --topology v6e-1 --limits low.json")
    cli("fdo scan s log.csv --batch-size 4 --save")
    cli("report s r.html")
    assert "exceeds the stored limits" in next(iter(Page().findings))


def test_a_slice_that_is_too_small_is_a_finding(cli):
    cli("create s a:8:8 --topology v6e-1")
    source = open_source("s")
    (table,) = source.tables.values()
    huge = replace(table, spec=replace(table.spec, rows=600_000_000))  # 17.9 GiB in one array.
    Path("r.html").write_text(render(source.with_tables([huge]), {}))
    first, *others = Page().findings
    assert first == "The tables do not fit on their own slice, v6e-1."
    assert "v6e-4" in others[-1]
    assert any("16 GiB" in text for text in Page().text)


def test_names_stay_text(cli):
    name, slot = "</h3><script>alert(1)</script> $\\frac{$ 表 &amp;", '"><img src=x onerror=a> $x^$'
    np.savez("t.npz", parameters=random_rows(9, 2), **{slot: random_rows(9, 2)})
    embtool.load("s", "t.npz", pick=embtool.Pick(tables=[name]))
    assert cli("report s r.html").err == ""
    page = Page()
    assert {name, slot} <= set(page.text)
    assert "script" not in page.tags


def test_scans_and_observations_are_drawn_against_their_limits(cli):
    cli("create s ads:100:8 other:9:8 --init zeros --topology v6e-4")
    loads, demand = np.ones((8, 8), int), np.array([10, 50, 31, 20] * 500)
    loads[2, 5] = 777
    setup = scans.Setup(
        topology="v6e-4",
        shards=8,
        sparsecores_per_device=2,
        hosts=1,
        batch_size=64,
        stack="ads",
        tables=("ads",),
        rotations=(0,),
    )
    by_batch = dict.fromkeys(("max_ids", "max_uniques", "buffer_size", "split_buffer_size"), demand)
    scan = scans.Scan(setup=setup, program_key="k", trial=scans.Trial(30), loads=loads, **by_batch)
    TableSet(locate("s")).commit(
        embtool.Run(), "fdo", lambda d: d.add_sheet(scans.to_sheet(scan)) or {}
    )
    record = "fdo record s --program-key k --table ads --max-uniques 3 --sample-count 16"
    for ids, chips in ((5, 4), (9, 4), (70, 8)):
        cli(f"{record} --max-ids {ids} --num-replica {chips} --feature-width 8 --num-sc-per-chip 2")
    cli("report s r.html")
    assert {
        "ads on v6e-4",
        "1,000 of 2,000 exceed the tried limit, 30.",
        "Up to 777, from sender 2 to shard 5.",
        "Peak 9 at observation 2. No limit is stored.",
        "Peak 70 at observation 1. No limit is stored.",
    } <= set(Page().text)
    assert "sender" in Page().pictures["Ids sent in all, by sender and shard"]
    cli("report s other.html --table other")
    assert "ads on v6e-4" not in Page("other.html").text


def test_nothing_is_overwritten_by_a_slip(cli):
    cli("create s a:9:2 --init zeros")
    cli("create other a:9:2")
    Path("r.html").write_text("mine")
    files = files_under(".")
    cli.fails("report s r.html", "--force")
    cli.fails("report s s/r.html", "overlaps")
    for dest in ("other", "weights.npy", "''"):
        cli.fails(f"report s {dest} --force", "no name for a page")
    assert cli.json("report s r.html --force --dry-run")["written"] is False
    assert files_under(".") == files
    cli("report s r.html --force")
    assert run_process("report", "s", "-").stdout == Path("r.html").read_bytes()


@pytest.mark.slow
def test_memory_does_not_grow_with_the_table(cli):
    cli("create small t:1000:64 --optimizer adagrad")
    cli("create large t:500000:64 --optimizer adagrad")
    small, large = (peak_memory("report", s, "-", "--memory", "16MiB") for s in ("small", "large"))
    assert large < small + (32 << 20)
