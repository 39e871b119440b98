"""Decide what stays in memory and what spills, and how large blocks are, so that an epoch takes the least time.

A program's memory is the activations that it keeps, laid out by lifetime, and an arena for the slab being aggregated. A
spilled activation that the next sweep aggregates stays in the arena while there is room, so it may never be written.
Beside a GPU, the host is a tier in between: it takes the tiles, then spills, then the features.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import combinations

from outcrop.pipeline.base.sizes import PAGE, ceil_div, round_up
from outcrop.pipeline.memory.extents import UNBOUNDED, Extents
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.kernels.hardware import Hardware
from outcrop.stages.kernels.record_sizes import most_record_bytes
from outcrop.stages.runtime.planner.block_sizes import (
    Blocking,
    blockings,
    kept_packed,
    leanest_blocking,
    packable,
    row_list_bytes,
)
from outcrop.stages.runtime.planner.traffic import TILES, Cost, Traffic, tile_bytes
from outcrop.stages.runtime.program.ops import Regather
from outcrop.stages.runtime.program.program import ALL, FEATURES, LISTED, Program
from outcrop.stages.runtime.program.scans import Schedule, schedule

SPILLS = "spills"

MOST_SHRINKING = 4  # blocks smaller than a quarter of the best so far free too little memory to be better

Rank = tuple[bool, float]  # whether halos' gradients are written, and the time of all runs
WORST: Rank = True, math.inf
RowCount = Callable[[str | None, int], int]  # the nodes within some hops of a split


@dataclass(frozen=True)
class Layout:
    """One program's share of memory, and what it is expected to move in one run."""

    kept: dict[str, int]  # activation -> offset
    kept_bytes: int
    arena: int
    costs: list[Cost]  # by sweep
    seconds: float

    @property
    def scratch(self) -> int:
        return max(cost.scratch for cost in self.costs)

    @property
    def writes_halos(self) -> bool:
        return any(cost.halos for cost in self.costs)

    @property
    def moves(self) -> bool:
        return any(cost.read or cost.written for cost in self.costs)


@dataclass(frozen=True)
class Placement:
    constants: frozenset[str]  # those kept, among the features, what is computed from them once, and TILES
    constant_bytes: int
    layouts: dict[str, Layout]  # by program
    cached: dict[str, int]  # beside a GPU, the bytes on the host of TILES, FEATURES and SPILLS
    loose: int  # left for users' layers to allocate from
    loose_on_host: int
    row_lists: int  # the room for `Device.keep_row_lists`

    @property
    def shared_bytes(self) -> int:
        """Return the memory that programs take turns to use."""
        return max(layout.kept_bytes + layout.arena for layout in self.layouts.values())

    @property
    def writes_halos(self) -> bool:
        return any(layout.writes_halos for layout in self.layouts.values())


@dataclass(frozen=True)
class Planner:
    schedules: Sequence[Schedule]
    graph: GraphFacts
    hardware: Hardware
    blocking: Blocking
    row_count: RowCount
    _sizes: dict[tuple[str, str], int] = field(default_factory=dict, init=False)

    @cached_property
    def _room(self) -> int:
        blocking = self.blocking
        return max(self.hardware.memory, blocking.least) - blocking.resident - blocking.ring - self._row_lists

    @cached_property
    def _row_lists(self) -> int:
        spare = max(0, self.hardware.memory - self.blocking.least)
        return min(spare, row_list_bytes(self.schedules, self.graph, self.hardware))

    @cached_property
    def _loose(self) -> tuple[int, int]:
        """Return the bytes for users' layers, and how many are on the host: beside a GPU, only lists of indexes."""
        blocking, graph, hardware = self.blocking, self.graph, self.hardware
        steps = [step for each in self.schedules for step in each.crossings if isinstance(step, Regather)]
        if not steps:
            return 0, 0
        useful = max(
            2 * (graph.nodes * (step.node_bytes + 256) + graph.edges * (step.edge_bytes + 64)) for step in steps
        )
        loose = min(useful, hardware.traits.most_loose, self._room // 3, self._room - blocking.least_arena)
        if not hardware.gpu:
            return (max(blocking.least_loose, loose),) * 2
        share = 1 / 4 + max(64 / (64 + min(step.node_bytes, step.edge_bytes)) for step in steps) * 3 / 4
        loose = max(blocking.least_loose, min(loose, int((hardware.buffers - blocking.host) / 2 / share)))
        return loose, int(loose * share)

    def everything(self) -> Placement | None:
        """Return the placement that moves nothing, if there is room for it."""
        placement = self._try(frozenset(self._constants), lambda each: [each.stored])
        return placement if placement and not any(each.moves for each in placement.layouts.values()) else None

    def place(self) -> Placement:
        """Keep everything if it fits. Otherwise try every set of constants, and for each program its `_keepable` sets.

        What is tried does not depend on the room, so more room never leads to a slower placement.
        """
        if everything := self.everything():
            return everything
        names = list(self._constants)
        sets = (frozenset(some) for count in range(len(names) + 1) for some in combinations(names, count))
        trials = [trial for constants in sets if (trial := self._try(constants, self._keepable))]
        assert trials, "the budget was checked against the least arena"
        return min(trials, key=self._rank)

    def _keepable(self, schedule: Schedule) -> list[list[str]]:
        """Return the smallest one, two or more activations; and the same with those that the arena can hold last."""
        by_size = sorted(schedule.stored, key=partial(self._dense, schedule))
        orders = by_size, sorted(by_size, key=lambda name: not schedule.needed_again(name))
        sets = dict.fromkeys(frozenset(order[:count]) for order in orders for count in range(len(order) + 1))
        return list(map(list, sets))

    def rank(self) -> Rank:
        """Rank this blocking. A CPU has many, which differ little: only keeping all, the tiles or nothing is tried."""
        if self.hardware.gpu:
            return self._rank(self.place())
        trials = [self._try(frozenset(kept), lambda each: [[]]) for kept in ({TILES} & set(self._constants), ())]
        trials.append(self._try(frozenset(self._constants), lambda each: [each.stored]))
        return min((self._rank(trial) for trial in trials if trial), default=WORST)

    def least_seconds(self) -> float:
        """Return the time with everything kept, whatever the room. No placement is quicker."""
        constants = frozenset(self._constants)
        projected = (self._project(each, {*each.stored, *constants}, UNBOUNDED) for each in self.schedules)
        return sum(each.program.runs * seconds for each, (_, seconds) in zip(self.schedules, projected, strict=True))

    def _rank(self, placement: Placement) -> Rank:
        """Room for a user's layer's gradient comes before time: without it, writes grow with the partition's halos."""
        seconds = sum(each.program.runs * placement.layouts[each.program.name].seconds for each in self.schedules)
        scatters = any(isinstance(step, Regather) for each in self.schedules for step in each.crossings)
        tiny = self.blocking.rows < self.hardware.traits.parallel_rows  # too dear a way to make that room
        return placement.writes_halos or (scatters and tiny), seconds

    @cached_property
    def _constants(self) -> dict[str, int]:
        both_ways = not self.graph.symmetric and any(
            sweep.aggregate and sweep.aggregate.transposed for each in self.schedules for sweep in each.sweeps
        )
        tiles = {TILES: (tile_bytes(self.graph) + 3 * PAGE) * (1 + both_ways)}
        return (tiles if any(each.crossings for each in self.schedules) else {}) | {
            name: self._dense(each, name)
            for each in self.schedules
            for name, activation in each.program.activations.items()
            if activation.constant
        }

    def _rows(self, schedule: Schedule, hops: int) -> int:
        return self.graph.nodes if hops == ALL else self.row_count(schedule.program.target, hops)

    def _dense(self, schedule: Schedule, name: str) -> int:
        if (key := (schedule.program.name, name)) not in self._sizes:
            self._sizes[key] = self._kept_bytes(schedule, name)
        return self._sizes[key]

    def _kept_bytes(self, schedule: Schedule, name: str) -> int:
        if not schedule.program.width(name):
            return round_up(self.graph.all_feature_bytes) + 2 * PAGE
        activation, packed = schedule.program.activations[name], kept_packed(schedule, name, self.blocking)
        rows = most_record_bytes(self._rows(schedule, schedule.hops(name)), activation.width, packed, activation.half)
        return round_up(rows + ceil_div(self.graph.nodes, self.blocking.rows) * most_record_bytes(0, 0, packed))

    def _try(self, constants: frozenset[str], choices: Callable[[Schedule], list[list[str]]]) -> Placement | None:
        """Keep these constants, and for each program the best of its choices."""
        constant_bytes = sum(self._constants[name] for name in constants)
        room, layouts = self._room - self._loose[0] - constant_bytes, {}
        for each in self.schedules:
            fitting = [found for kept in choices(each) if (found := self._lay_out(each, set(kept), constants, room))]
            if not fitting:
                return None
            layouts[each.program.name] = min(fitting, key=lambda layout: (layout.writes_halos, layout.seconds))
        scratch = max(layout.scratch for layout in layouts.values())
        cached = self._cache(constants, scratch)
        return Placement(constants, constant_bytes, layouts, cached, *self._loose, self._row_lists)

    def _cache(self, kept: frozenset[str], scratch: int) -> dict[str, int]:
        """Share out the host's tier. Spills get up to twice their projection, which is as dense as they can be."""
        room = max(0, self.hardware.buffers - self.blocking.host - self._loose[1]) if self.hardware.gpu else 0
        cached = {}
        for name, size, spared in (
            (TILES, self._constants.get(TILES, room + 1), 0),
            (FEATURES, round_up(self.graph.all_feature_bytes) + PAGE * self.graph.sparse, scratch),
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
            most_record_bytes(
                self._rows(schedule, schedule.hops(name)), activation.width, packable(activation), activation.half
            )
            + (blocks + 4) * PAGE
            for name, activation in schedule.program.activations.items()
            if name not in kept | constants and name in schedule.sources | schedule.regathered
        ]
        # A user's layer gathers into the arena, and adds up its gradient there, wherever its source is.
        gathered = [step.inputs[0] for step in schedule.crossings if isinstance(step, Regather)]
        most += [2 * self.graph.nodes * 4 * schedule.program.width(name) + blocks * PAGE for name in gathered]
        least = self.blocking.least_arena if most else 0
        arena = min((room - extents.high_water) // PAGE * PAGE, round_up(max(least, 3 * max(most, default=0))))
        if arena < least:
            return None
        return Layout(offsets, extents.high_water, arena, *self._project(schedule, kept | constants, arena))

    def _project(self, schedule: Schedule, kept: set[str], arena: int) -> tuple[list[Cost], float]:
        """Return what each sweep of a run costs, and the time of them all."""
        rows, blocks = partial(self._rows, schedule), ceil_div(self.graph.nodes, self.blocking.rows)
        growth = self.hardware.traits.density_growth if schedule.program.runs > 1 else 1
        costs = Traffic(schedule, self.graph, self.blocking, rows, kept, arena, growth).costs()
        seconds = self._time(costs, kept)
        if any(step.gradients() for sweep in schedule.sweeps for step in sweep.steps):
            seconds += blocks * self.hardware.model_bytes * self.hardware.traits.model_byte_seconds
        return costs, seconds

    def _time(self, costs: list[Cost], kept: set[str]) -> float:
        traits, scratch = self.hardware.traits, max(cost.scratch for cost in costs)
        spilled = scratch + sum(size for name, size in self._constants.items() if name in {TILES, FEATURES} - kept)
        on_host = min(1, sum(self._cache(frozenset(kept), scratch).values()) / max(1, spilled))
        byte_seconds = on_host * traits.host_byte_seconds + (1 - on_host) * traits.disk_byte_seconds
        # With one slot, a pass that reads partial sums cannot read while it computes.
        return sum(
            (cost.read + cost.written) * byte_seconds * (1 + (cost.passes > 1 and self.blocking.slots == 1))
            + cost.aggregations * traits.aggregation_seconds
            + cost.transfers * traits.transfer_seconds
            + cost.visits * traits.block_seconds
            + cost.values * traits.value_seconds / self.blocking.lanes
            for cost in costs
        )


def guess_row_count(graph: GraphFacts, split: str | None, hops: int) -> int:
    """Suppose that no two neighbourhoods overlap, which counts too many."""
    count = getattr(graph, split) if split and split != LISTED else graph.nodes
    for _ in range(hops):
        count = min(graph.nodes, count * (1 + graph.edges / graph.nodes))
    return int(count)


def _planners(schedules: Sequence[Schedule], graph: GraphFacts, hardware: Hardware) -> Iterator[Planner]:
    """Yield one for each blocking that fits, the most generous first."""
    row_count = cache(partial(guess_row_count, graph))
    for option in blockings(schedules, graph, hardware):
        if option.least <= hardware.memory and option.least_host <= hardware.buffers:
            yield Planner(schedules, graph, hardware, option, row_count)


def _quickest(planners: Iterable[Planner]) -> tuple[Rank, Blocking | None]:
    """Larger blocks mean fewer calls and transfers, and leave less memory for slabs, which means more passes."""
    best, chosen = WORST, None
    for planner in planners:
        if chosen and not best[0] and planner.blocking.rows * MOST_SHRINKING < chosen.rows:
            continue
        if (False, planner.least_seconds()) < best and ((rank := planner.rank()) < best or not chosen):
            best, chosen = rank, planner.blocking
    return best, chosen


def choose_blocking(schedules: Sequence[Schedule], graph: GraphFacts, hardware: Hardware) -> Blocking:
    """Return the blocking that promises to be quickest, or the leanest if none fits."""
    return _quickest(_planners(schedules, graph, hardware))[1] or leanest_blocking(schedules, graph, hardware)


def choose_schedules(choices: Sequence[Sequence[Program]], graph: GraphFacts, hardware: Hardware) -> list[Schedule]:
    """Take the last choice, which recomputes most and stores least, unless another moves nothing and is quicker."""
    *others, leanest = (list(map(schedule, programs)) for programs in choices)
    for schedules in others:
        rank, held = _quickest(each for each in _planners(schedules, graph, hardware) if each.everything())
        if held and rank <= _quickest(_planners(leanest, graph, hardware))[0]:
            return schedules
    return leanest
