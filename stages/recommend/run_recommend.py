"""Run `recommend`: one forward pass spills both ends, and then the ranking has the whole budget."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

from outcrop.pipeline.base.signals import uninterrupted
from outcrop.pipeline.base.sizes import ceil_div
from outcrop.pipeline.memory.budget import Budget
from outcrop.pipeline.memory.devices import choose_device
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.stage import Context, Facts, InputError, Outcome, Result, suggest
from outcrop.pipeline.store.arrays import RawArray
from outcrop.pipeline.store.locks import clear
from outcrop.stages.graph.edge_types import relation_names
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.node_types import end_types
from outcrop.stages.nn.core.decoder import Decoder
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.retrieval.ends import SPOOL_BYTES, SpilledEnds, spill_ends
from outcrop.stages.nn.retrieval.program import ends_program
from outcrop.stages.nn.retrieval.ranker import NotFiniteError, Ranker
from outcrop.stages.nn.trained import checked_model, load_trained
from outcrop.stages.recommend import Recommend
from outcrop.stages.recommend.found_rows import COLUMNS, FoundRows
from outcrop.stages.recommend.sources import Sources, find_sources
from outcrop.stages.runtime.device_setup import open_device
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.program.workload import Room, Weights
from outcrop.stages.runtime.scan.nodes import NodeInputs
from outcrop.stages.runtime.session import Session


def recommend(stage: Recommend, context: Context) -> Outcome:
    graph, draft, tasks = context.inputs["input"], context.draft, context.tasks
    stage.check(GraphFacts(**graph.facts), context.inputs["trained"].facts)
    model = checked_model(context, stage.references(), stage.folder)
    decoder = model.decoder
    assert decoder
    types = end_types(graph, decoder.node_types)
    stage.check_split(types[0])
    relation, folder = _relation(stage, graph, decoder), draft.lasting_folder(draft.key, 0)
    with closing(FoundRows(folder, context.resources.checkpoint_seconds, draft.afresh)) as found:
        if resumed := found.sources:
            context.say(f"going on after {resumed:,} source(s)")
        sources = find_sources(stage, tasks, graph, decoder, relation, resumed)
        ends, weights, metrics = _forward(model, context)
        row = relation if relation and decoder.relations else 0
        weights = {name: weights[name][row : row + 1] for name in decoder.row_weights}
        began = time.perf_counter()
        peak = _rank(stage, model, sources, ends, weights, found, context)
    metrics |= {"ranking_seconds": time.perf_counter() - began}
    metrics["peak_device_bytes"] = max(peak, metrics["peak_device_bytes"])
    for end in ends:
        end.delete()
    rows = found.rows()
    arrays = [draft.raw(name, (len(rows),), dtype) for name, dtype in COLUMNS.items()]
    tasks.run("writing", [partial(_write_column, rows, *each) for each in enumerate(arrays)], useful=2 * rows.nbytes)
    for nodes in types:
        draft.refer(nodes, "ids")
    draft.after_commit.append(partial(clear, folder))
    counts = {"sources": found.sources, "rows": len(rows), "resumed_from": resumed}
    return Outcome({"types": [nodes.facts.get("name", "") for nodes in types]}, counts | metrics)


def _relation(stage: Recommend, graph: Result, decoder: Decoder) -> int | None:
    if stage.relation is None and not decoder.relations:
        return None
    count = decoder.relations or graph.facts["relations"]
    names = [*map(str, relation_names(graph) or range(count))]
    if stage.relation is None:
        some = ", ".join(map(repr, names[:5])) + f" and {len(names) - 5:,} more" * (len(names) > 5)
        raise InputError(f"{stage.trained!r} scores a pair under a relation. Set `relation` to one of {some}.")
    if (name := str(stage.relation)) not in names:
        raise InputError(f"`relation` is {stage.relation!r}, which {stage.input!r} lacks. {suggest(name, names)}")
    return names.index(name)


def _forward(model: Model, context: Context) -> tuple[SpilledEnds, Weights, Facts]:
    """Return the ends, the weights on the host, and metrics."""
    loaded = load_trained(context, model, ends_program)
    with Session.of(context) as session:
        session.reserve(2 * SPOOL_BYTES)
        session.prepare(model.workload([loaded.program]), NodeInputs(labelled=False))
        ends = spill_ends(session, loaded.program, Run(loaded.place(session)), context.tasks.scratch)
        return ends, loaded.weights, session.device_metrics()


def _rank(
    stage: Recommend,
    model: Model,
    sources: Sources,
    ends: SpilledEnds,
    weights: Weights,
    found: FoundRows,
    context: Context,
) -> int:
    """Return the most that it held on a GPU. `weights` have only the row that is wanted."""
    budget, resources, graph = context.budget, context.resources, GraphFacts(**context.inputs["input"].facts)
    assert model.decoder
    with Pool(budget) as pool:
        # The forward pass has already set aside what a GPU takes of the host.
        device, hardware = open_device(
            pool, Budget(resources, 0), resources, choose_device(resources).gpu, context.tasks.scratch
        )
        memory = stage.memory(graph, model, len(sources), hardware := replace(hardware, buffers=budget.free))
        budget.require(hardware.least_buffers(memory.least.device or memory.least.host, memory.least.host))
        pool.reserve(host := min(budget.free, memory.useful.host))
        sizes = memory.sizes(Room(host, hardware.memory if hardware.gpu else 0))
        placed = {name: device.place(each.contiguous()) for name, each in weights.items()}
        total = len(sources) * ceil_div(memory.nodes, sizes.chunk)
        try:
            with (
                uninterrupted(),
                Ranker(device, sizes, ends, replace(model.decoder, relations=0), placed) as ranker,
                context.progress.track("percent ranked", 100) as advance,
            ):
                for top in ranker.top(
                    sources.groups, stage.k, sources.order, sources.positions, _percent(advance, total)
                ):
                    found.add(top.batch.anchors, top.rows, top.scores)
        except KeyboardInterrupt:
            if found.sources:
                found.save()
                context.say(f"saved the rows of {found.sources:,} source(s); the same command goes on from there")
            raise
        except NotFiniteError:
            raise InputError(
                f"{stage.trained!r} gives scores that are not finite on {stage.input!r}. Scale the features as in "
                "training, or train with a lower `lr`."
            ) from None
        return device.peak_bytes()


def _percent(advance: Callable[[str], None], total: int) -> Callable[[int], None]:
    """Return a function that takes amounts of work, and advances once for each hundredth of the total."""
    done = 0

    def add(amount: int) -> None:
        nonlocal done
        for _ in range(100 * done // total, 100 * (done := done + amount) // total):
            advance("")

    return add


def _write_column(rows: DiskArray, column: int, target: RawArray, room: int) -> None:
    target.write(0, len(rows), (batch[:, column].view(target.dtype) for batch in rows.batches(room // 32)))
