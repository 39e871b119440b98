"""Split the nodes by a column of times: the earliest train, and the latest test. Equal times stay together."""

from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import numpy as np

from outcrop.pipeline.base.progress import note
from outcrop.pipeline.stage import InputError
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.graph.split_bits import format_time
from outcrop.stages.ingest.nodes.joins import by_node
from outcrop.stages.ingest.nodes.node_keys import SplitByTime
from outcrop.stages.ingest.nodes.node_table import TimeSplit
from outcrop.stages.io.formats.times import as_seconds, unix_seconds

BYTES_PER_NODE = 12  # beyond what any split takes


class _Bounds(NamedTuple):
    """Where each split begins."""

    train: float
    val: float
    test: float


def _seconds(time: float | str) -> float:
    if not isinstance(time, str):
        return float(unix_seconds(np.array([time]))[0])
    parsed = datetime.fromisoformat(time)
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()


def _bounds(keys: SplitByTime, labelled: np.ndarray) -> _Bounds:
    """`labelled` has the times of the labelled nodes, and is sorted here."""
    if not keys.has_shares:
        test = np.inf if keys.test is None else _seconds(keys.test)
        return _Bounds(-np.inf, test if keys.val is None else _seconds(keys.val), test)
    labelled.sort()
    shares = np.cumsum([float(keys.test or 0), float(keys.val or 0), 1 if keys.train is None else keys.train])[::-1]
    starts = (round((1 - share) * len(labelled)) for share in shares)
    return _Bounds(*(-np.inf if at <= 0 else labelled[at] if at < len(labelled) else np.inf for at in starts))


def split_by_time(source: TimeSplit, labels: np.ndarray | None, count: int, room: int) -> np.ndarray:
    table, column, times = source.table, source.column, np.empty(count)
    for first, (cells,) in table.read([column], room // 2):
        place = partial(table.cell_place, column, first)
        times[first : first + len(cells)] = as_seconds(cells, table, place, source.keys.form or "")
    times = by_node(times, table)
    timed = np.isfinite(times)
    if not (counted := timed if labels is None else timed & (labels >= 0)).any():
        raise InputError(f"{table.path}: no labelled node has a time in {table.describe(column)}. Check `split.time`.")
    bounds, split = _bounds(source.keys, times[counted]), np.zeros(count, np.uint8)
    for name, start in bounds._asdict().items():
        split[timed & (times >= start)] = SPLITS[name]
    starts = [f"{name} from {format_time(start)}" for name, start in bounds._asdict().items() if np.isfinite(start)]
    for name in ("train", *(name for name in ("val", "test") if getattr(source.keys, name))):
        if not (counted & (split == SPLITS[name])).any():
            span = f"{format_time(times[counted].min())} to {format_time(times[counted].max())}"
            raise InputError(
                f"{table.path}: no labelled node falls in {name}, as {table.describe(column)} runs from {span}, "
                f"with {' and '.join(starts) or 'no bounds'}. Change `split.val` or `split.test`."
            )
    note(f"split by {table.describe(column)}: {', '.join(starts)}")
    if labels is not None and (without := np.count_nonzero(~timed & (labels >= 0))):
        note(f"{without:,} labelled node(s) have no time, and are in no split")
    return split
