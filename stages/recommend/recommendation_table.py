"""Stream recommendations to Parquet or CSV, under the user's ids."""

from itertools import chain, starmap

import pyarrow as pa

from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.stage import Export, Result
from outcrop.stages.io.export.table_writer import batch_bytes, node_ids, write_table
from outcrop.stages.recommend.found_rows import COLUMNS


def write_recommendations(result: Result, to: Export) -> None:
    arrays, types = {name: result.raw(name) for name in COLUMNS}, result.facts["types"]
    ids = {name: node_ids(result.member(name, {}) if name else result, to, len(set(types))) for name in set(types)}

    def batch(low: int, high: int) -> pa.RecordBatch:
        return pa.record_batch({name: array.read(low, high) for name, array in arrays.items()})

    spans = chain([(0, 0)], ranges(0, len(arrays["src"]), batch_bytes(to.path) // 32))
    write_table(starmap(batch, spans), {"src": ids[types[0]], "dst": ids[types[1]]}, to.path)
