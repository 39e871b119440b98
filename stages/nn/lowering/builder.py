"""Add a flow's steps to a program, and differentiate them in reverse."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass

from outcrop.stages.nn.lowering.neighbours import Spread
from outcrop.stages.nn.lowering.rewrites import is_features
from outcrop.stages.nn.lowering.row_steps import Features, Pointwise, Product, Sum
from outcrop.stages.nn.lowering.step import Back, Step, in_order, name_of
from outcrop.stages.runtime.program.derived import Derived, parts_of
from outcrop.stages.runtime.program.features import FeatureSource
from outcrop.stages.runtime.program.op import Op
from outcrop.stages.runtime.program.program import ALL, Program
from outcrop.stages.runtime.program.row_ops import Add, Linear, LinearBack, WeightGradient


@dataclass
class _Scope:
    """See `Scope`."""

    builder: "Builder"
    step: Step
    program: Program
    features: FeatureSource
    hops: int
    output: str
    recompute: bool

    def name(self, what: str) -> str:
        return f"{self.output}.{what}"

    def rows(self, index: int = 0) -> str:
        return self.builder.rows(self.step.inputs[index])

    def add(self, op: Op, width: int = 0, beyond: bool = False, density: float = 1.0, domain: int | None = None) -> str:
        kept = op.output == self.output and self.step in self.builder.kept
        domain = self.step.domain if domain is None else domain
        return self.builder.add(op, self.hops + beyond * self.step.reach, width, density, kept, domain)

    def trained(self, *weights: str | None) -> tuple[str, ...]:
        return tuple(name for name in weights if name and self.builder.trains(name))

    def needs_gradient(self, index: int = 0) -> bool:
        return self.step.inputs[index] in self.builder.learning and self.step.passes_gradient(index)

    def pass_back(self, index: int, gradient: str, scale: float = 1.0) -> None:
        self.builder.pass_back(self.step.inputs[index], gradient, scale)

    def pass_product(self, index: int, gradient: str, weight: str) -> None:
        self.builder.pass_product(self.step.inputs[index], gradient, weight)


class Builder:
    """A step that is `kept` is read as a constant, except by the program that is `setting_up` those.

    The gradient of a product's input is put off until that input's turn, so that all its products go back in one op.
    """

    def __init__(
        self,
        program: Program,
        features: FeatureSource,
        kept: Collection[Step],
        trained: Set[str] = frozenset(),
        recompute: bool = False,
        setting_up: bool = False,
    ) -> None:
        self.kept, self._trained, self.learning = set(kept), trained, set[Step]()
        self._program, self._features, self._recompute = program, features, recompute
        self._given = set[Step]() if setting_up else self.kept
        self._hops: dict[Step, int] = defaultdict(int)
        self._backs: dict[Step, tuple[_Scope, Back | None]] = {}
        self._names: dict[Step, str] = {}
        self._sparse_dropout = 0.0, 0
        self._sums: dict[Step, tuple[str, float]] = {}  # a step's gradient so far, and a scale that it still lacks
        self._products: dict[Step, list[tuple[str, str]]] = defaultdict(list)  # gradients, each with its weight

    def add(self, op: Op, hops: int, width: int = 0, density: float = 1.0, kept: bool = False, domain: int = 0) -> str:
        return self._program.add(self._features.adapt(op, *self._sparse_dropout), hops, width, density, kept, domain)

    def trains(self, weight: str) -> bool:
        return not self._trained.isdisjoint(parts_of(weight))

    def rows(self, step: Step) -> str:
        if step not in self._names:  # the features, which an aggregation may read as they are stored
            self._names[step] = self._features.rows(self._program, self._hops[step], step.domain)
        return self._names[step]

    def _inputs(self, step: Step) -> Sequence[Step]:
        return () if step in self._given else step.inputs

    def _scheduled(self, outputs: Collection[Step]) -> list[Step]:
        """A row-wise step that narrows its inputs runs as soon as they are there, to spare reading them again.

        One that `_can_wait` for a sum runs just before that, and so is never stored.
        """
        steps, places = in_order(outputs, self._inputs), dict[Step, tuple[float, ...]]()
        uses = Counter(each for step in steps for each in self._inputs(step))
        sums = {each: at for at, step in enumerate(steps) if isinstance(step, Sum) for each in self._inputs(step)}
        for place, step in enumerate(steps):
            inputs, places[step] = self._inputs(step), (place,)
            if not inputs or step.reach or step.is_total:
                continue
            latest = max(inputs, key=places.__getitem__)
            if step in sums and uses[step] == 1 and step not in outputs and self._can_wait(step, steps[sums[step]]):
                places[step] = sums[step] - 0.5, place
            elif step.width < sum(each.width for each in inputs) and latest not in self._given:
                places[step] = (*places[latest], place) if self._hops[step] + 1 >= self._hops[latest] else (place,)
        return sorted(places, key=places.__getitem__)

    def _can_wait(self, step: Step, total: Step) -> bool:
        """Tell whether a product is added to an aggregation, and is no cheaper to store than any of its inputs."""
        wide = isinstance(step, Product) and step.width >= max(each.width for each in step.inputs)
        return wide and any(each.reach for each in total.inputs)

    def forward(self, outputs: Collection[Step]) -> None:
        for step in reversed(in_order(outputs, self._inputs)):
            self._hops[step] = ALL if step.is_total else self._hops[step]
            for index, each in enumerate(self._inputs(step)):
                self._hops[each] = max(self._hops[each], min(ALL, self._hops[step] + step.reach_into(index)))
        for step in self._scheduled(outputs):
            scope = _Scope(self, step, self._program, self._features, self._hops[step], name_of(step), self._recompute)
            if scope.trained(*step.weights) or any(map(scope.needs_gradient, range(len(step.inputs)))):
                self.learning.add(step)
            self._backs[step] = scope, self._forward(scope, step)

    def _forward(self, scope: _Scope, step: Step) -> Back | None:
        if isinstance(step, Features):
            return None
        if self._features.by_column and isinstance(step, Pointwise) and is_features(step):
            self._names[step], self._sparse_dropout = self.rows(step.inputs[0]), (step.dropout, step.stream)
            return None
        self._names[step] = scope.output
        if step.width == 1 or (step in self.kept and step.by_autograd):
            self._program.precise.add(scope.output)  # degrees and the like; every program must store them alike
        if step in self._given:
            self._program.constant(scope.output, step.width, step.domain)
            return None
        self._program.derived |= dict.fromkeys(name for name in step.weights if isinstance(name, Derived))
        return step.forward(scope)

    def _hops_of(self, *gradients: str) -> int:
        return max(self._program.activations[each].hops for each in gradients)

    def _fresh(self, step: Step) -> str:
        return f"d{name_of(step)}.{len(self._program.ops)}"

    def pass_back(self, step: Step, gradient: str, scale: float = 1.0) -> None:
        if step not in self.learning:
            return
        if step in self._sums and not step.is_total:  # at once, so that many terms do not wait in storage
            earlier, its_scale = self._sums[step]
            total = Add((earlier, gradient), self._fresh(step), (its_scale, scale))
            gradient, scale = self.add(total, self._hops_of(earlier, gradient), step.width), 1.0
        self._sums[step] = gradient, scale

    def pass_product(self, step: Step, gradient: str, weight: str) -> None:
        # Waiting would store the wider of the two, or would gain nothing.
        if step.width < self._program.width(gradient) or step not in self.learning:
            self._through_products(step, [(gradient, weight)], fused=False)
        else:
            self._products[step].append((gradient, weight))

    def _through_products(self, step: Step, terms: Sequence[tuple[str, str]], fused: bool) -> None:
        (gradients, weights), source = zip(*terms, strict=True), self.rows(step)
        hops, learning = self._hops_of(*gradients), step in self.learning
        if fused and learning and all(map(self.trains, weights)):
            op: Op = LinearBack((*gradients, source), self._fresh(step), weights)
        else:
            for gradient, weight in terms:
                if self.trains(weight):
                    self.add(WeightGradient((gradient, source), None, weight), hops)
            if learning and step.starts_scan:
                self._program.barrier()
            op = Linear(gradients, self._fresh(step), weights, transposed=True)
        if learning:
            self.pass_back(step, self.add(op, hops, step.width))

    def _spread_first(self, scope: _Scope, step: Step, terms: Sequence[tuple[str, str]]) -> bool:
        """Take Âᵀ·g and then the product, where that is as narrow: g is sparse, and Â·H then need not be stored."""
        if not isinstance(step, Spread) or terms[1:] or step in self._sums or step not in self.learning:
            return False
        ((gradient, weight),) = terms
        if self._program.width(gradient) == step.width:
            scope.pass_product(0, step.back_across(scope, gradient), weight)
        return self._program.width(gradient) == step.width

    def _in_backward_turn(self) -> list[Step]:
        """An aggregation from a larger node type goes back just before its input does, whose gradient is the larger."""
        places, types = {step: (place, 0) for place, step in enumerate(self._backs)}, self._features.graph.types
        for step, (place, _) in places.items():
            source = step.inputs[0] if isinstance(step, Spread) and step not in self._given else step
            if types[source.domain].nodes > types[step.domain].nodes:
                places[step] = places[source][0], place
        return sorted(places, key=places.__getitem__)

    def backward(self, gradients: Mapping[Step, str]) -> None:
        for step, gradient in gradients.items():
            self.pass_back(step, gradient)
        for step in reversed(self._in_backward_turn()):
            scope, back = self._backs[step]
            if (terms := self._products.get(step)) and not self._spread_first(scope, step, terms):
                self._through_products(step, terms, fused=isinstance(step, Pointwise) and step.relu)
            if back and step in self._sums:
                gradient, scale = self._sums[step]
                if scale != 1:
                    scaled, density = Add((gradient,), self._fresh(step), (scale,)), self._density(gradient)
                    gradient = self.add(scaled, self._hops_of(gradient), step.width, density)
                back(gradient)

    def _density(self, name: str) -> float:
        return self._program.activations[name].density
