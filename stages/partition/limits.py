"""The sizes that steer partitioning. They follow from the graph and `parts` alone, so no budget changes a result."""

from outcrop.pipeline.base.sizes import MIB, ceil_div

BYTES_PER_NODE = 32  # a label, a size, an entry of the longest row, and tallies or two masks; or room to sort by label
BYTES_PER_PART = 24
TRAFFIC_SIDE = 128  # parts whose numbers differ by this share a line of the table of halos

# The coarsest graph is cut in memory: in the bytes that the rounds use for nodes, or in these if they are more.
LEAST_SKETCH_BYTES = 1 * MIB
BYTES_PER_SKETCH_NODE = 128
SKETCH_COPIES = 3  # room for the subgraph being bisected and its coarser versions, in multiples of the sketch
BYTES_PER_SKETCH_ENTRY = 8 * (1 + SKETCH_COPIES)


class Limits:
    """`entries` is an upper bound, with each edge listed at both ends."""

    def __init__(self, nodes: int, entries: int, parts: int) -> None:
        self.nodes, self.entries, self.parts = nodes, entries, parts
        self.largest_part = max(ceil_div(nodes, parts), min(nodes, 11 * nodes // (10 * parts)))
        self.smallest_part = ceil_div(nodes, 2 * parts)  # refinement shrinks no part below this

        allowance = max(LEAST_SKETCH_BYTES, BYTES_PER_NODE * nodes)
        self.sketch_nodes = min(nodes, allowance // 4 // BYTES_PER_SKETCH_NODE)
        self.sketch_entries = min(entries, 3 * allowance // 4 // BYTES_PER_SKETCH_ENTRY)
        self.sketch_bytes = BYTES_PER_SKETCH_NODE * self.sketch_nodes + BYTES_PER_SKETCH_ENTRY * self.sketch_entries

        self.round_bytes = BYTES_PER_NODE * nodes + BYTES_PER_PART * parts + 8 * min(parts, TRAFFIC_SIDE) ** 2
        self.kept_bytes = 16 * nodes + 4 * entries  # to keep the finest level in memory between rounds
        self.fixed_bytes = max(self.round_bytes, self.sketch_bytes)  # the most that any step holds besides its batches
