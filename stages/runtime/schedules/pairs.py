"""The schedule of the pair op.

Each slab of columns is held for all nodes, with its gradient, while the pairs stream past. Forward goes through the
slabs in order and spills the scores so far. The last of those passes runs the head and goes back at once, and the rest
go back in reverse, so s slabs take 2s − 1 passes. Negatives are drawn again in each, and so are never stored.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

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
from outcrop.stages.runtime.scan.pair_sources import Chunk, Ends, PairSource
from outcrop.stages.runtime.scan.spills import SideBySide
from outcrop.stages.runtime.scan.storage import Columns, Kept, Staging, Stored

LEAST_SHARE = 8192  # pairs that are worth a thread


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
    ends: Ends
    size: int  # of a chunk
    receive: Callable[[np.ndarray], None] | None
    addresses: dict[int, int]  # of each chunk's spill
    terms: Terms
    changes: Sequence[Tensor | None] = ()  # for these columns: of both ends, and of the weight
    forward: bool = False
    head: bool = False
    writes: bool = False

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
        out = outbound()[:size] if self.writes else take(size)
        found = device.block(out, *shape)
        earlier = None if slot.spilled is None else device.block(slot.spilled, *shape)
        scores = device.block(take(size), *shape) if self.head else found
        shares = min(self.graph.blocking.threads, ceil_div(chunk.count, LEAST_SHARE))
        spans = list(ranges(0, chunk.count, round_up(ceil_div(chunk.count, shares), self.source.shape.group)))

        def forward(share: int) -> Block:
            own, (low, high) = slice(*spans[share]), spans[share]
            block = Block(self.run, self.graph.vectors[0], None, self.source.shape.count)
            targets = self.source.fill(device, self.run, self.ends, chunk, slot.views, low, pairs[own])
            if self.forward:
                begun = self._begin(pairs[own], None if earlier is None else earlier[own], scores[own])
                device.score_pairs(pairs[own], self.terms, scores[own], begun)
            block.update({SCORES: scores[own]} | ({} if targets is None else {TARGETS: targets}))
            if self.head and self.op.head:
                block[SCORE_GRADIENTS], block.rows = found[own], Rows(None, None, chunk.first + low, 0, 0, high - low)
                self.op.head.run(block)
            return block

        for block in self.graph.side_by_side(forward, len(spans)):
            block.commit()
            if self.head and self.receive:
                self.receive(np.hstack([device.get(each) for each in block.values()]))
        if self.changes:
            self._back(pairs, found if self.head or earlier is None else earlier, shares)
        return out

    def _begin(self, pairs: Tensor, earlier: Tensor | None, scores: Tensor) -> bool:
        """Put the scores so far in place, which at first are the biases. Return whether there are any."""
        if earlier is None and (name := self.op.decoder.bias):
            bias = self.run.weights[name]
            earlier = bias.index_select(0, pairs[:, 2])[:, None] if self.terms.relational else bias
        if earlier is not None:
            scores.copy_(earlier)
        return earlier is not None

    def _back(self, pairs: Tensor, gradient: Tensor, shares: int) -> None:
        device, (left, right, weight) = self.graph.device, self.changes
        assert left is not None and right is not None

        def back(share: int) -> Tensor | None:
            own = weight if weight is None or not share else torch.zeros_like(weight)
            device.pairs_back(pairs, self.terms, gradient, (left, right, own), share, shares)
            return own

        for own in self.graph.side_by_side(back, shares)[1:]:
            if weight is not None and own is not None:
                weight.add_(own)
        if self.head and (name := self.op.decoder.bias) in self.op.trained:
            # It is the weight of a column whose term is always 1.
            ones, change = gradient.new_ones(1, 1), self.run.gradients[name or ""][:, None]
            constant = Terms(
                ones.expand(len(left), 1), ones.expand(len(right), 1), change, False, self.terms.relational
            )
            device.pairs_back(pairs, constant, gradient, (None, None, change), 0, 1)

    def commit(self, index: int, out: Buffer) -> list[Transfer]:
        if not self.writes:
            return []
        transfers = self.graph.device.transfers
        if index not in self.addresses:
            self.addresses[index] = transfers.take(len(out))
        return [transfers.write(self.addresses[index], out)]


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
    device, source, blocking = graph.device, run.pairs[op.pairs.name], graph.blocking
    size, names = op.chunk(blocking.rows * blocking.threads), (*op.inputs, *op.outputs)
    domains = {name: program.activations[name].domain for name in names}
    first, last = domains[op.inputs[0]], domains[op.inputs[-1]]
    ends = Ends(graph.vectors[first].ingest_rows, (graph.positions[first], graph.positions[last]), first == last)
    addresses: dict[int, int] = {}
    start = partial(_Pass, graph, op, run, source, ends, size, receive, addresses)
    scoring, final = not op.head or SCORES in op.head.inputs, len(slabs) - 1
    for slab, turning in [*((each, -1) for each in range(final * scoring)), (final, 0), *_way_back(op, final)]:
        columns, take = slice(*slabs[slab]), Staging(arena).take
        matrices, copies = dict[str, Tensor](), dict[str, tuple[Stored, Kept]]()
        for name in op.inputs if turning < 0 else names:
            whole, count = stored[name], graph.nodes[domains[name]].count
            if isinstance(whole, SideBySide):
                part = whole.parts[slab]
                copies[name] = part, (held := Kept(part.width, part.subset, take(4 * count * part.width)))
                matrices[name] = held.matrix(device)
            else:
                assert isinstance(whole, Kept)
                matrices[name] = whole.matrix(device)[:, columns]
            if name in op.outputs:
                matrices[name].zero_()
            elif name in copies:
                graph.copy(*copies[name], domains[name])
        weight, rows = op.decoder.weight, (matrices[op.inputs[0]], matrices[op.inputs[-1]])
        terms = Terms(
            *rows, run.weights[weight][:, columns] if weight else None, op.decoder.rectified, op.decoder.relations > 0
        )
        work = replace(start(terms), forward=scoring and turning <= 0, head=not turning)
        if op.head and turning >= 0:
            change = run.gradients[weight][:, columns] if weight and weight in op.trained else None
            work = replace(work, changes=(matrices[op.outputs[0]], matrices[op.outputs[-1]], change))
        work = replace(work, writes=turning < 0 or bool(not turning and final and op.head))
        buffers = op.pairs.staging_bytes(size) + op.score_bytes(size), op.workspace_bytes(size), op.score_bytes(size)
        graph.stream(work, len(source.chunks(size)), _Slot, *buffers)
        for name in copies.keys() & op.outputs:
            graph.copy(copies[name][1], copies[name][0], domains[name])
    for index, address in addresses.items():
        device.transfers.give(address, op.score_bytes(source.chunks(size)[index].count))


def _way_back(op: ScorePairs, final: int) -> list[tuple[int, int]]:
    return [(slab, 1) for slab in reversed(range(final))] if op.head else []
