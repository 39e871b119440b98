"""Read the text of LLVM IR, as far as numba writes it for functions of numbers."""

from __future__ import annotations

import re
import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from outcrop.pipeline.base.sizes import ceil_div, round_up

TOKEN = re.compile(r'[c%@]?"[^"]*"|;.*|[%@!#]?[-+\w.$]+|\S')
LABEL = re.compile(r'("[^"]*"|[-\w.$]+):')

# These promise or permit something, and code that ignores them computes the same.
HINTS = {
    *("nsw", "nuw", "nusw", "exact", "disjoint", "nneg", "samesign", "inbounds"),
    *("fast", "nnan", "ninf", "nsz", "arcp", "contract", "afn", "reassoc"),
    *("tail", "notail", "fastcc", "signext", "zeroext", "immarg", "returned", "noundef", "nonnull", "noalias"),
    *("nofree", "readnone", "readonly", "writeonly", "dead_on_return", "dead_on_unwind", "writable"),
    *("private", "internal", "linkonce_odr", "weak_odr", "dso_local", "unnamed_addr", "local_unnamed_addr"),
}
HINTS_WITH_ARGUMENTS = {"range", "captures", "dereferenceable", "dereferenceable_or_null", "nofpclass", "initializes"}


class Untranslatable(Exception):
    """The message names the instruction, type or symbol."""


@dataclass(frozen=True)
class Type:
    kind: str  # int, float, ptr, void, or aggregate for both arrays and structs
    bits: int = 0
    members: tuple[Type, ...] = ()

    @property
    def alignment(self) -> int:
        if self.kind == "aggregate":
            return max((member.alignment for member in set(self.members)), default=1)
        return 1 << (ceil_div(self.bits, 8) - 1).bit_length()

    @property
    def offsets(self) -> list[int]:
        """Return the byte at which each member begins, and then that at which the last one ends."""
        offsets = [0]
        for member in self.members:
            offsets[-1] = round_up(offsets[-1], member.alignment)
            offsets.append(offsets[-1] + member.size)
        return offsets

    @property
    def size(self) -> int:
        return round_up(self.offsets[-1], self.alignment) if self.kind == "aggregate" else self.alignment

    def scalars(self, start: int = 0) -> list[tuple[int, Type]]:
        """Return the offset and type of each scalar in a value, however deep it lies."""
        if self.kind != "aggregate":
            return [] if self.kind == "void" else [(start, self)]
        return [
            each for at, member in zip(self.offsets, self.members, strict=False) for each in member.scalars(start + at)
        ]


BYTE, POINTER = Type("int", 8), Type("ptr", 64)
NAMED_TYPES = {"float": Type("float", 32), "double": Type("float", 64), "ptr": POINTER, "void": Type("void")}


class Scalar(NamedTuple):
    """Scalar `number` of the local value `name`; the address of the global `name` plus `number`; or else its bits."""

    type: Type
    name: str
    number: int


class Value(NamedTuple):
    type: Type
    scalars: list[Scalar]


def local(name: str, kind: Type) -> Value:
    return Value(kind, [Scalar(each, name, number) for number, (_, each) in enumerate(kind.scalars())])


def steps_into(kind: Type, indices: list[Scalar]) -> tuple[int, list[tuple[Scalar, int]]]:
    """Return the bytes that a `getelementptr` adds: a constant, and each index that is not one with its stride."""
    constant, strides = 0, []
    for depth, index in enumerate(indices):
        if depth and not index.name and index.number < len(kind.members):
            constant, kind = constant + kind.offsets[index.number], kind.members[index.number]
            continue
        kind = kind.members[0] if depth else kind
        if index.name:
            strides.append((index, kind.size))
        else:
            half = 1 << index.type.bits - 1
            constant += ((index.number ^ half) - half) * kind.size
    return constant, strides


class Line:
    """The tokens of an instruction or a definition, without hints, alignments and metadata."""

    def __init__(self, text: str) -> None:
        self._tokens, tokens = deque[str](), iter(TOKEN.findall(text))
        for token in tokens:
            if token[0] in "!;":
                break
            if token == "align":
                next(tokens)
            elif token in HINTS_WITH_ARGUMENTS:
                depth = 0
                while depth := depth + {"(": 1, ")": -1}.get(next(tokens), 0):
                    pass
            elif token not in HINTS and token != "," and token[0] != "#":
                self._tokens.append(token)

    def peek(self) -> str:
        return self._tokens[0] if self._tokens else ""

    def take(self, expected: str = "") -> str:
        if not self._tokens or expected not in ("", self.peek()):
            raise Untranslatable(f"`{self.peek()}` in place of `{expected}`")
        return self._tokens.popleft()

    def until(self, closing: str) -> Iterator[None]:
        """Yield before each item of a list, and take the token that closes it."""
        while self.peek() != closing:
            yield
        self.take()

    def type(self) -> Type:
        token = self.take()
        if token in NAMED_TYPES:
            return NAMED_TYPES[token]
        if re.fullmatch(r"i\d+", token) and int(token[1:]) <= 128:
            return Type("int", int(token[1:]))
        if token == "{":
            return Type("aggregate", members=tuple(self.type() for _ in self.until("}")))
        if token != "[":
            raise Untranslatable("a vector type" if token == "<" else f"the type `{token}`")
        count, _, member, _ = int(self.take()), self.take("x"), self.type(), self.take("]")
        return Type("aggregate", members=(member,) * count)

    def value(self, kind: Type | None = None) -> Value:
        """Read a value, and before it its type unless that is given."""
        kind = kind or self.type()
        token = self.take()
        if token[0] == "%":
            return local(token, kind)
        if token in ("zeroinitializer", "null", "false", "undef", "poison"):
            return Value(kind, [Scalar(each, "", 0) for _, each in kind.scalars()])
        if token in ("[", "{"):
            return Value(
                kind, [each for _ in self.until("]" if token == "[" else "}") for each in self.value().scalars]
            )
        if token.startswith('c"'):
            pieces = re.findall(r"\\([0-9A-F]{2})|(\\\\|.)", token[2:-1])
            return Value(kind, [Scalar(BYTE, "", int(code, 16) if code else ord(text[0])) for code, text in pieces])
        return Value(kind, [self._constant(token, kind)])

    def scalar(self, kind: Type | None = None) -> Scalar:
        (only,) = self.value(kind).scalars
        return only

    def _constant(self, token: str, kind: Type) -> Scalar:
        if token[0] == "@":
            return Scalar(kind, token, 0)
        if token == "getelementptr":
            _, into, base = self.take("("), self.type(), self.scalar()
            return base._replace(number=base.number + steps_into(into, [self.scalar() for _ in self.until(")")])[0])
        if kind.kind == "int" and re.fullmatch(r"true|-?\d+", token):
            return Scalar(kind, "", 1 if token == "true" else int(token) % (1 << kind.bits))
        if kind.kind == "float" and re.fullmatch(r"0x[0-9A-F]+|-?\d+\.\d+e[-+]\d+", token):
            # A float's hexadecimal form is that of the same number as a double.
            number = struct.unpack("<d", struct.pack("<Q", int(token, 16)))[0] if "x" in token else float(token)
            return Scalar(kind, "", int.from_bytes(struct.pack("<d" if kind.bits == 64 else "<f", number), "little"))
        raise Untranslatable(f"the constant `{token}`")


@dataclass
class Function:
    header: str
    blocks: dict[str, list[str]] = field(default_factory=dict)  # the entry first; a label begins with %


class Module:
    """Texts by name. A line is parsed only if it is needed, so the rest may hold anything."""

    def __init__(self, text: str) -> None:
        self.functions: dict[str, Function] = {}
        self.globals = {TOKEN.findall(line)[0]: line for line in re.findall(r"^@.*", text, re.MULTILINE)}
        for header, body in re.findall(r"^define (.*)\n((?:.*\n)*?)}$", text, re.MULTILINE):
            name = next(token for token in TOKEN.findall(header) if token[0] == "@")
            function = self.functions[name] = Function(header)
            named = body if LABEL.match(body) else f"0:\n{body}"  # an entry with no name is not printed
            for line in filter(str.strip, named.splitlines()):
                if label := LABEL.match(line):
                    block = function.blocks[f"%{label[1]}"] = []
                elif line.startswith(("    ", "  ]")):  # the cases of a switch
                    block[-1] += line
                else:
                    block.append(line)
