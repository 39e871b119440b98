"""Cut a program into scans over blocks of rows.

A scan opens with at most one op that reads along edges, and runs the row-wise ops that follow on each block while it is
in cache. Only activations that cross from one scan to another are stored.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import dropwhile

from outcrop.pipeline.memory.extents import Extents
from outcrop.stages.graph.edge_sets import Sheet, sheets_of
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.runtime.program.halos import Halo, Reach, with_sendable_sources
from outcrop.stages.runtime.program.op import EdgeOp, Memory, Op, Reduce, Regather, ScalingKey
from outcrop.stages.runtime.program.pairs import ScorePairs, cut_pair_slabs
from outcrop.stages.runtime.program.program import ALL, Activation, Program
from outcrop.stages.runtime.program.row_ops import Add

Workspace = tuple[dict[str, int], int]  # the offset of each activation's block in a thread's buffer, and its size


@dataclass
class Scan:
    edge_op: EdgeOp | None
    hops: int = 0
    domain: int = 0
    after_pause: bool = False
    pair_op: ScorePairs | None = None  # which is a scan by itself
    ops: list[Op] = field(default_factory=list)
    loads: list[str] = field(default_factory=list)  # stored activations that the ops read
    stores: list[str] = field(default_factory=list)
    dead: list[str] = field(default_factory=list)  # stored activations that no later scan needs
    memory: Memory = field(default_factory=Memory)  # what its ops declare, together
    completes: list[str] = field(default_factory=list)  # the sums that no later scan adds to

    @property
    def rows(self) -> tuple[int, int]:
        """Return the hops and the node type of those that it goes through."""
        if self.edge_op and self.memory.wave_hops is not None:
            return self.memory.wave_hops, self.edge_op.own
        return self.hops, self.domain

    @property
    def scattered(self) -> list[str]:
        """Name the outputs that get something from rows other than their own."""
        scatters = self.pair_op or (isinstance(self.edge_op, Regather) and self.edge_op.scatters)
        return self.outputs if scatters else []

    @property
    def source(self) -> str | None:
        return self.edge_op.inputs[0] if self.edge_op else None

    @property
    def all_ops(self) -> list[Op]:
        return [op for op in (self.edge_op, self.pair_op, *self.ops) if op]

    @property
    def own_inputs(self) -> tuple[str, ...]:
        return self.edge_op.inputs[1:] if self.edge_op else self.pair_op.inputs if self.pair_op else ()

    @property
    def outputs(self) -> list[str]:
        return [name for op in self.all_ops for name in op.outputs]

    @property
    def changes(self) -> list[str]:
        return [name for op in self.ops for name in op.changes]

    def add(self, op: Op, repeatable: Mapping[str, Op]) -> None:
        """Append an op, after repeating those that make its inputs cheaply."""
        for name in op.inputs:
            if name in repeatable and name not in self.outputs:
                self.add(repeatable[name], repeatable)
        self.ops.append(op)

    def takes(self, op: Op, hops: int, domain: int) -> bool:
        """Tell whether a row-wise op can run at this scan's end."""
        if self.pair_op or (self.edge_op and not self.edge_op.blockwise) or any(each.sums() for each in self.ops):
            return False
        if op.changes:  # it may widen the scan to all rows, which spares storing a table's gradient
            widens = not (isinstance(self.edge_op, Reduce) or any(each.exact for each in self.ops))
            return domain == self.domain and self.source not in op.changes and (hops == self.hops or widens)
        return domain == self.domain and (hops == self.hops or (hops < self.hops and not op.exact))


@dataclass(frozen=True)
class Compiled:
    """A program, cut into scans."""

    program: Program
    scans: list[Scan]
    among_ranks: bool = False
    _workspaces: dict[tuple[int, int], Workspace] = field(default_factory=dict, init=False, compare=False, repr=False)

    @cached_property
    def halos(self) -> dict[str, Halo]:
        """Return, by activation, the rows that a rank stores beside its own."""
        reaches: dict[str, set[Reach]] = {name: set() for name in self.paired}
        for scan, op in ((scan, scan.edge_op) for scan in self.scans if scan.edge_op):
            for name in (op.inputs[0], *scan.scattered):
                reaches.setdefault(name, set()).add(Reach(op.edges, op.transposed, scan.rows[0]))

        def halo(name: str) -> Halo:
            whole = all(hops == ALL for hops in (self.hops(name), *(each.hops for each in reaches[name])))
            split, domain = None if whole else self.program.target, self.program.activations[name].domain
            return Halo(split, self.hops(name), domain, tuple(sorted(reaches[name])))

        return {name: halo(name) for name in reaches if self.among_ranks}

    def sends(self, scan: Scan) -> list[str]:
        """Name the outputs of a scan whose halos go out to the other ranks."""
        return [name for name in scan.stores if name in self.halos and not scan.scattered]

    def returns(self, scan: Scan) -> list[str]:
        """Name those whose halos go back to their owners."""
        return [name for name in scan.scattered if name in self.halos]

    @property
    def stored(self) -> list[str]:
        """Name the activations that are stored and die within the program."""
        return [name for scan in self.scans for name in scan.dead]

    @cached_property
    def made_in(self) -> dict[str, int]:
        return {name: index for index, scan in enumerate(self.scans) for name in scan.stores}

    @cached_property
    def sources(self) -> set[str]:
        """Name the activations that are aggregated in slabs."""
        return {scan.source for scan in self.scans if scan.source and not scan.memory.in_waves}

    @cached_property
    def regathered(self) -> set[str]:
        """Name the activations that are read through the cache."""
        return {scan.source for scan in self.scans if scan.source and scan.memory.in_waves}

    @cached_property
    def pair_ops(self) -> list[ScorePairs]:
        return [scan.pair_op for scan in self.scans if scan.pair_op]

    @cached_property
    def paired(self) -> dict[str, Activation]:
        """Return the activations that pair ops read and write, which all have one width."""
        return {name: self.program.activations[name] for op in self.pair_ops for name in (*op.inputs, *op.outputs)}

    def pair_slabs(self, graph: GraphFacts, kept: Container[str], arena: int) -> list[tuple[int, int]]:
        """Return the columns that pair ops take at a time. Activations that are `kept` need no room in the arena."""
        rows = [graph.types[each.domain].nodes for name, each in self.paired.items() if name not in kept]
        return cut_pair_slabs(rows, max(each.width for each in self.paired.values()), arena)

    @cached_property
    def _uses(self) -> Counter[str | None]:
        return Counter(name for scan in self.scans for name in (*scan.loads, scan.source))

    @cached_property
    def learns_after_pause(self) -> bool:
        """Tell whether the gradients are still unfinished at the pause."""
        later = dropwhile(lambda scan: not scan.after_pause, self.scans)
        return any(scan.pair_op or op.gradients() for scan in later for op in scan.all_ops)

    def hops(self, name: str) -> int:
        """Return which rows a stored activation has: those of the scan that made it."""
        activation = self.program.activations[name]
        return activation.hops if activation.constant else self.scans[self.made_in[name]].hops

    def passes_straight_on(self, name: str) -> bool:
        """Tell whether the next scan aggregates `name`, so that it is worth holding on to."""
        if name not in self.made_in or self.scans[self.made_in[name]].memory.in_waves:
            return False
        following = self.scans[self.made_in[name] + 1 :][:1]
        return any(scan.source == name and scan.edge_op and scan.edge_op.blockwise for scan in following)

    def needed_again(self, name: str) -> bool:
        """Tell whether anything but the next scan's aggregation reads `name`."""
        return self._uses[name] > 1 or not self.passes_straight_on(name)

    def halo_needed_again(self, name: str) -> bool:
        return sum(scan.source == name for scan in self.scans) > 1 or not self.passes_straight_on(name)

    def workspace(self, scan: Scan, rows: int) -> Workspace:
        """Place a scan's blocks in a thread's buffer, reusing those that are dead. The planner asks many times."""
        if (key := (id(scan), rows)) not in self._workspaces:
            self._workspaces[key] = self._place_blocks(scan, rows)
        return self._workspaces[key]

    def _place_blocks(self, scan: Scan, rows: int) -> Workspace:
        extents, offsets = Extents(), {}

        def size(name: str) -> int:
            return rows * self.program.activations[name].width * 4

        for name in (*scan.own_inputs, scan.edge_op.output if scan.edge_op else None):
            if name:
                offsets[name] = extents.grow(size(name))
        for index, op in enumerate(scan.ops):
            for name in (*op.inputs, op.output):
                if name and name not in offsets:
                    offsets[name] = extents.grow(size(name))
            later = {name for op in scan.ops[index + 1 :] for name in op.inputs}
            for name in sorted({*op.inputs, *filter(None, [op.output])} - later):
                extents.give(offsets[name], size(name))
        return offsets, extents.high_water


def _together(declared: list[Memory]) -> Memory:
    """A scan's ops run one after another on a block, and only the first can read along edges."""
    deferred = tuple(name for each in declared for name in each.deferred)
    return replace(declared[0], temporaries=max(each.temporaries for each in declared), deferred=deferred)


def _copy_running_results(program: Program, scans: list[Scan]) -> Program:
    """A `Reduce` holds its running results only for a wave. If a later scan reads them, a copy is what gets stored."""
    last_read = {name: scan for scan in scans for op in scan.all_ops for name in op.inputs}
    for scan in scans:
        op = scan.edge_op
        if isinstance(op, Reduce) and op.output and last_read.get(op.output) is not scan:
            running = f"{op.output}.running"
            program = replace(program, activations=program.activations | {running: program.activations[op.output]})
            scan.edge_op, scan.ops = replace(op, output=running), [Add((running,), op.output), *scan.ops]
    return program


def compile_program(program: Program, among_ranks: bool = False) -> Compiled:
    program = with_sendable_sources(program) if among_ranks else program
    activations = program.activations
    scans, repeatable = list[Scan](), dict[str, Op]()
    for place, (op, hops, domain) in enumerate(program.ops):
        if isinstance(op, EdgeOp):
            scans.append(Scan(op, hops, domain))
            continue
        if isinstance(op, ScorePairs):
            scans.append(Scan(None, hops, domain, place == program.pause, op))
            continue
        if not scans or place in program.barriers or not scans[-1].takes(op, hops, domain):
            scans.append(Scan(None, hops, domain, place == program.pause))
        scans[-1].add(op, repeatable)
        scans[-1].hops = max(scans[-1].hops, hops)
        if op.output and op.cheap and all(activations[name].constant or name in repeatable for name in op.inputs):
            repeatable[op.output] = op

    activations = (program := _copy_running_results(program, scans)).activations
    last_use: dict[str, Scan] = {}
    for scan in scans:
        inputs = dict.fromkeys([*scan.own_inputs, *(name for op in scan.ops for name in op.inputs)])
        scan.memory = _together([op.memory(program.width) for op in scan.all_ops])
        scan.loads = [name for name in inputs if name not in scan.outputs]
        last_use |= dict.fromkeys(filter(None, [*scan.loads, scan.source]), scan)
    made: set[str] = set()
    for scan in scans:
        fresh = [name for name in scan.outputs if name not in made]
        scan.stores = [
            name for name in fresh if name in last_use or name in program.results or activations[name].constant
        ]
        scan.stores += scan.changes
        made.update(fresh)
    for name, scan in last_use.items():
        if not activations[name].constant:
            scan.dead.append(name)
    last_added = {name: scan for scan in scans for op in scan.all_ops for name in op.sums()}
    for name, scan in last_added.items():
        scan.completes.append(name)
    return Compiled(program, scans, among_ranks)


def subsets_of(programs: Iterable[Compiled]) -> set[tuple[str | None, int, int]]:
    """Return the sets of rows that scans go through, each as its split, hops and node type."""
    scans = [(each.program.target, scan) for each in programs for scan in each.scans]
    return {(split, *rows) for split, scan in scans for rows in (scan.rows, (scan.hops, scan.domain))}


def sheets_read(programs: Iterable[Compiled], graph: GraphFacts) -> set[Sheet]:
    """Hops and scales are found along in-edges, so each set of edges needs those too."""
    sheets, ops = sheets_of(graph), (op for each in programs for op in each.program.edge_ops)
    return {sheets.along(op.edges, transposed) for op in ops for transposed in {False, op.transposed}}


def halos_of(programs: Iterable[Compiled]) -> list[Halo]:
    return list(dict.fromkeys(halo for each in programs for halo in each.halos.values()))


def scalings_of(programs: Iterable[Compiled]) -> set[ScalingKey]:
    return {scan.memory.scaling for each in programs for scan in each.scans if scan.memory.scaling}
