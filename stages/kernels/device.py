"""The boundary between schedules and hardware.

A schedule decides which bytes are where and when. A device owns the memory that it computes in. It turns records (bytes
there, see `record_sizes`) into blocks (torch tensors), computes on blocks, and turns them back. Other products are
torch's.

A GPU's calls come from one thread. They return before their work is done, and run in order.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Protocol

from outcrop.stages.kernels.record_sizes import dense_row_bytes

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from outcrop.pipeline.memory.transfers import Buffer, Transfers
    from outcrop.stages.graph.codes import ProductCodes
    from outcrop.stages.graph.tiles import Strip

    Total = float | Tensor  # a number, which a GPU keeps as a float64 scalar so that the host need not wait for it

Form = Literal["float32", "float16", "bfloat16", "packed", "packed bfloat16", "sparse"]


def form_of(packed: bool, half: bool) -> Form:
    return ("packed bfloat16" if half else "packed") if packed else "bfloat16" if half else "float32"


@dataclass(frozen=True)
class Rows:
    """The `count` nodes in [low, high) that belong to a set, which has `first` more before them."""

    bits: Buffer  # uint64: one bit for each node of the graph; empty if the set is all of them
    rank: Buffer  # uint32: for each word, the bits set before it
    first: int
    low: int
    high: int
    count: int


@dataclass(frozen=True)
class SparseRows:
    """Some rows of a CSR. A row's columns ascend."""

    offsets: Buffer  # (nodes + 1,) int64
    first: int  # the entry that the next two start at
    columns: Buffer  # the bytes of int32 and of float32 values
    values: Buffer


@dataclass(frozen=True)
class Dropout:
    """A row draws its mask from `key` and `names[node]` alone."""

    rate: float
    key: int
    names: Buffer


@dataclass(frozen=True)
class Record:
    data: Buffer  # bytes
    rows: Rows
    columns: tuple[int, int]
    form: Form = "float32"
    sparse: SparseRows | None = None  # in that form, in place of `data`

    @property
    def half(self) -> bool:
        return self.form.endswith("bfloat16")

    @property
    def row_words(self) -> int:
        """Return those of each row, or 0 if it is packed."""
        return (
            0 if self.form.startswith("packed") else dense_row_bytes(self.columns[1] - self.columns[0], self.half) // 4
        )


@dataclass(frozen=True)
class Codebook:
    """Turns codes into `width` columns. In a block or a slab, a row's codes pass for float32 values, eight to each."""

    entries: Buffer  # (codes, 16 × span) float32: for each code, its entries side by side
    span: int
    width: int

    @classmethod
    def of(cls, codes: ProductCodes, device: Device) -> Codebook:
        return cls(device.put(codes.entries_by_code()), codes.span, codes.entries.shape[1])

    def part(self, low: int, high: int) -> tuple[int, Codebook]:
        """Return the first column that the values [low, high) stand for, and their own codebook."""
        first = 8 * low * self.span
        return first, Codebook(self.entries[8 * low :], self.span, min(self.width, 8 * high * self.span) - first)


@dataclass(frozen=True)
class Slab:
    """Some columns of an activation, in memory, for those nodes that `where` locates."""

    memory: Buffer  # bytes that hold the records
    where: Buffer  # (nodes,) int64: the row's first word << 16, with low bits for the device's own use; -1 if absent
    columns: int
    packed: bool
    codebook: Codebook | None = None  # where the rows are codes
    half: bool = False
    # On the host, if it has every node in dense rows: node v's is at the word origins[v >> shift] + v × row_words.
    origins: array[int] | None = None
    shift: int = 0

    @property
    def row_words(self) -> int:
        return dense_row_bytes(self.columns, self.half) // 4

    @property
    def width(self) -> int:
        return self.codebook.width if self.codebook else self.columns

    def with_origins(self, placed: Sequence[tuple[int, Rows]], nodes: int, block_rows: int) -> Slab:
        """Add them if its records, one for each block, are dense and have all of the `nodes`."""
        if self.packed or block_rows.bit_count() > 1 or sum(rows.count for _, rows in placed) < nodes:
            return self
        origins = [offset // 4 - rows.low * self.row_words for offset, rows in sorted(placed, key=lambda at: at[1].low)]
        return replace(self, origins=array("q", origins), shift=block_rows.bit_length() - 1)


@dataclass(frozen=True)
class Scaling:
    """An edge from u to v counts `source[u] × weight × target[v]`. Empty vectors stand for ones."""

    source: Buffer
    target: Buffer
    loops: Buffer  # if not empty, each node has one loop of this weight, in place of any in the tiles


@dataclass(frozen=True)
class Attention:
    """An edge's score for a head is leaky(a + b), with a from its source's row and b from the row being summed.

    A source row is [x | a]. Each edge has weight w = exp(score - top) and dropout mask m, and `slope` is leaky's there.
    The sums are [Σ w·m·x | Σ w·m·slope·x, only with `slopes` | Σ w | Σ w·slope | top], where top is the greatest score.
    Transposed, a source row is [x | a | top | d], and d scales the two sums of w.
    """

    heads: int
    width: int  # of x, over all heads
    slopes: bool
    transposed: bool
    loops: bool = True  # each node has one loop, in place of any in the tiles

    @property
    def sums_width(self) -> int:
        return self.width * (1 + self.slopes) + 3 * self.heads


FORWARD, TO_TARGETS, TO_SOURCES = range(3)  # the ways of `QueryAttention`


@dataclass(frozen=True)
class QueryAttention:
    """An edge's score for a head is scale · Σ q·k over its channels; or with a `slope`, scale · Σ a·leaky(q + k).

    A source's row is [k | value], or [k] if that is `shared` as the value. A target's row is [q], and going back
    [q | g | top | d]. Each edge has weight w = exp(score - top), dropout mask m, and e = scale·w·(m·g·value - d).
    With a slope, k and q in the last two sums stand for the slope of leaky at q + k.

        FORWARD       over in-edges     [Σ w·m·value | Σ w | top], where top is the greatest score
        TO_TARGETS    over in-edges     [Σ e·k]
        TO_SOURCES    over out-edges    [Σ e·q | Σ w·m·g]
    """

    heads: int
    keys: int  # the columns of k, and of q, over all heads
    values: int
    shared: bool
    slope: float | None = None
    scale: float = 1.0
    drops_loops: bool = False  # those in the tiles
    adds_loops: bool = False  # one on each node
    way: int = FORWARD

    @property
    def first_value(self) -> int:
        return 0 if self.shared else self.keys

    @property
    def sums_width(self) -> int:
        return (self.values + 2 * self.heads, self.keys, self.keys + self.values)[self.way]

    def arguments(self, first: bool) -> tuple[float, ...]:
        """Return it as both devices' kernels take it, for a slab's `first` strip or a later one."""
        shape = self.way, self.heads, self.keys, self.values, self.first_value
        return self.drops_loops, self.adds_loops and first, *shape, float(self.scale), float(self.slope or 0)


@dataclass(frozen=True)
class Terms:
    """The term of a column is left[src] · right[dst], or if `rectified` relu(left[src] + right[dst]).

    A pair's output k is Σ weight[k] · term, or if `relational` Σ weight[its relation] · term. With no weight, it is
    Σ term. The matrices may be some columns of wider ones.
    """

    left: Tensor
    right: Tensor
    weight: Tensor | None
    rectified: bool
    relational: bool


@dataclass(frozen=True)
class Draw:
    """The bytes of some rows of a `PairGroups`' arrays, and what its negatives are drawn by.

    The nodes that an anchor is not joined to are put in ingest order, turned by a random amount, and cut into as many
    even ranges as there are negatives. One is drawn from each. So they are distinct, each node is as likely as
    any other, and no draw is ever rejected. A range is empty only if there are fewer such nodes than negatives.
    """

    groups: Buffer
    others: Buffer
    known: Buffer
    first: int  # the entries that those two start at
    first_known: int
    tags: int
    nodes: int  # of the other ends' type
    one_type: bool  # the anchor is of that type too, and is never drawn
    key: int
    names: Buffer  # the anchors' ingest rows
    places: Buffer  # the other ends' positions


class Device(Protocol):
    """`nodes` is always what `list_nodes` returned: the node of each row of a block."""

    name: str
    transfers: Transfers

    def peak_bytes(self) -> int:
        """Return the most that has been allocated in memory of its own, if it has such."""

    def allocate(self, count: int) -> Buffer:
        """Return whole pages of bytes."""

    def put(self, array: np.ndarray) -> Buffer:
        """Return an array as the device's kernels take it. The two may be the same memory."""

    def get(self, buffer: Buffer) -> np.ndarray:
        """Return bytes on the host. The two may be the same memory."""

    def place(self, tensor: Tensor) -> Tensor:
        """Return a tensor as the device's products take it. The two may be the same memory."""

    def buffer(self, tensor: Tensor) -> Buffer:
        """Return a tensor of the device's as its kernels take it, in the same memory."""

    def block(self, buffer: Buffer, rows: int, width: int) -> Tensor:
        """Return a float32 block that lives in `buffer`."""

    def keep_row_lists(self, room: int) -> None:
        """From now on, spend up to this many bytes on lists of rows and their spans, so as not to find them again."""

    def list_nodes(self, rows: Rows) -> Buffer:
        """Return the nodes, ascending, as int64."""

    def encode(self, block: Tensor, low: int, high: int, packed: bool, record: Buffer, half: bool = False) -> int:
        """Write columns [low, high) of a block as a record, and return its bytes.

        For a packed record a GPU returns the most that it can take. Its last offset has the size: see `record_sizes`.
        """

    def decode(self, record: Record, nodes: Buffer, block: Tensor) -> None:
        """Fill the record's columns of a block with its rows, and with zeros for nodes that it lacks."""

    def select(self, record: Record, nodes: Buffer, out: Buffer) -> int:
        """Write a record of the same form that has only these of its nodes. Return its bytes, as `encode` does."""

    def product(self, source: Tensor, weight: Tensor, out: Tensor, add: bool) -> None:
        """out is or gains source · weight."""

    def take_rows(self, source: Tensor, places: Tensor) -> Tensor:
        """Return source[places]. The source may be some columns of a block."""

    def add_rows(self, out: Tensor, places: Tensor, rows: Tensor) -> None:
        """out[places[i]] += rows[i], where places may repeat."""

    def dot_by_head(self, left: Tensor, first: int, right: Tensor, channels: int, out: Tensor) -> None:
        """For each column of out, multiply and sum the next `channels` of two blocks; of `left` from column `first` on.

        `right` may be one row for all.
        """

    def weight_gradient(self, gradient: Tensor, source: Tensor, out: Tensor) -> None:
        """out += gradientᵀ · source."""

    def linear_back(
        self, gradient: Tensor, source: Tensor, weight: Tensor, change: Tensor, out: Tensor, add: bool
    ) -> None:
        """change += gradientᵀ · source; out is or gains gradient · weight, at least where the source is not zero."""

    def expand(self, codes: Tensor, codebook: Codebook, out: Tensor) -> None:
        """out = the rows that a block of codes stands for."""

    def sparse_product(self, x: SparseRows, nodes: Buffer, dropout: Dropout, weights: Tensor, out: Tensor) -> None:
        """out = dropout(x[nodes]) · weights."""

    def sparse_gradient(self, x: SparseRows, nodes: Buffer, dropout: Dropout, gradient: Tensor, out: Tensor) -> None:
        """out += dropout(x[nodes])ᵀ · gradient."""

    def locate(self, slab: Slab, placed: Iterable[tuple[int, Rows]]) -> None:
        """Make `slab.where` locate the records that start at these bytes of its memory, and no others."""

    def aggregate(
        self,
        strip: Strip,
        nodes: Buffer,
        slab: Slab,
        scaling: Scaling,
        block: Tensor,
        low: int,
        *,
        loops: bool,
        add: bool,
    ) -> None:
        """Sum the slab's rows along each node's edges in a strip, and with `loops` its loop, from column `low` on.

        The sums are added to the block's rows, or without `add` they replace them.
        """

    def attend(
        self,
        strip: Strip,
        nodes: Buffer,
        slab: Slab,
        attention: Attention,
        own: Tensor,
        dropout: Dropout,
        far_names: Buffer,
        sums: Tensor,
        *,
        first: bool,
    ) -> None:
        """Add a strip's edges to the sums, rescaling them when top rises. The slab is dense, and `own` holds b.

        Added loops go with a slab's `first` strip. A mask comes from both ends' names; the slab's are `far_names`.
        """

    def attend_queries(
        self,
        strip: Strip,
        nodes: Buffer,
        slab: Slab,
        attention: QueryAttention,
        vector: Tensor | None,
        own: Tensor,
        dropout: Dropout,
        far_names: Buffer,
        sums: Tensor,
        *,
        first: bool,
    ) -> None:
        """As `attend`. `vector` is a, if there is a slope, and `own` has the rows of the nodes. Top starts finite."""

    def maximize(self, strip: Strip, nodes: Buffer, slab: Slab, own: Tensor | None, out: Tensor) -> None:
        """Update out = [the greatest source value | how many more sources tie with it, unless it is zero].

        With `own`, go backward: source rows are [share | greatest], and out gains the shares where own is greatest.
        """

    def activate(
        self, source: Tensor, bias: Tensor | None, relu: bool, dropout: Dropout, nodes: Buffer, out: Tensor
    ) -> None:
        """out = dropout(relu(source + bias))."""

    def mask_gradient(self, gradient: Tensor, activation: Tensor, scale: float, out: Tensor) -> None:
        """out = gradient × scale where the activation is not zero, and zero elsewhere."""

    def sum_rows(self, block: Tensor, out: Tensor) -> None:
        """out += the sum of a block's rows."""

    def cross_entropy(self, logits: Tensor, labels: Buffer, nodes: Buffer, scale: float, gradient: Tensor) -> Total:
        """Return the rows' summed loss × scale, and write its gradient."""

    def count_correct(self, logits: Tensor, labels: Buffer, nodes: Buffer) -> Total:
        """Return how many rows have their largest logit at their label, or NaN if a logit is not finite."""

    def score_pairs(self, pairs: Tensor, terms: Terms, scores: Tensor, add: bool) -> None:
        """scores is or gains the outputs of `pairs`, (count, 3) int32. One whose ends are −1 is a gap, and gets −∞."""

    def pairs_back(
        self, pairs: Tensor, terms: Terms, gradient: Tensor, changes: Sequence[Tensor | None], share: int, shares: int
    ) -> None:
        """Add to the gradients of left, right and the weight, as far as those are given. The first two may be one.

        On a CPU, several calls may run at once, each for its `share` of the nodes and its own weight's gradient.
        """

    def place_pairs(self, pairs: Tensor, sources: Buffer, targets: Buffer, out: Tensor) -> None:
        """Copy pairs, with each end looked up in its vector. Gaps stay."""

    def draw_pairs(self, draw: Draw, out: Tensor) -> None:
        """Fill (pairs, 1 + negatives, 3) with each pair and then its negatives, or gaps where there are too few."""
