"""mrr, hits@K, recall@K and ndcg@K on split graphs, against their definitions. Whole scores make many ties."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ranked_graphs import KINDS, linked_graph

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.disk import spill
from outcrop.stages.nn.core.decoder import Decoder
from outcrop.stages.nn.retrieval.memory import metric_memory
from outcrop.stages.nn.retrieval.metrics import RankingMetric

pytestmark = pytest.mark.parametrize("device", ["cpu"], indirect=True)


def by_definition(graph, metric, split, score):
    """score(node, relation, side) gives every node at the other end, where `node` is `dst` if `side` is 1."""
    kind, _, k = metric.partition("@")
    held, values = graph.pairs[split], []

    def candidates(scores, known, node, relation):
        struck = {other for own, other, r in known if (own, r) == (node, relation)} | (
            {node} if graph.one_type else set()
        )
        return [each for each in range(len(scores)) if each not in struck]

    if kind in ("recall", "ndcg"):
        held, known = graph.both_ways(split), graph.both_ways("train")
        for node, relation in {(src, r) for src, _, r in held}:
            scores, true = score(node, relation, 0), {dst for src, dst, r in held if (src, r) == (node, relation)}
            top = sorted(candidates(scores, known, node, relation), key=lambda each: -scores[each])[: int(k)]
            gain = sum(1 / np.log2(rank + 2) for rank, each in enumerate(top) if each in true)
            best = sum(1 / np.log2(rank + 2) for rank in range(min(int(k), len(true))))
            values.append(gain / best if kind == "ndcg" else len(true & set(top)) / len(true))
        return np.mean(values)
    known = graph.both_ways("train", "val", "test")
    known = known, {(dst, src, r) for src, dst, r in known}
    for *ends, relation in held:
        for side in (0, 1) if graph.facts.pairs.relations else (0,):
            scores = score(ends[side], relation, side)
            others, own = scores[candidates(scores, known[side], ends[side], relation)], scores[ends[1 - side]]
            rank = 1 + ((others > own).sum() + (others >= own).sum()) / 2
            values.append(1 / rank if kind == "mrr" else rank <= int(k))
    return np.mean(values)


@pytest.mark.parametrize("metrics", [("mrr", "hits@5"), ("recall@7", "ndcg@3", "ndcg@500")], ids=["ranks", "top"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_metric_and_its_baseline_follow_their_definition(
    tmp_path_factory, tmp_path, make_tasks, device, kind, metrics
):
    graph, rng = linked_graph(kind, tmp_path_factory.getbasetemp()), np.random.default_rng(0)
    facts, link = graph.facts, graph.facts.links[graph.facts.pairs.link]
    decoder = Decoder("distmult", link.source, link.target, facts.pairs.relations)
    rows = [np.float32(rng.integers(-2, 3, (len(order), 3))) for order in graph.orders]
    weight, degrees = np.float32(rng.integers(-2, 3, (decoder.rows, 3))), [np.zeros(len(each)) for each in rows]
    for pair in graph.both_ways("train"):
        for side in (0, 1):
            degrees[side][pair[side]] += 1
    ends = tuple(spill(tmp_path, each[order], MIB) for each, order in zip(rows, graph.orders, strict=True))
    prepared = RankingMetric.prepare(make_tasks(8 * MIB), graph.result, decoder, metrics[0], ["val", "test"])
    for metric, split in zip(metrics, ("val", "test", "test"), strict=False):
        ranking, memory = replace(prepared, metric=metric), metric_memory(facts, metric, 3, 2, False)
        sizes, weights = memory.sizes(memory.useful), {decoder.weight: torch.from_numpy(weight)}
        found = ranking.score(split, device, sizes, ends, weights)
        assert found == pytest.approx(
            by_definition(graph, metric, split, lambda node, r, side: rows[1 - side] @ (rows[side][node] * weight[r]))
        )
        assert found > 0
        assert (
            ranking.score(split, device, sizes._replace(queries=5, listed=max(map(len, rows))), ends, weights) == found
        )
        popular = by_definition(graph, metric, split, lambda node, r, side: degrees[1 - side])
        assert ranking.baseline(split, device, sizes) == pytest.approx(popular)
    assert np.isnan(ranking.score("val", device, sizes, ends, {decoder.weight: torch.from_numpy(weight) / 0}))
