"""Add a cut model's forward and backward passes to a program."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor, fx
from torch.nn.modules.batchnorm import _BatchNorm

from outcrop.stages.nn.core.model import Forward
from outcrop.stages.nn.traced.segment_ops import Job, Layer, RowWise
from outcrop.stages.nn.traced.segments import Segment, Value
from outcrop.stages.nn.traced.tracer import Trace, aggregate, reads_weights
from outcrop.stages.runtime.program.ops import Add, Aggregate, Apply, Columns, Join
from outcrop.stages.runtime.program.program import ALL, FEATURES, Program


@dataclass(frozen=True)
class Needs:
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
    needs: dict[Segment, Needs]
    norms: list[_BatchNorm]  # by site
    embedding: fx.Node
    parameters: Callable[[], dict[str, Tensor]]

    def width(self, node: fx.Node) -> int:
        return math.prod(self.values[node].row_shape or ())


def _aggregation(node: fx.Node, source: str, output: str | None, transposed: bool) -> Aggregate:
    norm, layer = node.meta["norm"], node.meta["layer"]
    return Aggregate((source,), output, norm, layer=layer, transposed=transposed, weighted=reads_weights(node))


class Builder:
    def __init__(self, model: CutModel, program: Program) -> None:
        self._model, self._program = model, program
        self._names = {segment.root: f"${segment.root.name}" for segment in model.segments}
        self._names[model.trace.features] = program.constant(FEATURES, model.width(model.trace.features))
        self._sources: dict[Segment, list[str]] = {}
        self._hops: dict[fx.Node, int] = defaultdict(int)
        for segment in reversed(model.segments):
            hops = self._hops[segment.root] = ALL if segment.norms else self._hops[segment.root]
            for node in segment.inputs:
                self._hops[node] = max(self._hops[node], min(ALL, hops + segment.crosses))

    def forward(self, reorder: Callable[..., object] | None = None) -> Forward:
        """`reorder` is a step's function that puts the columns of the features in the model's order."""
        model, program = self._model, self._program
        if reorder:
            features, step = model.trace.features, Apply((FEATURES,), "reordered features", reorder)
            self._names[features] = program.add(step, self._hops[features], model.width(features))
            program.precise.add(self._names[features])
        for segment in model.segments:
            name, hops, root = self._names[segment.root], self._hops[segment.root], segment.root
            sources = [self._names[node] for node in segment.inputs]
            # The store's features lie by rows, not slabs; and a layer gathers from one activation.
            if (root.target is aggregate and sources == [FEATURES]) or (segment.leaves and sources[1:]):
                sources = [
                    program.add(Join(tuple(sources), f"{name}.source"), hops + 1, sum(map(program.width, sources)))
                ]
            self._sources[segment] = sources
            if root.target is aggregate:
                program.add(_aggregation(root, sources[0], name, False), hops, model.width(root))
                continue
            for site in segment.norms:
                self._add(segment, None, None, site)
            self._add(segment, name, None, None, model.width(root), model.values[root].density)
        return Forward(self._names[model.embedding], self._names[model.trace.output], self._backward)

    def _add(
        self,
        segment: Segment,
        output: str | None,
        gradient: str | None,
        site: int | None,
        width: int = 0,
        density: float = 1,
    ) -> None:
        model, needs, hops = self._model, self._model.needs[segment], self._hops[segment.root]
        job = Job(segment, model.parameters, needs.weights, gradient is not None)
        if site is not None:
            job = replace(job, site=site, columns=model.norms[site].num_features)
        inputs = (*self._sources[segment], *filter(None, [gradient]))
        if not segment.leaves:
            self._program.add(RowWise(inputs, output, job, needs.node_bytes), hops, width, density)
            return
        costs, leaf = (needs.node_bytes, needs.edge_bytes), segment.leaves[0]
        layer, weighted = leaf.meta["layer"], reads_weights(leaf)
        step = Layer(inputs, output, self._program.reach(hops), *costs, job, layer=layer, weighted=weighted)
        self._program.add(step, hops + step.scatters, width, density)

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
            if root.target is aggregate:
                program.add(_aggregation(root, gradient, output, True), self._hops[root] + 1, width)
            else:
                for site in reversed(segment.norms):
                    self._add(segment, None, gradient, site)
                self._add(segment, output, gradient, None, width)
            low = 0
            for node in given:
                assert output
                if node in trained and given[1:]:
                    part = Columns((output,), f"{output}.{node.name}", low)
                    shares[node].append(program.add(part, program.activations[output].hops, model.width(node)))
                elif node in trained:
                    shares[node].append(output)
                low += model.width(node)
