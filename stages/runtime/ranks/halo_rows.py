"""Send the halos of a scan's outputs as its blocks commit, and store those that arrive.

All ranks follow one plan, so they store an activation in the same slabs and form. A halo's rows are picked from the
block's records as they are, packed or not, and the receiver stores them as its record of that block.
"""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np

from outcrop.pipeline.base.sizes import PAGE, round_up
from outcrop.pipeline.memory.transfers import Buffer, Transfer
from outcrop.stages.kernels.device import Record
from outcrop.stages.kernels.record_sizes import WORD, most_record_bytes
from outcrop.stages.runtime.ranks.rounds import Exchange, Rounds
from outcrop.stages.runtime.scan.ownership import Owners
from outcrop.stages.runtime.scan.routes import Route
from outcrop.stages.runtime.scan.storage import Encoded, Stored, packed_bytes

LEAST_ROUNDS, ROUNDS_UNDER_WAY = 8, 3  # that grouping turns leaves, so that they still overlap the scan


def turn_bytes(stored: Stored, route: Route, owners: Owners, unit: int) -> np.ndarray:
    """Return (turns, ranks + 1): the most that each rank needs of this one's block, and last this one of theirs."""

    def most(rows: Any) -> np.ndarray:
        sizes = (most_record_bytes(rows, high - low, stored.packed, stored.half) for low, high in stored.slabs)
        return np.where(rows, sum(round_up(each, unit) for each in sizes), 0)

    table = np.zeros((owners.turns, len(owners.cuts)), np.int64)
    table[owners.turn_of[route.own], :-1] = most(route.wanted_counts(len(owners.cuts) - 1)).T
    np.add.at(table[:, -1], owners.turn_of, most(route.halo_counts()))
    return table


def most_out_and_in(table: np.ndarray) -> tuple[int, int]:
    return int(table[:, :-1].sum(1).max(initial=0)), int(table[:, -1].max(initial=0))


class HaloSender:
    """A round costs about a millisecond whatever its size, so one takes several turns of small records.

    That needs each rank's place in the buffer beforehand, which is known only if no record is packed.
    """

    def __init__(self, exchange: Exchange, owners: Owners, outputs: Mapping[str, tuple[Stored, Route]]) -> None:
        self._device, self._ranks, self._owners, self._outputs = exchange.device, exchange.ranks, owners, outputs
        self._unit = PAGE if any(stored.spills for stored, _ in outputs.values()) else WORD
        self._records = sum(len(stored.slabs) for stored, _ in outputs.values())  # of a block
        table = np.sum([turn_bytes(*each, owners, self._unit) for each in outputs.values()], 0)
        dense, self._turns = not any(stored.packed for stored, _ in outputs.values()), 1
        if dense and owners.turns >= 2 * LEAST_ROUNDS:
            self._ranks.reduce(most := np.array(most_out_and_in(table)), "max")
            fitting = len(exchange.memory) // ROUNDS_UNDER_WAY // (int(most.sum()) + 2 * PAGE)
            self._turns = max(1, min(fitting, owners.turns // LEAST_ROUNDS))
        table = np.add.reduceat(table, np.arange(0, owners.turns, self._turns))
        self._starts = (np.cumsum(table, 1) - table)[:, :-1] * dense
        self._rounds = Rounds(exchange, exchange.memory, *most_out_and_in(table), self._unit, self._land)
        self._begin()

    def _begin(self) -> None:
        self._sizes = np.zeros((self._ranks.size, self._turns, self._records), np.int64)
        self._ends = self._starts[self._rounds.started : self._rounds.started + 1].reshape(-1).tolist()

    def _start_up_to(self, number: int) -> None:
        while self._rounds.started < number:
            self._rounds.start(self._sizes.reshape(self._ranks.size, -1))
            self._begin()

    def send(self, block: int, encoded: Mapping[str, Encoded]) -> None:
        """`encoded` lacks the outputs that were computed in their homes."""
        turn = self._owners.turn_of.item(block)
        self._start_up_to(turn // self._turns)
        out, end = self._rounds.next_buffer(), 0
        records = {name: stored.records(block, encoded.get(name)) for name, (stored, _) in self._outputs.items()}
        for rank in range(self._ranks.size):
            sizes = self._pick(records, rank, block, out[(end := max(end, self._ends[rank])) :])
            self._sizes[rank, turn % self._turns] = sizes
            self._ends[rank] = end = end + sum(round_up(size, self._unit) for size in sizes)
        self._start_up_to((turn + 1) // self._turns)

    def _pick(self, records: Mapping[str, list[Record]], rank: int, block: int, out: Buffer) -> list[int]:
        """Write the rows that a rank needs of a block's records, and return their sizes."""
        device, sizes = self._device, list[int]()
        for name, (stored, route) in self._outputs.items():
            if rank == self._ranks.rank or not route.rows(rank, block).count:
                sizes += [0] * len(stored.slabs)
                continue
            nodes = route.nodes(device, rank, block)
            for record in records[name]:
                size = device.select(record, nodes, out)
                if stored.packed:
                    with device.transfers.after(device.transfers.queued()):
                        size = packed_bytes(device.transfers, out, len(nodes))
                sizes.append(size)
                out = out[round_up(size, self._unit) :]
        return sizes

    def _land(self, number: int, rank: int, records: Buffer, sizes: list[int]) -> list[Transfer]:
        blocks = self._owners.block_at[number * self._turns :][: self._turns, rank].tolist()
        transfers, moves = self._device.transfers, []
        for block, (stored, _) in product(blocks, self._outputs.values()):
            own, sizes = sizes[: len(stored.slabs)], sizes[len(stored.slabs) :]
            length = sum(round_up(size, self._unit) for size in own)
            if length:
                with transfers.after(transfers.queued()):
                    home = stored.home(block)
                    if home is None:
                        moves += stored.commit(block, Encoded(records[:length], own))
                    else:
                        moves += transfers.copy(records[: len(home)], home)
            records = records[length:]
        return moves

    def finish(self) -> None:
        """Call it once the scan has ended, whether or not this rank had any block in it."""
        self._start_up_to(len(self._starts))
        self._rounds.finish()
