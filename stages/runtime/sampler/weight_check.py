"""Refuse edge weights that cannot be probabilities."""

from outcrop.pipeline.stage import InputError
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.stages.graph.adjacency import Adjacency


def check_weights(graph: Adjacency, ids: ColdArray, room: int) -> None:
    for rows, columns, weights in graph.entries(room):
        if weights.min() < 0:
            at = int(weights.argmin())
            src, dst = (ids.item(int(ends[at])) for ends in (columns, rows))
            raise InputError(
                f"the edge from {src!r} to {dst!r} has the weight {weights[at]:g}, which cannot be a chance. "
                "Make the weights positive or zero, or remove `weighted`."
            )
