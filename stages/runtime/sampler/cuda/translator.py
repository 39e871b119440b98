"""An algorithm's function as CUDA C.

numba compiles the function for the CPU, and each instruction of its optimised LLVM IR becomes a statement. So division,
rounding, overflow and NaN follow the CPU's rules, and NVRTC is the only CUDA library that sees the result. A block
becomes a label, and a value becomes one variable for each of its scalars.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numba
from numba import float64
from numba.core.compiler_lock import global_compiler_lock

from outcrop.pipeline.base.sizes import ceil_div
from outcrop.stages.runtime.sampler.algorithms import View
from outcrop.stages.runtime.sampler.cuda import operations
from outcrop.stages.runtime.sampler.cuda.llvm_ir import (
    Line,
    Module,
    Scalar,
    Type,
    Untranslatable,
    Value,
    local,
    steps_into,
)
from outcrop.stages.runtime.sampler.cuda.operations import c_type
from outcrop.stages.runtime.sampler.functions import RETURNS, as_cfunc

RAISED = "@.const.picklebuf"  # describes an exception to Python, which a kernel cannot raise


@lru_cache(maxsize=256)
def translated(function: Callable[[View], Any], role: str) -> str:
    """Return the definition of a device function named `role`. As on the CPU, an exception makes it give 0."""
    with global_compiler_lock:  # the setting is global. A GPU's thread has no use for this CPU's vectors
        before, numba.config.LOOP_VECTORIZE = numba.config.LOOP_VECTORIZE, 0
        try:
            built = as_cfunc(function, role, cache=False)
        finally:
            numba.config.LOOP_VECTORIZE = before
    program = Program(Module(built.inspect_llvm()))
    wrapper = next(name for name in program.module.functions if built.native_name in name)
    entry = program.function(wrapper.replace("cfunc.", "", 1))
    returned, fields = "double" if RETURNS[role] == float64 else "i64", View._fields
    return "\n".join(
        [
            f'\n#line 1 "{role}"',
            f"namespace of_{role} {{",
            *program.declarations,
            *program.definitions,
            "}",
            f'extern "C" __device__ {returned} {role}({", ".join(f"double {name}" for name in fields)}) {{',
            f"    {returned} result = 0;",
            "    char* exception;",
            f"    return of_{role}::{entry}((char*)&result, (char*)&exception, {', '.join(fields)}) ? 0 : result;",
            "}\n",
        ]
    )


class Program:
    """The functions and constant tables that one function needs."""

    def __init__(self, module: Module) -> None:
        self.module, self.declarations, self.definitions = module, list[str](), list[str]()
        self._names: dict[str, str] = {}

    def function(self, symbol: str) -> str:
        if symbol not in self._names:
            name = self._names[symbol] = f"function{len(self._names)}"
            body = Body(self, symbol, name)
            self.declarations.append(f"{body.signature};")
            self.definitions.append(body.definition())
        return self._names[symbol]

    def address(self, symbol: str) -> str:
        if symbol.replace('"', "").startswith(RAISED):
            return "(char*)0"
        if symbol not in self._names:
            name = self._names[symbol] = f"table{len(self._names)}"
            words = ", ".join(f"{word:#x}ull" for word in memoryview(self._table(symbol)).cast("Q"))
            self.declarations.append(f"[[maybe_unused]] static __device__ const u64 {name}[] = {{{words}}};")
        return f"(char*){self._names[symbol]}"

    def _table(self, symbol: str) -> bytearray:
        line = Line(self.module.globals.get(symbol, "= function").partition("=")[2])
        value = line.value() if line.take() == "constant" else None
        if value is None or any(each.name for each in value.scalars):
            raise Untranslatable(f"the address of `{symbol[1:]}`")
        table = bytearray(8 * (value.type.size // 8 + 1))
        for (at, kind), scalar in zip(value.type.scalars(), value.scalars, strict=True):
            table[at : at + kind.size] = scalar.number.to_bytes(kind.size, "little")
        return table


class Body:
    """One function. A method `_on_<opcode>` reads the rest of such an instruction, and writes its statements."""

    def __init__(self, program: Program, symbol: str, name: str) -> None:
        self._program, function = program, program.module.functions[symbol]
        self._blocks, header = function.blocks, Line(function.header)
        self._labels = {label: f"block{number}" for number, label in enumerate(self._blocks)}
        self._variables: dict[Scalar, str] = {}
        self._buffers: list[str] = []
        self._statements: dict[str, list[str]] = {label: [] for label in self._blocks}
        self._for_phis: dict[str, list[str]] = {label: [] for label in self._blocks}
        returned, _, _ = header.type(), header.take(symbol), header.take("(")
        self._parameters = [each for _ in header.until(")") for each in header.value().scalars]
        listed = ", ".join(f"{c_type(each.type)} {self._text(each)}" for each in self._parameters)
        self.signature = f"static __device__ {c_type(returned)} {name}({listed})"

    def definition(self) -> str:
        for label, texts in self._blocks.items():
            self._write = self._statements[label].append
            for text in texts:
                self._instruction(Line(text))
        declared = [(each, name) for each, name in self._variables.items() if each not in self._parameters]
        lines = [f"    [[maybe_unused]] {c_type(each.type)} {name} = 0;" for each, name in declared] + self._buffers
        for number, (label, (*work, jump)) in enumerate(self._statements.items()):
            lines += [f"{self._labels[label]}:"] * bool(number)
            lines += [f"    {each}" for each in (*work, *self._for_phis[label], jump)]
        return "\n".join([f"{self.signature} {{", *lines, "}"])

    def _text(self, scalar: Scalar) -> str:
        kind, name, number = scalar
        if name.startswith("%"):
            return self._variables.setdefault(scalar, f"v{len(self._variables)}")
        if name:
            return f"({self._program.address(name)} + {number})"
        if kind.bits > 64:
            return f"((u128){number >> 64:#x}ull << 64 | {number % (1 << 64):#x}ull)"
        return f"same_bits<{c_type(kind)}>({number:#x}ull)"  # as a literal, it would draw warnings about dead code

    def _fill(self, pattern: str, *operands: Scalar, **more: Any) -> str:
        texts = dict(zip("abc", map(self._text, operands), strict=False))
        signed = {
            key.upper(): f"as_signed({texts[key]}, {each.type.bits})"
            for key, each in zip(texts, operands, strict=False)
        }
        return pattern.format(**texts, **signed, n=operands[0].type.bits, **more)

    def _give(self, kind: Type, *expressions: str) -> None:
        for scalar, expression in zip(local(self._result, kind).scalars, expressions, strict=True):
            if scalar.type.kind == "int" and scalar.type.bits not in (64, 128):
                mask = self._text(Scalar(scalar.type, "", (1 << scalar.type.bits) - 1))
                expression = f"({c_type(scalar.type)})({expression}) & {mask}"
            self._write(f"{self._text(scalar)} = {expression};")

    def _instruction(self, line: Line) -> None:
        opcode = line.take()
        if opcode.startswith("%"):
            self._result, _, opcode = opcode, line.take("="), line.take()
        if opcode in operations.BINARY:
            first = line.scalar()
            self._give(first.type, self._fill(operations.BINARY[opcode], first, line.scalar(first.type)))
        elif opcode in operations.UNARY:
            value = line.value()
            self._give(value.type, *(self._fill(operations.UNARY[opcode], each) for each in value.scalars))
        elif opcode in operations.CASTS:
            operand, _, kind = line.scalar(), line.take("to"), line.type()
            self._give(kind, self._fill(operations.CASTS[opcode], operand, to=c_type(kind)))
        elif line.peek() in operations.COMPARISONS.get(opcode, ()):
            pattern, first = operations.COMPARISONS[opcode][line.take()], line.scalar()
            self._give(Type("int", 1), self._fill(pattern, first, line.scalar(first.type)))
        elif method := getattr(self, f"_on_{opcode}", None):
            method(line)
        else:
            raise Untranslatable(f"the instruction `{opcode}`")
        if line.peek():
            raise Untranslatable(f"`{line.peek()}` in the instruction `{opcode}`")

    def _on_select(self, line: Line) -> None:
        condition, yes, no = line.scalar(), line.value(), line.value()
        pairs = zip(yes.scalars, no.scalars, strict=True)
        self._give(yes.type, *(self._fill("{a} ? {b} : {c}", condition, *pair) for pair in pairs))

    def _on_phi(self, line: Line) -> None:
        """Each predecessor leaves its value in a variable of its own, since a block's phis may read one another."""
        kind = line.type()
        handed = list(map(self._text, local(f"{self._result} handed", kind).scalars))
        while line.peek():
            _, value, label, _ = line.take("["), line.value(kind), line.take(), line.take("]")
            for name, scalar in zip(handed, value.scalars, strict=True):
                self._for_phis[label].append(f"{name} = {self._text(scalar)};")
        self._give(kind, *handed)

    def _jump(self, line: Line) -> str:
        line.take("label")
        return f"goto {self._labels[line.take()]};"

    def _on_br(self, line: Line) -> None:
        branch = "" if line.peek() == "label" else f"if ({self._text(line.scalar())}) {self._jump(line)} else "
        self._write(branch + self._jump(line))

    def _on_switch(self, line: Line) -> None:
        key, otherwise, _ = line.scalar(), self._jump(line), line.take("[")
        cases = [f"if ({self._fill('{a} == {b}', key, line.scalar())}) {self._jump(line)}" for _ in line.until("]")]
        self._write(" else ".join([*cases, otherwise]))

    def _on_ret(self, line: Line) -> None:
        self._write(f"return {self._text(line.scalar())};")

    def _on_unreachable(self, line: Line) -> None:
        self._write("return 0;")

    def _on_call(self, line: Line) -> None:
        kind, symbol, _ = line.type(), line.take(), line.take("(")
        if symbol == "@llvm.experimental.noalias.scope.decl":  # its argument is metadata, which a line leaves out
            line.take("metadata")
            return
        if symbol in self._program.module.functions and not symbol.startswith("@NRT_"):
            arguments = ", ".join(self._text(each) for _ in line.until(")") for each in line.value().scalars)
            self._give(kind, f"{self._program.function(symbol)}({arguments})")
            return
        name = operations.base_name(symbol)
        operands = [line.scalar() for _ in line.until(")")]
        if any(each.type.bits > 64 for each in operands):
            raise Untranslatable(f"a call of `{symbol[1:]}`")
        if name in operations.STATEMENTS:
            self._write(self._fill(operations.STATEMENTS[name], *operands))
        else:
            self._give(kind, *(self._fill(each, *operands, bits=kind.bits) for each in operations.CALLS[name]))

    def _member(self, line: Line, whole: Value) -> tuple[Type, slice]:
        """Follow a list of indices, and return the member's type and its place among the scalars."""
        kind, first = whole.type, 0
        while line.peek():
            index = int(line.take())
            first, kind = first + sum(len(each.scalars()) for each in kind.members[:index]), kind.members[index]
        return kind, slice(first, first + len(kind.scalars()))

    def _on_extractvalue(self, line: Line) -> None:
        kind, place = self._member(line, whole := line.value())
        self._give(kind, *map(self._text, whole.scalars[place]))

    def _on_insertvalue(self, line: Line) -> None:
        whole, member = line.value(), line.value()
        whole.scalars[self._member(line, whole)[1]] = member.scalars
        self._give(whole.type, *map(self._text, whole.scalars))

    def _on_alloca(self, line: Line) -> None:
        name = f"buffer{len(self._buffers)}"
        self._buffers.append(f"    u64 {name}[{line.type().size // 8 + 1}];")
        self._give(Type("ptr", 64), f"(char*){name}")

    def _on_getelementptr(self, line: Line) -> None:
        kind, base = line.type(), line.scalar()
        constant, strides = steps_into(kind, [line.scalar() for _ in iter(line.peek, "")])
        terms = "".join(self._fill(f" + {{A}} * {stride}", index) for index, stride in strides)
        self._give(base.type, f"{self._text(base)} + ({constant}ll{terms})")

    def _on_load(self, line: Line) -> None:
        kind, address = line.type(), self._text(line.scalar())
        loads = (f"loaded<{c_type(each)}>({address} + {at}, {ceil_div(each.bits, 8)})" for at, each in kind.scalars())
        self._give(kind, *loads)

    def _on_store(self, line: Line) -> None:
        value, address = line.value(), self._text(line.scalar())
        for (at, kind), scalar in zip(value.type.scalars(), value.scalars, strict=True):
            self._write(f"store({address} + {at}, {self._text(scalar)}, {ceil_div(kind.bits, 8)});")
