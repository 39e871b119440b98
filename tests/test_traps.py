"""The mistakes that training on partitions invites. Each is put in, and the comparison with PyG must then fail."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import awkward_graph
from matching import check_matches_pyg, check_user_model

from outcrop.stages.nn.lowering import attention, batch_norm, norms
from outcrop.stages.nn.traced import segment_steps
from outcrop.stages.runtime.scan import host_graph, scales
from outcrop.stages.runtime.schedules import cache, chunks, regather

MODELS = {
    "user": lambda *given: check_user_model(*given, {}, layers=["gcn", "edge mlp"], parts=3),
    "gat": lambda *given: check_matches_pyg(*given, {"name": "gat", "dropout": 0.5}, {}, parts=3),
    "gcn": lambda *given: check_matches_pyg(*given, {"name": "gcn", "norm": "batch"}, {}, parts=3),
}


def stale_after_an_eviction(patch):
    wait, first_seen = cache.Cache._wait, {}

    def stale(self, entries):
        wait(self, entries)
        for each in entries:
            for record in each.records:
                key = id(self._needs), each.block, len(record.data)
                record.data[:] = first_seen.setdefault(key, record.data.copy())

    patch(cache.Cache, "_wait", stale)


def another_mask_for_halo_copies(patch):
    def subgraph(own, edges, arrays, places, names, *rows, make=chunks.Subgraph):
        names = (names + 1).index_copy(0, places[:own], names[places[:own]])
        return make(own, edges, arrays, places, names, *rows)

    patch(chunks, "Subgraph", subgraph)


def another_mask_when_recomputing(patch):
    def run(self, work, step, *rest, run=regather.RegatherSchedule.run):
        run(self, replace(work, run=replace(work.run, seed=len(step.inputs) - 1, _keys={})), step, *rest)

    def add(self, *rest, add=attention.Attend.add, **named):
        add(replace(self, stream=self.stream - 9 * self.transposed), *rest, **named)

    patch(regather.RegatherSchedule, "run", run)
    patch(attention.Attend, "add", add)


def reversed_edges(patch):
    def tiles(result, side, *rest, make=host_graph.Tiles):
        return make(result, "in" if side == "out" else "out", *rest)

    patch(host_graph, "Tiles", tiles)


def degrees_within_a_partition(patch):
    def add_degrees(edges, own, apart, degrees, loops, add=scales.add_degrees):
        spans, narrow, wide, counts, values, first = edges
        inside = np.isin(first + (wide if len(wide) else narrow), own)
        values = np.float32(inside * (values if len(values) else 1))
        add((spans, narrow, wide, counts, values, first), own, apart, degrees, loops)

    patch(scales, "add_degrees", add_degrees)


def statistics_within_a_partition(patch):
    def named(self, block, x, out, standardize=norms.BatchNorm._standardize):
        if block.sums:
            block.sums = block.sums | {self._moments: batch_norm.moments_of(x)}
        return standardize(self, block, x, out)

    def traced(self, block, result):
        block.sums[self.output].copy_(result.reshape(1, -1))

    patch(norms.BatchNorm, "_standardize", named)
    patch(segment_steps.Job, "_add_up", traced)


@pytest.fixture
def files(tmp_path, starved):
    return awkward_graph(tmp_path, nodes=1500, edges=3000)


@pytest.mark.parametrize("name", MODELS)
def test_with_no_trap(tmp_path, files, name):
    metrics = MODELS[name](tmp_path, files)
    assert name == "gcn" or metrics["cache_misses"] > metrics["cache_hits"] / 50 > 0


@pytest.mark.parametrize(
    ("trap", "name"),
    [
        (stale_after_an_eviction, "user"),
        (stale_after_an_eviction, "gat"),
        (another_mask_for_halo_copies, "user"),
        (another_mask_when_recomputing, "user"),
        (another_mask_when_recomputing, "gat"),
        (reversed_edges, "user"),
        (reversed_edges, "gat"),
        (degrees_within_a_partition, "user"),
        (degrees_within_a_partition, "gcn"),
        (statistics_within_a_partition, "user"),
        (statistics_within_a_partition, "gcn"),
    ],
)
def test_a_trap_gives_other_numbers(tmp_path, files, monkeypatch, trap, name):
    trap(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=r"Not equal to tolerance|change in the weights"):
        MODELS[name](tmp_path, files)
