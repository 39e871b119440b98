"""Stream the pairs of each split to Parquet or CSV, under the user's ids."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import pyarrow as pa

from outcrop.pipeline.stage import Export, Result
from outcrop.stages.graph.edge_types import RELATION_NAMES
from outcrop.stages.graph.facts import SPLITS, GraphFacts
from outcrop.stages.graph.node_types import node_types
from outcrop.stages.io.export.names import Names
from outcrop.stages.io.export.table_writer import batch_bytes, node_ids, write_table


def write_pairs(result: Result, to: Export) -> None:
    graph = GraphFacts(**result.facts)
    assert graph.pairs
    link, relations = graph.links[graph.pairs.link], graph.pairs.relations

    def batch(split: str, pairs: np.ndarray) -> pa.RecordBatch:
        columns = {"src": pairs[:, 0].copy(), "dst": pairs[:, 1].copy(), "split": pa.repeat(split, len(pairs))}
        return pa.record_batch(columns | ({"relation": pairs[:, 2].astype(np.int64)} if relations else {}))

    def batches(split: str) -> Iterator[pa.RecordBatch]:
        return (batch(split, pairs) for pairs in result.raw(f"pairs_{split}").batches(batch_bytes(to.path) // 32))

    ends = {link.source, link.target}
    ids = {end: node_ids(node_types(result)[end], to, len(ends)) for end in ends}
    names = {"src": ids[link.source], "dst": ids[link.target]}
    if result.has(RELATION_NAMES):
        names["relation"] = Names(result.cold(RELATION_NAMES), to.scratch, to.room // 16)
    write_table(chain.from_iterable(map(batches, SPLITS)), names, to.path)
