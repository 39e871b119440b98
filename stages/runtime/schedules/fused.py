"""The regather schedule for fused kernels, which read their source straight from the cache.

A wave's running results stay in memory while the records that it needs pass through the cache. So no gathered copy is
made, no partial result is written, and neither a halo nor a hub has to fit.
"""

from contextlib import closing
from dataclasses import replace
from functools import partial

from outcrop.pipeline.base.sizes import ceil_div, ranges
from outcrop.stages.runtime.planner.arena import split_arena
from outcrop.stages.runtime.program.op import Reduce
from outcrop.stages.runtime.scan.device_graph import DeviceGraph
from outcrop.stages.runtime.scan.passes import Pass, Reduction
from outcrop.stages.runtime.scan.spills import SpillSpace
from outcrop.stages.runtime.scan.storage import Kept, ResidentPart, Stored
from outcrop.stages.runtime.schedules.cache import BlockUses, Cache


class FusedSchedule:
    def __init__(self, graph: DeviceGraph) -> None:
        self._graph = graph
        self._needs: dict[tuple[object, ...], BlockUses] = {}

    def run(self, work: Pass, op: Reduce, source: Stored, space: SpillSpace) -> None:
        graph, output, blocks, arena = self._graph, op.output or "", work.subset.blocks(), space.arena

        def adding(part: ResidentPart, begun: bool) -> Reduction:
            return Reduction(output, *graph.locate(source, part, op), (), op, begun)

        if source.fits() or not blocks:  # each row is then finished at one go, so no running results wait
            found = "cache_hits" if source.in_memory() else "cache_misses"
            for part in source.resident_parts():
                assert part.last or not blocks, "the arena holds nothing else"
                graph.counts[found] += len(part.offsets)
                graph.scan(replace(work, aggregation=adding(part, False)))
            return
        width, record = work.program.width(output), source.staging_bytes()
        results_bytes = op.memory(work.program.width).result_row * work.subset.most_rows
        split = split_arena(len(arena), record * len(source.subset.blocks()), record, least_wave=results_bytes)
        count = split.wave // results_bytes
        waves = [blocks[low:high] for low, high in ranges(0, len(blocks), count)]
        key = sheet, split_name, hops = graph.sheet(op), work.program.target, work.program.activations[output].hops
        if (*key, count) not in self._needs:
            marks = (graph.edges[sheet].blocks_needed(split_name, hops, wave) for wave in waves)
            self._needs[*key, count] = BlockUses.collect(marks, graph.nodes[op.far].blocks)
        cache = Cache(graph, source, arena[: split.cache], needs := self._needs[*key, count])
        own = replace(work, ops=(), loads={name: work.loads[name] for name in op.inputs[1:]}, stores={}, send=None)
        # Each turn goes through the wave's edges and own inputs. More turns are worth it only if that reads nothing.
        halves = graph.tiles[sheet].is_kept and all(each.in_memory() for each in own.loads.values())
        with closing(cache):
            for number, wave in enumerate(waves):
                results = {output: Kept(width, work.subset, arena[split.cache :], wave[0])}
                ahead = partial(cache.read_ahead, ceil_div(cache.batch, len(wave)))
                for turn, (held, last) in enumerate(cache.visit(number, needs.of(number), halves)):
                    offsets, chosen = {each.block: each.offset for each in held}, work if last else own
                    added = adding(ResidentPart(arena, offsets, (0, source.width), False, last), turn > 0)
                    graph.scan(
                        replace(chosen, aggregation=added, stores=chosen.stores | results, read_ahead=ahead), wave
                    )
