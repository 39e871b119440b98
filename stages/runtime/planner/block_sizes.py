"""Size the blocks of rows, and the ring of buffers that they stream through."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from outcrop.pipeline.base.sizes import KIB, PAGE, ceil_div, round_up
from outcrop.stages.graph.edge_sets import sheets_of
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.kernels.hardware import CPU_SLOTS_AHEAD, Hardware
from outcrop.stages.kernels.record_sizes import most_record_bytes, packed_row_bytes
from outcrop.stages.runtime.planner.arena import LEAST_HEAP, LEAST_RECORDS, MOST_WAVES
from outcrop.stages.runtime.planner.ring_sizes import BlockBytes, RingCounts
from outcrop.stages.runtime.planner.row_counts import RowCounts
from outcrop.stages.runtime.program.features import feature_source
from outcrop.stages.runtime.program.pairs import MOST_PAIR_SLABS, least_columns, pair_slab_bytes
from outcrop.stages.runtime.program.program import ALL, FEATURES, Activation
from outcrop.stages.runtime.program.scans import Compiled, Scan, halos_of, scalings_of, sheets_read, subsets_of

LEAST_ROWS = 8
MOST_BLOCK_VALUES = 1 << 28  # a packed record's offsets are 32-bit
SLAB_STEP = 16  # columns: one cache line
MOST_SLABS = 32
MOST_PACKED_DENSITY = 0.75  # above this a packed row saves too little
MOST_BANDS = 16  # passes over the narrowest slab at the least budget
BYTES_PER_NODE = 21  # where its row is, scale, loop and ingest row, and a mark for a time
SPLIT_BYTES_PER_NODE = 7  # its label and its hops from each split, unless all programs are for the whole graph
BYTES_PER_NORM, HALO_BYTES_PER_NODE = 8, 9  # scales beyond the first; the marks and numbers of a wave
BYTES_PER_GROUP = 12  # of merged nodes: its size and scale
BYTES_PER_BLOCK_ROW = 64  # a thread's lists of rows and spans
GPU_BYTES_PER_AGGREGATED_ROW = 112  # those of two launches, the sums of hubs' chunks, and the rows' losses
BYTES_PER_LISTED_ROW, ROW_LIST_SHARE = 8, 32  # a GPU keeps lists of rows and spans in 1/32 of its memory at most
MOST_GROUP = 4  # the blocks that a GPU aggregates in one launch
GPU_SCAN_THREADS = 2
BLOCKS_PER_RANK = 8  # at least, where they need not be tiny for it, so that work can be shared evenly
MOST_UNEVEN = 2  # a rank is expected to own at most so many times its share of the nodes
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
    """The size of a block, and the bytes that follow from it.

    Each thread computes one block at a time, in a workspace of its own. A slot holds what one block reads.
    """

    rows: int  # in a block
    threads: int
    slots: int  # that the ring has room for, however large the records are
    ring: int  # the workspaces, slots and outbound buffers together
    strip: int  # of a slot, for the edges of a block
    resident: int  # what the device holds throughout: vectors, indexes and temporaries
    least_arena: int
    host: int  # beside a GPU, what the host holds throughout
    host_strip: int  # of that or of `resident`, for the host to find halos through
    least_heap: int  # for users' layers to allocate from
    scan_threads: int  # on the host, to find degrees and hops
    group: int = 1  # the blocks that any aggregation has room to take at once
    most_group: int = 1  # that one takes where the ring has room over
    least_saving: float = 0  # the bytes that packing must save in a record to be worth its time
    ranks: int = 1
    exchange: int = 0  # of the ring, for rounds with the other ranks

    @property
    def on_gpu(self) -> bool:
        return self.host > 0

    @property
    def scan_slots(self) -> int:
        return self.scan_threads + 1 if self.on_gpu else self.slots

    @property
    def least(self) -> int:
        return self.resident + self.ring + self.least_arena + self.least_heap

    @property
    def least_host(self) -> int:
        """Beside a GPU, the host first scans the tiles through buffers of its own."""
        return self.host and self.host + self.scan_slots * self.strip + self.least_heap

    def fits(self, hardware: Hardware) -> bool:
        return self.least <= hardware.memory and self.least_host <= hardware.buffers

    def packs(self, activation: Activation, density: float, overflows: bool) -> bool:
        """Tell whether to pack a spill. A source that `overflows` the arena as dense rows also saves passes by it."""
        if not packable(activation) or density > MOST_PACKED_DENSITY:
            return False
        saved = activation.row_bytes - packed_row_bytes(activation.width, density, activation.half)
        return overflows or not self.least_saving or self.rows * saved >= self.least_saving


def kept_packed(compiled: Compiled, name: str, blocking: Blocking) -> bool:
    """A CPU gathers wide, sparse rows quicker packed, so it packs them even where they stay in memory."""
    activation, gathered = compiled.program.activations[name], name in compiled.sources - compiled.regathered
    return gathered and not blocking.on_gpu and activation.density <= 0.3 and activation.width >= 8 * SLAB_STEP


def _record_bytes(compiled: Compiled, name: str, graph: GraphFacts, rows: int, sliced: bool) -> int:
    activation = compiled.program.activations[name]
    dense = staging_bytes(activation, rows, sliced or activation.learned)  # any program may have a table cut into slabs
    dense += MOST_PAIR_SLABS * PAGE * (name in compiled.paired)
    return max(dense, feature_source(graph).record_bytes(rows)) if name == FEATURES else dense


def _block_bytes(compiled: Compiled, scan: Scan, graph: GraphFacts, rows: int, strip: int) -> tuple[BlockBytes, int]:
    """Return the most that a block takes in the ring, and the most that its partial sums add to what it reads."""
    inbound, outbound = (
        sum(_record_bytes(compiled, name, graph, rows, name in compiled.sources) for name in names)
        for names in (scan.loads, [*scan.stores, *scan.memory.deferred])
    )
    inbound = max([inbound, *(_record_bytes(compiled, name, graph, rows, False) for name in scan.memory.staged)])
    sums = sum(staging_bytes(compiled.program.activations[name], rows, True) for name in scan.memory.partial_sums)
    return BlockBytes(compiled.workspace(scan, rows)[1], inbound, strip, outbound), sums


def _usual_inbound(compiled: Compiled, scan: Scan, rows: int, growth: float) -> int:
    """Return what a block reads when its records are as sparse as expected."""
    loads = [compiled.program.activations[name] for name in scan.loads]
    packed = (packed_row_bytes(each.width, each.density * growth, each.half) for each in loads if packable(each))
    dense = (each.row_bytes for each in loads if not packable(each))
    return round_up(int(rows * (sum(packed) + sum(dense)))) + len(loads) * PAGE


def _ring(scan: Scan, block: BlockBytes, sums: int, usual_inbound: int, worst: RingCounts, usual: RingCounts) -> int:
    """Return room for so many of the largest blocks, or for so many of the usual size if that is more."""
    if scan.memory.outbound:
        return RingCounts(outbound=scan.memory.outbound).bytes(block)
    return max(
        worst.bytes(replace(block, inbound=block.inbound + sums)),
        worst.bytes(replace(block, inbound=sums, outbound=sums)),  # a pass that only adds to the sums
        replace(usual, group=usual.group if sums else 1).bytes(replace(block, inbound=usual_inbound, aggregated=sums)),
    )


def _least_cache(compiled: Compiled, scan: Scan, graph: GraphFacts, rows: int) -> int:
    """Return an arena that has room for some records of a regathered source, and for one block's results."""
    names, sliced = (scan.source or "", *scan.outputs[:1]), scan.source in compiled.sources
    record, *result = (_record_bytes(compiled, name, graph, rows, sliced) for name in names)
    return max(LEAST_RECORDS * record, 2 * sum(result))


def _vector_bytes(programs: Sequence[Compiled], graph: GraphFacts) -> int:
    """Return the vectors and indexes that have an entry for each node, whatever the blocks are."""
    nodes, sheets = [each.nodes for each in graph.types], sheets_read(programs, graph)
    size = graph.nodes * (BYTES_PER_NODE + SPLIT_BYTES_PER_NODE * any(each.program.target for each in programs))
    size += sum(nodes[domain] * 3 // 16 + KIB for *_, domain in subsets_of(programs))
    size += sum(
        each.bands * (each.rows * 3 // 16 + KIB + 36 * each.parts) + 8 * each.parts + 6 * PAGE for each in sheets
    )
    size += feature_source(graph).index_bytes + graph.nodes * BYTES_PER_GROUP * bool(graph.members) + 320 * KIB
    size += sum(nodes[halo.domain] * (1 + MOST_UNEVEN) * 3 // 16 + 2 * KIB for halo in halos_of(programs))
    scaled = sum(nodes[edges.target] for edges, *_ in scalings_of(programs))
    size += 4 * sum(nodes[domain] for domain in {each.domain for own in programs for each in own.paired.values()})
    return size + BYTES_PER_NORM * max(0, scaled - graph.nodes)


def uneven_route_bytes(programs: Sequence[Compiled], graph: GraphFacts, counts: RowCounts, ranks: int) -> int:
    """Return what a rank that owns more nodes than expected needs besides, to mark those that each other one wants."""
    domains = [halo.domain for halo in halos_of(programs)]
    return max(
        0, sum(ranks * counts.own(None, ALL, at) - MOST_UNEVEN * graph.types[at].nodes for at in domains) * 3 // 16
    )


def _exchange_bytes(compiled: Compiled, scan: Scan, graph: GraphFacts, rows: int, others: int, rounds: int) -> int:
    """Return room for so many rounds under way, in which each other rank needs all of a block, and sends one."""
    sent = sum(_record_bytes(compiled, name, graph, rows, name in compiled.sources) for name in compiled.sends(scan))
    returned = max((_record_bytes(compiled, name, graph, rows, False) for name in compiled.returns(scan)), default=0)
    return 2 * others * rounds * (sent + returned) + 3 * returned


def _relay_bytes(programs: Sequence[Compiled], rows: int, pairs: int) -> int:
    """Return what the host takes to pass results and tables on: a batch for each that waits, and two under way."""
    tables = [each.width for own in programs for each in own.program.activations.values() if each.learned]
    results = ([4 * rows * each.program.width(name) for name in each.program.results] for each in programs)
    lists = [*results, [pairs], [4 * rows * max(tables, default=0)]]
    return max(sum(each) + 2 * max(each, default=0) + (2 * len(each) + 2) * PAGE for each in lists)


def _halo_bytes(scans: Iterable[Scan], graph: GraphFacts) -> int:
    """Return the host's vectors for cutting waves, with the degrees of each sheet that is regathered."""
    ops = [scan.edge_op for scan in scans if scan.edge_op and scan.memory.chunk]
    degrees = sum(4 * sheet.rows for sheet in {sheets_of(graph).along(op.edges, op.transposed) for op in ops})
    return degrees and degrees + HALO_BYTES_PER_NODE * max(each.nodes for each in graph.types)


def _table_copy(programs: Sequence[Compiled], rows: int) -> BlockBytes:
    """Return what a block takes as a table is filled, copied or saved."""
    tables = [each for compiled in programs for each in compiled.program.activations.values() if each.learned]
    record = max((staging_bytes(each, rows, True) for each in tables), default=0)
    return BlockBytes(record, record, 0, record)


class _PairBytes(NamedTuple):
    ring: int = 0
    heap: int = 0
    arena: int = 0
    host: int = 0


def _pair_bytes(programs: Sequence[Compiled], graph: GraphFacts, rows: int, threads: int, on_gpu: bool) -> _PairBytes:
    """Return the most that any pair op needs."""
    needs = [_PairBytes()]
    for compiled, op in ((each, op) for each in programs for op in each.pair_ops):
        chunk, width = op.chunk(rows * threads), compiled.program.width(op.inputs[0])
        nodes = [graph.types[each.domain].nodes for each in compiled.paired.values()]
        arena = pair_slab_bytes(nodes, least_columns(width))
        needs.append(
            _PairBytes(
                op.ring_bytes(chunk, on_gpu), op.heap_bytes(chunk, width, threads, on_gpu), arena, op.host_bytes(chunk)
            )
        )
    return _PairBytes(*map(max, zip(*needs, strict=True)))


def _least_saving(programs: Sequence[Compiled], graph: GraphFacts, hardware: Hardware) -> float:
    """Return the bytes that a GPU moves out and back in the time that packing a record takes."""
    row = max(sum(each.program.activations[name].row_bytes for name in each.stored) for each in programs)
    traits, on_host = hardware.traits, graph.nodes * row <= hardware.buffers
    return traits.packing_seconds / (2 * (traits.host_byte_seconds if on_host else traits.disk_byte_seconds))


def _sized(
    programs: Sequence[Compiled], graph: GraphFacts, hardware: Hardware, rows: int, worst: RingCounts, usual: RingCounts
) -> Blocking:
    scans = [(compiled, scan) for compiled in programs for scan in compiled.scans]
    traits, threads, slots = hardware.traits, worst.workspaces, worst.slots
    blocks, sheets = ceil_div(max(each.nodes for each in graph.types), rows), sheets_read(programs, graph)
    vectors, per_edge = _vector_bytes(programs, graph), graph.edge_bytes // max(1, graph.edges)
    usual_edges = max((2 * rows * per_edge * each.edges // max(1, each.rows) for each in sheets), default=0)
    edges = min(usual_edges, rows * 4 * KIB, traits.most_strip)
    strip = round_up(edges + 8 * rows + 8 * PAGE * min(graph.bands + 1, 4))
    caches = [_least_cache(compiled, scan, graph, rows) for compiled, scan in scans if scan.memory.in_waves]
    heap = LEAST_HEAP * any(scan.memory.chunk for _, scan in scans)
    records = max(len(compiled.stored) + 3 + 2 * bool(caches) for compiled in programs) * BYTES_PER_RECORD
    records += len(caches) * MOST_WAVES // 8
    host = vectors + blocks * (records + 32 * sum(each.bands for each in sheets))
    host += (slots if hardware.gpu else threads + CPU_SLOTS_AHEAD) * rows * BYTES_PER_BLOCK_ROW
    host += (host_strip := strip * bool(caches)) + _halo_bytes((scan for _, scan in scans), graph)
    pairs = _pair_bytes(programs, graph, rows, threads, bool(hardware.gpu))
    others = hardware.ranks - 1
    rounds = 1 if rows < traits.parallel_rows else slots - threads + 2
    exchange = others and max(_exchange_bytes(compiled, scan, graph, rows, others, rounds) for compiled, scan in scans)
    turns = 8 * (others + 3) * blocks * (1 + len(halos_of(programs)))  # the tables of owners, and of each halo's rows
    host += others and _relay_bytes(programs, rows, pairs.host) + turns
    temporaries = max(pairs.heap, threads * rows * 4 * max(scan.memory.temporaries for _, scan in scans))
    step = slab_step(max((each.program.width(name) for each in programs for name in each.sources), default=0))
    arena = max(
        [round_up(most_record_bytes(rows, step, True)) * (ceil_div(blocks, MOST_BANDS) + 2), pairs.arena, *caches]
    )
    sizes = [_block_bytes(compiled, scan, graph, rows, strip) for compiled, scan in scans]
    inbound = (_usual_inbound(compiled, scan, rows, traits.density_growth) for compiled, scan in scans)
    ring = max(
        _ring(scan, *size, each, worst, usual) for (_, scan), size, each in zip(scans, sizes, inbound, strict=True)
    )
    ring = max(ring, pairs.ring, worst.bytes(copied := _table_copy(programs, rows))) + exchange
    on_cpu = Blocking(rows, threads, slots, ring, strip, host + temporaries, arena, 0, host_strip, heap, threads)
    on_cpu = replace(on_cpu, ranks=hardware.ranks, exchange=exchange)
    if not hardware.gpu:
        return on_cpu
    host += exchange // rounds  # ranks that share a GPU exchange through the host
    outbound = max(max(block.outbound, sums) for block, sums in sizes)
    most_group = max(1, min(MOST_GROUP, blocks, traits.most_rows // rows))
    return replace(
        on_cpu,
        resident=vectors + most_group * rows * GPU_BYTES_PER_AGGREGATED_ROW + temporaries,
        host=host + max(pairs.host, copied.outbound, outbound * any(compiled.program.results for compiled in programs)),
        scan_threads=min(GPU_SCAN_THREADS if rows >= traits.parallel_rows else 1, hardware.resources.thread_count()),
        group=min(usual.group, most_group),
        most_group=most_group,
        least_saving=_least_saving(programs, graph, hardware),
    )


def row_list_bytes(programs: Sequence[Compiled], graph: GraphFacts, hardware: Hardware) -> int:
    """Return a GPU's room for keeping the rows that scans go through, and their spans in each band."""
    scans = [scan for each in programs if each.program.runs > 1 for scan in each.scans]
    useful = sum(
        (1 + 2 * graph.bands * bool(scan.edge_op)) * (graph.types[scan.domain].nodes * BYTES_PER_LISTED_ROW + PAGE)
        for scan in scans
    )
    return min(useful, hardware.memory // ROW_LIST_SHARE) if hardware.gpu else 0


def blockings(programs: Sequence[Compiled], graph: GraphFacts, hardware: Hardware) -> Iterator[Blocking]:
    """Yield the choices, from the largest blocks on the most threads to the smallest on one."""
    traits, cores, nodes = hardware.traits, hardware.threads, max(each.nodes for each in graph.types)
    widest = max(activation.width for compiled in programs for activation in compiled.program.activations.values())
    for threads in sorted({max(1, cores >> halvings) for halvings in range(cores.bit_length())}, reverse=True):
        share = ceil_div(nodes, threads * hardware.ranks)
        if hardware.ranks > 1:
            share = max(ceil_div(share, BLOCKS_PER_RANK), min(share, traits.parallel_rows))
        most = round_up(max(1, min(traits.most_rows, MOST_BLOCK_VALUES // widest, share)), LEAST_ROWS)
        for rows in sorted(
            {round_up(most >> halvings, LEAST_ROWS) for halvings in range(most.bit_length())}, reverse=True
        ):
            if hardware.gpu:
                for group in sorted({max(1, min(MOST_GROUP, most * hardware.ranks // rows)), 1}, reverse=True):
                    for slots in (2, 1):
                        worst, usual = RingCounts(1, slots, slots), RingCounts(1, 2, slots, group)
                        yield _sized(programs, graph, hardware, rows, worst, usual)
            elif rows >= traits.parallel_rows or threads == 1 or rows == most:
                for ahead in (CPU_SLOTS_AHEAD, 1) if rows >= 2 * traits.parallel_rows else (1,):
                    worst, usual = (RingCounts(threads, *[threads + each] * 2) for each in (ahead // 2, ahead))
                    yield _sized(programs, graph, hardware, rows, worst, usual)


def leanest_blocking(programs: Sequence[Compiled], graph: GraphFacts, hardware: Hardware) -> Blocking:
    """Return the one that needs least memory."""
    return min(blockings(programs, graph, hardware), key=lambda option: option.least + option.least_host)
