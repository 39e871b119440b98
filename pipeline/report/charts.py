"""Charts as SVG, by Matplotlib. Text stays text there, so the browser's fonts show it and nothing is read as maths."""

import io
import warnings
from collections import Counter
from itertools import cycle, product
from textwrap import shorten

import matplotlib.style
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from outcrop.pipeline.stage.report_content import Bars, Flow, Lines

WIDTH = 9.5  # inches
STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "font.size": 9,
}


def _short(text: str, most: int = 48) -> str:
    """Keep both ends, where names tend to differ."""
    text = shorten(text, 1 << 20)
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-most // 2 :]}"


def _axes(height: float, width: float = WIDTH) -> Axes:
    return Figure((width, height), layout="constrained").subplots()


def _lines(chart: Lines) -> Axes:
    axes = _axes(max(3.2, 0.5 + 0.2 * len(chart.series)))
    looks = cycle(product(("-", "--"), map(colormaps["tab10"], range(10))))
    lines = [
        axes.plot(x, y, dashes, color=colour, marker="." if len(x) <= 20 else "", linewidth=1.3)[0]
        for (x, y), (dashes, colour) in zip(chart.series.values(), looks, strict=False)
    ]
    axes.set(xlabel=chart.x, ylabel=chart.y)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    legend = axes.figure.legend(lines, ["?"] * len(lines), loc="outside right upper")
    for text, label in zip(legend.texts, chart.series, strict=True):
        text.set_text(_short(label))  # given directly, a label that starts with an underscore would be dropped
    return axes


def _bars(chart: Bars) -> Axes:
    axes, places = _axes(1 + 0.26 * len(chart.bars)), range(len(chart.bars))
    values = np.array(list(chart.bars.values()))
    for name, part, ends in zip(chart.parts, values.T, values.cumsum(1).T, strict=True):
        bars = axes.barh(places, part, left=ends - part, label=name)
    axes.bar_label(bars, [f"{total:,.0f}" if total >= 100 else f"{total:.3g}" for total in values.sum(1)], padding=3)
    if chart.limits:
        axes.plot(chart.limits, places, "|", color="black", markersize=14, markeredgewidth=2, label=chart.limit)
    axes.set_yticks(places, list(map(_short, chart.bars)))
    axes.set(xlabel=chart.unit, ylim=(len(places) - 0.4, -0.6))
    axes.set_xlim(0, 1.1 * max(values.sum(1).max(), *chart.limits, 1e-9))
    axes.figure.legend(loc="outside upper right", ncols=3)
    return axes


def _flow(chart: Flow) -> Axes:
    places, filled = dict[str, tuple[int, int]](), Counter[int]()
    for name, (_, before) in chart.boxes.items():
        column = max((places[each][0] + 1 for each in before if each in places), default=0)
        places[name] = column, filled[column]
        filled[column] += 1
    rows = max(filled.values())
    axes = _axes(0.5 + 0.7 * rows, 1.85 * len(filled))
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


def svg(chart: Lines | Bars | Flow) -> str:
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # they concern its own fonts
        axes = _lines(chart) if isinstance(chart, Lines) else _bars(chart) if isinstance(chart, Bars) else _flow(chart)
        text, unset = io.StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
        axes.figure.canvas.print_figure(text, format="svg", metadata=unset)
    return text.getvalue()[text.getvalue().index("<svg") :]
