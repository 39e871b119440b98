"""Find the scales that normalise a set of edges, from the degrees of their targets."""

from collections.abc import Iterable

import numpy as np

from outcrop.pipeline.stage import InputError
from outcrop.stages.graph.tiles import Strip
from outcrop.stages.kernels.cpu.bcsr import add_degrees, edges_of
from outcrop.stages.kernels.device import Device, Scaling
from outcrop.stages.runtime.program.op import ADDED_LOOPS, Norm
from outcrop.stages.runtime.scan.nodes import Nodes

ONES = np.empty(0, np.float32)


class Scales:
    """`nodes` are the edges' targets. Unless the norm is a sum, `visit` must be shown each block's in-edges."""

    def __init__(self, nodes: Nodes, norm: Norm, weighted: bool) -> None:
        self._nodes, self._norm, self._weighted = nodes, norm, weighted
        self._scale = ONES if norm == "sum" else np.empty(nodes.count, np.float32)
        self._loops = np.full(nodes.count, ADDED_LOOPS[norm], np.float32) if norm in ADDED_LOOPS else ONES
        # For each group, its nodes that have no loop. Its edge to itself stands for the others' loops.
        self._lacking = nodes.by_position("loops") if nodes.sizes is not None and norm != "sum" else None

    @property
    def vectors(self) -> list[np.ndarray]:
        """Return those that `visit` fills."""
        return [each for each in (self._scale, self._loops) if len(each)]

    def visit(self, block: int, strips: Iterable[Strip]) -> None:
        nodes, norm, loops, lacking = self._nodes, self._norm, self._loops, self._lacking
        (low, high), gcn = nodes.span(block), norm in ADDED_LOOPS
        rows, degrees = np.arange(low, high), np.zeros(high - low)
        if lacking is not None:
            loops[low:high] = 0
        # As in PyG, a mean divides by the number of edges, whatever their weights.
        for strip in strips if nodes.counted or (self._weighted and norm != "mean") else map(Strip.unweighted, strips):
            add_degrees(edges_of(strip, rows), rows, gcn, degrees, loops)
        if gcn:
            loops[low:high] += 0 if lacking is None else lacking[low:high]
            degrees += loops[low:high]
            degrees /= 1 if nodes.sizes is None else nodes.sizes[low:high]
        if degrees.min() < 0:
            model = "gcn" if gcn else "the model"
            raise InputError(
                f"the weights into {nodes.name(low + int(degrees.argmin()))} add up to {degrees.min():g}, and "
                f"{model} takes the square root of that. Make the weights positive, or use sage."
            )
        if norm != "mean":
            degrees **= 0.5
        self._scale[low:high] = np.divide(1, degrees, out=degrees, where=degrees > 0)

    def placed(self, device: Device) -> dict[bool, Scaling]:
        """Return the scaling of the adjacency, and under True that of its transpose."""
        scale, sizes = self._scale, self._nodes.sizes
        both, target = self._norm not in ("mean", "sum"), scale
        # A group's row is the mean of what its nodes would get.
        if sizes is not None and (both or (self._norm == "sum" and self._nodes.counted)):
            target = np.divide(scale if both else 1, sizes, dtype=np.float32)
        placed, loops = device.put(scale if both else ONES), device.put(self._loops)
        ends = placed, placed if both and target is scale else device.put(target)
        return {False: Scaling(*ends, loops), True: Scaling(ends[1], ends[0], loops)}
