"""Cut a program into scans over blocks of rows.

A scan opens with at most one op that reads along edges, and runs the row-wise ops that follow on each block while it is
in cache. Only activations that cross from one scan to another are stored.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from outcrop.pipeline.memory.extents import Extents
from outcrop.stages.graph.edge_sets import Sheet, sheets_of
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.runtime.program.op import EdgeOp, Memory, Op, Reduce, ScalingKey
from outcrop.stages.runtime.program.pairs import ScorePairs, cut_pair_slabs
from outcrop.stages.runtime.program.program import Activation, Program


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

    def workspace(self, scan: Scan, rows: int) -> tuple[dict[str, int], int]:
        """Place a scan's blocks in a thread's buffer, reusing those that are dead. Return the offsets and the size."""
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


def compile_program(program: Program) -> Compiled:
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
    return Compiled(program, scans)


def subsets_of(programs: Iterable[Compiled]) -> set[tuple[str | None, int, int]]:
    """Return the sets of rows that scans go through, each as its split, hops and node type."""
    scans = [(each.program.target, scan) for each in programs for scan in each.scans]
    waves = {
        (split, scan.memory.wave_hops, scan.edge_op.own)
        for split, scan in scans
        if scan.edge_op and scan.memory.wave_hops is not None
    }
    return waves | {(split, scan.hops, scan.domain) for split, scan in scans}


def sheets_read(programs: Iterable[Compiled], graph: GraphFacts) -> set[Sheet]:
    """Hops and scales are found along in-edges, so each set of edges needs those too."""
    sheets, ops = sheets_of(graph), (op for each in programs for op in each.program.edge_ops)
    return {sheets.along(op.edges, transposed) for op in ops for transposed in {False, op.transposed}}


def scalings_of(programs: Iterable[Compiled]) -> set[ScalingKey]:
    return {scan.memory.scaling for each in programs for scan in each.scans if scan.memory.scaling}
