"""The pictures, as SVG. They hold no name from a file: those go in the page's own text."""

import functools
import io
from collections.abc import Callable, Mapping
from typing import Concatenate, ParamSpec

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator, StrMethodFormatter

from embtool.ops.read.report.histograms import Histogram
from embtool.units import ceil_div, format_size

P = ParamSpec("P")
_BLUE, _RED = "#3572b0", "#c0392b"
_SHADES = (_BLUE, "#8fb8de", "#c9ccd1")
_BARS, _MOST_POINTS, _MOST_MARKED = 60, 512, 60
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "embtool",  # The same source gives the same page.
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def _picture(draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, bytes]:
    @functools.wraps(draw)
    def svg(*arguments: P.args, **options: P.kwargs) -> bytes:
        with matplotlib.style.context(["default", _STYLE]):
            figure, out = Figure((4.2, 2.8)), io.BytesIO()
            figure.subplots_adjust(left=0.19, right=0.95, bottom=0.17, top=0.89)
            draw(figure.add_subplot(), *arguments, **options)
            figure.savefig(out, format="svg", metadata=_NO_METADATA)
        return out.getvalue()

    return svg


def _peaks(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut the values into few enough runs to draw. Returns the largest and the start of each."""
    starts = np.arange(0, len(values), ceil_div(len(values), _MOST_POINTS))
    return np.maximum.reduceat(values, starts), starts


def _count_along(axes: Axes, label: str) -> None:
    axes.set_xlabel(label)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))


def _legend_above(axes: Axes) -> None:
    axes.legend(loc="lower left", bbox_to_anchor=(-0.03, 0.98), ncols=3, columnspacing=1)


@_picture
def shard_sizes(axes: Axes, parts: Mapping[str, np.ndarray]) -> None:
    floor: np.ndarray | int = 0
    tops = np.cumsum(list(parts.values()), axis=0)
    for (label, sizes), top, shade in zip(parts.items(), tops, _SHADES, strict=True):
        peaks, starts = _peaks(top)
        edges = np.append(starts, len(top)) - 0.5
        if sizes.any():
            axes.stairs(peaks, edges, baseline=floor, fill=True, color=shade, label=label)
        floor = peaks
    if len(edges) <= 65:
        axes.vlines(edges, 0, tops.max(), color="white", linewidth=1)
    axes.set(xlim=(edges[0], edges[-1]), ylim=(0, None))
    unit = 1024 ** int(np.log2(tops.max()) // 10)
    axes.set_yticks(MaxNLocator(4).tick_values(0, tops.max() / unit) * unit)
    axes.yaxis.set_major_formatter(lambda size, _: format_size(size))
    _count_along(axes, "shard")
    _legend_above(axes)


@_picture
def histogram(axes: Axes, counts: Histogram, of: str, counting: str) -> None:
    heights, edges = counts.bars(_BARS)
    axes.stairs(heights, edges, baseline=0, fill=True, color=_BLUE)
    # On a linear scale, the few rows that have blown up could not be seen.
    axes.set(yscale="log", ylim=(0.5, max(10, 2 * heights.max())), xlabel=of, ylabel=counting)
    if counts.is_logarithmic:
        axes.set_xscale("log")
        axes.locator_params("x", numticks=6)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_minor_locator(NullLocator())


@_picture
def heat_map(axes: Axes, grid: np.ndarray, step: int) -> None:
    senders, shards = (side * step - 0.5 for side in grid.shape)
    image = axes.imshow(
        grid,
        cmap="viridis",
        vmin=0,
        vmax=max(1, grid.max()),
        aspect="auto",
        interpolation="none",
        extent=(-0.5, shards, senders, -0.5),
    )
    axes.figure.colorbar(image, format=EngFormatter(sep=""))
    axes.set_ylabel("sender")
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    _count_along(axes, "shard")


@_picture
def demand(axes: Axes, values: np.ndarray, limits: Mapping[str, int], along: str) -> None:
    peaks, starts = _peaks(values)
    marker = "." if len(peaks) <= _MOST_MARKED else ""
    axes.plot(starts + 1, peaks, color=_BLUE, linewidth=1.2, marker=marker, label="demand")
    for (label, limit), style in zip(limits.items(), ("--", ":"), strict=False):
        axes.axhline(limit, color=_RED, linewidth=1, linestyle=style, label=label)
    axes.set_ylim(0, 1.1 * max(1, peaks.max(), *limits.values()))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    _count_along(axes, along)
    _legend_above(axes)
