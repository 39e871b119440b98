"""PyG's `LightGCN.get_embedding`: the mean of x, Â·x, ..., Â^layers·x, where x is learned and Â = D^-½·A·D^-½.

On node types, x is the rows of all types laid end to end, and A has the edges of all types.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from outcrop.pipeline.stage import InputError
from outcrop.stages.graph.edge_sets import EdgeSet, edge_sets
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.core.decoder import Decoder
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.core.model_keys import ModelKeys
from outcrop.stages.nn.lowering.flow import EMBEDDING
from outcrop.stages.nn.lowering.neighbours import Spread
from outcrop.stages.nn.lowering.row_steps import Features, Scaled, Sum, added
from outcrop.stages.nn.lowering.step import Back, Scope, Step
from outcrop.stages.runtime.program.features import feature_source
from outcrop.stages.runtime.program.row_ops import Apply
from outcrop.stages.runtime.program.workload import Weights

if TYPE_CHECKING:
    from torch import Tensor

    from outcrop.stages.runtime.program.block import Block

ByType = dict[int, Step]


def _fill_with_ones(block: Block, out: Tensor) -> None:
    out.fill_(1)


@dataclass(frozen=True, eq=False)
class Ones(Step):
    def forward(self, scope: Scope) -> Back:
        scope.add(Apply((), scope.output, _fill_with_ones), self.width)
        return lambda gradient: None


@dataclass(frozen=True, eq=False)
class Degrees(Step):
    """Its input, which is refused if it is below zero."""

    kind: str  # the name of their node type

    def _check(self, block: Block, degrees: Tensor, out: Tensor) -> None:
        if (least := float(out.copy_(degrees).min())) < 0:
            raise InputError(
                f"the weights into a node of the type {self.kind!r} add up to {least:g}, and lightgcn takes the square "
                "root of that. Make the weights positive, or leave them out."
            )

    def forward(self, scope: Scope) -> Back:
        scope.add(Apply((scope.rows(),), scope.output, self._check), self.width)
        return lambda gradient: None


@dataclass(frozen=True, eq=False)
class ByDegree(Scaled):
    """Each row times its degree to this power, or zero where that is zero."""

    power: float

    temporaries = 1

    def scale(self, block: Block, rows: Tensor, factors: Tensor, out: Tensor) -> None:
        super().scale(block, rows, factors.pow(self.power).nan_to_num_(0, 0), out)


def _summed(x: ByType, sets: list[EdgeSet], layer: str) -> ByType:
    terms = defaultdict(list)
    for edges in sets:
        rows = x[edges.source]
        terms[edges.target].append(Spread((rows,), rows.width, "sum", weighted=True, layer=layer, edges=edges))
    return {domain: added(*each) for domain, each in terms.items()}


class LightGcn(Model):
    knows_its_weights = True

    def __init__(
        self,
        keys: ModelKeys,
        graph: GraphFacts,
        classes: int,
        seed: int,
        training: bool,
        embeddings: bool,
        target: int,
        decoder: Decoder | None,
    ) -> None:
        if not decoder:
            raise InputError("lightgcn gives rows for scoring pairs. Set `task: link`, or use another model.")
        width = keys.out or keys.embedding or keys.hidden
        types = [replace(each.with_dense(width), span=0, learned=True) for each in graph.types]
        graph = replace(graph, node_types=types) if graph.node_types else types[0]
        super().__init__(keys, 0, max(1, classes), seed, graph, target, decoder)
        self._sets, self._share = list(edge_sets(graph)[: len(graph.links)]), 1 / (keys.layers + 1)
        receiving = {each.target for each in self._sets}
        for domain in sorted({each.source for each in self._sets} - receiving):
            raise InputError(
                f"the node type {graph.types[domain].name!r} receives no edge, so lightgcn passes nothing to it or "
                "from it. Give ingest `undirected: true`, which adds each edge type's reverse."
            )
        x: ByType = {domain: Features((), width, on=domain) for domain in range(len(types))}
        later = self._along_all_types(x) if self._sets[1:] else self._along_one_type(x)
        rows = {at: Sum((x[at], *later.get(at, ())), width, (self._share,) * (1 + len(later.get(at, ())))) for at in x}
        outputs = self._ends(rows) | ({EMBEDDING: rows[target]} if embeddings else {})
        modes = {mode: [outputs] for mode in ((True, False) if training else (False,))}
        self._lower(modes, feature_source(graph), training, {})
        bound = (6 / (graph.firsts[-1] + width)) ** 0.5
        self.tables = {name: replace(table, bound=bound) for name, table in self.tables.items()}
        self.stacked = {"embedding.weight": list(self.tables)}

    def _along_one_type(self, x: ByType) -> dict[int, list[Step]]:
        """Return terms that add up to Â·x + ... + Â^layers·x. The kernel applies the degrees."""
        terms = [x[(edges := self._sets[0]).source]]
        for layer in range(1, self.keys.layers + 1):
            terms.append(Spread((terms[-1],), terms[0].width, "symmetric", True, layer=str(layer), edges=edges))
        return {edges.target: terms[1:]}

    def _along_all_types(self, x: ByType) -> dict[int, list[Step]]:
        """Likewise, where a degree counts several edge types. It stores u = D^-½·Â^k·x, and the next is D⁻¹·A·u."""
        degrees = _summed({domain: Ones((), 1, on=domain) for domain in x}, self._sets, "degrees")
        if self.graph.weighted:
            degrees = {at: Degrees((each,), 1, self.graph.types[at].name) for at, each in degrees.items()}

        def scaled(rows: ByType, power: float) -> ByType:
            return {at: ByDegree((rows[at], each), rows[at].width, power) for at, each in degrees.items()}

        layers = [scaled(x, -0.5)]
        for layer in range(1, self.keys.layers + 1):
            layers.append(scaled(_summed(layers[-1], self._sets, str(layer)), -1))
        totals = scaled({at: added(*(each[at] for each in layers[1:])) for at in degrees}, 0.5)
        return {at: [each] for at, each in totals.items()}

    def _first_weights(self) -> Weights:
        import torch

        return {"alpha": torch.full((self.keys.layers + 1,), self._share, dtype=torch.float32)}

    def check_state(self, weights: Weights, source: str) -> None:
        if (weights["alpha"] - self._share).abs().max() > 1e-3 * self._share:
            raise InputError(
                f"{source} weighs the layers by {weights['alpha'].tolist()}, and lightgcn takes their mean. For "
                "another `alpha`, name PyG's model as `class: torch_geometric.nn:LightGCN`."
            )
