"""The schedule of the pair op.

Each slab of columns is held for all nodes, with its gradient, while the pairs stream past. Forward goes through the
slabs in order and spills the scores so far. The last of those passes runs the head and goes back at once, and the rest
go back in reverse, so s slabs take 2s − 1 passes. A CPU spills the negatives that it draws in the first, and a GPU,
for which that is slower, draws them again. Several ranks each hold all nodes, and take a run of the chunks.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outcrop.pipeline.base.sizes import ceil_div, ranges, round_up
from outcrop.pipeline.memory.transfers import Buffer, Transfer
from outcrop.stages.kernels.device import Rows, Terms
from outcrop.stages.runtime.program.block import Block, Run
from outcrop.stages.runtime.program.pairs import SCORE_GRADIENTS, SCORES, ScorePairs
from outcrop.stages.runtime.program.program import TARGETS, Program
from outcrop.stages.runtime.scan.device_graph import DeviceGraph
from outcrop.stages.runtime.scan.pair_sources import Chunk, EndVectors, PairSource
from outcrop.stages.runtime.scan.spills import SideBySide
from outcrop.stages.runtime.scan.storage import Columns, Kept, LateStaging, Staging, Stored

DRAWN = "drawn"  # among a chunk's spills: its pairs. SCORES are the sums so far, and then their gradients
LEAST_SHARE = 8192  # pairs that are worth a thread


class _Trip(NamedTuple):
    """What one pass does for a slab."""

    slab: int
    forward: bool = False
    head: bool = False
    backward: bool = False
    writes: bool = False  # the scores so far, or their gradients, for later passes


@dataclass
class _Slot:
    inbound: Buffer
    views: list[Buffer] = field(default_factory=list)
    spilled: dict[str, Buffer] = field(default_factory=dict)


@dataclass(frozen=True)
class _Pass:
    """One trip over the chunks, as work for the scan runner."""

    graph: DeviceGraph
    op: ScorePairs
    run: Run
    source: PairSource
    ends: EndVectors
    chunks: Sequence[Chunk]  # those of this rank
    receive: Callable[[np.ndarray], None] | None
    spills: dict[tuple[int, str], tuple[int, int]]  # the address and size of each chunk's SCORES and DRAWN
    trip: _Trip
    terms: Terms
    changes: tuple[Tensor, Tensor, Tensor | None] | None  # for these columns: of both ends, and of the weight

    def fetch(self, index: int, slot: _Slot) -> list[Transfer]:
        chunk, staging, device = self.chunks[index], Staging(slot.inbound), self.graph.device
        slot.views, reads = ([], []) if (index, DRAWN) in self.spills else self.source.fetch(chunk, staging, device)
        spills = {name: self.spills[index, name] for name in (SCORES, DRAWN) if (index, name) in self.spills}
        slot.spilled = {name: staging.take(size) for name, (_, size) in spills.items()}
        return reads + [device.transfers.read(spills[name][0], each) for name, each in slot.spilled.items()]

    def compute(self, index: int, slot: _Slot, workspace: Buffer, outbound: Callable[[], Buffer]) -> dict[str, Buffer]:
        chunk, device, take = self.chunks[index], self.graph.device, Staging(workspace).take
        shape, size = (chunk.count, self.op.decoder.outputs), self.op.score_bytes(chunk.count)
        drawn, sizes = slot.spilled.get(DRAWN), {SCORES: size, DRAWN: 12 * chunk.count}
        written = [SCORES, *[DRAWN] * (drawn is None and self.op.spills_draws(self.graph.blocking.on_gpu))]
        staging = LateStaging(outbound)
        out = {name: staging.take(sizes[name]) for name in written if self.trip.writes}
        listed = out.get(DRAWN, take(sizes[DRAWN])) if drawn is None else drawn
        pairs = device.block(listed, chunk.count, 3).view(torch.int32)
        found = device.block(out.get(SCORES, take(size)), *shape)
        earlier = device.block(slot.spilled[SCORES], *shape) if SCORES in slot.spilled else None
        scores = device.block(take(size), *shape) if self.trip.head else found
        shares = min(self.graph.blocking.threads, ceil_div(chunk.count, LEAST_SHARE))
        spans = list(ranges(0, chunk.count, round_up(ceil_div(chunk.count, shares), self.source.shape.group)))

        def forward(share: int) -> Block:
            own, (low, high) = slice(*spans[share]), spans[share]
            block = Block(self.run, self.graph.vectors[0], None, self.source.shape.count)
            given = device, self.run, self.ends, chunk, slot.views, low, pairs[own]
            targets = self.source.fill(*given) if drawn is None else None
            if self.trip.forward:
                begun = self._begin(pairs[own], None if earlier is None else earlier[own], scores[own])
                device.score_pairs(pairs[own], self.terms, scores[own], begun)
            block.update({SCORES: scores[own]} | ({} if targets is None else {TARGETS: targets}))
            if self.trip.head and self.op.head:
                block[SCORE_GRADIENTS], block.rows = found[own], Rows(None, None, chunk.first + low, 0, 0, high - low)
                self.op.head.run(block)
            return block

        has_work = drawn is None or self.trip.forward or self.trip.head
        for block in self.graph.side_by_side(forward, len(spans) * has_work):
            block.commit()
            if self.trip.head and self.receive:
                self.receive(np.hstack([device.get(each) for each in block.values()]))
        if self.changes:
            self._back(self.changes, pairs, found if self.trip.head or earlier is None else earlier, shares)
        return out

    def _begin(self, pairs: Tensor, earlier: Tensor | None, scores: Tensor) -> bool:
        """Put the scores so far in place, which at first are the biases. Return whether there are any."""
        if earlier is None and (name := self.op.decoder.bias):
            bias = self.run.weights[name]
            earlier = bias.index_select(0, pairs[:, 2])[:, None] if self.terms.relational else bias
        if earlier is not None:
            scores.copy_(earlier)
        return earlier is not None

    def _back(
        self, changes: tuple[Tensor, Tensor, Tensor | None], pairs: Tensor, gradient: Tensor, shares: int
    ) -> None:
        device, (left, right, weight) = self.graph.device, changes

        def back(share: int) -> Tensor | None:
            own = weight if weight is None or not share else torch.zeros_like(weight)
            device.pairs_back(pairs, self.terms, gradient, (left, right, own), share, shares)
            return own

        for own in self.graph.side_by_side(back, shares)[1:]:
            if weight is not None and own is not None:
                weight.add_(own)
        if self.trip.head and (name := self.op.decoder.bias) in self.op.trained:
            # It is the weight of a column whose term is always 1.
            ones, change = gradient.new_ones(1, 1), self.run.gradients[name or ""][:, None]
            constant = Terms(
                ones.expand(len(left), 1), ones.expand(len(right), 1), change, False, self.terms.relational
            )
            device.pairs_back(pairs, constant, gradient, (None, None, change), 0, 1)

    def commit(self, index: int, out: dict[str, Buffer]) -> list[Transfer]:
        transfers = self.graph.device.transfers
        for name, each in out.items():
            if (index, name) not in self.spills:
                self.spills[index, name] = transfers.take(len(each)), len(each)
        return [transfers.write(self.spills[index, name][0], each) for name, each in out.items()]


def _trips(op: ScorePairs, slabs: int) -> list[_Trip]:
    *earlier, last = range(slabs)
    scoring, learning = not op.head or SCORES in op.head.inputs, bool(op.head)
    out = [_Trip(slab, forward=True, writes=True) for slab in earlier if scoring]
    back = [_Trip(slab, backward=True) for slab in reversed(earlier) if learning]
    return [*out, _Trip(last, scoring, head=True, backward=learning, writes=bool(back)), *back]


def score_pairs(
    graph: DeviceGraph,
    op: ScorePairs,
    program: Program,
    run: Run,
    stored: Mapping[str, Stored],
    arena: Buffer,
    slabs: Sequence[Columns],
    receive: Callable[[np.ndarray], None] | None,
) -> None:
    """Each of the op's activations is `Kept` whole, or lies `SideBySide` in these slabs."""
    device, source, weight = graph.device, run.pairs[op.pairs.name], op.decoder.weight
    size = op.chunk(graph.blocking.rows * graph.blocking.threads, (ranks := graph.ranks).size)
    chunks = source.chunks(size)
    chunks = chunks[len(chunks) * ranks.rank // ranks.size : len(chunks) * (ranks.rank + 1) // ranks.size]
    spills: dict[tuple[int, str], tuple[int, int]] = {}
    domains = {name: program.activations[name].domain for name in (*op.inputs, *op.outputs)}
    first, last = domains[op.inputs[0]], domains[op.inputs[-1]]
    ends = EndVectors(graph.vectors[first].ingest_rows, (graph.positions[first], graph.positions[last]), first == last)
    for trip in _trips(op, len(slabs)):
        columns, take = slice(*slabs[trip.slab]), Staging(arena).take
        matrices, spilled = dict[str, Tensor](), dict[str, tuple[Stored, Kept]]()
        for name in domains if trip.backward else op.inputs:
            if isinstance(whole := stored[name], SideBySide):
                part = whole.parts[trip.slab]
                held = Kept(part.width, part.subset, take(4 * len(part.subset) * part.width))
                matrices[name], spilled[name] = held.matrix(device), (part, held)
            else:
                assert isinstance(whole, Kept)
                matrices[name] = whole.matrix(device)[:, columns]
            if name in op.outputs:
                matrices[name].zero_()
            elif name in spilled:
                graph.copy(*spilled[name], domains[name])
        rows = matrices[op.inputs[0]], matrices[op.inputs[-1]], run.weights[weight][:, columns] if weight else None
        terms, changes = Terms(*rows, op.decoder.rectified, op.decoder.relations > 0), None
        if trip.backward:
            change = run.gradients[weight][:, columns] if weight and weight in op.trained else None
            changes = matrices[op.outputs[0]], matrices[op.outputs[-1]], change
        work = _Pass(graph, op, run, source, ends, chunks, receive, spills, trip, terms, changes)
        graph.stream(work, len(chunks), _Slot, *op.buffer_bytes(size, graph.blocking.on_gpu))
        for name in (each for each in op.outputs if each in spilled):
            graph.copy(spilled[name][1], spilled[name][0], domains[name])
    for spill in spills.values():
        device.transfers.give(*spill)
