"""Compile CUDA C to a cubin with the NVRTC that CuPy uses, but with none of the options that CuPy adds."""

import ctypes
from collections.abc import Sequence
from functools import cache

from cuda.pathfinder import load_nvidia_dynamic_lib

from outcrop.pipeline.base.errors import OutcropError


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), f"nvrtc{name}")(*arguments):
        raise OutcropError(f"nvrtc{name} failed: {_library().nvrtcGetErrorString(status).decode()}.")


def version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("Version", ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def compile_cubin(text: str, capability: tuple[int, int], options: Sequence[str]) -> tuple[bytes, str]:
    """Return the cubin and the warnings. Unlike PTX, a cubin loads under any driver of the same major version."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    encoded = [option.encode() for option in ("-arch=sm_{}{}".format(*capability), *options)]

    def output(what: str) -> bytes:
        _call(f"Get{what}Size", program, ctypes.byref(size))
        _call(f"Get{what}", program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    _call("CreateProgram", ctypes.byref(program), text.encode(), b"kernels.cu", 0, None, None)
    try:
        status = _library().nvrtcCompileProgram(program, len(encoded), (ctypes.c_char_p * len(encoded))(*encoded))
        log = output("ProgramLog").decode(errors="replace").strip("\0\n")
        if status:
            cause = log or _library().nvrtcGetErrorString(status).decode()
            raise OutcropError(
                f"NVRTC {version()} failed on Outcrop's kernels: {cause}\nMend the CUDA install, or set `device: cpu`."
            )
        return output("CUBIN"), log
    finally:
        _call("DestroyProgram", ctypes.byref(program))
