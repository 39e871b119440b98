"""Build CUDA source for the CPU, with the header beside this file."""

import ctypes
import hashlib
import platform
import re
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path

HEADER = Path(__file__).with_suffix(".h")
BUILT = HEADER.parents[1] / "build" / "host-kernels"
# Overflow, a bad shift or a misaligned float4 stops the process. Fortification would forbid jumps between fibres.
FLAGS = "-std=c++17 -O2 -shared -fPIC -fno-strict-aliasing -ffp-contract=off -U_FORTIFY_SOURCE -fsanitize=undefined"
FLAGS += " -fsanitize-undefined-trap-on-error"


class Kernel:
    def __init__(self, library, name, parameters):
        self.name, self.parameters = name, [" ".join(text.split()) for text in parameters.split(",")]
        self.library, self._launch = library, getattr(library, f"launch_{name}")
        self._launch.restype = ctypes.c_bool

    def pack(self, arguments):
        """Lay arguments out as CuPy would, which checks neither their number nor their types."""
        codes = ["d" if re.fullmatch(r"double \w+", text) else "q" for text in self.parameters]
        assert [type(value) for value in arguments] == [float if code == "d" else int for code in codes], self.name
        return struct.pack("".join(codes), *arguments)

    def run(self, grid, threads, packed, backwards, skipped=0):
        """Run the grid's blocks, leaving out the first `skipped`."""
        assert 0 < grid[0] < 2**31 and 0 < grid[1] < 2**16 and threads % 32 == 0 and threads <= 1024
        assert self._launch(packed, *grid, threads, backwards, skipped), (
            f"{self.name}: threads did not meet at a barrier"
        )


def compiled(text):
    """Return a library's path. It is named for all that went into it, so that test workers share it."""
    name = hashlib.sha256(f"{platform.platform()}{FLAGS}{HEADER.read_text()}{text}".encode()).hexdigest()
    if not (path := BUILT / f"{name}.so").exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILT) as folder:
            command = ["g++", *FLAGS.split(), "-include", HEADER, "-o", f"{folder}/kernels.so", "-x", "c++", "-"]
            subprocess.run(command, input=text, text=True, check=True)
            Path(folder, "kernels.so").replace(path)
    return str(path)


@cache
def build(source):
    """Return the kernels by name."""
    declared = dict(re.findall(r"^KERNEL (\w+)\(([^)]*)\)", source, re.MULTILINE))
    library = ctypes.CDLL(compiled(source + "".join(f"\nEXPORT({name})" for name in declared)))
    return {name: Kernel(library, name, parameters) for name, parameters in declared.items()}
