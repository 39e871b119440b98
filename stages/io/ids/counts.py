"""Count node ids, and the bytes that an index of them takes."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.store.arrays import ColdArray
from outcrop.stages.io.formats.array import to_arrow
from outcrop.stages.io.formats.cells import is_text
from outcrop.stages.io.ids import hash_table
from outcrop.stages.io.ids.numeric_ids import as_integers


class NodeCount(NamedTuple):
    nodes: int
    index_bytes: int = 0
    finding_bytes: int = 0  # where the ids have to be found among the edges


def count_ids(batches: Iterable[pa.Array], typed: bool = True, as_text: bool = False) -> NodeCount:
    """Count distinct ids. Consecutive integers need no index. Unless the ids are `typed`, text may spell integers."""
    count, text_bytes, first, integers, consecutive = 0, 0, 0, not as_text, True
    for ids in filter(len, batches):
        numbers = as_integers(ids) if integers and not (typed and is_text(ids)) else None
        integers = numbers is not None
        if consecutive and numbers is not None:
            first = first if count else numbers[0].as_py()
            consecutive = np.array_equal(numbers.to_numpy() - first, np.arange(count, count + len(ids)))
        if is_text(ids) or as_text:
            text_bytes += pc.sum(pc.binary_length(ids.cast(pa.large_string()))).as_py()
        count += len(ids)
    return NodeCount(
        count, 0 if integers and consecutive else hash_table.table_bytes(count, max(8 * count, text_bytes))
    )


def count_stored(ids: ColdArray) -> NodeCount:
    return count_ids(to_arrow(batch) for _, batch in ids.batches())
