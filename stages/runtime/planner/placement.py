"""Decide what stays in memory and what spills, and how large blocks are, so that an epoch takes the least time.

A program's memory is the activations that it keeps, laid out by lifetime, and an arena for the slab being aggregated. A
spilled activation that the next scan aggregates stays in the arena while there is room, so it may never be written.
Beside a GPU, the host is a tier in between: it takes the tiles, then spills, then the features.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import combinations

from outcrop.pipeline.base.sizes import PAGE, SPAN_SLACK, ceil_div, round_up
from outcrop.pipeline.memory.extents import UNBOUNDED, Extents
from outcrop.stages.graph.edge_sets import sheets_of
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.kernels.hardware import Hardware
from outcrop.stages.kernels.record_sizes import most_record_bytes
from outcrop.stages.runtime.planner.block_sizes import (
    Blocking,
    kept_packed,
    packable,
    row_list_bytes,
    uneven_route_bytes,
)
from outcrop.stages.runtime.planner.row_counts import RowCounts, Shapes
from outcrop.stages.runtime.planner.traffic import TILES, Cost, Traffic, tile_bytes
from outcrop.stages.runtime.program.features import feature_source
from outcrop.stages.runtime.program.op import INDEX_BYTES, ChunkMemory
from outcrop.stages.runtime.program.program import ALL, are_features, features_of
from outcrop.stages.runtime.program.scans import Compiled, sheets_read

SPILLS = "spills"
MOST_KEEPABLE = 64  # sets of a program's activations that are tried, in each order
MOST_PROJECTED = 400_000  # scans, over all the sets that are tried
MOST_COMBINED = 4  # of the largest constants, every set is tried; the others are kept smallest first


Rank = tuple[bool, float]  # whether halos' gradients are written, and the time of all runs
WORST: Rank = True, math.inf


@dataclass(frozen=True)
class Layout:
    """One program's share of memory, and what it is expected to move in one run."""

    kept: dict[str, int]  # activation -> offset
    kept_bytes: int
    arena: int
    costs: list[Cost]  # by scan
    seconds: float

    @property
    def scratch(self) -> int:
        return max(cost.scratch for cost in self.costs)

    @property
    def writes_halos(self) -> bool:
        return any(cost.halos for cost in self.costs)

    @property
    def moves(self) -> bool:
        """Tell whether it moves anything but the results, which no plan can spare."""
        return any(cost.read or cost.written != cost.results for cost in self.costs)


@dataclass(frozen=True)
class Plan:
    """Where every byte of a session goes. `outcrop plan` adds it up, and the executor allocates it."""

    programs: dict[str, Compiled]  # by name
    blocking: Blocking
    constants: frozenset[str]  # those kept, among the features, what is computed from them once, pairs and TILES
    constant_bytes: int
    layouts: dict[str, Layout]  # by program
    cached: dict[str, int]  # beside a GPU, the bytes on the host of TILES, the features and SPILLS
    heap: int  # left for users' layers to allocate from
    heap_on_host: int
    row_lists: int  # the room for `Device.keep_row_lists`

    @property
    def shared_bytes(self) -> int:
        """Return the memory that programs take turns to use."""
        return max(layout.kept_bytes + layout.arena for layout in self.layouts.values())

    @property
    def device_bytes(self) -> int:
        fixed = self.blocking.resident + self.blocking.ring + self.constant_bytes
        return fixed + self.shared_bytes + self.heap + self.row_lists

    @property
    def writes_halos(self) -> bool:
        return any(layout.writes_halos for layout in self.layouts.values())


@dataclass(frozen=True)
class Planner:
    """Places the activations of some programs, for one size of block."""

    programs: Sequence[Compiled]
    graph: GraphFacts
    hardware: Hardware
    blocking: Blocking
    counts: RowCounts
    looks_ahead: bool = True  # most epochs are timed with denser activations
    _sizes: dict[tuple[str, str], int] = field(default_factory=dict, init=False)

    def counted(self, counts: RowCounts) -> "Planner":
        """Return one that has these in place of the guess that sized the blocks, and room for uneven ranks' routes."""
        blocking, more = self.blocking, uneven_route_bytes(self.programs, self.graph, counts, self.hardware.ranks)
        blocking = replace(blocking, resident=blocking.resident + more, host=blocking.host and blocking.host + more)
        return replace(self, blocking=blocking, counts=counts)

    @cached_property
    def _room(self) -> int:
        blocking = self.blocking
        return max(self.hardware.memory, blocking.least) - blocking.resident - blocking.ring - self._row_lists

    @cached_property
    def _row_lists(self) -> int:
        spare = max(0, self.hardware.memory - self.blocking.least)
        return min(spare, row_list_bytes(self.programs, self.graph, self.hardware))

    @cached_property
    def _chunks(self) -> list[ChunkMemory]:
        return [scan.memory.chunk for each in self.programs for scan in each.scans if scan.memory.chunk]

    @cached_property
    def _heap(self) -> tuple[int, int]:
        """Return the bytes for users' layers, and how many are on the host: beside a GPU, only lists of indexes."""
        blocking, graph, hardware = self.blocking, self.graph, self.hardware
        if not self._chunks:
            return 0, 0
        useful = max(
            2 * (graph.nodes * (each.node + 192 + 64 * each.padded) + graph.edges * each.edge) for each in self._chunks
        )
        heap = min(useful, hardware.traits.most_heap, self._room // 3, self._room - blocking.least_arena)
        if not hardware.gpu:
            return (max(blocking.least_heap, heap),) * 2
        share = 1 / 4 + max(max(INDEX_BYTES / each.node, each.host_edge / each.edge) for each in self._chunks) * 3 / 4
        heap = max(blocking.least_heap, min(heap, int((hardware.buffers - blocking.host) / 2 / share)))
        return heap, int(heap * share)

    def everything(self) -> Plan | None:
        """Return the plan that moves nothing, if there is room for it."""
        plan = self._try(frozenset(self._constants), lambda each: [each.stored])
        return plan if plan and not any(each.moves for each in plan.layouts.values()) else None

    def place(self) -> Plan:
        """Keep everything if it fits. Otherwise try sets of constants, and for each program its `_keepable` sets.

        What is tried does not depend on the room, so more room never leads to a slower plan.
        """
        if everything := self.everything():
            return everything
        names = sorted(self._constants, key=self._constants.__getitem__)
        small, large = names[:-MOST_COMBINED], names[-MOST_COMBINED:]
        sets = [frozenset([*small, *some]) for count in range(len(large) + 1) for some in combinations(large, count)]
        sets += [frozenset(small[:count]) for count in self._counts(len(small))]
        sets += self._busiest_first()
        trials = [trial for constants in dict.fromkeys(sets) if (trial := self._try(constants, self._keepable))]
        assert trials, "the budget was checked against the least arena"
        return min(trials, key=self._rank)

    @cached_property
    def _stride(self) -> int:
        """Return how many times fewer sets are tried, so that a model with many edge types is planned in seconds."""
        prefixes = 2 * min(MOST_KEEPABLE, len(self._constants))
        combined = 2 ** min(MOST_COMBINED, len(self._constants))
        scans = sum(2 * min(MOST_KEEPABLE, len(each.stored)) * len(each.scans) for each in self.programs)
        strides = range(1, MOST_KEEPABLE // 4)
        return next((n for n in strides if (combined + prefixes / n) * scans / n <= MOST_PROJECTED), strides.stop)

    def _counts(self, length: int, first: int = 0) -> range:
        """Return the lengths of a list's prefixes that are tried."""
        return range(first, length, (length // MOST_KEEPABLE + 1) * self._stride)

    def _busiest_first(self) -> list[frozenset[str]]:
        """Return the one, two or more constants that are moved most often, if there are tables among them.

        The parts of a table are all of one size, and differ only in that.
        """
        if not any(each.learned for compiled in self.programs for each in compiled.program.activations.values()):
            return []
        moves = Counter[str | None]()
        for each in self.programs:
            for scan in each.scans:
                moves.update(dict.fromkeys((*scan.loads, scan.source), each.program.runs))
                moves.update(dict.fromkeys(scan.changes, each.program.runs))
            moves[TILES] += each.program.runs * 2
        names = sorted(self._constants, key=lambda name: (-moves[name], self._constants[name]))
        return [frozenset(names[:count]) for count in self._counts(len(names), 1)]

    def _keepable(self, compiled: Compiled) -> list[list[str]]:
        """Return the smallest one, two or more activations; and the same with those that the arena can hold last."""
        by_size = sorted(compiled.stored, key=partial(self._dense, compiled))
        orders = by_size, sorted(by_size, key=lambda name: not compiled.needed_again(name))
        counts = [*self._counts(len(by_size)), len(by_size)]
        sets = dict.fromkeys(frozenset(order[:count]) for order in orders for count in counts)
        return list(map(list, sets))

    def rank(self) -> Rank:
        """Rank this blocking. A CPU has many, which differ little: only keeping all, the tiles or nothing is tried."""
        if self.hardware.gpu:
            return self._rank(self.place())
        trials = [self._try(frozenset(kept), lambda each: [[]]) for kept in ({TILES} & set(self._constants), ())]
        trials.append(self._try(frozenset(self._constants), lambda each: [each.stored]))
        return min((self._rank(trial) for trial in trials if trial), default=WORST)

    def least_seconds(self) -> float:
        """Return the time with everything kept, whatever the room. No plan is quicker."""
        constants = frozenset(self._constants)
        projected = (self._project(each, {*each.stored, *constants}, UNBOUNDED) for each in self.programs)
        return sum(each.program.runs * seconds for each, (_, seconds) in zip(self.programs, projected, strict=True))

    def _rank(self, plan: Plan) -> Rank:
        """Room for a user's layer's gradient comes before time: without it, writes grow with the partition's halos."""
        seconds = sum(each.program.runs * plan.layouts[each.program.name].seconds for each in self.programs)
        tiny = self.blocking.rows < self.hardware.traits.parallel_rows  # too dear a way to make that room
        return plan.writes_halos or bool(self._chunks and tiny), seconds

    @cached_property
    def _constants(self) -> dict[str, int]:
        tiles = sum(map(self._side_bytes, {each.side for each in sheets_read(self.programs, self.graph)}))
        pairs = {op.pairs.name: op.pairs.nbytes for each in self.programs for op in each.pair_ops if op.pairs.lasting}
        return (
            ({TILES: tiles} if tiles else {})
            | pairs
            | {
                name: self._dense(each, name)
                for each in self.programs
                for name, activation in each.program.activations.items()
                if activation.constant
            }
        )

    def _side_bytes(self, side: str) -> int:
        """Return the most that any rank's windows on one side's tiles take. Each band is a range of three arrays."""
        graph, counts, own = self.graph, self.counts, 0
        whole = 3 * PAGE + sum(tile_bytes(graph, sheet) for sheet in sheets_of(graph).sides[side].values())
        if self.hardware.ranks == 1:
            return whole
        for sheet in (each for each in sheets_read(self.programs, graph) if each.side == side):
            edges, rows = counts.edges(sheet), counts.own(None, ALL, sheet.domain)
            starts = min(edges, rows * sheet.bands) + sheet.tiles
            own += graph.edge_bytes // max(1, graph.edges) * edges + 4 * starts + 3 * SPAN_SLACK * sheet.bands
        return min(whole, own)

    @cached_property
    def _feature_bytes(self) -> list[int]:
        """Return the same for the stored features of each node type."""
        sizes, arrays = [], feature_source(self.graph).arrays
        for domain, each in enumerate(self.graph.types):
            rows, whole = self.counts.own(None, ALL, domain), each.all_feature_bytes
            own = 8 * (self.counts.entries() + rows) if each.sparse else ceil_div(whole * rows, max(1, each.nodes))
            sizes.append(min(round_up(whole) + PAGE * (arrays - 1), round_up(own) + SPAN_SLACK * arrays))
        return sizes

    def _shapes(self, compiled: Compiled) -> Shapes:
        return Shapes(compiled, self.graph, self.counts, self.blocking.rows)

    def _blocks(self, domain: int) -> int:
        return ceil_div(self.graph.types[domain].nodes, self.blocking.rows)

    def _record_bytes(self, compiled: Compiled, name: str, packed: bool) -> int:
        each, (rows, _) = compiled.program.activations[name], self._shapes(compiled).stored(name)
        return most_record_bytes(rows, each.width, packed, each.half)

    def _dense(self, compiled: Compiled, name: str) -> int:
        if (key := (compiled.program.name, name)) not in self._sizes:
            self._sizes[key] = self._kept_bytes(compiled, name)
        return self._sizes[key]

    def _kept_bytes(self, compiled: Compiled, name: str) -> int:
        if not compiled.program.width(name):
            return self._feature_bytes[0] + PAGE
        activation, packed = compiled.program.activations[name], kept_packed(compiled, name, self.blocking)
        headers = self._blocks(activation.domain) * most_record_bytes(0, 0, packed)
        return round_up(self._record_bytes(compiled, name, packed) + headers)

    def _try(self, constants: frozenset[str], choices: Callable[[Compiled], list[list[str]]]) -> Plan | None:
        """Keep these constants, and for each program the best of its choices."""
        constant_bytes = sum(self._constants[name] for name in constants)
        room, layouts = self._room - self._heap[0] - constant_bytes, {}
        for each in self.programs:
            fitting = [found for kept in choices(each) if (found := self._lay_out(each, set(kept), constants, room))]
            if not fitting:
                return None
            layouts[each.program.name] = min(fitting, key=lambda layout: (layout.writes_halos, layout.seconds))
        scratch = max(layout.scratch for layout in layouts.values())
        cached = self._cache(constants, scratch)
        programs = {each.program.name: each for each in self.programs}
        return Plan(programs, self.blocking, constants, constant_bytes, layouts, cached, *self._heap, self._row_lists)

    def _cache(self, kept: frozenset[str], scratch: int) -> dict[str, int]:
        """Share out the host's tier. Spills get up to twice their projection, which is as dense as they can be."""
        room = max(0, self.hardware.buffers - self.blocking.host - self._heap[1]) if self.hardware.gpu else 0
        cached = {}
        features = ((features_of(domain), size, scratch) for domain, size in enumerate(self._feature_bytes))
        for name, size, spared in ((TILES, self._constants.get(TILES, room + 1), 0), *features):
            if name in self._constants and name not in kept and size + spared <= room:
                cached[name] = size
                room -= size
        return cached | {SPILLS: min(round_up(2 * scratch), room // PAGE * PAGE)}

    def _lay_out(self, compiled: Compiled, kept: set[str], constants: frozenset[str], room: int) -> Layout | None:
        extents, offsets = Extents(), dict[str, int]()
        for scan in compiled.scans:
            offsets |= {name: extents.grow(self._dense(compiled, name)) for name in scan.stores if name in kept}
            for name in kept.intersection(scan.dead):
                extents.give(offsets[name], self._dense(compiled, name))
        # The arena has no use for more than two sources, however dense they turn out.
        most = [
            self._record_bytes(compiled, name, packable(activation)) + (self._blocks(activation.domain) + 4) * PAGE
            for name in (compiled.sources | compiled.regathered) - kept - constants
            for activation in [compiled.program.activations[name]]
        ]
        # A gathered copy lies in the arena wherever its source is.
        gathered = [(scan.edge_op.far, scan.memory.halo_row) for scan in compiled.scans if scan.edge_op]
        most += [self.graph.types[far].nodes * row + self._blocks(far) * PAGE for far, row in gathered if row]
        if paired := [self._dense(compiled, name) for name in compiled.paired.keys() - kept]:
            most.append(ceil_div(sum(paired), 3))
        least = self.blocking.least_arena if most else 0
        arena = min((room - extents.high_water) // PAGE * PAGE, round_up(max(least, 3 * max(most, default=0))))
        if arena < least:
            return None
        return Layout(offsets, extents.high_water, arena, *self._project(compiled, kept | constants, arena))

    def _project(self, compiled: Compiled, kept: set[str], arena: int) -> tuple[list[Cost], float]:
        """Return what each scan of a run costs, and the time of them all."""
        blocks = ceil_div(self.graph.nodes, self.blocking.rows * self.hardware.ranks)
        traits, repeated = self.hardware.traits, compiled.program.runs > 1
        traffic = partial(Traffic, compiled, self.graph, self.blocking, self._shapes(compiled), kept, arena)
        seconds = self._time(costs := traffic(traits.density_growth if repeated else 1).costs(), kept)
        if self.looks_ahead and repeated and traits.late_growth > traits.density_growth:
            seconds = (seconds + 2 * self._time(traffic(traits.late_growth).costs(), kept)) / 3
        if any(op.gradients() for scan in compiled.scans for op in scan.ops):
            seconds += blocks * self.hardware.model_bytes * self.hardware.traits.model_byte_seconds
        return costs, seconds

    def _time(self, costs: list[Cost], kept: set[str]) -> float:
        traits, scratch = self.hardware.traits, max(cost.scratch for cost in costs)
        stored = (name for name in self._constants.keys() - kept if name == TILES or are_features(name))
        spilled = scratch + sum(self._constants[name] for name in stored)
        on_host = min(1, sum(self._cache(frozenset(kept), scratch).values()) / max(1, spilled))
        byte_seconds = on_host * traits.host_byte_seconds + (1 - on_host) * traits.disk_byte_seconds
        byte_seconds *= 1 + traits.shallow_delay * (self.blocking.slots == self.blocking.threads)
        # With one slot, a pass that reads partial sums cannot read while it computes.
        return sum(
            (cost.read + cost.written) * byte_seconds * (1 + (cost.passes > 1 and self.blocking.slots == 1))
            + cost.aggregations * traits.aggregation_seconds
            + cost.transfers * traits.transfer_seconds
            + cost.visits * traits.block_seconds
            + cost.values * traits.value_seconds / self.blocking.threads
            for cost in costs
        )
