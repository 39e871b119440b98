"""Size the blocks of rows, and the ring of buffers that they stream through."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from outcrop.pipeline.sizes import KIB, MIB, PAGE, ceil_div, round_up
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.rows import most_record_bytes
from outcrop.stages.train.graph import Activation
from outcrop.stages.train.sweeps import Schedule, Sweep

LEAST_ROWS, MOST_ROWS = 8, 4096
PARALLEL_ROWS = 512  # smaller blocks are mostly Python, which lanes cannot share
SLAB_STEP = 16  # columns: one cache line
MOST_PACKED_DENSITY = 0.75  # above this a packed row saves too little
MOST_BANDS = 16  # passes over the narrowest slab at the least budget
SLOTS_AHEAD = 3
BYTES_PER_NODE = 28  # where its row is, scales, loop, ingest row, label, hops from each split
BYTES_PER_BLOCK_ROW = 64  # a lane's lists of rows and spans
BYTES_PER_RECORD = 256  # Python's bookkeeping


def packable(activation: Activation) -> bool:
    return activation.density <= MOST_PACKED_DENSITY and activation.width >= SLAB_STEP


def staging_bytes(activation: Activation, rows: int, sliced: bool) -> int:
    """Return the most that a block of an activation takes in a slot, however it is cut into slabs."""
    slabs = ceil_div(activation.width, SLAB_STEP) if sliced else 1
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
    resident: int  # what is held throughout: vectors, and the indexes of tiles and records
    least_arena: int

    @property
    def ring(self) -> int:
        return self.lanes * self.workspace + self.slots * (self.inbound + self.outbound + self.strip)

    @property
    def least(self) -> int:
        return self.resident + self.ring + self.least_arena


def _staging(schedule: Schedule, sweep: Sweep, rows: int) -> tuple[int, int]:
    activations = schedule.program.activations
    inbound, outbound = (
        sum(staging_bytes(activations[name], rows, name in schedule.sources) for name in names)
        for names in (sweep.loads, sweep.stores)
    )
    sums = staging_bytes(activations[sweep.outputs[0]], rows, True) if sweep.aggregate else 0
    return inbound + sums, max(outbound, sums)


def _sized(schedules: Sequence[Schedule], graph: GraphFacts, rows: int, lanes: int, slots: int) -> Blocking:
    sweeps = [(schedule, sweep) for schedule in schedules for sweep in schedule.sweeps]
    staging = [_staging(schedule, sweep, rows) for schedule, sweep in sweeps]
    blocks, sides = ceil_div(graph.nodes, rows), 1 if graph.symmetric else 2
    index = graph.bands * (graph.nodes * 3 // 16 + 36 * graph.parts + 32 * blocks) + 8 * graph.parts + 6 * PAGE
    records = blocks * max(len(schedule.stored) + 3 for schedule in schedules) * BYTES_PER_RECORD
    usual_edges = rows * graph.edge_bytes // max(1, graph.nodes)
    one_record = round_up(most_record_bytes(rows, SLAB_STEP, True))
    return Blocking(
        rows,
        lanes,
        slots,
        workspace=max(schedule.workspace(sweep, rows)[1] for schedule, sweep in sweeps),
        inbound=max(inbound for inbound, _ in staging),
        outbound=max(outbound for _, outbound in staging),
        strip=round_up(min(2 * usual_edges, rows * 4 * KIB, 8 * MIB) + 8 * rows + 8 * PAGE * min(graph.bands + 1, 4)),
        resident=graph.nodes * BYTES_PER_NODE
        + sides * index
        + records
        + slots * rows * BYTES_PER_BLOCK_ROW
        + 320 * KIB,
        least_arena=one_record * (ceil_div(blocks, MOST_BANDS) + 2),
    )


def blockings(schedules: Sequence[Schedule], graph: GraphFacts, threads: int) -> Iterator[Blocking]:
    """Yield the choices, from the most generous to the leanest."""
    for lanes in sorted({max(1, threads >> halvings) for halvings in range(threads.bit_length())}, reverse=True):
        most = min(MOST_ROWS, round_up(max(1, ceil_div(graph.nodes, lanes)), LEAST_ROWS))
        for rows in sorted(
            {round_up(most >> halvings, LEAST_ROWS) for halvings in range(most.bit_length())}, reverse=True
        ):
            if rows >= PARALLEL_ROWS or lanes == 1 or rows == most:
                yield _sized(schedules, graph, rows, lanes, lanes + (SLOTS_AHEAD if rows >= 2 * PARALLEL_ROWS else 1))
