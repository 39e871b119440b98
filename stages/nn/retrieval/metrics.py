"""The metrics that rank every node for the held-out pairs: mrr, hits@K, recall@K and ndcg@K."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np

from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.memory.disk import DiskArray, Spool, spill
from outcrop.pipeline.ranks.group import ALONE, Ranks
from outcrop.pipeline.stage import Result
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.edge_types import pair_facts
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.node_types import end_types
from outcrop.stages.graph.pair_groups import PairGroups, from_both_ends, group_pairs, index_pairs, ranked_from
from outcrop.stages.graph.pairs import stored_pairs
from outcrop.stages.kernels.device import Device
from outcrop.stages.nn.core.decoder import Decoder
from outcrop.stages.nn.objectives.link_metrics import cutoff, general_name, is_by_source
from outcrop.stages.nn.retrieval.ends import SpilledEnds
from outcrop.stages.nn.retrieval.memory import RankingSizes
from outcrop.stages.nn.retrieval.ranker import NotFiniteError, Ranker, wait_for_others
from outcrop.stages.runtime.program.workload import Weights


def rank_values(metric: str, ranks: np.ndarray) -> np.ndarray:
    """Return a ranking metric for each pair, where that is the only held-out one among those it is ranked with."""
    if metric == "mrr":
        return 1 / ranks
    hits = (ranks <= cutoff(metric)).astype(np.float64)
    return hits / np.log2(1 + ranks) if general_name(metric) == "ndcg@K" else hits


def top_values(metric: str, hits: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """Return each source's recall@K or ndcg@K, from which of its top K are held out, and how many are in all."""
    if general_name(metric) == "recall@K":
        return hits.sum(1) / held_out
    gains = 1 / np.log2(np.arange(hits.shape[1]) + 2)
    return (hits * gains).sum(1) / gains.cumsum()[held_out.clip(max=len(gains)) - 1]


def _sum_and_count(batches: Iterable[np.ndarray]) -> tuple[float, int]:
    """The sum is exact, so it does not depend on how the values are cut."""
    counts: list[int] = []

    def counted(batch: np.ndarray) -> np.ndarray:
        counts.append(len(batch))
        return batch

    return math.fsum(chain.from_iterable(map(counted, batches))), sum(counts)


@dataclass(frozen=True)
class RankingMetric:
    metric: str
    decoder: Decoder
    groups: dict[str, PairGroups]  # by split
    order: DiskArray  # the ingest row of each position of `dst`'s type
    popularity: SpilledEnds
    ranks: Ranks  # which share the queries, and all get the score

    @classmethod
    def prepare(
        cls, tasks: Tasks, graph: Result, decoder: Decoder, metric: str, splits: Sequence[str], ranks: Ranks = ALONE
    ) -> Self:
        """Sort the pairs of those splits that have any. Call this before a session takes the budget."""
        pairs, lists, top = pair_facts(GraphFacts(**graph.facts)), stored_pairs(tasks, graph), is_by_source(metric)
        index, both = partial(index_pairs, tasks, graph=graph, pairs=pairs), partial(from_both_ends, pairs)
        turn = ranked_from(pairs, top)
        filtered = [own for split, own in lists.items() if split == "train" or not top]
        known = index(
            "known pairs", lists=filtered, turn=turn if top else both, distinct=True, by_position=(True, True)
        )
        groups = {}
        for split in filter(lists.__contains__, splits):
            label = f"{split} pairs to rank"
            wanted = index(label, lists=[lists[split]], turn=turn, distinct=top, by_position=(True, not top))
            groups[split] = group_pairs(tasks, label, pairs, wanted, known)
        ends = end_types(graph, decoder.node_types)
        count = partial(
            _popularity, lists.get("train"), [end.cold("order") for end in ends], pairs.undirected, tasks.scratch
        )
        nodes = max(end.facts["nodes"] for end in ends)
        order, *popularity = tasks.run_one(
            "counting training edges", count, fixed=8 * nodes, useful=64 * (nodes + pairs.train)
        )
        return cls(metric, decoder, groups, order, (popularity[0], popularity[1]), ranks)

    def score(self, split: str, device: Device, sizes: RankingSizes, ends: SpilledEnds, weights: Weights) -> float:
        """Return NaN if a score is not finite. `sizes` come from `metric_memory`, and `weights` are on the device."""
        return self._score(self.groups[split], device, sizes, ends, self.decoder, weights)

    def baseline(self, split: str, device: Device, sizes: RankingSizes) -> float:
        """Return the metric where every node scores its number of training edges: the most popular items."""
        decoder = Decoder("dot", *self.decoder.node_types)
        return self._score(self.groups[split], device, sizes, self.popularity, decoder, {})

    def _score(
        self,
        groups: PairGroups,
        device: Device,
        sizes: RankingSizes,
        ends: SpilledEnds,
        decoder: Decoder,
        weights: Weights,
    ) -> float:
        try:
            with Ranker(device, sizes, ends, decoder, weights, self.ranks) as ranker:
                own = _sum_and_count(self._values(ranker, groups))
        except NotFiniteError:
            own = math.nan, 1
        wait_for_others(self.ranks)
        sums, counts = zip(*self.ranks.gather(own), strict=True)
        return math.fsum(sums) / int(sum(counts))

    def _values(self, ranker: Ranker, groups: PairGroups) -> Iterator[np.ndarray]:
        if is_by_source(self.metric):
            tops = ranker.top(groups, cutoff(self.metric), self.order)
            return (top_values(self.metric, ranker.hits(groups, top), top.batch.others.counts) for top in tops)
        return (rank_values(self.metric, ranks) for ranks in ranker.ranks(groups))


def _popularity(
    train: DiskArray | None, orders: Sequence[ColdArray], undirected: bool, folder: Path, room: int
) -> list[DiskArray]:
    """Return the order of `dst`, and then two ends: [edges, 1] for `src` and [1, edges] for `dst`.

    Their product adds the edges of both nodes, so from either end it ranks the other by its own.
    """
    ends = []
    for side, stored in enumerate(orders):
        order = stored.load()
        degrees, spool = np.zeros(len(order), np.uint32), Spool(folder, np.float32, room // 4, (2,))
        for batch in train.batches(room // 64) if train else ():
            np.add.at(degrees, batch[:, side], np.uint32(1))
            if undirected:
                np.add.at(degrees, batch[batch[:, 0] != batch[:, 1], 1 - side], np.uint32(1))
        for low, high in ranges(0, len(order), room // 64):
            rows = np.ones((high - low, 2), np.float32)
            rows[:, side] = degrees[order[low:high]]
            spool.append(rows)
        ends.append(spool.close())
        del degrees
    return [spill(folder, order, room // 2), *ends]
