"""A small directed graph that stands for the real one, and the call of a model on it."""

import inspect
import itertools
import math
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, product, takewhile
from types import FrameType
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import LightGCN

from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.core.refusal import blaming, refusal
from outcrop.stages.nn.recording.calls import Counts

# The nodes and edges of the first type. Each is a prime that few models have as a width; further types take the next.
FIRST, SECOND, CHECKED = (13, 37), (31, 101), (59, 211)
LACKING = {
    "edge_weight": "has no weights. Name their column in `edges.weight`",
    "edge_attr": "has no edge features. Name their columns in `edges.features`",
    "edge_type": "has no edge types in one `edge_index`. Ingest one kind of node, with `edges.relation` or `edge_type`",
}
KNOWN = ("x", "edge_index", "adj_t", "data", *LACKING)
# The arguments by which a model takes pairs of nodes.
PAIRS = re.compile(r"(edge_)?label_index|(pos|neg)(itive|ative)?_.*|pairs?|src|dst|(head|tail)(_index)?")
NAME_THE_ENCODER = (
    "Outcrop scores the pairs. Name only the encoder, which returns a row for each node (on node types, a dict of "
    "those), or give the model a method `encode` that does and no `forward`."
)

Arrays = dict[tuple[str, int], Tensor]  # by PyG's name, and the number of the node type or edge type


def _primes(least: int, many: int) -> tuple[int, ...]:
    return tuple(islice((n for n in itertools.count(least) if all(n % k for k in range(2, math.isqrt(n) + 1))), many))


@dataclass(frozen=True)
class Probe:
    """Each edge type has a hub, loops, repeated edges, zero weights and isolated nodes.

    No two types are of the same size, so a tensor's shape shows what its rows are.
    A `mild` one is for a model that fails on those: every node has edges both ways, and every number is positive.
    """

    graph: GraphFacts
    size: tuple[int, int] = CHECKED
    seed: int = 0
    mild: bool = False
    flat: bool = False  # a single edge feature comes as a vector
    sparse: bool = False  # `adj_t` is a sparse matrix, in place of `edge_index`
    hollow: bool = False  # an edge type that is empty in the graph is so here too

    @cached_property
    def counts(self) -> Counts:
        nodes = _primes(self.size[0], len(self.graph.types))
        edges = zip(
            _primes(self.size[1] + 2 * (nodes[-1] - nodes[0]), len(links := self.graph.links)), links, strict=True
        )
        return Counts(nodes, tuple(count if link.edges or not self.hollow else 0 for count, link in edges))

    def _edges(self, rng: np.random.Generator, sources: int, targets: int, count: int) -> np.ndarray:
        """They are sorted as `to_pyg` sorts them. The hub is last, since PyG may count the nodes by the largest id."""
        if not count:
            return np.empty((2, 0), np.int64)
        edges, spokes = np.stack([rng.integers(nodes, size=count) for nodes in (sources, targets)]), count // 5
        edges[edges < 3] = edges[1, -7] = 0
        edges[1, :spokes], edges[0, spokes : spokes + 4] = targets - 1, sources - 1
        edges[:, -3:] = edges[0, -3:] % targets
        edges[:, -6:-3] = edges[:, [0, spokes, -1]]
        if self.mild:
            ring = np.arange(max(sources, targets))
            edges[:, spokes + 4 :][:, : len(ring)] = ring % sources, np.roll(ring, 1) % targets
        return edges[:, np.lexsort(edges)].copy(order="C")

    @cached_property
    def arrays(self) -> Arrays:
        """Return those that the graph has."""
        graph, rng, (nodes, edges) = self.graph, np.random.default_rng([self.seed, *self.size]), self.counts

        def values(*shape: int) -> np.ndarray:
            return (rng.uniform(0.05, 0.95, shape) if self.mild else rng.standard_normal(shape)).astype(np.float32)

        found = {
            ("edge_index", at): self._edges(rng, nodes[link.source], nodes[link.target], edges[at])
            for at, link in enumerate(graph.links)
        }
        found |= {("x", at): values(nodes[at], each.features) for at, each in enumerate(graph.types) if each.features}
        for at, (link, count) in enumerate(zip(graph.links, edges, strict=True)):
            if link.weighted:
                found["edge_weight", at] = weights = rng.uniform(0.3, 1.4, count).astype(np.float32) ** 3
                weights[3::11], weights[5::17] = 1, 2 * self.mild
            if link.features:
                flat = self.flat and link.features == 1
                found["edge_attr", at] = values(count) if flat else values(count, link.features)
            if graph.relations and not graph.node_types:
                found["edge_type", at] = rng.integers(1 if self.mild else graph.relations, size=count)
        return {name: torch.from_numpy(array) for name, array in found.items()}

    def copies(self) -> Arrays:
        return {name: each.clone() for name, each in self.arrays.items()}

    def _matrix(self, arrays: Arrays, at: int, nodes: tuple[int, ...]) -> Tensor:
        link, ends = self.graph.links[at], arrays["edge_index", at].flip(0)
        values, size = (
            arrays.get(("edge_weight", at), torch.ones(ends.shape[1])),
            (nodes[link.target], nodes[link.source]),
        )
        return torch.sparse_coo_tensor(ends, values, size, check_invariants=False)

    def _key(self, name: str, at: int) -> Any:
        return self.graph.types[at].name if name == "x" else self.graph.triple(at)

    def _data(self, arrays: Arrays, nodes: tuple[int, ...]) -> Data | HeteroData:
        if not self.graph.node_types:
            return Data(**{name: each for (name, _), each in arrays.items()}, num_nodes=nodes[0])
        data = HeteroData()
        for each, rows in zip(self.graph.types, nodes, strict=True):
            data[each.name].num_nodes = rows
        for (name, at), tensor in arrays.items():
            data[self._key(name, at)][name] = tensor
        return data

    def _argument(self, meaning: str, arrays: Arrays, nodes: tuple[int, ...]) -> Any:
        """On a graph with node types, it is a dict by type."""
        if meaning == "data":
            return self._data(arrays, nodes)
        wanted = "edge_index" if meaning == "adj_t" else meaning
        found = {at: each for (name, at), each in arrays.items() if name == wanted}
        if meaning == "adj_t" and self.sparse:
            found = {at: self._matrix(arrays, at, nodes) for at in found}
        return {self._key(meaning, at): found[at] for at in sorted(found)} if self.graph.node_types else found.get(0)

    def call(self, model: nn.Module, arrays: Arrays, nodes: tuple[int, ...] | None = None) -> Any:
        """Give `forward` what it names, from copies of the arrays. It may be told of other numbers of `nodes`."""
        meanings = _meanings(model, self.graph, {name for name, _ in arrays})
        given = {place: self._argument(each, arrays, nodes or self.counts.nodes) for place, each in meanings.items()}
        with blaming("running the model", self._advice(meanings)):
            positional = [each for place, each in given.items() if isinstance(place, int)]
            return encoder_of(model)(
                *positional, **{place: each for place, each in given.items() if isinstance(place, str)}
            )

    def _advice(self, meanings: dict[int | str, str]) -> str:
        graph, call = self.graph, f"forward({', '.join(meanings.values())})"
        if graph.pairs:
            usual = replace(self, graph=replace(graph, pairs=None))._advice(meanings)
            return f"{usual} If the model scores pairs, leave that out: {NAME_THE_ENCODER}"
        if graph.node_types:
            lacking = ", ".join(each.name for each in graph.types if not each.features)
            widths = ", ".join(f"{each.name} {each.features}" for each in graph.types if each.features) or "none"
            return (
                f"It was called as {call} with dicts by type. The features are {widths}, and the edge types are "
                f"{', '.join(str(graph.triple(at)) for at in range(min(len(graph.links), 12)))}"
                f"{', ...' * (len(graph.links) > 12)}. Check its sizes and names."
            ) + f" `x` lacks {lacking}; `model.embedding` gives rows to types with no features." * bool(lacking)
        if not graph.features:
            return (
                f"It was called as {call}, and the graph has no features. If it needs some, give `features` to ingest."
            )
        edges = f" and {graph.edge_features} for an edge" * bool(graph.edge_features)
        weights = ", and that each layer which is given `edge_weight` takes it" * ("edge_weight" in meanings.values())
        sizes = f"{graph.features} features{edges}, like the graph's"
        return f"It was called as {call} with {sizes}. Check its sizes{weights}."


def encoder_of(model: nn.Module) -> Callable[..., Any]:
    """Return what gives the nodes' rows. That is the model itself, unless it scores pairs and has a method for them."""
    if type(model).forward is LightGCN.forward:
        return cast(LightGCN, model).get_embedding
    given = inspect.signature(model.forward).parameters
    takes_pairs = any(PAIRS.fullmatch(name) and each.default is each.empty for name, each in given.items())
    encode = getattr(model, "encode", None)
    return encode if callable(encode) and (takes_pairs or type(model).forward is nn.Module.forward) else model


def _parameters(model: nn.Module, graph: GraphFacts) -> dict[str, inspect.Parameter]:
    """On a graph with node types, `x_dict` means what `x` does."""
    encoder = encoder_of(model)
    found = inspect.signature(encoder.forward if isinstance(encoder, nn.Module) else encoder).parameters
    return {name.removesuffix("_dict" * bool(graph.node_types)): each for name, each in found.items()}


def probes_for(model: nn.Module, graph: GraphFacts, mild: bool, hollow: bool) -> list[Probe]:
    """Return one for each form in which the model may expect the graph, the usual one first."""
    single = any(link.features == 1 for link in graph.links)
    forms = product({False, single}, {False, "adj_t" in _parameters(model, graph)})
    return [Probe(graph, mild=mild, flat=flat, sparse=sparse, hollow=hollow) for flat, sparse in sorted(forms)]


def _meanings(model: nn.Module, graph: GraphFacts, arrays: set[str]) -> dict[int | str, str]:
    """Map the place or the name of each argument that is passed to what it gets."""
    parameters = _parameters(model, graph)
    taken = {{"adj_t": "edge_index"}.get(name, name) for name in parameters}
    found: dict[int | str, str] = {}
    for place, (name, each) in enumerate(parameters.items()):
        usual = dict(enumerate(KNOWN[:2])).get(place)
        if each.kind is each.VAR_POSITIONAL:
            found |= {
                at: KNOWN[at] for at in range(place, 2) if len(found) == place and not {KNOWN[at], "data"} & taken
            }
        elif name in KNOWN and (name in arrays or name not in LACKING):
            by_place = len(found) == place and each.kind is not each.KEYWORD_ONLY and place < 2
            found[place if by_place else each.name] = name
        elif each.kind is each.VAR_KEYWORD:
            continue
        elif name not in KNOWN and usual and not {usual, "data"} & taken and each.default in (None, each.empty):
            found[place if len(found) == place else each.name] = usual
        else:
            _check_unused(name, each, "edge_weight" in arrays and "edge_weight" not in parameters)
    return found


def _check_unused(name: str, parameter: inspect.Parameter, weights_are_left: bool) -> None:
    needed = parameter.default is parameter.empty
    if weights_are_left and re.fullmatch(r"(edge_?|e_?)?(w|weights?)", name) and (needed or parameter.default is None):
        advice = "Call it `edge_weight`, or leave the graph's weights out with `edges.weight: false`."
        raise refusal(f"takes `{parameter.name}`, which would not get the graph's weights", advice)
    if needed and name in LACKING:
        lack, advice = LACKING[name].split(". ")
        raise refusal(
            f"needs `{parameter.name}`, and the graph {lack}", f"{advice}, or give the argument the default None."
        )
    if needed and PAIRS.fullmatch(name):
        raise refusal(f"needs `{parameter.name}`, so it scores pairs by itself", NAME_THE_ENCODER)
    if needed:
        advice = f"Give it a default, or take it from one of {', '.join(f'`{each}`' for each in KNOWN)}."
        raise refusal(f"needs `{parameter.name}`, which no graph has", advice)


def model_frames() -> list[tuple[FrameType, int]]:
    """Return the frames from the caller's up to the call of the model, each with its line."""
    frames = traceback.walk_stack(sys._getframe(1))
    return list(takewhile(lambda each: each[0].f_code is not Probe.call.__code__, frames))
