"""Propagating features as a program for the trainer's executor: one aggregation for each factor, right to left."""

from dataclasses import replace
from itertools import groupby

from outcrop.pipeline.base.sizes import KIB
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.stage.protocol import Estimate
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.multiply.chain import Chain
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.named.parts import stage_features
from outcrop.stages.runtime.planner.estimate import project
from outcrop.stages.runtime.program.ops import Aggregate, Hand, Norm
from outcrop.stages.runtime.program.program import ALL, FEATURES, Program

SPOOL_BYTES = 256 * KIB
BYTES_PER_NODE = 24  # two orders of the nodes, and the way from one to the other


class Hops(Model):
    """Some hops along one graph. It has no weights."""

    def __init__(self, normalize: str, count: int, width: int) -> None:
        self.shapes, self.program = {}, Program("propagate", None)
        norm: Norm = "gcn" if normalize == "gcn" else "mean" if normalize == "mean" else "sum"
        name = stage_features(self.program, self.program.constant(FEATURES, width), ALL)
        for hop in range(1, count + 1):
            step = Aggregate((name,), f"hop {hop}", norm, layer=str(hop), weighted=norm != "mean")
            name = self.program.add(step, ALL, width)
        self.program.results = (self.program.add(Hand((name,), "propagated"), ALL, width),)


def stretches(chain: Chain) -> list[tuple[str, Hops]]:
    """Return the hops in running order, in stretches along one graph, each with that graph's key."""
    width, groups = chain.facts[chain.base].features, groupby(reversed(chain.stage.graph_keys), chain.names.get)
    return [(keys[0], Hops(chain.stage.normalize, len(keys), width)) for keys in (list(each) for _, each in groups)]


def propagated_facts(chain: Chain) -> GraphFacts:
    base = replace(chain.facts[chain.base], parts=1, bands=1)
    return base.with_dense(base.features) if chain.graphs else base


def project_hops(chain: Chain, buffers: int, resources: Resources) -> Estimate:
    facts, own = propagated_facts(chain), chain.names[chain.base]
    size, rows = facts.all_feature_bytes * bool(chain.graphs), facts.sure_nodes * BYTES_PER_NODE + 16 * facts.features
    each = [Estimate({}, "no hop: the features stay as they are", 0, 0, 0)] * (not chain.graphs)
    for number, (key, hops) in enumerate(stretches(chain)):
        graph = (
            chain.facts[key] if chain.names[key] == own and not number else chain.facts[key].with_dense(facts.features)
        )
        each.append(project(hops, [[hops.program]], graph, buffers, resources, {}))
    return replace(
        max(each, key=lambda estimate: estimate.buffers),
        facts=facts.with_(),
        least_buffers=max(
            max(rows, chain.aligning_bytes) + LEAST_ROOM, *(estimate.least_buffers + SPOOL_BYTES for estimate in each)
        ),
        buffers=min(buffers, max(2 * size + rows + LEAST_ROOM, *(estimate.buffers + SPOOL_BYTES for estimate in each))),
        store_bytes=size,
        scratch_bytes=size * len(each[:2]) + max(size, *(estimate.scratch_bytes for estimate in each)),
    )
