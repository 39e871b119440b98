"""The schedule of the pair op.

Each slab of columns is held for all nodes, with its gradient, while the pairs stream past. Forward goes through the
slabs in order and spills the scores so far. The last of those passes runs the head and goes back at once, and the rest
go back in reverse, so s slabs take 2s − 1 passes. Negatives are drawn again in each, and so are never stored.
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
from outcrop.stages.runtime.scan.storage import Columns, Kept, Staging, Stored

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
    spilled: Buffer = None  # the scores so far, or their gradients


@dataclass(frozen=True)
class _Pass:
    """One trip over the chunks, as work for the scan runner."""

    graph: DeviceGraph
    op: ScorePairs
    run: Run
    source: PairSource
    ends: EndVectors
    size: int  # of a chunk
    receive: Callable[[np.ndarray], None] | None
    addresses: dict[int, int]  # of each chunk's spill
    trip: _Trip
    terms: Terms
    changes: tuple[Tensor, Tensor, Tensor | None] | None  # for these columns: of both ends, and of the weight

    def _spilled_bytes(self, chunk: Chunk) -> int:
        return self.op.score_bytes(chunk.count)

    def fetch(self, index: int, slot: _Slot) -> list[Transfer]:
        chunk, staging, device = self.source.chunks(self.size)[index], Staging(slot.inbound), self.graph.device
        slot.views, reads = self.source.fetch(chunk, staging, device)
        slot.spilled = staging.take(self._spilled_bytes(chunk)) if index in self.addresses else None
        return reads if slot.spilled is None else [*reads, device.transfers.read(self.addresses[index], slot.spilled)]

    def compute(self, index: int, slot: _Slot, workspace: Buffer, outbound: Callable[[], Buffer]) -> Buffer:
        chunk, device, take = self.source.chunks(self.size)[index], self.graph.device, Staging(workspace).take
        pairs = device.block(take(12 * chunk.count), chunk.count, 3).view(torch.int32)
        shape, size = (chunk.count, self.op.decoder.outputs), self._spilled_bytes(chunk)
        out = outbound()[:size] if self.trip.writes else take(size)
        found = device.block(out, *shape)
        earlier = None if slot.spilled is None else device.block(slot.spilled, *shape)
        scores = device.block(take(size), *shape) if self.trip.head else found
        shares = min(self.graph.blocking.threads, ceil_div(chunk.count, LEAST_SHARE))
        spans = list(ranges(0, chunk.count, round_up(ceil_div(chunk.count, shares), self.source.shape.group)))

        def forward(share: int) -> Block:
            own, (low, high) = slice(*spans[share]), spans[share]
            block = Block(self.run, self.graph.vectors[0], None, self.source.shape.count)
            targets = self.source.fill(device, self.run, self.ends, chunk, slot.views, low, pairs[own])
            if self.trip.forward:
                begun = self._begin(pairs[own], None if earlier is None else earlier[own], scores[own])
                device.score_pairs(pairs[own], self.terms, scores[own], begun)
            block.update({SCORES: scores[own]} | ({} if targets is None else {TARGETS: targets}))
            if self.trip.head and self.op.head:
                block[SCORE_GRADIENTS], block.rows = found[own], Rows(None, None, chunk.first + low, 0, 0, high - low)
                self.op.head.run(block)
            return block

        for block in self.graph.side_by_side(forward, len(spans)):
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

    def commit(self, index: int, out: Buffer) -> list[Transfer]:
        if not self.trip.writes:
            return []
        transfers = self.graph.device.transfers
        if index not in self.addresses:
            self.addresses[index] = transfers.take(len(out))
        return [transfers.write(self.addresses[index], out)]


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
    size, addresses = op.chunk(graph.blocking.rows * graph.blocking.threads), dict[int, int]()
    domains = {name: program.activations[name].domain for name in (*op.inputs, *op.outputs)}
    first, last = domains[op.inputs[0]], domains[op.inputs[-1]]
    ends = EndVectors(graph.vectors[first].ingest_rows, (graph.positions[first], graph.positions[last]), first == last)
    buffers = op.pairs.staging_bytes(size) + op.score_bytes(size), op.workspace_bytes(size), op.score_bytes(size)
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
        work = _Pass(graph, op, run, source, ends, size, receive, addresses, trip, terms, changes)
        graph.stream(work, len(source.chunks(size)), _Slot, *buffers)
        for name in (each for each in op.outputs if each in spilled):
            graph.copy(spilled[name][1], spilled[name][0], domains[name])
    for index, address in addresses.items():
        device.transfers.give(address, op.score_bytes(source.chunks(size)[index].count))
