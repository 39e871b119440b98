"""Sampled mini-batches of a stored graph, as PyG's `NeighborLoader` gives them."""

import secrets
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Annotated, Any

import numpy as np
import torch
from numba import int32, int64
from pydantic import PlainValidator, ValidationError
from torch_geometric.data import Data, HeteroData

from outcrop.pipeline.base.progress import Progress
from outcrop.pipeline.base.sizes import ceil_div, ranges
from outcrop.pipeline.memory.budget import LEAST_ROOM, Budget, measured_overhead
from outcrop.pipeline.stage import InputError, Parameters, Resources, Result, Seed
from outcrop.pipeline.store.locks import claimed
from outcrop.pipeline.store.store import Store
from outcrop.pipeline.tasks.journal import Journal
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.pipeline.tasks.workers import Workers
from outcrop.stages.base.node_values import NodeValues
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.facts import SPLITS, GraphFacts
from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.graph.jit.shuffle import shuffle
from outcrop.stages.graph.node_types import node_types, type_number
from outcrop.stages.runtime.sampler.page_cache import PageCache
from outcrop.stages.runtime.sampler.sampler_memory import USEFUL_DRAWS, least_draws, needs_of
from outcrop.stages.runtime.sampler.settings import Settings, check_fanouts
from outcrop.stages.runtime.sampler.stacked_edges import all_relation_names, spill_stack, with_links
from outcrop.stages.runtime.sampler.subgraph_sampler import NODE, SubgraphSampler, by_instance
from outcrop.stages.runtime.sampler.weight_check import weight_check

BYTES_PER_NODE = 32  # its label and split, its place in a batch, and two orders of the nodes to sample from


class _Draws(Parameters):
    """Checks the loader's arguments as a recipe's keys are checked."""

    fanout: Annotated[Any, PlainValidator(check_fanouts)]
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


def _seed_type(graph: GraphFacts, nodes: Any) -> tuple[int, Any]:
    """On a graph with node types, `input_nodes` is a type, or a pair of a type and some of its nodes."""
    if not graph.node_types:
        return 0, nodes
    name, nodes = (nodes, None) if isinstance(nodes, str) else nodes if isinstance(nodes, tuple) else (None, nodes)
    if name is None:
        example = graph.types[0].name
        raise InputError(f'the graph has node types. Give `input_nodes` as "{example}" or ("{example}", rows).')
    return type_number(graph, name, "input_nodes"), nodes


def _edges_to_draw(graph: Result, settings: Settings, resources: Resources, closing: ExitStack) -> Adjacency:
    """With types, the edges are sorted by type into the store's scratch, where they stay until `closing` closes."""
    if not settings.stack:
        return Adjacency.stored(graph) if settings.weighted else Adjacency.stored(graph).unweighted()
    scratch = closing.enter_context(claimed(Store(graph.store).scratch_for(secrets.token_hex(), None)))
    with Workers(resources, threads := resources.thread_count(), measured_overhead(threads, resources)) as workers:
        tasks = Tasks(workers, scratch, Progress("loader", bars=False), Journal(scratch, scratch))
        return spill_stack(tasks, graph, settings.stack, settings.weighted)


class NeighborLoader:
    """Each pass over it draws afresh. Iterate from one thread at a time."""

    def __init__(
        self,
        graph: Result,
        num_neighbors: Sequence[int] | Mapping[Any, Sequence[int]],
        input_nodes: Any,
        batch_size: int,
        shuffle: bool,
        drop_last: bool,
        buffers: int | str | None,
        **keys: Any,
    ) -> None:
        self._facts = facts = GraphFacts(**graph.facts)
        try:
            asked = _Draws(fanout=num_neighbors, **keys)
            resources = Resources.model_validate({"buffers": buffers})
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}, got {first['input']!r}.") from None
        if batch_size < 1:
            raise InputError(f"`batch_size` is {batch_size}. Give 1 or more.")
        by_type, fanouts = (asked.fanout, ()) if isinstance(asked.fanout, dict) else (None, asked.fanout)
        settings = Settings("neighbor", fanouts, asked.replace, asked.weighted, asked.seed, by_type=by_type)
        settings, types = settings.for_graph(facts, "the graph", all_relation_names(graph)), node_types(graph)
        self._type, input_nodes = _seed_type(facts, input_nodes)
        budget, held = Budget(resources, measured_overhead(1, resources)), facts.nodes * BYTES_PER_NODE + LEAST_ROOM
        budget.require(needs_of(settings, facts, 1).least + held)
        self._rows = _rows_of(input_nodes, types[self._type], facts.types[self._type].nodes)
        if settings.weighted:
            weight_check(graph, settings.stack)(LEAST_ROOM)
        weakref.finalize(self, (closing := ExitStack()).close)
        edges = _edges_to_draw(graph, settings, resources, closing)
        settings, free = settings.counted(edges.edges), budget.free - held
        budget.require((needs := needs_of(settings, facts, 1)).least + held)
        size = min(free, needs.useful(1))
        pages = closing.enter_context(PageCache(edges, None, needs.share(size, 1)))
        self._sampler = SubgraphSampler(pages, settings, max(USEFUL_DRAWS, least_draws(settings, edges.edges)))
        self._values, free = [], free - size
        for each in types:
            self._values.append(NodeValues(each, free))
            free -= self._values[-1].held_bytes
        self._places = np.full(facts.nodes, -1, np.int32)
        self._size = batch_size
        self._shuffle = shuffle
        self._drop_last = drop_last
        self._passes = 0

    def __len__(self) -> int:
        return len(self._rows) // self._size if self._drop_last else ceil_div(len(self._rows), self._size)

    def __iter__(self) -> Iterator[Data | HeteroData]:
        self._passes += 1
        key, count = stream(self._sampler.settings.seed, self._passes), len(self._rows)
        order = np.arange(count, dtype=np.int32)
        if self._shuffle:
            shuffle(order, stream(key))
        order = order.astype(np.int64)
        spans = ranges(0, min(count, len(self) * self._size), self._size)
        return (self._batch(key, number, order[low:high]) for number, (low, high) in enumerate(spans))

    def _batch(self, key: int, number: int, chosen: np.ndarray) -> Data | HeteroData:
        """The seeds are one instance, so a node that two of them reach is expanded once."""
        facts, places, stack = self._facts, self._places, self._sampler.settings.stack
        seeds = (self._rows[chosen] + facts.firsts[self._type]).astype(np.int32)
        runs, sources = by_instance(list(self._sampler.grow(key, number, np.zeros_like(seeds), seeds)))
        runs, nodes = with_links(stack, runs) if stack else runs, np.empty(len(seeds) + len(sources), np.int64)
        nodes = nodes[: number_nodes(np.concatenate([seeds, sources]), places, nodes)]
        data: Any = HeteroData() if facts.node_types else Data()
        for each, (low, high), values in zip(facts.types, pairwise(facts.firsts), self._values, strict=True):
            own, store = nodes[(low <= nodes) & (nodes < high)], data[each.name] if facts.node_types else data
            places[own] = np.arange(len(own))
            store.update({"num_nodes": len(own), **_tensors({"n_id": own - low, **values.of(own - low)})})
            if each is facts.types[self._type]:
                store.update({"batch_size": len(seeds), "input_id": torch.from_numpy(chosen.copy())})
        edges = np.stack([places[sources], places[runs[:, NODE]].repeat(runs[:, -1])], dtype=np.int64)
        links = {"edge_type": runs[:, NODE + 1].repeat(runs[:, -1]).astype(np.int64)} if stack else {}
        places[nodes] = -1
        for link in range(len(facts.edge_types)):
            data[facts.triple(link)].edge_index = torch.from_numpy(edges.compress(links["edge_type"] == link, 1))
        return data if facts.node_types else data.update(_tensors({"edge_index": edges, **links}))


def _tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(each) for name, each in arrays.items()}


@kernel(given(int32), int32[::1], int64[::1])
def number_nodes(found: np.ndarray, places: np.ndarray, nodes: np.ndarray) -> int:
    """List the distinct nodes in the order found, give each its place, and return how many there are."""
    count = 0
    for node in found:
        if places[node] < 0:
            places[node], nodes[count] = count, node
            count += 1
    return count
