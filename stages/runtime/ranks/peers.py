"""What the executor does with the other ranks. For a process that is alone, that is nothing."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from outcrop.pipeline.memory.pool import Pool
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.program.scans import Compiled, Scan
from outcrop.stages.runtime.ranks.halo_rows import HaloSender
from outcrop.stages.runtime.ranks.halo_sums import HaloSums
from outcrop.stages.runtime.ranks.rounds import Exchange
from outcrop.stages.runtime.ranks.transports import Transport
from outcrop.stages.runtime.scan.device_graph import DeviceGraph
from outcrop.stages.runtime.scan.storage import Encoded, Stored

Send = Callable[[int, Mapping[str, Encoded]], None]


class Peers:
    def __init__(self, pool: Pool, graph: DeviceGraph, transport: Transport | None) -> None:
        self._graph, self._ranks = graph, graph.ranks
        self._exchange = transport and Exchange(pool, graph.device, transport, graph.blocking.exchange)

    def meters(self) -> dict[str, float]:
        waited = self._exchange.seconds_waiting if self._exchange else 0.0
        return {"bytes_exchanged": self._ranks.sent, "exchange_wait_seconds": waited}

    @contextmanager
    def sharing(self, compiled: Compiled, scan: Scan, stores: Mapping[str, Stored], run: Run) -> Iterator[Send | None]:
        """Run a scan inside this, and give its pass what it yields. Its outputs and sums are then whole."""
        graph, exchange = self._graph, self._exchange
        if not exchange:
            yield None
            return
        routed = {name: (stores[name], graph.routes[compiled.halos[name]]) for name in compiled.sends(scan)}
        sender = HaloSender(exchange, graph.host.owners[scan.domain], routed) if routed else None
        yield sender.send if sender else None
        if sender:
            sender.finish()
        for name in compiled.returns(scan):
            halo = compiled.halos[name]
            HaloSums(exchange, graph.host.owners[halo.domain], stores[name], graph.routes[halo]).run()
        greatest = sorted(name for op in scan.all_ops for name in op.greatest())
        self._add_up([run.sums[name] for name in scan.completes if name not in greatest])
        split, (hops, domain) = compiled.program.target, scan.rows
        for whole in (run.sums[name] for name in greatest if graph.nodes[domain].row_count(split, hops)):
            # A rank with no rows has no part in a maximum.
            exchange.transport.reduce(
                whole if len(graph.subsets[split, hops, domain]) else whole.fill_(-math.inf), "max"
            )

    def _add_up(self, tensors: Collection[Tensor]) -> None:
        """One collective takes them all. A weight that lies by columns has a gradient that does too."""
        if self._exchange and tensors:
            flat = [(each if each.is_contiguous() else each.T).view(-1) for each in tensors]
            self._exchange.transport.reduce(whole := torch.cat(flat))
            for each, found in zip(flat, whole.split([len(each) for each in flat]), strict=True):
                each.copy_(found)

    def join_gradients(self, run: Run) -> None:
        self._add_up([run.gradients[name] for name in sorted(run.gradients)])

    def join_total(self, run: Run) -> None:
        if exchange := self._exchange:
            total = exchange.device.block(exchange.memory, 0, 1).new_zeros((), dtype=torch.float64).add_(run.total)
            exchange.transport.reduce(total.view(1))
            run.total = total

    def mean_densities(self, measured: Mapping[str, tuple[float, int]]) -> dict[str, float]:
        """Join the densities that the ranks found in so many rows each, so that all cut the next run's slabs alike."""
        names = sorted(measured)
        totals = np.array([(density * rows, rows) for density, rows in map(measured.__getitem__, names)], np.float64)
        if names:
            self._ranks.reduce(totals)
        return {name: total / max(1, rows) for name, (total, rows) in zip(names, totals.tolist(), strict=True)}
