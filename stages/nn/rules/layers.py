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
from outcrop.stages.nn.tracing.value import Form, Pieces


def _opaque(op: Operation) -> Pieces:
    layer, state, arguments = op.template.function, op.first, op.template.keywords
    assert isinstance(layer, Layer)
    by_edge = [each for each in leaves(arguments, Pieces) if each.domains and not each.on_nodes]
    index = next((each for each in by_edge if isinstance(each[0], Ends)), None)
    form, *others = op.forms()
    unfit = refusal("does not go from one set of edges to the nodes")
    if not index or others or any(each.domains != index.domains for each in by_edge):
        raise unfit
    side = index[0].sides[0 if getattr(layer.module, "flow", "") == "target_to_source" else -1]
    edges, ends = {each.whole for each in index.domains if each.on_edges}, index[0].domain
    types = {each.form.domain for each in leaves((state, arguments), Pieces) if each.on_nodes}
    if len(edges) != 1 or form.domain != ends.nodes(side) or types - {ends.nodes("source"), ends.nodes("target")}:
        raise unfit
    padding = None
    if "max_num_elements" in inspect.signature(layer.module.forward).parameters and not arguments.get(
        "max_num_elements"
    ):
        ones = [filled(Form(each, (1,)), 1) for each in index.domains]
        padding = Top(
            (collect(filled(Form(form.domain, (1,)), 0), ones, [side] * len(ones), "sum"),), Form(None, ()), (0,)
        )
    inputs = inputs_of(state, arguments) + ((padding,) if padding else ())
    return Pieces.of(Opaque(inputs, form, layer, state, arguments, index.domains, side, padding))


RULES: dict[str, Rule] = {"opaque": _opaque}
