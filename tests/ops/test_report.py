import base64
import math
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import embtool
from embtool.fdo.statistics import scans
from embtool.ops.read.report.histograms import Histogram
from embtool.storage.inputs import locate
from embtool.tableset import TableSet
from tests.support import files_under, peak_memory, random_rows, run_process


class Page(HTMLParser):
    def __init__(self, path="r.html"):
        super().__init__()
        self.tags, self.text, self.pictures = set(), [], {}
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        attributes = dict(attrs)
        assert not any(key.startswith("on") or key == "href" for key in attributes)
        if "src" in attributes:
            kind, _, data = attributes["src"].partition(",")
            assert kind == "data:image/svg+xml;base64"
            svg = ElementTree.fromstring(base64.b64decode(data))
            self.pictures[attributes["alt"]] = [text.strip() for text in svg.itertext()]

    def handle_data(self, data):
        self.text.append(data)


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
    assert set(page.pictures) == {"Bytes per shard", "Row norms", "mom", "seen", "extreme"}
    assert re.search(r"5 to 485, median about 24[56]\. 2 rows at 0\.", " ".join(page.text))
    assert {"NaN or infinity in 1 row.", "200 values at 1.", "128"} <= set(page.text)
    assert "padding" in page.pictures["Bytes per shard"]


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
