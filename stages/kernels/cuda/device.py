"""The CUDA device: our kernels through CuPy and torch's dense products, on one stream."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from outcrop.pipeline.base.sizes import ceil_div
from outcrop.pipeline.memory.gpu import Runtime
from outcrop.pipeline.memory.transfers import ScratchFile
from outcrop.stages.graph.tiles import Strip
from outcrop.stages.kernels.cuda.kernel_source import THREADS, kernel_names, source
from outcrop.stages.kernels.cuda.launcher import WARP, Launcher, strip_fields
from outcrop.stages.kernels.cuda.row_lists import RowLists
from outcrop.stages.kernels.device import (
    Attention,
    Codebook,
    Draw,
    Dropout,
    QueryAttention,
    Record,
    Rows,
    Scaling,
    Slab,
    SparseRows,
    Terms,
)
from outcrop.stages.kernels.record_sizes import dense_row_bytes, most_record_bytes

SINGLE, QUAD, PACKED, CODES, HALVES, PACKED_HALVES = range(6)  # `Form` in aggregate.cu
VALUE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "packed": 0, "packed bfloat16": 0}
LEAST_CHUNK = 128  # edges; a warp takes under two chunks of a row
HUB_BYTES_PER_ROW = 64  # of a block, for the chunks' sums
MOST_SUMMING_BLOCKS = 256
WARPS_PER_ENTRY = 8  # of a usual sparse row, each of which searches every row
PAIR_LANES, STRETCH = 8, 256  # as in pairs.cu


def _terms(terms: Terms) -> tuple[Any, ...]:
    matrices = [(each, 0 if each is None else each.stride(0)) for each in (terms.left, terms.right, terms.weight)]
    return *matrices[0], *matrices[1], *matrices[2], terms.left.shape[1], terms.rectified, terms.relational


def _entries(x: SparseRows, nodes: Tensor) -> tuple[Any, ...]:
    return x.offsets, x.first, x.columns, x.values, nodes, len(nodes)


def _joined(placed: Iterable[tuple[int, Rows]], row_bytes: int) -> list[tuple[int, Rows]]:
    """Return dense records, with those that follow each other in memory and in their rows as one."""
    runs: list[tuple[int, Rows]] = []
    for offset, rows in placed:
        start, last = runs[-1] if runs else (0, None)
        if last and rows.first == last.first + last.count and offset == start + last.count * row_bytes:
            runs[-1] = start, replace(last, high=rows.high, count=last.count + rows.count)
        else:
            runs.append((offset, rows))
    return runs


class Cuda(Launcher):
    def __init__(self, name: str, runtime: Runtime, scratch: ScratchFile) -> None:
        super().__init__(name, runtime, scratch, runtime.compile(source(), kernel_names()))
        self._lists = RowLists()

    def block(self, buffer: Tensor, rows: int, width: int) -> Tensor:
        return buffer[: rows * width * 4].view(torch.float32).view(rows, width)

    def keep_row_lists(self, room: int) -> None:
        self._lists.room = room

    def list_nodes(self, rows: Rows) -> Tensor:
        def make() -> Tensor:
            nodes, fields = self.empty(torch.int64, rows.count), (rows.bits, rows.rank, rows.first, rows.low, rows.high)
            self.launch("list_nodes", rows.high - rows.low, *fields, nodes)
            return nodes

        return self._lists.get((len(rows.bits) and rows.bits.data_ptr(), rows.low, rows.high), make)

    def encode(self, block: Tensor, low: int, high: int, packed: bool, record: Tensor, half: bool = False) -> int:
        (count, stride), width = block.shape, high - low
        if not packed:
            size = count * dense_row_bytes(width, half)
            record[:size].view(torch.bfloat16 if half else torch.float32).view(count, -1)[:, :width].copy_(
                block[:, low:high]
            )
            return size
        offsets, rows = record[: 4 * count + 4].view(torch.int32), (block.data_ptr() + 4 * low, stride, count, width)
        self.launch("pack_rows", count * WARP, False, *rows, half, record)
        offsets.cumsum_(0)
        self.launch("pack_rows", count * WARP, True, *rows, half, record)
        return most_record_bytes(count, width, packed, half)

    def decode(self, record: Record, nodes: Tensor, block: Tensor) -> None:
        if record.sparse:
            self.launch("densify", len(nodes) * WARP, *_entries(record.sparse, nodes), block.shape[1], block)
            return
        rows, (low, high), (count, stride) = record.rows, record.columns, block.shape
        self.launch(
            "gather_rows",
            count * WARP,
            *(rows.bits, rows.rank, rows.first, record.data, VALUE_BYTES[record.form], record.half, high - low),
            *(nodes, count, block.data_ptr() + 4 * low, stride),
        )

    def select(self, record: Record, nodes: Tensor, out: Tensor) -> int:
        rows, count, (low, high) = record.rows, len(nodes), record.columns
        arguments = rows.bits, rows.rank, rows.first, record.data, record.row_words, nodes, count, out
        if not record.row_words:
            self.launch("select_rows", count * WARP, False, *arguments)
            out[: 4 * count + 4].view(torch.int32).cumsum_(0)
        self.launch("select_rows", count * WARP, True, *arguments)
        return most_record_bytes(count, high - low, not record.row_words, record.half)

    def product(self, source: Tensor, weight: Tensor, out: Tensor, add: bool) -> None:
        out.addmm_(source, weight, beta=int(add))

    def take_rows(self, source: Tensor, places: Tensor) -> Tensor:
        return source.index_select(0, places)

    def add_rows(self, out: Tensor, places: Tensor, rows: Tensor) -> None:
        out.index_add_(0, places, rows)

    def dot_by_head(self, left: Tensor, first: int, right: Tensor, channels: int, out: Tensor) -> None:
        arguments = left.data_ptr() + 4 * first, left.shape[1], right, right.shape[1] * (len(right) > 1), channels
        self.launch("dot_by_head", len(out) * WARP, *arguments, *out.shape, out.data_ptr(), out.stride(0))

    def weight_gradient(self, gradient: Tensor, source: Tensor, out: Tensor) -> None:
        out.addmm_(gradient.T, source)

    def linear_back(
        self, gradient: Tensor, source: Tensor, weight: Tensor, change: Tensor, out: Tensor, add: bool
    ) -> None:
        self.weight_gradient(gradient, source, change)
        self.product(gradient, weight, out, add)

    def expand(self, codes: Tensor, codebook: Codebook, out: Tensor) -> None:
        self.launch(
            "expand_codes", len(out) * WARP, codes, codes.shape[1], codebook.entries, codebook.span, *out.shape, out
        )

    def sparse_product(self, x: SparseRows, nodes: Tensor, dropout: Dropout, weights: Tensor, out: Tensor) -> None:
        arguments = *_entries(x, nodes), float(dropout.rate), dropout.key, dropout.names, weights, out.shape[1], out
        self.launch("sparse_product", len(nodes) * WARP, *arguments, across=ceil_div(out.shape[1], WARP))

    def sparse_gradient(self, x: SparseRows, nodes: Tensor, dropout: Dropout, gradient: Tensor, out: Tensor) -> None:
        (features, width), usual = out.shape, len(x.columns) // 4 // max(1, len(nodes)) + 1
        share = ceil_div(features, WARPS_PER_ENTRY * min(usual, 256))
        arguments = *_entries(x, nodes), float(dropout.rate), dropout.key, dropout.names, gradient, width, out, share
        self.launch("sparse_gradient", ceil_div(features, share) * WARP, *arguments, across=ceil_div(width, WARP))

    def locate(self, slab: Slab, placed: Iterable[tuple[int, Rows]]) -> None:
        slab.where.fill_(-1)
        for offset, rows in placed if slab.packed else _joined(placed, 4 * slab.row_words):
            self.launch(
                "locate",
                rows.high - rows.low,
                *(rows.bits, rows.rank, rows.first, rows.low, rows.high),
                *(slab.memory, offset // 4, slab.row_words, slab.packed, slab.where),
            )

    def _spans(self, strip: Strip, nodes: Tensor) -> Tensor:
        def make() -> Tensor:
            spans = self.empty(torch.int64, len(nodes), 2)
            self.launch("find_spans", len(nodes), *strip_fields(strip), nodes, len(nodes), spans)
            return spans

        key = nodes.data_ptr(), len(nodes), id(strip.index), strip.band, strip.first_edge, strip.edges
        return self._lists.get(key, make) if self._lists.keeps(nodes) else make()

    def _chunks(self, strip: Strip, rows: int, width: int) -> tuple[int, Tensor]:
        """Return the logarithm of the edges in a chunk of a hub, and room for `width` results of each chunk."""
        # A strip has a start for at most each row of its block, even where few of the rows are wanted.
        most = max(rows, len(strip.starts) // 8) * HUB_BYTES_PER_ROW // (4 * width)
        shift = max(LEAST_CHUNK - 1, strip.edges // (most + 1)).bit_length()
        return shift, self.empty(torch.float32, strip.edges >> shift, width)

    def _reduce(
        self, kernel: str, strip: Strip, nodes: Tensor, slab: Slab, *arguments: Any, out: Tensor, across: int
    ) -> None:
        edges = self._spans(strip, nodes), strip.columns, strip.index.column_bytes, strip.band * strip.index.band_width
        rows = nodes, len(nodes), slab.where, slab.memory
        shift, partials = self._chunks(strip, *out.shape)
        for hubs, warps in ((True, len(partials) if len(nodes) else 0), (False, len(nodes))):
            self.launch(kernel, warps * WARP, hubs, shift, partials, *edges, *rows, *arguments, out, across=across)

    def aggregate(
        self,
        strip: Strip,
        nodes: Tensor,
        slab: Slab,
        scaling: Scaling,
        block: Tensor,
        low: int,
        *,
        loops: bool,
        add: bool,
    ) -> None:
        index, width, (count, stride) = strip.index, slab.width, block.shape
        spans = self._spans(strip, nodes)
        shift, sums = self._chunks(strip, count, width)
        form = CODES if slab.codebook else PACKED if slab.packed else SINGLE if width % 4 else QUAD
        form = (PACKED_HALVES if slab.packed else HALVES) if slab.half else form
        codebook = (slab.codebook.entries, slab.codebook.span) if slab.codebook else (None, 0)
        arguments = (
            *(form, spans, nodes, count, strip.columns, index.column_bytes, strip.values, index.value_bytes),
            *(strip.band * index.band_width, scaling.source, scaling.target, scaling.loops, loops),
            *(slab.where, slab.memory, width, *codebook, shift, sums, not add, block.data_ptr() + 4 * low, stride),
        )
        across = ceil_div(width, WARP if form in (SINGLE, CODES) else 4 * WARP)
        self.launch("aggregate", len(sums) * WARP, True, *arguments, across=across)
        self.launch("aggregate", count * WARP, False, *arguments, across=across)

    def attend(
        self,
        strip: Strip,
        nodes: Tensor,
        slab: Slab,
        attention: Attention,
        own: Tensor,
        dropout: Dropout,
        far_names: Tensor,
        sums: Tensor,
        *,
        first: bool,
    ) -> None:
        shape = attention.heads, attention.width, attention.slopes, attention.transposed
        masks = float(dropout.rate), dropout.key, dropout.names, far_names
        loops = attention.loops, attention.loops and first
        self._reduce("attend", strip, nodes, slab, *loops, *shape, own, *masks, out=sums, across=attention.heads)

    def attend_queries(
        self,
        strip: Strip,
        nodes: Tensor,
        slab: Slab,
        attention: QueryAttention,
        vector: Tensor | None,
        own: Tensor,
        dropout: Dropout,
        far_names: Tensor,
        sums: Tensor,
        *,
        first: bool,
    ) -> None:
        masks = float(dropout.rate), dropout.key, dropout.names, far_names
        given = *attention.arguments(first), vector, own, own.shape[1], *masks
        self._reduce("attend_queries", strip, nodes, slab, *given, out=sums, across=attention.heads)

    def maximize(self, strip: Strip, nodes: Tensor, slab: Slab, own: Tensor | None, out: Tensor) -> None:
        width = slab.columns if own is None else slab.columns // 2
        self._reduce("maximize", strip, nodes, slab, width, own, out=out, across=ceil_div(width, WARP))

    def activate(
        self, source: Tensor, bias: Tensor | None, relu: bool, dropout: Dropout, nodes: Tensor, out: Tensor
    ) -> None:
        masks = float(dropout.rate), dropout.key, dropout.names
        self.launch("activate", len(out) * WARP, source, bias, relu, *masks, nodes, *out.shape, out)

    def mask_gradient(self, gradient: Tensor, activation: Tensor, scale: float, out: Tensor) -> None:
        self.launch("mask_gradient", len(out) * WARP, gradient, activation, float(scale), *out.shape, out)

    def sum_rows(self, block: Tensor, out: Tensor) -> None:
        """torch's sum over rows allocates a staging buffer whose size we could not plan for."""
        count, width = block.shape
        blocks, across = min(MOST_SUMMING_BLOCKS, ceil_div(count, 64)), ceil_div(width, WARP)
        if blocks > 1:
            sums = self.empty(torch.float32, blocks, width)
            self.launch("sum_rows", blocks * THREADS, block, count, width, blocks, sums, across=across)
            block, count = sums, blocks
        self.launch("sum_rows", THREADS, block, count, width, 1, out, across=across)

    def cross_entropy(self, logits: Tensor, labels: Tensor, nodes: Tensor, scale: float, gradient: Tensor) -> Tensor:
        losses = self.empty(torch.float64, len(nodes))
        arguments = logits, labels, nodes, *logits.shape, float(scale), gradient, losses
        self.launch("cross_entropy", len(nodes) * WARP, *arguments)
        return losses.sum()

    def count_correct(self, logits: Tensor, labels: Tensor, nodes: Tensor) -> Tensor:
        marks = self.empty(torch.float64, len(nodes))
        self.launch("mark_correct", len(nodes) * WARP, logits, labels, nodes, *logits.shape, marks)
        return marks.sum()

    def score_pairs(self, pairs: Tensor, terms: Terms, scores: Tensor, add: bool) -> None:
        arguments = pairs, len(pairs), *_terms(terms), add, scores.shape[1], scores
        self.launch("score_pairs", len(pairs) * PAIR_LANES, *arguments)

    def pairs_back(
        self, pairs: Tensor, terms: Terms, gradient: Tensor, changes: Sequence[Tensor | None], share: int, shares: int
    ) -> None:
        (count, outputs), width = gradient.shape, terms.left.shape[1]
        partials, across = self.empty(torch.float32, ceil_div(count, STRETCH), width), ceil_div(width, WARP)
        for side, change in enumerate(changes):
            if change is None:
                continue
            keys, order = (
                pairs[:, side].contiguous().sort(stable=True) if side < 2 or terms.relational else (None, None)
            )
            for output in range(outputs if side == 2 else 1):
                scales, out = (gradient[:, output:], outputs), (change[output:], change.stride(0))
                arguments = keys, order, side, pairs, count, *_terms(terms), *scales, *out, partials
                self.launch("pairs_back", len(partials) * WARP, *arguments, across=across)
                self.launch("join_stretches", len(partials) * WARP, keys, count, partials, width, *out, across=across)
            del keys, order

    def place_pairs(self, pairs: Tensor, sources: Tensor, targets: Tensor, out: Tensor) -> None:
        self.launch("place_pairs", len(pairs), pairs, len(pairs), sources, targets, out)

    def draw_pairs(self, draw: Draw, out: Tensor) -> None:
        arrays, (count, group, _) = (draw.groups, len(draw.groups) // 32, draw.others, draw.known), out.shape
        numbers = draw.first, draw.first_known, draw.tags, draw.nodes, draw.one_type, draw.key
        self.launch("draw_pairs", count * group, *arrays, *numbers, draw.names, draw.places, count, group - 1, out)
