"""What changes in a program when several ranks run it, each on its own rows.

An activation that is read along edges is stored for a rank's own rows and for their halo, which the other ranks send as
they compute it. A gradient that is scattered along edges has those rows too, and its halo goes back to the owners.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from outcrop.stages.graph.edge_sets import EdgeSet
from outcrop.stages.runtime.program.op import EdgeOp, Op, Regather
from outcrop.stages.runtime.program.program import ALL, Program
from outcrop.stages.runtime.program.row_ops import Add


class Reach(NamedTuple):
    """The far ends of the edges of a rank's rows that are within `hops` of the split."""

    edges: EdgeSet
    transposed: bool
    hops: int


@dataclass(frozen=True)
class Halo:
    """Names the nodes of a type, within `hops` of a split, that a rank needs of the others."""

    split: str | None
    hops: int
    domain: int
    reaches: tuple[Reach, ...]  # with none it needs them all, as a pair op does


def _source_hops(program: Program, op: EdgeOp, hops: int) -> int:
    return ALL if op.transposed else program.reach((op.hops if isinstance(op, Regather) else hops) + 1)


def with_sendable_sources(program: Program) -> Program:
    """Return one in which every source is made by a pass over blocks, since a halo is sent as those commit.

    So a constant is copied first, as is the output of a regathered layer. Scattered gradients stay dense float32,
    because they are added to.
    """
    regathered = [op for op in program.edge_ops if isinstance(op, Regather)]
    unsendable = {op.output for op in regathered} | {
        name for name, each in program.activations.items() if each.constant
    }
    wanted: dict[str, int] = {}
    for op, hops, _ in program.ops:
        if isinstance(op, EdgeOp) and (source := op.inputs[0]) in unsendable:
            wanted[source] = max(wanted.get(source, 0), _source_hops(program, op, hops))
    activations, ops, places = dict(program.activations), list[tuple[Op, int, int]](), []
    for op, hops, domain in program.ops:
        places.append(len(ops))
        if isinstance(op, EdgeOp) and (source := op.inputs[0]) in wanted:
            if (copy := f"copy of {source} with its halo") not in activations:
                like = program.activations[source]
                activations[copy] = replace(like, hops=min(like.hops, wanted[source]), constant=False, learned=False)
                ops.append((Add((source,), copy), activations[copy].hops, like.domain))
            op = replace(op, inputs=(copy, *op.inputs[1:]))
        ops.append((op, hops, domain))
    for name in (op.output for op in regathered if op.scatters and op.output):
        activations[name] = replace(activations[name], density=1.0, half=False)
    barriers = {places[place] for place in program.barriers if place < len(places)}
    pause = None if program.pause is None else [*places, len(ops)][program.pause]
    return replace(program, activations=activations, ops=ops, barriers=barriers, pause=pause)
