"""Aggregation from a narrow slab that has a dense row for every node.

A row's address then follows from its node, and consecutive rows' edges are consecutive, so one loop can add an edge and
ask for a later one's row. For such slabs, the queue of `aggregation` costs more than the sums do. Both add the same
products in the same order.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int64, types
from numba.core import cgutils
from numba.extending import intrinsic

from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.jit.intrinsics import LINE, emit_prefetch
from outcrop.stages.kernels.cpu.aggregation import OUTPUT, TERMS, Output, Terms
from outcrop.stages.kernels.cpu.bcsr import EDGES, Edges
from outcrop.stages.kernels.cpu.simd import Code, defined
from outcrop.stages.kernels.device import Slab

LEAST_COLUMNS, MOST_COLUMNS = LINE // 2, 8 * LINE  # whose sums stay in registers
MOST_AHEAD, LINES_AHEAD = 128, 256  # between asking for a row and using it: edges, and the cache lines of their rows

_I64, _FLOAT = ir.IntType(64), ir.FloatType()


def suits(slab: Slab, edges: Edges, nodes: np.ndarray) -> bool:
    """The rows must be most of a range, since the edges between them are prefetched too.

    A graph with 16-bit columns is small, and one with counts was made small.
    """
    _, _, wide, counts, *_ = edges
    if (
        slab.origins is None
        or slab.packed
        or slab.half
        or slab.codebook
        or len(counts)
        or not (len(wide) and len(nodes))
    ):
        return False
    return LEAST_COLUMNS <= slab.columns <= MOST_COLUMNS and 2 * len(nodes) > int(nodes[-1] - nodes[0])


@intrinsic
def _add_row(
    _: Any, out: Any, memory: Any, origins: Any, sources: Any, values: Any, scales: Any, numbers: Any, factors: Any
) -> Any:
    """One row of `aggregate_whole`, which names the `numbers` and `factors`."""

    def emit(
        code: Code, out: Any, memory: Any, origins: Any, sources: Any, values: Any, scales: Any, *rest: Any
    ) -> None:
        builder, (numbers, (scale, loop)) = code.builder, (cgutils.unpack_tuple(code.builder, each) for each in rest)
        at, columns, add, shift, first_column, low, high, last_edge, weighted, scaled, skipped, with_loop = numbers
        zero = _I64(0)
        one = cgutils.global_constant(builder.module, builder.module.get_unique_name("one"), _FLOAT(1))

        def or_ones(vector: Any, count: Any) -> Any:
            present = builder.icmp_signed("!=", count, zero)
            pointer, mask = builder.select(present, vector, one), builder.sext(present, _I64)
            return lambda index: code.at(pointer, builder.and_(index, mask))

        value_at, scale_at = or_ones(values, weighted), or_ones(scales, scaled)

        def source(edge: Any) -> Any:
            return builder.add(builder.zext(code.item(sources, edge), _I64), first_column)

        def row(node: Any) -> Any:
            return code.at(memory, code.item(origins, builder.lshr(node, shift)), builder.mul(node, columns))

        def run(vectors: int, lanes: int) -> None:
            """The last vector ends with the row. Where it overlaps another, both come to the same sums."""
            offsets = [*range(0, lanes * (vectors - 1), lanes), builder.sub(columns, _I64(lanes))]
            empty, target = ir.VectorType(_FLOAT, lanes)(None), code.at(out, at)
            sums = [(offset, cgutils.alloca_once_value(builder, empty)) for offset in offsets]

            def add_row(node: Any, weight: Any) -> None:
                found, weights = row(node), code.spread(builder.fmul(weight, scale), lanes)
                for offset, total in sums:
                    code.add_product(total, weights, code.load(code.at(found, offset), lanes))

            with builder.if_then(builder.icmp_signed("!=", add, zero)):
                for offset, total in sums:
                    builder.store(code.load(code.at(target, offset), lanes), total)
            with builder.if_then(builder.icmp_signed("!=", with_loop, zero)):
                add_row(skipped, builder.fmul(builder.load(scale_at(skipped)), loop))
            with code.loop(low, high) as edge:
                later = builder.add(edge, _I64(min(MOST_AHEAD, LINES_AHEAD // vectors)))
                soon = source(builder.select(builder.icmp_signed("<", later, last_edge), later, last_edge))
                for offset in (*range(0, lanes * vectors, LINE), builder.sub(columns, _I64(1))):
                    emit_prefetch(builder, code.at(row(soon), offset))
                emit_prefetch(builder, scale_at(soon))
                with builder.if_then(builder.icmp_signed("!=", node := source(edge), skipped), likely=True):
                    add_row(node, builder.fmul(builder.load(scale_at(node)), builder.load(value_at(edge))))
            for offset, total in sums:
                code.store(builder.load(total), code.at(target, offset))

        with builder.if_else(builder.icmp_signed("<", columns, _I64(LINE))) as (short, long):
            with short:
                run(2, LEAST_COLUMNS)
            with long:
                count = builder.udiv(builder.add(columns, _I64(LINE - 1)), _I64(LINE))
                for vectors in range(1, MOST_COLUMNS // LINE + 1):
                    with builder.if_then(builder.icmp_signed("==", count, _I64(vectors))):
                        run(vectors, LINE)

    return defined(types.void, (out, memory, origins, sources, values, scales, numbers, factors), emit)


@kernel(EDGES, TERMS, OUTPUT, given(float32), given(int64), int64)
def aggregate_whole(
    edges: Edges, terms: Terms, output: Output, memory: np.ndarray, origins: np.ndarray, shift: int
) -> None:
    """Node v's row begins at memory[origins[v >> shift] + v × columns]."""
    spans, _, wide, _, values, first_column = edges
    nodes, source_scale, target_scale, loops, with_loops, _ = terms
    (block, low, columns, add), one = output, np.float32(1)
    last_edge, weighted, scaled = len(wide) - 1, len(values), len(source_scale)
    for index in range(len(nodes)):
        node = nodes[index]
        skipped, with_loop = node if len(loops) else -1, len(loops) if with_loops else 0
        at, adding, start, stop = index * block.shape[1] + low, 1 if add else 0, spans[index, 0], spans[index, 1]
        numbers = at, columns, adding, shift, first_column, start, stop, last_edge, weighted, scaled, skipped, with_loop
        factors = target_scale[node] if len(target_scale) else one, loops[node] if with_loop else one
        _add_row(block, memory, origins, wide, values, source_scale, numbers, factors)
