"""What an op is: it reads named activations, writes at most one, and declares the memory that it needs.

A row-wise op is handed one block of rows, and knows nothing of where they came from. An `EdgeOp` also needs the rows of
each node's neighbours, and names the schedule that brings it those.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, Literal

from outcrop.stages.graph.edge_sets import EdgeSet

if TYPE_CHECKING:
    from torch import Tensor

    from outcrop.stages.graph.tiles import Strip
    from outcrop.stages.kernels.device import Slab
    from outcrop.stages.runtime.program.block import Block, Subgraph

# gcn gives a node that has no loop one of weight 1, improved one of weight 2, and symmetric none.
Norm = Literal["gcn", "improved", "symmetric", "mean", "sum"]
ADDED_LOOPS: dict[Norm, float] = {"gcn": 1, "improved": 2}
INDEX_BYTES = 64  # on the host, for each node and each edge of a chunk
EDGE_ARRAY_COPIES = 4  # of a chunk's edge features: in use, read ahead, being read, and their window

ScalingKey = tuple[EdgeSet, Norm, bool]  # names vectors of scales; the last is whether edge weights count
Widths = Callable[[str], int]  # the columns of an activation


@dataclass(frozen=True)
class CpuChunks:
    """The bytes that an op allocates for a chunk on one of a CPU's threads, where it may make fewer tensors."""

    node: int
    edge: int
    widest: int  # of `edge`, the largest tensor, which chunks keep in cache; or 0, if large chunks are quicker


@dataclass(frozen=True)
class ChunkMemory:
    """The bytes that an op allocates from the heap while it is shown a chunk of the graph."""

    node: int
    edge: int
    padded: int  # for each node, times the most edges that any node has
    host_edge: int  # of `edge`, what stays on the host beside a GPU
    hub_edge: int  # for each in-edge of a node that is too large for any wave, and so is gathered on the heap too
    on_cpu: CpuChunks | None


@dataclass(frozen=True)
class Memory:
    """What an op needs besides a block of each input and of its output.

    The planner adds these figures up, and the schedules cut their buffers by them.
    """

    temporaries: int = 0  # float32 values that it allocates for each row of a block
    deferred: tuple[str, ...] = ()  # inputs that it copies to the outbound buffer, to use when the block commits
    # The rest are for an op that reads along edges.
    scaling: ScalingKey | None = None
    partial_sums: tuple[str, ...] = ()  # outputs that spill between passes, if the source takes several
    staged: tuple[str, ...] = ()  # inputs whose records it reads through the inbound buffer by itself
    outbound: int = 0  # outbound buffers that it writes through by itself
    result_row: int = 0  # bytes of the arena for each row of a wave: its running results
    halo_row: int = 0  # bytes of the arena for each row of a wave and of its halo: the gathered copy
    gradient_row: int = 0  # bytes of the arena for each node of the source's type, as far as they fit: its gradient
    edge_row: int = 0  # bytes that it reads for each edge, beside the tiles
    chunk: ChunkMemory | None = None
    wave_hops: int | None = None  # the rows that waves are cut from, if they are not those of its output

    @property
    def in_waves(self) -> bool:
        """Tell whether it works a wave at a time. Its source then passes through the cache, which takes the arena."""
        return bool(self.result_row or self.halo_row)


@dataclass(frozen=True)
class Op:
    inputs: tuple[str, ...]
    output: str | None

    cheap: ClassVar[bool] = False  # quicker to repeat than to store
    exact: ClassVar[bool] = False  # it must see the rows that it was added for, and no more

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.output,) if self.output else ()

    @property
    def changes(self) -> tuple[str, ...]:
        """Name the inputs that it changes in place. They are parts of tables, and it must be added for all rows."""
        return ()

    def memory(self, width: Widths) -> Memory:
        return Memory()

    def sums(self) -> dict[str, tuple[int, ...]]:
        """Name, with their shapes, the float64 sums over all rows that it adds to and that later ops read."""
        return {}

    def greatest(self) -> tuple[str, ...]:
        """Name those of its `sums` that are the greatest of what the blocks found, and not the sum."""
        return ()

    def gradients(self) -> tuple[str, ...]:
        """Name the weights whose gradient it adds to."""
        return ()

    def precise_inputs(self) -> tuple[str, ...]:
        """Name the inputs that must never be rounded to bfloat16."""
        return ()

    def run(self, block: Block) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class EdgeOp(Op):
    """Reads its first input, the source, along edges, and any others at its own rows."""

    layer: str = field(kw_only=True)  # as a plan names it
    edges: EdgeSet = field(default=EdgeSet(), kw_only=True)
    transposed: bool = field(default=False, kw_only=True)
    weighted: bool = field(default=False, kw_only=True)  # it reads the edges' weights, if they have any

    schedule: ClassVar[str]  # a key of the executor's schedules
    # It computes a block at a time, straight from the source's records. Row-wise ops can then follow on that block.
    blockwise: ClassVar[bool] = True

    @property
    def own(self) -> int:
        """Return the node type of the rows whose edges it goes through."""
        return self.edges.ends(self.transposed)[0]

    @property
    def far(self) -> int:
        """Return that of its source."""
        return self.edges.ends(self.transposed)[1]

    @property
    def domain(self) -> int:
        """Return that of its output."""
        return self.own


@dataclass(frozen=True)
class Aggregate(EdgeOp):
    """output = Â · input, or Âᵀ · input, where Â is the adjacency indexed [dst, src] and normalised as `norm` says."""

    norm: Norm
    coded: bool = False  # the input is codes, and the output sums the rows that they stand for

    schedule = "slab"

    def memory(self, width: Widths) -> Memory:
        return Memory(scaling=(self.edges, self.norm, self.weighted), partial_sums=(self.output or "",))

    def precise_inputs(self) -> tuple[str, ...]:
        return self.inputs * self.coded


@dataclass(frozen=True)
class Reduce(EdgeOp):
    """A fused kernel that needs whole source rows, and takes a row's edges in any number of pieces."""

    schedule = "regather, fused"

    def memory(self, width: Widths) -> Memory:
        return Memory(result_row=4 * width(self.output or ""))

    def precise_inputs(self) -> tuple[str, ...]:
        return self.inputs[:1]

    def begin(self, out: Tensor) -> None:
        """Set the running results to those of a row that has no edge."""
        raise NotImplementedError

    def add(self, block: Block, strip: Strip, slab: Slab, first: bool) -> None:
        """Take in those edges of a strip whose source is in `slab`. For each slab, one strip is the `first`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Regather(EdgeOp):
    """Any one-hop function. It is shown some rows at a time, each with all of its in-edges and their sources.

    If it is `transposed`, those are its out-edges and their targets, forward and backward alike. Any second input is
    read at those rows themselves. Between two node types that is the only way to them, as the source has none.
    """

    hops: int  # of those rows
    node_bytes: int  # that `apply` allocates for each node and each edge that it is shown
    edge_bytes: int
    padded_bytes: int = 0  # see `ChunkMemory`
    edge_arrays: tuple[str, ...] = ()  # those that it reads, of `edge_features` and `edge_types`
    edge_words: int = 0  # their columns together
    backward: bool = False  # any output is its source's gradient
    # With this, threads may apply it side by side. It then names its `gradients`, and adds to a subgraph's `in_turn`.
    on_cpu: CpuChunks | None = field(default=None, kw_only=True)

    schedule = "regather"
    blockwise = False

    @property
    def scatters(self) -> bool:
        return self.backward and self.output is not None

    @property
    def domain(self) -> int:
        return self.far if self.scatters else self.own

    def memory(self, width: Widths) -> Memory:
        row, on_host = 4 * width(self.inputs[0]), INDEX_BYTES + EDGE_ARRAY_COPIES * 4 * self.edge_words
        node, edge = self.node_bytes + INDEX_BYTES, self.edge_bytes + on_host
        on_cpu = self.on_cpu and replace(
            self.on_cpu, node=self.on_cpu.node + INDEX_BYTES, edge=self.on_cpu.edge + on_host
        )
        hub_edge = max(edge, on_cpu.edge if on_cpu else 0) + self.padded_bytes + 2 * row + INDEX_BYTES
        return Memory(
            temporaries=row // 4,
            staged=self.inputs[:1],
            outbound=2,
            halo_row=row * (1 + self.scatters),
            gradient_row=row * self.scatters,
            edge_row=4 * self.edge_words,
            chunk=ChunkMemory(node, edge, self.padded_bytes, on_host, hub_edge, on_cpu),
            wave_hops=self.hops,
        )

    def apply(self, block: Block, subgraph: Subgraph, given: Tensor | None) -> Tensor | None:
        """Return the output for the subgraph's own nodes; or if it scatters, add to the subgraph's `gradients`.

        `given` has those nodes' rows of the second input.
        """
        raise NotImplementedError
