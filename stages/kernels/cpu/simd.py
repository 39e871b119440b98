"""The inner loops of training, written as LLVM vectors so that their sums stay in registers.

Each cuts a row into runs of columns, from the longest that the CPU's registers hold down to single values.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from outcrop.stages.graph.jit.intrinsics import AHEAD, LINE, emit_prefetch

PACKED_AHEAD = 60  # edges, for narrow rows; fewer where each takes longer
NARROW = 64  # columns
PREFETCH_COLUMNS = 32  # of a packed row, which take a line if half are zeros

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
        first = self.builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _I32(0))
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

    def nonzeros(self, eight: Any) -> tuple[Any, Any]:
        """Return a mask of the lanes that are not zero, and a vector that starts with their numbers."""
        mask = self.builder.bitcast(self.builder.fcmp_unordered("!=", eight, eight.type(None)), ir.IntType(8))
        return self.builder.zext(mask, _I64), self.lookup("outcrop_compress", lambda set_: (set_ + [0] * 8)[:8], mask)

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


def adding_dense(half: bool, most_ahead: int = AHEAD) -> Any:
    @intrinsic
    def add(
        _: Any, out: Any, at: Any, memory: Any, first: Any, columns: Any, places: Any, weights: Any, low: Any, high: Any
    ) -> Any:
        """out[at:][:columns] += Σ weights[e] × the row at places[e], from column `first` on, for e in [low, high).

        It prefetches for later edges, the further the narrower rows are, so `places` must have `most_ahead` to spare.
        """
        return defined(types.void, (out, at, memory, first, columns, places, weights, low, high), emit)

    def emit(code: Code, out: Any, at: Any, memory: Any, first: Any, columns: Any, *queue: Any) -> None:
        builder, (places, weights, low, high) = code.builder, queue

        def run(column: Any, size: int) -> None:
            def row(*edge: Any) -> Any:
                word = builder.ashr(code.item(places, *edge), _I64(16))
                return code.at(code.values(code.at(memory, word), half), first, column)

            lanes, lead = min(size, code.lanes), min(most_ahead, AHEAD * max(1, 4 * LINE // size))
            with code.sums(code.at(out, at, column), size, lanes) as sums, code.loop(low, high) as edge:
                ahead, source, weight = row(edge, lead), row(edge), code.spread(code.item(weights, edge), lanes)
                for offset in sorted({*range(0, size, LINE << half), size - 1}):
                    emit_prefetch(builder, code.at(ahead, offset))
                for offset, total in sums.items():
                    code.add_product(total, weight, code.load(code.at(source, offset), lanes))

        code.runs(columns, 8 * code.lanes, 1, run)

    return add


class _PackedRow:
    """The code that reads one edge's packed row, from some column on, and prefetches a later edge's as it goes."""

    def __init__(self, code: Code, half: bool, edge: Any, lead: int, column: Any, mask_bits: int) -> None:
        """`column` is a multiple of `mask_bits`."""
        out, at, memory, columns, places, weights, *_ = code.arguments
        self._code, self._out, builder = code, code.at(out, at), code.builder
        self._row = code.at(memory, builder.ashr(code.item(places, edge), _I64(16)))
        self._weight, later = code.item(weights, edge), code.item(places, edge, lead)
        values = code.at(self._row, builder.lshr(builder.add(columns, _I64(31)), _I64(5)))
        self._values = cgutils.alloca_once_value(builder, code.values(values, half))
        with code.loop(_I64(0), column, mask_bits) as before:
            self._pass(self._mask(before, mask_bits))
        share = builder.zext(builder.udiv(_I32(PREFETCH_COLUMNS << 16), builder.trunc(columns, _I32)), _I64)
        self._stride = builder.lshr(builder.mul(builder.and_(later, _I64(0xFFFF)), share), _I64(16))
        start = code.at(memory, builder.ashr(later, _I64(16)))
        done = builder.mul(self._stride, builder.udiv(column, _I64(PREFETCH_COLUMNS)))
        self._ahead = cgutils.alloca_once_value(builder, code.at(start, done))
        emit_prefetch(builder, builder.load(self._ahead))
        if lead == PACKED_AHEAD:  # an expanding load waits for a whole vector, even past the row's end
            emit_prefetch(builder, code.at(start, builder.and_(later, _I64(0xFFFF)), LINE - 1))

    def _mask(self, column: Any, bits: int, skipped: int = 0) -> Any:
        builder = self._code.builder
        masks = builder.bitcast(self._row, ir.IntType(bits).as_pointer())
        return builder.load(self._code.at(masks, builder.udiv(column, _I64(bits)), skipped), align=1)

    def _pass(self, mask: Any) -> None:
        builder = self._code.builder
        builder.store(self._code.at(builder.load(self._values), builder.ctpop(builder.zext(mask, _I64))), self._values)

    def add(self, column: Any, size: int, held: dict[int, Any] | None = None) -> None:
        """Add the next run of columns to the sums that are `held`, or else to the output."""
        code, builder, lanes = self._code, self._code.builder, min(size, self._code.lanes)
        for offset in range(0, size, lanes):
            if not offset % PREFETCH_COLUMNS:
                builder.store(line := code.at(builder.load(self._ahead), self._stride), self._ahead)
                emit_prefetch(builder, line)
            mask = self._mask(column, lanes, offset // lanes)
            own = (
                nullcontext({0: held[offset]}) if held else code.sums(code.at(self._out, column, offset), lanes, lanes)
            )
            with own as sums:
                code.add_product(
                    sums[0], code.spread(self._weight, lanes), code.expand(builder.load(self._values), mask)
                )
            self._pass(mask)

    def add_singly(self, low: Any, high: Any) -> None:
        code, builder = self._code, self._code.builder
        with code.loop(low, high) as column:
            bit = builder.trunc(
                builder.lshr(builder.zext(self._mask(column, 8), _I64), builder.and_(column, _I64(7))), _I1
            )
            with builder.if_then(bit), code.sums(code.at(self._out, column), 1, 1) as sums:
                code.add_product(sums[0], code.spread(self._weight, 1), code.load(builder.load(self._values), 1))
                self._pass(bit)


def _adding_packed(half: bool) -> Any:
    @intrinsic
    def add(
        _: Any, out: Any, at: Any, memory: Any, columns: Any, places: Any, weights: Any, low: Any, high: Any
    ) -> Any:
        """As for dense rows. A place's lowest bits are its row's words, and `places` has PACKED_AHEAD to spare.

        AVX-512's registers hold the sums of 256 columns. With smaller ones, it is quicker to add whole rows in memory.
        """
        return defined(types.void, (out, at, memory, columns, places, weights, low, high), emit)

    def emit(code: Code, out: Any, at: Any, _: Any, columns: Any, *queue: Any) -> None:
        (*_, low, high), row_of = queue, partial(_PackedRow, code, half)

        def held(column: Any, size: int) -> None:
            with code.sums(code.at(out, at, column), size, min(size, 16)) as sums, code.loop(low, high) as edge:
                lead = PACKED_AHEAD if size <= NARROW else PACKED_AHEAD * 2 // 5
                row_of(edge, lead, column, min(64, 2 * size)).add(column, size, sums)

        if code.lanes == 16:
            with code.builder.if_then(three := code.builder.icmp_signed("==", columns, _I64(48))):
                held(_I64(0), 48)  # as two runs, it would take longer than 64 do
            columns = code.builder.select(three, _I64(0), columns)
            done = code.runs(columns, 256, 8, held)
            with code.builder.if_then(code.builder.icmp_signed("<", done, columns)), code.loop(low, high) as edge:
                row_of(edge, PACKED_AHEAD, done, 8).add_singly(done, columns)
            return
        with code.loop(low, high) as edge:
            row = row_of(edge, PACKED_AHEAD // 7, _I64(0), 8)
            row.add_singly(code.runs(columns, 64, 8, row.add), columns)

    return add


add_dense = adding_dense(False)
add_packed, add_packed_half = map(_adding_packed, (False, True))


@intrinsic
def compress_8(_: Any, out: Any, at: Any, values: Any, index: Any) -> Any:
    """Write the non-zeros of values[index : index + 8] to out[at : at + 8], junk after them; return their mask."""

    def emit(code: Code, out: Any, at: Any, values: Any, index: Any) -> Any:
        mask, lanes = code.nonzeros(eight := code.load(code.at(values, index), 8))
        code.store(code.permute(eight, lanes), code.at(out, at))
        return mask

    return defined(types.int64, (out, at, values, index), emit)


@intrinsic
def clear(_: Any, out: Any, at: Any, count: Any) -> Any:
    """out[at:][:count] = 0, where `out` is taken as flat."""

    def emit(code: Code, out: Any, at: Any, count: Any) -> None:
        cgutils.memset(code.builder, code.at(out, at), code.builder.shl(count, _I64(2)), 0)

    return defined(types.void, (out, at, count), emit)
