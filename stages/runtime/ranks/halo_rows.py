"""Send the halos of a scan's outputs as its blocks commit, and store those that arrive.

All ranks follow one plan, so they store an activation in the same slabs and form. A halo's rows are picked from the
block's records as they are, packed or not, and the receiver stores them as its record of that block.
"""

from collections.abc import Mapping

import numpy as np

from outcrop.pipeline.base.sizes import PAGE, round_up
from outcrop.pipeline.memory.transfers import Buffer, Transfer
from outcrop.stages.kernels.record_sizes import most_record_bytes
from outcrop.stages.runtime.ranks.rounds import Exchange, Rounds, padded
from outcrop.stages.runtime.scan.ownership import Owners
from outcrop.stages.runtime.scan.routes import Route
from outcrop.stages.runtime.scan.storage import Encoded, Stored, packed_bytes

WORD = 4


def round_bytes(stored: Stored, route: Route, owners: Owners, unit: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each round, the most that the others need of this rank's block, and it of theirs."""

    def most(rows: np.ndarray) -> np.ndarray:
        sizes = (most_record_bytes(rows, high - low, stored.packed, stored.half) for low, high in stored.slabs)  # type: ignore[arg-type]
        return np.where(rows, sum(padded(np.asarray(each), unit) for each in sizes), 0)

    wanted = most(route.wanted_counts(len(owners.cuts) - 1)).sum(0)
    rounds = owners.round_of[route.own], owners.round_of
    return np.bincount(rounds[0], wanted, owners.rounds), np.bincount(
        rounds[1], most(route.halo_counts()), owners.rounds
    )


class HaloSender:
    def __init__(self, exchange: Exchange, owners: Owners, outputs: Mapping[str, tuple[Stored, Route]]) -> None:
        self._device, self._ranks, self._owners, self._outputs = exchange.device, exchange.ranks, owners, outputs
        self._unit = PAGE if any(stored.spills for stored, _ in outputs.values()) else WORD
        self._shape = self._ranks.size, sum(len(stored.slabs) for stored, _ in outputs.values())
        most = np.sum([round_bytes(*each, owners, self._unit) for each in outputs.values()], 0).max(1, initial=0)
        self._rounds = Rounds(exchange, exchange.memory, int(most[0]), int(most[1]), self._unit, self._land)

    def _skip_to(self, number: int) -> None:
        while self._rounds.started < number:
            self._rounds.start(np.zeros(self._shape, np.int64))

    def send(self, block: int, encoded: Mapping[str, Encoded]) -> None:
        """`encoded` lacks the outputs that were computed in their homes."""
        self._skip_to(self._owners.round_of[block])
        device, out, sizes = self._device, self._rounds.next_buffer(), list[int]()
        records = {name: stored.records(block, encoded.get(name)) for name, (stored, _) in self._outputs.items()}
        for rank in range(self._ranks.size):
            for name, (stored, route) in self._outputs.items():
                if not route.rows(rank, block).count:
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
        self._rounds.start(np.array(sizes, np.int64).reshape(self._shape))

    def _land(self, number: int, rank: int, records: Buffer, sizes: list[int]) -> list[Transfer]:
        block, transfers, moves = int(self._owners.block_at[number, rank]), self._device.transfers, []
        for stored, _ in self._outputs.values():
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
        self._skip_to(self._owners.rounds)
        self._rounds.finish()
