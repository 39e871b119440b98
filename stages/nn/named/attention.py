"""GAT's hop. For each head, with z = H·Wᵀ, s = z·a_src and t = z·a_dst, and one loop on each node:

    o[v] = Σ α·m·z[u]        α = softmax over v's in-edges of leaky(s[u] + t[v]);  m = the edge's dropout mask

Backward needs no value for each edge. With g the gradient of o, D = g·o, and l the slope of leaky at an edge:

    dz[u] = Σ α·m·g[v]       ds[u] = z[u]·Σ α·m·l·g[v] − Σ α·l·D[v]       over u's out-edges
    dt[v] = g[v]·r[v]        r[v] = Σ α·m·l·z[u] − o[v]·Σ α·l              over v's in-edges

So one kernel serves both ways, and neither scatters.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from outcrop.pipeline.base.sizes import round_up
from outcrop.stages.kernels.device import Attention
from outcrop.stages.nn.named.parts import Back, Scope
from outcrop.stages.runtime.planner.block_sizes import SLAB_STEP
from outcrop.stages.runtime.program.op import Reduce
from outcrop.stages.runtime.program.program import FEATURES
from outcrop.stages.runtime.program.row_ops import Apply, Columns, Join, Linear

if TYPE_CHECKING:
    from torch import Tensor

    from outcrop.stages.graph.tiles import Strip
    from outcrop.stages.kernels.device import Slab
    from outcrop.stages.runtime.program.block import Block


@dataclass(frozen=True)
class Attend(Reduce):
    attention: Attention
    dropout: float
    stream: int  # of its masks

    def begin(self, out: Tensor) -> None:
        out.zero_()[:, -self.attention.heads :].fill_(-float("inf"))

    def add(self, block: Block, strip: Strip, slab: Slab, first: bool) -> None:
        own, masks = block[self.inputs[1]], block.dropout(self.dropout, self.stream)
        block.device.attend(strip, block.nodes, slab, self.attention, own, masks, block[self.output], loops=first)


@dataclass(frozen=True)
class AttentionHop:
    inward: int
    heads: int
    channels: int  # of each head
    averaged: bool  # over the heads, which otherwise lie side by side
    dropout: float
    prefix: str

    aggregated_once = reads_source_in_slabs = False

    @property
    def width(self) -> int:
        return self.heads * self.channels

    def _row_width(self, scalars: int) -> int:
        """Wide source rows are padded to whole cache lines, which makes gathering them about a sixth quicker."""
        columns = self.width + scalars * self.heads
        return round_up(columns, SLAB_STEP) if self.width >= 8 * SLAB_STEP else columns

    @property
    def weight(self) -> str:
        return f"{self.prefix}lin.weight"

    def _by_head(self, rows: Tensor, first: int = 0) -> Tensor:
        """View `width` columns as (rows, heads, channels)."""
        return rows[:, first : first + self.width].unflatten(1, (self.heads, self.channels))

    def _scalar(self, sums: Tensor, index: int) -> Tensor:
        return sums[:, -3 * self.heads :].chunk(3, 1)[index]

    def _scoring(self, block: Block, side: str) -> Tensor:
        """Return a (width, heads) matrix that takes z to its scores."""
        vectors = block.weights[f"{self.prefix}att_{side}"][0]
        matrix = vectors.new_zeros(self.heads, self.channels, self.heads)
        matrix.diagonal(0, 0, 2).copy_(vectors.T)
        return matrix.view(self.width, self.heads)

    def _scores(self, side: str, block: Block, projected: Tensor, out: Tensor) -> None:
        vectors = block.weights[f"{self.prefix}att_{side}"].view(1, -1)
        block.device.dot_by_head(projected, 0, vectors, self.channels, out)

    def _project(self, block: Block, source: Tensor, out: Tensor) -> None:
        """out = [z | s]."""
        block.device.product(source, block.weights[self.weight].T, out[:, : self.width], False)
        self._source_scores(block, None, out)

    def _source_scores(self, block: Block, given: Tensor | None, out: Tensor) -> None:
        if given is not None:
            out[:, : self.width].copy_(given)
        self._scores("src", block, out, out[:, self.width : self.width + self.heads])

    def _output(self, block: Block, sums: Tensor, out: Tensor) -> None:
        self._by_head(out).copy_(self._by_head(sums)).div_(self._scalar(sums, 0)[..., None])

    def _pull(self, block: Block, sums: Tensor, output: Tensor, out: Tensor) -> None:
        """out = r."""
        pull = self._by_head(out).copy_(self._by_head(sums, self.width))
        pull.addcmul_(self._by_head(output), self._scalar(sums, 1)[..., None], value=-1)
        pull.div_(self._scalar(sums, 0)[..., None])

    def _log_sum(self, block: Block, sums: Tensor, out: Tensor) -> None:
        out.copy_(self._scalar(sums, 0)).log_().add_(self._scalar(sums, 2))

    def _average(self, block: Block, output: Tensor, out: Tensor) -> None:
        out.copy_(self._by_head(output).mean(1))

    def _repeat(self, block: Block, gradient: Tensor, out: Tensor) -> None:
        self._by_head(out).copy_(gradient[:, None]).div_(self.heads)

    def _dot(self, block: Block, left: Tensor, right: Tensor, out: Tensor) -> None:
        block.device.dot_by_head(left, 0, right, self.channels, out)

    def _source_gradient(self, block: Block, sums: Tensor, projected: Tensor, out: Tensor) -> None:
        """out = ds."""
        block.device.dot_by_head(sums, self.width, projected, self.channels, out)
        out.sub_(self._scalar(sums, 1))

    def _whole_gradient(self, block: Block, sums: Tensor, ds: Tensor, dt: Tensor, out: Tensor) -> None:
        """out = dz, with what reaches z through its scores."""
        out.copy_(sums[:, : self.width])
        out.addmm_(ds, self._scoring(block, "src").T).addmm_(dt, self._scoring(block, "dst").T)

    def _vector_gradient(self, name: str, block: Block, scores: Tensor, projected: Tensor) -> None:
        products = (scores.T @ projected[:, : self.width]).view(self.heads, self.heads, self.channels)
        block.add(name, products.diagonal(0, 0, 1).T[None])

    def _attend(self, scope: Scope, inputs: tuple[str, str], output: str, slopes: bool, transposed: bool) -> str:
        attention = Attention(self.heads, self.width, slopes, transposed)
        masks = self.dropout * scope.program.training, -scope.number
        op = Attend(inputs, output, attention, *masks, layer=str(scope.number), transposed=transposed)
        return scope.add(op, attention.sums_width, transposed)

    def _projected(self, scope: Scope, source: str, output: str) -> str:
        finish: Callable[..., None] = self._project
        if source == FEATURES and scope.features.by_column:
            source = scope.add(Linear((source,), f"{output}.alone", (self.weight,)), self.width, 1)
            finish = self._source_scores
        return scope.add(Apply((source,), output, finish), self._row_width(1), 1)

    def _gather(self, scope: Scope, source: str, tag: str, slopes: bool) -> dict[str, str]:
        """Add the forward ops, and with `slopes` all that backward needs of it. Return the activations by role."""
        names = {role: scope.name(f"{tag}{role}") for role in ("z", "s", "t", "sums", "o", "r", "top")}
        scope.program.precise.update(names[role] for role in ("s", "t", "top"))  # they go into exponents
        scope.program.barrier()
        self._projected(scope, source, names["z"])
        scope.add(Apply((names["z"],), names["t"], partial(self._scores, "dst")), self.heads, 1)
        if slopes:
            scope.add(Columns((names["z"],), names["s"], self.width), self.heads, 1)
        sums = self._attend(scope, (names["z"], names["t"]), names["sums"], slopes, False)
        scope.add(Apply((sums,), names["o"], self._output), self.width)
        if slopes:
            scope.add(Apply((sums, names["o"]), names["r"], self._pull), self.width)
            scope.add(Apply((sums,), names["top"], self._log_sum), self.heads)
        return names

    def forward(self, scope: Scope, source: str) -> tuple[str, Back]:
        names = self._gather(scope, source, "", slopes=scope.program.training and not scope.recompute)
        output = names["o"]
        if self.averaged:
            output = scope.add(Apply((output,), scope.name("mean"), self._average, self.channels), self.channels)
        return output, partial(self._backward, scope, source, names)

    def _backward(self, scope: Scope, source: str, names: dict[str, str], gradient: str) -> str:
        name, heads, width = scope.name, self.heads, self.width

        def by_head(output: str) -> str:
            return scope.add(Apply((gradient,), name(output), self._repeat), width) if self.averaged else gradient

        if scope.recompute:
            names = self._gather(scope, source, "again.", slopes=True)
        spread = by_head("g")
        dots = [scope.add(Apply((spread, names[role]), name(f"g.{role}"), self._dot), heads) for role in "or"]
        scope.program.barrier()
        rows = scope.add(
            Join((by_head("again.g"), names["t"], names["top"], dots[0]), name("back")), self._row_width(3)
        )
        sums = self._attend(scope, (rows, names["s"]), name("back.sums"), True, True)
        projected = self._projected(scope, source, name("own.z")) if scope.recompute else names["z"]
        ds = scope.add(Apply((sums, projected), name("ds"), self._source_gradient), heads, 1)
        for scores, weight in ((ds, f"{self.prefix}att_src"), (dots[1], f"{self.prefix}att_dst")):
            scope.add(Apply((scores, projected), None, partial(self._vector_gradient, weight), 0, (weight,)), 0, 1)
        whole = scope.add(Apply((sums, ds, dots[1]), name("dprojected"), self._whole_gradient), width, 1)
        return scope.linear_back([whole], (self.weight,), source, beyond=1)
