"""The sampling kernels on the host. In place of the linker, they call an algorithm's functions through pointers."""

import ctypes
from functools import cache

import numba
from numba import float64

from outcrop.stages.graph.cuda.sources import source
from outcrop.stages.sample.algorithms import View
from outcrop.stages.sample.cuda import linking
from outcrop.stages.sample.functions import RETURNS

POINTERS = "".join(f"#define {role} (*{role})\n" for role in linking.ROLES)
SOURCE = f"long long ROLES;\n{POINTERS}{source(linking.HERE)}".replace('extern "C" __device__ ', "")


@cache
def flattened(function, role):
    inner = numba.njit(function, error_model="numpy")

    def flat(step, own_degree, degree, weight, back, linked, luck, p, q, probability):
        return inner(View(step, own_degree, degree, weight, back, linked, luck, p, q, probability))

    return numba.cfunc(RETURNS[role](*[float64] * len(View._fields)))(flat)


def bind(library, algorithm):
    ctypes.c_longlong.in_dll(library, "ROLES").value = linking.role_bits(algorithm)
    for role in linking.ROLES:
        if function := getattr(algorithm, role):
            ctypes.c_void_p.in_dll(library, role).value = flattened(function, role).address
