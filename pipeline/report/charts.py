"""Plots and flows as SVG, by Matplotlib. Text stays text, so the browser's fonts show it and none is read as maths.

Legends and bars are in `page.html`, where long names can wrap.
"""

import io
import warnings
from collections import Counter
from collections.abc import Mapping
from itertools import cycle, product
from textwrap import shorten
from typing import NamedTuple

import matplotlib.style
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from outcrop.pipeline.base.sizes import ceil_div
from outcrop.pipeline.stage.report_content import Flow, Lines, Plot

PLOT_INCHES = 4.8, 3.0  # two fit side by side on a laptop, and one stays legible on a phone
FLAT = 50  # an axis is logarithmic if half of some series would lie within 1/FLAT of its height from zero
MOST_MARKS = 20  # on a series
STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
}


class Look(NamedTuple):
    dashes: str  # a word that Matplotlib and CSS share
    colour: str


def looks(chart: Lines) -> dict[str, Look]:
    """Give each series one look, in all the plots and in the legend."""
    names = dict.fromkeys(name for plot in chart.plots for name in plot.series)
    choices = product(("solid", "dashed", "dotted"), map(to_hex, map(colormaps["tab10"], range(10))))
    return {name: Look(*look) for name, look in zip(names, cycle(choices), strict=False)}


def _short(text: str, most: int) -> str:
    """Keep both ends, where names tend to differ."""
    text = shorten(text, 1 << 20)
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-most // 2 :]}"


def _axes(width: float, height: float) -> Axes:
    return Figure((width, height), layout="constrained").subplots()


def _fit(axes: Axes, plot: Plot) -> None:
    low, high = plot.bounds
    series = (np.array(y, float) for _, y in plot.series.values())
    if not (inside := [own for y in series if len(own := y[np.isfinite(y) & (low <= y) & (y <= high)])]):
        return
    least, most = min(map(np.min, inside)), max(map(np.max, inside))
    if least > 0 and most > FLAT * min(map(np.median, inside)):
        axes.set_yscale("log")
        axes.yaxis.set(major_locator=LogLocator(numticks=7), minor_locator=NullLocator(), major_formatter="{x:g}")
    axes.update_datalim([(0, least), (0, most)], updatex=False)
    axes.autoscale_view(scalex=False)
    axes.set_ylim(axes.get_ylim())


def _plot(plot: Plot, x_name: str, looks: Mapping[str, Look]) -> Axes:
    _fit(axes := _axes(*PLOT_INCHES), plot)
    low, high = axes.get_ylim()
    for name, (x, y) in plot.series.items():
        (dashes, colour), places, values = looks[name], np.array(x), np.array(y, float)
        near = values.clip(low - 100 * (high - low), high + 100 * (high - low))  # a browser drops far-flung lines
        axes.plot(places, near, ls=dashes, color=colour, marker="." * (len(x) <= MOST_MARKS), linewidth=1.3)
        for beyond, edge, marker in ((values > high, high, "^"), (values < low, low, "v")):
            if len(marked := places[beyond]):
                marked = marked[:: ceil_div(len(marked), MOST_MARKS)]
                axes.plot(marked, np.full(len(marked), edge), marker, color=colour, markersize=4, clip_on=False)
    axes.set(xlabel=x_name, ylabel=_short(plot.y, 36))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.grid(alpha=0.3)
    return axes


def _flow(chart: Flow) -> Axes:
    places, filled = dict[str, tuple[int, int]](), Counter[int]()
    for name, (_, before) in chart.boxes.items():
        column = max((places[each][0] + 1 for each in before if each in places), default=0)
        places[name] = column, filled[column]
        filled[column] += 1
    rows = max(filled.values())
    axes = _axes(1.85 * len(filled), 0.5 + 0.7 * rows)
    axes.set(xlim=(-0.5, len(filled) - 0.5), ylim=(rows - 0.3, -0.7))
    axes.set_axis_off()
    box = {"boxstyle": "round,pad=0.5", "facecolor": "#e8f0f8", "edgecolor": "#1f77b4"}
    arrow = {"arrowstyle": "-|>", "color": "#555"}
    texts = {
        name: axes.text(*places[name], f"{_short(name, 18)}\n{_short(line, 18)}", ha="center", va="center", bbox=box)
        for name, (line, _) in chart.boxes.items()
    }
    for name, (_, before) in chart.boxes.items():
        for other in dict.fromkeys(before):
            if (apart := places[name][0] - places[other][0]) > 0:
                ends = {"patchA": texts[other].get_bbox_patch(), "patchB": texts[name].get_bbox_patch()}
                bend = {"connectionstyle": f"arc3,rad={-0.45 / apart * (apart > 1)}"}
                axes.annotate("", places[name], places[other], arrowprops=arrow | bend | ends)
    return axes


def _svg(axes: Axes) -> str:
    text, unset = io.StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.canvas.print_figure(text, format="svg", metadata=unset)
    return text.getvalue()[text.getvalue().index("<svg") :]


def svg(chart: Lines | Flow) -> str:
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # they concern its own fonts
        if isinstance(chart, Flow):
            return _svg(_flow(chart))
        return "".join(_svg(_plot(plot, chart.x, looks(chart))) for plot in chart.plots)
