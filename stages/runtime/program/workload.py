"""All that a session is asked to plan for: some programs, and the weights that they use."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from outcrop.stages.kernels.hardware import CPU_SLOTS_AHEAD, Hardware, blas_workspace
from outcrop.stages.runtime.program.program import Program
from outcrop.stages.runtime.program.scans import Compiled, compile_program

if TYPE_CHECKING:
    from torch import Tensor

Weights = dict[str, "Tensor"]
WEIGHT_COPIES = 7  # weights, gradients, two moments, the best so far, and the optimiser's temporaries


class Room(NamedTuple):
    host: int = 0
    device: int = 0  # on a GPU


@dataclass(frozen=True)
class Workload:
    # Each choice is a list of programs, and all choices compute the same. The last one stores the least.
    choices: Sequence[Sequence[Program]]
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of the weights that are trained
    by_column: frozenset[str] = frozenset()  # those that meet sparse features, where an entry needs one column
    in_turn: frozenset[str] = frozenset()  # those whose gradient a block adds straight to, as it touches little of it
    by_autograd: frozenset[str] = frozenset()  # those whose gradient torch finds
    fixed: Weights = field(default_factory=dict)  # tensors that every run has among its weights
    # Gives the least that the caller needs for itself between programs, and the most that it has a use for.
    aside: Callable[[Hardware], tuple[Room, Room]] | None = None

    @property
    def weight_bytes(self) -> int:
        return 4 * sum(map(math.prod, self.shapes.values()))

    def compiled(self, ranks: int) -> list[list[Compiled]]:
        return [[compile_program(each, ranks > 1) for each in programs] for programs in self.choices]

    @property
    def tables(self) -> set[str]:
        """Name the activations that are parts of tables."""
        return {name for program in self.choices[-1] for name, each in program.activations.items() if each.learned}

    def model_bytes(self, hardware: Hardware) -> int:
        """Return what the weights take beside the graph data. Each slot of a CPU has gradients of the dense ones."""
        slots = 0 if hardware.gpu else hardware.threads + CPU_SLOTS_AHEAD

        def sizes(names: Iterable[str]) -> list[int]:
            return [4 * math.prod(self.shapes[name]) + 512 for name in names if name in self.shapes]

        dense = sizes(self.shapes.keys() - self.in_turn)
        # A thread transposes one weight and its gradient, and autograd makes gradients before they are added.
        thread = 2 * max(dense, default=0) + 2 * sum(sizes(self.by_autograd))
        blas = blas_workspace(hardware.gpu_limit) if hardware.gpu and self.by_autograd else 0
        fixed = 2 * sum(each.nbytes for each in self.fixed.values())
        copies = WEIGHT_COPIES + (hardware.ranks > 1)  # ranks add up all gradients as one vector
        return copies * sum(sizes(self.shapes)) + slots * sum(dense) + hardware.threads * thread + blas + fixed
