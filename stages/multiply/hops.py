"""Propagating features as a program for the runtime: one aggregation for each factor, right to left."""

from dataclasses import replace
from itertools import groupby

from outcrop.pipeline.base.sizes import KIB
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.stage import Estimate, Resources
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.multiply.chain import Chain
from outcrop.stages.runtime.planner.estimate import estimate_session
from outcrop.stages.runtime.program.features import FeatureSource
from outcrop.stages.runtime.program.op import Aggregate, Norm
from outcrop.stages.runtime.program.program import ALL, Program
from outcrop.stages.runtime.program.row_ops import Add, Output
from outcrop.stages.runtime.program.workload import Workload

SPOOL_BYTES = 256 * KIB
BYTES_PER_NODE = 24  # two orders of the nodes, and the way from one to the other


def _program(normalize: str, count: int, base: GraphFacts) -> Program:
    """Return some hops along one graph."""
    program, features, width = Program("propagate", None), FeatureSource(base), base.features
    norm: Norm = "gcn" if normalize == "gcn" else "mean" if normalize == "mean" else "sum"
    name = program.add(Add((features.stored(program),), "staged"), ALL, width)  # an aggregation needs slabs
    for hop in range(1, count + 1):
        name = program.add(Aggregate((name,), f"hop {hop}", norm, layer=str(hop), weighted=norm != "mean"), ALL, width)
    program.results = (program.add(Output((name,), "propagated"), ALL, width),)
    return program


def hop_programs(chain: Chain) -> list[tuple[str, Program]]:
    """Return a program for each run of hops along one graph, in running order, with that graph's key."""
    runs = (list(keys) for _, keys in groupby(reversed(chain.stage.graph_keys), chain.names.get))
    return [(keys[0], _program(chain.stage.normalize, len(keys), chain.facts[chain.base])) for keys in runs]


def propagated_facts(chain: Chain) -> GraphFacts:
    base = replace(chain.facts[chain.base], parts=1, bands=1)
    return base.with_dense(base.features) if chain.graphs else base


def project_hops(chain: Chain, buffers: int, resources: Resources) -> Estimate:
    facts, own = propagated_facts(chain), chain.names[chain.base]
    size, rows = facts.all_feature_bytes * bool(chain.graphs), facts.sure_nodes * BYTES_PER_NODE + 16 * facts.features
    each = [Estimate({}, "no hop: the features stay as they are", 0, 0, 0)] * (not chain.graphs)
    for number, (key, program) in enumerate(hop_programs(chain)):
        graph = (
            chain.facts[key] if chain.names[key] == own and not number else chain.facts[key].with_dense(facts.features)
        )
        each.append(estimate_session(Workload([[program]]), graph, buffers, resources))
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
