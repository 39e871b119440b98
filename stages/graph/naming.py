"""The user's id for each ingest row, on the way out to a table."""

import numpy as np
import pyarrow as pa

from outcrop.pipeline.store.result import Result
from outcrop.stages.ingest.formats.array import to_arrow


class Ids:
    """Text is held with 64-bit offsets, and given out as plain strings."""

    def __init__(self, result: Result) -> None:
        batches = (to_arrow(batch) for _, batch in result.cold("ids").batches())
        parts = [batch.cast(pa.large_string()) if batch.type == pa.string() else batch for batch in batches]
        self._all = pa.concat_arrays(parts)
        self.each = self._all.nbytes // len(self._all)  # bytes, on average

    def of(self, rows: np.ndarray) -> pa.Array:
        found = self._all.take(rows)
        return found.cast(pa.string()) if found.type == pa.large_string() else found
