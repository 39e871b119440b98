"""Project the bytes that each rank sends in one run of a program. `runtime/ranks` is what sends them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from outcrop.pipeline.base.sizes import PAGE, ceil_div
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.kernels.record_sizes import WORD, dense_row_bytes, most_record_bytes, packed_row_bytes
from outcrop.stages.runtime.planner.forms import stored_form
from outcrop.stages.runtime.planner.placement import Plan, Planner
from outcrop.stages.runtime.planner.row_counts import Guessed, RowCounts, Shapes
from outcrop.stages.runtime.program.halos import Halo
from outcrop.stages.runtime.program.scans import Compiled

SIZE_BYTES = 8  # before a round, each rank tells each other one the size of each record

RecordBytes = Callable[[np.ndarray], np.ndarray]  # from numbers of rows


class Routes(Protocol):
    """Arrays are by rank."""

    @property
    def counts(self) -> RowCounts: ...

    @property
    def setup(self) -> float:
        """Return the bytes that all ranks send before the first program."""

    def rows(self, split: str | None, hops: int, domain: int) -> np.ndarray:
        """Return the nodes of a type within some hops of a split that each owns."""

    def turns(self, domain: int) -> int: ...

    def halo_bytes(self, halo: Halo, record: RecordBytes, back: bool) -> np.ndarray:
        """Return what each sends: of its rows to those that need them, or `back` to their owners."""


class GuessedRoutes:
    """Suppose that all ranks are alike, and that halos are spread over the blocks at random."""

    setup = 0.0

    def __init__(self, counts: Guessed, graph: GraphFacts, ranks: int, block_rows: int) -> None:
        self.counts, self._ranks = counts, ranks
        self._blocks = [max(1, ceil_div(each.nodes, block_rows)) for each in graph.types]

    def rows(self, split: str | None, hops: int, domain: int) -> np.ndarray:
        return np.full(self._ranks, self.counts.whole(split, hops, domain) / self._ranks)

    def turns(self, domain: int) -> int:
        return ceil_div(self._blocks[domain], self._ranks)

    def halo_bytes(self, halo: Halo, record: RecordBytes, back: bool) -> np.ndarray:
        rows, pairs = self.counts.sent(halo), (self._ranks - 1) * self._blocks[halo.domain]
        records = -math.expm1(-rows / pairs) * pairs
        return np.full(self._ranks, rows and record(np.array(rows / records)) * records / self._ranks)


class Sending:
    """Packed rows are taken to have `growth` times the density that their program declares."""

    def __init__(self, planner: Planner, plan: Plan, routes: Routes, growth: float = 1) -> None:
        self._graph, self._counts, self._plan, self._routes = planner.graph, planner.counts, plan, routes
        self._ranks, self._growth = planner.hardware.ranks, growth

    def _halo(self, compiled: Compiled, name: str, unit: int, back: bool) -> np.ndarray:
        blocking, layout = self._plan.blocking, self._plan.layouts[compiled.program.name]
        activation, halo = compiled.program.activations[name], compiled.halos[name]
        shapes = Shapes(compiled, self._graph, self._counts, blocking.rows)
        slabs, density = stored_form(shapes, name, activation.density, blocking, layout.kept, layout.arena)
        density = density and min(1, density * self._growth)
        record = partial(_record_bytes, slabs, density, activation.half, unit)
        sent = self._routes.halo_bytes(halo, record, back)
        return sent + self._routes.turns(halo.domain) * (self._ranks - 1) * len(slabs) * SIZE_BYTES

    def results(self, compiled: Compiled) -> np.ndarray:
        """Return what each rank hands to the leader, which waits in its scratch till then."""
        program, sizes = compiled.program, np.zeros(self._ranks)
        for name in program.results:
            activation = program.activations[name]
            sizes += 4 * activation.width * self._routes.rows(program.target, activation.hops, activation.domain)
        for op in (each for each in compiled.pair_ops if not each.head):
            sizes += 4 * (op.decoder.outputs + op.pairs.targets) * op.pairs.count / self._ranks
        sizes[0] = 0
        return sizes

    def run(self, weight_bytes: int, compiled: Compiled) -> np.ndarray:
        kept, sent = self._plan.layouts[compiled.program.name].kept, self.results(compiled)
        reduced = 8 + weight_bytes * compiled.program.training  # the total, and the gradients
        for number, scan in enumerate(compiled.scans):
            unit = WORD if all(name in kept for name in compiled.sends(scan)) else PAGE
            sent += sum(self._halo(compiled, name, unit, False) for name in compiled.sends(scan))
            sent += sum(self._halo(compiled, name, PAGE, True) for name in compiled.returns(scan))
            shapes = {name: shape for op in scan.all_ops for name, shape in op.sums().items()}
            reduced += sum(8 * math.prod(shapes[name]) for name in scan.completes)
            reduced += WORD * bool(scan.edge_op or not number)  # whether to stop
        return sent + 2 * reduced * (self._ranks - 1) / self._ranks


def _record_bytes(
    slabs: list[tuple[int, int]], density: float | None, half: bool, unit: int, rows: np.ndarray
) -> np.ndarray:
    total = np.zeros(rows.shape)
    for low, high in slabs:
        row = dense_row_bytes(high - low, half) if density is None else packed_row_bytes(high - low, density, half)
        total += np.ceil((rows * row + most_record_bytes(0, 0, density is not None)) / unit) * unit
    return total * (rows > 0)
