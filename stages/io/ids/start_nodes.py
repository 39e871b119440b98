"""Where each walk, sample or search (an instance) starts. Instance i × repeats + r is repeat r from start i."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.stage import InputError
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.ids.id_lists import listed_rows, stored_nodes
from outcrop.stages.io.ids.node_set import Index, NodeSet


@dataclass(frozen=True)
class Starts:
    listed: DiskArray | None  # ingest rows; None for every node
    count: int  # of instances
    repeats: int

    def rows(self, low: int, high: int) -> np.ndarray:
        places = np.arange(low, high, dtype=np.int32) // self.repeats
        if self.listed is None:
            return places
        return self.listed.read(int(places[0]), int(places[-1]) + 1)[places - places[0]]


def find_starts(
    tasks: Tasks, ids: ColdArray, given: tuple[int | str, ...] | File | None, repeats: int, key: str = "starts"
) -> Starts:
    nodes = stored_nodes(tasks, ids, indexed=given is not None)
    if given is None:
        return Starts(None, nodes.count * repeats, repeats)
    find = partial(_rows_of, nodes, given, key, tasks.scratch)
    listed = tasks.run_one(f"finding {key}", find, fixed=nodes.index_bytes, useful=8 * MIB)
    if not len(listed):
        raise InputError(f"{getattr(given, 'path', given)} lists no node. Give `{key}` some.")
    return Starts(listed, len(listed) * repeats, repeats)


def _rows_of(nodes: NodeSet, given: tuple[int | str, ...] | File, key: str, folder: Path, room: int) -> DiskArray:
    index, spool = Index(nodes), Spool(folder, np.int32, room // 4)
    if isinstance(given, File):
        for rows in listed_rows(given, index, room // 2):
            spool.append(rows)
    else:
        rows = index.find(pa.array(map(str, given), pa.large_string()))
        if rows.min() < 0:
            quoting = ", in quotes if it looks like a number" * (nodes.kind == "text")
            raise InputError(
                f"`{key}` has the unknown node {given[int(rows.argmin())]!r}. Give an id of the graph{quoting}."
            )
        spool.append(rows)
    return spool.close()
