"""What a report is made from, and made of. All text here is plain, and is escaped when the page is written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from outcrop.pipeline.store.result import Result

MOST_CHARTED = 20  # results, the newest; tables list them all


@dataclass(frozen=True)
class Entry:
    name: str  # the stage names that lead to it, or else the one that made it
    label: str  # that, numbered if other results share it
    result: Result
    differences: Mapping[str, str]  # those of its keys, and of its inputs', in which results of its type differ
    cost: Mapping[str, Any]  # empty if none was recorded


@dataclass(frozen=True)
class Table:
    rows: Sequence[Mapping[str, str]]  # by heading


@dataclass(frozen=True)
class Lines:
    x: str
    y: str
    series: Mapping[str, tuple[Sequence[float], Sequence[float]]]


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
