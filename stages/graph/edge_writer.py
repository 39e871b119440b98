"""Sort edges, and store them as a CSR."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from outcrop.pipeline.memory.disk import DiskArray, joined_batches
from outcrop.pipeline.stage import Context, Facts
from outcrop.pipeline.store.arrays import RawArray
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.pipeline.tasks.task_graph import Delayed, Task
from outcrop.stages.graph.adjacency import EDGES
from outcrop.stages.graph.sort.external_sort import EntrySource, Rules, SortedEntries, sort_entries

Copies = Sequence[tuple[Sequence[DiskArray] | list[Task[DiskArray]], RawArray]]


def add_copies(tasks: Tasks, label: str, pairs: Copies, frees: Sequence[Any] = ()) -> None:
    """Declare the tasks that fill each stored array from spills laid end to end, a chunk to a task."""
    copies = [Delayed(_copy, parts, target, *rows) for parts, target in pairs for rows in target.chunk_ranges()]
    useful = max(2 * target.chunk_rows * target.row_bytes for _, target in pairs)
    tasks.add(label, copies, least=max(4 * target.row_bytes for _, target in pairs), useful=useful, frees=frees)


def copy_joined(tasks: Tasks, label: str, pairs: Copies) -> None:
    add_copies(tasks, label, pairs)
    tasks.wait()


def _copy(parts: Sequence[DiskArray], target: RawArray, low: int, high: int, room: int) -> None:
    starting = dict(zip(accumulate(map(len, parts), initial=0), parts, strict=False))
    if low in starting and target.link(low, starting[low]):
        return
    target.write(low, high, joined_batches(parts, room // max(16, 4 * target.row_bytes), low, high))


def payload_arrays(context: Context, rules: Rules, edges: int, prefix: str = "") -> dict[str, RawArray]:
    """Create the arrays for the features and the types of edges, under the names that a `Segment` has for them."""
    arrays = {}
    if rules.payload and rules.payload.features:
        arrays["features"] = context.draft.raw(f"{prefix}edge_features", (edges, rules.payload.features), np.float32)
    if rules.kinds or (rules.payload and rules.payload.relations):
        arrays["types"] = context.draft.raw(f"{prefix}edge_types", (edges,), np.int32)
    return arrays


def write_edges(
    context: Context,
    sources: Sequence[EntrySource],
    rules: Rules,
    expected: int,
    fixed: int = 0,
    names: Sequence[str] = EDGES,
    rows: int = 0,
) -> Facts:
    """Store entries (row, column, weight) as the three arrays of a CSR, and return what was found in them.

    A payload is stored beside them. `rows` is for a matrix of features, which is not square.
    """
    label = "features" if rows else "edges"
    entries = sort_entries(context.tasks, label, sources, rules, expected=expected, fixed=fixed)
    return write_sorted(context, entries, rules, names, rows)


def write_sorted(
    context: Context, entries: SortedEntries, rules: Rules, names: Sequence[str] = EDGES, rows: int = 0
) -> Facts:
    """Do as `write_edges` does with entries that are in order, and delete those."""
    tasks, draft, nodes, label = context.tasks, context.draft, rows or rules.width, "features" if rows else "edges"
    count = partial(_write_offsets, entries, draft.raw(names[0], (nodes + 1,), np.int64), rules.mirror or rows > 0)
    counted = tasks.add("counting rows", [count], fixed=9 * nodes, useful=32 * len(entries), frees=entries.row_spills)
    pairs = [(entries.columns, draft.raw(names[1], (len(entries),), np.int32))]
    if rules.weighted:
        pairs.append((entries.weights, draft.raw(names[2], (len(entries),), np.float32)))
    for name, target in payload_arrays(context, rules, len(entries)).items():
        pairs.append(([getattr(segment, name) for segment in entries.segments], target))
    add_copies(tasks, f"writing {label}", pairs)
    (isolated,) = tasks.wait(counted)
    entries.delete()
    sizes = np.sum([segment.sizes for segment in entries.segments], axis=0)
    return {
        **({"sizes": sizes.tolist()} if rules.kinds else {}),
        "edges": len(entries),
        "isolated": isolated,
        "self_loops": sum(segment.loops for segment in entries.segments),
        "duplicates": sum(segment.repeats for segment in entries.segments),
    }


def _write_offsets(entries: SortedEntries, target: RawArray, rows_alone: bool, room: int) -> int:
    """Write the offsets, and return how many nodes have no edge in either direction."""
    offsets = entries.offsets(0, len(target) - 1, room)
    target.write(0, len(target), [offsets])
    isolated = offsets[1:] == offsets[:-1]
    for columns in () if rows_alone else joined_batches(entries.columns, room // 32):
        isolated[columns] = False
    return int(np.count_nonzero(isolated))
