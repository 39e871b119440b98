"""What a report is made from, and made of. All text here is plain, and is escaped when the page is written."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from outcrop.pipeline.store.result import Result

MOST_CHARTED = 20  # results, the newest; tables list them all


@dataclass(frozen=True)
class Entry:
    name: str  # the stage names that lead to it, or else the one that made it
    label: str  # that, numbered if other results share it
    legend: str  # the label, with the differences that tell it apart
    result: Result
    differences: Mapping[str, str]  # those of its keys, and of its inputs', in which results of its type differ
    cost: Mapping[str, Any]  # empty if none was recorded
    inputs: Mapping[str, str]  # the labels of those that the store has, by the key that names each


@dataclass(frozen=True)
class Table:
    rows: Sequence[Mapping[str, str]]  # by heading


@dataclass(frozen=True)
class Plot:
    """The axis is fitted to the values that lie within `bounds`. The others are marked on its edge."""

    y: str
    series: Mapping[str, tuple[Sequence[float], Sequence[float]]]
    bounds: tuple[float, float] = (-math.inf, math.inf)


@dataclass(frozen=True)
class Lines:
    """Plots that share a legend, in which a series may have a note."""

    x: str
    plots: Sequence[Plot]
    notes: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Bars:
    """Each bar is its parts end to end, with perhaps a limit marked on it."""

    unit: str
    parts: Sequence[str]
    bars: Mapping[str, Sequence[float]]
    limit: str = ""
    limits: Sequence[float] = ()


@dataclass(frozen=True)
class Flow:
    boxes: Mapping[str, tuple[str, Sequence[str]]]  # name -> its second line, and the boxes that lead to it


@dataclass(frozen=True)
class Section:
    title: str
    remark: str
    parts: Sequence[Table | Lines | Bars | Flow]
