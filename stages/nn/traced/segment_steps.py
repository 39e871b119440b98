"""A segment as a step, and as the ops of a program."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from outcrop.stages.nn.lowering.step import Back, Scope, Step
from outcrop.stages.nn.traced.segment import Segment, SegmentPart, packed
from outcrop.stages.nn.tracing.applied import Top
from outcrop.stages.runtime.program.block import Block, Subgraph
from outcrop.stages.runtime.program.op import CpuChunks, Memory, Op, Regather, Widths
from outcrop.stages.runtime.program.program import ALL
from outcrop.stages.runtime.program.row_ops import Apply, Columns, Join


def _keep_greatest(whole: Tensor, found: Tensor) -> None:
    """The first row says whether any block has come before."""
    whole[1].copy_(torch.where(whole[0] > 0, torch.maximum(whole[1], found), found))
    whole[0].fill_(1)


@dataclass(frozen=True)
class Job:
    """One run of a step, forward or backward."""

    step: Computed
    names: tuple[str, ...]  # of its inputs
    output: str
    wanted: tuple[int, ...] = ()  # the inputs that get a gradient
    weights: tuple[str, ...] = ()
    backward: bool = False

    def sums(self) -> dict[str, tuple[int, ...]]:
        """A total's last row has its values."""
        inputs = self.step.inputs
        if self.backward:
            return {
                f"d{self.names[index]}": (1, inputs[index].width) for index in self.wanted if inputs[index].is_total
            }
        return (
            {self.output: (1 + isinstance(self.step.segment.root, Top), self.step.width)} if self.step.is_total else {}
        )

    def _add_up(self, block: Block, result: Tensor) -> None:
        whole, found = block.sums[self.output], result.reshape(-1).double()
        if isinstance(self.step.segment.root, Top):
            block.in_turn(partial(_keep_greatest, whole, found))
        elif self.step.updates:
            block.in_turn(lambda: whole[0].copy_(found))
        else:
            block.add(self.output, found[None])

    def run(
        self,
        block: Block,
        subgraph: Subgraph | None,
        rows: Sequence[Tensor],
        gradient: Tensor | None,
        shares: dict[int, Tensor],
    ) -> Tensor | None:
        """`rows` are the inputs that are no totals. Return the output; or add their gradients to `shares`."""
        segment, tensors = self.step.segment, [*rows, *(block.sums[name][-1:] for name in self.names[len(rows) :])]
        segment = segment.on_cpu or segment if block.device.name == "cpu" else segment
        sources, places = {value: tensors[index] for value, index in segment.stored}, dict(segment.stored)
        wanted = {value for value, index in segment.stored if index in self.wanted and value in segment.reached}
        part = SegmentPart(block, subgraph, segment, sources, wanted)
        if not self.backward:
            if not self.step.is_total:
                return packed(segment.root.form, segment.forward(part))
            self._add_up(block, segment.forward(part))
            return None
        gradient = block.sums[f"d{self.output}"] if gradient is None else gradient
        for value, where, share in segment.backward(part, gradient, self.weights):
            if (index := places[value]) not in shares:
                block.add(f"d{self.names[index]}", share)
            elif where is None:
                shares[index].add_(share)
            else:
                block.in_turn(partial(block.device.add_rows, shares[index], where, share))
        return None


@dataclass(frozen=True)
class SegmentOp(Op):
    job: Job = field(kw_only=True)

    def sums(self) -> dict[str, tuple[int, ...]]:
        return self.job.sums()

    def greatest(self) -> tuple[str, ...]:
        """Every block finds the same for a buffer."""
        step = self.job.step
        return tuple(self.sums()) * (not self.job.backward and bool(isinstance(step.segment.root, Top) or step.updates))

    def gradients(self) -> tuple[str, ...]:
        return self.job.weights


@dataclass(frozen=True)
class RowWise(SegmentOp):
    """Backward, any last input is the output's gradient, and the output is the wanted inputs' side by side."""

    exact = True  # on rows that have no input it might make NaNs, which a zero gradient would not stop

    def memory(self, width: Widths) -> Memory:
        return Memory(self.job.step.segment.cost.node // 4)

    def run(self, block: Block) -> None:
        job, rows = self.job, [block[name] for name in self.inputs]
        gradient = rows.pop() if job.backward and not job.step.is_total else None
        wanted = [index for index in job.wanted if index < len(rows)]
        shares = block[self.output].zero_().split([rows[index].shape[1] for index in wanted], 1) if wanted else ()
        if (result := job.run(block, None, rows, gradient, dict(zip(wanted, shares, strict=True)))) is not None:
            block[self.output].copy_(result)


@dataclass(frozen=True)
class OnEdges(SegmentOp, Regather):
    """Its source is the step's `gathered` inputs, side by side. Any second input has the others, and then any gradient.

    Backward, the output is the gradient of the source if it scatters, and otherwise that of those others.
    """

    def apply(self, block: Block, subgraph: Subgraph, second: Tensor | None) -> Tensor | None:
        job, step = self.job, self.job.step
        far, own = step.widths[: step.gathered], step.widths[step.gathered :]
        rows, gradient, result = list(subgraph.source.split(far, 1) if far else ()), None, None
        if second is not None:
            *others, rest = second.split([*own, second.shape[1] - sum(own)], 1)
            rows, gradient = rows + others, rest if rest.shape[1] else None
        shares = dict(enumerate(subgraph.gradients.split(far, 1))) if self.scatters else {}
        if job.backward and self.output and not self.scatters:
            result = rows[-1].new_zeros(subgraph.own, sum(own))
            shares = dict(enumerate(result.split(own, 1), len(far)))
        found = job.run(block, subgraph, rows, gradient, shares)
        return result if job.backward else found


@dataclass(frozen=True, eq=False)
class Computed(Step):
    """Its inputs that are `gathered` come first, and those that are totals last."""

    segment: Segment
    buffer: str | None = None  # that it `updates`

    by_autograd = True

    @property
    def weights(self) -> tuple[str, ...]:
        return self.segment.weights

    @property
    def varies(self) -> bool:
        return bool(self.buffer) or any(each.varies for each in self.segment.members)

    @property
    def reach(self) -> int:
        return {None: 0, "target": 1, "source": ALL}[self.segment.side]

    @property
    def is_total(self) -> bool:
        return not self.segment.root.form.domain

    @property
    def updates(self) -> str | None:
        return self.buffer

    @property
    def widths(self) -> list[int]:
        """Return those of the inputs that have rows."""
        return [each.width for each in self.inputs if not each.is_total]

    @property
    def _far(self) -> int:
        return self.edges.source if self.segment.side == "target" else self.edges.target

    @property
    def gathered(self) -> int:
        """Count the inputs that it reads along edges: those on the type at the other end."""
        return sum(each.domain == self._far for each in self.inputs if self.segment.side and not each.is_total)

    def reach_into(self, index: int) -> int:
        return 0 if self.gathered <= index < len(self.widths) else self.reach

    def passes_gradient(self, index: int) -> bool:
        return any(at == index and value in self.segment.reached for value, at in self.segment.stored)

    def _joined(self, scope: Scope, rows: tuple[str, ...], name: str, far: bool) -> str:
        if len(rows) == 1:
            return rows[0]
        name = scope.name(name)
        scope.program.precise.update([name] * bool(scope.program.precise.intersection(rows)))
        op = Join(rows, name) if rows else Apply((), name, lambda block, out: out.zero_())
        width = sum(map(scope.program.width, rows)) or 1
        return scope.add(op, width, beyond=far, domain=self._far if far else self.domain)

    def _op(self, scope: Scope, job: Job, inputs: tuple[str, ...], output: str | None, scatters: bool = False) -> Op:
        if not self.segment.side:
            return RowWise(inputs, output, job=job)
        cost, arrays = self.segment.cost, self.segment.arrays
        weighted, transposed = bool(arrays.pop("edge_weights", 0)), self.segment.side == "source"
        sizes = scope.program.reach(scope.hops), cost.node, cost.edge, cost.padded, tuple(arrays), sum(arrays.values())
        op = partial(OnEdges, job=job, layer=self.layer, weighted=weighted, transposed=transposed, edges=self.edges)
        on_cpu = None
        if own := self.segment.on_cpu:
            on_cpu = CpuChunks(own.cost.node, own.cost.edge + own.scattered_bytes * job.backward, own.widest)
        return op(inputs, output, *sizes, scatters or (job.backward and not output), on_cpu=on_cpu)

    def _with(self, scope: Scope, source: tuple[str, ...], own: tuple[str, ...], name: str) -> tuple[str, ...]:
        """Return an op's inputs."""
        return (*source, self._joined(scope, own, name, far=False)) if source and own else source + own

    def forward(self, scope: Scope) -> Back:
        job, root = Job(self, tuple(map(scope.rows, range(len(self.inputs)))), scope.output), self.segment.root
        rows = job.names[: len(self.widths)]
        # A maximum is compared with what it was taken of, and whole numbers are stored in limbs.
        scope.program.precise.update(rows * isinstance(root, Top), [scope.output] * (root.form.dtype != torch.float32))
        source = (self._joined(scope, rows[: self.gathered], "source", far=True),) if self.segment.side else ()
        inputs = self._with(scope, source, rows[self.gathered :], "own")
        scope.add(self._op(scope, job, inputs, None if self.is_total else scope.output), self.width)
        return partial(self._backward, scope, job, source)

    def _backward(self, scope: Scope, job: Job, source: tuple[str, ...], gradient: str) -> None:
        """The gathered inputs and the others get their gradients from an op each. The first adds to all the sums."""
        wanted, rows = tuple(filter(scope.needs_gradient, range(len(self.inputs)))), len(self.widths)
        own = job.names[self.gathered : rows] + (gradient,) * (not self.is_total)
        inputs, weights = self._with(scope, source, own, "own back"), scope.trained(*self.weights)
        sides = range(self.gathered), range(self.gathered, rows)
        groups = [[at for at in side if source or at in wanted] for side in sides if set(side) & set(wanted)]
        totals = [at for at in wanted if at >= rows]
        for number, given in enumerate(groups or [[]]):
            mine = tuple(at for at in wanted if at in given or (at in totals and not number))
            back = replace(job, wanted=mine, weights=() if number else weights, backward=True)
            lows, output = [0, *accumulate(self.widths[at] for at in given)], scope.name("back" + "'" * number)
            far = bool(given) and given[0] < self.gathered
            scope.add(self._op(scope, back, inputs, output if given else None, far), lows[-1], beyond=far)
            for at in (at for at in given if at in wanted):
                columns = Columns((output,), f"{output}.{at}", lows[given.index(at)])
                scope.pass_back(at, scope.add(columns, self.widths[at], beyond=far) if given[1:] else output)
        for at in totals:
            scope.pass_back(at, f"d{job.names[at]}")
