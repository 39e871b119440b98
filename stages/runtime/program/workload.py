"""All that a session is asked to plan for: some programs, and the weights that they use."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from outcrop.stages.kernels.hardware import CPU_SLOTS_AHEAD, Hardware, blas_workspace
from outcrop.stages.runtime.program.program import Program

if TYPE_CHECKING:
    from torch import Tensor

    from outcrop.stages.kernels.device import Device

Weights = dict[str, "Tensor"]
WEIGHT_COPIES = 7  # weights, gradients, two moments, the best so far, and the optimiser's temporaries


@dataclass(frozen=True)
class Workload:
    # Each choice is a list of programs, and all choices compute the same. The last one stores the least.
    choices: Sequence[Sequence[Program]]
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of the weights that are trained
    by_column: frozenset[str] = frozenset()  # those that meet sparse features, where an entry needs one column
    autograd: bool = False  # torch finds the gradients
    bind: Callable[[Weights, bool, Device], None] | None = None  # is told each run's weights, and whether it trains

    @property
    def weight_bytes(self) -> int:
        return 4 * sum(map(math.prod, self.shapes.values()))

    def model_bytes(self, hardware: Hardware) -> int:
        """Return what the weights take beside the graph data. Each slot of a CPU has gradients of the dense ones."""
        slots = 0 if hardware.gpu else hardware.threads + CPU_SLOTS_AHEAD
        one_copy = self.weight_bytes + 512 * len(self.shapes)
        if self.autograd:
            # Each thread makes gradients before it adds them, and on a GPU autograd's own thread multiplies too.
            blas = blas_workspace(hardware.gpu_limit) if hardware.gpu else 0
            return one_copy * (WEIGHT_COPIES + slots + 2 * hardware.threads) + blas
        shared = 4 * sum(math.prod(self.shapes[name]) for name in self.by_column)
        largest = max(
            (math.prod(shape) for name, shape in self.shapes.items() if name not in self.by_column), default=0
        )
        # A thread also transposes one weight and its gradient.
        return one_copy * (WEIGHT_COPIES + slots) - shared * slots + 8 * hardware.threads * largest
