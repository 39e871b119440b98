"""LLVM's operations on scalars, as expressions of CUDA C.

An integer of `n` bits is held in an unsigned type, so overflow wraps. `a`, `b` and `c` are the operands, and `A` and
`B` are integers read as signed. Whoever assigns a result cuts it to its width. callbacks.cuh has the helpers.
"""

import re

from outcrop.stages.runtime.sampler.cuda.llvm_ir import Type, Untranslatable

BINARY = {
    "add": "{a} + {b}",
    "sub": "{a} - {b}",
    "mul": "{a} * {b}",
    "udiv": "{a} / {b}",
    "urem": "{a} % {b}",
    "sdiv": "{A} / {B}",
    "srem": "{A} % {B}",
    "and": "{a} & {b}",
    "or": "{a} | {b}",
    "xor": "{a} ^ {b}",
    "shl": "{a} << {b} % {n}",
    "lshr": "{a} >> {b} % {n}",
    "ashr": "{A} >> {b} % {n}",
    "fadd": "{a} + {b}",
    "fsub": "{a} - {b}",
    "fmul": "{a} * {b}",
    "fdiv": "{a} / {b}",
    "frem": "fmod({a}, {b})",
}
UNARY = {"fneg": "-{a}", "freeze": "{a}"}

# `to` is the type of the result.
CASTS = {
    **dict.fromkeys(("trunc", "zext", "uitofp", "fpext", "fptrunc", "ptrtoint", "inttoptr"), "({to}){a}"),
    **dict.fromkeys(("sext", "sitofp"), "({to}){A}"),
    "fptosi": "truncated({a})",
    "fptoui": "{a} >= 0x1p63 ? (u64)truncated({a} - 0x1p63) + (1ull << 63) : truncated({a})",
    "bitcast": "same_bits<{to}>({a})",
}

RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
UNORDERED = "{a} != {a} || {b} != {b}"
COMPARISONS = {
    "icmp": {
        **{name: f"{{a}} {sign} {{b}}" for name, sign in RELATIONS.items()},
        **{f"u{name}": f"{{a}} {sign} {{b}}" for name, sign in RELATIONS.items()},
        **{f"s{name}": f"{{A}} {sign} {{B}}" for name, sign in RELATIONS.items()},
    },
    "fcmp": {
        **{f"o{name}": f"{{a}} {sign} {{b}}" for name, sign in RELATIONS.items()},
        **{f"u{name}": f"{UNORDERED} || {{a}} {sign} {{b}}" for name, sign in RELATIONS.items()},
        "one": "{a} < {b} || {a} > {b}",
        "ord": f"!({UNORDERED})",
        "uno": UNORDERED,
    },
}

OF_ONE = "acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp10 exp2 expm1 fabs floor lgamma log log10"
OF_ONE += " log1p log2 nearbyint rint round sin sinh sqrt tan tanh tgamma trunc"
OF_TWO = "atan2 copysign fmax fmin fmod hypot nextafter pow"
ALIASES = {"gamma": "tgamma", "minnum": "fmin", "maxnum": "fmax", "roundeven": "rint"}

# An expression for each scalar of the result. CUDA overloads the names of libm for float.
CALLS: dict[str, list[str]] = {
    **{name: [f"{name}({{a}})"] for name in OF_ONE.split()},
    **{name: [f"{name}({{a}}, {{b}})"] for name in OF_TWO.split()},
    "ldexp": ["ldexp({a}, (int){B})"],
    "frexp": ["frexp({a}, (int*){b})"],
    "is.fpclass": ["({b} & class_of({a})) != 0"],
    "fptosi.sat": ["saturated({a}, {bits})"],
    "abs": ["{A} < 0 ? -{a} : {a}"],
    "smax": ["{A} > {B} ? {a} : {b}"],
    "smin": ["{A} < {B} ? {a} : {b}"],
    "umax": ["{a} > {b} ? {a} : {b}"],
    "umin": ["{a} < {b} ? {a} : {b}"],
    "scmp": ["{A} < {B} ? ~0ull : {A} > {B}"],
    "ucmp": ["{a} < {b} ? ~0ull : {a} > {b}"],
    "ctpop": ["__popcll({a})"],
    "cttz": ["{a} ? __popcll(~{a} & ({a} - 1)) : {n}"],
    "ctlz": ["{n} - bit_length({a})"],
    "bswap": ["reversed({a}, {n}, 8)"],
    "bitreverse": ["reversed({a}, {n}, 1)"],
    "fshl": ["((u128){a} << {n} | {b}) << {c} % {n} >> {n}"],
    "fshr": ["((u128){a} << {n} | {b}) >> {c} % {n}"],
    "uadd.sat": ["(u128){a} + {b} >> {n} ? ~0ull : {a} + {b}"],
    "usub.sat": ["{a} > {b} ? {a} - {b} : 0"],
    "sadd.sat": ["clamped((i128){A} + {B}, {n})"],
    "ssub.sat": ["clamped((i128){A} - {B}, {n})"],
}
for _name, _sign in {"add": "+", "sub": "-", "mul": "*"}.items():
    _wrapped, _exact = f"{{a}} {_sign} {{b}}", f"(i128){{A}} {_sign} {{B}}"
    CALLS[f"u{_name}.with.overflow"] = [_wrapped, f"((u128){_wrapped}) >> {{n}} != 0"]
    CALLS[f"s{_name}.with.overflow"] = [_wrapped, f"clamped({_exact}, {{n}}) != {_exact}"]

# Calls that return nothing. No memory is allocated, so there are no references to count.
STATEMENTS = {
    "memcpy": "memcpy({a}, {b}, {c});",
    "memset": "memset({a}, (int){b}, {c});",
    "cpow": "complex_power((double*){a}, (double*){b}, (double*){c});",
    **dict.fromkeys(("assume", "lifetime.start", "lifetime.end", "NRT_incref", "NRT_decref"), ""),
}


def c_type(kind: Type) -> str:
    if kind.kind == "int":
        return "u64" if kind.bits <= 64 else "u128"
    return "char*" if kind.kind == "ptr" else "double" if kind.bits == 64 else "float"


def base_name(symbol: str) -> str:
    """Return `exp` for `@llvm.exp.f64`, `@expf` and `@numba_exp` alike."""
    name = re.sub(r"^@(llvm\.|numba_)?|(\.[fip]\d+)+$", "", symbol)
    for each in (name, name.removesuffix("f")):
        if (each := ALIASES.get(each, each)) in CALLS or (each == name and each in STATEMENTS):
            return each
    raise Untranslatable(f"a call of `{symbol[1:]}`")
