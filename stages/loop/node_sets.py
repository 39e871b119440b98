"""The nodes that a call asks for: a split, some ids, a mask, or all."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from outcrop.pipeline.stage import InputError, Result
from outcrop.stages.graph.facts import SPLITS

MOST_SETS = 8  # that are remembered, or planned for together: one for each bit of a node's mark


@dataclass(frozen=True, eq=False)
class NodeSet:
    name: str | None  # as a program's target; None for all nodes
    count: int
    rows: np.ndarray | None = None  # ascending and distinct, in ingest order
    picks: np.ndarray | None = None  # among those, if the caller gave them in another order or with repeats

    def in_order(self) -> np.ndarray:
        rows = np.arange(self.count) if self.rows is None else self.rows
        return rows if self.picks is None else rows[self.picks]


def digest_of(ids: np.ndarray) -> str:
    contents = repr(ids.tolist()).encode() if ids.dtype.kind in "OT" else ids.tobytes()
    return f"{ids.dtype} {ids.shape} {xxhash.xxh3_128_hexdigest(contents)}"


def _comparable(ids: np.ndarray, like: np.ndarray) -> np.ndarray:
    if like.dtype.kind == "T":
        return ids.astype(str).astype(object)
    try:
        converted = ids.astype(like.dtype)
        if ids.dtype.kind not in "iuf" or np.array_equal(converted, ids):
            return converted
    except (ValueError, TypeError, OverflowError):
        pass
    raise InputError("the graph's ids are whole numbers, and some of `nodes` are not. `graph.ids` has them all.")


class NodeSets:
    def __init__(self, graph: Result) -> None:
        self._graph, self._count = graph, graph.facts["nodes"]
        self._known: dict[str, NodeSet] = {}

    def find(self, nodes: Any) -> NodeSet:
        if nodes is None:
            return NodeSet(None, self._count)
        given = (
            nodes if isinstance(nodes, str) else np.asarray(nodes.cpu() if isinstance(nodes, torch.Tensor) else nodes)
        )
        key = given if isinstance(given, str) else digest_of(given)
        self._known[key] = found = self._known.pop(key, None) or self._make(given)
        if len(self._known) > MOST_SETS:
            del self._known[next(iter(self._known))]
        return found

    def _make(self, given: str | np.ndarray) -> NodeSet:
        rows = self._split(given) if isinstance(given, str) else self._listed(given)
        if not len(rows):
            raise InputError(
                f"the split {given!r} has no labelled node." if isinstance(given, str) else "`nodes` is empty."
            )
        distinct, picks = np.unique(rows, return_inverse=True)
        name = f"nodes {xxhash.xxh3_128_hexdigest(distinct.data)}"
        return NodeSet(name, len(distinct), distinct, None if np.array_equal(distinct, rows) else picks)

    def _split(self, name: str) -> np.ndarray:
        if name not in SPLITS or not self._graph.has("split"):
            raise InputError(
                f"the graph has no split {name!r}. Give train, val or test, a list of ids, or None for all."
            )
        rows = np.flatnonzero(self._graph.cold("split").load() & SPLITS[name])
        return rows[self._graph.cold("labels").load()[rows] >= 0] if self._graph.has("labels") else rows

    def _listed(self, given: np.ndarray) -> np.ndarray:
        if given.ndim != 1 or (given.dtype == bool and len(given) != self._count):
            raise InputError(f"`nodes` has shape {given.shape}. Give a sequence of ids, or a mask of {self._count:,}.")
        if given.dtype == bool or not len(given):
            return np.flatnonzero(given)
        for low, ids in self._graph.cold("ids").batches():
            if not low:
                wanted, picks = np.unique(_comparable(given, ids), return_inverse=True)
                rows = np.full(len(wanted), -1)
            places = np.searchsorted(wanted, ids := ids.astype(wanted.dtype)).clip(max=len(wanted) - 1)
            found = np.flatnonzero(wanted[places] == ids)
            rows[places[found]] = low + found
        if rows.min() < 0:
            raise InputError(f"the graph has no node {wanted.tolist()[rows.argmin()]!r}. `graph.ids` has its ids.")
        return rows[picks]

    def ids(self, nodes: NodeSet) -> np.ndarray:
        if nodes.rows is None:
            return self._graph.cold("ids").load()
        rows, parts = nodes.rows, []
        for low, ids in self._graph.cold("ids").batches():
            parts.append(ids[rows[slice(*np.searchsorted(rows, [low, low + len(ids)]))] - low])
        return np.concatenate(parts)[slice(None) if nodes.picks is None else nodes.picks]
