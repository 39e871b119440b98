"""A stored graph, as `open_store` gives it."""

from typing import Any

import numpy as np

from outcrop.pipeline.store.result import Result
from outcrop.stages.graph.facts import SPLITS, GraphFacts


class Graph:
    """Rows come in ingest order. All but `features` load into memory, outside any budget."""

    def __init__(self, result: Result) -> None:
        self._result = result
        self._facts = GraphFacts(**result.facts)

    def __repr__(self) -> str:
        return f"Graph(nodes={self._facts.nodes}, edges={self._facts.edges}, features={self._facts.features})"

    @property
    def ids(self) -> np.ndarray:
        """The user's id of each row."""
        return self._result.cold("ids").load()

    @property
    def features(self) -> Any:
        """A Dask array of shape (nodes, features), or None."""
        import dask
        import dask.array

        if not self._facts.features:
            return None
        stored = self._result.raw("features")
        return dask.array.concatenate(
            [
                dask.array.from_delayed(
                    dask.delayed(stored.read)(low, high), (high - low, stored.shape[1]), stored.dtype
                )
                for low, high in stored.chunk_ranges()
            ]
        )

    def _edges(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        weights = self._result.raw("edge_weights").read() if self._facts.weighted else None
        return self._result.raw("edge_offsets").read(), self._result.raw("edge_sources").read(), weights

    def to_scipy(self) -> Any:
        """Return the adjacency as a CSR array indexed [src, dst]."""
        from scipy import sparse

        offsets, sources, weights = self._edges()
        values = np.ones(len(sources), np.float32) if weights is None else weights
        return sparse.csc_array((values, sources, offsets), shape=(self._facts.nodes,) * 2).tocsr()

    def to_pyg(self) -> Any:
        """Return a PyG `Data` with `edge_index`, and those of `edge_weight`, `x`, `y` and the masks that exist."""
        import torch
        from torch_geometric.data import Data

        offsets, sources, weights = self._edges()
        arrays = {"edge_index": np.stack([sources, np.repeat(np.arange(self._facts.nodes), np.diff(offsets))])}
        if weights is not None:
            arrays["edge_weight"] = weights
        if self._facts.features:
            arrays["x"] = self._result.raw("features").read().astype(np.float32, copy=False)
        if self._facts.labels == "numbers":
            targets = self._result.raw("targets").read()
            arrays["y"] = targets[:, 0] if targets.shape[1] == 1 else targets
        elif self._facts.labels == "lists":
            flags = np.unpackbits(self._result.raw("targets").read(), 1, self._facts.classes, "little")
            arrays["y"] = np.where(self._result.cold("labels").load()[:, None] < 0, np.float32("nan"), flags)
        elif self._result.has("labels"):
            arrays["y"] = self._result.cold("labels").load().astype(np.int64)
        if self._result.has("split"):
            split = self._result.cold("split").load()
            arrays |= {f"{name}_mask": split & bit > 0 for name, bit in SPLITS.items()}
        return Data(num_nodes=self._facts.nodes, **{name: torch.from_numpy(array) for name, array in arrays.items()})
