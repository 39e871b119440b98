"""The pairs of a user's loop: from ids to the lists that the pair op reads, and the graph's own pairs as ids."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import torch

from outcrop.pipeline.base.sizes import MIB, ranges
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.stage import InputError, Result, suggest
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.edge_types import (
    all_pairs,
    edge_type_number,
    forward_types,
    listed_types,
    pair_facts,
    relation_names,
)
from outcrop.stages.graph.facts import SPLITS, GraphFacts, PairFacts
from outcrop.stages.graph.node_types import node_types
from outcrop.stages.graph.pairs import stored_pairs, unsplit_pairs
from outcrop.stages.io.formats.array import to_arrow
from outcrop.stages.io.ids.id_lists import stored_nodes
from outcrop.stages.io.ids.node_set import Index
from outcrop.stages.loop.node_sets import digest_of
from outcrop.stages.nn.links.negatives import Negatives
from outcrop.stages.runtime.scan.pair_sources import DrawnPairs

BATCH = 1 << 15  # pairs
Columns = tuple[np.ndarray, ...]  # the ids of src and dst, and any relations' numbers
Found = TypeVar("Found")


class WithTasks(Protocol):
    """Makes a call that has the whole budget for its tasks."""

    def __call__(self, call: Callable[[Tasks], Found], /) -> Found: ...


def link_of(graph: GraphFacts, edge_type: str | Sequence[str] | None) -> int | None:
    """Return the edge type whose pairs a loop scores, if that is clear."""
    if edge_type is not None:
        return edge_type_number(graph, edge_type)
    links = [graph.pairs.link] if graph.pairs else forward_types(graph)
    return links[0] if len(links) == 1 else None


def _as_array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values)


def broadcast(src: Any, dst: Any, relation: Any) -> Columns:
    given = [_as_array(each) for each in (src, dst, relation) if each is not None]
    try:
        return tuple(np.broadcast_arrays(*given))
    except ValueError:
        shapes = " and ".join(str(each.shape) for each in given)
        raise InputError(f"the columns of the pairs have shapes {shapes}. Give each pair a src and a dst.") from None


def _batches(values: np.ndarray) -> Iterator[np.ndarray]:
    return (values.flat[low:high] for low, high in ranges(0, values.size, BATCH))


def fingerprint(columns: Columns) -> list[str]:
    return [digest_of(batch) for column in columns for batch in _batches(column)]


def _fill_gaps(pairs: np.ndarray) -> np.ndarray:
    """Give a gap the next negative. A pair that has any has its last, so that is the pair's own if it can be."""
    if (gaps := pairs[:, 0] < 0).any():
        others = np.flatnonzero(~gaps)
        pairs[gaps] = pairs[others.take(np.searchsorted(others, np.flatnonzero(gaps)), mode="wrap")]
    return pairs


class PairLists:
    def __init__(self, graph: Result, link: int | None, scratch: Path, with_tasks: WithTasks) -> None:
        self._graph, self._facts, self._link = graph, GraphFacts(**graph.facts), link
        self._scratch, self._with_tasks = scratch, with_tasks
        self._drawn: dict[int, tuple[DrawnPairs, np.ndarray]] = {}  # for the last count that was asked for
        self._non_edges: dict[str, DiskArray] = {}

    @property
    def link(self) -> int:
        if self._link is None:
            names = listed_types(self._facts, forward_types(self._facts))
            raise InputError(f"the graph has the edge types {names}. Give Session the one to score as `edge_type`.")
        return self._link

    @property
    def ends(self) -> tuple[int, int]:
        return self._facts.links[self.link].ends

    @cached_property
    def _indexes(self) -> list[Index]:
        def index(end: int, tasks: Tasks) -> Index:
            return Index(stored_nodes(tasks, node_types(self._graph)[end].cold("ids")))

        return [self._with_tasks(partial(index, end)) for end in dict.fromkeys(self.ends)]

    def index_ids(self) -> None:
        """Build the index now, so that a plan counts its memory."""
        self._indexes  # noqa: B018

    def _rows(self, side: int, ids: np.ndarray) -> np.ndarray:
        """`side` is 0 for src, and −1 for dst."""
        ids = ids.astype(np.dtypes.StringDType()) if ids.dtype.kind == "O" else ids
        whole = ids.astype(np.int64) if ids.dtype.kind == "f" and not (ids % 1).any() else ids
        cells = to_arrow(whole)
        rows = self._indexes[side].find(cells if whole.dtype.kind in "iu" else cells.cast(pa.large_string()))
        if rows.min() < 0:
            kind = f"{self._facts.types[self.ends[side]].name} node".strip()
            raise InputError(
                f"`{('src', 'dst')[side]}` has {ids.tolist()[rows.argmin()]!r}, which is the id of no {kind}."
            )
        return rows

    def _numbers(self, relations: np.ndarray, rows: int) -> np.ndarray:
        if relations.dtype.kind in "OUT":
            names = relation_names(self._graph)
            places, given = {str(name): at for at, name in enumerate(names)}, list(map(str, relations.tolist()))
            for name in sorted(set(given) - places.keys()):
                raise InputError(f"the graph has no relation {name!r}. {suggest(name, list(places)[:200])}")
            relations = np.array([places[name] for name in given])
        if relations.dtype.kind not in "iu" or relations.min() < 0 or relations.max() >= rows:
            raise InputError(
                f"`relation` has {relations.dtype} from {relations.min()} to {relations.max()}, and `weight` has "
                f"{rows} rows. Give each pair the number of its row."
            )
        return relations

    def spilled(self, columns: Columns, relations: int) -> DiskArray:
        """`relations` is the number of rows that the third column chooses among. With none, it is not read."""
        spool = Spool(self._scratch, np.int32, MIB, (3,))
        for src, dst, *relation in zip(*map(_batches, columns), strict=True):
            pairs = np.zeros((len(src), 3), np.int32)
            pairs[:, 0], pairs[:, 1] = self._rows(0, src), self._rows(-1, dst)
            pairs[:, 2] = self._numbers(relation[0], relations) if relations else 0
            spool.append(pairs)
        return spool.close()

    def _as_ids(self, pairs: np.ndarray) -> Columns:
        def ids(side: int, rows: np.ndarray) -> np.ndarray:
            nodes = self._indexes[side].nodes
            return rows.astype(np.int64) + nodes.first if nodes.data is None else nodes.read(0, nodes.count)[rows]

        relations = [pairs[:, 2].astype(np.int64)] if self._negatives.pairs.relations else []
        return ids(0, pairs[:, 0]), ids(-1, pairs[:, 1]), *relations

    def _stored(self, link: int, tasks: Tasks) -> tuple[PairFacts, dict[str, DiskArray]]:
        """All edges of a type that was not split are training pairs."""
        if link == link_of(self._facts, None):
            return pair_facts(self._facts), stored_pairs(tasks, self._graph)
        facts = all_pairs(self._facts, link)
        return facts, unsplit_pairs(tasks, self._graph, facts)

    @cached_property
    def _negatives(self) -> Negatives:
        stored = partial(self._stored, self.link)
        return self._with_tasks(lambda tasks: Negatives(tasks, self._graph, *stored(tasks)))

    def _sampling(self, call: Callable[[Negatives], Found]) -> Found:
        def with_these(negatives: Negatives, tasks: Tasks) -> Found:
            negatives.tasks = tasks
            return call(negatives)

        return self._with_tasks(partial(with_these, self._negatives))

    def _list(self, split: str) -> DiskArray:
        if split not in SPLITS:
            raise InputError(f"{split!r} is no split. Give train, val or test.")
        if not len(found := self._negatives.lists.get(split, ())):
            raise InputError(f"the graph has no {split} pairs. Hold some out with `split_edges`, before `partition`.")
        assert isinstance(found, DiskArray)
        return found

    def pairs(self, split: str) -> Columns:
        return self._as_ids(self._list(split).read())

    def negatives(self, split: str, count: int) -> Columns:
        positives = self._list(split)
        if not isinstance(count, int) or count < 1 or (split != "train" and count > 1):
            raise InputError(f"`count` is {count!r}. Give a whole number from 1, and for val or test only 1.")
        if split == "train":
            return self._as_ids(self._draw(positives, count))
        if split not in self._non_edges:
            self._non_edges[split] = self._sampling(lambda negatives: negatives.non_edges(split))
        return self._as_ids(self._non_edges[split].read())

    def _draws(self, drawn: DrawnPairs, key: int) -> Iterator[np.ndarray]:
        return drawn.on_host(max(1, BATCH // drawn.shape.group) * drawn.shape.group, key, len(set(self.ends)) == 1)

    def _draw(self, positives: DiskArray, count: int) -> np.ndarray:
        """The sampler goes through the pairs in an order of its own, so each one's place in the list is found once."""
        if count not in self._drawn:
            drawn = self._sampling(lambda negatives: negatives.drawn(count, placed=False))
            theirs = np.concatenate([batch[:, 0].copy() for batch in self._draws(drawn, 0)])
            places = np.empty(len(theirs), np.int64)
            places[np.lexsort(theirs.T)] = np.lexsort(positives.read().T)
            self._drawn = {count: (drawn, places)}
        (drawn, places), done = self._drawn[count], 0
        found = np.empty((len(places), count, 3), np.int32)
        for batch in self._draws(drawn, int(torch.randint(1 << 62, ()))):
            found[places[done : (done := done + len(batch))]] = batch[:, 1:]
        return _fill_gaps(found.reshape(-1, 3))
