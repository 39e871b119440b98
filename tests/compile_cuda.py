"""Compile every CUDA source, and every sampler, with the oldest NVRTC that an extra allows. It needs no GPU or torch.

`python tests/compile_cuda.py cuda12` runs it in the environment that .ci/oldest-cuda makes.
"""

import ctypes
import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import user_algorithms
from user_functions import CLOSE, EXACT

from outcrop.stages.kernels.cuda.kernel_source import kernel_names, source
from outcrop.stages.runtime.sampler.algorithms import BUILT_IN
from outcrop.stages.runtime.sampler.cuda import kernel_builder, nvrtc
from outcrop.stages.runtime.sampler.cuda.translator import translated

ROOT = Path(__file__).resolve().parents[1]
CUPY_OPTIONS = "--std=c++17", "-ftz=true", "--device-as-default-execution-space"
CAPABILITIES = {"cuda12": (8, 0), "cuda13": (9, 0)}


def load_oldest(extra):
    """Load it first, since the product takes the NVRTC that is loaded already."""
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][extra]
    name, oldest = re.search(r"(nvidia-cuda-nvrtc[-\w]*)>=([\d.]+)", " ".join(requirements)).groups()
    assert metadata.version(name) == oldest
    for library in ("libnvrtc-builtins.so.", "libnvrtc.so."):
        ctypes.CDLL(next(str(file.locate()) for file in metadata.files(name) if file.name.startswith(library)))
    assert oldest.startswith(f"{nvrtc.version()}.")
    return oldest


def check(cubin, folder):
    names = kernel_names(folder)
    assert names and all(f".text.{name}\0".encode() in cubin for name in names), folder


def every_function():
    """Return a source in which one kernel calls them all, so that none is dropped before ptxas sees it."""
    functions = [*EXACT.values(), *CLOSE.values()]
    definitions = [translated(each, "edge_bias").replace("edge_bias", f"f{at}") for at, each in enumerate(functions)]
    view = ", ".join(f"in[{field}]" for field in range(10))
    calls = "".join(f"out[{at}] = f{at}({view});" for at in range(len(functions)))
    helpers = source(kernel_builder.HERE).partition('#line 1 "shared.cuh"')[0]
    return f"{helpers}{''.join(definitions)}KERNEL call_all(const double* in, double* out) {{ {calls} }}"


def main(extra):
    oldest, capability = load_oldest(extra), CAPABILITIES[extra]
    folders = sorted({path.parent for path in kernel_builder.HERE.parents[2].rglob("*.cu")} - {kernel_builder.HERE})
    for folder in folders:
        check(nvrtc.compile_cubin(source(folder), capability, CUPY_OPTIONS)[0], folder)
    algorithms = {name: algorithm for name, (algorithm, _) in BUILT_IN.items()}
    algorithms |= {name: getattr(user_algorithms, name) for name in ("scanned", "pooled_scan", "biased")}
    for name, algorithm in algorithms.items():
        check(kernel_builder.linked(algorithm, name, capability), kernel_builder.HERE)
    cubin, warnings = nvrtc.compile_cubin(every_function(), capability, kernel_builder.OPTIONS)
    assert b".text.call_all\0" in cubin and not warnings, warnings
    others = ", ".join(f"{name} {metadata.version(name)}" for name in ("numpy", "numba"))
    print(f"NVRTC {oldest}, {others}: {len(folders)} folders of kernels and {len(algorithms)} samplers compile")


if __name__ == "__main__":
    main(sys.argv[1])
