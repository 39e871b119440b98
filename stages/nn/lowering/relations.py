"""Many relations in one pass: out[v] = Σ_r m(v, r) · W_r, with m the sum or mean of x over v's in-edges of relation r.

A chunk's edges are grouped into segments, one for each pair (r, v) that has any. So the work follows the edges, and a
relation with ten edges costs ten rows of products, however many nodes there are.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING

from outcrop.stages.nn.lowering.step import AlongEdges, Back, Scope
from outcrop.stages.runtime.program.op import Norm, Regather

if TYPE_CHECKING:
    from torch import Tensor

    from outcrop.stages.nn.lowering.relation_segments import Segments
    from outcrop.stages.runtime.program.block import Block, Subgraph

INDEX_BYTES = 96  # for each edge: sorting it, and its segment


class Matrices:
    """The W_r, each (inputs, outputs), and where their gradients go."""

    @property
    def weights(self) -> tuple[str, ...]:
        raise NotImplementedError

    def of(self, block: Block, relation: int) -> Tensor | None:
        """Return None for a relation that does not count."""
        raise NotImplementedError

    def add_gradient(self, block: Block, relation: int, gradient: Tensor, trained: frozenset[str]) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Stacked(Matrices):
    weight: str  # (relations, inputs, outputs)

    @property
    def weights(self) -> tuple[str, ...]:
        return (self.weight,)

    def of(self, block: Block, relation: int) -> Tensor | None:
        whole = block.weights[self.weight]
        return whole[relation] if relation < len(whole) else None

    def add_gradient(self, block: Block, relation: int, gradient: Tensor, trained: frozenset[str]) -> None:
        block.gradient(self.weight)[relation].add_(gradient)


@dataclass(frozen=True)
class Bases(Matrices):
    """W_r = Σ_b mixture[r, b] · weight[b]."""

    weight: str
    mixture: str

    @property
    def weights(self) -> tuple[str, ...]:
        return self.weight, self.mixture

    def of(self, block: Block, relation: int) -> Tensor | None:
        bases, mixture = block.weights[self.weight], block.weights[self.mixture]
        return (mixture[relation, None] @ bases.flatten(1)).view(bases.shape[1:]) if relation < len(mixture) else None

    def add_gradient(self, block: Block, relation: int, gradient: Tensor, trained: frozenset[str]) -> None:
        bases, mixture, flat = block.weights[self.weight], block.weights[self.mixture], gradient.view(1, -1)
        if self.weight in trained:
            block.gradient(self.weight).flatten(1).addmm_(mixture[relation, :, None], flat)
        if self.mixture in trained:
            block.gradient(self.mixture)[relation, None].addmm_(flat, bases.flatten(1).T)


@dataclass(frozen=True)
class Separate(Matrices):
    """Some relations, each with the weight of a linear layer, which is W_rᵀ."""

    pairs: tuple[tuple[int, str], ...]

    @cached_property
    def _names(self) -> dict[int, str]:
        return dict(self.pairs)

    @property
    def weights(self) -> tuple[str, ...]:
        return tuple(self._names.values())

    def of(self, block: Block, relation: int) -> Tensor | None:
        return block.weights[self._names[relation]].T if relation in self._names else None

    def add_gradient(self, block: Block, relation: int, gradient: Tensor, trained: frozenset[str]) -> None:
        if self._names[relation] in trained:
            block.gradient(self._names[relation]).add_(gradient.T)


@dataclass(frozen=True)
class ByRelation(Regather):
    step: Relational = field(kw_only=True)
    trained: frozenset[str] = field(default=frozenset(), kw_only=True)

    def apply(self, block: Block, subgraph: Subgraph, given: Tensor | None) -> Tensor | None:
        from outcrop.stages.nn.lowering.relation_segments import Segments  # a plan loads no large library

        step = self.step
        out = None if self.backward else subgraph.source.new_zeros(subgraph.own, step.width)
        if not subgraph.edges.shape[1]:
            return out
        segments = Segments(block, subgraph, step.relation, step.norm)
        if out is not None:
            messages = segments.messages()
            products = messages.new_zeros(len(messages), step.width)
            for relation, span in segments.spans.items():
                if (matrix := step.matrices.of(block, relation)) is not None:
                    products[span].addmm_(messages[span], matrix)
            block.device.add_rows(out, segments.targets, products)
        elif given is not None:
            self._backward(block, subgraph, segments, block.device.take_rows(given, segments.targets))
        return out

    def _backward(self, block: Block, subgraph: Subgraph, segments: Segments, gradient: Tensor) -> None:
        matrices, messages = self.step.matrices, segments.messages() if self.trained else None
        passed = gradient.new_zeros(len(gradient) * self.scatters, subgraph.source.shape[1])
        for relation, span in segments.spans.items():
            if (matrix := matrices.of(block, relation)) is None:
                continue
            if messages is not None:
                matrices.add_gradient(block, relation, messages[span].T @ gradient[span], self.trained)
            if self.scatters:
                passed[span].addmm_(gradient[span], matrix.T)
        if self.scatters:
            by_edge = block.device.take_rows(segments.scaled(passed), segments.of_edges)
            block.device.add_rows(subgraph.gradients, segments.rows, by_edge)


@dataclass(frozen=True, eq=False)
class Relational(AlongEdges):
    matrices: Matrices
    norm: Norm = "mean"
    relation: int | None = None  # of all its edges; by default, each one's is in `edge_types`

    @property
    def weights(self) -> tuple[str, ...]:
        return self.matrices.weights

    def forward(self, scope: Scope) -> Back:
        source, columns, arrays = scope.rows(), self.inputs[0].width, ("edge_types",) * (self.relation is None)
        edge = 4 * (3 * columns + self.width) + INDEX_BYTES
        sizes = scope.program.reach(scope.hops), 8 * self.width, edge, 0, arrays, len(arrays)
        op = partial(ByRelation, step=self, layer=self.layer, edges=self.edges)
        scope.add(op((source,), scope.output, *sizes), self.width)

        def back(gradient: str) -> None:
            output, trained = scope.name("back") if scope.needs_gradient() else None, scope.trained(*self.weights)
            backward = op((source, gradient), output, *sizes, backward=True, trained=frozenset(trained))
            if scope.add(backward, columns, beyond=bool(output)):
                scope.pass_back(0, output or "")

        return back
