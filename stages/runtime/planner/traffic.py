"""Project what a program moves and computes in one run, given what stays in memory."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from outcrop.pipeline.base.sizes import PAGE, ceil_div, ranges, round_up
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.kernels.record_sizes import dense_row_bytes, most_record_bytes, packed_row_bytes
from outcrop.stages.runtime.planner.arena import split_arena
from outcrop.stages.runtime.planner.block_sizes import MOST_PACKED_DENSITY, Blocking, slab_step
from outcrop.stages.runtime.program.program import FEATURES, Activation
from outcrop.stages.runtime.program.scans import Compiled, Scan

TILES = "tiles"
DENSITY_MARGIN = 1.04
OUTSIDE = 0.2  # the share of a wave's edges that is supposed to leave it


def slab_bytes(rows: int, columns: int, density: float | None, half: bool, blocks: int) -> int:
    """Return the size of a slab's records: dense, or packed at this density."""
    row = (
        dense_row_bytes(columns, half) if density is None else packed_row_bytes(columns, density * DENSITY_MARGIN, half)
    )
    return int(rows * row) + blocks * PAGE * 3 // 4


def packed_density(
    compiled: Compiled, name: str, rows: int, density: float, blocking: Blocking, blocks: int, arena: int
) -> float | None:
    """Return `density` if a spill that has it is to be packed, and None if it stays dense."""
    activation = compiled.program.activations[name]
    overflows = name in compiled.sources and slab_bytes(rows, activation.width, None, activation.half, blocks) > arena
    return density if blocking.packs(activation, density, overflows) else None


def cut_slabs(
    rows: int, activation: Activation, density: float | None, blocking: Blocking, blocks: int, arena: int
) -> list[tuple[int, int]]:
    """Cut columns into the fewest even slabs that fit the arena, or the narrowest if none does."""
    width, half = activation.width, activation.half
    for count in range(1, ceil_div(width, slab_step(width)) + 1):
        columns = min(width, round_up(ceil_div(width, count), slab_step(width)))
        gaps = slab_bytes(min(rows, blocking.rows), columns, density, half, 1)  # between records
        densest = round_up(most_record_bytes(min(rows, blocking.rows), columns, density is not None, half))
        if max(slab_bytes(rows, columns, density, half, blocks) + gaps, densest) <= arena:
            break
    return list(ranges(0, width, columns))


def tile_bytes(graph: GraphFacts) -> int:
    """Return at most how much of one direction's tiles streams."""
    filled_rows = min(graph.edges, graph.nodes * graph.bands)
    return graph.edge_bytes + 4 * (filled_rows + min(graph.nodes, graph.parts) * graph.bands)


@dataclass
class Cost:
    """What one scan moves and computes. `written` is negative if the scan makes an earlier one's write unnecessary."""

    read: int = 0
    written: int = 0
    passes: int = 1  # over the blocks
    scratch: int = 0
    transfers: int = 0
    visits: int = 0  # to a block, by Python
    aggregations: int = 0
    values: int = 0
    halos: bool = False  # its gradient does not fit, so each halo's share is written


@dataclass
class Traffic:
    compiled: Compiled
    graph: GraphFacts
    blocking: Blocking
    rows: Callable[[int], int]  # the nodes within some hops of the program's targets
    kept: set[str]
    arena: int
    density_growth: float
    _sizes: dict[str, int] = field(default_factory=dict, init=False)
    _occupied: int = field(default=0, init=False)  # of the arena, by the last scan's source

    @cached_property
    def _blocks(self) -> int:
        return ceil_div(self.graph.nodes, self.blocking.rows)

    def _density(self, name: str) -> float | None:
        activation = self.compiled.program.activations[name]
        density = min(activation.density * self.density_growth, max(activation.density, MOST_PACKED_DENSITY))
        rows = self.rows(self.compiled.hops(name))
        return packed_density(self.compiled, name, rows, density, self.blocking, self._blocks, self.arena)

    def _size(self, name: str) -> int:
        if name == FEATURES:
            return self.graph.all_feature_bytes
        if name not in self._sizes:
            rows, activation = self.rows(self.compiled.hops(name)), self.compiled.program.activations[name]
            self._sizes[name] = slab_bytes(rows, activation.width, self._density(name), activation.half, self._blocks)
        return self._sizes[name]

    def costs(self) -> list[Cost]:
        program, kept, graph, costs = self.compiled.program, self.kept, self.graph, []
        alive = {name for name, each in program.activations.items() if each.constant and name != FEATURES} - kept
        for scan in self.compiled.scans:
            source, cost = scan.source, Cost()
            if source and scan.memory.in_waves:
                cost, self._occupied = self._waves(scan, source), 0
            elif source and source not in kept:
                cost = self._slabs(scan, source)
            else:
                self._occupied = 0
            passes, streamed = cost.passes, bool(source) and TILES not in kept
            loads = [name for name in scan.loads if name not in kept and (name != source or passes > 1)]
            cost.read += sum(map(self._size, loads)) + streamed * passes * tile_bytes(graph)
            cost.read += scan.memory.edge_row * graph.edges
            cost.written += sum(self._size(name) for name in scan.stores if name not in kept)
            alive |= set(scan.stores) - kept
            cost.scratch += sum(map(self._size, alive))
            alive -= set(scan.dead)
            cost.visits += passes * self._blocks
            group = self.blocking.group if passes == 1 and not scan.memory.in_waves else 1
            cost.aggregations = bool(source) * passes * graph.bands * ceil_div(self._blocks, group)
            cost.transfers += streamed * cost.aggregations * (2 + graph.weighted)
            cost.transfers += self._blocks * (3 * (passes - 1) + len({*scan.loads, *scan.stores} - kept))
            cost.values += self.rows(scan.hops) * sum(map(program.width, scan.outputs))
            cost.values += passes * graph.edges * 4 * bool(source)
            costs.append(cost)
        return costs

    def _slabs(self, scan: Scan, source: str) -> Cost:
        compiled, size, arena = self.compiled, self._size(source), self.arena
        rows, activations = self.rows(compiled.hops(source)), compiled.program.activations
        slabs = len(cut_slabs(rows, activations[source], self._density(source), self.blocking, self._blocks, arena))
        passes = slabs * ceil_div(size // slabs * 10 // 9, arena)  # with a margin, as an overflow costs a pass
        held = min(size // slabs, arena - self._occupied) if compiled.passes_straight_on(source) else 0
        output = activations[scan.outputs[0]]
        sums = self.rows(scan.hops) * (output.row_bytes * (slabs - 1) + 4 * output.width * (passes - slabs)) // slabs
        self._occupied = min(arena, size // slabs)
        spared = 0 if compiled.needed_again(source) else held
        return Cost(size - held + sums, sums - spared, passes, scratch=min(sums, 8 * rows * output.width))

    def _waves(self, scan: Scan, source: str) -> Cost:
        """Suppose that every wave needs some row of every record."""
        compiled, memory, blocks, nodes = self.compiled, scan.memory, self._blocks, self.graph.nodes
        size = 0 if source in self.kept else self._size(source)
        if compiled.passes_straight_on(source) and size + blocks * PAGE // 4 <= self.arena:
            return Cost(written=0 if compiled.needed_again(source) else -size)
        if not (size or memory.halo_row):
            return Cost()
        record, gradient = round_up(ceil_div(size, blocks)), memory.gradient_row * nodes
        split = split_arena(self.arena, record * blocks, record, gradient)
        hops = scan.hops if memory.wave_hops is None else memory.wave_hops
        own, gathered = self.rows(hops), self.rows(compiled.program.reach(hops + 1))
        if gathered * memory.halo_row > split.wave:
            gathered = int(own * (1 + OUTSIDE * self.graph.edges / nodes))
        waves = ceil_div(own * memory.result_row + gathered * memory.halo_row, split.wave)
        passes = ceil_div(record * blocks, split.cache) if memory.result_row else 1  # one for each filling of the cache
        spilled = gathered * max(0, gradient - split.gradient) // nodes
        read = size + max(0, waves - 1) * max(0, size - split.cache)
        return Cost(
            read + spilled, spilled, passes, spilled, read // max(1, record), waves * blocks // 8, halos=spilled > 0
        )
