"""The steps that sum a node's in-neighbours, or take their maximum."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from outcrop.stages.nn.lowering.row_steps import Features
from outcrop.stages.nn.lowering.step import AlongEdges, Back, Scope, Step
from outcrop.stages.runtime.program.op import Aggregate, Norm, Reduce
from outcrop.stages.runtime.program.program import ALL
from outcrop.stages.runtime.program.row_ops import Add, Apply

if TYPE_CHECKING:
    from torch import Tensor

    from outcrop.stages.graph.tiles import Strip
    from outcrop.stages.kernels.device import Slab
    from outcrop.stages.runtime.program.block import Block


@dataclass(frozen=True, eq=False)
class Spread(Step):
    """Â · input, or Âᵀ · input, with Â normalised as `norm` says. With `eps`, Â gains (1 + that weight) · I."""

    norm: Norm
    weighted: bool = False
    transposed: bool = False
    eps: str | None = None  # which never changes

    @property
    def reach(self) -> int:
        return ALL if self.transposed else 1  # hops are counted along in-edges

    def _domain(self) -> int:
        return self.edges.ends(self.transposed)[0]

    def _add_own(self, block: Block, others: Tensor, own: Tensor, out: Tensor) -> None:
        out.copy_(others).addcmul_(own, block.weights[self.eps or ""] + 1)

    def _across(self, scope: Scope, source: str, output: str, back: bool) -> str:
        others, width, coded = f"{output}.others" if self.eps else output, self.width, False
        if not back and isinstance(self.inputs[0], Features):
            source, coded = scope.features.stored(scope.program, self.inputs[0].domain), scope.features.coded
        if (rows := scope.program.activations[source]).constant and not rows.learned:  # an aggregation needs slabs
            source = scope.add(Add((source,), scope.name("staged")), scope.program.width(source), beyond=True)
        sides = {"transposed": self.transposed != back, "weighted": self.weighted}
        scope.add(
            Aggregate((source,), others, self.norm, coded, layer=self.layer, edges=self.edges, **sides), width, back
        )
        if self.eps:
            scope.add(Apply((others, source if back else scope.rows()), output, self._add_own), width, back)
        return output

    def back_across(self, scope: Scope, gradient: str) -> str:
        return self._across(scope, gradient, scope.name("back"), back=True)

    def forward(self, scope: Scope) -> Back:
        self._across(scope, "" if isinstance(self.inputs[0], Features) else scope.rows(), scope.output, back=False)
        return lambda gradient: scope.pass_back(0, self.back_across(scope, gradient))


@dataclass(frozen=True)
class Maximize(Reduce):
    """See `Device.maximize`."""

    def begin(self, out: Tensor) -> None:
        out.zero_()
        if not self.transposed:
            out[:, : out.shape[1] // 2].fill_(-float("inf"))

    def add(self, block: Block, strip: Strip, slab: Slab, first: bool) -> None:
        own = block[self.inputs[1]] if self.transposed else None
        block.device.maximize(strip, block.nodes, slab, own, block[self.output])


def _greatest(block: Block, results: Tensor, out: Tensor) -> None:
    """As in PyG, a node with no in-edge gets zeros."""
    out.copy_(results[:, : out.shape[1]]).nan_to_num_(float("nan"), float("inf"), 0)


def _ties(block: Block, results: Tensor, out: Tensor) -> None:
    out.copy_(results[:, out.shape[1] :])


def _shares(block: Block, gradient: Tensor, ties: Tensor, greatest: Tensor, out: Tensor) -> None:
    shares, rest = out.chunk(2, 1)
    shares.copy_(gradient).div_(rest.copy_(ties).add_(1))
    rest.copy_(greatest)


@dataclass(frozen=True, eq=False)
class Greatest(AlongEdges):
    """The maximum over in-neighbours. Ties share a gradient evenly, as in torch.

    Those at zero are not counted, so an input that needs a gradient must come out of a ReLU, which stops theirs.
    """

    starts_scan = True

    def forward(self, scope: Scope) -> Back:
        name, width, source = scope.name, self.width, scope.rows()
        scope.program.barrier()
        dense = scope.add(Add((source,), name("dense")), width, beyond=True)
        results = scope.add(Maximize((dense,), name("maxima"), layer=self.layer, edges=self.edges), 2 * width)
        if scope.needs_gradient():
            scope.add(Apply((results,), name("ties"), _ties), width, density=0.01)
        scope.add(Apply((results,), scope.output, _greatest), width)

        def back(gradient: str) -> None:
            shares = scope.add(Apply((gradient, name("ties"), scope.output), name("shares"), _shares), 2 * width)
            spread = Maximize((shares, source), name("back"), layer=self.layer, edges=self.edges, transposed=True)
            scope.pass_back(0, scope.add(spread, width, beyond=True))

        return back
