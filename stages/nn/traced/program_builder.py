"""Add a cut model's forward and backward passes to a program."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor, fx
from torch.nn.modules.batchnorm import _BatchNorm

from outcrop.stages.nn.core.model import Forward
from outcrop.stages.nn.traced.segment_ops import Job, Layer, RowWise, SegmentOp
from outcrop.stages.nn.traced.segments import Segment, Value
from outcrop.stages.nn.traced.tracer import Trace, aggregate, reads_weights
from outcrop.stages.runtime.program.op import Aggregate
from outcrop.stages.runtime.program.program import ALL, FEATURES, Program
from outcrop.stages.runtime.program.row_ops import Add, Apply, Columns, Join


@dataclass(frozen=True)
class Footprint:
    """What a segment was seen to use."""

    weights: tuple[str, ...]
    node_bytes: int
    edge_bytes: int


@dataclass(frozen=True)
class CutModel:
    """The model in one mode."""

    trace: Trace
    values: dict[fx.Node, Value]
    segments: list[Segment]
    needs: dict[Segment, Footprint]
    norms: list[_BatchNorm]  # by site
    embedding: fx.Node
    parameters: Callable[[], dict[str, Tensor]]

    def width(self, node: fx.Node) -> int:
        return math.prod(self.values[node].row_shape or ())


class Builder:
    def __init__(self, model: CutModel, program: Program) -> None:
        self._model, self._program = model, program
        self._names = {segment.root: f"${segment.root.name}" for segment in model.segments}
        self._names[model.trace.features] = program.constant(FEATURES, model.width(model.trace.features))
        self._ops: dict[Segment, Aggregate | SegmentOp] = {}
        self._hops: dict[fx.Node, int] = defaultdict(int)
        for segment in reversed(model.segments):
            hops = self._hops[segment.root] = ALL if segment.norms else self._hops[segment.root]
            for node in segment.inputs:
                self._hops[node] = max(self._hops[node], min(ALL, hops + segment.crosses))

    def forward(self, reorder: Callable[..., object] | None = None) -> Forward:
        """`reorder` is an op's function that puts the columns of the features in the model's order."""
        model, program = self._model, self._program
        if reorder:
            features, reordering = model.trace.features, Apply((FEATURES,), "reordered features", reorder)
            self._names[features] = program.add(reordering, self._hops[features], model.width(features))
            program.precise.add(self._names[features])
        for segment in model.segments:
            name, hops, root = self._names[segment.root], self._hops[segment.root], segment.root
            sources = [self._names[node] for node in segment.inputs]
            # The store's features lie by rows, not slabs; and a layer gathers from one activation.
            if (root.target is aggregate and sources == [FEATURES]) or (segment.leaves and sources[1:]):
                sources = [
                    program.add(Join(tuple(sources), f"{name}.source"), hops + 1, sum(map(program.width, sources)))
                ]
            self._ops[segment] = op = self._op(segment, tuple(sources), name)
            self._add(segment, op, segment.norms, model.width(root), model.values[root].density)
        return Forward(self._names[model.embedding], self._names[model.trace.output], self._backward)

    def _op(self, segment: Segment, inputs: tuple[str, ...], output: str) -> Aggregate | SegmentOp:
        if (root := segment.root).target is aggregate:
            return Aggregate(inputs, output, root.meta["norm"], layer=root.meta["layer"], weighted=reads_weights(root))
        needs = self._model.needs[segment]
        job = Job(segment, self._model.parameters, needs.weights)
        if not segment.leaves:
            return RowWise(inputs, output, needs.node_bytes, job=job)
        sizes, leaf = (self._program.reach(self._hops[root]), needs.node_bytes, needs.edge_bytes), segment.leaves[0]
        return Layer(inputs, output, *sizes, job=job, layer=leaf.meta["layer"], weighted=reads_weights(leaf))

    def _add(
        self, segment: Segment, op: Aggregate | SegmentOp, sites: Iterable[int], width: int, density: float = 1
    ) -> None:
        """Add an op, after those that take the sums of its batch norms."""
        hops = self._hops[segment.root]
        if isinstance(op, Aggregate):
            self._program.add(op, hops + op.transposed, width)
            return
        for site in sites:
            self._program.add(op.up_to_norm(site, self._model.norms[site].num_features), hops)
        self._program.add(op, hops + (isinstance(op, Layer) and op.scatters), width, density)

    def _backward(self, logits: str) -> None:
        model, program = self._model, self._program
        shares: dict[fx.Node, list[str]] = defaultdict(list, {model.trace.output: [logits]})
        for segment in reversed(model.segments):
            root, name = segment.root, f"d{self._names[segment.root]}"
            if not shares[root] or not model.values[root].trained:
                continue
            gradient, *others = shares[root]
            if others:
                hops = max(program.activations[each].hops for each in shares[root])
                gradient = program.add(Add(tuple(shares[root]), name), hops, model.width(root))
            trained = [node for node in segment.inputs if model.values[node].trained]
            given = segment.inputs if segment.leaves and trained else trained
            output, width = f"{name}.back" if given else None, sum(map(model.width, given))
            self._add(segment, self._ops[segment].backward(gradient, output), reversed(segment.norms), width)
            low = 0
            for node in given:
                assert output
                if node in trained and given[1:]:
                    part = Columns((output,), f"{output}.{node.name}", low)
                    shares[node].append(program.add(part, program.activations[output].hops, model.width(node)))
                elif node in trained:
                    shares[node].append(output)
                low += model.width(node)
