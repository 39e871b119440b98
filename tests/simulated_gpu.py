"""A GPU that does its work as late as it may, and out of order.

It stands in for torch.cuda, CuPy and kvikio, so all of the product's own code runs, the kernels on the host.
Streams and file transfers are queues. A queue moves when the host or another queue waits for one of its events, and
otherwise only by chance.
New memory is full of NaNs, and host and device tensors do not mix.
"""

import bisect
import ctypes
import importlib
import os
import random
import sys
import threading
import weakref
from collections import Counter, deque
from contextlib import contextmanager, nullcontext
from enum import Enum
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import cuda_on_host
import dask.array  # noqa: F401  (it would take the stand-in for CuPy, if it were imported later)
import linked_on_host
import simulated_nccl
import torch

from outcrop.pipeline.base.sizes import GIB, MIB, PAGE, round_up
from outcrop.pipeline.memory import devices, shares, transfers

IMPORTERS = [
    "outcrop.pipeline.memory.gpu",
    "outcrop.pipeline.memory.gpu_transfers",
    "outcrop.stages.kernels.cuda.device",
]
CompatMode = Enum("CompatMode", "OFF ON AUTO")
SEQUENCES, VIEW_ARGUMENTS = (list, tuple), {int, list, torch.dtype, type(None)}
aten = torch.ops.aten


class Queue:
    def __init__(self, gpu):
        self.gpu, self.waiting, self.done, self.cuda_stream = gpu, deque(), 0, id(self)

    def add(self, action):
        with self.gpu.lock:
            self.waiting.append(action)
            self.gpu.busy[self] = None
            kinds = ["transfers", *["uploads"] * (self in self.gpu.streams["copy in"])]
            if self.gpu.hasty in (["kernels"] if self is self.gpu.current() else kinds):
                self.synchronize()
            self.gpu.drift()

    def step(self):
        action = self.waiting.popleft()
        if not self.waiting:
            del self.gpu.busy[self]
        try:
            action()
        finally:
            self.done += 1

    def reach(self, mark):
        with self.gpu.lock:
            while self.done < mark:
                self.step()

    def record_event(self):
        with self.gpu.lock:
            reach = partial(self.reach, self.done + len(self.waiting))
        return SimpleNamespace(reach=reach, synchronize=lambda: self.gpu.seen.update(["host waits"]) or reach())

    def wait_event(self, event):
        self.add(event.reach)

    def synchronize(self):
        self.record_event().reach()


class LateThreads:
    """Stands in for the pool of I/O threads."""

    def __init__(self, gpu):
        self.gpu, self.jobs = gpu, []

    def submit(self, call, *arguments):
        queue, errors = Queue(self.gpu), []

        def job():
            try:
                call(*arguments)
            except Exception as error:
                errors.append(error)

        def result():
            queue.synchronize()
            if errors:
                raise errors[0]

        self.jobs.append(queue)
        queue.add(job)
        return SimpleNamespace(result=result)

    def close(self):
        for queue in self.jobs:
            self.gpu.busy.pop(queue, None)


class Allocation:
    def __init__(self, gpu, size, host=None):
        self.gpu, size = gpu, round_up(size, 512)
        with gpu.lock:
            if gpu.allocated + size > gpu.memory:
                raise torch.OutOfMemoryError("CUDA out of memory")
            gpu.allocated += size
            gpu.peak, gpu.most = max(gpu.peak, gpu.allocated), max(gpu.most, gpu.allocated)
        weakref.finalize(self, gpu.release, size, host if host is None else host.data_ptr())
        if host is not None:
            gpu.buffers[host.data_ptr()] = host
            bisect.insort(gpu.starts, host.data_ptr())


def mapped(change, value):
    """Change each tensor in nested lists and dicts. torch's own way takes most of a test's time."""
    if isinstance(value, SEQUENCES):
        return type(value)([each if type(each) is int else mapped(change, each) for each in value])
    if isinstance(value, dict):
        return {name: mapped(change, each) for name, each in value.items()}
    return change(value) if isinstance(value, torch.Tensor) else value


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host, allocation):
        tensor = cls._make_wrapper_subclass(cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype)
        tensor.host, tensor.allocation = host, allocation
        return tensor

    def data_ptr(self):
        return self.host.data_ptr()

    def cpu(self):
        self.allocation.gpu.current().record_event().synchronize()
        return self.host.clone()

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments, keywords=None):
        if operation.is_view and not keywords and all(type(each) in VIEW_ARGUMENTS for each in arguments[1:]):
            base = arguments[0]  # most calls are these, and need no search for tensors
            return mapped(lambda view: cls(view, base.allocation), operation(base.host, *arguments[1:]))
        tensors = []

        def on_the_host(tensor):
            tensors.append(tensor)
            return tensor.host if isinstance(tensor, cls) else tensor

        plain, named = mapped(on_the_host, (arguments, keywords or {}))
        allocation = next(each for each in tensors if isinstance(each, cls)).allocation
        gpu = allocation.gpu
        if operation.is_view:
            return mapped(lambda view: cls(view, allocation), operation(*plain, **named))
        stream, on_host = gpu.current(), [each for each in tensors if not isinstance(each, cls) and each.dim()]
        assert operation is aten.copy_.default or gpu.mixing or not on_host, (
            f"{operation} mixes host and device tensors"
        )
        if operation in (aten.mm.default, aten.addmm_.default) and stream not in gpu.workspaces:
            gpu.workspaces[stream] = Allocation(gpu, gpu.workspace_bytes)
        gpu.seen["host waits"] += bool(on_host) or operation is aten._local_scalar_dense.default
        if not operation._schema.is_mutable:
            stream.synchronize()
            return mapped(gpu.adopt, operation(*plain, **named))
        stream.add(lambda: operation(*plain, **named))
        if on_host:
            stream.synchronize()
        return (keywords or {}).get("out", arguments[0]) if operation._schema.returns else None


class CuFile:
    def __init__(self, gpu, file, flags="r"):
        self.gpu, self.descriptor = gpu, os.open(file, {"r": os.O_RDONLY, "r+": os.O_RDWR}[flags])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.__del__()

    def __del__(self):
        if descriptor := vars(self).pop("descriptor", None):
            os.close(descriptor)

    def _transfer(self, kind, call, buffer, size, file_offset):
        gpu, direct = self.gpu, self.gpu.kvikio["compat_mode"] != CompatMode.ON
        assert buffer.data_ptr() % PAGE == file_offset % PAGE == 0, "GPUDirect moves whole pages"
        assert gpu.kvikio["auto_direct_io_read"] and gpu.kvikio["num_threads"] > 1

        def get():
            if direct and gpu.gpudirect == "broken":
                raise RuntimeError("cuFile error: internal error")
            gpu.seen[kind] += 1
            done = call(self.descriptor, [buffer.host.numpy()[:size].data], file_offset)
            if done < size:
                raise RuntimeError("POSIX error on pread: EOF")
            return done

        return SimpleNamespace(get=get)

    def pread(self, buf, size, file_offset):
        return self._transfer("read", os.preadv, buf, size, file_offset)

    def pwrite(self, buf, size, file_offset):
        return self._transfer("write", os.pwritev, buf, size, file_offset)


class Overlay(SimpleNamespace):
    def __getattr__(self, name):
        return getattr(torch, name)


class SimulatedGpu:
    def __init__(self):
        self.memory, self.gpudirect = 4 * GIB, None  # or "working" or "broken"
        self.mixing = False  # PyG makes tensors on its inputs' device, which here reads as the CPU
        self.eagerness, self.random = 0.3, random.Random(0)  # the chance that each call moves some queue on
        self.hasty = None  # "kernels", "transfers" or only "uploads": those run as early as their events let them
        self.cards = 1  # that are visible
        self.lock, self.local, self.busy = threading.RLock(), threading.local(), {}
        self.allocated = self.peak = self.most = self.most_pinned = 0
        self.buffers, self.pinned, self.workspaces, self.workspace_bytes = {}, {}, {}, 32 * MIB
        self.starts = []  # of the buffers, in order
        self.seen, self.streams = Counter(), {"copy in": set(), "copy out": set(), "kernel": set()}
        self.kvikio = {"compat_mode": CompatMode.AUTO, "num_threads": 1, "auto_direct_io_read": False}
        self.default_stream, self.named_streams = Queue(self), {}

    def visible(self):
        return [devices.Gpu(index, "Simulated", self.memory, 13) for index in range(self.cards)]

    def drift(self):
        while self.busy and self.random.random() < self.eagerness:
            self.random.choice(list(self.busy)).step()

    def current(self):
        return getattr(self.local, "stream", self.default_stream)

    @contextmanager
    def using(self, key, stream):
        before = getattr(self.local, key, self.default_stream)
        setattr(self.local, key, stream)
        try:
            yield
        finally:
            setattr(self.local, key, before)

    def synchronize(self, device):
        for queue in list(self.busy):
            queue.synchronize()

    def adopt(self, host):
        return OnDevice(host, Allocation(self, host.nbytes, host if host.nbytes else None))

    def release(self, size, address):
        with self.lock:
            self.allocated -= size
            if address:
                self.buffers.pop(address, None)
                self.starts.remove(address)

    def empty(self, shape, dtype, device):
        assert device.type == "cuda" and device.index < self.cards
        host = torch.empty(shape, dtype=dtype)
        if host.numel():
            host.view(-1).view(torch.uint8).fill_(255)
        return self.adopt(host)

    def memcpy(self, target, source, size, kind, stream):
        ends = ["host" if self.is_pinned(at, size) else self.holder(at, size) and "device" for at in (source, target)]
        direction = "copy in" if ends[0] == "host" else "copy out"
        self.streams[direction].add(self.named_streams[stream])
        self.named_streams[stream].add(lambda: ctypes.memmove(target, source, size))

    def new_stream(self, device):
        stream = Queue(self)
        return self.named_streams.setdefault(stream.cuda_stream, stream)

    def is_pinned(self, start, count):
        return not count or any(at <= start <= at + size - count for at, size in self.pinned.items())

    def pin(self, address, size, flags):
        assert size and address % PAGE == 0
        self.pinned[address] = size
        self.most_pinned = max(self.most_pinned, sum(self.pinned.values()))

    def unpin(self, address):
        assert not self.busy, "memory was unpinned with work under way"
        del self.pinned[address]

    def holder(self, address, size=1):
        def holds(at, host):
            return host is not None and at <= address <= at + host.nbytes - size

        after = bisect.bisect(self.starts, address)
        found = [host for at in self.starts[after - 1 : after] if holds(at, host := self.buffers.get(at))]
        found = found or [host for at, host in self.buffers.copy().items() if holds(at, host)]
        assert found, "this memory is neither pinned nor the device's"
        return found

    def link(self, algorithm, name, capability):
        linked_on_host.bind(cuda_on_host.build(linked_on_host.SOURCE)["start_walks"].library, algorithm, name)
        return linked_on_host.SOURCE.encode()

    def module(self, code=None, path=None):
        code = code or Path(path).read_text()

        def get_function(name):
            kernel = cuda_on_host.build(code)[name]

            def launch(grid, block, args):
                stream = self.current()
                assert self.local.cupy_stream is stream is not self.default_stream, "launched off torch's stream"
                packed, backwards = kernel.pack(args), self.random.random() < 0.5
                pointers = [value for text, value in zip(kernel.parameters, args, strict=True) if "*" in text and value]
                alive = [self.holder(pointer) for pointer in pointers]  # torch reuses memory in the stream's order
                self.streams["kernel"].add(stream)
                stream.add(lambda alive=alive: kernel.run(grid, block[0], packed, backwards))

            return launch

        return SimpleNamespace(get_function=get_function)

    def _torch(self):
        def workspace_size(size=None):
            self.workspace_bytes = size or self.workspace_bytes
            return self.workspace_bytes

        cuda = SimpleNamespace(
            Stream=self.new_stream,
            stream=lambda stream: self.using("stream", stream),
            set_stream=lambda stream: setattr(self.local, "stream", stream),
            device=nullcontext,
            set_device=lambda device: None,
            synchronize=self.synchronize,
            get_device_capability=lambda device: (9, 0),
            get_device_properties=lambda device: SimpleNamespace(uuid=f"card {device.index}"),
            empty_cache=lambda: None,
            mem_get_info=lambda device: (self.memory - self.allocated, self.memory),
            memory_allocated=lambda device: self.allocated,
            max_memory_allocated=lambda device: self.peak,
            reset_peak_memory_stats=lambda device: setattr(self, "peak", self.allocated),
        )
        blas = SimpleNamespace(matmul=torch.backends.cuda.matmul, cublas_workspace_size=workspace_size)
        private = SimpleNamespace(_cuda_clearCublasWorkspaces=self.workspaces.clear)
        return Overlay(
            cuda=cuda, backends=SimpleNamespace(cuda=blas, cudnn=torch.backends.cudnn), _C=private, empty=self.empty
        )

    def _libraries(self):
        gpu = self

        class Device(nullcontext):
            def use(self):
                pass

        class External:
            def __init__(self, stream):
                self.stream = stream

            def use(self):
                gpu.local.cupy_stream = self.stream

            __enter__ = use

            def __exit__(self, *_):
                gpu.local.cupy_stream = None

        @contextmanager
        def settings(values):
            before, self.kvikio = self.kvikio, self.kvikio | values
            try:
                yield
            finally:
                self.kvikio = before

        runtime = SimpleNamespace(hostRegister=self.pin, hostUnregister=self.unpin, CUDARuntimeError=RuntimeError)
        runtime.memcpyAsync, runtime.memcpyDefault = self.memcpy, 4
        cuda = SimpleNamespace(Device=Device, Stream=SimpleNamespace(from_external=External), runtime=runtime)
        return {
            "cupy": {"cuda": cuda, "RawModule": self.module},
            "kvikio": {"CompatMode": CompatMode, "CuFile": lambda *arguments: CuFile(self, *arguments)},
            "kvikio.cufile_driver": {"get": lambda name: {"is_gds_available": bool(self.gpudirect)}[name]},
            "kvikio.defaults": {
                "set": settings,
                "get": lambda name: self.kvikio[name],
                "is_compat_mode_preferred": bool,
            },
        }

    @contextmanager
    def installed(self, monkeypatch):
        for name, contents in self._libraries().items():
            module = ModuleType(name)
            vars(module).update(contents, __spec__=ModuleSpec(name, None))
            monkeypatch.setitem(sys.modules, name, module)
            if name.startswith("kvikio."):
                setattr(sys.modules["kvikio"], name.removeprefix("kvikio."), module)
        for name in IMPORTERS:
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.import_module(IMPORTERS[0]).torch = self._torch()
        for module in (devices, shares):
            monkeypatch.setattr(module, "visible_gpus", self.visible)
        simulated_nccl.install(self, monkeypatch)
        monkeypatch.setattr(linked_on_host.kernel_builder, "linked", self.link)
        monkeypatch.setattr(devices, "torch_cuda", lambda: 13)
        monkeypatch.setattr(transfers, "Crew", lambda *_: LateThreads(self))
        try:
            yield self
        finally:
            for name in IMPORTERS:
                sys.modules.pop(name, None)
