"""What a device does for a batch of queries, as all candidates stream past in order of position.

A query's best candidates are a heap of keys with the least on top. A key is a score's bits, in an order that sorts as
the numbers do, and then LAST_ROW minus the candidate's ingest row, so that the earlier row wins a tie.
"""

from typing import NamedTuple, Protocol

import numpy as np

LAST_ROW = 0x7FFFFFFF
NO_KEY = -0x7F800001 << 32  # that of -inf


class Queries(NamedTuple):
    """Query q scores a row z as Σ vectors[q] · z, or if there are weights as Σ weights[q] · relu(vectors[q] + z)."""

    vectors: np.ndarray  # (queries, width) float32
    weights: np.ndarray  # the same, or no rows
    own: np.ndarray  # int32: the position of the node itself, which is no candidate; or -1
    starts: np.ndarray  # (queries + 1,) int64: of each query's part of `known`
    known: np.ndarray  # int32: further positions that are no candidates, ascending for each query


class CandidateScan(Protocol):
    def start_top(self, queries: Queries, k: int) -> None:
        """`finish` will return the heaps, as (queries, k) int64."""

    def start_ranks(self, queries: Queries, bounds: np.ndarray, rows: np.ndarray) -> None:
        """Query q is to rank rows[bounds[q] : bounds[q + 1]], of which it has at least one.

        `finish` will return, for each row, the candidates that score higher plus those that score at least as high.
        """

    def add(self, first: int, rows: np.ndarray, names: np.ndarray) -> None:
        """Start on the candidates from position `first` on, whose ingest rows are `names` if a top k is wanted.

        The arrays may be in use until the next call returns.
        """

    def finish(self) -> np.ndarray: ...

    def close(self) -> None: ...


def read_heaps(heaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ingest rows and the scores, the best first. Where candidates ran out, they are -1 and -inf."""
    heaps.sort(1)
    keys = heaps[:, ::-1]
    rows, bits = (LAST_ROW - (keys & LAST_ROW)).astype(np.int32), (keys >> 32).astype(np.int32)
    rows[keys == NO_KEY] = -1
    return rows, (bits ^ (bits >> 31 & LAST_ROW)).view(np.float32)
