"""Find the nodes of one stored graph among those of another, by id."""

from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.pipeline.tasks.stage_tasks import Tasks

if TYPE_CHECKING:
    from outcrop.stages.io.ids.node_set import NodeSet


class Matches(NamedTuple):
    rows: DiskArray  # for each id, its row in the other list, or -1
    missing: int
    example: int | str | None  # the first id that is missing


def match_ids(tasks: Tasks, own: ColdArray, other: ColdArray) -> Matches | None:
    """Return None if the lists are equal, which needs no index."""
    if own.path == other.path or tasks.run_one("comparing ids", partial(_are_equal, own, other), useful=0):
        return None
    tasks.budget.expect("pyarrow", "pandas")
    from outcrop.stages.io.ids.id_lists import stored_nodes

    nodes = stored_nodes(tasks, other)
    find = partial(_find, own, nodes, tasks.scratch)
    return tasks.run_one("matching ids", find, fixed=nodes.index_bytes, useful=MIB)


def _are_equal(own: ColdArray, other: ColdArray, room: int) -> bool:
    pairs = zip_longest(own.batches(), other.batches(), fillvalue=(0, np.empty(0)))
    return all(left.dtype.kind == right.dtype.kind and np.array_equal(left, right) for (_, left), (_, right) in pairs)


def _find(own: ColdArray, nodes: "NodeSet", folder: Path, room: int) -> Matches:
    from outcrop.stages.io.formats.array import to_arrow
    from outcrop.stages.io.ids.node_set import Index

    index, spool, missing, examples = Index(nodes), Spool(folder, np.int32, room // 4), 0, list[int | str]()
    for _, ids in own.batches():
        spool.append(rows := index.find(to_arrow(ids).cast("large_string")))
        missing, examples = missing + int((rows < 0).sum()), examples or ids[rows < 0][:1].tolist()
    return Matches(spool.close(), missing, next(iter(examples), None))
