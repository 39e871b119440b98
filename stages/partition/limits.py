"""The sizes that steer partitioning. They follow from the graph and `parts` alone, so no budget changes a result."""

from dataclasses import dataclass

from outcrop.pipeline.base.sizes import MIB, ceil_div

BYTES_PER_NODE = 32  # a label, a size, an entry of the longest row, and tallies or two masks; or room to sort by label
BYTES_PER_PART = 24
TRAFFIC_SIDE = 128  # parts whose numbers differ by this share a line of the table of halos

# The coarsest graph is cut in memory: in the bytes that the rounds use for nodes, or in these if they are more.
LEAST_SKETCH_BYTES = 1 * MIB
BYTES_PER_SKETCH_NODE = 128
SKETCH_COPIES = 3  # room for the subgraph being bisected and its coarser versions, in multiples of the sketch
BYTES_PER_SKETCH_ENTRY = 8 * (1 + SKETCH_COPIES)


@dataclass(frozen=True)
class Limits:
    nodes: int
    entries: int  # at most, with each edge listed at both ends
    parts: int

    @property
    def largest_part(self) -> int:
        return max(ceil_div(self.nodes, self.parts), min(self.nodes, 11 * self.nodes // (10 * self.parts)))

    @property
    def smallest_part(self) -> int:
        """Return the size below which refinement shrinks no part."""
        return ceil_div(self.nodes, 2 * self.parts)

    @property
    def _sketch_allowance(self) -> int:
        return max(LEAST_SKETCH_BYTES, BYTES_PER_NODE * self.nodes)

    @property
    def sketch_nodes(self) -> int:
        return min(self.nodes, self._sketch_allowance // 4 // BYTES_PER_SKETCH_NODE)

    @property
    def sketch_entries(self) -> int:
        return min(self.entries, 3 * self._sketch_allowance // 4 // BYTES_PER_SKETCH_ENTRY)

    @property
    def sketch_bytes(self) -> int:
        return BYTES_PER_SKETCH_NODE * self.sketch_nodes + BYTES_PER_SKETCH_ENTRY * self.sketch_entries

    @property
    def round_bytes(self) -> int:
        return BYTES_PER_NODE * self.nodes + BYTES_PER_PART * self.parts + 8 * min(self.parts, TRAFFIC_SIDE) ** 2

    @property
    def kept_bytes(self) -> int:
        """Return the bytes that keep the finest level in memory between rounds."""
        return 16 * self.nodes + 4 * self.entries

    @property
    def fixed_bytes(self) -> int:
        """Return the most that any step holds besides its batches."""
        return max(self.round_bytes, self.sketch_bytes)
