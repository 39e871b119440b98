"""The pair op: score pairs of nodes from two activations, and find the gradients of both.

A score is a sum over columns. So the schedule holds some columns of every node's rows, and streams the pairs past them
a chunk at a time. Nothing has a row of the activations' width for each pair.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from outcrop.pipeline.base.sizes import PAGE, ceil_div, round_up
from outcrop.stages.runtime.program.op import Memory, Op

SCORES, SCORE_GRADIENTS = "scores", "gradient of the scores"  # what a head reads and writes, with a row for each pair
MOST_PAIR_SLABS, LEAST_PAIR_COLUMNS = 16, 4
PAIRS_PER_ROW, MOST_CHUNK = 64, 1 << 22  # a chunk has so many pairs for each row that the threads compute at once
PAIRS_PER_GROUP = 8  # a chunk of drawn pairs ends early if its groups are smaller
CHUNKS_PER_RANK = 4  # at least, so that several ranks get nearly even shares
SORTING_VALUES = 12  # for each pair, as a GPU sorts a chunk


class Decoder(Protocol):
    """score[k] = bias[row] + Σ weight[row] · term, where `row` is the pair's relation if there are such, and else k."""

    @property
    def rectified(self) -> bool: ...
    @property
    def relations(self) -> int: ...
    @property
    def outputs(self) -> int: ...
    @property
    def weight(self) -> str | None: ...
    @property
    def bias(self) -> str | None: ...


@dataclass(frozen=True)
class PairShape:
    """The most that a run's pairs under `name` may be."""

    name: str
    count: int
    group: int = 1  # consecutive pairs that a head must see together, such as a positive and its negatives
    targets: int = 0  # the columns of their TARGETS
    known: int = 0  # if all but the first of a group are drawn: the entries that say which nodes must not be
    nodes: int = 0  # that they are drawn from
    anchors: int = 0  # groups that they are drawn in
    lasting: bool = True  # every run has the same source, so its arrays may stay in memory

    @property
    def nbytes(self) -> int:
        if not self.known:
            return (12 + 4 * self.targets) * self.count + 4 * PAGE
        return 4 * (self.count // self.group + self.known) + 32 * self.anchors + 4 * PAGE

    def most_groups(self, chunk: int) -> int:
        return ceil_div(chunk, PAIRS_PER_GROUP)

    def most_known(self, chunk: int) -> int:
        return min(self.known, max(2 * chunk, self.nodes))

    def staging_bytes(self, chunk: int) -> int:
        """Return the most that is read for a chunk."""
        if not self.known:
            return round_up((12 + 4 * self.targets) * chunk) + 4 * PAGE
        return round_up(4 * (chunk // self.group + self.most_known(chunk)) + 32 * self.most_groups(chunk)) + 7 * PAGE


@dataclass(frozen=True)
class ScorePairs(Op):
    """The inputs are the rows of `src` and of `dst`, or one activation for both.

    `head` is a row-wise op that turns SCORES, with any TARGETS, into SCORE_GRADIENTS. With no head, they go to the
    receiver of the pairs' name, side by side. A head that does not read SCORES spares computing them.
    """

    decoder: Decoder
    pairs: PairShape
    head: Op | None = None
    input_gradients: tuple[str, ...] = ()  # the gradient of each input, if there is a head
    trained: tuple[str, ...] = ()  # those of the decoder's weights that it adds to the gradients of

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.input_gradients

    def _head_memory(self) -> Memory:
        outputs = self.decoder.outputs
        return self.head.memory(lambda _: outputs) if self.head else Memory(2 * (outputs + self.pairs.targets))

    def chunk(self, rows: int, ranks: int = 1) -> int:
        """Return the pairs in a chunk, where the threads together compute so many rows at a time."""
        wanted = min(rows * PAIRS_PER_ROW // ceil_div(self._head_memory().temporaries + 1, 8), MOST_CHUNK)
        share = self.pairs.count if ranks == 1 else ceil_div(self.pairs.count, CHUNKS_PER_RANK * ranks)
        return round_up(max(1, min(wanted, share)), self.pairs.group)

    def score_bytes(self, chunk: int) -> int:
        return round_up(4 * chunk * self.decoder.outputs)

    def spills_draws(self, on_gpu: bool) -> bool:
        """Tell whether later passes read the negatives that the first has drawn."""
        return bool(self.pairs.known and not on_gpu)

    def buffer_bytes(self, chunk: int, on_gpu: bool) -> tuple[int, int, int]:
        """Return those of a slot, of the workspace and of an outbound buffer."""
        scores, pairs = self.score_bytes(chunk), round_up(12 * chunk)
        drawn = pairs * self.spills_draws(on_gpu)
        return max(self.pairs.staging_bytes(chunk), drawn) + scores, pairs + 2 * scores, drawn + scores

    def ring_bytes(self, chunk: int, on_gpu: bool) -> int:
        slot, workspace, outbound = self.buffer_bytes(chunk, on_gpu)
        return 2 * slot + workspace + 2 * outbound

    def heap_bytes(self, chunk: int, width: int, threads: int, on_gpu: bool) -> int:
        sorting = (SORTING_VALUES + width // 256) * on_gpu * bool(self.head)
        shares = threads * width * max(self.decoder.relations, self.decoder.outputs) * bool(self.trained)
        return 4 * (chunk * max(self._head_memory().temporaries + 1, sorting) + shares)

    def host_bytes(self, chunk: int) -> int:
        """Return what the host takes beside a GPU: to cut groups into chunks, or to receive the scores."""
        return 8 * chunk * (1 if self.head else self.decoder.outputs + self.pairs.targets)


def least_columns(width: int) -> int:
    """Return those of the narrowest slab. Each takes pages of its own in a spill, so there cannot be many."""
    return min(width, round_up(ceil_div(width, MOST_PAIR_SLABS), LEAST_PAIR_COLUMNS))


def pair_slab_bytes(rows: list[int], columns: int) -> int:
    """Return the arena for so many columns of matrices that have these numbers of rows."""
    return sum(round_up(4 * each * columns) for each in rows)


def cut_pair_slabs(rows: list[int], width: int, arena: int) -> list[tuple[int, int]]:
    """Cut columns into the fewest even slabs that fit the arena. Wide ones are whole cache lines."""
    for count in range(1, MOST_PAIR_SLABS + 1):
        columns = ceil_div(width, count)
        columns = max(least_columns(width), min(width, round_up(columns, 16 if columns > 8 else LEAST_PAIR_COLUMNS)))
        if pair_slab_bytes(rows, columns) <= arena:
            break
    else:
        columns = least_columns(width)
    return [(low, min(low + columns, width)) for low in range(0, width, columns)]
