"""Prepare the negatives that training draws or is given, and the fixed ones that held-out pairs are scored against."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.stage import InputError, Result
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.facts import SPLITS, GraphFacts, PairFacts
from outcrop.stages.graph.jit.rng import draws, stream
from outcrop.stages.graph.node_types import end_types
from outcrop.stages.graph.pair_groups import (
    FIRST,
    KNOWN_HIGH,
    KNOWN_LOW,
    PairGroups,
    PairIndex,
    Turn,
    from_both_ends,
    from_source,
    group_pairs,
    index_pairs,
    ranked_from,
)
from outcrop.stages.nn.links.objective import BYTES_PER_DRAW, drawing_bytes
from outcrop.stages.runtime.scan.pair_sources import NEGATIVES, DrawnPairs, ListedPairs

NEARLY_COMPLETE = 0.9


def _from_either_end(batch: np.ndarray, first: int) -> np.ndarray:
    """Keep one end of each triple for its negatives, by a coin."""
    names = (batch[:, 0].astype(np.int64) << 31 | batch[:, 1]) ^ batch[:, 2].astype(np.int64) << 47
    turned, coins = from_source(batch), draws(stream(NEGATIVES), names) >> np.uint64(63) > 0
    turned[coins] = turned[coins][:, [1, 0, 2]] + np.array([0, 0, 1], np.int32)
    return turned


def _from_any_node(key: int, nodes: int, batch: np.ndarray, first: int) -> np.ndarray:
    """Give each pair a drawn src in place of its own."""
    turned = from_source(batch)
    turned[:, 0] = draws(key, np.arange(first, first + len(batch))) % np.uint64(nodes)
    return turned


def _too_dense(what: str) -> InputError:
    return InputError(
        f"the graph is too dense to draw {what} from: most nodes are joined to all others. Keep only the edges that "
        "matter, such as the high ratings, or predict their values with `level: edge`."
    )


@dataclass
class Negatives:
    """For one graph. It sorts the pairs by tasks, so use it before a session takes the budget."""

    tasks: Tasks
    graph: Result
    pairs: PairFacts
    lists: dict[str, DiskArray]  # by split

    def __post_init__(self) -> None:
        link = GraphFacts(**self.graph.facts).links[self.pairs.link]
        self._types = end_types(self.graph, link.ends)
        self._nodes, self._one_type = self._types[1].facts["nodes"], link.source == link.target

    def _index(
        self, label: str, lists: Sequence[DiskArray], turn: Turn, distinct: bool, placed: bool = False
    ) -> PairIndex:
        given = self.tasks, label, self.graph, self.pairs, lists, turn
        return index_pairs(*given, distinct=distinct, by_position=(placed, False))

    def _known(self, label: str, splits: Sequence[str], placed: bool = False) -> PairIndex:
        lists = [self.lists[split] for split in splits if split in self.lists]
        return self._index(label, lists, partial(from_both_ends, self.pairs), True, placed)

    @cached_property
    def _all_known(self) -> PairIndex:
        return self._known("known pairs", list(SPLITS))

    @cached_property
    def _training_known(self) -> PairIndex:
        return self._known("training edges", ["train"])

    def drawn(self, count: int, placed: bool = True) -> DrawnPairs:
        """Return the training pairs, each with so many negatives. Unless they are `placed`, they are for `on_host`.

        A held-out pair may be drawn: sparing those would tell the model which they are.
        """
        turn = _from_either_end if self.pairs.relations else from_source
        wanted = self._index("training pairs", [self.lists["train"]], turn, False, placed)
        known = self._known("training edges by position", ["train"], True) if placed else self._training_known
        groups = group_pairs(self.tasks, "training pairs", self.pairs, wanted, known)
        self._check_free("non-edges", groups)
        if self._density > NEARLY_COMPLETE:  # the held-out pairs may be all that is left to draw
            by_row = self._index("training pairs by row", [self.lists["train"]], turn, False)
            beside_all = group_pairs(self.tasks, "training pairs by row", self.pairs, by_row, self._all_known)
            self._check_free("unknown pairs", beside_all)
        return DrawnPairs("train", groups, count, self._nodes)

    @property
    def _density(self) -> float:
        """Return the share of all possible pairs that are listed in some split. Repeats can take it past 1."""
        possible = self._types[0].facts["nodes"] * (self._nodes - self._one_type) * max(1, self.pairs.relations)
        return float(sum(map(len, self.lists.values())) * (1 + self.pairs.undirected) / max(1, possible))

    def _check_free(self, label: str, groups: PairGroups) -> None:
        count_full = partial(_count_full, groups, self._nodes - self._one_type)
        full = self.tasks.run_one(f"counting {label}", count_full, useful=4 * groups.groups.nbytes)
        if 2 * full > len(groups.others):
            raise _too_dense("negatives")

    def listed(self, negatives: DiskArray, source: str, grouped: bool) -> ListedPairs:
        """Return the training pairs with some negatives, which come first; or if `grouped`, each after its pair."""
        positives, tasks = self.lists["train"], self.tasks
        if not len(negatives):
            raise InputError(f"{source} has no rows. List some negatives, or give `negatives` a number.")
        if grouped and len(negatives) % len(positives):
            raise InputError(
                f"{source} has {len(negatives):,} rows, and this `loss` needs as many negatives for each of the "
                f"{len(positives):,} training pairs. List them in the order of the table that `split_edges` writes."
            )
        given = self._index("negatives", [negatives], from_source, True)
        find = partial(_first_common, given, self._training_known, self._nodes)
        if (found := tasks.run_one("checking negatives", find, useful=256 * len(negatives))) >= 0:
            key, other = divmod(found, self._nodes)
            rows = key // self.pairs.tags, other
            src, dst = (each.cold("ids").item(row) for each, row in zip(self._types, rows, strict=True))
            raise InputError(f"{source} lists ({src}, {dst}), which is a training edge and no negative. Remove it.")
        if not grouped:
            return ListedPairs("train", [negatives, positives])
        mixed = partial(_interleave, positives, negatives, tasks.scratch)
        rows_each = 1 + len(negatives) // len(positives)
        pairs = tasks.run_one("matching negatives", mixed, fixed=48 * rows_each, useful=8 * negatives.nbytes)
        return ListedPairs("train", [pairs], rows_each)

    def _fixed(self, split: str, turn: Turn, count: int, distinct: bool, alone: bool) -> list[DiskArray]:
        wanted = self._index(f"{split} pairs", [self.lists[split]], turn, distinct)
        groups = group_pairs(self.tasks, f"{split} pairs", self.pairs, wanted, self._all_known)
        draw = partial(_draw_once, groups, count, self._nodes, self._one_type, SPLITS[split], alone, self.tasks.scratch)
        fixed = drawing_bytes(self._nodes, count)
        useful = 2 * BYTES_PER_DRAW * len(groups.others) * (1 + count)
        return self.tasks.run_one(f"drawing for {split}", draw, fixed=fixed, useful=useful)

    def non_edges(self, split: str) -> DiskArray:
        """Return as many pairs as a split has, drawn evenly from those that are no edge. No seed changes them."""
        turn = partial(_from_any_node, stream(SPLITS[split]), self._types[0].facts["nodes"])
        negatives, _ = self._fixed(split, turn, 1, False, alone=True)
        if 2 * len(negatives) < len(self.lists[split]):
            raise _too_dense(f"non-edges for the {split} score")
        return negatives

    def candidates(self, split: str, count: int, by_source: bool) -> ListedPairs:
        """Return each held-out pair, followed by those that it is ranked among. TARGETS weigh each source alike."""
        pairs, weights = self._fixed(split, ranked_from(self.pairs, by_source), count, by_source, alone=False)
        return ListedPairs(split, [pairs], 1 + count, weights if by_source else None)


def _count_full(pairs: PairGroups, most: int, room: int) -> int:
    """Count the pairs whose anchor is joined to so many nodes."""
    total = 0
    for low, high in ranges(0, len(pairs.groups) - 1, room // 128):
        groups = pairs.groups.read(low, high + 1)
        total += int(np.diff(groups[:, FIRST])[groups[:-1, KNOWN_HIGH] - groups[:-1, KNOWN_LOW] >= most].sum())
    return total


def _spans(rows: DiskArray, size: int) -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
    """Cut the entries of an index or of groups into ranges. Yield each with its rows, and their entries in it."""
    for first, last in ranges(0, len(rows) - 1, size):
        window = rows.read(first, last + 1)
        for low, high in ranges(int(window[0, FIRST]), int(window[-1, FIRST]), size):
            yield low, high, window, np.diff(window[:, FIRST].clip(low, high))


def _keys(index: PairIndex, width: int, size: int) -> Iterator[np.ndarray]:
    for low, high, rows, counts in _spans(index.rows, size):
        yield np.repeat(rows[:-1, 0], counts) * width + index.others.read(low, high)


def _first_common(left: PairIndex, right: PairIndex, width: int, room: int) -> int:
    """Return the key × width + other end of an entry that both have, or −1."""
    streams = [_keys(each, width, room // 256) for each in (left, right)]
    heads = [next(each, None) for each in streams]
    while heads[0] is not None and heads[1] is not None:
        if len(common := np.intersect1d(heads[0], heads[1], assume_unique=True)):
            return int(common[0])
        behind = int(heads[1][-1] < heads[0][-1])
        heads[behind] = next(streams[behind], None)
    return -1


def _interleave(positives: DiskArray, negatives: DiskArray, folder: Path, room: int) -> DiskArray:
    spool, each = Spool(folder, np.int32, room // 4, (3,)), len(negatives) // len(positives)
    for low, high in ranges(0, len(positives), max(1, room // (64 * (1 + each)))):
        own = negatives.read(low * each, high * each).reshape(-1, each, 3)
        spool.append(np.concatenate([positives.read(low, high)[:, None], own], 1).reshape(-1, 3))
    return spool.close()


def _draw_once(
    groups: PairGroups, count: int, nodes: int, one_type: bool, key: int, alone: bool, folder: Path, room: int
) -> list[DiskArray]:
    """Return the pairs with their negatives, and one over the size of each one's group; or the negatives `alone`."""
    pairs, weights = Spool(folder, np.int32, room // 8, (3,)), Spool(folder, np.float32, room // 8, (1,))
    size = max(1, room // BYTES_PER_DRAW // (1 + count))
    for batch in DrawnPairs("", groups, count, nodes).on_host(size * (1 + count), stream(key, count), one_type):
        pairs.append(batch[batch[:, 1, 0] >= 0, 1] if alone else batch.reshape(-1, 3))
    for _, _, rows, counts in () if alone else _spans(groups.groups, size):
        weights.append(np.repeat(1 / np.diff(rows[:, FIRST]), counts * (1 + count)))
    return [pairs.close(), weights.close()]
