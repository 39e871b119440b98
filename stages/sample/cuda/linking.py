"""Build the sampling kernels around an algorithm. numba-cuda compiles its functions, and the linker inlines them."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from outcrop.stages.graph.cuda.sources import source
from outcrop.stages.sample.algorithms import Algorithm, View
from outcrop.stages.sample.functions import RETURNS, VIEW, compiling

HERE = Path(__file__).parent
ROLES = "vertex_bias", "edge_bias", "update"  # `Role` in shared.cuh. The host calls `count`.


def role_bits(algorithm: Algorithm) -> int:
    return sum(1 << bit for bit, role in enumerate(ROLES) if getattr(algorithm, role))


def _function(function: Callable[[View], Any], role: str, capability: tuple[int, int]) -> bytes:
    from numba import cuda

    named = {"abi": "c", "abi_info": {"abi_name": role}}
    plain = getattr(function, "py_func", function)
    return bytes(cuda.compile(plain, RETURNS[role](VIEW), device=True, cc=capability, output="ltoir", **named)[0])


@lru_cache(maxsize=16)
def linked(algorithm: Algorithm, name: str, capability: tuple[int, int]) -> bytes:
    """Return a cubin. It fuses no multiply with an add, as the CPU's kernels do not."""
    from cuda.core import Linker, LinkerOptions, ObjectCode, Program, ProgramOptions

    options = {"arch": "sm_{}{}".format(*capability), "link_time_optimization": True, "fma": False}
    text = f"#define ROLES {role_bits(algorithm)}\n{source(HERE)}"
    parts = [
        Program(text, "c++", ProgramOptions(std="c++17", relocatable_device_code=True, **options)).compile("ltoir")
    ]
    for role in ROLES:
        if function := getattr(algorithm, role):
            with compiling("numba-cuda", role, name):
                parts.append(ObjectCode.from_ltoir(_function(function, role, capability), name=role))
    return bytes(Linker(*parts, options=LinkerOptions(**options)).link("cubin").code)
