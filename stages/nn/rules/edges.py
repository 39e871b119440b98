"""Rules for indexing along the rows: by node ids, which gathers or scatters, and by masks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch

from outcrop.stages.nn.core.refusal import refusal
from outcrop.stages.nn.rules.operation import Operation, Rule, is_row_axis
from outcrop.stages.nn.rules.shapes import cast, filled
from outcrop.stages.nn.tracing.applied import reshaped
from outcrop.stages.nn.tracing.edge_values import Placed, Reduced, Scattered, gathered, selected
from outcrop.stages.nn.tracing.locality import call, each, rearranged
from outcrop.stages.nn.tracing.sources import Ends, Filled, IsLoop, Positions, has_only_loops
from outcrop.stages.nn.tracing.value import Domain, Form, Pieces, Side, Value


def sides_of(index: Any) -> list[Side]:
    """Return the end that each piece names, if all of them hold nothing but that."""
    fitting = isinstance(index, Pieces) and all(isinstance(each, Ends) and not each.sides[1:] for each in index)
    return [each.sides[0] for each in index] if fitting and index.form.shape[index.form.axis] == 1 else []


def sides_in(nodes: Pieces, index: Any) -> list[Side]:
    """Return `sides_of` an index, which must name nodes of this tensor's type."""
    sides = sides_of(index)
    if sides and any(each.nodes(side) != nodes.form.domain for each, side in zip(index.domains, sides, strict=True)):
        advice = "Give a layer between two types the pair `(x_src, x_dst)`, and `add_self_loops=False`."
        raise refusal("indexes the nodes of one type by the ids of another", advice)
    return sides


def _on_nodes(tensor: Pieces, dim: int) -> bool:
    return tensor.on_nodes and is_row_axis(tensor, dim) and tensor.form.shape[dim] == 1


def _is_vector(tensor: Any) -> bool:
    return isinstance(tensor, Pieces) and bool(tensor.domains) and tensor.form.shape == (1,)


def _kept(mask: Pieces) -> list[Domain | None]:
    """Return the rows that it keeps of each piece."""
    found = [
        (each.domain if each.fill else None) if isinstance(each, Filled) else each.domain.within(each) for each in mask
    ]
    return found if any(found) else [mask[0].domain.within(mask[0]), *found[1:]]


def _is_mask(index: Any, tensor: Pieces) -> bool:
    return _is_vector(index) and index.form.dtype == torch.bool and index.domains == tensor.domains


def _take(tensor: Pieces, dim: int, index: Any) -> Pieces | None:
    if not isinstance(index, Pieces) or not is_row_axis(tensor, dim) or tensor.form.shape[dim] > 1:
        return None
    if _is_mask(index, tensor):
        pairs = [(value, domain) for value, domain in zip(tensor, _kept(index), strict=True) if domain]
        return Pieces(value if domain == value.domain else selected(value, domain) for value, domain in pairs)
    if _is_vector(index) and all(isinstance(each, Positions) for each in index):
        if tuple(each.parent for each in index.domains) == tensor.domains:
            return Pieces(map(selected, tensor, index.domains))
    elif _on_nodes(tensor, dim) and _is_vector(index) and (sides := sides_in(tensor, index)):
        return Pieces(map(partial(gathered, tensor[0]), index.domains, sides))
    elif _on_nodes(tensor, dim) and not dim and index.form.axis == 1 and index.form.shape == (2, 1):  # x[edge_index]
        ends = [_take(tensor, 0, each("select", index, 0, row).map(rearranged)) for row in range(2)]
        return each("stack", ends) if all(ends) else None
    return None


def _only_index(op: Operation) -> tuple[int, Any]:
    """Return the one dimension that `tensor[...]` indexes, and by what."""
    given = [pair for pair in enumerate(op["indices"]) if pair[1] is not None]
    return given[0] if len(given) == 1 else (0, None)


def _gather(op: Operation) -> Pieces | None:
    index = op["index"]
    if (
        _on_nodes(op.first, op["dim"])
        and index.form.shape == op.first.form.shape
        and (sides := sides_in(op.first, index))
    ):
        return Pieces(map(partial(gathered, op.first[0]), index.domains, sides))
    return None


def _embedding(op: Operation) -> Pieces | None:
    plain = op["padding_idx"] < 0 and not op["scale_grad_by_freq"]
    return _take(op.first, 0, op["indices"]) if plain else None


def _spread_over(like: Form, domains: Sequence[Domain], source: Any) -> Pieces:
    """Broadcast a number or a tensor to rows of this form."""
    if not isinstance(source, Pieces):
        return Pieces(filled(like.on(domain), source) for domain in domains)
    if list(source.domains) != list(domains) or (source.form.shape, source.form.axis) != (like.shape, like.axis):
        source = each("add", Pieces(filled(like.on(domain), 0) for domain in domains), source)
    if (source.form.shape, source.form.axis) != (like.shape, like.axis):
        raise refusal("scatters rows of another shape than their target's")
    found: Pieces = source.map(lambda value: cast(value, like.dtype))
    return found


def collect(
    base: Value, messages: Sequence[Value], sides: Sequence[Side], how: str, include_self: bool = True
) -> Value:
    """Give each node those messages that have it at their side. `how` is "put", or a `reduce` of torch's."""
    decided = [side for side, each in zip(sides, messages, strict=True) if not has_only_loops(each.domain)]
    sides = [
        (decided or ["target"])[0] if has_only_loops(each.domain) else side
        for side, each in zip(sides, messages, strict=True)
    ]
    if any(each.domain.nodes(side) != base.domain for side, each in zip(sides, messages, strict=True)):
        raise refusal("reduces the rows of several node types together", "Reduce each type by itself.")
    empty, links = isinstance(base, Filled) and not base.fill, [each.domain.link for each in messages]
    usual = next((link for link in links if link is not None), None)
    ways = [(usual if link is None else link, side) for link, side in zip(links, sides, strict=True)]
    if how == "sum" and (include_self or empty):
        sums: list[Value] = [
            Scattered(tuple(each for each, at in zip(messages, ways, strict=True) if at == way), base.form, way[1])
            for way in dict.fromkeys(ways)
        ]
        return reduce(partial(call, "add"), sums + [base] * (not empty))
    if len(set(sides)) > 1:
        raise refusal(
            "takes more than a sum over edges that point both ways", "Ingest with `undirected: true` instead."
        )
    if len(set(ways)) > 1:
        advice = "Reduce each edge type by itself, and combine the results, as with `torch.maximum`."
        raise refusal("takes more than a sum over the edges of several types at once", advice)
    return Reduced((base, *messages), base.form, sides[0], how, include_self)


def _scatter_to(op: Operation, dim: int, index: Any, source: Any, how: str) -> Pieces | None:
    base = op.first
    if not (_on_nodes(base, dim) and (sides := sides_in(base, index))):
        return None
    if index.form.shape != (base.form.shape if op.name.startswith("scatter") else (1,)):
        return None
    messages = _spread_over(base.form, index.domains, source)
    messages = messages if op["alpha"] in (None, 1) else each("mul", messages, op["alpha"])
    return Pieces.of(collect(base[0], messages, sides, how, op["include_self"] is not False))


def _scatter(op: Operation) -> Pieces | None:
    how = op["reduce"] or ("sum" if op.name.endswith("add") else "put")
    source = next(op[name] for name in ("src", "source", "value") if op[name] is not None)
    return _scatter_to(op, op["dim"], op["index"], source, {"add": "sum", "multiply": "prod"}.get(how, how))


def _index_put(op: Operation) -> Pieces | None:
    (dim, index), base, values = _only_index(op), op.first, op["values"]
    if not (is_row_axis(base, dim) and _is_mask(index, base)) or op["accumulate"]:
        return _scatter_to(op, dim, index, values, "sum" if op["accumulate"] else "put")
    if not values.domains:
        flags = index.map(lambda mask: reshaped(mask, [1] * len(base.form.shape), base.form.axis))
        if values.form.width == 1 and not values[0].learns:
            return each("masked_fill", base, flags, values.map(lambda value: reshaped(value, ())))
        return each("where", flags, values, base)
    domains = _kept(index)
    new = iter(_spread_over(base.form, list(filter(None, domains)), values))
    return Pieces(
        old if not domain else next(new) if domain == old.domain else Placed((old, next(new)), old.form)
        for old, domain in zip(base, domains, strict=True)
    )


def _bincount(op: Operation) -> Pieces | None:
    if not (sides := sides_of(op.first)) or not (form := op.forms()[0]).on_nodes:
        return None
    counted = replace(form, dtype=op["weights"].form.dtype if op["weights"] else form.dtype)
    messages = _spread_over(counted, op.first.domains, op["weights"] or 1)
    return Pieces.of(cast(collect(filled(counted, 0), messages, sides, "sum"), form.dtype))


def _positions(domain: Domain, shape: tuple[int, ...]) -> Value:
    form = Form(domain, shape, torch.int64)
    return Ends.of(form, "target") if domain.parent and domain.parent.is_nodes else Positions((), form)


def _nonzero(op: Operation) -> Pieces | None:
    if not _is_vector(op.first) or op.first.form.dtype != torch.bool:
        return None
    return Pieces(_positions(mask.domain.within(mask), (1, 1)) for mask in op.first)


def _sort(op: Operation) -> Pieces | list[Pieces] | None:
    if not _is_vector(op.first) or not op.first.domains[0].on_edges:
        return None
    order = Pieces(_positions(keys.domain.within(None, f"sorted by {keys}"), (1,)) for keys in op.first)
    return order if op.name == "argsort" else [Pieces(map(selected, op.first, order.domains)), order]


def _compare(op: Operation) -> Pieces | None:
    """Knowing which edges are loops lets a sum over the others stay on the slab schedule."""
    left, right = op.first, op["other"]
    if not (sides_of(left) and sides_of(right) and left.form == right.form and left.domains == right.domains):
        return None

    def compared(value: Value, differing: bool) -> Value:
        form, loops = replace(value.form, dtype=torch.bool), has_only_loops(value.domain) if differing else True
        return IsLoop((), form, op.name == "eq") if loops is None else filled(form, loops == (op.name == "eq"))

    fitting = left.form.width == 1 and not op.template.writes and not any(each.is_bipartite for each in left.domains)
    return Pieces(map(compared, left, map(str.__ne__, sides_of(left), sides_of(right)))) if fitting else None


def _negate(op: Operation) -> Pieces | None:
    def negated(mask: Value) -> Value:
        if isinstance(mask, IsLoop):
            return replace(mask, answer=not mask.answer)
        return filled(mask.form, not mask.fill) if isinstance(mask, Filled) else call("logical_not", mask)

    return op.first.map(negated) if op.first.form.dtype == torch.bool else None


RULES: dict[str, Rule] = {
    "index": lambda op: _take(op.first, *_only_index(op)),
    "index_select": lambda op: _take(op.first, op["dim"], op["index"]),
    "masked_select": lambda op: _take(op.first, 0, op["mask"]) if _is_vector(op.first) else None,
    "gather": _gather,
    "embedding": _embedding,
    **dict.fromkeys(
        ("scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_fill", "index_reduce"), _scatter
    ),
    "index_put": _index_put,
    "bincount": _bincount,
    "nonzero": _nonzero,
    **dict.fromkeys(("sort", "argsort"), _sort),
    **dict.fromkeys(("eq", "ne"), _compare),
    **dict.fromkeys(("bitwise_not", "logical_not"), _negate),
}
