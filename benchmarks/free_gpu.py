"""A stand-in for an H100 on which kernels and copies cost nothing, so that only the host's own work takes time.

Device memory is address space that nothing computes in. Its tensors are plain CPU tensors, so slicing them costs the
host what it would on a GPU. While `counting`, every torch operation on them is intercepted. That is slow, so `timing`
instead replaces the CPU kernels of the operations that were counted.
"""

import ctypes
import importlib
import mmap
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.machinery import ModuleSpec
from math import prod
from types import ModuleType, SimpleNamespace
from typing import Any

import dask.array  # noqa: F401  (it would take the stand-in for CuPy, if it were imported later)
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from outcrop.pipeline.base.sizes import GIB, PAGE, round_up
from outcrop.pipeline.memory import devices
from outcrop.stages.kernels.record_sizes import packed_row_bytes

MEMORY = 80 * GIB
MAP_NORESERVE = 0x4000
DENSITY = 1 / 3  # of a packed record. Those of GCN on M begin at 0.25, and are 0.28 to 0.40 by the fifth epoch
aten = torch.ops.aten


def _nothing(*arguments: Any, **keywords: Any) -> None:
    pass


class Anything(nullcontext):
    """Takes any call, and does nothing."""

    def __init__(self, *arguments: Any, **attributes: Any) -> None:
        super().__init__(self)
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Callable[..., None]:
        return _nothing


class TorchWith(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


class FreeGpu(TorchDispatchMode):
    """`counts` has the launches, the copies, the bytes copied to or from the host, and the waits that block it."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter[str]()
        self._memory = mmap.mmap(-1, MEMORY, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
        self._start, self._used = torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr(), 0
        self.results: dict[Any, dict[Any, Any]] = {}  # of each operation that was counted, by its arguments' shapes

    def _holds(self, address: int) -> bool:
        return 0 <= address - self._start < MEMORY

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any = None) -> Tensor:
        count, offset = prod(shape), self._used
        self._used += round_up(max(1, count) * dtype.itemsize, 512)
        return torch.frombuffer(self._memory, dtype=dtype, count=max(1, count), offset=offset)[:count].view(shape)

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        tensors = [each for each in tree_leaves((arguments, keywords)) if isinstance(each, Tensor)]
        on_device = [self._holds(each.untyped_storage().data_ptr()) for each in tensors]
        if operation.is_view or not any(on_device):
            return operation(*arguments, **keywords)
        if operation is aten._local_scalar_dense.default:
            self.counts.update(copies=1, waits=1)
            return operation(*arguments)
        if operation is aten.copy_.default and not all(on_device):
            self.counts.update(copies=1, waits=1, bytes_copied=arguments[0].nbytes)
        elif operation is aten.copy_.default and all(each.is_contiguous() for each in tensors):
            self.counts.update(copies=1)
        else:
            self.counts.update(launches=1)
        if operation._schema.is_mutable:
            self.results[operation] = {}
            return _changed(operation, *arguments, **keywords)
        shapeless = tree_map_only(Tensor, lambda each: each.to("meta"), (arguments, keywords))
        shapes = operation(*shapeless[0], **shapeless[1])
        result = tree_map_only(Tensor, lambda each: self._empty(each.shape, each.dtype), shapes)
        self.results.setdefault(operation, {})[_shapes(arguments)] = result
        return result

    @contextmanager
    def timing(self) -> Iterator[None]:
        with torch.utils._python_dispatch._disable_current_modes(), warnings.catch_warnings(action="ignore"):
            library = torch.library.Library("aten", "IMPL")
            for operation, results in self.results.items():
                kernel = partial(_given, results) if results else partial(_changed, operation)
                library.impl(operation, kernel, "CPU")
            try:
                yield
            finally:
                library._destroy()

    def _wait(self) -> None:
        self.counts["waits"] += 1

    def _copy(self, target: int, source: int, size: int, kind: int, stream: int) -> None:
        self.counts["copies"] += 1
        if not (self._holds(target) and self._holds(source)):
            self.counts["bytes_copied"] += size
        if size < PAGE and self._holds(source) and not self._holds(target):  # the host is going to look at these
            ctypes.memmove(target, source, size)

    def _launch(self, name: str, grid: Any, block: Any, arguments: tuple[Any, ...]) -> None:
        self.counts["launches"] += 1
        if name == "pack_rows":
            _, _, _, rows, columns, half, record = arguments
            words = 1 + int(rows * packed_row_bytes(columns, DENSITY, half)) // 4
            ctypes.c_uint32.from_address(record + 4 * rows).value = words

    def _to_host(self, tensor: Tensor) -> Tensor:
        if not self._holds(tensor.data_ptr()):
            return tensor
        self.counts.update(copies=1, waits=1, bytes_copied=tensor.nbytes)
        return torch.zeros(tensor.shape, dtype=tensor.dtype)

    def install(self) -> None:
        """Take the place of CuPy, kvikio and torch.cuda for the rest of this process."""
        event, moved = SimpleNamespace(synchronize=self._wait), lambda buffer, size, offset: Anything(get=lambda: size)
        runtime = Anything(memcpyAsync=self._copy, CUDARuntimeError=RuntimeError)
        kernels = Anything(get_function=lambda name: partial(self._launch, name))
        defaults = Anything(set=nullcontext, is_compat_mode_preferred=lambda: True)
        cuda = Anything(Device=Anything, Stream=Anything(from_external=Anything), runtime=runtime)
        for name, contents in {
            "cupy": {"cuda": cuda, "RawModule": lambda code: kernels},
            "kvikio": {"CuFile": partial(Anything, pread=moved, pwrite=moved), "defaults": defaults},
            "kvikio.cufile_driver": {},
            "kvikio.defaults": {},
        }.items():
            sys.modules[name] = ModuleType(name)
            vars(sys.modules[name]).update(contents, __spec__=ModuleSpec(name, None), CompatMode=Anything())
        cuda = Anything(
            Stream=partial(Anything, record_event=lambda: event),
            stream=nullcontext,
            device=nullcontext,
            mem_get_info=lambda device: (MEMORY, MEMORY),
            memory_allocated=lambda device: 0,
            max_memory_allocated=lambda device: 0,
        )
        backends = SimpleNamespace(cuda=Anything(matmul=torch.backends.cuda.matmul), cudnn=torch.backends.cudnn)
        overlay = TorchWith(cuda=cuda, backends=backends, _C=Anything(), empty=self._empty)
        importlib.import_module("outcrop.pipeline.memory.gpu").torch = overlay
        Tensor.cpu = lambda tensor: self._to_host(tensor)
        devices.visible_gpus = lambda: [devices.Gpu(0, "A stand-in", MEMORY, 13)]
        devices.torch_cuda = lambda: 13


def _changed(operation: Any, *arguments: Any, **keywords: Any) -> Any:
    return keywords.get("out", arguments[0]) if operation._schema.returns else None


def _shapes(arguments: tuple[Any, ...]) -> tuple[torch.Size, ...]:
    return tuple(each.shape for each in arguments if isinstance(each, Tensor))


def _given(results: dict[Any, Any], *arguments: Any, **keywords: Any) -> Any:
    return results[_shapes(arguments)]
