"""Recognise the values on the nodes that the lowering has steps for: those that the named models are made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outcrop.stages.graph.edge_sets import EdgeSet
from outcrop.stages.nn.lowering.attention import Attended
from outcrop.stages.nn.lowering.neighbours import Greatest, Spread
from outcrop.stages.nn.lowering.norms import BatchNorm, LayerNorm
from outcrop.stages.nn.lowering.query_attention import QueryAttended
from outcrop.stages.nn.lowering.relations import Bases, Relational, Stacked
from outcrop.stages.nn.lowering.row_steps import Features, Pointwise, Scaled, Sum, Table, dropped, product, rectified
from outcrop.stages.nn.lowering.step import Step
from outcrop.stages.nn.rules.operation import NormCall
from outcrop.stages.nn.traced.fused import NeighbourAttention, NeighbourSum, QuerySum, RelationSum
from outcrop.stages.nn.tracing.applied import Applied, is_applied
from outcrop.stages.nn.tracing.draws import Dropped
from outcrop.stages.nn.tracing.edge_values import Gathered, Reduced
from outcrop.stages.nn.tracing.sources import Constant, Filled, Given, Weight
from outcrop.stages.nn.tracing.value import Form, Value
from outcrop.stages.runtime.program.block import Block
from outcrop.stages.runtime.program.derived import Derived


class Native(NamedTuple):
    inputs: tuple[Value, ...]
    make: Callable[..., Step]  # from their steps


@dataclass(frozen=True)
class Blocks(Stacked):
    """Each W_r is block-diagonal, and the weight is (relations, blocks, inputs, outputs)."""

    @staticmethod
    def _diagonal(matrix: Tensor, blocks: int) -> Tensor:
        return matrix.view(blocks, len(matrix) // blocks, blocks, -1).diagonal(0, 0, 2).permute(2, 0, 1)

    def of(self, block: Block, relation: int) -> Tensor:
        blocks, inputs, outputs = (own := block.weights[self.weight][relation]).shape
        self._diagonal(matrix := own.new_zeros(blocks * inputs, blocks * outputs), blocks).copy_(own)
        return matrix

    def add_gradient(self, block: Block, relation: int, gradient: Tensor, trained: frozenset[str]) -> None:
        own = block.gradient(self.weight)[relation]
        own.add_(self._diagonal(gradient, len(own)))


def _weight(leaf: Any, *shape: int) -> str | None:
    return leaf.name if isinstance(leaf, Weight) and leaf.form == Form(None, shape) else None


def _is_matrix(leaf: Any) -> bool:
    return isinstance(leaf, Value) and leaf.form.is_matrix


def _linear(value: Applied) -> Native | None:
    (x, matrix, *rest), width = value.arguments, value.form.width
    shift = next(iter(rest), None)
    if not _is_matrix(x) or not (weight := _weight(matrix, width, x.form.width)):
        return None
    bias = _weight(shift, width)
    return None if shift and not bias else Native((x,), partial(product, weight=weight, width=width, bias=bias))


def _matmul(value: Applied) -> Native | None:
    (x, matrix), width = value.arguments, value.form.width
    if not _is_matrix(x) or not (weight := _weight(matrix, x.form.width, width)):
        return None
    return Native((x,), partial(product, weight=Derived.of(weight, transposed=True), width=width))


def _layer_norm(value: Applied) -> Native | None:
    (x, _, *rest), width = value.arguments, value.form.width
    names = [_weight(each, width) or "" for each in rest[:2]]
    prefix = "".join(names[:1]).removesuffix("weight")
    usual = _is_matrix(x) and names == [f"{prefix}weight", f"{prefix}bias"]
    return Native((x,), lambda x: LayerNorm((x,), width, prefix, *rest[2:3])) if usual else None


def _binary(name: str, x: Any, y: Any, alpha: float, form: Form) -> Native | None:
    width = form.width
    if not isinstance(x, Value) or x.form != form:
        return None
    if isinstance(y, int | float):
        scale = y if name == "mul" else 1 / y if name == "div" and y else None
        return None if scale is None else Native((x,), lambda x: Sum((x,), width, (float(scale),)))
    if not isinstance(y, Value):
        return None
    if name in ("add", "sub") and y.form == form:
        return Native((x, y), lambda *terms: Sum(terms, width, (1.0, float(alpha if name == "add" else -alpha))))
    if name == "add" and alpha == 1 and _is_matrix(x) and (bias := _weight(y, width)):
        return Native((x,), lambda x: Pointwise((x,), width, bias))
    by_node = y.form.domain and y.form.width == 1 < width and y.form.dtype == torch.float32 and not y.learns
    return Native((x, y), lambda *both: Scaled(both, width)) if name == "mul" and by_node else None


def _arithmetic(value: Applied) -> Native | None:
    name, keywords = value.name, dict(value.template.keywords)
    alpha = keywords.pop("alpha", 1)
    if keywords or len(value.arguments) != 2 or not isinstance(alpha, int | float):
        return None
    (x, y), commutes = value.arguments, name in ("add", "mul") and alpha == 1
    return _binary(name, x, y, alpha, value.form) or (_binary(name, y, x, alpha, value.form) if commutes else None)


def _greatest(value: Reduced, edge_sets: Sequence[EdgeSet]) -> Native | None:
    start, message, *others = value.inputs
    usual = (value.reduce, value.include_self, value.side) == ("amax", False, "target") and start == Filled(
        (), value.form, 0.0
    )
    if others or not (
        usual and isinstance(message, Gathered) and message.side == "source" and not message.domain.parent
    ):
        return None
    edges = edge_sets[message.domain.link or 0]
    (source,) = message.inputs
    if source.learns and not is_applied(source.inputs[0] if isinstance(source, Dropped) else source, "relu"):
        return None
    return Native((source,), lambda x: Greatest((x,), x.width, layer=value.origin.layer, edges=edges))


def _attention(value: NeighbourAttention, edges: EdgeSet) -> Native:
    names = (each.name for each in value.inputs[1:4] if isinstance(each, Weight))
    given: Any = (value.form.width, *value.inputs[2].form.shape[1:], *names, value.dropout, value.stream)
    keywords: Any = {"loops": value.loops, "layer": value.origin.layer, "edges": edges}
    return Native((value.inputs[0], *value.inputs[4:]), lambda *rows: Attended(rows, *given, **keywords))


def _query_attention(value: QuerySum, edges: EdgeSet) -> Native:
    vector = next((each for each in value.inputs[3:] if isinstance(each, Weight | Constant)), None)
    given = value.form.width, value.attention, vector.name if vector else None, isinstance(vector, Weight)
    keywords: Any = {"dropout": value.dropout, "stream": value.stream, "layer": value.origin.layer, "edges": edges}
    return Native(value.inputs[: 3 - value.attention.shared], lambda *rows: QueryAttended(rows, *given, **keywords))


def _relational(value: RelationSum, edges: EdgeSet) -> Native:
    names = [each.name for each in value.inputs[1:] if isinstance(each, Weight)]
    whole = Blocks if len(value.inputs[1].form.shape) > 3 else Stacked
    given = value.form.width, Bases(*names) if names[1:] else whole(*names), value.norm
    return Native(value.inputs[:1], lambda x: Relational((x,), *given, layer=value.origin.layer, edges=edges))


def native(value: Value, batch_norms: Mapping[Value, NormCall], edge_sets: Sequence[EdgeSet]) -> Native | None:
    width, inputs = value.form.width, value.inputs
    if not value.form.on_nodes or value.form.dtype != torch.float32:
        return None
    if norm := batch_norms.get(value):
        keys = norm.prefix, norm.eps, norm.training, norm.momentum, norm.moves
        return Native((norm.source,), lambda x: BatchNorm((x,), width, *keys))
    match value:
        case Given():
            return Native((), lambda: Features((), width, on=value.domain.target))
        case Weight(name=name) if not value.form.axis:
            return Native((), lambda: Table((), width, name, on=value.domain.target))
        case NeighbourSum():
            edges, layer = edge_sets[value.edges.link or 0], value.origin.layer
            given = width, value.norm, value.weighted, value.transposed
            return Native(inputs, lambda x: Spread((x,), *given, layer=layer, edges=edges))
        case NeighbourAttention():
            return _attention(value, edge_sets[value.edges.link or 0])
        case QuerySum():
            return _query_attention(value, edge_sets[value.edges.link or 0])
        case RelationSum():
            return _relational(value, edge_sets[value.edges.link or 0])
        case Reduced():
            return _greatest(value, edge_sets)
        case Dropped(rate=rate, stream=stream):
            return Native(inputs, lambda x: dropped(x, rate, stream))
        case Applied(name="relu"):
            return Native(inputs, rectified)
        case Applied(name="linear"):
            return _linear(value)
        case Applied(name="matmul"):
            return _matmul(value)
        case Applied(name="layer_norm"):
            return _layer_norm(value)
        case Applied(name="add" | "sub" | "mul" | "div") if width > 1 or value.learns:
            return _arithmetic(value)
    return None
