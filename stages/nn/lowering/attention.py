"""GAT's attention. For each head, with z = H·Wᵀ, s = z·a_src and t = z·a_dst, and one loop on each node:

    o[v] = Σ α·m·z[u]        α = softmax over v's in-edges of leaky(s[u] + t[v]);  m = the edge's dropout mask

Backward needs no value for each edge. With g the gradient of o, D = g·o, and l the slope of leaky at an edge:

    dz[u] = Σ α·m·g[v]       ds[u] = z[u]·Σ α·m·l·g[v] − Σ α·l·D[v]       over u's out-edges
    dt[v] = g[v]·r[v]        r[v] = Σ α·m·l·z[u] − o[v]·Σ α·l              over v's in-edges

So one kernel serves both ways, and neither scatters. Between node types, t comes from a projection of the target's own
rows, no loop is added, and a node with no in-edge gets zeros.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from outcrop.pipeline.base.sizes import round_up
from outcrop.stages.kernels.device import Attention
from outcrop.stages.nn.lowering.step import AlongEdges, Back, Scope
from outcrop.stages.runtime.planner.block_sizes import SLAB_STEP
from outcrop.stages.runtime.program.op import Reduce
from outcrop.stages.runtime.program.program import FEATURES
from outcrop.stages.runtime.program.row_ops import Apply, Columns, Join, Linear

if TYPE_CHECKING:
    from torch import Tensor

    from outcrop.stages.graph.tiles import Strip
    from outcrop.stages.kernels.device import Slab
    from outcrop.stages.runtime.program.block import Block


def padded(columns: int, scalars: int = 0) -> int:
    """Wide source rows are padded to whole cache lines, which makes gathering them about a sixth quicker."""
    return round_up(columns + scalars, SLAB_STEP) if columns >= 8 * SLAB_STEP else columns + scalars


@dataclass(frozen=True)
class Attend(Reduce):
    attention: Attention
    dropout: float
    stream: int  # of its masks

    def begin(self, out: Tensor) -> None:
        out.zero_()[:, -self.attention.heads :].fill_(-float("inf"))

    def add(self, block: Block, strip: Strip, slab: Slab, first: bool) -> None:
        own, masks = block[self.inputs[1]], block.dropout(self.dropout, self.stream)
        ends = masks, block.far_ingest_rows
        block.device.attend(strip, block.nodes, slab, self.attention, own, *ends, block[self.output], first=first)


@dataclass(frozen=True, eq=False)
class Attended(AlongEdges):
    """Its heads lie side by side, unless `width` is that of one, and they are averaged.

    Any second input is the z that t is taken from.
    """

    heads: int
    channels: int  # of each head
    weight: str
    source_vectors: str  # a_src and a_dst, each (1, heads, channels)
    target_vectors: str
    dropout: float
    stream: int  # of its masks
    loops: bool = True

    @property
    def weights(self) -> tuple[str, ...]:
        return self.weight, self.source_vectors, self.target_vectors

    def reach_into(self, index: int) -> int:
        return 0 if index else 1

    @property
    def columns(self) -> int:
        return self.heads * self.channels

    def _by_head(self, rows: Tensor, first: int = 0) -> Tensor:
        """View `columns` columns as (rows, heads, channels)."""
        return rows[:, first : first + self.columns].unflatten(1, (self.heads, self.channels))

    def _scalar(self, sums: Tensor, index: int) -> Tensor:
        return sums[:, -3 * self.heads :].chunk(3, 1)[index]

    def _total(self, sums: Tensor) -> Tensor:
        """Return Σ w as (rows, heads, 1). It is at least 1, unless the row has no edge and all its sums are 0."""
        total = self._scalar(sums, 0)[..., None]
        return total if self.loops else total.clamp(min=0.5)

    def _scoring(self, block: Block, name: str) -> Tensor:
        """Return a (columns, heads) matrix that takes z to its scores."""
        vectors = block.weights[name][0]
        matrix = vectors.new_zeros(self.heads, self.channels, self.heads)
        matrix.diagonal(0, 0, 2).copy_(vectors.T)
        return matrix.view(self.columns, self.heads)

    def _scores(self, name: str, block: Block, projected: Tensor, out: Tensor) -> None:
        vectors = block.weights[name].view(1, -1)
        block.device.dot_by_head(projected, 0, vectors, self.channels, out)

    def _project(self, block: Block, source: Tensor, out: Tensor) -> None:
        """out = [z | s]."""
        block.device.product(source, block.weights[self.weight].T, out[:, : self.columns], False)
        self._source_scores(block, None, out)

    def _source_scores(self, block: Block, given: Tensor | None, out: Tensor) -> None:
        if given is not None:
            out[:, : self.columns].copy_(given)
        self._scores(self.source_vectors, block, out, out[:, self.columns : self.columns + self.heads])

    def _output(self, block: Block, sums: Tensor, out: Tensor) -> None:
        self._by_head(out).copy_(self._by_head(sums)).div_(self._total(sums))

    def _pull(self, block: Block, sums: Tensor, output: Tensor, out: Tensor) -> None:
        """out = r."""
        pull = self._by_head(out).copy_(self._by_head(sums, self.columns))
        pull.addcmul_(self._by_head(output), self._scalar(sums, 1)[..., None], value=-1)
        pull.div_(self._total(sums))

    def _log_sum(self, block: Block, sums: Tensor, out: Tensor) -> None:
        out.copy_(self._total(sums)[..., 0]).log_().add_(self._scalar(sums, 2))

    def _average(self, block: Block, output: Tensor, out: Tensor) -> None:
        out.copy_(self._by_head(output).mean(1))

    def _repeat(self, block: Block, gradient: Tensor, out: Tensor) -> None:
        self._by_head(out).copy_(gradient[:, None]).div_(self.heads)

    def _dot(self, block: Block, left: Tensor, right: Tensor, out: Tensor) -> None:
        block.device.dot_by_head(left, 0, right, self.channels, out)

    def _source_gradient(self, block: Block, sums: Tensor, projected: Tensor, out: Tensor) -> None:
        """out = ds."""
        block.device.dot_by_head(sums, self.columns, projected, self.channels, out)
        out.sub_(self._scalar(sums, 1))

    def _whole_gradient(self, block: Block, sums: Tensor, *scores_and_out: Tensor) -> None:
        """out = dz, with what reaches z through its scores: ds, and dt unless there is a second input."""
        *scores, out = scores_and_out
        out.copy_(sums[:, : self.columns])
        for each, vectors in zip(scores, (self.source_vectors, self.target_vectors), strict=False):
            out.addmm_(each, self._scoring(block, vectors).T)

    def _own_gradient(self, block: Block, dt: Tensor, out: Tensor) -> None:
        out.zero_().addmm_(dt, self._scoring(block, self.target_vectors).T)

    def _vector_gradient(self, name: str, block: Block, scores: Tensor, projected: Tensor) -> None:
        products = (scores.T @ projected[:, : self.columns]).view(self.heads, self.heads, self.channels)
        block.add(name, products.diagonal(0, 0, 1).T[None])

    def _attend(self, scope: Scope, inputs: tuple[str, str], output: str, slopes: bool, transposed: bool) -> str:
        attention = Attention(self.heads, self.columns, slopes, transposed, self.loops)
        op = Attend(
            inputs,
            output,
            attention,
            self.dropout,
            self.stream,
            layer=self.layer,
            edges=self.edges,
            transposed=transposed,
        )
        return scope.add(op, attention.sums_width, transposed)

    def _projected(self, scope: Scope, source: str, output: str) -> str:
        finish: Callable[..., None] = self._project
        if source == FEATURES and scope.features.by_column:
            source = scope.add(Linear((source,), f"{output}.alone", (self.weight,)), self.columns, beyond=True)
            finish = self._source_scores
        return scope.add(Apply((source,), output, finish), padded(self.columns, self.heads), beyond=True)

    def _gather(self, scope: Scope, tag: str, slopes: bool) -> dict[str, str]:
        """Add the forward ops, and with `slopes` all that backward needs of it. Return the activations by role."""
        names = {role: scope.name(f"{tag}{role}") for role in ("z", "s", "t", "sums", "o", "r", "top")}
        if self.width == self.columns and not tag:
            names["o"] = scope.output
        scope.program.precise.update(names[role] for role in ("s", "t", "top"))  # they go into exponents
        source = scope.rows()
        target_scores = partial(self._scores, self.target_vectors)
        if self.inputs[1:]:
            scope.add(Apply((scope.rows(1),), names["t"], target_scores), self.heads)
        scope.program.barrier()
        self._projected(scope, source, names["z"])
        if not self.inputs[1:]:
            scope.add(Apply((names["z"],), names["t"], target_scores), self.heads, beyond=True)
        if slopes:
            scope.add(Columns((names["z"],), names["s"], self.columns), self.heads, beyond=True)
        sums = self._attend(scope, (names["z"], names["t"]), names["sums"], slopes, False)
        scope.add(Apply((sums,), names["o"], self._output, self.heads), self.columns)
        if slopes:
            scope.add(Apply((sums, names["o"]), names["r"], self._pull), self.columns)
            scope.add(Apply((sums,), names["top"], self._log_sum), self.heads)
        return names

    def forward(self, scope: Scope) -> Back:
        needed = any(map(scope.needs_gradient, range(len(self.inputs)))) or bool(scope.trained(*self.weights))
        names = self._gather(scope, "", slopes=needed and not scope.recompute)
        if self.width != self.columns:
            scope.add(Apply((names["o"],), scope.output, self._average, self.channels), self.channels)
        return partial(self._backward, scope, names)

    def _add_vector_gradient(self, scope: Scope, vectors: str, scores: str, projected: str, beyond: bool) -> None:
        if trained := scope.trained(vectors):
            scope.add(Apply((scores, projected), None, partial(self._vector_gradient, vectors), 0, trained), 0, beyond)

    def _backward(self, scope: Scope, names: dict[str, str], gradient: str) -> None:
        name, heads, columns = scope.name, self.heads, self.columns

        def by_head(output: str) -> str:
            averaged = self.width != columns
            return scope.add(Apply((gradient,), name(output), self._repeat), columns) if averaged else gradient

        if scope.recompute:
            names = self._gather(scope, "again.", slopes=True)
        spread = by_head("g")
        dots = [scope.add(Apply((spread, names[role]), name(f"g.{role}"), self._dot), heads) for role in "or"]
        if self.inputs[1:]:
            self._add_vector_gradient(scope, self.target_vectors, dots[1], scope.rows(1), False)
            if scope.needs_gradient(1):
                scope.pass_back(1, scope.add(Apply((dots[1],), name("down"), self._own_gradient), columns))
        scope.program.barrier()
        joined = Join((by_head("again.g"), names["t"], names["top"], dots[0]), name("back"))
        sums = self._attend(
            scope, (scope.add(joined, padded(columns, 3 * heads)), names["s"]), name("back.sums"), True, True
        )
        projected = self._projected(scope, scope.rows(), name("own.z")) if scope.recompute else names["z"]
        ds = scope.add(Apply((sums, projected), name("ds"), self._source_gradient), heads, beyond=True)
        scores = (ds,) if self.inputs[1:] else (ds, dots[1])
        for each, vectors in zip(scores, (self.source_vectors, self.target_vectors), strict=False):
            self._add_vector_gradient(scope, vectors, each, projected, True)
        whole = Apply((sums, *scores), name("dprojected"), self._whole_gradient)
        scope.pass_product(0, scope.add(whole, columns, beyond=True), self.weight)
