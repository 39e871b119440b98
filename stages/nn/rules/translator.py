"""Go through a model's recordings on two probes side by side, and turn each call into values.

What differs between the two is a size of the graph. A call that cannot be followed gives a refusal in place of a value,
which is raised only if a result depends on it.
"""

from dataclasses import dataclass, replace
from itertools import count, zip_longest
from typing import Any, Protocol

import torch
from torch import Tensor

from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.core.arguments import leaves, mapped
from outcrop.stages.nn.core.refusal import Refusal, current_origin, refusal
from outcrop.stages.nn.recording.calls import DRAWING, Call, Layer, Recording, Use
from outcrop.stages.nn.recording.recorder import named
from outcrop.stages.nn.recording.stand_ins import COUNTER, StandIns
from outcrop.stages.nn.rules import chance, edges, layers, matrices, shapes, totals
from outcrop.stages.nn.rules.operation import Findings, Operation
from outcrop.stages.nn.tracing.applied import Applied, Reshaped, Template, Top, detached, is_applied, is_total
from outcrop.stages.nn.tracing.edge_values import Reduced
from outcrop.stages.nn.tracing.locality import each, piecewise
from outcrop.stages.nn.tracing.sizes import Sizes
from outcrop.stages.nn.tracing.sources import Constant, Ends, Filled, Given, Weight
from outcrop.stages.nn.tracing.value import Pieces, Value, ancestors

RULES = shapes.RULES | edges.RULES | totals.RULES | chance.RULES | layers.RULES
ARRAYS = {"x": "features", "edge_weight": "edge_weights", "edge_attr": "edge_features", "edge_type": "edge_types"}
FIRST_DRAW = 1 << 16  # the stream of the first draw that is no dropout; those of dropout count from 0
NO_BRANCHES = "Use tensors throughout, with `torch.where` in place of `if`."


@dataclass(frozen=True)
class LayerCall:
    """One call of a message-passing layer."""

    layer: Layer
    state: dict[str, Any]  # its own tensors
    arguments: dict[str, Any]  # those that are tensors
    output: Value
    stream: int  # of the first dropout in it
    outermost: bool


class Fuser(Protocol):
    """Replaces values by ones that compute the same more quickly."""

    def value(self, value: Value) -> Value: ...

    def layer(self, call: LayerCall) -> Value: ...


def _is_largest_id(sources: list[Value]) -> bool:
    kinds = Ends | Top | Reduced | Reshaped | Filled | Constant
    return not sources[-1].form.domain and all(
        isinstance(each, kinds) or is_applied(each, "maximum", "add") for each in sources
    )


class Translator:
    def __init__(
        self, graph: GraphFacts, first: Recording, second: Recording, stand_ins: StandIns, fuser: Fuser
    ) -> None:
        self.findings = Findings(Sizes(graph, first.counts, second.counts))
        self.layers: list[LayerCall] = []
        self.read: set[str] = set()  # the buffers whose values Python has read
        self._graph, self._stand_ins, self._fuser = graph, stand_ins, fuser
        self._hollow = 0 in first.counts.edges
        self._slots: dict[int, Pieces | Refusal] = {}
        self._dropouts, self._draws = [0], count(FIRST_DRAW)  # the first has how many came before each call
        for one, two in zip_longest(first.calls, second.calls):
            token = current_origin.set((one or two).origin)
            try:
                self._translate(one, two)
            finally:
                current_origin.reset(token)

    def __getitem__(self, use: Use) -> Pieces:
        if isinstance(found := self._slots[use.number], Refusal):
            raise found
        return found

    def _translate(self, call: Call | None, twin: Call | None) -> None:
        if not call or not twin or (call.name, len(call.results)) != (twin.name, len(twin.results)):
            raise refusal("takes another path on another graph", NO_BRANCHES)
        stream = self._stream(call)
        if call.name == "escape":
            return self._escape(call)
        try:
            results = [self._layer(call)] if call.name == "layer" else self._results(call, twin, stream)
        except Refusal as error:
            results = [error] * len(call.results)
        self._slots |= {made.number: result for made, result in zip(call.results, results, strict=False)}

    def _stream(self, call: Call) -> int:
        given = named(call.schema, call.arguments, call.keywords) if call.name == "dropout" else {}
        self._dropouts.append(self._dropouts[-1] + bool(given.get("train") and given["p"]))
        if call.name in DRAWING and (not given or (given["train"] and 0 < given["p"] < 1)):
            self.findings.draws.append(None)
        return self._dropouts[-2] if given else next(self._draws) if call.name in DRAWING else 0

    def _escape(self, call: Call) -> None:
        """Python may read what never changes, and the largest id, by which PyG counts the nodes."""
        slots = [self._slots[use.number] for use in call.arguments]
        sources = ancestors(value for slot in slots if isinstance(slot, Pieces) for value in slot)
        weights = {each.name for each in sources if isinstance(each, Weight)}
        fixed = all(
            isinstance(each, Weight | Constant | Applied) and not (each.form.domain or each.learns) for each in sources
        )
        if any(isinstance(slot, Refusal) for slot in slots) or not (fixed or _is_largest_id(sources)):
            raise refusal("reads a tensor's values in Python, as `if`, `.item()` and NumPy do", NO_BRANCHES)
        if weights and all(name.endswith(COUNTER) for name in weights):
            self.findings.counter = sources[-1]
        else:
            self.read |= weights

    def _layer(self, call: Call) -> Pieces:
        result, state, place = call.arguments
        if (output := self[result])[1:]:
            return output
        state, arguments = mapped(
            lambda leaf: self._slots[leaf.number] if isinstance(leaf, Use) else leaf, (state, call.keywords)
        )
        found = LayerCall(
            call.function, state, arguments, output[0], self._dropouts[place], len(call.origin.modules) == 1
        )
        self.layers.append(found := replace(found, output=self._fuser.layer(found)))
        return Pieces.of(found.output)

    def _merged(self, one: Any, two: Any, is_size: bool) -> Any:
        """Return an argument, given what it was on each probe."""
        if type(one) in (list, tuple) and len(one) == len(two):
            return type(one)([self._merged(*pair, is_size) for pair in zip(one, two, strict=True)])
        if type(one) is dict:
            return {name: self._merged(value, two[name], is_size) for name, value in one.items()}
        if isinstance(one, Use):
            return self[one]
        if repr(one) == repr(two):
            return one
        if isinstance(one, int | float):
            return (
                self.findings.sizes.count((one, two))
                if is_size and isinstance(one, int)
                else self.findings.sizes.number(one, two)
            )
        raise refusal("passes on something that Python made from the graph", NO_BRANCHES)

    def _template(self, call: Call, twin: Call) -> Template:
        for nodes in self.findings.sizes.nodes:
            self.findings.sizes.note((nodes,))
        for use in leaves((call.arguments, call.keywords), Use):
            if self[use].domains:
                self.findings.sizes.note(self[use].domains)
        sizes = {each.name: "int" in str(each.type) for each in call.schema.arguments} if call.schema else {}
        kinds = [*sizes.values(), *[True] * len(call.arguments)]
        arguments = tuple(map(self._merged, call.arguments, twin.arguments, kinds))
        keywords = {
            name: self._merged(value, twin.keywords[name], sizes.get(name, True))
            for name, value in call.keywords.items()
        }
        return Template(call.name, call.function, arguments, keywords, call.writes)

    def _results(self, call: Call, twin: Call, stream: int) -> list[Any]:
        if call.name == "constant":
            return [self._constant(call.arguments[0], twin.arguments[0])]
        template, (made, *_), (other, *_) = self._template(call, twin), call.results, twin.results
        op = Operation(template, call.schema, (made.shape, other.shape), made.dtype, stream, self.findings)
        if call.writes and not call.differentiated and any(value.learns for value in op.first):
            RULES["hidden"](replace(op, template=replace(template, arguments=(op.first, op.first, ""))))
        rule = matrices.rule_for(call.name, leaves((template.arguments, template.keywords), Pieces)) or RULES.get(
            call.name
        )
        if (found := self._source(op) if call.name in ("array", "weight") else rule(op) if rule else None) is None:
            found = [self._as_it_is(op, call, at if call.several else None) for at in range(len(call.results))]
        results = found if isinstance(found, list) else [found]
        return [self._checked(call, *each) for each in zip(results, call.results, twin.results, strict=False)]

    def _source(self, op: Operation) -> Pieces:
        name, (form,) = op.first, op.forms()
        if op.name == "weight":
            is_ids = form.domain and self._stand_ins.is_ids(name)
            return Pieces.of(Ends.of(form, "target") if is_ids else Weight((), form, *op.template.arguments))
        if not form.domain:
            return Pieces.of(Constant.of(torch.empty(form.shape, dtype=form.dtype)))
        if name not in ARRAYS:
            return Pieces.of(Ends.of(form, "source", "target"))
        learned = name == "x" and self._graph.types[op.template.arguments[1]].learned
        return Pieces.of(Given((), form, ARRAYS[name], learned))

    def _constant(self, one: Tensor, two: Tensor) -> Pieces:
        if one.requires_grad:
            raise refusal("uses a tensor that needs a gradient and is no parameter of the model", "Make it one.")
        if one.layout == torch.strided and (found := Constant.of(one)) == Constant.of(two):
            return Pieces.of(found)
        if one.numel() != 1 or two.numel() != 1:
            raise refusal("uses a tensor that Python made from the graph, or a sparse one", NO_BRANCHES)
        ones, number = (
            Pieces.of(Constant.of(torch.ones_like(one))),
            self.findings.sizes.number(float(one), float(two), 1e-6),
        )
        return each("mul", ones, number).map(lambda value: shapes.cast(value, one.dtype))

    def _as_it_is(self, op: Operation, call: Call, pick: int | None) -> Pieces:
        uses = leaves((call.arguments, call.keywords), Use)
        varying = [value for use in uses for value in self[use] if not isinstance(value, Constant)]
        if call.name == "index":
            open_ended = any(
                value.form.dtype == torch.bool for index in op["indices"] for value in index or () if value in varying
            )
        else:
            open_ended = (
                torch.Tag.dynamic_output_shape in getattr(call.function, "tags", ()) and (op["num_classes"] or 0) < 1
            )
        if open_ended and varying:
            raise refusal(
                f"calls `{call.name}`, whose shape depends on the values", "Multiply by a mask, or use `torch.where`."
            )
        ranges = {value: use.span for use in uses if use.span for value in self[use]}
        return piecewise(replace(op.template, pick=pick), ranges)

    def _checked(self, call: Call, result: Pieces | Refusal, one: Any, two: Any) -> Pieces | Refusal:
        """Hold a result against its recorded shapes, and note how many rows it has."""
        if isinstance(result, Refusal) or isinstance(result[0], matrices.Entries):
            return result
        form = result.form
        counts = [made.shape[form.axis] // form.shape[form.axis] if form.domain else 0 for made in (one, two)]
        if [form.sized(rows) for rows in counts] != [one.shape, two.shape]:
            return refusal(f"calls `{call.name}`, whose shape does not follow the nodes or the edges")
        if self._hollow and not form.width and is_total(result[0]):
            return refusal("computes on an empty edge type that it skips elsewhere", "Skip it everywhere, or nowhere.")
        if form.domain:
            self.findings.sizes.note(result.domains, (counts[0], counts[1]))
        result = result.map(self._fuser.value)
        return result if call.differentiated else result.map(detached)
