"""Rank all nodes for groups of pairs: a batch of queries stays in memory while the candidates stream past it."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Self, cast

import numpy as np

from outcrop.pipeline.base.signals import heed_signals
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.ranks.group import ALONE, Ranks
from outcrop.stages.graph.pair_groups import PairGroups
from outcrop.stages.kernels.cuda.launcher import Launcher
from outcrop.stages.kernels.device import Device
from outcrop.stages.nn.core.decoder import Decoder
from outcrop.stages.nn.retrieval.cpu_kernels import find_members
from outcrop.stages.nn.retrieval.cpu_scan import CpuScan
from outcrop.stages.nn.retrieval.ends import SpilledEnds
from outcrop.stages.nn.retrieval.gpu_scan import GpuScan
from outcrop.stages.nn.retrieval.memory import RankingSizes
from outcrop.stages.nn.retrieval.queries import Batch, Chunks, batches
from outcrop.stages.nn.retrieval.scan import CandidateScan, Queries, read_heaps
from outcrop.stages.runtime.program.workload import Weights


class NotFiniteError(ArithmeticError):
    """A value is not finite, or is so large that a score might not be."""


class Top(NamedTuple):
    batch: Batch
    rows: np.ndarray  # (queries, k) int32: ingest rows, the best first; -1 once the candidates run out
    scores: np.ndarray


def _any_busy(ranks: Ranks, busy: bool) -> bool:
    """All ranks meet before each chunk of candidates, so that they can be stopped there."""
    heed_signals()
    ranks.stop_if_asked()
    return any(ranks.gather(busy))


def wait_for_others(ranks: Ranks) -> None:
    """Go on meeting the ranks whose `Ranker` has chunks left."""
    while _any_busy(ranks, False):
        pass


class Ranker:
    """A group's candidates are all nodes at the other end, but its known ones and the anchor itself.

    Known nodes are numbered by position, and so are anchors unless `top` is told otherwise. Of several `ranks`, each
    takes an even share of the groups, and calls `wait_for_others` afterwards.
    """

    def __init__(
        self,
        device: Device,
        sizes: RankingSizes,
        ends: SpilledEnds,
        decoder: Decoder,
        weights: Weights,
        ranks: Ranks = ALONE,
    ) -> None:
        self._sizes, self._ends, self._decoder, width = sizes, ends, decoder, ends[0].shape[1]
        self._ranks = ranks
        self._largest = math.sqrt(np.finfo(np.float32).max / (4 * width))
        self._weight, self._bias = (
            self._finite(device.get(device.buffer(weights[name].detach()))) if name else None
            for name in (decoder.weight, decoder.bias)
        )
        self._rows, self._names = Chunks(sizes.chunk, 4 * width), Chunks(sizes.chunk, 4)
        self._checked: set[DiskArray] = set()
        self._scan: CandidateScan = (
            CpuScan(sizes, width) if device.name == "cpu" else GpuScan(cast(Launcher, device), sizes, width)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._scan.close()

    def _share(self, groups: PairGroups) -> range:
        count, rank, size = len(groups.groups) - 1, self._ranks.rank, self._ranks.size
        return range(count * rank // size, count * (rank + 1) // size)

    def _finite(self, values: np.ndarray) -> np.ndarray:
        if not -self._largest <= values.min() <= values.max() <= self._largest:
            raise NotFiniteError
        return values

    def _queries(self, groups: PairGroups, batch: Batch, positions: np.ndarray) -> Queries:
        decoder, vectors = self._decoder, self._rows.gather(self._ends[batch.side], positions)
        weights = vectors[:0]
        if self._weight is not None:
            own = self._weight[batch.relations * bool(decoder.relations)]
            if decoder.rectified:
                weights = own
            else:
                with np.errstate(all="ignore"):
                    vectors *= own
        itself = positions if decoder.source == decoder.target else np.full(len(positions), -1)
        known = batch.known.read(groups.known, self._window)
        return Queries(self._finite(vectors), weights, itself.astype(np.int32), *known)

    @property
    def _window(self) -> int:
        """Return how many entries of lists to read at a time."""
        return self._sizes.chunk * self._ends[0].shape[1]

    def _pass(self, candidates: DiskArray, order: DiskArray | None, advance: Callable[[], None]) -> np.ndarray:
        for low in range(0, len(candidates), self._sizes.chunk):
            _any_busy(self._ranks, True)
            rows = self._rows.read(candidates, low)
            if candidates not in self._checked:
                self._finite(rows)
            self._scan.add(low, rows, self._names.read(order, low) if order else np.empty(0, np.int32))
            advance()
        self._checked.add(candidates)
        return self._scan.finish()

    def ranks(self, groups: PairGroups) -> Iterator[np.ndarray]:
        """Yield the rank of each pair's other end, from 1: the mean of the best and the worst that its ties allow.

        The other ends are by position, and must be among their groups' known nodes. The ranks come in no fixed order.
        """
        most = self._sizes.queries
        for batch in batches(groups, self._share(groups), most, most, self._sizes.listed):
            lows, counts = batch.others
            for low in range(0, int(counts.max()), most):  # only a hub, which is a batch by itself, takes several turns
                piece = batch._replace(
                    others=batch.others._replace(lows=lows + low, counts=(counts - low).clip(0, most))
                )
                yield self._rank(groups, piece)

    def _rank(self, groups: PairGroups, batch: Batch) -> np.ndarray:
        candidates, (bounds, others) = self._ends[1 - batch.side], batch.others.read(groups.others, self._window)
        self._scan.start_ranks(
            self._queries(groups, batch, batch.anchors), bounds, self._rows.gather(candidates, others)
        )
        return 1 + self._pass(candidates, None, lambda: None) / 2

    def top(
        self,
        groups: PairGroups,
        k: int,
        order: DiskArray,
        positions: DiskArray | None = None,
        advance: Callable[[int], None] = lambda _: None,
    ) -> Iterator[Top]:
        """Yield the best k of each group in turn, whose anchor is `src`. `order` has each candidate's ingest row.

        If the anchors are ingest rows, `positions` has the position of each. `advance` hears how many queries have
        passed one more chunk of candidates.
        """
        k, sizes = min(k, len(order)), self._sizes
        for batch in batches(groups, self._share(groups), sizes.queries, sizes.listed, sizes.listed):
            anchors = self._names.gather(positions, batch.anchors) if positions else batch.anchors
            self._scan.start_top(self._queries(groups, batch, anchors), k)
            rows, scores = read_heaps(self._pass(self._ends[1], order, partial(advance, len(anchors))))
            if self._bias is not None:
                scores += self._bias[batch.relations * bool(self._decoder.relations), None]
            yield Top(batch, rows, scores)

    def hits(self, groups: PairGroups, top: Top) -> np.ndarray:
        """Return 1 for each of a top k that is among its group's other ends, which are ingest rows."""
        found = np.empty(top.rows.shape, np.int64)
        find_members(top.rows, *top.batch.others.read(groups.others, self._window), found)
        return found
