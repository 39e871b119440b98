"""Decide what stays in memory and what spills, and how large blocks are, so that an epoch takes the least time.

A program's memory is the activations that it keeps, laid out by lifetime, and an arena for the slab being aggregated. A
spilled activation that the next sweep aggregates stays in the arena while there is room, so it may never be written.
Beside a GPU, the host is a tier in between: it takes the tiles, then spills, then the features.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from outcrop.pipeline.memory.extents import Extents
from outcrop.pipeline.sizes import PAGE, ceil_div, ranges, round_up
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.rows import most_record_bytes, packed_row_bytes
from outcrop.stages.train.blocking import SLAB_STEP, Blocking, blockings, leanest_blocking, packable
from outcrop.stages.train.graph import ALL, FEATURES
from outcrop.stages.train.hardware import Hardware
from outcrop.stages.train.sweeps import Schedule

TILES, SPILLS = "tiles", "spills"
DENSITY_MARGIN = 1.04

RowCount = Callable[[str | None, int], int]  # the nodes within some hops of a split


@dataclass(frozen=True)
class Layout:
    """One program's share of memory, and what it is expected to move in one run."""

    kept: dict[str, int]  # activation -> offset
    kept_bytes: int
    arena: int
    passes: dict[str, int]  # source -> the passes that aggregating it takes
    read: int
    written: int
    scratch: int
    seconds: float


@dataclass(frozen=True)
class Placement:
    constants: frozenset[str]  # those kept, among the features, what is computed from them once, and TILES
    constant_bytes: int
    layouts: dict[str, Layout]  # by program
    cached: dict[str, int]  # beside a GPU, the bytes on the host of TILES, FEATURES and SPILLS

    @property
    def shared_bytes(self) -> int:
        """Return the memory that programs take turns to use."""
        return max(layout.kept_bytes + layout.arena for layout in self.layouts.values())


def slab_bytes(rows: int, columns: int, density: float | None, blocks: int) -> int:
    """Return the size of a slab's records: dense, or packed at this density."""
    row = 4 * columns if density is None else packed_row_bytes(columns, density * DENSITY_MARGIN)
    return int(rows * row) + blocks * PAGE * 3 // 4


def cut_slabs(
    rows: int, width: int, density: float | None, blocking: Blocking, blocks: int, arena: int
) -> list[tuple[int, int]]:
    """Cut columns into the fewest even slabs that fit the arena, or the narrowest if none does."""
    for count in range(1, ceil_div(width, SLAB_STEP) + 1):
        columns = min(width, round_up(ceil_div(width, count), SLAB_STEP))
        # Leave room for gaps between records, which also ensures that any one record fits.
        gaps = round_up(most_record_bytes(min(rows, blocking.rows), columns, density is not None))
        if slab_bytes(rows, columns, density, blocks) + gaps <= arena:
            break
    return list(ranges(0, width, columns))


@dataclass(frozen=True)
class Planner:
    schedules: Sequence[Schedule]
    graph: GraphFacts
    hardware: Hardware
    blocking: Blocking
    row_count: RowCount

    @property
    def tile_bytes(self) -> int:
        """Return at most how much of one direction's tiles streams."""
        graph = self.graph
        filled_rows = min(graph.edges, graph.nodes * graph.bands)
        return graph.edge_bytes + 4 * (filled_rows + min(graph.nodes, graph.parts) * graph.bands)

    def place(self) -> Placement:
        """Keep everything if it fits. Otherwise keep each thing in turn, small ones first, if that saves time."""
        sizes = self._sizes()
        if everything := self._try(set(sizes)):
            return everything
        kept: set[tuple[str, str]] = set()
        best = self._try(kept)
        assert best, "the budget was checked against the least arena"
        for candidate in sorted(sizes, key=lambda key: (bool(key[0]), sizes[key])):
            trial = self._try(kept | {candidate})
            if trial and self._seconds(trial) < self._seconds(best):
                best = trial
                kept.add(candidate)
        return best

    def rough_seconds(self) -> float:
        """Rank this blocking by the plans that keep all, the tiles alone, or nothing."""
        trials = (self._try(kept) for kept in (set(self._sizes()), {("", TILES)}, set()))
        return min((self._seconds(trial) for trial in trials if trial), default=math.inf)

    def _sizes(self) -> dict[tuple[str, str], int]:
        """Return all that might be kept, by program (none for constants) and name."""
        sizes = {("", name): size for name, size in self._constants.items()}
        return sizes | {
            (each.program.name, name): self._dense(each, name) for each in self.schedules for name in each.stored
        }

    def _seconds(self, placement: Placement) -> float:
        return sum(each.program.runs * placement.layouts[each.program.name].seconds for each in self.schedules)

    @cached_property
    def _constants(self) -> dict[str, int]:
        both_ways = not self.graph.symmetric and any(
            sweep.aggregate and sweep.aggregate.transposed for each in self.schedules for sweep in each.sweeps
        )
        return {TILES: (self.tile_bytes + 3 * PAGE) * (1 + both_ways)} | {
            name: self._dense(each, name)
            for each in self.schedules
            for name, activation in each.program.activations.items()
            if activation.constant
        }

    def _rows(self, schedule: Schedule, hops: int) -> int:
        return self.graph.nodes if hops == ALL else self.row_count(schedule.program.target, hops)

    def _dense(self, schedule: Schedule, name: str) -> int:
        return round_up(self._rows(schedule, schedule.hops(name)) * schedule.program.activations[name].width * 4)

    def _try(self, kept: set[tuple[str, str]]) -> Placement | None:
        room = max(self.hardware.memory, self.blocking.least) - self.blocking.resident - self.blocking.ring
        constants = frozenset(name for program, name in kept if not program)
        constant_bytes = sum(size for name, size in self._constants.items() if name in constants)
        layouts = {}
        for each in self.schedules:
            names = {name for program, name in kept if program == each.program.name}
            layout = self._lay_out(each, names, constants, room - constant_bytes)
            if layout is None:
                return None
            layouts[each.program.name] = layout
        scratch = max(layout.scratch for layout in layouts.values())
        return Placement(constants, constant_bytes, layouts, self._cache(constants, scratch))

    def _cache(self, kept: frozenset[str], scratch: int) -> dict[str, int]:
        """Share out the host's tier. Spills get up to twice their projection, which is as dense as they can be."""
        room = max(0, self.hardware.buffers - self.blocking.host) if self.hardware.gpu else 0
        cached = {}
        for name, size, spared in (
            (TILES, self._constants[TILES], 0),
            (FEATURES, round_up(self.graph.all_feature_bytes), scratch),
        ):
            if name not in kept and size + spared <= room:
                cached[name] = size
                room -= size
        return cached | {SPILLS: min(round_up(2 * scratch), room // PAGE * PAGE)}

    def _lay_out(self, schedule: Schedule, kept: set[str], constants: frozenset[str], room: int) -> Layout | None:
        extents, offsets = Extents(), dict[str, int]()
        for sweep in schedule.sweeps:
            offsets |= {name: extents.grow(self._dense(schedule, name)) for name in sweep.stores if name in kept}
            for name in kept.intersection(sweep.dead):
                extents.give(offsets[name], self._dense(schedule, name))
        # The arena has no use for more than two sources, however dense they turn out.
        blocks = ceil_div(self.graph.nodes, self.blocking.rows)
        most = [
            most_record_bytes(self._rows(schedule, schedule.hops(name)), activation.width, packable(activation))
            + (blocks + 4) * PAGE
            for name, activation in schedule.program.activations.items()
            if name not in kept and name in schedule.sources
        ]
        least = self.blocking.least_arena if most else 0
        arena = min((room - extents.high_water) // PAGE * PAGE, round_up(max(least, 3 * max(most, default=0))))
        if arena < least:
            return None
        return Layout(offsets, extents.high_water, arena, *self._project(schedule, kept | constants, arena))

    def _project(self, schedule: Schedule, kept: set[str], arena: int) -> tuple[dict[str, int], int, int, int, float]:
        """Follow the sweeps, and return the fields of a `Layout` from `passes` on."""
        activations = schedule.program.activations
        blocks = ceil_div(self.graph.nodes, self.blocking.rows)

        def density(name: str) -> float | None:
            return activations[name].density if packable(activations[name]) else None

        def size(name: str) -> int:
            if name == FEATURES:
                return self.graph.all_feature_bytes
            return slab_bytes(self._rows(schedule, schedule.hops(name)), activations[name].width, density(name), blocks)

        passes: dict[str, int] = {}
        read = written = scratch = occupied = visits = transfers = values = 0
        alive = {name for name, activation in activations.items() if activation.constant and name != FEATURES} - kept
        for sweep in schedule.sweeps:
            source, sums, count = sweep.source, 0, 1
            if source and source not in kept:
                rows = self._rows(schedule, schedule.hops(source))
                slabs = len(cut_slabs(rows, activations[source].width, density(source), self.blocking, blocks, arena))
                count = slabs * ceil_div(size(source) // slabs * 9 // 8, arena)
                held = min(size(source) // slabs, arena - occupied) if schedule.passes_straight_on(source) else 0
                read += size(source) - held
                written -= 0 if schedule.needed_again(source) else held
                sums = self._rows(schedule, sweep.hops) * activations[source].width * 4 * (count - 1) // slabs
                occupied = min(arena, size(source) // slabs)
            else:
                occupied = 0
            if source:
                passes[source] = count
                read += sums + (0 if TILES in kept else count * self.tile_bytes)
            read += sum(size(name) for name in sweep.loads if name not in kept and (name != source or count > 1))
            written += sums + sum(size(name) for name in sweep.stores if name not in kept)
            alive |= set(sweep.stores) - kept
            partial_sums = min(sums, 2 * self._dense(schedule, source)) if source else 0
            scratch = max(scratch, partial_sums + sum(map(size, alive)))
            alive -= set(sweep.dead)
            visits += count * blocks
            strips = count * self.graph.bands * (2 + self.graph.weighted) if source and TILES not in kept else 0
            transfers += blocks * (strips + 3 * (count - 1) + len({*sweep.loads, *sweep.stores} - kept))
            values += self._rows(schedule, sweep.hops) * sum(activations[name].width for name in sweep.outputs)
            values += count * self.graph.edges * 4 if source else 0
        traits, cached = self.hardware.traits, self._cache(frozenset(kept), scratch)
        spilled = scratch + sum(size for name, size in self._constants.items() if name in {TILES, FEATURES} - kept)
        on_host = min(1, sum(cached.values()) / max(1, spilled))
        moving = (read + written) * (on_host * traits.host_byte_seconds + (1 - on_host) * traits.disk_byte_seconds)
        seconds = moving + transfers * traits.transfer_seconds + visits * traits.block_seconds
        return passes, read, written, scratch, seconds + values * traits.value_seconds / self.blocking.lanes


def guess_row_count(graph: GraphFacts, split: str | None, hops: int) -> int:
    """Suppose that no two neighbourhoods overlap, which counts too many."""
    count = getattr(graph, split) if split else graph.nodes
    for _ in range(hops):
        count = min(graph.nodes, count * (1 + graph.edges / graph.nodes))
    return int(count)


def choose_blocking(schedules: Sequence[Schedule], graph: GraphFacts, hardware: Hardware) -> Blocking:
    """Return the blocking that promises to be quickest, or the leanest if none fits.

    Larger blocks mean fewer calls and transfers, and leave less memory for slabs, which means more passes.
    """
    options = blockings(schedules, graph, hardware)
    fitting = [each for each in options if each.least <= hardware.memory and each.least_host <= hardware.buffers]
    if not fitting:
        return leanest_blocking(schedules, graph, hardware)
    row_count = partial(guess_row_count, graph)
    return min(fitting, key=lambda option: Planner(schedules, graph, hardware, option, row_count).rough_seconds())
