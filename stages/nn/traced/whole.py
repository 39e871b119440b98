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
from outcrop.stages.nn.tracing.sizes import count_of
from outcrop.stages.nn.tracing.sources import Constant
from outcrop.stages.nn.tracing.value import Domain, Side, Value, ancestors
from outcrop.stages.runtime.program.block import Block, NodeVectors, Run


def constants_of(values: Sequence[Value]) -> dict[str, Tensor]:
    return {each.name: each.tensor for each in ancestors(values) if isinstance(each, Constant)}


class Whole(Part):
    def __init__(self, probe: Probe, weights: Mapping[str, Tensor], epoch: int = 0) -> None:
        ids = torch.arange(max(probe.counts.nodes))
        vectors = NodeVectors(cast(Device, CpuKernels()), ids.int().numpy(), None, None, 0)
        super().__init__(Block(Run(dict(weights), epoch=epoch), vectors, ids.numpy(), 1), probe.counts, ids)
        self._arrays = {(ARRAYS.get(name, name), at): each for (name, at), each in probe.arrays.items()}
        self.divides = True  # an opaque module is shown a few nodes at a time, so that any dependence on that shows

    def _count(self, whole: Domain) -> int:
        return count_of(whole, self.counts)

    def _ends(self, whole: Domain, side: Side) -> Tensor:
        return self.array("edge_index", whole)[int(side == "target")]

    def _ids(self, nodes: Domain, numbers: Tensor) -> Tensor:
        return numbers

    def array(self, name: str, domain: Domain) -> Tensor:
        return self._arrays[name, domain.target if domain.link is None else domain.link]

    def cuts(self, nodes: Domain) -> Sequence[int]:
        """The isolated nodes come together, and the hub alone."""
        count = self._count(nodes)
        return (0, 1, 3, count // 2, count - 1, count) if self.divides else (0, count)

    def of(self, *values: Value) -> list[Tensor]:
        for value in ancestors(values, self.values.__contains__):
            self.weights |= {value.name: value.tensor} if isinstance(value, Constant) else {}
            self[value]
        return [self[value] for value in values]
