"""Divide the ring's bytes for one scan.

The planner sizes the ring for the scan that needs most. Every other scan uses its spare bytes to read further ahead,
and on a GPU to aggregate several blocks in one launch.
"""

from dataclasses import dataclass, replace

MOST_SLOTS, MOST_OUTBOUND = 8, 3


@dataclass(frozen=True)
class BlockBytes:
    """What one block of a scan takes, in whole pages."""

    workspace: int
    inbound: int
    strip: int
    outbound: int
    aggregated: int = 0  # its rows of the aggregation's output, if a group of blocks may be aggregated at once


@dataclass(frozen=True)
class RingCounts:
    workspaces: int = 1
    slots: int = 1
    outbound: int = 1
    group: int = 1  # the blocks that one launch aggregates

    def group_bytes(self, block: BlockBytes) -> int:
        return self.group * block.aggregated * (self.group > 1)

    def bytes(self, block: BlockBytes) -> int:
        slots = self.slots * (block.inbound + self.group * block.strip)
        return self.workspaces * block.workspace + slots + self.outbound * block.outbound + self.group_bytes(block)


def fill_cpu_ring(ring: int, block: BlockBytes, threads: int, most_slots: int) -> RingCounts:
    """Return the counts for a CPU's scan, in which each slot has an outbound buffer."""
    choices = (RingCounts(threads, slots, slots) for slots in range(most_slots, 0, -1))
    return next(each for each in choices if each.bytes(block) <= ring)


def fill_gpu_ring(ring: int, block: BlockBytes, most_group: int) -> RingCounts:
    """Return the counts for a GPU's scan, raising each in the order of its worth while the ring has room."""
    counts = RingCounts()
    assert counts.bytes(block) <= ring, "the ring is sized for the largest records"
    for name, most in (
        ("slots", 2),
        ("group", most_group if block.aggregated else 1),
        ("outbound", 2),
        ("slots", MOST_SLOTS if block.inbound or block.strip else 2),
        ("outbound", MOST_OUTBOUND),
    ):
        for count in range(getattr(counts, name) + 1, most + 1):
            if (more := replace(counts, **{name: count})).bytes(block) <= ring:
                counts = more
    return counts
