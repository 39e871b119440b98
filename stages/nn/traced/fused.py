"""The values that have kernels of their own. Each computes itself plainly, and only ever on a whole probe."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from outcrop.stages.kernels.device import QueryAttention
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


def _edge_ends(rows: Rows, edges: Domain, drops_loops: bool, adds_loops: bool) -> Tensor:
    ends = torch.stack([rows.numbers(edges, "source"), rows.numbers(edges, "target")])
    ends = ends[:, ends[0] != ends[1]] if drops_loops else ends
    return torch.cat([ends, torch.arange(rows.count(edges.nodes())).expand(2, -1)], 1) if adds_loops else ends


def _softmax_sum(
    rows: Rows, ends: Tensor, nodes: int, scores: Tensor, values: Tensor, dropout: float, stream: int
) -> Tensor:
    """Return (nodes, heads, channels), from the edges' scores (edges, heads) and the sources' values."""
    (sources, targets), zeros = ends, torch.zeros(nodes, scores.shape[1])
    tops = zeros.scatter_reduce(0, targets[:, None].expand_as(scores), scores.detach(), "amax", include_self=False)
    shares = (scores - tops[targets]).exp()
    shares = shares / zeros.index_add(0, targets, shares)[targets]
    shares = drop(rows, shares, edge_names(sources, targets), dropout, stream)
    return torch.zeros(nodes, *values.shape[1:]).index_add(0, targets, shares[..., None] * values[sources])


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
        ends, z = (
            _edge_ends(rows, self.edges, self.loops, self.loops),
            (x @ weight.T).view(len(x), *of_source.shape[1:]),
        )
        at_target = own[0].view(-1, *z.shape[1:]) if own else z
        scores = leaky_relu((z * of_source).sum(2)[ends[0]] + (at_target * of_target).sum(2)[ends[1]], 0.2)
        sums = _softmax_sum(rows, ends, len(at_target), scores, z, self.dropout, self.stream)
        return sums.flatten(1) if sums[0].numel() == self.form.width else sums.mean(1)


@dataclass(frozen=True, eq=False, repr=False)
class QuerySum(Value):
    """See `QueryAttended`. Its inputs are the queries, the keys, the values, and with a slope the vector."""

    edges: Domain
    attention: QueryAttention
    dropout: float
    stream: int

    def compute(self, rows: Rows) -> Tensor:
        form = self.attention
        queries, keys, values = (
            each.form.as_rows(rows[each]).unflatten(1, (form.heads, -1)) for each in self.inputs[:3]
        )
        ends = _edge_ends(rows, self.edges, form.drops_loops, form.adds_loops)
        if form.slope is None:
            terms = keys[ends[0]] * queries[ends[1]]
        else:
            terms = leaky_relu(keys[ends[0]] + queries[ends[1]], form.slope) * rows[self.inputs[3]].reshape(
                form.heads, -1
            )
        sums = _softmax_sum(rows, ends, len(queries), terms.sum(2) * form.scale, values, self.dropout, self.stream)
        return self.form.from_rows(sums)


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
