"""Build the sampling kernels around an algorithm. Its functions join their source, so one compiler builds it all."""

from functools import lru_cache
from pathlib import Path

from outcrop.pipeline.base.errors import OutcropError
from outcrop.stages.kernels.cuda.kernel_source import source
from outcrop.stages.runtime.sampler.algorithms import Algorithm
from outcrop.stages.runtime.sampler.cuda.llvm_ir import Untranslatable
from outcrop.stages.runtime.sampler.cuda.nvrtc import compile_cubin
from outcrop.stages.runtime.sampler.cuda.translator import translated
from outcrop.stages.runtime.sampler.functions import compiling

HERE = Path(__file__).parent
ROLES = "vertex_bias", "edge_bias", "update"  # `Role` in shared.cuh. The host calls `count`.
OPTIONS = "--std=c++17", "--device-int128", "--fmad=false"  # the CPU's kernels fuse no multiply with an add


def role_bits(algorithm: Algorithm) -> int:
    return sum(1 << bit for bit, role in enumerate(ROLES) if getattr(algorithm, role))


def definition(algorithm: Algorithm, role: str, name: str) -> str:
    with compiling(function := getattr(algorithm, role), role, name):
        try:
            return translated(function, role)
        except Untranslatable as error:
            raise OutcropError(
                f"Outcrop cannot translate the `{role}` of {name} to CUDA: numba's code for it has {error}. "
                "Numbers, `math` and constant tables can be translated. For more, set `device: cpu`."
            ) from error


def whole_source(algorithm: Algorithm, name: str) -> str:
    functions = "".join(definition(algorithm, role, name) for role in ROLES if getattr(algorithm, role))
    return f"#define ROLES {role_bits(algorithm)}\n{source(HERE)}{functions}"


@lru_cache(maxsize=16)
def _cubin(text: str, capability: tuple[int, int]) -> bytes:
    return compile_cubin(text, capability, OPTIONS)[0]


def linked(algorithm: Algorithm, name: str, capability: tuple[int, int]) -> bytes:
    """Return a cubin. Algorithms with the same functions share one."""
    return _cubin(whole_source(algorithm, name), capability)
