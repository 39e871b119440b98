"""Which device a run computes on. Planning asks too, so this imports neither torch nor CuPy."""

import ctypes
import runpy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from outcrop.pipeline.base.compile_cache import provide_cache
from outcrop.pipeline.base.errors import InputError, OutcropError
from outcrop.pipeline.base.sizes import GIB, format_bytes
from outcrop.pipeline.memory.resources import Resources

LEAST_AUTO_MEMORY = 3 * GIB  # CUDA's libraries would take most of a smaller `memory`


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    memory: int
    driver: int  # the newest major version of CUDA that its driver runs
    uuid: str = field(default="", compare=False)

    @property
    def identity(self) -> str:
        """Tell it from the others of its machine. Its index depends on CUDA_VISIBLE_DEVICES."""
        return self.uuid or str(self)

    def __str__(self) -> str:
        return f"cuda:{self.index}"


@dataclass(frozen=True)
class Choice:
    gpu: Gpu | None
    reason: str

    def __str__(self) -> str:
        return f"device {self.gpu or 'cpu'}: {self.reason}"


@cache
def visible_gpus() -> list[Gpu]:
    """Ask the NVIDIA driver, which honours CUDA_VISIBLE_DEVICES. Its calls return 0 for success."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, version, device, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    driver.cuDriverGetVersion(ctypes.byref(version))
    gpus, name = [], ctypes.create_string_buffer(256)
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        uuid = ctypes.create_string_buffer(16)
        known = hasattr(driver, "cuDeviceGetUuid_v2") and not driver.cuDeviceGetUuid_v2(uuid, device)
        gpus.append(Gpu(index, name.value.decode(), memory.value, version.value // 1000, uuid.raw.hex() * known))
    return gpus


def torch_cuda() -> int | None:
    """Return the major version of CUDA that the installed torch was built for."""
    spec = find_spec("torch")
    assert spec
    version = runpy.run_path(str(Path(spec.origin or "").with_name("version.py")))["cuda"]
    return int(version.partition(".")[0]) if version else None


def _obstacle(index: int) -> str | None:
    gpus = visible_gpus()
    if not gpus:
        return "no NVIDIA GPU was found. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    if index >= len(gpus):
        return f"the only GPUs are {', '.join(map(str, gpus))}. Name one of them"
    driver, built_for = gpus[index].driver, torch_cuda()
    if built_for is None:
        return "torch was built without CUDA. Install a CUDA build of torch"
    if built_for > driver:
        return f"torch was built for CUDA {built_for}, and the driver runs up to {driver}. Update the driver"
    if missing := [name for name in ("cupy", "kvikio") if not find_spec(name)]:
        return (
            f"the extra cuda{built_for} is not installed (no {' or '.join(missing)}). "
            f"Run `pip install 'outcrop[cuda{built_for}]'`"
        )
    return None


@contextmanager
def starting(gpu: Gpu) -> Iterator[None]:
    provide_cache("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")  # CuPy makes it when it is imported
    try:
        yield
    except (ImportError, RuntimeError) as error:
        raise OutcropError(f"cannot start {gpu}: {error}. Mend the CUDA install, or set `device: cpu`.") from error


def choose_device(resources: Resources) -> Choice:
    if resources.device == "cpu":
        return Choice(None, "as the recipe says" if resources.whole.device == "cpu" else "not every rank has a GPU")
    index, auto = int(resources.device.partition(":")[2] or 0), resources.device == "auto"
    if obstacle := _obstacle(index):
        if auto:
            return Choice(None, obstacle if visible_gpus() else "no NVIDIA GPU was found")
        raise InputError(f"`resources.device` is {resources.device}, but {obstacle}, or set `device: cpu`.")
    if auto and resources.memory_limit() < LEAST_AUTO_MEMORY:
        least, each = format_bytes(LEAST_AUTO_MEMORY), " a rank" * (resources.trainers > 1)
        return Choice(None, f"`memory` is under {least}{each}, too little to share with CUDA's libraries")
    gpu = visible_gpus()[index]
    why = "found by auto" if resources.whole.device == "auto" else "as the recipe says"
    return Choice(gpu, f"{gpu.name} with {format_bytes(gpu.memory)}, {why}")
