"""Rewrite a model's steps into fewer and cheaper ones that compute the same.

Â·(H·Wᵀ) ↔ (Â·H)·Wᵀ      whichever aggregates fewer columns, or lets Â·H be computed once
H·Wᵀ + b + G·Rᵀ          one product of both, and then the bias
dropout(relu(H + b))     one kernel
H·Wᵀ + H·Rᵀ + b + c      H·(W + R)ᵀ + (b + c), as where several edge types lead to one node type
Σ Â_r·H·W_rᵀ             over a pool of rare edge types, one pass
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from outcrop.stages.graph.edge_sets import EdgeSet
from outcrop.stages.nn.lowering.neighbours import Spread
from outcrop.stages.nn.lowering.relations import Relational, Separate
from outcrop.stages.nn.lowering.row_steps import Features, Pointwise, Product, Sum
from outcrop.stages.nn.lowering.step import Node, Step, steps_of
from outcrop.stages.runtime.program.derived import Derived
from outcrop.stages.runtime.program.features import FeatureSource

Outputs = Mapping[str, Step]

GATHER_COST, STORE_COST = 6, 40  # of one value, in the multiplications of a dense product that take as long


def substituted(outputs: Outputs, change: Callable[[Step, Step], Step]) -> dict[str, Step]:
    """Rebuild the steps from the inputs on. `change` is given each as it was, and with its new inputs."""
    new: dict[Step, Step] = {}
    for step in steps_of(outputs.values()):
        inputs = tuple(new[each] for each in step.inputs)
        new[step] = change(step, step if inputs == step.inputs else replace(step, inputs=inputs))
    return {name: new[step] for name, step in outputs.items()}


def is_features(step: Step) -> bool:
    """Tell whether it is the features, or their dropout."""
    dropping = isinstance(step, Pointwise) and not (step.bias or step.relu)
    return isinstance(step.inputs[0] if dropping else step, Features)


def _summed(pairs: Iterable[tuple[Node, str]]) -> dict[Node, str]:
    """Add up the weights that go with the same thing."""
    groups = defaultdict(list)
    for key, weight in pairs:
        groups[key].append(weight)
    return {key: Derived.of(*weights) for key, weights in groups.items()}


def _pooled(terms: list[tuple[Step, float]], free: Iterable[int]) -> list[tuple[Step, float]]:
    """Join those of the `free` terms that differ only in which edge types of a pool they go along."""
    groups, kept = defaultdict(list), dict(enumerate(terms))
    for index in free:
        if isinstance(term := terms[index][0], Relational) and isinstance(term.matrices, Separate):
            groups[term.inputs, term.edges, term.norm].append((index, term, term.matrices.pairs))
            del kept[index]
    for group in groups.values():
        matrices = Separate(tuple(_summed(pair for *_, pairs in group for pair in pairs).items()))
        kept[group[0][0]] = replace(group[0][1], matrices=matrices), 1.0
    return [kept[index] for index in sorted(kept)]


def _unpooled(old: Step, step: Step) -> Step:
    """An edge type that was joined with no other is quicker by its own tiles."""
    if not (isinstance(step, Relational) and isinstance(step.matrices, Separate)) or step.matrices.pairs[1:]:
        return step
    ((number, weight),) = step.matrices.pairs
    edges = replace(step.edges, number=number)
    spread = Spread(step.inputs, step.inputs[0].width, step.norm, layer=step.layer, edges=edges)
    return Product((spread,), step.width, (weight,))


class _Rewriter:
    def __init__(self, outputs: Outputs, features: FeatureSource, repeated: bool) -> None:
        self._features, self._repeated = features, repeated
        uses = Counter([*outputs.values(), *(each for step in steps_of(outputs.values()) for each in step.inputs)])
        self._shared = {step for step, count in uses.items() if count > 1}

    def visit(self, old: Step, step: Step) -> Step:
        if isinstance(step, Pointwise):
            step = self._pointwise(step)
        elif isinstance(step, Sum):
            step = self._sum(step)
        elif isinstance(step, Product | Spread) and not step.inputs[1:] and step.inputs[0] not in self._shared:
            step = self._ordered(step, step.inputs[0])
        if old in self._shared:
            self._shared.add(step)
        return step

    def _pointwise(self, step: Pointwise) -> Step:
        (inner,) = step.inputs
        if not isinstance(inner, Pointwise) or inner in self._shared or step.bias or (step.dropout and inner.dropout):
            return step
        masks = step if step.dropout else inner
        return replace(inner, relu=step.relu or inner.relu, dropout=masks.dropout, stream=masks.stream)

    def _sum(self, step: Sum) -> Step:
        terms: list[tuple[Step, float]] = []
        for term, scale in zip(step.inputs, step.scales, strict=True):
            if isinstance(term, Sum) and (term not in self._shared or not term.inputs[1:]):
                terms += [(each, scale * inner) for each, inner in zip(term.inputs, term.scales, strict=True)]
                self._shared.update(term.inputs if term in self._shared else ())
            else:
                terms.append((term, scale))
        free = [index for index, (term, scale) in enumerate(terms) if scale == 1 and term not in self._shared]
        shifts = {index: term for index in free if isinstance(term := terms[index][0], Pointwise) and term.only_shifts}
        for index, term in shifts.items():
            terms[index] = term.inputs[0], 1.0
        free = [index for index in free if terms[index][0] not in self._shared]
        terms = _pooled(terms, free)
        products = {at: term for at, (term, scale) in enumerate(terms) if scale == 1 and self._joins(term)}
        if len(products) > 1:
            pairs = _summed(pair for term in products.values() for pair in zip(term.inputs, term.weights, strict=True))
            joined = Product(tuple(pairs), step.width, tuple(pairs.values()))
            terms = [(joined, 1.0), *(term for index, term in enumerate(terms) if index not in products)]
        inputs, scales = zip(*terms, strict=True)
        total = inputs[0] if scales == (1,) else Sum(inputs, step.width, scales)
        biases = [term.bias for term in shifts.values() if term.bias]
        return Pointwise((total,), step.width, Derived.of(*biases)) if biases else total

    def _joins(self, term: Step) -> bool:
        sparse = self._features.by_column and any(map(is_features, term.inputs))
        return isinstance(term, Product) and term not in self._shared and not sparse

    def _ordered(self, outer: Step, inner: Step) -> Step:
        spread, product = (outer, inner) if isinstance(outer, Spread) else (inner, outer)
        if not (isinstance(spread, Spread) and isinstance(product, Product)) or product.inputs[1:]:
            return outer
        (source,) = inner.inputs
        if (
            (edges := spread.edges).pool >= 0
            and spread.norm in ("mean", "sum")
            and not (spread.transposed or spread.eps)
        ):
            pool, matrices = (
                EdgeSet(edges.pool, edges.source, edges.target),
                Separate(((edges.number, product.matrices[0]),)),
            )
            return Relational((source,), product.width, matrices, spread.norm, layer=spread.layer, edges=pool)
        if self._spreads_first(source, product.width, edges):
            return replace(product, inputs=(replace(spread, inputs=(source,), width=source.width),))
        return replace(spread, inputs=(replace(product, inputs=(source,)),), width=product.width)

    def _spreads_first(self, source: Step, width: int, edges: EdgeSet) -> bool:
        """Between equal widths it does, since ReLU and dropout make the source sparse."""
        before = steps_of([source])
        if self._repeated and not self._features.by_column and not any(each.varies for each in before):
            # Far wider features cost more to aggregate and store once than their narrow products do every epoch.
            return source.width <= 2 * width or any(each.reach for each in before)
        if edges.source != edges.target:
            return self._is_quicker_first(source, width, edges)
        while isinstance(origin := source, Spread) and self._features.compact:
            source = origin.inputs[0]
        return source.width <= width and not (self._features.compact and is_features(source))

    def _is_quicker_first(self, source: Step, width: int, edges: EdgeSet) -> bool:
        """Between two node types, it also matters which of them has fewer rows to multiply and to store."""
        graph = self._features.graph
        far, own = (graph.types[end].nodes for end in (edges.source, edges.target))
        if source.domain != edges.source:  # the aggregation is transposed
            far, own = own, far
        summed, products = GATHER_COST * graph.links[edges.number].edges + STORE_COST * own, source.width * width
        return summed * source.width + own * products <= (summed + STORE_COST * far) * width + far * products


def rewritten(outputs: Outputs, features: FeatureSource, repeated: bool) -> Outputs:
    """`repeated` says that the model runs many times, so that what never changes is worth keeping."""
    for finish in (_unpooled, lambda old, step: step):
        while (new := substituted(outputs, _Rewriter(outputs, features, repeated).visit)) != outputs:
            outputs = new
        if (outputs := substituted(new, finish)) == new:
            break
    return outputs
