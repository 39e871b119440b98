"""A stored graph, as `open_store` gives it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.stage import InputError, Result, suggest
from outcrop.pipeline.store.chunks import CHUNK_BYTES
from outcrop.stages.base.node_values import NodeValues
from outcrop.stages.graph.adjacency import Adjacency, CsrBlock
from outcrop.stages.graph.codes import ProductCodes
from outcrop.stages.graph.edge_types import RELATION_NAMES, relation_names
from outcrop.stages.graph.facts import SPLITS, GraphFacts
from outcrop.stages.graph.features import dense_features
from outcrop.stages.graph.node_types import end_types, node_types


class Graph:
    """Rows come in ingest order. All but `features` load into memory, outside any budget.

    Where nodes were merged, a row is a group, and the groups come in the order of their first nodes.
    With node types, `ids`, `features` and `feature_names` are mappings by type.
    """

    def __init__(self, result: Result) -> None:
        self.result = result
        self._facts = GraphFacts(**result.facts)
        self._types = {each.facts["name"]: Graph(each) for each in node_types(result) if each is not result}

    def __repr__(self) -> str:
        if self._types:
            return f"Graph(nodes={self._facts.nodes}, edges={self._facts.edges}, node_types={list(self._types)})"
        return f"Graph(nodes={self._facts.nodes}, edges={self._facts.edges}, features={self._facts.features})"

    def _by_type(self, name: str) -> dict[str, Any]:
        """Return an attribute of each node type that has it."""
        return {key: value for key, each in self._types.items() if (value := getattr(each, name)) is not None}

    @property
    def ids(self) -> Any:
        """The user's id of each row; for a group, that of its first node."""
        if self._types:
            return self._by_type("ids")
        ids = self.result.cold("ids").load()
        return ids[np.unique(self.groups, return_index=True)[1]] if self._facts.members else ids

    @property
    def groups(self) -> np.ndarray:
        """The row of each node that was ingested."""
        if self._facts.members:
            return self.result.cold("groups").load().astype(np.int64)
        return np.arange(self._facts.nodes)

    @property
    def feature_names(self) -> Any:
        """The name of each column of `features`, if they came from named columns of a table."""
        if self._types:
            return self._by_type("feature_names")
        return self.result.cold("feature_names").load().tolist() if self.result.has("feature_names") else None

    @property
    def relation_names(self) -> list[Any] | None:
        """What `edges.relation` called each relation. The inverses that `undirected` adds are not listed."""
        return relation_names(self.result) or None

    def pairs(self, split: str) -> dict[str, np.ndarray]:
        """Return the ids in `src` and `dst`, and any `relation`, of the pairs that `split_edges` put in a split."""
        if not (facts := self._facts.pairs):
            raise InputError("this graph has no held-out edges. Open the result of `split_edges`, or one after it.")
        if split not in SPLITS:
            raise InputError(f"there is no split {split!r}. {suggest(split, SPLITS)}")
        rows, link = self.result.raw(f"pairs_{split}").read(), self._facts.links[facts.link]
        ids = [nodes.cold("ids").load() for nodes in end_types(self.result, link.ends)]
        columns = {"src": ids[0][rows[:, 0]], "dst": ids[1][rows[:, 1]]}
        if facts.relations and self.result.has(RELATION_NAMES):
            return columns | {"relation": self.result.cold(RELATION_NAMES).load()[rows[:, 2]]}
        return columns | ({"relation": rows[:, 2].astype(np.int64)} if facts.relations else {})

    def _read_features(self, low: int, high: int) -> np.ndarray:
        rows = dense_features(self.result).read(low, high)
        return ProductCodes.stored(self.result).decode(rows) if self._facts.span else rows

    @property
    def features(self) -> Any:
        """A Dask array of shape (nodes, features), or None."""
        import dask
        import dask.array

        if self._types:
            return self._by_type("features")
        if not self._facts.features:
            return None
        stored = dense_features(self.result)
        dtype = np.float32 if self._facts.span else stored.dtype
        width, read = self._facts.features, dask.delayed(self._read_features)
        spans = ranges(0, len(stored), max(1, CHUNK_BYTES // (4 * width)))
        blocks = [dask.array.from_delayed(read(low, high), (high - low, width), dtype) for low, high in spans]
        return dask.array.concatenate(blocks)

    def _edges(self) -> CsrBlock:
        edges = Adjacency.stored(self.result)
        return edges.read(edges.span(0, edges.nodes))

    def to_scipy(self) -> Any:
        """Return the adjacency as a CSR array indexed [src, dst]. Node types follow each other in its rows."""
        from scipy import sparse

        _, offsets, sources, weights = self._edges()
        values = weights if self._facts.weighted else np.ones(len(sources), np.float32)
        return sparse.csc_array((values, sources, offsets), shape=(self._facts.nodes,) * 2).tocsr()

    def to_pyg(self) -> Any:
        """Return a PyG `Data` with `edge_index`, and whichever of the others below exist.

        They are `edge_weight`, `edge_attr` (float32), `edge_type` (int64), `x`, `y` and the masks.
        Where nodes were merged, `y` and the masks are the original nodes', and `group` has the row of each.
        With node types, it is a `HeteroData` that has them for each type.
        """
        import torch
        from torch_geometric.data import Data

        _, offsets, sources, weights = self._edges()
        arrays = {"edge_index": np.stack([sources, np.repeat(np.arange(self._facts.nodes), np.diff(offsets))])}
        if self._facts.weighted:
            arrays["edge_weight"] = weights
        if self._facts.edge_features:
            arrays["edge_attr"] = self.result.raw("edge_features").read()
        if self._facts.relations:
            arrays["edge_type"] = self.result.raw("edge_types").read().astype(np.int64)
        if self._facts.members:
            arrays["group"] = self.groups
        if self._types:
            return self._hetero_data(arrays)
        arrays |= NodeValues(self.result, math.inf).of(slice(None))
        return Data(num_nodes=self._facts.nodes, **{name: torch.from_numpy(array) for name, array in arrays.items()})

    def _hetero_data(self, edges: dict[str, np.ndarray]) -> Any:
        import torch
        from torch_geometric.data import HeteroData

        data, facts = HeteroData(), self._facts
        for (name, one), own in zip(self._types.items(), facts.types, strict=True):
            values = NodeValues(one.result, math.inf).of(slice(None))
            data[name].update({"num_nodes": own.nodes, **{key: torch.from_numpy(each) for key, each in values.items()}})
        order = np.argsort(edges["edge_type"], kind="stable")
        for number, rows in enumerate(np.split(order, np.cumsum([each.edges for each in facts.links[:-1]], dtype=int))):
            link, store = facts.links[number], data[facts.triple(number)]
            firsts = np.array([[facts.firsts[link.source]], [facts.firsts[link.target]]])
            store.edge_index = torch.from_numpy(edges["edge_index"].take(rows, axis=1) - firsts)
            if link.weighted:
                store.edge_weight = torch.from_numpy(edges["edge_weight"][rows])
            if link.features:
                store.edge_attr = torch.from_numpy(edges["edge_attr"][rows, : link.features])
        return data

    def neighbor_loader(
        self,
        num_neighbors: Sequence[int] | Mapping[Any, Sequence[int]],
        input_nodes: Any = None,
        *,
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        replace: bool = False,
        weighted: bool = False,
        seed: int = 0,
        buffers: int | str | None = None,
    ) -> Any:
        """Return an iterable of sampled mini-batches, each a PyG `Data`, that holds at most `buffers` of the graph."""
        from outcrop.stages.base.neighbor_loader import NeighborLoader

        keys = {"replace": replace, "weighted": weighted, "seed": seed}
        return NeighborLoader(self.result, num_neighbors, input_nodes, batch_size, shuffle, drop_last, buffers, **keys)
