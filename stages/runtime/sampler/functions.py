"""An algorithm's functions as machine code. Kernels call them by address, and so serve every algorithm."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import float64, int64, types
from numba.core import cgutils, errors
from numba.extending import intrinsic

from outcrop.pipeline.base.errors import InputError, OutcropError
from outcrop.stages.graph.jit.decorators import can_cache, inline
from outcrop.stages.runtime.sampler import algorithms
from outcrop.stages.runtime.sampler.algorithms import Algorithm, Keys, View

VIEW = types.NamedUniTuple(float64, len(View._fields), View)
RETURNS = {"vertex_bias": float64, "edge_bias": float64, "update": int64, "count": int64}
# What numba raises when the fault is in a function's own source.
REFUSALS = (
    errors.TypingError,
    errors.UnsupportedError,
    errors.UnsupportedBytecodeError,
    errors.NotDefinedError,
    errors.ConstantInferenceError,
)

BAD_BIAS, OVER_MOST, NO_LUCK, BAD_ACTION = range(1, 5)
FAULTS = {
    BAD_BIAS: "gave a bias that is negative or not finite. Mend it",
    OVER_MOST: "gave an edge a bias above its `most`. Raise that",
    NO_LUCK: "refused a million edges of one node in a row. Remove its `most`, if all of a node's biases can be 0",
    BAD_ACTION: "gave an action that it cannot take. Return an `Action`; only a walk can jump or restart",
}


class Functions(NamedTuple):
    """The address of each of an algorithm's compiled functions, or 0 where it has none."""

    vertex_bias: int
    edge_bias: int
    update: int
    count_edges: int


FUNCTIONS, KEYS = types.NamedUniTuple(int64, 4, Functions), types.NamedUniTuple(float64, 3, Keys)


def _is_built_in(function: Callable[[View], Any]) -> bool:
    return function.__module__ == algorithms.__name__


def as_cfunc(function: Callable[[View], Any], role: str, cache: bool) -> Any:
    python = getattr(function, "py_func", function)
    return numba.cfunc(RETURNS[role](VIEW), error_model="numpy", cache=cache)(python)


@lru_cache(maxsize=256)
def _compile(function: Callable[[View], Any], role: str) -> Any:
    return as_cfunc(function, role, cache=_is_built_in(function) and can_cache(function))


@contextmanager
def compiling(function: Any, role: str, name: str) -> Iterator[None]:
    """Blame a user's function only if numba refuses its source. Any other failure is a library's."""
    fix = f"Give a function of one argument that uses only its fields ({', '.join(View._fields)}), numbers and `math`."
    python = getattr(function, "py_func", function)
    if not (inspect.isfunction(python) and len(inspect.signature(python).parameters) == 1):
        raise InputError(f"the `{role}` of {name} is not a Python function of one argument. {fix}")
    try:
        yield
    except OutcropError:
        raise
    except Exception as error:
        cause = next((line for line in str(error).splitlines() if line and "nopython" not in line), "").rstrip(".")
        if isinstance(error, REFUSALS) and not _is_built_in(python):
            raise InputError(f"numba cannot compile the `{role}` of {name}: {cause}. {fix}") from error
        raise OutcropError(
            f"a library failed while it compiled the `{role}` of {name} ({type(error).__name__}: {cause}). "
            f"Check that numba {numba.__version__} and NumPy {np.__version__} are installed whole, and suit each other."
        ) from error


def compiled(algorithm: Algorithm, name: str) -> tuple[Functions, list[Any]]:
    """Return the addresses, and the compiled objects. The addresses are valid only while those are kept."""
    built = dict.fromkeys(RETURNS)
    for role in RETURNS:
        if function := getattr(algorithm, role):
            with compiling(function, role, name):
                built[role] = _compile(function, role)
    return Functions(*(each.address if each else 0 for each in built.values())), list(built.values())


def raise_fault(fault: int, name: str) -> None:
    if fault:
        raise InputError(f"the algorithm {name} {FAULTS[fault]}.")


def _caller(returned: Any) -> Any:
    @intrinsic
    def call(_: Any, address: Any, keys: Any, fields: Any) -> Any:
        """Call a function with a `View` that begins with `fields`, as floats, and ends with `keys`. The rest are 0."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            last, first = (cgutils.unpack_tuple(builder, each) for each in arguments[1:])
            zeros = [context.get_constant(float64, 0)] * (len(VIEW) - len(first) - len(last))
            view = context.make_tuple(builder, VIEW, first + zeros + last)
            kind = ir.FunctionType(context.get_value_type(returned), [view.type])
            return builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), [view])

        return returned(int64, KEYS, types.UniTuple(float64, len(fields))), generate

    return call


call_for_number, call_for_integer = _caller(float64), _caller(int64)


@inline
def is_bias(value: float) -> bool:
    return 0 <= value < 1e300
