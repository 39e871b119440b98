"""Sampled mini-batches of a stored graph, as PyG's `NeighborLoader` gives them."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numba import int32, int64
from pydantic import ValidationError
from torch_geometric.data import Data

from outcrop.pipeline.base.sizes import ceil_div, ranges
from outcrop.pipeline.memory.budget import LEAST_ROOM, Budget, measured_overhead
from outcrop.pipeline.stage import InputError, Parameters, Resources, Result, Seed
from outcrop.stages.base.node_values import NodeValues
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.facts import SPLITS, GraphFacts
from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.graph.jit.shuffle import shuffle
from outcrop.stages.runtime.sampler.page_cache import PageCache
from outcrop.stages.runtime.sampler.sampler_memory import USEFUL_DRAWS, least_draws, needs_of
from outcrop.stages.runtime.sampler.settings import Fanouts, Settings
from outcrop.stages.runtime.sampler.subgraph_sampler import COUNT, NODE, SubgraphSampler, by_instance
from outcrop.stages.runtime.sampler.weight_check import check_weights

BYTES_PER_NODE = 32  # its label and split, its place in a batch, and two orders of the nodes to sample from


class _Draws(Parameters):
    """Checks the loader's arguments as a recipe's keys are checked."""

    fanout: Fanouts
    replace: bool
    weighted: bool
    seed: Seed


def _rows_of(nodes: Any, graph: Result, count: int) -> np.ndarray:
    if nodes is None:
        return np.arange(count)
    if isinstance(nodes, str):
        if nodes not in SPLITS or not graph.has("split"):
            raise InputError(f"the graph has no split {nodes!r}. Give train, val or test, a mask, or rows.")
        return np.flatnonzero(graph.cold("split").load() & SPLITS[nodes])
    rows = np.asarray(nodes)
    if rows.dtype == bool and rows.shape == (count,):
        return np.flatnonzero(rows)
    if (
        rows.ndim != 1
        or rows.dtype.kind not in "iu"
        or not ((rows >= 0) & (rows < count)).all()
        or len(np.unique(rows)) < len(rows)
    ):
        raise InputError(
            f"`input_nodes` must be a mask of {count:,}, or distinct rows below that. `graph.ids` has each row's id."
        )
    return rows.astype(np.int64)


class NeighborLoader:
    """Each pass over it draws afresh. Iterate from one thread at a time."""

    def __init__(
        self,
        graph: Result,
        num_neighbors: Sequence[int],
        input_nodes: Any,
        batch_size: int,
        shuffle: bool,
        drop_last: bool,
        buffers: int | str | None,
        **keys: Any,
    ) -> None:
        facts = GraphFacts(**graph.facts)
        try:
            asked = _Draws(fanout=tuple(num_neighbors), **keys)
            resources = Resources.model_validate({"buffers": buffers})
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}, got {first['input']!r}.") from None
        if batch_size < 1:
            raise InputError(f"`batch_size` is {batch_size}. Give 1 or more.")
        settings = Settings("neighbor", asked.fanout, asked.replace, asked.weighted, asked.seed)
        settings = settings.for_graph(facts, "the graph")
        budget, needs = Budget(resources, measured_overhead(1)), needs_of(settings, facts, 1)
        budget.require(needs.least + facts.nodes * BYTES_PER_NODE + LEAST_ROOM)
        free = budget.free - facts.nodes * BYTES_PER_NODE - LEAST_ROOM
        size, edges = min(free, needs.useful(1)), Adjacency.stored(graph)
        if settings.weighted:
            check_weights(edges, graph.cold("ids"), LEAST_ROOM)
        pages = PageCache(edges if settings.weighted else edges.unweighted(), None, needs.share(size, 1))
        weakref.finalize(self, pages.close)
        self._sampler = SubgraphSampler(pages, settings, max(USEFUL_DRAWS, least_draws(settings, facts.edges)))
        self._values, self._rows = NodeValues(graph, free - size), _rows_of(input_nodes, graph, facts.nodes)
        self._places = np.full(facts.nodes, -1, np.int32)
        self._size = batch_size
        self._shuffle = shuffle
        self._drop_last = drop_last
        self._passes = 0

    def __len__(self) -> int:
        return len(self._rows) // self._size if self._drop_last else ceil_div(len(self._rows), self._size)

    def __iter__(self) -> Iterator[Data]:
        self._passes += 1
        key, count = stream(self._sampler.settings.seed, self._passes), len(self._rows)
        order = np.arange(count, dtype=np.int32)
        if self._shuffle:
            shuffle(order, stream(key))
        order = order.astype(np.int64)
        spans = ranges(0, min(count, len(self) * self._size), self._size)
        return (self._batch(key, number, order[low:high]) for number, (low, high) in enumerate(spans))

    def _batch(self, key: int, number: int, chosen: np.ndarray) -> Data:
        """The seeds are one instance, so a node that two of them reach is expanded once."""
        seeds, places = self._rows[chosen].astype(np.int32), self._places
        runs, sources = by_instance(list(self._sampler.grow(key, number, np.zeros_like(seeds), seeds)))
        nodes = np.empty(len(seeds) + len(sources), np.int64)
        nodes = nodes[: number_nodes(np.concatenate([seeds, sources]), places, nodes)].copy()
        edges = np.stack([places[sources], places[runs[:, NODE]].repeat(runs[:, COUNT])], dtype=np.int64)
        places[nodes] = -1
        arrays = {"edge_index": edges, "n_id": nodes, "input_id": chosen.copy(), **self._values.of(nodes)}
        return Data(
            num_nodes=len(nodes),
            batch_size=len(seeds),
            **{name: torch.from_numpy(each) for name, each in arrays.items()},
        )


@kernel(given(int32), int32[::1], int64[::1])
def number_nodes(found: np.ndarray, places: np.ndarray, nodes: np.ndarray) -> int:
    """List the distinct nodes in the order found, give each its place, and return how many there are."""
    count = 0
    for node in found:
        if places[node] < 0:
            places[node], nodes[count] = count, node
            count += 1
    return count
