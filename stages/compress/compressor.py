"""Run `compress`: merge nodes, then prune the edges and quantise the features to fit the bytes that are left."""

from functools import partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.stage import Context, Facts, InputError, Outcome
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.compress import BYTES_PER_LABEL, Compress, compressed
from outcrop.stages.compress.agreement import LEAST_HOMOPHILY, Labels, homophily, nearest_agreement, purity
from outcrop.stages.compress.coarse_graph import coarsen, mean_features, write_pruned
from outcrop.stages.compress.groups import Groups, merge_nodes
from outcrop.stages.compress.points import Points, free_points, reduce_features, smooth
from outcrop.stages.compress.quantiser import quantise
from outcrop.stages.compress.size_plan import SizePlan, map_bytes
from outcrop.stages.graph.adjacency import EDGES, Adjacency
from outcrop.stages.graph.facts import GraphFacts, codebook_bytes
from outcrop.stages.graph.features import dense_features
from outcrop.stages.graph.jit.rng import stream

VECTORS = "groups", "sizes", "loops"
MOST_HOPS, HOPS_WITHOUT_LABELS = 2, 1


def compress(stage: Compress, context: Context) -> Outcome:
    source, draft = context.inputs["input"], context.draft
    graph, edges = GraphFacts(**source.facts), Adjacency.stored(source)
    if not graph.features:
        raise InputError(f"{stage.input!r} has no features, and nodes are merged by theirs. Give it `features`.")
    plan = SizePlan(graph, stage.ratio, stage.merge)
    plan.check_edge_data()
    plan.check()
    draft.refer(source)
    has_classes = graph.labels in ("classes", "one-hot") and graph.train
    labels = Labels(source.cold("labels"), source.cold("split")) if has_classes else None
    metrics: Facts = {"homophily": labels and _check_homophily(edges, labels, graph, context), "purity": None}

    rows: list[DiskArray] = [dense_features(source)]
    if (count := plan.groups()) == graph.nodes:
        (span, kept), size = _fitted(plan, count, graph.edges), graph.edge_bytes + edges.offsets.nbytes
    else:
        groups, found = _merge(stage, graph, labels, count, context)
        coarse = coarsen(context.tasks, edges, graph.symmetric, groups)
        span, most = _fitted(plan, count, coarse.edges)
        prune = partial(write_pruned, context, coarse, most, counted=not graph.weighted)
        kept = draft.piece("edges", draft.identity, prune, slow=False)["edges"]
        size = _bytes_on_disk(draft.path, VECTORS + EDGES)
        rows, metrics = mean_features(context.tasks, rows[0], groups), metrics | found
        groups.delete()
    encode = partial(quantise, context, rows, span, stream(stage.seed, 1))
    metrics |= draft.piece("features", draft.identity, encode, slow=False)

    codes = _bytes_on_disk(draft.path, ("features",)) + codebook_bytes(graph.features)
    ratios = {
        "ratio": plan.original / (codes + size),
        "feature_ratio": plan.feature_bytes / codes,
        "edge_ratio": max(1, graph.edges) / max(1, kept),
    }
    sizes = {"bytes": codes + size, "nodes": count, "edges": kept, "columns_per_code": span}
    return Outcome(compressed(graph, count, kept, span).with_(), ratios | sizes | metrics)


def _fitted(plan: SizePlan, groups: int, edges: int) -> tuple[int, int]:
    fit = plan.fit(groups, edges)
    assert fit, "the ratio was checked against the most that these can take"
    return fit


def _check_homophily(edges: Adjacency, labels: Labels, graph: GraphFacts, context: Context) -> float | None:
    measure, fixed = partial(homophily, edges.unweighted(), labels, graph.classes), 8 * (graph.nodes + graph.classes)
    found = context.tasks.run_one("comparing labels", measure, fixed=fixed, useful=16 * MIB)
    if found is not None and found < LEAST_HOMOPHILY:
        context.say(
            "warning: the graph is not homophilous. Neighbours' training labels agree little more than by chance "
            f"({found:.2f}, where 1 is always), so merging them can cost much accuracy. `merge: 1` merges none."
        )
    return found


def _merge(
    stage: Compress, graph: GraphFacts, labels: Labels | None, count: int, context: Context
) -> tuple[Groups, Facts]:
    """Find and store the groups, and return them with their metrics."""
    source, tasks, fixed = context.inputs["input"], context.tasks, BYTES_PER_LABEL * graph.nodes
    edges = Adjacency.stored(source).unweighted()
    points, hops = _smoothed(tasks, edges, reduce_features(tasks, dense_features(source), stage.seed), labels)
    groups = merge_nodes(tasks, edges, graph.symmetric, points, count, stream(stage.seed, 0))
    write = partial(_write_vectors, edges, groups, [context.draft.cold(name) for name in VECTORS])
    tasks.add("writing groups", [write], fixed=fixed, useful=16 * MIB)
    pure = labels and tasks.run_one("scoring", partial(purity, groups.of_node, labels), fixed=2 * fixed, useful=0)
    return groups, {"purity": pure, "hops": hops}


def _smoothed(tasks: Tasks, edges: Adjacency, points: Points, labels: Labels | None) -> tuple[Points, int]:
    """Smooth over as many hops as best bring training nodes of one class together."""
    tried = [points]
    for hop in range(MOST_HOPS if labels else HOPS_WITHOUT_LABELS):
        with tasks.scope(f"hop {hop}"):
            tried.append(smooth(tasks, edges, tried[-1]))
    hops = HOPS_WITHOUT_LABELS
    if labels:
        judges = [partial(nearest_agreement, each, labels) for each in tried]
        hops = int(np.argmax(tasks.run("choosing hops", judges, fixed=BYTES_PER_LABEL * edges.nodes, useful=4 * MIB)))
    for other in tried[:hops] + tried[hops + 1 :]:
        free_points(other)
    return tried[hops], hops


def _write_vectors(graph: Adjacency, groups: Groups, targets: list[ColdArray], room: int) -> None:
    """`loops` counts each group's nodes that have no loop, which gcn would give one."""
    (of_node, sizes, loops), numbers, lacking = targets, groups.of_node.read(), np.ones(graph.nodes, bool)
    for rows, columns, _ in graph.entries(room):
        lacking[rows[rows == columns]] = False
    of_node.write(graph.nodes, f"u{map_bytes(len(groups))}", lambda low, high: numbers[low:high])
    sizes.save(counts := groups.sizes.read())
    np.subtract.at(counts, numbers[~lacking], 1)
    loops.save(counts)


def _bytes_on_disk(folder: Path, arrays: tuple[str, ...]) -> int:
    return sum(path.stat().st_size for name in arrays for path in folder.glob(f"{name}/c/**/*") if path.is_file())
