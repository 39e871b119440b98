"""Grow subgraphs hop by hop, for a batch of instances together, so that each hop reads a page once for all of them."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from outcrop.pipeline.base.sizes import ceil_div
from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.runtime.sampler import frontiers, hop_kernels
from outcrop.stages.runtime.sampler.functions import compiled, raise_fault
from outcrop.stages.runtime.sampler.hop_kernels import NONE, Draws, Hop
from outcrop.stages.runtime.sampler.page_cache import PageCache
from outcrop.stages.runtime.sampler.sampler_memory import USEFUL_DRAWS
from outcrop.stages.runtime.sampler.settings import Settings

INSTANCE, HOP, NODE, COUNT = range(4)  # the columns of `Drawn.runs`
FIRST_BATCH = 64


class Drawn(NamedTuple):
    """Edges, in runs that share their instance, hop and row: that of `dst`, or with types a row of the `Stack`."""

    runs: np.ndarray  # (runs, 4) int32: those three, and how many
    sources: np.ndarray


class TooManyError(Exception):
    """A batch of several instances has more edges than there is room for."""


class SubgraphSampler:
    """Draws at most `room` edges at a time. An instance is one subgraph."""

    def __init__(self, pages: PageCache, settings: Settings, room: int) -> None:
        self.pages, self.room, self.settings, self.algorithm = pages, room, settings, settings.algorithm()
        self.functions, self._alive = compiled(self.algorithm, settings.name)
        by_vertex = self.functions.vertex_bias and self.algorithm.pooled
        self.biased = bool(settings.weighted or self.functions.edge_bias or by_vertex)

    def in_batches(self, starts: Callable[[int, int], np.ndarray], low: int, high: int) -> Iterator[Drawn]:
        """Yield the edges of instances [low, high), in order. `starts` gives the first nodes of a range of them.

        A batch is sized by the one before, and tried again smaller if it does not fit. A single instance streams.
        """
        key, size = stream(self.settings.seed), FIRST_BATCH
        while low < high:
            if self.is_uniform:
                count, drawn = self._grow_uniformly(key, low, starts(low, min(high, low + min(4 * size, self.room))))
                yield drawn
                low, size = low + count, max(1, count)
                if count:
                    continue
            count = size = min(size, high - low)
            seeds = np.arange(size, dtype=np.int32), starts(low, low + size)
            pieces = self.grow(key, low, *seeds, np.inf if size == 1 else self.room - size)
            try:
                for drawn in pieces if size == 1 else [by_instance(list(pieces))]:
                    count += len(drawn.sources)
                    yield drawn
            except TooManyError:
                size = ceil_div(size, 4)
                continue
            low, size = low + size, max(1, min(16 * size, size * self.room * 3 // (4 * count)))

    def grow(
        self, key: int, first: int, owners: np.ndarray, seeds: np.ndarray, most: float = np.inf
    ) -> Iterator[Drawn]:
        """Yield the edges by hop, edge type and instance. `owners` ascend: each seed's instance, from `first`."""
        seen = np.stack([owners, seeds, np.zeros_like(seeds)], 1)
        settings, marks = self.settings, np.zeros(ceil_div(len(self.pages.rows.offsets), 64), np.uint64)
        sheets, frontier = settings.sheets(len(self.pages.rows.offsets)), seen
        for number, sheet in product(range(1, len(settings.fanouts) + 1), sheets):
            if sheet is sheets[0]:
                frontier = seen[seen[:, 2] == number - 1]
            fanout, held = sheet.fanouts[number - 1], sheet.nodes
            mine = frontier[(held.start <= frontier[:, 1]) & (frontier[:, 1] < held.stop)]
            if not (len(mine) and fanout):
                continue
            owners, nodes = mine[:, 0].copy(), mine[:, 1] + sheet.row_shift
            del mine
            units = (
                np.flatnonzero(np.diff(owners, prepend=-1, append=-1))
                if self.algorithm.pooled
                else np.arange(len(nodes) + 1)
            )
            lists = np.zeros(len(nodes) + 1, np.int64), units, np.zeros(len(units), np.int64), np.zeros(1, np.int64)
            flags = settings.replace, settings.weighted, self.algorithm.pooled
            hop = Hop(self.functions, settings.keys, key, number, fanout, *flags, first, owners, nodes, *lists)
            hop_kernels.count_draws(self.pages.rows, hop, whole := np.empty(len(units) - 1, bool))
            raise_fault(hop.faults[0], settings.name)
            if (most := most - hop.slots[-1]) < 0:
                raise TooManyError
            for unit, low, high in self._pieces(hop.slots, whole):
                draws = self._draw(hop, whole, unit, low, high)
                if number < len(settings.fanouts):
                    more = np.empty((len(seen) + high - low, 3), np.int32)
                    seen = more[: frontiers.add_unseen(seen, owners, draws, number, marks, more)]
                yield _as_runs(hop, draws)

    @property
    def is_uniform(self) -> bool:
        special = any(self.functions), self.settings.weighted, self.algorithm.pooled, self.settings.stack
        return self.pages.resident and not any(special)

    def _grow_uniformly(self, key: int, first: int, starts: np.ndarray) -> tuple[int, Drawn]:
        """Grow an instance from each start until the room is full. Return how many that is, and their edges."""
        size, marks = min(self.room, USEFUL_DRAWS), np.zeros(ceil_div(len(self.pages.rows.offsets), 64), np.uint64)
        runs = np.empty((size, 4), np.int32)
        sources = np.empty(size, np.int32)
        work = marks, np.empty(size, np.int64), np.empty(size + 2, np.int32), runs, sources
        rules = key, first, np.array(self.settings.fanouts), self.settings.replace
        count, used, filled = hop_kernels.grow_uniformly(self.pages.rows, starts, rules, work)
        return count, Drawn(runs[:used], sources[:filled])

    def _pieces(self, slots: np.ndarray, whole: np.ndarray) -> Iterator[tuple[int, int, int]]:
        """Cut the draws into ranges, each with its first unit. Only a unit that takes all its edges is cut."""
        low = 0
        while low < slots[-1]:
            high = min(low + self.room, int(slots[-1]))
            first, last = (np.searchsorted(slots, [low, high], "right") - 1).tolist()
            high = high if last == len(whole) or whole[last] else int(slots[last])
            yield first, low, high
            low = high

    def _draw(self, hop: Hop, whole: np.ndarray, unit: int, low: int, high: int) -> Draws:
        rows, picks = self.pages.rows, np.full(high - low, NONE)
        hop_kernels.draw_evenly(hop, whole, self.biased, unit, low, picks)
        if self.biased:
            last = int(np.searchsorted(hop.slots, high))
            state, lots = np.zeros((last - unit, 4), np.int64), np.full(len(picks), np.inf)
            state[:, hop_kernels.ENTRY] = hop.units[unit:last]
            state[:, hop_kernels.CURSOR] = hop.firsts[hop.units[unit:last]]
            state[whole[unit:last] | (np.diff(hop.slots[unit : last + 1]) == 0), hop_kernels.PASS] = hop_kernels.DONE
            self._serve(hop_kernels.draw_by_bias, hop, unit, low, (state, np.zeros(len(state)), picks, lots))
        entries = np.empty(len(picks), np.int32)
        hop_kernels.find_edges(rows, hop, int(hop.units[unit]), picks, entries)
        draws = entries, np.full(len(picks), NONE, np.int32), np.ones(len(picks), bool)
        self._serve(hop_kernels.read_edges, hop, picks, draws)
        return draws

    def _serve(self, kernel: Any, hop: Hop, *arguments: Any) -> None:
        def advance() -> np.ndarray:
            kernel(self.pages.rows, hop, *arguments, waiting := np.zeros(self.pages.count, np.int64))
            raise_fault(hop.faults[0], self.settings.name)
            return waiting

        self.pages.serve(advance)


def _as_runs(hop: Hop, draws: Draws) -> Drawn:
    entries, sources, _ = draws
    counts = np.zeros(entries[-1] - entries[0] + 1, np.int32)
    kept = frontiers.drop_and_count(entries, sources, counts)
    used = np.flatnonzero(counts)
    runs = np.empty((len(used), 4), np.int32)
    runs[:, INSTANCE], runs[:, NODE] = hop.owners[entries[0] + used] + hop.first_instance, hop.nodes[entries[0] + used]
    runs[:, HOP], runs[:, COUNT] = hop.number, counts[used]
    return Drawn(runs, sources[:kept])


def by_instance(pieces: list[Drawn]) -> Drawn:
    """Join pieces that came in the order of hops, and sort their runs by instance."""
    runs = np.concatenate([np.empty((0, 4), np.int32), *(each.runs for each in pieces)])
    sources = np.concatenate([np.empty(0, np.int32), *(each.sources for each in pieces)])
    order = np.argsort(runs[:, INSTANCE], kind="stable")
    firsts = np.cumsum(runs[:, COUNT], dtype=np.int64) - runs[:, COUNT]
    runs, out = runs.take(order, 0), np.empty_like(sources)
    frontiers.gather_runs(sources, firsts[order], np.ascontiguousarray(runs[:, COUNT]), out)
    return Drawn(runs, out)
