"""The sizes that steer partitioning. They follow from the graph and `parts` alone, so no budget changes a result."""

from outcrop.pipeline.base.sizes import MIB, ceil_div

EDGE_BALANCE = 1.2  # the most edges that a part should have, over the mean
VOLUME_BITS = 30

BYTES_PER_NODE = 32  # a label, two sizes, an entry of the longest row, and tallies or two masks; or room to sort
BYTES_PER_PART = 24
TRAFFIC_SIDE = 128  # parts whose numbers differ by this share a line of the table of halos

# The coarsest graph is cut in memory: in the bytes that the rounds use for nodes, or in these if they are more.
LEAST_SKETCH_BYTES = 1 * MIB
BYTES_PER_SKETCH_NODE = 128
SKETCH_COPIES = 3  # room for the subgraph being bisected and its coarser versions, in multiples of the sketch
BYTES_PER_SKETCH_ENTRY = 8 * (1 + SKETCH_COPIES)

# The coarse levels, and the sort that makes the next, take no more disk than sorting the graph did, unless it is small.
COARSE_BYTES_PER_ENTRY, SMALL_BYTES_PER_ENTRY, SMALL_BYTES = 12, 40, 32 * MIB


class Limits:
    """`entries` is an upper bound, with each of the `edges` listed at both ends.

    The volume of some nodes is their in-edges, in units of 2^`shift` so that any sum of volumes fits 32 bits.
    """

    def __init__(self, nodes: int, edges: int, entries: int, parts: int) -> None:
        self.nodes, self.entries, self.parts = nodes, entries, parts
        self.largest_part = max(ceil_div(nodes, parts), min(nodes, 11 * nodes // (10 * parts)))
        self.smallest_part = ceil_div(nodes, 2 * parts)  # refinement shrinks no part below this
        self.shift = max(0, edges.bit_length() - VOLUME_BITS)
        self.volume = max(1, edges >> self.shift)
        self.largest_volume = int(EDGE_BALANCE * self.volume / parts) + 1

        allowance = max(LEAST_SKETCH_BYTES, BYTES_PER_NODE * nodes)
        self.sketch_nodes = min(nodes, allowance // 4 // BYTES_PER_SKETCH_NODE)
        self.sketch_entries = min(entries, 3 * allowance // 4 // BYTES_PER_SKETCH_ENTRY)
        self.sketch_bytes = BYTES_PER_SKETCH_NODE * self.sketch_nodes + BYTES_PER_SKETCH_ENTRY * self.sketch_entries

        self.coarse_bytes = max(COARSE_BYTES_PER_ENTRY * entries, min(SMALL_BYTES_PER_ENTRY * entries, SMALL_BYTES))
        self.round_bytes = BYTES_PER_NODE * nodes + BYTES_PER_PART * parts + 8 * min(parts, TRAFFIC_SIDE) ** 2
        self.kept_bytes = 16 * nodes + 4 * entries  # to keep the finest level in memory between rounds
        self.fixed_bytes = max(self.round_bytes, self.sketch_bytes)  # the most that any step holds besides its batches
