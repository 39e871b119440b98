"""The sampling kernels on the host. They call an algorithm's functions through pointers, so they are built once."""

import ctypes
from functools import cache

import cuda_on_host

from outcrop.stages.kernels.cuda import kernel_source
from outcrop.stages.runtime.sampler.cuda import kernel_builder

POINTERS = "".join(f"#define {role} (*{role})\n" for role in kernel_builder.ROLES)
SOURCE = f"long long ROLES;\n{POINTERS}{kernel_source.source(kernel_builder.HERE)}".replace(
    'extern "C" __device__ ', ""
)
HELPERS = (kernel_source.HERE / "common.cuh").read_text() + (kernel_builder.HERE / "callbacks.cuh").read_text()


@cache
def library_of(definitions):
    """Build the CUDA C that functions were translated to."""
    return cuda_on_host.build(f"{HELPERS}{definitions}\nKERNEL nothing(i64 unused) {{}}")["nothing"].library


def bind(library, algorithm, name):
    ctypes.c_longlong.in_dll(library, "ROLES").value = kernel_builder.role_bits(algorithm)
    roles = [role for role in kernel_builder.ROLES if getattr(algorithm, role)]
    for role in roles:
        built = library_of("".join(kernel_builder.definition(algorithm, each, name) for each in roles))
        ctypes.c_void_p.in_dll(library, role).value = ctypes.cast(built[role], ctypes.c_void_p).value
