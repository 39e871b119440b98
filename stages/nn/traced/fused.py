"""The values that have kernels of their own. Each computes itself plainly, and only ever on a whole probe."""

from dataclasses import dataclass

import torch
from torch import Tensor

from outcrop.stages.nn.tracing.draws import drop, edge_names
from outcrop.stages.nn.tracing.value import Domain, Rows, Value
from outcrop.stages.runtime.program.op import ADDED_LOOPS, Norm


def adjacency(rows: Rows, edges: Domain, norm: Norm, weighted: bool) -> Tensor:
    """Return Â, indexed [dst, src]."""
    sources, targets, nodes = rows.numbers(edges, "source"), rows.numbers(edges, "target"), rows.count(edges.nodes())
    weights, loops = rows.array("edge_weights", edges) if weighted else torch.ones(len(sources)), sources == targets
    matrix = torch.zeros(nodes, rows.count(edges.nodes("source")))
    matrix.index_put_((targets, sources), weights, accumulate=True)
    if norm in ADDED_LOOPS:
        matrix.fill_diagonal_(ADDED_LOOPS[norm])[targets[loops], sources[loops]] = weights[loops]
    degrees = targets.bincount(minlength=nodes) if norm == "mean" else matrix.sum(1)
    scale = torch.where(degrees > 0, 1 / degrees, 0)[:, None]
    return matrix if norm == "sum" else matrix * (scale if norm == "mean" else (scale * scale.T).sqrt())


@dataclass(frozen=True, eq=False, repr=False)
class NeighbourSum(Value):
    """See `Spread`."""

    edges: Domain
    norm: Norm
    weighted: bool
    transposed: bool

    def compute(self, rows: Rows) -> Tensor:
        matrix = adjacency(rows, self.edges, self.norm, self.weighted)
        return self.form.from_rows((matrix.T if self.transposed else matrix) @ self.form.as_rows(rows[self.inputs[0]]))


@dataclass(frozen=True, eq=False, repr=False)
class NeighbourAttention(Value):
    """See `Attended`. Its inputs are the source, the weight, and the vectors of the source and the target.

    A fifth is the target's own projected rows.
    """

    edges: Domain
    loops: bool
    dropout: float
    stream: int

    def compute(self, rows: Rows) -> Tensor:
        x, weight, of_source, of_target, *own = (rows[each] for each in self.inputs)
        ends = torch.stack([rows.numbers(self.edges, "source"), rows.numbers(self.edges, "target")])
        if self.loops:
            ends = torch.cat([ends[:, ends[0] != ends[1]], torch.arange(len(x)).expand(2, -1)], 1)
        (sources, targets), z = ends, (x @ weight.T).view(len(x), *of_source.shape[1:])
        at_target = own[0].view(-1, *z.shape[1:]) if own else z
        scores = torch.nn.functional.leaky_relu(
            (z * of_source).sum(2)[sources] + (at_target * of_target).sum(2)[targets], 0.2
        )
        tops = torch.zeros(at_target.shape[:2]).scatter_reduce(
            0, targets[:, None].expand_as(scores), scores.detach(), "amax", include_self=False
        )
        shares = (scores - tops[targets]).exp()
        shares = shares / torch.zeros_like(tops).index_add(0, targets, shares)[targets]
        shares = drop(rows, shares, edge_names(sources, targets), self.dropout, self.stream)
        sums = torch.zeros_like(at_target).index_add(0, targets, shares[..., None] * z[sources])
        return sums.flatten(1) if sums[0].numel() == self.form.width else sums.mean(1)


@dataclass(frozen=True, eq=False, repr=False)
class RelationSum(Value):
    """See `Relational`. Its inputs are the source, and the matrices, their blocks, or bases and their mixture."""

    edges: Domain
    norm: Norm

    def compute(self, rows: Rows) -> Tensor:
        x, matrices, *coefficients = (rows[each] for each in self.inputs)
        matrices = torch.tensordot(coefficients[0], matrices, 1) if coefficients else matrices
        matrices = torch.stack([torch.block_diag(*each) for each in matrices]) if matrices.dim() > 3 else matrices
        sources, targets = rows.numbers(self.edges, "source"), rows.numbers(self.edges, "target")
        relations = rows.array("edge_types", self.edges)
        messages = torch.zeros(len(sources), self.form.width)
        for relation in relations.unique():
            messages[relations == relation] = x[sources[relations == relation]] @ matrices[relation]
        if self.norm == "mean":
            groups = targets * len(matrices) + relations
            messages = messages / groups.bincount()[groups, None]
        return torch.zeros(len(x), self.form.width).index_add(0, targets, messages)
