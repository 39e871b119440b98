"""One rank of an exchange on the simulated GPU. The other rank is its mirror image, and sends what it is sent."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import torch
from simulated_nccl import DONE
from torch.distributed import HashStore

from outcrop.pipeline.base.sizes import PAGE
from outcrop.pipeline.memory.budget import Budget
from outcrop.pipeline.memory.devices import choose_device
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.memory.transfers import wait_all
from outcrop.stages.runtime.device_setup import open_device
from outcrop.stages.runtime.ranks.halo_rows import HaloSender
from outcrop.stages.runtime.ranks.halo_sums import HaloSums
from outcrop.stages.runtime.ranks.rounds import Exchange
from outcrop.stages.runtime.ranks.transports import Nccl
from outcrop.stages.runtime.scan.nodes import Subset
from outcrop.stages.runtime.scan.ownership import Owners
from outcrop.stages.runtime.scan.routes import Route
from outcrop.stages.runtime.scan.spills import Spilled, SpillSpace
from outcrop.stages.runtime.scan.storage import Kept, Staging

BLOCKS, ROWS, WIDTH = 3, 64, 16  # of each rank, so that a block is a page
OWNERS = Owners.evenly(2 * BLOCKS, 2)
HALO = torch.arange(BLOCKS * ROWS) % 3 == 0
X = (torch.arange(1.0, 1 + BLOCKS * ROWS * WIDTH) % 1001 * (torch.arange(BLOCKS * ROWS * WIDTH) % 5 < 2)).view(
    -1, WIDTH
)


@contextmanager
def mirrored(gpu, folder, pages):
    """Yield an exchange whose memory has so many pages, and a route."""
    gpu.carrier = lambda *_: SimpleNamespace(
        allreduce=lambda tensors, _: (tensors[0].mul_(2), DONE)[1],
        alltoall_base=lambda into, out, *_: (into.copy_(out), DONE)[1],
    )
    ranks = SimpleNamespace(rank=0, size=2, sent=0, collectives=0, store=HashStore(), patience=None)
    ranks.collective, ranks.count_reduced = nullcontext, int
    ranks.swap = lambda out, sizes, into, expected: np.copyto(into, out)
    resources = Resources(device="cuda")
    with Pool(budget := Budget(resources, 0)) as pool:
        device, _ = open_device(pool, budget, resources, choose_device(resources).gpu, folder)
        device.transfers.use_host(pool, [], 4 * BLOCKS * PAGE)
        held, wanted = (
            Subset.of(device, np.packbits(np.r_[np.full(len(X), own), HALO].reshape(-1, ROWS), 1, "little"), 2 * len(X))
            for own in (True, False)
        )
        transport = pool.enter_context(Nccl(ranks, device))
        yield Exchange(pool, device, transport, pages * PAGE), Route(held, wanted, range(BLOCKS), ROWS)


def rows_of(device, stored, blocks):
    found = []
    for block in blocks:
        nodes = device.list_nodes(stored.subset.rows(block))
        with device.transfers.after(device.transfers.queued()):
            (record,), reads = stored.fetch(block, Staging(device.allocate(2 * PAGE)))
        device.transfers.before_kernels(reads)
        device.decode(record, nodes, out := device.empty(torch.float32, len(nodes), WIDTH))
        found.append(out.cpu())
    return torch.cat(found)


def send_halos(gpu, folder, packed):
    """They land in an arena that the scan's last kernel still uses."""
    with mirrored(gpu, folder, 4) as (exchange, route):
        device = exchange.device
        x, arena, outbound = device.place(X), device.allocate(BLOCKS * PAGE), device.allocate(2 * PAGE)
        space = SpillSpace(device.transfers, arena)
        stored = Spilled(route.held, [(0, WIDTH)], space, packed=packed, hold=True, write_through=range(0))
        sender, taken = HaloSender(exchange, OWNERS, {"x": (stored, route)}), space.free.take(len(arena))
        for block, rows in enumerate(x.split(ROWS)):
            sender.send(block, {"x": stored.encode(device, rows, Staging(outbound))})
        arena.zero_()
        space.free.give(taken, len(arena))
        sender.finish()
        assert torch.equal(rows_of(device, stored, OWNERS.blocks(1)), X[HALO])


def return_gradients(gpu, folder, kept):
    with mirrored(gpu, folder, 7) as (exchange, route):
        device, space = exchange.device, SpillSpace(exchange.device.transfers, exchange.memory[:0])
        x = device.place(torch.cat([X, 3 * X[HALO]]))
        if kept:
            gradient = Kept(WIDTH, route.held, device.allocate(x.nbytes))
            gradient.matrix(device).copy_(x)
        else:
            gradient = Spilled(route.held, [(0, WIDTH)], space)
            for block, rows in enumerate(x.split(np.diff(route.held.firsts).tolist())):
                encoded = gradient.encode(device, rows, Staging(buffer := device.allocate(PAGE)))
                buffer.cpu()
                wait_all(gradient.commit(block, encoded))
        HaloSums(exchange, OWNERS, gradient, route).run()
        assert torch.equal(rows_of(device, gradient, route.own), X + 3 * X * HALO[:, None])


def add_up(gpu, folder):
    with mirrored(gpu, folder, 1) as (exchange, _):
        exchange.transport.reduce(x := exchange.device.place(X).add_(1))
        assert torch.equal(x.add_(1).cpu(), 2 * X + 3)


def exchanges(gpu, folder):
    return [
        lambda: add_up(gpu, folder),
        lambda: send_halos(gpu, folder, False),
        lambda: send_halos(gpu, folder, True),
        lambda: return_gradients(gpu, folder, False),
        lambda: return_gradients(gpu, folder, True),
    ]
