"""Compute values on a whole probe."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from outcrop.stages.kernels.cpu.device import CpuKernels
from outcrop.stages.kernels.device import Device
from outcrop.stages.nn.recording.probe import Probe
from outcrop.stages.nn.rules.translator import ARRAYS
from outcrop.stages.nn.tracing.part import Part
from outcrop.stages.nn.tracing.sources import Constant
from outcrop.stages.nn.tracing.value import Value, ancestors
from outcrop.stages.runtime.program.block import Block, NodeVectors, Run, Subgraph


def constants_of(values: Sequence[Value]) -> dict[str, Tensor]:
    return {each.name: each.tensor for each in ancestors(values) if isinstance(each, Constant)}


class Whole(Part):
    """An opaque module is still shown a few nodes at a time, so that any dependence on the division shows."""

    def __init__(self, probe: Probe, weights: Mapping[str, Tensor], epoch: int = 0) -> None:
        (nodes, edges), ids, nothing = probe.size, torch.arange(probe.nodes), torch.empty(0)
        vectors = NodeVectors(cast(Device, CpuKernels()), ids.int().numpy(), None, None, edges)
        arrays = {ours: probe.arrays[theirs] for theirs, ours in ARRAYS.items() if theirs in probe.arrays}
        subgraph = Subgraph(nodes, probe.arrays["edge_index"], arrays, ids, ids, nothing, nothing)
        super().__init__(Block(Run(dict(weights), epoch=epoch), vectors, ids.numpy(), 1), subgraph)
        self.cuts = 0, 1, 3, nodes // 2, nodes - 1, nodes  # the isolated nodes together, and the hub alone

    def of(self, *values: Value) -> list[Tensor]:
        for value in ancestors(values, self.values.__contains__):
            self.weights |= {value.name: value.tensor} if isinstance(value, Constant) else {}
            self[value]
        return [self[value] for value in values]
