"""What a model starts from."""

from typing import TYPE_CHECKING

from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.lowering.row_steps import Features
from outcrop.stages.nn.lowering.step import Step

if TYPE_CHECKING:
    from outcrop.stages.nn.core.model_keys import ModelKeys


def input_rows(keys: "ModelKeys", graph: GraphFacts, domain: int) -> Step | None:
    """Return the features of a node type, if it has any."""
    width = graph.types[domain].features
    return Features((), width, on=domain) if width else None
