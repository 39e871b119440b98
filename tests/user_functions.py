"""Functions that a user may give an algorithm: between them, all that numba does with numbers and `math`."""

import math
import operator
from enum import IntEnum

import numba
import numpy as np

from outcrop.stages.sample import Action

OF_ONE = (
    "acos acosh asin asinh atan atanh ceil cos cosh degrees erf erfc exp exp2 expm1 fabs floor isfinite isinf isnan"
)
OF_ONE += " lgamma log log10 log1p log2 radians sin sinh sqrt tan tanh trunc"
ARITHMETIC = "add sub mul truediv floordiv mod pow eq ne lt le gt ge"
SCHEDULE, MIXED = (0.5, 2.0, -math.inf, 1e-310), (1, 2.5)
TABLE = np.arange(92, 104, dtype=np.uint8).reshape(3, 4)  # 92 is a backslash


class Mood(IntEnum):
    CALM = 3
    RESTLESS = -7


def whole(value):
    return int(value) if abs(value) < 1e15 else 0


def of_one(call):
    return lambda x: call(x.p)


def of_two(call):
    return lambda x: call(x.p, x.q)


def of_integers(call, whole=numba.njit(whole)):  # noqa: B008
    return lambda x: call(whole(x.p), whole(x.q))


def loops(x):
    total, older, newer = 0, 1, 1
    for number in range(int(x.degree)):
        total += number * number * number  # LLVM sums this in closed form, with more than 64 bits
    for _ in range(int(x.step)):
        older, newer = newer, older + newer
    left, right = x.p, x.q
    while newer > 3:
        left, right, newer = right, left, newer // 3
        if newer == 7:
            break
    return total % 1000 + older + left


def long_loop(x):
    total = 0
    for number in range(int(x.degree) * 5):  # on the CPU this takes vectors
        total ^= number * number >> 2
    return total


def cases(x):
    step = int(x.step)
    if step == 1:
        return x.p
    if step in (2, 5):
        return x.q * x.luck + x.weight
    if step == 3:
        return Mood.RESTLESS.value
    return Mood.CALM.value if step == 8 else Action.JUMP.value


def tuples(x):
    total, values = 0.0, (x.p, x.q, x.luck)
    for number, (value, scale) in enumerate(zip(values, SCHEDULE)):  # noqa: B905
        total += value * scale if number != x.step else MIXED[1]
    quotient, rest = divmod(x.degree, 3.0)
    return max(values) + values[int(rest)] + quotient + x[int(x.step) % len(x)] if x.back else total


def bits(x):
    a, b = np.uint64(x.degree) * np.uint64(0x9E3779B97F4A7C15), int(x.step)
    turned = a << np.uint64(13) | a >> np.uint64(51)
    ones, rest = 0, int(x.degree)
    while rest:
        ones, rest = ones + 1, rest & rest - 1
    length, rest = 0, int(x.own_degree)
    while rest:
        length, rest = length + 1, rest >> 1
    return float(turned) / 2**60 + (~b << 3 ^ -b >> 1 | 5) + ones + length


def narrow(x):
    small = np.float32(x.luck) * np.float32(0.1) + np.float32(x.weight)
    return math.sqrt(abs(small)) + math.exp(small) + np.int8(int(x.degree)) + np.uint16(int(x.step) - 4) + min(small, 1)


def raising(x):
    assert x.luck < 0.8
    if x.back:
        raise ValueError("no way back")
    return SCHEDULE[int(x.step)]


@numba.njit
def factorial(count):
    return 1.0 if count < 2 else count * factorial(count - 1) - factorial(count - 2)


@numba.njit(error_model="python")
def ratio(a, b):
    return a / b, a > b


def helped(x):
    value, greater = ratio(x.p, x.q)
    return factorial(int(x.step)) + value * greater


# These call no function of libm whose last bit may differ, or the very one that the CPU's code calls.
EXACT = {
    **{name: of_one(getattr(math, name)) for name in OF_ONE.split()},
    **{call.__name__: of_one(call) for call in (abs, round, int, bool, operator.neg, operator.not_)},
    **{name: of_two(getattr(operator, name)) for name in ARITHMETIC.split()},
    **{
        f"two {call.__name__}": of_two(call)
        for call in (min, max, math.atan2, math.copysign, math.hypot, math.nextafter)
    },
    **{f"whole {name}": of_integers(getattr(operator, name)) for name in ARITHMETIC.split()},
    **{f"whole {call.__name__}": of_integers(call) for call in (min, max, math.gcd)},
    "powers": lambda x: (
        x.luck**2 + x.degree**0.5 + 2**x.step + 10**x.luck + x.weight ** int(x.step) + math.pow(x.luck, -1)
    ),
    "exponents": lambda x: (
        math.ldexp(math.frexp(x.p)[0], int(x.step)) + math.frexp(x.degree)[1] + 2.0 ** float(int(x.step))
    ),
    "digits": lambda x: round(x.p, 2) + round(x.weight, int(x.step) - 3),
    "logic": lambda x: (x.back and x.p) or (not x.linked and 0 < x.luck <= x.probability) or math.pi,
    "clamps": lambda x: max(int(x.step) - 3, 0) + min(max(int(x.degree) - 200, -128), 127) + abs(int(x.step) - 5),
    "signs": lambda x: (int(x.step) > int(x.degree)) - (int(x.step) < int(x.degree)),
    "tables": lambda x: SCHEDULE[int(x.step) % 4] + TABLE[int(x.step) % 3, -1] + TABLE[int(x.degree) % 3, 0],
    "complex": lambda x: abs(complex(x.luck, x.step) * (1 + 2j) / complex(x.weight, 1)),
    **{call.__name__: call for call in (loops, long_loop, cases, tuples, bits, narrow, raising, helped)},
}
# numba and CPython have their own code for these.
CLOSE = {
    "gamma": of_one(math.gamma),
    "complex power": lambda x: (complex(x.step, x.back) ** complex(x.weight, x.linked)).real,
}
