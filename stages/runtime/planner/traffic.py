"""Project what a program moves and computes in one run, given what stays in memory."""

from dataclasses import dataclass, field

from outcrop.pipeline.base.sizes import PAGE, ceil_div, round_up
from outcrop.stages.graph.edge_sets import Sheet, sheets_of
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.runtime.planner.arena import split_arena
from outcrop.stages.runtime.planner.block_sizes import MOST_PACKED_DENSITY, Blocking
from outcrop.stages.runtime.planner.forms import cut_slabs, packed_density, slab_bytes
from outcrop.stages.runtime.planner.row_counts import OUTSIDE, Shapes
from outcrop.stages.runtime.program.op import EdgeOp
from outcrop.stages.runtime.program.pairs import ScorePairs
from outcrop.stages.runtime.program.program import ALL, are_features
from outcrop.stages.runtime.program.scans import Compiled, Scan

TILES = "tiles"


def tile_bytes(graph: GraphFacts, sheet: Sheet) -> int:
    """Return at most how much of a sheet's tiles streams."""
    return graph.edge_bytes // max(1, graph.edges) * sheet.edges + 4 * sheet.most_starts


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
    results: int = 0  # of `written`, what goes to the caller


@dataclass
class Traffic:
    compiled: Compiled
    graph: GraphFacts
    blocking: Blocking
    shapes: Shapes  # of one rank
    kept: set[str]
    arena: int
    density_growth: float
    _sizes: dict[str, int] = field(default_factory=dict, init=False)
    _occupied: int = field(default=0, init=False)  # of the arena, by the last scan's source

    def _share(self, domain: int) -> float:
        return self.shapes.rows(ALL, domain) / max(1, self.graph.types[domain].nodes)

    def _own_size(self, name: str) -> int:
        """Return that of the rows that are no halo."""
        if name not in self.compiled.halos:
            return self._size(name)
        return self._size(name) * self.shapes.own_rows(name) // max(1, self.shapes.stored(name)[0])

    def _density(self, name: str) -> float | None:
        activation, (rows, blocks) = self.compiled.program.activations[name], self.shapes.stored(name)
        density = min(activation.density * self.density_growth, max(activation.density, MOST_PACKED_DENSITY))
        return packed_density(self.compiled, name, rows, density, self.blocking, blocks, self.arena)

    def _size(self, name: str) -> int:
        if name not in self._sizes:
            activation, (rows, blocks) = self.compiled.program.activations[name], self.shapes.stored(name)
            self._sizes[name] = (
                int(self.graph.types[activation.domain].all_feature_bytes * self._share(activation.domain))
                if are_features(name)
                else slab_bytes(rows, activation.width, self._density(name), activation.half, blocks)
            )
        return self._sizes[name]

    def costs(self) -> list[Cost]:
        program, kept, graph, costs = self.compiled.program, self.kept, self.graph, []
        alive = {name for name, each in program.activations.items() if each.constant and not are_features(name)} - kept
        scratch, sheets = sum(map(self._size, alive)), sheets_of(graph)
        for scan in self.compiled.scans:
            source, op, cost, blocks = scan.source, scan.edge_op, Cost(), self.shapes.blocks(scan.domain)
            if op and scan.memory.in_waves:
                cost, self._occupied = self._waves(scan, op, sheets.along(op.edges, op.transposed)), 0
            elif source and source not in kept:
                cost = self._slabs(scan, source)
            else:
                cost, self._occupied = self._pairs(scan.pair_op) if scan.pair_op else cost, 0
            passes, spilled = cost.passes, set(scan.stores) - kept
            loads = [name for name in scan.loads if name not in kept and (name != source or passes > 1)]
            returned = spilled.intersection(self.compiled.returns(scan))  # the halo is read, and own rows added to
            cost.read += sum(map(self._own_size, loads)) + sum(map(self._size, returned))
            cost.written += sum(map(self._own_size, returned))
            cost.written += sum(map(self._size, spilled))
            cost.results = sum(map(self._size, spilled.intersection(program.results)))
            spilled -= set(program.results if self.blocking.ranks == 1 else ())  # a follower's results wait in scratch
            scratch += sum(map(self._size, spilled - alive))
            alive |= spilled
            cost.scratch += scratch
            scratch -= sum(map(self._size, alive.intersection(scan.dead)))
            cost.visits += passes * blocks
            cost.transfers += blocks * (3 * (passes - 1) + len({*scan.loads, *scan.stores} - kept))
            cost.values += self.shapes.rows(scan.hops, scan.domain) * sum(map(program.width, scan.outputs))
            if op:
                sheet, streamed = sheets.along(op.edges, op.transposed), TILES not in kept
                edges = self.shapes.counts.edges(sheet)
                tiles = tile_bytes(graph, sheet) * max(1, edges) // max(1, sheet.edges)
                cost.read += streamed * passes * tiles + scan.memory.edge_row * edges
                group = self.blocking.group if passes == 1 and not scan.memory.in_waves else 1
                cost.aggregations = passes * sheet.bands * ceil_div(blocks, group)
                cost.transfers += streamed * cost.aggregations * (2 + graph.weighted)
                cost.values += passes * edges * 4
            costs.append(cost)
        return costs

    def _pairs(self, op: ScorePairs) -> Cost:
        """Return what it costs besides reading each input once and writing each gradient."""
        slabs, pairs = len(self.compiled.pair_slabs(self.graph, self.kept, self.arena)), op.pairs
        count = ceil_div(pairs.count, ranks := self.blocking.ranks)
        passes, scores = 2 * slabs - 1 if op.head else slabs, 4 * count * op.decoder.outputs
        again = sum(self._size(name) for name in op.inputs if name not in self.kept) * (passes - slabs) // slabs
        given = pairs.nbytes // ranks * (pairs.name not in self.kept)
        drawn = 12 * count * (slabs > 1) * op.spills_draws(self.blocking.on_gpu)
        read = again + given + (passes - 1) * (scores + (drawn or given))
        chunks = passes * ceil_div(count, op.chunk(self.blocking.rows * self.blocking.threads, ranks))
        written, scratch = (slabs - (not op.head)) * scores * (slabs > 1) + drawn, scores * (slabs > 1) + drawn
        return Cost(read, written, passes, scratch, 3 * chunks * bool(read), 2 * chunks, values=8 * passes * count)

    def _slabs(self, scan: Scan, source: str) -> Cost:
        compiled, size, arena = self.compiled, self._size(source), self.arena
        (rows, blocks), activations = self.shapes.stored(source), compiled.program.activations
        slabs = len(cut_slabs(rows, activations[source], self._density(source), self.blocking, blocks, arena))
        passes = slabs * ceil_div(size // slabs * 10 // 9, arena)  # with a margin, as an overflow costs a pass
        held = min(size // slabs, arena - self._occupied) if compiled.passes_straight_on(source) else 0
        output = activations[scan.outputs[0]]
        own = self.shapes.rows(scan.hops, scan.domain)
        sums = own * (output.row_bytes * (slabs - 1) + 4 * output.width * (passes - slabs)) // slabs
        self._occupied = min(arena, size // slabs)
        reread = size if compiled.halo_needed_again(source) else self._own_size(source) * compiled.needed_again(source)
        spared = held * (size - reread) // max(1, size)
        return Cost(size - held + sums, sums - spared, passes, scratch=min(sums, 8 * max(own, rows) * output.width))

    def _waves(self, scan: Scan, op: EdgeOp, sheet: Sheet) -> Cost:
        """Suppose that every wave needs some row of every record."""
        compiled, memory, source = self.compiled, scan.memory, op.inputs[0]
        (held, blocks), nodes = self.shapes.stored(source), sheet.columns
        size = 0 if source in self.kept else self._size(source)
        fits = size + blocks * PAGE // 4 <= self.arena
        if compiled.passes_straight_on(source) and fits:
            return Cost(written=0 if compiled.needed_again(source) else -size)
        if memory.result_row and fits and size:
            return Cost(size, transfers=blocks)
        if not (size or memory.halo_row):
            return Cost()
        scattered = sum(self.shapes.stored(name)[0] for name in scan.scattered)
        record, gradient = round_up(ceil_div(size, blocks)), memory.gradient_row * scattered
        split = split_arena(self.arena, record * blocks, record, gradient)
        own, farther = self.shapes.rows(*scan.rows), compiled.program.reach(scan.rows[0] + 1)
        gathered = held if source in compiled.halos else self.shapes.rows(farther, op.far)
        if gathered * memory.halo_row > split.wave:
            gathered = int(own / sheet.rows * (min(nodes, sheet.rows + sheet.edges) + OUTSIDE * sheet.edges))
        waves = ceil_div(own * memory.result_row + gathered * memory.halo_row, split.wave)
        passes = ceil_div(record * blocks, split.cache) if memory.result_row else 1  # one for each filling of the cache
        spilled = gathered * max(0, gradient - split.gradient) // max(1, scattered)
        read = size + max(0, waves - 1) * max(0, size - split.cache)
        read += (passes - 1) * sum(self._own_size(name) for name in scan.own_inputs if name not in self.kept)
        return Cost(
            read + spilled, spilled, passes, spilled, read // max(1, record), waves * blocks // 8, halos=spilled > 0
        )
