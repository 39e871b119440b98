"""Collectives on a device's memory: by NCCL where every rank has a GPU of its own, and otherwise by gloo."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, distributed

from outcrop.pipeline.memory import system
from outcrop.pipeline.memory.budget import Budget
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.memory.transfers import Buffer, wait_all
from outcrop.pipeline.ranks.gloo import Group, reducing
from outcrop.pipeline.ranks.group import How, Ranks
from outcrop.stages.kernels.hardware import Hardware


class Transport:
    """For a CPU. `reduce` is ordered among the calling thread's kernels, and `swap` returns when it is done."""

    name = "gloo"

    def __init__(self, ranks: Group) -> None:
        self.ranks = ranks

    def start_thread(self) -> None:
        """Prepare the calling thread to `swap`."""

    def reduce(self, tensor: Tensor, how: How = "sum") -> None:
        self.ranks.reduce(tensor.numpy(), how)

    def swap(self, out: Buffer, sizes: Sequence[int], into: Buffer, expected: Sequence[int]) -> None:
        self.ranks.swap(out, sizes, into, expected)


class ThroughHost(Transport):
    """NCCL refuses ranks that share a GPU."""

    name = "gloo, through the host"

    def __init__(self, ranks: Group, device: Any) -> None:
        self.ranks, self._device = ranks, device

    def start_thread(self) -> None:
        self._device.start_thread()

    def reduce(self, tensor: Tensor, how: How = "sum") -> None:
        super().reduce(on_host := tensor.cpu(), how)
        tensor.copy_(on_host)

    def swap(self, out: Buffer, sizes: Sequence[int], into: Buffer, expected: Sequence[int]) -> None:
        arrived = torch.empty(sum(expected), dtype=torch.uint8)
        super().swap(out[: sum(sizes)].cpu().numpy(), sizes, arrived.numpy(), expected)
        into[: len(arrived)].copy_(arrived)  # from pageable memory, so torch waits for it


class Nccl(ThroughHost):
    """torch runs each collective on a stream of its own, after the caller's, and `wait` holds the caller's back."""

    name = "NCCL"

    def __init__(self, ranks: Group, device: Any) -> None:
        super().__init__(ranks, device)
        nccl: Any = distributed.ProcessGroupNCCL
        options = nccl.Options(is_high_priority_stream=True)
        options._timeout = ranks.patience
        store = distributed.PrefixStore(f"nccl {ranks.collectives}", ranks.store)  # each session has a new one
        self._nccl = nccl(store, ranks.rank, ranks.size, options)

    def __enter__(self) -> Self:
        return self

    def connect(self) -> None:
        """NCCL connects, and allocates its buffers, at the first collective of each kind."""
        count = self.ranks.size
        out, into = (self._device.empty(torch.float32, count).zero_() for _ in range(2))
        self.reduce(out)
        self.swap(out, [1] * count, into, [1] * count)

    def reduce(self, tensor: Tensor, how: How = "sum") -> None:
        self.ranks.count_reduced(tensor.nbytes)
        with self.ranks.collective():
            self._nccl.allreduce([tensor], reducing(how)).wait()

    def swap(self, out: Buffer, sizes: Sequence[int], into: Buffer, expected: Sequence[int]) -> None:
        self.ranks.sent += sum(sizes) - sizes[self.ranks.rank]
        ends = into[: sum(expected)], out[: sum(sizes)]
        with self.ranks.collective():
            self._nccl.alltoall_base(*ends, list(expected), list(sizes), distributed.AllToAllOptions()).wait()
            wait_all(self._device.transfers.queued())

    def __exit__(self, error: object, *_: object) -> None:
        """After an error the others may never come, so what is under way is given up."""
        self._nccl.abort() if error else self._nccl.shutdown()


def open_transport(
    pool: Pool, budget: Budget, ranks: Ranks, device: Any, hardware: Hardware
) -> tuple[Transport | None, Hardware]:
    """What NCCL takes of the host's and the GPU's memory is taken from `budget` and `hardware`."""
    if not isinstance(ranks, Group):
        return None, hardware
    if not hardware.gpu:
        return Transport(ranks), hardware
    runtime = device.runtime
    cards = ranks.gather(distributed.is_nccl_available() and runtime.uuid)
    if not all(cards) or len(set(cards)) < len(cards):
        return ThroughHost(ranks, device), hardware
    resident, free = system.resident(), runtime.free_now()
    (transport := pool.enter_context(Nccl(ranks, device))).connect()
    budget.set_aside(max(0, system.resident() - resident))
    return transport, replace(hardware, gpu_free=hardware.gpu_free - max(0, free - runtime.free_now()))
