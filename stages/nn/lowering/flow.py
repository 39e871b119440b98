"""A model in one mode, as steps that are ready for the builder."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cached_property

from outcrop.stages.nn.lowering.attention import Attended
from outcrop.stages.nn.lowering.rewrites import Outputs, is_features, rewritten
from outcrop.stages.nn.lowering.row_steps import Product
from outcrop.stages.nn.lowering.step import Statistics, Step, steps_of
from outcrop.stages.runtime.program.derived import Derived, parts_of
from outcrop.stages.runtime.program.features import FeatureSource

LOGITS, EMBEDDING = "logits", "embedding"  # among a flow's outputs
DST = "rows of dst"  # likewise, with a decoder. LOGITS is then the end that a pair's src is read from

Ways = Sequence[Outputs]  # to compute the same; any second one stores less, and recomputes more


@dataclass(frozen=True)
class Flow:
    outputs: Outputs
    features: FeatureSource
    repeated: bool  # it runs many times
    lean: "Flow | None" = None

    @classmethod
    def of(cls, ways: Ways, features: FeatureSource, repeated: bool) -> "Flow":
        lean = cls.of(ways[1:], features, repeated) if ways[1:] else None
        return cls(rewritten(ways[0], features, repeated), features, repeated, lean)

    @property
    def ways(self) -> list["Flow"]:
        return [self, self.lean] if self.lean else [self]

    @property
    def ends(self) -> list[Step]:
        """List the distinct steps that a gradient comes back into."""
        return list(dict.fromkeys(self.outputs[name] for name in (LOGITS, DST) if name in self.outputs))

    @cached_property
    def steps(self) -> list[Step]:
        return steps_of(self.outputs.values())

    @cached_property
    def kept(self) -> list[Step]:
        """List the steps that are computed once: those that read along edges, never change, and feed one that does."""
        constant, costly = set[Step](), set[Step]()
        for step in self.steps if self.repeated else ():
            if not step.varies and constant.issuperset(step.inputs):
                constant.add(step)
                costly.update([step] * bool(step.reach or costly.intersection(step.inputs)))
        wanted = [
            *(each for step in self.steps if step not in constant for each in step.inputs),
            *self.outputs.values(),
        ]
        while totals := [step for step in wanted if step.is_total and step in costly]:  # a run takes its own sums
            wanted = [*(step for step in wanted if step not in totals), *(x for step in totals for x in step.inputs)]
        return [step for step in dict.fromkeys(wanted) if step in costly]

    @cached_property
    def feature_weights(self) -> frozenset[str] | None:
        """Name the weights that multiply the features; or return None if anything else reads those, or them."""
        uses = [(step, index) for step in self.steps for index, each in enumerate(step.inputs) if is_features(each)]
        uses = [(step, index) for step, index in uses if not is_features(step)]
        if any(map(is_features, self.outputs.values())) or len({step.inputs[index] for step, index in uses}) > 1:
            return None
        if not all(isinstance(step, Product) or (isinstance(step, Attended) and not index) for step, index in uses):
            return None
        names = [step.weights[index] for step, index in uses]
        everywhere = [name for step in self.steps for name in parts_of(*step.weights) if name in names]
        if any(isinstance(name, Derived) for name in names):
            return None
        return frozenset(names) if len(everywhere) == len(names) else None

    @property
    def statistics(self) -> list[Statistics]:
        return [each for step in self.steps if (each := step.statistics)]

    def trained_weights(self, trained: Set[str]) -> set[str]:
        """Return those of the weights that the ends' gradient reaches."""
        reached = set(self.ends)
        for step in reversed(self.steps):
            if step in reached:
                reached.update(each for index, each in enumerate(step.inputs) if step.passes_gradient(index))
        return {name for step in reached for name in parts_of(*step.weights) if name in trained}
