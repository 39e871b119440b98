"""Ranks and top k against brute force. Values are small whole numbers where that must be exact, so many scores tie."""

import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.disk import spill
from outcrop.stages.graph.pair_groups import PairGroups
from outcrop.stages.kernels.cpu.device import CpuKernels
from outcrop.stages.nn.core.decoder import Decoder
from outcrop.stages.nn.retrieval.memory import RankingMemory, RankingSizes, Room
from outcrop.stages.nn.retrieval.metrics import rank_values
from outcrop.stages.nn.retrieval.ranker import NotFiniteError, Ranker

GENEROUS, STARVED = RankingSizes(200, 512, 9999, 2, 512), RankingSizes(7, 128, 300, 2, 128)
DECODERS = {
    "dot": Decoder("dot"),
    "bipartite": Decoder("dot", 0, 1),
    "distmult": Decoder("distmult", relations=2),
    "mlp": Decoder("mlp", relations=2),
}
CPU_ONLY = pytest.mark.parametrize("device", ["cpu"], indirect=True)


@dataclass
class Case:
    decoder: Decoder
    ends: list
    weights: dict
    lists: dict  # (anchor, tag) -> (others, known)

    def scores(self, anchor, tag):
        """Return every candidate's score in float64, and which are not struck out."""
        own, others = np.float64(self.ends[tag & 1][anchor]), np.float64(self.ends[1 - tag & 1])
        terms = np.maximum(own + others, 0) if self.decoder.rectified else own * others
        scores = (terms * (self.weights[self.decoder.weight][tag >> 1] if self.decoder.weight else 1)).sum(1)
        left = np.ones(len(others), bool)
        left[self.lists[anchor, tag][1]] = False
        if self.decoder.source == self.decoder.target:
            left[anchor] = False
        return scores + (self.weights[self.decoder.bias][tag >> 1] if self.decoder.bias else 0), left

    def ranks(self):
        for key, (others, _) in self.lists.items():
            scores, left = self.scores(*key)
            yield from (1 + ((scores[left] > mark).sum() + (scores[left] >= mark).sum()) / 2 for mark in scores[others])

    def groups(self, folder):
        """Between the known lists lie entries of other groups, as in an index of all edges."""
        tags, table, others, known = max(1, 2 * self.decoder.relations), [], [], []
        for (anchor, tag), (own, struck) in sorted(self.lists.items()):
            known += [0] * (anchor % 3)
            table.append([anchor * tags + tag, len(others), len(known), len(known) + len(struck)])
            others += list(own)
            known += list(struck)
        arrays = np.int64([*table, [1 << 60, len(others), len(known), len(known)]]), np.int32(others), np.int32(known)
        return PairGroups(*(spill(folder, each, MIB) for each in arrays), tags)

    def ranker(self, folder, device, sizes):
        if device.name != "cpu":
            sizes = sizes._replace(tile=sizes.tile * (70 if sizes.queries > 70 else 5))
        ends = [spill(folder, each, MIB) for each in self.ends[: 1 if self.ends[0] is self.ends[1] else 2]]
        weights = {name: device.place(torch.from_numpy(each)) for name, each in self.weights.items()}
        return Ranker(device, sizes, (ends[0], ends[-1]), self.decoder, weights)


def make_case(decoder, *, sources_only=False, whole=True, nodes=290, width=19, queries=24):
    """Every fifth row is zero, and every row is there several times. One query knows all nodes but three."""
    rng = np.random.default_rng(1)

    def draw(*shape):
        return np.float32(rng.integers(-2, 3, shape) if whole else rng.normal(size=shape))

    def end(count):
        return draw(60, width)[rng.integers(0, 60, count)] * np.float32(np.arange(count) % 5 > 0)[:, None]

    ends = [end(nodes)] * 2
    if decoder.rectified or decoder.target:
        ends[0] = end(90 if decoder.target else nodes)
    shapes = {decoder.weight: (decoder.rows, width), decoder.bias: (decoder.rows,)}
    lists = {}
    for number in range(queries):
        tag = int(rng.integers(2 * decoder.relations)) & ~int(sources_only) if decoder.relations else 0
        known = np.sort(rng.choice(nodes, nodes - 3 if number == 5 else rng.integers(1, 9), replace=False))
        lists[int(rng.integers(len(ends[0]))), tag] = np.sort(rng.choice(known, 20 if number == 7 else 2)), known
    return Case(decoder, ends, {name: draw(*shape) for name, shape in shapes.items() if name}, lists)


def found_ranks(case, folder, device, sizes):
    with case.ranker(folder, device, sizes) as ranker:
        return sorted(np.concatenate(list(ranker.ranks(case.groups(folder)))))


def check_top(case, folder, device, sizes, k):
    order = np.random.default_rng(2).permutation(len(case.ends[1])).astype(np.int32)
    with case.ranker(folder, device, sizes) as ranker:
        tops = list(ranker.top(case.groups(folder), k, spill(folder, order, MIB)))
    rows, scores = (np.concatenate([top[column] for top in tops]) for column in (1, 2))
    assert rows.shape == (len(case.lists), min(k, len(order)))
    for key, own, own_scores in zip(sorted(case.lists), rows, scores, strict=True):
        expected, left = case.scores(*key)
        best = [each for each in np.lexsort((order, -expected)) if left[each]][:k]
        assert own.tolist() == order[best].tolist() + [-1] * (len(own) - len(best))
        np.testing.assert_allclose(own_scores[: len(best)], expected[best], rtol=1e-5, atol=1e-5)
    return scores


@pytest.mark.parametrize("name", DECODERS)
def test_ranks_and_top_k_are_brute_forces_at_any_budget(device, tmp_path, name):
    """The second case is not of whole numbers, so its equal rows tie only if every tile rounds alike."""
    for sizes, whole in ((GENEROUS, True), (STARVED, False)):
        case = make_case(DECODERS[name], whole=whole)
        assert found_ranks(case, tmp_path, device, sizes) == sorted(case.ranks())
        check_top(make_case(DECODERS[name], sources_only=True, whole=whole, queries=9), tmp_path, device, sizes, 4)


def test_several_blocks_of_queries_and_more_places_than_candidates(device, tmp_path):
    case = make_case(DECODERS["dot"], width=1, queries=110)
    assert len(case.lists) > 70
    assert found_ranks(case, tmp_path, device, GENEROUS) == sorted(case.ranks())
    check_top(case, tmp_path, device, GENEROUS, 1)
    check_top(make_case(DECODERS["dot"], nodes=40, queries=6), tmp_path, device, STARVED, 1000)


def test_a_line_of_many_segments(device, tmp_path):
    case, sizes = make_case(DECODERS["dot"], nodes=4500, width=3, queries=2), RankingSizes(2, 4608, 99, 1, 2048)
    assert found_ranks(case, tmp_path, device, sizes) == sorted(case.ranks())
    check_top(case, tmp_path, device, sizes, 3)


@pytest.mark.parametrize("name", ["distmult", "mlp"])
def test_scores_have_the_same_bits_on_any_device_at_any_budget(device, tmp_path, name):
    case = make_case(DECODERS[name], sources_only=True, whole=False, queries=4)
    expected = check_top(case, tmp_path, CpuKernels(), GENEROUS, 4)
    np.testing.assert_array_equal(check_top(case, tmp_path, device, STARVED, 4), expected)


@CPU_ONLY
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e30])
@pytest.mark.parametrize("place", ["ends", "decoder.lin_out.weight", "decoder.lin_out.bias"])
def test_what_is_not_finite_is_not_ranked(device, tmp_path, place, value):
    case = make_case(DECODERS["mlp"])
    (case.ends[1] if place == "ends" else case.weights[place])[-1] = value
    with pytest.raises(NotFiniteError):
        found_ranks(case, tmp_path, device, STARVED)


@pytest.mark.parametrize("k", [0, 50])
def test_it_holds_no_more_than_its_least_room(device, tmp_path, k):
    on_gpu = device.name != "cpu"
    nodes, width, queries = (700, 200, 8) if on_gpu else (6000, 64, 900)
    case = make_case(DECODERS["mlp"], sources_only=True, nodes=nodes, width=width, queries=queries)
    memory = RankingMemory(nodes, width, queries, 10 * queries + nodes, k, 2, on_gpu)
    groups, order = case.groups(tmp_path), spill(tmp_path, np.arange(nodes, dtype=np.int32), MIB)
    ends = tuple(spill(tmp_path, each, MIB) for each in case.ends)
    weights = {name: device.place(torch.from_numpy(each)) for name, each in case.weights.items()}
    sizes, before = memory.sizes(memory.least), device.peak_bytes()
    assert sizes != memory.sizes(memory.useful) == memory.sizes(Room(1 << 40, 1 << 40))
    tracemalloc.start()
    with Ranker(device, sizes, ends, case.decoder, weights) as ranker:
        for each in ranker.top(groups, k, order) if k else ranker.ranks(groups):
            assert len(ranker.hits(groups, each) if k else each)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= memory.least.host
    assert device.peak_bytes() - before <= memory.least.device


OGB = {"hits@1": 0.0, "hits@3": 0.075, "hits@10": 0.15, "mrr": 0.07189728}


def ogb_case():
    """Each pair has 59 candidates: all but its own `dst`."""
    users, items = (np.float32(np.arange(3 * count).reshape(count, 3) ** 2 % 101 % 5 - 2) for count in (40, 60))
    return Case(DECODERS["bipartite"], [users, items], {}, {(user, 0): ([user * 7 % 11],) * 2 for user in range(40)})


@CPU_ONLY
def test_mrr_and_hits_are_those_of_ogbs_evaluator(device, tmp_path):
    """The figures are the means of what `Evaluator("ogbl-citation2")` of ogb 1.3.6 gives for the same scores."""
    ranks = np.array(found_ranks(ogb_case(), tmp_path, device, STARVED))
    assert (ranks % 1).any()
    assert {metric: rank_values(metric, ranks).mean() for metric in OGB} == pytest.approx(OGB, rel=1e-6)
