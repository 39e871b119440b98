"""The values that have kernels of their own. Each computes itself plainly, and only ever on a whole probe."""

from dataclasses import dataclass

import torch
from torch import Tensor

from outcrop.stages.nn.tracing.draws import drop, edge_names
from outcrop.stages.nn.tracing.value import EDGES, NODES, Rows, Value
from outcrop.stages.runtime.program.op import ADDED_LOOPS, Norm


def adjacency(rows: Rows, norm: Norm, weighted: bool) -> Tensor:
    """Return Â, indexed [dst, src]."""
    sources, targets, nodes = rows.numbers(EDGES, "source"), rows.numbers(EDGES, "target"), rows.count(NODES)
    weights, loops = rows.arrays["edge_weights"] if weighted else torch.ones(len(sources)), sources == targets
    matrix = torch.zeros(nodes, nodes).index_put_((targets, sources), weights, accumulate=True)
    if norm in ADDED_LOOPS:
        matrix.fill_diagonal_(ADDED_LOOPS[norm])[targets[loops], sources[loops]] = weights[loops]
    degrees = targets.bincount(minlength=nodes) if norm == "mean" else matrix.sum(1)
    scale = torch.where(degrees > 0, 1 / degrees, 0)[:, None]
    return matrix if norm == "sum" else matrix * (scale if norm == "mean" else (scale * scale.T).sqrt())


@dataclass(frozen=True, eq=False, repr=False)
class NeighbourSum(Value):
    """See `Spread`."""

    norm: Norm
    weighted: bool
    transposed: bool

    def compute(self, rows: Rows) -> Tensor:
        matrix = adjacency(rows, self.norm, self.weighted)
        return self.form.from_rows((matrix.T if self.transposed else matrix) @ self.form.as_rows(rows[self.inputs[0]]))


@dataclass(frozen=True, eq=False, repr=False)
class NeighbourAttention(Value):
    """See `Attended`. Its inputs are the source, the weight, and the vectors of the source and the target."""

    dropout: float
    stream: int

    def compute(self, rows: Rows) -> Tensor:
        x, weight, *vectors = (rows[each] for each in self.inputs)
        ends = torch.stack([rows.numbers(EDGES, "source"), rows.numbers(EDGES, "target")])
        sources, targets = torch.cat([ends[:, ends[0] != ends[1]], torch.arange(len(x)).expand(2, -1)], 1)
        z = (x @ weight.T).view(len(x), *vectors[0].shape[1:])
        scores = torch.nn.functional.leaky_relu(
            (z * vectors[0]).sum(2)[sources] + (z * vectors[1]).sum(2)[targets], 0.2
        )
        tops = torch.zeros(z.shape[:2]).scatter_reduce(
            0, targets[:, None].expand_as(scores), scores.detach(), "amax", include_self=False
        )
        shares = (scores - tops[targets]).exp()
        shares = shares / torch.zeros_like(tops).index_add(0, targets, shares)[targets]
        shares = drop(rows, shares, edge_names(sources, targets), self.dropout, self.stream)
        sums = torch.zeros_like(z).index_add(0, targets, shares[..., None] * z[sources])
        return sums.flatten(1) if sums[0].numel() == self.form.width else sums.mean(1)
