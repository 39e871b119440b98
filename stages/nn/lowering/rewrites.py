"""Rewrite a model's steps into fewer and cheaper ones that compute the same.

Â·(H·Wᵀ) ↔ (Â·H)·Wᵀ      whichever aggregates fewer columns, or lets Â·H be computed once
H·Wᵀ + b + G·Rᵀ          one product of both, and then the bias
dropout(relu(H + b))     one kernel
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from outcrop.stages.nn.lowering.neighbours import Spread
from outcrop.stages.nn.lowering.row_steps import Features, Pointwise, Product, Sum
from outcrop.stages.nn.lowering.step import Step, steps_of
from outcrop.stages.runtime.program.features import FeatureSource

Outputs = Mapping[str, Step]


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
        shift = None
        for index in free:
            if not shift and isinstance(term := terms[index][0], Pointwise) and term.only_shifts:
                shift, terms[index] = term, (term.inputs[0], 1.0)
        products = {index: term for index in free if self._joins(term := terms[index][0])}
        if len(products) > 1:
            inputs = tuple(each for term in products.values() for each in term.inputs)
            joined = Product(inputs, step.width, tuple(each for term in products.values() for each in term.weights))
            terms = [(joined, 1.0), *(term for index, term in enumerate(terms) if index not in products)]
        inputs, scales = zip(*terms, strict=True)
        total = inputs[0] if scales == (1,) else Sum(inputs, step.width, scales)
        return replace(shift, inputs=(total,)) if shift else total

    def _joins(self, term: Step) -> bool:
        sparse = self._features.by_column and any(map(is_features, term.inputs))
        return isinstance(term, Product) and term not in self._shared and not sparse

    def _ordered(self, outer: Step, inner: Step) -> Step:
        spread, product = (outer, inner) if isinstance(outer, Spread) else (inner, outer)
        if not (isinstance(spread, Spread) and isinstance(product, Product)) or product.inputs[1:]:
            return outer
        (source,) = inner.inputs
        if self._spreads_first(source, product.width):
            return replace(product, inputs=(replace(spread, inputs=(source,), width=source.width),))
        return replace(spread, inputs=(replace(product, inputs=(source,)),), width=product.width)

    def _spreads_first(self, source: Step, width: int) -> bool:
        """Between equal widths it does, since ReLU and dropout make the source sparse."""
        before = steps_of([source])
        if self._repeated and not self._features.by_column and not any(each.varies for each in before):
            # Far wider features cost more to aggregate and store once than their narrow products do every epoch.
            return source.width <= 2 * width or any(each.reach for each in before)
        while isinstance(origin := source, Spread) and self._features.compact:
            source = origin.inputs[0]
        return source.width <= width and not (self._features.compact and is_features(source))


def rewritten(outputs: Outputs, features: FeatureSource, repeated: bool) -> Outputs:
    """`repeated` says that the model runs many times, so that what never changes is worth keeping."""
    while (new := substituted(outputs, _Rewriter(outputs, features, repeated).visit)) != outputs:
        outputs = new
    return outputs
