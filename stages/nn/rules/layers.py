"""The rule for a layer or an aggregation that ran unrecorded."""

import inspect

from outcrop.stages.nn.core.arguments import leaves
from outcrop.stages.nn.core.refusal import refusal
from outcrop.stages.nn.recording.calls import Layer
from outcrop.stages.nn.rules.edges import collect
from outcrop.stages.nn.rules.operation import Operation, Rule
from outcrop.stages.nn.rules.shapes import filled
from outcrop.stages.nn.tracing.applied import Top
from outcrop.stages.nn.tracing.opaque import Opaque, inputs_of
from outcrop.stages.nn.tracing.sources import Ends
from outcrop.stages.nn.tracing.value import NODES, Form, Pieces


def _opaque(op: Operation) -> Pieces:
    layer, state, arguments = op.template.function, op.first, op.template.keywords
    assert isinstance(layer, Layer)
    by_edge = [each for each in leaves(arguments, Pieces) if each.domains not in ((), (NODES,))]
    index = next((each for each in by_edge if isinstance(each[0], Ends)), None)
    form, *others = op.forms()
    if not index or others or form.domain != NODES or any(each.domains != index.domains for each in by_edge):
        raise refusal("does not go from one set of edges to the nodes")
    side = index[0].sides[0 if getattr(layer.module, "flow", "") == "target_to_source" else -1]
    padding = None
    if "max_num_elements" in inspect.signature(layer.module.forward).parameters and not arguments.get(
        "max_num_elements"
    ):
        ones = [filled(Form(each, (1,)), 1) for each in index.domains]
        padding = Top((collect(filled(Form(NODES, (1,)), 0), ones, [side] * len(ones), "sum"),), Form(None, ()), (0,))
    inputs = inputs_of(state, arguments) + ((padding,) if padding else ())
    return Pieces.of(Opaque(inputs, form, layer, state, arguments, index.domains, side, padding))


RULES: dict[str, Rule] = {"opaque": _opaque}
