"""The inner loops of training, written as LLVM vectors so that their sums stay in registers.

Each cuts a row into runs of columns, from the longest that the CPU's registers hold down to single values.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from outcrop.stages.graph.jit.intrinsics import AHEAD, LINE, emit_prefetch

PACKED_AHEAD = 8  # a packed row takes longer to add, and has more lines in flight

_I1, _I16, _I32, _I64, _FLOAT = *map(ir.IntType, (1, 16, 32, 64)), ir.FloatType()
_FUSED = {"flags": ["contract"]}


class Code:
    """One call's code. `arguments` has each array as a pointer to its data."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.builder, self._features = builder, context.codegen().magic_tuple()[2].split(",")
        self.lanes = 16 if "+avx512f" in self._features else 8
        self.arguments = [
            context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, values, strict=True)
        ]

    def at(self, pointer: Any, *offsets: Any) -> Any:
        for offset in offsets:
            pointer = self.builder.gep(pointer, [_I64(offset) if isinstance(offset, int) else offset])
        return pointer

    def item(self, pointer: Any, *offsets: Any) -> Any:
        return self.builder.load(self.at(pointer, *offsets))

    def values(self, pointer: Any, half: bool) -> Any:
        return self.builder.bitcast(pointer, _I16.as_pointer()) if half else pointer

    def load(self, pointer: Any, lanes: int) -> Any:
        """Return float32, from that or from bfloat16."""
        builder, half = self.builder, pointer.type.pointee == _I16
        found = builder.load(builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, lanes).as_pointer()), align=2)
        if half:
            found = builder.zext(found, words := ir.VectorType(_I32, lanes))
            found = builder.bitcast(builder.shl(found, words([16] * lanes)), ir.VectorType(_FLOAT, lanes))
        return found

    def store(self, vector: Any, pointer: Any) -> None:
        self.builder.store(vector, self.builder.bitcast(pointer, vector.type.as_pointer()), align=4)

    def call(self, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
        kind = ir.FunctionType(result, [each.type for each in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments, **options)

    def spread(self, value: Any, lanes: int) -> Any:
        first = self.builder.insert_element(ir.VectorType(_FLOAT, lanes)(None), value, _I32(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(_I32, lanes)(None))

    def add_product(self, total: Any, left: Any, right: Any) -> None:
        builder = self.builder
        builder.store(builder.fadd(builder.load(total), builder.fmul(left, right, **_FUSED), **_FUSED), total)

    @contextmanager
    def loop(self, low: Any, high: Any, step: int = 1) -> Iterator[Any]:
        with cgutils.for_range_slice(self.builder, low, high, _I64(step)) as (index, _):
            yield index

    def runs(self, columns: Any, longest: int, shortest: int, emit: Callable[[Any, int], None]) -> Any:
        """Call emit(first column, size) for each run, and return the column after the last."""
        builder, size = self.builder, longest
        with self.loop(_I64(0), done := builder.and_(columns, _I64(-size)), size) as first:
            emit(first, size)
        while (size := size // 2) >= shortest:
            with builder.if_then(builder.icmp_signed("!=", part := builder.and_(columns, _I64(size)), _I64(0))):
                emit(done, size)
            done = builder.add(done, part)
        return done

    @contextmanager
    def sums(self, pointer: Any, size: int, lanes: int) -> Iterator[dict[int, Any]]:
        """Hold some values in registers, by their first column."""
        held = {
            low: cgutils.alloca_once_value(self.builder, self.load(self.at(pointer, low), lanes))
            for low in range(0, size, lanes)
        }
        yield held
        for low, total in held.items():
            self.store(self.builder.load(total), self.at(pointer, low))

    def lookup(self, name: str, row_of: Callable[[list[int]], list[int]], mask: Any) -> Any:
        """Load row `mask` of a constant table, which has eight numbers for each set of eight lanes."""
        module, row = self.builder.module, ir.VectorType(_I32, 8)
        if (table := module.globals.get(name)) is None:
            rows = [row(row_of([lane for lane in range(8) if bits >> lane & 1])) for bits in range(256)]
            table = cgutils.global_constant(module, name, ir.ArrayType(row, 256)(rows))
        return self.builder.load(self.builder.gep(table, [_I32(0), self.builder.zext(mask, _I64)]))

    def permute(self, eight: Any, lanes: Any) -> Any:
        """Return eight[lanes]. LLVM has no portable variable shuffle, so without AVX2 this goes lane by lane."""
        if "+avx2" in self._features:
            return self.call("llvm.x86.avx2.permps", eight.type, eight, lanes)
        builder, permuted = self.builder, eight.type(None)
        for lane in map(_I32, range(8)):
            value = builder.extract_element(eight, builder.extract_element(lanes, lane))
            permuted = builder.insert_element(permuted, value, lane)
        return permuted

    def expand(self, pointer: Any, mask: Any) -> Any:
        """Return a vector with the next values in the lanes that `mask` sets, and zeros in the others."""
        builder, vector = self.builder, ir.VectorType(_FLOAT, mask.type.width)
        if mask.type == _I16:
            bits = builder.bitcast(mask, ir.VectorType(_I1, 16))
            if pointer.type.pointee == _FLOAT:  # all sixteen could pass the record's spare words
                return self.call("llvm.masked.expandload.v16f32", vector, pointer, bits, vector(None))
            return self.call("llvm.x86.avx512.mask.expand.v16f32", vector, self.load(pointer, 16), vector(None), bits)
        # A permutation reads the lowest three bits, which leaves the sign to mark the lanes that are not set.
        lanes = self.lookup("outcrop_expand", lambda set_: [set_.index(n) if n in set_ else -8 for n in range(8)], mask)
        absent = builder.icmp_signed("<", lanes, lanes.type(None))
        return builder.select(absent, vector(None), self.permute(self.load(pointer, 8), lanes))


def defined(result: Any, arguments: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """Return what an intrinsic must. Its integers become int64."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        code = Code(context, builder, signature, values)
        return emit(code, *code.arguments) or context.get_dummy_value()

    return result(*(types.int64 if isinstance(each, types.Integer) else each for each in arguments)), generate


def _adding_dense(half: bool) -> Any:
    @intrinsic
    def add(
        _: Any, out: Any, at: Any, memory: Any, first: Any, columns: Any, places: Any, weights: Any, low: Any, high: Any
    ) -> Any:
        """out[at:][:columns] += Σ weights[e] × the row at places[e], from column `first` on, for e in [low, high).

        It prefetches for `places[e + AHEAD]`, so `places` must be that much longer than its entries.
        """
        return defined(types.void, (out, at, memory, first, columns, places, weights, low, high), emit)

    def emit(code: Code, out: Any, at: Any, memory: Any, first: Any, columns: Any, *queue: Any) -> None:
        builder, (places, weights, low, high) = code.builder, queue

        def run(column: Any, size: int) -> None:
            def row(*edge: Any) -> Any:
                word = builder.ashr(code.item(places, *edge), _I64(16))
                return code.at(code.values(code.at(memory, word), half), first, column)

            lanes = min(size, code.lanes)
            with code.sums(code.at(out, at, column), size, lanes) as sums, code.loop(low, high) as edge:
                ahead, source, weight = row(edge, AHEAD), row(edge), code.spread(code.item(weights, edge), lanes)
                for offset in sorted({*range(0, size, LINE << half), size - 1}):
                    emit_prefetch(builder, code.at(ahead, offset))
                for offset, total in sums.items():
                    code.add_product(total, weight, code.load(code.at(source, offset), lanes))

        code.runs(columns, 8 * code.lanes, 1, run)

    return add


def _adding_packed(half: bool) -> Any:
    @intrinsic
    def add(
        _: Any, out: Any, at: Any, memory: Any, columns: Any, lines: Any, queue: Any, weights: Any, low: Any, high: Any
    ) -> Any:
        """As for dense rows, but only whole groups of eight columns. It prefetches `lines` of each row.

        The queue has two numbers for an edge: its row's first word, and its next value, which this moves on.
        """
        return defined(types.void, (out, at, memory, columns, lines, queue, weights, low, high), emit)

    def emit(code: Code, out: Any, at: Any, memory: Any, columns: Any, lines: Any, *edges: Any) -> None:
        builder, (queue, weights, low, high) = code.builder, edges

        def line_of(column: Any) -> Any:
            return builder.udiv(builder.mul(column, lines), builder.and_(columns, _I64(-8)))

        def run(column: Any, size: int) -> None:
            lanes, share = min(size, code.lanes), (line_of(column), line_of(builder.add(column, _I64(size))))
            with code.sums(code.at(out, at, column), size, lanes) as sums, code.loop(low, high) as edge:
                entry, weight = code.at(queue, edge, edge), code.spread(code.item(weights, edge), lanes)
                ahead = code.at(memory, code.item(entry, 2 * PACKED_AHEAD))
                with code.loop(*share) as line:
                    emit_prefetch(builder, code.at(ahead, builder.mul(line, _I64(LINE))))
                masks = builder.bitcast(code.at(memory, code.item(entry)), ir.IntType(lanes).as_pointer())
                masks, value = code.at(masks, builder.udiv(column, _I64(lanes))), code.item(entry, 1)
                for offset, total in sums.items():
                    mask = code.item(masks, offset // lanes)
                    code.add_product(total, weight, code.expand(code.at(code.values(memory, half), value), mask))
                    value = builder.add(value, builder.ctpop(builder.zext(mask, _I64)))
                builder.store(value, code.at(entry, 1))

        code.runs(columns, code.lanes**2, 8, run)

    return add


add_dense, add_dense_half = map(_adding_dense, (False, True))
add_packed, add_packed_half = map(_adding_packed, (False, True))


@intrinsic
def compress_8(_: Any, out: Any, at: Any, values: Any, index: Any) -> Any:
    """Write the non-zeros of values[index : index + 8] to out[at : at + 8], junk after them; return their mask."""

    def emit(code: Code, out: Any, at: Any, values: Any, index: Any) -> Any:
        builder, eight = code.builder, code.load(code.at(values, index), 8)
        mask = builder.bitcast(builder.fcmp_unordered("!=", eight, eight.type(None)), ir.IntType(8))
        lanes = code.lookup("outcrop_compress", lambda present: (present + [0] * 8)[:8], mask)
        code.store(code.permute(eight, lanes), code.at(out, at))
        return builder.zext(mask, _I64)

    return defined(types.int64, (out, at, values, index), emit)


def _crossing(dots: bool) -> Any:
    @intrinsic
    def cross(
        _: Any, out: Any, own: Any, at: Any, memory: Any, columns: Any, starts: Any, scales: Any, count: Any, parts: Any
    ) -> Any:
        """out[at:][:columns] += Σ scales[e] × memory[starts[e]:][:columns], for the first `count`.

        With `dots`, parts[16 e] becomes that row · own[at:][:columns]. Each row is loaded once for both.
        """
        return defined(types.void, (out, own, at, memory, columns, starts, scales, count, parts), emit)

    def emit(code: Code, out: Any, own: Any, at: Any, memory: Any, columns: Any, *entries: Any) -> None:
        builder, (starts, scales, count, parts) = code.builder, entries

        def part(entry: Any) -> Any:
            return code.at(parts, builder.mul(entry, _I64(LINE)))

        def run(column: Any, size: int) -> None:
            lanes = min(size, code.lanes)
            others = {low: code.load(code.at(own, at, column, low), lanes) for low in range(0, size * dots, lanes)}
            with code.sums(code.at(out, at, column), size, lanes) as sums, code.loop(_I64(0), count) as entry:
                row = code.at(memory, code.item(starts, entry), column)
                scale = code.spread(code.item(scales, entry), lanes)
                if dots:
                    dot = cgutils.alloca_once_value(builder, code.load(part(entry), lanes))
                for low, total in sums.items():
                    code.add_product(total, scale, values := code.load(code.at(row, low), lanes))
                    if dots:
                        code.add_product(dot, others[low], values)
                if dots:
                    code.store(builder.load(dot), part(entry))

        if not dots:
            code.runs(columns, 8 * code.lanes, 1, run)
            return
        with code.loop(_I64(0), count) as entry:
            code.store(ir.VectorType(_FLOAT, code.lanes)(None), part(entry))
        code.runs(columns, 8 * code.lanes, 1, run)
        with code.loop(_I64(0), count) as entry:
            name, lanes = f"llvm.vector.reduce.fadd.v{code.lanes}f32", code.load(part(entry), code.lanes)
            builder.store(code.call(name, _FLOAT, _FLOAT(-0.0), lanes, fastmath=("reassoc",)), part(entry))

    return cross


add_scaled, add_scaled_and_dot = map(_crossing, (False, True))
