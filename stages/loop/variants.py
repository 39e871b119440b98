"""A user's model as steps, for whatever it computes at the moment.

Its modes, attributes and frozen weights may change between calls. So each call first runs it on a small probe, and it
is traced again if it calls other operations than it did.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from outcrop.pipeline.stage import InputError
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.core.refusal import refusal
from outcrop.stages.nn.lowering.flow import DST, LOGITS, Ways
from outcrop.stages.nn.recording.calls import Recording, Use
from outcrop.stages.nn.recording.stand_ins import StandIns
from outcrop.stages.nn.rules.shapes import cast
from outcrop.stages.nn.traced.attempts import trace
from outcrop.stages.nn.traced.outputs import find_ends
from outcrop.stages.nn.traced.trace import Shapes, Trace, first_recording
from outcrop.stages.nn.tracing.applied import Template, reshaped
from outcrop.stages.nn.tracing.locality import applied, call
from outcrop.stages.nn.tracing.sizes import Pair
from outcrop.stages.nn.tracing.sources import Constant, Filled
from outcrop.stages.nn.tracing.value import Form, Value, nodes_of

MOST_SMALL = 256  # entries of a result that has no row for each node, since it comes back as columns of those that do
MOST_VARIANTS = 16


@dataclass(frozen=True)
class Variant:
    """Its logits are all of the model's results, side by side; or for scoring pairs, it has two ends."""

    keys: tuple[str, ...]  # of its steps
    ways: Ways = field(compare=False)
    constants: Mapping[str, Tensor] = field(compare=False)
    shapes: Mapping[str, tuple[int, ...]] = field(compare=False)  # of the weights that need a gradient
    trained: tuple[str, ...]  # those that get a gradient
    weights: tuple[str, ...]  # all of the model's tensors that it reads
    updated: tuple[str, ...]  # the buffers that a call changes
    draws: bool  # random numbers
    result: Any = field(compare=False)  # as it was recorded
    forms: Mapping[int, Form] = field(compare=False)  # by place among its leaves

    @property
    def width(self) -> int:
        return self.ways[0][LOGITS].width

    def unpack(self, rows: Tensor) -> Any:
        """Return what the model does, for these rows. A tensor on the edges, or on another type, is None."""
        leaves, structure = tree_flatten(self.result)
        leaves = [None if isinstance(each, Use) else each for each in leaves]
        parts = rows.split([form.width for form in self.forms.values()], 1) if len(self.forms) > 1 else [rows]
        for (at, form), part in zip(self.forms.items(), parts, strict=True):
            leaves[at] = (form.from_rows(part) if form.domain else part[0].reshape(form.shape)).to(form.dtype)
        return tree_unflatten(leaves, structure)


def _choose(target: int, shapes: Shapes, counts: Sequence[Pair]) -> list[int]:
    def is_wanted(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
        differing = [pair for pair in zip(first, second, strict=False) if pair[0] != pair[1]]
        return differing == [counts[target]] or (first == second and 0 < math.prod(first) <= MOST_SMALL)

    if not (wanted := [at for at, pair in enumerate(shapes) if pair and is_wanted(*pair)]):
        raise refusal("returns no tensor with a row for each node", "Return one, alone or in a tuple, list or dict.")
    return wanted


def _as_columns(value: Value, target: int) -> Value:
    value, matrix = cast(value, torch.float32), Form(nodes_of(target), (1, value.form.width))
    if not value.form.domain:
        return call("add", Filled((), matrix, 0.0), reshaped(value, matrix.shape))
    plain = value.form.is_plain
    return reshaped(value, matrix.shape) if plain else applied(Template("rows", value.form.as_rows, (value,), {}))


def _variant(found: Trace, outputs: Mapping[str, Value]) -> Variant:
    ways, constants = found.steps(outputs)
    tensors = found.stand_ins.tensors
    weights = sorted(found.weights | found.idle)
    shapes = {name: tuple(tensors[name].shape) for name in weights if tensors[name].requires_grad}
    forms = {at: value.form for at, value in found.outputs.items()}
    names = (*found.trained, *sorted(found.idle)), tuple(weights), tuple(found.updates), bool(found.findings.draws)
    return Variant(
        tuple(each.key for each in ways[0].values()), ways, constants, shapes, *names, found.recording.output, forms
    )


def _signature(recording: Recording, stand_ins: StandIns, differentiated: bool) -> str:
    constants = [Constant.of(each.arguments[0]) for each in recording.calls if each.name == "constant"]
    calls = [replace(each, arguments=()) if each.name == "constant" else each for each in recording.calls]
    return repr((calls, constants, recording.output, recording.written, stand_ins.tables, differentiated))


class Variants:
    """Those that give the model's results for the nodes of one type."""

    def __init__(self, model: nn.Module, graph: GraphFacts, *domains: int) -> None:
        self._model, self._graph, self._domains = model, graph, domains
        self._known: dict[str, Variant] = {}
        self._last: Trace | None = None

    def _choose(self, shapes: Shapes, counts: Sequence[Pair]) -> list[int]:
        return _choose(self._domains[0], shapes, counts)

    def _outputs(self, found: Trace) -> dict[str, Value]:
        first, *others = columns = [_as_columns(value, self._domains[0]) for value in found.outputs.values()]
        return {LOGITS: call("cat", columns, 1) if others else first}

    def now(self, differentiated: bool) -> Variant:
        with suppress(InputError), torch.inference_mode(False):
            if last := self._last:
                recording = first_recording(stand_ins := replace(last.stand_ins), last.probe, last.opaque)
                if known := self._known.get(_signature(recording, stand_ins, differentiated)):
                    return known
        self._last = found = trace(self._model, self._graph, self._choose, differentiated)
        for name in found.stashed if differentiated else ():
            advice = "Return it too, as in `return out, penalty`; or if it needs no gradient, `detach()` it."
            raise refusal(f"leaves a number in `{name}`, where the loop would not find it", advice)
        with torch.inference_mode(False):
            self._known[_signature(found.recording, found.stand_ins, differentiated)] = variant = _variant(
                found, self._outputs(found)
            )
        if len(self._known) > MOST_VARIANTS:
            del self._known[next(iter(self._known))]
        return variant


class EndVariants(Variants):
    """Those that give the rows of src's node type and of dst's."""

    def _choose(self, shapes: Shapes, counts: Sequence[Pair]) -> list[int]:
        return find_ends(shapes, {self._graph.types[each].name: counts[each] for each in self._domains})

    def _outputs(self, found: Trace) -> dict[str, Value]:
        src, *_ = rows = [cast(each, torch.float32) for each in found.outputs.values()]
        if src.form.width != rows[-1].form.width:
            raise InputError(
                f"a score multiplies rows of equal width, and the model returns {src.form.width} for src and "
                f"{rows[-1].form.width} for dst. Make them equal."
            )
        return {LOGITS: src, DST: rows[-1]}
