"""Size the blocks of rows, and the ring of buffers that they stream through."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from outcrop.pipeline.sizes import KIB, PAGE, ceil_div, round_up
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.hardware import Hardware
from outcrop.stages.graph.rows import most_record_bytes
from outcrop.stages.train.graph import FEATURES, Activation
from outcrop.stages.train.shares import LEAST_LOOSE, LEAST_RECORDS, MOST_WAVES
from outcrop.stages.train.steps import Aggregate, Regather
from outcrop.stages.train.sweeps import Schedule, Sweep

LEAST_ROWS = 8
MOST_BLOCK_VALUES = 1 << 28  # a packed record's offsets are 32-bit
SLAB_STEP = 16  # columns: one cache line
MOST_SLABS = 32
MOST_PACKED_DENSITY = 0.75  # above this a packed row saves too little
MOST_BANDS = 16  # passes over the narrowest slab at the least budget
BYTES_PER_NODE = 28  # where its row is, scales, loop, ingest row, label, hops from each split
BYTES_PER_NORM, HALO_BYTES_PER_NODE = 8, 13  # scales beyond the first; degrees and marks
BYTES_PER_GROUP, BYTES_PER_CODED_COLUMN = 12, 192  # its size and scale; the codebook, as read and as laid out
BYTES_PER_BLOCK_ROW = 64  # a lane's lists of rows and spans
GPU_BYTES_PER_BLOCK_ROW = 128  # those, the sums of hubs' chunks, and the rows' losses
BYTES_PER_RECORD = 256  # Python's bookkeeping


def slab_step(width: int) -> int:
    """Return the columns of the narrowest slab. Each takes pages of its own, so there are at most MOST_SLABS."""
    return round_up(ceil_div(max(1, width), MOST_SLABS), SLAB_STEP)


def packable(activation: Activation) -> bool:
    return activation.density <= MOST_PACKED_DENSITY and activation.width >= SLAB_STEP


def staging_bytes(activation: Activation, rows: int, sliced: bool) -> int:
    """Return the most that a block of an activation takes in a slot, however it is cut into slabs."""
    slabs = ceil_div(activation.width, slab_step(activation.width)) if sliced else 1
    headers = slabs * most_record_bytes(rows, 0, True) + 4 * slabs * rows if packable(activation) else 0
    return round_up(most_record_bytes(rows, activation.width, packable(activation)) + headers) + slabs * PAGE


@dataclass(frozen=True)
class Blocking:
    """A lane computes one block at a time in its workspace. A slot has what one block reads and writes."""

    rows: int
    lanes: int
    slots: int
    workspace: int
    inbound: int
    outbound: int
    strip: int
    resident: int  # what the device holds throughout: vectors, indexes and temporaries
    least_arena: int
    host: int  # beside a GPU, what the host holds throughout
    host_strip: int = 0  # of that or of `resident`, for the host to find halos through
    least_loose: int = 0  # for users' layers to allocate from

    @property
    def ring(self) -> int:
        return self.lanes * self.workspace + self.slots * (self.inbound + self.outbound + self.strip)

    @property
    def least(self) -> int:
        return self.resident + self.ring + self.least_arena + self.least_loose

    @property
    def least_host(self) -> int:
        """Beside a GPU, the host first scans the tiles through buffers of its own."""
        return self.host and self.host + self.slots * self.strip + self.least_loose


def kept_packed(schedule: Schedule, name: str, blocking: Blocking) -> bool:
    """A CPU gathers wide, sparse rows quicker packed, so it packs them even where they stay in memory."""
    activation, gathered = schedule.program.activations[name], name in schedule.sources - schedule.regathered
    return gathered and not blocking.host and activation.density <= 0.3 and activation.width >= 8 * SLAB_STEP


def _record_bytes(schedule: Schedule, name: str, graph: GraphFacts, rows: int, sliced: bool) -> int:
    dense = staging_bytes(schedule.program.activations[name], rows, sliced)
    return max(dense, 2 * round_up(4 * graph.most_entries(rows) + PAGE)) if name == FEATURES and graph.sparse else dense


def _staging(schedule: Schedule, sweep: Sweep, graph: GraphFacts, rows: int) -> tuple[int, int]:
    activations, kept = schedule.program.activations, [name for step in sweep.steps for name in step.keeps()]
    inbound, outbound = (
        sum(_record_bytes(schedule, name, graph, rows, name in schedule.sources) for name in names)
        for names in (sweep.loads, sweep.stores + kept)
    )
    if isinstance(sweep.aggregate, Regather):  # features that are kept come in this way, and gradients spill
        return max(inbound, _record_bytes(schedule, sweep.aggregate.inputs[0], graph, rows, False)), outbound
    sums = staging_bytes(activations[sweep.outputs[0]], rows, True) if isinstance(sweep.aggregate, Aggregate) else 0
    return inbound + sums, max(outbound, sums)


def _least_cache(schedule: Schedule, sweep: Sweep, graph: GraphFacts, rows: int) -> int:
    """Return an arena that has room for some records of a regathered source, and for one block's results."""
    names, sliced = (sweep.source or "", *sweep.outputs[:1]), sweep.source in schedule.sources
    record, *result = (_record_bytes(schedule, name, graph, rows, sliced) for name in names)
    return max(LEAST_RECORDS * record, 2 * sum(result))


def _temporaries(schedule: Schedule, sweep: Sweep) -> int:
    """Return the values that a lane allocates for each row."""
    if isinstance(sweep.aggregate, Regather):
        return schedule.program.width(sweep.aggregate.inputs[0])
    return max((step.temporaries() for step in sweep.steps), default=0)


def _sized(
    schedules: Sequence[Schedule], graph: GraphFacts, hardware: Hardware, rows: int, lanes: int, slots: int
) -> Blocking:
    sweeps = [(schedule, sweep) for schedule in schedules for sweep in schedule.sweeps]
    staging = [_staging(schedule, sweep, graph, rows) for schedule, sweep in sweeps]
    inbound, outbound = map(max, zip(*staging, strict=True))
    workspace = max(schedule.workspace(sweep, rows)[1] for schedule, sweep in sweeps)
    blocks, sides = ceil_div(graph.nodes, rows), 1 if graph.symmetric else 2
    bit_sets = sides * graph.bands + len({(schedule.program.target, sweep.hops) for schedule, sweep in sweeps})
    by_node = graph.nodes * BYTES_PER_NODE + bit_sets * (graph.nodes * 3 // 16 + KIB) + 320 * KIB
    by_node += sides * ((36 * graph.bands + 8) * graph.parts + 6 * PAGE)
    by_node += graph.features * BYTES_PER_CODED_COLUMN * bool(graph.span)
    by_node += graph.nodes * 8 * graph.sparse
    by_node += graph.nodes * BYTES_PER_GROUP * bool(graph.members)
    crossings = [step for schedule in schedules for step in schedule.crossings]
    by_node += graph.nodes * BYTES_PER_NORM * max(0, len({s.norm for s in crossings if isinstance(s, Aggregate)}) - 1)
    edges = min(2 * rows * graph.edge_bytes // max(1, graph.nodes), rows * 4 * KIB, hardware.traits.most_strip)
    strip = round_up(edges + 8 * rows + 8 * PAGE * min(graph.bands + 1, 4))
    caches = [_least_cache(schedule, sweep, graph, rows) for schedule, sweep in sweeps if sweep.regathers]
    host_strip, least_loose = strip * bool(caches), LEAST_LOOSE * any(isinstance(s, Regather) for s in crossings)
    records = max(len(schedule.stored) + 3 + 2 * bool(caches) for schedule in schedules) * BYTES_PER_RECORD
    records += len(caches) * MOST_WAVES // 8
    host = by_node + blocks * (records + 32 * sides * graph.bands) + slots * rows * BYTES_PER_BLOCK_ROW
    host += host_strip + graph.nodes * HALO_BYTES_PER_NODE * bool(least_loose)
    temporaries = lanes * rows * 4 * max(_temporaries(schedule, sweep) for schedule, sweep in sweeps)
    if hardware.gpu:
        host += outbound * any(schedule.program.results for schedule in schedules)
        resident = by_node + lanes * (rows * GPU_BYTES_PER_BLOCK_ROW + workspace // 8) + temporaries
    else:
        resident, host = host + temporaries, 0
    step = slab_step(max((each.program.width(name) for each in schedules for name in each.sources), default=0))
    slabs = round_up(most_record_bytes(rows, step, True)) * (ceil_div(blocks, MOST_BANDS) + 2)
    ring = workspace, inbound, outbound, strip
    return Blocking(rows, lanes, slots, *ring, resident, max([slabs, *caches]), host, host_strip, least_loose)


def blockings(schedules: Sequence[Schedule], graph: GraphFacts, hardware: Hardware) -> Iterator[Blocking]:
    """Yield the choices, from the most generous to the leanest."""
    traits, threads = hardware.traits, hardware.lanes
    widest = max(activation.width for schedule in schedules for activation in schedule.program.activations.values())
    for lanes in sorted({max(1, threads >> halvings) for halvings in range(threads.bit_length())}, reverse=True):
        most = round_up(
            max(1, min(traits.most_rows, MOST_BLOCK_VALUES // widest, ceil_div(graph.nodes, lanes))), LEAST_ROWS
        )
        for rows in sorted(
            {round_up(most >> halvings, LEAST_ROWS) for halvings in range(most.bit_length())}, reverse=True
        ):
            if rows >= traits.parallel_rows or lanes == 1 or rows == most:
                ahead = traits.slots_ahead if rows >= 2 * traits.parallel_rows else 1
                yield _sized(schedules, graph, hardware, rows, lanes, lanes + ahead)


def leanest_blocking(schedules: Sequence[Schedule], graph: GraphFacts, hardware: Hardware) -> Blocking:
    return min(blockings(schedules, graph, hardware), key=lambda option: option.least + option.least_host)
