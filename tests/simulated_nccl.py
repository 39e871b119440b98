"""What ranks need of the simulated GPU. Each rank is a forked process, and so has a simulation of its own."""

from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace

from torch import distributed

from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.ranks.gloo import Group
from outcrop.stages.runtime.ranks import rounds


class Nccl:
    """Stands in for ProcessGroupNCCL. gloo carries a collective, on a stream of its own after the caller's."""

    def __init__(self, gpu, store, rank, size, options):
        assert store.add(f"rank {rank}", 1) == 1, "an earlier communicator has left its keys here"
        self._gpu, self._carrier = gpu, gpu.carrier(store, rank, size)
        self.stream = gpu.new_stream(None)
        gpu.communicators.append(self)

    def _start(self, call, tensors):
        gpu = self._gpu
        assert self in gpu.communicators and all(each.allocation and each.is_contiguous() for each in tensors)
        gpu.seen["collectives"] += 1
        self.stream.wait_event(gpu.current().record_event())
        self.stream.add(lambda: call(*(each.host for each in tensors)).wait())
        done = self.stream.record_event()
        return SimpleNamespace(wait=lambda: gpu.current().wait_event(done))

    def allreduce(self, tensors, options):
        return self._start(lambda *each: self._carrier.allreduce(list(each), options), tensors)

    def alltoall_base(self, into, out, expected, sizes, options):
        assert (len(into), len(out), into.dtype) == (sum(expected), sum(sizes), out.dtype)
        return self._start(lambda *ends: self._carrier.alltoall_base(*ends, expected, sizes, options), [into, out])

    def shutdown(self):
        self.stream.synchronize()
        self.abort()

    def abort(self):
        self._carrier = SimpleNamespace(allreduce=lambda *_: DONE, alltoall_base=lambda *_: DONE)
        self._gpu.communicators.remove(self)


DONE = SimpleNamespace(wait=lambda: None)


class ExchangeThread(Threads):
    """With `hasty` transfers a round runs as soon as it is started, and with anything else once it is waited for."""

    def __init__(self, gpu, *arguments):
        super().__init__(*arguments)
        self._gpu = gpu

    def submit(self, *arguments):
        start = cache(partial(super().submit, *arguments))
        if self._gpu.hasty == "transfers":
            start().exception()
        return SimpleNamespace(result=lambda: start().result()) if self._gpu.hasty else start()


def install(gpu, monkeypatch):
    gpu.communicators, collective = [], Group.collective
    gpu.carrier = lambda store, rank, size: Group(store, rank, size, "127.0.0.1")._gloo

    @contextmanager
    def caught_up(group):
        """A real GPU goes on while its host waits for the other ranks, and they may be waiting for that."""
        for each in gpu.communicators:
            each.stream.synchronize()
        with collective(group):
            yield

    nccl = partial(Nccl, gpu)
    nccl.Options = lambda is_high_priority_stream: SimpleNamespace()
    monkeypatch.setattr(distributed, "ProcessGroupNCCL", nccl, raising=False)
    monkeypatch.setattr(distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(Group, "collective", caught_up)
    monkeypatch.setattr(rounds, "Threads", partial(ExchangeThread, gpu))
