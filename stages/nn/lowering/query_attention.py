"""Attention between a query q at an edge's target and a key k at its source. For each head:

    o[v] = Σ α·m·x[u]        α = softmax over v's in-edges of the score;  m = the edge's dropout mask

The score is q[v]·k[u], as in `TransformerConv`, or a·leaky(q[v] + k[u]), as in `GATv2Conv`. Backward finds each edge's
score again, and stores nothing for it. With g the gradient of o, that of the score is e = α·(m·g[v]·x[u] − g[v]·o[v]):

    dq[v] = Σ e·k[u]                                over v's in-edges
    dk[u] = Σ e·q[v]        dx[u] = Σ α·m·g[v]      over u's out-edges

In the second form, both sums of e take the slope of leaky in place of k and q. Call them Q and K. Then dq = a·Q,
dk = a·K, and da = Σ q·Q + Σ k·K over the nodes. So one kernel serves all three passes, and none scatters.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from outcrop.stages.kernels.device import FORWARD, TO_SOURCES, TO_TARGETS, QueryAttention
from outcrop.stages.nn.lowering.attention import padded
from outcrop.stages.nn.lowering.step import AlongEdges, Back, Scope
from outcrop.stages.runtime.program.op import Reduce
from outcrop.stages.runtime.program.row_ops import Apply, Columns, Join

if TYPE_CHECKING:
    from torch import Tensor

    from outcrop.stages.graph.tiles import Strip
    from outcrop.stages.kernels.device import Slab
    from outcrop.stages.runtime.program.block import Block

QUERIES, KEYS, VALUES = range(3)  # the step's inputs
LOWEST = -(2 - 2**-23) * 2.0**127  # of float32


@dataclass(frozen=True)
class AttendQueries(Reduce):
    attention: QueryAttention
    vector: str | None
    dropout: float
    stream: int  # of its masks

    def begin(self, out: Tensor) -> None:
        out.zero_()
        if self.attention.way == FORWARD:
            out[:, -self.attention.heads :].fill_(LOWEST)

    def add(self, block: Block, strip: Strip, slab: Slab, first: bool) -> None:
        scoring = self.attention, block.weights[self.vector].view(-1) if self.vector else None, block[self.inputs[1]]
        masks = block.dropout(self.dropout, self.stream), block.far_ingest_rows
        block.device.attend_queries(strip, block.nodes, slab, *scoring, *masks, block[self.output], first=first)


@dataclass(frozen=True)
class TargetRows(Apply):
    """A row that forward skipped has no top, so its edges' weights could overflow."""

    exact = True


@dataclass(frozen=True, eq=False)
class QueryAttended(AlongEdges):
    """Its inputs are the queries, the keys, and the values unless the keys are `shared` as those."""

    attention: QueryAttention
    vector: str | None  # a
    is_weight: bool  # the vector is, and is no constant
    dropout: float
    stream: int  # of its masks

    @property
    def weights(self) -> tuple[str, ...]:
        return (self.vector,) if self.vector and self.is_weight else ()

    @property
    def varies(self) -> bool:
        return bool(self.weights or self.dropout)

    def reach_into(self, index: int) -> int:
        return int(index != QUERIES)

    def _normalise(self, rows: Tensor, scalars: Tensor, out: Tensor) -> None:
        """out = rows / Σ w. That is at least 1, unless the row has no edge and nothing depends on the result."""
        heads = self.attention.heads
        out.copy_(rows).unflatten(1, (heads, -1)).div_(scalars[:, :heads, None].clamp(min=0.5))

    def _output(self, block: Block, sums: Tensor, out: Tensor) -> None:
        self._normalise(sums[:, : self.width], sums[:, self.width :], out)

    def _target_rows(
        self, block: Block, queries: Tensor, gradient: Tensor, output: Tensor, scalars: Tensor, out: Tensor
    ) -> None:
        """out = [q | g | top | g·o], with g divided by Σ w, so that the kernel's w serves for α."""
        heads, keys = self.attention.heads, self.attention.keys
        sizes = [keys, self.width, heads, heads]
        own, shares, tops, dots = out[:, : sum(sizes)].split(sizes, 1)
        own.copy_(queries)
        self._normalise(gradient, scalars, shares)
        tops.copy_(scalars[:, heads:])
        block.device.dot_by_head(out, keys, output, self.width // heads, dots)

    def _end_gradient(self, with_values: bool, block: Block, sums: Tensor, out: Tensor) -> None:
        """out = dq or dk, and perhaps dx on top."""
        out.copy_(sums[:, : self.attention.keys])
        if self.vector:
            out.mul_(block.weights[self.vector].view(-1))
        if with_values:
            out.add_(sums[:, self.attention.keys :])

    def _vector_gradient(self, name: str, block: Block, sums: Tensor, own: Tensor) -> None:
        keys = self.attention.keys
        block.device.sum_rows(sums[:, :keys] * own[:, :keys], block.gradient(name).view(-1))

    def _attend(self, scope: Scope, far: str, own: str, way: int) -> str:
        attention, transposed = replace(self.attention, way=way), way == TO_SOURCES
        given = (far, own), scope.name(f"sums {way}"), attention, self.vector, self.dropout, self.stream
        op = AttendQueries(*given, layer=self.layer, edges=self.edges, transposed=transposed)
        sums = scope.add(op, attention.sums_width, transposed)
        for name in scope.trained(*self.weights) if way != FORWARD else ():
            change = Apply((sums, own), None, partial(self._vector_gradient, name), attention.keys, (name,))
            scope.add(change, beyond=transposed)
        return sums

    def forward(self, scope: Scope) -> Back:
        heads, (queries, *others) = self.attention.heads, map(scope.rows, range(len(self.inputs)))
        width = padded(self.attention.first_value + self.width)
        sources = scope.add(Join(tuple(others), scope.name("sources")), width, beyond=True)
        sums = self._attend(scope, sources, queries, FORWARD)
        scope.add(Apply((sums,), scope.output, self._output, heads), self.width)
        if any(map(scope.needs_gradient, range(len(self.inputs)))) or scope.trained(*self.weights):
            scalars = scope.add(Columns((sums,), scope.name("scalars"), self.width), 2 * heads)
            scope.program.precise.update((scalars, scope.output))  # a row's e add up to 0 only with the exact o
        return partial(self._backward, scope, sources)

    def _backward(self, scope: Scope, sources: str, gradient: str) -> None:
        name, attention, trained = scope.name, self.attention, scope.trained(*self.weights)

        def pass_back(index: int, sums: str) -> None:
            if index == VALUES:
                op: Apply | Columns = Columns((sums,), name("dx"), attention.keys)
            else:
                op = Apply((sums,), name(f"d{index}"), partial(self._end_gradient, index == KEYS and attention.shared))
            scope.pass_back(index, scope.add(op, self.inputs[index].width, beyond=index != QUERIES))

        given = scope.rows(QUERIES), gradient, scope.output, name("scalars")
        width = padded(attention.keys + self.width, 2 * attention.heads)
        targets = scope.add(TargetRows(given, name("targets"), self._target_rows, attention.heads), width)
        passes = (
            (TO_TARGETS, sources, targets, [QUERIES]),
            (TO_SOURCES, targets, sources, range(KEYS, len(self.inputs))),
        )
        for way, far, own, inputs in passes:
            if (wanted := list(filter(scope.needs_gradient, inputs))) or trained:
                sums = self._attend(scope, far, own, way)
                for index in wanted:
                    pass_back(index, sums)
