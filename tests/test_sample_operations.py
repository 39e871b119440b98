"""Each operation on scalars gives the same bits as CUDA C, built here for the host, as it does under LLVM itself."""

import ctypes
import math
import struct
from itertools import product

import llvmlite.binding as llvm
import numpy as np
import pytest
from linked_on_host import library_of

from outcrop.stages.runtime.sampler.cuda import operations
from outcrop.stages.runtime.sampler.cuda.llvm_ir import Module, Untranslatable
from outcrop.stages.runtime.sampler.cuda.translator import Program

INTEGERS = [0, 1, 2, 7, 100, 127, 128, 255, 2**31, 2**32 + 5, 2**63 - 1, 2**63, 2**64 - 1, 0x9E3779B97F4A7C15]
REALS = [0.0, -0.0, 1.0, -1.5, 2.5, 300.7, -1e10, 1e-310, -1e-310, 1e-40, 1e19, math.inf, -math.inf, math.nan]
WORDS = {"i": INTEGERS, "f": [struct.unpack("<Q", struct.pack("<d", each))[0] for each in REALS]}


def integer_cases(t):
    """Yield instructions that make the i64 `%out` from `%a` and `%b`. None of them can give poison."""
    bits = int(t[1:])

    def widened(*lines, kind=t):
        cast = "bitcast" if kind == "i64" else "trunc" if int(kind[1:]) > 64 else "zext"
        return [*lines, f"%out = {cast} {kind} %r to i64"]

    for opcode in ("add", "sub", "mul", "and", "or", "xor"):
        yield widened(f"%r = {opcode} {t} %a, %b")
    for opcode in ("udiv", "urem", "sdiv", "srem"):
        yield widened(f"%even = and {t} %b, -4", f"%by = or {t} %even, 2", f"%r = {opcode} {t} %a, %by")
    for opcode in ("shl", "lshr", "ashr"):
        yield widened(f"%by = urem {t} %b, {bits}", f"%r = {opcode} {t} %a, %by")
    for relation in ("eq", "ne", *map("".join, product("us", ("lt", "le", "gt", "ge")))):
        yield widened(f"%r = icmp {relation} {t} %a, %b", kind="i1")
    if bits > 64:
        return
    for cast in ("sitofp", "uitofp"):
        yield [f"%r = {cast} {t} %a to double", "%out = bitcast double %r to i64"]
    for name in ("smax", "smin", "umax", "umin", "uadd.sat", "usub.sat", "sadd.sat", "ssub.sat"):
        yield widened(f"%r = call {t} @llvm.{name}.{t}({t} %a, {t} %b)")
    for name in ("scmp", "ucmp"):
        yield widened(f"%r = call i8 @llvm.{name}.i8.{t}({t} %a, {t} %b)", kind="i8")
    for name in ("abs", "cttz", "ctlz"):
        yield widened(f"%r = call {t} @llvm.{name}.{t}({t} %a, i1 false)")
    for name in ("ctpop", "bitreverse", *["bswap"] * (bits > 8)):
        yield widened(f"%r = call {t} @llvm.{name}.{t}({t} %a)")
    for name in ("fshl", "fshr"):
        yield widened(f"%r = call {t} @llvm.{name}.{t}({t} %a, {t} %b, {t} %b)")
    for sign, name, (index, kind) in product("us", ("add", "sub", "mul"), enumerate((t, "i1"))):
        call = f"%pair = call {{ {t}, i1 }} @llvm.{sign}{name}.with.overflow.{t}({t} %a, {t} %b)"
        yield widened(call, f"%r = extractvalue {{ {t}, i1 }} %pair, {index}", kind=kind)


def real_cases(t):
    suffix, flag = "f64" if t == "double" else "f32", "%out = zext i1 %r to i64"
    for relation in operations.COMPARISONS["fcmp"]:
        yield [f"%r = fcmp {relation} {t} %a, %b", flag]
    for bit in range(2, 10):
        yield [f"%r = call i1 @llvm.is.fpclass.{suffix}({t} %a, i32 {1 << bit | 3 * (bit == 9)})", flag]
    yield [f"%out = call i64 @llvm.fptosi.sat.i64.{suffix}({t} %a)"]
    yield [f"%r = call i8 @llvm.fptosi.sat.i8.{suffix}({t} %a)", "%out = sext i8 %r to i64"]
    size = f"%size = call {t} @llvm.fabs.{suffix}({t} %a)"
    bounded = f"%r = call {t} @llvm.minnum.{suffix}({t} %size, {t} 0x43E8000000000000)"
    yield [size, bounded, f"%out = fptoui {t} %r to i64"]


def operands(t):
    for name in "ab":
        if t == "float":
            yield f"%{name}.wide = bitcast i64 %{name}.word to double"
            yield f"%{name} = fptrunc double %{name}.wide to float"
        else:
            cast = {"i64": "bitcast", "double": "bitcast", "i67": "sext"}.get(t, "trunc")
            yield f"%{name} = {cast} i64 %{name}.word to {t}"


def function(name, lines):
    body = "".join(f"  {line}\n" for line in lines)
    return f"define i64 @{name}(i64 %a.word, i64 %b.word) {{\n{body}  ret i64 %out\n}}\n"


def test_each_operation_gives_llvms_bits():
    cases = [(t, lines) for t in ("i8", "i32", "i64", "i67") for lines in integer_cases(t)]
    cases += [(t, lines) for t in ("float", "double") for lines in real_cases(t)]
    module = llvm.parse_assembly(
        "".join(function(f"f{at}", [*operands(t), *each]) for at, (t, each) in enumerate(cases))
    )
    program = Program(Module(str(module)))
    exported = [
        f'extern "C" u64 f{at}(u64 a, u64 b) {{ return {program.function(f"@f{at}")}(a, b); }}'
        for at in range(len(cases))
    ]
    library = library_of("\n".join([*program.declarations, *program.definitions, *exported]))
    for name in ("__udivti3", "__umodti3", "__divti3", "__modti3"):  # LLVM calls these to divide more than 64 bits
        llvm.add_symbol(name, ctypes.cast(ctypes.CDLL("libgcc_s.so.1")[name], ctypes.c_void_p).value)
    engine = llvm.create_mcjit_compiler(module, llvm.Target.from_default_triple().create_target_machine(jit=True))
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(*[ctypes.c_uint64] * 3)
    for at, (t, lines) in enumerate(cases):
        calls = signature((f"f{at}", library)), signature(engine.get_function_address(f"f{at}"))
        pairs = list(product(WORDS["i" if t[0] == "i" else "f"], repeat=2))
        np.testing.assert_array_equal(*np.uint64([[call(*pair) for pair in pairs] for call in calls]), str(lines))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("%out = add <4 x i64> %a.word, %b.word", "a vector type"),
        ("%out = atomicrmw add ptr null, i64 1 monotonic", "the instruction `atomicrmw`"),
        ("%out = load i64, ptr inttoptr (i64 4096 to ptr)", "the constant `inttoptr`"),
        ("%out = add unheard_of i64 %a.word, 1", "`unheard_of`"),
    ],
)
def test_what_is_not_known_is_refused(line, cause):
    with pytest.raises(Untranslatable, match=cause):
        Program(Module(function("f", [line]))).function("@f")
