"""Group a chunk's edges into segments: one for each relation and target that has any."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from outcrop.stages.runtime.program.block import Block, Subgraph
from outcrop.stages.runtime.program.op import Norm


class Segments:
    """They are found on the host, so that a GPU is never waited for."""

    def __init__(self, block: Block, subgraph: Subgraph, relation: int | None, norm: Norm) -> None:
        def placed(array: np.ndarray) -> Tensor:
            return block.device.place(torch.from_numpy(array))

        sources, targets = subgraph.on_host["edges"]
        types = subgraph.on_host["edge_types"] if relation is None else np.full(len(sources), relation)
        order = np.argsort(types.astype(np.min_scalar_type(types.max())), kind="stable")
        targets, types = targets[order], types[order]
        fresh = np.append(True, (targets[1:] != targets[:-1]) | (types[1:] != types[:-1]))
        starts = np.flatnonzero(fresh)
        present, cuts = np.unique(types[starts], return_index=True)
        self.spans = dict(zip(present.tolist(), map(slice, cuts, [*cuts[1:], len(starts)]), strict=True))
        self.rows = subgraph.places.index_select(0, placed(sources[order]))  # of each edge, in the source
        self.of_edges, self.targets = placed(fresh.cumsum() - 1), placed(targets[starts])
        self.scales = placed(1 / np.diff(starts, append=len(fresh))[:, None].astype("f4")) if norm == "mean" else None
        self._sum = partial(torch.embedding_bag, subgraph.source, self.rows, placed(starts))

    def scaled(self, rows: Tensor) -> Tensor:
        return rows if self.scales is None else rows.mul_(self.scales)

    def messages(self) -> Tensor:
        """Return m for each segment."""
        return self.scaled(self._sum()[0])
