"""An algorithm's functions as machine code. Kernels call them by address, and so serve every algorithm."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import float64, int64, types
from numba.core.errors import NumbaError
from numba.extending import intrinsic

from outcrop.pipeline.errors import InputError
from outcrop.stages.graph.compiled import inline
from outcrop.stages.sample import Sample, algorithms
from outcrop.stages.sample.algorithms import Algorithm, View

VIEW = types.NamedUniTuple(float64, len(View._fields), View)
RETURNS = {"vertex_bias": float64, "edge_bias": float64, "update": int64, "count": int64}

BAD_BIAS, OVER_MOST, NO_LUCK, BAD_ACTION = range(1, 5)
FAULTS = {
    BAD_BIAS: "gave a bias that is negative or not finite. Mend it",
    OVER_MOST: "gave an edge a bias above its `most`. Raise that",
    NO_LUCK: "refused a million edges of one node in a row. Remove its `most`, if all of a node's biases can be 0",
    BAD_ACTION: "gave an action that it cannot take. Return an `Action`; only a walk can jump or restart",
}


class Functions(NamedTuple):
    """Addresses, which are 0 where there is no function."""

    vertex_bias: int
    edge_bias: int
    update: int
    count_edges: int


class Keys(NamedTuple):
    p: float
    q: float
    probability: float


def keys_of(stage: Sample) -> Keys:
    return Keys(float(stage.p), float(stage.q), float(stage.chance))


FUNCTIONS, KEYS = types.NamedUniTuple(int64, 4, Functions), types.NamedUniTuple(float64, 3, Keys)


@lru_cache(maxsize=256)
def _compile(function: Callable[[View], Any], role: str) -> Any:
    plain = getattr(function, "py_func", function)
    return numba.cfunc(RETURNS[role](VIEW), error_model="numpy", cache=plain.__module__ == algorithms.__name__)(plain)


@contextmanager
def compiling(compiler: str, role: str, name: str) -> Iterator[None]:
    try:
        yield
    except (NumbaError, TypeError, AttributeError) as error:
        cause = next((line for line in str(error).splitlines() if line and "nopython" not in line), "")
        raise InputError(
            f"{compiler} cannot compile the `{role}` of {name}: {cause.rstrip('.')}. Give a function of one "
            f"argument that uses only its fields ({', '.join(View._fields)}), numbers and `math`."
        ) from error


def compiled(algorithm: Algorithm, name: str) -> tuple[Functions, list[Any]]:
    """Return the addresses, and what keeps them valid."""
    built = []
    for role in RETURNS:
        with compiling("numba", role, name):
            built.append(getattr(algorithm, role) and _compile(getattr(algorithm, role), role))
    return Functions(*(each.address if each else 0 for each in built)), built


def raise_fault(fault: int, name: str) -> None:
    if fault:
        raise InputError(f"the algorithm {name} {FAULTS[fault]}.")


def _calling(returned: Any) -> Any:
    @intrinsic
    def call(_: Any, address: Any, view: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            kind = ir.FunctionType(context.get_value_type(returned), [context.get_value_type(VIEW)])
            return builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), [arguments[1]])

        return returned(int64, VIEW), generate

    return call


call_for_number, call_for_integer = _calling(float64), _calling(int64)


@inline
def shown(keys: Keys, step: int, own: int, degree: int, weight: float, back: bool, linked: bool, luck: float) -> View:
    return View(
        float(step),
        float(own),
        float(degree),
        np.float64(weight),
        1.0 if back else 0.0,
        1.0 if linked else 0.0,
        float(luck),
        keys.p,
        keys.q,
        keys.probability,
    )


@inline
def is_bias(value: float) -> bool:
    return 0 <= value < 1e300
