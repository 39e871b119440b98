"""Segments as ops of a program."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from outcrop.stages.nn.core import batch_norm
from outcrop.stages.nn.traced.refusal import blaming
from outcrop.stages.nn.traced.segments import Edges, Segment
from outcrop.stages.nn.traced.whole_graph import Measured, Rows
from outcrop.stages.runtime.program.block import Block, Subgraph
from outcrop.stages.runtime.program.op import Memory, Op, Regather, Widths


@dataclass(frozen=True)
class Job:
    """One way to run a segment: forward or backward, to the end or only as far as one batch norm's sums."""

    segment: Segment
    parameters: Callable[[], dict[str, Tensor]]  # the trained weights, as the model holds them now
    weights: tuple[str, ...] = ()  # those of them that it uses
    backward: bool = False
    site: int | None = None
    columns: int = 0  # of that batch norm

    def sums(self) -> dict[str, tuple[int, ...]]:
        if self.site is None:
            return {}
        return (
            {f"slopes {self.site}": (2, self.columns)} if self.backward else {f"moments {self.site}": (3, self.columns)}
        )

    def gradients(self) -> tuple[str, ...]:
        return self.weights if self.backward and self.site is None else ()

    def run(self, rows: Rows, inputs: Sequence[Tensor], edges: Edges | None, gradient: Tensor | None) -> Tensor | None:
        """Return the output, or the gradients of the inputs that have one, side by side."""
        segment = self.segment
        rows.measuring, rows.watch = None if self.backward else self.site, rows.block.watch
        place = (segment.leaves or [segment.root])[0].meta["place"]
        with blaming("running the model on a part of the graph", "Make it work on any subgraph.", place):
            if gradient is None:
                with torch.no_grad(), suppress(Measured):
                    return segment.evaluate(inputs, rows, edges)
                return None
            # On a GPU, autograd would otherwise work on a thread of its own.
            with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
                inputs = [
                    x.detach().requires_grad_(segment.values[node].trained)
                    for node, x in zip(segment.inputs, inputs, strict=True)
                ]
                return self._back(rows, inputs, segment.evaluate(inputs, rows, edges), gradient)

    def _back(self, rows: Rows, inputs: Sequence[Tensor], output: Tensor, gradient: Tensor) -> Tensor | None:
        block, corrections = rows.block, rows.corrections(-1 if self.site is None else self.site)
        outputs, gradients = zip((output, gradient), *corrections, strict=True)
        if self.site is not None:
            normed = next(each.standardized for each in rows.normed if each.site == self.site)
            wanted = [normed] * normed.requires_grad
            for found in (
                torch.autograd.grad(outputs, wanted, gradients, materialize_grads=True) if wanted else [normed * 0]
            ):
                block.add(f"slopes {self.site}", batch_norm.slopes_of(found, normed.detach()))
            return None
        parameters = self.parameters()
        wanted = [parameters[name] for name in self.weights] + [x for x in inputs if x.requires_grad]
        results = torch.autograd.grad(outputs, wanted, gradients, materialize_grads=True)
        for name, share in zip(self.weights, results, strict=False):
            block.add(name, share)
        rest = results[len(self.weights) :]
        return torch.cat(rest, 1) if len(rest) > 1 else next(iter(rest), None)


@dataclass(frozen=True)
class SegmentOp(Op):
    """Its inputs are the segment's, and in backward then the gradient of its output."""

    job: Job = field(kw_only=True)

    def sums(self) -> dict[str, tuple[int, ...]]:
        return self.job.sums()

    def gradients(self) -> tuple[str, ...]:
        return self.job.gradients()

    def backward(self, gradient: str, output: str | None) -> Self:
        """It computes the segment again, and asks autograd."""
        return replace(self, inputs=(*self.inputs, gradient), output=output, job=replace(self.job, backward=True))

    def up_to_norm(self, site: int, columns: int) -> Self:
        """Return the op that only adds up the sums of one batch norm."""
        return replace(self, output=None, job=replace(self.job, site=site, columns=columns))


@dataclass(frozen=True)
class RowWise(SegmentOp):
    node_bytes: int

    exact = True  # on rows that have no input it might make NaNs, which a zero gradient would not stop

    def memory(self, width: Widths) -> Memory:
        return Memory(self.node_bytes // 4)

    def run(self, block: Block) -> None:
        inputs = [block[name] for name in self.inputs]
        gradient = inputs.pop() if self.job.backward else None
        result = self.job.run(Rows(block), inputs, None, gradient)
        if result is not None and self.output:
            block[self.output].copy_(result)


@dataclass(frozen=True)
class Layer(SegmentOp, Regather):
    """Its source is the segment's inputs, side by side."""

    def apply(self, block: Block, subgraph: Subgraph, source: Tensor, gradient: Tensor | None) -> Tensor | None:
        segment, names, count = self.job.segment, subgraph.names, len(source)
        # Rows of nodes and of edges are told apart by their number, so a spare node breaks a tie.
        if count == subgraph.edges.shape[1]:
            names, source = np.append(names, names[:1]), torch.cat([source, source[:1]])
        widths = [math.prod(segment.values[node].row_shape or ()) for node in segment.inputs]
        inputs = [part.contiguous() for part in source.split(widths, 1)]
        index, weights = block.device.place(torch.from_numpy(subgraph.edges)), subgraph.weights
        edges = index, None if weights is None else block.device.place(torch.from_numpy(weights))
        result = self.job.run(Rows(block, names, subgraph.own), inputs, edges, gradient)
        if result is None or not self.output:
            return None
        if gradient is None or result.shape[1] == source.shape[1]:
            return result[:count]
        trained = [segment.values[node].trained for node in segment.inputs]
        parts = iter(result.split([width for width, has in zip(widths, trained, strict=True) if has], 1))
        return torch.cat(
            [next(parts) if has else torch.zeros_like(x) for x, has in zip(inputs, trained, strict=True)], 1
        )[:count]
