"""A small directed graph that stands for the real one, and the call of a model on it."""

import inspect
import re
import sys
import traceback
from dataclasses import dataclass
from functools import cached_property
from itertools import product, takewhile
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.core.refusal import blaming, refusal

# Each size is a prime that few models have as a width.
FIRST, SECOND, CHECKED = (13, 37), (31, 101), (59, 211)
LACKING = {
    "edge_weight": "has no weights. Name their column in `edges.weight`",
    "edge_attr": "has no edge features. Name their columns in `edges.features`",
    "edge_type": "has no edge types. Give `edge_type` to ingest",
}
KNOWN = ("x", "edge_index", "adj_t", "data", *LACKING)


@dataclass(frozen=True)
class Probe:
    """It has a hub, loops, repeated edges, zero weights and isolated nodes.

    A `mild` one is for a model that fails on those: every node has edges both ways, and every number is positive.
    """

    graph: GraphFacts
    size: tuple[int, int] = CHECKED
    seed: int = 0
    mild: bool = False
    flat: bool = False  # a single edge feature comes as a vector
    sparse: bool = False  # `adj_t` is a sparse matrix, in place of `edge_index`

    @property
    def nodes(self) -> int:
        return self.size[0]

    def _edges(self, rng: np.random.Generator) -> np.ndarray:
        """They are sorted as `to_pyg` sorts them. The hub is last, since PyG may count the nodes by the largest id."""
        nodes, count = self.size
        edges, spokes = rng.integers(nodes, size=(2, count)), count // 5
        edges[edges < 3] = edges[1, -7] = 0
        edges[1, :spokes], edges[0, spokes : spokes + 4] = nodes - 1, nodes - 1
        edges[1, -3:] = edges[0, -3:]
        edges[:, -6:-3] = edges[:, [0, spokes, -1]]
        if self.mild:
            edges[:, spokes + 4 :][:, :nodes] = np.arange(nodes), np.roll(np.arange(nodes), 1)
        return edges[:, np.lexsort(edges)].copy(order="C")

    @cached_property
    def arrays(self) -> dict[str, Tensor]:
        """Return those that the graph has, under PyG's names."""
        graph, rng, count = self.graph, np.random.default_rng([self.seed, *self.size]), self.size[1]

        def values(*shape: int) -> np.ndarray:
            return (rng.uniform(0.05, 0.95, shape) if self.mild else rng.standard_normal(shape)).astype(np.float32)

        found = {"edge_index": self._edges(rng)}
        if graph.features:
            found["x"] = values(self.nodes, graph.features)
        if graph.weighted:
            found["edge_weight"] = rng.uniform(0.3, 1.4, count).astype(np.float32) ** 3
            found["edge_weight"][3::11], found["edge_weight"][5::17] = 1, 2 * self.mild
        if graph.edge_features:
            found["edge_attr"] = values(count) if self.flat else values(count, graph.edge_features)
        if graph.relations:
            found["edge_type"] = rng.integers(1 if self.mild else graph.relations, size=count)
        return {name: torch.from_numpy(array) for name, array in found.items()}

    def copies(self) -> dict[str, Tensor]:
        return {name: each.clone() for name, each in self.arrays.items()}

    def call(self, model: nn.Module, arrays: dict[str, Tensor]) -> Any:
        """Give `forward` what it names, from copies of the arrays."""
        meanings = _meanings(model, self.graph, arrays)
        given: dict[str, Any] = {"x": None, "adj_t": arrays["edge_index"], **arrays}
        if self.sparse:
            ends, size = arrays["edge_index"].flip(0), (self.nodes, self.nodes)
            values = arrays.get("edge_weight", torch.ones(self.size[1]))
            given["adj_t"] = torch.sparse_coo_tensor(ends, values, size, check_invariants=False)
        if "data" in meanings.values():
            given["data"] = Data(**arrays, num_nodes=self.nodes)
        with blaming("running the model", self._advice(meanings)):
            positional = [given[meaning] for place, meaning in meanings.items() if isinstance(place, int)]
            return model(
                *positional, **{place: given[meaning] for place, meaning in meanings.items() if isinstance(place, str)}
            )

    def _advice(self, meanings: dict[int | str, str]) -> str:
        graph, call = self.graph, f"forward({', '.join(meanings.values())})"
        if not graph.features:
            return (
                f"It was called as {call}, and the graph has no features. If it needs some, give `features` to ingest."
            )
        edges = f" and {graph.edge_features} for an edge" * bool(graph.edge_features)
        weights = ", and that each layer which is given `edge_weight` takes it" * ("edge_weight" in meanings.values())
        sizes = f"{graph.features} features{edges}, like the graph's"
        return f"It was called as {call} with {sizes}. Check its sizes{weights}."


def probes_for(model: nn.Module, graph: GraphFacts, mild: bool) -> list[Probe]:
    """Return one for each form in which the model may expect the graph, the usual one first."""
    forms = product({False, graph.edge_features == 1}, {False, "adj_t" in inspect.signature(model.forward).parameters})
    return [Probe(graph, mild=mild, flat=flat, sparse=sparse) for flat, sparse in sorted(forms)]


def _meanings(model: nn.Module, graph: GraphFacts, arrays: dict[str, Tensor]) -> dict[int | str, str]:
    """Map the place or the name of each argument that is passed to what it gets."""
    parameters = inspect.signature(model.forward).parameters
    taken = {{"adj_t": "edge_index"}.get(name, name) for name in parameters}
    found: dict[int | str, str] = {}
    for place, (name, each) in enumerate(parameters.items()):
        usual = dict(enumerate(KNOWN[:2])).get(place)
        if each.kind is each.VAR_POSITIONAL:
            found |= {
                at: KNOWN[at] for at in range(place, 2) if len(found) == place and not {KNOWN[at], "data"} & taken
            }
        elif name in KNOWN and (name in arrays or name not in LACKING):
            found[place if len(found) == place and each.kind is not each.KEYWORD_ONLY and place < 2 else name] = name
        elif each.kind is each.VAR_KEYWORD:
            continue
        elif name not in KNOWN and usual and not {usual, "data"} & taken and each.default in (None, each.empty):
            found[place if len(found) == place else name] = usual
        else:
            _check_unused(name, each, graph.weighted and "edge_weight" not in parameters)
    return found


def _check_unused(name: str, parameter: inspect.Parameter, weights_are_left: bool) -> None:
    needed = parameter.default is parameter.empty
    if weights_are_left and re.fullmatch(r"(edge_?|e_?)?(w|weights?)", name) and (needed or parameter.default is None):
        advice = "Call it `edge_weight`, or leave the graph's weights out with `edges.weight: false`."
        raise refusal(f"takes `{name}`, which would not get the graph's weights", advice)
    if needed and name in LACKING:
        lack, advice = LACKING[name].split(". ")
        raise refusal(f"needs `{name}`, and the graph {lack}", f"{advice}, or give the argument the default None.")
    if needed:
        advice = f"Give it a default, or take it from one of {', '.join(f'`{each}`' for each in KNOWN)}."
        raise refusal(f"needs `{name}`, which no graph has", advice)


def model_frames() -> list[tuple[FrameType, int]]:
    """Return the frames from the caller's up to the call of the model, each with its line."""
    frames = traceback.walk_stack(sys._getframe(1))
    return list(takewhile(lambda each: each[0].f_code is not Probe.call.__code__, frames))
