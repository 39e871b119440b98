"""On a first run, a second process compiles the kernels of later stages while the earlier ones run.

It only fills numba's cache. The run never waits for it, and compiles for itself whatever it does not find there.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from importlib import import_module

import psutil

from outcrop.pipeline.base.compile_cache import uncompiled
from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory import system
from outcrop.pipeline.memory.budget import COMPILING_PROCESS

UNCOUNTED = "torch", "pyarrow"  # its share of the budget has no room for these
ONE_KERNEL = 40 * MIB  # the most that compiling one adds

_tried: set[str] = set()  # a program of many short runs must not start a process for each


class Compiler:
    """The process, as the run sees it. It dies with the thread that started it."""

    def __init__(self, kernels: Sequence[str]) -> None:
        self._kernels = [name for name in kernels if name not in _tried]
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> bool:
        """Start it, if this is the first call. Tell whether it is still at work."""
        if self._kernels:
            from outcrop.pipeline.launch.process import start_module

            kernels, self._kernels = self._kernels, []
            _tried.update(kernels)
            self._process = start_module(__name__, *kernels, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            system.companions.append(psutil.Process(self._process.pid))
        if self._process and self._process.poll() is not None:
            self.stop()
        return bool(self._process)

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            system.companions[:] = (each for each in system.companions if each.pid != process.pid)
            process.kill()
            process.wait()


def main(kernels: Sequence[str]) -> None:
    sys.modules.update(dict.fromkeys(UNCOUNTED))  # type: ignore[arg-type]
    with system.importing():
        for name in kernels:
            import_module(name.partition(":")[0])
            if system.resident() + ONE_KERNEL > COMPILING_PROCESS:
                return
            for compile_kernel in [each for each in uncompiled if uncompiled[each] == name]:
                compile_kernel()


if __name__ == "__main__":
    main(sys.argv[1:])
    os._exit(0)  # freeing numba's objects one by one would take from the run's cores
