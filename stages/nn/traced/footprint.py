"""Find which weights a segment trains, and what it allocates for each node and each edge, by running it."""

import math
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from outcrop.stages.nn.traced.probe import host_block
from outcrop.stages.nn.traced.program_builder import Footprint
from outcrop.stages.nn.traced.refusal import blaming
from outcrop.stages.nn.traced.segments import Segment
from outcrop.stages.nn.traced.tracer import aggregate
from outcrop.stages.nn.traced.whole_graph import WholeGraph
from outcrop.stages.runtime.program.block import Run

FEW, MANY_NODES, MANY_EDGES = 7, 257, 521
NORM_COPIES = 4  # of its input, that our batch norm holds beyond torch's
MARGIN = 1.25  # for what an operation allocates inside itself


class Peak(TorchDispatchMode):
    """The most bytes that operations' results hold at once, other than those with the shape of a weight."""

    def __init__(self, weights: set[torch.Size]) -> None:
        super().__init__()
        self.peak, self._weights, self._live = 0, weights, dict[int, int]()

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = operation(*arguments, **(keywords or {}))
        for tensor in () if operation.is_view else tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided and tensor.shape not in self._weights:
                storage = tensor.untyped_storage()
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage), None)
        self.peak = max(self.peak, sum(self._live.values()))
        return result


def _run(
    segment: Segment, parameters: dict[str, Tensor], nodes: int, edges: int, training: bool
) -> tuple[int, list[str]]:
    names, used = np.arange(nodes, dtype=np.int32), list[str]()
    rows = WholeGraph(host_block(names, np.arange(nodes), Run({})), names)
    shapes = {shape for each in parameters.values() for shape in (each.shape, each.shape[::-1])}
    with Peak(shapes) as mode, torch.set_grad_enabled(training):
        values = [segment.values[node] for node in segment.inputs]
        inputs = [torch.rand(nodes, math.prod(each.row_shape or ()), requires_grad=each.trained) for each in values]
        index = torch.stack([torch.randint(1, nodes, (edges,)), torch.zeros(edges, dtype=torch.int64)])
        output = segment.evaluate(inputs, rows, (index, torch.rand(edges)) if segment.leaves else None)
        if output.requires_grad:
            wanted = [*parameters.values(), *(x for x in inputs if x.requires_grad)]
            found = torch.autograd.grad(output, wanted, torch.ones_like(output), allow_unused=True)
            used = [name for name, gradient in zip(parameters, found, strict=False) if gradient is not None]
    return mode.peak + max(nodes, edges) * 4 * NORM_COPIES * sum(norm.num_features for norm in rows.modules), used


def measure(segment: Segment, parameters: dict[str, Tensor], training: bool) -> Footprint:
    """The peak for n nodes and e edges is at most that for the nodes alone plus that for the edges alone."""
    if segment.root.target is aggregate:
        return Footprint((), 0, 0)
    place = (segment.leaves or [segment.root])[0].meta["place"]
    with blaming("running the model on a part of the graph", "Make it work on any number of nodes.", place):
        by_nodes, used = _run(segment, parameters, MANY_NODES, FEW, training)
        by_edges = _run(segment, parameters, FEW, MANY_EDGES, training)[0] if segment.leaves else 0
    return Footprint(tuple(used), math.ceil(MARGIN * by_nodes / MANY_NODES), math.ceil(MARGIN * by_edges / MANY_EDGES))
