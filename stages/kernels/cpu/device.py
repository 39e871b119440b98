"""The CPU device: numba kernels and torch's dense products, one block to a thread.

Each call is single-threaded, and the scan runner has one thread for each core. A block then stays in its core's cache
from aggregation to dense product to packing, and no two thread pools spin against each other.
"""

from collections.abc import Iterable, Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from outcrop.pipeline.base.sizes import round_up
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.memory.transfers import ScratchFile, Transfers
from outcrop.stages.graph.features import densify
from outcrop.stages.graph.tiles import Strip
from outcrop.stages.kernels.cpu import (
    aggregation,
    elementwise,
    query_attention,
    records,
    reductions,
    sparse_activations,
    whole_slabs,
)
from outcrop.stages.kernels.cpu import pairs as pair_kernels
from outcrop.stages.kernels.cpu.bcsr import edges_of
from outcrop.stages.kernels.cpu.dense_products import multiply_dense
from outcrop.stages.kernels.cpu.sparse_features import multiply_features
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
from outcrop.stages.kernels.record_sizes import dense_row_bytes

# Up to these densities, skipping zeros beats a dense product: in one product, and in two that share their loads.
MOST_DENSITY_ALONE, MOST_DENSITY_TOGETHER = 0.3, 0.4
LEAST_SPARSE_ROWS, LEAST_SPARSE_COLUMNS = 256, 96
LEAST_TILED = 16  # rows and columns of a product; for fewer, torch has better kernels

_NO_VALUES, _NO_ROWS = np.empty(0, np.float32), np.empty((0, 0), np.float32)
_HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)  # numba has no float16 on the CPU


def _is_sparse(block: np.ndarray, columns: int, most: float) -> bool:
    """Tell whether skipping its zeros is quicker than a dense product with so many columns."""
    return (
        len(block) >= LEAST_SPARSE_ROWS
        and columns >= LEAST_SPARSE_COLUMNS
        and sparse_activations.density(block) <= most
    )


def _dense_product(left: np.ndarray, right: np.ndarray, out: Tensor, add: bool) -> None:
    rows = out.numpy()
    if min(*rows.shape, len(right)) >= LEAST_TILED and rows.strides[1] == 4:
        multiply_dense(left, right, rows, add)
    else:
        out.addmm_(torch.from_numpy(left), torch.from_numpy(right), beta=int(add))


def _entries(x: SparseRows) -> tuple[np.ndarray, int, np.ndarray, np.ndarray]:
    return x.offsets, x.first, x.columns.view(np.int32), x.values.view(np.float32)


def _multiply(x: SparseRows, nodes: np.ndarray, dropout: Dropout, source: Tensor, out: Tensor, back: bool) -> None:
    rows = source.view(-1).numpy(), out.view(-1).numpy(), out.shape[1]
    multiply_features(*_entries(x), nodes, dropout.rate, dropout.key, dropout.names, *rows, back)


def _from_first_row(columns: Tensor) -> np.ndarray:
    """Return the values of a block, from the first that some columns of it have to the last."""
    assert columns.stride(1) == 1 or columns.shape[1] == 1
    return columns.as_strided([(len(columns) - 1) * columns.stride(0) + columns.shape[1]], [1]).numpy()


def _matrix(columns: Tensor | None) -> tuple[np.ndarray, int]:
    return (_NO_VALUES, 0) if columns is None else (_from_first_row(columns), columns.stride(0))


def _form(terms: Terms) -> tuple[tuple[np.ndarray, int], int, bool, bool]:
    return _matrix(terms.weight), terms.left.shape[1], terms.rectified, terms.relational


def start_thread() -> None:
    """Prepare the calling thread to compute."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # a confident model's gradients get that small, and are then very slow


class CpuKernels:
    """The calls that need no memory or files of their own."""

    name = "cpu"

    def peak_bytes(self) -> int:
        return 0

    def put(self, array: np.ndarray) -> np.ndarray:
        return array

    def get(self, buffer: np.ndarray) -> np.ndarray:
        return buffer

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.cpu()  # a user's model may be on a GPU

    def buffer(self, tensor: Tensor) -> np.ndarray:
        return tensor.numpy()

    def keep_row_lists(self, room: int) -> None:
        """A CPU finds them in less time than it would take to fetch them."""

    def list_nodes(self, rows: Rows) -> np.ndarray:
        nodes = np.empty(rows.count, np.int64)
        records.list_nodes(rows.bits, rows.low, rows.high, nodes)
        return nodes

    def block(self, buffer: np.ndarray, rows: int, width: int) -> Tensor:
        return torch.from_numpy(np.ndarray((rows, width), np.float32, buffer))

    def encode(self, block: Tensor, low: int, high: int, packed: bool, record: np.ndarray, half: bool = False) -> int:
        if packed:
            return 4 * records.pack(block.numpy(), low, high, half, record)
        rows = record[: block.shape[0] * (size := dense_row_bytes(high - low, half))].reshape(-1, size)
        if half:
            records.narrow(block.numpy(), low, high, rows.view(np.uint16))
        else:
            rows.view(np.float32)[:] = block.numpy()[:, low:high]
        return rows.size

    def decode(self, record: Record, nodes: np.ndarray, block: Tensor) -> None:
        if record.sparse:
            densify(*_entries(record.sparse), nodes, block.numpy())
            return
        data, rows, (low, high), pick = record.data, record.rows, record.columns, np.empty_like(nodes)
        records.find_rows(rows.bits, rows.rank, rows.first, nodes, pick)
        if record.form.startswith("packed"):
            records.unpack(data, pick, block.numpy(), low, high, record.half)
        elif record.form == "float32":
            records.copy_rows(data.view(np.float32).reshape(-1, high - low), pick, block.numpy(), low)
        else:
            table, stride = (_NO_VALUES, round_up(high - low, 2)) if record.half else (_HALVES, high - low)
            records.widen(data.view(np.uint16).reshape(-1, stride), table, pick, block.numpy(), low, high)

    def select(self, record: Record, nodes: np.ndarray, out: np.ndarray) -> int:
        rows, pick = record.rows, np.empty_like(nodes)
        records.find_rows(rows.bits, rows.rank, rows.first, nodes, pick)
        return 4 * records.select(record.data.view(np.uint32), pick, record.row_words, out.view(np.uint32))

    def product(self, source: Tensor, weight: Tensor, out: Tensor, add: bool) -> None:
        if _is_sparse(rows := source.numpy(), out.shape[1], MOST_DENSITY_ALONE):
            sparse_activations.multiply(rows, np.ascontiguousarray(weight.numpy()), out.numpy(), add)
        else:
            _dense_product(rows, weight.numpy(), out, add)

    def take_rows(self, source: Tensor, places: Tensor) -> Tensor:
        if source.is_contiguous():  # torch then copies whole rows, on all its threads
            return source.index_select(0, places)
        out = source.new_empty(len(places), source.shape[1])
        elementwise.take_rows(_from_first_row(source), source.stride(0), places.contiguous().numpy(), out.numpy())
        return out

    def add_rows(self, out: Tensor, places: Tensor, rows: Tensor) -> None:
        if len(places):
            given = places.contiguous().numpy(), rows.contiguous().numpy()
            elementwise.add_rows(_from_first_row(out), out.stride(0), *given)

    def dot_by_head(self, left: Tensor, first: int, right: Tensor, channels: int, out: Tensor) -> None:
        elementwise.dot_by_head(left.numpy(), first, right.numpy(), channels, out.numpy())

    def weight_gradient(self, gradient: Tensor, source: Tensor, out: Tensor) -> None:
        if _is_sparse(rows := gradient.numpy(), source.shape[1], MOST_DENSITY_ALONE):
            sparse_activations.weight_gradient(rows, source.numpy(), out.numpy())
        else:
            _dense_product(rows.T, source.numpy(), out, True)

    def linear_back(
        self, gradient: Tensor, source: Tensor, weight: Tensor, change: Tensor, out: Tensor, add: bool
    ) -> None:
        if _is_sparse(rows := source.numpy(), gradient.shape[1], MOST_DENSITY_TOGETHER):
            weights = weight.contiguous().numpy(), change.numpy()
            sparse_activations.linear_back(gradient.numpy(), rows, *weights, out.numpy(), add)
        else:
            self.weight_gradient(gradient, source, change)
            self.product(gradient, weight, out, add)

    def expand(self, codes: Tensor, codebook: Codebook, out: Tensor) -> None:
        records.expand(codes.numpy().view(np.uint8), codebook.entries, codebook.span, out.numpy())

    def sparse_product(self, x: SparseRows, nodes: np.ndarray, dropout: Dropout, weights: Tensor, out: Tensor) -> None:
        _multiply(x, nodes, dropout, weights, out.zero_(), False)

    def sparse_gradient(
        self, x: SparseRows, nodes: np.ndarray, dropout: Dropout, gradient: Tensor, out: Tensor
    ) -> None:
        _multiply(x, nodes, dropout, gradient, out, True)

    def locate(self, slab: Slab, placed: Iterable[tuple[int, Rows]]) -> None:
        slab.where.fill(-1)
        words = slab.memory.view(np.uint32)
        for offset, rows in placed:
            records.locate(words, offset // 4, self.list_nodes(rows), slab.row_words, slab.packed, slab.where)

    def aggregate(
        self,
        strip: Strip,
        nodes: np.ndarray,
        slab: Slab,
        scaling: Scaling,
        block: Tensor,
        low: int,
        *,
        loops: bool,
        add: bool,
    ) -> None:
        terms = nodes, scaling.source, scaling.target, scaling.loops, loops, slab.where
        given = (edges := edges_of(strip, nodes)), terms, (block.numpy(), low, slab.width, add)
        if whole_slabs.suits(slab, edges, nodes):
            whole_slabs.aggregate_whole(*given, slab.memory.view(np.float32), np.asarray(slab.origins), slab.shift)
        elif slab.codebook:
            aggregation.aggregate_codes(*given, slab.memory, slab.codebook.entries, slab.codebook.span)
        else:
            summed = aggregation.aggregate_packed if slab.packed else aggregation.aggregate_dense
            summed(*given, slab.memory.view(np.float32), slab.half)

    def attend(
        self,
        strip: Strip,
        nodes: np.ndarray,
        slab: Slab,
        attention: Attention,
        own: Tensor,
        dropout: Dropout,
        far_names: np.ndarray,
        sums: Tensor,
        *,
        first: bool,
    ) -> None:
        reductions.attend(
            *(edges_of(strip, nodes), nodes, slab.where, slab.memory.view(np.float32), attention.loops, first),
            *(attention.width, attention.slopes, attention.transposed, own.numpy()),
            *(dropout.rate, dropout.key, dropout.names, far_names, sums.numpy()),
        )

    def attend_queries(
        self,
        strip: Strip,
        nodes: np.ndarray,
        slab: Slab,
        attention: QueryAttention,
        vector: Tensor | None,
        own: Tensor,
        dropout: Dropout,
        far_names: np.ndarray,
        sums: Tensor,
        *,
        first: bool,
    ) -> None:
        query_attention.attend_queries(
            *(edges_of(strip, nodes), nodes, slab.where, slab.memory.view(np.float32), *attention.arguments(first)),
            *(_NO_VALUES if vector is None else vector.numpy(), own.numpy()),
            *(dropout.rate, dropout.key, dropout.names, far_names, sums.numpy()),
            *query_attention.workspace(attention.heads),
        )

    def maximize(self, strip: Strip, nodes: np.ndarray, slab: Slab, own: Tensor | None, out: Tensor) -> None:
        rows = slab.where, slab.memory.view(np.float32), slab.columns
        reductions.maximize(edges_of(strip, nodes), nodes, *rows, _NO_ROWS if own is None else own.numpy(), out.numpy())

    def activate(
        self, source: Tensor, bias: Tensor | None, relu: bool, dropout: Dropout, nodes: np.ndarray, out: Tensor
    ) -> None:
        shift = _NO_VALUES if bias is None else bias.numpy()
        elementwise.activate(source.numpy(), shift, relu, dropout.rate, dropout.key, dropout.names, nodes, out.numpy())

    def mask_gradient(self, gradient: Tensor, activation: Tensor, scale: float, out: Tensor) -> None:
        elementwise.mask_gradient(gradient.numpy(), activation.numpy(), scale, out.numpy())

    def sum_rows(self, block: Tensor, out: Tensor) -> None:
        elementwise.sum_rows(block.numpy(), out.numpy())

    def cross_entropy(
        self, logits: Tensor, labels: np.ndarray, nodes: np.ndarray, scale: float, gradient: Tensor
    ) -> float:
        torch.log_softmax(logits, 1, out=gradient)
        at_labels = np.arange(len(nodes)), labels[nodes]
        loss = -float(gradient.numpy()[at_labels].sum(dtype=np.float64))
        gradient.exp_().numpy()[at_labels] -= 1
        gradient.mul_(scale)
        return loss * scale

    def count_correct(self, logits: Tensor, labels: np.ndarray, nodes: np.ndarray) -> float:
        values = logits.numpy()
        return float(np.count_nonzero(values.argmax(1) == labels[nodes])) if np.isfinite(values.max()) else np.nan

    def score_pairs(self, pairs: Tensor, terms: Terms, scores: Tensor, add: bool) -> None:
        pair_kernels.score(pairs.numpy(), _matrix(terms.left), _matrix(terms.right), *_form(terms), add, scores.numpy())

    def pairs_back(
        self, pairs: Tensor, terms: Terms, gradient: Tensor, changes: Sequence[Tensor | None], share: int, shares: int
    ) -> None:
        ends, queues = (_matrix(terms.left), _matrix(terms.right)), pair_kernels.queues()
        for side, outs in enumerate(((changes[0], changes[2]), (changes[1], None))):
            if any(each is not None for each in outs):
                given = ends[side], ends[1 - side], *_form(terms), gradient.numpy()
                pair_kernels.back(pairs.numpy(), side, *given, *map(_matrix, outs), share, shares, *queues)

    def place_pairs(self, pairs: Tensor, sources: np.ndarray, targets: np.ndarray, out: Tensor) -> None:
        pair_kernels.place(pairs.numpy(), sources, targets, out.numpy())

    def draw_pairs(self, draw: Draw, out: Tensor) -> None:
        arrays = draw.groups.view(np.int64).reshape(-1, 4), draw.others.view(np.int32), draw.known.view(np.int32)
        numbers = draw.first, draw.first_known, draw.tags, draw.nodes, draw.one_type, draw.key
        pair_kernels.draw(*arrays, *numbers, draw.names, draw.places, out.numpy())


class Cpu(CpuKernels):
    """It lasts as long as `pool`."""

    def __init__(self, pool: Pool, scratch: ScratchFile) -> None:
        self._pool = pool
        self.transfers = pool.enter_context(closing(Transfers(scratch)))
        pool.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)

    def allocate(self, count: int) -> np.ndarray:
        return self._pool.allocate(count)
