"""Match a factor's nodes to those of the result, which it may list in another order."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.stage import Context
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.stages.multiply.chain import Chain

if TYPE_CHECKING:
    from outcrop.stages.io.ids.node_set import NodeSet


def align(chain: Chain, key: str, context: Context) -> DiskArray | None:
    """Return the result's row for each of the factor's, or None if they are the same."""
    tasks, (own, base) = context.tasks, (context.inputs[each].cold("ids") for each in (key, chain.base))
    if own.path == base.path or tasks.run_one("comparing ids", partial(_are_equal, own, base), useful=0):
        return None
    tasks.budget.expect("pyarrow", "pandas")
    from outcrop.stages.io.ids.id_lists import stored_nodes

    nodes = stored_nodes(tasks, base)
    rows, missing = tasks.run_one(
        "matching ids", partial(_rows_of, own, nodes, tasks.scratch), fixed=nodes.index_bytes, useful=MIB
    )
    if missing:
        raise chain.other_nodes(key, f"the other lacks {missing[0]!r}")
    return rows


def _are_equal(own: ColdArray, base: ColdArray, room: int) -> bool:
    pairs = zip(own.batches(), base.batches(), strict=False)
    return all(left.dtype.kind == right.dtype.kind and np.array_equal(left, right) for (_, left), (_, right) in pairs)


def _rows_of(own: ColdArray, nodes: NodeSet, folder: Path, room: int) -> tuple[DiskArray, list[int | str]]:
    """Return the rows, and the first id that has none."""
    from outcrop.stages.io.formats.array import to_arrow
    from outcrop.stages.io.ids.node_set import Index

    index, spool = Index(nodes), Spool(folder, np.int32, room // 4)
    for _, ids in own.batches():
        spool.append(rows := index.find(to_arrow(ids).cast("large_string")))
        if rows.min() < 0:
            return spool.close(), ids[rows < 0][:1].tolist()
    return spool.close(), []
