"""Stream walks or subgraphs to Parquet or CSV, under the user's ids and the names of the types."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import cast

import numpy as np
import pyarrow as pa

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.stage import Export, Result
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.stages.io.export.names import Names
from outcrop.stages.io.export.table_writer import WORKING_BYTES, batch_bytes, in_runs, write_table
from outcrop.stages.runtime.sampler.subgraph_sampler import HOP, INSTANCE, NODE

TEXT = np.dtypes.StringDType()


@dataclass(frozen=True)
class _JointIds:
    """The ids of all node types, one after the other. A column has one type, so if they differ, all become text."""

    parts: list[ColdArray]

    def batches(self) -> Iterator[tuple[int, np.ndarray]]:
        firsts = (next(part.batches(), None) for part in self.parts)
        mixed, row = len({first[1].dtype for first in firsts if first}) > 1, 0
        for part in self.parts:
            for _, batch in part.batches():
                yield row, batch.astype(TEXT) if mixed else batch
                row += len(batch)


def write_samples(result: Result, to: Export) -> None:
    def listed(fact: str) -> Names:
        (array := ColdArray(to.scratch / fact)).save(np.array(result.facts[fact], TEXT))
        return Names(array, to.scratch, MIB)

    types = [result.member(name, {}) for name in result.facts.get("types", ())]
    joint = cast(ColdArray, _JointIds([each.cold("ids") for each in types or [result]]))
    ids = Names(joint, to.scratch, to.room - min(to.room // 2, WORKING_BYTES))
    names = dict.fromkeys(("walk", "sources", "src", "dst"), ids)
    if types:
        names |= dict.fromkeys(("types", "src_type", "dst_type"), listed("types"))
    if "links" in result.facts:
        names |= dict.fromkeys(("edge_type", "relation"), listed("links"))
    size = batch_bytes(to.path) // (16 if types else 8)
    write_table((_walks if result.facts["kind"] == "walk" else _edges)(result, size), names, to.path)


def _types(result: Result, rows: np.ndarray) -> np.ndarray:
    return np.searchsorted(result.facts["firsts"], rows, "right") - 1


def _walks(result: Result, size: int) -> Iterator[pa.RecordBatch]:
    walks, nodes = result.raw("walks"), result.facts["length"] + 1

    def lists(rows: np.ndarray) -> pa.Array:
        present = rows >= 0
        return pa.ListArray.from_arrays(np.append(0, present.sum(1).cumsum()).astype(np.int32), rows[present])

    for rows in walks.batches(max(1, size // walks.shape[1])):
        more = {"sources": lists(rows[:, nodes:])} if rows.shape[1] > nodes else {}
        if "types" in result.facts:
            more["types"] = lists(_types(result, rows))
        yield pa.record_batch({"walk": lists(rows[:, :nodes]), **more})


def _edges(result: Result, size: int) -> Iterator[pa.RecordBatch]:
    def batch(runs: np.ndarray, found: np.ndarray) -> pa.RecordBatch:
        columns = {"instance": runs[:, INSTANCE].astype(np.int64), "hop": runs[:, HOP].astype(np.int64)}
        columns |= {"src": found, "dst": runs[:, NODE]}
        if "types" in result.facts:
            columns |= {"src_type": _types(result, found), "dst_type": _types(result, runs[:, NODE])}
        if "links" in result.facts:
            columns["edge_type" if "types" in result.facts else "relation"] = runs[:, NODE + 1]
        return pa.record_batch(columns)

    runs = result.raw("runs")
    yield batch(np.empty((0, runs.shape[1]), np.int32), np.empty(0, np.int32))
    yield from starmap(batch, in_runs(runs, result.raw("sources"), size))
